"""Convolutions and matrix products. The type of the weights selects the float or the quantized adapter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.execution.registry import Function
from refkern.formats.tflite.kernel_selection import is_gemv, is_gemv_conv, select_depthwise_rule
from refkern.formats.tflite.linear_layers import (
    Arrange,
    build_float_stage,
    build_output_stage,
    center_input,
    dequantize_input,
    dequantize_weights,
    fake_quantize_rows,
    has_block_shape,
    has_dequantized_output,
    is_hybrid,
    prepare_weights,
    requantize_blockwise,
)
from refkern.formats.tflite.metadata import get_tensor_metadata
from refkern.formats.tflite.operands import FLOATS, read_shape
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quant_spec import ACTIVATION_BLOCK_SIZE, QuantSpec, parse_quant_spec
from refkern.formats.tflite.quantized import get_encodings, saturate
from refkern.formats.tflite.spatial import build_window
from refkern.ir.traits import OpCategory
from refkern_kernels import hybrid
from refkern_kernels._arrays import Array, Decorator, is_float
from refkern_kernels._backend.packing import unpack_weights
from refkern_kernels._overflow import check_register
from refkern_kernels.bounded import Bounded
from refkern_kernels.convolution import conv, conv_transpose
from refkern_kernels.products import dense, matmul
from refkern_kernels.quantization import centre
from refkern_kernels.window import Window


def _register_linear(name: str, category: OpCategory, kernel: Function, rules: str) -> Decorator:
    """Register one adapter both for float weights and for quantized weights."""
    common = partial(register, name, typed_by=1, category=category, kernel=kernel)
    rules += " activation_limits block_scales hybrid_asymmetric"
    return lambda adapter: common(kind="native", types=FLOATS)(
        common(kind="quantized", types=QUANTIZED, rules=rules)(adapter)
    )


@_register_linear(
    "CONV_2D",
    OpCategory.CONVOLUTION,
    conv,
    "conv conv_uint8 conv_gemv conv_gemv_uint8 conv_wide grouped_conv grouped_conv_uint8 grouped_conv_wide "
    "hybrid_pointwise_rows hybrid_symmetric",
)
def conv_2d(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride_h: int,
    stride_w: int,
    padding: str = "SAME",
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
    quantized_bias_type: Any = None,
) -> Array:
    """A 2-D convolution, grouped if the filters have fewer channels than the input."""
    window = build_window(x, w.shape[1:3], padding, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor))
    is_grouped = x.shape[-1] != w.shape[-1]
    if is_hybrid(op, x):
        x = _fake_quantize_conv_input(op, x, window, is_grouped)
    rule_name = "grouped_conv" if is_grouped else "conv_gemv" if is_gemv_conv(x, w, window) else "conv"
    stage = build_output_stage(op, x, bias, len(w), fused_activation_function, rule_name)
    return conv(center_input(op, x), prepare_weights(op, w, x), bias, window=window, stage=stage)


def _fake_quantize_conv_input(op: OpContext, x: Array, window: Window, is_grouped: bool) -> Array:
    assert op.inputs[1].quantization
    is_symmetric = not is_grouped and np.ptp(op.inputs[1].quantization.scale) == 0
    is_pointwise = not is_grouped and window.size == window.strides == (1, 1)
    row_count = get_rule(op, "hybrid_pointwise_rows")(x) if is_pointwise else len(x)
    return fake_quantize_rows(x, get_rule(op, "hybrid_symmetric" if is_symmetric else "hybrid_asymmetric"), row_count)


@_register_linear(
    "DEPTHWISE_CONV_2D",
    OpCategory.CONVOLUTION,
    conv,
    "depthwise depthwise_uint8 depthwise_3x3_uint8 depthwise_gemm_uint8 depthwise_wide",
)
def depthwise_conv_2d(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride_h: int,
    stride_w: int,
    padding: str = "SAME",
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
    depth_multiplier: int = 0,
) -> Array:
    """A 2-D convolution in which each filter reads one channel. The depth multiplier is derived from the shapes."""
    window = build_window(x, w.shape[1:3], padding, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor))
    if is_hybrid(op, x):
        x = fake_quantize_rows(x, get_rule(op, "hybrid_asymmetric"), len(x))
    rule_name = select_depthwise_rule(x, w, window)
    stage = build_output_stage(op, x, bias, w.shape[3], fused_activation_function, rule_name)
    weights = prepare_weights(op, w, x, lambda w: w.swapaxes(0, 3))
    return conv(center_input(op, x), weights, bias, window=window, stage=stage)


@register("CONV_3D", kind="native", types="float32", category=OpCategory.CONVOLUTION, kernel=conv)
def conv_3d(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    padding: str = "SAME",
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
) -> Array:
    """A 3-D convolution, with filters laid out as [depth, height, width, inputs, outputs]."""
    dilations = dilation_d_factor, dilation_h_factor, dilation_w_factor
    window = build_window(x, w.shape[:3], padding, (stride_d, stride_h, stride_w), dilations)
    weights = prepare_weights(op, w, x, lambda w: np.moveaxis(w, 4, 0))
    return conv(x, weights, bias, window=window, stage=build_float_stage(op, x, fused_activation_function))


def _build_transposed_window(
    x: Array,
    filters: Array,
    output_shape: Array,
    padding: str,
    strides: Sequence[int],
    dilations: Sequence[int] | None = None,
) -> Window:
    """The window of the convolution from `output_shape` to `x.shape`, with the crops of its transpose as padding."""
    shape = read_shape(output_shape)
    forward = build_window(np.broadcast_to(0, shape), filters.shape[1:-1], padding, strides, dilations)
    if (shape[0], *forward.output_shape(tuple(shape[1:-1])), shape[-1]) != (*x.shape[:-1], len(filters)):
        raise ValueError(f"an input of shape {x.shape} and {len(filters)} filters cannot give the shape {shape}")
    axes = zip(x.shape[1:-1], shape[1:-1], forward.strides, forward.reach, forward.padding, strict=True)
    crops = tuple(
        (before, (input_size - 1) * stride + effective_size - before - output_size)
        for input_size, output_size, stride, effective_size, (before, _) in axes
    )
    return replace(forward, padding=crops)


def _prepare_filters(op: OpContext, w: Array, x: Array, arrange: Arrange = lambda w: w) -> Array:
    """`prepare_weights` for `conv_transpose`, which takes a plain array."""
    return unpack_weights(prepare_weights(op, w, x, arrange))


@_register_linear(
    "TRANSPOSE_CONV", OpCategory.CONVOLUTION, conv_transpose, "transpose_conv transpose_conv_uint8 transpose_conv_wide"
)
def transpose_conv(
    op: OpContext,
    output_shape: Array,
    w: Array,
    x: Array,
    bias: Array | None = None,
    *,
    stride_h: int,
    stride_w: int,
    padding: str = "SAME",
    fused_activation_function: str = "NONE",
    quantized_bias_type: Any = None,
) -> Array:
    """A transposed 2-D convolution: each input pixel adds its multiple of the filters to a window of the output."""
    window = _build_transposed_window(x, w, output_shape, padding, (stride_h, stride_w))
    if is_hybrid(op, x):
        x = fake_quantize_rows(x, get_rule(op, "hybrid_asymmetric"), len(x))
    stage = build_output_stage(op, x, bias, len(w), fused_activation_function, "transpose_conv", input_index=2)
    filters = _prepare_filters(op, w, x)
    return conv_transpose(center_input(op, x, input_index=2), filters, bias, window=window, stage=stage)


@register(
    "CONV_3D_TRANSPOSE",
    kind="native",
    types="float32",
    typed_by=2,
    category=OpCategory.CONVOLUTION,
    kernel=conv_transpose,
)
def conv_3d_transpose(
    op: OpContext,
    output_shape: Array,
    w: Array,
    x: Array,
    bias: Array | None = None,
    *,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    padding: str = "SAME",
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
) -> Array:
    """A transposed 3-D convolution, with filters laid out as [depth, height, width, outputs, inputs]."""
    dilations = dilation_d_factor, dilation_h_factor, dilation_w_factor
    filters = _prepare_filters(op, w, x, lambda w: np.moveaxis(w, 3, 0))
    window = _build_transposed_window(x, filters, output_shape, padding, (stride_d, stride_h, stride_w), dilations)
    return conv_transpose(x, filters, bias, window=window, stage=build_float_stage(op, x, fused_activation_function))


def _select_hybrid_rule(op: OpContext, w: Array, is_asymmetric: bool) -> str:
    """How a hybrid FULLY_CONNECTED quantizes its input. Two kernels for int4 weights ignore the node's option."""
    weights = op.inputs[1]
    if has_block_shape(op):
        return "hybrid_asymmetric" if is_asymmetric else "hybrid_symmetric"
    if weights.quantization and weights.quantization.block_size:
        return "hybrid_asymmetric"
    if not is_asymmetric:
        return "hybrid_symmetric"
    is_int4 = get_tensor_metadata(weights).packed_type == "int4"
    has_optimized_kernel = is_int4 and len(w) >= 4 and w.shape[1] >= 32 and w.shape[1] % 2 == 0
    return "hybrid_asymmetric_by_int4" if has_optimized_kernel else "hybrid_asymmetric"


