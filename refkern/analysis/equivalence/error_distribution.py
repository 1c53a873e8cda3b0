"""An output's error over a data set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.equivalence.evidence import OutputError
from refkern.analysis.equivalence.messages import format_percentage, quote_name
from refkern.inputs.samples import SampleId
from refkern.reporting.charts import Chart, ChartPoint
from refkern.text import escape_line

_MAX_PLOTTED_SAMPLES = 200


@dataclass(frozen=True)
class ErrorDistribution:
    name: str
    errors: Mapping[SampleId, OutputError]

    @property
    def _sorted_samples(self) -> list[SampleId]:
        return sorted(self.errors, key=lambda sample: self.errors[sample].relative_error)

    @property
    def worst(self) -> OutputError:
        return max(self.errors.values(), key=lambda error: error.relative_error)

    def to_json(self) -> dict[str, Any]:
        values = [error.relative_error for error in self.errors.values()]
        median, p95, largest = np.quantile(values, [0.5, 0.95, 1], method="inverted_cdf").tolist()
        fields = {"median": median, "p95": p95, "max": largest, "worst_sample": self._sorted_samples[-1]}
        if scores := [(x.top1_agreement, x.kl_divergence) for x in self.errors.values() if x.kl_divergence is not None]:
            fields |= dict(zip(("top1_agreement", "kl_divergence"), np.array(scores).mean(0).tolist()))
        return fields

    def format_summary(self) -> str:
        fields = self.to_json()
        median, p95, largest = (format_percentage(fields[key]) for key in ("median", "p95", "max"))
        text = (
            f"Error of {quote_name(self.name)}: median {median}, 95th percentile {p95}, "
            f"worst {largest} on sample {escape_line(str(fields['worst_sample']))}."
        )
        if "top1_agreement" not in fields:
            return text
        return f"{text} Top-1 agreement {fields['top1_agreement']:.1%}, KL divergence {fields['kl_divergence']:.2g}."

    def build_chart(self, limit: float | None) -> Chart:
        samples = self._sorted_samples
        indices = np.linspace(0, len(samples) - 1, min(len(samples), _MAX_PLOTTED_SAMPLES)).round().astype(int)
        points = [
            ChartPoint(f"{(i + 1) / len(samples):.0%}", self.errors[samples[i]].relative_error, f"sample {samples[i]}")
            for i in indices
        ]
        title = f"Error of {quote_name(self.name)} by sample"
        return Chart(title, "The relative RMS error of the unmodified conversion.", "Percentile", points, limit)
