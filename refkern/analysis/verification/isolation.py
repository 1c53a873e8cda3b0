"""Extract ops from a model, together with the expected values that reach them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.execution.interpreter import run_graph
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import build_subgraph, extract_subgraph, find_initialization_nodes
from refkern.ir.traversal import find_ancestors, find_consumers


def compute_oracle_values(
    policy: TolerancePolicy, graph: Graph, feed: Mapping[str, Value], nodes: list[Node]
) -> dict[str, Value]:
    """The expected value of every tensor up to and including the outputs of `nodes`."""
    targets = [*nodes, *find_initialization_nodes(graph, nodes)]
    needed = {*targets, *find_ancestors(graph, (name for node in targets for name in node.dependencies))}
    subgraph = replace(graph, nodes=[node for node in graph.nodes if node in needed], outputs=())
    return run_graph(subgraph, feed, policy.create_context(), keep_all=True)


def isolate_nodes(
    policy: TolerancePolicy, graph: Graph, feed: Mapping[str, Value], nodes: list[Node]
) -> tuple[Graph, dict[str, Value]]:
    """`nodes` as a graph of their own, and its feed of expected values.

    A handle or a sequence cannot be an input or output of a model, so the nodes that share one stay together.
    """
    values = compute_oracle_values(policy, graph, feed, nodes)
    producers, consumers = graph.producers, find_consumers(graph)
    tensors = {name for node in nodes for name in (*node.dependencies, *node.outputs) if name in producers}
    opaque = [name for name in tensors if not isinstance(values.get(name), np.ndarray)]
    group = {*nodes, *(node for name in opaque for node in (producers[name], *consumers[name]))}
    if len(group) > len(nodes):
        return isolate_nodes(policy, graph, feed, [node for node in graph.nodes if node in group])
    return extract_subgraph(graph, nodes, values)


def remove_nodes(graph: Graph, removed: list[Node], values: Mapping[str, Value]) -> tuple[Graph, dict[str, Value]]:
    """`graph` without the `removed` nodes, and its feed. Their outputs become inputs, and their inputs outputs."""
    nodes = [node for node in graph.nodes if node not in removed]
    produced = {name for node in nodes for name in node.outputs}
    outputs = [*graph.outputs, *(name for node in removed for name in node.dependencies)]
    return build_subgraph(graph, nodes, dict.fromkeys(name for name in outputs if name in produced), values)
