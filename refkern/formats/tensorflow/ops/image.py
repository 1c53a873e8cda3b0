"""Pooling, resizing, and moving pixels between space, depth and the batch."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern.formats.tensorflow.spatial import Ints, apply_channels_last, build_window, get_spatial_values
from refkern.ir.traits import OpCategory
from refkern_kernels import blocks, indexing, layout, pooling, resize
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import value_of


@register("MaxPool", "MaxPool3D", kind="exact", category=OpCategory.POOL, kernel=pooling.max_pool)
def max_pool(
    op: OpContext,
    x: Array,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    explicit_paddings: Ints = (),
) -> Array:
    """The largest value in each window. Padding is ignored."""
    size = get_spatial_values(ksize, data_format, 1)
    window = build_window(x.shape, size, strides, padding, data_format, explicit_paddings=explicit_paddings)
    return apply_channels_last(data_format, x, lambda x: pooling.max_pool(x, window=window))


@register("MaxPoolV2", kind="exact", category=OpCategory.POOL, kernel=pooling.max_pool)
def max_pool_v2(
    op: OpContext, x: Array, ksize: Array, strides: Array, *, padding: str, data_format: str = "NHWC"
) -> Array:
    """The largest value in each window, whose size and strides are operands."""
    return max_pool(op, x, ksize=ksize.tolist(), strides=strides.tolist(), padding=padding, data_format=data_format)


@register("AvgPool", "AvgPool3D", category=OpCategory.POOL, kernel=pooling.average_pool)
def average_pool(
    op: OpContext, x: Array, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NHWC"
) -> Array:
    """The mean of each window. Padding is not counted."""
    window = build_window(x.shape, get_spatial_values(ksize, data_format, 1), strides, padding, data_format)
    return apply_channels_last(data_format, x, lambda x: pooling.average_pool(x, window=window))


@register("ExtractImagePatches", kind="exact")
def patches(op: OpContext, x: Array, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str) -> Array:
    """Each window of an image, flattened into the channels."""
    windows = build_window(x.shape, get_spatial_values(ksizes, "NHWC", 1), strides, padding, "NHWC", rates).view(x, 0)
    limits.require_size(windows.shape)
    return windows.reshape(*windows.shape[:3], ksizes[1] * ksizes[2] * x.shape[3])


def _compute_coordinates(x: Array, size: Array, align_corners: bool, half_pixel_centers: bool) -> dict[int, Array]:
    if x.ndim != 4 or size.shape != (2,) or size.min() < 1 or (align_corners and half_pixel_centers):
        raise ValueError(
            f"expected a 4-D image, 2 positive sizes and at most one alignment flag, "
            f"got shape {list(x.shape)}, size {size.tolist()}, {align_corners=}, {half_pixel_centers=}"
        )
    limits.require_size([len(x), *size, x.shape[3]])
    alignment: Literal["align_corners", "half_pixel", "asymmetric"]
    alignment = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return {axis: resize.source_coordinates(x.shape[axis], int(size[axis - 1]), alignment=alignment) for axis in (1, 2)}


@register("ResizeBilinear", kernel=resize.interpolate)
def bilinear(
    op: OpContext, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Resize an image by interpolating the four nearest pixels. The result is always float32."""
    return resize.interpolate(x, _compute_coordinates(x, size, align_corners, half_pixel_centers))


