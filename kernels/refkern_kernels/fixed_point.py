"""Transcendental functions in integer arithmetic, bit-exact with the gemmlowp library.

A number of `width` bits with k integer bits is stored as round(value * 2^(width - 1 - k)). With k = 0 it is
a fraction in [-1, 1), and the largest fraction represents 1. Arrays hold these raw values in int64.
"""

import math
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels._backend.jit import clamp, get_exponent
from refkern_kernels.rounding import shift_half_away, shift_half_up


def constant(value: float, integer_bits: int = 0, width: int = 32) -> int:
    """A real number's raw value. A narrow constant is the 32-bit one, rounded again."""
    return int(shift_half_away(round(value * 2.0 ** (31 - integer_bits)), 32 - width))


def one(width: int = 32) -> int:
    return (1 << (width - 1)) - 1


def multiply(a: Any, b: Any, width: int = 32) -> Array:
    """The product, with ties up. It has as many integer bits as both factors together."""
    return np.minimum(shift_half_up(a * b, width - 1), one(width))


def times_power_of_two(x: Any, exponent: Any, width: int = 32) -> Array:
    """x * 2^exponent, saturated or rounded with ties away from zero. This also trades integer bits for precision."""
    shifted = shift_half_away(x << np.maximum(exponent, 0), np.maximum(-exponent, 0))
    return clamp(shifted, -one(width) - 1, one(width))


def bit_length(x: Any) -> Any:
    """How many bits each non-negative integer needs."""
    return np.int64(get_exponent(x))


def exp_of_negative(x: Array, integer_bits: int, width: int = 32) -> Array:
    """exp(x) as a fraction, for x <= 0.

    x is a part in [-1/4, 0) minus an integer number of quarters. The part goes through a Taylor polynomial around
    -1/8, and each set bit of the quarters multiplies that by a constant.

    >>> round(float(exp_of_negative(np.array(constant(-1.0, 5)), 5)) / 2**31, 4)
    0.3679
    """
    quarter_bit = width - 3 - integer_bits
    part = x % (1 << quarter_bit) - (1 << quarter_bit)
    quarters = (part - x) >> quarter_bit
    t = times_power_of_two(part, integer_bits, width) + constant(1 / 8, 0, width)
    t2 = multiply(t, t, width)
    high_terms = shift_half_away(multiply(t2, t2, width), 2) + multiply(t2, t, width)
    series = t + shift_half_away(multiply(high_terms, constant(1 / 3, 0, width), width) + t2, 1)
    centre = constant(math.exp(-1 / 8), 0, width)
    y = np.minimum(centre + multiply(centre, series, width), one(width))
    for bit in range(min(7, integer_bits + 2)):
        y = np.where(quarters >> bit & 1, multiply(y, constant(math.exp(-(2**bit) / 4), 0, width), width), y)
    return np.where(x == 0, one(width), np.where(quarters >= 128, 0, y))


def _compute_two_over_one_plus(x: Any, width: int) -> Array:
    """2 / (1 + x) with two integer bits, for a fraction x >= 0: three Newton steps from the best linear estimate."""

    def multiply_unsaturated(a: Any, b: Any) -> Any:  # Nothing here comes near saturating.
        return shift_half_up(a * b, width - 1)

    half, unit = shift_half_up(x + one(width), 1), constant(1, 2, width)
    y = constant(48 / 17, 2, width) + multiply_unsaturated(half, constant(-32 / 17, 2, width))
    for _ in range(3):
        residual = unit - multiply_unsaturated(half, y)
        y = y + (multiply_unsaturated(y, residual) << 2)
    return y


def one_over_one_plus(x: Array, width: int = 32) -> Array:
    """1 / (1 + x), from a fraction x >= 0 to a fraction."""
    return np.minimum(2 * _compute_two_over_one_plus(x, width), one(width))


def reciprocal(n: Array) -> tuple[Array, Array]:
    """1 / n for integers n > 0, as a 32-bit fraction and the number of bits by which to shift it right.

    >>> fraction, bits = reciprocal(np.array(5))
    >>> round(float(fraction / 2**31 / 2**bits), 6)
    0.2
    """
    bits = bit_length(n) - 1
    return one_over_one_plus((n << (62 - bits) >> 31) - (1 << 31)), bits


