"""Collect the intermediate tensors of a runtime, also where some nodes make it crash or refuse the model."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from refkern.analysis.numerics.comparison import VerificationResult
from refkern.analysis.verification.diagnosis import diagnose_fault, record_known_fault, record_node_results
from refkern.analysis.verification.faults import Fault, is_optimizer_failure, reduce_fault
from refkern.analysis.verification.findings import Crash, GraphError, TensorsNotExposed
from refkern.analysis.verification.graph_verifier import verify_graph
from refkern.analysis.verification.isolation import compute_oracle_values, isolate_nodes, remove_nodes
from refkern.analysis.verification.model_faults import require_termination
from refkern.analysis.verification.results import MAX_DIAGNOSED_FAULTS, FailureCase, SampleResult
from refkern.analysis.verification.runner import RuntimeRunner, find_input_dependent_nodes
from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import extract_subgraph
from refkern.reporting.findings import NodeRef
from refkern.runtimes.session import (
    InferenceResult,
    RuntimeCrash,
    RuntimeFailure,
    RuntimeRefusal,
    RuntimeTimeout,
    WorkerError,
)

type Removal = tuple[Node, dict[str, Value]]  # A node to remove from the graph, and the expected values up to it.


@dataclass
class Capture:
    """The `tensors` of one run of `graph`, which lacks any nodes that the runtime fails on."""

    graph: Graph
    feed: Mapping[str, Value]
    tensors: dict[str, Value]


def collect_tensors(
    runner: RuntimeRunner, sample: SampleResult, shared_run: InferenceResult | RuntimeFailure | None
) -> Capture:
    """Crashes and refusals are recorded in `sample`. `shared_run` is the run of a graph that needs no exposing."""
    if isinstance(shared_run, InferenceResult):
        return Capture(sample.graph, sample.feed, shared_run.tensors)
    try:
        return _capture_around_failures(runner, sample, shared_run)
    except (RuntimeRefusal, WorkerError) as error:
        unmodified_run = shared_run or runner.try_run(sample.graph, sample.feed)
        if isinstance(unmodified_run, RuntimeRefusal) and not sample.errors:
            message = f"{runner.runtime.name} refuses this model: {unmodified_run}"
            raise RuntimeRefusal(message, reason=unmodified_run.reason) from None
        sample.findings.append(TensorsNotExposed(runtime=runner.runtime.name, reason=str(error)))
        outputs = unmodified_run.tensors if isinstance(unmodified_run, InferenceResult) else {}
        return Capture(sample.graph, sample.feed, outputs)


def _capture_around_failures(runner: RuntimeRunner, sample: SampleResult, failure: RuntimeFailure | None) -> Capture:
    """Remove each node that makes the runtime fail and feed its expected outputs, so that the rest is verified too."""
    graph, feed = sample.graph, sample.feed
    for _ in range(MAX_DIAGNOSED_FAULTS):
        if failure is None:
            try:
                return Capture(graph, feed, runner.capture_tensors(graph, feed, reuse=True))
            except RuntimeFailure as error:
                failure = error
        if isinstance(failure, RuntimeTimeout):
            require_termination(runner, graph, feed)
        record = _record_crash if isinstance(failure, RuntimeCrash) else _record_refusal
        fault = Fault(runner.expose_tensors(graph), feed, failure=failure)
        if not (removal := _record_known_failure(runner, sample, fault) or record(runner, sample, fault)):
            break
        node, values = removal
        graph, feed = remove_nodes(graph, [node], values)
        failure = None
    return Capture(graph, feed, {})


def _record_known_failure(runner: RuntimeRunner, sample: SampleResult, fault: Fault) -> Removal | None:
    if any(isinstance(error, GraphError) for error in sample.known_errors):
        with contextlib.suppress(RefkernError):
            values = compute_oracle_values(runner.policy, fault.graph, fault.feed, fault.graph.nodes)
            if known := record_known_fault(runner, sample, fault, values):
                return known.graph_nodes[-1], values
    return None


def _record_crash(runner: RuntimeRunner, sample: SampleResult, fault: Fault) -> Removal | None:
    graph, feed = fault.graph, fault.feed
    if not (node := runner.find_first_crash(graph, feed)):
        return None
    sample.node_results[node] = VerificationResult("wrong", f"the runtime {fault.failure}")
    try:
        values = {**feed, **compute_oracle_values(runner.policy, graph, feed, [node])}
    except RefkernError:
        nodes = [NodeRef.from_node(node)]
        finding = Crash(runtime=runner.runtime.name, nodes=nodes, graph_nodes=[node], symptom=str(fault.failure))
        sample.record_failure(FailureCase(finding, graph, feed))
        return None
    with runner.limit_timeout():
        reduced = Fault(*extract_subgraph(graph, [node], values), failure=fault.failure)
        if len(graph.nodes) > 1 and not isinstance(runner.try_run(reduced.graph, reduced.feed), RuntimeCrash):
            with contextlib.suppress(RefkernError):
                values = compute_oracle_values(runner.policy, graph, feed, graph.nodes[: graph.nodes.index(node) + 1])
            reduced = reduce_fault(runner, fault, values)
        sample.record_failure(diagnose_fault(runner, reduced, values))
    return node, values


def _record_refusal(runner: RuntimeRunner, sample: SampleResult, fault: Fault) -> Removal | None:
    """Raises the refusal, unless it is the optimizer's and the unmodified model has it too."""
    assert fault.failure
    if not is_optimizer_failure(runner, fault) or runner.can_run(sample.graph, sample.feed):
        raise fault.failure
    try:
        values = compute_oracle_values(runner.policy, fault.graph, fault.feed, fault.graph.nodes)
    except RefkernError:  # Then nothing shows that the model is valid.
        raise fault.failure from None
    reduced = reduce_fault(runner, fault, values)
    nodes = find_input_dependent_nodes(reduced.graph)
    # A pass that rejects a single op may just not support it.
    if not nodes or (len(nodes) == 1 and not runner.runtime.optimizer_off):
        raise fault.failure
    sample.record_failure(diagnose_fault(runner, reduced, values))
    with contextlib.suppress(RefkernError):  # The node that is removed may still run in isolation.
        graph, feed = isolate_nodes(runner.policy, fault.graph, fault.feed, nodes[-1:])
        record_node_results(sample, verify_graph(runner.policy, graph, feed, runner.run(graph, feed).tensors), runner)
    return nodes[-1], values
