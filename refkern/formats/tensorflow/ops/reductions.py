"""Reductions, cumulative sums and products, and selection by rank."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from refkern.execution.executor import NodeExecutor
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.operands import get_type_attribute
from refkern.formats.tensorflow.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import reduction, segments, selection
from refkern_kernels._arrays import Array, Flag


def _normalize_axes(x: Array, axes: Array) -> tuple[int, ...]:
    return reduction.distinct_axes(axes.ravel().tolist(), x.ndim)


@register("Sum", category=OpCategory.SUM, kernel=np.sum)
def reduce_sum(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The sum over some axes."""
    return x.sum(axis=_normalize_axes(x, axes), keepdims=keep_dims).astype(x.dtype, copy=False)


@register("Prod", kernel=np.prod)
def reduce_product(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The product over some axes."""
    return x.prod(axis=_normalize_axes(x, axes), keepdims=keep_dims).astype(x.dtype, copy=False)


@register("Mean", kind="native", category=OpCategory.MEAN, kernel=reduction.mean)
def reduce_mean(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The mean over some axes. That of integers is rounded towards zero."""
    return reduction.mean(x, axes=_normalize_axes(x, axes), keepdims=keep_dims)


@register("Max", "Min", kind="exact", kernel=reduction.extreme, category=OpCategory.EXTREMUM)
def reduce_extreme(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The largest value over some axes, or for Min the smallest."""
    return reduction.extreme(x, axes=_normalize_axes(x, axes), largest=op.node.op == "Max", keepdims=keep_dims)


@register("All", "Any", kind="exact", kernel=reduction.extreme)
def reduce_logical(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """Whether all values over some axes are true, or for Any at least one."""
    return reduction.extreme(x, axes=_normalize_axes(x, axes), largest=op.node.op == "Any", keepdims=keep_dims)


@register("L2Loss", kernel=(np.sum, np.square))
def l2_loss(op: OpContext, x: Array) -> Array:
    """Half the sum of the squares."""
    return np.square(x).sum() / 2


@register("Cumsum", "Cumprod", kernel=(reduction.cumsum, reduction.cumprod))
def cumulative(op: OpContext, x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Cumulative sums along an axis, or for Cumprod cumulative products."""
    kernel = reduction.cumsum if op.node.op == "Cumsum" else reduction.cumprod
    return kernel(x, axis=axis.item(), exclusive=exclusive, reverse=reverse)


def _is_valid_arg_extreme(op: NodeExecutor, outputs: Sequence[Array], x: Array, axis: Array, **_: object) -> bool:
    return selection.picks_equal_values(x, np.asarray(op([x, axis])[0]), outputs[0], axis=axis.item())


@register(
    "ArgMax",
    "ArgMin",
    kind="exact",
    tie=_is_valid_arg_extreme,
    kernel=selection.arg_extreme,
    category=OpCategory.EXTREMUM,
)
def arg_extreme(op: OpContext, x: Array, axis: Array, *, output_type: DTypeLike = np.int64) -> Array:
    """The index of the first largest value along an axis, or for ArgMin of the first smallest."""
    return selection.arg_extreme(x, axis=axis.item(), largest=op.node.op == "ArgMax").astype(output_type)


def _is_valid_top_k(op: OpContext, outputs: Sequence[Array], x: Array, k: Array, *, sorted: bool = True) -> bool:
    values, indices = outputs
    return selection.is_top_k(values, indices, x, k.item(), axis=-1, ordered=sorted)


@register("TopKV2", kind="exact", tie=_is_valid_top_k, kernel=selection.top_k, category=OpCategory.EXTREMUM)
def top_k(op: OpContext, x: Array, k: Array, *, sorted: bool = True) -> tuple[Array, Array]:
    """The k largest values along the last axis, and their indices."""
    values, indices = selection.top_k(x, k.item(), axis=-1)
    return values, indices.astype(get_type_attribute(op, "index_type", np.dtype(np.int32)))


@register("Unique", "UniqueWithCounts", kind="exact", kernel=selection.unique)
def unique(op: OpContext, x: Array, *, out_idx: DTypeLike = np.int32) -> tuple[Array, Array, Array]:
    """A vector's distinct values in order of first occurrence, which of them each element is, and their counts."""
    if x.ndim != 1:
        raise ValueError(f"x has shape {list(x.shape)}, expected a vector")
    values, _, inverse, counts = selection.unique(x, ascending=False, equal_nan=False)
    return values, inverse.astype(out_idx), counts.astype(out_idx)


@register("SegmentSum", "UnsortedSegmentSum", kernel=segments.segment_sum)
def segment_sum(op: OpContext, x: Array, ids: Array, count: Array | None = None) -> Array:
    """The sum of the rows that have the same id."""
    return segments.segment_sum(x, ids, count=segments.count_sorted(ids) if count is None else count.item())


@register("UnsortedSegmentProd", kernel=segments.segment_product)
def segment_product(op: OpContext, x: Array, ids: Array, count: Array) -> Array:
    """The product of the rows that have the same id."""
    return segments.segment_product(x, ids, count=count.item())


@register(
    "UnsortedSegmentMax",
    "UnsortedSegmentMin",
    kind="exact",
    kernel=segments.segment_extreme,
    category=OpCategory.EXTREMUM,
)
def segment_extreme(op: OpContext, x: Array, ids: Array, count: Array) -> Array:
    """The maximum or minimum of each segment. An empty one gives the dtype's lowest or highest finite value."""
    largest, dtype = op.node.op.endswith("Max"), get_type_attribute(op, "T", x.dtype)
    return segments.segment_extreme(x, ids, count=count.item(), largest=largest, dtype=dtype)
