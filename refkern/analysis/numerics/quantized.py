"""Verify a quantized op: against the known rounding rules first, and otherwise against its unrounded result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import (
    NON_FINITE_DIFFERENCE,
    ExactMatch,
    Mismatch,
    VerificationResult,
    accept_mismatch,
    combine_results,
    compare_arrays,
    compare_values,
)
from refkern.analysis.numerics.discrimination import estimate_typical_magnitude, pool_errors
from refkern.analysis.numerics.signal_loss import compute_scale_ratio, describe_signal_loss
from refkern.analysis.numerics.systematic_error import has_systematic_error
from refkern.analysis.numerics.tolerance import TolerancePolicy, preserve_state, verify_within_bounds
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value, is_float_or_complex
from refkern.runtimes import RUNTIMES
from refkern_kernels._arrays import Array, get_integer_range

DOUBLE_ROUNDING_ERROR = 0.75  # The largest error of two roundings in a row, in LSB.
_MAX_DEFINED_INPUT = 1e6  # A larger float may overflow int32 when it is divided by a scale.


class _ProfileRecorder:
    """A profile that records which of its rules an adapter reads."""

    def __init__(self, profile: object) -> None:
        self._profile = profile
        self.rules: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        return self.rules.setdefault(name, getattr(self._profile, name))


@dataclass
class KnownRule:
    """An op's outputs under the profile `like`."""

    like: str
    description: str
    executor: NodeExecutor
    outputs: list[Array]


