"""Verify tensors that were captured elsewhere, such as on a phone."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.capture_files import Dump, format_names, read_capture_files
from refkern.analysis.verification.capture_normalization import normalize_declared, normalize_undeclared
from refkern.analysis.verification.diagnosis import record_node_results
from refkern.analysis.verification.findings import WrongOp
from refkern.analysis.verification.graph_verifier import GraphVerifier, verify_graph
from refkern.analysis.verification.reduced_precision import verify_in_detected_arithmetic
from refkern.analysis.verification.region_verifier import verify_tensors
from refkern.analysis.verification.results import ModelResult, SampleResult
from refkern.analysis.verification.runner import find_variables
from refkern.analysis.verification.state import find_carried_reads, uses_state
from refkern.errors import RefkernError
from refkern.inputs.binding import Feed, bind_inputs, resolve_name
from refkern.inputs.decoding import EncodedFile
from refkern.inputs.options import InputOptions
from refkern.inputs.samples import Samples
from refkern.ir.graph import Graph, Value
from refkern.ir.subgraph import find_constant_nodes, remove_input_defaults
from refkern.ir.traversal import find_consumers
from refkern.model import Model
from refkern.reporting.formatting import pluralize
from refkern.reporting.progress import track_progress
from refkern.reporting.samples import FindingCollector


@dataclass
class _CaptureContents:
    inputs: dict[str, Dump]
    tensors: dict[str, Dump]  # The outputs of nodes.
    unknown_keys: list[str]  # Keys of an .npz, or file names.
    variables: dict[str, Value] = field(default_factory=dict)


@np.errstate(all="ignore")
def verify_capture(
    source: Path | Mapping[str, Dump],
    model: Model,
    inputs: object,
    policy: TolerancePolicy,
    options: InputOptions,
    *,
    show_progress: bool,
) -> ModelResult:
    """Without `inputs`, those in the capture are used."""
    contents = _read_capture(source, model.graph)
    files = [str(source)] if isinstance(source, Path) else []
    feed = _bind_feed(model.graph, inputs, options, contents, files)
    graph = remove_input_defaults(model.graph, feed.values)
    tensors = normalize_undeclared(policy, graph, feed.values, contents.tensors)
    result = ModelResult(model, policy, FindingCollector(Samples(graph, options, ())), input_files=files)
    verify = _verify_without_stale_tensors if model.format.has_stale_tensors else verify_graph
    with track_progress("Checking", len(graph.nodes), enabled=show_progress) as advance:
        verifier = verify_in_detected_arithmetic(verify(policy, graph, feed.values, tensors, advance))
    # A dump of all tensors has the variables as the invocation left them, so they count only if they explain it.
    if contents.variables and _count_wrong_nodes(verifier):
        later = verify(policy, graph, feed.values | contents.variables, tensors, lambda: None)
        verifier = min(verifier, later, key=_count_wrong_nodes)
    carried_state = _accept_carried_state(verifier)
    sample = SampleResult(graph, feed.values)
    record_node_results(sample, verifier, runner=None)
    if carried_state or verifier.feed is not feed.values:
        result.notes.append("The capture is from a later invocation, so it was verified from its captured state.")
    for error in sample.errors:
        if isinstance(error, WrongOp) and any(uses_state(graph, node) for node in (error.node, *error.covered_nodes)):
            error.assumes_initial_state, error.attribution = True, "unknown"
    result.add(feed, sample)
    if carried_state:  # `explain` would start from the initial state.
        for finding in sample.findings:
            finding.explain_command = ""
    if any(node_result.verdict == "unchecked" for node_result in sample.node_results.values()):
        result.outputs_agree = _compare_outputs(verifier, carried_state)
    return result


def _accept_carried_state(verifier: GraphVerifier) -> dict[str, Value]:
    """The captured reads of variables that are not in their initial state. Nothing shows whether those are correct."""
    nodes = [node for node in find_carried_reads(verifier.graph) if verifier.results[node].is_wrong]
    reason = "it reads what an earlier invocation stored"
    verifier.results |= {node: VerificationResult("unchecked", reason) for node in nodes}
    return {node.outputs[0]: verifier.captured[node.outputs[0]] for node in nodes}


def _compare_outputs(verifier: GraphVerifier, carried_state: dict[str, Value]) -> bool | None:
    """Whether the outputs agree with the reference's, computed from the inputs. None unless all were verified."""
    graph, feed = verifier.graph, verifier.feed
    outputs = {name: verifier.captured[name] for name in graph.outputs if name in verifier.captured}
    if not outputs or any(tensor.name not in feed for tensor in graph.required_inputs):
        return None
    with contextlib.suppress(RefkernError):
        by_tensor = verify_tensors(verifier.policy, graph, feed, outputs | carried_state)
        results = [result for name, result in by_tensor.items() if name not in carried_state]
        if any(map(_has_mismatch, results)):
            return False
        if sum(result.is_verified for result in results) == len(set(graph.outputs) & set(graph.producers)):
            return True
    return None


