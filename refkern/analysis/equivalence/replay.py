"""Compute part of a recorded trace again, with other values for some of its tensors."""

from collections.abc import Callable, Iterable, Mapping

from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor
from refkern.analysis.equivalence.trace import RecordedValue
from refkern.errors import RefkernError


def collect_region(tensor: ComputedTensor, limit: int | None = None) -> list[ComputedTensor]:
    """`tensor` and its input-dependent ancestors since the last cut points, in execution order."""
    return collect_while(tensor, lambda operand: operand.is_input_dependent and operand.cut is None, limit)


def collect_while(
    tensor: ComputedTensor, is_included: Callable[[ComputedTensor], bool], limit: int | None = None
) -> list[ComputedTensor]:
    """`tensor` and the nearest `limit` ancestors that it reaches through included tensors, in execution order."""
    found, seen = [tensor], {tensor}
    for current in found:
        for operand in current.operands:
            if operand not in seen and is_included(operand):
                seen.add(operand)
                found.append(operand)
        if limit and len(found) >= limit:
            break
    return sorted(found, key=lambda ancestor: ancestor.index)


def find_boundary(region: Iterable[ComputedTensor]) -> list[ComputedTensor]:
    """The tensors outside `region` that its ops read: cut points and constants."""
    inside = dict.fromkeys(region)
    return list(dict.fromkeys(x for tensor in inside for x in tensor.operands if x not in inside))


def compute_results(op: ComputedOp, operands: list[RecordedValue]) -> dict[ComputedTensor, RecordedValue]:
    """The results of `op` on `operands`, or none if it cannot be computed on them."""
    if op.compute is None:
        return {}
    try:
        return {tensor: y for tensor, y in zip(op.results, op.compute(operands)) if tensor}
    except RefkernError, ValueError, IndexError:
        return {}


def replay(region: list[ComputedTensor], overrides: Mapping[ComputedTensor, RecordedValue]) -> RecordedValue:
    """The last tensor of `region` as it would be with `overrides`, or None if it cannot be computed."""
    values = dict(overrides)
    for tensor in region:
        if tensor in values or not tensor.op or not any(operand in values for operand in tensor.operands):
            continue
        operands = [values.get(x, x.value) if x else None for x in tensor.op.operands]
        if not (results := compute_results(tensor.op, operands)):
            return None
        values = results | values
    return values.get(region[-1])