def verify_quantized(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    rules: list[KnownRule] = []
    unchecked: list[VerificationResult] = []
    for rule in iter_known_rules(policy, executor, operands):
        rules.append(rule)
        result = _compare_with_rule(policy, rule, operands, actual)
        if result.is_verified:
            break
        if result.verdict == "unchecked":
            unchecked.append(result)
    else:
        return unchecked[0] if unchecked else _verify_unknown_rule(policy, executor, operands, rules, actual)
    if _are_equal(rule.outputs, actual):
        result.exact_match = ExactMatch(rule.like, rule.description)
    # "exact" means equal to what `refkern run` gives, which follows the default profile.
    may_differ_from_default = rule.like != policy.default_like and (rule.description or len(rules) > 1)
    if may_differ_from_default and not _matches_default_profile(policy, executor, operands, actual):
        relation = "bit-exact with" if result.exact_match else "within float rounding of"
        result.verdict = "rounding"
        result.reason = f"{relation} {rule.description or 'the arithmetic'}, as in profile {rule.like}"
    unrounded = compute_unrounded_outputs(policy, executor, operands, rules[0].outputs)
    result.signal_loss = describe_signal_loss(executor, operands, unrounded[0], rule.outputs[0])
    return result


def iter_known_rules(policy: TolerancePolicy, executor: NodeExecutor, operands: Sequence[Value]) -> Iterator[KnownRule]:
    """The op's outputs under each distinct profile, the runtime's own first."""
    tried: list[dict[str, object]] = []
    for like in dict.fromkeys([policy.like, *policy.format.profiles]):
        profile = policy.format.profiles[like]
        if any(all(getattr(profile, name) == rule for name, rule in rules.items()) for rules in tried):
            continue
        recorder = _ProfileRecorder(profile)
        variant = NodeExecutor(executor.node, executor.graph, replace(executor.context, profile=recorder))
        try:
            with preserve_state(variant):
                outputs: list[Any] = variant(operands)
        except RefkernError:
            if like == policy.like:
                raise
            continue
        tried.append(recorder.rules)
        names = dict.fromkeys(str(rule) for rule in recorder.rules.values() if not isinstance(rule, int | float | None))
        yield KnownRule(like, "; ".join(names), variant, outputs)


def compute_unrounded_outputs(
    policy: TolerancePolicy, executor: NodeExecutor, operands: Sequence[Value], outputs: Sequence[Array]
) -> list[Array | None]:
    """Each of the `outputs` before rounding, in LSB and clamped to its dtype's range; None where that is unknown."""
    try:
        unrounded = policy.format.compute_unrounded(executor, operands) or [None] * len(outputs)
    except RefkernError:
        return [None] * len(outputs)
    return [_clamp_to_dtype(values, y) for values, y in zip(unrounded, outputs)]


def compute_rule_error(unrounded: Array, known: Sequence[Array]) -> Array:
    """For each element, the largest error of the `known` outputs: at that element, or commonly in the tensor."""
    errors = np.fmax.reduce([np.abs(y.astype(float) - unrounded) for y in known])
    if is_float_or_complex(known[0]):
        return pool_errors(errors, unrounded)
    is_overflow = _is_overflow(errors, known[0].dtype)
    return np.where(is_overflow, errors, pool_errors(np.where(is_overflow, 0, errors)))


def compute_quantized_bound(executor: NodeExecutor, unrounded: Array, known: Sequence[Array]) -> Array:
    """The error bound of an unknown rounding rule, in LSB."""
    float32_error = 2e-7 * (np.abs(unrounded) + 255 * compute_scale_ratio(executor))
    return np.maximum(DOUBLE_ROUNDING_ERROR, compute_rule_error(unrounded, known)) + 0.01 + float32_error


def _compare_with_rule(
    policy: TolerancePolicy, rule: KnownRule, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    results = [compare_values(y, y if other is None else other) for y, other in zip(rule.outputs, actual)]
    if any(is_float_or_complex(y) and result.verdict != "exact" for y, result in zip(rule.outputs, results)):
        return verify_within_bounds(policy, rule.executor, operands, actual, results=rule.outputs)[0]
    return combine_results(results)


def _matches_default_profile(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], actual: list[Value]
) -> bool:
    context = replace(executor.context, profile=policy.format.profiles[policy.default_like])
    default_executor = NodeExecutor(executor.node, executor.graph, context)
    with preserve_state(default_executor):
        return _are_equal(default_executor(operands), actual)


def _are_equal(outputs: Sequence[Value], actual: Sequence[Value]) -> bool:
    return all(other is None or np.array_equal(np.asarray(y), np.asarray(other)) for y, other in zip(outputs, actual))


def _verify_unknown_rule(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], rules: list[KnownRule], actual: list[Value]
) -> VerificationResult:
    unrounded = compute_unrounded_outputs(policy, executor, operands, rules[0].outputs)
    known = zip(*(rule.outputs for rule in rules))
    result = combine_results(
        [_verify_by_distance(executor, operands, *output) for output in zip(unrounded, known, actual)]
    )
    if _is_caused_by_int16_fractions(policy, executor, operands, rules[0].outputs, result):
        return VerificationResult("rounding", "a 16-bit operand, held with more bits than were captured")
    return result


def _verify_by_distance(
    executor: NodeExecutor, operands: list[Value], unrounded: Array | None, known: Sequence[Array], actual: Value
) -> VerificationResult:
    rounded = known[0]
    if not isinstance(actual, np.ndarray) or actual.shape != rounded.shape or rounded.dtype.kind == "b":
        return compare_values(rounded, rounded if actual is None else actual)
    expected = rounded.astype(float) if unrounded is None else unrounded
    is_hybrid = is_float_or_complex(rounded)
    if is_hybrid:  # The runtime quantized the activations dynamically, by a scheme that is not a known one.
        float32_error = 4 * np.finfo(np.float32).eps * (np.abs(expected) + 4 * estimate_typical_magnitude(expected))
        error_bound = 2 * compute_rule_error(expected, known) + float32_error
        result = compare_arrays(rounded, expected, error_bound, actual, operands)
    elif unrounded is None:
        error_bound = np.maximum(1.0, compute_rule_error(expected, _drop_overflows(expected, known, actual)))
        result = compare_arrays(rounded, expected, error_bound, actual)
    else:
        error_bound = compute_quantized_bound(executor, expected, _drop_overflows(expected, known, actual))
        result = _accept_undefined(compare_arrays(rounded, expected, error_bound, actual), operands[0])
    is_within_bound = result.verdict == "rounding" or (result.verdict == "unchecked" and not result.non_finite)
    if is_within_bound and not is_hybrid and has_systematic_error(unrounded, known, actual):
        mismatch = Mismatch(actual != rounded, expected, actual.astype(float), np.full(rounded.shape, 0.5))
        return VerificationResult("wrong", "", 1.0, mismatch)
    if result.verdict == "rounding" and not result.non_finite:
        result.reason = "an unknown rule that is as accurate as the known ones"
    return result


