"""Seeded inputs that exercise a model, derived from its graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from refkern import limits
from refkern.errors import ComputationError, RefkernError, UnsupportedError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.format import Format
from refkern.execution.interpreter import Frame, run_graph
from refkern.inputs.roles import find_index_limits, find_state_outputs, is_padding_mask, is_position_index
from refkern.inputs.shapes import Shapes, iter_candidate_shapes
from refkern.ir.graph import Graph, Tensor, Value
from refkern.ir.traits import OpCategory
from refkern.text import join_names
from refkern_kernels._arrays import Array, get_integer_range, is_float

# Signed values find what [0, 1) hides, zeros find 0/0, and large values find overflow and saturation. Masks are
# padded on the right, except in "left-padded", which is "signed" otherwise.
InputStyle = Literal["signed", "zero", "large", "left-padded"]
INPUT_STYLES: tuple[InputStyle, ...] = ("signed", "zero", "large")
GENERATED_HINT = "\nThe input was generated and may not suit this model. Give a real one, or set a size with --dim."
_STANDARD_DEVIATIONS = {"signed": 1, "zero": 0, "large": 100, "left-padded": 1}


@dataclass(frozen=True)
class InputGenerator:
    graph: Graph
    shapes: Shapes
    index_limits: Mapping[str, int]  # The row count of the table that an input indexes.
    has_failed_trial: bool = False  # Whether the graph cannot run on any inputs that were tried.

    @property
    def is_padded(self) -> bool:
        """A decoder with a KV cache gets one prompt, which needs no padding."""
        return any(map(is_padding_mask, self.graph.required_inputs)) and not find_state_outputs(self.graph)

    @property
    def styles(self) -> tuple[InputStyle, ...]:
        """The styles that give this graph different inputs."""
        if not self.shapes:
            return INPUT_STYLES[:1]
        return ("signed", "left-padded", "zero", "large") if self.is_padded else INPUT_STYLES

    def generate(self, style: InputStyle = "signed") -> dict[str, Value]:
        tensors, is_padded = self.graph.required_inputs, self.is_padded
        for shape in self.shapes.values():
            limits.require_size(shape)
        limits.require_bytes(sum(math.prod(self.shapes[x.name]) * np.dtype(x.dtype).itemsize for x in tensors))
        return {x.name: self._generate_array(x, style, seed, is_padded) for seed, x in enumerate(tensors)}

    def describe(self) -> str:
        """The sizes and index ranges that were chosen, as a sentence. Empty if the file left no choice."""
        state_inputs = list(find_state_outputs(self.graph))[1:]  # They are all alike.
        choices = [
            f"'{x.name}' {list(self.shapes[x.name])}"
            + (f" with indices 0 to {self.index_limits[x.name] - 1}" if x.name in self.index_limits else "")
            for x in self.graph.required_inputs
            if (x.shape != self.shapes[x.name] or x.name in self.index_limits) and x.name not in state_inputs
        ]
        return f"Generated {join_names(choices)}." if choices else ""

    def _generate_array(self, tensor: Tensor, style: InputStyle, seed: int, is_padded: bool) -> Array:
        dtype, shape, rng = np.dtype(tensor.dtype), self.shapes[tensor.name], np.random.default_rng(seed)
        if dtype.kind == "O":
            return encode_strings(tensor, np.full(shape, "" if style == "zero" else "text"))
        if is_padding_mask(tensor):
            return (_build_padding_mask(shape, style) if is_padded else np.ones(shape)).astype(dtype)
        if is_position_index(tensor) and shape:
            positions = np.arange(shape[-1]) % self.index_limits.get(tensor.name, max(shape[-1], 1))
            return np.broadcast_to(positions, shape).astype(dtype)
        if tensor.name in self.index_limits and style != "zero":
            return _generate_indices(rng, shape, self.index_limits[tensor.name], dtype)
        if is_float(dtype) or dtype.kind == "c":
            return np.asarray(rng.standard_normal(shape) * _STANDARD_DEVIATIONS[style] + 0.0).astype(dtype)
        if (dtype.kind == "b" or dtype.itemsize > 2) and "mask" in tensor.name.lower():
            return np.ones(shape, dtype)
        if style == "zero":
            return np.full(shape, tensor.quantization.zero_point.flat[0] if tensor.quantization else 0).astype(dtype)
        if dtype.kind == "b" or (dtype.itemsize > 2 and not tensor.quantization):
            return rng.integers(0, 2, shape).astype(dtype)  # For an index of unknown use, 0 and 1 are usually valid.
        low, high = get_integer_range(dtype)
        if style == "large":
            return np.asarray(rng.choice((low, high), shape)).astype(dtype)
        widest = np.uint64 if dtype == np.uint64 else np.int64
        return np.asarray(rng.integers(low, high, shape, widest, endpoint=True)).astype(dtype)


def build_generator(
    graph: Graph, format: Format | None, dim: Mapping[str, int] | None = None, batch_size: int = 2
) -> InputGenerator:
    """The first candidate on which the graph runs; without a `format` to run it with, the first of all.

    A dynamic batch above 1 shows whether a model mixes its samples.
    """
    candidates = _iter_candidates(graph, dim or {}, batch_size)
    first = next(candidates)
    if format is None or not first.describe():
        return first
    context = ExecutionContext(format, format.get_profile(None), cache_budget_bytes=0)
    for candidate in (first, *candidates):
        try:
            context.state.clear()
            run_graph(graph, candidate.generate(), context, observer=_reject_empty_windows)
            return candidate
        except UnsupportedError:
            return build_generator(graph, None, dim, batch_size=1)
        except RefkernError:
            continue
    # The run will fail, and its error is easiest to read for the smallest batch.
    return replace(build_generator(graph, None, dim, batch_size=1), has_failed_trial=True)


def generate_inputs(graph: Graph, style: InputStyle = "signed") -> dict[str, Value]:
    """Inputs with a batch of 1, without a trial run."""
    return build_generator(graph, None, batch_size=1).generate(style)


def encode_strings(tensor: Tensor, texts: Array) -> Array:
    """Strings as the tensor's format holds them: bytes in TFLite, which stores shapes, and otherwise as given."""
    items = texts.ravel().tolist()
    if tensor.stored_shape is not None:
        items = [text.encode() if isinstance(text, str) else text for text in items]
    return np.array(items, object).reshape(texts.shape)


