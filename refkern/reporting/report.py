"""What a command returns: findings, with a text for the terminal and a JSON object for scripts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from refkern.errors import NothingVerifiedError, RefkernError
from refkern.reporting.charts import Chart
from refkern.reporting.findings import SEVERITIES, Finding
from refkern.text import escape_control_characters

FailOn = Literal["error", "warning"]
NOTHING_VERIFIED = "Nothing was verified, so there is no verdict."


@dataclass(frozen=True)
class Coverage:
    """How many ops (`check`) or outputs (`diff`) were compared by a test that a wrong value would have failed."""

    verified: int
    total: int

    @property
    def fraction(self) -> float:
        return self.verified / self.total if self.total else 0.0


def validate_fail_on(fail_on: str) -> None:
    if not isinstance(fail_on, str) or fail_on not in ("error", "warning"):
        raise RefkernError(f"fail_on is {fail_on!r}, expected 'error' or 'warning'.")


def validate_min_coverage(min_coverage: float | None) -> None:
    if min_coverage is not None and not (isinstance(min_coverage, Real) and 0 <= float(min_coverage) <= 1):
        raise RefkernError(f"min_coverage is {min_coverage!r}, expected a fraction from 0 to 1.")


@dataclass(kw_only=True, eq=False)
class LowCoverage(Finding):
    kind = "low-coverage"
    coverage: Coverage
    min_coverage: float
    unit: str

    def format_lines(self) -> Iterable[str]:
        yield (
            f"Only {self.coverage.verified:,} of {self.coverage.total:,} {self.unit} were verified "
            f"({self.coverage.fraction:.1%}), below --min-coverage {self.min_coverage:.1%}."
        )


def find_low_coverage(coverage: Coverage, min_coverage: float | None, unit: str) -> list[Finding]:
    """An error if fewer than `min_coverage` of the `unit`s ("ops" or "outputs") were verified."""
    if min_coverage is None or coverage.fraction >= min_coverage:
        return []
    return [LowCoverage(coverage=coverage, min_coverage=min_coverage, unit=unit)]


@dataclass
class Report:
    """A command's subclass adds its own data, and overrides the `format_` and `get_` methods."""

    findings: list[Finding]
    coverage: Coverage | None = field(default=None, kw_only=True)
    fail_on: FailOn = field(default="error", kw_only=True)

    def __post_init__(self) -> None:
        validate_fail_on(self.fail_on)
        self.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def is_inconclusive(self) -> bool:
        """Whether the command compared nothing, and found no error either."""
        return self.coverage is not None and not self.coverage.verified and not self.errors

    @property
    def exit_code(self) -> int:
        return 2 if self.is_inconclusive else 1 if self._find_failures(self.fail_on) else 0

    def raise_for_errors(self, fail_on: FailOn | None = None) -> None:
        """Fail the calling test if a finding is at least as severe as `fail_on`, or if nothing was verified."""
        if self.is_inconclusive:
            raise NothingVerifiedError(f"{NOTHING_VERIFIED}\n{self}")
        if failures := self._find_failures(fail_on or self.fail_on):
            raise AssertionError(escape_control_characters("\n".join(map(str, failures))))

    def _find_failures(self, fail_on: FailOn) -> list[Finding]:
        validate_fail_on(fail_on)
        return [finding for finding in self.findings if finding.severity in ("error", fail_on)]

    def format_headline(self) -> str:
        """The result in one line."""
        return ""

    def format_body(self) -> Iterable[str]:
        """Paragraphs that follow the errors and warnings."""
        return ()

    def get_json_fields(self) -> dict[str, Any]:
        """The JSON keys besides `findings`."""
        return {}

    def get_layer_rows(self) -> list[dict[str, Any]]:
        """A row per op for the HTML page: index, op and name, and any of verdict, error_ratio and magnitude."""
        return []

    def get_charts(self) -> list[Chart]:
        """Further plots for the HTML page."""
        return []

    def to_json(self) -> dict[str, Any]:
        keys = {"findings": [finding.to_json() for finding in self.findings], **self.get_json_fields()}
        if self.coverage:
            keys["coverage"] = {"verified": self.coverage.verified, "total": self.coverage.total}
        if self.is_inconclusive:
            keys["error"] = NOTHING_VERIFIED
        return _to_strict_json(keys)

    def __str__(self) -> str:
        problems = [str(finding) for finding in self.findings if finding.severity != "note"]
        notes = "\n".join(str(finding) for finding in self.findings if finding.severity == "note")
        return escape_control_characters(
            "\n\n".join(filter(None, [self.format_headline(), *problems, *self.format_body(), notes]))
        )


def _to_strict_json(value: Any) -> Any:
    """Plain JSON types only. NaN and infinity, which JSON lacks, become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(key): _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
