"""Run `refkern.diff` on cases, and score its JSON report."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import refkern
from benchmarks.diff.cases import INPUT_FILE, Case, Fault, list_model_ids, load_cases

QUICK_SEEDS = range(2)
Finding = dict[str, Any]


@dataclass(frozen=True)
class Result:
    case: Case
    errors: list[Finding]
    exception: str = ""

    @property
    def outcome(self) -> str:
        """One of pass, exception, false-positive, miss, mislocated and incomplete (one of two faults is unreported)."""
        faults = self.case.faults
        if self.exception:
            return "exception"
        if not faults:
            return "false-positive" if self.errors else "pass"
        if not self.errors:
            return "miss"
        if len(faults) == 1:
            return "pass" if _names_fault(self.errors[0], faults[0], node_count=1) else "mislocated"
        is_complete = all(any(_names_fault(error, fault) for error in self.errors) for fault in faults)
        return "pass" if is_complete else "incomplete"


def _names_fault(finding: Finding, fault: Fault, node_count: int | None = None) -> bool:
    """Whether the first `node_count` nodes of `finding` include the mutated op, or the finding names a dropped op."""
    indices = {node["index"] for node in finding["nodes"][:node_count]}
    if fault.kind == "dropped" and finding.get("omitted"):
        # The nodes are the ops on both sides of the gap, which may also hold reshapes that only served the dropped op.
        gap = [node["index"] for node in finding["nodes"]]
        return not gap or any(min(gap) <= index <= max(gap) for index in fault.op_indices + fault.preceding_indices)
    return not indices.isdisjoint(fault.op_indices)


def get_paths(cache_directory: Path, case: Case) -> list[Path]:
    """The arguments of `refkern.diff` for `case`."""
    return [cache_directory / case.model_id / name for name in (case.source, case.converted, INPUT_FILE)]


def score_case(cache_directory: Path, case: Case) -> Result:
    try:
        findings = refkern.diff(*get_paths(cache_directory, case)).to_json()["findings"]
    except Exception as error:
        return Result(case, [], f"{type(error).__name__}: {error}")
    return Result(case, [finding for finding in findings if finding["severity"] == "error"])


def score_quick_slice(cache_directory: Path) -> list[Result]:
    """Score one convolutional and one sequence graph under every ONNX conversion."""
    model_ids = list_model_ids("random", QUICK_SEEDS)
    return [score_case(cache_directory, case) for name in model_ids for case in load_cases(cache_directory, name)]


def summarize_results(results: Iterable[Result]) -> dict[str, str]:
    """Each figure as count/total. An exception counts against every figure that its case belongs to."""
    correct, single, double = by_fault_count = [], [], []
    for result in results:
        by_fault_count[len(result.case.faults)].append(result.outcome)

    def format_count(outcomes: list[str], *counted: str) -> str:
        count = sum(outcome in counted for outcome in outcomes)
        return f"{count}/{len(outcomes)} ({count / len(outcomes):.0%})" if outcomes else "-"

    return {
        "false positives": format_count(correct, "false-positive", "exception"),
        "misses": format_count(single + double, "miss", "exception"),
        "mutated op first": format_count(single, "pass"),
        "both reported": format_count(double, "pass"),
    }
