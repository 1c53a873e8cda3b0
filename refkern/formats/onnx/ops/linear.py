"""Convolutions and matrix products."""

from dataclasses import replace

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import match_integer_dtype, require_broadcast
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.spatial import (
    Ints,
    build_transposed_window,
    build_window,
    compute_input_shape,
    require_channels,
)
from refkern.ir.traits import OpCategory
from refkern_kernels import convolution, indexing, linear_algebra, products
from refkern_kernels._arrays import Array, is_float, to_channels_first, to_channels_last, widen
from refkern_kernels.bounded import slack, value_of
from refkern_kernels.output_stage import Store


@register("Conv", kind="native", category=OpCategory.CONVOLUTION, kernel=convolution.conv)
def conv(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """A convolution of [N, C, *spatial] with filters [O, C / group, *taps]."""
    require_channels(x.shape[1], w.shape[1], group)
    window = build_window(x.shape[2:], kernel_shape or w.shape[2:], auto_pad, pads, strides, dilations)
    filters = op.pack_weights(w, to_channels_last)
    return to_channels_first(convolution.conv(to_channels_last(x), filters, bias, window=window, stage=Store(x.dtype)))


@register("ConvTranspose", kind="native", category=OpCategory.CONVOLUTION, kernel=convolution.conv_transpose)
def conv_transpose(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """A transposed convolution of [N, C, *spatial] with filters [C, O / group, *taps]."""
    if x.shape[1] != len(w) or group < 1 or len(w) % group:
        raise ValueError(f"W has shape {w.shape}, expected {x.shape[1]} input channels, divisible by group {group}")
    window = build_window(x.shape[2:], kernel_shape or w.shape[2:], auto_pad, pads, strides, dilations)
    window = build_transposed_window(window, x.shape[2:], auto_pad, output_padding, output_shape)
    for extent in window, replace(window, padding=((0, 0),) * len(window.size)):
        limits.require_size([len(x), group * w.shape[1], *compute_input_shape(extent, x.shape[2:])])

    def arrange_filters(w: Array) -> Array:
        by_group = np.moveaxis(w.reshape(group, len(w) // group, *w.shape[1:]), 1, -1)
        return by_group.reshape(group * w.shape[1], *by_group.shape[2:])

    filters = op.memoize("filters", arrange_filters, w)
    y = convolution.conv_transpose(to_channels_last(x), filters, bias, window=window, stage=Store(x.dtype))
    return to_channels_first(y)


@register("MatMul", kind="native", category=OpCategory.MATMUL, kernel=(products.matmul, products.dense))
def matmul(op: OpContext, a: Array, b: Array) -> Array:
    """The matrix product of the last two axes, with broadcasting."""
    if not is_float(a.dtype):
        return products.matmul(a, b).astype(a.dtype)
    if b.ndim == 2:
        return products.dense(a, op.pack_weights(b, np.transpose), stage=Store(a.dtype))
    return products.matmul(a, b)


@register("Gemm", kind="native", category=OpCategory.MATMUL, kernel=products.dense)
def gemm(
    op: OpContext,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """alpha * a @ b + beta * c, with a or b transposed first if transA or transB. A beta of zero ignores c."""
    if b.ndim != 2 or (a.ndim != 2 and op.node.version < 29 and not op.node.domain):
        raise ValueError(f"A and B have shapes {a.shape} and {b.shape}, expected matrices")
    a = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    w = op.pack_weights(b) if transB else op.pack_weights(b, np.transpose)
    require_broadcast("C", c, (*a.shape[:-1], w.shape[0]))
    if alpha == beta == 1 and (c is None or c.shape == w.shape[:1]):
        return match_integer_dtype(
            products.dense(a, w, c, stage=Store(np.float64 if is_float(a.dtype) else np.int64)), a
        )
    y = products.dense(a, w) if alpha == 1 else alpha * products.dense(a, w)
    if c is not None and beta:
        # Runtimes initialize the accumulator with c, so every partial sum may round at its magnitude.
        y = slack(y + (c if beta == 1 else beta * widen(c)), lambda: 2 * w.shape[1] ** 0.5 * beta * value_of(c))
    return match_integer_dtype(y, a)


@register("GroupedMatMul", kernel=products.dense)
def grouped_matmul(
    op: OpContext, x: Array, w: Array, group_indices: Array, bias: Array | None = None, *, transB: int = 0
) -> Array:
    """y[m, s] = x[m] @ w[g] + bias[g], where g = group_indices[m, s] is an expert selected for row m."""
    if x.ndim != 2 or w.ndim != 3 or group_indices.shape[:-1] != x.shape[:1]:
        raise ValueError(
            f"the shapes are {x.shape}, {w.shape} and {group_indices.shape}, expected [M, K], 3 axes and [M, S]"
        )
    w, groups = w if transB else w.swapaxes(1, 2), indexing.checked(group_indices, len(w))
    limits.require_size((*groups.shape, max(w.shape[1], x.shape[1])))  # The output, and the rows of x once per slot.
    y = np.zeros_like(x, shape=(*groups.shape, w.shape[1]))
    for group in np.unique(groups):
        rows, slots = np.nonzero(groups == group)
        y[rows, slots] = products.dense(x[rows], w[group], None if bias is None else bias[group])
    return y


@register("Einsum", category=OpCategory.MATMUL, kernel=linear_algebra.einsum)
def einsum(op: OpContext, *operands: Array, equation: str) -> Array:
    """Multiply operands whose axes are named by letters, and sum over the letters that the result lacks."""
    return linear_algebra.einsum(equation, *operands)


@register("Det", kernel=linear_algebra.determinant)
def determinant(op: OpContext, x: Array) -> Array:
    """The determinant of each matrix in the last two axes."""
    return linear_algebra.determinant(x)
