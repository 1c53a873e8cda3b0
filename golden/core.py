"""The five core ops in every type: convolution, batch norm, PReLU, add and softmax."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refkern.formats.onnx.builder import Constant
from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from tests.support import DataGenerator, make_case

IMAGE, CHANNELS = (1, 5, 6, 3), 3


def build_quantization(dtype, span, offset=0):
    """`span` is the width of the dequantized range. Converters leave int16 symmetric."""
    middle = {"int8": offset, "uint8": 128 + offset, "int16": 0}.get(dtype)
    return None if middle is None else make_quantization(span / 2 ** (8 * np.dtype(dtype).itemsize), middle)


def generate_values(data, dtype, *shape):
    if np.dtype(dtype).kind == "f":
        return data.floats(*shape, scale=2, dtype=dtype)
    return (
        data.between(-999, 999, *shape, dtype=dtype)
        if dtype in ("int32", "int64")
        else data.quantized(*shape, dtype=dtype)
    )


def build_tflite_convolution(data, dtype, weights):
    x, shape = make_input(generate_values(data, dtype, *IMAGE), build_quantization(dtype, 9, -7)), (4, 3, 3, CHANNELS)
    scales = np.float32([0.002, 0.003, 0.001, 0.004])
    if weights == "float32":
        w = make_constant(data.floats(*shape, scale=0.3))
    elif weights == "uint8":
        w = make_constant(data.quantized(*shape, dtype=np.uint8), make_quantization(scales[0], 131))
    elif weights == "int4":
        w = make_constant(data.between(-7, 7, *shape, dtype=np.int8), make_quantization(16 * scales), packed="int4")
    else:
        w = make_constant(data.between(-127, 127, *shape, dtype=np.int8), make_quantization(scales))
    if dtype == "float32":
        bias = make_constant(data.floats(4))
    else:
        quantized = data.between(-999, 999, 4, dtype=np.int64 if dtype == "int16" else np.int32)
        bias = make_constant(quantized, make_quantization(w.quantization.scale * x.quantization.scale))
    return make_case(
        "CONV_2D",
        [x, w, bias],
        [make_output(dtype, build_quantization(dtype, 11, 5))],
        stride_h=2,
        stride_w=2,
        padding="SAME",
    )


def build_tflite_cases():
    """TFLite has no batch norm: converters fold it into a MUL and an ADD by one number per channel."""
    data, cases = DataGenerator(), {}
    for dtype in "float32", "int8", "uint8", "int16":
        weights = "int8" if dtype == "int16" else dtype
        cases[f"conv_2d_{dtype}"] = build_tflite_convolution(data, dtype, weights)
        x = make_input(generate_values(data, dtype, *IMAGE), build_quantization(dtype, 9, -7))
        slope = make_constant(generate_values(data, weights, 1, 1, CHANNELS), build_quantization(weights, 1.3, 9))
        cases[f"prelu_{dtype}"] = make_case("PRELU", [x, slope], [make_output(dtype, build_quantization(dtype, 10, 5))])
        probabilities = make_output(dtype, build_quantization(dtype, 2 if dtype == "int16" else 1, -128))
        cases[f"softmax_{dtype}"] = make_case("SOFTMAX", [x], [probabilities], beta=1.0)
    cases["conv_2d_float32_with_int8_weights"] = build_tflite_convolution(data, "float32", "int8")
    cases["conv_2d_int8_with_int4_weights"] = build_tflite_convolution(data, "int8", "int4")
    for dtype in "float32", "float16", "int8", "uint8", "int16", "int32", "int64":
        x = make_input(generate_values(data, dtype, *IMAGE), build_quantization(dtype, 9, -7))
        per_channel = make_constant(generate_values(data, dtype, CHANNELS), build_quantization(dtype, 3.1, 9))
        results = [make_output(dtype, build_quantization(dtype, 10, 5))]
        cases[f"add_{dtype}"] = make_case("ADD", [x, per_channel], results, pot_scale_int16=False)
        cases[f"mul_{dtype}"] = make_case("MUL", [x, per_channel], results)
    return cases


def build_onnx_cases():
    data, cases, image = DataGenerator(), {}, (1, CHANNELS, 5, 6)
    window = {"strides": [2, 2], "pads": [1, 0, 1, 1]}
    for dtype in "float32", "float16", "float64":
        x, (scale, bias, mean, variance) = (
            generate_values(data, dtype, *image),
            generate_values(data, dtype, 4, CHANNELS),
        )
        statistics = map(Constant, (scale, bias, mean, np.abs(variance)))
        cases[f"batchnormalization_{dtype}"] = make_case("BatchNormalization", [x, *statistics], epsilon=1e-3)
        slope, w, b = (generate_values(data, dtype, *shape) for shape in ((CHANNELS, 1, 1), (4, CHANNELS, 3, 3), (4,)))
        cases[f"prelu_{dtype}"] = make_case("PRelu", [x, Constant(slope)])
        cases[f"softmax_{dtype}"] = make_case("Softmax", [x], axis=1)
        cases[f"conv_{dtype}"] = make_case("Conv", [x, Constant(w), Constant(b)], **window)
    # ONNX Runtime has neither in float64.
    cases["prelu_float64"].expected = [np.where(x < 0, slope * x, x)]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)]), (3, 3), (2, 3))[:, :, ::2, ::2]
    cases["conv_float64"].expected = [np.einsum("ncyxij,ocij->noyx", windows, w) + b[:, None, None]]
    cases["softmax_float32_opset11"] = make_case("Softmax", [data.floats(*image)], axis=1, opset=11)
    for dtype in "float32", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64":
        cases[f"add_{dtype}"] = make_case(
            "Add", [generate_values(data, dtype, *image), generate_values(data, dtype, CHANNELS, 1, 1)]
        )
    for dtype in "int8", "uint8":
        x, w = generate_values(data, dtype, *image), generate_values(data, dtype, 4, CHANNELS, 3, 3)
        zero = np.array(128 * (dtype == "uint8"), dtype)
        rest = [np.float32(0.03), zero + 7, w, np.float32(0.002), zero, np.float32(0.04), zero + 5]
        bias = Constant(generate_values(data, "int32", 4))
        cases[f"qlinearconv_{dtype}"] = make_case("QLinearConv", [x, *map(Constant, rest), bias], **window)
        cases[f"convinteger_{dtype}"] = make_case("ConvInteger", [x, Constant(w), Constant(zero + 7)], **window)
    return cases
