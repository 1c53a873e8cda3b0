"""Shared by the models of ai.onnx.ml, which map rows of features to scores and labels."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.formats.onnx.ops import register
from refkern_kernels import activation, probability
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded, accurate_to, slack, value_of

Floats = Sequence[float]
Integers = Sequence[int]
Strings = Sequence[str]
register_ml = functools.partial(register, domain="ai.onnx.ml")


def to_feature_matrix(x: Array) -> Array:
    """x as a float matrix [N, F]. A vector is one row."""
    if x.ndim not in (1, 2):
        raise ValueError(f"its input has shape {x.shape}, expected [N, F] or [F]")
    x = x if is_float(x.dtype) else x.astype(np.float64)
    return x[None] if x.ndim == 1 else x


def get_labels(integers: Integers, strings: Strings) -> Array:
    if bool(integers) == bool(strings):
        raise ValueError("expected either integer labels or string labels")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def apply_post_transform(scores: Array, post_transform: str) -> Array:
    if post_transform == "NONE":
        return scores
    if post_transform == "LOGISTIC":  # Runtimes take 1 - sigmoid(-x) for negative scores.
        return slack(activation.sigmoid(scores), lambda: 4)
    if post_transform == "SOFTMAX":
        return probability.softmax(scores, axis=-1)
    if post_transform == "SOFTMAX_ZERO":  # A score of zero stays zero.
        return probability.softmax(np.where(scores == 0, -np.inf, scores), axis=-1)
    if post_transform == "PROBIT":
        return probit(scores)
    raise NotImplementedError(f"post_transform {post_transform}")


def expand_binary_scores(score: Array, post_transform: str, *, is_probability: bool) -> Array:
    """Both classes' scores from that of the second, [N, 1]. The standard omits this; it is what converters rely on."""
    if post_transform not in ("NONE", "LOGISTIC"):
        raise NotImplementedError(f"post_transform {post_transform} of one score for two classes")
    other = 1 - score if is_probability and post_transform == "NONE" else -score
    return np.concatenate([other, score], 1)


@accurate_to(
    lambda r, p: 8 * (1 + np.abs(r)) + np.sqrt(2 * np.pi) * np.exp(r * r / 2)
)  # The last term is the derivative.
def probit(p: Array) -> Array:
    """The value below which a standard normal variable lies with probability p."""
    inside = (p > 0) & (p < 1)
    quantiles = np.vectorize(statistics.NormalDist().inv_cdf, [float])(np.where(inside, p, 0.5))
    return np.select([inside, p == 0, p == 1], [quantiles, -np.inf, np.inf], np.nan)


def select_labels(labels: Array, scores: Array) -> Array:
    if scores.shape[1] != len(labels):
        raise ValueError(f"it has {len(labels)} labels, expected {scores.shape[1]} (one per score)")
    return labels[value_of(scores).argmax(1)]


def _compute_bounded_scores(op: NodeExecutor, x: Array) -> tuple[object, Bounded]:
    """The first output and the scores. Integer features propagate no error bound, so they are converted to floats."""
    results: Sequence[object] = op.compute_bounds([to_feature_matrix(x)], Arithmetic.of(np.float32))
    scores = results[-1]
    assert isinstance(scores, Bounded)
    return results[0], scores


def has_scores_within_bound(op: NodeExecutor, outputs: Sequence[Array], x: Array, **attributes: Any) -> bool:
    _, scores = _compute_bounded_scores(op, x)
    return outputs[-1].shape == scores.shape and bool((np.abs(outputs[-1] - scores.value) <= scores.error).all())


def is_valid_classification(op: NodeExecutor, outputs: Sequence[Array], x: Array, **attributes: Any) -> bool:
    """A classifier may return another label where rounding error decides which score is highest."""
    labels, scores = _compute_bounded_scores(op, x)
    candidate_count = (scores.value + scores.error >= (scores.value - scores.error).max(1, keepdims=True)).sum(1)
    return has_scores_within_bound(op, outputs, x) and bool(((outputs[0] == labels) | (candidate_count > 1)).all())
