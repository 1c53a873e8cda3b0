"""Quantized convolutions and matrix products, accumulated exactly."""

import functools
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.ops.quantization import get_quantized_dtype, quantize_to_float
from refkern.formats.onnx.quantized import (
    broadcast_parameter,
    build_output_stage,
    compute_integer_matmul,
    requantize,
    subtract_zero_point,
    to_column_parameter,
    to_row_parameter,
    to_scalar,
)
from refkern.formats.onnx.spatial import Ints, build_window, require_channels
from refkern.ir.traits import OpCategory
from refkern_kernels import _arrays, convolution, products, quantization
from refkern_kernels._arrays import Array, check_broadcast_size, is_float, widen
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels._overflow import check_register
from refkern_kernels.bounded import value_of
from refkern_kernels.output_stage import OutputStage, Store


def _pack_filters(w: Array, zero_point: Array | None) -> PackedWeights:
    return PackedWeights(
        _arrays.to_channels_last(
            subtract_zero_point(w, None if zero_point is None else broadcast_parameter(zero_point, w.shape, 0, 0))
        )
    )


def _convolve(
    x: Array,
    x_zero: Array | None,
    w: PackedWeights,
    bias: Array | None,
    stage: OutputStage,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    image = x if channels_last else _arrays.to_channels_last(x)
    _, *spatial, channels = image.shape
    require_channels(channels, w.shape[-1], group)
    if is_float(x.dtype):
        raise ValueError(f"x has dtype {x.dtype}, expected an integer dtype")
    window = build_window(spatial, kernel_shape or w.shape[1:-1], auto_pad, pads, strides, dilations)
    y = convolution.conv(quantization.centre(image, int(to_scalar(x_zero))), w, bias, window=window, stage=stage)
    return y if channels_last else _arrays.to_channels_first(y)


@register("ConvInteger", kind="exact", since=10, category=OpCategory.CONVOLUTION, kernel=convolution.conv)
def conv_integer(
    op: OpContext, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **window: Any
) -> Array:
    """The convolution of x - x_zero_point with w - w_zero_point, in int32."""
    return _convolve(x, x_zero, op.memoize("packed_filters", _pack_filters, w, w_zero), None, Store(np.int32), **window)


@register(
    "QLinearConv",
    kind="quantized",
    since=10,
    category=OpCategory.CONVOLUTION,
    rules="requantize",
    kernel=convolution.conv,
)
@register(
    "QLinearConv",
    kind="quantized",
    domain="com.microsoft",
    category=OpCategory.CONVOLUTION,
    rules="requantize",
    kernel=convolution.conv,
)
def qlinear_conv(
    op: OpContext,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **window: Any,
) -> Array:
    """A quantized convolution: exact accumulators plus an int32 bias, requantized to the output's scale."""
    build_stage = functools.partial(build_output_stage, op, channel_count=len(w))
    stage = op.memoize("output_stage", build_stage, x_scale, w_scale, y_scale, y_zero)
    return _convolve(x, x_zero, op.memoize("packed_filters", _pack_filters, w, w_zero), bias, stage, **window)


@register("MatMulInteger", kind="exact", since=10, category=OpCategory.MATMUL, kernel=products.matmul)
def matmul_integer(
    op: OpContext, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    """(a - a_zero_point) @ (b - b_zero_point), in int32."""
    accumulators = compute_integer_matmul(op, a, a_zero, b, b_zero)
    check_register("accumulator", accumulators, np.int32, np.asarray, is_emulated=True)
    return accumulators.astype(np.int32)


@register(
    "QLinearMatMul", kind="quantized", since=10, category=OpCategory.MATMUL, rules="requantize", kernel=products.matmul
)
def qlinear_matmul(
    op: OpContext,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    """A quantized matrix product: exact accumulators, requantized to the output's scale."""
    accumulators = value_of(compute_integer_matmul(op, a, a_zero, b, b_zero))
    row_scales, column_scales, divisor = (
        value_of(widen(s)) for s in (to_row_parameter(a_scale), to_column_parameter(b_scale), to_scalar(y_scale))
    )
    check_broadcast_size(accumulators, row_scales, column_scales)
    if is_float(y_zero.dtype):
        return quantize_to_float(
            accumulators * row_scales * column_scales / divisor,
            value_of(y_zero),
            get_quantized_dtype(op, y_zero),
            saturate=True,
        )
    return requantize(op, accumulators, row_scales, column_scales, divisor, y_zero)
