"""`refkern diff`: where does the converted model stop meaning the same as its source?"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from refkern.analysis.equivalence.error_distribution import ErrorDistribution
from refkern.analysis.equivalence.evidence import OutputError
from refkern.analysis.equivalence.feeds import has_inputs
from refkern.analysis.equivalence.findings import (
    DiffFinding,
    Divergence,
    QuantizationLoss,
    SourceLint,
    UnverifiedOutputs,
)
from refkern.analysis.equivalence.messages import format_ops, format_percentage
from refkern.analysis.equivalence.pytorch_source import is_pytorch_source, load_pytorch_source
from refkern.analysis.equivalence.sources import ModelSource, RecordedSource, is_recorded_source
from refkern.analysis.equivalence.survey import Survey, SurveyRequest, survey_models
from refkern.analysis.equivalence.trace import Source
from refkern.analysis.linter import (
    BatchNormTrainingMode,
    InvalidQuantization,
    LiveDropout,
    RandomOp,
    find_related_lint,
    lint_model,
)
from refkern.errors import RefkernError
from refkern.inputs.options import InputOptions
from refkern.inputs.steps import validate_steps
from refkern.model import Model, load
from refkern.reporting.charts import Chart
from refkern.reporting.findings import Finding, build_notes
from refkern.reporting.formatting import format_table, pluralize, shorten_name
from refkern.reporting.report import (
    Coverage,
    FailOn,
    LowCoverage,
    Report,
    find_low_coverage,
    validate_fail_on,
    validate_min_coverage,
)
from refkern.reporting.samples import UnreadableSample, format_extent

_RANKED_LAYER_COUNT = 10
_LISTED_OUTPUT_COUNT = 5


@dataclass
class DiffReport(Report):
    survey: Survey
    max_output_error: float | None

    @property
    def _distributions(self) -> list[ErrorDistribution]:
        """The worst real output first."""
        distributions = [ErrorDistribution(name, errors) for name, errors in self.survey.sample_errors.items()]
        return sorted(distributions, key=lambda x: (x.worst.is_cache, -x.worst.relative_error))

    @property
    def _output_errors(self) -> list[OutputError]:
        return [distribution.worst for distribution in self._distributions] or self.survey.first.output_errors

    @property
    def _leading_finding(self) -> Finding | None:
        return next(
            (x for x in self.findings if x.severity != "note" and not isinstance(x, LowCoverage | UnreadableSample)),
            None,
        )

    def format_headline(self) -> str:
        assert self.coverage
        verified, total = self.coverage.verified, self.coverage.total
        return f"{self._format_answer()} Verified {verified:,} of {pluralize(total, 'output')}."

    def _format_answer(self) -> str:
        assert self.coverage
        worst = next(iter(self._output_errors), None)
        total = worst and f"In all, '{shorten_name(worst.name)}' is off by {format_percentage(worst.relative_error)}."
        if leading := self._leading_finding:
            if isinstance(leading, QuantizationLoss) and total and not leading.output:
                return f"{leading.format_headline()} {total}"
            return leading.format_headline() if isinstance(leading, DiffFinding) else leading.message.splitlines()[0]
        if not self.coverage.verified:
            return "No output could be compared."
        if self.coverage.verified < self.coverage.total:
            return "No difference was found, but some outputs were not compared."
        if worst and worst.relative_error and self.survey.first.has_low_precision:
            return f"Each layer of the converted model agrees with its source, within quantization. {total}"
        return "The converted model agrees with its source, within rounding."

    def format_body(self) -> Iterable[str]:
        first, matching = self.survey.first, self.survey.first.matching
        yield (
            f"Aligned {matching.matched_count:,} of the converted model's "
            f"{pluralize(matching.float_tensor_count, 'tensor')} ({matching.matched_fraction:.0%}). "
            f"Tried {', '.join(self.survey.tried)}{format_extent(self.survey.sample_count, self.survey.steps)}."
        )
        if ops := matching.noisy_ops:
            yield (
                f"Compared {pluralize(len(ops), 'op')} only within the rounding noise of the weights, "
                f"which can hide a fault of up to 3 times that noise: {format_ops(ops)}."
            )
        if first.ranking:
            rows = [
                (
                    loss.op.index,
                    loss.op.op,
                    "-" if loss.output_effect is None else format_percentage(loss.output_effect),
                    format_percentage(loss.added_error),
                    shorten_name(loss.source_tensor),
                )
                for loss in first.ranking[:_RANKED_LAYER_COUNT]
            ]
            title = "Layers by the error that each adds"
            if any(loss.output_effect is not None for loss in first.ranking):
                title = f"Layers by their effect on '{shorten_name(first.output_errors[0].name)}'"
            yield f"{title}:\n" + format_table(["op", "type", "output effect", "local error", "source tensor"], rows)
        if distributions := self._distributions[:_LISTED_OUTPUT_COUNT]:
            yield "\n".join(distribution.format_summary() for distribution in distributions)
        elif first.ranking and (self._leading_finding or len(self._output_errors) > 1):
            yield "\n".join(
                f"In all, '{shorten_name(error.name)}' is off by {format_percentage(error.relative_error)}."
                for error in self._output_errors[:_LISTED_OUTPUT_COUNT]
            )

    def get_json_fields(self) -> dict[str, Any]:
        first, matching = self.survey.first, self.survey.first.matching
        return {
            "aligned": {
                "tensors": matching.matched_count,
                "of": matching.float_tensor_count,
                "share": matching.matched_fraction,
            },
            "within_noise": [op.to_json() for op in matching.noisy_ops],
            "tried": self.survey.tried,
            "sample_count": self.survey.sample_count,
            "error_distribution": {x.name: x.to_json() for x in self._distributions},
            "ranking": [
                loss.op.to_json()
                | {
                    "added_error": loss.added_error,
                    "output_effect": loss.output_effect,
                    "source": loss.source_tensor,
                    "agrees": True,
                }
                for loss in first.ranking
            ],
            "output_errors": {error.name: error.relative_error for error in self._output_errors},
        }

    def get_charts(self) -> list[Chart]:
        return [x.build_chart(self.max_output_error) for x in self._distributions[:_LISTED_OUTPUT_COUNT]]

    def get_layer_rows(self) -> list[dict[str, Any]]:
        return (self.survey.faulty or self.survey.first).matching.list_layers()


def diff(
    source: Any,
    converted: Any,
    inputs: Any = None,
    *,
    samples: Any = None,
    steps: int | None = None,
    dim: Mapping[str, int] | None = None,
    image_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    max_output_error: float | None = None,
    min_coverage: float | None = None,
    fail_on: FailOn = "error",
    python: str | None = None,
    show_progress: bool = False,
) -> DiffReport:
    """Run a conversion against its source, and find each op at which they differ.

    `source` is a model, a PyTorch module or program, or recorded tensors as an `.npz` or a dict.
    `max_output_error` is the relative RMS error that low precision may cost an output: by default 0.3, on given inputs.
    """
    validate_fail_on(fail_on)
    validate_min_coverage(min_coverage)
    if max_output_error is not None and not (isinstance(max_output_error, Real) and float(max_output_error) >= 0):
        raise RefkernError(f"max_output_error is {max_output_error!r}, expected a fraction such as 0.05.")
    validate_steps(steps)
    model = load(converted)
    loaded: Source | None = None
    if is_pytorch_source(source):
        example, samples = (inputs, samples) if has_inputs(inputs) else _peek_first_sample(samples)
        loaded = load_pytorch_source(source, example, python)
    elif is_recorded_source(source):
        if samples is not None or (steps or 1) > 1:
            raise RefkernError(
                "Recorded tensors hold one invocation on one sample, so --samples and --steps cannot apply."
            )
        loaded = recorded = RecordedSource(source, model.graph)
        inputs = inputs if has_inputs(inputs) else recorded.get_inputs()
    options = InputOptions(dim=dim, image_range=image_range, mean=mean, std=std)
    request = SurveyRequest(inputs, samples, steps, options, max_output_error, show_progress)
    report = _compare(loaded, model, request) if loaded else _compare_in_either_order(load(source), model, request)
    assert report.coverage
    findings = report.findings + find_low_coverage(report.coverage, min_coverage, "outputs")
    return replace(report, findings=findings, fail_on=fail_on)


def _peek_first_sample(samples: Any) -> tuple[Any, Any]:
    """An example to export an `nn.Module` with, and `samples` with nothing consumed."""
    if isinstance(samples, Iterator):
        first = list(itertools.islice(samples, 1))
        return next(iter(first), None), itertools.chain(first, samples)
    return samples[0] if isinstance(samples, list | tuple) and samples else None, samples


def _compare_in_either_order(source: Model, converted: Model, request: SurveyRequest) -> DiffReport:
    """A quantized first model may be the conversion of the second."""
    report = _compare(ModelSource(source), converted, request)
    if not report.survey.first.is_only_source_low_precision or isinstance(request.samples, Iterator):
        return report
    divergences = [finding for finding in report.findings if isinstance(finding, Divergence)]
    # No quantization of the source explains a NaN in the converted model.
    if not any(divergence.has_nonfinite_values for divergence in divergences):
        with contextlib.suppress(RefkernError):
            if not (reverse := _compare(ModelSource(converted), source, request)).errors:
                reverse.findings += build_notes(
                    ["Only the first model is quantized, so it was taken as the conversion."]
                )
                return reverse
    for divergence in divergences:
        divergence.may_be_reversed = True
    return report


def _compare(source: Source, converted: Model, request: SurveyRequest) -> DiffReport:
    survey = survey_models(source, converted, request)
    findings = survey.findings + _find_lint_causes(survey, source, converted)
    unverified = [name for name, is_verified in survey.verified_outputs.items() if not is_verified]
    if unverified and not any(finding.severity == "error" for finding in findings):
        findings.append(UnverifiedOutputs(names=unverified))
    output_count = len(survey.verified_outputs)
    coverage = Coverage(output_count - len(unverified), output_count or len(converted.graph.outputs))
    return DiffReport(findings, survey, request.max_output_error, coverage=coverage)


def _find_lint_causes(survey: Survey, source: Source, converted: Model) -> list[Finding]:
    """What `lint` knows about the ops that differ, in either model."""
    divergences = [finding for finding in survey.findings if isinstance(finding, Divergence)]
    causes = find_related_lint(converted, divergences)
    if survey.first.has_quantized_activations:
        causes = [x for x in causes if not isinstance(x, InvalidQuantization)]
        causes += [x for x in lint_model(converted) if isinstance(x, InvalidQuantization)]
    if isinstance(source, ModelSource) and divergences:
        blamed = {replace(node, iteration=None) for divergence in divergences for node in divergence.source_nodes}
        for finding in lint_model(source.model):
            is_training = isinstance(finding, LiveDropout | RandomOp | BatchNormTrainingMode)
            if is_training or not blamed.isdisjoint(finding.nodes):
                causes.append(SourceLint(finding=finding))
    return causes
