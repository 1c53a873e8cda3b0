"""Verify the model as users run it. Exposing its tensors prevents fusions, and so hides the optimizer's faults."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from refkern.analysis.numerics.comparison import compare_values
from refkern.analysis.verification.diagnosis import diagnose_fault, record_known_fault
from refkern.analysis.verification.faults import (
    Fault,
    is_optimizer_failure,
    reduce_fault,
    select_fault,
    try_find_fault,
    verify_changed_outputs,
)
from refkern.analysis.verification.findings import FileRefused, Float16Overflow, UnverifiedModel, UnverifiedOutput
from refkern.analysis.verification.isolation import remove_nodes
from refkern.analysis.verification.model_faults import find_overflowing_nodes
from refkern.analysis.verification.results import MAX_DIAGNOSED_FAULTS, SampleResult
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.analysis.verification.state import CarriedState
from refkern.errors import RefkernError
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import extract_subgraph
from refkern.ir.traits import CLAMPING, WEIGHTED, OpCategory
from refkern.ir.traversal import find_consumers
from refkern.reporting.findings import NodeRef
from refkern.runtimes import Alternative
from refkern.runtimes.session import RuntimeCrash, RuntimeFailure, RuntimeKilled, RuntimeRefusal


def verify_unmodified_model(
    runner: RuntimeRunner,
    sample: SampleResult,
    actual: Mapping[str, Value],
    verified: Mapping[str, Value],
    values: Mapping[str, Value],
    uncomputable_nodes: list[Node],
) -> None:
    """Verify the `actual` outputs, given the `verified` tensors of the exposed run and all known `values`."""
    graph, feed, runtime = sample.graph, sample.feed, runner.runtime.name
    excluded = list(uncomputable_nodes)
    for attempt in range(MAX_DIAGNOSED_FAULTS):
        try:
            if excluded:
                graph, feed = remove_nodes(sample.graph, excluded, values)
                actual = runner.run(graph, feed).tensors if graph.outputs else {}
            results = verify_changed_outputs(runner.policy, graph, feed, actual, verified)
            fault = select_fault(graph, feed, results) or _find_fused_layer_fault(runner, graph, feed, actual, values)
        except RefkernError as error:
            sample.findings.append(UnverifiedModel(runtime=runtime, reason=str(error)))
            return
        if not fault:
            sample.findings += [
                UnverifiedOutput(runtime=runtime, output_name=name, reason=result.reason)
                for name, result in results.items()
                if result.verdict == "unchecked"
            ]
            return
        if record_known_fault(runner, sample, fault, values):
            return
        if not (overflowing := find_overflowing_nodes(runner, fault)):
            fault = reduce_fault(runner, fault, values)
            overflowing = find_overflowing_nodes(runner, fault)
        if not overflowing:
            sample.record_failure(diagnose_fault(runner, fault, values))
            return
        if attempt == 0:  # It explains the non-finite warnings about later ops, so it comes before them.
            nodes = list(map(NodeRef.from_node, overflowing))
            sample.findings.insert(0, Float16Overflow(runtime=runtime, nodes=nodes, first_node=overflowing[0]))
        excluded += overflowing  # The runtime may still have a fault in the rest of the model.


def verify_later_invocation(
    runner: RuntimeRunner, sample: SampleResult, verified: Mapping[str, Value], state: CarriedState
) -> None:
    """The unmodified model's state is not visible, and may have drifted from `state`, so a mismatch is no error."""
    graph, feed = sample.graph, {**sample.feed, **state.variables}
    try:
        results = verify_changed_outputs(runner.policy, graph, feed, sample.outputs, verified, state.resources)
        if not (fault := select_fault(graph, feed, results)):
            return
        reason = f"output '{fault.output_name}' differs from the reference, which rounding in its state may explain."
    except RefkernError as error:
        reason = str(error)
    sample.findings.append(UnverifiedModel(runtime=runner.runtime.name, reason=reason))


def record_unmodified_failure(
    runner: RuntimeRunner, sample: SampleResult, failure: RuntimeFailure, values: Mapping[str, Value]
) -> None:
    """The runtime ran the model with its tensors exposed, but refuses or crashes on the unmodified one."""
    fault = Fault(sample.graph, sample.feed, failure=failure)
    if record_known_fault(runner, sample, fault, values):
        return
    is_runtime_fault = not isinstance(failure, RuntimeKilled) and (
        isinstance(failure, RuntimeCrash)
        or is_optimizer_failure(runner, fault)
        # If refkern's copy runs, the file differs in what it declares, such as a shape, and may be invalid.
        or isinstance(runner.try_run(replace(sample.graph), sample.feed), RuntimeRefusal)
    )
    if is_runtime_fault:
        sample.record_failure(diagnose_fault(runner, reduce_fault(runner, fault, values), values))
    else:
        sample.findings.append(FileRefused(runtime=runner.runtime.name, reason=str(failure)))


def _find_fused_layer_fault(
    runner: RuntimeRunner,
    graph: Graph,
    feed: Mapping[str, Value],
    actual: Mapping[str, Value],
    values: Mapping[str, Value],
) -> Fault | None:
    """The propagated error of a QDQ model may be so large that a wrong fused layer passes.

    So if a setting that avoids a known fault changes the outputs, each layer is run as a model of its own.
    """

    def may_change_outputs(setting: Alternative) -> bool:
        with contextlib.suppress(RefkernError):
            outputs = runner.run(graph, feed, **setting.options).tensors
            return compare_values(list(outputs.values()), list(actual.values())).verdict != "exact"
        return True

    layers = list(_iter_qdq_layers(graph))
    if not layers or not any(
        may_change_outputs(setting) for setting in runner.runtime.alternatives if setting.avoided_fault
    ):
        return None
    faults = (try_find_fault(runner, *_extract_layer(graph, layer, values), values) for layer in layers)
    return next(filter(None, faults), None)


def _extract_layer(graph: Graph, layer: list[Node], values: Mapping[str, Value]) -> tuple[Graph, dict[str, Value]]:
    """Each input gets its dequantized value, so that quantizing it again meets no tie."""
    subgraph, feed = extract_subgraph(graph, layer, values)
    sources = {node.outputs[0]: node.inputs[0] for node in layer if node.category is OpCategory.QUANTIZE}
    for node in layer:
        if node.category is OpCategory.DEQUANTIZE and (name := sources.get(node.inputs[0], "")) in feed:
            feed[name] = values.get(node.outputs[0], feed[name])
    return subgraph, feed


def _iter_qdq_layers(graph: Graph) -> Iterator[list[Node]]:
    """Each product of dequantized operands, from the quantization of its input to the dequantization of its result."""
    producers, consumers = graph.producers, find_consumers(graph)

    def find_producers(names: list[str], category: OpCategory) -> list[Node]:
        return [producers[name] for name in names if name in producers and producers[name].category is category]

    for node in graph.nodes:
        dequantizers = find_producers(list(node.inputs), OpCategory.DEQUANTIZE)
        if node.category not in WEIGHTED or not dequantizers:
            continue
        quantizers = find_producers([other.inputs[0] for other in dequantizers], OpCategory.QUANTIZE)
        layer = [*quantizers, *dequantizers, node]
        for categories in CLAMPING, {OpCategory.QUANTIZE}, {OpCategory.DEQUANTIZE}:
            layer += [consumer for consumer in consumers[layer[-1].outputs[0]] if consumer.category in categories][:1]
        yield layer
