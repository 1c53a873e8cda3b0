"""Softmax and related ops on quantized values, along the last axis. Results are not yet saturated."""

import functools
import math
from collections.abc import Callable

import numpy as np

from refkern_kernels import fixed_point as fixed
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend.jit import clamp
from refkern_kernels._backend.loops import map_elements
from refkern_kernels.quantization import Encoding
from refkern_kernels.quantized_tables import in_float32, interpolate_512, sample_512
from refkern_kernels.rounding import (
    MultiplyAdd,
    double_rounding,
    fixed_point,
    multiply_then_add,
    round_half_away,
    shift_half_away,
    shift_half_up,
)


def _compute_differences(x: Array) -> Array:
    """The maximum of each row minus each element, in LSB."""
    return np.subtract(x.max(axis=-1, keepdims=True), x, dtype=np.int64)


def _derive_exponent_multiplier(scale: float) -> tuple[Array, Array]:
    if not scale * 2**26 > 1:
        raise ValueError(
            f"beta times the input scale is {scale}, which is too small for fixed point (expected > 2^-26)"
        )
    return fixed_point(min(scale * 2**26, 2**31 - 1))


@functools.lru_cache(maxsize=256)
def _build_exp_table(scale: float) -> tuple[Array, Array]:
    """-scale * d with five integer bits, for the differences d that fit; and its exp for all 256 differences."""
    q, e = _derive_exponent_multiplier(scale)
    exponents = double_rounding(-np.arange(min(256, math.floor(31 * 2.0 ** (26 - e)) + 1)), q, e)
    return exponents, np.pad(fixed.exp_of_negative(exponents, 5), (0, 256 - len(exponents)))


def _sum_with_12_integer_bits(fractions: Array) -> Array:
    """Runtimes fail on a sum of 4096 or more. Here it takes the further bits that it needs."""
    return shift_half_up(fractions, 12).sum(axis=-1, keepdims=True)


def softmax_in_fixed_point(x: Array, source: Encoding, target: Encoding, *, beta: float) -> Array:
    """Softmax of 8-bit values in 32-bit fixed point. The output range spans [0, 1), regardless of its scale.

    >>> encoding = Encoding(np.float32(math.log(3)), 0, np.dtype(np.uint8))
    >>> softmax_in_fixed_point(np.array([0, 1]), encoding, encoding, beta=1.0)
    array([ 64, 192])
    """
    if x.itemsize > 1 and np.ptp(x) > 255:
        raise ValueError(f"the quantized values span {np.ptp(x)}, expected at most 255 (8 bits)")
    exponentials = _build_exp_table(beta * float(source.scale))[1].take(_compute_differences(x))
    total = _sum_with_12_integer_bits(exponentials)
    inverse = map_elements(_compute_reciprocal_fraction, total, dtype=np.int64)
    shift = fixed.bit_length(total) - 1 + 12 - 8 * target.dtype.itemsize
    return shift_half_up(fixed.multiply(inverse, exponentials), shift) + get_integer_range(target.dtype)[0]


def _compute_reciprocal_fraction(total: Array) -> Array:
    return fixed.reciprocal(total)[0]


def _compute_float32_exponentials(x: Array, scale: np.float32) -> tuple[Array, Array]:
    """exp(-scale * difference), and each row's sum of them added from left to right."""
    exponentials = in_float32(np.exp)(-scale * np.arange(256, dtype=np.float32))[_compute_differences(x)]
    return exponentials, exponentials.cumsum(axis=-1)[..., -1:]


def softmax_in_float32(x: Array, source: Encoding, target: Encoding, *, beta: float) -> Array:
    """Softmax of 8-bit values in float32."""
    exponentials, total = _compute_float32_exponentials(x, source.scale * np.float32(beta))
    probabilities = exponentials * (1 / (total * target.scale))
    return (
        np.floor(probabilities + 0.5)
        if target.dtype == np.uint8
        else round_half_away(probabilities) + target.zero_point
    )


