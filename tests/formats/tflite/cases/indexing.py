import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import generate_small_values, make_plain_case

data = DataGenerator()
F32, I32, I64 = np.float32, np.int32, np.int64
X, QUANTIZED = data.floats(3, 4, 5), make_input(data.quantized(3, 4, 5), make_quantization(0.1, 3))


def generate_indices(*shape, dtype=I32):
    return data.between(0, 2, *shape, dtype=dtype)


def generate_mask(*shape):
    return generate_small_values(data, bool, *shape)


CASES = [
    *(
        make_plain_case("GATHER", X, generate_indices(*shape), axis=axis)
        for shape, axis in (((), 0), ((4,), -1), ((2, 3), 1))
    ),
    *(
        make_plain_case("GATHER", X, generate_indices(3, 2), axis=axis, batch_dims=batch)
        for axis, batch in ((1, 1), (2, 1), (2, -1))
    ),
    *(
        make_plain_case("GATHER", x, generate_indices(4, dtype=I64))
        for x in (QUANTIZED, generate_mask(3, 2), generate_small_values(data, object, 3))
    ),
    *(make_plain_case("GATHER", X, [index], rejected="out of range") for index in (-1, 3)),
    *(make_plain_case("GATHER_ND", x, generate_indices(2, 2, depth)) for x in (X, QUANTIZED) for depth in (1, 2, 3)),
    make_plain_case("GATHER_ND", X, [[0, 4]], rejected="out of range"),
    *(
        make_plain_case("SCATTER_ND", make_constant(generate_indices(9, 2)), x, [3, 4, 5])
        for x in (data.floats(9, 5), *(generate_small_values(data, dtype, 9, 5) for dtype in (I32, I64, np.int8, bool)))
    ),
    make_plain_case("SCATTER_ND", [[3]], data.floats(1), [3], rejected="out of range"),
    make_plain_case("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], data.floats(2), -1.0),
    make_plain_case("SPARSE_TO_DENSE", [1, 3], [5], np.array(7, I32), 2),
    make_plain_case("SPARSE_TO_DENSE", 2, [4], data.floats(), 0.0),
    make_plain_case("SPARSE_TO_DENSE", [4], [4], data.floats(), 0.0, rejected="out of range"),
    *(make_plain_case("ONE_HOT", I32([[0, 2, -1], [3, 1, 9]]), 4, 2.5, -1.0, to=F32, axis=axis) for axis in (-1, 0, 1)),
    make_plain_case("ONE_HOT", np.array(1, I64), 3, True, False, to=bool, axis=-1),
    *(make_plain_case("SELECT", generate_mask(*shape), X, -X, to=F32) for shape in ((3, 4, 5), (3,), ())),
    make_plain_case("SELECT", generate_mask(5), X, X, to=F32, rejected="do not fit"),
    *(
        make_plain_case(
            "SELECT_V2",
            generate_mask(4, 1),
            generate_small_values(data, t, 3, 1, 5),
            generate_small_values(data, t, 5),
            to=t,
        )
        for t in (F32, I64, bool)
    ),
    make_plain_case("SELECT_V2", np.array([True, False]), F32([1, np.nan]), F32([np.nan, 2]), to=F32),
    *(make_plain_case("WHERE", generate_small_values(data, dtype, 3, 2, 4), to=I64) for dtype in (bool, F32, I32)),
    make_plain_case("WHERE", make_input(generate_small_values(data, np.int8, 30), make_quantization(0.1, 3)), to=I64),
    make_plain_case("WHERE", np.zeros((2, 2), bool), to=I64, expected=[np.zeros((0, 2), I64)]),
]
