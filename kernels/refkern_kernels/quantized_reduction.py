"""Means, sums and products of quantized values. Results are not yet saturated.

The rules for means and sums start from `total`, the exact sum of `count` quantized values.
"""

from collections.abc import Callable

import numpy as np

from refkern_kernels import reduction
from refkern_kernels._arrays import Array
from refkern_kernels._backend.loops import map_elements
from refkern_kernels._overflow import is_monitoring, report_overflow
from refkern_kernels.pooling import cells_inside, sum_pool
from refkern_kernels.quantization import Encoding, saturate
from refkern_kernels.rounding import (
    DOUBLE,
    SHORT,
    MultiplyAdd,
    double_rounding,
    fixed_point,
    multiply_then_add,
    round_half_away,
    saturating_double_rounding,
)
from refkern_kernels.window import Window


def mean_in_fixed_point(total: Array, count: int, source: Encoding, target: Encoding) -> Array:
    """The division by the count goes into the fixed-point multiplier, which is truncated for it.

    >>> units = Encoding(np.float32(1), 0, np.dtype(np.int8))
    >>> mean_in_fixed_point(np.array([10, 11]), 3, units, units)
    array([3, 4])
    """
    q, e = map(int, fixed_point(float(source.scale) / float(target.scale)))
    bits = min(count.bit_length() - 1, 32, 31 + e)
    q, e = (q << bits) // count, e - bits
    centred = total - count * source.zero_point
    if e > 0 or count >= 1 << 16:
        return saturating_double_rounding(centred, q, e) + target.zero_point
    return map_elements(double_rounding, np.asarray(centred), q, e, dtype=np.int64) + target.zero_point


def mean_with_rounded_offset(
    total: Array, count: int, source: Encoding, target: Encoding, *, rounding: Callable[..., Array]
) -> Array:
    """The quantized values and the input's zero point are rescaled separately, so that each is rounded."""
    offset = source.zero_point * source.scale / target.scale
    offset = int(offset + np.copysign(np.float32(0.5), offset))
    return rounding(total, source.scale / (count * target.scale)) + target.zero_point - offset


def _rescale_in_float32(
    total: Array, count: int, source: Encoding, target: Encoding, weight: np.float32, multiply_add: MultiplyAdd
) -> Array:
    """One float32 product, and one offset for both zero points that is added before rounding, with ties to even."""
    ratio = source.scale / target.scale * weight
    offset = multiply_add(np.float32(-count * source.zero_point), ratio, target.zero_point)
    return np.rint(multiply_add(total.astype(np.float32), ratio, offset))


def mean_in_float32(
    total: Array, count: int, source: Encoding, target: Encoding, *, multiply_add: MultiplyAdd = multiply_then_add
) -> Array:
    """The multiplier holds the float32 reciprocal of the count."""
    return _rescale_in_float32(total, count, source, target, 1 / np.float32(count), multiply_add)


def sum_in_fixed_point(total: Array, count: int, source: Encoding, target: Encoding) -> Array:
    """The exact sum of the centred values, rescaled."""
    return DOUBLE(total - count * source.zero_point, source.scale, divisor=target.scale) + target.zero_point


def sum_in_float32(
    total: Array, count: int, source: Encoding, target: Encoding, *, multiply_add: MultiplyAdd = multiply_then_add
) -> Array:
    """As `mean_in_float32`, without the division."""
    return _rescale_in_float32(total, count, source, target, np.float32(1), multiply_add)


def sum_with_float32_offset(
    total: Array, count: int, source: Encoding, target: Encoding, *, multiply_add: MultiplyAdd = multiply_then_add
) -> Array:
    """The quantized values and the input's zero point are rescaled separately in float32, with ties away from zero."""
    ratio = source.scale / target.scale
    offset = -source.zero_point * ratio * count
    return round_half_away(multiply_add(total.astype(np.float32), ratio, offset)) + target.zero_point


def product(factors: Array, source: Encoding, target: Encoding) -> Array:
    """The product along the first axis. Each of the n factors applies the nth root of the rescaling, and is rounded.

    The running product has 32 bits, and wraps around.

    >>> units = Encoding(np.float32(1), 0, np.dtype(np.int8))
    >>> product(np.array([[2], [3], [-4]]), units, units)
    array([-24])
    """
    multiplier = fixed_point(float(source.scale) / float(target.scale) ** (1 / len(factors)))
    running, *others = source.steps(factors)
    first_overflow = np.zeros_like(running)  # The first value that did not fit, or 0.
    for factor in (*others, 1):
        exact = SHORT.apply(running * factor, *multiplier)
        running = exact.astype(np.int32).astype(np.int64)
        first_overflow = np.where((first_overflow == 0) & (exact != running), exact, first_overflow)
    if is_monitoring() and first_overflow.any():
        unwrapped = np.nan_to_num(source.reals(factors).prod(axis=0, dtype=np.float64) / target.scale)
        expected, wrapped = (saturate(np.rint(y) + target.zero_point, target.dtype) for y in (unwrapped, running))
        report_overflow("running product", first_overflow, np.int32, expected, wrapped, is_emulated=True)
    return running + target.zero_point


def cumsum(x: Array, source: Encoding, target: Encoding, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    """Running sums of 8-bit values, with 19 fractional bits that make the rescaling's first rounding negligible."""
    sums = reduction.cumsum(source.steps(x), axis=axis, exclusive=exclusive, reverse=reverse)
    return DOUBLE(sums << 19, source.scale, 2.0**-19, target.scale) + target.zero_point


def average_pool(x: Array, *, window: Window) -> Array:
    """The mean of the quantized values in each window, with ties away from zero. Padding is not counted.

    >>> average_pool(np.array([-2, -1, 2]).reshape(1, 3, 1), window=Window.of([2])).ravel()
    array([-2,  1])
    """
    total, count = sum_pool(x, window=window), cells_inside(x.shape[1:-1], window)
    return np.sign(total) * ((np.abs(total) + count // 2) // count)
