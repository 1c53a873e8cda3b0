"""What the findings about floating-point and integer overflow share."""

from collections.abc import Iterable
from dataclasses import dataclass

from refkern.reporting.findings import Finding, Severity
from refkern.reporting.formatting import pluralize

MAX_FINDINGS_PER_KIND = 3


@dataclass(kw_only=True, eq=False)
class OverflowFinding(Finding):
    kind = "overflow"
    severity: Severity = "warning"


@dataclass(kw_only=True, eq=False)
class LaterOverflows(OverflowFinding):
    """The ops beyond `MAX_FINDINGS_PER_KIND`."""

    severity: Severity = "note"
    is_integer: bool

    def format_lines(self) -> Iterable[str]:
        subject = "Integers also overflow" if self.is_integer else "Infinity also originates"
        yield f"{subject} at {pluralize(len(self.nodes), 'later op')}."
