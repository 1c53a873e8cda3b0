"""The findings of `check`."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch
from refkern.analysis.verification.workarounds import Workarounds
from refkern.inputs.generation import InputStyle
from refkern.ir.graph import Graph, Node
from refkern.reporting.findings import Attribution, Finding, Severity
from refkern.reporting.formatting import format_number, pluralize
from refkern_kernels._arrays import Array

_MAX_LISTED_NODES = 12


@dataclass(frozen=True)
class Element:
    """One element of one output of a top-level node."""

    producer: Node
    output_index: int
    index: tuple[int, ...]


@dataclass(frozen=True)
class MismatchSummary:
    """What a finding keeps of a `Mismatch`, whose copies of the tensor would take too much memory."""

    mask: Array
    non_finite_count: int  # Of the actual values in `mask`.
    expected: Any  # This and the next two are scalars: the values at the worst element.
    actual: Any
    error_bound: float

    @staticmethod
    def from_mismatch(mismatch: Mismatch) -> MismatchSummary:
        is_float = mismatch.actual.dtype.kind == "f"
        non_finite_count = int(np.count_nonzero(~np.isfinite(mismatch.actual[mismatch.mask]))) if is_float else 0
        worst = (x[mismatch.worst_index] for x in (mismatch.expected, mismatch.actual, mismatch.error_bound))
        return MismatchSummary(mismatch.mask, non_finite_count, *worst)

    def format_count(self) -> str:
        return f"{int(self.mask.sum()):,} of {self.mask.size:,} values"


@dataclass(kw_only=True, eq=False)
class CheckFinding(Finding):
    """A finding about a run of `runtime`, followed by how to reproduce and how to inspect it."""

    MAX_ERROR_RATIO: ClassVar[float] = 1e9  # JSON has no infinity.
    runtime: str
    error_ratio: float | None = None
    step: int = 1
    element: Element | None = None  # The worst element, or one that is representative.
    mismatch: MismatchSummary | None = None
    input_style: InputStyle | None = None  # Set if it appeared only on a further generated input.
    reproducer: Path | None = None
    reproducer_error: str = ""  # Why no reproducer could be written.
    is_missed_by_script: bool = False  # Whether the reproducer's repro.py passes despite the fault.
    explain_command: str = ""

    @abc.abstractmethod
    def describe(self) -> Iterator[str]:
        """The lines that are particular to the kind."""

    def set_mismatch(self, producer: Node, mismatch: Mismatch | None) -> None:
        if mismatch:
            self.element = Element(producer, mismatch.output_index, mismatch.worst_index)
            self.mismatch = MismatchSummary.from_mismatch(mismatch)

    def set_output_mismatch(self, graph: Graph, name: str, mismatch: Mismatch | None) -> None:
        producer = graph.producers[name]
        self.set_mismatch(producer, mismatch and replace(mismatch, output_index=producer.outputs.index(name)))

    def get_error_ratio(self) -> float | None:
        """None on a further generated input, so that the first one, which `explain` can show, is reported."""
        return None if self.input_style or self.error_ratio is None else min(self.error_ratio, self.MAX_ERROR_RATIO)

    def format_lines(self) -> Iterator[str]:
        yield from self.describe()
        if self.input_style:
            saving = "; --repro DIR saves it" if self.severity == "error" else ""
            yield f"It occurred on a generated input of {self.input_style} values{saving}."
        if self.reproducer_error:
            yield f"There is no reproducer: {self.reproducer_error}"
        if self.reproducer:
            caveat = " (repro.py's simpler test passes; `refkern check` on that model shows the fault)"
            yield f"Reproducer: {self.reproducer}{caveat if self.is_missed_by_script else ''}"
        if self.explain_command:
            yield f"See how the expected value is computed: {self.explain_command}"

    def get_json_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if element := self.element:
            fields |= {"made_by": element.producer.index, "output": element.output_index, "element": element.index}
        if mismatch := self.mismatch:
            fields["wrong_count"] = mismatch.mask.sum()
            fields |= {"right": mismatch.expected, "actual": mismatch.actual, "allowed": mismatch.error_bound}
        if self.reproducer:
            fields["reproducer"] = self.reproducer
        return fields

    def get_mismatch_mask(self) -> Array | None:
        return self.mismatch.mask if self.mismatch else None

    def _describe_mismatch(self, subject: str, reason: str) -> Iterator[str]:
        """`subject`, with the number of wrong elements and the worst one, or else with `reason`."""
        if not (mismatch := self.mismatch) or not (element := self.element):
            yield f"{subject}: {reason}."
            return
        non_finite = f", {mismatch.non_finite_count:,} of them NaN or infinite" if mismatch.non_finite_count else ""
        symptom = f"are {reason}" if reason else "differ by more than rounding allows"
        yield f"{subject}: {mismatch.format_count()} {symptom}{non_finite}."
        expected, actual = (
            f"{x:.9g}" if isinstance(x, float) else str(x) for x in (mismatch.expected, mismatch.actual)
        )
        output = f" of output {element.output_index}" if element.output_index else ""
        yield (
            f"Worst element {list(element.index)}{output}: "
            f"expected {expected}, actual {actual}, error bound {mismatch.error_bound:.2g}."
        )


@dataclass(kw_only=True, eq=False)
class WrongOp(CheckFinding):
    kind = "wrong-op"
    node: Node
    covered_nodes: Sequence[Node] = ()  # Uncaptured nodes before `node`, any of which may be the faulty one.
    reason: str = ""  # What is wrong, if there is no `mismatch`.
    cluster: str = ""
    cause: str = ""
    workarounds: Workarounds = field(default_factory=Workarounds)
    is_correct_in_isolation: bool = False
    assumes_initial_state: bool = False  # Whether it reads state that a capture lacks.
    # For a branch or loop whose body was run as a model of its own: the error in there, if any, and its iteration.
    is_body_verified: bool = False
    body_error: CheckFinding | None = None
    body_iteration: int | None = None

    def describe(self) -> Iterator[str]:
        subject, covered = str(self.node), self.covered_nodes
        if covered:
            others = f"one of the {len(covered)} uncaptured ops" if covered[1:] else "the uncaptured op"
            subject += f", or {others} before it,"
        yield from self._describe_mismatch(f"{subject} is wrong in {self.runtime}", self.reason)
        if self.cluster:
            yield f"Where: {self.cluster}."
        if covered:
            first, last = covered[0].index, covered[-1].index
            outputs = f"the output of op {first}" if first == last else f"the outputs of ops {first} to {last}"
            yield f"Capture {outputs} to narrow it down."
        yield from _describe_workarounds(self.workarounds, self.cause)
        if self.is_correct_in_isolation:
            yield "In isolation the op is correct, so the fault depends on what surrounds it."
        if self.assumes_initial_state:
            yield (
                "That assumes the model's initial state. Capture the first invocation, or add the state tensors as "
                "they were before this one."
            )
        if self.body_error:
            first_line, *other_lines = self.body_error.format_lines()
            iteration = "" if self.body_iteration is None else f", in iteration {self.body_iteration}"
            yield f"Inside it{iteration}, {first_line}"
            yield from other_lines
        elif self.is_body_verified:
            yield "The ops inside it are correct in isolation, so suspect how it passes values to and from them."

    def get_json_fields(self) -> dict[str, Any]:
        return super().get_json_fields() | ({"passes": self.workarounds.passes} if self.workarounds.passes else {})


@dataclass(kw_only=True, eq=False)
class GraphError(CheckFinding):
    """The runtime fails on a graph of `graph_nodes`, none of which could be removed."""

    graph_nodes: Sequence[Node]
    workarounds: Workarounds | None = None  # None if no search for any was possible.

    @abc.abstractmethod
    def describe_symptom(self) -> Iterator[str]: ...

    def describe(self) -> Iterator[str]:
        yield from self.describe_symptom()
        if self.workarounds:
            yield from _describe_workarounds(self.workarounds)
            if not any(self.workarounds.is_correct_with.values()):
                advice = f"Change the model, or try another version of {self.runtime}."
                yield f"No setting that refkern knows avoids it. {advice}"

    def get_json_fields(self) -> dict[str, Any]:
        fields = super().get_json_fields()
        if self.workarounds:
            fields["passes"] = self.workarounds.passes
            if self.workarounds.removed_nodes:
                fields["removed"] = [node.index for node in self.workarounds.removed_nodes]
        return fields


@dataclass(kw_only=True, eq=False)
class WrongTogether(GraphError):
    kind = "wrong-together"
    reason: str = ""

    def describe_symptom(self) -> Iterator[str]:
        nodes = _format_nodes(self.graph_nodes)
        subject = f"Each op is correct in isolation, but {self.runtime} gets {nodes} wrong together"
        return self._describe_mismatch(subject, self.reason)


@dataclass(kw_only=True, eq=False)
class Crash(GraphError):
    kind = "crash"
    symptom: str  # Completes "the runtime ...".

    def describe_symptom(self) -> Iterator[str]:
        nodes = self.graph_nodes
        location = f"on {_format_nodes(nodes)} together" if nodes[1:] else f"at {nodes[0]}"
        yield f"{self.runtime} {self.symptom} {location}."


@dataclass(kw_only=True, eq=False)
class OptimizerFailure(GraphError):
    kind = "optimizer-failure"
    runtime_error: str

    def describe_symptom(self) -> Iterator[str]:
        nodes = _format_nodes(self.graph_nodes)
        yield f"The model is valid, but the optimizer of {self.runtime} makes {nodes} fail to load or run."
        yield f"Its error: {self.runtime_error}"


@dataclass(kw_only=True, eq=False)
class UnrepeatableRun(CheckFinding):
    kind = "nondeterministic"
    subject: str = ""  # The op or the output that is wrong.
    reason: str = "it differs from the reference"
    runtime_error: str = ""  # Set if the later run gave no outputs.

    def describe(self) -> Iterator[str]:
        yield f"The model has no state, but {self.runtime} is correct on one run and not on another of the same input."
        if self.runtime_error:
            yield f"A later run fails: {self.runtime_error}"
        else:
            yield from self._describe_mismatch(f"{self.subject} is wrong on a later run", self.reason)
        if self.attribution == "kernel":
            yield f"The wrong op is op {self.nodes[0].index} {self.nodes[0].op}."
        yield "Suspect memory that is uninitialized or overwritten. Loading the model anew for each run may avoid it."


@dataclass(kw_only=True, eq=False)
class UnrepeatableRounding(CheckFinding):
    kind = "nondeterministic"
    severity: Severity = "note"
    output_name: str

    def describe(self) -> Iterator[str]:
        yield (
            f"Output '{self.output_name}' differs between two runs of {self.runtime} on the same input. "
            "Rounding can explain the difference."
        )


@dataclass(kw_only=True, eq=False)
class UnverifiedStep(CheckFinding):
    kind = "unchecked"
    severity: Severity = "warning"
    reason: str

    def describe(self) -> Iterator[str]:
        yield f"Step {self.step} and any later ones were not verified: {self.reason.rstrip('.')}."


@dataclass(kw_only=True, eq=False)
class NonFiniteDifference(CheckFinding):
    """Only one of the runtime and the reference has a NaN or an infinity, and either is valid."""

    severity: Severity = "warning"

    def _describe_difference(self, verb: str) -> Iterator[str]:
        assert self.mismatch and self.element
        expected, actual = self.mismatch.expected, self.mismatch.actual
        value = actual if np.isfinite(expected) and not np.isfinite(actual) else expected
        noun = "an infinity" if np.isinf(value) else "a NaN" if np.isnan(value) else "an overflow"
        yield f"{self.runtime} {verb} {noun} at {self.element.producer}, in {self.mismatch.format_count()}."
        yield f"Element {list(self.element.index)}: expected {format_number(expected)}, actual {format_number(actual)}."
        yield "Other runtimes will differ, so fix the model where the value originates; `refkern run` traces it."


@dataclass(kw_only=True, eq=False)
class IntroducedNonFinite(NonFiniteDifference):
    kind = "invented-non-finite"

    def describe(self) -> Iterator[str]:
        return self._describe_difference("introduces")


@dataclass(kw_only=True, eq=False)
class SuppressedNonFinite(NonFiniteDifference):
    kind = "hidden-non-finite"

    def describe(self) -> Iterator[str]:
        return self._describe_difference("suppresses")


@dataclass(kw_only=True, eq=False)
class SignalLoss(CheckFinding):
    kind = "signal-lost"
    severity: Severity = "warning"
    node: Node
    description: str
    concatenation: Node | None  # A consumer that imposes its scale on `node`.

    def describe(self) -> Iterator[str]:
        yield f"The runtime is correct, but quantization removes the signal at {self.node}: {self.description}."
        if self.concatenation:
            advice = "keep them apart, or rescale them first"
            yield f"{self.concatenation} forces one scale on inputs of very different ranges; {advice}."
        else:
            yield "Calibrate on data like this, or keep this op in float or 16 bits."


@dataclass(kw_only=True, eq=False)
class Float16Overflow(CheckFinding):
    kind = "overflow"
    severity: Severity = "warning"
    attribution: Attribution = "model"
    first_node: Node

    def describe(self) -> Iterator[str]:
        others = f" and {pluralize(len(self.nodes) - 1, 'more op')}" if self.nodes[1:] else ""
        yield f"The model overflows float16 at {self.first_node}{others}, so its outputs depend on the runtime."
        yield f"{self.runtime} avoids the overflow with more precision between ops. A pure float16 runtime does not."
        yield "Keep these ops in float32. `refkern run` traces the overflow."


@dataclass(kw_only=True, eq=False)
class EndlessLoop(CheckFinding):
    kind = "endless-loop"
    severity: Severity = "warning"
    attribution: Attribution = "model"
    loop: Node
    timeout: float
    iteration_count: int

    def describe(self) -> Iterator[str]:
        yield (
            f"The model's loop at {self.loop} does not terminate on this input: {self.runtime} timed out after "
            f"{self.timeout:g} s, and the reference was stopped after {self.iteration_count:,} iterations."
        )
        yield "Give an input on which the loop terminates, or raise --timeout if it is only long."


@dataclass(kw_only=True, eq=False)
class TensorsNotExposed(CheckFinding):
    kind = "not-exposed"
    severity: Severity = "warning"
    reason: str

    def describe(self) -> Iterator[str]:
        yield f"refkern's copy of the model, with the intermediate tensors as outputs, did not run: {self.reason}"


@dataclass(kw_only=True, eq=False)
class FileRefused(CheckFinding):
    kind = "refused"
    severity: Severity = "warning"
    reason: str

    def describe(self) -> Iterator[str]:
        yield f"{self.runtime} runs each op, but refuses the file as it is: {self.reason}"


@dataclass(kw_only=True, eq=False)
class UnverifiedModel(CheckFinding):
    kind = "unchecked"
    severity: Severity = "warning"
    reason: str

    def describe(self) -> Iterator[str]:
        yield f"The unmodified model could not be verified: {self.reason}"


@dataclass(kw_only=True, eq=False)
class UnverifiedOutput(CheckFinding):
    kind = "unchecked"
    severity: Severity = "note"
    output_name: str
    reason: str

    def describe(self) -> Iterator[str]:
        yield f"Output '{self.output_name}' of the unmodified model was not verified: {self.reason}."


@dataclass(kw_only=True, eq=False)
class OriginalFileNotCompared(CheckFinding):
    kind = "original-file-not-compared"
    severity: Severity = "note"
    reason: str

    def describe(self) -> Iterator[str]:
        yield (
            f"{self.runtime} ran refkern's frozen copy of the graph. "
            f"The outputs of the file itself were not compared: {self.reason.rstrip('.')}."
        )


@dataclass(kw_only=True, eq=False)
class OriginalFileMismatch(CheckFinding):
    kind = "original-file-mismatch"
    output_name: str

    def describe(self) -> Iterator[str]:
        yield (
            f"In {self.runtime}, output '{self.output_name}' of the file itself differs from the reference, "
            "and from that of refkern's frozen copy of the graph."
        )
        yield (
            f"refkern may have read the file incorrectly, so this is no evidence of a fault in {self.runtime} or the "
            "model. Do not rely on refkern's results for this file, and report it as a refkern bug."
        )

    def get_json_fields(self) -> dict[str, Any]:
        return {"output_name": self.output_name}


def _describe_workarounds(workarounds: Workarounds, cause: str = "") -> Iterator[str]:
    """The cause, the settings that were tried, and what the optimizer did."""
    outcomes = workarounds.is_correct_with.items()
    effective = [setting for setting, is_correct in outcomes if is_correct]
    ineffective = [setting for setting, is_correct in outcomes if not is_correct and not setting.avoided_fault]
    if cause := cause or next((setting.avoided_fault for setting in effective if setting.avoided_fault), ""):
        yield f"Cause: {cause}."
    for outcome, settings in ("correct", effective), ("also wrong", ineffective):
        if settings:
            yield f"It is {outcome} with {', and with '.join(setting.description for setting in settings)}."
    if workarounds.passes:
        disabled = workarounds.disabled_optimizers
        passes = (" and " if len(disabled) > 1 else " or ").join(workarounds.passes)
        advice = f" Avoid it with disabled_optimizers={disabled}." if disabled else ""
        yield f"It is caused by the optimizer pass {passes}.{advice}"
    if workarounds.removed_nodes:
        yield f"The graph that the runtime executes has {_format_nodes(workarounds.removed_nodes)} removed or fused."


def _format_nodes(nodes: Sequence[Node]) -> str:
    listed = ", ".join(f"{node.index} {node.op}" for node in nodes[:_MAX_LISTED_NODES])
    return f"{'ops' if nodes[1:] else 'op'} {listed}{' ...' if nodes[_MAX_LISTED_NODES:] else ''}"
