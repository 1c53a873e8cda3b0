"""The integer arithmetic from an accumulator to a quantized value, under one runtime's rounding rule."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from refkern.analysis.explanation.activations import get_quantized_range
from refkern.analysis.explanation.derivation import Derivation, Scalar, Step, format_value
from refkern.analysis.explanation.recording import bind_arguments, record_calls
from refkern.execution.executor import NodeExecutor
from refkern_kernels import convolution, products, rounding
from refkern_kernels._backend.observation import observable
from refkern_kernels.output_stage import Requantize, SplitChannels
from refkern_kernels.rounding import Rounding

STAGED_KERNELS = (convolution.conv, convolution.conv_transpose, products.dense)  # Their last parameter is the stage.


def derive_rescaling(rule: Rounding, x: Scalar, a: Scalar, b: Scalar = 1.0, divisor: Scalar = 1.0) -> Iterator[Step]:
    """round(x * a * b / divisor), with one step per rounding."""
    factor, exponent = rule.derive(a, b, divisor)
    result, multiplier = int(rule(np.array(x), a, b, divisor)), np.float64(a) * np.float64(b) / np.float64(divisor)
    ratio = format_value(a) + (f" * {format_value(b)}" if b != 1 else "")
    ratio += f" / {format_value(divisor)}" if divisor != 1 else ""
    if rule.overflows(x, a, b, divisor):
        yield Step("real multiplier", ratio, multiplier)
        yield Step("rescaled", f"{x} * multiplier, which overflows a runtime's integers", result)
    elif not rule.bits:
        yield Step("multiplier", f"{ratio} in {np.asarray(factor).dtype}, with no shift", factor)
        yield Step("rescaled", f"{x} * multiplier = {format_value(x * np.float64(factor))}, {rule}", result)
    elif rule.apply is rounding.whole_multiplier_rounding:
        yield Step("real multiplier", ratio, multiplier)
        yield Step("multiplier", f"in units of 2^-{exponent}", int(factor))
        yield Step("shift", f"{x} * {factor} / 2^{exponent}, ties up", result)
    else:
        yield Step("real multiplier", ratio, multiplier)
        yield Step("multiplier", f"in fixed point, in units of 2^{exponent - 31}", int(factor))
        if rule.apply in (rounding.double_rounding, rounding.double_rounding_up):
            shifted = int(x) << max(int(exponent), 0)
            product = rounding.high_product(shifted, int(factor))
            ties = "up" if rule.apply is rounding.double_rounding_up else "away from zero"
            yield Step("multiply", f"{shifted} * {factor} / 2^31, ties up", product)
            yield Step("shift", f"{product} / 2^{max(-int(exponent), 0)}, ties {ties}", result)
        else:
            yield Step("rescaled", f"{x} * multiplier, by {rule}", result)


def build_saturation_step(centered: Scalar, zero_point: Scalar, low: int, high: int) -> Step:
    how = f"{int(centered)} + zero point {int(zero_point)}, clamped to [{low}, {high}]"
    return Step("code", how, min(max(int(centered) + int(zero_point), low), high))


def derive_output_stage(derivation: Derivation, accumulator: Scalar) -> list[Step]:
    """The steps of the `Requantize` stage that the adapter passed to its kernel; none if it passed no such stage."""
    for call in derivation.find_calls(*STAGED_KERNELS):
        stage, channel = bind_arguments(call)[-1], derivation.find_result_index(call.result.shape)[-1]
        while isinstance(stage, SplitChannels):
            stage, channel = (stage.first, channel) if channel < stage.split else (stage.rest, channel - stage.split)
        if isinstance(stage, Requantize):
            scales = stage.input_scale, stage.weight_scale[channel], stage.output_scale
            steps = list(derive_rescaling(stage.rounding, accumulator, *scales))
            return [*steps, build_saturation_step(steps[-1].value, stage.zero_point, stage.low, stage.high)]
    return []


def derive_requantization(derivation: Derivation, total: Scalar, zero_point: Scalar, dtype: np.dtype) -> list[Step]:
    """The steps of an adapter that applies a `Rounding` to its accumulators itself; none if it does not."""
    executor = derivation.executor
    profile = _ObservedProfile(executor.profile)
    observed = NodeExecutor(executor.node, executor.graph, replace(executor.context, profile=profile))
    _, calls = record_calls(observed, derivation.operands)
    for rule in profile.roundings:
        arguments = {call.function: call.operands for call in calls}
        if rule.apply not in arguments or np.shape(arguments[rule.apply][0]) != derivation.shape:
            continue
        factors = arguments[rule.apply][0], *arguments[rule.derive]
        accumulator, *scales = (np.broadcast_to(x, derivation.shape)[derivation.index] for x in factors)
        steps = [] if accumulator == total else [Step("accumulator", "the integer sum", accumulator)]
        steps += derive_rescaling(profile.roundings[rule], accumulator, *scales)
        return [*steps, build_saturation_step(steps[-1].value, zero_point, *get_quantized_range(executor, dtype))]
    return []


class _ObservedProfile:
    """A profile whose `Rounding` rules record their calls."""

    def __init__(self, profile: object) -> None:
        self._profile = profile
        self.roundings: dict[Rounding, Rounding] = {}  # The original of each observed rule.

    def __getattr__(self, name: str) -> object:
        rule = getattr(self._profile, name)
        if not isinstance(rule, Rounding):
            return rule
        self.roundings[observed := _observe_rounding(rule)] = rule
        return observed


@functools.cache
def _observe_rounding(rule: Rounding) -> Rounding:
    return replace(rule, derive=observable(rule.derive), apply=observable(rule.apply))
