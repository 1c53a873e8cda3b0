"""The elementwise ops that have the same semantics in several formats, under TensorFlow's names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refkern.execution.registry import Registry, build_plain_adapter
from refkern.ir.traits import OpCategory, OpKind
from refkern_kernels import elementwise
from refkern_kernels._backend.tiling import per_element


class SharedOp(NamedTuple):
    kind: OpKind
    operand_count: int
    function: Callable[..., Any]
    description: str
    category: OpCategory = OpCategory.OTHER


SHARED_OPS = {
    "Abs": SharedOp("exact", 1, np.abs, "The absolute value."),
    "Neg": SharedOp("exact", 1, np.negative, "-x.", OpCategory.NEGATE),
    "Sign": SharedOp("exact", 1, np.sign, "-1, 0 or 1, by the sign of x.", OpCategory.SIGN),
    "Floor": SharedOp("exact", 1, np.floor, "The greatest integer that is not above x.", OpCategory.FLOOR),
    "Ceil": SharedOp("exact", 1, np.ceil, "The least integer that is not below x."),
    "Rint": SharedOp("exact", 1, np.rint, "The nearest integer, with ties to even."),
    "IsNan": SharedOp("exact", 1, np.isnan, "Whether x is NaN.", OpCategory.COMPARE),
    "LogicalNot": SharedOp("exact", 1, np.logical_not, "Whether x is false.", OpCategory.LOGIC),
    "Invert": SharedOp("exact", 1, np.invert, "x with every bit flipped."),
    "Square": SharedOp("native", 1, np.square, "x * x.", OpCategory.POWER),
    "Sqrt": SharedOp("native", 1, np.sqrt, "The square root. It is NaN below zero.", OpCategory.ROOT),
    "Reciprocal": SharedOp("native", 1, np.reciprocal, "1 / x.", OpCategory.DIVIDE),
    "Exp": SharedOp("rounded", 1, np.exp, "e to the power x.", OpCategory.EXPONENTIAL),
    "Expm1": SharedOp("rounded", 1, np.expm1, "exp(x) - 1, accurate near zero."),
    "Log": SharedOp(
        "rounded", 1, np.log, "The natural logarithm. It is -inf at zero and NaN below.", OpCategory.LOGARITHM
    ),
    "Log1p": SharedOp("rounded", 1, np.log1p, "log(1 + x), accurate near zero.", OpCategory.LOGARITHM),
    "Sin": SharedOp("rounded", 1, np.sin, "The sine of an angle in radians."),
    "Cos": SharedOp("rounded", 1, np.cos, "The cosine of an angle in radians."),
    "Tan": SharedOp("rounded", 1, np.tan, "The tangent of an angle in radians."),
    "Asin": SharedOp("rounded", 1, np.arcsin, "The inverse sine. It is NaN outside [-1, 1]."),
    "Acos": SharedOp("rounded", 1, np.arccos, "The inverse cosine. It is NaN outside [-1, 1]."),
    "Atan": SharedOp("rounded", 1, np.arctan, "The inverse tangent."),
    "Sinh": SharedOp("rounded", 1, np.sinh, "The hyperbolic sine."),
    "Cosh": SharedOp("rounded", 1, np.cosh, "The hyperbolic cosine."),
    "Tanh": SharedOp("rounded", 1, np.tanh, "The hyperbolic tangent.", OpCategory.TANH),
    "Asinh": SharedOp("rounded", 1, np.arcsinh, "The inverse hyperbolic sine."),
    "Acosh": SharedOp("rounded", 1, np.arccosh, "The inverse hyperbolic cosine. It is NaN below 1."),
    "Atanh": SharedOp("rounded", 1, np.arctanh, "The inverse hyperbolic tangent. It is NaN outside [-1, 1]."),
    "Maximum": SharedOp("exact", 2, np.maximum, "The larger of a and b.", OpCategory.MAXIMUM),
    "Minimum": SharedOp("exact", 2, np.minimum, "The smaller of a and b.", OpCategory.MINIMUM),
    "Less": SharedOp("exact", 2, np.less, "a < b.", OpCategory.COMPARE),
    "LessEqual": SharedOp("exact", 2, np.less_equal, "a <= b.", OpCategory.COMPARE),
    "Greater": SharedOp("exact", 2, np.greater, "a > b.", OpCategory.COMPARE),
    "GreaterEqual": SharedOp("exact", 2, np.greater_equal, "a >= b.", OpCategory.COMPARE),
    "LogicalAnd": SharedOp("exact", 2, np.logical_and, "Whether both are true.", OpCategory.LOGIC),
    "LogicalOr": SharedOp("exact", 2, np.logical_or, "Whether either is true.", OpCategory.LOGIC),
    "BitwiseAnd": SharedOp("exact", 2, np.bitwise_and, "The bits that are set in both."),
    "BitwiseOr": SharedOp("exact", 2, np.bitwise_or, "The bits that are set in either."),
    "BitwiseXor": SharedOp("exact", 2, np.bitwise_xor, "The bits that are set in exactly one."),
    "Sub": SharedOp("native", 2, np.subtract, "a - b, with broadcasting.", OpCategory.SUBTRACT),
    "Mul": SharedOp("native", 2, np.multiply, "a * b, with broadcasting.", OpCategory.MULTIPLY),
    "Div": SharedOp(
        "native", 2, elementwise.divide, "a / b, with broadcasting. Integers round towards zero.", OpCategory.DIVIDE
    ),
    "Atan2": SharedOp("rounded", 2, np.arctan2, "The angle of the point (b, a)."),
    "SquaredDifference": SharedOp("rounded", 2, elementwise.squared_difference, "(a - b)^2.", OpCategory.SUBTRACT),
}


def register_shared_ops(register: Registry, *names: str, **renamed: str) -> None:
    """Register shared ops for a format. A keyword is the format's own name for the shared op that it is set to."""
    for name, shared_name in (dict(zip(names, names)) | renamed).items():
        shared = SHARED_OPS[shared_name]
        function = per_element(shared.function) if shared.kind == "rounded" else shared.function
        adapter = build_plain_adapter(function, shared.description, shared.operand_count)
        register(name, kind=shared.kind, category=shared.category, kernel=shared.function)(adapter)
