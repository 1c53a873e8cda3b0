import math

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32 = np.float32
SPECIAL = f32([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, np.inf, -np.inf, np.nan])
SIGNED = np.int32([7, -7, 7, -7, 0, 6]), np.int32([2, 2, -2, -2, 5, 3])
BOOLEANS = np.array([[True], [False]]), np.array([True, False])
FUNCTIONS = "Exp Log Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf"


def generate_operand_pair(dtype=f32):
    return [data.between(1, 9, 2, 1, 5, dtype=dtype), data.between(1, 9, 3, 1, dtype=dtype)]


CASES = [
    *(
        make_case(op, generate_operand_pair(dtype), opset=opset)
        for op in ("Add", "Sub", "Mul", "Div")
        for dtype, opset in [(f32, 7), (np.float64, 13), (np.float16, 14), (np.int64, 14), (np.uint8, 14)]
    ),
    *(make_case(op, [SPECIAL[:, None], SPECIAL]) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow")),
    make_case("Div", SIGNED),
    make_case("Div", [np.int32([1]), np.int32([0])], rejected="division by zero"),
    make_case("Add", [data.floats(2, 3), data.floats(2)], rejected="broadcast"),
    *(make_case("Mod", SIGNED, fmod=fmod) for fmod in (0, 1)),
    make_case("Mod", [data.floats(20, scale=9), data.floats(20)], fmod=1),
    make_case("Mod", [f32([5.5, -5.5]), f32([-2, 2])], opset=28, expected=[f32([-0.5, 0.5])]),
    make_case("Mod", generate_operand_pair(), opset=13, rejected="fmod=1"),
    *(
        make_case("Pow", [data.between(1, 5, 9, dtype=a), data.between(0, 4, 9, dtype=b)])
        for a in (f32, np.int64)
        for b in (f32, np.int32)
    ),
    make_case("Pow", [np.int64([3]), np.int64([39])], expected=[np.int64([3**39])]),
    *(
        make_case(op, [x], opset=22)
        for op in FUNCTIONS.split()
        for x in (data.floats(200, scale=3), data.floats(50, scale=1e-3), SPECIAL)
    ),
    make_case("Expm1", [f32([2**-30, 1])], opset=29, expected=[f32([2**-30, math.e - 1])]),
    make_case("Log1p", [f32([2**-30, -1])], opset=29, expected=[f32([2**-30, -np.inf])]),
    *(make_case(op, [SPECIAL]) for op in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "IsNaN", "IsInf")),
    *(make_case(op, [np.int8([-128, -1, 0, 127])]) for op in ("Abs", "Neg", "Sign", "BitwiseNot")),
    make_case("IsInf", [SPECIAL], detect_negative=0),
    make_case("IsInf", [SPECIAL], detect_positive=0),
    *(
        make_case(op, [SPECIAL[:, None], SPECIAL])
        for op in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    ),
    make_case("Equal", [np.array(["a", "b"], object), np.array(["b"], object)]),
    *(make_case(op, BOOLEANS) for op in ("And", "Or", "Xor")),
    make_case("Not", BOOLEANS[:1]),
    *(make_case(op, SIGNED) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(
        make_case("BitShift", [np.uint8([200, 3]), np.uint8([1, 7])], direction=direction)
        for direction in ("LEFT", "RIGHT")
    ),
    make_case(
        "BitShift",
        [np.int8([-8, -8, 8]), np.int8([1, 9, -1])],
        direction="RIGHT",
        opset=28,
        expected=[np.int8([-4, -1, 0])],
    ),
    make_case("BitShift", generate_operand_pair(np.uint8), direction="UP", rejected="direction UP"),
    make_case("Where", [BOOLEANS[0], f32([1, np.nan]), f32(2)]),
    *(
        make_case(op, [*generate_operand_pair(), data.floats(5)][:count], opset=opset)
        for op in ("Sum", "Mean", "Max", "Min")
        for count, opset in [(1, 7), (3, 8), (2, 13)]
    ),
    *(make_case("Clip", [SPECIAL], opset=7, **ends) for ends in ({}, {"min": -0.5}, {"min": 0.0, "max": 2.0})),
    *(
        make_case("Clip", [SPECIAL, *ends], opset=opset)
        for opset in (11, 13)
        for ends in ([], [f32(0)], [None, f32(1)], [f32(2), f32(1)])
    ),
    make_case("Clip", [data.quantized(9), np.int8(-20)]),
]
