import numpy as np

from tests.formats.onnx.cases.ml_features import make_ml_case
from tests.support import DataGenerator

data = DataGenerator()
KERNELS = [{"kernel_type": name, "kernel_params": [0.3, 0.5, 3.0]} for name in ("LINEAR", "POLY", "RBF", "SIGMOID")]


def generate_floats(count):
    return data.floats(count).tolist()


def build_svm_attributes(classes, *, calibrated):
    pairs = classes * (classes - 1) // 2
    return {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": list(range(2, 2 + classes)),
        "support_vectors": generate_floats(4 * (vectors := sum(range(2, 2 + classes)))),
        "coefficients": generate_floats((classes - 1) * vectors),
        "rho": generate_floats(pairs),
    } | ({"prob_a": generate_floats(pairs), "prob_b": generate_floats(pairs)} if calibrated else {})


CASES = [
    make_ml_case(
        "LinearRegressor", data.floats(5, 4), coefficients=generate_floats(8), intercepts=generate_floats(2), targets=2
    ),
    make_ml_case("LinearRegressor", data.floats(4), coefficients=generate_floats(4)),
    # The normal distribution's quartile and its 97.5% point, from a table.
    make_ml_case(
        "LinearRegressor",
        np.float32([[0.25], [0.5], [0.975]]),
        coefficients=[1.0],
        post_transform="PROBIT",
        expected=[np.float32([[-0.67448975], [0], [1.95996398]])],
    ),
    *(
        make_ml_case(
            "LinearClassifier",
            data.floats(9, 4, scale=3),
            results=2,
            coefficients=generate_floats(4 * rows),
            intercepts=generate_floats(rows),
            classlabels_strings=list("abc"[: max(rows, 2)]),
            post_transform=transform,
        )
        for rows in (1, 2, 3)
        for transform in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")[: 2 * rows]
    ),
    *(
        make_ml_case(
            "SVMRegressor",
            data.floats(9, 4),
            n_supports=6,
            support_vectors=generate_floats(24),
            coefficients=generate_floats(6),
            rho=[0.2],
            one_class=one_class,
            **kernel,
        )
        for kernel in KERNELS
        for one_class in (0, 1)
    ),
    *(
        make_ml_case(
            "SVMClassifier",
            data.floats(9, 4),
            results=2,
            **build_svm_attributes(classes, calibrated=calibrated),
            **kernel,
        )
        for kernel in KERNELS
        for classes in (2, 4)
        for calibrated in (False, True)
    ),
    make_ml_case(
        "SVMClassifier",
        data.floats(9, 4),
        results=2,
        coefficients=generate_floats(12),
        rho=[0.1],
        classlabels_ints=[1, 2, 3],
        **KERNELS[0],
    ),
    make_ml_case(
        "LinearRegressor", data.floats(2, 4), coefficients=generate_floats(4), post_transform="CUBE", rejected="CUBE"
    ),
]
