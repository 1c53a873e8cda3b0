"""Findings about infinity: an overflow, a division by zero, or an input or weight that contains it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.nonfinite.causes import (
    ExternalValue,
    InfinityCause,
    describe_external_value,
    find_infinity_cause,
    format_operands,
)
from refkern.analysis.nonfinite.context import DiagnosisContext, is_suppressing
from refkern.analysis.nonfinite.findings import MAX_FINDINGS_PER_KIND, LaterOverflows, OverflowFinding
from refkern.analysis.nonfinite.growth import IterationGrowth, measure_iteration_growth
from refkern.analysis.nonfinite.observer import Event, NonFiniteArray, find_first_element, iter_float_arrays
from refkern.analysis.nonfinite.provenance import ElementRef, trace_element
from refkern.ir.traits import OpCategory
from refkern.reporting.findings import Finding, NodeRef, Severity
from refkern.reporting.formatting import shorten_name
from refkern_kernels._arrays import Array
from refkern_kernels.accuracy import Arithmetic

MAX_MASK_VALUE = -1e9  # A cast that overflows on this or a lower value only converts a mask.


@dataclass(frozen=True)
class InfinityOrigin:
    cause: InfinityCause
    growth: IterationGrowth | None

    def format_lines(self, subject: str) -> Iterable[str]:
        yield f"{subject} {self.cause.description}."
        if operands := format_operands(self.cause.ref):
            yield f"Operands: {operands}."
        if growth := self.growth:
            yield f"Its values grow by a factor of {growth.factor:.3g} per iteration from {growth.first_iteration} on."


@dataclass(kw_only=True, eq=False)
class _ComputedInfinity(Finding):
    severity: Severity = "warning"
    origin: InfinityOrigin
    outcome: str | Event  # The output that it reaches, or else the execution that suppresses it.
    explain_command: str

    def format_lines(self) -> Iterable[str]:
        yield from self.origin.format_lines(str(self.origin.cause.ref.event))
        if isinstance(self.outcome, str):
            yield f"It propagates to output '{shorten_name(self.outcome)}'."
        else:
            yield f"It is suppressed by {self.outcome}, so the outputs are finite but may be wrong."
        yield self.origin.cause.remedy
        yield f"Show the computation: {self.explain_command}"

    def get_json_fields(self) -> dict[str, Any]:
        return {"element": list(self.origin.cause.ref.element), "hidden": isinstance(self.outcome, Event)}

    def get_mismatch_mask(self) -> Array:
        return np.isinf(self.origin.cause.ref.result.array)


@dataclass(kw_only=True, eq=False)
class FloatOverflow(_ComputedInfinity, OverflowFinding):
    """The exact result is finite, but exceeds the range of its dtype."""


@dataclass(kw_only=True, eq=False)
class ExactInfinity(_ComputedInfinity):
    """The exact result is infinite, as for a division by zero."""

    kind = "infinity"


@dataclass(kw_only=True, eq=False)
class ExternalInfinity(Finding):
    kind = "infinity"
    severity: Severity = "warning"
    output: str
    source: ExternalValue
    consumer: Event

    def format_lines(self) -> Iterable[str]:
        output = shorten_name(self.output)
        yield f"Output '{output}' contains infinity because {self.source.description}, and {self.consumer} reads it."
        yield self.source.remedy


def find_computed_infinities(context: DiagnosisContext) -> Iterator[Finding]:
    findings = []
    for event in context.observer.events:
        if event.node in context.reported_nodes or (ref := _find_new_infinity(event)) is None:
            continue
        if (outcome := _trace_forward(context, ref.result)) is None:
            continue
        cause = find_infinity_cause(ref)
        nodes = [event.ref]
        if isinstance(outcome, Event):
            if event.node.category is OpCategory.LOGARITHM and cause.is_pole:
                continue  # log(0) builds a mask, and its consumer handles -inf correctly.
            nodes.append(outcome.ref)
        finding_class = ExactInfinity if cause.is_pole else FloatOverflow
        findings.append(
            finding_class(
                nodes=[*nodes, *map(NodeRef.from_node, event.callers)],
                origin=record_infinity_origin(context, cause),
                outcome=outcome,
                explain_command=context.format_explain_command([ref]),
            )
        )
    yield from findings[:MAX_FINDINGS_PER_KIND]
    if later_nodes := [finding.nodes[0] for finding in findings[MAX_FINDINGS_PER_KIND:]]:
        yield LaterOverflows(nodes=later_nodes, is_integer=False)


def find_external_infinities(context: DiagnosisContext) -> Iterator[Finding]:
    """Infinite outputs that no op computed. -inf alone is a mask, and is not reported."""
    for name, value in context.outputs.items():
        for y in iter_float_arrays([value]):
            result = context.observer.non_finite_arrays.get(id(y))
            if context.reported_nodes or result is None or not np.isinf(y).any():
                continue
            element = find_first_element(y == np.inf if (y == np.inf).any() else np.isinf(y))
            provenance = trace_element(ElementRef(result, element), np.isinf)
            event, source = provenance.origin.event, describe_external_value(provenance, context.feed)
            if source and not source.is_fill_value and (y[element] > 0 or source.value > 0):
                context.reported_nodes.add(event.node)
                yield ExternalInfinity(nodes=[event.ref], output=name, source=source, consumer=event)


def record_infinity_origin(context: DiagnosisContext, cause: InfinityCause) -> InfinityOrigin:
    """Mark the op that computed an infinity as reported."""
    event = cause.ref.event
    context.reported_nodes.add(event.node)
    if not cause.is_pole:
        context.reported_overflows.append(event)
    return InfinityOrigin(cause, measure_iteration_growth(context.observer, event))


def _find_new_infinity(event: Event) -> ElementRef | None:
    """An infinite element that the op computed from finite operands. Mask constants that sum to -inf do not count."""
    operands = list(iter_float_arrays(event.operands))
    if not operands or event.subgraph_outputs:
        return None
    for result in event.non_finite_results:
        is_new = np.isinf(result.array)
        is_elementwise = is_new.any() and ElementRef(result, find_first_element(is_new)).operand_values
        for x in operands:
            if is_elementwise:
                is_mask = x < -Arithmetic.of(x.dtype).largest / 2
                if event.node.category is OpCategory.CAST:
                    is_mask = is_mask | (x <= MAX_MASK_VALUE)
                is_new = is_new & np.isfinite(x) & ~is_mask
            else:
                is_new = is_new & np.isfinite(x).all()
        if is_new.any():
            return ElementRef(result, find_first_element(is_new))
    return None


def _trace_forward(context: DiagnosisContext, start: NonFiniteArray) -> str | Event | None:
    """The first output that `start` propagates to, or else the first execution that suppresses it."""
    queue, visited = [start], {start}
    for current in queue:
        for consumer in current.consumers:
            queue += [result for result in consumer.non_finite_results if result not in visited]
            visited.update(consumer.non_finite_results)
    reached_ids = {id(result.array) for result in queue}
    for name, value in context.outputs.items():
        if any(id(y) in reached_ids for y in iter_float_arrays([value])):
            return name
    return next((consumer for result in queue for consumer in result.consumers if is_suppressing(consumer)), None)
