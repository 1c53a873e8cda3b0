"""The lists in which loops collect their results.

A TensorList is a value, so every change makes a new one. TensorFlow changes the older TensorArray in place, and
passes a dummy `flow` scalar from each change to the next. Here the flow is the list itself, so that values
can be traced through it. An item that was never written is None.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern.ir.graph import Shape
from refkern_kernels._arrays import Array
from refkern_kernels.indexing import checked

Items = list[Any]


def _get_static_shape(shape: Array | Shape | None) -> list[int] | None:
    """The shape as a list, or None if its rank or any dimension is dynamic."""
    sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
    if not isinstance(sizes, list | tuple):
        return None
    static_sizes = [n for n in sizes if isinstance(n, int) and n >= 0]
    return static_sizes if len(static_sizes) == len(sizes) else None


def _create_items(count: int, shape: Array | Shape | None, dtype: np.dtype) -> Items:
    sizes = _get_static_shape(shape)
    if count < 0:
        raise ValueError(f"the list size is {count}, expected a non-negative value")
    limits.require_size([count, *(sizes or ())])
    return [None if sizes is None else np.broadcast_to(np.zeros((), dtype), sizes)] * count


def _stack(op: OpContext, items: Items, indices: Sequence[int], shape: Array | Shape | None, dtype: np.dtype) -> Array:
    """Items that were never written read as zeros, if another item or `shape` gives their shape."""
    selected = [items[index] for index in checked(np.array(indices, np.intp), len(items))]
    if selected and all(item is not None for item in selected):
        return np.stack(selected)
    sizes = next((item.shape for item in items if item is not None), _get_static_shape(shape))
    if sizes is None:
        raise ValueError("cannot read an unwritten item: the element shape is not fully defined")
    limits.require_size([len(selected), *sizes])
    y = np.zeros([len(selected), *sizes], op.context.get_storage_dtype(dtype))
    for index, item in enumerate(selected):
        y[index] = 0 if item is None else item
    return y


def _write_items(items: Items, indices: Array, values: Sequence[Array], is_resizable: bool) -> Items:
    count = max(len(items), int(indices.max(initial=-1)) + 1) if is_resizable else len(items)
    limits.require_size([count])
    items = items + [None] * (count - len(items))
    for index, value in zip(checked(indices, count).flat, values, strict=True):
        items[index] = np.asarray(value)
    return items


def _concatenate(
    op: OpContext, items: Items, trailing_shape: Array | Shape | None, dtype: np.dtype
) -> tuple[Array, Array]:
    """`trailing_shape` is the shape of an item without its first axis. Only an empty list needs it."""
    if unwritten := [index for index, item in enumerate(items) if item is None]:
        raise NotImplementedError(f"concatenating item {unwritten[0]}, which was never written")
    lengths = np.array([len(item) for item in items], np.int64)
    if items:
        limits.require_size([int(lengths.sum()), *items[0].shape[1:]])
        return np.concatenate(items), lengths
    if (sizes := _get_static_shape(trailing_shape)) is None:
        raise ValueError("the list is empty and its element shape is not fully defined")
    return np.zeros([0, *sizes], op.context.get_storage_dtype(dtype)), lengths


def _split_rows(x: Array, lengths: Array) -> Items:
    if lengths.min(initial=0) < 0 or lengths.sum() != len(x):
        raise ValueError(f"lengths is {lengths.tolist()}, expected non-negative values with a sum of {len(x)}")
    return np.split(x, np.cumsum(lengths))[:-1]


@register("TensorListReserve", kind="exact")
def reserve(op: OpContext, shape: Array, count: Array, *, element_dtype: np.dtype) -> Items:
    """A list of items that read as zeros until they are written."""
    return _create_items(count.item(), shape, element_dtype)


@register("EmptyTensorList", kind="exact")
def empty(op: OpContext, shape: Array, max_size: Array, *, element_dtype: np.dtype) -> Items:
    """A list with no items."""
    return []


@register("TensorListFromTensor", kind="exact")
def from_tensor(op: OpContext, x: Array, shape: Array, *, element_dtype: np.dtype) -> Items:
    """The list of x's slices along its first axis."""
    return [x[index, ...] for index in range(len(x))]


@register("TensorListStack", kind="exact")
def stack(op: OpContext, items: Items, shape: Array, *, element_dtype: np.dtype, num_elements: int = -1) -> Array:
    """The items, stacked along a new first axis."""
    if num_elements not in (-1, len(items)):
        raise ValueError(f"the list has {len(items)} items, expected {num_elements} (num_elements)")
    return _stack(op, items, range(len(items)), shape, element_dtype)


@register("TensorListGetItem", "TensorListGather", kind="exact")
def get_items(op: OpContext, items: Items, indices: Array, shape: Array, *, element_dtype: np.dtype) -> Array:
    """The item at an index, or those at several, stacked."""
    y = _stack(op, items, indices.ravel().tolist(), shape, element_dtype)
    return y if indices.ndim else y[0, ...]


@register("TensorListSetItem", kind="exact")
def set_item(
    op: OpContext,
    items: Items,
    index: Array,
    x: Array,
    *,
    element_dtype: np.dtype,
    resize_if_index_out_of_bounds: bool = False,
) -> Items:
    """The list with one item replaced."""
    return _write_items(items, index.ravel(), [x], resize_if_index_out_of_bounds)


