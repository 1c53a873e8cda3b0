"""Reading and writing parts of a tensor."""

import numpy as np
from numpy.typing import DTypeLike

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.operands import read_shape_operand
from refkern.formats.tensorflow.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import conversion, indexing, layout, slicing
from refkern_kernels._arrays import Array


@register("Slice", kind="exact", category=OpCategory.SLICE, kernel=slicing.slice_box)
def slice_box(op: OpContext, x: Array, begin: Array, size: Array) -> Array:
    """The box that starts at `begin` and spans `size`, where -1 extends to the end of the axis."""
    return slicing.slice_box(x, begin.tolist(), size.tolist())


@register("StridedSlice", kind="exact", category=OpCategory.SLICE, kernel=slicing.strided_slice)
def strided_slice(op: OpContext, x: Array, begin: Array, end: Array, strides: Array, **masks: int) -> Array:
    """Python's x[a:b:c, ...], with bit masks for open ends, single indices, new axes and the ellipsis."""
    # shrink_axis_mask takes precedence over begin_mask.
    masks["begin_mask"] = masks.get("begin_mask", 0) & ~masks.get("shrink_axis_mask", 0)
    return slicing.strided_slice(x, begin.tolist(), end.tolist(), strides.tolist(), **masks)


@register("TensorStridedSliceUpdate", kind="exact", kernel=slicing.strided_slice)
def update_slice(
    op: OpContext, x: Array, begin: Array, end: Array, strides: Array, value: Array, **masks: int
) -> Array:
    """A copy of x in which the part that StridedSlice would read is `value`."""
    y = x.copy()
    strided_slice(op, y, begin, end, strides, **masks)[...] = value
    return y


@register("Gather", "GatherV2", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather)
def gather(op: OpContext, x: Array, indices: Array, axis: Array | None = None, *, batch_dims: int = 0) -> Array:
    """The slices along an axis that the indices name. The first `batch_dims` axes are shared with the indices."""
    batch_axis_count = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return indexing.gather(
        x, indices, axis=batch_axis_count if axis is None else axis.item(), batch_dims=batch_axis_count
    )


def _validate_indices_policy(bad_indices_policy: str) -> None:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR"):
        raise NotImplementedError(f"bad_indices_policy {bad_indices_policy}")


@register("GatherNd", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather_nd)
def gather_nd(op: OpContext, x: Array, indices: Array, *, bad_indices_policy: str = "") -> Array:
    """The slices that the tuples along the last axis of `indices` name."""
    _validate_indices_policy(bad_indices_policy)
    return indexing.gather_nd(x, indices)


@register("TensorScatterUpdate", "TensorScatterMax", "TensorScatterMin", kind="exact", kernel=indexing.scatter_nd)
@register("TensorScatterAdd", "TensorScatterSub", kernel=indexing.scatter_nd)
def scatter(op: OpContext, x: Array, indices: Array, updates: Array, *, bad_indices_policy: str = "") -> Array:
    """A copy of x with updates written to the slices that `indices` name, or combined with them as the name says."""
    _validate_indices_policy(bad_indices_policy)
    combiners = {
        "TensorScatterUpdate": None,
        "TensorScatterMax": np.maximum,
        "TensorScatterMin": np.minimum,
        "TensorScatterSub": np.subtract,
    }
    combine = combiners.get(op.node.op, np.add)
    return indexing.scatter_nd(x, indices[:, None] if indices.ndim == 1 else indices, updates, combine=combine)


