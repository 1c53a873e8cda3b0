"""Convolution and its transpose, for any number of spatial axes, any number of groups and any dtype."""

import math
from dataclasses import replace

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels._backend.contraction import contract
from refkern_kernels._backend.packing import Weights
from refkern_kernels.bounded import sums_products
from refkern_kernels.output_stage import OutputStage, get_accumulator_dtype, resolve_output_stage
from refkern_kernels.products import matmul
from refkern_kernels.window import Window


@sums_products(lambda x, w: math.prod(w.shape[1:]))
def conv(x: Array, w: Weights, bias: Array | None = None, *, window: Window, stage: OutputStage | None = None) -> Array:
    """Slide filters over an image: each output is one window of the input, weighted by one filter and summed.

        y[n, p, o] = bias[o] + sum over taps t and channels c of
                     x[n, p * stride + t * dilation - padding_before, first(o) + c] * w[o, t, c]

    x is [N, *spatial, C] and w is [O, *taps, C / groups]; p and t have one index per spatial axis, and
    padding reads as zero. Channels and filters are split evenly into groups, and filter o reads only its own
    group, which starts at channel first(o). With one channel per group the convolution is depthwise.
    Floats give float64 and integers give exact int64, unless an output `stage` converts the accumulators.

    No format flips the filter, so strictly this is a cross-correlation. TFLite lays x and w out as
    here, but depthwise filters as [1, *taps, O]. ONNX has [N, C, *spatial] and [O, C / groups, *taps].
    TensorFlow's filters are [*taps, C / groups, O].

    >>> x, w = np.array([1.0, 2, 4, 8]).reshape(1, 4, 1), np.array([-1.0, 1]).reshape(1, 2, 1)
    >>> conv(x, w, window=Window.of([2], padding=[(0, 1)])).ravel()
    array([ 1.,  2.,  4., -8.])

    This filter takes differences of neighbours, and the last output is 0 - 8 because its second tap fell in
    the padding. `conv_by_definition` computes the same sums as a loop nest.
    """
    _count_groups(x.shape, w.shape, window)  # Validates the shapes.
    windows = window.view(x, fill=0)  # [N, *output, *taps, C]
    return contract(windows, w, bias, stage)  # stage(sum over t and c of windows[n, p, t, c] * w[o, t, c] + bias[o])


def conv_by_definition(x: Array, w: Array, bias: Array | None = None, *, window: Window) -> Array:
    """The loop nest that defines `conv`, with one multiply-add per iteration. `conv` is tested against it.

    >>> x, w = np.array([1.0, 2, 4, 8]).reshape(1, 4, 1), np.array([-1.0, 1]).reshape(1, 2, 1)
    >>> conv_by_definition(x, w, window=Window.of([2], padding=[(0, 1)])).ravel()
    array([ 1.,  2.,  4., -8.])
    """
    input_shape, output_shape = x.shape[1:-1], window.output_shape(x.shape[1:-1])
    filter_count, channels_per_group = len(w), w.shape[-1]
    filters_per_group = filter_count // _count_groups(x.shape, w.shape, window)
    padding_before = [before for before, _ in window.padding]
    y = np.zeros((len(x), *output_shape, filter_count), get_accumulator_dtype(x, w))
    x, w = x.astype(y.dtype), w.astype(y.dtype)

    for n in range(len(x)):
        for p in np.ndindex(output_shape):
            for o in range(filter_count):
                first_channel = o // filters_per_group * channels_per_group
                for t in np.ndindex(window.size):
                    position = np.multiply(p, window.strides) + np.multiply(t, window.dilations) - padding_before
                    is_inside = all(0 <= index < size for index, size in zip(position, input_shape))
                    for c in range(channels_per_group):
                        value = x[n, *position, first_channel + c] if is_inside else 0
                        y[n, *p, o] += value * w[o, *t, c]
    return y if bias is None else y + bias


@sums_products(lambda x, w: math.prod(w.shape[1:]))
def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, window: Window, stage: OutputStage | None = None
) -> Array:
    """The transpose of `conv`: each input pixel scatter-adds the filters, scaled by its value, into the output.

        y[n, p * stride + t * dilation - padding_before, o] += x[n, p, first(o) + c] * w[o, t, c]

    Shapes, groups and dtypes are as in `conv`. The full output has (input - 1) * stride + (taps - 1) * dilation + 1
    positions per axis. Padding crops that, and negative padding extends it with positions that hold only the bias.

    TFLite and TensorFlow state the output shape and derive the padding; ONNX allows either, and stores its
    filters as [C, O / groups, *taps].

    >>> x, w = np.array([1.0, 10]).reshape(1, 2, 1), np.array([1.0, 2, 3]).reshape(1, 3, 1)
    >>> conv_transpose(x, w, window=Window.of([3], strides=[2])).ravel()
    array([ 1.,  2., 13., 20., 30.])
    """
    group_count = _count_groups(x.shape, w.shape, window)
    bias, stage = resolve_output_stage(x, w, bias, stage)
    full_shape = [
        (size - 1) * stride + reach for size, stride, reach in zip(x.shape[1:-1], window.strides, window.reach)
    ]
    accumulators = np.zeros(check_allocation_size((len(x), *full_shape, len(w))), bias.dtype)

    # One window of the output per input pixel. The windows are views, so overlapping contributions add up.
    windows = Window.of(window.size, strides=window.strides, dilations=window.dilations).view(accumulators, fill=0)
    pixels = widen(x).reshape(-1, group_count, w.shape[-1]).swapaxes(0, 1)  # [groups, pixels, channels]
    filters = w.reshape(group_count, -1, *w.shape[1:])
    filters = np.moveaxis(filters, (0, 1), (-3, -1))  # [*taps, groups, channels, filters]
    windows = np.moveaxis(windows, range(x.ndim - 1, windows.ndim - 1), range(x.ndim - 2))  # [*taps, N, *spatial, O]
    for tap in window.taps():
        products = matmul(pixels, filters[tap])  # [groups, pixels, filters]
        windows[tap] += products.swapaxes(0, 1).reshape(*x.shape[:-1], len(w))

    cropping = replace(window, padding=tuple((-before, -after) for before, after in window.padding))
    accumulators = cropping.pad(accumulators, fill=0)
    y = np.empty(accumulators.shape, stage.dtype)
    stage(accumulators.reshape(-1, len(w)), bias, y.reshape(-1, len(w)))
    return y


def _count_groups(x_shape: tuple[int, ...], w_shape: tuple[int, ...], window: Window) -> int:
    """Return the number of channel groups, or raise if the shapes do not form a convolution."""
    if len(x_shape) != len(w_shape) or w_shape[1:-1] != window.size:
        expected = f"equal ranks and a filter size of {window.size}"
    elif 0 in (*w_shape, x_shape[-1]):
        expected = "non-empty filters and at least one channel"
    elif x_shape[-1] % w_shape[-1] or w_shape[0] % (x_shape[-1] // w_shape[-1]):
        expected = "channel and filter counts that divide into the same number of groups"
    else:
        return x_shape[-1] // w_shape[-1]
    raise ValueError(f"the input has shape {x_shape} and the filters {w_shape} (channels last), expected {expected}")
