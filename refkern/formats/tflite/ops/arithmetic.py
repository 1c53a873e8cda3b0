"""Elementwise arithmetic on floats and plain integers."""

from collections.abc import Callable

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.execution.registry import build_plain_adapter
from refkern.formats.shared_ops import SHARED_OPS, SharedOp
from refkern.formats.tflite.fused_activation import apply_activation
from refkern.formats.tflite.operands import FLOATS, require_same_dtype
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.ir.traits import OpCategory
from refkern_kernels import elementwise
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import slack


@register(
    "ADD", kind="native", types="float16 float32 int16 int32 int64", category=OpCategory.ADD, kernel=elementwise.add
)
def add(
    op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE", pot_scale_int16: bool = True
) -> Array:
    """a + b, with broadcasting."""
    require_same_dtype(op.inputs)
    return apply_activation(elementwise.add(a, b), fused_activation_function)


@register("SUB", kind="native", types="float16 float32 int32 int64", category=OpCategory.SUBTRACT, kernel=np.subtract)
def sub(
    op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE", pot_scale_int16: bool = True
) -> Array:
    """a - b, with broadcasting."""
    require_same_dtype(op.inputs)
    return apply_activation(a - b, fused_activation_function)


@register(
    "MUL",
    kind="native",
    types="float16 float32 int16 int32 int64 uint32",
    category=OpCategory.MULTIPLY,
    kernel=np.multiply,
)
def mul(op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE") -> Array:
    """a * b, with broadcasting."""
    require_same_dtype(op.inputs)
    return apply_activation(a * b, fused_activation_function)


@register("DIV", kind="native", types="float16 float32 int32", category=OpCategory.DIVIDE, kernel=elementwise.divide)
def div(op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE") -> Array:
    """a / b, with broadcasting. An integer quotient is rounded towards zero."""
    require_same_dtype(op.inputs)
    return apply_activation(elementwise.divide(a, b), fused_activation_function)


@register(
    "FLOOR_DIV",
    types="float32 int8 int16 int32 qint8 qint16",
    category=OpCategory.DIVIDE,
    kernel=elementwise.floor_divide,
)
def floor_div(op: OpContext, a: Array, b: Array) -> Array:
    """a / b rounded down, with broadcasting."""
    require_same_dtype(op.inputs)
    return elementwise.floor_divide(a, b)


@register(
    "FLOOR_MOD",
    types="float32 int8 int16 int32 int64 qint8 qint16",
    category=OpCategory.DIVIDE,
    kernel=elementwise.floor_mod,
)
def floor_mod(op: OpContext, a: Array, b: Array) -> Array:
    """a - floor(a / b) * b: the remainder that has the sign of b."""
    require_same_dtype(op.inputs)
    return elementwise.floor_mod(a, b)


@register("ADD_N", types="float32 int32", category=OpCategory.ADD, kernel=np.sum)
def add_n(op: OpContext, first: Array, *others: Array) -> Array:
    """The sum of several tensors of one shape."""
    require_same_dtype(op.inputs)
    terms = np.stack([first, *others])
    return terms.sum(axis=0, dtype=terms.dtype)


@register("RIGHT_SHIFT", kind="exact", types="int8 int16 int32 uint8 uint16 uint32", kernel=elementwise.shift)
def right_shift(op: OpContext, a: Array, b: Array) -> Array:
    """a >> b, keeping the sign. The count is clamped between 0 and the highest bit."""
    require_same_dtype(op.inputs)
    return elementwise.shift(a, b, left=False)


@register("COMPLEX_ABS", types="complex64 complex128", kernel=np.hypot)
def complex_abs(op: OpContext, x: Array) -> Array:
    """The modulus of each complex number."""
    return np.hypot(x.real, x.imag)


@register("MUL", types="complex64", category=OpCategory.MULTIPLY, kernel=np.multiply)
def complex_mul(op: OpContext, a: Array, b: Array, *, fused_activation_function: str = "NONE") -> Array:
    """a * b, with broadcasting."""
    require_same_dtype(op.inputs)
    if fused_activation_function != "NONE":
        raise NotImplementedError("a fused activation on complex numbers")
    # Four real products and two sums err by sqrt(5) u in all (Brent, Percival and Zimmermann 2007).
    return slack(a * b, lambda: 2 * a * b)


def _rsqrt(x: Array) -> Array:
    return np.reciprocal(np.sqrt(x))


def _build_binary_adapter(function: Callable[[Array, Array], Array], description: str) -> Callable[..., Array]:
    def adapter(op: OpContext, a: Array, b: Array) -> Array:
        require_same_dtype(op.inputs)
        return function(a, b)

    adapter.__doc__ = description
    return adapter


_ORDERED_TYPES = f"{FLOATS} int8 int16 int32 int64 uint8"

# Each op's definition, and the types that it accepts.
_OPS = {
    "ABS": (SHARED_OPS["Abs"], f"{FLOATS} int8 int16 int32"),
    "NEG": (SHARED_OPS["Neg"], f"{FLOATS} int8 int16 int32 int64 qint8 qint16"),
    "SIGN": (SHARED_OPS["Sign"], "float32 float64 int32"),
    "FLOOR": (SHARED_OPS["Floor"], FLOATS),
    "CEIL": (SHARED_OPS["Ceil"], FLOATS),
    "ROUND": (SHARED_OPS["Rint"], FLOATS),
    "REAL": (SharedOp("exact", 1, np.real, "The real part."), "complex64 complex128"),
    "IMAG": (SharedOp("exact", 1, np.imag, "The imaginary part."), "complex64 complex128"),
    "LOGICAL_NOT": (SHARED_OPS["LogicalNot"], "bool"),
    "SQUARE": (SHARED_OPS["Square"], FLOATS),
    "SQRT": (SHARED_OPS["Sqrt"], FLOATS),
    "RSQRT": (SharedOp("rounded", 1, _rsqrt, "1 / sqrt(x).", OpCategory.ROOT), FLOATS),
    "EXP": (SHARED_OPS["Exp"], FLOATS),
    "LOG": (SHARED_OPS["Log"], FLOATS),
    "SIN": (SHARED_OPS["Sin"], FLOATS),
    "COS": (SHARED_OPS["Cos"], FLOATS),
    "MAXIMUM": (SHARED_OPS["Maximum"], f"{_ORDERED_TYPES} {QUANTIZED}"),
    "MINIMUM": (SHARED_OPS["Minimum"], f"{_ORDERED_TYPES} {QUANTIZED}"),
    "POW": (SharedOp("rounded", 2, np.power, "a to the power b.", OpCategory.POWER), "float32 int32"),
    "ATAN2": (SHARED_OPS["Atan2"], f"{FLOATS} float64"),
    "SQUARED_DIFFERENCE": (SHARED_OPS["SquaredDifference"], "float16 float32 int32"),
    "BITWISE_XOR": (SHARED_OPS["BitwiseXor"], "int8 int16 int32 uint8 uint16 uint32"),
    "LOGICAL_AND": (SHARED_OPS["LogicalAnd"], "bool"),
    "LOGICAL_OR": (SHARED_OPS["LogicalOr"], "bool"),
    "EQUAL": (SharedOp("exact", 2, np.equal, "a == b.", OpCategory.COMPARE), f"{_ORDERED_TYPES} bool string"),
    "NOT_EQUAL": (SharedOp("exact", 2, np.not_equal, "a != b.", OpCategory.COMPARE), f"{_ORDERED_TYPES} bool string"),
    "LESS": (SHARED_OPS["Less"], _ORDERED_TYPES),
    "LESS_EQUAL": (SHARED_OPS["LessEqual"], _ORDERED_TYPES),
    "GREATER": (SHARED_OPS["Greater"], _ORDERED_TYPES),
    "GREATER_EQUAL": (SHARED_OPS["GreaterEqual"], _ORDERED_TYPES),
}

for _name, (_shared, _types) in _OPS.items():
    if _shared.operand_count == 1:
        _adapter = build_plain_adapter(_shared.function, _shared.description, 1)
    else:
        _adapter = _build_binary_adapter(_shared.function, _shared.description)
    register(_name, kind=_shared.kind, types=_types, category=_shared.category, kernel=_shared.function)(_adapter)
