"""Reductions over groups of rows, where a second tensor names the group of each."""

from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels.bounded import Bounded, averages, bounded_by
from refkern_kernels.conversion import finite_range


def segment_reduce(x: Array, ids: Array, *, count: int, combine: np.ufunc, initial: Any) -> Array:
    """Combine the slices of x that have the same id.

        y[s, ...] = combine(initial, every x[i, ...] with ids[i] == s)

    The shape of ids is the start of x's, and y is [count, *the rest]. A slice with a negative id is ignored.

    >>> segment_reduce(np.array([3, 5, 4, 9]), np.array([2, 0, 2, -1]), count=3, combine=np.maximum, initial=0)
    array([5, 0, 4])
    """
    if ids.shape != x.shape[: ids.ndim]:
        raise ValueError(f"segment ids have shape {list(ids.shape)}, expected a prefix of {list(x.shape)}")
    if ids.max(initial=-1) >= count:
        raise ValueError(f"segment id {ids.max(initial=-1)} is out of range for {count} segments")
    y = np.full(check_allocation_size((count, *x.shape[ids.ndim :])), initial, x.dtype)
    combine.at(y, ids[ids >= 0], x[ids >= 0])
    return y


def count_sorted(ids: Array) -> int:
    """The number of segments, for ops that take no count but need their ids in order.

    >>> count_sorted(np.array([0, 0, 2]))
    3
    """
    if ids.ndim != 1 or (np.diff(ids, prepend=0) < 0).any():
        raise ValueError("segment ids must be a sorted vector of non-negative values")
    return int(ids.max(initial=-1)) + 1


def segment_extreme(x: Array, ids: Array, *, count: int, largest: bool, dtype: Any) -> Array:
    """The largest or smallest value of each segment. An empty one gets the opposite finite limit of `dtype`.

    >>> segment_extreme(np.float16([1, 2]), np.array([0, 0]), count=2, largest=True, dtype=np.float16).tolist()
    [2.0, -65504.0]
    """
    minimum, maximum = finite_range(dtype)
    combine, initial = (np.maximum, minimum) if largest else (np.minimum, maximum)
    return segment_reduce(x, ids, count=count, combine=combine, initial=initial)


def _get_max_segment_size(ids: Array) -> int:
    return int(np.bincount(ids[ids >= 0]).max(initial=1))


@averages(lambda x, ids, count: _get_max_segment_size(ids))
def segment_sum(x: Array, ids: Array, *, count: int) -> Array:
    """The sum of each segment; 0 for an empty one.

    >>> segment_sum(np.array([1, 2, 4]), np.array([0, 2, 0]), count=3)
    array([5, 0, 2])
    """
    return segment_reduce(widen(x), ids, count=count, combine=np.add, initial=0)


def _bound_product(kernel: Any, x: Bounded, ids: Array, *, count: int) -> Bounded:
    """TOSA's bound for a product: each factor adds one rounding."""
    y = kernel(x.value, ids, count=count)
    largest = kernel((np.abs(x.value) + x.error) * (1 + x.arithmetic.unit), ids, count=count)
    return Bounded(y, largest - np.abs(y) + x.arithmetic.smallest, x.arithmetic)


@bounded_by(_bound_product)
def segment_product(x: Array, ids: Array, *, count: int) -> Array:
    """The product of each segment; 1 for an empty one.

    >>> segment_product(np.array([3, 2, 4]), np.array([0, 2, 0]), count=3)
    array([12,  1,  2])
    """
    return segment_reduce(widen(x), ids, count=count, combine=np.multiply, initial=1)
