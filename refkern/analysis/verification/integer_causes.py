"""Known faults of integer kernels: in the accumulator, the padding and the requantization."""

from collections.abc import Callable, Iterator

import numpy as np

from refkern.analysis.numerics.quantized import iter_known_rules
from refkern.analysis.verification.clusters import ON_PADDING, describe_channels
from refkern.analysis.verification.wrong_output import Cause, Hypothesis, WrongOutput, is_reproduced
from refkern.execution.float_equivalent import FloatEquivalent
from refkern.execution.integer_layer import get_declared_output_stage
from refkern.ir.traits import LINEAR
from refkern_kernels._arrays import Array, get_integer_range, reshape_along
from refkern_kernels.rounding import DOUBLE, DOUBLE_UP, round_half_away

ACTIVATION_ATTRIBUTE = "fused_activation_function"
_MIN_TRUNCATED_ELEMENTS = 3
_MIN_TRUNCATION_SLACK = 1 / 16  # In LSB, for the rounding of intermediate results.
_TIE_RULES: dict[str, Callable[[Array], Array]] = {
    "up": lambda x: np.floor(x + 0.5),
    "away from zero": round_half_away,
    "to even": np.rint,
    "down": lambda x: np.ceil(x - 0.5),
    "toward zero": lambda x: np.sign(x) * np.ceil(np.abs(x) - 0.5),
}


def _match_accumulator_wraparound(wrong: WrongOutput) -> Cause | None:
    mismatch, limits = wrong.mismatch, get_integer_range(wrong.dtype)
    # Where the expected value is saturated, its accumulator is unknown.
    is_known = mismatch.mask & ~np.isin(mismatch.expected, limits)
    if not is_known.any():
        return None
    layer, shape = wrong.integer_layer, mismatch.mask.shape
    multiplier, zero_point = (
        layer.get_output_stage(shape) if layer else get_declared_output_stage(wrong.executor, shape)
    )
    accumulators = (mismatch.expected - zero_point) / multiplier
    for bit_count in (16, 32):
        predicted = (wrap_around(accumulators, bit_count) * multiplier + zero_point).clip(*limits)[is_known]
        actual_fraction, expected_fraction = (
            np.mean(np.abs(predicted - y[is_known]) <= 1) for y in (mismatch.actual, mismatch.expected)
        )
        if actual_fraction > 0.99 and expected_fraction < 0.01:
            return Cause(f"the values match an accumulator that wraps around at {bit_count} bits")
    return None


def _match_other_rounding_rule(wrong: WrongOutput) -> Cause | None:
    """A valid rule, which is a fault only if another one is required."""
    if not wrong.policy.exact_like:
        return None
    mismatch, requirement = wrong.mismatch, f"which is valid, but not the rule of {wrong.policy.exact_like}"
    for rule in iter_known_rules(wrong.policy, wrong.executor, wrong.operands):
        if rule.description and np.array_equal(rule.outputs[mismatch.output_index], mismatch.actual):
            return Cause(f"the values match the rounding of {rule.like} ({rule.description}), {requirement}")
    if (unrounded := _compute_unrounded(wrong)) is None:
        return None
    zero_point = _get_output_zero_point(wrong)
    scaled = unrounded - zero_point
    if layer := wrong.integer_layer:
        multiplier = layer.get_output_stage(scaled.shape)[0]
        for rounding in DOUBLE, DOUBLE_UP:  # Common in hand-written kernels, whether or not a profile has them.
            predicted = rounding(np.rint(scaled / multiplier), multiplier) + zero_point
            if _is_between(wrong, predicted, predicted):
                return Cause(f"the values match {rounding}, {requirement}")
    # A multiplier's own rounding error decides a value that is near a tie, but not on it.
    slack = np.where(scaled % 1 == 0.5, 0, 1e-6 * (1 + np.abs(scaled)))
    for direction, to_integer in _TIE_RULES.items():
        if _is_between(wrong, to_integer(scaled - slack) + zero_point, to_integer(scaled + slack) + zero_point):
            ties = "" if slack.all() else f" with ties {direction}"
            return Cause(f"the values match a single rounding to nearest{ties}, {requirement}")
    return None


