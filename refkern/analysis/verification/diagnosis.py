"""Turn failures into findings. Experiments attribute each to a kernel, the optimizer, the model or refkern's writer."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch
from refkern.analysis.verification.causes import find_cause
from refkern.analysis.verification.clusters import describe_cluster
from refkern.analysis.verification.faults import Fault, find_fault, find_wrong_output, has_wrong_node, try_find_fault
from refkern.analysis.verification.findings import (
    CheckFinding,
    Crash,
    Element,
    GraphError,
    IntroducedNonFinite,
    OptimizerFailure,
    SignalLoss,
    SuppressedNonFinite,
    WrongOp,
    WrongTogether,
)
from refkern.analysis.verification.graph_verifier import GraphVerifier, verify_graph
from refkern.analysis.verification.results import MAX_DIAGNOSED_FAULTS, FailureCase, SampleResult
from refkern.analysis.verification.runner import RuntimeRunner, find_input_dependent_nodes
from refkern.analysis.verification.state import uses_state
from refkern.analysis.verification.workarounds import find_workarounds
from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import extract_subgraph
from refkern.ir.traits import OpCategory
from refkern.reporting.findings import Attribution, NodeRef
from refkern.runtimes.session import InferenceResult, RuntimeCrash, RuntimeTimeout

CAPTURE_LABEL = "the captured tensors"
_AUXILIARY = {OpCategory.QUANTIZE, OpCategory.DEQUANTIZE, OpCategory.REARRANGE}  # A finding lists these last.


def record_node_results(
    sample: SampleResult, verifier: GraphVerifier, runner: RuntimeRunner | None, *, has_carried_state: bool = False
) -> None:
    """Copy the verifier's results to `sample`, with a finding for each problem. Experiments need a `runner`."""
    known_errors = {error.node: error for error in sample.known_errors if isinstance(error, WrongOp)}
    runtime = runner.runtime.name if runner else CAPTURE_LABEL
    for node in verifier.graph.nodes:
        result = sample.node_results[node] = verifier.results[node]
        result.magnitude = verifier.compute_magnitude(node)
        if (known := known_errors.get(node)) and result.is_wrong and not sample.is_worse_than(known, result):
            sample.findings.append(known)
        elif result.is_wrong:
            is_thorough = len(sample.failure_cases) < MAX_DIAGNOSED_FAULTS
            suspects = [node, *verifier.covered_nodes.get(node, ())]
            needs_state = has_carried_state and any(uses_state(verifier.graph, other) for other in suspects)
            case = _diagnose_wrong_op(verifier, node, runtime, None if needs_state else runner, is_thorough, known)
            sample.record_failure(replace(case, needs_state=needs_state))
        if result.non_finite:
            sample.findings.append(_build_non_finite_finding(node, result.non_finite, runtime))
        if result.signal_loss:
            sample.findings.append(_build_signal_loss_finding(verifier, node, runtime))
        # Each holds several copies of a tensor, which is too much memory in a model with many faults.
        result.mismatch = result.non_finite = None


def record_known_fault(
    runner: RuntimeRunner, sample: SampleResult, fault: Fault, values: Mapping[str, Value]
) -> GraphError | None:
    """Record an earlier sample's error, with its diagnosis, if its nodes alone have this `fault` too."""
    nodes = find_input_dependent_nodes(fault.graph)
    for known in sample.known_errors:
        if not isinstance(known, GraphError) or not set(fault.graph.nodes).issuperset(known.graph_nodes):
            continue
        graph, feed = extract_subgraph(fault.graph, set(nodes).intersection(known.graph_nodes), values)
        with runner.limit_timeout(isinstance(fault.failure, RuntimeTimeout)):
            reduced = try_find_fault(runner, graph, feed, values, type(fault.failure))
        if not reduced or (finding := _build_graph_error(reduced, known.runtime)).kind != known.kind:
            continue
        if sample.is_worse_than(known, reduced.result):
            finding.workarounds, finding.attribution = known.workarounds, known.attribution
            sample.record_failure(FailureCase(finding, graph, feed))
        else:
            sample.findings.append(known)
        return known
    return None


def diagnose_fault(runner: RuntimeRunner, fault: Fault, values: Mapping[str, Value]) -> FailureCase:
    """Diagnose a reduced fault, whose ops pass in isolation unless there is only one."""

    def is_correct(**options: Any) -> bool:
        if fault.failure:
            return runner.can_run(fault.graph, fault.feed, **options)
        return find_fault(runner, fault.graph, fault.feed, values, **options) is None

    finding = _build_graph_error(fault, runner.runtime.name)
    finding.workarounds = find_workarounds(runner, fault, is_correct)
    nodes = find_input_dependent_nodes(fault.graph)
    if finding.workarounds.implicates_optimizer:
        finding.attribution = "optimizer"
    elif len(nodes) == 1:
        finding.attribution = "unknown" if nodes[0].subgraphs else "kernel"
    elif not isinstance(fault.failure, RuntimeTimeout):  # Several ops may simply take longer than one.
        finding.attribution = "optimizer"
    return FailureCase(finding, fault.graph, fault.feed)


def require_faithful_copy(
    runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value], original: InferenceResult
) -> None:
    """Raise if refkern's writer causes the errors: the user's file runs correctly, and a plain copy does not."""
    if not runner.is_original_file(graph):
        return
    try:
        fault = find_fault(runner, replace(graph), feed, original.tensors)
        if not fault or find_wrong_output(runner.policy, graph, feed, original.tensors, {}):
            return
    except RefkernError:
        return
    symptom = fault.failure or f"output '{fault.output_name}' differs"
    raise RefkernError(
        f"refkern's model writer is at fault: {runner.runtime.name} runs the original file correctly, but not "
        f"refkern's copy of it ({symptom}). Capture the tensors and use --against TENSORS.npz."
    )


