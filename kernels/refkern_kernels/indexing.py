"""Reading and writing by index. An index out of range is an error, never clamped.

ONNX counts a negative index from the end (`from_end`); TFLite and TensorFlow reject it.
"""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refkern_kernels._arrays import Array, check_allocation_size
from refkern_kernels.accuracy import sum_error
from refkern_kernels.bounded import Bounded, arithmetic_of, bounded_by, error_of, value_of
from refkern_kernels.shapes import expand_dims, on_axis

Index = tuple[Array, ...]


def checked(indices: Array, size: int, *, from_end: bool = False) -> Array:
    """Return the indices as intp, or raise if one is out of range for an axis of this size.

    >>> checked(np.array([0, 3]), 3)
    Traceback (most recent call last):
    ValueError: index 3 is out of range for an axis of size 3
    """
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, got {indices.dtype}")
    if indices.size:
        for index in indices.item(indices.argmin()), indices.item(indices.argmax()):  # Faster than min and max.
            if not (-size if from_end else 0) <= index < size:
                raise ValueError(f"index {index} is out of range for an axis of size {size}")
    return indices.astype(np.intp, copy=False)


def _build_index_grid(shape: tuple[int, ...], count: int) -> Index:
    """For each of the first `count` axes, every position on it, shaped to broadcast against `shape`."""
    return tuple([np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis)) for axis in range(count)])


def _validate_batch_dims(x: Array, indices: Array, batch_dims: int, max_batch_dims: int) -> None:
    if not 0 <= batch_dims <= max_batch_dims or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(
            f"data has shape {x.shape} and indices {indices.shape}, "
            f"expected {batch_dims} equal leading batch axes, with batch_dims from 0 to {max_batch_dims}"
        )


def gather(x: Array, indices: Array, *, axis: int, batch_dims: int = 0, from_end: bool = False) -> Array:
    """Replace one axis by the slices that the indices name.

        y[b, i, j, k] = x[b, i, indices[b, j], k]

    b runs over the first `batch_dims` axes, i over the others before `axis`, and k over those after it.

    >>> gather(np.array([[1, 2], [3, 4]]), np.array([1, 0]), axis=1, batch_dims=1)
    array([2, 3])
    """
    axis = normalize_axis_index(axis, x.ndim)
    indices = checked(indices, x.shape[axis], from_end=from_end)
    check_allocation_size(x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1 :])
    if not batch_dims:
        # `take` is faster, but it copies all of a strided x, and gives no array for a single index.
        takes_rows = not axis and indices.ndim and type(x) is np.ndarray and x.flags.c_contiguous
        return x.take(indices, 0) if takes_rows else x[on_axis(axis, indices)]
    _validate_batch_dims(x, indices, batch_dims, min(axis, indices.ndim))
    indices = expand_dims(indices, range(batch_dims, axis))
    return x[(*_build_index_grid(x.shape[:axis] + indices.shape[axis:], axis), indices)]


def _build_tuple_index(x: Array, indices: Array, batch_dims: int, from_end: bool) -> Index:
    _validate_batch_dims(x, indices, batch_dims, indices.ndim - 1)
    batch_shape, length = indices.shape[:-1], indices.shape[-1]
    if length > x.ndim - batch_dims:
        raise ValueError(
            f"index tuples have length {length}, expected at most {x.ndim - batch_dims} for shape {x.shape}"
        )
    check_allocation_size(batch_shape + x.shape[batch_dims + length :])
    columns = [checked(indices[..., k], x.shape[batch_dims + k], from_end=from_end) for k in range(length)]
    # The zeros index an axis of size 1 put in front of x, so that empty tuples keep their shape too.
    return np.zeros(batch_shape, np.intp), *_build_index_grid(batch_shape, batch_dims), *columns


def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0, from_end: bool = False) -> Array:
    """Pick the slices that the tuples along the last axis of `indices` name.

        y[b, j, k] = x[b, *indices[b, j, :], k]

    >>> gather_nd(np.array([[1, 2], [3, 4]]), np.array([[1, 0], [0, 1]]))
    array([3, 2])
    """
    index: Any = *_build_tuple_index(x, indices, batch_dims, from_end), ...
    return x[None][index]


def _build_element_index(x: Array, indices: Array, axis: int, from_end: bool) -> Index:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim or any(n > x.shape[a] for a, n in enumerate(indices.shape) if a != axis):
        raise ValueError(f"indices have shape {indices.shape}, expected within {x.shape} except along axis {axis}")
    positions = _build_index_grid(indices.shape, x.ndim)
    return *positions[:axis], checked(indices, x.shape[axis], from_end=from_end), *positions[axis + 1 :]


