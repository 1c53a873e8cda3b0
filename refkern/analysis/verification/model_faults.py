"""Experiments that clear the runtime: the cause is a float16 overflow, an endless loop or an invalid input."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.comparison import are_all_finite, compare_values
from refkern.analysis.verification.faults import Fault
from refkern.analysis.verification.findings import EndlessLoop
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.errors import ComputationError, RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, run_graph
from refkern.ir.graph import Graph, Node, Value, is_float_or_complex
from refkern.ir.traits import OpCategory
from refkern.reporting.findings import NodeRef
from refkern_kernels._arrays import Array

# The float64 result only has to be told apart from an overflowed one. The ops are verified separately.
_FLOAT64_MATCH_TOLERANCE = 0.01
_MIN_ENDLESS_ITERATIONS = 1000


class EndlessLoopError(RefkernError):
    """The runtime timed out on an input for which the reference does not terminate either."""

    def __init__(self, finding: EndlessLoop) -> None:
        super().__init__(finding.message)
        self.finding = finding


class UnsuitableInputError(RefkernError):
    """The runtime crashed on a generated input that the reference rejects too."""


def require_valid_input(runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value]) -> None:
    try:
        run_graph(graph, feed, runner.policy.create_context())
    except ComputationError as error:
        raise UnsuitableInputError(f"{runner.runtime.name} crashes on an input that is invalid for {error}") from None
    except RefkernError:
        pass


def find_overflowing_nodes(runner: RuntimeRunner, fault: Fault) -> list[Node]:
    """The nodes that overflow float16, if the runtime's output is what the model computes without the overflow."""
    graph, feed, name = fault.graph, fault.feed, fault.output_name
    nodes: dict[Node, None] = {}

    def record_overflow(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        halves = [y for y in results if isinstance(y, np.ndarray) and y.dtype == np.float16]
        if any(np.isinf(y).any() for y in halves) and are_all_finite(operands):
            top_level_caller = frame.path[1].caller if frame.parent else None
            nodes[top_level_caller or executor.node] = None

    with contextlib.suppress(RefkernError):
        overflowed = run_graph(graph, feed, runner.policy.create_context(), observer=record_overflow)[name]
        if nodes and isinstance(overflowed, np.ndarray):
            context = replace(runner.policy.create_context(), precision="float64")
            expected = np.asarray(run_graph(graph, feed, context)[name]).astype(overflowed.dtype)
            if _is_similar(expected, runner.run(graph, feed).tensors[name]) and not _is_similar(expected, overflowed):
                return list(nodes)
    return []


def require_termination(runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value]) -> None:
    """Raise EndlessLoopError if the reference is still in a loop after a fraction of the runtime's timeout."""
    if not any(node.subgraphs or node.category is OpCategory.SWITCH for node in graph.nodes):
        return
    start, timeout = time.monotonic(), runner.session.timeout
    frames: list[Frame] = []

    def enforce_deadline(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        frames[:] = frame.path
        is_long_loop = frames[0].iteration_count >= _MIN_ENDLESS_ITERATIONS
        if time.monotonic() - start > (timeout / 8 if is_long_loop else timeout):
            raise RefkernError("The reference timed out.")

    try:
        run_graph(graph, feed, runner.policy.create_context(), observer=enforce_deadline)
    except RefkernError:
        is_in_loop = any(frame.iteration is not None and frame.caller for frame in frames)
        if is_in_loop and (loop := frames[1].caller) and frames[0].iteration_count >= _MIN_ENDLESS_ITERATIONS:
            finding = EndlessLoop(
                runtime=runner.runtime.name,
                nodes=[NodeRef.from_node(loop)],
                loop=loop,
                timeout=timeout,
                iteration_count=frames[0].iteration_count,
            )
            raise EndlessLoopError(finding) from None


def _is_similar(expected: Array, actual: Value) -> bool:
    def compute_tolerance(y: Array) -> float:
        if not is_float_or_complex(y):
            return 0
        return _FLOAT64_MATCH_TOLERANCE * np.abs(y).max(initial=0, where=np.isfinite(y))

    result = compare_values(expected, actual, compute_tolerance)
    return not result.is_wrong and result.non_finite is None
