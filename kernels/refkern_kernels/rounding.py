"""The rules by which integer kernels multiply by a real number and round.

A quantized op ends with `round(accumulator * multiplier)`, where the multiplier is a ratio of scales such
as s_input * s_weight / s_output. No specification says how, and runtimes differ by 1 LSB on some inputs:

>>> [int(rule(np.array(-6), 0.25)) for rule in (DOUBLE, DOUBLE_UP, FLOAT64_AWAY, FLOAT32_EVEN)]  # -1.5
[-2, -1, -2, -2]
>>> [int(rule(np.array(5), 0.25)) for rule in (DOUBLE, DOUBLE_UP, FLOAT64_AWAY, FLOAT32_EVEN)]  # 1.25
[2, 2, 1, 1]
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array


def round_half_away(x: Any) -> Any:
    """The nearest integer, with ties away from zero, as C's `round`."""
    truncated = np.trunc(x)
    return truncated + np.sign(x) * (np.abs(x - truncated) >= 0.5)


type MultiplyAdd = Callable[[Any, Any, Any], Any]


def multiply_then_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, with the product and the sum each rounded."""
    return a * b + c


def fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, with the product unrounded. Compilers for AArch64 contract the expression to this.

    >>> a = np.float32(4097)  # Its square, 2^24 + 8193, needs 25 bits.
    >>> float(multiply_then_add(a, a, -(2**24))), float(fused_multiply_add(a, a, -(2**24)))
    (8192.0, 8193.0)
    """
    return np.float32(np.float64(a) * b + c)  # float64 holds the product of two float32 values exactly.


def fixed_point(multiplier: Any) -> tuple[Array, Array]:
    """Write a multiplier as q * 2^(e - 31), with q an integer in [2^30, 2^31). Below 2^-32 it becomes zero.

    >>> fixed_point(0.75)
    (array(1610612736), array(0))
    """
    return (_compute_fixed_point_cached if isinstance(multiplier, float) else _compute_fixed_point)(multiplier)