def _apply_quant_spec(op: OpContext, spec: QuantSpec, x: Array, w: Array, bias: Array | None, activation: str) -> Array:
    """A hybrid FULLY_CONNECTED with int2 weights, whose input is quantized to int4 in blocks."""
    quantization = spec.get_weight_quantization(op.inputs[1])
    if not is_float(x.dtype) or w.shape[1] % ACTIVATION_BLOCK_SIZE:
        raise NotImplementedError(f"quant_spec with {x.dtype} rows of length {w.shape[1]}")
    if x.size:
        quantize = partial(hybrid.quantize_to_int4, dilation=spec.act_dilation)
        x = fake_quantize_rows(x, quantize, x.size // ACTIVATION_BLOCK_SIZE)
    weights = quantization.dequantize(w) if isinstance(x, Bounded) else op.pack_weights(w, quantization.dequantize)
    return dense(x, weights, bias, stage=build_float_stage(op, x, activation))


@_register_linear(
    "FULLY_CONNECTED",
    OpCategory.MATMUL,
    dense,
    "fully_connected fully_connected_uint8 fully_connected_gemv fully_connected_gemv_uint8 "
    "fully_connected_wide fully_connected_unstated hybrid_symmetric hybrid_asymmetric_by_int4",
)
def fully_connected(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    fused_activation_function: str = "NONE",
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    quantized_bias_type: Any = None,
    quant_spec: bytes = b"",
) -> Array:
    """x @ w.T + bias. Unless `keep_num_dims` is set, x is first reshaped to rows as long as those of w."""
    if not keep_num_dims:
        x = x.reshape(-1, w.shape[1])
    if quant_spec:
        return _apply_quant_spec(op, parse_quant_spec(quant_spec), x, w, bias, fused_activation_function)
    if has_dequantized_output(op, x):
        if bias is not None and not is_float(bias.dtype):
            raise NotImplementedError(f"a float output with a bias of {bias.dtype}")
        x = dequantize_input(op, x)
    elif is_hybrid(op, x):
        quantize = get_rule(op, _select_hybrid_rule(op, w, asymmetric_quantize_inputs))
        x = fake_quantize_rows(x, quantize, math.prod(x.shape[:-1]))
    elif has_block_shape(op) and not is_float(x.dtype):
        weights = op.pack_weights(w, partial(dequantize_weights, op))
        return requantize_blockwise(op, dense(center_input(op, x), weights), bias, fused_activation_function)
    rule_name = "fully_connected_gemv" if is_gemv(x, w) else "fully_connected"
    stage = build_output_stage(op, x, bias, len(w), fused_activation_function, rule_name)
    return dense(center_input(op, x), prepare_weights(op, w, x), bias, stage=stage)


def _transpose_if(x: Array, transposed: bool) -> Array:
    if x.ndim < 2:
        raise ValueError(f"an operand of shape {x.shape} is not a matrix: expected at least 2 axes")
    return x.swapaxes(-1, -2) if transposed else x


@register("BATCH_MATMUL", types=FLOATS, typed_by=1, category=OpCategory.MATMUL, kernel=matmul)
def batch_matmul(
    op: OpContext,
    a: Array,
    b: Array,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    """The matrix product of the last two axes, either of them transposed first. The other axes broadcast."""
    return matmul(_transpose_if(a, adj_x), _transpose_if(b, adj_y))


@register(
    "BATCH_MATMUL",
    kind="quantized",
    types=QUANTIZED,
    typed_by=1,
    category=OpCategory.MATMUL,
    kernel=matmul,
    rules="batch_matmul batch_matmul_int16 block_scales hybrid_symmetric hybrid_asymmetric",
)
def quantized_batch_matmul(
    op: OpContext,
    a: Array,
    b: Array,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    """The quantized matrix product of the last two axes. An int32 output is a @ b of the stored integers."""
    if b.dtype == np.uint8 and not has_block_shape(op):
        raise NotImplementedError("type quint8 without block_shape")
    a = _transpose_if(a, adj_x)
    if has_dequantized_output(op, a):
        return op.cast(
            matmul(dequantize_input(op, a), _transpose_if(dequantize_weights(op, b), adj_y)), op.get_result_dtype(0, [])
        )
    if is_float(a.dtype):
        weights = op.memoize("dequantized_weights", lambda b: _transpose_if(dequantize_weights(op, b), adj_y), b)
        if is_hybrid(op, a):
            quantize = get_rule(op, "hybrid_asymmetric" if asymmetric_quantize_inputs else "hybrid_symmetric")
            a = fake_quantize_rows(a, quantize, math.prod(a.shape[:-1]))
        return op.cast(matmul(a, weights), op.get_result_dtype(0, [a]))
    if has_block_shape(op):
        weights = _transpose_if(dequantize_weights(op, b), adj_y)
        limits.require_size((*np.broadcast_shapes(a.shape[:-2], weights.shape[:-2]), a.shape[-2], weights.shape[-1]))
        # Not `matmul`, because this product is neither the op's accumulator nor its unrounded result.
        return requantize_blockwise(op, center_input(op, a) @ weights)
    if op.outputs[0].dtype == np.int32:
        accumulators = matmul(a, _transpose_if(b, adj_y))
        check_register("accumulator", accumulators, np.int32, np.asarray, is_emulated=True)
        return accumulators.astype(np.int32)
    left, right, target = get_encodings(op, 2)
    accumulators = matmul(centre(a, left.zero_point), centre(_transpose_if(b, adj_y), right.zero_point))
    rounding = get_rule(op, "batch_matmul")

    def requantize(accumulators: Array) -> Array:
        return saturate(op, rounding(accumulators, left.scale, right.scale, target.scale) + target.zero_point)

    if a.itemsize == 1:
        check_register("accumulator", accumulators, np.int32, requantize)
    return requantize(accumulators)
