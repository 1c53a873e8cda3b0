"""Elementwise arithmetic on quantized values. Operands broadcast, and results are not yet saturated."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refkern_kernels import fixed_point as fixed
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend.jit import get_exponent
from refkern_kernels._backend.loops import build_quantize_loop
from refkern_kernels._backend.tiling import per_element
from refkern_kernels.quantization import Encoding
from refkern_kernels.rounding import (
    DOUBLE,
    MultiplyAdd,
    Rounding,
    fixed_point,
    high_product,
    multiply_then_add,
    round_half_away,
    saturating_double_rounding,
    shift_half_away,
    shift_half_up,
)

Rescale = Callable[..., Array]


def shift_then_rescale(steps: Array, bits: int, ratio: Any) -> Array:
    return DOUBLE(steps << bits, ratio)


def rescale_in_one_shift(steps: Array, bits: int, ratio: Any) -> Array:
    """Fold the multiplier's right shift into the left shift, so that only the product is rounded."""
    q, e = fixed_point(ratio)
    return high_product(steps << max(bits + e, 0) >> max(-bits - e, 0), q)


def rescale_then_truncate(steps: Array, bits: int, ratio: Any) -> Array:
    """Round the product, but let the multiplier's right shift drop its bits."""
    q, e = fixed_point(ratio)
    return high_product(steps << bits, q) >> -e


def _align_scales(
    a: Array, b: Array, first: Encoding, second: Encoding, bits: int, widen: Rescale = shift_then_rescale
) -> tuple[Array, Array, float]:
    """Both operands at a common scale, with `bits` fractional bits below the larger scale; and that scale."""
    twice_max_scale = 2 * float(max(first.scale, second.scale))
    x, y = (
        widen(e.steps(quantized), bits, float(e.scale) / twice_max_scale) for quantized, e in ((a, first), (b, second))
    )
    return x, y, twice_max_scale / 2**bits


def add(
    a: Array,
    b: Array,
    first: Encoding,
    second: Encoding,
    target: Encoding,
    *,
    sign: int = 1,
    widen: Rescale = shift_then_rescale,
    rounding: Rounding = DOUBLE,
) -> Array:
    """a + sign * b: convert both to a finer common scale, add, and rescale the sum.

    The common scale is twice the larger one, divided by 2^20 for 8-bit values and by 2^15 for 16-bit ones.

    >>> halves, units = (Encoding(np.float32(scale), 0, np.dtype(np.int8)) for scale in (0.5, 1))
    >>> add(np.array([3, -3]), np.array([1, -1]), halves, units, units)  # 2.5 and -2.5
    array([ 3, -3])
    """
    x, y, common_scale = _align_scales(a, b, first, second, 20 if target.dtype.itemsize == 1 else 15, widen)
    return rounding(x + sign * y, common_scale, divisor=target.scale) + target.zero_point


def add_with_shared_shift(
    a: Array, b: Array, first: Encoding, second: Encoding, target: Encoding, *, sign: int = 1
) -> Array:
    """a + sign * b with integer weights of up to 21 bits and one shift, with ties up."""
    ratios = np.array([first.scale, second.scale]) / target.scale
    bits = 21 - int(np.frexp(ratios.max())[1])
    weight_a, weight_b = np.rint(np.ldexp(ratios, bits)).astype(np.int64)
    return shift_half_up(first.steps(a) * weight_a + sign * second.steps(b) * weight_b, bits) + target.zero_point


def add_powers_of_two(
    a: Array, b: Array, first: Encoding, second: Encoding, target: Encoding, *, sign: int = 1
) -> Array:
    """a + sign * b where the output's scale is each input's times 1, 2, 4...: round each to it, then add."""
    bits = [round(np.log2(target.scale)) - round(np.log2(e.scale)) for e in (first, second)]
    return shift_half_away(first.steps(a), bits[0]) + sign * shift_half_away(second.steps(b), bits[1])


def multiply(a: Array, b: Array, first: Encoding, second: Encoding, target: Encoding, *, rounding: Rescale) -> Array:
    """a * b: the exact product of the centred values, rescaled."""
    return rounding(first.steps(a) * second.steps(b), first.scale, second.scale, target.scale) + target.zero_point


def squared_difference(a: Array, b: Array, first: Encoding, second: Encoding, target: Encoding) -> Array:
    """(a - b)^2, on a common scale that is coarse enough for the square to fit 32 bits."""
    x, y, common_scale = _align_scales(a, b, first, second, 7 if target.dtype.itemsize == 1 else 0)
    return DOUBLE((x - y) ** 2, common_scale, common_scale, target.scale) + target.zero_point


