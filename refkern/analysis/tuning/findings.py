"""The findings of `tune`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from refkern.analysis.tuning.alternatives import Remedy
from refkern.reporting.findings import Finding, Severity
from refkern.reporting.formatting import pluralize

REMEDY_NAMES = {
    Remedy.PER_CHANNEL: "per-channel weights",
    Remedy.INT16_ACTIVATIONS: "16-bit activations",
    Remedy.CALIBRATION: "calibration on these samples",
}


def format_error(error: float) -> str:
    if not math.isfinite(error):
        return "NaN or infinity"
    return f"{error:,.0%}" if error >= 1 else f"{100 * error:.3g}%"


@dataclass(kw_only=True, eq=False)
class UnreachableTarget(Finding):
    kind = "unreachable-target"
    max_output_error: float
    best_error: float

    def format_lines(self) -> Iterable[str]:
        yield (
            f"No set of ops was found that meets --max-output-error {format_error(self.max_output_error)} "
            "and leaves any arithmetic in low precision."
        )
        yield (
            f"The best result is {format_error(self.best_error)}, with {pluralize(len(self.nodes), 'op')} in float. "
            "Accept a larger error, or use the float model."
        )


@dataclass(kw_only=True, eq=False)
class HeldBackError(Finding):
    kind = "held-back-error"
    severity: Severity = "warning"
    error: float
    sample: str | int | None  # The worst one.

    def format_lines(self) -> Iterable[str]:
        yield f"The first result missed the target on the held-back samples, with {format_error(self.error)}."
        yield "The search was repeated on all samples, so none tests this result. Give more samples."

    def get_json_fields(self) -> dict[str, Any]:
        return {"sample": self.sample}


@dataclass(kw_only=True, eq=False)
class SimulationMismatch(Finding):
    kind = "simulation-mismatch"
    severity: Severity = "warning"
    simulated_error: float
    measured_error: float

    def format_lines(self) -> Iterable[str]:
        yield (
            f"The quantized model's error is {format_error(self.measured_error)}, but rounding the source with its "
            f"scales gives {format_error(self.simulated_error)}, so the predicted error may be wrong too."
        )
        yield "`refkern diff` shows whether the two models differ in more than rounding."


@dataclass(kw_only=True, eq=False)
class WrittenModelError(Finding):
    kind = "written-model-error"
    error: float

    def format_lines(self) -> Iterable[str]:
        yield f"The written model's measured error is {format_error(self.error)}, above --max-output-error."
        yield "Tune again with a smaller --max-output-error."


@dataclass(kw_only=True, eq=False)
class UntunedSubgraphs(Finding):
    kind = "untuned-subgraphs"
    severity: Severity = "warning"

    def format_lines(self) -> Iterable[str]:
        first = self.nodes[0]
        yield (
            f"The subgraphs of {pluralize(len(self.nodes), 'op')}, starting with op {first.index} {first.op}, "
            "were run in float. The predicted error holds only if they stay in float."
        )


@dataclass(kw_only=True, eq=False)
class GeneratedSamples(Finding):
    kind = "generated-samples"
    severity: Severity = "warning"

    def format_lines(self) -> Iterable[str]:
        yield "The result holds only for inputs like the generated ones. Give real samples with --samples."
