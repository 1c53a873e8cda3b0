"""Arithmetic and comparisons on two quantized operands."""

from collections.abc import Callable
from functools import partial

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quantized import (
    apply_elementwise,
    find_power_of_two,
    get_encoding,
    get_encodings,
    map_lanes,
)
from refkern.ir.traits import OpCategory
from refkern_kernels import quantized_arithmetic as arithmetic
from refkern_kernels._arrays import Array


def _add_signed(
    op: OpContext, a: Array, b: Array, sign: int, rule_name: str, pot_scale_int16: bool, activation: str
) -> Array:
    """a + sign * b by the profile's rule `rule_name`, or by shifts if the int16 scales are suitable powers of two."""
    if pot_scale_int16 and a.dtype == np.int16 and _has_power_of_two_scales(op):
        rule_name = "add_powers_of_two"
    kernel = map_lanes(get_rule(op, rule_name), lambda rule: partial(rule, sign=sign))
    return apply_elementwise(op, kernel, a, b, activation=activation, variant=rule_name)


def _has_power_of_two_scales(op: OpContext) -> bool:
    """Whether all three tensors are int16 with power-of-two scales, and the output has the larger input scale."""
    a, b, y = (find_power_of_two(e.scale) if e.dtype == np.int16 else None for e in get_encodings(op, 2))
    return a is not None and b is not None and max(a, b) == y


@register(
    "ADD",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.ADD,
    kernel=arithmetic.add,
    rules="add add_int16 add_vectors add_powers_of_two activation_limits",
)
def add(
    op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE", pot_scale_int16: bool = True
) -> Array:
    """a + b, with broadcasting, on a common scale."""
    is_vectorized = a.shape[-1:] == b.shape[-1:] if a.dtype == np.int8 else a.dtype == np.int16 and a.shape == b.shape
    rule_name = "add_vectors" if is_vectorized else "add"
    return _add_signed(op, a, b, 1, rule_name, pot_scale_int16, fused_activation_function)


@register(
    "SUB",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.SUBTRACT,
    kernel=arithmetic.add,
    rules="subtract add_powers_of_two activation_limits",
)
def sub(
    op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE", pot_scale_int16: bool = True
) -> Array:
    """a - b, with broadcasting, on a common scale."""
    return _add_signed(op, a, b, -1, "subtract", pot_scale_int16, fused_activation_function)


@register(
    "MUL",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.MULTIPLY,
    kernel=arithmetic.multiply,
    rules="multiply activation_limits",
)
def mul(op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE") -> Array:
    """a * b, with broadcasting, rescaled to the output."""

    kernel = map_lanes(get_rule(op, "multiply"), lambda rounding: partial(arithmetic.multiply, rounding=rounding))
    return apply_elementwise(op, kernel, a, b, activation=fused_activation_function)


@register(
    "DIV",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.DIVIDE,
    kernel=arithmetic.divide,
    rules="activation_limits",
)
def div(op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE") -> Array:
    """a / b, with broadcasting, through a fixed-point reciprocal."""
    if (b == get_encodings(op, 2)[1].zero_point).any():
        raise ValueError("a divisor is zero, and a quantized output cannot represent infinity")
    return apply_elementwise(op, arithmetic.divide, a, b, activation=fused_activation_function)


@register(
    "SQUARED_DIFFERENCE",
    kind="quantized",
    types="qint8 qint16",
    category=OpCategory.SUBTRACT,
    kernel=arithmetic.squared_difference,
)
def squared_difference(op: OpContext, a: Array, b: Array) -> Array:
    """(a - b)^2, with broadcasting, on a common scale."""
    return apply_elementwise(op, arithmetic.squared_difference, a, b)


@register(
    "PRELU", kind="quantized", types=QUANTIZED, category=OpCategory.ACTIVATION, kernel=arithmetic.prelu, rules="prelu"
)
def prelu(op: OpContext, x: Array, slope: Array) -> Array:
    """x where it is not negative, and slope * x elsewhere."""
    return apply_elementwise(op, partial(arithmetic.prelu, rounding=get_rule(op, "prelu")), x, slope)


def _build_comparison_adapter(compare: np.ufunc, symbol: str) -> Callable[..., Array]:
    def adapter(op: OpContext, a: Array, b: Array) -> Array:
        first, second = map(get_encoding, op.inputs)
        if a.dtype == np.int16:
            return compare(*arithmetic.comparable_int16(a, b, first, second))
        return compare(arithmetic.comparable(a, first), arithmetic.comparable(b, second))

    adapter.__doc__ = f"a {symbol} b, with broadcasting, on a common scale. 8-bit values are rounded to 256ths."
    return adapter


for _name, _compare, _symbol in [
    ("EQUAL", np.equal, "=="),
    ("NOT_EQUAL", np.not_equal, "!="),
    ("LESS", np.less, "<"),
    ("LESS_EQUAL", np.less_equal, "<="),
    ("GREATER", np.greater, ">"),
    ("GREATER_EQUAL", np.greater_equal, ">="),
]:
    register(
        _name, kind="exact", types=QUANTIZED, category=OpCategory.COMPARE, kernel=(_compare, arithmetic.comparable)
    )(_build_comparison_adapter(_compare, _symbol))
