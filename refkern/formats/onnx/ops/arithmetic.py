"""Elementwise arithmetic, logic and comparisons. All of them broadcast."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, match_integer_dtype
from refkern.formats.onnx.ops import register
from refkern.formats.shared_ops import register_shared_ops
from refkern.ir.traits import OpCategory
from refkern_kernels import activation, elementwise
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.conversion import finite_range

_FLOAT32_MAX = float(np.finfo(np.float32).max)


register_shared_ops(register, "Sub", "Mul", "Div", "Abs", "Neg", "Sign", "Floor", "Ceil", Round="Rint", IsNaN="IsNan")
register_shared_ops(register, "Sqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p")
register_shared_ops(
    register, "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"
)
register_shared_ops(register, "Less", "Greater", LessOrEqual="LessEqual", GreaterOrEqual="GreaterEqual")
register_shared_ops(register, Not="LogicalNot", And="LogicalAnd", Or="LogicalOr")
register_shared_ops(register, "BitwiseAnd", "BitwiseOr", "BitwiseXor", BitwiseNot="Invert")


@register("Max", kind="exact", category=OpCategory.MAXIMUM, kernel=np.maximum)
def maximum(op: OpContext, *operands: Array) -> Array:
    """The elementwise maximum of the operands. NaN propagates."""
    return elementwise.fold(np.maximum, operands)


@register("Min", kind="exact", category=OpCategory.MINIMUM, kernel=np.minimum)
def minimum(op: OpContext, *operands: Array) -> Array:
    """The elementwise minimum of the operands. NaN propagates."""
    return elementwise.fold(np.minimum, operands)


@register("Equal", kind="exact", category=OpCategory.COMPARE, kernel=np.equal)
def equal(op: OpContext, a: Array, b: Array) -> Array:
    """a == b. NaN equals nothing."""
    return np.equal(a, b)


@register("Xor", kind="exact", category=OpCategory.LOGIC, kernel=np.logical_xor)
def xor(op: OpContext, a: Array, b: Array) -> Array:
    """Whether exactly one is true."""
    return np.logical_xor(a, b)


@register("Where", kind="exact", category=OpCategory.SELECT, kernel=np.where)
def where(op: OpContext, condition: Array, x: Array, y: Array) -> Array:
    """x where the condition is true and y elsewhere. A NaN that is not selected has no effect."""
    return np.where(condition, x, y)


@register("Add", kind="native", category=OpCategory.ADD, kernel=elementwise.add)
def add(op: OpContext, a: Array, b: Array) -> Array:
    """a + b, with broadcasting."""
    return elementwise.add(a, b)


@register("Sum", category=OpCategory.ADD, kernel=elementwise.add_all)
def add_all(op: OpContext, *terms: Array) -> Array:
    """The sum of the operands, with broadcasting."""
    return elementwise.add_all(terms)


@register("Mean", category=OpCategory.MEAN, kernel=elementwise.add_all)
def mean(op: OpContext, *terms: Array) -> Array:
    """The mean of the operands, with broadcasting."""
    return elementwise.add_all(terms) / len(terms)


@register("Pow", category=OpCategory.POWER, kernel=elementwise.power)
def power(op: OpContext, base: Array, exponent: Array) -> Array:
    """base ^ exponent, in the type of the base."""
    return match_integer_dtype(elementwise.power(base, exponent), base)


@register("Mod", kind="native", category=OpCategory.DIVIDE, kernel=(elementwise.floor_mod, elementwise.truncated_mod))
def mod(op: OpContext, a: Array, b: Array, *, fmod: int = 0) -> Array:
    """The remainder of a / b. It has the sign of b, or with `fmod` the sign of a."""
    if is_float(a.dtype) and not fmod and op.node.version < 28:
        raise ValueError("fmod is 0, but float operands require fmod=1 before opset 28")
    return get_choice("fmod", fmod, {0: elementwise.floor_mod, 1: elementwise.truncated_mod})(a, b)


@register("Erf", kernel=activation.erf)
def erf(op: OpContext, x: Array) -> Array:
    """The error function."""
    return match_integer_dtype(activation.erf(x if is_float(x.dtype) else x.astype(np.float64)), x)


@register("BitShift", kind="exact", kernel=(np.left_shift, np.right_shift))
def bit_shift(op: OpContext, x: Array, amount: Array, *, direction: str) -> Array:
    """Shift left or right. A negative amount, or one of the bit width or more, gives the sign bits or zero."""
    return get_choice("direction", direction, {"LEFT": np.left_shift, "RIGHT": np.right_shift})(x, amount)


@register("IsInf", kind="exact", category=OpCategory.COMPARE, kernel=np.isinf)
def is_inf(op: OpContext, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    """Whether x is an infinity of one of the selected signs."""
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@register("Clip", kind="exact", since=11, category=OpCategory.CLAMP, kernel=np.clip)
def clip(op: OpContext, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """min(max(x, low), high). An omitted bound is the dtype's finite minimum or maximum. NaN propagates."""
    dtype_min, dtype_max = finite_range(x.dtype)
    y = x.clip(dtype_min if low is None else low.item(), dtype_max if high is None else high.item())
    return y.astype(x.dtype, copy=False)


@register("Clip", kind="exact", category=OpCategory.CLAMP, kernel=np.clip)
def clip_by_attributes(op: OpContext, x: Array, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Array:
    """min(max(x, `min`), `max`). NaN propagates."""
    return x.clip(min, max)
