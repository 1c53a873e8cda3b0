"""Test whether a runtime fails on a whole graph, and reduce such a graph to the nodes that the fault needs."""

import contextlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any

from refkern.analysis.numerics.comparison import VerificationResult
from refkern.analysis.numerics.tolerance import TolerancePolicy, is_within_rounding
from refkern.analysis.verification.graph_verifier import verify_graph
from refkern.analysis.verification.region_verifier import verify_tensors
from refkern.analysis.verification.runner import RuntimeRunner, find_input_dependent_nodes
from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Value
from refkern.ir.subgraph import extract_subgraph
from refkern.runtimes.session import RuntimeFailure, RuntimeKilled, RuntimeRefusal, RuntimeTimeout

_REDUCTION_TIMEOUT_SECONDS = 60


@dataclass
class Fault:
    """A graph that the runtime fails on: with a wrong output and its `result`, or with a `failure`."""

    graph: Graph
    feed: Mapping[str, Value]
    output_name: str = ""
    result: VerificationResult | None = None
    failure: RuntimeFailure | None = None


def has_wrong_node(runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value], **options: Any) -> bool:
    """Run a small graph as it is, and verify its nodes by its outputs."""
    verifier = verify_graph(runner.policy, graph, feed, runner.run(graph, feed, **options).tensors)
    return any(result.is_wrong for result in verifier.results.values())


def find_fault(
    runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value], verified: Mapping[str, Value], **options: Any
) -> Fault | None:
    """Run `graph` as it is. None if its outputs are correct."""
    inference = runner.try_run(graph, feed, **options)
    if isinstance(inference, RuntimeFailure):
        return Fault(graph, feed, failure=inference)
    return find_wrong_output(runner.policy, graph, feed, inference.tensors, verified)


def try_find_fault(
    runner: RuntimeRunner,
    graph: Graph,
    feed: Mapping[str, Value],
    verified: Mapping[str, Value],
    failure_type: type = NoneType,
) -> Fault | None:
    """The graph's fault, if its `failure` is of `failure_type`. By default, only wrong values count."""
    with contextlib.suppress(RefkernError):
        fault = find_fault(runner, graph, feed, verified)
        return fault if fault and type(fault.failure) is failure_type else None
    return None


def find_wrong_output(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    actual: Mapping[str, Value],
    verified: Mapping[str, Value],
) -> Fault | None:
    return select_fault(graph, feed, verify_changed_outputs(policy, graph, feed, actual, verified))


def verify_changed_outputs(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    actual: Mapping[str, Value],
    verified: Mapping[str, Value],
    state: dict[Any, Any] | None = None,
) -> dict[str, VerificationResult]:
    """Verify each output in `actual` that differs by more than a few roundings from its `verified` value."""
    producers = graph.producers
    changed = {
        name: y
        for name, y in actual.items()
        if name in producers
        and not (name in verified and is_within_rounding(policy, verified[name], y, len(graph.nodes)))
    }
    # An unchanged output that feeds further nodes must not reset their propagated error, so it is left out.
    return verify_tensors(policy, graph, feed, changed, state) if changed else {}


def select_fault(graph: Graph, feed: Mapping[str, Value], results: Mapping[str, VerificationResult]) -> Fault | None:
    """The fault at the first wrong output in `results`."""
    return next((Fault(graph, feed, name, result) for name, result in results.items() if result.is_wrong), None)


def reduce_fault(runner: RuntimeRunner, fault: Fault, values: Mapping[str, Value]) -> Fault:
    """Delta debugging: remove chunks of nodes, long ones first, while the rest still fails in the same way."""
    graph, deadline = fault.graph, time.monotonic() + _REDUCTION_TIMEOUT_SECONDS
    nodes = find_input_dependent_nodes(graph)
    # A subgraph may be refused for an unrelated reason, so it must also share the evidence against the optimizer.
    needs_optimizer = isinstance(fault.failure, RuntimeRefusal) and is_optimizer_failure(runner, fault)
    chunk_length = max(1, len(nodes) // 2)
    while chunk_length:
        node_count = len(nodes)
        for start in reversed(range(0, node_count, chunk_length)):
            remaining = nodes[:start] + nodes[start + chunk_length :]
            if not remaining or time.monotonic() > deadline:
                continue
            subgraph, feed = extract_subgraph(graph, remaining, values)
            with runner.limit_timeout(isinstance(fault.failure, RuntimeTimeout)):
                reduced = try_find_fault(runner, subgraph, feed, values, type(fault.failure))
            if reduced and (not needs_optimizer or is_optimizer_failure(runner, reduced)):
                nodes, fault = remaining, reduced
        if chunk_length > 1 or len(nodes) == node_count:  # Single nodes are retried until none can be removed.
            chunk_length //= 2
    return fault


def find_failed_pass(runner: RuntimeRunner, failure: RuntimeFailure | None) -> str:
    """The pass that the runtime's own error names, if any."""
    pattern = runner.runtime.failed_pass_pattern
    match = re.search(pattern, failure.log) if pattern and failure else None
    return match[1] if match else ""


def is_optimizer_failure(runner: RuntimeRunner, fault: Fault) -> bool:
    """Whether a refusal or crash comes from a named pass, or disappears with optimization off."""
    if isinstance(fault.failure, RuntimeKilled):
        return False
    if find_failed_pass(runner, fault.failure):
        return True
    setting = runner.runtime.optimizer_off
    return setting is not None and runner.can_run(fault.graph, fault.feed, **setting.options)
