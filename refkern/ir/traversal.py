"""Queries about the connectivity of a graph's nodes."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable

from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Node


def find_consumers(graph: Graph) -> dict[str, list[Node]]:
    consumers = defaultdict(list)
    for node in graph.nodes:
        for name in dict.fromkeys(node.dependencies):
            consumers[name].append(node)
    return consumers


def find_free_tensors(graph: Graph) -> list[str]:
    """Tensors that the graph reads but does not define. A subgraph may find them in the enclosing graphs."""
    stored = (name for name, tensor in graph.tensors.items() if tensor.data is not None or tensor.is_variable)
    defined = {*graph.inputs, *stored, *graph.producers}
    referenced = [*(name for node in graph.nodes for name in node.dependencies), *graph.outputs]
    return [name for name in dict.fromkeys(referenced) if name not in defined]


def find_ancestors(graph: Graph, names: Iterable[str], *, stop_at: Collection[str] = ()) -> list[Node]:
    """The nodes needed to compute these tensors, in the graph's order."""
    producers, pending, needed = graph.producers, list(names), set()
    while pending:
        name = pending.pop()
        if name in producers and name not in stop_at and producers[name] not in needed:
            needed.add(producers[name])
            pending += producers[name].dependencies
    return [node for node in graph.nodes if node in needed]


def sort_topologically(graph: Graph) -> list[Node]:
    """The file's order, changed only where a node precedes one of its producers."""
    producers, consumers, indices = graph.producers, find_consumers(graph), {n: i for i, n in enumerate(graph.nodes)}
    pending = {node: {name for name in node.dependencies if name in producers} for node in graph.nodes}
    ready, order = [indices[node] for node, names in pending.items() if not names], []
    while ready:
        order.append(node := graph.nodes[heapq.heappop(ready)])
        for name in node.outputs:
            for consumer in consumers.pop(name, ()):
                pending[consumer].remove(name)
                if not pending[consumer]:
                    heapq.heappush(ready, indices[consumer])
    if blocked := next((node for node, names in pending.items() if names), None):
        raise RefkernError(f"The graph has a cycle, so {blocked} can never run. `refkern lint` shows it.")
    return order


def select_nodes(graph: Graph, spec: str | int) -> list[Node]:
    """The nodes that a user means by an index, a range such as 3..7, a name or an op type."""
    first, dots, last = (spec := str(spec)).partition("..")
    if first.isdecimal() and (last.isdecimal() or not dots):
        selected = [node for node in graph.nodes if int(first) <= node.index <= int(last or first)]
    else:
        named = [node for node in graph.nodes if node.name == spec or spec in node.outputs]
        selected = named or [node for node in graph.nodes if node.op.lower() == spec.lower()]
    if not selected:
        raise RefkernError(
            f"No op matches '{spec}'. Give an index, a range such as 3..7, a name or a type; "
            f"`refkern show --nodes` lists all {len(graph.nodes)}."
        )
    return selected