@register("ScatterNd", kernel=indexing.scatter_nd)
def scatter_nd(op: OpContext, indices: Array, updates: Array, shape: Array, *, bad_indices_policy: str = "") -> Array:
    """Zeros of this shape, with updates added to the slices that `indices` name."""
    zeros = np.zeros(read_shape_operand(shape), updates.dtype)
    return scatter(op, zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@register("SparseToDense", kind="exact", kernel=indexing.sparse_to_dense)
def sparse_to_dense(op: OpContext, indices: Array, shape: Array, values: Array, default: Array) -> Array:
    """A tensor that holds `values` at the indices and the default elsewhere."""
    return indexing.sparse_to_dense(indices, values, tuple(read_shape_operand(shape)), default)


@register("OneHot", kind="exact", kernel=indexing.one_hot)
def one_hot(op: OpContext, indices: Array, depth: Array, on: Array, off: Array, *, axis: int = -1) -> Array:
    """A new axis of size `depth` that holds `on` at each index and `off` elsewhere."""
    return indexing.one_hot(indices, depth.item(), on.reshape(()), off.reshape(()), axis=axis)


@register("Where", kind="exact", kernel=np.argwhere)
def where(op: OpContext, x: Array) -> Array:
    """The index of every element that is true or not zero, one per row."""
    return np.argwhere(x).astype(np.int64)


@register("ReverseV2", kind="exact", category=OpCategory.REARRANGE, kernel=np.flip)
def reverse(op: OpContext, x: Array, axes: Array) -> Array:
    """x, reversed along some axes."""
    return np.flip(x, tuple(axes.ravel().tolist()))


@register("ReverseSequence", kind="exact", kernel=layout.reverse_sequence)
def reverse_sequence(op: OpContext, x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    """The first lengths[b] steps of each sequence reversed, and the rest in place."""
    return layout.reverse_sequence(x, lengths, batch_axis=batch_dim, time_axis=seq_dim)


@register("Roll", kind="exact", kernel=np.roll)
def roll(op: OpContext, x: Array, shifts: Array, axes: Array) -> Array:
    """x, shifted cyclically along some axes."""
    return np.roll(x, shifts.tolist(), axes.tolist())


@register("MatrixBandPart", kind="exact", kernel=(np.triu, np.tril))
def band_part(op: OpContext, x: Array, below: Array, above: Array) -> Array:
    """Each matrix with zeros outside `below` subdiagonals and `above` superdiagonals. A negative count keeps all."""
    if x.ndim < 2:
        raise ValueError(f"input has shape {x.shape}, expected at least 2 axes")
    x = x if below < 0 else np.triu(x, -below.item())
    return x if above < 0 else np.tril(x, above.item())


def _require_main_diagonal(k: Array) -> None:
    if k.any():
        raise NotImplementedError("a diagonal other than the main one")


@register("MatrixDiagV3", kind="exact", kernel=layout.set_diagonal)
def diagonal_matrix(
    op: OpContext, diagonal: Array, k: Array, rows: Array, columns: Array, fill: Array, *, align: str = ""
) -> Array:
    """Matrices that hold each vector on the diagonal, and `fill` elsewhere."""
    height, width = (max(n.item(), diagonal.shape[-1]) for n in (rows, columns))
    limits.require_size(shape := (*diagonal.shape[:-1], height, width))
    return set_diagonal(op, np.full(shape, fill), diagonal, k)


@register("MatrixSetDiagV3", kind="exact", kernel=layout.set_diagonal)
def set_diagonal(op: OpContext, x: Array, diagonal: Array, k: Array, *, align: str = "") -> Array:
    """Each matrix with its diagonal replaced."""
    _require_main_diagonal(k)
    return layout.set_diagonal(x, diagonal)


@register("MatrixDiagPartV3", kind="exact", kernel=np.diagonal)
def diagonal_part(op: OpContext, x: Array, k: Array, fill: Array, *, align: str = "") -> Array:
    """The diagonal of each matrix."""
    _require_main_diagonal(k)
    return np.diagonal(x, axis1=-2, axis2=-1)


@register("ListDiff", kind="exact", kernel=np.isin)
def list_difference(op: OpContext, x: Array, y: Array, *, out_idx: DTypeLike = np.int32) -> tuple[Array, Array]:
    """The elements of x that are not in y, and their indices."""
    if x.ndim != 1:
        raise ValueError(f"x has shape {list(x.shape)}, expected a vector")
    indices = np.flatnonzero(~np.isin(x, y))
    return x[indices], indices.astype(out_idx)


@register("Bucketize", kind="exact", kernel=conversion.bucketize)
def bucketize(op: OpContext, x: Array, *, boundaries: list[float]) -> Array:
    """For each element, the number of boundaries that are less than or equal to it."""
    return conversion.bucketize(x, boundaries)


@register("DynamicPartition", kind="exact")
def partition(op: OpContext, x: Array, partitions: Array, *, num_partitions: int) -> tuple[Array, ...]:
    """The rows of x, each assigned to the output that `partitions` gives for it."""
    indexing.checked(partitions, num_partitions)
    return tuple(x[partitions == part] for part in range(num_partitions))


@register("DynamicStitch", kind="exact", kernel=indexing.scatter_nd)
def stitch(op: OpContext, *operands: Array) -> Array:
    """Merge the rows of the second half of the operands, at the indices that the first half gives."""
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    row_indices = np.concatenate([index.ravel() for index in indices])
    rows = np.concatenate([x.reshape(index.size, *x.shape[index.ndim :]) for index, x in zip(indices, parts)])
    limits.require_size(shape := (row_indices.max(initial=-1) + 1, *rows.shape[1:]))
    return indexing.scatter_nd(np.zeros(shape, rows.dtype), row_indices[:, None], rows)
