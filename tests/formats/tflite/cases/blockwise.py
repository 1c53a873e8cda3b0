"""Weights with `block_shape`, and FULLY_CONNECTED's `quant_spec`."""

import numpy as np
from flatbuffers import flexbuffers

from refkern.formats.tflite.builder import (
    build_block_quantization,
    make_constant,
    make_input,
    make_output,
    make_quantization,
)
from tests.support import DataGenerator, make_case

data = DataGenerator()
F16, F32, I8 = np.float16, np.float32, np.int8
NOT_MICRO = {"tflm": "it has neither block_shape nor quant_spec"}
# Storage type, array type, and the range of values.
STORAGE = {
    "int2": (I8, -2, 1),
    "int4": (I8, -8, 7),
    "uint4": (np.uint8, 0, 15),
    "int8": (I8, -128, 127),
    "uint8": (np.uint8, 0, 255),
    "int16": (np.int16, -3000, 3000),
}


def build_weights(storage, block_shape, zero_point=0, shape=(6, 64), grid=None):
    dtype, low, high = STORAGE[storage]
    grid = grid or [-(-size // block_size) for size, block_size in zip(shape, block_shape)]
    scale = (data.between(0.1, 0.3, *grid, dtype=F32) / high).astype(F16)
    if zero_point == "random":
        zero_point = data.between(low, high, *grid, dtype=F32 if storage == "int4" else np.int32)
    packed = {"packed": storage} if storage[-1] in "24" else {}
    values = data.between(low, high, *shape, dtype=dtype)
    return make_constant(values, build_block_quantization(scale, zero_point, block_shape), **packed)


WEIGHTS = [
    build_weights("int4", (1, 32)),  # The only form that XNNPACK takes.
    build_weights("int4", (1, 16)),
    build_weights("int4", (1, 32), grid=(6, 1)),
    build_weights("int4", (4, 24), "random"),
    build_weights("int2", (1, 32), -0.5),
    build_weights("int2", (6, 64), -0.5),
    build_weights("uint4", (2, 16), 8),
    build_weights("int8", (2, 64), grid=(1, 1)),
    build_weights("uint8", (1, 32)),
    build_weights("uint8", (3, 1), "random"),
    build_weights("int16", (2, 32)),
]
INT8_INPUT = make_input(data.quantized(5, 64), make_quantization(0.02, 3))
INT8_OUTPUT = make_output(I8, make_quantization(0.08, -5))


def build_layer_cases(weights):
    float_bias = make_constant(data.floats(6))
    int_bias = make_constant(data.between(-99, 99, 6, dtype=np.int32), make_quantization(0.013))
    layers = [
        ([make_input(data.floats(5, 64) + 1), weights, float_bias], make_output(F32), {}),
        ([make_input(data.floats(5, 64) + 1), weights, None], make_output(F32), {"asymmetric_quantize_inputs": True}),
        ([INT8_INPUT, weights, int_bias], INT8_OUTPUT, {"fused_activation_function": "RELU"}),
        ([INT8_INPUT, weights, float_bias], make_output(F32), {}),
    ]
    for operands, output, options in layers:
        yield make_case("FULLY_CONNECTED", operands, [output], without=NOT_MICRO, **options)
    for output in INT8_OUTPUT, make_output(F32):
        yield make_case("BATCH_MATMUL", [INT8_INPUT, weights], [output], without=NOT_MICRO, adj_y=True)
    yield make_case("DEQUANTIZE", [weights], [make_output(F32)], without=NOT_MICRO)
    for dtype in F32, F16:
        yield make_case(
            "EMBEDDING_LOOKUP", [make_input(np.int32([5, 0, 3, 3])), weights], [make_output(dtype)], without=NOT_MICRO
        )


def build_quant_spec_case(name, act_dilation=0.0, payload=None, **options):
    x = data.floats(5, 96)
    x[0, :32], x[1, :32] = 0, np.arange(-14, 18).clip(max=14)  # An all-zero block, and one of exact ties.
    weights = make_constant(
        data.between(-2, 1, 6, 96, dtype=I8), make_quantization(data.between(0.1, 0.3, 6)), packed="int2"
    )
    options["quant_spec"] = payload or bytes(flexbuffers.Dumps({"spec": name, "act_dilation": act_dilation}))
    operands = [make_input(x), weights, make_constant(data.floats(6))]
    return make_case("FULLY_CONNECTED", operands, [make_output(F32)], without=NOT_MICRO, op_version=15, **options)


CASES = [
    *(row for weights in WEIGHTS for row in build_layer_cases(weights)),
    make_case(
        "FULLY_CONNECTED",
        [make_input(data.floats(5, 64, dtype=F16)), WEIGHTS[4], None],
        [make_output(F16)],
        without=NOT_MICRO,
    ),
    build_quant_spec_case("int2_fp32_int4_e8m0_drq"),
    build_quant_spec_case("int2_fp32_int4_e8m0_drq", 1.5, fused_activation_function="RELU"),
    build_quant_spec_case("cint2_fp32_int4_e8m0_drq"),
    build_quant_spec_case("cint2_fp32_int4_e8m0_drq", 3),
    build_quant_spec_case("int1_drq", rejected="quant_spec 'int1_drq' is not implemented"),
    build_quant_spec_case("int2_fp32_int4_e8m0_drq", -1.0, rejected="act_dilation in quant_spec is -1"),
    build_quant_spec_case("", payload=b"\xff\xff", rejected="not a FlexBuffer map"),
    make_case(
        "FULLY_CONNECTED",
        [make_input(data.floats(5, 64)), build_weights("int4", (2, 16), grid=(3, 3)), None],
        [make_output(F32)],
        rejected=r"scales of shape \[3, 3\] for a block grid of \[3, 4\]",
    ),
]
