"""Reductions over axes, running sums, and reductions over segments."""

from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_integer, read_integers
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.ir.traits import OpCategory
from refkern_kernels import reduction, segments
from refkern_kernels._arrays import Array, Flag


def _read_axes(axes: Array, x: Array) -> tuple[int, ...]:
    """An empty list reduces nothing, and a scalar ignores the list."""
    return reduction.distinct_axes(read_integers(axes), x.ndim) if x.ndim else ()


@register("SUM", types="float16 float32 int32 int64", category=OpCategory.SUM, kernel=np.sum)
def reduce_sum(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The sum over the given axes."""
    return x.sum(_read_axes(axes, x), dtype=x.dtype, keepdims=keep_dims)


@register("REDUCE_PROD", types="float32 int32 int64", kernel=np.prod)
def reduce_prod(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The product over the given axes."""
    return x.prod(_read_axes(axes, x), dtype=x.dtype, keepdims=keep_dims)


@register("MEAN", kind="native", types="float16 float32 int32 int64", category=OpCategory.MEAN, kernel=reduction.mean)
def mean(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The mean over the given axes. That of integers is rounded towards zero."""
    return reduction.mean(x, axes=_read_axes(axes, x), keepdims=keep_dims)


@register(
    "REDUCE_MAX",
    kind="exact",
    types=f"float16 float32 int8 int16 int32 int64 uint8 {QUANTIZED}",
    category=OpCategory.EXTREMUM,
    kernel=reduction.extreme,
)
def reduce_max(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The largest value over the given axes."""
    return reduction.extreme(x, axes=_read_axes(axes, x), largest=True, keepdims=keep_dims)


@register(
    "REDUCE_MIN",
    kind="exact",
    types=f"float16 float32 int8 int16 int32 int64 uint8 {QUANTIZED}",
    category=OpCategory.EXTREMUM,
    kernel=reduction.extreme,
)
def reduce_min(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The smallest value over the given axes."""
    return reduction.extreme(x, axes=_read_axes(axes, x), largest=False, keepdims=keep_dims)


@register("REDUCE_ALL", kind="exact", types="bool", kernel=np.all)
def reduce_all(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Any:
    """Whether all values over the given axes are true."""
    return x.all(_read_axes(axes, x), keepdims=keep_dims)


@register("REDUCE_ANY", kind="exact", types="bool", kernel=np.any)
def reduce_any(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Any:
    """Whether any value over the given axes is true."""
    return x.any(_read_axes(axes, x), keepdims=keep_dims)


@register("CUMSUM", types="float32 int32 int64", kernel=reduction.cumsum)
def cumsum(op: OpContext, x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Running sums along `axis`: without the element itself if `exclusive`, and from the end if `reverse`."""
    return reduction.cumsum(x, axis=read_integer(axis), exclusive=exclusive, reverse=reverse)


@register("SEGMENT_SUM", types="float32 int32", kernel=segments.segment_sum)
def segment_sum(op: OpContext, x: Array, ids: Array) -> Array:
    """The sum of each run of rows with the same id. The ids are sorted."""
    return segments.segment_sum(x, ids, count=segments.count_sorted(ids))


@register("UNSORTED_SEGMENT_SUM", types="float32 int32", kernel=segments.segment_sum)
def unsorted_segment_sum(op: OpContext, x: Array, ids: Array, count: Array) -> Array:
    """The sum of the slices that have the same id. Those with a negative id are ignored."""
    return segments.segment_sum(x, ids, count=read_integer(count))


@register("UNSORTED_SEGMENT_PROD", types="float32 int32", kernel=segments.segment_product)
def unsorted_segment_product(op: OpContext, x: Array, ids: Array, count: Array) -> Array:
    """The product of the slices that have the same id. Those with a negative id are ignored."""
    return segments.segment_product(x, ids, count=read_integer(count))


@register(
    "UNSORTED_SEGMENT_MAX",
    "UNSORTED_SEGMENT_MIN",
    kind="exact",
    types="float32 int32",
    category=OpCategory.EXTREMUM,
    kernel=segments.segment_extreme,
)
def unsorted_segment_extreme(op: OpContext, x: Array, ids: Array, count: Array) -> Array:
    """The largest, or for MIN the smallest, of the slices that have the same id. A negative id drops a slice."""
    largest = op.node.op.endswith("MAX")
    return segments.segment_extreme(x, ids, count=read_integer(count), largest=largest, dtype=op.inputs[0].dtype)
