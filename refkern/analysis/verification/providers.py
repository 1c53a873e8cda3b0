"""Which execution provider or device ran each node."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from refkern.analysis.verification.runner import RuntimeRunner
from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import find_constant_nodes
from refkern.runtimes import CpuFallback

_UNKNOWN = "unknown"


@dataclass
class Placement:
    requested: str
    providers: Mapping[Node, str]

    def get_fallback_reason(self, node: Node) -> str:
        """Why the node's result says nothing about the requested provider. Empty if that provider ran it."""
        provider = self.get_provider(node)
        if provider == _UNKNOWN:
            return f"the runtime's profile does not show that {self.requested} ran it"
        return "" if provider == self.requested else f"it fell back from {self.requested} to {provider}"

    def get_provider(self, node: Node) -> str:
        return self.providers.get(node, _UNKNOWN)


def find_placement(
    runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value], driver_facts: Mapping[str, Any]
) -> Placement | None:
    """None unless the user requested a provider."""
    if not runner.runtime.has_providers or "provider" not in runner.session.options:
        return None
    requested = driver_facts.get("provider", runner.session.options["provider"])  # The driver completes the name.
    fallback = runner.runtime.cpu_fallback
    if not fallback or requested == fallback.provider:
        return Placement(requested, dict.fromkeys(graph.nodes, requested))
    with contextlib.suppress(RefkernError):
        return _profile_placement(runner, graph, feed, fallback)
    return Placement(requested, {})


def _profile_placement(
    runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value], fallback: CpuFallback
) -> Placement:
    # The profile identifies nodes by name, which in a file may be empty or repeated.
    renamed = [replace(node, name=f"node{index}") for index, node in enumerate(graph.nodes)]
    nodes_by_event = {other.name + fallback.event_suffix: node for node, other in zip(graph.nodes, renamed)}
    options = {**fallback.profile_options, "profile": str(runner.session.make_scratch_path(""))}
    facts = runner.run(replace(runner.expose_tensors(graph), nodes=renamed), feed, **options).facts
    providers = dict.fromkeys(find_constant_nodes(graph), fallback.provider)  # By constant folding.
    other_providers = set()
    for event, op, provider in facts["kernels"]:
        if event in nodes_by_event:
            providers[nodes_by_event[event]] = provider
        elif op not in fallback.boundary_ops:
            other_providers.add(provider)
    # A node without an event is part of a compiled or inlined kernel, whose provider is known if all share one.
    default = other_providers.pop() if len(other_providers) == 1 else _UNKNOWN
    return Placement(facts["provider"], {node: providers.get(node, default) for node in graph.nodes})