@register("TensorListScatterIntoExistingList", kind="exact")
def set_items(op: OpContext, items: Items, x: Array, indices: Array, *, element_dtype: np.dtype) -> Items:
    """The list with the items at the indices replaced by x's slices."""
    return _write_items(items, indices, list(x), is_resizable=True)


@register("TensorListScatter", "TensorListScatterV2", kind="exact")
def scatter(
    op: OpContext, x: Array, indices: Array, shape: Array, count: Array | None = None, *, element_dtype: np.dtype
) -> Items:
    """A new list with x's slices at the indices. It has at least `count` items."""
    item_count = max(int(indices.max(initial=-1)) + 1, 0 if count is None else count.item())
    return _write_items(_create_items(item_count, shape, element_dtype), indices, list(x), is_resizable=False)


@register("TensorListConcatV2", kind="exact")
def concat_v2(
    op: OpContext, items: Items, shape: Array, leading_dims: Array, *, element_dtype: np.dtype
) -> tuple[Array, Array]:
    """The items concatenated along their first axis, and the length of each."""
    return _concatenate(op, items, shape[1:] if shape.ndim else None, element_dtype)


@register("TensorListConcat", kind="exact")
def concat(
    op: OpContext, items: Items, *, element_dtype: np.dtype, element_shape: Shape | None = None
) -> tuple[Array, Array]:
    """The items concatenated along their first axis, and the length of each."""
    return _concatenate(op, items, element_shape and element_shape[1:], element_dtype)


@register("TensorListSplit", kind="exact")
def split(op: OpContext, x: Array, shape: Array, lengths: Array, *, element_dtype: np.dtype) -> Items:
    """The list whose item i is the next lengths[i] rows of x."""
    return _split_rows(x, lengths)


@register("TensorListResize", kind="exact")
def resize(op: OpContext, items: Items, size: Array) -> Items:
    """The list truncated to `size` items, or extended with unwritten ones."""
    if size < 0:
        raise ValueError(f"size is {size}, expected a non-negative value")
    limits.require_size([size.item()])
    return items[: size.item()] + [None] * (size.item() - len(items))


@register("TensorListPushBack", kind="exact")
def push(op: OpContext, items: Items, x: Array, *, element_dtype: np.dtype) -> Items:
    """The list with x added at its end."""
    return [*items, x]


@register("TensorListPopBack", kind="exact")
def pop(op: OpContext, items: Items, shape: Array, *, element_dtype: np.dtype) -> tuple[Items, Array]:
    """The list without its last item, and that item."""
    return items[:-1], _stack(op, items, [len(items) - 1], shape, element_dtype)[0, ...]


@register("TensorListLength", kind="exact")
def length(op: OpContext, items: Items) -> Array:
    """The number of items."""
    return np.array(len(items), np.int32)


@dataclass(frozen=True)
class TensorArrayHandle:
    shape: Shape | None
    is_resizable: bool


@register("TensorArrayV3", kind="control")
def new_array(
    op: OpContext,
    size: Array,
    *,
    dtype: np.dtype,
    element_shape: Shape | None = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> tuple[TensorArrayHandle, Items]:
    """The handle and the flow of a new array of tensors."""
    return TensorArrayHandle(element_shape, dynamic_size), _create_items(size.item(), None, dtype)


@register("TensorArrayWriteV3", "TensorArrayScatterV3", kind="exact")
def write_array(op: OpContext, array: TensorArrayHandle, indices: Array, x: Array, flow: Items) -> Items:
    """Store x at an index of the array, or its slices at several."""
    return _write_items(flow, indices.ravel(), list(x) if indices.ndim else [x], array.is_resizable)


@register("TensorArrayReadV3", "TensorArrayGatherV3", kind="exact")
def read_array(
    op: OpContext,
    array: TensorArrayHandle,
    indices: Array,
    flow: Items,
    *,
    dtype: np.dtype,
    element_shape: Shape | None = None,
) -> Array:
    """The array's item at an index, or those at several, stacked."""
    y = _stack(op, flow, indices.ravel().tolist(), element_shape or array.shape, dtype)
    return y if indices.ndim else y[0, ...]


@register("TensorArrayConcatV3", kind="exact")
def concat_array(
    op: OpContext, array: TensorArrayHandle, flow: Items, *, dtype: np.dtype, element_shape_except0: Shape | None = None
) -> tuple[Array, Array]:
    """The array's items concatenated along their first axis, and the length of each."""
    return _concatenate(op, flow, element_shape_except0, dtype)


@register("TensorArraySplitV3", kind="exact")
def split_array(op: OpContext, array: TensorArrayHandle, x: Array, lengths: Array, flow: Items) -> Items:
    """Store the next lengths[i] rows of x as item i of the array."""
    if len(lengths) < len(flow):
        raise ValueError(f"lengths has {len(lengths)} elements, expected {len(flow)} (one per item)")
    return _write_items(flow, np.arange(len(lengths)), _split_rows(x, lengths), array.is_resizable)


@register("TensorArrayCloseV3", kind="exact")
def close_array(op: OpContext, array: TensorArrayHandle) -> tuple[()]:
    """TensorFlow frees the array here. It changes no result."""
    return ()


@register("TensorArraySizeV3", kind="exact")
def array_size(op: OpContext, array: TensorArrayHandle, flow: Items) -> Array:
    """The number of items in the array."""
    return np.array(len(flow), np.int32)
