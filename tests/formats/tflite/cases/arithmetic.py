import numpy as np

from refkern.formats.tflite.builder import make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import generate_small_values, make_plain_case

data = DataGenerator()
F32, I8, I16, I32, I64 = np.float32, np.int8, np.int16, np.int32, np.int64
BROADCASTS = [((3, 19), (3, 19)), ((2, 1, 3), (4, 1)), ((), (5,)), ((2, 3, 1, 2), (1,))]
HALVES = np.arange(-9, 10, dtype=F32) / 2
SEVENS, TWOS = np.array([7, -7, 7, -7, 6, 0]), np.array([2, 2, -2, -2, -3, 5])
COMPARISONS = "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"


def generate_complex_values(*shape):
    return data.floats(*shape) + 1j * data.floats(*shape)


def generate_pair(dtype):
    return generate_small_values(data, dtype, 4, 1, 5), generate_small_values(data, dtype, 3, 5)


CASES = [
    *(
        make_plain_case(op, data.floats(*a), data.floats(*b))
        for op in ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
        for a, b in BROADCASTS
    ),
    *(
        make_plain_case(op, data.floats(40, scale=5), data.floats(40, scale=2), fused_activation_function=activation)
        for op in ("ADD", "SUB", "MUL", "DIV")
        for activation in ("RELU", "RELU6", "RELU_N1_TO_1")
    ),
    *(
        make_plain_case(op, *generate_pair(dtype))
        for op, types in {
            "ADD": (np.float16, I16, I32, I64),
            "SUB": (I32, I64),
            "MUL": (np.float16, I16, I32, I64, np.uint32),
            "MAXIMUM": (np.float16, I8, I16, I32, I64, np.uint8),
            "MINIMUM": (np.float16, I8, I16, I32, I64, np.uint8),
            "SQUARED_DIFFERENCE": (I32,),
            "LOGICAL_AND": (bool,),
            "LOGICAL_OR": (bool,),
        }.items()
        for dtype in types
    ),
    *(
        make_plain_case(op, *generate_pair(I32), fused_activation_function="RELU_N1_TO_1")
        for op in ("ADD", "SUB", "MUL")
    ),
    *(
        make_plain_case(op, data.quantized(37, dtype=t), data.quantized(37, dtype=t))
        for op in ("ADD", "MUL")
        for t in (I16, I32, I64)
    ),
    *(
        make_plain_case(op, *(make_input(data.quantized(30), make_quantization(0.1, 3)) for _ in "ab"))
        for op in ("MAXIMUM", "MINIMUM")
    ),
    make_plain_case("DIV", SEVENS.astype(I32), TWOS.astype(I32)),
    make_plain_case("NOT_EQUAL", I16([1, 2]), I16([1, 3]), to=bool, expected=[np.array([False, True])]),
    *(
        make_plain_case(op, *(make_input(x.astype(I8), make_quantization(0.1, 3)) for x in (SEVENS, TWOS)))
        for op in ("FLOOR_DIV", "FLOOR_MOD")
    ),
    *(
        make_plain_case("NEG", make_input(data.quantized(300, dtype=t), make_quantization(0.1, zero_point)))
        for t, zero_point in ((I8, 3), (I16, 0))
    ),
    *(
        make_plain_case(op, SEVENS.astype(t), TWOS.astype(t))
        for op in ("FLOOR_DIV", "FLOOR_MOD")
        for t in (F32, I8, I16, I32)
    ),
    make_plain_case("FLOOR_MOD", SEVENS * 2**40, TWOS * 2**40),
    make_plain_case("FLOOR_DIV", F32([1, 0.3, 6]), F32([0.1, 0.1, 0.2])),
    make_plain_case("POW", data.between(0.1, 9, 4, 9), data.floats(9, scale=3)),
    make_plain_case("POW", F32([-2, -2, 0, -2]), F32([3, 2, 0, 0.5])),
    make_plain_case("POW", np.arange(-3, 4, dtype=I32), I32([[0], [3]])),
    *(make_plain_case("ATAN2", data.floats(40, dtype=t), data.floats(40, dtype=t)) for t in (F32, np.float64)),
    *(make_plain_case("ADD_N", *(generate_small_values(data, t, 3, 5) for _ in range(4))) for t in (F32, I32)),
    *(
        make_plain_case(op, data.quantized(4, 9, dtype=t), data.between(0, 40, 9, dtype=t))
        for op in ("RIGHT_SHIFT", "BITWISE_XOR")
        for t in (I8, I16, I32, np.uint8, np.uint16, np.uint32)
    ),
    make_plain_case("RIGHT_SHIFT", I32([-64, 64]), I32([-2, -1])),
    *(make_plain_case(op, *generate_pair(dtype), to=bool) for op in COMPARISONS for dtype in (F32, I32, I64)),
    *(
        make_plain_case(op, F32([np.nan, 1, np.inf, -0.0]), F32([np.nan, np.nan, np.inf, 0]), to=bool)
        for op in COMPARISONS
    ),
    *(make_plain_case(op, *generate_pair(dtype), to=bool) for op in COMPARISONS[:2] for dtype in (bool, object)),
    make_plain_case("LOGICAL_NOT", generate_small_values(data, bool, 9)),
    *(make_plain_case(op, HALVES) for op in ("ABS", "NEG", "SIGN", "FLOOR", "CEIL", "ROUND")),
    *(make_plain_case(op, generate_small_values(data, I32, 9)) for op in ("ABS", "NEG", "SIGN")),
    make_plain_case("NEG", generate_small_values(data, I64, 9)),
    *(make_plain_case(op, data.floats(3, 67, scale=9)) for op in ("SQUARE", "EXP", "SIN", "COS")),
    *(make_plain_case(op, np.exp(data.floats(3, 67, scale=9))) for op in ("SQRT", "RSQRT", "LOG")),
    make_plain_case("SQRT", F32([0, -1, np.inf]), expected=[F32([0, np.nan, np.inf])]),
    make_plain_case("RSQRT", F32([0, -1, np.inf]), expected=[F32([np.inf, np.nan, 0])]),
    make_plain_case("LOG", F32([0, -1, np.inf]), expected=[F32([-np.inf, np.nan, np.inf])]),
    make_plain_case("DIV", F32([1, -1, 0]), F32([0, 0, 0]), expected=[F32([np.inf, -np.inf, np.nan])]),
    make_plain_case("MAXIMUM", F32([np.nan, 1]), F32([1, np.nan]), expected=[F32([np.nan, np.nan])]),
    *(make_plain_case(op, generate_complex_values(3, 9), to=F32) for op in ("REAL", "IMAG", "COMPLEX_ABS")),
    make_plain_case("COMPLEX_ABS", generate_complex_values(9).astype(np.complex128), to=np.float64),
    make_plain_case("MUL", generate_complex_values(3, 9), generate_complex_values(9)),
    make_plain_case("ADD", data.floats(2, 3), data.floats(2), rejected="broadcast"),
    make_plain_case("ADD", data.floats(3), I32([1, 2, 3]), rejected="one type, got float32 and int32"),
    make_plain_case(
        "ADD", data.floats(3), data.floats(3), fused_activation_function="SIGN_BIT", rejected="not implemented"
    ),
    make_plain_case("MUL", data.floats(40_000, 1), data.floats(40_000), rejected="past the limit"),
    *(make_plain_case(op, I32([1]), I32([0]), rejected="by zero") for op in ("DIV", "FLOOR_DIV", "FLOOR_MOD")),
    make_plain_case("POW", I32([2]), I32([-1]), rejected="negative"),
]
