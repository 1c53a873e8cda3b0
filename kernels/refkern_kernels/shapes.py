"""Changing a tensor's shape, splitting it, and joining or repeating parts.

NumPy's own `expand_dims`, `stack` and `split` take several times as long on the small tensors that most models move.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refkern_kernels._arrays import Array, check_allocation_size


def on_axis(axis: int, subscript: Any) -> Any:
    """The index that applies a subscript to one axis, counted from the front.

    >>> np.arange(6).reshape(2, 3)[on_axis(1, 2)]
    array([2, 5])
    """
    return (slice(None),) * axis + (subscript, ...)


def reshape(x: Array, sizes: Sequence[int]) -> Array:
    """The same elements in a new shape, in which one size may be -1 to infer it.

    Next to a size of 0, TFLite and TensorFlow find that size by ignoring the zeros on both sides.
    In ONNX a 0 copies the input's size.

    >>> reshape(np.zeros((0, 6)), [0, -1, 2]).shape
    (0, 3, 2)
    """
    if sizes and min(sizes) < -1:
        raise ValueError(f"sizes is {list(sizes)}, expected no value below -1")
    if 0 in sizes and sizes.count(-1) == 1:
        inferred_size = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
        sizes = [inferred_size if size == -1 else size for size in sizes]
    return x.reshape(sizes)


def expand_dims(x: Array, axes: Sequence[int]) -> Array:
    """Insert axes of size 1, at these positions of the result.

    >>> expand_dims(np.zeros((2, 3)), [-1, 0]).shape
    (1, 2, 3, 1)
    """
    shape, rank = list(x.shape), x.ndim + len(axes)
    for axis in sorted({normalize_axis_index(axis, rank) for axis in axes}):
        shape.insert(axis, 1)
    if len(shape) < rank:
        raise ValueError(f"axes is {list(axes)}, expected no repeated axis")
    return x.reshape(shape)


def stack(parts: Sequence[Array], *, axis: int) -> Array:
    """Join tensors of one shape along a new axis.

    >>> stack([np.array([1, 2]), np.array([3, 4])], axis=-1)
    array([[1, 3],
           [2, 4]])
    """
    new_axis = on_axis(normalize_axis_index(axis, parts[0].ndim + 1), None)
    return np.concatenate([part[new_axis] for part in parts], axis)


def unstack(x: Array, count: int, *, axis: int) -> tuple[Array, ...]:
    """The `count` slices along an axis, each without that axis: the inverse of `stack`.

    >>> unstack(np.array([[1, 3], [2, 4]]), 2, axis=-1)
    (array([1, 2]), array([3, 4]))
    """
    axis = normalize_axis_index(axis, x.ndim)
    if x.shape[axis] != count:
        raise ValueError(f"axis {axis} has size {x.shape[axis]}, expected {count} (one per output)")
    return tuple([x[on_axis(axis, position)] for position in range(count)])


def split(x: Array, sizes: int | Sequence[int], *, axis: int) -> tuple[Array, ...]:
    """Split an axis into a number of equal parts, or into parts of the listed sizes, of which one may be -1.

    ONNX has no -1.

    >>> split(np.arange(4), [1, -1], axis=0)
    (array([0]), array([1, 2, 3]))
    """
    axis = normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    parts = [length // sizes] * sizes if isinstance(sizes, int) else list(map(operator.index, sizes))
    if -1 in parts:
        parts[parts.index(-1)] = length - sum(parts) - 1
    ends = [0, *itertools.accumulate(parts)]
    if ends[-1] != length or (parts and min(parts) < 0):
        requested = f"{sizes} equal parts" if isinstance(sizes, int) else f"parts of sizes {list(sizes)}"
        raise ValueError(f"an axis of size {length} cannot be split into {requested}")
    return tuple([x[on_axis(axis, slice(start, end))] for start, end in itertools.pairwise(ends)])


def tile(x: Array, repeats: Sequence[int]) -> Array:
    """Copies of x side by side, repeats[i] of them along axis i.

    >>> tile(np.array([1, 2]), [2])
    array([1, 2, 1, 2])
    """
    if len(repeats) != x.ndim or min(repeats, default=0) < 0:
        raise ValueError(f"repeats is {list(repeats)}, expected {x.ndim} non-negative values (one per axis)")
    check_allocation_size(tuple(size * count for size, count in zip(x.shape, repeats)))
    return np.tile(x, repeats)


def count_steps(start: Any, limit: Any, delta: Any) -> int:
    """How many of start, start + delta, start + 2 delta and so on come before limit.

        count = ceil((limit - start) / delta)

    Give NumPy scalars: TFLite and TensorFlow divide in their type, and in float32 0.3 / 0.1 is exactly 3.
    ONNX divides in float64, and has no elements where delta leads away from the limit.

    >>> count_steps(np.float32(0), np.float32(0.3), np.float32(0.1))
    3
    """
    if delta == 0 or (limit != start and (limit > start) != (delta > 0)):
        raise ValueError(f"delta is {delta}, expected a non-zero value that leads from {start} to {limit}")
    is_integer = isinstance(delta, int | np.integer)
    count = len(range(start, limit, delta)) if is_integer else math.ceil((limit - start) / delta)
    return check_allocation_size((count,))[0]
