"""`refkern run`: what should this model output?"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from refkern.analysis.nonfinite import ExplodingActivations, NanFinding, NonFiniteObserver, diagnose_run
from refkern.execution.context import Precision
from refkern.execution.executor import NodeExecutor
from refkern.execution.interpreter import Frame
from refkern.inputs.binding import Feed
from refkern.inputs.options import InputOptions
from refkern.inputs.samples import open_samples
from refkern.inputs.steps import build_next_feed, validate_steps
from refkern.io.paths import parse_path, validate_output_file
from refkern.io.tensor_files import flatten_values, open_array_writer, require_not_an_input
from refkern.ir.graph import Graph, Node, Tensor, Value
from refkern.model import Model, load
from refkern.reporting.findings import Finding, NodeRef
from refkern.reporting.formatting import format_number, pluralize, shorten_name
from refkern.reporting.progress import track_progress
from refkern.reporting.report import FailOn, Report, validate_fail_on
from refkern.reporting.samples import FindingCollector, UnreadableSample, format_extent
from refkern_kernels._arrays import Array, is_float

MAX_PRINTED_VALUES = 8  # Of each output.
MAX_PRINTED_ITEMS = 20  # Of each output that is a sequence or a map.
TOP_SCORE_COUNT = 5


@dataclass
class RunReport(Report):
    graph: Graph
    outputs: dict[str, Value]
    tensors: dict[str, Value]  # The outputs, or with `keep_all` every tensor.
    magnitudes: dict[Node, float]  # The RMS of each node's result; NaN or infinity if it contains one.
    precision: Precision
    sample_count: int = 1
    steps: int = 1

    def format_headline(self) -> str:
        precision = "" if self.precision == "declared" else f" in {self.precision}"
        summary = (
            f"Ran {pluralize(len(self.graph.nodes), 'op')}{precision}{format_extent(self.sample_count, self.steps)}"
        )
        problems = (finding for finding in self.findings if not isinstance(finding, UnreadableSample))
        first = next((finding for finding in problems if finding.severity != "note"), None)
        if first is None:
            return f"{summary}: no overflow, and no NaN in the outputs."
        cause = f", and the cause is at op {first.nodes[0].index} {first.nodes[0].op}" if first.nodes else ""
        has_nan = any(isinstance(finding, NanFinding) for finding in self.findings)
        return f"{summary}: {'the output contains NaN' if has_nan else 'the output may be wrong'}{cause}."

    def get_layer_rows(self) -> list[dict[str, Any]]:
        columns = {node: {"magnitude": magnitude} for node, magnitude in self.magnitudes.items()}
        return [NodeRef.from_node(node).to_json() | columns.get(node, {}) for node in self.graph.nodes]

    def get_json_fields(self) -> dict[str, Any]:
        summaries = [self._summarize(*item) for item in flatten_values(self.outputs)]
        return {"outputs": summaries, "sample_count": self.sample_count}

    def format_body(self) -> Iterable[str]:
        if self.sample_count > 1:
            yield "The outputs of the first sample:"
        for output_name, value in self.outputs.items():
            items = flatten_values({output_name: value})
            yield from (_format_output(self._summarize(*item)) for item in itertools.islice(items, MAX_PRINTED_ITEMS))
            if count := sum(1 for _ in items):
                yield f"{shorten_name(output_name)} has {pluralize(count, 'more item')}. -o FILE.npz writes them all."

    def _summarize(self, name: str, x: Array) -> dict[str, Any]:
        return _summarize_output(self.graph.get_tensor(name), x, has_few_outputs=len(self.outputs) <= 2)


def run(
    model: Any,
    inputs: Any = None,
    *,
    samples: Any = None,
    steps: int | None = None,
    dim: Mapping[str, int] | None = None,
    image_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    output: str | Path | None = None,
    keep_all: bool = False,
    like: str | None = None,
    precision: Precision = "declared",
    signature: str | None = None,
    fail_on: FailOn = "error",
    show_progress: bool = False,
) -> RunReport:
    """Run a model on the reference kernels, and write its outputs to `output` if that is given.

    The report has the outputs of the first sample's last step. The file has those of every sample, as NAME[SAMPLE].
    """
    validate_fail_on(fail_on)
    validate_steps(steps)
    steps = steps or 1
    model, options = (
        load(model, signature=signature),
        InputOptions(dim=dim, image_range=image_range, mean=mean, std=std),
    )
    data = open_samples(model.graph, model.format, inputs, samples, options, style_count=1)
    if output is not None:
        require_not_an_input(parse_path(output, "output"), [model.file, *data.files])
        validate_output_file(Path(output), ".npz")
    collector, first = FindingCollector(data), None
    with contextlib.ExitStack() as stack:
        total = data.count and data.count * steps * len(model.graph.nodes)
        advance = stack.enter_context(track_progress("Running", total, enabled=show_progress))
        write = stack.enter_context(open_array_writer(Path(output))) if output is not None else None
        for feed in data:
            if data.is_data_set:
                model.reset()
            with data.skip_on_error(feed):
                for step in range(1, steps + 1):
                    report = _run_once(model, feed, advance, keep_all, like, precision)
                    collector.add(feed, report.findings)
                    if step < steps:
                        feed = build_next_feed(model.graph, feed, report.outputs)
                first = first or report
                if write:
                    write(report.tensors, feed.sample)
    assert first  # `Samples` raises if every sample was skipped.
    findings = collector.get_findings()
    return replace(first, findings=findings, sample_count=collector.sample_count, steps=steps, fail_on=fail_on)


def _run_once(
    model: Model, feed: Feed, advance: Callable[[], None], keep_all: bool, like: str | None, precision: Precision
) -> RunReport:
    observer = NonFiniteObserver()

    def observe(executor: NodeExecutor, operands: list[Value], results: list[Value], frame: Frame) -> None:
        observer(executor, operands, results, frame)
        if not frame.parent:
            advance()

    with observer.monitor_kernels():
        tensors = model.run(feed, keep_all=keep_all, like=like, precision=precision, observer=observe)
    outputs = {name: tensors[name] for name in model.graph.outputs}
    findings = _add_lint_causes(model, diagnose_run(model, feed, observer, outputs, precision), observer.random_nodes)
    magnitudes = observer.max_magnitudes | observer.non_finite_nodes
    return RunReport(findings, model.graph, outputs, tensors, magnitudes, precision)


def _add_lint_causes(model: Model, findings: list[Finding], random_nodes: list[Node]) -> list[Finding]:
    """Add the lint findings that explain the run's own, or that report its outputs as nondeterministic."""
    if not findings and not random_nodes:
        return []
    from refkern.analysis.linter import BadQuantization, MissingVariance, Symptom, find_related_lint

    symptoms = [Symptom("warning", [NodeRef.from_node(node) for node in random_nodes])]
    for finding in findings:
        # These two symptoms appear far downstream of their cause.
        if isinstance(finding, ExplodingActivations):
            symptoms.append(Symptom(finding.severity, finding.nodes, (MissingVariance,)))
        elif isinstance(finding, NanFinding):
            symptoms.append(Symptom(finding.severity, finding.nodes, (BadQuantization,)))
        else:
            symptoms.append(Symptom(finding.severity, finding.nodes))
    causes = find_related_lint(model, symptoms)
    if root_causes := [cause for cause in causes if isinstance(cause, BadQuantization)]:
        # An overflow in a correct op is then only a consequence of the invalid quantization.
        findings = [finding for finding in findings if isinstance(finding, NanFinding)]
    return [*root_causes, *findings, *(cause for cause in causes if cause not in root_causes)]


