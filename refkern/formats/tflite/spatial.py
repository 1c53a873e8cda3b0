"""The windows of convolutions and pools, and the source coordinates of RESIZE_NEAREST_NEIGHBOR.

A runtime's arithmetic selects the pixel wherever the exact coordinate is a tie, so it is part of the op's semantics.
"""

import functools
from collections.abc import Sequence

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels.window import Window


def build_window(
    x: Array, size: Sequence[int], padding: str, strides: Sequence[int], dilations: Sequence[int] | None = None
) -> Window:
    return _build_window(x.shape[1:-1], tuple(size), padding, tuple(strides), dilations and tuple(dilations))


@functools.lru_cache(maxsize=1024)  # Uncached, this takes about 5% of the run time of a small CNN.
def _build_window(
    input_shape: tuple[int, ...],
    size: Sequence[int],
    padding: str,
    strides: Sequence[int],
    dilations: Sequence[int] | None,
) -> Window:
    if padding not in ("SAME", "VALID"):
        raise NotImplementedError(f"padding {padding}")
    window = Window.of(size, strides=strides, dilations=dilations)
    return window.same(input_shape) if padding == "SAME" else window


def compute_float32_coordinates(
    input_size: int, output_size: int, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """(o + 1/2 if half_pixel_centers else o) * scale, with the scale and the product rounded to float32."""
    offset = int(align_corners and output_size > 1)
    scale = np.float32(input_size - offset) / np.float32(output_size - offset)
    return ((np.arange(output_size, dtype=np.float32) + half_pixel_centers / 2) * scale).astype(np.float64)


def compute_fixed_point_coordinates(input_size: int, output_size: int) -> Array:
    """o * scale, with a scale that is the next multiple of 2^-16 above input_size / output_size."""
    return np.arange(output_size) * ((input_size << 16) // output_size + 1) / 65536
