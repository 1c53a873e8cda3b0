"""Faults in how the nodes of a graph are connected."""

import graphlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import format_node, quote_names
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node
from refkern.ir.traversal import find_free_tensors
from refkern.reporting.findings import Finding
from refkern.reporting.formatting import pluralize


@dataclass(kw_only=True, eq=False)
class _BrokenGraph(Finding):
    broken_outputs: list[str]
    working_outputs: list[str]

    def format_outputs(self) -> str:
        broken, working = quote_names(self.broken_outputs), quote_names(self.working_outputs)
        return f"Broken outputs: {broken}. Outputs that still work: {working}."

    def get_json_fields(self) -> dict[str, Any]:
        return {"broken_outputs": self.broken_outputs, "working_outputs": self.working_outputs}


@dataclass(kw_only=True, eq=False)
class MissingTensor(_BrokenGraph):
    """`nodes` are the consumers of the tensor."""

    kind = "missing-tensor"
    tensor: str

    def format_lines(self) -> Iterable[str]:
        if self.nodes:
            yield f"Tensor '{self.tensor}' has no producer, but is an operand of {pluralize(len(self.nodes), 'op')}."
            yield f"Consumers: {', '.join(map(format_node, self.nodes))}."
        else:
            yield f"Tensor '{self.tensor}' has no producer, but is a graph output."
        yield self.format_outputs()
        if self.working_outputs:
            yield f"If inference needs only {quote_names(self.working_outputs)}, export again with no other output."
        yield (
            f"{'Otherwise export' if self.working_outputs else 'Export'} again from the original model, "
            "and look for a pass that removed or renamed the producer."
        )

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor} | super().get_json_fields()


@dataclass(kw_only=True, eq=False)
class Cycle(_BrokenGraph):
    kind = "cycle"

    def format_lines(self) -> Iterable[str]:
        yield f"The graph has a cycle of {pluralize(len(self.nodes), 'op')}, so none of them can run."
        yield " -> ".join(map(format_node, [*self.nodes, self.nodes[0]]))
        yield self.format_outputs()
        yield "Look for an edit that gave two tensors one name. Express recurrence with a loop op or a state input."


@dataclass(kw_only=True, eq=False)
class RepeatedTensor(Finding):
    kind = "repeated-tensor"
    tensor: str

    def format_lines(self) -> Iterable[str]:
        yield f"Tensor '{self.tensor}' is produced more than once, so its value is ambiguous."
        yield f"Producers: {', '.join(map(format_node, self.nodes))}. Give each output a unique name."

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor}


def find_missing_tensors(scope: Scope) -> Iterator[Finding]:
    for name in find_free_tensors(scope.graph):
        if scope.caller and name in scope.caller.implicit_inputs:
            continue  # The enclosing graph's scope reports it.
        consumers = build_refs(_find_nested_consumers(scope.graph.nodes, name))
        broken, working = _partition_outputs(scope, [name])
        yield MissingTensor(nodes=consumers, tensor=name, broken_outputs=broken, working_outputs=working)


def _find_nested_consumers(nodes: list[Node], name: str) -> list[Node]:
    """The consumers of a tensor. Those inside a subgraph precede the control flow op that contains them."""
    consumers = []
    for node in nodes:
        if name in node.implicit_inputs:
            consumers += [inner for graph in node.subgraphs for inner in _find_nested_consumers(graph.nodes, name)]
        if name in node.dependencies:
            consumers.append(node)
    return consumers


def _partition_outputs(scope: Scope, names: list[str]) -> tuple[list[str], list[str]]:
    """The model's outputs that depend on `names`, and those that depend neither on them nor on a missing tensor."""
    if scope.parent and scope.caller:
        return _partition_outputs(scope.parent, list(scope.caller.outputs))

    def find_dependents(sources: list[str]) -> set[str]:
        nodes = scope.walk_downstream(sources, lambda node: True, len(scope.graph.nodes))
        return {*sources, *(name for node in nodes for name in node.outputs)}

    affected = find_dependents(names)
    uncomputable = find_dependents([*names, *find_free_tensors(scope.graph)])
    outputs = scope.graph.outputs
    return [name for name in outputs if name in affected], [name for name in outputs if name not in uncomputable]


def find_cycles(scope: Scope) -> Iterator[Finding]:
    # A TensorFlow 1 loop is a cycle by design, closed by NextIteration.
    producers = {name: node for name, node in scope.producers.items() if node.op not in op_names.NEXT_ITERATION}
    predecessors = {
        node: [producers[name] for name in node.dependencies if name in producers] for node in scope.graph.nodes
    }
    try:
        graphlib.TopologicalSorter(predecessors).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        broken, working = _partition_outputs(scope, list(cycle[0].outputs))
        yield Cycle(nodes=build_refs(cycle), broken_outputs=broken, working_outputs=working)


def find_repeated_tensors(scope: Scope) -> Iterator[Finding]:
    producers = defaultdict(list)
    for node in scope.graph.nodes:
        for name in filter(None, node.outputs):
            producers[name].append(node)
    for name, nodes in producers.items():
        if len(nodes) > 1 and not scope.graph.get_tensor(name).is_variable:
            yield RepeatedTensor(nodes=build_refs(nodes), tensor=name)
