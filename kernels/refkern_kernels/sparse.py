"""Sparse tensors, stored as a tree with one level per axis (Kjolstad et al., The Tensor Algebra Compiler, 2017)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refkern_kernels._arrays import Array


class Compressed(NamedTuple):
    """A level in which parent p has only the children indices[segments[p] : segments[p + 1]]."""

    segments: Array
    indices: Array


@dataclass(frozen=True)
class Layout:
    """Which elements are stored, and in what order.

    Each axis in `blocked` is split into blocks, and gains an inner axis that is numbered after the tensor's own.
    `order` lists all axes from the root down. A level is `Compressed`, or a number of children that are all stored.
    """

    order: tuple[int, ...]
    blocked: tuple[int, ...]
    levels: tuple[int | Compressed, ...]

    def count(self) -> int:
        """How many values are stored."""
        count = 1
        for level in self.levels:
            count = len(level.indices) if isinstance(level, Compressed) else count * level
        return count

    def positions(self, shape: tuple[int, ...]) -> Array:
        """The index of each stored value in the flattened tensor."""
        axes = self._compute_axes(shape)
        positions = np.zeros(1, np.int64)
        for axis, level in zip(self.order, self.levels, strict=True):
            size, stride = axes[axis]
            if isinstance(level, Compressed):
                children: Array = np.diff(level.segments.astype(np.intp))
                indices = level.indices.astype(np.int64)
                if len(children) != len(positions) or children.sum() != len(indices) or (children < 0).any():
                    raise ValueError(
                        "a sparse tensor has invalid segments, "
                        f"expected {len(positions) + 1} ascending offsets that span {len(indices)} indices"
                    )
                if ((indices < 0) | (indices >= size)).any():
                    raise ValueError(f"a sparse tensor has an index outside its shape {shape}")
                positions = positions.repeat(children) + indices * stride
            elif level == size:
                positions = np.add.outer(positions, np.arange(size) * stride).ravel()
            else:
                raise ValueError(f"a sparse tensor of shape {shape} has a dense level of size {level}, expected {size}")
        return positions

    def _compute_axes(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """The size and stride of every axis, the blocks' inner ones included."""
        if sorted(self.order) != list(range(len(shape) + len(self.blocked))):
            raise ValueError(
                f"a sparse tensor of shape {shape} has the axis order {self.order}, expected each axis once"
            )
        axes = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        for axis in self.blocked:
            block, (size, stride) = self.levels[self.order.index(len(axes))], axes[axis]
            if isinstance(block, Compressed) or block < 1 or size % block:
                raise ValueError(
                    f"a sparse tensor of shape {shape} has an invalid block size, expected a divisor of {size}"
                )
            axes[axis] = size // block, stride * block
            axes.append((block, stride))
        return axes


def densify(values: Array, layout: Layout, shape: tuple[int, ...]) -> Array:
    """The tensor that has these values at the layout's indices, and zero elsewhere.

    >>> rows = Compressed(segments=np.array([0, 1, 3]), indices=np.array([2, 0, 1]))
    >>> densify(np.array([7, 8, 9]), Layout((0, 1), (), (2, rows)), (2, 3))
    array([[0, 0, 7],
           [8, 9, 0]])
    """
    positions = layout.positions(shape)
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[positions] = values
    return dense
