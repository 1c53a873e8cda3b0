"""Gather, scatter and select. Quantized values are copied unchanged."""

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integer, read_shape, require_same_dtype
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import indexing
from refkern_kernels._arrays import Array


@register("GATHER", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather)
def gather(op: OpContext, x: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0) -> Array:
    """The slices along `axis` at the given indices. The first `batch_dims` axes of both are batch axes."""
    batch_dims += indices.ndim if batch_dims < 0 else 0
    return indexing.gather(x, indices, axis=axis, batch_dims=batch_dims)


@register("GATHER_ND", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather_nd)
def gather_nd(op: OpContext, x: Array, indices: Array) -> Array:
    """The slices at the index tuples along the last axis of `indices`."""
    return indexing.gather_nd(x, indices)


@register(
    "SCATTER_ND", kind="exact", typed_by=1, types="bool int8 int32 int64 uint8 qint8 quint8", kernel=indexing.scatter_nd
)
@register("SCATTER_ND", typed_by=1, types="float32", kernel=indexing.scatter_nd)
def scatter_nd(op: OpContext, indices: Array, updates: Array, shape: Array) -> Array:
    """Zeros of the given shape, with each update added at its index tuple."""
    return indexing.scatter_nd(np.zeros(read_shape(shape), updates.dtype), indices, updates, combine=np.add)


@register("SPARSE_TO_DENSE", kind="exact", typed_by=2, kernel=indexing.sparse_to_dense)
def sparse_to_dense(
    op: OpContext, indices: Array, shape: Array, values: Array, default: Array, *, validate_indices: bool = False
) -> Array:
    """A tensor of the given shape that holds the values at their indices and `default` elsewhere."""
    require_same_dtype(op.inputs[2:])
    return indexing.sparse_to_dense(indices, values, tuple(read_shape(shape)), default)


@register("ONE_HOT", kind="exact", types="int32 int64", kernel=indexing.one_hot)
def one_hot(op: OpContext, indices: Array, depth: Array, on: Array, off: Array, *, axis: int = 0) -> Array:
    """A new axis of size `depth` that holds `on` at each index and `off` elsewhere."""
    require_same_dtype(op.inputs[2:])
    return indexing.one_hot(indices, read_integer(depth), on.reshape(()), off.reshape(()), axis=axis)


@register("SELECT_V2", kind="exact", types="bool", category=OpCategory.SELECT, kernel=np.where)
def select_v2(op: OpContext, condition: Array, a: Array, b: Array) -> Array:
    """a where the condition holds and b elsewhere, with broadcasting."""
    require_same_dtype(op.inputs[1:])
    return np.where(condition, a, b)


@register("SELECT", kind="exact", types="bool", category=OpCategory.SELECT, kernel=np.where)
def select(op: OpContext, condition: Array, a: Array, b: Array) -> Array:
    """a where the condition holds and b elsewhere. A vector of conditions chooses along the first axis."""
    if condition.size == a.size == b.size == 1:
        return select_v2(op, condition, a, b)
    if a.shape != b.shape or condition.shape not in (a.shape, a.shape[:1], ()):
        raise ValueError(f"the shapes {list(condition.shape)}, {list(a.shape)} and {list(b.shape)} do not fit")
    return select_v2(op, condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


@register("WHERE", kind="exact", types="bool float32 int8 int32 int64 uint8 uint32 qint8 quint8", kernel=np.argwhere)
def where(op: OpContext, condition: Array) -> Array:
    """The coordinates of the elements that are not zero as stored, one row each."""
    return np.argwhere(condition).astype(np.int64, copy=False)
