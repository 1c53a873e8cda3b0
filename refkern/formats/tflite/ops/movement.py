"""Ops that slice, concatenate, pad and reorder. Quantized values are copied unchanged, whatever the output's scale."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import FLOATS, read_integer, read_integers, require_same_dtype
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import blocks, layout, shapes, slicing
from refkern_kernels._arrays import Array, check_allocation_size


def _get_zero_point(op: OpContext) -> int:
    """The stored value that represents 0 in the output."""
    quantization = op.outputs[0].quantization
    return int(quantization.zero_point.flat[0]) if quantization else 0


def _read_paddings(paddings: Array) -> list[list[int]]:
    if paddings.shape[1:] != (2,) or paddings.dtype.kind not in "iu":
        actual = f"{paddings.dtype}{list(paddings.shape)}"
        raise ValueError(f"the paddings, {actual}, do not fit: each axis needs two integers")
    return paddings.tolist()


@register("TRANSPOSE", kind="exact", category=OpCategory.REARRANGE, kernel=np.transpose)
def transpose(op: OpContext, x: Array, permutation: Array) -> Array:
    """x with its axes reordered: axis i of the result is axis permutation[i] of x."""
    return x.transpose(read_integers(permutation))


@register("REVERSE_V2", kind="exact", category=OpCategory.REARRANGE, kernel=np.flip)
def reverse(op: OpContext, x: Array, axes: Array) -> Array:
    """x in reverse order along the given axes."""
    return np.flip(x, tuple(read_integers(axes)))


@register("TILE", kind="exact", category=OpCategory.BROADCAST, kernel=shapes.tile)
def tile(op: OpContext, x: Array, multiples: Array) -> Array:
    """x repeated multiples[i] times along each axis i."""
    return shapes.tile(x, read_integers(multiples))


@register(
    "CONCATENATION",
    kind="exact",
    types=f"{FLOATS} bool int4 int8 int16 int32 int64 uint8 uint32",
    category=OpCategory.CONCATENATE,
    kernel=np.concatenate,
)
def concatenation(op: OpContext, *parts: Array, axis: int = 0) -> Array:
    """The inputs concatenated along `axis`."""
    require_same_dtype(op.inputs)
    return np.concatenate([part if part.ndim else part[None] for part in parts], axis)


@register("PACK", kind="exact", category=OpCategory.CONCATENATE, kernel=shapes.stack)
def pack(op: OpContext, *parts: Array, values_count: int = 0, axis: int = 0) -> Array:
    """The inputs stacked along a new axis."""
    require_same_dtype(op.inputs)
    if values_count != len(parts):
        raise ValueError(f"it has {len(parts)} inputs, but values_count is {values_count}")
    return shapes.stack(parts, axis=axis)


def _require_outputs(op: OpContext, *counts: int) -> None:
    for count in counts:
        if count != len(op.outputs):
            raise ValueError(f"expected {count} outputs (one per part), got {len(op.outputs)}")


@register("UNPACK", kind="exact", category=OpCategory.SLICE, kernel=shapes.unstack)
def unpack(op: OpContext, x: Array, *, num: int = 0, axis: int = 0) -> tuple[Array, ...]:
    """The slices of x along `axis`, each without that axis."""
    _require_outputs(op, num)
    return shapes.unstack(x, num, axis=axis)


@register("SPLIT", kind="exact", typed_by=1, category=OpCategory.SLICE, kernel=shapes.split)
def split(op: OpContext, axis: Array, x: Array, *, num_splits: int = 0) -> tuple[Array, ...]:
    """x split into equal parts along `axis`."""
    _require_outputs(op, num_splits)
    return shapes.split(x, num_splits, axis=read_integer(axis))


@register("SPLIT_V", kind="exact", category=OpCategory.SLICE, kernel=shapes.split)
def split_v(op: OpContext, x: Array, sizes: Array, axis: Array, *, num_splits: int = 0) -> tuple[Array, ...]:
    """x split into parts of the given sizes along `axis`. One size may be -1 for the remainder."""
    _require_outputs(op, num_splits, sizes.size)
    return shapes.split(x, read_integers(sizes), axis=read_integer(axis))


@register("SLICE", kind="exact", category=OpCategory.SLICE, kernel=slicing.slice_box)
def slice_box(op: OpContext, x: Array, begin: Array, size: Array) -> Array:
    """The box of the given size that starts at `begin`. A size of -1 extends to the end of the axis."""
    return slicing.slice_box(x, read_integers(begin), read_integers(size))


@register("STRIDED_SLICE", kind="exact", category=OpCategory.SLICE, kernel=slicing.strided_slice)
def strided_slice(
    op: OpContext,
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Array:
    """Python's x[begin:end:strides, ...], with masks for open ends, an ellipsis, new axes and single indices."""
    starts, stops = read_integers(begin), read_integers(end)
    if offset:  # `end` holds lengths.
        if begin_mask | end_mask | ellipsis_mask | new_axis_mask:
            raise NotImplementedError("offset together with masks")
        starts = [start + n if start < 0 else start for start, n in zip(starts, x.shape)]
        stops = [start + size if start + size >= 0 else -n - 1 for start, size, n in zip(starts, stops, x.shape)]
    return slicing.strided_slice(
        x,
        begin=starts,
        end=stops,
        strides=read_integers(strides),
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


@register("DYNAMIC_UPDATE_SLICE", kind="exact", kernel=slicing.update_slice)
def dynamic_update_slice(op: OpContext, x: Array, update: Array, begin: Array) -> Array:
    """x with `update` written at `begin`, which is clamped so that the update fits."""
    require_same_dtype(op.inputs[:2])
    return slicing.update_slice(x, update, read_integers(begin))


@register("PAD", "PADV2", kind="exact", category=OpCategory.PAD, kernel=layout.grow)
def pad(op: OpContext, x: Array, paddings: Array, value: Array | None = None) -> Array:
    """x padded before and after each axis with `value`, or else with the value that represents 0."""
    return layout.grow(x, _read_paddings(paddings), fill=_get_zero_point(op) if value is None else value.reshape(()))


@register("MIRROR_PAD", kind="exact", category=OpCategory.PAD, kernel=layout.grow)
def mirror_pad(op: OpContext, x: Array, paddings: Array, *, mode: int = 0) -> Array:
    """x padded by reflection. Mode 1, SYMMETRIC, repeats the edge element; mode 0, REFLECT, does not."""
    if mode not in (0, 1):
        raise NotImplementedError(f"mode {mode}")
    return layout.grow(x, _read_paddings(paddings), mode="symmetric" if mode else "reflect")


@register("DILATE", kind="exact", kernel=blocks.dilate)
def dilate(op: OpContext, x: Array, dilations: Array, value: Array) -> Array:
    """x with dilations[i] - 1 copies of `value` between neighbours along each axis i."""
    return blocks.dilate(x, dilations=read_integers(dilations), fill=value.reshape(()))


@register("SPACE_TO_BATCH_ND", kind="exact", category=OpCategory.REARRANGE, kernel=blocks.space_to_batch)
def space_to_batch(op: OpContext, x: Array, block: Array, paddings: Array) -> Array:
    """The image padded with 0 and split into blocks, with one example for each position within a block."""
    return blocks.space_to_batch(
        x, block=read_integers(block), padding=_read_paddings(paddings), fill=_get_zero_point(op)
    )


@register("BATCH_TO_SPACE_ND", kind="exact", category=OpCategory.REARRANGE, kernel=blocks.batch_to_space)
def batch_to_space(op: OpContext, x: Array, block: Array, crops: Array) -> Array:
    """Examples interleaved into blocks of one image, which is then cropped."""
    return blocks.batch_to_space(x, block=read_integers(block), crops=_read_paddings(crops))


@register("SPACE_TO_DEPTH", kind="exact", category=OpCategory.REARRANGE, kernel=layout.space_to_depth)
def space_to_depth(op: OpContext, x: Array, *, block_size: int = 0) -> Array:
    """Each square block of pixels stacked into the channels of one pixel."""
    return layout.space_to_depth(x, block=block_size)


@register("DEPTH_TO_SPACE", kind="exact", category=OpCategory.REARRANGE, kernel=layout.depth_to_space)
def depth_to_space(op: OpContext, x: Array, *, block_size: int = 0) -> Array:
    """Each pixel's channels distributed over a square block of pixels."""
    return layout.depth_to_space(x, block=block_size)


@register("REVERSE_SEQUENCE", kind="exact", kernel=layout.reverse_sequence)
def reverse_sequence(op: OpContext, x: Array, lengths: Array, *, seq_dim: int = 0, batch_dim: int = 0) -> Array:
    """Each example with its first lengths[b] time steps reversed."""
    return layout.reverse_sequence(x, lengths, batch_axis=batch_dim, time_axis=seq_dim)


@register("MATRIX_DIAG", kind="exact", kernel=layout.set_diagonal)
def matrix_diag(op: OpContext, diagonal: Array) -> Array:
    """Square matrices of zeros with the given diagonals."""
    shape = check_allocation_size((*diagonal.shape, diagonal.shape[-1]))
    return layout.set_diagonal(np.zeros(shape, diagonal.dtype), diagonal)


@register("MATRIX_SET_DIAG", kind="exact", kernel=layout.set_diagonal)
def matrix_set_diag(op: OpContext, x: Array, diagonal: Array) -> Array:
    """The matrices x with their main diagonals replaced."""
    return layout.set_diagonal(x, diagonal)
