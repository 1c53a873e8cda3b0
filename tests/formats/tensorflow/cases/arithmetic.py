import ml_dtypes
import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 6, 7, np.inf, -np.inf])
SIGNED, DIVISORS = np.int32([7, -7, 7, -7, 0, 6]), np.int32([2, 2, -2, -2, 5, 3])
ZEROS_AND_NOT = np.float32([0, 0, 2, 3]), np.float32([0, 4, 0, 5])
FLAGS = np.array([True, True, False, False]), np.array([True, False, True, False])


def make_cases(ops, *operands, **attributes):
    return [make_case(op, *operands, **attributes) for op in ops.split()]


CASES = [
    *make_cases("Abs Neg Sign Floor Ceil Round Rint Relu Relu6 IsInf", EDGES),
    *make_cases("IsNan IsFinite", np.append(EDGES, np.float32("nan"))),
    *make_cases("Abs Neg Sign Square Relu Relu6 Round Invert", SIGNED),
    *make_cases("Square Reciprocal Inv Exp Expm1 Sin Cos Tan Atan Sinh Cosh Tanh Asinh Erf Erfc", f(99, scale=3)),
    *make_cases("Sigmoid Softplus Softsign Elu Selu LeakyRelu", f(99, scale=5)),
    *make_cases("Sqrt Rsqrt Log Log1p", data.between(0.001, 50, 99)),
    *make_cases("Asin Acos Atanh", data.between(-0.99, 0.99, 99)),
    make_case("Acosh", data.between(1, 50, 99)),
    make_case("LeakyRelu", f(9), alpha=1.5),
    *make_cases("Add AddV2 Sub Mul RealDiv Div FloorDiv FloorMod Mod TruncateMod", f(3, 1, 5), f(4, 1)),
    *make_cases("Maximum Minimum SquaredDifference Atan2", f(3, 1, 5), f(4, 1)),
    *make_cases("AddV2 Sub Mul Div FloorDiv FloorMod Mod TruncateMod Maximum SquaredDifference", SIGNED, DIVISORS),
    *make_cases("Less LessEqual Greater GreaterEqual Equal NotEqual", EDGES, EDGES[:, None]),
    *make_cases("BitwiseAnd BitwiseOr BitwiseXor", SIGNED, DIVISORS),
    *make_cases("LeftShift RightShift", SIGNED, np.int32([1, 1, 40, -3, 2, 31])),
    *make_cases("DivNoNan MulNoNan Xdivy Xlogy Xlog1py", *ZEROS_AND_NOT),
    *make_cases("LogicalAnd LogicalOr", *FLAGS),
    *make_cases("AddV2 Mul RealDiv", f(9, dtype=np.float16), f(9, dtype=np.float16)),
    *make_cases("AddV2 Mul Maximum", f(9, dtype=ml_dtypes.bfloat16), f(9, dtype=ml_dtypes.bfloat16)),
    *make_cases("Equal NotEqual", f(2), f(3), incompatible_shape_error=False),
    make_case("Equal", np.array(["a", "b"], object), np.array("b", object)),
    make_case("LogicalNot", FLAGS[0]),
    make_case("Pow", data.between(0.1, 4, 20), f(20, scale=3)),
    make_case("Pow", SIGNED, np.abs(DIVISORS)),
    make_case("FloorDiv", SIGNED, 0 * DIVISORS, rejected="division by zero"),
    make_case("AddN", (f(2, 3), f(2, 3), f(2, 3))),
    make_case("BiasAdd", f(2, 3, 4), f(4)),
    make_case("BiasAdd", f(2, 3, 4, 5), f(3), data_format="NCHW"),
    make_case("BiasAdd", f(2, 3), f(1), rejected="one per channel"),
    make_case("ClipByValue", EDGES, np.float32(-1), np.float32(2)),
    make_case("Select", FLAGS[1], f(4, 4), f(4, 4)),
    make_case("SelectV2", FLAGS[1], f(4, 4), np.float32("nan")),
    make_case("SquaredDifference", np.complex64([3 + 4j, 0.1j]), np.complex64([1j, 0.7])),
]
