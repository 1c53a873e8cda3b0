"""MediaPipe's custom ops. Their options are C structs of int32."""

import struct
from dataclasses import replace

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.spatial import build_window
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array
from refkern_kernels.convolution import conv_transpose
from refkern_kernels.indexing import checked, scatter_elements
from refkern_kernels.window import Window

_PADDING = {1: "SAME", 2: "VALID"}


def _parse_pool_window(x: Array, options: bytes) -> Window:
    padding, stride_w, stride_h, width, height, activation = struct.unpack_from("<6i", options)
    if activation:
        raise NotImplementedError("a fused activation")
    return build_window(x, (height, width), _PADDING.get(padding, str(padding)), (stride_h, stride_w))


def _extract_windows(x: Array, window: Window) -> Array:
    """The elements of each window, as [N, height, width, window elements, C]."""
    view = window.view(x, -np.inf)
    return view.reshape(*view.shape[:3], -1, x.shape[-1])


def _decode_window_indices(indices: Array, window: Window) -> Array:
    """Row-major indices within a window.

    MediaPipe stores this index plus 0.1. XNNPACK stores the bits of a column-major integer index in the float.
    """
    height, width = window.size
    bits = indices.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.where(bits < height * width, bits % height * width + bits // height, indices.astype(np.int64))


@register(
    "Convolution2DTransposeBias",
    domain="custom",
    types="float32",
    category=OpCategory.CONVOLUTION,
    kernel=conv_transpose,
)
def convolution_2d_transpose_bias(op: OpContext, x: Array, w: Array, bias: Array, *, custom_options: bytes) -> Array:
    """A transposed 2-D convolution plus a bias, cropped evenly to the size that the file gives its output."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", custom_options)
    window = build_window(x, w.shape[1:3], _PADDING.get(padding, str(padding)), (stride_h, stride_w))
    crops = []
    for axis, size, stride in zip((1, 2), window.size, window.strides):
        full_size, declared = (x.shape[axis] - 1) * stride + size, (op.outputs[0].shape or (None,) * 4)[axis]
        output_size = declared if isinstance(declared, int) else x.shape[axis] * stride if padding == 1 else full_size
        before = max(full_size - output_size, 0) // 2 if padding == 1 else 0
        crops.append((before, full_size - output_size - before))
        limits.require_size([x.size // x.shape[-1], len(w), max(output_size, full_size) // x.shape[axis], stride_h])
    return conv_transpose(x, w, bias, window=replace(window, padding=tuple(crops)))


def _is_valid_argmax(op: OpContext, outputs: list[Array], x: Array, *, custom_options: bytes) -> bool:
    window = _parse_pool_window(x, custom_options)
    windows, window_indices = _extract_windows(x, window), _decode_window_indices(outputs[1], window)
    if (
        window_indices.shape != outputs[0].shape
        or not ((window_indices >= 0) & (window_indices < windows.shape[3])).all()
    ):
        return False
    selected = np.take_along_axis(windows, window_indices[..., None, :], axis=3)[..., 0, :]
    return np.array_equal(selected, windows.max(axis=3)) and np.array_equal(selected, outputs[0])


@register(
    "MaxPoolingWithArgmax2D", domain="custom", kind="exact", types="float32", tie=_is_valid_argmax, kernel=np.argmax
)
def max_pooling_with_argmax_2d(op: OpContext, x: Array, *, custom_options: bytes) -> tuple[Array, Array]:
    """The largest value in each window, and its index in that window plus 0.1."""
    windows = _extract_windows(x, _parse_pool_window(x, custom_options))
    return windows.max(axis=3), op.cast(windows.argmax(axis=3) + 0.1, np.float32)


@register("MaxUnpooling2D", domain="custom", kind="exact", types="float32", kernel=scatter_elements)
def max_unpooling_2d(op: OpContext, x: Array, indices: Array, *, custom_options: bytes) -> Array:
    """Scatter each value into a window of zeros, at the index that max pooling recorded."""
    window = _parse_pool_window(x, custom_options)
    if window.size != window.strides:
        raise NotImplementedError("a stride other than the window's size")
    if indices.shape != x.shape:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit an input of shape {list(x.shape)}")
    (batch, rows, columns, channels), (height, width) = x.shape, window.size
    limits.require_size([x.size, height, width])
    if indices.dtype.kind == "i":  # TensorFlow's op of the same name indexes the flattened image.
        flat = np.zeros((batch, x[0].size * height * width), x.dtype)
        y = scatter_elements(flat, indices.reshape(batch, -1), x.reshape(batch, -1), axis=1)
    else:
        window_indices = checked(_decode_window_indices(indices, window), height * width)[:, :, None, :, None]
        y = np.where(
            window_indices == np.arange(height * width).reshape(height, 1, width, 1), x[:, :, None, :, None], 0
        )
    return y.reshape(batch, rows * height, columns * width, channels)
