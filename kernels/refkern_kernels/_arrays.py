"""Array and dtype utilities shared by all kernels."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from refkern_kernels._backend.observation import observable

Array = NDArray[Any]
type Flag = Literal[True, False]  # A bool, spelled so that it matches NumPy's overloads for `keepdims`.
MIN_CHECKED_ELEMENTS = 1 << 20  # Smaller allocations are not checked.
_FLOAT64 = np.dtype(np.float64)
# Called with the shape of a large array before it is allocated; it raises to reject it. The interpreter sets it.
size_guard: ContextVar[Callable[[Sequence[int]], None]] = ContextVar("size_guard", default=lambda shape: None)


class Decorator(Protocol):
    """The type of a decorator that preserves a function's signature."""

    def __call__[F: Callable[..., Any]](self, function: F, /) -> F: ...


def check_allocation_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape`, or raise if its element count exceeds the allocation limit."""
    element_count = math.prod(filter(None, shape))  # The other axes of an empty array count too.
    if element_count > MIN_CHECKED_ELEMENTS:
        size_guard.get()(shape)
    return shape


def check_broadcast_size(*arrays: Any) -> None:
    shapes = [np.shape(x) for x in arrays]
    if math.prod(map(math.prod, shapes)) > MIN_CHECKED_ELEMENTS:
        check_allocation_size(np.broadcast_shapes(*shapes))


@cache
def is_float(dtype: Any) -> bool:
    """True for NumPy's floats and for bfloat16, float8 and the like, which have another dtype kind."""
    return "float" in np.dtype(dtype).name


@cache
def get_integer_range(dtype: Any) -> tuple[int, int]:
    """The minimum and maximum of an integer dtype, including 2-bit and 4-bit dtypes."""
    if np.dtype(dtype).kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    import ml_dtypes

    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


@observable
def widen(x: Array) -> Array:
    """Convert floating point to float64, in which the kernels compute. Other arrays are returned unchanged."""
    if x.dtype is _FLOAT64:
        return x
    if x.dtype.kind == "c":
        return x.astype(np.complex128, copy=False)
    return x.astype(np.float64, copy=False) if is_float(x.dtype) else x


def reshape_along(values: Array, axis: int, rank: int) -> Array:
    """Reshape a vector so that it broadcasts along one axis of a tensor. A single value broadcasts everywhere.

    >>> reshape_along(np.arange(3), 1, 4).shape
    (3, 1, 1)
    """
    return values.reshape(()) if values.size == 1 else values.reshape(-1, *[1] * (rank - 1 - axis % rank))


@observable
def to_channels_last(x: Array) -> Array:
    """View [N, C, ...] as [N, ..., C]."""
    return x.transpose(0, *range(2, x.ndim), 1)


@observable
def to_channels_first(x: Array) -> Array:
    """View [N, ..., C] as [N, C, ...]."""
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
