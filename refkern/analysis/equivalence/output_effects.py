"""Measure how much of an output's error each op's rounding causes by itself."""

from collections import ChainMap
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from refkern.analysis.equivalence.evidence import LayerLoss
from refkern.analysis.equivalence.matcher import Matcher
from refkern.analysis.equivalence.recorder import ComputedTensor
from refkern.analysis.equivalence.replay import collect_while, compute_results
from refkern.analysis.equivalence.trace import RecordedValue
from refkern.analysis.equivalence.values import compute_relative_error, decode, get_real_range, is_float_array

MAX_RUN_COUNT = 8  # All measurements together compute at most as many tensors as this many runs of the model.

type Values = dict[ComputedTensor, RecordedValue]


def rank_by_output_effect(
    losses: Mapping[ComputedTensor, LayerLoss], matcher: Matcher, output_name: str
) -> list[LayerLoss]:
    """Measure `losses` in their order while the budget lasts. Unmeasured ops rank above only those with no effect."""
    output = matcher.trace.outputs.get(output_name)
    if not (losses and isinstance(output, ComputedTensor) and is_float_array(output.value)):
        return list(losses.values())
    ancestors = collect_while(output, lambda tensor: tensor.is_input_dependent)
    # The recorded values are the source's, so a replay would differ from them even with no error injected.
    baseline: Values = {}
    for tensor in ancestors:
        if tensor not in baseline:
            baseline |= _compute_unrounded(tensor, baseline)
    budget, ranking, members = MAX_RUN_COUNT * len(ancestors), [], set(ancestors)
    for tensor, loss in losses.items():
        effect = None if tensor in members else 0.0
        if tensor in members and budget >= 0:
            descendants = _list_descendants(tensor, members)
            if (budget := budget - len(descendants)) >= 0:
                rounded = decode(matcher.rounded_results[tensor], tensor.quantization)
                effect = _measure_effect(tensor, rounded, descendants, baseline)
        ranking.append(replace(loss, output_effect=effect))
    return sorted(ranking, key=lambda x: (x.output_effect == 0, x.output_effect is None, -(x.output_effect or 0)))


def _list_descendants(origin: ComputedTensor, members: Container[ComputedTensor]) -> list[ComputedTensor]:
    """Those among `members`, in execution order."""
    reached, seen = [origin], {origin}
    for tensor in reached:
        for y in (y for op in tensor.consumers for y in op.outputs if isinstance(y, ComputedTensor)):
            if y in members and y not in seen:
                seen.add(y)
                reached.append(y)
    return sorted(reached[1:], key=lambda x: x.index)


def _measure_effect(
    origin: ComputedTensor, rounded: RecordedValue, descendants: Sequence[ComputedTensor], baseline: Values
) -> float | None:
    """The relative error of the last of `descendants`, or None if an op on the way cannot be computed again."""
    unrounded = np.asarray(baseline.get(origin, origin.value))
    if unrounded.shape != rounded.shape:
        return None
    offset = np.nan_to_num(unrounded - origin.value, posinf=0, neginf=0)
    values = ChainMap({origin: np.asarray(rounded + offset, origin.value.dtype)}, baseline)
    computed: Values = {}
    for tensor in descendants:
        computed = computed if tensor in computed else _compute_unrounded(tensor, values)
        if tensor not in computed:
            return None
        values[tensor] = computed[tensor]
    output = descendants[-1] if descendants else origin
    actual, expected = values[output], np.asarray(baseline.get(output, output.value))
    return compute_relative_error(actual, expected) if actual.shape == expected.shape else None


def _compute_unrounded(tensor: ComputedTensor, values: Mapping[ComputedTensor, RecordedValue]) -> Values:
    """Every result of the op that produces `tensor`, as its float equivalent gives them."""
    if tensor.op is None:
        return {}
    results = compute_results(tensor.op, [values.get(x, x.value) if x else None for x in tensor.op.operands])
    for result, y in results.items():
        # A quantized type's range may replace a clamp of the source. Saturation beyond that is the op's own error.
        if result.quantization and result.cut and is_float_array(y) and is_float_array(result.value):
            low, high = get_real_range(result.stored.dtype, result.quantization)
            results[result] = np.asarray(y.clip(result.value.min(initial=low), result.value.max(initial=high)))
    return results
