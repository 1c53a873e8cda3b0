"""Activation functions."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, match_integer_dtype, require_broadcast, round_to_float32
from refkern.formats.onnx.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import activation
from refkern_kernels._arrays import Array


@register("Relu", kind="exact", category=OpCategory.CLAMP, kernel=activation.relu)
def relu(op: OpContext, x: Array) -> Array:
    """max(x, 0). NaN propagates."""
    return activation.relu(x)


@register("Sigmoid", category=OpCategory.SIGMOID, kernel=activation.sigmoid)
def sigmoid(op: OpContext, x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    return activation.sigmoid(x)


@register("Softplus", category=OpCategory.SOFTPLUS, kernel=activation.softplus)
def softplus(op: OpContext, x: Array) -> Array:
    """log(1 + exp(x))."""
    return activation.softplus(x)


@register("Softsign", category=OpCategory.ACTIVATION)
def softsign(op: OpContext, x: Array) -> Array:
    """x / (1 + |x|)."""
    return x / (1 + np.abs(x))


@register("HardSwish", category=OpCategory.ACTIVATION, kernel=activation.hard_swish)
def hard_swish(op: OpContext, x: Array) -> Array:
    """x * clamp(x / 6 + 1/2, 0, 1)."""
    return activation.hard_swish(x)


@register("Mish", category=OpCategory.ACTIVATION, kernel=(activation.softplus, np.tanh))
def mish(op: OpContext, x: Array) -> Array:
    """x * tanh(log(1 + exp(x)))."""
    return x * np.tanh(activation.softplus(x))


@register("PRelu", kind="native", category=OpCategory.ACTIVATION, kernel=activation.prelu)
def prelu(op: OpContext, x: Array, slope: Array) -> Array:
    """x if x >= 0 else slope * x. The slope broadcasts from the last axis, so a per-channel one is [C, 1, 1]."""
    require_broadcast("slope", slope, x.shape)
    return activation.prelu(x, slope)


@register("LeakyRelu", category=OpCategory.ACTIVATION, kernel=activation.prelu)
def leaky_relu(op: OpContext, x: Array, *, alpha: float = round_to_float32(0.01)) -> Array:
    """x if x >= 0 else alpha * x."""
    return activation.prelu(x, alpha)


@register("ThresholdedRelu", kind="exact", category=OpCategory.ACTIVATION)
def thresholded_relu(op: OpContext, x: Array, *, alpha: float = 1.0) -> Array:
    """x if x > alpha else 0."""
    return np.where(x > np.float64(alpha), x, np.zeros((), x.dtype))


@register("Elu", category=OpCategory.ACTIVATION, kernel=activation.elu)
def elu(op: OpContext, x: Array, *, alpha: float = 1.0) -> Array:
    """x if x > 0 else alpha * (exp(x) - 1)."""
    return activation.elu(x, alpha=alpha)


@register("Selu", category=OpCategory.ACTIVATION, kernel=activation.elu)
def selu(
    op: OpContext, x: Array, *, alpha: float = round_to_float32(1.6732632), gamma: float = round_to_float32(1.050701)
) -> Array:
    """gamma * (x if x > 0 else alpha * (exp(x) - 1))."""
    return gamma * activation.elu(x, alpha=alpha)


@register("Celu", category=OpCategory.ACTIVATION)
def celu(op: OpContext, x: Array, *, alpha: float = 1.0) -> Array:
    """max(0, x) + min(0, alpha * (exp(x / alpha) - 1))."""
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(np.minimum(x, 0) / alpha), 0)


@register("HardSigmoid", category=OpCategory.ACTIVATION, kernel=activation.hard_sigmoid)
def hard_sigmoid(op: OpContext, x: Array, *, alpha: float = round_to_float32(0.2), beta: float = 0.5) -> Array:
    """clamp(alpha * x + beta, 0, 1)."""
    return activation.hard_sigmoid(x, slope=alpha, offset=beta)


@register("Shrink")
def shrink(op: OpContext, x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    """0 within `lambd` of zero, and elsewhere x moved towards zero by `bias`."""
    return match_integer_dtype(np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)), x)


@register("Gelu", category=OpCategory.ACTIVATION, kernel=activation.gelu)
def gelu(op: OpContext, x: Array, *, approximate: str = "none") -> Array:
    """x * (1 + erf(x / sqrt(2))) / 2, or its approximation by tanh."""
    return activation.gelu(x, approximate=get_choice("approximate", approximate, {"none": False, "tanh": True}))


@register("Swish", category=OpCategory.ACTIVATION, kernel=activation.sigmoid)
def swish(op: OpContext, x: Array, *, alpha: float = 1.0) -> Array:
    """x * sigmoid(alpha * x)."""
    return x * activation.sigmoid(alpha * x)


def _apply_gate(gate: Array, x: Array) -> Array:
    if gate.shape != x.shape:
        raise ValueError(f"the gate has shape {gate.shape}, expected {x.shape}")
    return gate * x


@register("GeGLU", kernel=activation.gelu)
def geglu(op: OpContext, gate: Array, x: Array, *, approximate: str = "none") -> Array:
    """gelu(gate) * x."""
    return _apply_gate(gelu(op, gate, approximate=approximate), x)


@register("SwiGLU", kernel=activation.sigmoid)
def swiglu(op: OpContext, gate: Array, x: Array, *, alpha: float = 1.0) -> Array:
    """gate * sigmoid(alpha * gate) * x."""
    return _apply_gate(swish(op, gate, alpha=alpha), x)
