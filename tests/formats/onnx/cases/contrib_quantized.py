import functools

import ml_dtypes
import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.formats.onnx.cases.quantized_linear import generate_weights
from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, u8, i8, floats = np.float32, np.uint8, np.int8, data.floats
make_contrib_case = functools.partial(make_case, domain="com.microsoft")
A, ROWS = [data.quantized(9, 40, dtype=u8), f32(0.25), u8(120)], np.int64([[4, 0], [-1, 2]])
TIES = np.arange(-255, 257, dtype=f32).clip(max=255).reshape(16, 32) / 10


def generate_scales(*shape):
    return Constant(data.between(0.005, 0.02, *shape))


def generate_packed(*shape):
    return Constant(data.quantized(*shape, dtype=u8))


def make_n_bits_case(bits, zeros=None, *extra_operands, depth=80, **attributes):
    blocks = -(-depth // 32)
    operands = [
        floats(2, 3, depth),
        generate_packed(7, blocks, 4 * bits),
        generate_scales(7, blocks),
        zeros,
        *extra_operands,
    ]
    return make_contrib_case("MatMulNBits", operands, K=depth, N=7, block_size=32, bits=bits, **attributes)


def make_lstm_case(count, *per_column, **attributes):
    parameters = [generate_scales(count, *per_column), np.zeros((count, *per_column), i8)]
    states = [floats(count, 40), None, floats(count, 2, 5), floats(count, 2, 5), None]
    operands = [
        floats(4, 2, 6),
        generate_weights(i8, count, 6, 20),
        generate_weights(i8, count, 5, 20),
        *states,
        *parameters,
        *parameters,
    ]
    return make_contrib_case("DynamicQuantizeLSTM", operands, hidden_size=5, results=3, **attributes)


CASES = [
    make_contrib_case(
        "QGemm", [*A, generate_weights(i8, 40, 6), f32(2**-6), i8(0), np.arange(6, dtype=np.int32), f32(1), u8(128)]
    ),
    make_contrib_case(
        "QGemm",
        [*A, generate_weights(u8, 6, 40), generate_scales(6), generate_weights(u8, 6), None, f32(0.9), u8(99)],
        transB=1,
        alpha=0.7,
    ),
    make_contrib_case(
        "QGemm",
        [*A, generate_weights(i8, 9, 6), generate_scales(6), np.zeros(6, i8), np.int32([[500]])],
        transA=1,
        alpha=0.7,
    ),
    make_contrib_case(
        "MatMulIntegerToFloat",
        [A[0], generate_weights(i8, 40, 6), A[1], generate_scales(6), A[2], generate_weights(i8, 6), floats(6)],
    ),
    make_contrib_case(
        "MatMulIntegerToFloat", [data.quantized(2, 3, 8, dtype=u8), generate_weights(u8, 2, 8, 4), f32(0.1), f32(0.3)]
    ),
    make_contrib_case(
        "DynamicQuantizeMatMul",
        [floats(2, 9, 40), generate_weights(i8, 40, 6), generate_scales(6), generate_weights(i8, 6), floats(6)],
    ),
    make_contrib_case("DynamicQuantizeMatMul", [TIES, generate_weights(u8, 32, 6), f32(0.01), u8(30)]),
    make_contrib_case("DynamicQuantizeMatMul", [0 * TIES, generate_weights(i8, 32, 6), f32(0.01)]),
    make_lstm_case(1),
    make_lstm_case(2, 20, direction="bidirectional"),
    *(make_n_bits_case(bits) for bits in (2, 4, 8)),
    *(make_n_bits_case(bits, generate_packed(7, -(-3 * bits // 8)), None, floats(7)) for bits in (2, 4, 8)),
    *(make_n_bits_case(4, depth=256, accuracy_level=level) for level in (1, 2, 3, 4)),
    make_n_bits_case(8, accuracy_level=4),
    make_n_bits_case(4, Constant(data.between(0, 15, 7, 3))),
    make_n_bits_case(4, None, Constant(data.between(0, 2, 96, dtype=np.int32)), depth=96),
    *(
        make_contrib_case(
            "MatMulBnb4",
            [np.eye(9, dtype=f32), generate_packed(68), generate_scales(9)],
            K=9,
            N=15,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
    make_n_bits_case(3, rejected="3 bits"),
    make_contrib_case(
        "GatherBlockQuantized",
        [generate_packed(5, 24), ROWS, generate_scales(5, 3), generate_packed(5, 2)],
        block_size=16,
    ),
    make_contrib_case(
        "GatherBlockQuantized", [generate_packed(5, 32), ROWS, generate_scales(5, 2)], block_size=16, bits=8
    ),
    make_contrib_case(
        "GatherBlockQuantized",
        [generate_packed(5, 8), np.int64([[4, 5], [-5, -6]]), generate_scales(5, 1)],
        block_size=16,
    ),
    make_contrib_case(
        "GatherBlockQuantized", [generate_packed(5, 8), np.int64(9), generate_scales(5, 1)], block_size=16
    ),
    make_contrib_case(
        "GatherBlockQuantized",
        [Constant(data.between(-8, 7, 5, 40, dtype=i8).astype(ml_dtypes.int4)), ROWS, generate_scales(5, 3)],
        block_size=16,
    ),
]
