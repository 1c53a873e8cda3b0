"""Verify a floating-point op against the error bounds of the algorithms and precisions that a runtime may use."""

from dataclasses import replace

import numpy as np

from refkern.analysis.numerics.comparison import VerificationResult, accept_mismatch, compare_arrays
from refkern.analysis.numerics.fft_convolution import verify_fft_convolution
from refkern.analysis.numerics.precision import BFLOAT16, ReducedPrecision, flush_subnormals
from refkern.analysis.numerics.reduced_products import (
    NEAREST,
    TRUNCATION,
    Rounding,
    is_float32_product,
    is_mostly_reproduced,
    iter_emulations,
)
from refkern.analysis.numerics.tolerance import TolerancePolicy, verify_within_bounds
from refkern.analysis.verification.channel_gain import verify_channel_gain, verify_noisy_gain
from refkern.analysis.verification.softmax_minimum import verify_softmax_minimum
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value, is_float_array
from refkern.ir.traits import WEIGHTED, OpCategory
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import Bounded

_WINOGRAD_RMS_RATIO = 0.075  # Of errors to their bounds.


def verify_float_op(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    if not (precision := policy.precision):
        result = _verify_floats(policy, executor, operands, actual)
    elif is_float32_product(executor, operands) and is_float_array(y := actual[0]) and y.dtype == np.float32:
        result = _verify_product(policy, precision, executor, operands, y)
    else:
        result = _verify_other_op(policy, precision, executor, operands, actual)
    return verify_fft_convolution(executor, operands, result) if result.is_wrong else result


def _verify_floats(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], actual: list[Value]
) -> VerificationResult:
    """Verify against the op's error bound, and if that fails, against those of other valid algorithms."""

    def verify(policy: TolerancePolicy, operands: list[Value] = operands, fused: bool = False) -> VerificationResult:
        result, bounds = verify_within_bounds(policy, executor, operands, actual, fused=fused)
        if result.verdict in ("rounding", "unchecked"):
            if policy.winograd_unit and _is_too_noisy_for_winograd(bounds[0], actual[0]):
                return VerificationResult("wrong")
            if result.verdict == "unchecked":
                result = verify_softmax_minimum(executor.node, operands, bounds[0], actual[0]) or result
            return verify_channel_gain(executor.node, operands, bounds[0], actual[0]) or result
        return result

    if not (result := verify(policy)).is_wrong:
        return result
    if not (other := verify(policy, fused=True)).is_wrong:
        return _add_reason(other, "float rounding, in a kernel fused with the op before")
    arithmetic = policy.get_arithmetic([*operands, *actual])
    # The bound of a product takes its operands' errors as independent, but flushing moves them all towards 0.
    flushed = flush_subnormals(operands, arithmetic.smallest) if executor.node.category in WEIGHTED else None
    if flushed and not (other := verify(policy, flushed)).is_wrong:
        return accept_mismatch(result.mismatch, "subnormal operands, flushed to 0") if other.is_verified else other
    if executor.node.category is OpCategory.CONVOLUTION:
        other = verify(replace(policy, winograd_unit=arithmetic.unit + arithmetic.factor_unit))
        if not other.is_wrong:
            return _add_reason(other, "float rounding, as in a Winograd convolution")
    return result


def _is_too_noisy_for_winograd(bound: Value | Bounded, actual: Value) -> bool:
    """Only rare elements, at a corner of their tile, come near that bound."""
    if not isinstance(bound, Bounded) or not is_float_array(actual) or actual.shape != bound.shape:
        return False
    ratios = np.nan_to_num((actual - bound.value) / bound.error, posinf=0, neginf=0)
    return bool(np.sqrt(np.mean(ratios**2)) > _WINOGRAD_RMS_RATIO + 1 / ratios.size**0.5)


def _verify_other_op(
    policy: TolerancePolicy,
    precision: ReducedPrecision,
    executor: NodeExecutor,
    operands: list[Value],
    actual: list[Value],
) -> VerificationResult:
    """Runtimes mix precisions, so an op gets the bounds of 16-bit storage only if its values show that."""
    may_be_stored = any(map(precision.is_storage_of, [*actual, *operands[:1]]))
    if not precision.storage_type or may_be_stored or not all(y is None or is_float_array(y) for y in actual):
        return _verify_floats(policy, executor, operands, actual)
    policy = replace(policy, has_float32_storage=not policy.float16)
    if not (result := _verify_floats(policy, executor, operands, actual)).is_wrong:
        return result
    # The op may read 16-bit operands and write float32.
    narrowed = Rounding(np.rint, includes_bias=True).apply(precision, operands)
    return result if (other := _verify_floats(policy, executor, narrowed, actual)).is_wrong else other


def _verify_product(
    policy: TolerancePolicy, precision: ReducedPrecision, executor: NodeExecutor, operands: list[Value], actual: Array
) -> VerificationResult:
    """Verify against an emulation, or against the bound of any algorithm if the kernel is evidently a noisier one."""
    reason, is_stored = f"{precision.name} arithmetic", precision.is_storage_of(actual)
    closest, smallest_error = None, np.inf
    # A product that was left in float32 may still be a Winograd convolution.
    for bound in iter_emulations(replace(policy, winograd_unit=2**-24), executor, operands, is_stored=is_stored):
        result = compare_arrays(bound.value.astype(actual.dtype), bound.value, bound.error, actual, operands)
        if actual.shape != bound.shape:
            return result
        if not result.is_wrong:
            return verify_noisy_gain(bound.value, actual) or _add_reason(result, reason)
        if (error := np.nanmean(np.abs(actual - bound.value))) < smallest_error:
            closest, smallest_error = (bound.value, result), error
    if closest and is_mostly_reproduced(precision, closest[0], actual, is_stored=is_stored):
        return closest[1]
    policy = replace(policy, has_float32_storage=not (is_stored or policy.float16))
    result = _verify_floats(policy, executor, operands, [actual])
    if closest and not result.is_wrong:
        if precision is not BFLOAT16 and _matches_bfloat16(executor, operands, actual):
            return closest[1]  # Its errors are no larger than a Winograd convolution's, but have another cause.
        return verify_noisy_gain(closest[0], actual) or _add_reason(result, reason)
    return result


def _matches_bfloat16(executor: NodeExecutor, operands: list[Value], actual: Array) -> bool:
    products = (executor(rounding.apply(BFLOAT16, operands))[0] for rounding in (NEAREST, TRUNCATION))
    is_stored = BFLOAT16.is_storage_of(actual)
    return any(is_mostly_reproduced(BFLOAT16, np.asarray(y), actual, is_stored=is_stored) for y in products)


def _add_reason(result: VerificationResult, reason: str) -> VerificationResult:
    return replace(result, reason=reason) if result.verdict == "rounding" and not result.non_finite else result
