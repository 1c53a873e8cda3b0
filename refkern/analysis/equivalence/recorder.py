"""Record a run of refkern's interpreter as a trace whose ops can be computed again on other operands.

Quantized and 16-bit ops are recorded as their float equivalents, so a tensor's `value` carries the rounding of the
weights but not that of the activations. That separates what an op computes from what its precision costs.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refkern.analysis.equivalence.constant_cache import ConstantCache
from refkern.analysis.equivalence.layouts import Layout
from refkern.analysis.equivalence.trace import ExecutionTrace, OpRecord, RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import (
    MIN_LARGE_SIZE,
    compute_difference,
    compute_float_lsb,
    decode,
    encode,
    get_real_range,
    is_float_array,
    is_narrow_float,
    to_lsb_units,
)
from refkern.errors import RefkernError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.float_equivalent import Decoder, FloatEquivalent, decode_with_lsb
from refkern.execution.interpreter import Frame
from refkern.ir.graph import Node
from refkern.ir.quantization import Quantization
from refkern.ir.traits import OpCategory
from refkern.model import Model
from refkern_kernels._arrays import Array

type Compute = Callable[[Sequence[RecordedValue]], list[RecordedValue]]
type TensorKey = tuple[str, int]  # A tensor's name, and how many tensors of that name the run had before it.


@dataclass(eq=False, slots=True)
class CutPoint:
    """A converted tensor's accepted match in the source, whose values have replaced its own."""

    source: TensorRecord
    layout: Layout
    own_value: RecordedValue
    error_ratio: float = 0.0  # The difference over its bound.
    is_noisy: bool = False  # Accepted only within the rounding of low-precision weights.
    is_tentative: bool = False  # That rounding could hide that another tensor is the true match.
    is_copy: bool = False  # It has the elements of an operand, and is tentative because that operand is.
    is_forced: bool = False  # Not accepted: it is faulty, and was replaced so that the comparison can go on.


@dataclass(eq=False, slots=True)
class ComputedTensor(TensorRecord):
    stored: RecordedValue = None  # What the interpreter passes on, in the declared type.
    quantization: Quantization | None = None
    lsb: Array | None = None  # The spacing of the low-precision values that `value` was rounded to, if it was.
    occurrence: int = 0
    cut: CutPoint | None = None
    frontier: tuple[TensorRecord, ...] = ()  # The source's tensors at the nearest cut points before it, or at it.
    has_noise: bool = False  # Whether a low-precision constant went into it since those cut points.

    @property
    def key(self) -> TensorKey:
        return self.name, self.occurrence

    @property
    def op(self) -> ComputedOp | None:
        return self.producer if isinstance(self.producer, ComputedOp) else None

    @property
    def operands(self) -> list[ComputedTensor]:
        return [tensor for tensor in self.op.operands if tensor] if self.op else []

    @property
    def is_low_precision(self) -> bool:
        return self.quantization is not None or is_narrow_float(self.stored)


@dataclass(eq=False, slots=True)
class ComputedOp(OpRecord):
    executor: NodeExecutor | None = None
    node: Node | None = None
    # None for an op that cannot be computed again, such as a loop. Its inputs include the results of its subgraphs.
    compute: Compute | None = None
    results: list[ComputedTensor | None] = field(default_factory=list)  # By output position.
    is_quantized: bool = False
    # By operand position: an operand that holds rounded quantized values, not real ones. Its LSB is 1.
    rounded_positions: tuple[int, ...] = ()

    @property
    def operands(self) -> Sequence[ComputedTensor | None]:
        return self.inputs  # type: ignore[return-value]

    @property
    def category(self) -> OpCategory:
        return self.node.category if self.node else OpCategory.OTHER

    @property
    def is_exact(self) -> bool:
        return self.executor is not None and self.executor.adapter.kind == "exact"

    def get_operand_values(self) -> list[RecordedValue]:
        return [tensor.value if tensor else None for tensor in self.inputs]


