"""The configuration and state that all nodes of a run share."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from refkern.execution.format import Format
from refkern.ir.graph import Graph, Value
from refkern_kernels._arrays import is_float

Precision = Literal["declared", "float64", "float16"]


@dataclass(eq=False)
class ExecutionContext:
    format: Format
    profile: Any
    precision: Precision = "declared"
    state: dict[Any, Any] = field(default_factory=dict)  # Variables and random generators, which persist between runs.
    plans: dict[Graph, Any] = field(default_factory=dict)
    cache_budget_bytes: int = 1 << 30  # What `OpContext.memoize` may still keep, mostly packed weights.

    def __post_init__(self) -> None:
        _raise_mmap_threshold()

    def get_storage_dtype(self, declared: DTypeLike) -> np.dtype:
        """The dtype that stores a tensor of the `declared` dtype at this precision."""
        dtype = np.dtype(declared)
        if self.precision == "float64" and dtype.kind == "c":
            return np.dtype(np.complex128)
        if self.precision == "float64" and is_float(dtype) and dtype.itemsize > 1:  # float8 is a quantized type.
            return np.dtype(np.float64)
        if self.precision == "float16" and dtype == np.float32:
            return np.dtype(np.float16)
        return dtype

    def to_storage(self, value: Value) -> Value:
        """Cast an array, or each array of a sequence, to its storage dtype."""
        if self.precision == "declared":
            return value
        if isinstance(value, list):
            return [self.to_storage(item) for item in value]
        return value.astype(self.get_storage_dtype(value.dtype), copy=False) if isinstance(value, np.ndarray) else value


@functools.cache
def _raise_mmap_threshold() -> None:
    """glibc unmaps each large block on free, and page-faults it in again, until it has freed one of this size."""
    np.empty(31 << 20, np.uint8)
