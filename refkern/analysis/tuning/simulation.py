"""Run the float source with some of its tensors rounded, and measure the error of its outputs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refkern.analysis.equivalence.output_parts import find_small_parts
from refkern.analysis.equivalence.values import (
    compute_relative_error,
    decode,
    encode,
    is_float_array,
    is_numeric_array,
)
from refkern.analysis.tuning.small_values import SliceIndex, iter_small_slices
from refkern.errors import ComputationError, RefkernError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame
from refkern.execution.mixed_precision import Rounding, RoundingPoint, saturate_to_float16
from refkern.execution.op_context import current_frame
from refkern.inputs.binding import Feed
from refkern.ir.graph import Node, Tensor, Value
from refkern.ir.traits import OpCategory
from refkern.ir.traversal import find_consumers, sort_topologically
from refkern.model import Model
from refkern_kernels._arrays import Array, get_integer_range

MAX_CACHE_BYTES = 1 << 30  # For the tensors of earlier evaluations. Further samples are computed in full.
_UNROUNDED = itertools.repeat(None)

type NodeState = tuple[tuple[Rounding | None, ...], tuple[Rounding | None, ...]]  # Of the operands and the results.


def round_values(x: Array, rounding: Rounding) -> Array:
    """The nearest values that `rounding` can represent, in the dtype of `x`."""
    quantization = rounding.quantization
    if quantization is None and rounding.dtype.kind in "iu":
        return _round_dynamically(x, rounding.dtype)
    if quantization is None:
        return (saturate_to_float16(x) if rounding.saturates else x.astype(rounding.dtype)).astype(x.dtype)
    if rounding.dtype.kind not in "iu" or rounding.dtype.itemsize > 2 or quantization.scale.size > 1:
        return np.asarray(decode(encode(x, rounding.dtype, quantization), quantization), x.dtype)
    # The same for an activation, in place and without the conversions.
    (low, high), zero_point = get_integer_range(rounding.dtype), int(quantization.zero_point.item())
    y = np.asarray(x / (scale := x.dtype.type(quantization.scale.item())))
    np.rint(y, out=y).clip(low - zero_point, high - zero_point, out=y)
    return np.multiply(y, scale, out=y)


def _round_dynamically(x: Array, dtype: np.dtype) -> Array:
    """As a hybrid op does: with a min-max scale for each image, or else for each row."""
    axes, (low, high) = (1, 2, 3) if x.ndim == 4 else -1, get_integer_range(dtype)
    scale = (x.max(axes, keepdims=True, initial=0) - x.min(axes, keepdims=True, initial=0)) / (high - low)
    return np.asarray(np.rint(x / np.where(scale > 0, scale, 1)) * scale, x.dtype)


def select_points(points: Iterable[RoundingPoint], kept: Iterable[Node] = ()) -> list[RoundingPoint]:
    """The points that apply when the nodes `kept` are in float."""
    selected: dict[tuple[str, Node | None], RoundingPoint] = {}
    kept = frozenset(kept)
    for point in points:
        if not point.is_removed_by(kept):
            selected.setdefault((point.tensor, point.consumer), point)
    return list(selected.values())


@dataclass(eq=False)
class Sample:
    feed: Feed
    expected: dict[str, Array] = field(default_factory=dict)  # The source's outputs.
    parts: list[tuple[str, SliceIndex]] = field(default_factory=list)  # Small values, which are measured separately.
    is_cached: bool = False
    # The tensors of the last evaluation, and the roundings with which each node computed them.
    values: dict[str, Value] = field(default_factory=dict)
    states: dict[Node, NodeState] | None = None

    def compute_error(self, outputs: Mapping[str, Value]) -> float:
        """That of the worst output or part."""
        errors = [compute_output_error(outputs.get(name), y) for name, y in self.expected.items()]
        errors += [compute_output_error(outputs.get(name), self.expected[name], part) for name, part in self.parts]
        return max(errors)


def compute_output_error(actual: Value, expected: Array, part: SliceIndex | None = None) -> float:
    """The relative RMS error, as `diff` measures it. It is infinite for a NaN, and for another shape."""
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return math.inf
    return compute_relative_error(actual[part], expected[part]) if part else compute_relative_error(actual, expected)


class Simulator:
    """Recomputes only the nodes whose roundings differ from a sample's last evaluation, and their descendants."""

    def __init__(self, model: Model, advance: Callable[[], None]) -> None:
        self.graph, self._advance = model.graph, advance
        self.nodes = sort_topologically(self.graph)
        self.tensors: dict[str, Tensor] = {}  # With the dtypes and shapes of the first sample.
        self.ranges: dict[str, tuple[float, float]] = {}  # Of the float tensors, over all samples.
        self.output_names: list[str] = []  # Those that are measured.
        self._context = ExecutionContext(model.format, model.format.get_profile(None))
        self._producers, self._consumers = self.graph.producers, find_consumers(self.graph)
        variables = {name for name, tensor in self.graph.tensors.items() if tensor.is_variable}
        self._impure_nodes = [x for x in self.nodes if not (x.traits.is_pure and variables.isdisjoint(x.inputs))]
        self._constants: dict[str, Value] = {"": None, **self.graph.constants, **dict.fromkeys(variables)}
        self._rounded_constants: dict[tuple[str, Rounding], Array] = {}
        self._executors: dict[tuple[object, ...], NodeExecutor] = {}
        self._cache_bytes = 0

    @np.errstate(all="ignore")
    def add_sample(self, feed: Feed, *, is_cached: bool) -> Sample:
        """Run the source without any rounding."""
        sample = Sample(feed)
        values = self._run(sample, self._resolve_states([]))
        if not self.tensors:
            self.tensors = {name: _describe_value(self.graph.get_tensor(name), x) for name, x in values.items()}
            numeric = [name for name in self.graph.outputs if is_numeric_array(values[name])]
            self.output_names = [name for name in numeric if is_float_array(values[name])] or numeric
        if not self.output_names:
            raise RefkernError("The source has no numeric output, so there is no error to measure.")
        sample.expected = {name: np.asarray(values[name]) for name in self.output_names}
        if invalid := [name for name, y in sample.expected.items() if np.isnan(y).any()]:
            raise RefkernError(f"The source's output '{invalid[0]}' contains NaN. `refkern run` finds its origin.")
        for name, y in sample.expected.items():
            shapes = [np.asarray(values[operand]).shape for operand in self._list_concatenated_operands(name)]
            parts: list[SliceIndex | None] = [*find_small_parts(y, shapes), *iter_small_slices(y)]
            sample.parts += [(name, part) for part in parts if part]
        byte_count = 0
        for name, x in values.items():
            if is_float_array(x) and name not in self._constants:
                low, high = self.ranges.get(name, (0, 0))
                self.ranges[name] = float(x.min(initial=low)), float(x.max(initial=high))
                byte_count += x.nbytes
        sample.is_cached = is_cached and self._cache_bytes + byte_count <= MAX_CACHE_BYTES
        self._cache_bytes += byte_count * sample.is_cached
        if not sample.is_cached:
            sample.values, sample.states = {}, None
        return sample

    @np.errstate(all="ignore")
    def compute_errors(
        self, points: Sequence[RoundingPoint], samples: Sequence[Sample], limit: float = math.inf
    ) -> list[float]:
        """For each sample. Once an error exceeds `limit`, the remaining samples are omitted."""
        states, errors = self._resolve_states(points), []
        for sample in samples:
            try:
                errors.append(sample.compute_error(self._run(sample, states)))
            except ComputationError:  # A rounding has changed a shape or an index.
                errors.append(sample.compute_error({}))
            if not sample.is_cached:
                sample.values, sample.states = {}, None
            if errors[-1] > limit:
                break
        self._advance()
        return errors

    def measure_error(self, points: Sequence[RoundingPoint], samples: Sequence[Sample]) -> float:
        return max(self.compute_errors(points, samples))

    def _list_concatenated_operands(self, name: str) -> list[str]:
        while (node := self._producers.get(name)) and node.category is OpCategory.IDENTITY and node.inputs:
            name = node.inputs[0]
        operands = node.inputs if node and node.category is OpCategory.CONCATENATE else []
        return [x for x in operands if self.tensors[x].dtype is not None and "float" in self.tensors[x].type_name]

    def _resolve_states(self, points: Iterable[RoundingPoint]) -> dict[Node, NodeState]:
        """A node that rounds nothing is omitted."""
        by_consumer: dict[Node | None, dict[str, Rounding]] = defaultdict(dict)
        for point in points:
            by_consumer[point.consumer][point.tensor] = point.rounding
        shared = by_consumer.pop(None, {})

        def get_operand_rounding(node: Node, name: str) -> Rounding | None:
            own = by_consumer[node].get(name)
            if name not in self._producers:
                return own or shared.get(name)
            return None if own is shared.get(name) else own  # Rounding is idempotent.

        nodes = set(filter(None, by_consumer))
        for name in shared:
            nodes.update([self._producers[name]] if name in self._producers else self._consumers[name])
        return {
            node: (tuple(get_operand_rounding(node, x) for x in node.inputs), tuple(map(shared.get, node.outputs)))
            for node in nodes
        }

    def _run(self, sample: Sample, states: dict[Node, NodeState]) -> dict[str, Value]:
        values = sample.values = sample.values or self._constants | sample.feed.values
        previous, sample.states = sample.states, None  # A failure leaves nothing to reuse.
        stale = set(self.nodes if previous is None else self._impure_nodes)
        stale.update(node for node, _ in states.items() ^ (previous or {}).items())
        self._context.state.clear()
        with current_frame.set(Frame(self._context, values=values)):
            for node in filter(stale.__contains__, self.nodes):
                operand_roundings, result_roundings = states.get(node, (_UNROUNDED, _UNROUNDED))
                operands = [self._round_operand(x, values[x], r) for x, r in zip(node.inputs, operand_roundings)]
                results = self._get_executor(node, operands)(operands)
                for name, y, rounding in zip(node.outputs, results, result_roundings):
                    if name:
                        values[name] = round_values(y, rounding) if rounding and is_float_array(y) else y
                        stale.update(self._consumers[name])
        sample.states = states
        return values

    def _round_operand(self, name: str, x: Value, rounding: Rounding | None) -> Value:
        if rounding is None or not is_float_array(x):
            return x
        if x is not self._constants.get(name):
            return round_values(x, rounding)
        if (name, rounding) not in self._rounded_constants:
            self._rounded_constants[name, rounding] = round_values(x, rounding)
        return self._rounded_constants[name, rounding]

    def _get_executor(self, node: Node, operands: Sequence[Value]) -> NodeExecutor:
        """One for each version of the node's weights, since an executor keeps them packed."""
        constants = [x for name, x in zip(node.inputs, operands) if name in self._constants]
        if (key := (node, *map(id, constants))) not in self._executors:
            self._executors[key] = NodeExecutor(node, self.graph, self._context, constants)
        return self._executors[key]


def _describe_value(declared: Tensor, x: Value) -> Tensor:
    if isinstance(x, np.ndarray):
        return replace(declared, dtype=x.dtype, stored_shape=x.shape)
    return replace(declared, dtype=None, container=declared.container or "sequence")
