"""The fused float ops of ONNX Runtime: a convolution, matrix product or activation with the ops around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.named_activations import build_activation
from refkern.formats.onnx.operands import reject_features, require_broadcast
from refkern.formats.onnx.ops import linear, register_contrib
from refkern.formats.onnx.ops.pooling import max_pool
from refkern.ir.traits import OpCategory
from refkern_kernels import activation, convolution, pooling, products
from refkern_kernels._arrays import Array, to_channels_first, to_channels_last, widen


@register_contrib("FusedConv", kind="native", category=OpCategory.CONVOLUTION, kernel=convolution.conv)
def fused_conv(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    """activation(Conv(x, w, bias) + z)."""
    parameters = iter(activation_params)
    activate = build_activation(activation, parameters, parameters) if activation else lambda y: y
    if z is None and activation in ("", "Relu", "Clip"):  # These only clamp, so rounding first changes nothing.
        return activate(linear.conv(op, x, w, bias, **window))
    y = linear.conv(op, widen(x), w, bias, **window)
    require_broadcast("Z", z, y.shape)
    return activate(y if z is None else y + z)


@register_contrib("FusedGemm", kind="native", category=OpCategory.MATMUL, kernel=products.dense)
def fused_gemm(
    op: OpContext,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Array:
    """activation(alpha * a @ b + beta * c)."""
    y = linear.gemm(op, a, b, c, **attributes)
    parameters = iter([activation_alpha, activation_gamma if activation == "Selu" else activation_beta])
    return build_activation(activation, parameters, parameters)(y) if activation else y


@register_contrib(
    "FusedMatMul",
    "TransposeMatMul",
    kind="native",
    category=OpCategory.MATMUL,
    kernel=(products.matmul, products.dense),
)
def fused_matmul(
    op: OpContext,
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    """alpha * a @ b. transBatch moves an operand's first axis to the last but one; then trans swaps its last two."""

    def transpose(x: Array, trans_batch: int, trans: int) -> Array:
        x = np.moveaxis(x, 0, -2) if trans_batch else x
        return x.swapaxes(-1, -2) if trans and x.ndim > 1 else x

    a = widen(transpose(a, transBatchA, transA))
    return alpha * linear.matmul(op, a, transpose(b, transBatchB, transB))


@register_contrib("Gelu", "BiasGelu", category=OpCategory.ACTIVATION, kernel=activation.gelu)
def bias_gelu(op: OpContext, x: Array, bias: Array | None = None) -> Array:
    """Gelu, with the error function, of x plus the bias if there is one."""
    return activation.gelu(x if bias is None else x + bias, approximate=False)


@register_contrib("FastGelu", category=OpCategory.ACTIVATION, kernel=activation.gelu)
def fast_gelu(op: OpContext, x: Array, bias: Array | None = None) -> Array:
    """Gelu's tanh approximation, of x plus the bias if there is one."""
    return activation.gelu(x if bias is None else x + bias, approximate=True)


@register_contrib("QuickGelu", category=OpCategory.ACTIVATION, kernel=activation.sigmoid)
def quick_gelu(op: OpContext, x: Array, *, alpha: float = float(np.float32(1.702))) -> Array:
    """x * sigmoid(alpha * x)."""
    return x * activation.sigmoid(alpha * x)


@register_contrib("NhwcMaxPool", kind="exact", category=OpCategory.POOL, kernel=pooling.max_pool)
def nhwc_max_pool(op: OpContext, x: Array, **geometry: Any) -> Array:
    """MaxPool over [N, *spatial, C]."""
    return to_channels_last(max_pool(op, to_channels_first(x), **geometry)[0])


@register_contrib("ScaledSiLU", category=OpCategory.ACTIVATION, kernel=activation.sigmoid)
def scaled_silu(op: OpContext, x: Array, scale: Array | None = None, *, alpha: float = 1.0) -> Array:
    """z * sigmoid(z), where z is x times the scale input, or else times alpha."""
    z = x * (alpha if scale is None else scale.reshape(()))
    return z * activation.sigmoid(z)


@register_contrib("GatedAdd")
def gated_add(op: OpContext, x: Array, y: Array, gate: Array, gate_weight: Array | None = None) -> Array:
    """x + y * gate, with one gate value per row."""
    reject_features(gate_weight=gate_weight)
    require_broadcast("Y", y, x.shape)
    require_broadcast("gate", gate, (*x.shape[:-1], 1))
    return x + y * gate
