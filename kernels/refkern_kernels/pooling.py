"""Pooling: one value per window and channel."""

import math
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, get_integer_range, is_float
from refkern_kernels._backend.windows import reduce_taps
from refkern_kernels.bounded import averages, monotonic
from refkern_kernels.window import Window


@monotonic
def max_pool(x: Array, *, window: Window) -> Array:
    """The largest value in each window.

        y[n, p, c] = max over taps t of x[n, p * stride + t * dilation - padding_before, c]

    x is [N, *spatial, C]. Padding is ignored, and a NaN in the window gives NaN.

    Most runtimes skip a NaN, or keep it only in some positions.

    >>> max_pool(np.array([-3, -1, -2]).reshape(1, 3, 1), window=Window.of([2], padding=[(0, 1)])).ravel()
    array([-1, -1, -2])
    """
    lowest = -np.inf if is_float(x.dtype) else get_integer_range(x.dtype)[0]
    return reduce_taps(np.maximum, window.view(x, fill=lowest), x.dtype)


@averages(lambda x, window: math.prod(window.size))
def sum_pool(x: Array, *, window: Window) -> Array:
    """The sum of each window of x [N, *spatial, C], in float64 or int64. Padding adds nothing.

    >>> sum_pool(np.array([1, 2, 4]).reshape(1, 3, 1), window=Window.of([2])).ravel()
    array([3, 6])
    """
    return reduce_taps(np.add, window.view(x, fill=0), np.float64 if is_float(x.dtype) else np.int64)


def cells_inside(spatial: tuple[int, ...], window: Window) -> Array:
    """How many taps of each window fall inside the input. It broadcasts against [N, *output, C]."""
    if not window.is_padded:
        return np.array(math.prod(window.size))
    return sum_pool(np.ones((1, *spatial, 1), np.int64), window=window)


def average_pool(x: Array, *, window: Window) -> Array:
    """The mean of each window, over the taps that lie inside the input.

        y[n, p, c] = (sum over taps t of x[n, p * stride + t * dilation - padding_before, c]) / taps inside

    x is [N, *spatial, C].

    TFLite and TensorFlow never count padding. ONNX does when `count_include_pad` is set, which is the same
    as padding with zeros first.

    >>> average_pool(np.array([1.0, 2, 4]).reshape(1, 3, 1), window=Window.of([2], padding=[(0, 1)])).ravel()
    array([1.5, 3. , 4. ])
    """
    return sum_pool(x, window=window) / cells_inside(x.shape[1:-1], window)


def max_pool_positions(x: Array, *, window: Window) -> Array:
    """The row-major pixel index of each result of `max_pool` within its image. Ties give the first.

    >>> max_pool_positions(np.array([5, 7, 7]).reshape(1, 3, 1), window=Window.of([2])).ravel()
    array([1, 1])
    """
    maxima, spatial = max_pool(x, window=window), x.shape[1:-1]
    values, pixels = window.view(x, 0), window.view(np.arange(math.prod(spatial)).reshape(1, *spatial, 1), -1)
    positions = np.full(maxima.shape, -1, np.int64)
    for tap in window.taps():
        index: Any = (..., *tap, slice(None))
        value = values[index]
        is_first_maximum = (positions < 0) & ((value == maxima) | (value != value))
        positions = np.where(is_first_maximum, pixels[index], positions)
    return positions


@averages(lambda windows, window, spatial: math.prod(window.size))
def overlap_add(windows: Array, *, window: Window, spatial: tuple[int, ...]) -> Array:
    """Scatter-add windows [N, *output, *size, C] into an image [N, *spatial, C] (col2im).

        y[n, p * stride + t * dilation - padding_before, c] += windows[n, p, t, c]

    >>> overlap_add(np.array([[1, 2], [10, 20]]).reshape(1, 2, 2, 1), window=Window.of([2]), spatial=(3,)).ravel()
    array([ 1, 12, 20])
    """
    padded = np.zeros((len(windows), *window.padded_shape(spatial), windows.shape[-1]), windows.dtype)
    targets = Window.of(window.size, strides=window.strides, dilations=window.dilations).view(padded, 0)
    for tap in window.taps():
        index: Any = (..., *tap, slice(None))
        targets[index] += windows[index]
    return padded[:, *(slice(before, before + n) for n, (before, _) in zip(spatial, window.padding))]
