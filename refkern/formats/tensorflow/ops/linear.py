"""Convolutions and matrix products."""

import math
from dataclasses import replace

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.operands import get_type_attribute
from refkern.formats.tensorflow.ops import register
from refkern.formats.tensorflow.spatial import (
    Ints,
    apply_channels_last,
    build_window,
    get_spatial_values,
    is_channels_first,
)
from refkern.ir.traits import OpCategory
from refkern_kernels import convolution, linear_algebra, products
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.output_stage import Store


def _move_outputs_first(w: Array) -> Array:
    return np.moveaxis(w, -1, 0)


def _flatten_depthwise_filters(w: Array) -> Array:
    return _move_outputs_first(w.reshape(*w.shape[:-2], 1, -1))


def _reject_complex(*operands: Array) -> None:
    if any(x.dtype.kind == "c" for x in operands):
        raise NotImplementedError("a product of complex numbers")


@register(
    "Conv2D", "Conv3D", "DepthwiseConv2dNative", kind="native", category=OpCategory.CONVOLUTION, kernel=convolution.conv
)
def conv(
    op: OpContext,
    x: Array,
    w: Array,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    dilations: Ints = (),
    explicit_paddings: Ints = (),
) -> Array:
    """A convolution with filters [*taps, C / groups, O]; the depthwise op has M per channel, [*taps, C, M]."""
    if x.ndim > w.ndim:  # Several batch axes are flattened into one.
        batch_shape = x.shape[: x.ndim - w.ndim + 1]
        y = conv(op, x.reshape(math.prod(batch_shape), *x.shape[len(batch_shape) :]), w, **op.node.attributes)
        return y.reshape(*batch_shape, *y.shape[1:])
    is_depthwise = op.node.op == "DepthwiseConv2dNative"
    if is_depthwise and x.shape[1 if is_channels_first(data_format) else -1] != w.shape[-2]:
        raise ValueError(f"the input has shape {x.shape}, expected {w.shape[-2]} channels for filters {w.shape}")
    window = build_window(x.shape, w.shape[:-2], strides, padding, data_format, dilations, explicit_paddings)
    filters = op.pack_weights(w, _flatten_depthwise_filters if is_depthwise else _move_outputs_first)
    return apply_channels_last(
        data_format, x, lambda x: convolution.conv(x, filters, window=window, stage=Store(x.dtype))
    )


@register(
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
    kind="native",
    category=OpCategory.CONVOLUTION,
    kernel=convolution.conv_transpose,
)
def conv_transpose(
    op: OpContext,
    sizes: Array,
    w: Array,
    x: Array,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    dilations: Ints = (),
    explicit_paddings: Ints = (),
) -> Array:
    """The transpose of a convolution, with filters [*taps, O, C] that would turn a tensor of shape `sizes` into x."""
    shape, channels_first = sizes.tolist(), is_channels_first(data_format)
    if len(shape) == x.ndim - 2:
        shape = [len(x), w.shape[-2], *shape] if channels_first else [len(x), *shape, w.shape[-2]]
    limits.require_size(shape)
    if shape[1 if channels_first else -1] != w.shape[-2]:
        raise NotImplementedError(f"a grouped transposed convolution (output {shape}, filters {w.shape})")
    window = build_window(shape, w.shape[:-2], strides, padding, data_format, dilations, explicit_paddings)
    output_sizes, input_sizes = tuple(get_spatial_values(shape, data_format)), get_spatial_values(x.shape, data_format)
    if (shape[0], window.output_shape(output_sizes)) != (len(x), input_sizes):
        raise ValueError(f"input_sizes is {shape}, expected a shape that this convolution maps to {list(x.shape)}")
    uncropped_sizes = [
        (n - 1) * stride + extent for n, stride, extent in zip(input_sizes, window.strides, window.reach)
    ]
    crops = tuple(
        (before, total - before - n) for (before, _), total, n in zip(window.padding, uncropped_sizes, output_sizes)
    )
    filters, window, stage = np.moveaxis(w, -2, 0), replace(window, padding=crops), Store(x.dtype)
    return apply_channels_last(
        data_format, x, lambda x: convolution.conv_transpose(x, filters, window=window, stage=stage)
    )


@register("MatMul", kind="native", category=OpCategory.MATMUL, kernel=(products.matmul, products.dense))
def matmul(op: OpContext, a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """The product of two matrices, either of which may be transposed first."""
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"expected two matrices, got shapes {a.shape} and {b.shape}")
    return batch_matmul(op, a, b, adj_x=transpose_a, adj_y=transpose_b)


@register(
    "BatchMatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    kind="native",
    category=OpCategory.MATMUL,
    kernel=(products.matmul, products.dense),
)
def batch_matmul(op: OpContext, a: Array, b: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    """The matrix product of the last two axes, with broadcasting."""
    _reject_complex(a, b)
    if b.ndim == 2 and is_float(a.dtype) and op.node.op != "BatchMatMulV3":
        w = op.pack_weights(b) if adj_y else op.pack_weights(b, np.transpose)
        return products.dense(a.swapaxes(-1, -2) if adj_x else a, w, stage=Store(a.dtype))
    y = products.matmul(a.swapaxes(-1, -2) if adj_x else a, b.swapaxes(-1, -2) if adj_y else b)
    return y if is_float(y.dtype) else op.cast(y, get_type_attribute(op, "Tout", a.dtype))


@register("Einsum", category=OpCategory.MATMUL, kernel=np.einsum)
def einsum(op: OpContext, a: Array, b: Array | None = None, *, equation: str) -> Array:
    """Multiply the operands along the axes that share a letter, and sum over the letters that the result lacks."""
    _reject_complex(a)
    if b is None:
        equation, b = equation.replace("->", ",->"), np.ones((), a.dtype)
    limits.require_size(linear_algebra.einsum_shape(equation, [a.shape, b.shape]))
    return np.einsum(equation, a, b, optimize=True)
