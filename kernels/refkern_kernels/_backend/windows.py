"""Fast access to the strided views that `Window.view` returns, and reductions over their taps."""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array
from refkern_kernels._backend.parallel import Tile, parallel_for


def get_pixels(windows: Array) -> Array:
    """[pixels, C]: the contiguous padded input behind a non-empty view, from its first pixel to its last."""
    channel_count, item_size = windows.shape[-1], windows.itemsize
    if windows.flags.c_contiguous:
        return windows.reshape(-1, channel_count)
    last_offset = sum((size - 1) * stride for size, stride in zip(windows.shape[:-1], windows.strides))
    pixel_size = channel_count * item_size
    return as_strided(windows, (last_offset // pixel_size + 1, channel_count), (pixel_size, item_size))


@functools.lru_cache(maxsize=128)
def compute_pixel_indices(shape: tuple[int, ...], strides: tuple[int, ...], pixel_size: int) -> Array:
    """The row of `get_pixels` for each index into axes with this shape and these byte strides, flattened."""
    axes = (np.arange(size) * (stride // pixel_size) for size, stride in zip(shape, strides))
    return functools.reduce(np.add.outer, axes).ravel().astype(np.uint64)


def reduce_taps(combine: np.ufunc, windows: Array, dtype: DTypeLike) -> Array:
    """Compute `combine.reduce` over the tap axes of `windows` [N, *output, *taps, C], in `dtype`."""
    rank = windows.ndim // 2 - 1
    output_shape, window_size = windows.shape[: rank + 1], windows.shape[rank + 1 : -1]
    tap_axes, tap_count = tuple(range(rank + 1, 2 * rank + 1)), math.prod(window_size)
    y = np.empty((*output_shape, windows.shape[-1]), dtype)
    if 0 < windows.size <= 1 << 14 and windows.size // y.shape[-1] <= 1 << 12:  # One copy beats one call per tap.
        by_tap = windows.transpose(*tap_axes, *range(rank + 1), -1).copy().reshape(tap_count, *y.shape)
        return combine.reduce(by_tap, 0, dtype)
    if tap_count > 64 or y.size < 256:  # NumPy's own loop is slower per element, but is called only once.
        return combine.reduce(windows, tap_axes, dtype, out=y)
    first_tap, *other_taps = np.ndindex(window_size)

    def reduce_tile(tile: Tile) -> None:
        tile_windows, out = windows[tile], y[tile]
        out[...] = tile_windows[..., *first_tap, :]
        for tap in other_taps:
            combine(out, tile_windows[..., *tap, :], out=out)

    parallel_for(reduce_tile, output_shape, max_size=max(1, (1 << 16) // y.shape[-1]), cost=4 * windows.size)
    return y
