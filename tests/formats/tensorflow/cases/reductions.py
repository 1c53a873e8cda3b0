import itertools

import ml_dtypes
import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats
INTEGERS, IDS = data.between(-9, 9, 3, 4, 2, dtype=np.int32), np.int32([3, 0, -1, 3])

CASES = [
    *(
        make_case(op, x, np.int32(axes), keep_dims=keep)
        for op in ("Sum", "Prod", "Mean", "Max", "Min")
        for x, axes, keep in [
            (f(3, 4, 2), [0, -1], True),
            (f(3, 4), [], False),
            (INTEGERS, 1, False),
            (f(2, 0), 1, False),
        ]
    ),
    *(make_case(op, INTEGERS > -5, [1]) for op in ("All", "Any")),
    make_case("Sum", f(2, 3), np.int32(2), rejected="out of range"),
    make_case("L2Loss", f(3, 4)),
    *(
        make_case(op, f(3, 5), -1, exclusive=exclusive, reverse=reverse)
        for op, exclusive, reverse in itertools.product(["Cumsum", "Cumprod"], [False, True], [False, True])
    ),
    make_case("ArgMax", INTEGERS // 4, 1),
    make_case("ArgMin", f(3, 4), -2, output_type=np.int32),
    make_case("TopKV2", np.float32([[5, 9, 5, 1, 7]]), 4),
    make_case("TopKV2", f(2, 6), 2, index_type=np.int64),
    make_case("Unique", INTEGERS.ravel()),
    make_case("UniqueWithCounts", INTEGERS.ravel(), out_idx=np.int64),
    make_case("SegmentSum", f(4, 2), np.int32([0, 0, 2, 2])),
    *(make_case(f"UnsortedSegment{name}", f(4, 2), IDS, 5) for name in ("Sum", "Prod", "Max", "Min")),
    make_case("Unique", np.float32([np.nan, 1, np.nan, 0, -0.0])),
    make_case("Unique", f(2, 2), rejected="expected a vector"),
    make_case("SegmentSum", f(2), np.int32([1, 0]), rejected="sorted"),
    make_case("Mean", np.zeros((2, 0), np.int32), 1),
    make_case("UnsortedSegmentMax", f(4, dtype=ml_dtypes.bfloat16), IDS, 5),
]