class Recorder:
    """An observer of the interpreter. Arrays are known by identity, so a tensor is one record in every subgraph."""

    def __init__(self, model: Model, advance: Callable[[], None], cache: ConstantCache) -> None:
        self.model, self.trace, self.cache = model, ExecutionTrace(), cache
        self.has_low_precision = self.has_quantized_activations = False
        self.has_substitutions = False  # Whether the interpreter went on with other values than an op gave.
        self.top_level: dict[str, ComputedTensor] = {}
        self._advance = advance
        self._by_id: dict[int, ComputedTensor] = {}
        self._decoded: dict[tuple[Node, int], tuple[RecordedValue, ComputedTensor]] = {}
        self._constant_ids = {id(x) for graph in model.graph.walk() for x in graph.constants.values()}
        self._name_counts: dict[str, int] = {}
        self._subgraph_results: dict[Node, list[ComputedTensor]] = defaultdict(list)
        self._replay_executors: dict[NodeExecutor, NodeExecutor] = {}
        self._previous_state: dict[Any, Any] = {}

    def run(self, inputs: Mapping[str, RecordedValue]) -> None:
        graph = self.model.graph
        for name, x in inputs.items():
            x = x.view() if isinstance(x, np.ndarray) else x  # One array may be given for two inputs.
            quantization = graph.get_tensor(name).quantization
            tensor = ComputedTensor(name, decode(x, quantization), stored=x, quantization=quantization)
            self.top_level[name] = self._add_tensor(tensor)
            self.visit_input(tensor)
        self._previous_state = dict(self.model.state)
        values = self.model.run({name: self.top_level[name].stored for name in inputs} or None, observer=self._observe)
        for name, y in values.items():
            self.trace.outputs[name] = self.top_level.get(name) or self._add_constant(name, y)

    def visit_input(self, tensor: ComputedTensor) -> None:
        """For subclasses."""

    def visit_operands(self, op: ComputedOp) -> None:
        """For subclasses, which may replace the values of constants before `op` is computed on them."""

    def visit_result(self, tensor: ComputedTensor) -> None:
        """For subclasses, which may replace `tensor.value`. `tensor.stored` is still what the op itself gave."""

    def share_memory(self, tensor: ComputedTensor, equal: Array) -> None:
        """Free the array of a result that is being visited, and use an `equal` one that another trace keeps anyway."""
        x = tensor.stored
        is_result = x is tensor.value and tensor.op is not None and tensor.op.executor is not None
        if is_result and x.size > MIN_LARGE_SIZE and (x.dtype, x.strides) == (equal.dtype, equal.strides):
            self._by_id.pop(id(x), None)
            tensor.value = tensor.stored = equal.view()
            self._by_id[id(tensor.stored)] = tensor

    def build_failed_op(self, node: Node) -> ComputedOp | None:
        """The op of the main graph at which the run has stopped, or None if its operands were never computed."""
        graph = self.model.graph
        inputs: list[ComputedTensor | None] = []
        for name in node.inputs:
            if (data := graph.get_tensor(name).data) is not None and name not in self.top_level:
                self.top_level[name] = self._find_tensor(name, data)
            if name and name not in self.top_level:
                return None
            inputs.append(self.top_level.get(name))
        return self.build_op(NodeExecutor(node, graph, self.model.get_context()), inputs)

    def build_op(
        self, executor: NodeExecutor, inputs: list[ComputedTensor | None], iteration: int | None = None
    ) -> ComputedOp:
        node = executor.node
        op = ComputedOp(
            node.index, node.op, node.name, inputs, node.attributes, node.location, iteration, [], executor, node
        )
        if executor.adapter.kind not in ("control", "random"):
            op.compute = functools.partial(self.compute_node, executor)
        return op

    def get_replay_executor(self, executor: NodeExecutor, attributes: Mapping[str, Any] | None = None) -> NodeExecutor:
        """The node with its own state, and float64 in the place of a 16-bit float type."""
        if attributes is None and executor in self._replay_executors:
            return self._replay_executors[executor]
        context = ExecutionContext(
            executor.context.format, executor.profile, "float64" if self.has_low_precision else "declared"
        )
        context.cache_budget_bytes = 0
        if attributes is not None:
            return NodeExecutor(replace(executor.node, attributes=dict(attributes)), executor.graph, context)
        return self._replay_executors.setdefault(executor, NodeExecutor(executor.node, executor.graph, context))

    def compute_node(
        self, executor: NodeExecutor, operands: Sequence[RecordedValue], attributes: Mapping[str, Any] | None = None
    ) -> list[RecordedValue]:
        replay_executor = self.get_replay_executor(executor, attributes)
        replay_executor.context.state.clear()
        results = replay_executor(operands)
        is_wide = any(is_float_array(x) and x.itemsize == 8 for x in operands)
        if replay_executor.context.precision == "declared" or is_wide:
            return results
        return _narrow_to_float32(results)

    def _observe(
        self, executor: NodeExecutor, operands: list[RecordedValue], results: list[RecordedValue], frame: Frame
    ) -> None:
        node, by_id = executor.node, self._by_id
        if frame.parent is None:
            self._advance()
        if not (executor.is_folded and results and id(results[0]) in by_id):
            self._record(executor, operands, results, frame)
        for name, y in zip(node.outputs, results):
            if (tensor := by_id.get(id(y))) is None:
                continue
            if frame.parent is None:
                self.top_level[name] = tensor
            elif frame.caller and name in executor.graph.outputs:
                self._subgraph_results[frame.caller].append(tensor)

    def _record(
        self, executor: NodeExecutor, operands: list[RecordedValue], results: list[RecordedValue], frame: Frame
    ) -> None:
        node, by_id = executor.node, self._by_id
        inputs = [
            by_id.get(id(x)) or (None if x is None else self._find_tensor(name, x, frame))
            for name, x in zip(node.inputs, operands)
        ]
        is_control = executor.adapter.kind == "control"
        equivalent = executor.context.format.get_float_equivalent(executor, operands, results)
        if len(operands) == len(results) == 1 and results[0] is operands[0] and not (equivalent or executor.is_folded):
            return
        op = self.build_op(executor, inputs, _get_iteration(frame) if frame.parent else None)
        if is_control:
            inputs += self._subgraph_results.pop(node, ())
        elif None in inputs:
            self._add_variables(op, inputs)
        if executor.context.state:
            self._previous_state = dict(executor.context.state)
        quantizations: Mapping[int, Quantization] = {}
        if equivalent:
            quantizations = self._use_float_equivalent(op, inputs, results, equivalent)
        elif self.has_quantized_activations and op.compute and any(x and x.quantization for x in inputs):
            quantizations = self._use_lsb_units(op, results)
        is_input_dependent = op.compute is None
        for tensor in inputs:
            if tensor:
                is_input_dependent |= tensor.is_input_dependent
                tensor.consumers.append(op)
        if is_input_dependent:
            self.visit_operands(op)
        values = self._compute_values(op, results, quantizations, is_input_dependent)
        for position, (name, actual, value) in enumerate(list(zip(node.outputs, results, values))):
            if not name or actual is None or (is_control and id(actual) in by_id):
                op.results.append(None)
                continue
            tensor = ComputedTensor(name, value, op, is_input_dependent, quantization=quantizations.get(position))
            # An op may return an operand, or an array that it has cached.
            is_reused = id(actual) in by_id and isinstance(actual, np.ndarray) and not executor.is_folded
            tensor.stored = actual.view() if is_reused else actual
            tensor.value = tensor.stored if value is actual else value
            results[position] = tensor.stored
            op.results.append(tensor)
            op.outputs.append(self._add_tensor(tensor))
            if op.compute is None and tensor.is_low_precision:
                tensor.lsb = _get_lsb(tensor)
            if not is_input_dependent and any(x and x.lsb is not None for x in inputs):
                propagate = functools.partial(_propagate_lsb, op, position, tensor)
                tensor.lsb = self.cache.memoize(("lsb", node, position), op.get_operand_values(), propagate)
        for position, result in enumerate(op.results if is_input_dependent else ()):
            if result:
                self.visit_result(result)
                results[position] = self._store(result)

    def _compute_values(
        self,
        op: ComputedOp,
        results: list[RecordedValue],
        quantizations: Mapping[int, Quantization],
        is_input_dependent: bool,
    ) -> list[RecordedValue]:
        """The results of `op` on the values of its operands, without rounding to a low-precision type."""
        is_narrow = any(map(is_narrow_float, results))
        self.has_low_precision |= is_narrow
        if not (is_narrow or op.is_quantized or any(x and x.value is not x.stored for x in op.operands)):
            return results
        if op.compute:
            operands = op.get_operand_values()
            compute = functools.partial(op.compute, operands)
            try:
                return compute() if is_input_dependent else self.cache.memoize(("values", op.node), operands, compute)
            except RefkernError, ValueError:  # The op has no float form, so its own rounding is part of its error.
                op.compute = None
        return [decode(y, quantizations.get(position)) for position, y in enumerate(results)]

    def _store(self, tensor: ComputedTensor) -> RecordedValue:
        """Give the interpreter `tensor.value` in the declared type."""
        value, stored = tensor.value, tensor.stored
        if value is stored or not (isinstance(value, np.ndarray) and isinstance(stored, np.ndarray)):
            return stored
        self.has_substitutions = True
        self._by_id.pop(id(stored), None)
        tensor.stored = encode(value, stored.dtype, tensor.quantization).view()
        self._by_id[id(tensor.stored)] = tensor
        if not tensor.is_low_precision and value.dtype == stored.dtype:
            tensor.value = tensor.stored
        return tensor.stored

    def _add_tensor(self, tensor: ComputedTensor) -> ComputedTensor:
        tensor.occurrence = self._name_counts.get(tensor.name, 0)
        self._name_counts[tensor.name] = tensor.occurrence + 1
        if tensor.stored is not None:
            self._by_id[id(tensor.stored)] = tensor
        return self.trace.add_tensor(tensor)

    def _add_constant(self, name: str, x: RecordedValue) -> ComputedTensor:
        tensor = ComputedTensor(name, x, is_input_dependent=False, stored=x)
        if is_narrow_float(x):
            self.has_low_precision = True
            tensor.value, tensor.lsb = self.cache.memoize(
                ("narrow", name), [x], lambda: (decode(x), compute_float_lsb(x))
            )
        return self._add_tensor(tensor)

    def _find_tensor(self, name: str, x: RecordedValue, frame: Frame | None = None) -> ComputedTensor:
        """The record of a constant, or of a value that a control-flow op has made for its subgraph."""
        if tensor := self._by_id.get(id(x)):
            return tensor
        if id(x) in self._constant_ids or not (frame and frame.parent and (caller := frame.caller)):
            return self._add_constant(name, x)
        values = frame.parent.values
        inputs = [self._by_id.get(id(values.get(operand))) for operand in caller.inputs]
        op = ComputedOp(caller.index, caller.op, caller.name, inputs, iteration=_get_iteration(frame), node=caller)
        tensor = self._add_tensor(ComputedTensor(name, decode(x), op, stored=x))
        tensor.lsb = compute_float_lsb(x) if is_narrow_float(x) else None
        op.results.append(tensor)
        op.outputs.append(tensor)
        for operand in filter(None, inputs):
            operand.consumers.append(op)
        self.visit_result(tensor)
        return tensor

    def _add_variables(self, op: ComputedOp, inputs: list[ComputedTensor | None]) -> None:
        """Make the earlier contents of the op's variables explicit operands."""
        assert op.executor
        for position, declared in enumerate(op.executor.inputs):
            if declared.is_variable and (x := self._previous_state.get(declared)) is not None:
                inputs[position] = self._add_constant(declared.name, x.view())

    def _use_float_equivalent(
        self,
        op: ComputedOp,
        inputs: list[ComputedTensor | None],
        results: list[RecordedValue],
        equivalent: FloatEquivalent,
    ) -> Mapping[int, Quantization]:
        self.has_low_precision = op.is_quantized = True
        self.has_quantized_activations |= bool(equivalent.outputs)
        conversions: dict[int, tuple[Quantization | None, Quantization]] = {}
        for position, tensor in enumerate(inputs):
            quantization = equivalent.inputs.get(position)
            if tensor is None:
                continue
            if decoder := equivalent.packed_inputs.get(position):
                inputs[position] = self._decode_constant(op, position, tensor, decoder)
            elif quantization and not (tensor.is_input_dependent or tensor.quantization):
                decoder = functools.partial(_decode_stored, tensor.stored, quantization)
                inputs[position] = self._decode_constant(op, position, tensor, decoder)
            elif quantization and not _is_same_quantization(tensor.quantization, quantization):
                conversions[position] = tensor.quantization, quantization
        op.rounded_positions = tuple(position for position, (written, _) in conversions.items() if written is None)
        # Quantizers remove a ReLU whose effect the range of the quantized type already has.
        rectified = [i for i, q in equivalent.outputs.items() if get_real_range(results[i].dtype, q)[0] == 0]

        def compute(values: Sequence[RecordedValue]) -> list[RecordedValue]:
            reals = list(values)
            for position, (written, read) in conversions.items():
                reals[position] = decode(to_lsb_units(reals[position], written) if written else reals[position], read)
            computed = _narrow_to_float32(equivalent.compute(reals))
            for position in rectified:
                computed[position] = np.asarray(np.maximum(computed[position], 0))
            return computed

        op.compute = compute
        return equivalent.outputs

    def _decode_constant(self, op: ComputedOp, position: int, raw: ComputedTensor, decoder: Decoder) -> ComputedTensor:
        assert op.node
        stored, tensor = self._decoded.get((op.node, position), (None, None))
        if tensor is None or stored is not raw.stored:
            # Any operand but the first may be a scale or a zero point.
            operands = [raw.stored, *(x and x.stored for x in op.operands[1:])]
            value, lsb = self.cache.memoize(("decoded", op.node, position), operands, decoder)
            tensor = self.trace.add_tensor(ComputedTensor(raw.name, value, is_input_dependent=False, lsb=lsb))
            self._decoded[op.node, position] = raw.stored, tensor
        return tensor

    def _use_lsb_units(self, op: ComputedOp, results: list[RecordedValue]) -> dict[int, Quantization]:
        """For an op such as Reshape, which handles quantized values without knowing their scale."""
        assert op.compute
        compute_units = op.compute
        inputs = {position: x.quantization for position, x in enumerate(op.operands) if x and x.quantization}
        first = op.operands[next(iter(inputs))]
        assert first and first.quantization
        outputs = {
            position: first.quantization
            for position, y in enumerate(results)
            if isinstance(y, np.ndarray) and y.dtype == first.stored.dtype and first.quantization.scale.size == 1
        }
        is_common = bool(outputs) and all(_is_same_quantization(q, first.quantization) for q in inputs.values())
        has_other_data = any(
            x and not x.quantization and getattr(x.stored, "dtype", None) == first.stored.dtype for x in op.operands
        )

        def compute(values: Sequence[RecordedValue]) -> list[RecordedValue]:
            units = [to_lsb_units(x, inputs[i]) if i in inputs else x for i, x in enumerate(values)]
            computed = compute_units(units)
            return _narrow_to_float32([decode(y, outputs.get(position)) for position, y in enumerate(computed)])

        op.is_quantized = True
        # Moving real values directly keeps those that are far below one LSB.
        op.compute = compute_units if op.is_exact and is_common and not has_other_data else compute
        return outputs


