"""`refkern conform`: find the ops that a runtime computes incorrectly on edge cases."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from refkern.analysis.conformance.export import (
    MANIFEST_NAME,
    CaseEntry,
    export_cases,
    find_unmatched_files,
    read_manifest,
    validate_export_directory,
    verify_exported_case,
    write_manifest,
)
from refkern.analysis.conformance.findings import MissingResults, summarize_failures
from refkern.analysis.conformance.runner import OUTCOMES, CaseResult, detect_formats, run_cases, select_generators
from refkern.analysis.conformance.sampler import CaseGenerator
from refkern.analysis.numerics.precision import ArithmeticName, validate_arithmetic
from refkern.analysis.verification.reproducer_directory import validate_conform_directory
from refkern.errors import RefkernError
from refkern.formats import FORMAT_NAMES
from refkern.io.paths import parse_path
from refkern.reporting.findings import Finding
from refkern.reporting.formatting import format_table, pluralize
from refkern.reporting.progress import track_progress
from refkern.reporting.report import Coverage, FailOn, Report, validate_fail_on
from refkern.runtimes import RUNTIMES, RuntimeSpec
from refkern.runtimes.session import Session
from refkern.runtimes.user_driver import build_driver_spec

_TIMEOUT_SECONDS = 20  # A case takes milliseconds.
_DEVICE_LABEL = "the device"


@dataclass
class ConformReport(Report):
    runtime: str
    seed: int
    results: list[CaseResult]

    @property
    def ops(self) -> list[dict[str, Any]]:
        """A row per op, with how many of its cases had each outcome."""
        rows = []
        for (format, op), results in _group_by_op(self.results).items():
            counts = Counter(result.outcome for result in results)
            passing_verdict = "rounding" if counts["rounding"] else "exact" if counts["exact"] else "unchecked"
            verdict = "wrong" if counts["wrong"] or counts["crash"] else passing_verdict
            row = {"op": op, "format": format, "verdict": verdict} | {outcome: counts[outcome] for outcome in OUTCOMES}
            rows.append(row | ({"reason": results[0].reason} if verdict == "unchecked" else {}))
        return rows

    def format_headline(self) -> str:
        counts, rows = Counter(result.outcome for result in self.results), self.ops
        wrong_ops = ", ".join(row["op"] for row in rows if row["verdict"] == "wrong")
        outcome_counts = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome])
        verified_count = sum(row["verdict"] != "unchecked" for row in rows)
        if wrong_ops:
            verdict = f"Wrong: {wrong_ops}"
        elif not verified_count:
            verdict = "No op could be checked"
        else:
            is_complete = verified_count == len(rows) and not any(result.is_harness_error for result in self.results)
            verdict = "No op is wrong" if is_complete else "No verified op is wrong"
        totals = f"{pluralize(len(self.results), 'case')} of {pluralize(len(rows), 'op')}"
        return f"{verdict} in {self.runtime}.\nOf {totals}: {outcome_counts}."

    def format_body(self) -> Iterable[str]:
        rows = self.ops
        columns = [outcome for outcome in OUTCOMES if any(row[outcome] for row in rows)]
        yield format_table(["op", *columns], ([row["op"], *(row[column] or "" for column in columns)] for row in rows))
        if "refused" in columns:
            yield "A refused case is one that the runtime would not run, which is no fault; --json gives its reasons."
        if any("reproducer" not in finding.get_json_fields() for finding in self.errors):
            yield "Add --repro DIR to get each failing case as a model, with its input, expected output and a script."

    def get_json_fields(self) -> dict[str, Any]:
        return {
            "runtime": self.runtime,
            "seed": self.seed,
            "ops": self.ops,
            "cases": [result.to_json() for result in self.results],
        }


@dataclass
class ExportReport(Report):
    directory: Path
    seed: int
    cases: list[CaseEntry]

    def format_headline(self) -> str:
        op_count = len({(case.format, case.op) for case in self.cases})
        return f"Wrote {pluralize(len(self.cases), 'case')} of {pluralize(op_count, 'op')} to {self.directory}."

    def format_body(self) -> Iterable[str]:
        yield (
            "In each subdirectory, run the model on input_0.bin (or .npy), input_1.bin and so on, and save its outputs "
            f"as output_0.bin (or .npy) and so on. {MANIFEST_NAME} lists the dtypes and shapes. Then run:\n"
            f"refkern conform --against {shlex.quote(str(self.directory.absolute()))}"
        )

    def get_json_fields(self) -> dict[str, Any]:
        return {"directory": str(self.directory), "seed": self.seed, "cases": [asdict(case) for case in self.cases]}


def conform(
    *,
    against: str | Path | None = None,
    driver: str | Path | None = None,
    export: str | Path | None = None,
    format: str | None = None,
    op: str | Iterable[str] | None = None,
    python: str | None = None,
    provider: str | None = None,
    repro: str | Path | None = None,
    seed: int = 0,
    arithmetic: ArithmeticName | None = None,
    fail_on: FailOn = "error",
    show_progress: bool = False,
) -> ConformReport | ExportReport:
    """Verify a runtime on generated one-op models. `op` restricts the run to those op types.

    `export` writes the cases to a directory instead, and `against` that directory verifies the outputs added to it.
    """
    validate_fail_on(fail_on)
    validate_arithmetic(arithmetic, False)
    if repro:
        validate_conform_directory(repro)
    ops, repro_directory = [op] if isinstance(op, str) else list(op or ()), Path(repro) if repro else None
    if export is not None:
        _reject_options("--export", driver=driver, python=python, provider=provider, repro=repro, arithmetic=arithmetic)
        formats = _select_formats(FORMAT_NAMES if against is None else _get_runtime(against).formats, format)
        return _export(parse_path(export, "export"), select_generators(formats, ops), seed, show_progress)
    if against is None and driver is None:
        raise RefkernError("Give --against a runtime or an exported directory, --driver a Python file, or --export.")
    if driver is None and isinstance(against, str | Path) and against not in RUNTIMES and os.path.isdir(against):
        _reject_options("--against DIR", python=python, provider=provider, seed=seed)
        return _verify_directory(Path(against), format, ops, repro_directory, arithmetic, fail_on, show_progress)

    runtime = _get_runtime(against) if driver is None else build_driver_spec(driver, against)
    if format:
        runtime = replace(runtime, formats=_select_formats(runtime.formats or FORMAT_NAMES, format))
    if not runtime.formats:
        with Session(runtime, python=python, provider=provider, timeout=_TIMEOUT_SECONDS) as session:
            runtime = replace(runtime, formats=tuple(detect_formats(session)))
    results: list[CaseResult] = []
    with Session(runtime, python=python, provider=provider, timeout=_TIMEOUT_SECONDS) as session:
        generators = select_generators(runtime.formats, ops, runtime.conformance_case_fraction)
        name, label = session.runtime.name, session.label
        with track_progress("Running cases", len(generators), enabled=show_progress) as advance:
            for generator in generators:
                results += run_cases(session, generator, seed, repro_directory, arithmetic)
                advance()
    if all(result.outcome == "refused" for result in results):
        raise RefkernError(f"{name} refuses every case: {results[0].reason}")
    if all(result.outcome == "refused" or result.is_harness_error for result in results):
        raise RefkernError(next(result.reason for result in results if result.is_harness_error))
    return _build_report(results, name, label, seed, fail_on)


def _export(directory: Path, generators: list[CaseGenerator], seed: int, show_progress: bool) -> ExportReport:
    validate_export_directory(directory)
    cases: list[CaseEntry] = []
    with track_progress("Writing cases", len(generators), enabled=show_progress) as advance:
        for generator in generators:
            cases += export_cases(directory, generator, seed)
            advance()
    write_manifest(directory, seed, cases)
    return ExportReport([], directory, seed, cases)


def _verify_directory(
    directory: Path,
    format: str | None,
    ops: list[str],
    repro: Path | None,
    arithmetic: ArithmeticName | None,
    fail_on: FailOn,
    show_progress: bool,
) -> ConformReport:
    seed, cases = read_manifest(directory)
    unmatched_files = find_unmatched_files(directory, cases)
    formats = _select_formats(tuple(dict.fromkeys(case.format for case in cases)), format)
    selected_ops = {generator.op for generator in select_generators(formats, ops)} if ops else None
    cases = [case for case in cases if case.format in formats and (selected_ops is None or case.op in selected_ops)]
    results = []
    with track_progress("Verifying cases", len(cases), enabled=show_progress) as advance:
        for case in cases:
            results.append(verify_exported_case(directory, case, repro, arithmetic))
            advance()
    report = _build_report(results, _DEVICE_LABEL, _DEVICE_LABEL, seed, fail_on)
    if (missing := [result for result in results if result.is_harness_error]) or unmatched_files:
        report.findings.append(MissingResults(cases=missing, unmatched_files=unmatched_files))
    return report


def _build_report(results: list[CaseResult], name: str, label: str, seed: int, fail_on: FailOn) -> ConformReport:
    findings: list[Finding] = [
        finding for group in _group_by_op(results).values() if (finding := summarize_failures(group, name))
    ]
    report = ConformReport(findings, label, seed, results, fail_on=fail_on)
    report.coverage = Coverage(sum(row["verdict"] != "unchecked" for row in report.ops), len(report.ops))
    return report


def _get_runtime(against: object) -> RuntimeSpec:
    if not isinstance(against, str) or against not in RUNTIMES:
        raise RefkernError(
            f"'{against}' is not a runtime. Choose from {', '.join(RUNTIMES)}, or give a directory from --export."
        )
    return RUNTIMES[against]


def _select_formats(formats: Sequence[str], format: str | None) -> tuple[str, ...]:
    if format is not None and format not in formats:
        raise RefkernError(f"format is {format!r}, expected one of {', '.join(formats)}.")
    return (format,) if format else tuple(formats)


def _reject_options(mode: str, **options: object) -> None:
    if name := next((name for name, value in options.items() if value), None):
        raise RefkernError(f"--{name} has no effect with {mode}. Omit it.")


def _group_by_op(results: list[CaseResult]) -> dict[tuple[str, str], list[CaseResult]]:
    """Results by format and op. The ops with the most failures come first."""
    groups = defaultdict(list)
    for result in results:
        groups[result.format, result.op].append(result)
    failure_counts = Counter((result.format, result.op) for result in results if result.finding)
    return {key: groups[key] for key in sorted(groups, key=lambda key: (-failure_counts[key], key))}
