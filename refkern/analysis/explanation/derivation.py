"""The steps, terms and window from which one output element is derived."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refkern.analysis.explanation.recording import Index, find_origin
from refkern.execution.executor import NodeExecutor
from refkern.execution.registry import Function
from refkern.ir.graph import Value
from refkern_kernels._arrays import Array, is_float, to_channels_first, to_channels_last
from refkern_kernels._backend.observation import Call

MAX_TERMS = 10

type Scalar = Any  # A Python or NumPy scalar of any dtype.


@dataclass
class Step:
    """One line of a derivation. The field names are JSON keys."""

    name: str
    how: str
    value: Scalar


@dataclass
class Derivation:
    executor: NodeExecutor
    operands: Sequence[Value]
    calls: list[Call]  # Those that computed the output from `operands`.
    shape: tuple[int, ...]  # Of the output.
    index: Index  # Of the element in the output.
    steps: list[Step] = field(default_factory=list)
    window: dict[str, Any] = field(default_factory=dict)  # As in the JSON report.
    caption: str = ""
    terms: list[dict[str, Scalar]] = field(default_factory=list)  # The rows of the table under the caption.

    @property
    def value(self) -> Scalar:
        return self.steps[-1].value

    @property
    def is_channels_first(self) -> bool:
        """Whether the adapter's last layout conversion was to channels-first."""
        conversions = self.find_calls(to_channels_first, to_channels_last)
        return bool(conversions) and conversions[-1].function is to_channels_first

    def add_step(self, name: str, how: str, value: Scalar) -> Scalar:
        self.steps.append(Step(name, how, value))
        return value

    def find_calls(self, *functions: Function) -> list[Call]:
        return [call for call in self.calls if call.function in functions]

    def to_output_layout(self, result: Array) -> Array:
        """A kernel's result, arranged as the node's output."""
        is_transposed = self.is_channels_first and result.ndim > 1
        return (to_channels_first(result) if is_transposed else result).reshape(self.shape)

    def find_result_index(self, result_shape: tuple[int, ...]) -> Index:
        """The index of the element in a kernel's result."""
        flat_indices = np.arange(np.prod(result_shape, dtype=int)).reshape(result_shape)
        return tuple(map(int, np.unravel_index(self.to_output_layout(flat_indices)[self.index], result_shape)))

    def format_label(self, array: object, index: Sequence[int], default: str = "") -> str:
        """Name an element of a kernel's argument by its operand and its index there, as in `x[0, 3, 1]`."""
        origin = find_origin(self.calls, self.operands, array, tuple(index)) if isinstance(array, np.ndarray) else None
        if origin is None:
            return default
        position, operand_index = origin
        return f"{get_operand_name(self.executor, position)}{list(operand_index) or ''}"

    def add_operand(self, name: str, operand: Array, result_shape: tuple[int, ...], default: str = "") -> Scalar:
        """Add the element of a kernel's `operand` that broadcasts to the derived element."""
        broadcast, index = np.broadcast_to(operand, result_shape), self.find_result_index(result_shape)
        return self.add_step(name, self.format_label(broadcast, index, default), promote_dtype(broadcast[index]))

    def set_caption(self, term_count: int, noun: str) -> None:
        is_complete = term_count <= MAX_TERMS
        self.caption = (
            f"The {term_count} {noun}" if is_complete else f"The largest {MAX_TERMS} of {term_count:,} {noun}"
        )


def get_operand_name(executor: NodeExecutor, position: int) -> str:
    """The name of the adapter's parameter for an operand."""
    _, *parameters = inspect.signature(executor.adapter.function).parameters.values()
    if position < len(parameters) and parameters[position].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return parameters[position].name
    input_count = len(executor.inputs)
    return "x" if input_count == 1 else "ab"[position] if input_count == 2 else f"input{position}"


def promote_dtype(values: Array | Scalar) -> Array | Scalar:
    """Floats as float64 and signed integers as int64, so that arithmetic neither rounds early nor wraps."""
    x = np.asarray(values)
    return x.astype(np.float64 if is_float(x.dtype) else np.int64 if x.dtype.kind == "i" else x.dtype)[()]


def find_largest(values: Array, count: int = MAX_TERMS) -> list[int]:
    """The indices of the largest magnitudes, NaN first."""
    magnitudes = np.abs(values.astype(np.float64))
    return np.lexsort((-magnitudes, ~np.isnan(magnitudes)))[:count].tolist()


def format_value(value: object) -> str:
    """Floats get nine digits, which distinguish any two float32 values."""
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float | complex):
        return f"{value:.9g}"
    return f"{value!r:.60}" if isinstance(value, str | bytes) else f"{value!s:.60}"
