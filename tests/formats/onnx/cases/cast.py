import ml_dtypes
import numpy as np
from onnx import TensorProto as Type
from onnx import helper

from tests.support import DataGenerator, make_case

data = DataGenerator()
INTEGERS = (Type.INT8, Type.UINT8, Type.INT16, Type.UINT16, Type.INT32, Type.UINT32, Type.INT64, Type.UINT64)
FLOATS = (Type.FLOAT16, Type.FLOAT, Type.DOUBLE)


def make_cast_case(values, source, to, expected, **options):
    result = np.array(expected, helper.tensor_dtype_to_np_dtype(to))
    return make_case("Cast", [np.array(values, source)], to=to, expected=[result], **{"opset": 25} | options)


CASES = [
    *(
        make_case("Cast", [data.quantized(9, dtype=source)], to=to)
        for source in (np.uint8, np.int16, np.int64)
        for to in (*INTEGERS, Type.BOOL, Type.FLOAT, Type.DOUBLE, Type.STRING)
    ),
    *(make_case("Cast", [data.between(0, 127, 9)], to=to, opset=9) for to in (*INTEGERS, *FLOATS)),
    make_case("Cast", [np.float32([-1.9, -0.5, 0.5, 2.5])], to=Type.INT32, opset=7),
    make_case("Cast", [np.float32([0, -0.0, np.nan, 1e-30])], to=Type.BOOL),
    make_case("Cast", [np.float32([65519, 65520, -1e9, 2**-25, 2049])], to=Type.FLOAT16),
    make_case("Cast", [np.array(["1e-5", "+INF", "-inf", "NaN", "3.25"], object)], to=Type.FLOAT),
    make_case("Cast", [np.array(["9007199254740993", "-7", "100.5"], object)], to=Type.INT64),
    make_case("Cast", [np.float32([0.5, 314.25, np.nan, -np.inf, 3])], to=Type.STRING),
    make_case("CastLike", [data.floats(4), np.float16([0])]),
    # Just above a tie, which rounding to float32 first would turn into the tie itself.
    make_cast_case([1 + 2**-8 + 2**-40], np.float64, Type.BFLOAT16, [1 + 2**-7]),
    make_cast_case([17 + 2**-30, 17, 19, 464, 465], np.float64, Type.FLOAT8E4M3FN, [18, 16, 20, 448, 448]),
    make_cast_case([2**-10, 1.5 * 2**-9], np.float32, Type.FLOAT8E4M3FN, [0, 2**-8]),
    make_cast_case([61439, 61440], np.float32, Type.FLOAT8E5M2, [57344, np.inf], saturate=0),
    make_cast_case([np.inf], np.float32, Type.FLOAT8E4M3FNUZ, [240]),
    make_cast_case([0.25, 0.75, 5, -100], np.float32, Type.FLOAT4E2M1, [0, 1, 4, -6]),
    make_cast_case([1, 1.1, 3], np.float32, Type.FLOAT8E8M0, [1, 2, 4]),
    make_cast_case([1, 1.9, 3], np.float32, Type.FLOAT8E8M0, [1, 1, 2], round_mode="down"),
    make_cast_case([-9, 7, 24], np.int8, Type.INT4, [7, 7, -8]),
    make_cast_case([-8, 7], ml_dtypes.int4, Type.UINT8, [248, 7]),
    make_case("BitCast", [np.float32([1])], to=Type.INT32, opset=26, expected=[np.int32([0x3F800000])]),
    make_case("BitCast", [np.float32([1])], to=Type.INT8, opset=26, rejected="differ in width"),
    make_case("Cast", [np.array(["one"], object)], to=Type.FLOAT, rejected="one"),
    make_case("Cast", [data.floats(2)], to=99, rejected="type 99"),
]
