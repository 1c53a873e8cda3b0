"""Findings about NaN that reaches an output, or that an op converts to a finite value."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.nonfinite.causes import (
    FIX_INPUT,
    ExternalValue,
    NanCause,
    describe_external_value,
    find_infinity_cause,
    find_nan_cause,
    format_element,
    format_operands,
)
from refkern.analysis.nonfinite.context import DiagnosisContext, can_suppress, is_suppressing
from refkern.analysis.nonfinite.findings import MAX_FINDINGS_PER_KIND
from refkern.analysis.nonfinite.infinities import InfinityOrigin, record_infinity_origin
from refkern.analysis.nonfinite.observer import Element, Event, NonFiniteArray, find_first_element, iter_float_arrays
from refkern.analysis.nonfinite.provenance import ElementRef, Provenance, trace_element, trace_infinite_operand
from refkern.ir.graph import Graph, Node, is_float_array
from refkern.ir.traits import DATA_MOVEMENT, OpCategory
from refkern.ir.traversal import find_consumers
from refkern.reporting.findings import Attribution, Finding, NodeRef, Severity
from refkern.reporting.formatting import shorten_name
from refkern_kernels._arrays import Array


@dataclass
class NanTrace:
    """Where a NaN originates, and through which op it propagates."""

    origin: ElementRef
    cause: NanCause | ExternalValue
    infinity: InfinityOrigin | ExternalValue | None  # The source of the infinite operand at `origin`, if any.
    mask_product: ElementRef | None  # A multiplication by a 0/1 mask that fails to discard the NaN.
    propagator: ElementRef | None  # Without `mask_product`: a select or other op that propagates the NaN.
    attribution: Attribution
    nodes: list[NodeRef]
    explain_command: str

    @property
    def faulty_element(self) -> ElementRef:
        return self.mask_product or self.origin

    def format_lines(self, outcome: str) -> Iterable[str]:
        event, product, remedy = self.origin.event, self.mask_product, self.cause.remedy
        propagation = ""
        if product and product is not self.origin:
            is_same_graph = product.event.callers == event.callers
            propagation = f" and propagates through {product.event.node if is_same_graph else product.event}"
        if isinstance(self.cause, ExternalValue):
            yield f"NaN enters at {event}{propagation}: {self.cause.description}."
        else:
            yield f"NaN originates at {event} ({self.cause.description}){propagation}."
            if operands := format_operands(self.origin):
                yield f"Operands at element {list(self.origin.element) or [0]}: {operands}."
        if isinstance(self.infinity, ExternalValue):
            yield f"No op computed the infinity: {self.infinity.description}."
        elif self.infinity:
            yield from self.infinity.format_lines(f"The infinity comes from {self.infinity.cause.ref.event}, which")
        if product:
            operand = "inf" if product is self.origin and isinstance(self.cause, NanCause) else "NaN"
            yield f"That {product.event.node.op} applies a 0/1 mask in place of a Where, and 0 * {operand} = NaN."
            remedy = f"Keep the select as a Where, which discards the {operand}. Or: {remedy[0].lower()}{remedy[1:]}"
        elif self.propagator:
            is_select = self.propagator.event.node.category is OpCategory.SELECT
            yield f"It propagates through {self.propagator.event}{', whose condition selects it' if is_select else ''}."
        yield outcome
        yield remedy
        yield f"Show the computation: {self.explain_command}"


@dataclass(kw_only=True, eq=False)
class _TracedNan(Finding):
    trace: NanTrace

    def get_json_fields(self) -> dict[str, Any]:
        return {
            "reason": self.trace.cause.description,
            "born_at": self.trace.origin.event.ref.to_json(),
            "element": list(self.trace.faulty_element.element),
        }

    def get_mismatch_mask(self) -> Array:
        return np.isnan(self.trace.faulty_element.result.array)


@dataclass(kw_only=True, eq=False)
class NanFinding(Finding):
    """NaN in an output."""

    kind = "nan"
    outputs: list[str]
    nan_count: int  # Of the first output, like `element_count`.
    element_count: int

    def format_extent(self) -> str:
        count = f"{self.nan_count:,} of {self.element_count:,} elements of " if self.element_count > 1 else ""
        return f"{count}output '{shorten_name(self.outputs[0])}'"


@dataclass(kw_only=True, eq=False)
class PropagatedNan(_TracedNan, NanFinding):
    def format_lines(self) -> Iterable[str]:
        return self.trace.format_lines(f"It reaches {self.format_extent()}.")

    def get_json_fields(self) -> dict[str, Any]:
        return super().get_json_fields() | {"outputs": self.outputs}


@dataclass(kw_only=True, eq=False)
class CopiedNan(NanFinding):
    def format_lines(self) -> Iterable[str]:
        yield f"NaN in {self.format_extent()}, which is a copy of an input or a weight."


@dataclass(kw_only=True, eq=False)
class SuppressedNan(_TracedNan):
    kind = "hidden-nan"
    severity: Severity = "warning"
    suppressor: Event

    def format_lines(self) -> Iterable[str]:
        return self.trace.format_lines(_format_suppression(self.suppressor))


@dataclass(kw_only=True, eq=False)
class SuppressedInputNan(Finding):
    kind = "hidden-nan"
    severity: Severity = "warning"
    input: str
    element: Element
    suppressor: Node

    def format_lines(self) -> Iterable[str]:
        yield f"The input '{shorten_name(self.input)}' contains NaN{format_element(self.element)}."
        yield _format_suppression(self.suppressor)
        yield FIX_INPUT


def _format_suppression(suppressor: Event | Node) -> str:
    return f"{suppressor} converts it to a finite value, so the outputs are finite but may be wrong."


def find_output_nans(context: DiagnosisContext) -> Iterator[Finding]:
    """One finding per op at which NaN originates."""
    findings: dict[Node, PropagatedNan] = {}
    for name, value in context.outputs.items():
        for y in iter_float_arrays([value]):
            if not (nan_count := int(np.count_nonzero(np.isnan(y)))):
                continue
            if (result := context.observer.non_finite_arrays.get(id(y))) is None:
                is_weight = name not in context.feed.values and context.model.graph.get_tensor(name).data is not None
                attribution: Attribution = "model" if is_weight else "unknown"
                yield CopiedNan(attribution=attribution, outputs=[name], nan_count=nan_count, element_count=y.size)
                continue
            provenance = _trace_first_nan(result)
            if (node := provenance.origin.event.node) not in findings:
                trace = _build_trace(context, provenance)
                findings[node] = PropagatedNan(
                    attribution=trace.attribution,
                    nodes=trace.nodes,
                    trace=trace,
                    outputs=[],
                    nan_count=nan_count,
                    element_count=y.size,
                )
            findings[node].outputs.append(name)
    yield from findings.values()


def find_suppressed_nans(context: DiagnosisContext) -> Iterator[Finding]:
    """NaN that an op such as a cast to integers or an arg max converts to a finite value."""
    visited: set[Node] = set()
    for event in filter(is_suppressing, context.observer.events):
        if event.node in visited or len(visited) >= MAX_FINDINGS_PER_KIND:
            continue
        if operand := next((x for x in event.non_finite_operands.values() if np.isnan(x.array).any()), None):
            visited.add(event.node)
            provenance = _trace_first_nan(operand)
            if provenance.origin.event.node not in context.reported_nodes:
                trace = _build_trace(context, provenance)
                nodes = list(dict.fromkeys([*trace.nodes, event.ref]))
                yield SuppressedNan(attribution=trace.attribution, nodes=nodes, trace=trace, suppressor=event)


def find_suppressed_input_nans(context: DiagnosisContext) -> Iterator[Finding]:
    """NaN in an input that its first consumer converts to a finite value, as a quantize op does."""
    for name, x in context.feed.values.items():
        if not is_float_array(x) or not np.isnan(x).any():
            continue
        consumers = find_consumers(context.model.graph).get(name, [])
        if nodes := [
            node for node in consumers if can_suppress(node) and node not in context.observer.non_finite_nodes
        ]:
            refs = [NodeRef.from_node(node) for node in nodes]
            yield SuppressedInputNan(
                nodes=refs, input=name, element=find_first_element(np.isnan(x)), suppressor=nodes[0]
            )


def _trace_first_nan(result: NonFiniteArray) -> Provenance:
    return trace_element(ElementRef(result, find_first_element(np.isnan(result.array))), np.isnan)


def _build_trace(context: DiagnosisContext, provenance: Provenance) -> NanTrace:
    origin = provenance.origin
    context.reported_nodes.add(origin.event.node)
    external = describe_external_value(provenance, context.feed)
    infinity: InfinityOrigin | ExternalValue | None = None
    infinity_ref = None
    if not external and (infinity_provenance := trace_infinite_operand(origin)):
        infinity_ref = infinity_provenance.origin
        infinity = describe_external_value(infinity_provenance, context.feed)
        if infinity is None:
            infinity = record_infinity_origin(context, find_infinity_cause(infinity_ref))
    mask_product = next(filter(_is_mask_product, provenance.path), None)
    propagator = None if mask_product else _find_propagator(provenance)
    nodes = [ref.event.ref for ref in (mask_product, origin, infinity_ref, propagator) if ref]
    nodes += map(NodeRef.from_node, reversed(origin.event.callers))
    # The model's own ops or weights produce the NaN, unless it derives from a non-finite input or state.
    source = external or infinity
    is_from_outside = isinstance(source, ExternalValue) and source.role != "weight"
    return NanTrace(
        origin=origin,
        cause=external or find_nan_cause(origin),
        infinity=infinity,
        mask_product=mask_product,
        propagator=propagator,
        attribution="unknown" if is_from_outside else "model",
        nodes=list(dict.fromkeys(nodes)),
        explain_command=context.format_explain_command(provenance.path),
    )


def _find_propagator(provenance: Provenance) -> ElementRef | None:
    """The select that could have discarded the NaN, or else the first op after its origin that computes with it."""
    origin = provenance.origin.event
    later = [ref for ref in provenance.path if ref.event.node not in (origin.node, *origin.callers)]
    computing = [ref for ref in later if ref.event.node.category not in DATA_MOVEMENT]
    return min(computing, key=lambda ref: ref.event.node.category is not OpCategory.SELECT, default=None)


def _is_mask_product(ref: ElementRef) -> bool:
    """Whether the element is the product of a non-finite value and a 0 of a 0/1 mask."""
    values, event = ref.operand_values, ref.event
    if event.node.category is not OpCategory.MULTIPLY or len(values) != 2:
        return False
    return any(
        value == 0 and not np.isfinite(other) and np.isin(x, (0, 1)).all() and _is_mask(event.executor.graph, name)
        for x, name, value, other in zip(iter_float_arrays(event.operands), event.node.inputs, values, values[::-1])
    )


def _is_mask(graph: Graph, name: str) -> bool:
    """Whether a tensor is cast from a condition, or is an input named as a mask, and not just 0 by chance."""
    producers = graph.producers
    traversed = DATA_MOVEMENT | {OpCategory.SUBTRACT}
    while (producer := producers.pop(name, None)) and producer.category in traversed and producer.inputs:
        name = producer.inputs[-1 if producer.category is OpCategory.SUBTRACT else 0]
    return producer.category is OpCategory.CAST if producer else "mask" in name.lower()
