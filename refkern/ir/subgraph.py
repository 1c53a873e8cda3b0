"""Extract nodes of a graph as a graph of their own."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from refkern.ir.graph import Graph, Node, Tensor, Value
from refkern.ir.traits import OpCategory
from refkern.ir.traversal import find_ancestors, find_free_tensors


def find_constant_nodes(graph: Graph) -> list[Node]:
    """The nodes that depend on no input, such as those that dequantize weights."""
    constants, constant_nodes = set(graph.constants), []
    for node in graph.nodes:
        if (node.traits.kinds or node.dependencies) and node.traits.is_pure and constants.issuperset(node.dependencies):
            constants.update(node.outputs)
            constant_nodes.append(node)
    return constant_nodes


def find_initialization_nodes(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """Earlier nodes without outputs. They initialize state, which no edge of the graph shows."""
    last = max(node.index for node in nodes)
    return [node for node in graph.nodes if not node.outputs and node.index < last]


def extract_subgraph(
    graph: Graph, nodes: Collection[Node], values: Mapping[str, Value]
) -> tuple[Graph, dict[str, Value]]:
    """The nodes, with the producers of their weights, handles and sequences, and its feed taken from `values`.

    Its outputs are the tensors that the rest of the graph consumes, or that nothing consumes.
    """
    included = set(nodes)
    if any("control" in node.traits.kinds for node in nodes):
        included.update(find_initialization_nodes(graph, nodes))
    weights = {name for node in find_constant_nodes(graph) for name in node.outputs}
    feedable = {name for name, value in values.items() if isinstance(value, np.ndarray)} - weights
    included.update(find_ancestors(graph, [name for node in included for name in node.dependencies], stop_at=feedable))
    consumed_inside = {name for node in included for name in node.dependencies}
    consumed_outside = {
        *graph.outputs,
        *(name for node in graph.nodes if node not in included for name in node.dependencies),
    }
    outputs = [
        name
        for node in graph.nodes
        if node in nodes
        for index, name in enumerate(node.outputs)
        if name in consumed_outside or (not index and not consumed_inside.intersection(node.outputs))
        if not (name in consumed_inside and name in values and not isinstance(values[name], np.ndarray))
    ]
    return build_subgraph(graph, included, outputs, values)


def build_subgraph(
    graph: Graph, nodes: Collection[Node], outputs: Iterable[str], values: Mapping[str, Value]
) -> tuple[Graph, dict[str, Value]]:
    """Exactly these nodes. What they consume and do not produce becomes an input, fed from `values`."""
    included = set(nodes)
    subgraph = replace(
        graph, nodes=[n for n in graph.nodes if n in included], inputs=(), outputs=tuple(outputs), aliases={}
    )
    feed = {name: values[name] for name in find_free_tensors(subgraph) if name in values}
    boundary = {
        name: declare_like(graph.get_tensor(name), values[name])
        for name in (*feed, *subgraph.outputs)
        if name in values
    }
    if any(node.category is OpCategory.BRANCH for nested in subgraph.walk() for node in nested.nodes):
        # Static shapes would have to be valid for the branch that is not taken, too.
        boundary = {name: _keep_dynamic_dimensions(tensor, graph.get_tensor(name)) for name, tensor in boundary.items()}
    return replace(subgraph, inputs=tuple(feed), tensors=graph.tensors | boundary), feed


def declare_like(tensor: Tensor, value: Value) -> Tensor:
    """The tensor with the type and shape that this value has."""
    if not isinstance(value, np.ndarray) or tensor.data is not None:
        return tensor
    return replace(tensor, dtype=value.dtype, shape=value.shape, stored_shape=value.shape)


def _keep_dynamic_dimensions(tensor: Tensor, original: Tensor) -> Tensor:
    is_static = original.shape is not None and all(isinstance(size, int) for size in original.shape)
    return tensor if is_static or tensor.shape is None else replace(tensor, shape=(None,) * len(tensor.shape))


def remove_input_defaults(graph: Graph, fed_names: Collection[str]) -> Graph:
    """Return `graph` with its fed optional inputs made required, so that nothing folds or stores their defaults."""
    overridden = [graph.get_tensor(name) for name in fed_names if graph.get_tensor(name).data is not None]
    required = {tensor.name: replace(tensor, data=None) for tensor in overridden}
    return replace(graph, tensors=graph.tensors | required) if required else graph
