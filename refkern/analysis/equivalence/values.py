"""Conversions and measures of tensor values."""

import functools
import math
from typing import Any, TypeIs

import numpy as np

from refkern.analysis.equivalence.trace import RecordedValue
from refkern.ir.graph import Value
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array, get_integer_range, is_float
from refkern_kernels.accuracy import Arithmetic

# Attention masks are -10,000 or lower. They are no part of a tensor's signal, and would drown it in any norm.
MASK_THRESHOLD = -9e3
MIN_LARGE_SIZE = 1024  # From this size on, a pass over an array costs more than a NumPy call.


@functools.cache
def _classify_dtype(dtype: np.dtype) -> tuple[bool, bool]:
    return is_float(dtype), dtype.kind not in "OSUc"


def is_float_array(value: Value) -> TypeIs[Array]:
    return isinstance(value, np.ndarray) and _classify_dtype(value.dtype)[0]


def is_numeric_array(value: Value) -> TypeIs[Array]:
    """Whether `value` is a non-empty array of real numbers, integers or booleans."""
    return isinstance(value, np.ndarray) and _classify_dtype(value.dtype)[1] and value.size > 0


def is_narrow_float(value: Value) -> TypeIs[Array]:
    return is_float_array(value) and value.itemsize < 4


@functools.cache
def get_unit_roundoff(dtype: np.dtype) -> float:
    return Arithmetic.of(dtype).unit


def decode(stored: RecordedValue, quantization: Quantization | None = None) -> RecordedValue:
    """The real values of a quantized or 16-bit tensor in float32. Other values pass through."""
    if quantization and isinstance(stored, np.ndarray):
        scale, zero_point = quantization.broadcast_parameters(stored.shape)
        if scale.dtype == np.float32 and stored.itemsize <= 2:  # Then float32 gives the same result as float64.
            zero_point = zero_point.astype(np.float32)
        return np.asarray((stored.astype(np.float32) - zero_point) * scale, np.float32).reshape(stored.shape)
    return stored.astype(np.float32) if is_narrow_float(stored) else stored


def to_lsb_units(real: Array, quantization: Quantization) -> Array:
    """Quantize without rounding or saturating."""
    scale, zero_point = quantization.broadcast_parameters(real.shape)
    units = np.asarray(np.divide(real, scale, dtype=np.float64))
    units += zero_point
    return units.reshape(real.shape)


def encode(real: Array, dtype: np.dtype, quantization: Quantization | None = None) -> Array:
    if quantization is None:
        return np.asarray(real).astype(dtype, copy=False)
    units = to_lsb_units(real, quantization)
    if is_float(dtype):
        largest = Arithmetic.of(dtype).largest
        return np.asarray(units.clip(-largest, largest)).astype(dtype)
    units[np.isnan(units)] = 0
    return np.asarray(np.rint(units, out=units).clip(*get_integer_range(dtype), out=units)).astype(dtype)


def get_real_range(dtype: np.dtype, quantization: Quantization) -> tuple[float, float]:
    """The least and greatest real value that a quantized tensor can hold."""
    ends = (-(largest := Arithmetic.of(dtype).largest), largest) if is_float(dtype) else get_integer_range(dtype)
    low, high = (float(quantization.scale.max()) * (end - quantization.zero_point.astype(float)) for end in ends)
    return float(low.min()), float(high.max())


def compute_float_lsb(x: Array) -> Array:
    """The spacing of a narrow float type around each element. Zeros and ones alone are exact, as in a mask."""
    arithmetic, magnitude = Arithmetic.of(x.dtype), np.abs(x.astype(np.float32))
    # Converters raise a constant below the smallest subnormal, such as an epsilon, to twice that number.
    lsb = 2 * arithmetic.unit * np.maximum(magnitude, 2 * arithmetic.smallest)
    is_exact = ~np.isfinite(magnitude) | ((magnitude == 1) & np.isin(magnitude.flat[:1024], (0, 1)).all())
    return np.where(is_exact, 0, lsb).astype(np.float32)


