"""The ways in which one model may hold the elements of another's tensor: reshaped, with its axes in any order."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from refkern.analysis.equivalence.values import compute_distance
from refkern_kernels._arrays import Array

type Shape = tuple[int, ...]

_SAMPLE_SIZE = 256
_MAX_PERMUTED_RANK = 5


@dataclass(frozen=True)
class Layout:
    """View the source's elements with the shape `factors`, transpose by `axes`, and reshape."""

    factors: Shape = (-1,)
    axes: Shape = (0,)

    @property
    def keeps_order(self) -> bool:
        return self.axes == tuple(sorted(self.axes))

    def arrange(self, x: Array, shape: Shape) -> Array:
        return x.reshape(self.factors).transpose(self.axes).reshape(shape)

    def find_source_indices(self, indices: Array) -> Array:
        """For flat indices into the arranged tensor, the flat indices into the source's."""
        if self.keeps_order:
            return indices
        coordinates = np.unravel_index(indices, [self.factors[axis] for axis in self.axes])
        return np.ravel_multi_index([coordinates[i] for i in np.argsort(self.axes)], self.factors)


SAME_ORDER = Layout()


def list_channel_moves(rank: int) -> list[Shape]:
    """The permutations from NCHW to NHWC and back."""
    return [(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))] if rank > 2 else []


@functools.lru_cache(4096)
def list_layouts(source_shape: Shape, converted_shape: Shape) -> list[Layout]:
    """Every layout between two shapes of equal size, `SAME_ORDER` first."""
    source, converted = (tuple(size for size in shape if size != 1) for shape in (source_shape, converted_shape))
    has_same_axes = sorted(source) == sorted(converted)
    layouts = [SAME_ORDER]
    for axes in _list_permutations(len(source)):
        if not has_same_axes or tuple(source[axis] for axis in axes) == converted:
            layouts.append(Layout(source, axes))
    for axes in () if has_same_axes else _list_permutations(len(converted)):
        layouts.append(Layout(tuple(converted[i] for i in np.argsort(axes)), axes))
    sample = _get_sample_indices(math.prod(source))
    distinct: dict[bytes, Layout] = {}
    for layout in layouts:
        distinct.setdefault(layout.find_source_indices(sample).tobytes(), layout)
    return list(distinct.values())


def _list_permutations(rank: int) -> list[Shape]:
    if rank > _MAX_PERMUTED_RANK:
        return [(*range(1, rank), 0), (rank - 1, *range(rank - 1))]
    return list(itertools.permutations(range(rank)))[1:]


@functools.lru_cache(4096)
def _get_sample_indices(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLE_SIZE else np.random.default_rng(0).integers(0, size, _SAMPLE_SIZE)


@functools.lru_cache(1024)
def _get_source_sample_indices(source_shape: Shape, converted_shape: Shape) -> Array:
    sample = _get_sample_indices(math.prod(source_shape))
    return np.stack([layout.find_source_indices(sample) for layout in list_layouts(source_shape, converted_shape)])


class LayoutSearch:
    """A sample of a converted tensor's elements, to hold against source tensors of the same size."""

    def __init__(self, converted: Array) -> None:
        self._shape = converted.shape
        self._sample = converted.flat[_get_sample_indices(converted.size)]
        self._sparse_indices: Array | None = None
        # A sample that is nearly all zeros, or all one value, fits any layout.
        if converted.size > _SAMPLE_SIZE:
            median = np.sort(self._sample)[_SAMPLE_SIZE // 2]
            is_sparse = np.count_nonzero(self._sample != median) < _SAMPLE_SIZE // 8
            if is_sparse and (others := np.flatnonzero(converted != median)).size:
                self._sparse_indices = others[_get_sample_indices(others.size)]
                self._sample = converted.flat[self._sparse_indices]

    def find_nearest_layout(self, source: Array) -> tuple[float, Layout]:
        """The least `compute_distance` over all layouts of `source`, and that layout."""
        layouts = list_layouts(source.shape, self._shape)
        if self._sparse_indices is None:
            indices = _get_source_sample_indices(source.shape, self._shape)
        else:
            indices = np.stack([layout.find_source_indices(self._sparse_indices) for layout in layouts])
        distances = compute_distance(self._sample, source.flat[indices])
        nearest = int(distances.argmin())
        return float(distances[nearest]), layouts[nearest]
