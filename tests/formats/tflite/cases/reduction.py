import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import exclude_tflm, generate_small_values, make_plain_case

data = DataGenerator()
F32, I32, I64 = np.float32, np.int32, np.int64
NUMERIC = "SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"
UNSORTED = [f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN")]
AXES = [([1, 2], True), (-1, False), ([0, -4, 2], False), ([0, 1, 2, 3], False)]

CASES = [
    *(make_plain_case(op, data.floats(2, 3, 4, 2), axes, keep_dims=keep) for op in NUMERIC for axes, keep in AXES),
    *(make_plain_case(op, data.floats(2, 3), make_constant(I32([])), without=exclude_tflm()) for op in NUMERIC),
    *(make_plain_case(op, generate_small_values(data, dtype, 9, 4), [1]) for op in NUMERIC for dtype in (I32, I64)),
    *(make_plain_case(op, data.floats(3, 5000) + 1, [1]) for op in ("SUM", "MEAN")),
    *(
        make_plain_case(op, make_input(data.quantized(3, 9), make_quantization(0.1, 5)), [0])
        for op in ("REDUCE_MAX", "REDUCE_MIN")
    ),
    *(
        make_plain_case(op, generate_small_values(data, bool, 9, 2), [1], keep_dims=True)
        for op in ("REDUCE_ALL", "REDUCE_ANY")
    ),
    *(make_plain_case(op, data.floats(2, 0), [1], without=exclude_tflm()) for op in NUMERIC[:3]),
    make_plain_case("REDUCE_MAX", data.floats(1, 0), [1], expected=[F32([-np.inf])]),
    make_plain_case("SUM", data.floats(3, 5000, dtype=np.float16) + 1, [1]),
    make_plain_case("MEAN", I32([2**31 - 1, 2**31 - 3]), [0]),
    make_plain_case("REDUCE_MAX", F32([1, np.nan, 2]), [0], expected=[np.array(np.nan, F32)]),
    make_plain_case("SUM", data.floats(2, 3), [2], rejected="out of range"),
    *(
        make_plain_case("CUMSUM", data.floats(3, 20, 2), -2, exclusive=exclusive, reverse=reverse)
        for exclusive in (False, True)
        for reverse in (False, True)
    ),
    *(make_plain_case("CUMSUM", generate_small_values(data, dtype, 3, 4), 0) for dtype in (I32, I64)),
    *(
        make_plain_case("SEGMENT_SUM", x, [0, 0, 1, 1, 1, 2])
        for x in (data.floats(6, 3), generate_small_values(data, I32, 6))
    ),
    make_plain_case("SEGMENT_SUM", data.floats(2), [1, 0], rejected="sorted"),
    *(
        make_plain_case(op, x, [3, 0, -1, 3, 0, 3], 5)
        for op in UNSORTED
        for x in (data.floats(6, 3), generate_small_values(data, I32, 6))
    ),
    *(make_plain_case(op, data.floats(2, 2, 3), [[1, 0], [1, 1]], [2]) for op in UNSORTED),
    make_plain_case("UNSORTED_SEGMENT_SUM", data.floats(2), [0, 2], 2, rejected="out of range"),
]
