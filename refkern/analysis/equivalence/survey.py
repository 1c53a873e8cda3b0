"""Compare two models on every sample and step, keeping only what the report needs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from refkern.analysis.equivalence.comparison import Comparison, compare_models
from refkern.analysis.equivalence.constant_cache import ConstantCache
from refkern.analysis.equivalence.evidence import OutputError
from refkern.analysis.equivalence.feeds import Sample, SamplePairing, has_inputs
from refkern.analysis.equivalence.sources import ModelSource, RecordedSource, enable_weight_cache, prepare_model
from refkern.analysis.equivalence.trace import Source
from refkern.errors import RefkernError, UnsupportedError
from refkern.inputs.binding import Feed
from refkern.inputs.options import InputOptions
from refkern.inputs.samples import SampleId, Samples, open_samples
from refkern.model import Model
from refkern.reporting.findings import Finding, build_notes
from refkern.reporting.progress import track_progress
from refkern.reporting.samples import FindingCollector

_GENERATED_STYLE_COUNT = 3  # For the progress bar.


@dataclass(frozen=True)
class SurveyRequest:
    inputs: Any
    samples: Any
    steps: int | None  # None for one invocation, or two if the converted model has state.
    options: InputOptions
    max_output_error: float | None
    show_progress: bool


@dataclass
class Survey:
    first: Comparison  # On the first given sample, or on signed inputs.
    faulty: Comparison | None = None  # The first with an error.
    findings: list[Finding] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    verified_outputs: dict[str, bool] = field(default_factory=dict)
    # By output: each sample's error, at its worst step. Only for a data set.
    sample_errors: dict[str, dict[SampleId, OutputError]] = field(default_factory=lambda: defaultdict(dict))
    is_data_set: bool = False
    sample_count: int = 1
    steps: int = 1

    def add(self, comparison: Comparison) -> None:
        sample = comparison.sample
        self.steps = max(self.steps, sample.step)
        self.tried += [str(sample)] * (str(sample) not in self.tried)
        if self.faulty is None and comparison.has_error:
            self.faulty = comparison
        for name, is_verified in comparison.verified_outputs.items():
            self.verified_outputs[name] = is_verified or self.verified_outputs.get(name, False)
        if (sample_id := sample.source.sample) is not None:
            for error in comparison.output_errors:
                errors = self.sample_errors[error.name]
                errors[sample_id] = max(error, errors.get(sample_id, error), key=lambda x: x.relative_error)


def survey_models(source: Source, converted: Model, request: SurveyRequest) -> Survey:
    is_generated = request.samples is None and not has_inputs(request.inputs)
    if not is_generated:
        data = open_samples(source.graph, None, request.inputs, request.samples, request.options)
        return _Surveyor(source, converted, request, data).compare_given_samples()
    data = Samples(source.graph, request.options, (), _GENERATED_STYLE_COUNT)
    try:
        return _Surveyor(source, converted, request, data).compare_generated_samples(batch_size=2)
    except UnsupportedError:
        raise
    except RefkernError:  # A source may declare a dynamic batch and still take only one sample.
        return _Surveyor(source, converted, request, data).compare_generated_samples(batch_size=1)


class _Surveyor:
    def __init__(self, source: Source, converted: Model, request: SurveyRequest, data: Samples) -> None:
        self._source, self._converted, self._request, self._data = source, prepare_model(converted), request, data
        self._pairing = SamplePairing(source.graph, converted.graph, request.options)
        self._collector = FindingCollector(data)
        self._survey: Survey | None = None
        self._cache = ConstantCache()
        if data.is_data_set or (request.steps or 1) > 1:
            for model in [self._converted, *([source.model] if isinstance(source, ModelSource) else [])]:
                enable_weight_cache(model)

    def compare_given_samples(self) -> Survey:
        with self._track_progress() as advance:
            for sample_id, given in self._data.items:
                with self._data.skip_on_error(Feed(sample=sample_id)):
                    sample = self._pairing.bind(given)
                    sample.source = replace(sample.source, sample=sample_id)
                    self._compare_steps(sample, advance)
        if self._survey is None:
            reason = next(iter(self._data.unreadable.values()), "There are none.")
            raise RefkernError(f"No sample could be used. {reason}")
        return self._finish([])

    def compare_generated_samples(self, batch_size: int) -> Survey:
        source_format = self._source.model.format if isinstance(self._source, ModelSource) else None
        notes = []
        with self._track_progress() as advance:
            for sample in self._pairing.generate(source_format, self._converted.format, batch_size):
                if self._survey and self._survey.faulty:
                    break
                # Quantized activations cover only the calibrated range, so extreme inputs say nothing about them.
                if self._survey and sample.is_extreme and self._survey.first.has_quantized_activations:
                    break
                try:
                    self._compare_steps(sample, advance)
                except RefkernError as error:
                    if self._survey is None:
                        raise
                    notes.append(f"The models were not compared on {sample}: {error}")
        return self._finish(build_notes(notes))

    def _track_progress(self) -> AbstractContextManager[Callable[[], None]]:
        node_count = len(self._source.graph.nodes) + len(self._converted.graph.nodes)
        total = self._data.count and self._data.count * (self._request.steps or 1) * node_count
        return track_progress("Comparing", total, enabled=self._request.show_progress)

    def _compare_steps(self, sample: Sample, advance: Callable[[], None]) -> None:
        for comparison in self._iterate_steps(sample, advance):
            current = comparison.sample
            notes = [*current.source.notes, *current.converted.notes, *filter(None, [current.range_note])]
            self._collector.add(Feed(notes=notes, sample=current.source.sample, step=current.step), comparison.findings)
            self._survey = self._survey or Survey(comparison)
            self._survey.add(comparison)

    def _iterate_steps(self, sample: Sample, advance: Callable[[], None]) -> Iterator[Comparison]:
        is_first_sample = self._survey is None
        while True:
            comparison = compare_models(
                self._source,
                self._converted,
                sample,
                earlier=self._survey.first.matching if self._survey else None,
                cache=self._cache,
                max_output_error=self._request.max_output_error,
                measure_effects=self._survey is None,
                advance=advance,
            )
            yield comparison
            has_state = is_first_sample and self._converted.state and not isinstance(self._source, RecordedSource)
            if comparison.has_error or sample.step >= (self._request.steps or (2 if has_state else 1)):
                return
            sample = self._pairing.build_next(sample, comparison.source_outputs)

    def _finish(self, notes: list[Finding]) -> Survey:
        assert self._survey
        self._survey.findings = self._collector.get_findings() + notes
        self._survey.is_data_set = self._data.is_data_set
        self._survey.sample_count = self._collector.sample_count if self._data.is_data_set else 1
        return self._survey
