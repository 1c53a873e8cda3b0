"""`refkern lint`: what is wrong with this file, without running it?"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from refkern.analysis.linter import lint_model
from refkern.model import load
from refkern.reporting.findings import SEVERITIES
from refkern.reporting.formatting import pluralize
from refkern.reporting.report import FailOn, Report


@dataclass
class LintReport(Report):
    op_count: int

    def format_headline(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        summary = " and ".join(pluralize(counts[level], level) for level in SEVERITIES[:2] if counts[level])
        return f"Found {summary or 'nothing wrong'} in {pluralize(self.op_count, 'op')}."


def lint(model: Any, *, signature: str | None = None, fail_on: FailOn = "error") -> LintReport:
    """Check the graph's connectivity, training-only constructs, weights and quantization. No input is needed."""
    model = load(model, signature=signature)
    return LintReport(lint_model(model), sum(len(graph.nodes) for graph in model.graph.walk()), fail_on=fail_on)