def _clamp_to_dtype(unrounded: Value, output: Array) -> Array | None:
    if unrounded is None or (values := np.asarray(unrounded)).shape != output.shape:
        return None
    if is_float_or_complex(output) or output.dtype.kind == "b":
        return values
    return np.asarray(np.clip(values, *get_integer_range(output.dtype)))


def _is_overflow(errors: Array, dtype: np.dtype) -> Array:
    """A known rule that errs by an eighth of the dtype's range has overflowed, which is no rounding."""
    low, high = get_integer_range(dtype)
    return errors > max((high - low) / 8, 2)


def _drop_overflows(expected: Array, known: Sequence[Array], actual: Array) -> list[Array]:
    """The `known` outputs, with each overflowed element that `actual` does not share set to the expected value.

    An overflow makes the value that it gives acceptable, but not every value between that and the expected one.
    """
    nearest = np.nan_to_num(np.rint(expected)).astype(actual.dtype)
    return [
        np.where(_is_overflow(np.abs(y - expected), y.dtype) & (np.abs(y.astype(float) - actual) > 1), nearest, y)
        for y in known
    ]


def _accept_undefined(result: VerificationResult, x: Value) -> VerificationResult:
    """Quantizing a NaN, an infinity or a number beyond int32 is undefined in C, so any value may result."""
    if result.mismatch and is_float_or_complex(x) and x.shape == result.mismatch.mask.shape:
        is_defined = np.abs(x) < _MAX_DEFINED_INPUT
        if not (result.mismatch.mask & is_defined).any():
            return replace(accept_mismatch(result.mismatch, NON_FINITE_DIFFERENCE), non_finite=result.mismatch)
    return result


def _is_caused_by_int16_fractions(
    policy: TolerancePolicy,
    executor: NodeExecutor,
    operands: list[Value],
    outputs: list[Array],
    result: VerificationResult,
) -> bool:
    """Whether the errors are within the effect of perturbing each computed 16-bit operand by 1 LSB."""
    runtime, mismatch = RUNTIMES.get(policy.runtime or ""), result.mismatch
    names = {x.name for x in executor.inputs if x.dtype == np.int16 and x.name in executor.graph.producers}
    # A systematic error has a ratio of 1, and stays wrong.
    if not (runtime and runtime.keeps_int16_fractions and names and mismatch and result.error_ratio > 1):
        return False
    random = np.random.default_rng(0)

    def perturb(name: str, x: Value) -> Value:
        if name not in names or not isinstance(x, np.ndarray):
            return x
        return (x + random.choice([-1, 1], x.shape)).clip(*get_integer_range(x.dtype)).astype(x.dtype)

    trials = (list(map(perturb, executor.node.inputs, operands)) for _ in range(4))
    perturbed = [compute_unrounded_outputs(policy, executor, trial, outputs)[mismatch.output_index] for trial in trials]
    change = compute_rule_error(mismatch.expected, [y for y in perturbed if y is not None] or [mismatch.expected])
    rounded = outputs[mismatch.output_index]
    return compare_arrays(rounded, mismatch.expected, mismatch.error_bound + change, mismatch.actual).is_verified
