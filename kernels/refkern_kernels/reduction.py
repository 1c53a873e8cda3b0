"""Reductions that take more than one NumPy call, and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, Flag, get_integer_range, is_float, widen
from refkern_kernels._backend.observation import observable
from refkern_kernels.bounded import Bounded, arithmetic_of, bounded_by, error_of, value_of
from refkern_kernels.elementwise import divide

Axes = int | tuple[int, ...]


def distinct_axes(listed: Sequence[int], rank: int) -> tuple[int, ...]:
    """The non-negative axes, without duplicates: all three formats let a reduction list an axis twice.

    >>> distinct_axes([-1, 2], 3)
    (2,)
    """
    if listed and not -rank <= min(listed) <= max(listed) < rank:
        raise ValueError(f"the axes {list(listed)} are out of range for {rank} dimensions")
    return tuple({axis % rank for axis in listed})


def total(x: Array, *, axes: tuple[int, ...], keepdims: Flag) -> Array:
    """The sum over `axes`. Floats give float64.

    >>> total(np.array([[2**24, 1]], np.float32), axes=(1,), keepdims=False)
    array([16777217.])
    """
    if x.dtype != np.float32 or x.size < 1 << 15 or not axes:
        return widen(x).sum(axes, keepdims=keepdims)
    # This has more overhead, but needs no float64 copy, and is twice as fast along a short axis.
    output_axes = sorted(set(range(x.ndim)) - set(np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)))
    sums = np.einsum(x, range(x.ndim), output_axes, dtype=np.float64)
    return sums.reshape([n if axis in output_axes else 1 for axis, n in enumerate(x.shape)]) if keepdims else sums


@observable
def mean(x: Array, *, axes: tuple[int, ...], keepdims: Flag) -> Array:
    """The mean over `axes`. Integers round towards zero. An empty reduction gives NaN or the integer 0.

    >>> mean(np.array([[-3, -4]]), axes=(1,), keepdims=False)
    array([-3])
    """
    sums, count = total(x, axes=axes, keepdims=keepdims), math.prod([x.shape[axis] for axis in axes])
    if x.dtype.kind not in "iu":
        return sums / count
    return divide(sums, np.array(max(count, 1), sums.dtype)).astype(x.dtype)


def extreme(x: Array, *, axes: Axes, largest: bool, keepdims: Flag) -> Array:
    """The largest or the smallest value over `axes`. NaN propagates. An empty reduction gives the opposite limit.

    >>> extreme(np.zeros((1, 0), np.int8), axes=1, largest=True, keepdims=False)
    array([-128], dtype=int8)
    """
    low, high = (
        (-np.inf, np.inf) if is_float(x.dtype) else (False, True) if x.dtype == bool else get_integer_range(x.dtype)
    )
    return x.max(axes, keepdims=keepdims, initial=low) if largest else x.min(axes, keepdims=keepdims, initial=high)


def log_sum_exp(x: Array, *, axes: Axes, keepdims: Flag) -> Array:
    """log(sum of exp(x)) over `axes`, with the largest value subtracted so that exp cannot overflow.

    >>> log_sum_exp(np.array([[1000.0, -np.inf]]), axes=1, keepdims=False)
    array([1000.])
    """
    largest = value_of(widen(x)).max(axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    y = np.log(np.exp(widen(x) - shift).sum(axes, keepdims=True)) + shift
    return y if keepdims else y.squeeze(axes)


def _scan(accumulate: Callable[..., Any], identity: int, x: Array, axis: int, exclusive: bool, reverse: bool) -> Any:
    terms = np.moveaxis(widen(x), axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        terms = np.concatenate([np.full((1, *terms.shape[1:]), identity, terms.dtype), terms])[:-1]
    totals = accumulate(terms, axis=0).astype(terms.dtype, copy=False)
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis)


def cumsum(x: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    """Running sums along `axis`: y[i] = x[0] + ... + x[i]. Floats give float64, and integers wrap around.

    `exclusive` omits x[i] itself, and `reverse` runs from the end.

    >>> cumsum(np.array([1, 2, 3]), axis=0, exclusive=True, reverse=True)
    array([5, 3, 0])
    """
    return _scan(np.cumsum, 0, x, axis, exclusive, reverse)


def cumprod(x: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    """Running products, with the options of `cumsum`.

    >>> cumprod(np.array([2, 3, 4]), axis=0, exclusive=True, reverse=False)
    array([1, 2, 6])
    """
    return _scan(np.cumprod, 1, x, axis, exclusive, reverse)


def _bound_log_cumsum_exp(kernel: Any, x: Any, *, axis: int) -> Bounded:
    y, arithmetic = kernel(value_of(x), axis=axis), arithmetic_of(x)
    # Each iteration rounds a total and takes an exp and a log near 1, and none amplifies an earlier error.
    terms = np.cumsum(np.where(np.isfinite(y), np.abs(y), 0) + 8, axis)
    return Bounded(y, arithmetic.unit * terms + np.maximum.accumulate(error_of(x), axis), arithmetic)


@bounded_by(_bound_log_cumsum_exp)
def log_cumsum_exp(x: Array, *, axis: int) -> Array:
    """`log_sum_exp` of every prefix along `axis`.

    >>> log_cumsum_exp(np.array([-np.inf, 1000.0, 0.0]), axis=0)
    array([ -inf, 1000., 1000.])
    """
    return np.logaddexp.accumulate(widen(x), axis)
