"""Verify one op on the operands that the runtime gave it."""

import contextlib
from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.comparison import (
    NON_FINITE_DIFFERENCE,
    Mismatch,
    VerificationResult,
    accept_mismatch,
    are_equal,
    combine_results,
    compare_values,
)
from refkern.analysis.numerics.quantized import verify_quantized
from refkern.analysis.numerics.tolerance import TolerancePolicy, preserve_state
from refkern.analysis.verification.exactness import find_inexact_output
from refkern.analysis.verification.float_verifier import verify_float_op
from refkern.analysis.verification.spurious_nan import verify_non_finite
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Graph, Node, Value, is_float_array, is_float_or_complex
from refkern.ir.traits import WEIGHTED
from refkern_kernels._arrays import Array

NOT_CAPTURED = "its output was not captured"
_MIN_LAYER_ELEMENTS = 4096


def verify_node(
    policy: TolerancePolicy, graph: Graph, node: Node, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    """`actual` has None for each output that was not captured."""
    if all(y is None for y in actual):
        return VerificationResult("unchecked", NOT_CAPTURED)
    result = _verify_accuracy(policy, graph, node, operands, actual)
    return result if result.is_wrong else find_inexact_output(policy, graph, node, operands, actual) or result


def _verify_accuracy(
    policy: TolerancePolicy, graph: Graph, node: Node, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    executor = NodeExecutor(node, graph, policy.create_context())
    if executor.adapter.kind == "quantized":
        return verify_quantized(policy, executor, operands, actual)
    result = _verify_unquantized(policy, executor, operands, actual)
    if not result.is_wrong:
        return (result.non_finite and verify_non_finite(executor, operands, result.non_finite)) or result
    if executor.adapter.tie and (tie := _verify_tie(executor, operands, actual, result.mismatch)):
        return tie
    if executor.adapter.kind == "exact" and _is_caused_by_extra_precision(executor, operands, actual):
        return accept_mismatch(result.mismatch, "a half-precision operand, held with more bits than were captured")
    return result


def _verify_unquantized(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    # A bound costs more than a result, so test for equality first, except in a layer, whose sums are never equal.
    is_large = any(is_float_or_complex(x) and x.size > _MIN_LAYER_ELEMENTS for x in operands)
    is_layer = is_large and executor.node.category in WEIGHTED
    if executor.adapter.kind == "exact" or not is_layer:
        with preserve_state(executor):
            expected = executor(operands)
        pairs = [(y, y if other is None else other) for y, other in zip(expected, actual)]
        if executor.adapter.kind == "exact" or not any(map(is_float_or_complex, [*operands, *expected])):
            return combine_results([_compare_exactly(policy, operands, y, other) for y, other in pairs])
        if all(isinstance(y, np.ndarray) and are_equal(y, np.asarray(other)) for y, other in pairs):
            return VerificationResult("exact")

    return verify_float_op(policy, executor, operands, actual)


def _compare_exactly(
    policy: TolerancePolicy, operands: list[Value], expected: Value, actual: Value
) -> VerificationResult:
    result = compare_values(expected, actual, policy.compute_copy_error)
    if not result.mismatch or is_float_or_complex(expected):
        return result
    if isinstance(expected, np.ndarray) and expected.dtype == np.int64:
        is_sentinel = np.abs(expected.astype(float)) >= 2**62
        if np.array_equal(np.where(is_sentinel, expected.clip(-(2**31), 2**31 - 1), expected), np.asarray(actual)):
            return VerificationResult("rounding", 'an int64 that means "to the end", held in 32 bits')
    return _accept_undefined(operands, expected, result.mismatch) or result


def _accept_undefined(operands: list[Value], expected: Value, mismatch: Mismatch) -> VerificationResult | None:
    """No format defines how NaN sorts or compares, or what integer it or an infinity is cast to."""
    is_predicate = isinstance(expected, np.ndarray) and expected.dtype == np.bool_
    is_undefined = np.zeros(mismatch.mask.shape, bool)
    for x in filter(is_float_array, operands):
        try:
            is_undefined |= np.broadcast_to(np.isnan(x) if is_predicate else ~np.isfinite(x), is_undefined.shape)
        except ValueError:  # The op is not elementwise, so a NaN may affect any output.
            is_undefined |= np.isnan(x).any()
    if (mismatch.mask & ~is_undefined).any():
        return None
    return replace(accept_mismatch(mismatch, NON_FINITE_DIFFERENCE), non_finite=mismatch)


def _is_caused_by_extra_precision(executor: NodeExecutor, operands: list[Value], actual: list[Value]) -> bool:
    """Whether a cast, floor or comparison lies between its results for values that round to its float16 operands."""
    halves = {index: x for index, x in enumerate(operands) if isinstance(x, np.ndarray) and x.dtype == np.float16}
    y = actual[0]
    if not halves or len(actual) != 1 or not isinstance(y, np.ndarray) or y.dtype.kind not in "fiub":
        return False

    def compute_perturbed(sign: int) -> Array:
        """The result with each float16 operand moved by half an ULP, in alternating directions."""
        perturbed = list(operands)
        for index, x in halves.items():
            perturbed[index] = (x.astype(np.float32) + np.nextafter(x, sign * (-1) ** index * np.float16(np.inf))) / 2
        return np.asarray(executor(perturbed)[0])

    with contextlib.suppress(RefkernError, ValueError):
        results = np.stack([np.asarray(executor(operands)[0]), compute_perturbed(-1), compute_perturbed(1)])
        return results.shape[1:] == y.shape and not ((y < results.min(0)) | ~(y <= results.max(0))).any()
    return False


def _verify_tie(
    executor: NodeExecutor, operands: list[Value], actual: list[Value], mismatch: Mismatch | None
) -> VerificationResult | None:
    """The verdict on outputs that the op's definition allows besides the expected ones; None if it does not."""
    reason = "a tie, broken the other way"
    outputs = [y if other is None else other for y, other in zip(executor(operands), actual)]
    if not _is_tie(executor, operands, outputs):
        return None
    if mismatch is None or (y := np.asarray(outputs[mismatch.output_index])).dtype.kind not in "iu":
        return VerificationResult("rounding", reason)
    outputs[mismatch.output_index] = np.asarray(np.where(mismatch.mask, y ^ 64, y))
    if _is_tie(executor, operands, outputs):  # Unrelated values pass too, as after an undefined cast.
        return accept_mismatch(mismatch, reason)
    # NumPy takes a negative index or count from the end, which no format means.
    return None if (y < 0).any() and not (mismatch.expected < 0).any() else VerificationResult("rounding", reason)


def _is_tie(executor: NodeExecutor, operands: list[Value], outputs: list[Value]) -> bool:
    assert executor.adapter.tie
    with contextlib.suppress(IndexError, ValueError):  # An actual output may not even be a valid index.
        return executor.adapter.tie(executor, outputs, *operands, **executor.node.attributes)
    return False
