import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32 = np.float32
X = data.floats(2, 4, 3, 5, scale=2) + 1


def generate_statistics(*shape):
    return [data.floats(*shape), data.floats(*shape), data.floats(*shape), data.between(0, 2, *shape)]


# A batch with mean 3 and variance 4, then scale, offset, running mean and running variance.
WORKED = [f32([[1], [5]]), *f32([[10], [100], [1], [2]])]

CASES = [
    *(
        make_case(op, [data.floats(2, 3, 4, scale=4)], opset=opset, **axis)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for opset, axis in [(7, {}), (7, {"axis": 0}), (11, {}), (11, {"axis": -2}), (13, {}), (13, {"axis": -2})]
    ),
    *(make_case(op, [data.floats(2, 3000, scale=5)]) for op in ("Softmax", "LogSoftmax")),
    make_case("Softmax", [X], axis=4, opset=11, rejected="out of bounds"),
    make_case("Hardmax", [f32([[1, 3, 3]])]),
    *(
        make_case("BatchNormalization", [x, *generate_statistics(4)], opset=opset)
        for opset in (7, 9, 14, 15)
        for x in (X, X[..., 0, 0])
    ),
    make_case("BatchNormalization", [X, *generate_statistics(4)], epsilon=0.1, momentum=0.5, opset=9),
    make_case("BatchNormalization", [X, *generate_statistics(4, 3, 5)], spatial=0, opset=7),
    make_case("BatchNormalization", [X, *generate_statistics(4)], training_mode=1, momentum=0.8, results=3),
    make_case(
        "BatchNormalization",
        WORKED,
        epsilon=0.0,
        momentum=0.5,
        results=5,
        opset=9,
        expected=[f32([[90], [110]]), *f32([[2], [3], [3], [4]])],
    ),
    make_case("BatchNormalization", [X, *generate_statistics(1)], rejected="parameters of shape"),
    *(make_case("InstanceNormalization", [x, *generate_statistics(4)[:2]], epsilon=0.01) for x in (X, X[..., 0])),
    make_case("GroupNormalization", [X, *generate_statistics(4)[:2]], num_groups=2, opset=21),
    make_case(
        "GroupNormalization",
        [f32([[1, 5, 0, 2]]), f32([2, 3]), f32([0, 10])],
        num_groups=2,
        epsilon=0.0,
        opset=18,
        expected=[f32([[-2, 2, 7, 13]])],
    ),
    make_case("GroupNormalization", [X, *generate_statistics(4)[:2]], num_groups=3, rejected="expected a divisor"),
    *(
        make_case("LayerNormalization", [X, *generate_statistics(*X.shape[axis:])[:2]], axis=axis, results=3)
        for axis in (-1, 1, 0)
    ),
    make_case("LayerNormalization", [X.astype(np.float16), data.floats(5, dtype=np.float16)]),
    make_case("LayerNormalization", [X, data.floats(3)], rejected="does not broadcast"),
    *(make_case("RMSNormalization", [X, data.floats(*X.shape[axis:])], axis=axis, opset=23) for axis in (-1, 2)),
    *(
        make_case("MeanVarianceNormalization", [X], opset=opset, **axes)
        for opset, axes in [(9, {}), (13, {"axes": [2, 3]})]
    ),
    *(make_case("LpNormalization", [X * (X[:, :1] > 0)], axis=1, p=p) for p in (1, 2)),
    make_case("LpNormalization", [X], p=3, rejected="p 3"),
    make_case("LRN", [X], size=3),
    make_case("LRN", [X], size=5, alpha=0.5, beta=0.6, bias=2.0),
    make_case(
        "LRN",
        [f32([3, 4]).reshape(1, 2, 1, 1)],
        size=2,
        alpha=2.0,
        beta=0.5,
        bias=0.0,
        expected=[f32([0.6, 1]).reshape(1, 2, 1, 1)],
    ),
    *(make_case("Dropout", [X], ratio=0.3, opset=opset) for opset in (7, 10)),
    make_case("Dropout", [X, f32(0.3)], results=2),
    make_case("Dropout", [X, f32(0), np.array(True)], results=2),
    make_case("Dropout", [X, f32(1), np.array(True)], rejected="ratio"),
]