def gather_elements(x: Array, indices: Array, *, axis: int, from_end: bool = False) -> Array:
    """Pick one element per index, keeping its position on every other axis.

        y[i, j, k] = x[i, indices[i, j, k], k]

    >>> gather_elements(np.array([[1, 2], [3, 4]]), np.array([[1], [0]]), axis=1)
    array([[2],
           [3]])
    """
    return x[_build_element_index(x, indices, axis, from_end)]


def _bound_scatter(scatter: Any, x: Any, updates: Any, index: Index, combine: np.ufunc | None) -> Bounded:
    arithmetic, values = arithmetic_of(x, updates), (value_of(x), value_of(updates))
    y = scatter(*values, index, combine)
    terms = 1 + scatter(np.zeros(x.shape), np.ones(updates.shape), index, np.add).max(initial=0)
    if combine is np.multiply:
        upper_bound = scatter(*(np.abs(value_of(a)) + error_of(a) for a in (x, updates)), index, combine)
        return Bounded(y, upper_bound * (1 + arithmetic.unit) ** terms - np.abs(y) + arithmetic.smallest, arithmetic)
    error = scatter(np.array(error_of(x), float), error_of(updates), index, combine and np.add)
    if combine in (np.add, np.subtract):
        error += sum_error(y, scatter(*map(np.abs, values), index, np.add), terms, arithmetic)
    return Bounded(y, error, arithmetic)


@bounded_by(_bound_scatter)
def _scatter(x: Array, updates: Array, index: Index, combine: np.ufunc | None) -> Array:
    y = x.copy()
    if combine is None:
        y[index] = updates
    else:
        combine.at(y, index, updates)
    return y


def scatter_nd(
    x: Array, indices: Array, updates: Array, *, combine: np.ufunc | None = None, from_end: bool = False
) -> Array:
    """A copy of x with updates written to the slices that `gather_nd` would read.

        y[*indices[j, :], k] = combine(y[*indices[j, :], k], updates[j, k]),  for each j in order

    Without `combine` the last update of an element wins. The SCATTER_ND of TFLite and TensorFlow adds into zeros.

    >>> scatter_nd(np.zeros(3, int), np.array([[2], [0], [2]]), np.array([1, 10, 100]), combine=np.add)
    array([ 10,   0, 101])
    """
    index = _build_tuple_index(x, indices, 0, from_end)
    if updates.shape != (expected := indices.shape[:-1] + x.shape[indices.shape[-1] :]):
        raise ValueError(f"updates have shape {updates.shape}, expected {expected}")
    return _scatter(x[None], updates, index, combine)[0, ...]


def sparse_to_dense(indices: Array, values: Array, shape: tuple[int, ...], default: Array) -> Array:
    """A tensor that holds the values, or one value, at the index tuples [count, rank], and `default` elsewhere.

    The indices of a vector need no last axis.

    >>> sparse_to_dense(np.array([0, 2]), np.array(7), (3,), np.array(1))
    array([7, 1, 7])
    """
    tuples = indices if indices.ndim > 1 else indices.reshape(-1, 1)
    dense = np.full(check_allocation_size(shape), default.reshape(()))
    return scatter_nd(dense, tuples, np.broadcast_to(values, len(tuples)))


def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int, combine: np.ufunc | None = None, from_end: bool = False
) -> Array:
    """A copy of x with updates written to the elements that `gather_elements` would read, as in `scatter_nd`.

    >>> scatter_elements(np.array([[1, 2, 3]]), np.array([[2]]), np.array([[9]]), axis=1)
    array([[1, 2, 9]])
    """
    if updates.shape != indices.shape:
        raise ValueError(f"updates have shape {updates.shape}, expected {indices.shape} (that of the indices)")
    return _scatter(x, updates, _build_element_index(x, indices, axis, from_end), combine)


def one_hot(indices: Array, depth: int, on: Any, off: Any, *, axis: int) -> Array:
    """Insert an axis of size `depth` that holds `on` at each index and `off` elsewhere.

        y[i, d, k] = on if indices[i, k] == d else off

    Here an index out of range is not an error, and gives only `off`.

    >>> one_hot(np.array([1, 5]), 3, 1, 0, axis=-1)
    array([[0, 1, 0],
           [0, 0, 0]])
    """
    if depth < 0:
        raise ValueError(f"depth is {depth}, expected a non-negative value")
    check_allocation_size((max(indices.size, 1), depth))
    return np.where(np.moveaxis(indices[..., None] == np.arange(depth), -1, axis), on, off)
