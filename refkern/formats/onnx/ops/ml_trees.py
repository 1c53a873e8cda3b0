"""Tree ensembles: random forests and gradient boosting."""

from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.scores import (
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
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import Bounded, value_of
from refkern_kernels.indexing import checked
from refkern_kernels.trees import Forest, reach_leaves, tally_votes

# Whether each mode's test holds if the feature is less than, equal to or greater than the threshold.
MODES = {
    "BRANCH_LEQ": (1, 1, 0),
    "BRANCH_LT": (1, 0, 0),
    "BRANCH_GTE": (0, 1, 1),
    "BRANCH_GT": (0, 0, 1),
    "BRANCH_EQ": (0, 1, 0),
    "BRANCH_NEQ": (1, 0, 1),
    "BRANCH_MEMBER": (0, 1, 0),
}
AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


@register_ml("TreeEnsembleRegressor", tie=has_scores_within_bound, kernel=(tally_votes, reach_leaves))
def tree_regressor(
    op: OpContext,
    x: Array,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **trees: Any,
) -> Array:
    """For each target, the sum, mean, minimum or maximum weight of the leaves that a row reaches, plus a base value."""
    forest, weights = op.memoize("forest", lambda: _build_forest_from_ids(trees, "target", n_targets))
    scores = _aggregate(x, forest, weights, aggregate_function) + _read_base_values(trees)
    return op.cast(apply_post_transform(scores, post_transform), np.float32)


@register_ml("TreeEnsembleClassifier", tie=is_valid_classification, kernel=(tally_votes, reach_leaves))
def tree_classifier(
    op: OpContext,
    x: Array,
    *,
    classlabels_int64s: Integers = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **trees: Any,
) -> tuple[Array, Array]:
    """The class with the highest score, and the scores: the summed weights of the leaves that a row reaches."""
    labels, base = get_labels(classlabels_int64s, classlabels_strings), _read_base_values(trees)
    forest, weights = op.memoize("forest", lambda: _build_forest_from_ids(trees, "class", len(labels)))
    scores = _aggregate(x, forest, weights, "SUM") + base
    if len(labels) == 2 and base.size == 1 and not forest.vote_targets.any():
        scores = expand_binary_scores(scores[:, :1], post_transform, is_probability=bool((weights >= 0).all()))
    return select_labels(labels, scores), op.cast(apply_post_transform(scores, post_transform), np.float32)


@register_ml("TreeEnsemble", since=5, kernel=(tally_votes, reach_leaves))
def tree_ensemble(
    op: OpContext, x: Array, *, aggregate_function: int = 1, post_transform: int = 0, **trees: Any
) -> Array:
    """For each target, the sum, mean, minimum or maximum weight of the leaves that a row reaches."""
    if aggregate_function not in range(len(AGGREGATES)) or post_transform not in range(len(TRANSFORMS)):
        raise NotImplementedError(f"aggregate_function {aggregate_function} with post_transform {post_transform}")
    forest, weights = op.memoize(
        "forest", lambda: (_build_forest_from_indices(trees), trees["leaf_weights"].astype(np.float64))
    )
    return apply_post_transform(
        _aggregate(x, forest, weights, list(AGGREGATES)[aggregate_function]), TRANSFORMS[post_transform]
    )


def _aggregate(x: Array, forest: Forest, weights: Any, function: str) -> Array:
    if function not in AGGREGATES:
        raise NotImplementedError(f"aggregate_function {function}")
    rows = to_feature_matrix(value_of(x))
    limits.require_size((len(rows), forest.targets))
    if isinstance(x, Bounded):  # Comparisons are exact. It is the weights that get rounded.
        weights = Bounded(weights, 0.0, x.arithmetic)
    totals = tally_votes(weights, rows, forest=forest, combine=AGGREGATES[function])
    return totals / len(forest.roots) if function == "AVERAGE" else totals


def _read_floats(trees: dict[str, Any], name: str) -> Array:
    return np.asarray(trees.get(f"{name}_as_tensor", trees.get(name, ())), np.float64)


def _read_base_values(trees: dict[str, Any]) -> Array:
    return base if (base := _read_floats(trees, "base_values")).size else np.zeros(1)


def _build_children(modes: Array, missing_is_true: Array, if_true: Array, if_false: Array) -> Array:
    outcomes = np.array(list(MODES.values()))[checked(modes, len(MODES))]
    return np.where(np.column_stack([outcomes, missing_is_true]), if_true[:, None], if_false[:, None])


def _read_integer_columns(trees: dict[str, Any], *names: str) -> Array:
    """Integer list attributes of equal length, as the rows of a matrix."""
    if missing := [name for name in names if name not in trees]:
        raise ValueError(f"required attribute '{missing[0]}' is missing")
    if len({len(trees[name]) for name in names}) > 1:
        raise ValueError(f"its attributes {', '.join(names)} differ in length")
    return np.array([trees[name] for name in names], np.int64)


def _read_missing_is_true(trees: dict[str, Any]) -> Array:
    return np.array(trees.get("nodes_missing_value_tracks_true") or [0] * len(trees["nodes_modes"]))


def _build_forest_from_ids(trees: dict[str, Any], prefix: str, target_count: int) -> tuple[Forest, Array]:
    """From one list of all nodes, which refer to each other by tree and node id. A tree's first node is its root."""
    columns = (f"nodes_{column}ids" for column in ("tree", "node", "feature", "truenode", "falsenode"))
    tree, node, feature, if_true, if_false = _read_integer_columns(trees, *columns)
    mode_indices = {name: index for index, name in enumerate(list(MODES)[:-1])} | {"LEAF": -1}
    if unknown := set(trees["nodes_modes"]) - mode_indices.keys():
        raise NotImplementedError(f"mode {unknown.pop()}")
    modes = np.array([mode_indices[name] for name in trees["nodes_modes"]])
    is_branch = modes >= 0
    renumbered = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    keys, key_indices = np.unique((tree << 32) + node, return_index=True)

    def find_nodes(tree: Array, node: Array) -> Array:
        indices = np.searchsorted(keys, requested := (tree << 32) + node).clip(max=len(keys) - 1)
        if (keys[indices] != requested).any():
            raise ValueError("it refers to a node that is not in its tree")
        return renumbered[key_indices[indices]]

    child_indices = (find_nodes(tree[is_branch], child[is_branch]) for child in (if_true, if_false))
    children = _build_children(modes[is_branch], _read_missing_is_true(trees)[is_branch], *child_indices)
    vote_tree, vote_node, target = _read_integer_columns(
        trees, f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids"
    )
    order = np.argsort(leaf := ~find_nodes(vote_tree, vote_node), kind="stable")
    first_votes = np.searchsorted(leaf[order], np.arange(np.count_nonzero(~is_branch) + 1))
    roots, thresholds = (
        renumbered[np.unique(tree, return_index=True)[1]],
        _read_floats(trees, "nodes_values")[is_branch],
    )
    forest = Forest(roots, feature[is_branch], thresholds, children, first_votes, target[order], target_count)
    return forest, _read_floats(trees, f"{prefix}_weights")[order]


def _build_forest_from_indices(trees: dict[str, Any]) -> Forest:
    """From separate lists of branches and leaves, which refer to each other by index."""
    columns = ("modes", "featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    modes, feature, if_true, true_leaf, if_false, false_leaf = _read_integer_columns(
        trees, *(f"nodes_{c}" for c in columns)
    )
    child_indices = np.where(true_leaf, ~if_true, if_true), np.where(false_leaf, ~if_false, if_false)
    (roots,), (target,) = _read_integer_columns(trees, "tree_roots"), _read_integer_columns(trees, "leaf_targetids")
    # The sets come in the order of their branches, each terminated by NaN.
    values = _read_floats(trees, "membership_values")
    set_nodes = np.flatnonzero(modes == list(MODES).index("BRANCH_MEMBER"))[
        np.isnan(values).cumsum()[~np.isnan(values)]
    ]
    return Forest(
        roots,
        feature,
        _read_floats(trees, "nodes_splits"),
        _build_children(modes, _read_missing_is_true(trees), *child_indices),
        np.arange(len(target) + 1),
        target,
        trees.get("n_targets", target.max() + 1),
        set_nodes + 1j * values[~np.isnan(values)],
    )
