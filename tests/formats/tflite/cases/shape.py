import numpy as np

from refkern.formats.tflite.builder import make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import exclude_tflm, generate_small_values, make_plain_case

data = DataGenerator()
F32, I32, I64 = np.float32, np.int32, np.int64
X = data.floats(2, 1, 3, 1)


def make_range_case(dtype, start, limit, delta, **options):
    return make_plain_case("RANGE", *(np.array(x, dtype) for x in (start, limit, delta)), **options)


CASES = [
    *(
        make_plain_case("RESHAPE", generate_small_values(data, dtype, 2, 6), [3, -1, 2])
        for dtype in (F32, I64, bool, object)
    ),
    make_plain_case("RESHAPE", make_input(data.quantized(2, 6), make_quantization(0.1, 3)), [12]),
    make_plain_case("RESHAPE", X, new_shape=(3, -1)),
    make_plain_case("RESHAPE", X, [6], new_shape=(3, 2)),
    make_plain_case("RESHAPE", X, [[6, 1]], new_shape=(3, 2), without={"litert": "reads a shape of rank 2 too"}),
    make_plain_case("RESHAPE", data.floats(1, 1), new_shape=(0,)),
    make_plain_case("RESHAPE", data.floats(1, 1)),
    make_plain_case("RESHAPE", data.floats(0, 6), [0, -1, 2], without=exclude_tflm()),
    make_plain_case("RESHAPE", data.floats(0, 6), [-1, 2], without=exclude_tflm()),
    make_plain_case("RESHAPE", X, [4, -1], rejected="cannot reshape"),
    make_plain_case("RESHAPE", X, [-2, 3], rejected="no value below -1"),
    *(make_plain_case("SQUEEZE", X, squeeze_dims=axes) for axes in ((), (1,), (-1,), (1, 3, -1))),
    make_plain_case("SQUEEZE", X, squeeze_dims=(0,), rejected="not equal to one"),
    *(make_plain_case("EXPAND_DIMS", X, axis) for axis in (0, [2], 4, -1, -5)),
    make_plain_case("EXPAND_DIMS", X, 5, rejected="out of bounds"),
    make_plain_case("SHAPE", X, to=I32, out_type=2),
    make_plain_case("SHAPE", X, to=I64, out_type=4, without=exclude_tflm()),
    make_plain_case("RANK", X, to=I32),
    *(make_plain_case("BROADCAST_ARGS", t([3, 1, 0]), t([2, 1, 4, 1])) for t in (I32, I64)),
    make_plain_case("BROADCAST_ARGS", I32([3]), I32([2]), rejected="mismatch"),
    *(
        make_plain_case("BROADCAST_TO", generate_small_values(data, dtype, 3, 1), [2, 3, 4], op_version=2)
        for dtype in (F32, np.int8, bool)
    ),
    make_plain_case("BROADCAST_TO", X, [2, 3], op_version=2, rejected="dimensions"),
    *(make_plain_case("FILL", [2, 3], generate_small_values(data, dtype)) for dtype in (F32, np.int8, I64, bool)),
    make_plain_case("FILL", [2**20, 2**20], data.floats(), rejected="past the limit"),
    *(make_plain_case("ZEROS_LIKE", generate_small_values(data, dtype, 2, 3)) for dtype in (F32, I32, I64)),
    *(make_range_case(dtype, *numbers) for dtype in (F32, I32, I64) for numbers in ((2, 9, 3), (9, -3, -4))),
    make_range_case(I32, 1, 1, 1, expected=[I32([])]),
    *(make_range_case(F32, *numbers) for numbers in ((0, 1, 0.1), (0, 0.3, 0.1), (-70, 30, 0.07))),
    make_range_case(I32, 0, 5, -1, rejected="leads from"),
    make_range_case(F32, 0, 5, 0, rejected="leads from"),
]
