"""A model without state gives the same outputs for the same input, whatever the runtime has run before."""

import contextlib
from collections.abc import Mapping

from refkern.analysis.numerics.comparison import compare_values
from refkern.analysis.verification.faults import find_wrong_output
from refkern.analysis.verification.findings import CheckFinding, Crash, UnrepeatableRounding, UnrepeatableRun
from refkern.analysis.verification.graph_verifier import verify_graph
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.analysis.verification.state import has_state
from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Node, Value
from refkern.reporting.findings import NodeRef
from refkern.runtimes.session import InferenceResult, RuntimeFailure, RuntimeKilled


def is_repeatable(graph: Graph) -> bool:
    """An op that is not implemented may be random or keep state."""
    kinds = (node.traits.kinds for subgraph in graph.walk() for node in subgraph.nodes)
    return all(kind and "random" not in kind for kind in kinds) and not has_state(graph)


def verify_second_run(
    runner: RuntimeRunner,
    graph: Graph,
    feed: Mapping[str, Value],
    first: InferenceResult,
    second: InferenceResult | RuntimeFailure,
) -> list[CheckFinding]:
    """The `first` run's outputs are correct, and the `second` is the next one on the same `feed`."""
    runtime = runner.runtime.name
    if isinstance(second, RuntimeFailure):
        is_runtime_fault = not isinstance(second, RuntimeKilled)
        return [UnrepeatableRun(runtime=runtime, runtime_error=str(second))] if is_runtime_fault else []
    changed = [
        name for name, y in first.tensors.items() if compare_values(y, second.tensors.get(name)).verdict == "wrong"
    ]
    if not changed:
        return []
    try:
        fault = find_wrong_output(runner.policy, graph, feed, second.tensors, first.tensors)
    except RefkernError:
        fault = None
    if not fault or not fault.result:
        return [UnrepeatableRounding(runtime=runtime, output_name=changed[0])]
    nodes = list(map(NodeRef.from_node, _find_unrepeatable_nodes(runner, graph, feed)))
    finding = UnrepeatableRun(runtime=runtime, nodes=nodes, attribution="kernel" if nodes else "unknown")
    finding.subject, finding.reason = f"Output '{fault.output_name}'", fault.result.reason
    finding.set_output_mismatch(graph, fault.output_name, fault.result.mismatch)
    return [finding]


def to_unrepeatable_run(error: CheckFinding) -> UnrepeatableRun:
    """The finding for an `error` that the same input does not give on a newly loaded model."""
    if isinstance(error, Crash):  # Its nodes come from a search in which nothing crashed.
        return UnrepeatableRun(runtime=error.runtime, runtime_error=error.symptom)
    finding = UnrepeatableRun(runtime=error.runtime, nodes=error.nodes, element=error.element, mismatch=error.mismatch)
    finding.subject = str(error.element.producer) if error.element else "Its result"
    return finding


def _find_unrepeatable_nodes(runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value]) -> list[Node]:
    runner.keep_loaded(graph, has_further_runs=True)
    with contextlib.suppress(RefkernError):
        runner.capture_tensors(graph, feed, reuse=True)
        verifier = verify_graph(runner.policy, graph, feed, runner.capture_tensors(graph, feed, reuse=True))
        return [node for node in graph.nodes if verifier.results[node].is_wrong]
    return []