def softmax_by_16_bit_table(
    x: Array, source: Encoding, target: Encoding, *, beta: float, rounding: Callable[..., Array]
) -> Array:
    """Softmax of 8-bit values, with exponentials in 65535ths and one fixed-point multiplier per row.

    >>> from refkern_kernels.rounding import DOUBLE
    >>> source, target = (Encoding(np.float32(scale), 0, np.dtype(np.uint8)) for scale in (math.log(3), 1 / 256))
    >>> softmax_by_16_bit_table(np.array([0, 1]), source, target, beta=1.0, rounding=DOUBLE)
    array([ 64, 192])
    """
    table = in_float32(np.exp)(-source.scale * np.float32(beta) * np.arange(256, dtype=np.float32)) * 65535
    exponentials = round_half_away(table).astype(np.int64)[_compute_differences(x)]
    total = exponentials.sum(axis=-1, keepdims=True).astype(np.float32)
    return rounding(exponentials, 1 / (total * target.scale)) + target.zero_point


@functools.cache
def _build_int16_softmax_tables(float_type: type) -> tuple[Array, Array]:
    """exp on [-10, 0], and 1 / (1 + x) on [0, 1]."""
    lsb = float_type(1) / 65535
    exp = sample_512(in_float32(np.exp), float_type(10) / 65535, 32767, 2 * lsb)
    return exp, sample_512(lambda x: 1 / (1 + x), lsb, -32768, 2 * lsb)


def softmax_of_int16(x: Array, source: Encoding, target: Encoding, *, beta: float, tables: type) -> Array:
    """Softmax from int16 to scale 2^-15, by interpolating in two tables that are built in the type `tables`.

    Exponents below -10 count as -10, so a long row assigns measurable probability to negligible elements.
    """
    multiplier = float(source.scale * np.float32(beta)) / (10 / 65535)
    q, e = fixed_point(min(multiplier, 65536.0))  # 1 LSB then spans the table, and more would overflow.
    exp_table, inverse_table = _build_int16_softmax_tables(tables)
    exponentials = map_elements(_interpolate_exp, _compute_differences(x), int(q), int(e), exp_table, dtype=np.int64)
    total = exponentials.sum(axis=-1, keepdims=True)
    inverse = map_elements(_interpolate_reciprocal, total, inverse_table, dtype=np.int64)
    return shift_half_up(exponentials * inverse, fixed.bit_length(total) - 1)


def _interpolate_exp(difference: Array, q: int, e: int, table: Array) -> Array:
    return interpolate_512(table, clamp(double_rounding(-difference, q, e) + 32767, -32768, 32767))


def _interpolate_reciprocal(total: Array, table: Array) -> Array:
    """1 / m, where m in [1, 2) is `total` divided by a power of two."""
    above_one = shift_half_up(total << 17, fixed.bit_length(total)) - (1 << 16)
    return interpolate_512(table, clamp(above_one - 32768, -32768, 32767))


def log_softmax_in_fixed_point(x: Array, source: Encoding, target: Encoding) -> Array:
    """Log-softmax from 8-bit values to scale 1/16, with the maximum as zero point, in 32-bit fixed point."""
    differences, (exponents, exponentials) = _compute_differences(x), _build_exp_table(float(source.scale))
    total = _sum_with_12_integer_bits(exponentials[differences])
    excess = np.maximum(fixed.bit_length(total) - 31, 0)
    log_total = fixed.log_of_at_least_one(total >> excess, 12, 5) + excess * fixed.constant(math.log(2), 5)
    values = shift_half_away(exponents.take(differences, mode="clip") - log_total, 22)
    return np.where(differences < len(exponents), values, -255) + get_integer_range(target.dtype)[1]


def log_softmax_in_float32(
    x: Array, source: Encoding, target: Encoding, *, multiply_add: MultiplyAdd = multiply_then_add
) -> Array:
    """Log-softmax of 8-bit values in float32, with ties to even."""
    log_total = in_float32(np.log)(_compute_float32_exponentials(x, source.scale)[1])
    offset = multiply_add(source.scale, x.max(axis=-1, keepdims=True).astype(np.float32), log_total) / target.scale
    return np.rint(multiply_add(source.scale / target.scale, x.astype(np.float32), -offset)) + target.zero_point


def l2_normalize(x: Array, source: Encoding, target: Encoding) -> Array:
    """Each row of 8-bit values divided by its L2 norm, at scale 1/128 around the mid-range. The input scale cancels.

    >>> encoding = Encoding(np.float32(1), 0, np.dtype(np.int8))
    >>> l2_normalize(np.array([3, -4]), encoding, encoding)
    array([  77, -102])
    """
    values = source.steps(x)
    q, e = fixed.inverse_sqrt((values * values).sum(axis=-1, keepdims=True))
    return double_rounding(values << 7, q, e) + 128 if target.dtype == np.uint8 else double_rounding(values, q, e + 7)
