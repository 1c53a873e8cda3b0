"""Elementwise arithmetic, comparisons, activations and conversions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.execution.registry import build_plain_adapter
from refkern.formats.shared_ops import SHARED_OPS, register_shared_ops
from refkern.formats.tensorflow.ops import register
from refkern.formats.tensorflow.spatial import is_channels_first
from refkern.ir.traits import OpCategory, OpKind
from refkern_kernels import activation, elementwise, special
from refkern_kernels._arrays import Array, check_broadcast_size, is_float, reshape_along
from refkern_kernels.bounded import slack

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


class _PlainOp(NamedTuple):
    function: Callable[..., Array]
    description: str
    category: OpCategory = OpCategory.OTHER
    kernel: Callable[..., Array] | None = None  # The kernel that defines the op, if `function` only wraps it.


_Table = dict[str, _PlainOp]


def _mask_where_zero(guard: Array, y: Array) -> Array:
    return np.where(guard == 0, 0.0, y)


def _compute_selu(x: Array) -> Array:
    y = _SELU_SCALE * activation.elu(x, alpha=_SELU_ALPHA)
    return slack(y, lambda: 2 * y)  # A runtime rounds both constants.


_UNARY: dict[OpKind, _Table] = {
    "exact": {
        "Round": _PlainOp(
            lambda x: np.rint(x) if is_float(x.dtype) else x, "The nearest integer, with ties to even.", kernel=np.rint
        ),
        "Relu": _PlainOp(activation.relu, "max(x, 0).", OpCategory.CLAMP),
        "Relu6": _PlainOp(
            lambda x: x.clip(0, 6).astype(x.dtype, copy=False), "x, clamped to [0, 6].", OpCategory.CLAMP, np.clip
        ),
        "IsInf": _PlainOp(np.isinf, "Whether x is infinite.", OpCategory.COMPARE),
        "IsFinite": _PlainOp(np.isfinite, "Whether x is neither NaN nor infinite.", OpCategory.COMPARE),
    },
    "rounded": {
        "Rsqrt": _PlainOp(lambda x: 1 / np.sqrt(x), "1 / sqrt(x).", OpCategory.ROOT, np.sqrt),
        "Erf": _PlainOp(activation.erf, "The error function."),
        "Erfc": _PlainOp(special.erfc, "1 - erf(x)."),
        "Sigmoid": _PlainOp(activation.sigmoid, "1 / (1 + exp(-x)).", OpCategory.SIGMOID),
        "Softplus": _PlainOp(activation.softplus, "log(1 + exp(x)).", OpCategory.SOFTPLUS),
        "Softsign": _PlainOp(lambda x: x / (1 + np.abs(x)), "x / (1 + |x|).", OpCategory.ACTIVATION, np.divide),
        "Elu": _PlainOp(
            functools.partial(activation.elu, alpha=1.0),
            "x if x > 0, else exp(x) - 1.",
            OpCategory.ACTIVATION,
            activation.elu,
        ),
        "Selu": _PlainOp(_compute_selu, "1.0507 times ELU with alpha 1.6733.", OpCategory.ACTIVATION, activation.elu),
    },
}
_BINARY: dict[OpKind, _Table] = {
    "exact": {
        "LeftShift": _PlainOp(
            lambda a, b: elementwise.shift(a, b, left=True),
            "a << b, with b clamped to the type's width.",
            kernel=elementwise.shift,
        ),
        "RightShift": _PlainOp(
            lambda a, b: elementwise.shift(a, b, left=False),
            "a >> b, with b clamped to the type's width.",
            kernel=elementwise.shift,
        ),
    },
    "native": {
        "Add AddV2": _PlainOp(elementwise.add, "a + b, with broadcasting.", OpCategory.ADD),
        "FloorDiv": _PlainOp(elementwise.floor_divide, "a / b, rounded down.", OpCategory.DIVIDE),
        "FloorMod": _PlainOp(elementwise.floor_mod, "The remainder of a / b, with the sign of b.", OpCategory.DIVIDE),
        "Mod TruncateMod": _PlainOp(
            elementwise.truncated_mod, "The remainder of a / b, with the sign of a.", OpCategory.DIVIDE
        ),
    },
    "rounded": {
        "Pow": _PlainOp(elementwise.power, "a to the power b.", OpCategory.POWER),
        "DivNoNan": _PlainOp(lambda a, b: _mask_where_zero(b, a / b), "a / b, but 0 where b is 0.", kernel=np.divide),
        "MulNoNan": _PlainOp(
            lambda a, b: _mask_where_zero(b, a * b), "a * b, but 0 where b is 0, whatever a is.", kernel=np.multiply
        ),
        "Xdivy": _PlainOp(lambda a, b: _mask_where_zero(a, a / b), "a / b, but 0 where a is 0.", kernel=np.divide),
        "Xlogy": _PlainOp(
            lambda a, b: _mask_where_zero(a, a * np.log(b)), "a * log(b), but 0 where a is 0.", kernel=np.log
        ),
        "Xlog1py": _PlainOp(
            lambda a, b: _mask_where_zero(a, a * np.log1p(b)), "a * log(1 + b), but 0 where a is 0.", kernel=np.log1p
        ),
    },
}


def _register_plain_ops(tables: dict[OpKind, _Table], operand_count: int) -> None:
    for kind, table in tables.items():
        for names, op in table.items():
            adapter = build_plain_adapter(op.function, op.description, operand_count)
            register(*names.split(), kind=kind, category=op.category, kernel=op.kernel or op.function)(adapter)


register_shared_ops(register, *SHARED_OPS, Inv="Reciprocal", RealDiv="Div")
_register_plain_ops(_UNARY, 1)
_register_plain_ops(_BINARY, 2)


@register("AddN", category=OpCategory.ADD, kernel=np.sum)
def add_n(op: OpContext, first: Array, *others: Array) -> Array:
    """The sum of tensors of one shape."""
    return np.stack([first, *others]).sum(axis=0).astype(first.dtype, copy=False)


@register("BiasAdd", kind="native", category=OpCategory.ADD, kernel=elementwise.add)
def bias_add(op: OpContext, x: Array, bias: Array, *, data_format: str = "NHWC") -> Array:
    """x plus one number per channel."""
    axis = 1 if is_channels_first(data_format) else -1
    if bias.shape != (x.shape[axis],):
        raise ValueError(f"bias has shape {list(bias.shape)}, expected [{x.shape[axis]}] (one per channel)")
    return elementwise.add(x, reshape_along(bias, axis, x.ndim))


@register("LeakyRelu", category=OpCategory.ACTIVATION, kernel=activation.prelu)
def leaky_relu(op: OpContext, x: Array, *, alpha: float = float(np.float32(0.2))) -> Array:
    """x if x > 0, else alpha * x."""
    return activation.prelu(x, alpha)


@register("ClipByValue", kind="exact", category=OpCategory.CLAMP, kernel=(np.maximum, np.minimum))
def clip(op: OpContext, x: Array, low: Array, high: Array) -> Array:
    """max(min(x, high), low)."""
    return np.maximum(np.minimum(x, high), low)


@register("Equal", "NotEqual", kind="exact", category=OpCategory.COMPARE, kernel=np.equal)
def equal(op: OpContext, a: Array, b: Array, *, incompatible_shape_error: bool = True) -> Array:
    """a == b, or for NotEqual a != b."""
    is_broadcastable = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))
    is_equal = np.asarray(a == b if is_broadcastable or incompatible_shape_error else False)
    return is_equal if op.node.op == "Equal" else ~is_equal


@register("SelectV2", kind="exact", category=OpCategory.SELECT, kernel=np.where)
def select(op: OpContext, condition: Array, a: Array, b: Array) -> Array:
    """a where the condition holds, else b. A NaN in the unselected operand does not propagate."""
    return np.where(condition, a, b)


@register("Select", kind="exact", category=OpCategory.SELECT, kernel=np.where)
def select_rows(op: OpContext, condition: Array, a: Array, b: Array) -> Array:
    """a where the condition holds, else b. A vector of conditions chooses along the first axis."""
    condition = reshape_along(condition, 0, a.ndim) if condition.ndim == 1 else condition
    check_broadcast_size(condition, a, b)
    return np.where(condition, a, b)
