"""Verify a runtime on one graph and one input: collect its tensors, verify them, and diagnose what is wrong."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from refkern.analysis.verification.collection import collect_tensors
from refkern.analysis.verification.diagnosis import record_node_results, require_faithful_copy
from refkern.analysis.verification.findings import WrongOp
from refkern.analysis.verification.graph_verifier import verify_graph
from refkern.analysis.verification.original_file import verify_original_file
from refkern.analysis.verification.reduced_precision import verify_in_detected_arithmetic
from refkern.analysis.verification.repeatability import verify_second_run
from refkern.analysis.verification.results import MAX_DIAGNOSED_FAULTS, SampleResult
from refkern.analysis.verification.runner import RuntimeRunner, is_fully_exposed
from refkern.analysis.verification.state import CarriedState
from refkern.analysis.verification.unmodified_model import (
    record_unmodified_failure,
    verify_later_invocation,
    verify_unmodified_model,
)
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, run_graph
from refkern.ir.graph import Graph, Value
from refkern.ir.subgraph import build_subgraph
from refkern.runtimes.session import InferenceResult, RuntimeFailure

_MAX_BODY_RUNS = 10


class StateLostError(RefkernError):
    """The driver loaded the model anew between two steps."""


def verify_sample(
    runner: RuntimeRunner,
    sample: SampleResult,
    advance: Callable[[], None] = lambda: None,
    state: CarriedState | None = None,
    *,
    is_repeated: bool = False,
) -> SampleResult:
    """Fill in `sample`, and advance `state` by one step. With `is_repeated`, the unmodified model runs twice."""
    graph, feed = sample.graph, sample.feed
    carried = CarriedState(dict(state.resources), dict(state.variables)) if state and sample.step > 1 else None

    # Collect. If the outputs are the only tensors, one run is both the exposed and the unmodified one.
    shared_run = runner.try_run(graph, feed, reuse=True) if is_fully_exposed(graph) else None
    capture = collect_tensors(runner, sample, shared_run)
    has_failed_to_run = bool(sample.errors)
    if carried and runner.get_invocation_count(graph, exposed=not shared_run) != sample.step:
        if has_failed_to_run:
            return sample
        raise StateLostError("the driver does not keep the model loaded between runs, so its state is lost")

    # Verify each op, while the runtime runs the unmodified model.
    def run_unmodified_model() -> list[InferenceResult | RuntimeFailure]:
        first = shared_run or runner.try_run(graph, feed, reuse=True)
        repeats = is_repeated and isinstance(first, InferenceResult)
        return [first, runner.try_run(graph, feed, reuse=True)] if repeats else [first]

    pending_runs = _run_in_background(run_unmodified_model)
    operands = {**capture.feed, **(state.variables if state else {})}
    verifier = verify_graph(
        runner.policy, capture.graph, operands, capture.tensors, advance, state.resources if state else None
    )
    verifier = verify_in_detected_arithmetic(verifier)
    unmodified_run, *second_runs = pending_runs.result()
    if state:
        state.update_variables(verifier)

    # Diagnose the wrong ops.
    record_node_results(sample, verifier, runner, has_carried_state=carried is not None)
    for case in sample.failure_cases[:MAX_DIAGNOSED_FAULTS]:
        if isinstance(case.finding, WrongOp) and case.finding.node.subgraphs and not case.needs_state:
            _verify_body(runner, case.finding, case.graph, case.feed)

    # Verify the unmodified model, whose optimizations may differ.
    if isinstance(unmodified_run, RuntimeFailure):
        if not has_failed_to_run:
            record_unmodified_failure(runner, sample, unmodified_run, verifier.values)
        return sample
    sample.driver_facts, sample.outputs = unmodified_run.facts, unmodified_run.tensors
    if sample.errors or any(isinstance(error, WrongOp) for error in sample.known_errors):
        if sample.find_new_errors() and unmodified_run is not shared_run and not carried:
            require_faithful_copy(runner, graph, feed, unmodified_run)
    elif carried:
        verify_later_invocation(runner, sample, capture.tensors, carried)
    else:
        values = {**verifier.values, **capture.tensors}
        verify_unmodified_model(runner, sample, sample.outputs, capture.tensors, values, verifier.uncomputable_nodes)
    if second_runs and not sample.errors:
        sample.findings += verify_second_run(runner, graph, feed, unmodified_run, second_runs[0])
    # This loads the file anew, and a fault in reading it would show on any input.
    if graph is runner.model.graph and runner.get_invocation_count(graph) <= 1 + is_repeated:
        sample.findings += verify_original_file(runner, feed, unmodified_run.tensors)
    return sample


def _run_in_background[T](run: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    return future


def _verify_body(runner: RuntimeRunner, finding: WrongOp, graph: Graph, feed: Mapping[str, Value]) -> None:
    """No runtime exposes the tensors of a branch or loop body, so its first iterations are verified as models."""
    bodies: dict[Frame, Graph] = {}

    def record_body(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        if frame.parent and not frame.parent.parent and len(bodies) < _MAX_BODY_RUNS:
            bodies[frame] = executor.graph

    with contextlib.suppress(RefkernError):
        run_graph(graph, feed, runner.policy.create_context(), observer=record_body, keep_all=True)
        for frame, body in bodies.items():
            sample = verify_sample(runner, SampleResult(*build_subgraph(body, body.nodes, body.outputs, frame.values)))
            if errors := [case.finding for case in sample.failure_cases]:
                # An op that is correct in isolation may only be affected by one that writes out of bounds.
                error = min(errors, key=lambda error: isinstance(error, WrongOp) and error.is_correct_in_isolation)
                finding.body_error, finding.body_iteration = error, frame.iteration
                finding.nodes[:0] = [replace(node, iteration=frame.iteration) for node in error.nodes]
                break
        finding.is_body_verified = True
        finding.attribution = finding.body_error.attribution if finding.body_error else "unknown"
