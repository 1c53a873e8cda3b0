"""Image warping, region pooling and non-maximum suppression."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, match_integer_dtype, to_ints
from refkern.formats.onnx.ops import register, register_contrib
from refkern.formats.onnx.spatial import Ints, build_window, require_channels
from refkern.ir.traits import OpCategory
from refkern_kernels import detection, resize, sampling
from refkern_kernels._arrays import Array, to_channels_first, to_channels_last, widen
from refkern_kernels.bounded import slack, value_of
from refkern_kernels.indexing import checked
from refkern_kernels.rounding import round_half_away

_FILTERS = {"nearest": None, "linear": resize.LINEAR, "cubic": resize.cubic(-0.75)}


@register("GridSample", since=16, kernel=sampling.sample)
@register_contrib("GridSample", kernel=sampling.sample)
def grid_sample(
    op: OpContext, x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    """Read x at the grid's points, whose coordinates run from -1 to 1 and list the last axis first."""
    mirror = "mirror_centre" if align_corners else "mirror_edge"
    outside: Any = get_choice(
        "padding_mode", padding_mode, {"zeros": "zeros", "border": "border", "reflection": mirror}
    )
    sizes, shifted = np.array(x.shape[2:]), grid[..., ::-1] + 1
    points = shifted / 2 * (sizes - 1) if align_corners else (shifted * sizes - 1) / 2
    points = slack(points, lambda: sizes)  # As grid * size / 2 + (size - 1) / 2, it rounds at the scale of the size.
    filter = get_choice("mode", mode.removeprefix("bi"), _FILTERS)
    return match_integer_dtype(
        to_channels_first(sampling.sample(to_channels_last(x), points, filter=filter, outside=outside)), x
    )


@register("AffineGrid", since=20)
def affine_grid(op: OpContext, theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    """The grid for GridSample: theta times each pixel's (x, y, 1) or (x, y, z, 1), with coordinates from -1 to 1."""
    if len(spatial := to_ints(size)[2:]) not in (2, 3):
        raise ValueError(f"a grid has 2 or 3 spatial axes, not {len(spatial)}")
    limits.require_size([len(theta), *spatial, len(spatial) + 1])
    axes = (np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in spatial)
    coordinates = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(spatial)], axis=-1)
    y = coordinates.reshape(-1, len(spatial) + 1) @ theta.swapaxes(1, 2)
    # A runtime's coordinates are rounded too, and may come from adding one step after another.
    y = slack(y, lambda: np.abs(value_of(theta[:, None, :, :-1])) @ (np.array(spatial[::-1]) + 4))
    return y.reshape(len(theta), *spatial, len(spatial))