def _match_truncation(wrong: WrongOutput) -> Cause | None:
    if (unrounded := _compute_unrounded(wrong)) is None:
        return None
    if np.count_nonzero(np.abs(wrong.mismatch.actual - _saturate(wrong, unrounded)) > 0.5) < _MIN_TRUNCATED_ELEMENTS:
        return None
    # A rounding multiplication before a truncating shift by n bits moves the threshold by 2^-(n + 1) <= multiplier.
    multiplier = wrong.integer_layer.get_output_stage(unrounded.shape)[0] if wrong.integer_layer else 0
    slack = np.clip(multiplier, _MIN_TRUNCATION_SLACK, 0.5)
    slack = slack + 2.0**-15 * np.abs(unrounded) * (wrong.dtype.itemsize > 1)  # For a 16-bit multiplier.

    def is_truncated(truncate: np.ufunc, origin: int) -> bool:
        return _is_between(wrong, *(truncate(unrounded - origin + sign * slack) + origin for sign in (-1, 1)))

    is_floor = is_truncated(np.floor, 0)
    is_toward_zero = is_truncated(np.trunc, _get_output_zero_point(wrong)) or is_truncated(np.trunc, 0)
    if not (is_floor or is_toward_zero):
        return None
    direction = " (toward -infinity, as by a right shift)" if is_floor else " (toward zero, as by a cast or a division)"
    # Without negative results, the two cannot be distinguished.
    return Cause(f"the values match truncation in place of rounding{direction * (is_floor != is_toward_zero)}")


def _match_missing_clamp(wrong: WrongOutput) -> Cause | None:
    low, high = get_integer_range(wrong.dtype)
    activation = wrong.executor.node.attributes.get(ACTIVATION_ATTRIBUTE, "NONE")
    for has_activation in (True, False) if activation != "NONE" else (True,):
        unrounded = _compute_unrounded(wrong, has_activation=has_activation)
        if unrounded is None or not ((unrounded < low) | (unrounded > high))[wrong.mismatch.mask].any():
            continue
        residual = wrap_around(wrong.mismatch.actual - unrounded, 8 * wrong.dtype.itemsize)
        if is_reproduced(wrong.mismatch, residual, _compute_tolerance(wrong, unrounded)):
            return build_wraparound_cause(wrong.dtype, "" if has_activation else activation)
    return None


def build_wraparound_cause(dtype: np.dtype, omitted_activation: str = "") -> Cause:
    low, high = get_integer_range(dtype)
    omitted = f"the fused {omitted_activation} is not applied, and " if omitted_activation else ""
    return Cause(
        f"the values match a missing clamp: {omitted}results outside [{low}, {high}] wrap around",
        location="only where the expected value saturates",
    )


def _match_zero_padding(wrong: WrongOutput) -> Cause | None:
    call, x = wrong.windowed_call, np.asarray(wrong.operands[0])
    if not (call and call.window.is_padded and x.size and call.input.dtype.kind in "iu"):
        return None
    zero_point = int(x.flat[0]) - int(call.input.flat[0])  # What the adapter subtracted.
    predicted = call.run_with_padding(-zero_point)
    if predicted.shape != wrong.mismatch.mask.shape:
        return None
    if not is_reproduced(wrong.mismatch, wrong.mismatch.actual - predicted, _compute_tolerance(wrong, predicted)):
        return None
    return build_padding_cause(zero_point)


def build_padding_cause(zero_point: int) -> Cause:
    correct_fill = f" in place of the input's zero point, {zero_point}" if zero_point else ""
    return Cause(f"the values match padding with 0{correct_fill}", location=f"only {ON_PADDING}")


def _match_single_multiplier(wrong: WrongOutput) -> Cause | None:
    if wrong.executor.node.category not in LINEAR or not (equivalent := _get_float_equivalent(wrong)):
        return None
    per_channel = (other.scale for other in equivalent.inputs.values() if other.scale.size > 1)
    scales, unrounded = next(per_channel, None), _compute_unrounded(wrong, has_activation=False)
    if scales is None or unrounded is None:
        return None
    mismatch, zero_point, layer = wrong.mismatch, _get_output_zero_point(wrong), wrong.integer_layer
    limits = layer.get_output_range(wrong.dtype) if layer else get_integer_range(wrong.dtype)
    for axis in (axis for axis, size in enumerate(unrounded.shape) if size == scales.size):
        unscaled = (unrounded - zero_point) / reshape_along(scales.astype(float), axis, unrounded.ndim)
        is_unsaturated = ~np.isin(mismatch.actual, limits)
        for scale, name in _iter_shared_scales(
            scales, unscaled[is_unsaturated], mismatch.actual[is_unsaturated] - zero_point
        ):
            predicted = (unscaled * scale + zero_point).clip(*limits)
            if is_reproduced(mismatch, mismatch.actual - predicted, _compute_tolerance(wrong, predicted)):
                return build_multiplier_cause(name, mismatch.mask, axis)
    return None


