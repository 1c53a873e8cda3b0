"""Classification losses. Scores are [N, C, *rest] and labels are [N, *rest]."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern_kernels import indexing, probability
from refkern_kernels._arrays import Array


@register("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    op: OpContext,
    log_probabilities: Array,
    labels: Array,
    class_weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """-weight[label] * input[label] for each sample, then their sum or their mean by weight."""
    if labels.shape != log_probabilities.shape[:1] + log_probabilities.shape[2:]:
        raise ValueError(f"labels of shape {labels.shape} do not match scores of shape {log_probabilities.shape}")
    if class_weights is not None and class_weights.ndim != 1:
        raise ValueError(f"weight has shape {class_weights.shape}, expected one value per class")
    is_included = np.not_equal(labels, np.nan if ignore_index is None else ignore_index)
    classes = indexing.checked(np.where(is_included, labels, 0), log_probabilities.shape[1])
    weights = np.where(is_included, 1.0 if class_weights is None else class_weights[classes], 0.0)
    losses = np.where(is_included, -np.take_along_axis(log_probabilities, classes[:, None], 1)[:, 0] * weights, 0.0)
    if reduction not in ("none", "sum", "mean"):
        raise NotImplementedError(f"reduction {reduction}")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / weights.sum()


@register("SoftmaxCrossEntropyLoss", since=12, kernel=probability.log_softmax)
def softmax_cross_entropy(
    op: OpContext,
    scores: Array,
    labels: Array,
    class_weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Array, Array]:
    """The negative log likelihood of the labels under softmax(scores), and the log probabilities."""
    log_probabilities = probability.log_softmax(scores, axis=1)
    loss = negative_log_likelihood(
        op, log_probabilities, labels, class_weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_probabilities
