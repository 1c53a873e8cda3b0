"""Ops that read a tensor's shape, change it, or create a tensor of a given one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.operands import get_type_attribute, read_shape_operand
from refkern.formats.tensorflow.ops import register
from refkern.ir.graph import Shape, Value, matches_shape
from refkern.ir.traits import OpCategory
from refkern_kernels import layout, shapes
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import slack, value_of
from refkern_kernels.reduction import distinct_axes


@register("Identity", "StopGradient", "Snapshot", "PlaceholderWithDefault", kind="exact", category=OpCategory.IDENTITY)
def identity(op: OpContext, x: Value, *, dtype: DTypeLike | None = None, shape: Shape | None = None) -> Value:
    """x, unchanged."""
    return x


@register("IdentityN", kind="exact", category=OpCategory.IDENTITY)
def identity_n(op: OpContext, *values: Value) -> tuple[Value, ...]:
    """Every input, unchanged."""
    return values


@register("PreventGradient", "CheckNumerics", kind="exact", category=OpCategory.IDENTITY)
def check_numerics(op: OpContext, x: Array, *, message: str = "") -> Array:
    """x, unchanged. Where CheckNumerics would stop TensorFlow, the NaN propagates so that it can be traced."""
    return x


@register("EnsureShape", kind="exact", category=OpCategory.IDENTITY)
def ensure_shape(op: OpContext, x: Array, *, shape: Shape | None) -> Array:
    """x, which must have this shape."""
    if shape is not None and not matches_shape(x.shape, shape):
        raise ValueError(f"the shape is {list(x.shape)}, expected {list(shape)}")
    return x


@register("Shape", "ShapeN", kind="exact", category=OpCategory.SHAPE)
def shape_n(op: OpContext, *tensors: Array, out_type: DTypeLike = np.int32) -> tuple[Array, ...]:
    """The size of each axis."""
    return tuple(np.array(x.shape, out_type) for x in tensors)


@register("Size", kind="exact", category=OpCategory.SHAPE)
def size(op: OpContext, x: Array, *, out_type: DTypeLike = np.int32) -> Array:
    """The number of elements."""
    return np.array(x.size, out_type)


@register("Rank", kind="exact", category=OpCategory.SHAPE)
def rank(op: OpContext, x: Array) -> Array:
    """The number of axes."""
    return np.array(x.ndim, np.int32)


@register("Reshape", kind="exact", category=OpCategory.REARRANGE, kernel=shapes.reshape)
def reshape(op: OpContext, x: Array, shape: Array) -> Array:
    """The same elements in another shape, in which a dimension of -1 is inferred."""
    return shapes.reshape(x, shape.ravel().tolist())


@register("Squeeze", kind="exact", category=OpCategory.REARRANGE, kernel=np.squeeze)
def squeeze(op: OpContext, x: Array, *, squeeze_dims: Sequence[int] = ()) -> Array:
    """x without these axes of size 1, or without all of them."""
    return x.squeeze(distinct_axes(squeeze_dims, x.ndim) or None)


@register("ExpandDims", kind="exact", category=OpCategory.REARRANGE, kernel=shapes.expand_dims)
def expand_dims(op: OpContext, x: Array, axis: Array) -> Array:
    """x with a new axis of size 1."""
    return shapes.expand_dims(x, [axis.item()])


@register("Transpose", kind="exact", category=OpCategory.REARRANGE, kernel=np.transpose)
def transpose(op: OpContext, x: Array, permutation: Array) -> Array:
    """x with its axes in another order."""
    return x.transpose(permutation.tolist())


@register("InvertPermutation", kind="exact", kernel=np.argsort)
def invert_permutation(op: OpContext, permutation: Array) -> Array:
    """The inverse permutation."""
    if not np.array_equal(np.sort(permutation), np.arange(len(permutation))):
        raise ValueError(f"{permutation.tolist()} is not a permutation")
    return np.argsort(permutation).astype(permutation.dtype)


@register("BroadcastTo", kind="exact", category=OpCategory.BROADCAST, kernel=np.broadcast_to)
def broadcast_to(op: OpContext, x: Array, shape: Array) -> Array:
    """x, repeated along its axes of size 1 until it has this shape."""
    return np.broadcast_to(x, read_shape_operand(shape))


@register("BroadcastArgs", kind="exact", kernel=np.broadcast_shapes)
def broadcast_shapes(op: OpContext, a: Array, b: Array) -> Array:
    """The shape that two shapes broadcast to."""
    return np.array(np.broadcast_shapes(a.tolist(), b.tolist()), a.dtype)


@register("Tile", kind="exact", category=OpCategory.BROADCAST, kernel=shapes.tile)
def tile(op: OpContext, x: Array, multiples: Array) -> Array:
    """x, repeated along each axis."""
    return shapes.tile(x, multiples.tolist())


@register("ConcatV2", kind="exact", category=OpCategory.CONCATENATE, kernel=np.concatenate)
def concat(op: OpContext, first: Array, *others: Array) -> Array:
    """Tensors concatenated along the axis that the last operand names."""
    return np.concatenate([first, *others[:-1]], others[-1].item())


@register("Concat", kind="exact", category=OpCategory.CONCATENATE, kernel=np.concatenate)
def concat_axis_first(op: OpContext, axis: Array, *tensors: Array) -> Array:
    """Tensors concatenated along the axis that the first operand names."""
    return np.concatenate(tensors, axis.item())


@register("Pack", kind="exact", category=OpCategory.CONCATENATE, kernel=shapes.stack)
def pack(op: OpContext, *tensors: Array, axis: int = 0) -> Array:
    """Tensors of one shape, stacked along a new axis."""
    return shapes.stack(tensors, axis=axis)


@register("Unpack", kind="exact", category=OpCategory.SLICE, kernel=shapes.unstack)
def unpack(op: OpContext, x: Array, *, num: int, axis: int = 0) -> tuple[Array, ...]:
    """Every slice of x along an axis."""
    return shapes.unstack(x, num, axis=axis)


@register("Split", kind="exact", category=OpCategory.SLICE, kernel=shapes.split)
def split(op: OpContext, axis: Array, x: Array, *, num_split: int) -> tuple[Array, ...]:
    """x, split into equal parts along an axis."""
    return shapes.split(x, num_split, axis=axis.item())


@register("SplitV", kind="exact", category=OpCategory.SLICE, kernel=shapes.split)
def split_v(op: OpContext, x: Array, sizes: Array, axis: Array, *, num_split: int) -> tuple[Array, ...]:
    """x, split into parts of these sizes along an axis. A size of -1 is inferred."""
    if sizes.shape != (num_split,):
        raise ValueError(f"size_splits is {sizes.tolist()}, expected {num_split} sizes (num_split)")
    return shapes.split(x, sizes.tolist(), axis=axis.item())


@register("Pad", "PadV2", kind="exact", category=OpCategory.PAD, kernel=layout.grow)
def pad(op: OpContext, x: Array, paddings: Array, fill: Array | None = None) -> Array:
    """x, padded before and after each axis with `fill`, or with zero."""
    zero = "" if x.dtype == object else 0
    return layout.grow(x, paddings.tolist(), fill=zero if fill is None else fill.reshape(()))


@register("MirrorPad", kind="exact", category=OpCategory.PAD, kernel=layout.grow)
def mirror_pad(op: OpContext, x: Array, paddings: Array, *, mode: str) -> Array:
    """x, padded by reflection. SYMMETRIC repeats the edge and REFLECT does not."""
    if mode not in ("REFLECT", "SYMMETRIC"):
        raise NotImplementedError(f"mode {mode}")
    return layout.grow(x, paddings.tolist(), mode="reflect" if mode == "REFLECT" else "symmetric")


@register("Fill", kind="exact", kernel=np.full)
def fill(op: OpContext, shape: Array, value: Array) -> Array:
    """A tensor that holds one value everywhere."""
    return np.full(read_shape_operand(shape), value, value.dtype)


@register("ZerosLike", "OnesLike", kind="exact", category=OpCategory.SHAPE, kernel=np.full)
def full_like(op: OpContext, x: Array) -> Array:
    """Zeros, or for OnesLike ones, in the shape and type of x."""
    return np.full(x.shape, "" if x.dtype == object else op.node.op == "OnesLike", x.dtype)


@register("Range", kernel=shapes.count_steps)
def arange(op: OpContext, start: Array, limit: Array, delta: Array) -> Array:
    """start, start + delta, and so on, up to but excluding limit."""
    dtype = get_type_attribute(op, "Tidx", start.dtype)
    count = shapes.count_steps(*(value_of(x).astype(dtype).flat[0] for x in (start, limit, delta)))
    return start.reshape(()) + np.arange(count, dtype=start.dtype) * delta.reshape(())


@register("LinSpace", kernel=np.linspace)
def linspace(op: OpContext, start: Array, stop: Array, count: Array) -> Array:
    """`count` evenly spaced numbers from start to stop."""
    indices = np.arange(*read_shape_operand(count), dtype=np.float64)
    start, stop = start.reshape(()), stop.reshape(())
    return slack(start + indices * ((stop - start) / max(len(indices) - 1, 1)), lambda: stop)