def _iter_candidates(graph: Graph, overrides: Mapping[str, int], batch_size: int) -> Iterator[InputGenerator]:
    index_limits = find_index_limits(graph)
    generators = [
        InputGenerator(graph, shapes, index_limits) for shapes in iter_candidate_shapes(graph, overrides, batch_size)
    ]
    yield from generators
    if index_limits:  # The graph may also use them in a way that accepts fewer values.
        yield from (replace(generator, index_limits={}) for generator in generators)


def _reject_empty_windows(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
    is_empty = any(isinstance(y, np.ndarray) and not y.size for y in results[:1])
    if is_empty and executor.node.category in (OpCategory.CONVOLUTION, OpCategory.POOL):
        raise ComputationError(executor.node, "its input is smaller than its window")


def _build_padding_mask(shape: tuple[int, ...], style: InputStyle) -> Array:
    """Row 0 loses a third of its tokens, and row 1 a sixth. In the style "zero" no token is padding."""
    row_count, length = shape
    padding = 0 if style == "zero" else -(-length // (3 * np.arange(1, row_count + 1)[:, None]))
    mask = np.broadcast_to(np.arange(length) < np.maximum(length - padding, 1), shape)
    return mask[:, ::-1] if style == "left-padded" else mask


def _generate_indices(rng: np.random.Generator, shape: tuple[int, ...], row_count: int, dtype: np.dtype) -> Array:
    """One index from each of as many equal intervals as there are elements, and the last row."""
    if dtype.kind in "iu":
        row_count = min(row_count, get_integer_range(dtype)[1] + 1)
    count = math.prod(shape)
    indices = np.floor((np.arange(count) + rng.random(count)) * row_count / max(count, 1))
    indices[-1:] = row_count - 1
    return rng.permutation(indices).reshape(shape).astype(dtype)