def divide(a: Array, b: Array, first: Encoding, second: Encoding, target: Encoding) -> Array:
    """a / b: the dividend, shifted to fill 32 bits, times a fixed-point reciprocal. A zero divisor counts as 1 LSB.

    >>> units = Encoding(np.float32(1), 0, np.dtype(np.int8))
    >>> divide(np.array([100, 100]), np.array([7, -3]), units, units, units)
    array([ 14, -33])
    """
    divisor = second.steps(b)
    dividend = np.where(divisor < 0, -first.steps(a), first.steps(a))
    inverse, bits = fixed.reciprocal(np.maximum(np.abs(divisor), 1))
    headroom = 31 - fixed.bit_length(np.where(dividend < 0, ~dividend, dividend))
    q, e = fixed_point(float(first.scale) / (float(second.scale) * float(target.scale)))
    quotient = high_product(dividend << headroom, inverse)
    return saturating_double_rounding(quotient, q, np.maximum(e - bits - headroom, -62)) + target.zero_point


def comparable(x: Array, source: Encoding) -> Array:
    """Values at scale 1/256, at which TFLite's 8-bit comparisons work: closer values can compare equal.

    >>> comparable(np.array([1, 2, 9]), Encoding(np.float32(0.0005), 0, np.dtype(np.int8)))
    array([0, 0, 1])
    """
    return shift_then_rescale(source.steps(x), 8, source.scale)


def comparable_int16(a: Array, b: Array, first: Encoding, second: Encoding) -> tuple[Array, Array]:
    """Both operands at 2^-13 of the larger scale, which keeps adjacent quantized values distinct.

    >>> halves, units = (Encoding(np.float32(scale), 0, np.dtype(np.int16)) for scale in (0.5, 1))
    >>> comparable_int16(np.array([2, 3]), np.array([1, 2]), halves, units)
    (array([ 8192, 12288]), array([ 8192, 16384]))
    """
    return _align_scales(a, b, first, second, 14)[:2]


def prelu(x: Array, slope: Array, source: Encoding, slopes: Encoding, target: Encoding, *, rounding: Rescale) -> Array:
    """x where it is not negative, and slope * x elsewhere, each with its own multiplier."""
    negative = multiply(x, slope, source, slopes, target, rounding=rounding)
    return np.where(source.steps(x) >= 0, rescale(x, source, target, rounding=rounding), negative)


def rescale(x: Array, source: Encoding, target: Encoding, *, rounding: Rescale) -> Array:
    """Requantize x from the `source` encoding to `target`."""
    return rounding(source.steps(x), source.scale, 1.0, target.scale) + target.zero_point


def rescale_in_float32(x: Array, source: Encoding, target: Encoding) -> Array:
    """As `rescale`, with x and its zero point multiplied separately in float32, and ties away from zero."""
    ratio = source.scale * (1 / target.scale)
    return round_half_away(x.astype(np.float32) * ratio - source.zero_point * ratio) + target.zero_point


def dequantize_apart(source: Encoding, x: Array, *, multiply_add: MultiplyAdd = multiply_then_add) -> Array:
    """scale * x - scale * zero_point in float32, which rounds up to three times where `Encoding.reals` rounds once."""
    return multiply_add(x.astype(np.float32), source.scale, -source.zero_point * source.scale)


def quantize_by_reciprocal(x: Any, target: Encoding) -> Any:
    """Multiply x by the float32 reciprocal of the scale, with ties to even."""
    return np.float64(np.rint(np.float32(x) * (np.float32(1) / target.scale))) + target.zero_point


def quantize_by_float16_reciprocal(x: Any, target: Encoding) -> Any:
    """Multiply x by the reciprocal of the scale, rounded to float16's 11 significant bits, with ties to even."""
    reciprocal = np.float64(np.float32(1) / target.scale)
    ulp = 2.0 ** (get_exponent(reciprocal) - 11)
    return np.rint(np.float64(x) * (np.rint(reciprocal / ulp) * ulp)) + target.zero_point


def quantize_to_even_code(x: Array, target: Encoding) -> Array:
    """Divide x by the scale in float32. The zero point is added before rounding, with ties to even."""
    return np.rint(x.astype(np.float32) / target.scale + np.float32(target.zero_point))


def quantize_by_division(x: Any, target: Encoding, dtype: Any = np.float32) -> Any:
    """Divide x by the scale in `dtype`, with ties away from zero."""
    return np.float64(round_half_away(dtype(x) / target.scale)) + target.zero_point


def quantize_by_float64_division(x: Any, target: Encoding) -> Any:
    """As `quantize_by_division` in float64, where fewer quotients round to a tie."""
    return quantize_by_division(x, target, np.float64)


@functools.cache
def saturating(rule: Callable[[Any, Encoding], Any]) -> Callable[..., Array]:
    """Build a vector quantizer from one of the rules above: it saturates, and NaN becomes the zero point.

    >>> halves = Encoding(np.float32(0.5), 1, np.dtype(np.int8))
    >>> saturating(quantize_by_division)(np.array([0.25, 99, np.nan], np.float32), target=halves)
    array([  2, 127,   1], dtype=int8)
    """

    @per_element
    def quantize(x: Array, *, target: Encoding) -> Array:
        quantized = np.empty(len(x), target.dtype)
        build_quantize_loop(rule)(
            x, np.float32(target.scale), target.zero_point, *get_integer_range(target.dtype), quantized
        )
        return quantized

    return quantize
