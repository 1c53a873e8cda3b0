"""Ops that create a tensor, return its shape, or move its elements."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, normalize_axes, to_ints
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.spatial import Ints
from refkern.formats.onnx.tensors import get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels import layout, shapes
from refkern_kernels._arrays import Array, is_float, to_channels_first, to_channels_last
from refkern_kernels.bounded import slack, value_of

_LITERAL_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
_PAD_MODES: dict[str, layout.PadMode] = {"constant": "constant", "edge": "edge", "reflect": "reflect", "wrap": "wrap"}
_CHANNELS_OUTERMOST = {"DCR": False, "CRD": True}
_FULL_SLICE = slice(None)


def _get_zero(x: Array) -> Array:
    return np.array("" if x.dtype.kind in "OU" else 0, x.dtype)


@register("Constant", kind="exact", category=OpCategory.CONSTANT)
def constant(op: OpContext, **attributes: Any) -> Array:
    """The tensor that its one attribute holds."""
    if len(attributes) != 1:
        raise ValueError(f"expected exactly one value attribute, got {len(attributes)}")
    ((name, value),) = attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, get_choice("the attribute", name.rstrip("s"), _LITERAL_TYPES))


@register("ConstantOfShape", kind="exact", kernel=np.full)
def constant_of_shape(op: OpContext, shape: Array, *, value: Array | None = None) -> Array:
    """A tensor of the given shape, filled with `value` or else with float32 zeros."""
    limits.require_size(to_ints(shape))
    return np.full(to_ints(shape), np.float32(0) if value is None else value.reshape(()))


@register("EyeLike", kind="exact", kernel=np.eye)
def eye_like(op: OpContext, x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    """A matrix shaped like x, with ones on the diagonal at offset `k` and zeros elsewhere."""
    rows, columns = x.shape
    return np.eye(rows, columns, k, x.dtype if dtype is None else get_dtype(dtype))


@register("Range", kernel=np.arange)
def arange(op: OpContext, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """start + i * delta for i = 0, 1, ..., stopping short of `limit`."""
    span, step = limit.item() - start.item(), delta.item()
    if step == 0:
        raise ValueError("delta is zero, expected a nonzero value")
    count = max(0, math.ceil(span / step) if is_float(start.dtype) else -(-span // step))
    limits.require_size([count])
    indices = np.arange(count, dtype=start.dtype)
    y = start.reshape(()) + indices * delta.reshape(())
    # Runtimes add delta repeatedly, and each sum rounds.
    return slack(y, lambda: np.cumsum(np.abs(value_of(y))))


@register("Identity", kind="exact", category=OpCategory.IDENTITY)
def identity(op: OpContext, x: Any) -> Any:
    """Its input, unchanged."""
    return x


@register("Shape", kind="exact", category=OpCategory.SHAPE)
def shape_(op: OpContext, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    """The sizes of the axes from `start` up to `end`."""
    return np.array(x.shape[start:end], np.int64)


@register("Size", kind="exact", category=OpCategory.SHAPE)
def size_(op: OpContext, x: Array) -> Array:
    """The number of elements."""
    return np.array(x.size, np.int64)


@register("Reshape", kind="exact", category=OpCategory.REARRANGE, kernel=shapes.reshape)
def reshape(op: OpContext, x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    """The same elements in another shape. A size of -1 is inferred; 0 keeps the old size, unless `allowzero`."""
    sizes = to_ints(shape)
    if 0 in sizes and not allowzero:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"shape {sizes} has a 0 beyond the rank of the input shape {x.shape}")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if 0 in sizes and -1 in sizes:
        raise ValueError(f"shape {sizes} contains a 0, so its -1 cannot be inferred")
    return shapes.reshape(x, sizes)


@register("Flatten", kind="exact", category=OpCategory.REARRANGE, kernel=layout.as_matrix)
def flatten(op: OpContext, x: Array, *, axis: int = 1) -> Array:
    """A matrix whose rows are the axes before `axis`, and whose columns are the rest."""
    return layout.as_matrix(x, axis=axis)


@register("Squeeze", kind="exact", category=OpCategory.REARRANGE, kernel=np.squeeze)
def squeeze(op: OpContext, x: Array, list_input: Array | None = None, *, axes: Ints = None) -> Array:
    """Remove the listed axes, which must have size 1. With none listed, remove every axis of size 1."""
    return x.squeeze(tuple(to_ints(axes or list_input)) or None)


@register("Unsqueeze", kind="exact", category=OpCategory.REARRANGE, kernel=shapes.expand_dims)
def unsqueeze(op: OpContext, x: Array, list_input: Array | None = None, *, axes: Ints = None) -> Array:
    """Insert axes of size 1, at the listed indices of the result."""
    return shapes.expand_dims(x, to_ints(axes or list_input))


@register("Transpose", kind="exact", category=OpCategory.REARRANGE, kernel=np.transpose)
def transpose(op: OpContext, x: Array, *, perm: Ints = None) -> Array:
    """Axis i of the result is axis perm[i] of x. By default the axes are reversed."""
    return x.transpose(perm)


@register("Expand", kind="exact", category=OpCategory.BROADCAST, kernel=np.broadcast_to)
def expand(op: OpContext, x: Array, shape: Array) -> Array:
    """Broadcast x and `shape` against each other."""
    sizes = np.broadcast_shapes(x.shape, tuple(to_ints(shape)))
    limits.require_size(sizes)
    return np.broadcast_to(x, sizes)


@register("Tile", kind="exact", category=OpCategory.BROADCAST, kernel=shapes.tile)
def tile(op: OpContext, x: Array, repeats: Array) -> Array:
    """Copies of x side by side, repeats[i] of them along axis i."""
    return shapes.tile(x, to_ints(repeats))


@register("Concat", kind="exact", category=OpCategory.CONCATENATE, kernel=np.concatenate)
def concat(op: OpContext, *parts: Array, axis: int) -> Array:
    """The operands joined along `axis`."""
    # Exporters join empty tensors whose other sizes do not match, and runtimes accept that.
    return np.concatenate([part for part in parts if part.size] or parts, axis)


@register("Split", kind="exact", category=OpCategory.SLICE, kernel=shapes.split)
def split(
    op: OpContext, x: Array, list_input: Array | None = None, *, axis: int = 0, split: Ints = None, num_outputs: int = 0
) -> tuple[Array, ...]:
    """Split x along `axis` into the listed sizes, or else equally. With `num_outputs` the last part may be smaller."""
    length, count, sizes = x.shape[axis], len(op.outputs), to_ints(split or list_input)
    if num_outputs not in (0, count):
        raise ValueError(f"num_outputs is {num_outputs}, expected {count} (the node's output count)")
    if num_outputs and not sizes:
        chunk_size = -(-length // num_outputs)
        sizes = [chunk_size] * (num_outputs - 1) + [length - chunk_size * (num_outputs - 1)]
    if sizes and (len(sizes) != count or min(sizes) < 0):
        raise ValueError(f"an axis of size {length} cannot be split into {count} parts of sizes {sizes}")
    return shapes.split(x, sizes or count, axis=axis)


@register("Slice", kind="exact", since=10, category=OpCategory.SLICE)
def slice_(op: OpContext, x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    """x[start:end:step] along each listed axis. Negative indices count from the end, and all are clamped."""
    starts = to_ints(starts)
    axes, steps = to_ints(axes) or range(len(starts)), to_ints(steps) or [1] * len(starts)
    index: list[Any] = [_FULL_SLICE] * x.ndim
    for axis, start, end, step in zip(axes, starts, to_ints(ends), steps, strict=True):
        if index[normalize_axis_index(axis, x.ndim)] is not _FULL_SLICE:
            raise ValueError(f"axes {axes} contains duplicates")
        # Going backwards from before the first element, Python takes nothing, but ONNX starts at the first.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[*index, ...]


@register("Slice", kind="exact", category=OpCategory.SLICE)
def slice_by_attributes(op: OpContext, x: Array, *, starts: Ints, ends: Ints, axes: Ints = None) -> Array:
    """x[start:end] along each listed axis. Negative indices count from the end, and all are clamped."""
    return slice_(op, x, starts, ends, axes)


@register("Pad", kind="exact", since=11, category=OpCategory.PAD, kernel=layout.pad)
def pad(op: OpContext, x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Array:
    """Pad the listed axes. `pads` has all begin values, then all end values; negative ones crop."""
    pads, axes = to_ints(pads), normalize_axes(axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"got {len(pads)} pads, expected {2 * len(axes)} (two per axis)")
    pairs = dict(zip(axes, zip(pads, pads[len(axes) :])))
    padding = [pairs.get(axis, (0, 0)) for axis in range(x.ndim)]
    fill = value.reshape(()) if value is not None and value.size else _get_zero(x)
    return layout.pad(x, padding, mode=get_choice("mode", mode, _PAD_MODES), fill=fill)


@register("Pad", kind="exact", category=OpCategory.PAD, kernel=layout.pad)
def pad_by_attributes(op: OpContext, x: Array, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Array:
    """Pad each axis. `pads` has all begin values, then all end values; negative ones crop."""
    return pad(op, x, pads, np.array(value), mode=mode)


@register("CenterCropPad", kind="exact", kernel=layout.pad)
def center_crop_pad(op: OpContext, x: Array, shape: Array, *, axes: Ints = None) -> Array:
    """Crop or pad with zeros to the given sizes, equally at both ends. An odd remainder applies to the end."""
    changes = [size - x.shape[axis] for axis, size in zip(normalize_axes(axes, x.ndim), to_ints(shape), strict=True)]
    pads_before = [int(change / 2) for change in changes]
    return pad(op, x, pads_before + [change - before for change, before in zip(changes, pads_before)], None, axes)


@register("Trilu", kind="exact")
def trilu(op: OpContext, x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    """Keep the upper or the lower triangle of each matrix, from the diagonal at offset `k`."""
    (rows, columns), diagonal = x.shape[-2:], 0 if k is None else k.item()
    offsets = np.arange(columns) - np.arange(rows)[:, None]
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, _get_zero(x))


@register("DepthToSpace", kind="exact", category=OpCategory.REARRANGE, kernel=layout.depth_to_space)
def depth_to_space(op: OpContext, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    """Rearrange the channels of [N, C, H, W] into square blocks of pixels."""
    outermost = get_choice("mode", mode, _CHANNELS_OUTERMOST)
    return to_channels_first(layout.depth_to_space(to_channels_last(x), block=blocksize, channels_outermost=outermost))


@register("SpaceToDepth", kind="exact", category=OpCategory.REARRANGE, kernel=layout.space_to_depth)
def space_to_depth(op: OpContext, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    """Stack square blocks of the pixels of [N, C, H, W] into channels."""
    outermost = get_choice("mode", mode, _CHANNELS_OUTERMOST)
    return to_channels_first(layout.space_to_depth(to_channels_last(x), block=blocksize, channels_outermost=outermost))


@register("ReverseSequence", kind="exact", kernel=layout.reverse_sequence)
def reverse_sequence(op: OpContext, x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    """Reverse the first lengths[b] steps of each sequence b."""
    return layout.reverse_sequence(x, lengths, batch_axis=batch_axis, time_axis=time_axis)
