"""Gather, scatter and select elements by index. Negative indices count from the end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refkern.execution.executor import NodeExecutor
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, require_array
from refkern.formats.onnx.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import indexing, selection, shapes
from refkern_kernels._arrays import Array, is_float, widen

_COMBINE = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@register("Gather", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather)
def gather(op: OpContext, x: Array, indices: Array, *, axis: int = 0) -> Array:
    """The slices of x at `indices` along `axis`."""
    return indexing.gather(x, indices, axis=axis, from_end=True)


@register("GatherElements", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather_elements)
def gather_elements(op: OpContext, x: Array, indices: Array, *, axis: int = 0) -> Array:
    """One element per index: the index replaces its own coordinate along `axis`."""
    return indexing.gather_elements(x, indices, axis=axis, from_end=True)


@register("GatherND", kind="exact", category=OpCategory.GATHER, kernel=indexing.gather_nd)
def gather_nd(op: OpContext, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    """The slices of x at the index tuples along the last axis of `indices`."""
    return indexing.gather_nd(x, indices, batch_dims=batch_dims, from_end=True)


def _scatter_with_reduction(
    scatter: Callable[..., Array], x: Array, indices: Array, updates: Array, reduction: str
) -> Array:
    if reduction == "mean":
        counts = scatter(np.ones(x.shape, np.int64), indices, np.ones(updates.shape, np.int64), combine=np.add)
        if is_float(x.dtype):
            return scatter(widen(x), indices, widen(updates), combine=np.add) / counts
        sums = scatter(x.astype(object), indices, updates.astype(object), combine=np.add)  # These cannot overflow.
        return (sums // counts).astype(x.dtype)
    if reduction in ("add", "mul"):
        x, updates = widen(x), widen(updates)
    return scatter(x, indices, updates, combine=get_choice("reduction", reduction, _COMBINE))


@register("ScatterElements", "Scatter", kind="native", kernel=indexing.scatter_elements)
def scatter_elements(
    op: OpContext, x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    """A copy of x with each update written to, or combined with, the element that GatherElements would read."""
    return _scatter_with_reduction(
        partial(indexing.scatter_elements, axis=axis, from_end=True), x, indices, updates, reduction
    )


@register("ScatterND", kind="native", kernel=indexing.scatter_nd)
def scatter_nd(op: OpContext, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    """A copy of x with each update written to, or combined with, the slice that GatherND would read."""
    return _scatter_with_reduction(partial(indexing.scatter_nd, from_end=True), x, indices, updates, reduction)


@register("TensorScatter", kind="exact", kernel=indexing.scatter_nd)
def tensor_scatter(
    op: OpContext, cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    """A copy of the cache with each example's update written along `axis`, from its start on."""
    if normalize_axis_index(axis, cache.ndim) == 0:
        raise ValueError("axis is 0, the batch axis; expected a sequence axis")
    if len(update) != len(cache) or (starts is not None and starts.shape != cache.shape[:1]):
        raise ValueError(f"expected update and write_indices with batch size {len(cache)}, as the cache")
    positions = np.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if get_choice("mode", mode, {"linear": False, "circular": True}):
        positions %= cache.shape[axis]
    indices = np.stack(np.broadcast_arrays(np.arange(len(cache))[:, None], positions), axis=-1)
    return indexing.scatter_nd(cache.swapaxes(1, axis), indices, update.swapaxes(1, axis)).swapaxes(1, axis)


@register("OneHot", kind="exact", kernel=indexing.one_hot)
def one_hot(op: OpContext, indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    """A new axis of size `depth` with values[1] at each index and values[0] elsewhere. Negative ones wrap from 11."""
    indices, size = indices.astype(np.int64), int(depth.item())
    if op.node.version >= 11:
        indices = np.where(indices < 0, indices + size, indices)
    off, on = values.reshape(2, 1)
    return indexing.one_hot(indices, size, on, off, axis=axis)


@register("Compress", kind="exact", kernel=np.compress)
def compress(op: OpContext, x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """The slices along `axis`, or else the elements, whose condition holds. Those past its end are dropped."""
    length = x.size if axis is None else x.shape[normalize_axis_index(axis, x.ndim)]
    if condition[length:].any():  # NumPy allocates the result before it checks the indices.
        raise ValueError(f"condition is true at an index out of bounds for an axis of size {length}")
    return np.compress(condition, x, axis)


@register("NonZero", kind="exact", kernel=np.argwhere)
def non_zero(op: OpContext, x: Array) -> Array:
    """The indices of the nonzero elements, as [rank, count]."""
    return np.argwhere(x).T.astype(np.int64)


def _find_extreme_indices(x: Array, largest: bool, axis: int, keepdims: int, last: int) -> Array:
    indices = selection.arg_extreme(x, axis=axis, largest=largest, last=bool(last))
    return shapes.expand_dims(indices, [axis]) if keepdims else indices


def _is_half_precision_tie(
    op: NodeExecutor, outputs: Sequence[Array], x: Array, *, axis: int = 0, **attributes: Any
) -> bool:
    """Runtimes compute half-precision tensors in float32, so values that are captured as equal may differ."""
    is_half = is_float(x.dtype) and x.itemsize == 2
    return is_half and selection.picks_equal_values(x, require_array(op([x])[0]), outputs[0], axis=axis)


@register(
    "ArgMax", kind="exact", tie=_is_half_precision_tie, kernel=selection.arg_extreme, category=OpCategory.EXTREMUM
)
def arg_max(op: OpContext, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the maximum along `axis`. Ties give the first index, or with `select_last_index` the last."""
    return _find_extreme_indices(x, True, axis, keepdims, select_last_index)


@register(
    "ArgMin", kind="exact", tie=_is_half_precision_tie, kernel=selection.arg_extreme, category=OpCategory.EXTREMUM
)
def arg_min(op: OpContext, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the minimum along `axis`. Ties give the first index, or with `select_last_index` the last."""
    return _find_extreme_indices(x, False, axis, keepdims, select_last_index)


def _is_valid_top_k(
    op: OpContext,
    outputs: Sequence[Array],
    x: Array,
    *count: Array,
    k: int = -1,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> bool:
    """Any choice among equal values is valid, and so is any order unless `sorted`."""
    (values, indices), k = outputs, count[0].item() if count else k
    return selection.is_top_k(values, indices, x, k, axis=axis, largest=bool(largest), ordered=bool(sorted))


@register("TopK", kind="exact", tie=_is_valid_top_k, kernel=selection.top_k, category=OpCategory.EXTREMUM)
def top_k(
    op: OpContext,
    x: Array,
    count: Array | None = None,
    *,
    k: int = -1,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Array, Array]:
    """The k largest or smallest values along `axis`, sorted stably, and their indices."""
    return selection.top_k(x, k if count is None else count.item(), axis=axis, largest=bool(largest))


@register("Unique", kind="exact", kernel=selection.unique)
def unique(op: OpContext, x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    """The distinct elements or slices, their first indices, the inverse indices, and their counts."""
    return selection.unique(x.ravel() if axis is None else x, axis=axis or 0, ascending=bool(sorted))
