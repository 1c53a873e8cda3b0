"""`refkern show`: what inputs, outputs and ops does a model have?"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from refkern.ir.graph import Node, Tensor
from refkern.model import Model, load
from refkern.reporting.findings import Finding, NodeRef
from refkern.reporting.formatting import format_number, format_table, pluralize
from refkern.reporting.report import FailOn, Report
from refkern.text import join_names


@dataclass(kw_only=True, eq=False)
class UnsupportedOps(Finding):
    kind = "unsupported-op"
    reasons: dict[Node, str]

    def format_lines(self) -> Iterable[str]:
        ops = dict.fromkeys(f"{node.op} ({reason})" for node, reason in self.reasons.items())
        yield f"refkern cannot run {join_names(ops)}."


@dataclass
class ShowReport(Report):
    model: Model
    list_nodes: bool

    def format_headline(self) -> str:
        graphs = list(self.model.graph.walk())
        weights = sum(x.size for graph in graphs for x in graph.constants.values())
        nested = sum(len(graph.nodes) for graph in graphs[1:])
        ops = pluralize(len(graphs[0].nodes), "op") + (f" and {nested:,} in subgraphs" if nested else "")
        return f"{self.model.label}: {self.model.format.name}, {ops}, {pluralize(weights, 'stored value')}."

    def get_json_fields(self) -> dict[str, Any]:
        graph = self.model.graph
        return {
            "format": self.model.format.name,
            "signatures": list(self.model.file.signatures),
            "inputs": [_describe_tensor(tensor) for tensor in graph.required_inputs],
            "outputs": [_describe_tensor(graph.get_tensor(name)) for name in graph.outputs],
            "op_counts": dict(Counter(node.op for nested in graph.walk() for node in nested.nodes).most_common()),
            "nodes": [NodeRef.from_node(n).to_json() | {"inputs": n.inputs, "outputs": n.outputs} for n in graph.nodes],
        }

    def format_body(self) -> Iterable[str]:
        graph, data = self.model.graph, self.get_json_fields()
        if len(data["signatures"]) > 1:
            yield f"Signatures: {join_names(data['signatures'])}. Pick one with --signature."
        endpoints = [("input", t) for t in graph.required_inputs] + [
            ("output", graph.get_tensor(n)) for n in graph.outputs
        ]
        alias = {name: f" ({key})" for key, name in graph.aliases.items() if key != name}
        described = [
            (role, tensor.name + alias.get(tensor.name, ""), tensor, _format_quantization(tensor))
            for role, tensor in endpoints
        ]
        yield format_table(["", "name", "type", ""], described)
        if self.list_nodes:
            rows = [(n.index, n.op, graph.get_tensor(n.outputs[0]) if n.outputs else "", n.name) for n in graph.nodes]
            yield format_table(["index", "op", "output", "name"], rows)
        else:
            yield format_table(["op", "count"], data["op_counts"].items())


def show(model: Any, *, nodes: bool = False, signature: str | None = None, fail_on: FailOn = "error") -> ShowReport:
    """Describe a model without running it."""
    model = load(model, signature=signature)
    reasons = model.format.find_unsupported_nodes(model.graph)
    finding = UnsupportedOps(severity="warning", nodes=[*map(NodeRef.from_node, reasons)], reasons=reasons)
    return ShowReport([finding] if reasons else [], model, nodes, fail_on=fail_on)


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    q = tensor.quantization
    parameters = {"scale": q.scale, "zero_point": q.zero_point} if q else {}
    return {"name": tensor.name, "dtype": tensor.type_name.removeprefix("q"), "shape": tensor.shape, **parameters}


def _format_quantization(tensor: Tensor) -> str:
    if (q := tensor.quantization) is None:
        return ""
    return (
        f"scale {format_number(q.scale.flat[0])}, zero point {q.zero_point.flat[0]}"
        if q.scale.size == 1
        else "per channel"
    )
