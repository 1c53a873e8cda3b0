"""Measure each float tensor of a run, and record the node executions that read or write NaN or infinity."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from refkern.analysis.nonfinite.wraparound import WraparoundObserver
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame
from refkern.ir.graph import Node, Value, is_float_array
from refkern.reporting.findings import NodeRef
from refkern_kernels._arrays import Array
from refkern_kernels._overflow import monitor_overflows

Element = tuple[int, ...]


@dataclass(eq=False)
class Event:
    """One execution of a node that read or wrote NaN or infinity."""

    executor: NodeExecutor
    operands: list[Value]
    results: list[Value]
    iteration: int | None
    callers: list[Node]  # The enclosing branches and loops, outermost first.
    non_finite_operands: dict[int, NonFiniteArray]  # Those that an op produced, by the array's id.
    non_finite_results: list[NonFiniteArray] = field(default_factory=list)
    subgraph_outputs: list[NonFiniteArray] = field(default_factory=list)  # Of a control flow op.

    @property
    def node(self) -> Node:
        return self.executor.node

    @property
    def ref(self) -> NodeRef:
        return NodeRef.from_node(self.node, self.iteration)

    def __str__(self) -> str:
        if not self.callers:
            return str(self.node)
        iteration = "" if self.iteration is None else f"iteration {self.iteration} of "
        return f"{self.node} in {iteration}{self.callers[-1]}"


@dataclass(eq=False)
class NonFiniteArray:
    """A result that contains NaN or infinity."""

    event: Event
    output_index: int
    array: Array
    consumers: list[Event] = field(default_factory=list)

    def select_from(self, results: list[Value]) -> Array:
        """The corresponding array in the results of another execution of the op."""
        original, result = self.event.results[self.output_index], results[self.output_index]
        if isinstance(original, list) and isinstance(result, list):
            return result[[id(item) for item in original].index(id(self.array))]
        return np.asarray(result)


class NonFiniteObserver:
    """Arrays are immutable once computed, so they are tracked by identity, into and out of subgraphs too."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.non_finite_arrays: dict[int, NonFiniteArray] = {}  # By the array's id.
        self.non_finite_nodes: dict[Node, float] = {}  # NaN or infinity, whichever the node's result contained.
        self.random_nodes: list[Node] = []
        self.integer_observer = WraparoundObserver()
        # The RMS of the finite values, for each execution that produced floats.
        self.magnitudes: dict[Node, list[float]] = defaultdict(list)
        self._subgraph_outputs: dict[Node, list[NonFiniteArray]] = defaultdict(list)  # By running control flow op.

    def monitor_kernels(self) -> AbstractContextManager[None]:
        """Wrap the run in this, so that integer kernels report their overflows."""
        return monitor_overflows(self.integer_observer.log)

    @property
    def max_magnitudes(self) -> dict[Node, float]:
        return {node: max(magnitudes) for node, magnitudes in self.magnitudes.items()}

    def __call__(self, executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        node = executor.node
        self.integer_observer.observe(executor, operands, results, frame)
        if executor.adapter.kind == "random" and node not in self.random_nodes:
            self.random_nodes.append(node)
        non_finite = self._measure_results(node, self._list_float_results(executor, operands, results))
        if not (non_finite or self.non_finite_arrays):
            return
        tracked = self.non_finite_arrays
        untracked = [(index, y) for index, y in non_finite if id(y) not in tracked]
        subgraph_outputs = self._subgraph_outputs.pop(node, [])
        if untracked or (not non_finite and _is_computation(executor, results)):
            sources = {id(x): tracked[id(x)] for x in iter_float_arrays(operands) if id(x) in tracked}
            if untracked or sources:
                event = Event(executor, list(operands), list(results), *_locate_frame(frame), sources)
                event.subgraph_outputs = subgraph_outputs
                event.non_finite_results = [NonFiniteArray(event, index, y) for index, y in untracked]
                self._record_event(event, frame)
        if frame.caller:
            self._subgraph_outputs[frame.caller] += [
                tracked[id(y)] for index, y in non_finite if node.outputs[index] in executor.graph.outputs
            ]

    def _list_float_results(
        self, executor: NodeExecutor, operands: list[Value], results: list[Value]
    ) -> list[tuple[int, Array]]:
        """Each float array that the op produced, new items of sequences included, with its output index."""
        arrays = [(index, y) for index, y in enumerate(results) if is_float_array(y)]
        # An op that only appends to a sequence computes no array, and scanning it every time would be quadratic.
        if executor.adapter.kind == "control" or (not self.non_finite_arrays and list in map(type, operands)):
            return arrays
        for index, items in enumerate(results):
            if isinstance(items, list):
                operand_ids = set(map(id, iter_float_arrays(operands)))
                arrays += [(index, y) for y in items if is_float_array(y) and id(y) not in operand_ids]
        return arrays

    def _measure_results(self, node: Node, arrays: list[tuple[int, Array]]) -> list[tuple[int, Array]]:
        """Record the node's magnitude, and return the items of `arrays` that contain NaN or infinity."""
        measurements = [_compute_finite_rms(y) for _, y in arrays]
        if measurements:
            self.magnitudes[node].append(max(rms for rms, _ in measurements))
        non_finite = [item for item, (_, is_finite) in zip(arrays, measurements) if not is_finite]
        if non_finite:
            self.non_finite_nodes[node] = math.nan if any(np.isnan(y).any() for _, y in non_finite) else math.inf
        return non_finite

    def _record_event(self, event: Event, frame: Frame) -> None:
        if frame.parent and frame.caller:  # A scan passes slices to its body, which are views with other ids.
            caller_ids = [id(frame.parent.values.get(name)) for name in frame.caller.inputs]
            bases = [self.non_finite_arrays[key] for key in caller_ids if key in self.non_finite_arrays]
            for x in iter_float_arrays(event.operands):
                if base := next((base for base in bases if np.may_share_memory(base.array, x)), None):
                    event.non_finite_operands.setdefault(id(x), base)
        for source in (*event.non_finite_operands.values(), *event.subgraph_outputs):
            source.consumers.append(event)
        self.non_finite_arrays |= {id(result.array): result for result in event.non_finite_results}
        self.events.append(event)


def _is_computation(executor: NodeExecutor, results: list[Value]) -> bool:
    """Whether the op did more with its operands than store them or pass them to a subgraph."""
    return executor.adapter.kind != "control" and any(isinstance(y, np.ndarray) for y in results)


def _locate_frame(frame: Frame) -> tuple[int | None, list[Node]]:
    """The innermost loop's iteration, and the callers down to that loop, or all of them outside a loop."""
    path = frame.path[1:]
    loop_depths = [depth for depth, inner in enumerate(path) if inner.iteration is not None]
    if loop_depths:
        path = path[: loop_depths[-1] + 1]
    return path[-1].iteration if path else None, [inner.caller for inner in path if inner.caller]


def _compute_finite_rms(y: Array) -> tuple[float, bool]:
    """The RMS of the finite values, and whether all values are finite."""
    flat = y.ravel("K") if y.dtype.char in "fd" else y.astype(np.float32).ravel("K")
    if (sum_of_squares := float(flat.dot(flat))) < math.inf:
        return math.sqrt(sum_of_squares / max(y.size, 1)), True
    finite = flat[np.isfinite(flat)].astype(float)
    peak = np.abs(finite).max(initial=1)
    return float(peak * np.sqrt(np.sum((finite / peak) ** 2) / max(finite.size, 1))), finite.size == y.size


def iter_float_arrays(values: Iterable[Value]) -> Iterator[Array]:
    """Yield the float arrays among `values`, those in sequences included."""
    for value in values:
        if isinstance(value, list):
            yield from iter_float_arrays(value)
        elif is_float_array(value):
            yield value


def find_first_element(mask: Array) -> Element:
    return tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))