def _narrow_to_float32(results: Iterable[RecordedValue]) -> list[RecordedValue]:
    return [np.asarray(y, np.float32) if is_float_array(y) or isinstance(y, np.floating) else y for y in results]


def _decode_stored(stored: Array, quantization: Quantization) -> tuple[Array, Array]:
    real, lsb = decode_with_lsb(stored, quantization)
    return real, lsb * compute_float_lsb(stored) if is_narrow_float(stored) else lsb


def _get_iteration(frame: Frame | None) -> int | None:
    while frame and frame.iteration is None:
        frame = frame.parent
    return frame.iteration if frame else None


def _is_same_quantization(a: Quantization | None, b: Quantization) -> bool:
    if a is None or a is b:
        return a is b
    is_same_axis = a.axis == b.axis or a.scale.size == 1
    return is_same_axis and np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point)


def _get_lsb(tensor: ComputedTensor) -> Array:
    if tensor.quantization:
        return _decode_stored(tensor.stored, tensor.quantization)[1]
    return compute_float_lsb(tensor.stored)


def _propagate_lsb(op: ComputedOp, position: int, result: ComputedTensor) -> Array | None:
    """How far a result that depends on constants alone moves when each of them moves by its LSB."""
    if not (op.compute and is_float_array(result.value)):
        return None
    operands = [x and (x.value if x.lsb is None else np.asarray(x.value + x.lsb, np.float32)) for x in op.operands]
    try:
        moved = op.compute(operands)[position]
    except RefkernError:
        return None
    if np.shape(moved) != result.value.shape:
        return None
    return np.nan_to_num(compute_difference(moved, result.value), posinf=0).astype(np.float32)
