"""What `diff` can find."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from refkern.analysis.equivalence import evidence
from refkern.analysis.equivalence.evidence import Cause, OutputError, Shape, ShapeMismatch, ValueMismatch
from refkern.analysis.equivalence.feeds import describe_inputs
from refkern.analysis.equivalence.messages import (
    format_cause,
    format_loss_cause,
    format_mismatch,
    format_op,
    format_op_type,
    format_ops,
    format_output_error,
    format_percentage,
    join_op_types,
    quote_name,
)
from refkern.inputs.generation import InputStyle
from refkern.ir.source_location import SourceLocation
from refkern.reporting.findings import Attribution, Finding, NodeRef, Severity
from refkern.reporting.formatting import pluralize
from refkern_kernels._arrays import Array


@dataclass(kw_only=True, eq=False)
class DiffFinding(Finding):
    # Both models ran on the same inputs, without a runtime, so the conversion made the difference.
    attribution: Attribution = "converter"
    input_style: InputStyle | None = None  # None for the user's own inputs.

    def format_headline(self) -> str:
        """The finding as the first line of a report."""
        return next(iter(self.format_lines()))


@dataclass(kw_only=True, eq=False)
class Divergence(DiffFinding):
    """A region whose inputs match the source's and whose result does not.

    `nodes` has the faulty op first or, for omitted ops, the ops before and after the gap.
    """

    kind = "divergence"
    source_nodes: list[NodeRef] = field(default_factory=list)
    source_location: SourceLocation | None = None
    last_match: tuple[str, str] | None = None  # The converted tensor's name and the source's.
    mismatch: ValueMismatch | ShapeMismatch | None = None
    cause: Cause | None = None
    is_localized: bool = True  # False if the source has recorded no tensor inside the region.
    occurrences: list[Divergence] = field(default_factory=list)  # If the fault recurs in several layers: each one.
    may_be_reversed: bool = False  # Whether only the source is quantized.

    @property
    def has_nonfinite_values(self) -> bool:
        return isinstance(self.mismatch, ValueMismatch) and self.mismatch.nonfinite_count > 0

    def format_headline(self) -> str:
        first = format_op_type(self.nodes[0]) if self.nodes else ""
        match self.cause:
            case evidence.FullyMaskedRows():
                return "The converted model differs from its source only in attention rows that are fully masked."
            case evidence.PersistentState():
                return f"The converted model keeps state between invocations at {first}, and its source does not."
            case evidence.Overflow(dtype):
                return f"The converted model overflows {dtype} at {first}."
            case evidence.OmittedOps(ops, before, after):
                position = (
                    f" after {format_op_type(before)}" if before else after and f" before {format_op_type(after)}"
                )
                return f"The converted model lacks the source's {join_op_types(ops)}{position or ''}."
        if self.severity == "warning":
            return "The converted model may differ from its source."
        return (
            f"The converted model differs from its source{f' from {first} on' if first and self.is_localized else ''}."
        )

    def format_lines(self) -> Iterable[str]:
        yield f"The models {self._format_position()}, on {describe_inputs(self.input_style)}."
        if self.source_nodes and not isinstance(self.cause, evidence.OmittedOps):
            yield f"In the source it stands for {format_ops(self.source_nodes)}."
        if self.last_match:
            yield "The last tensor that matched is {}, the source's {}.".format(*map(quote_name, self.last_match))
        if self.mismatch:
            yield format_mismatch(self.mismatch)
        yield (
            format_cause(self.cause) if self.is_localized else "Record more of the source's tensors to narrow it down."
        )
        if repeats := [node for occurrence in self.occurrences[1:] for node in occurrence.nodes[:1]]:
            yield f"The same fault recurs {pluralize(len(repeats), 'time')}: at {format_ops(repeats)}."
        if self.may_be_reversed:
            yield "Only the source is quantized. If it was made from the other model, give that one first."

    def _format_position(self) -> str:
        nodes = self.occurrences[0].nodes if self.occurrences else self.nodes
        if not nodes:
            return "differ in an output"
        if not self.is_localized:
            return f"differ somewhere from {format_op(nodes[0])} to {format_op(nodes[-1])}"
        match self.cause:
            case evidence.OmittedOps(before=NodeRef() as before, after=NodeRef() as after):
                return f"first differ between {format_op(before)} and {format_op(after)}"
            case evidence.OmittedOps(before=before):
                return f"first differ {'after' if before else 'before'} {format_op(nodes[0])}"
        return f"first differ at {format_op(nodes[0])}"

    def get_json_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"source_nodes": _to_json(self.source_nodes), "inputs": self.input_style or "given"}
        if self.last_match:
            fields["last_match"] = dict(zip(("converted", "source"), self.last_match))
        if isinstance(mismatch := self.mismatch, ValueMismatch):
            fields |= {"element": list(mismatch.element), "error": mismatch.relative_error}
            fields["error_ratio"] = self.get_error_ratio()
        match self.cause:
            case evidence.OmittedOps(ops):
                fields["omitted"] = _to_json(ops)
            case evidence.WrongConstant(name=name, element=element):
                fields |= {"tensor": name} | ({"element": list(element)} if element else {})
            case evidence.WrongGain(weights=str(name)):
                fields["tensor"] = name
        if self.occurrences:
            fields["occurrences"] = [
                {"nodes": _to_json(x.nodes), "source_nodes": _to_json(x.source_nodes)} for x in self.occurrences
            ]
        return fields

    def get_source_location(self) -> SourceLocation | None:
        omitted = self.cause.ops if isinstance(self.cause, evidence.OmittedOps) else ()
        locations = [*(node.location for node in omitted), self.source_location, super().get_source_location()]
        return next(filter(None, locations), None)

    def get_faulty_nodes(self) -> dict[NodeRef, float | None]:
        return {node: x.get_error_ratio() for x in self.occurrences or [self] for node in x.nodes[:1]}

    def get_mismatch_mask(self) -> Array | None:
        return self.mismatch.wrong_elements if isinstance(self.mismatch, ValueMismatch) else None

    def get_error_ratio(self) -> float | None:
        if not isinstance(self.mismatch, ValueMismatch):
            return None
        return float("inf") if self.mismatch.error_ratio is None else self.mismatch.error_ratio


@dataclass(kw_only=True, eq=False)
class CannotRun(DiffFinding):
    kind = "cannot-run"
    reason: str
    cause: Cause | None = None

    def format_headline(self) -> str:
        if isinstance(self.cause, evidence.OmittedOps):
            return f"The converted model cannot run: it lacks the source's {format_op_type(self.cause.ops[0])}."
        return f"The converted model cannot run{f' past {format_op_type(self.nodes[0])}' if self.nodes else ''}."

    def format_lines(self) -> Iterable[str]:
        yield f"The converted model does not run to its end: {self.reason}"
        if self.cause:
            yield format_cause(self.cause)

    def get_json_fields(self) -> dict[str, Any]:
        return {"omitted": _to_json(self.cause.ops)} if isinstance(self.cause, evidence.OmittedOps) else {}


@dataclass(kw_only=True, eq=False)
class UndoneDifference(DiffFinding):
    kind = "undone"
    severity: Severity = "note"
    attribution: Attribution = "unknown"

    def format_lines(self) -> Iterable[str]:
        yield f"The source has other values than {format_op(self.nodes[0])}, but later ops undo the difference."


@dataclass(kw_only=True, eq=False)
class SwappedOutput(DiffFinding):
    kind = "swapped-outputs"
    severity: Severity = "warning"
    attribution: Attribution = "unknown"
    name: str
    source_name: str

    def format_lines(self) -> Iterable[str]:
        yield f"Output {quote_name(self.name)} holds what the source calls {quote_name(self.source_name)}."
        yield "Fix the names, or the code that reads them."


@dataclass(kw_only=True, eq=False)
class ReshapedOutput(DiffFinding):
    kind = "output-shape"
    name: str
    shape: Shape
    source_shape: Shape
    keeps_order: bool

    def format_headline(self) -> str:
        origin = f" It comes from {format_op_type(self.nodes[0])}." if self.nodes else ""
        return super().format_headline() + origin

    def format_lines(self) -> Iterable[str]:
        yield f"Output {quote_name(self.name)} has shape {list(self.shape)} for the source's {list(self.source_shape)}."
        if self.nodes:
            yield f"That shape comes from {format_op(self.nodes[0])}."
        if self.keeps_order:
            yield "Its elements are in the source's order. Look for a wrong axis, or a reshape in place of a transpose."
        else:
            yield "It is transposed, and the inputs are not. Transpose it in the model, or in the code that reads it."


@dataclass(kw_only=True, eq=False)
class RetypedOutput(DiffFinding):
    kind = "output-type"
    name: str
    dtype: str
    source_dtype: str

    def format_lines(self) -> Iterable[str]:
        yield f"Output {quote_name(self.name)} has type {self.dtype} for the source's {self.source_dtype}."


@dataclass(kw_only=True, eq=False)
class MissingOutput(DiffFinding):
    kind = "output"
    severity: Severity = "warning"
    attribution: Attribution = "unknown"
    source_name: str

    def format_lines(self) -> Iterable[str]:
        yield f"The converted model lacks the source's output {quote_name(self.source_name)}."


@dataclass(kw_only=True, eq=False)
class ExtraOutput(DiffFinding):
    kind = "output"
    severity: Severity = "note"
    attribution: Attribution = "unknown"
    name: str

    def format_lines(self) -> Iterable[str]:
        yield f"The source has no output like {quote_name(self.name)}."


@dataclass(kw_only=True, eq=False)
class UnverifiedOutputs(DiffFinding):
    kind = "unverified-output"
    severity: Severity = "note"
    attribution: Attribution = "unknown"
    names: list[str]

    def format_lines(self) -> Iterable[str]:
        yield f"Not verified: {'outputs' if self.names[1:] else 'output'} {', '.join(map(quote_name, self.names))}."
        yield (
            "An output is not verified if one model lacks it, if it holds only NaN on these inputs, or if its error "
            "bound is as large as its values."
        )

    def get_json_fields(self) -> dict[str, Any]:
        return {"outputs": self.names}


@dataclass(kw_only=True, eq=False)
class QuantizationLoss(DiffFinding):
    kind = "quantization-loss"
    attribution: Attribution = "quantizer"
    added_error: float | None = None  # By the first node.
    cause: evidence.LossCause | None = None
    output: OutputError | None  # The output that is over the limit, if one is.
    max_output_error: float

    def get_subject(self) -> Hashable:
        """The op that costs an output most may change from sample to sample."""
        return (self.kind, self.output.name) if self.output else super().get_subject()

    def format_headline(self) -> str:
        first = format_op_type(self.nodes[0]) if self.nodes else ""
        if self.output:
            return f"Quantization {format_output_error(self.output)}{first and f', mostly at {first}'}."
        return f"Quantization costs {first} {format_percentage(self.added_error or 0)} of its signal."

    def format_lines(self) -> Iterable[str]:
        if output := self.output:
            limit = (
                ""
                if output.is_constant or output.shared_scale
                else f", over --max-output-error {format_percentage(self.max_output_error)}"
            )
            yield f"Quantization {format_output_error(output)} on {describe_inputs(self.input_style)}{limit}."
        if self.added_error is not None:
            yield f"Quantization costs {format_op(self.nodes[0])} {format_percentage(self.added_error)} of its signal."
        yield format_loss_cause(self.cause)

    def get_json_fields(self) -> dict[str, Any]:
        return {"output": self.output.name, "error": self.output.relative_error} if self.output else {}

    def get_faulty_nodes(self) -> dict[NodeRef, float | None]:
        return dict.fromkeys(self.nodes[:1])  # The error ratio is the output's, not the op's.

    def get_error_ratio(self) -> float | None:
        return self.output.relative_error / self.max_output_error if self.output and self.max_output_error else None


@dataclass(kw_only=True, eq=False)
class SourceLint(Finding):
    """What `lint` finds in the source's side of a divergence. `nodes` is empty, since it is for the converted model."""

    severity: Severity = "warning"
    finding: Finding

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.finding.kind

    def format_lines(self) -> Iterable[str]:
        first, *others = self.finding.format_lines()
        return [f"In the source: {first}", *others]

    def get_json_fields(self) -> dict[str, Any]:
        return self.finding.get_json_fields()


def _to_json(nodes: Sequence[NodeRef]) -> list[dict[str, Any]]:
    return [node.to_json() for node in nodes]
