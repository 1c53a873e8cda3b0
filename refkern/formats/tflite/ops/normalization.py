"""Softmax and the normalizations."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import normalization, probability
from refkern_kernels._arrays import Array


@register("SOFTMAX", types="float16 float32", category=OpCategory.SOFTMAX, kernel=probability.softmax)
def softmax(op: OpContext, x: Array, *, beta: float = 0.0) -> Array:
    """Softmax of beta * x along the last axis."""
    # Subtracting before scaling, as runtimes do, keeps the magnitude of x out of the error bound.
    return probability.softmax(x if beta == 1 else beta * (x - x.max(axis=-1, keepdims=True, initial=-np.inf)), axis=-1)


@register("LOG_SOFTMAX", types="float32", category=OpCategory.SOFTMAX, kernel=probability.log_softmax)
def log_softmax(op: OpContext, x: Array) -> Array:
    """The logarithm of the softmax along the last axis."""
    return probability.log_softmax(x, axis=-1)


@register("L2_NORMALIZATION", types="float32", category=OpCategory.NORMALIZATION, kernel=np.linalg.norm)
def l2_normalization(op: OpContext, x: Array) -> Array:
    """Each vector along the last axis divided by max(its L2 norm, 1e-6)."""
    return x / np.maximum(np.sqrt(np.square(x).sum(axis=-1, keepdims=True)), float(np.float32(1e-6)))


@register(
    "LOCAL_RESPONSE_NORMALIZATION",
    types="float32",
    category=OpCategory.NORMALIZATION,
    kernel=normalization.local_response_norm,
)
def local_response_normalization(
    op: OpContext, x: Array, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0
) -> Array:
    """x / (bias + alpha * the sum of squares over the channels within `radius`) ^ beta."""
    return normalization.local_response_norm(x, before=radius, after=radius, bias=bias, alpha=alpha, beta=beta)
