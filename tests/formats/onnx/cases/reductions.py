import math

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, i64 = np.float32, np.int64
X = data.between(0.1, 2, 2, 3, 20)
NAMES = "Sum Mean Prod SumSquare L1 L2 LogSum LogSumExp Max Min"
OPS = [f"Reduce{name}" for name in NAMES.split()]

CASES = [
    *(
        make_case(op, [X], axes=axes, keepdims=keep, opset=opset)
        for op in OPS
        for axes, keep, opset in [([0, 2], 0, 7), ([-2], 1, 11)]
    ),
    *(make_case(op, [X, *axes], keepdims=0, opset=18) for op in OPS for axes in ([], [i64([])], [i64([-1, 0])])),
    *(make_case(op, [X], noop_with_empty_axes=1, opset=18) for op in OPS),
    *(make_case(op, [data.floats(2, 0), i64([1])]) for op in OPS if op != "ReduceMean"),
    *(make_case(op, [f32(2)]) for op in OPS),
    *(make_case(op, [data.between(-9, 9, 6, 4, dtype=np.int32), i64([1])]) for op in OPS if "Log" not in op),
    make_case("ReduceSum", [X, i64([1])], opset=13),
    make_case("ReduceSum", [X, i64([3])], rejected="out of range"),
    make_case("ReduceMean", [data.floats(2, 5000) + 100, i64([1])]),
    make_case(
        "ReduceLogSumExp",
        [f32([[1000, 999], [-np.inf, -np.inf], [np.inf, 0]]), i64([1])],
        keepdims=0,
        expected=[f32([1000 + math.log1p(1 / math.e), -np.inf, np.inf])],
    ),
    make_case("ReduceMax", [f32([1, np.nan, 2])], expected=[f32([np.nan])]),
    *(make_case(op, [X > 0.2, i64([2])], opset=20) for op in ("ReduceMax", "ReduceMin")),
    *(
        make_case(op, [x, i64(-1)], exclusive=exclusive, reverse=reverse, opset=26)
        for op in ("CumSum", "CumProd")
        for x in (X, np.int32([[1, -2, 3]]))
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ),
    make_case("LogCumSumExp", [f32([-np.inf, 500, 500])], opset=29, expected=[f32([-np.inf, 500, 500 + math.log(2)])]),
    make_case("ReduceMean", [np.zeros((2, 0), np.int32), i64([1])]),
]