def _diagnose_wrong_op(
    verifier: GraphVerifier,
    node: Node,
    runtime: str,
    runner: RuntimeRunner | None,
    is_thorough: bool,
    known: WrongOp | None,
) -> FailureCase:
    finding = _build_wrong_op(verifier, node, runtime)
    graph, feed = extract_subgraph(verifier.graph, [node, *finding.covered_nodes], verifier.values)
    case = FailureCase(finding, graph, feed)
    if cause := find_cause(verifier, node, may_rerun=is_thorough):
        finding.cause, finding.cluster = cause.description, cause.location or finding.cluster
        if cause.attribution:
            finding.runtime, finding.attribution = "the model", cause.attribution
            return case
    if runner is None:
        return case
    if known:
        finding.is_correct_in_isolation = known.is_correct_in_isolation
        finding.workarounds, finding.attribution = known.workarounds, known.attribution
    else:
        with contextlib.suppress(RefkernError):
            finding.is_correct_in_isolation = not has_wrong_node(runner, graph, feed)
    if finding.is_correct_in_isolation:
        if not known:
            finding.attribution = _attribute_context_fault(runner, verifier, node) if is_thorough else "unknown"
        if not (is_thorough and node.subgraphs):  # The body of a branch or loop is verified next, from `case`.
            return FailureCase(finding, runner.expose_tensors(verifier.graph), dict(verifier.feed))
    elif not known and (is_thorough or runner.runtime.optimizer_off):
        finding.workarounds = find_workarounds(
            runner, Fault(graph, feed), lambda **options: not has_wrong_node(runner, graph, feed, **options)
        )
        if finding.workarounds.implicates_optimizer:
            finding.attribution = "optimizer"
    return case


def _attribute_context_fault(runner: RuntimeRunner, verifier: GraphVerifier, node: Node) -> Attribution:
    """A wrong op that passes in isolation is the optimizer's fault, unless it also fails with optimization off."""
    if not (setting := runner.runtime.optimizer_off):
        return "optimizer"
    with contextlib.suppress(RefkernError):
        tensors = runner.capture_tensors(verifier.graph, verifier.feed, **setting.options)
        if not verify_graph(runner.policy, verifier.graph, verifier.feed, tensors).results[node].is_wrong:
            return "optimizer"
    return "unknown"


def _build_wrong_op(verifier: GraphVerifier, node: Node, runtime: str) -> WrongOp:
    result, covered_nodes = verifier.results[node], verifier.covered_nodes.get(node, [])
    finding = WrongOp(
        runtime=runtime,
        nodes=[NodeRef.from_node(other) for other in (node, *reversed(covered_nodes))],
        # An op that is wrong on its own operands has a wrong kernel. Uncaptured ops before it may have been fused.
        attribution="unknown" if covered_nodes else "kernel",
        node=node,
        covered_nodes=covered_nodes,
        reason=result.reason,
        error_ratio=result.error_ratio,
    )
    finding.set_mismatch(node, result.mismatch)
    if result.mismatch and (mask := result.mismatch.mask).size > 1:
        finding.cluster = describe_cluster(verifier, node, mask)
    return finding


def _build_graph_error(fault: Fault, runtime: str) -> GraphError:
    graph_nodes = fault.graph.nodes
    ranked = sorted(graph_nodes, key=lambda node: (node.category in _AUXILIARY, -node.index))
    nodes = list(map(NodeRef.from_node, ranked))
    if isinstance(fault.failure, RuntimeCrash):
        return Crash(runtime=runtime, nodes=nodes, graph_nodes=graph_nodes, symptom=str(fault.failure))
    if fault.result is None:
        return OptimizerFailure(runtime=runtime, nodes=nodes, graph_nodes=graph_nodes, runtime_error=str(fault.failure))
    finding = WrongTogether(runtime=runtime, nodes=nodes, graph_nodes=graph_nodes, reason=fault.result.reason)
    finding.error_ratio = fault.result.error_ratio
    finding.set_output_mismatch(fault.graph, fault.output_name, fault.result.mismatch)
    return finding


def _build_non_finite_finding(node: Node, mismatch: Mismatch, runtime: str) -> CheckFinding:
    expected, actual = mismatch.expected[mismatch.worst_index], mismatch.actual[mismatch.worst_index]
    finding_type = IntroducedNonFinite if np.isfinite(expected) and not np.isfinite(actual) else SuppressedNonFinite
    finding = finding_type(runtime=runtime, nodes=[NodeRef.from_node(node)])
    finding.set_mismatch(node, mismatch)
    return finding


def _build_signal_loss_finding(verifier: GraphVerifier, node: Node, runtime: str) -> SignalLoss:
    # A requantization takes its scale from the concatenation that needs equal scales, so that is the op to change.
    concatenations = [
        other
        for other in verifier.graph.nodes
        if other.category is OpCategory.CONCATENATE and node.outputs[0] in other.inputs
    ]
    center = tuple(size // 2 for size in np.asarray(verifier.get_actual_outputs(node)[0]).shape)
    return SignalLoss(
        runtime=runtime,
        nodes=[NodeRef.from_node(other) for other in (node, *concatenations)],
        element=Element(node, 0, center),  # Every element shows it.
        node=node,
        description=verifier.results[node].signal_loss,
        concatenation=next(iter(concatenations), None),
    )