def _summarize_output(tensor: Tensor, x: Array, has_few_outputs: bool) -> dict[str, Any]:
    summary = {"name": tensor.name, "dtype": x.dtype.name, "shape": list(x.shape), **_summarize_values(x)}
    if tensor.quantization:
        x = tensor.quantization.dequantize(x)
        summary["dequantized"] = _summarize_values(x)
    # A classifier has one vector of scores. A detector has several short vectors, whose top values mean nothing.
    is_score_vector = x.size > (1 if has_few_outputs else 100) and x.size in x.shape
    if is_score_vector and is_float(x.dtype) and np.isfinite(x).all():
        scores = x.ravel().astype(float)
        top_indices = np.argsort(-scores, kind="stable")[:TOP_SCORE_COUNT]
        summary["top"] = [{"index": index, "value": scores[index]} for index in top_indices]
    return summary


def _summarize_values(x: Array) -> dict[str, Any]:
    summary: dict[str, Any] = {"first": x.ravel()[:MAX_PRINTED_VALUES].tolist()}
    if x.dtype.kind not in "OSUc" and (x == x).any():
        summary |= {"min": np.fmin.reduce(x, axis=None), "max": np.fmax.reduce(x, axis=None)}
    if is_float(x.dtype):
        summary |= {"nan": int(np.isnan(x).sum()), "infinite": int(np.isinf(x).sum())}
    return summary


def _format_output(summary: dict[str, Any]) -> str:
    def format_range(values: dict[str, Any]) -> str:
        limits = f", from {format_number(values['min'])} to {format_number(values['max'])}" if "min" in values else ""
        nans = f", {values['nan']:,} NaN" if values.get("nan") else ""
        infinities = f", {values['infinite']:,} infinite" if values.get("infinite") else ""
        return limits + nans + infinities

    def format_first_values(values: dict[str, Any]) -> str:
        ellipsis = " ..." if np.prod(summary["shape"]) > MAX_PRINTED_VALUES else ""
        return " ".join(map(format_number, values["first"])) + ellipsis

    lines = [
        f"{shorten_name(summary['name'])}: {summary['dtype']}{summary['shape']}{format_range(summary)}",
        f"values       {format_first_values(summary)}",
    ]
    if dequantized := summary.get("dequantized"):
        lines.append(f"dequantized  {format_first_values(dequantized)}{format_range(dequantized)}")
    if top := summary.get("top"):
        scores = ", ".join(f"#{score['index']} {format_number(score['value'])}" for score in top)
        lines.append(f"top {len(top)}        {scores}")
    return "\n  ".join(lines)
