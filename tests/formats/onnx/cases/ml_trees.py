import numpy as np
from onnx import numpy_helper

from tests.formats.onnx.cases.ml_features import make_ml_case
from tests.support import DataGenerator

data = DataGenerator()
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def generate_rows(count=40):
    """Integers, so that features often equal their thresholds, with some NaN."""
    return np.where(data.floats(count, 5) > 1.3, np.nan, data.between(-2, 2, count, 5, dtype=np.int8)).astype("f")


def generate_forest(votes, targets, *, trees=7, depth=4, modes=MODES[:5], lowest=-1):
    """Random trees of uneven depth. Every leaf votes for all of `targets`."""
    nodes, leaves, draw_integer = [], [], data.random.integers
    for tree in range(trees):
        depths = [0]
        for node, level in enumerate(depths):
            if level == depth or (level and draw_integer(4) == 0):
                nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                leaves += [(tree, node, target, float(data.between(lowest, 1)) / trees) for target in targets]
            else:
                test = modes[draw_integer(len(modes))], draw_integer(5), float(draw_integer(-2, 3)), draw_integer(2)
                nodes.append((tree, node, *test, len(depths), len(depths) + 1))
                depths += [level + 1] * 2
    columns = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [
        *(f"nodes_{c}" for c in columns.split()),
        *(f"{votes}_{c}" for c in ("treeids", "nodeids", "ids", "weights")),
    ]
    return dict(zip(names, map(list, [*zip(*nodes), *zip(*leaves)])))


def build_stump(votes, mode="BRANCH_LEQ", **changes):
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": [mode, "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.5, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{votes}_treeids": [0, 0],
        f"{votes}_nodeids": [1, 2],
        f"{votes}_ids": [0, 1] if votes == "class" else [0, 0],
        f"{votes}_weights": [1.0, 2.0],
    } | changes


def make_regressor_case(x, **options):
    return make_ml_case("TreeEnsembleRegressor", x, opset=3, **{"n_targets": 1} | options)


def make_classifier_case(x, **options):
    return make_ml_case("TreeEnsembleClassifier", x, opset=3, results=2, **options)


CASES = [
    *(
        make_regressor_case(
            generate_rows(),
            n_targets=3,
            aggregate_function=name,
            base_values=[0.5, 0.0, 2.0],
            **generate_forest("target", [0, 2]),
        )
        for name in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    make_regressor_case(np.nan_to_num(generate_rows()), **generate_forest("target", [0], modes=MODES)),
    make_regressor_case(generate_rows(700).astype(np.float64), **generate_forest("target", [0], trees=60)),
    *(
        make_classifier_case(
            generate_rows(), classlabels_strings=list("abc"), post_transform=name, **generate_forest("class", [0, 1, 2])
        )
        for name in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    ),
    *(
        make_classifier_case(
            generate_rows(),
            classlabels_int64s=[7, 9],
            post_transform=name,
            **generate_forest("class", [0], lowest=lowest),
            **base,
        )
        for name, lowest in (("NONE", 0), ("NONE", -1), ("LOGISTIC", -1))
        for base in ({}, {"base_values": [0.1]})
    ),
    # ONNX Runtime departs from the standard on these three.
    make_regressor_case(np.float32([[np.nan]]), **build_stump("target", "BRANCH_NEQ"), expected=[np.float32([[2]])]),
    make_regressor_case(
        np.float32([[0]]), **build_stump("target"), post_transform="LOGISTIC", expected=[np.float32([[0.7310586]])]
    ),
    make_classifier_case(
        np.float32([[0], [1]]),
        classlabels_int64s=[7, 9],
        **build_stump("class"),
        expected=[np.int64([7, 9]), np.float32([[1, 0], [0, 2]])],
    ),
    make_ml_case(
        "TreeEnsemble",
        np.float32([[1], [2], [3], [np.nan]]),
        opset=5,
        n_targets=1,
        tree_roots=[0],
        nodes_modes=numpy_helper.from_array(np.uint8([6])),
        nodes_splits=numpy_helper.from_array(np.float32([0])),
        membership_values=numpy_helper.from_array(np.float32([1, 3, np.nan])),
        leaf_weights=numpy_helper.from_array(np.float32([10, 20])),
        leaf_targetids=[0, 0],
        nodes_featureids=[0],
        nodes_truenodeids=[0],
        nodes_trueleafs=[1],
        nodes_falsenodeids=[1],
        nodes_falseleafs=[1],
        expected=[np.float32([[10], [20], [10], [20]])],
    ),
    make_regressor_case(
        generate_rows(), **build_stump("target", nodes_truenodeids=[0, 0, 0]), rejected="contains a cycle"
    ),
    make_regressor_case(
        generate_rows(), **build_stump("target", nodes_truenodeids=[5, 0, 0]), rejected="not in its tree"
    ),
    make_regressor_case(generate_rows(), **build_stump("target", nodes_featureids=[5, 0, 0]), rejected="5"),
]
