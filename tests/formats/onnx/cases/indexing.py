import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, i64 = np.float32, np.int64
X, TIES = data.floats(3, 4, 5), data.between(0, 3, 3, 4, 5, dtype=i64).astype(f32)
REDUCTIONS = "add", "mul", "max", "min"


def generate_indices(*shape):
    return data.between(-3, 2, *shape, dtype=i64)


CASES = [
    *(
        make_case("Gather", [X, generate_indices(*shape)], axis=axis)
        for axis in (0, 1, -1)
        for shape in [(), (0,), (2, 3)]
    ),
    make_case("Gather", [i64([4, 5]), np.int32(1)], opset=7),
    make_case("Gather", [np.array(["a", "b"], object), i64(1)]),
    *(make_case("Gather", [X, i64([index])], rejected=f"index {index} is out of range") for index in (3, -4)),
    *(make_case("GatherElements", [X, generate_indices(2, 3, 4)], axis=axis) for axis in (0, 1, -1)),
    make_case("GatherElements", [X, generate_indices(2, 5, 4)], rejected="expected within"),
    *(make_case("GatherND", [X, generate_indices(*shape)], opset=11) for shape in [(3,), (2, 1), (2, 4, 2)]),
    *(
        make_case("GatherND", [X, generate_indices(*shape)], batch_dims=n)
        for shape, n in [((3, 2), 1), ((3, 6, 1), 1), ((3, 4, 2, 1), 2)]
    ),
    make_case("GatherND", [X, generate_indices(2, 1)], batch_dims=1, rejected="batch axes"),
    *(
        make_case(op, [X[0], i64([[1, -1], [0, 2]]), data.floats(2, 2)], axis=1, opset=n)
        for op, n in [("Scatter", 9), ("ScatterElements", 11)]
    ),
    *(
        make_case("ScatterElements", [X, generate_indices(2, 9, 4), data.floats(2, 9, 4)], axis=1, reduction=how)
        for how in REDUCTIONS
    ),
    make_case("ScatterElements", [X, generate_indices(1, 1, 1), X], rejected="updates have shape"),
    make_case("ScatterND", [X, i64([[0, 1], [-1, 3]]), data.floats(2, 5)], opset=11),
    *(make_case("ScatterND", [X, generate_indices(9, 1), data.floats(9, 4, 5)], reduction=how) for how in REDUCTIONS),
    *(
        make_case(
            "ScatterND",
            [kind([-1, 5]), i64([[0], [0]]), kind([-2, -4.0])],
            reduction="mean",
            opset=29,
            expected=[kind([mean, 5])],
        )
        for kind, mean in [(f32, -7 / 3), (np.int8, -3)]
    ),
    *(
        make_case("TensorScatter", [X, X[:, :2] * 2, i64(starts)], mode=mode, opset=24)
        for mode, starts in [("linear", [0, 2, 1]), ("circular", [3, 6, 0])]
    ),
    make_case("TensorScatter", [X, X[:, :2], i64([3, 0, 0])], opset=24, rejected="out of range"),
    *(make_case("OneHot", [i64([[0, -1], [5, 2]]), i64(3), f32([2, 7])], axis=axis, opset=11) for axis in (0, 1, -1)),
    make_case("OneHot", [i64([-1, 1]), i64(2), f32([0, 1])], opset=9, expected=[f32([[0, 0], [0, 1]])]),
    *(make_case("Compress", [X, np.array([False, True, True])], **axis) for axis in ({}, {"axis": 0}, {"axis": -1})),
    *(make_case("NonZero", [x]) for x in (TIES, TIES > 9)),
    *(
        make_case(op, [TIES], **options)
        for op in ("ArgMax", "ArgMin")
        for options in ({"opset": 7}, {"axis": -1, "keepdims": 0, "opset": 11}, {"axis": 1, "select_last_index": 1})
    ),
    make_case("TopK", [TIES], k=3, results=2, opset=7),
    make_case("TopK", [TIES, i64([2])], axis=0, results=2, opset=10),
    *(
        make_case("TopK", [x, i64([k])], axis=1, largest=largest, results=2)
        for x in (TIES, i64([[-(2**63), 0, 5]]))
        for k in (0, 3)
        for largest in (0, 1)
    ),
    make_case("TopK", [X, i64([6])], results=2, rejected="k is 6, expected 0 to 5"),
    *(
        make_case("Unique", [TIES[:, :, :2] // 2], sorted=order, results=4, **axis)
        for order in (0, 1)
        for axis in ({}, {"axis": 1})
    ),
    make_case("Unique", [np.array(["b", "a", "b"], object)], results=4),
]
