"""A graph as the lint rules see it: the producer and consumers of each tensor, and the values of constant ones."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from refkern.errors import RefkernError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Graph, Node
from refkern.ir.traits import OpCategory
from refkern.ir.traversal import find_ancestors, find_consumers
from refkern.model import Model
from refkern.reporting.findings import NodeRef
from refkern_kernels._arrays import Array

MAX_FOLDING_DEPTH = 8
_COPIES = frozenset({OpCategory.IDENTITY, OpCategory.SWITCH})
type Categories = Collection[OpCategory]
type NodeFilter = Categories | Callable[[Node], bool]


class Scope:
    """One graph with its enclosing graphs. It may be malformed in any way, so nothing here assumes that it can run."""

    def __init__(self, model: Model, graph: Graph, parent: Scope | None = None, caller: Node | None = None) -> None:
        self.model, self.graph, self.parent, self.caller = model, graph, parent, caller
        self.producers, self.consumers = graph.producers, find_consumers(graph)

    @functools.cached_property
    def live_nodes(self) -> list[Node]:
        """The nodes that some output depends on."""
        return find_ancestors(self.graph, self.graph.outputs)

    def find_live_nodes(self, *categories: OpCategory) -> list[Node]:
        return [node for node in self.live_nodes if node.category in categories]

    def find_source(self, name: str, through: Categories = _COPIES) -> str:
        """Follow first operands upstream through ops of these categories, and return the tensor at the end."""
        for _ in self.graph.nodes:  # Bounded, because the graph may have a cycle.
            node = self.producers.get(name)
            if node is None or not node.inputs or node.category not in through:
                break
            name = node.inputs[0]
        return name

    def find_producer(self, name: str, through: Categories = _COPIES) -> Node | None:
        return self.producers.get(self.find_source(name, through))

    def get_consumers(self, node: Node) -> list[Node]:
        return [consumer for name in node.outputs for consumer in self.consumers.get(name, ())]

    def fold_constant(self, name: str, max_depth: int = MAX_FOLDING_DEPTH) -> Array | None:
        """The tensor's value, if it is stored or computed from stored values by a chain of at most `max_depth` ops."""
        name = self.find_source(name)
        node, data = self.producers.get(name), self.graph.get_tensor(name).data
        if node is None:
            is_captured = self.caller and name in self.caller.implicit_inputs and name not in self.graph.inputs
            return self.parent.fold_constant(name, max_depth) if data is None and is_captured and self.parent else data
        if not max_depth or node.subgraphs:
            return None
        operands = []
        for operand_name in node.inputs:
            operand = self.fold_constant(operand_name, max_depth - 1) if operand_name else None
            if operand_name and operand is None:
                return None
            operands.append(operand)
        try:
            context = ExecutionContext(self.model.format, self.model.format.get_profile(None))
            executor = NodeExecutor(node, self.graph, context)
            if not executor.is_pure:
                return None
            with np.errstate(all="ignore"):
                value = executor(operands)[node.outputs.index(name)]
        except RefkernError:
            return None
        return value if isinstance(value, np.ndarray) else None

    def fold_operand(self, node: Node, index: int) -> Array | None:
        """The value of operand `index`, if it is present and constant."""
        return self.fold_constant(node.inputs[index]) if any(node.inputs[index : index + 1]) else None

    def walk_upstream(self, names: Iterable[str], through: NodeFilter, max_depth: int) -> Iterator[Node]:
        """Yield the ancestors of these tensors, nearest first. Continue only past the nodes that `through` accepts."""

        def get_producers(name: str) -> list[Node]:
            return [self.producers[name]] if name in self.producers else []

        return _walk_breadth_first(names, get_producers, lambda node: node.inputs, through, max_depth)

    def walk_downstream(self, names: Iterable[str], through: NodeFilter, max_depth: int) -> Iterator[Node]:
        """Like `walk_upstream`, for descendants."""
        return _walk_breadth_first(
            names, lambda name: self.consumers.get(name, []), lambda node: node.outputs, through, max_depth
        )


def _walk_breadth_first(
    names: Iterable[str],
    get_nodes: Callable[[str], list[Node]],
    get_next_names: Callable[[Node], Iterable[str]],
    through: NodeFilter,
    max_depth: int,
) -> Iterator[Node]:
    visited: set[Node] = set()
    for _ in range(max_depth):
        frontier = list(dict.fromkeys(node for name in names for node in get_nodes(name) if node not in visited))
        if not frontier:
            return
        visited.update(frontier)
        yield from frontier
        accepted = [node for node in frontier if (through(node) if callable(through) else node.category in through)]
        names = [name for node in accepted for name in get_next_names(node) if name]


def build_scopes(model: Model) -> list[Scope]:
    """One scope per graph, the main graph first."""
    scopes, visited = [Scope(model, model.graph)], {model.graph}
    for scope in scopes:
        for node in scope.graph.nodes:
            scopes += [Scope(model, graph, scope, node) for graph in node.subgraphs if graph not in visited]
            visited.update(node.subgraphs)
    return scopes


def build_refs(nodes: Iterable[Node]) -> list[NodeRef]:
    """One reference per distinct node."""
    return [NodeRef.from_node(node) for node in dict.fromkeys(nodes)]