def logistic(x: Array, integer_bits: int, width: int = 32) -> Array:
    """1 / (1 + exp(-x)) as a fraction.

    >>> (logistic(np.array([-4096, 0, 4096]), 3, width=16) / 2**15).round(3)
    array([0.269, 0.5  , 0.731])
    """
    upper = one_over_one_plus(exp_of_negative(-np.abs(x), integer_bits, width), width)
    return np.where(x == 0, 1 << (width - 2), np.where(x > 0, upper, one(width) - upper))


def tanh(x: Array, integer_bits: int, width: int = 32) -> Array:
    """tanh(x) as a fraction, through tanh|x| = 2 / (1 + exp(-2|x|)) - 1.

    >>> round(float(tanh(np.array(constant(-1.0, 4)), 4)) / 2**31, 6)
    -0.761594
    """
    decay = exp_of_negative(-np.abs(x), integer_bits + 1, width)  # One more integer bit doubles x.
    return np.sign(x) * times_power_of_two(_compute_two_over_one_plus(decay, width) - constant(1, 2, width), 2, width)


def inverse_sqrt(n: Array) -> tuple[Array, Array]:
    """1 / sqrt(n) for integers n >= 0, as the q and e <= 0 of `rounding.fixed_point`. Zero is treated as one.

    >>> q, e = inverse_sqrt(np.array(400))
    >>> round(float(q * 2.0 ** (e - 31)), 6)
    0.05
    """
    pairs = (29 - bit_length(np.maximum(n, 2))) >> 1  # Shifting by this many pairs of bits gives [2^27, 2^29).
    scaled = n << np.maximum(2 * pairs, 0) >> np.maximum(-2 * pairs, 0)
    half, y = shift_half_away(scaled >> 1, 1), np.array(constant(1, 3))
    for _ in range(5):  # Newton's y = 1.5 y - x y^3 / 2, with three integer bits.
        cube = times_power_of_two(multiply(multiply(y, y), y), 6)
        y = times_power_of_two(multiply(constant(1.5, 3), y) - multiply(half, cube), 3)
    q, e = multiply(y, constant(math.sqrt(0.5))), pairs - 11
    return np.where(n <= 1, one(), q << np.maximum(e, 0)), np.where(n <= 1, 0, np.minimum(e, 0))


def log_of_at_least_one(x: Array, integer_bits: int, result_bits: int) -> Array:
    """ln(x) for a 32-bit x >= 1, with `result_bits` integer bits.

    x is a power of sqrt(2) times a fraction r near 2^(-1/4), and a rational function gives the logarithm of r.

    >>> round(float(log_of_at_least_one(np.array(constant(10.0, 12)), 12, 5)) / 2**26, 5)
    2.30259
    """
    root_half, fourth_root, bits = constant(math.sqrt(0.5)), 2**0.25, result_bits + 1
    shift, other_shift = 31 - bit_length(x), 31 - bit_length(multiply(x, root_half))
    r = np.minimum(times_power_of_two(multiply(x << shift, root_half), 1), times_power_of_two(x, other_shift))
    quarters = np.maximum(4 * (integer_bits - shift) - 3, 4 * (integer_bits - other_shift) - 1)
    middle = constant(1 / fourth_root)
    mean, d = shift_half_away(r + middle, 1), 2 * (r - middle)
    d2 = multiply(d, d)
    numerator = multiply(d, r) + multiply(multiply(d, d2), constant(11 / 240 * fourth_root))
    bracket = constant(2 / fourth_root - fourth_root) + d + multiply(constant(fourth_root / 20), d2)
    inverse = one_over_one_plus(multiply(mean, bracket) + multiply(constant(fourth_root / 4), d))
    integer_part = multiply(times_power_of_two(quarters, 29 - bits), constant(math.log(2)))
    return times_power_of_two(integer_part + multiply(shift_half_away(numerator, bits), inverse), 1)
