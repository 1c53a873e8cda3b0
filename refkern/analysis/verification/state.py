"""The state of a model with variables, which each invocation takes over from the one before."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refkern.analysis.verification.graph_verifier import GraphVerifier
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Graph, Node, Tensor, Value
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array

# A kernel that fails to store its state is off by the state itself. Smaller errors show in the op's outputs.
_MAX_STATE_ERROR = 0.25
_MIN_STATE_ERROR_LSB = 2


@dataclass
class CarriedState:
    """It follows the runtime's own values, so that rounding does not accumulate from step to step."""

    resources: dict[Any, Any] = field(default_factory=dict)  # The reference's, assigned from captured operands.
    variables: dict[str, Value] = field(default_factory=dict)  # The tensors that a recurrent op updates in place.

    def update_variables(self, verifier: GraphVerifier) -> None:
        """Take each variable from the runtime, or from the reference if the runtime lost it or did not return it."""
        for node in verifier.graph.nodes:
            if not any(verifier.graph.get_tensor(name).is_variable for name in node.inputs):
                continue
            with contextlib.suppress(RefkernError, KeyError):  # An operand may be missing.
                for tensor, expected in _compute_next_state(verifier, node).items():
                    actual = verifier.captured.get(tensor.name)
                    self.variables[tensor.name] = actual if _is_same_state(expected, actual) else expected


def uses_state(graph: Graph, node: Node) -> bool:
    nested = [(node, graph), *((x, inner) for body in node.subgraphs for inner in body.walk() for x in inner.nodes)]
    return any(
        other.category is OpCategory.VARIABLE or any(scope.get_tensor(name).is_variable for name in other.inputs)
        for other, scope in nested
    )


def has_state(graph: Graph) -> bool:
    return any(uses_state(graph, node) for node in graph.nodes)


def find_carried_reads(graph: Graph) -> list[Node]:
    """The nodes that read a variable before this invocation assigns it."""
    assigned, reads = set(), []
    for node in graph.nodes:
        if node.category is OpCategory.VARIABLE and not node.outputs:
            assigned.add(node.inputs[0])
        elif node.category is OpCategory.VARIABLE and node.inputs[0] not in assigned:
            reads.append(node)
    return reads


def _compute_next_state(verifier: GraphVerifier, node: Node) -> dict[Tensor, Array]:
    executor = NodeExecutor(node, verifier.graph, verifier.policy.create_context())
    operands, actual = verifier.get_operands(node), verifier.get_actual_outputs(node)
    if executor.adapter.kind == "quantized":
        executor(operands)
    else:  # This restarts each time step from the actual outputs, so a long sequence does not drift.
        executor.compute_bounds(operands, verifier.policy.get_arithmetic(operands), actual)
    return executor.context.state


def _is_same_state(expected: Array, actual: Value) -> bool:
    if not isinstance(actual, np.ndarray) or actual.size != expected.size:
        return False
    minimum = _MIN_STATE_ERROR_LSB if expected.dtype.kind in "iu" else 0
    expected, actual = expected.astype(float).ravel(), actual.astype(float).ravel()
    tolerance = max(_MAX_STATE_ERROR * np.abs(expected).max(initial=0), minimum)
    return bool(np.abs(actual - expected).max(initial=0) <= tolerance)