def _compute_fixed_point(multiplier: Any) -> tuple[Array, Array]:
    mantissa, exponent = np.frexp(np.asarray(multiplier, np.float64))
    q = round_half_away(mantissa * 2**31).astype(np.int64)
    carried = q == 2**31
    q, e = np.where(carried, q // 2, q), exponent.astype(np.int64) + carried
    return np.where(e < -31, 0, q), np.where(e < -31, 0, e)


_compute_fixed_point_cached = functools.lru_cache(maxsize=4096)(_compute_fixed_point)


def high_product(x: Any, q: Any) -> Any:
    """x * q / 2^31, with ties toward +infinity: ARM's rounding doubling high multiply."""
    return (x * q + (1 << 30)) >> 31


def shift_half_up(x: Any, bits: Any) -> Any:
    """x / 2^bits, with ties toward +infinity."""
    return (x + ((1 << bits) >> 1)) >> bits


def shift_half_away(x: Any, bits: Any) -> Any:
    """x / 2^bits, with ties away from zero."""
    return shift_half_up(x - ((x < 0) & (bits > 0)), bits)


def double_rounding(x: Any, q: Any, e: Any) -> Any:
    """Round after the multiplication and again after the shift. The result can be 0.75 from the exact one.

        y = round_half_away(round_half_up(x * 2^max(e, 0) * q / 2^31) / 2^max(-e, 0))

    The multiplier is q * 2^(e - 31), from `fixed_point`. A quarter is a half and one shift, so 5 / 4 passes through
    2.5, rounded to 3, and 1.5, rounded to 2, although 1.25 is nearer to 1:

    >>> q, e = fixed_point(0.25)
    >>> int(high_product(5, q)), int(double_rounding(5, q, e))
    (3, 2)
    """
    return shift_half_away(high_product(x << np.maximum(e, 0), q), np.maximum(-e, 0))


def saturating_double_rounding(x: Any, q: Any, e: Any) -> Array:
    """`double_rounding` for values of any magnitude. Beyond 32 bits it returns the floating-point product.

    >>> saturating_double_rounding(np.array([0, -3]), *fixed_point(2.0**40)) >> 40
    array([ 0, -3])
    """
    exact = x * np.ldexp(np.float64(q), e - 31)
    return _replace_overflows(double_rounding(x, q, e), exact, (np.abs(exact) >= 2.0**31) | (np.abs(x) >= 2**32))


def _replace_overflows(y: Any, exact: Any, overflowed: Any) -> Array:
    return np.where(overflowed, np.rint(np.clip(exact, -(2.0**53), 2.0**53)), y).astype(np.int64)


def double_rounding_up(x: Any, q: Any, e: Any) -> Any:
    """Double rounding as SIMD shifts do it, with the second tie toward +infinity too."""
    return shift_half_up(high_product(x << np.maximum(e, 0), q), np.maximum(-e, 0))


def double_rounding_by_magnitude(x: Any, q: Any, e: Any) -> Any:
    """Double rounding that applies the multiplier's sign last, so that a negative one rounds the first tie down."""
    return np.sign(q) * double_rounding(x, np.abs(q), e)


def single_rounding(x: Any, q: Any, e: Any) -> Any:
    """Round the 64-bit product once, with ties toward +infinity, as the matrix library ruy does on ARM.

        y = round_half_up(x * q / 2^(31 - e))

    >>> single_rounding(np.array([5, -6]), *fixed_point(0.25))  # 1.25 and -1.5
    array([ 1, -1])
    """
    return shift_half_up(x * q, 31 - e)


def short_multiplier_rounding(x: Any, q: Any, e: Any) -> Any:
    """Round the multiplier to 16 bits, so that a 48-bit accumulator cannot overflow, and round once with ties up."""
    return shift_half_up(x * np.minimum(shift_half_up(q, 16), 0x7FFF), 15 - e)


def shift_first_rounding(x: Any, q: Any, e: Any) -> Any:
    """Shift first and then multiply, both in 16 bits and with ties up. The result can be almost 1 from the exact one.

    >>> int(shift_first_rounding(9, *fixed_point(0.48)))  # 4.32: 9 / 2 rounds to 5, and 5 * 0.96 to 5.
    5
    """
    return short_multiplier_rounding(shift_half_up(x << np.maximum(e, 0), np.maximum(-e, 0)), q, 0)


def whole_multiplier_rounding(x: Any, q: Any, bits: Any) -> Any:
    return shift_half_up(x * q, bits)


def float64_half_away(x: Any, multiplier: Any, _: Any) -> Any:
    return round_half_away(x * multiplier)


def float64_half_even(x: Any, multiplier: Any, _: Any) -> Any:
    return np.rint(x * multiplier)


def float32_half_even(x: Any, multiplier: Any, _: Any) -> Any:
    return np.rint(np.float32(x) * multiplier)


def _derive_fixed_point(a: Any, b: Any, divisor: Any) -> tuple[Array, Array]:
    return fixed_point(_derive_float64(a, b, divisor)[0])


def _derive_fixed_point_from_float32(a: Any, b: Any, divisor: Any) -> tuple[Array, Array]:
    return fixed_point(_derive_float32(a, b, divisor)[0])


def _derive_short_fixed_point(a: Any, b: Any, divisor: Any) -> tuple[Array, Array]:
    mantissa, exponent = np.frexp(_derive_float32(a, b, divisor)[0])
    return fixed_point(np.ldexp(round_half_away(mantissa * 2**15), exponent - 15))


def _derive_256ths(a: Any, b: Any, divisor: Any) -> tuple[Any, Any]:
    return np.rint(np.float32(a) / np.float32(divisor) * np.float32(b) * 256).astype(np.int64), np.int64(8)


def _derive_15_bits(a: Any, b: Any, divisor: Any) -> tuple[Any, Any]:
    multiplier = np.float32(a) / np.float32(divisor) * np.float32(b)
    bits = 15 - np.maximum(np.frexp(multiplier)[1], 0)  # The integer part takes its bits from the fraction.
    return np.rint(np.ldexp(multiplier, bits)).astype(np.int64), bits.astype(np.int64)


def _derive_float64(a: Any, b: Any, divisor: Any) -> tuple[Any, Any]:
    return np.float64(a) * np.float64(b) / np.float64(divisor), np.int64(0)


def _derive_float32(a: Any, b: Any, divisor: Any) -> tuple[Any, Any]:
    return np.float32(a) * np.float32(b) / np.float32(divisor), np.int64(0)


def magnifies(a: Any, b: Any, divisor: Any) -> bool:
    """Whether a * b / divisor exceeds 1 anywhere. No other multiplier can make a 32-bit accumulator overflow."""
    return bool((np.abs(_derive_float64(a, b, divisor)[0]) > 1).any())


@dataclass(frozen=True)
class Rounding:
    """One way to compute round(x * a * b / divisor): `derive` a factor and an exponent once, then `apply` them."""

    description: str
    derive: Callable[[Any, Any, Any], tuple[Any, Any]]
    apply: Callable[[Any, Any, Any], Any]
    bits: int = 31  # Of the factor, or 0 if it is a float.

    def __call__(self, x: Array, a: Any, b: Any = 1.0, divisor: Any = 1.0) -> Array:
        x = x.astype(np.int64, copy=False)
        y = self.apply(x, *self.derive(a, b, divisor))
        if magnifies(a, b, divisor) or np.abs(x).max(initial=0) >= 2**31:
            return _replace_overflows(y, x * _derive_float64(a, b, divisor)[0], self.overflows(x, a, b, divisor))
        return np.asarray(y, np.int64)

    def overflows(self, x: Any, a: Any, b: Any, divisor: Any) -> Any:
        """Where the rule's integers overflow. The floating-point product is used there.

        A layer that had near-zero outputs in calibration gets a tiny output scale, and so a huge multiplier.

        >>> bool(SHORT.overflows(-3, 1e-4, 1.0, 1e-10)), int(SHORT(np.array(-3), 1e-4, 1.0, 1e-10))
        (True, -3000000)
        """
        magnitude = np.abs(_derive_float64(a, b, divisor)[0])
        too_wide = self.bits > 0 and (magnitude >= 2**self.bits - 1) | (np.abs(x) >= 2 ** (63 - self.bits))
        return too_wide | (np.abs(x * magnitude) >= 2**31)

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True)
class Lanes:
    """Two rules in one kernel: SIMD code processes full vectors of `width` elements, and scalar code the remainder.

    >>> Lanes(2, DOUBLE_UP, DOUBLE)(np.array([-6, -6, -6]), 0.25)
    array([-1, -1, -2])
    """

    width: int
    vector: Any
    tail: Any

    def split(self, count: int) -> int:
        return count - count % self.width

    def __call__(self, *operands: Any, **options: Any) -> Array:
        """For rules that work element by element, with the groups along the last axis."""
        vector, tail = self.vector(*operands, **options), self.tail(*operands, **options)
        return np.where(np.arange(tail.shape[-1]) < self.split(tail.shape[-1]), vector, tail)

    def __str__(self) -> str:
        return f"{self.vector} in whole groups of {self.width}, and {self.tail} for the rest"


