"""The report of `check`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import VERDICTS
from refkern.analysis.verification.diagnosis import CAPTURE_LABEL
from refkern.analysis.verification.findings import GraphError
from refkern.analysis.verification.op_results import OpResult, build_op_results, compute_coverage
from refkern.analysis.verification.reduced_precision import build_precision_findings
from refkern.analysis.verification.reproducer import write_reproducers
from refkern.analysis.verification.results import ModelResult
from refkern.ir.graph import Node
from refkern.model import Model
from refkern.reporting.findings import Finding
from refkern.reporting.formatting import pluralize
from refkern.reporting.report import FailOn, Report, find_low_coverage
from refkern.reporting.samples import format_extent
from refkern.text import join_names

_MAX_HEADLINE_FAULTS = 3
_OUTPUT_VERDICTS = {True: "agree with the reference", False: "differ from the reference", None: "were not verified"}


@np.errstate(all="ignore")
def build_report(
    result: ModelResult,
    nodes: list[Node],
    *,
    repro: str | Path | None = None,
    min_coverage: float | None = None,
    fail_on: FailOn = "error",
) -> CheckReport:
    """The report about `nodes`. With `repro`, it also writes reproducers, for which the session must still be open."""
    check_findings, input_findings = result.collect_findings(nodes)
    findings: list[Finding] = list(check_findings)
    if repro:
        write_reproducers(Path(repro), result, findings)
    findings += _find_related_lint(result.model, findings) + build_precision_findings(result.policy)
    op_results = build_op_results(result, nodes)
    coverage = compute_coverage(op_results)
    is_partial_capture = result.runner is None and coverage.verified < coverage.total
    return CheckReport(
        findings + find_low_coverage(coverage, min_coverage, "ops") + input_findings,
        runtime=result.runner.session.label if result.runner else CAPTURE_LABEL,
        op_results=op_results,
        faults=[finding for finding in findings if finding.severity == "error"],
        is_partial_capture=is_partial_capture,
        outputs_agree=result.outputs_agree,
        sample_count=result.sample_count,
        step_count=result.step_count,
        coverage=coverage,
        fail_on=fail_on,
    )


@dataclass
class CheckReport(Report):
    runtime: str
    op_results: list[OpResult]
    faults: list[Finding]  # The errors in the runtime or the model, as opposed to low coverage.
    is_partial_capture: bool = False
    outputs_agree: bool | None = None  # Of a partial capture, with the reference. None if they were not verified.
    sample_count: int = 1
    step_count: int = 1

    @property
    def ops(self) -> list[dict[str, Any]]:
        """The rows of the JSON key `ops`."""
        return [op.to_json() for op in self.op_results]

    def format_headline(self) -> str:
        counts, coverage = Counter(op.verdict for op in self.op_results), compute_coverage(self.op_results)
        tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict]) or "none"
        if self.faults:
            answer = self._format_faults()
        elif not coverage.verified:
            answer = f"No op could be checked in {self.runtime}"
        else:
            answer = f"No {'verified ' * (coverage.verified < coverage.total)}op is wrong in {self.runtime}"
        outputs = f" The model's outputs {_OUTPUT_VERDICTS[self.outputs_agree]}." if self.is_partial_capture else ""
        extent = pluralize(coverage.total, "op") + format_extent(self.sample_count, self.step_count)
        return f"{answer}. Verified {coverage.verified:,} of {extent}: {tally}.{outputs}"

    def format_body(self) -> Iterable[str]:
        yield "\n".join([*self._format_reasons(), *self._format_exact_matches(), *self._format_placement()])

    def get_json_fields(self) -> dict[str, Any]:
        outputs = {"outputs_agree": self.outputs_agree} if self.is_partial_capture else {}
        return {"runtime": self.runtime, "ops": self.ops, "sample_count": self.sample_count, **outputs}

    def get_layer_rows(self) -> list[dict[str, Any]]:
        return self.ops

    def _format_faults(self) -> str:
        listed, others = self.faults[:_MAX_HEADLINE_FAULTS], self.faults[_MAX_HEADLINE_FAULTS:]
        subjects = ", ".join(dict.fromkeys(map(_format_subject, listed)))
        more = f" and {len(others)} more" if others else ""
        is_model_fault = all(fault.attribution in ("model", "converter", "quantizer") for fault in self.faults)
        return f"Wrong: {subjects}{more} in {'the model, not in ' * is_model_fault}{self.runtime}"

    def _format_reasons(self) -> Iterator[str]:
        groups: dict[tuple[str, str], list[OpResult]] = defaultdict(list)
        for op in self.op_results:
            if op.verdict in ("rounding", "unchecked"):
                groups[op.verdict, op.reason or "float rounding"].append(op)
        for verdict, reason in sorted(groups):
            yield f"{verdict}: {reason} ({_format_op_counts(groups[verdict, reason])})"

    def _format_exact_matches(self) -> Iterator[str]:
        counts = Counter(op.exact_match.profile for op in self.op_results if op.exact_match)
        for profile, count in counts.most_common():
            yield f"Bit-exact with profile {profile}: {count:,} of {pluralize(len(self.op_results), 'op')}."

    def _format_placement(self) -> Iterator[str]:
        total = pluralize(len(self.op_results), "op")
        if any(op.is_delegated is not None for op in self.op_results):
            builtin_ops = [op.node.op for op in self.op_results if not op.is_delegated]
            rest = f" and left {join_names(dict.fromkeys(builtin_ops))} to the builtin kernels" if builtin_ops else ""
            yield f"XNNPACK took {len(self.op_results) - len(builtin_ops)} of {total}{rest}."
        for provider in dict.fromkeys(op.provider for op in self.op_results if op.provider):
            ops = [op for op in self.op_results if op.provider == provider]
            yield f"Provider {provider} ran {len(ops)} of {total} ({_format_op_counts(ops)})."


def _format_op_counts(ops: list[OpResult]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(op.node.op for op in ops).most_common())


def _format_subject(finding: Finding) -> str:
    if not finding.nodes:
        return "the whole model"
    node, *others = finding.nodes
    if isinstance(finding, GraphError) and others:
        return f"op {node.index} {node.op} together with {pluralize(len(others), 'other')}"
    return f"op {node.index} {node.op}" + ("" if node.iteration is None else " in a loop")


def _find_related_lint(model: Model, findings: list[Finding]) -> list[Finding]:
    if not findings:
        return []
    from refkern.analysis.linter import find_related_lint  # A check without findings does not pay for the import.

    return find_related_lint(model, findings)
