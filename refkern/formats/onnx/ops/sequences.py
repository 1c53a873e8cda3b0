"""Sequences, which are lists, and optionals, which are their value or None."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register
from refkern.ir.graph import Value
from refkern_kernels import shapes
from refkern_kernels._arrays import Array


@register("SequenceEmpty", kind="exact", since=11)
def sequence_empty(op: OpContext, *, dtype: int = 1) -> list[Array]:
    """An empty sequence."""
    return []


@register("SequenceConstruct", kind="exact", since=11)
def sequence_construct(op: OpContext, *tensors: Array) -> list[Array]:
    """The inputs, as a sequence."""
    return list(tensors)


@register("SequenceLength", kind="exact", since=11)
def sequence_length(op: OpContext, sequence: list[Array]) -> Array:
    """The number of tensors in the sequence."""
    return np.array(len(sequence), np.int64)


@register("SequenceAt", kind="exact", since=11)
def sequence_at(op: OpContext, sequence: list[Array], position: Array) -> Array:
    """The tensor at a position. A negative position counts from the end."""
    return sequence[_normalize_position(sequence, position, len(sequence) - 1)]


@register("SequenceInsert", kind="exact", since=11)
def sequence_insert(op: OpContext, sequence: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    """The sequence with x inserted before a position, or at the end."""
    index = _normalize_position(sequence, position, len(sequence))
    return [*sequence[:index], x, *sequence[index:]]


@register("SequenceErase", kind="exact", since=11)
def sequence_erase(op: OpContext, sequence: list[Array], position: Array | None = None) -> list[Array]:
    """The sequence without the tensor at a position, or without its last."""
    index = _normalize_position(sequence, position, len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@register("SplitToSequence", kind="exact", since=11, kernel=shapes.split)
def split_to_sequence(
    op: OpContext, x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    """x split along an axis: into single slices, into chunks of one length, or into chunks of the listed lengths."""
    if split is not None and split.ndim > 1:
        raise ValueError(f"split has shape {list(split.shape)}, expected a scalar or a vector")
    if split is not None and split.ndim:
        if (split < 0).any():
            raise ValueError(f"split is {split.tolist()}, expected non-negative lengths")
        return list(shapes.split(x, split.tolist(), axis=axis))
    size, length = x.shape[normalize_axis_index(axis, x.ndim)], 1 if split is None else split.item()
    if length < 1:
        raise ValueError(f"split is {length}, expected a positive length")
    limits.require_size([size // length, 256])  # Each chunk is an object, which costs as much as many elements.
    if split is None and not keepdims:
        return list(shapes.unstack(x, size, axis=axis))
    return list(shapes.split(x, [min(length, size - start) for start in range(0, size, length)], axis=axis))


@register("ConcatFromSequence", kind="exact", since=11, kernel=np.concatenate)
def concat_from_sequence(op: OpContext, sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    """The sequence's tensors joined along an axis, or stacked along a new one."""
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@register("Optional", kind="exact", since=15)
def optional(op: OpContext, x: Value = None, *, type: Any = None) -> Value:
    """An optional that holds x, or an empty one."""
    return x


@register("OptionalHasElement", kind="exact", since=15)
def optional_has_element(op: OpContext, x: Value = None) -> Array:
    """Whether the optional holds a value."""
    return np.array(x is not None)


@register("OptionalGetElement", kind="exact", since=15)
def optional_get_element(op: OpContext, x: Value) -> Value:
    """The value that the optional holds. An empty one is an error."""
    if x is None:
        raise ValueError("the optional is empty")
    return x


def _normalize_position(sequence: list[Array], position: Array | None, max_index: int) -> int:
    index, length = max_index if position is None else position.item(), len(sequence)
    if not -length <= index <= max_index:
        raise ValueError(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index
