"""Which quantized nodes LiteRT delegates to XNNPACK. The others run on the builtin kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.ir.graph import Tensor
from refkern.ir.quantization import Quantization

_MAX_RANK = 6


def is_delegable(op: OpContext) -> bool:
    condition = _CONDITIONS.get(op.node.op)
    return condition is not None and all(map(_is_supported_tensor, (*op.inputs, *op.outputs))) and condition(op)


def _is_supported_tensor(tensor: Tensor) -> bool:
    return tensor.type_name not in ("qint16", "int16", "int8", "uint8") and len(tensor.shape or ()) <= _MAX_RANK


def _get_scale(tensor: Tensor) -> np.float32:
    return tensor.quantization.scale[0] if tensor.quantization else np.float32(np.nan)


def _compute_scale_ratio(op: OpContext, input_index: int = 0) -> np.float32:
    return _get_scale(op.inputs[input_index]) / _get_scale(op.outputs[0])


def _are_constant(*tensors: Tensor) -> bool:
    return all(tensor.data is not None or not tensor.name for tensor in tensors)


def _is_symmetric(tensor: Tensor) -> bool:
    return tensor.dtype == np.uint8 or not (tensor.quantization and tensor.quantization.zero_point.any())


def _has_block_shape(tensor: Tensor) -> bool:
    return bool(tensor.quantization and tensor.quantization.block_shape)


def _preserves_dtype(op: OpContext, input_index: int = 0) -> bool:
    return op.inputs[input_index].dtype == op.outputs[0].dtype


def _accepts_conv(op: OpContext) -> bool:
    has_bias = len(op.inputs) == 3 and bool(op.inputs[2].name)
    is_packed = get_tensor_metadata(op.inputs[1]).packed_type is not None
    return _preserves_dtype(op) and has_bias and _are_constant(*op.inputs[1:]) and not is_packed


def _accepts_depthwise_conv(op: OpContext) -> bool:
    return _accepts_conv(op) and op.inputs[0].quantization is not None and "depth_multiplier" in op.node.attributes


def _are_strides_within(op: OpContext, height: Any, width: Any) -> bool:
    return op.node.attributes["stride_h"] <= height and op.node.attributes["stride_w"] <= width


def _accepts_transpose_conv(op: OpContext) -> bool:
    if not (_preserves_dtype(op, 2) and _are_constant(*op.inputs[:2], *op.inputs[3:])):
        return False
    return op.node.attributes.get("padding") == "VALID" or _are_strides_within(op, *(op.inputs[1].shape or ())[1:3])


def _accepts_fully_connected(op: OpContext) -> bool:
    weights = op.inputs[1]
    if "quant_spec" in op.node.attributes or not (
        _preserves_dtype(op) and _are_constant(*op.inputs[1:]) and _is_symmetric(weights)
    ):
        return False
    quantization = weights.quantization
    return not (quantization and quantization.block_shape) or (
        op.inputs[0].quantization is None and _accepts_blockwise_weights(weights, quantization)
    )


def _accepts_blockwise_weights(weights: Tensor, quantization: Quantization) -> bool:
    """int4 weights in blocks of [1, 32 n], with a float16 scale for each and no zero point tensor."""
    stored = get_tensor_metadata(weights).stored_quantization
    parameters = stored.parameter_tensors if stored else {}
    return (
        get_tensor_metadata(weights).packed_type == "int4"
        and quantization.block_shape[0] == 1
        and quantization.block_size % 32 == 0
        and weights.shape == (len(quantization.scale), quantization.scale.shape[-1] * quantization.block_size)
        and [tensor.dtype for tensor in parameters.values()] == [np.float16]
    )


def _accepts_leaky_relu(op: OpContext) -> bool:
    negative_ratio = _compute_scale_ratio(op) * np.float32(op.node.attributes.get("alpha", 0.0))
    return bool(
        2**-8 <= _compute_scale_ratio(op) <= 128 and abs(negative_ratio) >= 2**-8 and -128 < negative_ratio <= 128
    )


def _accepts_quantize(op: OpContext) -> bool:
    if op.outputs[0].quantization is None or op.outputs[0].quantization.scale.size > 1:
        return False
    return op.inputs[0].quantization is None or (
        _preserves_dtype(op) and bool(2**-8 <= _compute_scale_ratio(op) <= 128)
    )


def _accepts_reduction(op: OpContext) -> bool:
    return op.inputs[1].data is not None and op.inputs[1].data.size > 0 and op.inputs[1].dtype == np.int32


_CONDITIONS: dict[str, Callable[[OpContext], bool]] = {
    **dict.fromkeys(["ADD", "SUB"], lambda op: all(2**-10 <= _compute_scale_ratio(op, i) < 256 for i in (0, 1))),
    **dict.fromkeys(["LOGISTIC", "TANH", "ELU", "DEQUANTIZE"], lambda op: True),
    **dict.fromkeys(["MEAN", "SUM"], _accepts_reduction),
    "MUL": lambda op: bool(
        2**-16 <= _get_scale(op.inputs[0]) * _get_scale(op.inputs[1]) / _get_scale(op.outputs[0]) < 256
    ),
    "LEAKY_RELU": _accepts_leaky_relu,
    "QUANTIZE": _accepts_quantize,
    "RESIZE_BILINEAR": lambda op: _are_constant(op.inputs[1]),
    "CONV_2D": _accepts_conv,
    "DEPTHWISE_CONV_2D": _accepts_depthwise_conv,
    "TRANSPOSE_CONV": _accepts_transpose_conv,
    "MAX_POOL_2D": lambda op: _are_strides_within(
        op, op.node.attributes["filter_height"], op.node.attributes["filter_width"]
    ),
    "FULLY_CONNECTED": _accepts_fully_connected,
    "BATCH_MATMUL": lambda op: (
        _preserves_dtype(op) and _is_symmetric(op.inputs[1]) and not _has_block_shape(op.inputs[1])
    ),
}
