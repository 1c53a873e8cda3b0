import numpy as np

from refkern.formats.tflite.builder import make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import exclude_tflm, generate_small_values, make_plain_case

data = DataGenerator()
F32, I32 = np.float32, np.int32
TYPES = bool, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.int64, np.float16, np.float64, np.complex64
EXTREME_VALUES = F32([np.nan, np.inf, -np.inf, 3e10, -3e10, 1e30, 2**31, 300, -300, -1.5, 70000])

CASES = [
    *(make_plain_case("CAST", data.between(0, 100, 19), to=dtype, without=exclude_tflm()) for dtype in TYPES),
    *(make_plain_case("CAST", generate_small_values(data, dtype, 19), to=F32) for dtype in TYPES),
    *(
        make_plain_case("CAST", data.quantized(19, dtype=I32), to=dtype)
        for dtype in (F32, np.uint8, np.int16, np.int64, bool)
    ),
    make_plain_case("CAST", F32([-2.7, -0.5, 0.5, 1.5, 2.7]), to=I32),
    *(
        make_plain_case("CAST", EXTREME_VALUES, to=dtype, without=exclude_tflm())
        for dtype in (np.int8, np.uint8, I32, np.uint32, np.int64, bool)
    ),
    make_plain_case("CAST", make_input(data.quantized(9, dtype=np.uint8), make_quantization(0.1, 128)), to=F32),
    make_plain_case("CAST", np.complex64([1 + 2j, 3j]), to=bool),
    *(make_plain_case("BITCAST", data.floats(2, 3), to=dtype) for dtype in (I32, np.uint8, np.int16)),
    make_plain_case("BITCAST", data.quantized(3, 4), to=np.uint32),
    make_plain_case("BITCAST", data.quantized(3, 2), to=I32, rejected="expected a last axis of 4"),
    *(
        make_plain_case(
            "BUCKETIZE", generate_small_values(data, dtype, 4, 9), to=I32, boundaries=(-1.0, 0.0, 0.0, 0.5, 3.0)
        )
        for dtype in (F32, np.float64, I32, np.int64)
    ),
    make_plain_case("BUCKETIZE", data.floats(3), to=I32, boundaries=(1.0, 0.0), rejected="not sorted"),
    *(
        make_plain_case("FAKE_QUANT", np.linspace(-7, 7, 225, dtype=F32), min=low, max=high, num_bits=bits)
        for low, high, bits in ((-1.0, 2.3, 8), (0.0, 6.0, 4), (-3.5, 3.5, 3), (-6.0, 0.1, 16), (-6.0, 6.0, 8))
    ),
    make_plain_case("FAKE_QUANT", data.floats(3), max=1.0, num_bits=8, narrow_range=True, rejected="not implemented"),
    *(
        make_plain_case("RFFT2D", data.floats(2, 5, 12), size, to=np.complex64)
        for size in ([4, 8], [8, 16], [1, 512], [2, 2])
    ),
    make_plain_case("BUCKETIZE", I32([2**24 + 3]), to=I32, boundaries=(2.0**24 + 4,)),
]