def _count_wrong_nodes(verifier: GraphVerifier) -> int:
    return sum(result.is_wrong for result in verifier.results.values())


def _read_capture(source: Path | Mapping[str, Dump], graph: Graph) -> _CaptureContents:
    producers = graph.producers
    by_index = {f"#{tensor.index}": name for name, tensor in graph.tensors.items() if tensor.index is not None}
    known_names = {*graph.inputs, *producers, *graph.constants, *find_variables(graph)}
    arrays, unmatched = read_capture_files(source, graph, known_names) if isinstance(source, Path) else (source, [])
    contents = _CaptureContents({}, {}, unmatched)
    for key, value in arrays.items():
        if not (name := resolve_name(graph, by_index.get(key, key), known_names)):
            contents.unknown_keys.append(key)
            continue
        if name in producers:
            contents.tensors[name] = normalize_declared(graph, name, value)
        if graph.get_tensor(name).is_variable and isinstance(x := normalize_declared(graph, name, value), np.ndarray):
            contents.variables[name] = x
        if name in graph.inputs:
            contents.inputs[name] = normalize_declared(graph, name, value) if isinstance(value, EncodedFile) else value
    if not contents.tensors:
        unknown = f"Unmatched: {format_names(contents.unknown_keys)}. " if contents.unknown_keys else ""
        raise RefkernError(
            f"No captured array is named after a tensor of the model, such as '{next(iter(producers), '')}'. "
            f"{unknown}`refkern run --all -o` writes the names."
        )
    return contents


def _bind_feed(
    graph: Graph, inputs: object, options: InputOptions, contents: _CaptureContents, capture_files: list[str]
) -> Feed:
    if isinstance(inputs, np.ndarray) or inputs:
        feed = replace(bind_inputs(graph, inputs, options), options=options)
        feed.notes += [
            f"The captured input '{name}' is not the given one, which was used. Give none to use the captured one."
            for name, x in contents.inputs.items()
            if name in feed.values and _is_different_input(feed.values[name], x)
        ]
    else:
        # With generated inputs, the first op would appear to be wrong.
        feed = bind_inputs(graph, contents.inputs) if contents.inputs else Feed()
        feed.files = list(capture_files)
    if not feed.values and graph.required_inputs:
        feed.notes.append("The model's input was neither given nor captured, so the ops that read it are unchecked.")
    if keys := contents.unknown_keys:
        feed.notes.append(
            f"{pluralize(len(keys), 'captured array')} named no tensor of the model: {format_names(keys)}."
        )
    return feed


def _verify_without_stale_tensors(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    captured: Mapping[str, Value],
    advance: Callable[[], None],
) -> GraphVerifier:
    """Verify a dump of a runtime's tensor table, which includes tensors that the runtime never wrote."""

    def drop_tensors(names: set[str]) -> dict[str, Value]:
        return {name: y for name, y in captured.items() if name not in names}

    # A loop does not copy out the results that nothing reads.
    used = {*find_consumers(graph), *graph.outputs}
    unused = {name for node in graph.nodes if node.subgraphs for name in node.outputs if name not in used}
    verifier = verify_graph(policy, graph, feed, drop_tensors(unused), advance)
    # A delegate unpacks weights into its own memory. Wrong weights count only if they explain a later tensor.
    wrong_constants = (node for node in find_constant_nodes(graph) if _has_mismatch(verifier.results[node]))
    suspects = {name for node in wrong_constants for name in node.outputs if name not in graph.outputs}
    if not suspects:
        return verifier
    trial = verify_graph(policy, graph, feed, drop_tensors(unused | suspects))
    confirmed = {
        name
        for node in graph.nodes
        if _has_mismatch(trial.results[node]) and not _has_mismatch(verifier.results[node])
        for consumer in (node, *trial.covered_nodes.get(node, ()))
        for name in suspects.intersection(consumer.dependencies)
    }
    return verify_graph(policy, graph, feed, drop_tensors(unused | (suspects - confirmed))) if confirmed else trial


def _is_different_input(given: Value, captured: Dump) -> bool:
    """Whether they differ by more than a capture in half precision would."""
    if not (isinstance(given, np.ndarray) and isinstance(captured, np.ndarray)):
        return False
    if given.dtype.kind not in "fiub" or captured.dtype.kind not in "fiub":
        return False
    return given.size != captured.size or not np.allclose(given.ravel(), captured.ravel(), 1e-2, 1e-4, equal_nan=True)


def _has_mismatch(result: VerificationResult) -> bool:
    return result.is_wrong or result.non_finite is not None
