"""Valid TensorFlow graphs that the TFLite converter rejects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import quote_names, summarize_nodes
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node
from refkern.ir.traversal import find_ancestors
from refkern.reporting.findings import Finding, Severity


@dataclass(kw_only=True, eq=False)
class DynamicBatchRnn(Finding):
    kind = "dynamic-batch-rnn"
    severity: Severity = "warning"
    inputs: list[str]

    def format_lines(self) -> Iterable[str]:
        yield (
            f"A recurrent layer (LSTM, GRU or RNN) has a dynamic batch size, from {quote_names(self.inputs)}: "
            f"{summarize_nodes(self.nodes)}."
        )
        yield "The model is valid, but TFLiteConverter rejects it: TensorListReserve requires a static element_shape."
        yield "For TFLite, export with a static batch size, as in keras.Input(shape, batch_size=1)."

    def get_json_fields(self) -> dict[str, Any]:
        return {"inputs": self.inputs}


def find_dynamic_batch_loops(scope: Scope) -> Iterator[Finding]:
    """The converter lowers the tensor list of an RNN's outputs to one tensor, which needs a static element shape."""
    nodes: list[Node] = []
    input_names: list[str] = []
    for reserve in (node for node in scope.live_nodes if node.op == op_names.TENSOR_LIST_RESERVE):
        element_shape = scope.fold_operand(reserve, 0)
        if element_shape is None or element_shape.shape[:1] in ((), (0,)) or element_shape.flat[0] != -1:
            continue
        loops = [node for node in scope.get_consumers(reserve) if node.subgraphs]
        if names := [name for loop in loops for name in _find_dynamic_batch_inputs(scope, loop)]:
            nodes.append(reserve)
            input_names += names
    if nodes:
        yield DynamicBatchRnn(nodes=build_refs(nodes), inputs=list(dict.fromkeys(input_names)))


def _find_dynamic_batch_inputs(scope: Scope, node: Node) -> list[str]:
    """Return the model's inputs that `node` depends on and whose axis 0 has no static size."""
    if scope.parent and scope.caller:
        return _find_dynamic_batch_inputs(scope.parent, scope.caller)
    operands = {name for ancestor in find_ancestors(scope.graph, node.outputs) for name in ancestor.dependencies}
    inputs = (tensor for tensor in scope.graph.required_inputs if tensor.name in operands)
    return [tensor.name for tensor in inputs if tensor.shape and not isinstance(tensor.shape[0], int)]
