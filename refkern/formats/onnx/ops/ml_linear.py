"""Linear models and support vector machines."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.scores import (
    Floats,
    Integers,
    Strings,
    apply_post_transform,
    expand_binary_scores,
    get_labels,
    has_scores_within_bound,
    is_valid_classification,
    register_ml,
    select_labels,
    to_feature_matrix,
)
from refkern_kernels import support_vectors as svm
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import value_of


@register_ml("LinearRegressor", tie=has_scores_within_bound, kernel=np.matmul)
def linear_regressor(
    op: OpContext,
    x: Array,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    """For each target, the features' weighted sum plus an intercept."""
    weights = op.memoize("weights", lambda: np.reshape(coefficients, (targets, -1)).T)
    scores = to_feature_matrix(x) @ weights + np.array(intercepts or 0)
    return op.cast(apply_post_transform(scores, post_transform), np.float32)


@register_ml("LinearClassifier", tie=is_valid_classification, kernel=np.matmul)
def linear_classifier(
    op: OpContext,
    x: Array,
    *,
    coefficients: Floats,
    classlabels_ints: Integers = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,  # It only records how the model was trained.
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    """The class with the highest score, and the scores: the features' weighted sum plus an intercept."""
    rows, labels = to_feature_matrix(x), get_labels(classlabels_ints, classlabels_strings)
    weights = op.memoize("weights", lambda: np.array(coefficients)).reshape(-1, rows.shape[1])
    scores = ranking = rows @ weights.T + np.array(intercepts or 0)
    if (scores.shape[1], len(labels)) == (1, 2):
        ranking, scores = (
            expand_binary_scores(scores, post_transform, is_probability=choice) for choice in (False, True)
        )
    return select_labels(labels, ranking), op.cast(apply_post_transform(scores, post_transform), np.float32)


@register_ml("SVMRegressor", tie=has_scores_within_bound, kernel=np.matmul)
def svm_regressor(
    op: OpContext,
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Array:
    """The weighted sum of a row's kernel values with the support vectors, plus rho. For one class, its sign."""
    rows = to_feature_matrix(x)
    if n_supports:
        matrix = op.memoize("support_vectors", lambda: np.reshape(support_vectors, (n_supports, -1)))
        rows = _compute_kernel_matrix(rows, matrix, kernel_type, kernel_params)
    scores = rows @ np.array(coefficients)[:, None] + rho[0]
    if one_class:
        scores = 2 * np.ceil(np.clip(scores, 0, 1)) - 1  # The sign, by ops that propagate the error bound.
    return op.cast(apply_post_transform(scores, post_transform), np.float32)


@register_ml("SVMClassifier", tie=is_valid_classification, kernel=(svm.pair_weights, svm.couple_pairs))
def svm_classifier(
    op: OpContext,
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Integers = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Integers = (),
) -> tuple[Array, Array]:
    """The class that wins the most decisions between two classes, and their scores or each class's probability."""
    rows, labels = to_feature_matrix(x), get_labels(classlabels_ints, classlabels_strings)
    if not (vector_count := sum(vectors_per_class)):  # Without support vectors it is a linear model.
        scores = rows @ np.reshape(coefficients, (len(labels), -1)).T + rho[0]
        return select_labels(labels, scores), op.cast(apply_post_transform(scores, post_transform), np.float32)
    matrix = op.memoize("support_vectors", lambda: np.reshape(support_vectors, (vector_count, -1)))
    kernel_matrix = _compute_kernel_matrix(rows, matrix, kernel_type, kernel_params)
    vector_classes = np.repeat(np.arange(len(labels)), vectors_per_class)
    weights = op.memoize(
        "pair_weights",
        lambda: svm.pair_weights(np.reshape(coefficients, (len(labels) - 1, vector_count)), vector_classes),
    )
    scores = kernel_matrix @ weights + np.array(rho)
    winners = np.where(value_of(scores) > 0, *np.triu_indices(len(labels), 1))
    votes = (winners[..., None] == np.arange(len(labels))).sum(1)
    if prob_a:
        pair_probabilities = apply_post_transform(-(scores * np.array(prob_a) + np.array(prob_b)), "LOGISTIC")
        scores = svm.couple_pairs(np.clip(pair_probabilities, 1e-7, 1 - 1e-7), classes=len(labels))
    elif len(labels) == 2:
        scores = expand_binary_scores(scores, post_transform, is_probability=False)
    return select_labels(labels, votes), op.cast(apply_post_transform(scores, post_transform), np.float32)


def _compute_kernel_matrix(x: Array, vectors: Array, kernel_type: str, parameters: Floats) -> Array:
    """The SVM kernel function of each row and each support vector, as [N, vectors]."""
    gamma, offset, degree = parameters or (0, 0, 0)
    if kernel_type == "LINEAR":
        return x @ vectors.T
    if kernel_type == "POLY":
        return (gamma * (x @ vectors.T) + offset) ** degree
    if kernel_type == "SIGMOID":
        return np.tanh(gamma * (x @ vectors.T) + offset)
    if kernel_type == "RBF":
        # Expanding the square would cause cancellation, so the differences are computed in blocks of rows.
        blocks = np.array_split(x, 1 + len(x) * vectors.size // 2**20)
        return np.exp(-gamma * np.concatenate([np.square(block[:, None] - vectors).sum(2) for block in blocks]))
    raise NotImplementedError(f"kernel_type {kernel_type}")
