"""What verifying one sample gives, and what all samples give together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refkern.analysis.numerics.comparison import VerificationResult, select_worst
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.findings import CheckFinding, EndlessLoop
from refkern.analysis.verification.providers import Placement
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.inputs.binding import Feed
from refkern.inputs.generation import InputStyle
from refkern.ir.graph import Graph, Node, Value
from refkern.model import Model
from refkern.reporting.findings import Finding, NodeRef, build_notes
from refkern.reporting.hints import format_explain_command
from refkern.reporting.samples import FindingCollector

MAX_DIAGNOSED_FAULTS = 5  # Per sample. A full diagnosis costs many runs, so later faults get a short one.


@dataclass
class FailureCase:
    """An error, with the smallest graph that shows it and that graph's inputs."""

    finding: CheckFinding
    graph: Graph
    feed: Mapping[str, Value]
    needs_state: bool = False  # Whether it shows only after earlier invocations.


@dataclass
class SampleResult:
    """The outcome for `graph` on one `feed`. Each stage of the verification adds to it."""

    graph: Graph
    feed: Mapping[str, Value]
    known_errors: Sequence[CheckFinding] = ()  # From earlier samples. They are not diagnosed again.
    step: int = 1
    input_style: InputStyle | None = None  # Set for a generated input other than the first.
    node_results: dict[Node, VerificationResult] = field(default_factory=dict)
    findings: list[CheckFinding] = field(default_factory=list)
    failure_cases: list[FailureCase] = field(default_factory=list)
    outputs: Mapping[str, Value] = field(default_factory=dict)  # The runtime's.
    driver_facts: dict[str, Any] = field(default_factory=dict)  # What the driver reports about the unmodified run.

    @property
    def errors(self) -> list[CheckFinding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def record_failure(self, case: FailureCase) -> None:
        self.findings.append(case.finding)
        self.failure_cases.append(case)

    def find_new_errors(self) -> list[CheckFinding]:
        """Those about a fault that no earlier sample had."""
        known = {(error.kind, *error.nodes[:1]) for error in self.known_errors}
        return [error for error in self.errors if (error.kind, *error.nodes[:1]) not in known]

    def is_worse_than(self, known: CheckFinding, result: VerificationResult | None) -> bool:
        """Whether a fault's `result` here replaces its `known` finding, by the ranking of `FindingCollector`."""
        error_ratio = 0 if self.input_style or not result else result.error_ratio
        return (-self.step, min(error_ratio, known.MAX_ERROR_RATIO)) > (-known.step, known.get_error_ratio() or 0)


@dataclass
class ModelResult:
    """The outcome for a model. It keeps only the worst sample of each fault, so it does not grow with their count."""

    model: Model
    policy: TolerancePolicy
    collector: FindingCollector
    runner: RuntimeRunner | None = None  # None for tensors that were captured elsewhere.
    node_results: dict[Node, VerificationResult] = field(default_factory=dict)  # Each node's worst.
    failure_cases: list[FailureCase] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    input_files: list[str] = field(default_factory=list)
    step_count: int = 1
    placement: Placement | None = None
    delegated_nodes: set[Node] | None = None  # None unless the runtime has a delegate.
    outputs_agree: bool | None = None  # Of a partial capture, with the reference. None if they were not verified.

    @property
    def errors(self) -> list[CheckFinding]:
        return [x for x in self.collector.get_worst() if isinstance(x, CheckFinding) and x.severity == "error"]

    @property
    def sample_count(self) -> int:
        """Generated inputs count as one."""
        return self.collector.sample_count if self.collector.samples.is_data_set else 1

    def start_sample(self, graph: Graph, values: Mapping[str, Value], feed: Feed) -> SampleResult:
        return SampleResult(graph, values, self.errors, feed.step, None if feed.style == "signed" else feed.style)

    def add(self, feed: Feed, sample: SampleResult) -> None:
        """Call this once per step of each sample, in order."""
        if not self.node_results and (indices := sample.driver_facts.get("delegated")) is not None:
            self.delegated_nodes = {sample.graph.nodes[i] for i in indices if i < len(sample.graph.nodes)}
        self.step_count = max(self.step_count, feed.step if sample.node_results else 1)
        self.input_files += feed.files if feed.step == 1 else []
        for node, result in sample.node_results.items():
            self.node_results[node] = _merge_results(self.node_results.get(node, result), result)
        # NaN and signal loss are normal on extreme inputs, so only errors are reported.
        is_extreme = sample.input_style in ("zero", "large")
        findings = [x for x in sample.findings if not is_extreme or x.severity == "error" or isinstance(x, EndlessLoop)]
        for finding in findings:
            if finding not in sample.known_errors:
                finding.input_style, finding.step = sample.input_style, feed.step
                self._add_explain_command(finding, feed)
        self.collector.add(feed, findings)
        worst = set(self.collector.get_worst())
        self.failure_cases = [case for case in (*self.failure_cases, *sample.failure_cases) if case.finding in worst]

    def collect_findings(self, nodes: list[Node]) -> tuple[list[CheckFinding], list[Finding]]:
        """The first finding of each kind about each of `nodes` or the whole model, and those about the inputs."""
        selected = {NodeRef.from_node(node) for node in nodes}
        unique: dict[tuple[str, str, NodeRef | None], CheckFinding] = {}
        others: list[Finding] = []
        for finding in self.collector.get_findings():
            if not isinstance(finding, CheckFinding):
                others.append(finding)
            elif (subject := next((node for node in finding.nodes if node in selected), None)) or not finding.nodes:
                unique.setdefault((finding.kind, finding.severity, subject), finding)
        return list(unique.values()), others + build_notes(self.notes)

    def _add_explain_command(self, finding: CheckFinding, feed: Feed) -> None:
        """`explain` shows only an op's first output, in the first step, and can generate only the first style."""
        if (element := finding.element) and element.output_index == 0 and feed.step == 1 and not finding.input_style:
            finding.explain_command = format_explain_command(self.model, feed, element.producer, element.index)


def _merge_results(old: VerificationResult, new: VerificationResult) -> VerificationResult:
    """The worse verdict, where any is worse than `unchecked`, with the first sample's magnitude."""
    checked = [result for result in (old, new) if result.verdict != "unchecked"]
    worst = select_worst(checked or [old])
    has_one_profile = len({result.exact_match and result.exact_match.profile for result in checked}) == 1
    return replace(worst, magnitude=old.magnitude, exact_match=worst.exact_match if has_one_profile else None)
