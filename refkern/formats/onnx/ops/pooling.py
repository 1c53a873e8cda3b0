"""Pooling over [N, C, *spatial], and its inverses MaxUnpool and Col2Im."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import to_ints
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.spatial import Ints, apply_ceil_mode, build_window, compute_input_shape
from refkern.ir.traits import OpCategory
from refkern_kernels import indexing, layout, pooling, reduction
from refkern_kernels._arrays import Array, to_channels_first, to_channels_last
from refkern_kernels.window import Window


def _build_pool_windows(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> tuple[Window, Window]:
    """The window with the declared padding, and the same window with the extra padding of `ceil_mode`."""
    declared = build_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window = apply_ceil_mode(declared, x.shape[2:]) if ceil_mode and auto_pad in ("NOTSET", "") else declared
    limits.require_size([*x.shape[:2], *window.padded_shape(x.shape[2:])])
    return declared, window


@register("MaxPool", kind="exact", category=OpCategory.POOL, kernel=pooling.max_pool)
def max_pool(op: OpContext, x: Array, *, storage_order: int = 0, **geometry: Any) -> tuple[Array, ...]:
    """The maximum of each window, and its index in the flattened input. Padding is ignored."""
    _, window = _build_pool_windows(x, **geometry)
    y = to_channels_first(pooling.max_pool(to_channels_last(x), window=window))
    if not any(op.node.outputs[1:]):
        return (y,)
    spatial, pixel_count = x.shape[2:], math.prod(x.shape[2:])
    indices = to_channels_first(pooling.max_pool_positions(to_channels_last(x), window=window))
    if storage_order:
        indices = np.arange(pixel_count).reshape(spatial, order="F").ravel()[indices]
    plane_indices = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(spatial))
    return y, plane_indices * pixel_count + indices


@register("AveragePool", category=OpCategory.POOL, kernel=pooling.average_pool)
def average_pool(op: OpContext, x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Array:
    """The mean of each window. `count_include_pad` counts the declared padding, but never what `ceil_mode` adds."""
    declared, window = _build_pool_windows(x, **geometry)
    if not (count_include_pad and declared.is_padded):
        return to_channels_first(pooling.average_pool(to_channels_last(x), window=window))
    padding = [(0, 0), *declared.padding, (0, 0)]
    ceil_window = replace(window, padding=tuple((0, a[1] - b[1]) for a, b in zip(window.padding, declared.padding)))
    return to_channels_first(pooling.average_pool(layout.pad(to_channels_last(x), padding), window=ceil_window))


@register("LpPool", category=OpCategory.POOL, kernel=pooling.sum_pool)
def lp_pool(op: OpContext, x: Array, *, p: int = 2, **geometry: Any) -> Array:
    """(sum of |x|^p)^(1/p) over each window."""
    _, window = _build_pool_windows(x, **geometry)
    return to_channels_first(pooling.sum_pool(np.abs(to_channels_last(x)) ** p, window=window)) ** (1 / p)


@register("GlobalAveragePool", kind="native", category=OpCategory.POOL, kernel=reduction.mean)
def global_average_pool(op: OpContext, x: Array) -> Array:
    """The mean of each channel over all its pixels."""
    return reduction.mean(x, axes=tuple(range(2, x.ndim)), keepdims=True)


@register("GlobalMaxPool", kind="exact", category=OpCategory.POOL, kernel=np.max)
def global_max_pool(op: OpContext, x: Array) -> Array:
    """The largest value of each channel over all its pixels."""
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@register("GlobalLpPool", category=OpCategory.POOL, kernel=np.sum)
def global_lp_pool(op: OpContext, x: Array, *, p: int = 2) -> Array:
    """(sum of |x|^p)^(1/p) of each channel over all its pixels."""
    return (np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@register("MaxUnpool", kind="exact", kernel=indexing.scatter_nd)
def max_unpool(op: OpContext, x: Array, indices: Array, output_shape: Array | None = None, **geometry: Any) -> Array:
    """Zeros, with each value at the index of the flattened input from which MaxPool took it."""
    shape = to_ints(output_shape) or [
        *x.shape[:2],
        *compute_input_shape(_build_pool_windows(x, **geometry)[0], x.shape[2:]),
    ]
    limits.require_size(shape)
    return indexing.scatter_nd(np.zeros(math.prod(shape), x.dtype), indices[..., None], x).reshape(shape)


@register("Col2Im", kernel=pooling.overlap_add)
def col2im(
    op: OpContext,
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Scatter-add windows [N, C * taps, windows] into an image."""
    spatial = tuple(to_ints(image_shape))
    window = build_window(spatial, to_ints(block_shape), "NOTSET", pads, strides, dilations)
    (batch, rows, window_count), taps = x.shape, math.prod(window.size)
    if rows % taps or window_count != math.prod(window.output_shape(spatial)):
        raise ValueError(f"input shape {x.shape} does not match block_shape {window.size} and image_shape {spatial}")
    limits.require_size([batch, rows // taps, *window.padded_shape(spatial)])
    windows = x.reshape(batch, rows // taps, taps, window_count).transpose(0, 3, 2, 1)
    windows = windows.reshape(batch, *window.output_shape(spatial), *window.size, rows // taps)
    return to_channels_first(pooling.overlap_add(windows, window=window, spatial=spatial))
