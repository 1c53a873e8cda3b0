"""Record an adapter's calls to kernels, and map the elements of their arguments back to the node's operands."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refkern.ir.graph import Value
from refkern_kernels import layout
from refkern_kernels._arrays import Array, widen
from refkern_kernels._backend.observation import Call, recorded_calls
from refkern_kernels.quantization import centre, dequantize

type Index = tuple[int, ...]

# Each element of their result is a copy or a conversion of one element of their first operand.
_CONVERSIONS = (widen, centre, dequantize, layout.pad)


def record_calls[T](function: Callable[..., T], *arguments: object) -> tuple[T, list[Call]]:
    """The result of `function(*arguments)`, and the calls to observable kernels that it made."""
    calls: list[Call] = []
    with recorded_calls.set(calls):
        return function(*arguments), calls


def bind_arguments(call: Call) -> list[Any]:
    """The call's arguments in the order of the kernel's parameters, with defaults for the omitted ones."""
    bound = inspect.signature(call.function).bind(*call.operands, **call.options)
    bound.apply_defaults()
    return list(bound.arguments.values())


def find_origin(calls: list[Call], operands: Sequence[Value], array: Array, index: Index) -> tuple[int, Index] | None:
    """The operand, and the index in it, from which `array[index]` was taken.

    Transposing and reshaping make views, in which an element keeps its address. Conversions copy, but are recorded.
    """
    for position, operand in enumerate(operands):
        if (operand_index := _find_aliased_index(array, index, operand)) is not None:
            return position, operand_index
    for call in calls:
        if call.function not in _CONVERSIONS or call.result is call.operands[0]:
            continue
        if (source_index := _find_aliased_index(array, index, call.result)) is None:
            continue
        source, *parameters = bind_arguments(call)
        if call.function is layout.pad:
            source_index = tuple(i - before for i, (before, _) in zip(source_index, parameters[0]))
        return find_origin(calls, operands, source, source_index) if _is_inside(source_index, source.shape) else None
    return None


def _find_aliased_index(array: Array, index: Index, view: Value) -> Index | None:
    """The index of `array[index]` in another view of the same memory."""
    if not isinstance(view, np.ndarray) or not view.size or view.itemsize != array.itemsize:
        return None
    address = array.ctypes.data + sum(int(i) * stride for i, stride in zip(index, array.strides))
    offset, view_index = address - view.ctypes.data, [0] * view.ndim
    for axis in sorted(range(view.ndim), key=lambda axis: -view.strides[axis]):
        if view.shape[axis] > 1 and view.strides[axis] > 0:
            view_index[axis], offset = divmod(offset, view.strides[axis])
    return tuple(view_index) if offset == 0 and _is_inside(view_index, view.shape) else None


def _is_inside(index: Sequence[int], shape: tuple[int, ...]) -> bool:
    return len(index) == len(shape) and all(0 <= i < size for i, size in zip(index, shape))