def build_multiplier_cause(multiplier_name: str, mask: Array, channel_axis: int) -> Cause:
    return Cause(
        f"the values match one multiplier for all channels ({multiplier_name}) in place of one per channel",
        location=describe_channels(mask, channel_axis),
    )


def _iter_shared_scales(scales: Array, unscaled: Array, actual: Array) -> Iterator[tuple[float, str]]:
    """Weight scales for which `unscaled * scale` may give `actual`, each with its name."""
    yield scales[0], "that of channel 0"
    fitted = float(np.sum(unscaled * actual) / np.sum(unscaled**2))
    channel = int(np.abs(scales - fitted).argmin())
    yield scales[channel], f"that of channel {channel}"
    yield fitted, f"for a weight scale of {fitted:.3g}"


def _match_zero_point_error(wrong: WrongOutput) -> Cause | None:
    mismatch = wrong.mismatch
    # An integer is an expected value that may be saturated.
    errors = (mismatch.actual - mismatch.expected)[np.abs(mismatch.expected - np.rint(mismatch.expected)) > 0]
    if errors.size < 8:
        return None
    offset = round(float(errors.mean()))
    if not offset or np.mean(np.abs(errors - offset) <= 0.76) <= 0.95:
        return None
    direction = "high" if offset > 0 else "low"
    return Cause(f"the values are {abs(offset):,} LSB too {direction} throughout, as from a wrong zero point")


def _compute_unrounded(wrong: WrongOutput, *, has_activation: bool = True) -> Array | None:
    """The output in LSB, neither rounded nor clamped to its dtype's range. None if that is unknown."""
    executor = wrong.executor
    if executor.adapter.kind != "quantized":
        return None
    if not has_activation and ACTIVATION_ATTRIBUTE in executor.node.attributes:
        executor = wrong.build_executor(**{ACTIVATION_ATTRIBUTE: "NONE"})
    outputs = wrong.policy.format.compute_unrounded(executor, wrong.operands)
    y = outputs[wrong.mismatch.output_index] if outputs else None
    return y if isinstance(y, np.ndarray) and y.shape == wrong.mismatch.mask.shape else None


def _get_float_equivalent(wrong: WrongOutput) -> FloatEquivalent | None:
    if wrong.executor.adapter.kind != "quantized":
        return None
    return wrong.policy.format.get_float_equivalent(wrong.executor, wrong.operands, wrong.actual_outputs)


def _get_output_zero_point(wrong: WrongOutput) -> int:
    """0 unless the output has exactly one."""
    equivalent = _get_float_equivalent(wrong)
    quantization = equivalent.outputs.get(wrong.mismatch.output_index) if equivalent else None
    return int(quantization.zero_point.item()) if quantization and quantization.zero_point.size == 1 else 0


def _compute_tolerance(wrong: WrongOutput, predicted: Array) -> Array | float:
    """How far a valid rounding rule may be from `predicted`, even with a 16-bit multiplier."""
    if wrong.executor.adapter.kind != "quantized":
        return 0
    return np.maximum(wrong.mismatch.error_bound, 1) + 2.0**-15 * np.abs(predicted.astype(float))


def _is_between(wrong: WrongOutput, low: Array, high: Array) -> bool:
    """Whether every actual value is between the saturated `low` and `high`."""
    actual = wrong.mismatch.actual
    return bool(np.all((_saturate(wrong, low) <= actual) & (actual <= _saturate(wrong, high))))


def _saturate(wrong: WrongOutput, y: Array) -> Array:
    """Clamp to the dtype's range. The limits of a fused activation are quantized by rounding, even if `y` is not."""
    layer = wrong.integer_layer
    return y.clip(*(layer.get_output_range(wrong.dtype) if layer else get_integer_range(wrong.dtype)))


def wrap_around(x: Array, bit_count: int) -> Array:
    return np.asarray((x + 2.0 ** (bit_count - 1)) % 2.0**bit_count - 2.0 ** (bit_count - 1))


# In the order in which they are tested.
INTEGER_HYPOTHESES: list[Hypothesis] = [
    _match_other_rounding_rule,
    _match_truncation,
    _match_missing_clamp,
    _match_accumulator_wraparound,
    _match_zero_padding,
    _match_single_multiplier,
    _match_zero_point_error,
]
