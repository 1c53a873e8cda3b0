"""The findings of `conform`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from refkern.analysis.conformance.runner import CaseResult
from refkern.analysis.verification.capture_files import format_names
from refkern.reporting.findings import Finding, Severity
from refkern.reporting.formatting import pluralize
from refkern.text import escape_line

_MAX_LISTED_CASES = 8


@dataclass(kw_only=True, eq=False)
class NonconformingOp(Finding):
    """An op's first failing case in full, and the names of the others."""

    runtime: str
    failures: Sequence[CaseResult]
    case_count: int  # Without the cases that the runtime refused.
    cause: Finding  # What `check` reports for the first failure.

    @property
    def kind(self) -> str:  # type: ignore[override]  # It is that of `cause`, so it cannot be a class variable.
        return self.cause.kind

    def format_lines(self) -> Iterable[str]:
        first, *others = self.failures
        yield f"{self.runtime} fails {len(self.failures)} of {pluralize(self.case_count, 'case')} of {first.op}."
        yield f"Case {first.name}: {first.description}"
        yield from self.cause.format_lines()
        if others:
            names = ", ".join(result.name for result in others[:_MAX_LISTED_CASES])
            yield f"Also: {names}{' ...' if len(others) > _MAX_LISTED_CASES else ''}"

    def get_json_fields(self) -> dict[str, Any]:
        return self.cause.get_json_fields()


@dataclass(kw_only=True, eq=False)
class MissingResults(Finding):
    """Exported cases whose outputs did not come back, or could not be read."""

    kind = "unchecked"
    severity: Severity = "warning"
    cases: Sequence[CaseResult]
    unmatched_files: Sequence[str]

    def format_lines(self) -> Iterable[str]:
        if self.cases:
            yield f"No readable outputs for {pluralize(len(self.cases), 'case')}; --json gives each reason."
            yield from (escape_line(result.reason) for result in self.cases[:_MAX_LISTED_CASES])
        if self.unmatched_files:
            yield f"Files that the manifest does not list: {format_names(self.unmatched_files)}."


def summarize_failures(results: Sequence[CaseResult], runtime: str) -> NonconformingOp | None:
    """The finding for the `results` of one op, or None if no case failed."""
    cause = next((result.finding for result in results if result.finding), None)
    if cause is None:
        return None
    return NonconformingOp(
        severity=cause.severity,
        attribution=cause.attribution,
        nodes=cause.nodes,
        runtime=runtime,
        failures=[result for result in results if result.finding],
        case_count=sum(result.outcome != "refused" for result in results),
        cause=cause,
    )