def is_identical(a: Value, b: Value) -> bool:
    """Whether two arrays have the same shape and elements. NaN equals NaN."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or a.shape != b.shape:
        return False
    if a.dtype == b.dtype and a.size <= MIN_LARGE_SIZE and a.dtype.kind != "O" and a.tobytes() == b.tobytes():
        return True
    if not a.dtype.kind == b.dtype.kind == "f":
        return bool(np.array_equal(a, b))
    if a is b or not (differs := np.asarray(a != b)).any():
        return True
    first = differs.argmax()
    return bool(np.isnan(a.flat[first]) and np.array_equal(a, b, equal_nan=True))


def compute_difference(a: Array, b: Array) -> Array:
    """|a - b| in float64: 0 where both are the same infinity or NaN, and infinite where only one is."""
    difference = np.asarray(np.subtract(a, b, dtype=np.float64))
    np.abs(difference, out=difference)
    if not (is_float_array(a) or is_float_array(b)):
        return np.asarray(np.maximum(difference, a != b))  # float64 does not separate integers above 2^53.
    if difference.max(initial=0) < np.inf:
        return difference
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(difference), np.inf, difference))


def compute_rms(x: Any) -> float:
    flat = np.asarray(x).ravel("K")
    # Within these limits, no square that matters has left the range of float32.
    if flat.dtype == np.float32 and flat.size > MIN_LARGE_SIZE and 1e-20 < (total := float(flat @ flat)) < np.inf:
        return math.sqrt(total / flat.size)
    flat = flat.astype(np.float64, copy=False)
    return float(np.sqrt(flat @ flat / flat.size)) if flat.size else 0.0


def find_signal_elements(x: Array) -> Array:
    """Where `x` is finite and, if it consists of small values and mask values, not masked."""
    is_finite = np.isfinite(x)
    is_masked = x <= MASK_THRESHOLD
    if is_masked.any() and np.abs(x[~is_masked & is_finite]).max(initial=0) < -MASK_THRESHOLD / 2:
        return is_finite & ~is_masked if not is_masked.all() else is_finite
    return np.asarray(is_finite)


def is_all_signal(x: Array) -> bool:
    """Whether `x` is finite and has no mask value, so that no elements need to be selected."""
    return bool(x.min(initial=0) > MASK_THRESHOLD and x.max(initial=0) < np.inf)


def select_signal(x: Array) -> Array:
    return x if is_all_signal(x) else x[find_signal_elements(x)]


def compute_relative_error(actual: Array, expected: Array) -> float:
    """The RMS of `actual - expected` over that of `expected`, both over the signal elements of `expected`."""
    is_float32 = actual.dtype == expected.dtype == np.float32
    if is_float32 and is_all_signal(expected) and (error := compute_rms(actual - expected)) < np.inf:
        return error / (compute_rms(expected) or 1)
    is_signal = find_signal_elements(expected)
    error = compute_rms(compute_difference(actual, expected)[is_signal])
    return error / (compute_rms(expected[is_signal]) or 1)


def compute_distance(a: Array, b: Array) -> Array:
    """The mean of |a - b| / (|a| + |b|) along the last axis, where either is nonzero. No outlier can dominate it.

    It is 0 for equal values, about 3 times the relative error for noisy ones, and about 0.7 for unrelated ones.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    ratio = np.abs(a - b) / (np.abs(a) + np.abs(b))
    if (is_undefined := np.isnan(ratio)).any():
        ratio = np.where(is_undefined, (a != b) & ~(np.isnan(a) & np.isnan(b)), ratio)
        return ratio.sum(-1) / np.maximum(((a != 0) | (b != 0)).sum(-1), 1)
    return ratio.mean(-1)


def has_same_elements(a: Value, b: Value) -> bool:
    """Whether two arrays hold the same elements in any order, up to the last bits of float32."""
    if not (is_numeric_array(a) and is_numeric_array(b)) or a.size != b.size:
        return False
    a, b = (np.sort(x.astype(np.float32), None) for x in (a, b))
    return bool(np.allclose(a, b, rtol=2 * get_unit_roundoff(a.dtype), atol=0, equal_nan=True))


def is_mask(value: Value) -> bool:
    """Whether `value` is an additive mask. Frameworks differ in its constant, which no later op depends on."""
    return is_float_array(value) and bool((value <= MASK_THRESHOLD).any() and not value[value > MASK_THRESHOLD].any())


def is_discrete(value: Value) -> bool:
    """Whether very different operands would give the same `value`, as with an index, a one-hot vector or zeros."""
    if not is_float_array(value):
        return True
    finite = value[np.isfinite(value)]
    is_uniform = finite.size > 1 and finite.min() == finite.max() and finite[0] % 0.5 == 0
    return bool(is_uniform or np.isin(finite, (-1, 0, 1)).all())


def fit_gain(value: Array, expected: Array) -> float | None:
    """The least-squares factor between two tensors, to 3 digits, if it explains most of their difference."""
    is_signal = find_signal_elements(expected)
    a, b = value[is_signal].astype(np.float64), expected[is_signal].astype(np.float64)
    if a.size < 2 or not np.isfinite(a).all() or not b.any():
        return None
    gain = float(a @ b / (b @ b))
    return (
        1 + float(f"{gain - 1:.3g}")
        if compute_rms(a - gain * b) < min(compute_rms(a - b), compute_rms(a) / 2) / 2
        else None
    )
