"""Activations that runtimes compute on quantized values by integer algorithms. Results are not yet saturated."""

import functools
import math

import numpy as np

from refkern_kernels import fixed_point as fixed
from refkern_kernels._arrays import Array
from refkern_kernels.quantization import Encoding
from refkern_kernels.rounding import (
    Rounding,
    double_rounding,
    fixed_point,
    saturating_double_rounding,
    shift_half_away,
    shift_half_up,
)


def leaky_relu(x: Array, source: Encoding, target: Encoding, *, alpha: float, rounding: Rounding) -> Array:
    """x where it is not negative, and alpha * x elsewhere, each with its own multiplier."""
    centred = source.steps(x)
    positive, negative = (rounding(centred, source.scale, slope, target.scale) for slope in (1.0, alpha))
    return np.where(centred >= 0, positive, negative) + target.zero_point


def hard_swish(x: Array, source: Encoding, target: Encoding, *, is_symmetric: bool = True) -> Array:
    """x * clip(x / 6 + 1 / 2, 0, 1) on 8-bit values, as a product of two 16-bit factors.

    The product is truncated where the factors are rounded, which offsets their bias. If `is_symmetric`, it is
    truncated toward zero and shifts round ties away from zero. Otherwise it is floored and ties go up, as in NEON.

    >>> eighths = Encoding(np.float32(0.125), 0, np.dtype(np.int8))
    >>> hard_swish(np.array([-32, -12, 12, 32]), eighths, eighths)
    array([ 0, -3,  9, 32])
    """
    shifted, shifted_scale = source.steps(x) << 7, source.scale / 128

    def derive_16_bit_multiplier(multiplier: np.float32) -> tuple[Array, int]:
        q, e = fixed_point(multiplier)
        return np.minimum(shift_half_up(q, 16), 0x7FFF), int(e)

    (q, e), (gate_q, gate_e) = (
        derive_16_bit_multiplier(shifted_scale / target.scale),
        derive_16_bit_multiplier(shifted_scale / np.float32(3 / 32768)),
    )
    if e > 0:
        raise ValueError(
            f"the output scale is {target.scale}, expected more than 1/128 of the input scale {source.scale}"
        )
    # x / 3 saturates at ±1. The last doubling comes after the multiplier, which may be as small as 1/2.
    third = fixed.multiply(fixed.times_power_of_two(shifted, max(gate_e - 1, 0), 16), gate_q, 16)
    shift = shift_half_away if is_symmetric else shift_half_up
    third = fixed.times_power_of_two(third, 1, 16) if gate_e > 0 else shift(third, -gate_e)
    product = ((third + (1 << 15)) >> 1) * fixed.multiply(shifted, q, 16)
    return shift(np.sign(product) * (np.abs(product) >> 15) if is_symmetric else product >> 15, -e) + target.zero_point


def inverse_sqrt(x: Array, source: Encoding, target: Encoding) -> Array:
    """1 / sqrt(x) through a result with 20 fractional bits. Zero gives the maximum quantized value."""
    centred = source.steps(x)
    q, e = fixed.inverse_sqrt(np.maximum(centred, 0))
    root = double_rounding(1, q, e + 20)
    q, e = fixed_point(1 / (math.sqrt(source.scale) * float(target.scale)))
    return np.where(centred > 0, saturating_double_rounding(root, q, e - 20) + target.zero_point, 32767)


def _to_fixed_point(x: Array, source: Encoding) -> tuple[Array, Array]:
    """x with four integer bits, and where it is too large for them."""
    centred, (q, e) = source.steps(x), fixed_point(float(source.scale) * 2**27)
    is_saturated = np.abs(centred) >= math.floor(15 * 2.0 ** (27 - e))
    return double_rounding(np.where(is_saturated, 0, centred), q, e), is_saturated


def logistic_in_fixed_point(x: Array, source: Encoding, target: Encoding) -> Array:
    """The logistic function from int8 to int8 with scale 1/256, in 32-bit fixed point."""
    value, is_saturated = _to_fixed_point(x, source)
    return np.where(is_saturated, 256 * (x > source.zero_point), shift_half_away(fixed.logistic(value, 4), 23)) - 128


def tanh_in_fixed_point(x: Array, source: Encoding, target: Encoding) -> Array:
    """tanh from int8 to int8 with scale 1/128, in 32-bit fixed point."""
    value, is_saturated = _to_fixed_point(x, source)
    return np.where(is_saturated, np.where(x > source.zero_point, 128, -128), shift_half_away(fixed.tanh(value, 4), 24))


def logistic_in_16_bits(x: Array, source: Encoding, target: Encoding) -> Array:
    """The logistic function from int16 with scale 2^-12 to scale 2^-15, in 16-bit fixed point."""
    return fixed.logistic(source.steps(x), 3, 16)


def tanh_in_16_bits(x: Array, source: Encoding, target: Encoding) -> Array:
    """tanh from int16 with a power-of-two scale to scale 2^-15, in 16-bit fixed point."""
    return fixed.tanh(fixed.times_power_of_two(source.steps(x), 12 + round(math.log2(source.scale)), 16), 3, 16)


@functools.cache
def _build_logistic_table() -> Array:
    """65536 * logistic(i / 24) for i below 256, each raised by half the midpoint error of the next segment."""
    start, middle, end = (65536 / (1 + np.exp(-(np.arange(255) + offset) / 24)) for offset in (0, 0.5, 1))
    return np.append(np.rint(start + (middle - (start + end) / 2) / 2), 65535).astype(np.int64)


def _read_logistic_table(x: Array, source: Encoding, bits: int, limit: int) -> tuple[Array, Array]:
    """Whether x is negative, and the table at |x| * 3 * 4096 / 2^bits, with `bits` more fractional bits."""
    multiplier, shift = float(source.scale) * 3 * 4096, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    position = shift_half_up(source.steps(x) * int(multiplier), shift)
    index, fraction = np.divmod(np.abs(position), 1 << bits)
    low, high = (_build_logistic_table().take(i, mode="clip") for i in (index, index + 1))
    return position < 0, np.where(index >= 255, limit << bits, (low << bits) + fraction * (high - low))


def logistic_of_int16(x: Array, source: Encoding, target: Encoding) -> Array:
    """The logistic function from int16 to scale 2^-15, interpolated in a table of its upper half.

    >>> encoding = Encoding(np.float32(1 / 4096), 0, np.dtype(np.int16))
    >>> logistic_of_int16(np.array([-4096, 0, 4096]), encoding, encoding)
    array([ 8812, 16384, 23956])
    """
    negative, upper = _read_logistic_table(x, source, 9, 0xFFFE)
    return np.where(negative, 32768 - shift_half_up(upper, 10), shift_half_up(upper, 10))


def tanh_of_int16(x: Array, source: Encoding, target: Encoding) -> Array:
    """tanh(x) = 2 * logistic(2 x) - 1 from int16 to scale 2^-15, by the same table."""
    negative, upper = _read_logistic_table(x, source, 8, 0xFFFF)
    return np.where(negative, -1, 1) * (shift_half_up(upper, 8) - 32768)
