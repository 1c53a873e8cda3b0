"""Parse the operands and attributes that parameterize an op: axes, sizes and enumerations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refkern.ir.graph import Value
from refkern_kernels._arrays import Array, is_float


def round_to_float32(value: float) -> float:
    """An attribute's default as a file would store it, since float attributes are float32."""
    return float(np.float32(value))


EPSILON = round_to_float32(1e-5)


def to_ints(values: Array | Sequence[int] | None) -> list[int]:
    """An integer list that is an attribute in one opset and an input in another; empty if omitted."""
    return values.ravel().tolist() if isinstance(values, np.ndarray) else list(values or ())


def normalize_axes(axes: Array | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct non-negative axes; all axes if `axes` is omitted."""
    if axes is None:
        return tuple(range(rank))
    normalized = tuple(normalize_axis_index(axis, rank) for axis in to_ints(axes))
    if len(set(normalized)) < len(normalized):
        raise ValueError(f"axes {to_ints(axes)} contains duplicates")
    return normalized


def get_trailing_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, rank), rank))


def require_array(value: Value) -> Array:
    if value is None or isinstance(value, list | dict):
        raise ValueError(f"expected a tensor, got {type(value).__name__}")
    return value


def get_choice[T](attribute: str, value: Any, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise NotImplementedError(f"{attribute} {value}")
    return choices[value]


def match_integer_dtype(y: Array, x: Array) -> Array:
    """y in the dtype of an integer x, rounded towards zero. The executor rounds float results."""
    return y if is_float(x.dtype) else y.astype(x.dtype, copy=False)


def require_broadcast(name: str, operand: Array | None, shape: tuple[int, ...]) -> None:
    """ONNX's unidirectional broadcasting: the operand may be repeated to fill `shape`, but may not enlarge it."""
    sizes = () if operand is None else operand.shape
    if len(sizes) > len(shape) or any(size not in (1, full) for size, full in zip(sizes[::-1], shape[::-1])):
        raise ValueError(f"{name} of shape {sizes} does not broadcast to {shape}")


def reject_features(**features: Any) -> None:
    """Raise for the first of these unimplemented inputs and attributes that is in use."""
    for name, value in features.items():
        if value is not None and not (isinstance(value, int) and value == 0):
            raise NotImplementedError(name)
