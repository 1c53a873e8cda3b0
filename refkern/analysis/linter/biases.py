"""Quantized biases that saturate int32, or that leave the int32 accumulator no headroom for the products."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from refkern.analysis.linter.formatting import format_node
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node
from refkern.ir.traits import CLAMPING, DATA_MOVEMENT, WEIGHTED, OpCategory
from refkern.reporting.findings import Attribution, Finding
from refkern.reporting.formatting import pluralize, shorten_name
from refkern_kernels._arrays import Array, get_integer_range

_INT32_LIMIT = 2**31
MIN_SATURATED = _INT32_LIMIT - 128  # The largest float32 below 2^31, where a quantizer that clips floats stops.
MIN_SUSPECT = _INT32_LIMIT // 2  # TensorFlow's quantizer keeps biases within this, and leaves the rest to products.

# The operand indices of the input, the weights and the bias, and the weights' output channel axis.
_TFLITE_LAYERS = {
    "CONV_2D": (0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 2, 3),
    "FULLY_CONNECTED": (0, 1, 2, 0),
    "TRANSPOSE_CONV": (2, 1, 3, 0),
}
# The operand indices of the input's zero point, the weights and their zero point.
_ONNX_INTEGER_LAYERS = {
    "QLinearConv": (2, 3, 5),
    "QGemm": (2, 3, 5),
    "ConvInteger": (2, 1, 3),
    "MatMulInteger": (2, 1, 3),
}
_ONNX_BIAS_INDICES = {"QLinearConv": 8, "QGemm": 6}
_ONNX_SCALE_INDICES = {"QLinearConv": (1, 4, 6), "QGemm": (1, 4, 7)}  # Of the input, the weights and the output.


_EFFECTS = {
    "saturated": "The quantizer saturated it, so its value is lost, and adding products to it can overflow",
    "typical": "On typical inputs it overflows",
    "extreme": "On extreme inputs it overflows",
}


@dataclass(kw_only=True, eq=False)
class BiasOverflow(Finding):
    kind = "bias-overflow"
    attribution: Attribution = "quantizer"
    tensor: str
    channels: list[int]
    value: int  # In the first of `channels`.
    condition: Literal["saturated", "typical", "extreme"]

    def format_lines(self) -> Iterable[str]:
        others = f", and as large in {pluralize(len(self.channels) - 1, 'other channel')}" if self.channels[1:] else ""
        yield (
            f"The int32 bias '{shorten_name(self.tensor)}' of {format_node(self.nodes[0])} "
            f"is {self.value} in channel {self.channels[0]}{others}."
        )
        yield f"{_EFFECTS[self.condition]} the int32 accumulator, which flips the result's sign."
        yield (
            "The bias scale, input scale * weight scale, is too small, as when a channel's weights are almost zero. "
            "Quantize again with a minimum weight scale or with per-tensor weights, or keep this layer in float."
        )

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor, "channels": self.channels}


@dataclass
class _Operands:
    """The quantized operands of a layer. What the file does not store is None."""

    input_dtype: np.dtype | None
    input_zero_point: Array | None
    weights: Array | None
    weight_zero_point: Array | None
    channel_axis: int


def find_bias_overflows(scope: Scope) -> Iterator[Finding]:
    for layer, name in _find_biases(scope):
        stored = scope.fold_constant(name)
        if stored is None or stored.dtype != np.int32:
            continue
        bias = stored.ravel().astype(np.int64)
        if not (is_suspect := np.abs(bias) > MIN_SUSPECT).any():
            continue
        # In a pruned channel even a wraparound by 2^32 may change the output by less than its rounding does.
        multiplier = _compute_output_multiplier(scope, layer, name)
        if multiplier is not None and multiplier.size in (1, bias.size):
            is_suspect &= np.abs(multiplier) * 2.0**32 >= 0.5
        condition: Literal["saturated", "typical", "extreme"] = "saturated"
        is_faulty = is_suspect & (np.abs(bias) >= MIN_SATURATED)
        if not is_faulty.any():
            typical, extreme = _compute_accumulator_magnitudes(bias, _get_operands(scope, layer))
            condition, is_faulty = "typical", is_suspect & (typical >= _INT32_LIMIT)
            if not is_faulty.any():
                condition, is_faulty = "extreme", is_suspect & (extreme >= _INT32_LIMIT)
        if channels := np.flatnonzero(is_faulty).tolist():
            yield BiasOverflow(
                severity="warning" if condition == "extreme" else "error",
                nodes=build_refs([layer]),
                tensor=name,
                channels=channels,
                value=int(bias[channels[0]]),
                condition=condition,
            )


def _find_biases(scope: Scope) -> Iterator[tuple[Node, str]]:
    """Yield each layer with the name of its bias before dequantization: an operand, or a term of the next Add."""
    for layer in scope.find_live_nodes(*WEIGHTED):
        if layer.op in _TFLITE_LAYERS:
            names = list(layer.inputs[_TFLITE_LAYERS[layer.op][2] :][:1])
        elif layer.op in _ONNX_BIAS_INDICES:
            names = list(layer.inputs[_ONNX_BIAS_INDICES[layer.op] :][:1])
        else:
            additions = [node for node in scope.get_consumers(layer) if node.category is OpCategory.ADD]
            names = [*layer.inputs[2:], *(name for node in additions for name in node.inputs)]
        for name in filter(None, names):
            source = scope.find_source(name, DATA_MOVEMENT | {OpCategory.DEQUANTIZE})
            is_quantized = scope.graph.get_tensor(source).quantization or source != scope.find_source(
                name, DATA_MOVEMENT
            )
            if is_quantized or layer.op in _ONNX_INTEGER_LAYERS:
                yield layer, source


def _compute_output_multiplier(scope: Scope, layer: Node, bias_name: str) -> Array | None:
    """Return the output LSBs per accumulator unit, per channel or for all. None if the output is not quantized."""
    scales: list[Array | None]
    if layer.op in _ONNX_SCALE_INDICES:
        scales = [scope.fold_operand(layer, index) for index in _ONNX_SCALE_INDICES[layer.op]]
    elif layer.op in _TFLITE_LAYERS:
        quantizations = (scope.graph.get_tensor(name).quantization for name in (bias_name, *layer.outputs[:1]))
        scales = [quantization.scale if quantization else None for quantization in quantizations]
    else:
        after_bias = scope.walk_downstream([bias_name], DATA_MOVEMENT, max_depth=3)
        after_layer = scope.walk_downstream(layer.outputs, CLAMPING | {OpCategory.ADD}, max_depth=3)
        dequantize = next((node for node in after_bias if node.category is OpCategory.DEQUANTIZE), None)
        quantize = next((node for node in after_layer if node.category is OpCategory.QUANTIZE), None)
        scales = [scope.fold_operand(node, 1) if node else None for node in (dequantize, quantize)]
    *factors, divisor = (np.ravel(np.nan if scale is None else scale).astype(float) for scale in scales)
    if divisor.size != 1 or len({factor.size for factor in factors} - {1}) > 1:
        return None
    with np.errstate(all="ignore"):
        multiplier = math.prod(factors) / divisor
    return multiplier if np.isfinite(multiplier).all() else None


def _get_operands(scope: Scope, layer: Node) -> _Operands | None:
    if layer.op in _TFLITE_LAYERS:
        input_index, weight_index, _, axis = _TFLITE_LAYERS[layer.op]
        x, w = (scope.graph.get_tensor(layer.inputs[index]) for index in (input_index, weight_index))
        if not (x.quantization and w.quantization):
            return None
        return _Operands(x.dtype, x.quantization.zero_point, w.data, w.quantization.zero_point, axis)
    if layer.op in _ONNX_INTEGER_LAYERS:
        x_zero, weights, w_zero = (scope.fold_operand(layer, index) for index in _ONNX_INTEGER_LAYERS[layer.op])
    else:
        producers = [
            node
            for name in layer.inputs[:2]
            if (node := scope.find_producer(name)) and node.category is OpCategory.DEQUANTIZE
        ]
        if len(producers) != 2:
            return None
        x_zero, weights, w_zero = (scope.fold_operand(producers[i], index) for i, index in ((0, 2), (1, 0), (1, 2)))
    is_channel_first = layer.op in ("Conv", "QLinearConv", "ConvInteger") or layer.attributes.get("transB")
    input_dtype = np.dtype(np.uint8) if x_zero is None else x_zero.dtype
    return _Operands(input_dtype, x_zero, weights, w_zero, 0 if is_channel_first else 1)


def _compute_accumulator_magnitudes(bias: Array, operands: _Operands | None) -> tuple[Array, Array]:
    """Return |bias + sum of products| per channel: for uniform inputs (mean plus one deviation), and at most.

    Without 8-bit inputs and stored weights both are |bias|: layers with 16-bit inputs accumulate in int64.
    """
    unknown = np.abs(bias), np.abs(bias)
    if operands is None or operands.weights is None or operands.input_dtype not in (np.int8, np.uint8):
        return unknown
    x_zero, w_zero = (np.ravel(0 if z is None else z) for z in (operands.input_zero_point, operands.weight_zero_point))
    channel_shape = operands.weights.shape[operands.channel_axis :][:1]
    if channel_shape != bias.shape or x_zero.size != 1 or w_zero.size not in (1, bias.size):
        return unknown
    filters = np.moveaxis(operands.weights, operands.channel_axis, 0).reshape(bias.size, -1)
    filters = filters.astype(float) - w_zero.astype(float)[:, None]
    low, high = (limit - int(x_zero[0]) for limit in get_integer_range(np.dtype(operands.input_dtype)))
    mean = np.abs(bias + filters.sum(axis=1) * (low + high) / 2)
    deviation = np.linalg.norm(filters, axis=1) * (high - low) / 12**0.5
    return mean + deviation, mean + np.abs(filters).sum(axis=1) * (high - low) / 2
