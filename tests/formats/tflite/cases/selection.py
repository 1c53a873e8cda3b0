import numpy as np

from refkern.formats.tflite.builder import make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import generate_small_values, make_plain_case

data = DataGenerator()
F32, I32, I64 = np.float32, np.int32, np.int64
V4, V5 = {"to": [I32, I32]}, {"to": [I32, F32, I32]}
HALF_SHARED = F32([[0, 0, 1, 3], [0, 1, 1, 4], [2, 2, 2, 2]])


def generate_with_ties(*shape):
    plain = [generate_small_values(data, dtype, *shape) for dtype in (F32, I32, np.uint8)]
    return [*plain, make_input(generate_small_values(data, np.int8, *shape), make_quantization(0.1, 3))]


def generate_detections():
    return data.between(0, 1, 40, 4), data.between(0, 1, 40)


CASES = [
    *(
        make_plain_case(op, x, axis, to=I32, output_type=2)
        for op in ("ARG_MAX", "ARG_MIN")
        for x, axis in zip(generate_with_ties(9, 3, 37), (-1, [0], 1, 2))
    ),
    make_plain_case("ARG_MAX", generate_small_values(data, bool, 9), 0, to=I64, output_type=4),
    make_plain_case("ARG_MAX", data.floats(3), 1, to=I32, rejected="out of bounds"),
    *(
        make_plain_case("TOPK_V2", generate_small_values(data, t, 3, 20), k, to=[t, I32])
        for t, k in ((F32, 5), (I32, 20), (np.int8, 1), (I64, 0))
    ),
    make_plain_case("TOPK_V2", data.floats(9), 3, to=[F32, np.int16]),
    make_plain_case("TOPK_V2", data.floats(3), 4, to=[F32, I32], rejected="k is 4, expected 0 to 3"),
    *(
        make_plain_case("UNIQUE", generate_small_values(data, dtype, 20), to=[dtype, I32])
        for dtype in (F32, np.int8, I64)
    ),
    make_plain_case("UNIQUE", generate_small_values(data, I32, 20), to=[I32, I64], idx_out_type=4),
    make_plain_case("UNIQUE", data.floats(2, 2), to=[F32, I32], rejected="expected a vector"),
    *(
        make_plain_case("NON_MAX_SUPPRESSION_V4", *generate_detections(), *criteria, **V4)
        for criteria in ((5, 0.5, 0.0), (50, 0.2, 0.3), (4, 0.5, 2.0), (9, 0.0, 0.0))
    ),
    make_plain_case("NON_MAX_SUPPRESSION_V4", HALF_SHARED, F32([0.8, 0.9, 0.25]), 3, 0.5, 0.25, **V4),
    *(
        make_plain_case("NON_MAX_SUPPRESSION_V5", *generate_detections(), 30, 0.6, 0.2, sigma, **V5)
        for sigma in (0.0, 0.1, 0.5)
    ),
    make_plain_case("NON_MAX_SUPPRESSION_V4", HALF_SHARED, F32([1, 2]), 3, 0.5, 0.0, rejected="boxes has shape", **V4),
    make_plain_case("NON_MAX_SUPPRESSION_V5", *generate_detections(), 3, 0.5, 0.0, -1.0, rejected="negative", **V5),
]
