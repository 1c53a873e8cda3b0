"""Ops that read or change a shape, or create a tensor from one. Quantized values are unchanged."""

from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite import operands
from refkern.formats.tflite.operands import read_integer, read_integers
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import shapes
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import slack, value_of
from refkern_kernels.reduction import distinct_axes


@register("RESHAPE", kind="exact", category=OpCategory.REARRANGE, kernel=shapes.reshape)
def reshape(op: OpContext, x: Array, shape: Array | None = None, *, new_shape: tuple[int, ...] = ()) -> Array:
    """The same elements in a new shape, where one size may be -1 to be inferred."""
    if shape is not None and shape.ndim == 1 and shape.dtype == np.int32:
        sizes = shape.tolist()
    else:  # Old files keep the shape in the options, and write a scalar's as [0].
        sizes = () if tuple(new_shape) == (0,) else new_shape
    return shapes.reshape(x, sizes)


@register("SQUEEZE", kind="exact", category=OpCategory.REARRANGE, kernel=np.squeeze)
def squeeze(op: OpContext, x: Array, *, squeeze_dims: tuple[int, ...] = ()) -> Array:
    """x without the listed axes of size 1, or without all of them if none is listed."""
    return x.squeeze(distinct_axes(squeeze_dims, x.ndim) or None)


@register("EXPAND_DIMS", kind="exact", category=OpCategory.REARRANGE, kernel=shapes.expand_dims)
def expand_dims(op: OpContext, x: Array, axis: Array) -> Array:
    """x with a new axis of size 1."""
    return shapes.expand_dims(x, [read_integer(axis)])


@register("SHAPE", kind="exact", category=OpCategory.SHAPE)
def shape(op: OpContext, x: Array, *, out_type: Any = None) -> Array:
    """The size of each axis."""
    return np.array(x.shape, op.outputs[0].dtype)


@register("RANK", kind="exact", category=OpCategory.SHAPE)
def rank(op: OpContext, x: Array) -> Array:
    """The number of axes."""
    return np.array(x.ndim, np.int32)


@register("BROADCAST_ARGS", kind="exact", types="int32 int64", kernel=np.broadcast_shapes)
def broadcast_args(op: OpContext, a: Array, b: Array) -> Array:
    """The shape that tensors of the shapes a and b broadcast to."""
    return np.array(np.broadcast_shapes(read_integers(a), read_integers(b)), a.dtype)


@register("BROADCAST_TO", kind="exact", category=OpCategory.BROADCAST, kernel=np.broadcast_to)
def broadcast_to(op: OpContext, x: Array, shape: Array) -> Array:
    """x repeated along its axes of size 1, and along new leading axes, until it has the given shape."""
    return np.broadcast_to(x, operands.read_shape(shape)).copy()


@register("FILL", kind="exact", kernel=np.full)
def fill(op: OpContext, shape: Array, value: Array) -> Array:
    """A tensor of the given shape that holds one value everywhere."""
    return np.full(operands.read_shape(shape), value.reshape(()))


@register("ZEROS_LIKE", kind="exact", types="float32 int32 int64", category=OpCategory.SHAPE, kernel=np.zeros_like)
def zeros_like(op: OpContext, x: Array) -> Array:
    """Zeros in the shape and type of x."""
    return np.zeros_like(x)


@register("RANGE", types="float32 int32 int64", kernel=shapes.count_steps)
def range_(op: OpContext, start: Array, limit: Array, delta: Array) -> Array:
    """start, start + delta, start + 2 delta and so on, ending before limit."""
    first, last, step = (value_of(x).astype(op.inputs[0].dtype).flat[0] for x in (start, limit, delta))
    indices = np.arange(shapes.count_steps(first, last, step), dtype=start.dtype)
    y = start.reshape(()) + indices * delta.reshape(())
    # Runtimes accumulate delta, and round after each addition.
    return slack(y, lambda: indices * np.maximum(abs(first), np.abs(value_of(y))))
