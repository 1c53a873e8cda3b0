"""The operands and the output stage of convolutions and matrix products.

    float:      y = activation(x * w + bias)
    hybrid:     y = activation(fake_quantize(x) * dequantize(w) + bias)
    quantized:  y = requantize((x - x_zero_point) * (w - w_zero_point) + bias)

The weights are input 1 of every such op.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.fused_activation import get_activation_range
from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quantized import get_encoding, get_quantized_range, saturate
from refkern.formats.tflite.schema import get_enum_names
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array, is_float
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.bounded import Bounded, value_of
from refkern_kernels.output_stage import OutputStage, Store, requantizer
from refkern_kernels.quantization import centre, dequantize
from refkern_kernels.rounding import round_half_away

Arrange = Callable[[Array], Array]  # From the file's weight layout to the kernels' [outputs, ..., inputs].
RowQuantizer = Callable[[Array], tuple[Array, Array]]


def center_input(op: OpContext, x: Array, input_index: int = 0) -> Array:
    """A quantized input minus its zero point. A float input is returned as it is."""
    if is_float(x.dtype):
        return x
    return centre(x, op.memoize("input_encoding", lambda: get_encoding(op.inputs[input_index])).zero_point)


def prepare_weights(op: OpContext, w: Array, x: Array, arrange: Arrange = lambda w: w) -> Array | PackedWeights:
    """The packed weights: dequantized if the input `x` is float, and minus their zero point if it is quantized."""
    quantization = op.inputs[1].quantization
    if quantization is None:
        return op.pack_weights(w, arrange)
    if isinstance(x, Bounded):
        return arrange(dequantize_weights(op, w))
    if is_float(x.dtype):
        return op.pack_weights(w, lambda w: arrange(dequantize_weights(op, w)))
    return op.pack_weights(w, lambda w: arrange(centre(w, quantization.broadcast_parameters(w.shape)[1])))


def build_output_stage(
    op: OpContext,
    x: Array,
    bias: Array | None,
    channel_count: int,
    activation: str,
    rule_name: str,
    input_index: int = 0,
) -> OutputStage:
    """Round float accumulators to the output dtype, or requantize integer ones by the profile's rule `rule_name`."""
    if is_float(x.dtype):
        return build_float_stage(op, x, activation)
    quantization = op.inputs[1].quantization
    if quantization is None or quantization.block_size:
        raise NotImplementedError("a quantized input with float or blockwise weights")

    def build_requantizer() -> OutputStage:
        source, target = get_encoding(op.inputs[input_index]), get_encoding(op.outputs[0])
        typed_name = _select_int16_rule(op, rule_name, bias) if x.itemsize > 1 else rule_name
        accumulator_dtype = np.int32 if typed_name == rule_name else np.int64
        scales = source.scale, _broadcast_weight_scales(quantization, channel_count), target.scale
        low, high = get_quantized_range(op, activation)
        rounding = get_rule(op, typed_name)
        return requantizer(target.dtype, rounding, *scales, target.zero_point, low, high, accumulator_dtype)

    return op.memoize(f"{rule_name}_requantizer_for_{channel_count}_channels", build_requantizer)


def build_float_stage(op: OpContext, x: Array, activation: str) -> OutputStage:
    return Store(op.get_result_dtype(0, [x]), *get_activation_range(activation))


def _broadcast_weight_scales(quantization: Quantization, channel_count: int) -> Array:
    """Like LiteRT, this assigns multiple scales to the output channels, whichever axis the file names."""
    if (scale_count := quantization.scale.size) not in (1, channel_count):
        raise ValueError(f"weights have {scale_count} scales, expected 1 or {channel_count} (one per output channel)")
    return np.broadcast_to(quantization.scale, channel_count)


def _select_int16_rule(op: OpContext, rule_name: str, bias: Array | None) -> str:
    """The accumulators of an int16 input have the dtype of the bias: int64, unless the node specifies int32."""
    if bias is not None:
        return rule_name if bias.dtype == np.int32 else f"{rule_name}_wide"
    if bias_type := op.node.attributes.get("quantized_bias_type"):
        return rule_name if get_enum_names("TensorType").get(bias_type) == "INT32" else f"{rule_name}_wide"
    return "fully_connected_unstated" if rule_name == "fully_connected" else f"{rule_name}_wide"


def dequantize_weights(op: OpContext, w: Array) -> Array:
    """The weights in float64. Early converters stored int8 weights of hybrid ops in uint8 tensors."""
    quantization = op.inputs[1].quantization
    assert quantization
    if w.dtype == np.uint8 and not get_tensor_metadata(op.inputs[1]).packed_type and not quantization.block_shape:
        return w.view(np.int8) * quantization.broadcast_parameters(w.shape)[0].astype(np.float64)
    if quantization.block_size:
        quantization = replace(quantization, scale=get_rule(op, "block_scales")(quantization.scale))
    return quantization.dequantize(w)


def is_hybrid(op: OpContext, x: Array) -> bool:
    return op.inputs[1].quantization is not None and is_float(x.dtype) and x.size > 0


def fake_quantize_rows(x: Array, quantize: RowQuantizer, row_count: int) -> Any:
    """The input of a hybrid op: x split into `row_count` rows, each quantized with its own scale and dequantized."""
    quantized, scales = quantize(value_of(x).astype(np.float32, copy=False).reshape(row_count, -1))
    dequantized = (quantized * scales.astype(np.float64)).reshape(x.shape)
    return Bounded(dequantized, 0.0, x.arithmetic) if isinstance(x, Bounded) else dequantized


def has_dequantized_output(op: OpContext, x: Array) -> bool:
    """Whether the op multiplies int8 operands and outputs floats."""
    return x.dtype == np.int8 and is_float(op.outputs[0].dtype)


def dequantize_input(op: OpContext, x: Array) -> Any:
    """Input 0 in float64, as a `Bounded` array while error bounds are computed."""
    scale, zero_point, _ = get_encoding(op.inputs[0])
    dequantized = dequantize(x, scale, zero_point)
    return Bounded(dequantized, 0.0, op.arithmetic) if op.arithmetic else dequantized


def has_block_shape(op: OpContext) -> bool:
    return bool(op.inputs[1].quantization and op.inputs[1].quantization.block_shape)


def requantize_blockwise(
    op: OpContext, accumulators: Array, bias: Array | None = None, activation: str = "NONE"
) -> Array:
    """Round the float64 products of a centered int8 input and dequantized weights. The bias has its own scale."""
    source, target = get_encoding(op.inputs[0]), get_encoding(op.outputs[0])
    scaled = accumulators * (float(source.scale) / float(target.scale))
    if bias is not None:
        if (bias_quantization := op.inputs[2].quantization) is None:
            raise NotImplementedError("blockwise weights with a bias that has no scale")
        scaled += bias_quantization.dequantize(bias) / float(target.scale)
    return saturate(op, round_half_away(scaled) + target.zero_point, activation)
