"""Softmax, the normalizations and the losses built on them."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern.formats.tensorflow.spatial import is_channels_first
from refkern.ir.traits import OpCategory
from refkern_kernels import indexing, normalization, probability
from refkern_kernels._arrays import Array, check_broadcast_size, to_channels_first, to_channels_last


@register("Softmax", category=OpCategory.SOFTMAX, kernel=probability.softmax)
def softmax(op: OpContext, x: Array) -> Array:
    """Softmax along the last axis."""
    return probability.softmax(x, axis=-1)


@register("LogSoftmax", category=OpCategory.SOFTMAX, kernel=probability.log_softmax)
def log_softmax(op: OpContext, x: Array) -> Array:
    """The logarithm of the softmax along the last axis."""
    return probability.log_softmax(x, axis=-1)


@register("SoftmaxCrossEntropyWithLogits", kernel=(probability.log_softmax, probability.softmax))
def cross_entropy(op: OpContext, logits: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's loss, -sum(labels * log_softmax(logits)), and its gradient."""
    check_broadcast_size(logits, labels)
    return -(labels * log_softmax(op, logits)).sum(axis=-1), softmax(op, logits) - labels


@register("SparseSoftmaxCrossEntropyWithLogits", kernel=(probability.log_softmax, probability.softmax))
def sparse_cross_entropy(op: OpContext, logits: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's loss, -log_softmax(logits)[label], and its gradient."""
    if labels.shape != logits.shape[:1]:
        raise ValueError(f"labels has shape {labels.shape}, expected {logits.shape[:1]} (one per row of logits)")
    loss = -indexing.gather(log_softmax(op, logits), labels, axis=1, batch_dims=1)
    return loss, softmax(op, logits) - indexing.one_hot(labels, logits.shape[1], 1.0, 0.0, axis=-1)


@register(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    category=OpCategory.BATCH_NORM,
    kernel=(normalization.batch_norm, normalization.batch_norm_training),
)
def fused_batch_norm(
    op: OpContext,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = float(np.float32(1e-4)),
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    """Standardize each channel, then scale and offset it: by stored statistics, or if `is_training` by the batch's."""
    channels_first, factor = is_channels_first(data_format), exponential_avg_factor
    x = to_channels_last(x) if channels_first else x
    parameters = (scale, offset) if is_training and factor == 1 else (scale, offset, mean, variance)
    if any(vector.shape != x.shape[-1:] for vector in parameters):
        raise ValueError(f"parameters have sizes {[vector.size for vector in parameters]}, expected {x.shape[-1]} each")
    if is_training:
        y, batch_mean, batch_variance = normalization.batch_norm_training(x, scale, offset, epsilon=epsilon)
        count = x.size // max(x.shape[-1], 1)
        unbiased_variance = batch_variance * (count / max(count - 1, 1))
        mean = batch_mean if factor == 1 else (1 - factor) * mean + factor * batch_mean
        variance = unbiased_variance if factor == 1 else (1 - factor) * variance + factor * unbiased_variance
    else:
        y = normalization.batch_norm(x, scale, offset, mean, variance, epsilon=epsilon)
    # The last three are scratch space for the gradient, with no defined contents.
    return to_channels_first(y) if channels_first else y, mean, variance, mean, variance, np.zeros(())


@register("BatchNormWithGlobalNormalization", kernel=normalization.batch_norm)
def global_batch_norm(
    op: OpContext,
    x: Array,
    mean: Array,
    variance: Array,
    offset: Array,
    scale: Array,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Array:
    """The oldest batch norm: standardize the last axis by stored statistics, then scale and offset it."""
    gain = scale if scale_after_normalization else 1.0
    return normalization.batch_norm(x, gain, offset, mean, variance, epsilon=variance_epsilon)


@register("LRN", category=OpCategory.NORMALIZATION, kernel=normalization.local_response_norm)
def lrn(
    op: OpContext, x: Array, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Array:
    """Local response normalization: divide each channel by a power of the sum of squares of its neighbours."""
    return normalization.local_response_norm(
        x, before=depth_radius, after=depth_radius, bias=bias, alpha=alpha, beta=beta
    )
