"""The rounding error of a convolution that is computed by Winograd's algorithm (Lavin and Gray, 2015)."""

import math
from dataclasses import replace

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.window import Window

_MAX_FILTER_SIZE = 5
_MAX_TILE_SIZE = 6  # Outputs along each axis, as in F(6x6, 3x3).
# In simulations on dense, sparse and constant images, F(2x2, 3x3) reaches 6, F(4x4, 3x3) 51 and F(6x6, 3x3) 83.
_GAIN = 96


def compute_winograd_error(
    x: Array, w: Array, window: Window, output_shape: tuple[int, ...], arithmetic: Arithmetic
) -> Array | float:
    """The error of each output; 0 for a convolution that the algorithm does not apply to. Shapes are as in `conv`.

        error = 96 * u * sqrt(sum over channels c of (largest x[c]^2 in any tile around the output) * |w[o, c]|^2)

    The transforms mix all pixels of a tile, so the rounding error of a large pixel reaches windows that do not
    contain it. Adding the channels in float32 costs about sqrt(C) / 4 of its roundings.
    """
    if len(window.size) != 2 or {*window.strides, *window.dilations} != {1} or w.shape[-1] != x.shape[-1]:
        return 0.0
    if not 1 < max(window.size) <= _MAX_FILTER_SIZE or window.output_shape(x.shape[1:-1]) != output_shape[1:-1]:
        return 0.0
    margin = _MAX_TILE_SIZE - 1
    padding = tuple((before + margin, after + margin) for before, after in window.padding)
    peaks = replace(window, padding=padding).pad(x**2, fill=0)
    for axis, size in enumerate(window.size, 1):
        peaks = np.lib.stride_tricks.sliding_window_view(peaks, size + 2 * margin, axis).max(axis=-1)
    unit = arithmetic.winograd_unit + min(arithmetic.unit, 2**-24) * math.sqrt(x.shape[-1]) / 4
    gain = _GAIN / 3 if arithmetic.is_rms else _GAIN  # One element may err by three times an RMS bound.
    return np.asarray(gain * unit * np.sqrt(peaks @ (w**2).sum(axis=(1, 2)).T))
