"""Resize, and Upsample before it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, normalize_axes, to_ints
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.spatial import Ints
from refkern_kernels import resize as kernels
from refkern_kernels._arrays import Array, get_integer_range, is_float, reshape_along
from refkern_kernels.bounded import value_of


def _floor_unless_shrinking(coordinates: Array) -> Array:
    return np.ceil(coordinates) if len(coordinates) > 1 and coordinates[1] > 1 else np.floor(coordinates)


_ROUNDINGS: dict[str | None, kernels.Rounding] = {
    "round_prefer_floor": kernels.half_down,
    "round_prefer_ceil": kernels.half_up,
    "floor": np.floor,
    "ceil": np.ceil,
    None: _floor_unless_shrinking,  # Before opset 11, where only the standard's examples say how to round.
}
_BEFORE_11: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": None}
_ASPECT_RATIO_POLICIES = {"not_larger": min, "not_smaller": max}


def _to_floats(values: Any) -> list[float]:
    return [] if values is None else np.asarray(value_of(values), np.float64).ravel().tolist()


def _compute_axis_coordinates(
    mode: Any, input_size: int, output_size: int, scale: float | None, start: float, end: float
) -> Array:
    """The input coordinate of each output along one axis. `scale` is None if it is output_size / input_size."""
    if mode == "tf_crop_and_resize":
        return (np.array([(start + end) / 2]) if output_size == 1 else np.linspace(start, end, output_size)) * (
            input_size - 1
        )
    if mode in ("asymmetric", "align_corners"):
        return kernels.source_coordinates(input_size, output_size, alignment=mode, scale=scale)
    if output_size == input_size and scale in (
        None,
        1,
    ):  # Or tf_half_pixel_for_nn would shift the batch and the channels.
        return np.arange(output_size, dtype=np.float64)
    centres = kernels.source_coordinates(input_size, output_size, alignment="half_pixel", scale=scale)
    shifts = {
        "half_pixel": 0.0,
        "half_pixel_symmetric": (input_size - output_size / scale) / 2 if scale else 0.0,
        "pytorch_half_pixel": -centres if output_size == 1 else 0.0,
        "tf_half_pixel_for_nn": 0.5,
    }
    return centres + get_choice("coordinate_transformation_mode", mode, shifts)


def _compute_coordinates(
    x: Array,
    roi: Array | None = None,
    scales: Any = None,
    sizes: Array | None = None,
    *,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    **filtering: Any,
) -> tuple[dict[int, Array], dict[int, float]]:
    """The coordinates of the outputs and the scale, for each resized axis."""
    mode, axes, output_sizes = coordinate_transformation_mode, normalize_axes(axes, x.ndim), to_ints(sizes)
    input_sizes, factors = [x.shape[axis] for axis in axes], list[Any](_to_floats(scales))
    has_scales_or_sizes = sorted([len(output_sizes), len(factors)]) == [0, len(axes)]
    if not has_scales_or_sizes or min(factors, default=1) <= 0 or min(output_sizes, default=0) < 0:
        raise ValueError(f"expected either {len(axes)} positive scales or sizes, got {factors} and {output_sizes}")
    region = (mode == "tf_crop_and_resize" and _to_floats(roi)) or [0.0] * len(axes) + [1.0] * len(axes)
    starts, ends = region[: len(axes)], region[len(axes) :]
    if factors:  # The product is a float32, so that 10 * 0.7 is 7.
        spans = zip(input_sizes, starts, ends, factors, strict=True)
        output_sizes = [math.floor(np.float32(n * (end - start) * factor)) for n, start, end, factor in spans]
    elif keep_aspect_ratio_policy == "stretch":
        factors = [None] * len(axes)
    else:
        factor = get_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _ASPECT_RATIO_POLICIES)(
            np.divide(output_sizes, input_sizes)
        )
        output_sizes, factors = [math.floor(n * factor + 0.5) for n in input_sizes], [factor] * len(axes)
    limits.require_size(dict(zip(axes, output_sizes)).get(axis, n) for axis, n in enumerate(x.shape))
    rows = list(zip(axes, input_sizes, output_sizes, factors, starts, ends, strict=True))
    return (
        {axis: _compute_axis_coordinates(mode, *row) for axis, *row in rows},
        {axis: factor or output_size / max(n, 1) for axis, n, output_size, factor, *_ in rows},
    )


def _round_coordinates(coordinates: dict[int, Array]) -> dict[int, Array]:
    """Round to float32: a scale of 1/3 is stored slightly too large, which would put output 1 just below 3."""
    return {axis: values.astype(np.float32).astype(np.float64) for axis, values in coordinates.items()}


def _is_tie(op: OpContext, outputs: Sequence[Array], x: Array, *operands: Any, **attributes: Any) -> bool:
    """Both pixels of a tie are equally near, and ONNX does not specify how an interpolated integer is rounded."""
    if attributes.get("mode", "nearest") == "nearest":
        rounding = _ROUNDINGS[attributes.get("nearest_mode", "round_prefer_floor")]
        return kernels.is_nearest(
            outputs[0], x, _round_coordinates(_compute_coordinates(x, *operands, **attributes)[0]), rounding=rounding
        )
    if is_float(x.dtype):
        return False
    unrounded = resize(op, x.astype(np.float64), *operands, **attributes).clip(*get_integer_range(x.dtype))
    return unrounded.shape == outputs[0].shape and bool((np.abs(outputs[0] - unrounded) <= 1).all())


@register(
    "Resize",
    kind="native",
    since=11,
    tie=_is_tie,
    kernel=(kernels.interpolate, kernels.nearest, kernels.source_coordinates),
)
def resize(
    op: OpContext,
    x: Array,
    roi: Array | None = None,
    scales: Any = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **geometry: Any,
) -> Array:
    """Resample x to new sizes: map each output to a coordinate in x, and take the nearest value or interpolate."""
    coordinates, factors = _compute_coordinates(x, roi, scales, sizes, **geometry)
    if mode == "nearest":
        y = kernels.nearest(
            x, _round_coordinates(coordinates), rounding=get_choice("nearest_mode", nearest_mode, _ROUNDINGS)
        )
    else:
        filter = get_choice("mode", mode, {"linear": kernels.LINEAR, "cubic": kernels.cubic(cubic_coeff_a)})
        stretch = {axis: 1 / factor for axis, factor in factors.items() if antialias and 0 < factor < 1}
        dtype = x.dtype if is_float(x.dtype) else np.float64
        y = kernels.interpolate(
            x, coordinates, filter=filter, stretch=stretch, exclude_outside=bool(exclude_outside), dtype=dtype
        )
        y = y if is_float(x.dtype) else np.rint(y).clip(*get_integer_range(x.dtype)).astype(x.dtype)
    if geometry.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        for axis, positions in coordinates.items():
            outside = reshape_along((positions < 0) | (positions > x.shape[axis] - 1), axis, x.ndim)
            y = np.where(outside, np.array(extrapolation_value).astype(y.dtype), y)
    return y


def _is_upsample_tie(
    op: OpContext, outputs: Sequence[Array], x: Array, factors: Any = None, *, scales: Any = None, **mode: Any
) -> bool:
    return _is_tie(op, outputs, x, None, scales or factors, **mode, **_BEFORE_11)


@register(
    "Resize",
    "Upsample",
    kind="native",
    tie=_is_upsample_tie,
    kernel=(kernels.interpolate, kernels.nearest, kernels.source_coordinates),
)
def upsample(
    op: OpContext, x: Array, factors: Array | None = None, *, scales: Any = None, mode: str = "nearest"
) -> Array:
    """Resample x by a scale per axis. Output o lies at o / scale, so the first pixels coincide."""
    mode = get_choice("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    return resize(op, x, None, scales or factors, mode=mode, **_BEFORE_11)
