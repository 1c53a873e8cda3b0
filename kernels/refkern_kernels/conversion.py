"""Conversions between dtypes."""

from functools import cache
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, get_integer_range, is_float, widen


@cache
def finite_range(dtype: Any) -> tuple[float, float]:
    """The minimum and maximum finite value of an integer or float dtype.

    >>> finite_range(np.float16)
    (-65504.0, 65504.0)
    """
    if not is_float(dtype):
        return get_integer_range(dtype)
    if np.issubdtype(dtype, np.floating):
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


def _find_overflows(x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Where floats are too low for an integer type, and where they are too high or NaN."""
    (minimum, maximum), truncated = get_integer_range(dtype), np.trunc(widen(x))
    return truncated < float(minimum), ~(truncated < float(maximum + 1))


def truncate(x: Array, dtype: np.dtype) -> Array:
    """Convert floats to integers, rounding toward zero. Out-of-range values saturate, and NaN counts as too high.

    >>> truncate(np.array([-1.9, 300]), np.dtype(np.int8))
    array([ -1, 127], dtype=int8)
    """
    limits = np.array(get_integer_range(dtype), dtype)
    return np.select(_find_overflows(x, dtype), list(limits), x.astype(dtype))


def is_truncation(y: Array, x: Array, dtype: np.dtype) -> bool:
    """Whether y equals x cast to the integer `dtype` wherever that is in range. C leaves the rest undefined.

    >>> is_truncation(np.int8([-1, 44]), np.array([-1.9, 300]), np.dtype(np.int8))
    True
    """
    if not is_float(x.dtype) or "int" not in dtype.name or (y.shape, y.dtype) != (x.shape, dtype):
        return False
    low, high = _find_overflows(x, dtype)
    return bool((low | high | (y == widen(x).astype(dtype))).all())


def bitcast(x: Array, dtype: np.dtype) -> Array:
    """The same bytes read as another type. A narrower type adds a last axis, and a wider one removes it.

    ONNX allows only types of the same width.

    >>> bitcast(np.uint16([258]), np.dtype(np.uint8))
    array([[2, 1]], dtype=uint8)
    """
    shape = x.shape
    if x.itemsize > dtype.itemsize:
        shape = (*shape, x.itemsize // dtype.itemsize)
    elif x.itemsize < dtype.itemsize:
        if shape[-1:] != (dtype.itemsize // x.itemsize,):
            raise ValueError(
                f"x is {x.dtype} {list(shape)}, "
                f"expected a last axis of {dtype.itemsize // x.itemsize} to form one {dtype}"
            )
        shape = shape[:-1]
    return x.ravel().view(dtype).reshape(shape)


def bucketize(x: Array, boundaries: Any) -> Array:
    """How many of the sorted boundaries are not above each element, as int32. Integers are compared as float32.

    >>> bucketize(np.array([0, 1, 5]), [1, 3])
    array([0, 1, 2], dtype=int32)
    """
    if list(boundaries) != sorted(boundaries):
        raise ValueError("boundaries are not sorted, expected ascending order")
    floats = x if is_float(x.dtype) else x.astype(np.float32)
    return np.searchsorted(boundaries, floats, side="right").astype(np.int32)
