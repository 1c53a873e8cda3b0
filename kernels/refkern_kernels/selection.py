"""Choosing elements by their order: the largest, the k largest, the distinct ones. NaN counts as largest."""

import numpy as np

from refkern_kernels._arrays import Array, widen


def arg_extreme(x: Array, *, axis: int, largest: bool, last: bool = False) -> Array:
    """The int64 index of the largest or the smallest value along `axis`. Ties give the first, or the `last`.

    NaN is selected in both cases. Runtimes differ on that.

    >>> arg_extreme(np.array([[7, 1, 7]]), axis=1, largest=True, last=True)
    array([2])
    """
    find = np.argmax if largest else np.argmin
    return np.asarray(x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis), np.int64)


def top_k(x: Array, k: int, *, axis: int, largest: bool = True) -> tuple[Array, Array]:
    """The k largest or smallest values along `axis`, best first, and their int64 indices. The sort is stable.

    >>> top_k(np.array([5, 9, 5, 1]), 2, axis=0)
    (array([9, 5]), array([1, 0]))
    """
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, expected 0 to {x.shape[axis]} (the size of the axis)")
    keys = x if x.dtype.kind in "iuf" else widen(x)
    if largest:  # Sorting the reversed array needs no negation, which overflows for the minimum integer.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(keys, axis, kind="stable")
    positions = order.take(np.arange(k), axis).astype(np.int64)
    return np.take_along_axis(x, positions, axis), positions


def picks_equal_values(x: Array, ours: Array, theirs: Array, *, axis: int, ordered: bool = True) -> bool:
    """Whether two sets of positions along `axis` differ only in which of equal values they chose.

    `ours` is the expected index array and `theirs` the actual one. They may lack that axis, as those
    of `arg_extreme` do. Unless `ordered`, their order is free too.

    >>> picks_equal_values(np.array([7, 1, 7]), np.array(0), np.array(2), axis=0)
    True
    """
    if ours.shape != theirs.shape or ((theirs < 0) | (theirs >= x.shape[axis])).any():
        return False
    if ours.ndim < x.ndim:
        ours, theirs = np.expand_dims(ours, axis), np.expand_dims(theirs, axis)
    a, b = (widen(np.take_along_axis(x, positions.astype(np.intp), axis)) for positions in (ours, theirs))
    if not ordered:
        a, b = np.sort(a, axis), np.sort(b, axis)
    distinct = np.diff(np.sort(theirs, axis), axis=axis).all()
    return bool(distinct and np.array_equal(a, b, equal_nan=True))


def is_top_k(
    values: Array, positions: Array, x: Array, k: int, *, axis: int, largest: bool = True, ordered: bool = True
) -> bool:
    """Whether these are the results of `top_k`, but for the choice among equal values and, unless `ordered`, the order.

    >>> is_top_k(np.array([9, 5]), np.array([1, 2]), np.array([5, 9, 5, 1]), 2, axis=0)
    True
    """
    expected = top_k(x, k, axis=axis, largest=largest)[1]
    if not picks_equal_values(x, expected, positions, axis=axis, ordered=ordered):
        return False
    return np.array_equal(widen(values), widen(np.take_along_axis(x, positions, axis)), equal_nan=True)


def unique(x: Array, *, axis: int = 0, ascending: bool, equal_nan: bool = True) -> tuple[Array, Array, Array, Array]:
    """The distinct slices along `axis`, where each first occurs, which of them each slice is, and their counts.

    They come `ascending`, or in the order of first occurrence as in TFLite and TensorFlow. In TensorFlow every NaN is
    distinct, so it has no `equal_nan`.

    >>> unique(np.array([4, 2, 4]), ascending=False)
    (array([4, 2]), array([0, 1]), array([0, 1, 0]), array([2, 1]))
    """
    # Ranks replace the values, since NumPy cannot compare slices of strings.
    ranks = np.unique(widen(x), return_inverse=True, equal_nan=equal_nan)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=None if x.ndim == 1 else axis)
    if not ascending:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first.astype(np.int64), inverse.ravel().astype(np.int64), counts.astype(np.int64)
