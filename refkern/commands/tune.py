"""`refkern tune`: which ops must stay in float for the outputs to be accurate?"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from refkern.analysis.tuning.cost import Cost
from refkern.analysis.tuning.findings import REMEDY_NAMES, GeneratedSamples, WrittenModelError, format_error
from refkern.analysis.tuning.tuner import MAX_SAMPLE_COUNT, Tuner, TuningResult
from refkern.errors import RefkernError
from refkern.execution.mixed_precision import MixedPrecisionTools
from refkern.formats.detection import detect_format
from refkern.inputs.options import InputOptions
from refkern.inputs.samples import open_samples
from refkern.io.paths import parse_path, validate_regular_file
from refkern.io.tensor_files import require_not_an_input
from refkern.model import Model, load
from refkern.reporting.charts import Chart, ChartPoint
from refkern.reporting.findings import NodeRef, build_notes
from refkern.reporting.formatting import format_table, pluralize, shorten_name
from refkern.reporting.progress import track_progress
from refkern.reporting.report import FailOn, Report, validate_fail_on
from refkern.reporting.samples import FindingCollector
from refkern.text import escape_line

_MAX_LISTED_OPS = 20


@dataclass
class TuneReport(Report):
    result: TuningResult
    tools: MixedPrecisionTools
    max_output_error: float
    output: Path | None = None
    written_error: float | None = None  # Measured on the file `output`.

    @property
    def keep_float(self) -> list[str]:
        return [self.tools.get_node_name(node) for node in self.result.nodes]

    def format_headline(self) -> str:
        result, target = self.result, format_error(self.max_output_error)
        before, after = format_error(result.error_before), format_error(result.predicted_error)
        if self.errors:
            return f"The target of {target} was not reached. The output error is {before}."
        if not result.nodes:
            return f"No op needs to stay in float: the output error is {before}, within the target of {target}."
        return (
            f"Keep {pluralize(len(result.nodes), 'op')} in float: "
            f"the output error goes from {before} to {after}, within the target of {target}."
        )

    def format_body(self) -> Iterable[str]:
        result = self.result
        if result.nodes:
            rows = [(node.index, node.op, shorten_name(name)) for node, name in zip(result.nodes, self.keep_float)]
            omitted = f"\nand {len(rows) - _MAX_LISTED_OPS:,} more" * (len(rows) > _MAX_LISTED_OPS)
            yield format_table(["op", "type", "name"], rows[:_MAX_LISTED_OPS]) + omitted
        yield "\n".join(self._format_measurements())
        if result.alternatives:
            rows_of_remedies = [
                (
                    REMEDY_NAMES[remedy],
                    format_error(error),
                    "yes" if error <= self.max_output_error else "no",
                    self.tools.remedy_options[remedy.value],
                )
                for remedy, error in sorted(result.alternatives.items(), key=lambda item: item[1])
            ]
            is_sufficient = min(result.alternatives.values()) <= self.max_output_error
            title = "A cheaper remedy meets the target, with no op kept" if is_sufficient else "With no op kept"
            yield f"{title} in float:\n" + format_table(["remedy", "error", "meets target", "option"], rows_of_remedies)
        if len(result.trade_off) > 1:
            yield "Error against cost, on the samples of the search:\n" + format_table(
                ["float ops", "error", "float weights", "float multiply-adds"],
                [
                    (len(x.nodes), format_error(x.error), *map("{:.1%}".format, _get_cost_fields(x.cost).values()))
                    for x in result.trade_off
                ],
            )
        for snippet in result.snippets:
            yield f"For {snippet.tool}, with your earlier options and exclusions:\n\n{snippet.code}"

    def _format_measurements(self) -> Iterable[str]:
        result, (sample, worst_error) = self.result, self.result.worst_sample
        if result.nodes:
            yield (
                f"In float: {result.cost.weight_fraction:.1%} of the weights, "
                f"{result.cost.multiply_add_fraction:.1%} of the multiply-adds."
            )
        if result.held_back_error is not None:
            yield (
                f"On the {result.held_back_count:,} of {result.sample_count:,} samples that were held back from the "
                f"search, the error is {format_error(result.held_back_error)}."
            )
        if result.sample_count == 1:
            yield "With one sample, none was held back. Give more with --samples."
        elif sample is not None:
            yield escape_line(f"The worst sample is {sample}, with {format_error(worst_error)}.")
        if self.written_error is not None:
            yield escape_line(f"Wrote {self.output}. Its measured error is {format_error(self.written_error)}.")

    def get_json_fields(self) -> dict[str, Any]:
        result = self.result
        return {
            "keep_float": self.keep_float,
            "nodes": [NodeRef.from_node(node).to_json() for node in result.nodes],
            "error_before": result.error_before,
            "predicted_error": result.predicted_error,
            "held_back_error": result.held_back_error,
            "written_error": self.written_error,
            "sample_count": result.sample_count,
            "held_back_count": result.held_back_count,
            "worst_sample": dict(zip(["sample", "error"], result.worst_sample)),
            "cost": _get_cost_fields(result.cost),
            "trade_off": [
                {"keep_float": list(map(self.tools.get_node_name, x.nodes)), "error": x.error}
                | _get_cost_fields(x.cost)
                for x in result.trade_off
            ],
            "alternatives": {remedy.value: error for remedy, error in result.alternatives.items()},
            "snippets": {snippet.parameter: snippet.code for snippet in result.snippets},
        }

    def get_charts(self) -> list[Chart]:
        points = [
            ChartPoint(
                str(len(x.nodes)),
                x.error,
                f"{pluralize(len(x.nodes), 'op')} in float, with {x.cost.weight_fraction:.1%} of the weights and "
                f"{x.cost.multiply_add_fraction:.1%} of the multiply-adds: {format_error(x.error)}",
            )
            for x in self.result.trade_off
        ]
        caption = "The relative RMS error of the worst output, on the worst sample of the search."
        return [Chart("Error against cost", caption, "ops in float", points, self.max_output_error)] if points else []


def _get_cost_fields(cost: Cost) -> dict[str, float]:
    return {"float_weights": cost.weight_fraction, "float_multiply_adds": cost.multiply_add_fraction}


def tune(
    source: Any,
    inputs: Any = None,
    *,
    max_output_error: float,
    quantized: Any = None,
    precision: Literal["float16"] | None = None,
    samples: Any = None,
    dim: Mapping[str, int] | None = None,
    image_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    output: str | Path | None = None,
    fail_on: FailOn = "error",
    show_progress: bool = False,
) -> TuneReport:
    """Find a small set of ops to keep in float, so that each output's relative RMS error is within `max_output_error`.

    Give either `quantized`, the quantized version of `source`, or `precision`. `output` is an ONNX file to write.
    """
    validate_fail_on(fail_on)
    if not (isinstance(max_output_error, Real) and 0 <= float(max_output_error) < math.inf):
        raise RefkernError(f"max_output_error is {max_output_error!r}, expected a fraction such as 0.05.")
    if precision not in (None, "float16"):
        raise RefkernError(f"precision is {precision!r}, expected 'float16'.")
    if (quantized is None) == (precision is None):
        raise RefkernError("Give exactly one of --quantized MODEL and --precision float16.")
    model, quantized_model = load(source).clone(), None if quantized is None else load(quantized).clone()
    tools = _get_tools(model, quantized_model)
    options = InputOptions(dim=dim, image_range=image_range, mean=mean, std=std)
    data = open_samples(model.graph, model.format, inputs, samples, options, style_count=1)
    path = None if output is None else parse_path(output, "output")
    if path:
        require_not_an_input(path, [model.file, quantized_model and quantized_model.file, *data.files])
        _validate_output(path, model, tools)
    with track_progress("Tuning", None, enabled=show_progress) as advance:
        tuner = Tuner(model, quantized_model, tools, data, advance)
        report = TuneReport([], tuner.tune(max_output_error), tools, max_output_error, path)
        if path:
            graph = tuner.build_graph(report.result.nodes)
            model.format.save(tools.build_model_file(model.file, graph), graph, path)
            report.written_error = tuner.measure_model_error(load(path))
    collector = FindingCollector(data)
    for sample in tuner.samples:
        collector.add(sample.feed, [])
    findings = [*report.result.findings, *([GeneratedSamples()] if data.generator else []), *collector.get_findings()]
    if report.written_error and report.written_error > max_output_error >= report.result.predicted_error:
        findings.append(WrittenModelError(error=report.written_error))
    if len(tuner.samples) + len(data.unreadable) == MAX_SAMPLE_COUNT != data.count:
        findings += build_notes([f"Only the first {MAX_SAMPLE_COUNT} samples were used."])
    return replace(report, findings=findings, fail_on=fail_on)


def _get_tools(source: Model, quantized: Model | None) -> MixedPrecisionTools:
    if quantized and quantized.format is not source.format:
        raise RefkernError(
            f"The source is in the format {source.format.name} and the quantized model in {quantized.format.name}, "
            "expected the same. Convert the source without quantization, and give that as the source."
        )
    if source.format.mixed_precision is None:
        raise RefkernError(f"The source is in the format {source.format.name}, expected a TFLite or ONNX model.")
    return source.format.mixed_precision


def _validate_output(path: Path, model: Model, tools: MixedPrecisionTools) -> None:
    if not tools.build_quantized_graph:
        raise RefkernError("-o writes only ONNX models. Omit it, and pass the report's snippet to the converter.")
    if not os.path.isdir(path.parent):
        raise RefkernError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    validate_regular_file(path)
    if path.exists() and path.stat().st_size and not _has_format(path, model.format.name):
        raise RefkernError(
            f"{path} exists and is not an ONNX file, so it will not be overwritten. Choose another name."
        )


def _has_format(path: Path, format_name: str) -> bool:
    try:
        return detect_format(path) == format_name
    except RefkernError:
        return False