@register("RoiAlign", since=16, kernel=sampling.roi_align)
def roi_align(
    op: OpContext,
    x: Array,
    regions: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """Divide each region (x1, y1, x2, y2) into bins, and pool bilinear samples within each bin."""
    if batch_indices.ndim != 1 or regions.shape != (len(batch_indices), 4):
        raise ValueError(
            f"regions of shape {list(regions.shape)} do not match batch_indices of shape {list(batch_indices.shape)}"
        )
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = get_choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    largest, bins = get_choice("mode", mode, {"avg": False, "max": True}), (output_height, output_width)

    def compute_start_and_extent(corners: Array) -> tuple[Array, Array]:
        start, end = corners[:, 1::-1] * spatial_scale - shift, corners[:, :1:-1] * spatial_scale - shift
        return start, end - start if shift else np.maximum(end - start, 1)

    # The number of samples is discontinuous at integers, so it is computed in float32, as in runtimes.
    adaptive = np.ceil(compute_start_and_extent(value_of(regions).astype(np.float32))[1] / np.array(bins, np.float32))
    limits.require_size([len(regions), x.shape[1], *bins])
    pooled = [np.zeros((0, *bins, x.shape[1]))]
    for image, start, extent, counts in zip(
        checked(batch_indices, len(x)), *compute_start_and_extent(regions), adaptive, strict=True
    ):
        samples = (sampling_ratio or int(counts[0]), sampling_ratio or int(counts[1]))
        limits.require_size([x.shape[1], *bins, *samples])
        y = sampling.roi_align(to_channels_last(x)[image], start, extent, bins=bins, samples=samples, largest=largest)
        pooled.append(y[None])
    return to_channels_first(np.concatenate(pooled))


@register("RoiAlign", since=10, kernel=sampling.roi_align)
def roi_align_unshifted(op: OpContext, x: Array, regions: Array, batch_indices: Array, **attributes: Any) -> Array:
    """Pool bilinear samples within each bin of each region, with no shift by half a pixel."""
    return roi_align(op, x, regions, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)


@register("MaxRoiPool", kind="exact", kernel=sampling.roi_max_pool, category=OpCategory.EXTREMUM)
def max_roi_pool(
    op: OpContext, x: Array, regions: Array, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Array:
    """Round each region (image, x1, y1, x2, y2) to pixels, divide it into bins, and take each bin's maximum."""
    if x.ndim != 4 or regions.shape[1:] != (5,):
        raise ValueError(f"expected a 4-D input and rois of shape [R, 5], got {x.shape} and {regions.shape}")
    height, width = pooled_shape
    limits.require_size(shape := (len(regions), height, width, x.shape[1]))
    corners, y = round_half_away(widen(regions[:, :0:-1] * spatial_scale)).astype(int), np.empty(shape, x.dtype)
    for row, image in enumerate(checked(regions[:, 0].astype(int), len(x))):
        y[row] = sampling.roi_max_pool(to_channels_last(x)[image], corners[row, 2:], corners[row, :2], bins=shape[1:3])
    return to_channels_first(y)


@register("DeformConv", since=19, kernel=sampling.deform_conv)
def deform_conv(
    op: OpContext,
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """A convolution whose taps are each moved by an offset and scaled by a mask."""
    require_channels(x.shape[1], w.shape[1], group)
    window = build_window(x.shape[2:], kernel_shape or w.shape[2:], "NOTSET", pads, strides, dilations)
    per_tap = (len(x), *offsets.shape[2:], offset_group, int(np.prod(window.size)))
    offsets = to_channels_last(offsets).reshape(*per_tap, x.ndim - 2)
    mask = None if mask is None else to_channels_last(mask).reshape(per_tap)
    return to_channels_first(
        sampling.deform_conv(to_channels_last(x), to_channels_last(w), bias, offsets, mask, window=window)
    )


def _iter_suppression_arguments(
    boxes: Array,
    scores: Array,
    limit: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    """Each image and class, with the arguments of its suppression."""
    if get_choice("center_point_box", center_point_box, {0: False, 1: True}):
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=-1)
    if scores.ndim != 3 or len(scores) != len(boxes):
        raise ValueError(f"scores of shape {scores.shape} do not match boxes of shape {boxes.shape}")
    thresholds = {
        "limit": 0 if limit is None else max(limit.item(), 0),
        "iou_threshold": 0.0 if iou_threshold is None else iou_threshold.item(),
        "score_threshold": -np.inf if score_threshold is None else score_threshold.item(),
    }
    return (
        (index, {"boxes": boxes[index[0]], "scores": scores[index], **thresholds})
        for index in np.ndindex(scores.shape[:2])
    )


def _is_valid_suppression(op: OpContext, outputs: Sequence[Array], *operands: Any, **attributes: Any) -> bool:
    """Equal scores, and overlaps within rounding of the threshold, may go either way."""
    rows, selected_count = outputs[0], 0
    if rows.shape[1:] != (3,):
        return False
    for index, arguments in _iter_suppression_arguments(*operands, **attributes):
        selected = rows[(rows[:, :2] == index).all(axis=1), 2]
        selected_count += len(selected)
        if not detection.is_suppression(selected, **arguments):
            return False
    return selected_count == len(rows)


@register("NonMaxSuppression", kind="exact", since=10, tie=_is_valid_suppression, kernel=detection.non_max_suppression)
def non_max_suppression(op: OpContext, *operands: Any, center_point_box: int = 0) -> Array:
    """Rows (image, class, box): the best boxes of each class, less those that overlap a better one too much."""
    classes = _iter_suppression_arguments(*operands, center_point_box=center_point_box)
    rows = [(*index, box) for index, arguments in classes for box in detection.non_max_suppression(**arguments)]
    return np.array(rows, np.int64).reshape(-1, 3)
