"""Inputs and constants that overflow or underflow float16 before any op has run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.nonfinite.findings import OverflowFinding
from refkern.inputs.binding import Feed
from refkern.ir.graph import Graph, Node, is_float_array
from refkern.ir.traits import CLAMPING, WEIGHTED, OpCategory
from refkern.ir.traversal import find_consumers
from refkern.reporting.findings import Finding, NodeRef, Severity
from refkern.reporting.formatting import format_number, shorten_name

FLOAT16_MAX = float(np.finfo(np.float16).max)
MAX_EPSILON_DISTANCE = 3  # In ops, as in x / expand(sqrt(variance + epsilon)).
_SINGULAR_AT_ZERO = {OpCategory.DIVIDE, OpCategory.ROOT, OpCategory.LOGARITHM, OpCategory.POWER}
# For these, infinity is equivalent to any large number.
_INFINITY_ALLOWED = CLAMPING | {OpCategory.COMPARE, OpCategory.SHAPE}


@dataclass(kw_only=True, eq=False)
class OperandOverflow(OverflowFinding):
    tensor: str
    is_input: bool
    value: float
    consumer: Node

    def format_lines(self) -> Iterable[str]:
        yield (
            f"The {'input' if self.is_input else 'weight'} '{shorten_name(self.tensor)}' contains "
            f"{format_number(self.value)}, which exceeds the float16 maximum, {FLOAT16_MAX:g}, "
            f"so {self.consumer} reads infinity."
        )
        yield "Scale the values down, or keep in float32 the ops that `refkern tune --precision float16` finds."

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor}


@dataclass(kw_only=True, eq=False)
class EpsilonUnderflow(Finding):
    kind = "underflow"
    severity: Severity = "warning"
    tensor: str
    value: float
    consumer: Node

    def format_lines(self) -> Iterable[str]:
        value = format_number(self.value)
        yield f"The epsilon '{shorten_name(self.tensor)}' of {self.consumer} is {value}, which is 0 in float16."
        yield "Raise it to 1e-4 or more, or keep in float32 the ops that `refkern tune --precision float16` finds."

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor}


def find_out_of_range_operands(main_graph: Graph, feed: Feed) -> Iterator[Finding]:
    """A large negative value is a mask, and is not reported, unless it is an operand of a layer or a division."""
    for graph in main_graph.walk():
        inputs = feed.values if graph is main_graph else {}
        for name, nodes in find_consumers(graph).items():
            x = inputs.get(name, graph.get_tensor(name).data)
            consumers = [node for node in nodes if node.category not in _INFINITY_ALLOWED]
            if not consumers or not isinstance(x, np.ndarray) or x.dtype != np.float32:
                continue
            is_factor = any(node.category in WEIGHTED | {OpCategory.DIVIDE} for node in consumers)
            out_of_range = x[((np.abs(x) if is_factor else x) > FLOAT16_MAX) & np.isfinite(x)]
            if out_of_range.size:
                yield OperandOverflow(
                    nodes=[NodeRef.from_node(node) for node in consumers],
                    tensor=name,
                    is_input=name in inputs,
                    value=float(out_of_range[0]),
                    consumer=consumers[0],
                )


def find_underflowed_epsilons(graph: Graph, findings: list[Finding]) -> Iterator[Finding]:
    """Constants that should keep a reported op's operand away from 0, but are themselves 0 in float16."""
    reported = {node.index for x in findings if not isinstance(x, OverflowFinding) for node in x.nodes}
    producers = graph.producers
    nodes = [node for node in graph.nodes if node.index in reported and node.category in _SINGULAR_AT_ZERO]
    for _ in range(MAX_EPSILON_DISTANCE):
        predecessors = [producers[name] for node in nodes for name in node.inputs if name in producers]
        nodes = list(dict.fromkeys(nodes + predecessors))
    for node in nodes:
        for name in node.inputs if node.category in CLAMPING | {OpCategory.ADD} else ():
            x = producers[name].attributes.get("value") if name in producers else graph.get_tensor(name).data
            if is_float_array(x) and x.size == 1 and x.item() > 0 and not x.astype(np.float16).any():
                yield EpsilonUnderflow(nodes=[NodeRef.from_node(node)], tensor=name, value=x.item(), consumer=node)
