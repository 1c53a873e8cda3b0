"""The record of one execution of a model, in the same form whichever framework ran it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from refkern.ir.graph import Graph, Value
from refkern.ir.source_location import SourceLocation
from refkern.reporting.findings import NodeRef

# A `Value`, which is nearly always an array. A type checker cannot narrow a record's field across calls, so code that
# may meet a sequence, a map or None tests for an array first.
type RecordedValue = Any


@dataclass(eq=False, slots=True)
class TensorRecord:
    """One value: an input, a constant, or one result of one execution of an op."""

    name: str
    value: RecordedValue  # Real numbers if the tensor is quantized.
    producer: OpRecord | None = None
    is_input_dependent: bool = True
    # For a constant computed in float64: the absolute error of computing it in its declared type, as a converter does.
    folding_error: float = 0.0
    index: int = -1  # In `ExecutionTrace.tensors`.
    consumers: list[OpRecord] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class OpRecord:
    """One execution of one op."""

    index: int  # In the model, so every iteration of a loop has the same.
    op: str
    name: str
    inputs: Sequence[TensorRecord | None]  # None for an omitted operand.
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Scalar arguments too.
    location: SourceLocation | None = None
    iteration: int | None = None
    outputs: list[TensorRecord] = field(default_factory=list)

    @property
    def ref(self) -> NodeRef:
        return NodeRef(self.index, self.op, self.name, self.iteration, location=self.location)


@dataclass(eq=False)
class ExecutionTrace:
    tensors: list[TensorRecord] = field(default_factory=list)  # Each after those that it was computed from.
    # Empty if the source does not say which tensors are outputs. Any tensor may then be one.
    outputs: dict[str, TensorRecord] = field(default_factory=dict)

    def add_tensor[T: TensorRecord](self, tensor: T) -> T:
        """Append an input, a constant, or a tensor whose producer is unknown."""
        tensor.index = len(self.tensors)
        self.tensors.append(tensor)
        return tensor

    def add_op(self, op: OpRecord, results: Mapping[str, Value]) -> list[TensorRecord]:
        """Append the results of `op`, by tensor name, and link them to its inputs."""
        inputs = [tensor for tensor in dict.fromkeys(op.inputs) if tensor]
        for tensor in inputs:
            tensor.consumers.append(op)
        is_input_dependent = any(tensor.is_input_dependent for tensor in inputs)
        op.outputs = [self.add_tensor(TensorRecord(name, y, op, is_input_dependent)) for name, y in results.items()]
        return op.outputs


class Source(Protocol):
    """The model that a conversion is compared with."""

    @property
    def graph(self) -> Graph:
        """Its inputs with their types and shapes, and the names of its outputs. It needs no nodes."""

    def record(self, inputs: Mapping[str, Value], advance: Callable[[], None]) -> ExecutionTrace:
        """Run on `inputs`, keyed by `graph.inputs`, and call `advance` after each node of `graph`."""
