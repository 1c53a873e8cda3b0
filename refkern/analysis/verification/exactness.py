"""`--exact-like`: integer results must equal those of one profile, not merely be as accurate."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult, combine_results, compare_values
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.errors import RefkernError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame, run_graph
from refkern.ir.graph import Graph, Node, Value, is_float_or_complex
from refkern.ir.traits import OpCategory

_UNCAPTURED_FLOATS = "bit-exactness cannot be tested after float arithmetic whose result was not captured"


def find_inexact_output(
    policy: TolerancePolicy, graph: Graph, node: Node, operands: Sequence[Value], actual: Sequence[Value]
) -> VerificationResult | None:
    """The verdict `wrong` if an integer output of `node` differs from that of the required profile."""
    if not policy.exact_like or not any(map(_is_integer_array, actual)):
        return None
    expected = NodeExecutor(node, graph, _create_context(policy))(operands)
    result = combine_results([_compare_integers(policy, *pair) for pair in zip(expected, actual)])
    return result if result.is_wrong else None


def require_exact_tensors(
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    actual: Mapping[str, Value],
    state: dict[Any, Any] | None,
    results: dict[str, VerificationResult],
) -> dict[str, VerificationResult]:
    """Revise the `results` from propagated error, with no tolerance for integers."""
    context = _create_context(policy)
    if state is not None:  # The profile's variables may differ from those of the run above.
        context.state = state.setdefault(ExecutionContext, {})
    expected = _compute_reproducible_tensors(graph, feed, actual, context)
    for name, result in results.items():
        if not _is_integer_array(actual[name]):
            continue
        if name in expected:
            results[name] = _compare_integers(policy, expected[name], actual[name])
        elif result.verdict == "rounding":
            results[name] = VerificationResult("unchecked", _UNCAPTURED_FLOATS)
    return results


def _compute_reproducible_tensors(
    graph: Graph, feed: Mapping[str, Value], actual: Mapping[str, Value], context: ExecutionContext
) -> dict[str, Value]:
    """Each tensor of `actual` that follows from the earlier ones without float arithmetic, in which runtimes differ."""
    expected: dict[str, Value] = {}
    inexact: set[str] = set()
    has_inexact_body = False

    def observe(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        nonlocal has_inexact_body
        node = executor.node
        is_float_arithmetic = (
            executor.adapter.kind != "exact"
            and node.category is not OpCategory.DEQUANTIZE
            and any(map(is_float_or_complex, results))
        )
        if frame.parent:
            has_inexact_body |= is_float_arithmetic
            return
        is_exact = not (is_float_arithmetic or has_inexact_body) and inexact.isdisjoint(node.dependencies)
        has_inexact_body = False
        for index, name in enumerate(node.outputs):
            if name in actual and is_exact:
                expected[name] = results[index]
            if name in actual and getattr(actual[name], "shape", None) == getattr(results[index], "shape", False):
                results[index] = actual[name]
            elif not is_exact:
                inexact.add(name)

    with contextlib.suppress(RefkernError):  # A wrong tensor may make a later op fail.
        run_graph(graph, feed, context, observer=observe)
    return expected


def _compare_integers(policy: TolerancePolicy, expected: Value, actual: Value) -> VerificationResult:
    if not _is_integer_array(expected) or actual is None:
        return VerificationResult("exact")
    result = compare_values(expected, actual)
    return replace(result, reason=f"not bit-exact with {policy.exact_like}") if result.mismatch else result


def _create_context(policy: TolerancePolicy) -> ExecutionContext:
    return replace(policy.create_context(), profile=policy.format.get_profile(policy.exact_like))


def _is_integer_array(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"
