import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, u8, i8 = np.float32, np.uint8, np.int8


def generate_weights(dtype, *shape):
    """Seven bits at most: without VNNI, ONNX Runtime saturates the sum of two larger products."""
    return Constant(data.between(0 if dtype is u8 else -63, 63, *shape, dtype=dtype))


CASES = [
    make_case(
        "ConvInteger", [data.quantized(1, 4, 6, 5, dtype=u8), generate_weights(u8, 6, 2, 3, 2), u8(9), u8(30)], group=2
    ),
    make_case(
        "ConvInteger",
        [data.quantized(2, 3, 9, dtype=u8), generate_weights(u8, 2, 3, 3), u8(200)],
        pads=[2, 1],
        strides=[2],
    ),
    make_case(
        "ConvInteger",
        [u8([[[3, 5]]]), u8([[[2]], [[7]]]), u8(1), u8([1, 4])],
        expected=[np.int32([[[2, 4], [6, 12]]])],
    ),
    make_case(
        "ConvInteger", [data.quantized(1, 4, 6, dtype=u8), generate_weights(u8, 6, 2, 3)], rejected="has 4 channels"
    ),
    make_case("MatMulInteger", [u8([[3, 5], [7, 9]]), u8([[1], [2]]), u8([1, 7])], expected=[np.int32([[10], [4]])]),
    make_case("MatMulInteger", [data.quantized(2, 3, 9, dtype=u8), data.quantized(2, 9, 4, dtype=u8)]),
    make_case("MatMulInteger", [data.quantized(9, dtype=u8), data.quantized(9, dtype=u8), u8(3), u8(4)]),
    make_case(
        "QLinearConv",
        [
            data.quantized(1, 5, 6, 3, dtype=u8),
            f32(0.1),
            u8(99),
            generate_weights(i8, 4, 3, 2, 2),
            f32(0.01),
            i8(0),
            f32(0.2),
            u8(7),
        ],
        domain="com.microsoft",
        channels_last=1,
    ),
]
for x_type, w_type in (u8, u8), (u8, i8), (i8, i8):
    zero, w_zero = x_type(101 if x_type is u8 else -27), w_type(30 if w_type is u8 else 0)
    a = data.quantized(2, 11, 40, dtype=x_type)
    CASES.append(make_case("MatMulInteger", [a, generate_weights(w_type, 40, 6), zero, generate_weights(w_type, 6)]))
    for w_scale in f32(2**-6), data.between(0.005, 0.02, 6):  # A power of two makes ties.
        w_zeros = np.full(w_scale.shape, w_zero)
        after = [*map(Constant, (w_scale, w_zeros, f32(1), zero))]
        CASES.append(make_case("QLinearMatMul", [a, f32(0.25), zero, generate_weights(w_type, 40, 6), *after]))
        for group in 1, 6:
            x, w = data.quantized(2, 6, 9, 8, dtype=x_type), generate_weights(w_type, 6, 6 // group, 3, 3)
            operands = [x, f32(0.25), zero, w, *after, data.between(-900, 900, 6, dtype=np.int32)]
            CASES.append(make_case("QLinearConv", operands, group=group, pads=[1, 0, 2, 1]))
