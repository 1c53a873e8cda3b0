"""Activation functions on floats."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import FLOATS, require_same_dtype
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import activation
from refkern_kernels._arrays import Array


def _clamp(x: Array, low: float, high: float) -> Array:
    return x.clip(x.dtype.type(low), x.dtype.type(high))


@register("RELU", kind="exact", types=FLOATS, category=OpCategory.CLAMP, kernel=activation.relu)
def relu(op: OpContext, x: Array) -> Array:
    """max(x, 0)."""
    return activation.relu(x)


@register("RELU6", kind="exact", types=FLOATS, category=OpCategory.CLAMP, kernel=np.clip)
def relu6(op: OpContext, x: Array) -> Array:
    """x clamped between 0 and 6."""
    return _clamp(x, 0, 6)


@register("RELU_0_TO_1", kind="exact", types=FLOATS, category=OpCategory.CLAMP, kernel=np.clip)
def relu_0_to_1(op: OpContext, x: Array) -> Array:
    """x clamped between 0 and 1."""
    return _clamp(x, 0, 1)


@register("RELU_N1_TO_1", kind="exact", types=FLOATS, category=OpCategory.CLAMP, kernel=np.clip)
def relu_n1_to_1(op: OpContext, x: Array) -> Array:
    """x clamped between -1 and 1."""
    return _clamp(x, -1, 1)


@register("LEAKY_RELU", kind="native", types="float32", category=OpCategory.ACTIVATION, kernel=activation.prelu)
@register("LEAKY_RELU", types="float16 bfloat16", category=OpCategory.ACTIVATION, kernel=activation.prelu)
def leaky_relu(op: OpContext, x: Array, *, alpha: float = 0.0) -> Array:
    """x where it is positive, and alpha * x elsewhere."""
    return activation.prelu(x, alpha)


@register("PRELU", kind="native", types="float16 float32", category=OpCategory.ACTIVATION, kernel=activation.prelu)
def prelu(op: OpContext, x: Array, slope: Array) -> Array:
    """x where it is positive, and slope * x elsewhere. The slopes broadcast, lined up at the last axis."""
    require_same_dtype(op.inputs)
    if np.broadcast_shapes(x.shape, slope.shape) != x.shape:
        raise ValueError(f"slopes of shape {list(slope.shape)} do not broadcast to {list(x.shape)}")
    return activation.prelu(x, slope)


@register("LOGISTIC", types=FLOATS, category=OpCategory.SIGMOID, kernel=activation.sigmoid)
def logistic(op: OpContext, x: Array) -> Array:
    """The sigmoid, 1 / (1 + exp(-x))."""
    return activation.sigmoid(x)


@register("TANH", types=FLOATS, category=OpCategory.TANH, kernel=np.tanh)
def tanh(op: OpContext, x: Array) -> Array:
    """The hyperbolic tangent."""
    return np.tanh(x)


@register("ELU", types=FLOATS, category=OpCategory.ACTIVATION, kernel=activation.elu)
def elu(op: OpContext, x: Array) -> Array:
    """x where it is positive, and exp(x) - 1 elsewhere."""
    return activation.elu(x, alpha=1.0)


@register("HARD_SWISH", types=FLOATS, category=OpCategory.ACTIVATION, kernel=activation.hard_swish)
def hard_swish(op: OpContext, x: Array) -> Array:
    """x * clamp(x + 3, 0, 6) / 6."""
    return activation.hard_swish(x)


@register("GELU", types=FLOATS, category=OpCategory.ACTIVATION, kernel=activation.gelu)
def gelu(op: OpContext, x: Array, *, approximate: bool = False) -> Array:
    """x times the standard normal distribution function of x, or its tanh approximation."""
    return activation.gelu(x, approximate=approximate)