DOUBLE = Rounding("fixed-point double rounding, ties away from zero", _derive_fixed_point, double_rounding)
DOUBLE_UP = Rounding("fixed-point double rounding, ties up", _derive_fixed_point, double_rounding_up)
DOUBLE_SIGN_LAST = Rounding(f"{DOUBLE}, and the sign last", _derive_fixed_point, double_rounding_by_magnitude)
SINGLE = Rounding("fixed-point single rounding, ties up", _derive_fixed_point, single_rounding)
SINGLE_FROM_FLOAT32 = Rounding(
    f"{SINGLE}, from a float32 multiplier", _derive_fixed_point_from_float32, single_rounding
)
SHIFT_FIRST = Rounding("a rounding shift before a 16-bit multiplier", _derive_short_fixed_point, shift_first_rounding)
FLOAT64_AWAY = Rounding("float64 ties-away", _derive_float64, float64_half_away, bits=0)
FLOAT64_EVEN = Rounding("float64 ties-to-even", _derive_float64, float64_half_even, bits=0)
FLOAT32_EVEN = Rounding("float32 ties-to-even", _derive_float32, float32_half_even, bits=0)
SHORT = Rounding("a 16-bit multiplier, ties up", _derive_fixed_point, short_multiplier_rounding, bits=15)
IN_256THS = Rounding("a multiplier in 256ths, ties up", _derive_256ths, whole_multiplier_rounding)
IN_15_BITS = Rounding("a 15-bit multiplier, ties up", _derive_15_bits, whole_multiplier_rounding, bits=15)
