"""Resizing images."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tflite import spatial
from refkern.formats.tflite.operands import read_integers
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.profiles import get_rule
from refkern_kernels import resize
from refkern_kernels._arrays import Array


def _read_axis_sizes(x: Array, size: Array) -> dict[int, tuple[int, int]]:
    """The input size and the output size of each spatial axis."""
    output_sizes = read_integers(size)
    if x.ndim != 4 or len(output_sizes) != 2 or min(*output_sizes, *x.shape[1:3]) < 1:
        raise ValueError(f"shape {list(x.shape)} cannot be resized to {output_sizes}")
    limits.require_size((len(x), *output_sizes, x.shape[3]))
    return {axis: (x.shape[axis], output_size) for axis, output_size in enumerate(output_sizes, 1)}


@register("RESIZE_BILINEAR", kind="native", types="float32", kernel=(resize.interpolate, resize.source_coordinates))
def resize_bilinear(
    op: OpContext, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """The image at a new height and width, each pixel interpolated from the four nearest."""
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers exclude each other")
    alignment: Any = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    coordinates = {
        axis: resize.source_coordinates(*sizes, alignment=alignment)
        for axis, sizes in _read_axis_sizes(x, size).items()
    }
    return resize.interpolate(x, coordinates, dtype=op.get_result_dtype(0, [x]))


def _get_rounding(align_corners: bool = False, half_pixel_centers: bool = False) -> resize.Rounding:
    return resize.half_up if align_corners else np.floor


def _is_valid_nearest(op: OpContext, outputs: Sequence[Array], x: Array, size: Array, **options: bool) -> bool:
    coordinates = {
        axis: spatial.compute_float32_coordinates(*sizes, **options)
        for axis, sizes in _read_axis_sizes(x, size).items()
    }
    return resize.is_nearest(outputs[0], x, coordinates, rounding=_get_rounding(**options))


@register("RESIZE_NEAREST_NEIGHBOR", kind="exact", tie=_is_valid_nearest, kernel=resize.nearest, rules="nearest")
def resize_nearest_neighbor(
    op: OpContext, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """The image at a new height and width, each pixel copied from the nearest."""
    locate = functools.partial(
        spatial.compute_float32_coordinates, align_corners=align_corners, half_pixel_centers=half_pixel_centers
    )
    if x.dtype in (np.int8, np.uint8) and not (align_corners or half_pixel_centers):
        locate = get_rule(op, "nearest")
    coordinates = {axis: locate(*sizes) for axis, sizes in _read_axis_sizes(x, size).items()}
    return resize.nearest(x, coordinates, rounding=_get_rounding(align_corners))
