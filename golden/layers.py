"""Quantized convolutions and dense layers, with data on which common faults change the output."""

import numpy as np

from refkern.formats.onnx.builder import Constant
from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from tests.support import DataGenerator, make_case

CHANNEL_COUNT = 10  # Not a multiple of a SIMD width.
# By op: the shapes of the input and the weights, and the weights' axis of output channels.
SHAPES = {
    "CONV_2D": ((1, 5, 6, 3), (CHANNEL_COUNT, 3, 3, 3), 0),
    "DEPTHWISE_CONV_2D": ((1, 5, 6, CHANNEL_COUNT), (1, 3, 3, CHANNEL_COUNT), 3),
    "FULLY_CONNECTED": ((12, 19), (CHANNEL_COUNT, 19), 0),
    "QLinearConv": ((1, 3, 5, 6), (CHANNEL_COUNT, 3, 3, 3), 0),
    "QLinearMatMul": ((12, 19), (19, CHANNEL_COUNT), 1),
}
# An exact tie needs a multiplier with few bits. At 1/4 and 1/8, rounding twice also differs from rounding once.
TIE_MULTIPLIERS = np.resize([1 / 4, 1 / 8], CHANNEL_COUNT)


def generate_saturating_layer(data, op, dtype, zero_point, is_per_channel):
    """x, weights, bias and multipliers. Values span their dtype, and about a tenth of the outputs saturate."""
    input_shape, weight_shape, _ = SHAPES[op]
    x, weights = data.quantized(*input_shape, dtype=dtype), data.between(-127, 127, *weight_shape, dtype=np.int8)
    product_rms = np.sqrt(np.mean((x - float(zero_point)) ** 2) * np.mean(weights.astype(float) ** 2))
    accumulator_rms = product_rms * np.sqrt(weights.size / CHANNEL_COUNT)
    bias = np.rint(data.floats(CHANNEL_COUNT, scale=accumulator_rms / 4))
    gains = data.between(0.6, 1.4, CHANNEL_COUNT) if is_per_channel else np.ones(1)
    return x, weights, bias, gains * 2.0 ** (8 * x.itemsize) / 3 / accumulator_rms


def generate_tie_layer(data, op, dtype, zero_point):
    """Values so small that no output saturates, and about a fifth of the outputs are exact ties, of either sign."""
    input_shape, weight_shape, _ = SHAPES[op]
    x = data.between(zero_point - 9, zero_point + 9, *input_shape, dtype=dtype)
    weights = data.between(-4, 4, *weight_shape, dtype=np.int8)
    return x, weights, data.between(-40, 40, CHANNEL_COUNT, dtype=np.int32), TIE_MULTIPLIERS


def build_tflite_case(op, layer, zero_points, activation="NONE", **geometry):
    x, weights, bias, multipliers = layer
    # Powers of two keep ties exact. The output spans 16, so that each activation clamps.
    input_scale, output_scale = 2.0 ** (3 - 8 * x.itemsize), 2.0 ** (4 - 8 * x.itemsize)
    weight_scales = np.float32(multipliers * output_scale / input_scale)
    operands = [
        make_input(x, make_quantization(input_scale, zero_points[0])),
        make_constant(weights, make_quantization(weight_scales, axis=SHAPES[op][2])),
        make_constant(
            bias.astype(np.int64 if x.dtype == np.int16 else np.int32), make_quantization(weight_scales * input_scale)
        ),
    ]
    options = {} if op == "FULLY_CONNECTED" else {"stride_h": 1, "stride_w": 1, "padding": "SAME"} | geometry
    if op == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = 1
    output = make_output(x.dtype, make_quantization(output_scale, zero_points[1]))
    return make_case(op, operands, [output], fused_activation_function=activation, **options)


def build_tflite_cases():
    data, cases = DataGenerator(), {}
    variants = {
        "per_tensor": {},
        "per_channel": {},
        "relu": {"activation": "RELU", "stride_h": 2, "stride_w": 2},
        "relu6": {"activation": "RELU6", "dilation_h_factor": 2},
    }
    for op in "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED":
        for dtype, zero_points in ("int8", (-37, 5)), ("int16", (0, 0)):
            for suffix, options in variants.items():
                layer = generate_saturating_layer(data, op, dtype, zero_points[0], suffix != "per_tensor")
                cases[f"{op.lower()}_{dtype}_{suffix}"] = build_tflite_case(op, layer, zero_points, **options)
            layer = generate_tie_layer(data, op, dtype, zero_points[0])
            cases[f"{op.lower()}_{dtype}_ties"] = build_tflite_case(op, layer, zero_points)
    return cases


def build_onnx_case(op, layer, zero_points):
    x, weights, bias, multipliers = layer
    scale, (input_zero, output_zero) = np.float32(1 / 16), np.array(zero_points, x.dtype)
    weight_zero = np.zeros(CHANNEL_COUNT, np.int8)
    constants = [scale, input_zero, weights, np.float32(multipliers), weight_zero, scale, output_zero]
    if op == "QLinearMatMul":
        return make_case(op, [x, *map(Constant, constants)])
    return make_case(op, [x, *map(Constant, [*constants, bias.astype(np.int32)])], strides=[1, 1], pads=[1, 0, 1, 2])


def build_onnx_cases():
    data, cases, zero_points = DataGenerator(), {}, (-37, 5)
    for op in "QLinearConv", "QLinearMatMul":
        layers = {
            "per_channel": generate_saturating_layer(data, op, "int8", zero_points[0], is_per_channel=True),
            "ties": generate_tie_layer(data, op, "int8", zero_points[0]),
        }
        cases |= {f"{op.lower()}_int8_{suffix}": build_onnx_case(op, x, zero_points) for suffix, x in layers.items()}
    return cases
