"""Verify every node of a graph from the captured tensors, whether those are all of its tensors or some."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult, combine_results, select_worst
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.node_verifier import NOT_CAPTURED, verify_node
from refkern.analysis.verification.region_verifier import verify_tensors
from refkern.errors import NodeError, RefkernError, UnsupportedError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import build_subgraph, find_constant_nodes
from refkern.ir.traits import OpCategory
from refkern.ir.traversal import find_ancestors, find_consumers
from refkern.text import escape_line


def verify_graph(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    captured: Mapping[str, Value],
    advance: Callable[[], None] = lambda: None,
    state: dict[Any, Any] | None = None,
) -> GraphVerifier:
    """Verify all nodes. `advance` is called after each. `state` is what earlier invocations stored, and is updated."""
    verifier = GraphVerifier(policy, graph, feed, captured, state)
    verifier.verify_nodes(advance)
    return verifier


class GraphVerifier:
    """A node whose operands and outputs were captured is verified in isolation; the others with propagated error."""

    def __init__(
        self,
        policy: TolerancePolicy,
        graph: Graph,
        feed: Mapping[str, Value],
        captured: Mapping[str, Value],
        state: dict[Any, Any] | None = None,
    ) -> None:
        self.policy, self.graph, self.feed = policy, graph, feed
        self.captured: Mapping[str, Value] = _drop_filled_empty_constants(graph, captured)
        # An operand is a variable's value before the invocation, which is None for the initial one.
        variables = {name: feed.get(name) for name, tensor in graph.tensors.items() if tensor.is_variable}
        self.values: dict[str, Value] = {"": None, **graph.constants, **feed, **self.captured, **variables}
        self.results: dict[Node, VerificationResult] = {}
        # For each node verified with propagated error: the uncaptured nodes before it, which share its verdict.
        self.covered_nodes: dict[Node, list[Node]] = {}
        self.uncomputable_nodes: list[Node] = []  # The reference cannot compute their outputs.
        self._unsupported = policy.format.find_unsupported_nodes(graph)
        self._used_tensors = {*find_consumers(graph), *graph.outputs}
        self._deferred_nodes: list[Node] = []  # Those that cannot be verified in isolation.
        self._sequence_producers: set[Node] = set()  # A sequence is correct if the tensors taken from it are.
        self._state = {} if state is None else state
        self._initial_state = dict(self._state)

    def verify_again(self) -> GraphVerifier:
        """Repeat the verification from the same state, after the policy has changed."""
        self._state.clear()
        self._state.update(self._initial_state)
        return verify_graph(self.policy, self.graph, self.feed, self.captured, state=self._state)

    def verify_nodes(self, advance: Callable[[], None]) -> None:
        constant_nodes, is_first_invocation = set(find_constant_nodes(self.graph)), not self._state
        for node in self.graph.nodes:
            try:
                if result := self._verify_in_isolation(node, node in constant_nodes):
                    self.results[node] = result
                else:
                    self._deferred_nodes.append(node)
            except RefkernError as error:
                reason = escape_line(error.reason) if isinstance(error, NodeError) else str(error)
                self.results[node] = VerificationResult("unchecked", reason.rstrip("."))
                self.uncomputable_nodes.append(node)
            advance()
        self._verify_deferred_nodes()
        if not is_first_invocation or not any(node.category is OpCategory.VARIABLE for node in self.graph.nodes):
            self._verify_state_nodes()

    def get_operands(self, node: Node) -> list[Value]:
        return [self.values[name] for name in node.inputs]

    def get_actual_outputs(self, node: Node) -> list[Value]:
        return [self.captured.get(name) for name in node.outputs]

    def compute_magnitude(self, node: Node) -> float | None:
        """The largest absolute value of the node's first output, dequantized."""
        y = self.captured.get(node.outputs[0]) if node.outputs else None
        if not isinstance(y, np.ndarray) or y.dtype.kind not in "fiu" or not y.size:
            return None
        quantization = self.graph.get_tensor(node.outputs[0]).quantization
        if y.dtype.kind != "f" and not quantization:
            return None  # Shapes and indices are no signal.
        extremes = np.array([y.min(), y.max()])
        if quantization and quantization.scale.size == 1:
            extremes = quantization.dequantize(extremes)
        return float(np.abs(extremes.astype(float)).max())

    def _verify_in_isolation(self, node: Node, is_constant: bool) -> VerificationResult | None:
        """None if the node has to be verified together with others."""
        self._require_computable(node)
        kind = self.policy.format.get_adapter(node, self.graph).kind
        if kind == "control" or not all(name in self.values for name in node.inputs):
            return None
        missing = [name for name in node.outputs if name not in self.captured]
        if len(missing) < len(node.outputs) and self._used_tensors.isdisjoint(missing):
            result = verify_node(self.policy, self.graph, node, self.get_operands(node), self.get_actual_outputs(node))
            return (result.is_wrong and self._verify_on_expected_operands(node)) or result
        if not is_constant and kind != "exact":
            return None
        outputs = self._compute_outputs(node)
        if not any(isinstance(y, np.ndarray) for y in outputs):
            self._sequence_producers.add(node)
        elif is_constant:
            self.values |= zip(node.outputs, outputs)
            return VerificationResult("unchecked", f"{NOT_CAPTURED}; its consumers are verified on the expected value")
        return None

    def _require_computable(self, node: Node) -> None:
        inner = [(other, graph) for subgraph in node.subgraphs for graph in subgraph.walk() for other in graph.nodes]
        nested = [(node, self.graph), *inner]
        for other, _ in nested:
            if other in self._unsupported:
                raise UnsupportedError(("" if other is node else f"{other} inside it: ") + self._unsupported[other])
        if any(self.policy.format.get_adapter(other, graph).kind == "random" for other, graph in nested):
            raise RefkernError("it generates random numbers; later ops are verified on the runtime's")

    def _compute_outputs(self, node: Node) -> list[Value]:
        return NodeExecutor(node, self.graph, self.policy.create_context())(self.get_operands(node))

    def _verify_on_expected_operands(self, node: Node) -> VerificationResult | None:
        """A wrong tensor may have been overwritten only after `node` read it, in which case `node` is correct."""
        expected: dict[str, Value] = {}
        with contextlib.suppress(RefkernError):
            for producer, result in self.results.items():
                if result.is_wrong and set(producer.outputs) & set(node.dependencies):
                    expected |= zip(producer.outputs, self._compute_outputs(producer))
            if expected:
                operands = [expected.get(name, x) for name, x in zip(node.inputs, self.get_operands(node))]
                result = verify_node(self.policy, self.graph, node, operands, self.get_actual_outputs(node))
                return result if result.is_verified else None
        return None

    def _verify_deferred_nodes(self) -> None:
        """Verify loops, state, and chains of nodes of which only the last output was captured."""
        nodes = self._find_runnable_nodes()
        subgraph, feed = build_subgraph(self.graph, nodes, (), self.values)
        feed |= {name: x for name, x in self.feed.items() if self.graph.get_tensor(name).is_variable}
        actual = {name: self.captured[name] for name in subgraph.producers if name in self.captured}
        has_switch = any(node.category is OpCategory.SWITCH for node in nodes)
        reason = "it lies in a branch that was not taken, or inside a loop" if has_switch else NOT_CAPTURED
        try:
            by_tensor = (
                verify_tensors(self.policy, subgraph, feed, actual, self._state, whole_graph=self.graph)
                if actual
                else {}
            )
        except RefkernError as error:
            by_tensor, reason = {}, str(error)
        for node in nodes:
            if not any(name in by_tensor for name in node.outputs):
                continue
            result = combine_results([by_tensor.get(name, VerificationResult("exact")) for name in node.outputs])
            ancestors = find_ancestors(subgraph, node.dependencies, stop_at=actual)
            self.covered_nodes[node] = [other for other in ancestors if other.dependencies]
            if result.verdict == "rounding":
                result = replace(result, reason=result.reason or "rounding that accumulates over several ops")
            self.results[node] = select_worst([self.results.get(node, result), result])
        self._mark_uncaptured_nodes(reason)

    def _verify_state_nodes(self) -> None:
        """A node with no output, or only a handle, is correct if those that read what it stored are."""
        nodes = [node for node in self._deferred_nodes if not any(is_capturable(self.graph, y) for y in node.outputs)]
        are_readers_verified = self.covered_nodes and all(self.results[x].is_verified for x in self.covered_nodes)
        if are_readers_verified and any(not node.outputs for node in nodes):
            self.results |= {node: VerificationResult("exact") for node in nodes}

    def _mark_uncaptured_nodes(self, reason: str) -> None:
        covering_nodes = {other: node for node, covered in self.covered_nodes.items() for other in covered}
        for node in self._deferred_nodes:
            covering = covering_nodes.get(node)
            if covering and node in self._sequence_producers and self.results[covering].is_verified:
                self.results[node] = VerificationResult("exact")
            covered_by = covering.index if covering else None
            self.results.setdefault(node, VerificationResult("unchecked", reason, covered_by=covered_by))

    def _find_runnable_nodes(self) -> list[Node]:
        """The deferred nodes, except those that need a value which neither the reference nor the capture has."""
        nodes = self._deferred_nodes
        while True:
            available = {*self.values, *(name for node in nodes for name in node.outputs)}
            runnable = [node for node in nodes if available.issuperset(node.dependencies)]
            if len(runnable) == len(nodes):
                return nodes
            nodes = runnable


def is_capturable(graph: Graph, name: str) -> bool:
    """False for resource handles and variants, which a file's tensor table declares without a dtype."""
    tensor = graph.get_tensor(name)
    return bool(name) and (tensor.dtype is not None or tensor.index is None)


def _drop_filled_empty_constants(graph: Graph, captured: Mapping[str, Value]) -> dict[str, Value]:
    """OpenVINO returns an empty constant, which exporters write for an omitted input, as one number."""
    sources = (node for node in graph.nodes if not node.inputs)
    empty = {node.outputs[0] for node in sources if np.size(node.attributes.get("value", 0)) == 0}
    return {name: y for name, y in captured.items() if name not in empty or not np.asarray(y).size}
