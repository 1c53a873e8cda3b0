"""Read the golden vectors as their README says: from the manifest and the .npz files alone."""

import json

import numpy as np

from tests.support import ROOT
from tests.support.integer_kernels import Layer, round_half_to_even, round_twice, round_with_16_bit_multiplier

GOLDEN = ROOT / "golden"
VECTORS = {vector["name"]: vector for vector in json.loads((GOLDEN / "manifest.json").read_text())["vectors"]}
_ACTIVATION_RANGES = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def get_model_path(name):
    return GOLDEN / f"{name}.{name.partition('/')[0]}"


def read_arrays(name, kind):
    with np.load(GOLDEN / f"{name}.{kind}.npz") as file:
        return dict(file)


def run_layer(name, **faults):
    """The output of the independent kernel, with `faults` injected, on a quantized convolution or dense layer."""
    vector = VECTORS[name]
    operands = [read_arrays(name, tensor["in"])[tensor["name"]] for tensor in vector["operands"]]
    y = (_build_tflite_layer if name.startswith("tflite/") else _build_onnx_layer)(vector, *operands).run(**faults)
    return (y.transpose(0, 3, 1, 2) if vector["op"] == "QLinearConv" else y).reshape(vector["results"][0]["shape"])


def _build_tflite_layer(vector, x, weights, bias):
    attributes = vector["attributes"]
    source, filters, target = (tensor["quantization"] for tensor in (*vector["operands"][:2], *vector["results"]))
    weights, geometry = weights.astype(np.int64) - filters["zero_point"][0], {}
    if vector["op"] == "FULLY_CONNECTED":
        x, weights = x[:, None, None], weights[:, None, None]
    else:
        weights = weights.swapaxes(0, 3) if vector["op"] == "DEPTHWISE_CONV_2D" else weights
        strides = [attributes[f"stride_{axis}"] for axis in "hw"]
        dilations = [attributes[f"dilation_{axis}_factor"] for axis in "hw"]
        axes = zip(x.shape[1:3], vector["results"][0]["shape"][1:3], weights.shape[1:3], strides, dilations)
        totals = [
            max(0, (output_size - 1) * stride + (tap_count - 1) * dilation + 1 - input_size)
            for input_size, output_size, tap_count, stride, dilation in axes
        ]
        geometry = {"strides": strides, "dilations": dilations, "padding": [(n // 2, n - n // 2) for n in totals]}
    (scale,), (zero_point,) = target["scale"], target["zero_point"]
    limits = np.round(np.array(_ACTIVATION_RANGES[attributes["fused_activation_function"]]) / scale) + zero_point
    multipliers = source["scale"][0] * np.array(filters["scale"]) / scale
    rounding = round_with_16_bit_multiplier if bias.dtype == np.int64 else round_twice
    return Layer(x, source["zero_point"][0], weights, bias, multipliers, zero_point, limits, rounding, **geometry)


def _build_onnx_layer(vector, x, x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero, bias=None):
    weights, geometry = weights.astype(np.int64) - w_zero.flat[0], {}
    if vector["op"] == "QLinearMatMul":
        x, weights, bias = x[:, None, None], weights.T[:, None, None], np.zeros(weights.shape[1], int)
    else:
        x, weights, pads = x.transpose(0, 2, 3, 1), weights.transpose(0, 2, 3, 1), vector["attributes"]["pads"]
        geometry = {"strides": vector["attributes"]["strides"], "padding": list(zip(pads[:2], pads[2:]))}
    multipliers, limits = float(x_scale) * w_scale.astype(float) / float(y_scale), _ACTIVATION_RANGES["NONE"]
    return Layer(x, int(x_zero), weights, bias, multipliers, int(y_zero), limits, round_half_to_even, **geometry)
