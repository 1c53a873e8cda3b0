"""The operand shapes for which LiteRT selects a specialized kernel on AArch64, which rounds by a rule of its own."""

import math

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels.window import Window

_GEMV_MIN_OUTPUT_COUNT = 4
_GEMV_MIN_REDUCTION_LENGTH = 8
_XNNPACK_MAX_DEPTHWISE_TAP_COUNT = 25


def is_gemv(x: Array, w: Array) -> bool:
    """Whether the matrix-vector kernel multiplies `x` by the weights `w` [outputs, inputs]."""
    return x.size == w.shape[1] and _fits_gemv(x, w)


def is_gemv_conv(x: Array, w: Array, window: Window) -> bool:
    """Whether the matrix-vector kernel computes this convolution, which requires a single output pixel."""
    return _fits_gemv(x, w) and len(x) * math.prod(window.output_shape(x.shape[1:-1])) == 1


def _fits_gemv(x: Array, w: Array) -> bool:
    return x.dtype.itemsize == 1 and len(w) >= _GEMV_MIN_OUTPUT_COUNT and w.size >= len(w) * _GEMV_MIN_REDUCTION_LENGTH


def select_depthwise_rule(x: Array, w: Array, window: Window) -> str:
    """The rule name of a depthwise convolution with the filters `w` [1, height, width, output channels]."""
    if x.dtype != np.uint8:
        return "depthwise"
    if w.shape[3] != x.shape[3] or math.prod(window.size) > _XNNPACK_MAX_DEPTHWISE_TAP_COUNT:
        return "depthwise_gemm_uint8"  # XNNPACK computes it as a grouped convolution.
    return "depthwise_3x3_uint8" if _fits_3x3_kernel(x, window) else "depthwise_uint8"


def _fits_3x3_kernel(x: Array, window: Window) -> bool:
    _, height, width, channel_count = x.shape
    if window.size != (3, 3) or channel_count % 8:
        return False
    if window.strides not in ((1, 1), (2, 2)) or window.dilations != (1, 1):
        return False
    (top, bottom), (left, right) = window.padding
    return top == bottom == left == right == 0 or (top == left == 1 and (height == 1) == (width == 1))