@register("ResizeBicubic", kernel=(resize.interpolate, resize.cubic))
def bicubic(
    op: OpContext, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Resize an image with a cubic through sixteen pixels, whose weights come from a table with 1,024 entries."""
    exact = _compute_coordinates(x, size, align_corners, half_pixel_centers)
    half, table_coordinates = np.float32(half_pixel_centers / 2), {}
    for axis, values in exact.items():  # float32 rounding decides which table entry is used.
        corner_offset = align_corners and len(values) > 1
        scale = np.float32(x.shape[axis] - corner_offset) / np.float32(len(values) - corner_offset)
        rounded = (np.arange(len(values), dtype=np.float32) + half) * scale - half
        table_coordinates[axis] = np.rint(rounded.astype(np.float64) * 1024) / 1024
    cubic_filter = resize.cubic(-0.5 if half_pixel_centers else -0.75)
    return resize.interpolate(x, table_coordinates, filter=cubic_filter, exclude_outside=half_pixel_centers)


def _build_lanczos_filter(radius: int) -> resize.Filter:
    return resize.Filter(radius, lambda d: np.where(d < radius, np.sinc(d) * np.sinc(d / radius), 0))


_FILTERS = {
    "triangle": resize.LINEAR,
    "keyscubic": resize.cubic(-0.5),
    **{f"lanczos{radius}": _build_lanczos_filter(radius) for radius in (1, 3, 5)},
}


@register("ScaleAndTranslate", kernel=resize.interpolate)
def scale_and_translate(
    op: OpContext,
    x: Array,
    size: Array,
    scale: Array,
    shift: Array,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Array:
    """Resize an image with a filter, which `antialias` widens when shrinking. Samples outside the image are 0."""
    if kernel_type not in _FILTERS:
        raise NotImplementedError(f"kernel_type {kernel_type}")
    limits.require_size([len(x), *size, x.shape[3]])
    factors, offsets = (dict(zip((1, 2), value_of(pair).tolist(), strict=True)) for pair in (scale, shift))
    limits.require_size([*size, *(1 / factor for factor in factors.values())])
    coordinates = {axis: (np.arange(size[axis - 1]) + 0.5 - offsets[axis]) / factors[axis] - 0.5 for axis in (1, 2)}
    stretch = {axis: max(1 / factor, 1) for axis, factor in factors.items() if antialias}
    y = resize.interpolate(x, coordinates, filter=_FILTERS[kernel_type], stretch=stretch, exclude_outside=True)
    return np.where(_compute_inside_mask(x, coordinates, margin=0.5), y, 0.0)


@register("CropAndResize", kernel=(resize.interpolate, resize.nearest))
def crop_and_resize(
    op: OpContext,
    x: Array,
    boxes: Array,
    image_indices: Array,
    size: Array,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0,
) -> Array:
    """Crop each box (top, left, bottom, right, from 0 to 1) from its image, and resize it with corners aligned."""
    if method not in ("bilinear", "nearest"):
        raise NotImplementedError(f"method {method}")
    limits.require_size([len(boxes), *size, x.shape[3]])
    crops = [np.zeros((0, *size, x.shape[3]))]
    for box, index in zip(value_of(boxes).astype(np.float32), indexing.checked(image_indices, len(x)), strict=True):
        image = x[index : index + 1]
        coordinates = {
            axis: _compute_box_coordinates(box[axis - 1], box[axis + 1], x.shape[axis] - 1, int(size[axis - 1]))
            for axis in (1, 2)
        }
        if method == "bilinear":
            y = resize.interpolate(image, coordinates)
        else:
            y = resize.nearest(image, coordinates, rounding=resize.half_up)
        crops.append(np.where(_compute_inside_mask(x, coordinates, margin=0), y, extrapolation_value))
    return np.concatenate(crops)


def _compute_box_coordinates(start: np.float32, end: np.float32, last_index: int, count: int) -> Array:
    """The sample coordinates of a box. float32 decides whether a box that ends at the image's edge is inside."""
    if count == 1:
        return np.array([(start + end) / 2 * last_index], np.float64)
    return (
        start * last_index + np.arange(count, dtype=np.float32) * ((end - start) * last_index / (count - 1))
    ).astype(np.float64)


def _compute_inside_mask(x: Array, coordinates: dict[int, Array], margin: float) -> Array:
    rows, columns = (
        (coordinates[axis] >= -margin) & (coordinates[axis] <= x.shape[axis] - 1 + margin) for axis in (1, 2)
    )
    return rows[:, None, None] & columns[:, None]


def _build_nearest_options(
    x: Array, size: Array, align_corners: bool = False, half_pixel_centers: bool = False
) -> dict[str, Any]:
    rounding = resize.half_up if align_corners or half_pixel_centers else np.floor
    return {"coordinates": _compute_coordinates(x, size, align_corners, half_pixel_centers), "rounding": rounding}


def _is_valid_nearest(op: OpContext, outputs: Sequence[Array], x: Array, size: Array, **attributes: bool) -> bool:
    return resize.is_nearest(outputs[0], x, **_build_nearest_options(x, size, **attributes))


@register("ResizeNearestNeighbor", kind="exact", tie=_is_valid_nearest, kernel=resize.nearest)
def nearest(
    op: OpContext, x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Resize an image by copying the nearest pixel."""
    return resize.nearest(x, **_build_nearest_options(x, size, align_corners, half_pixel_centers))


@register("DepthToSpace", kind="exact", category=OpCategory.REARRANGE, kernel=layout.depth_to_space)
def depth_to_space(op: OpContext, x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    """Move each pixel's channels into a square block of pixels."""
    return apply_channels_last(data_format, x, lambda x: layout.depth_to_space(x, block=block_size))


@register("SpaceToDepth", kind="exact", category=OpCategory.REARRANGE, kernel=layout.space_to_depth)
def space_to_depth(op: OpContext, x: Array, *, block_size: int, data_format: str = "NHWC") -> Array:
    """Stack each square block of pixels into the channels of one."""
    return apply_channels_last(data_format, x, lambda x: layout.space_to_depth(x, block=block_size))


@register("SpaceToBatchND", kind="exact", category=OpCategory.REARRANGE, kernel=blocks.space_to_batch)
def space_to_batch(op: OpContext, x: Array, block: Array, paddings: Array) -> Array:
    """Pad, then move each offset within a block to its own batch entry, as before a dilated convolution."""
    return blocks.space_to_batch(x, block=block.tolist(), padding=paddings.tolist())


@register("BatchToSpaceND", kind="exact", category=OpCategory.REARRANGE, kernel=blocks.batch_to_space)
def batch_to_space(op: OpContext, x: Array, block: Array, crops: Array) -> Array:
    """Interleave the batch entries into blocks of pixels, then crop: the inverse of SpaceToBatchND."""
    return blocks.batch_to_space(x, block=block.tolist(), crops=crops.tolist())
