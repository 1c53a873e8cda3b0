"""`refkern extract`: an op or a range of ops as a model of its own or as C headers, with expected outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.isolation import compute_oracle_values, isolate_nodes
from refkern.analysis.verification.reproducer import validate_target, write_reproducer
from refkern.errors import RefkernError
from refkern.inputs.binding import bind_inputs
from refkern.inputs.options import InputOptions
from refkern.io.c_source import validate_source_file, write_source_file
from refkern.io.paths import parse_path
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.traversal import select_nodes
from refkern.model import apply_input_overrides, load
from refkern.reporting.findings import NodeRef, build_notes
from refkern.reporting.formatting import pluralize
from refkern.reporting.report import FailOn, Report, validate_fail_on
from refkern.runtimes import RUNTIMES, find_runtimes


@dataclass
class ExtractReport(Report):
    model_path: Path
    nodes: list[Node]

    def format_headline(self) -> str:
        subject = self.nodes[0] if len(self.nodes) == 1 else pluralize(len(self.nodes), "op")
        return f"Wrote {subject} to {self.model_path}, with input.npz, expected.npz and repro.py beside it."

    def get_json_fields(self) -> dict[str, Any]:
        return {"model": self.model_path, "nodes": [NodeRef.from_node(node).to_json() for node in self.nodes]}


@dataclass
class HeaderReport(Report):
    headers: dict[Path, Node]

    def format_headline(self) -> str:
        (path, node), *others = self.headers.items()
        return f"Wrote {len(self.headers)} headers to {path.parent}." if others else f"Wrote {node} to {path}."

    def get_json_fields(self) -> dict[str, Any]:
        nodes = [NodeRef.from_node(node).to_json() for node in self.headers.values()]
        return {"headers": list(self.headers), "nodes": nodes}


def extract(
    model: Any,
    inputs: Any = None,
    *,
    op: str | int,
    output: str | Path,
    format: Literal["model", "c"] = "model",
    dim: Mapping[str, int] | None = None,
    image_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    like: str | None = None,
    signature: str | None = None,
    fail_on: FailOn = "error",
) -> ExtractReport | HeaderReport:
    """Write the ops that `op` selects to the directory `output`, fed with the values that reach them in the model.

    With `format="c"`, each op becomes a header in that directory, and `output` may name the .h file of a single op.
    """
    validate_fail_on(fail_on)
    if format not in ("model", "c"):
        raise RefkernError(f"format is {format!r}, expected 'model' or 'c'.")
    directory = parse_path(output, "output")
    model = load(model, signature=signature)
    model.get_context(like)  # Refuses a name that is no profile.
    nodes = select_nodes(model.graph, op)
    feed = bind_inputs(
        model.graph, inputs, InputOptions(dim=dim, image_range=image_range, mean=mean, std=std), model.format
    )
    policy = TolerancePolicy(model.format, like)
    if format == "c":
        headers = _choose_header_paths(directory, nodes)
        _write_headers(policy, apply_input_overrides(model, feed.values).graph, feed.values, headers)
        return HeaderReport(build_notes(feed.notes), headers, fail_on=fail_on)
    validate_target(directory, model, feed.files)
    model = apply_input_overrides(model, feed.values)
    graph, values = isolate_nodes(policy, model.graph, feed.values, nodes)
    runtime = RUNTIMES.get(like or "") or find_runtimes(model.format.name)[0]
    write_reproducer(directory, model, policy, graph, values, runtime, runtime.options)
    return ExtractReport(build_notes(feed.notes), directory / f"model{model.format.suffix}", nodes, fail_on=fail_on)


def _choose_header_paths(output: Path, nodes: list[Node]) -> dict[Path, Node]:
    if output.suffix != ".h":
        return {output / f"op{node.index}.h": node for node in nodes}
    if len(nodes) > 1:
        raise RefkernError(f"op selects {len(nodes)} ops, but {output} holds one. Give a directory as the output.")
    return {output: nodes[0]}


def _write_headers(policy: TolerancePolicy, graph: Graph, feed: Mapping[str, Value], headers: dict[Path, Node]) -> None:
    """Write nothing unless every header can be written."""
    from refkern.analysis.conformance.c_header import format_header  # Imports the TFLite package.

    for path in headers:
        validate_source_file(path)
    with np.errstate(all="ignore"):
        values = {**graph.constants, **feed, **compute_oracle_values(policy, graph, feed, list(headers.values()))}
        texts = {path: format_header(policy, graph, node, values, path.stem) for path, node in headers.items()}
    for path, text in texts.items():
        write_source_file(path, text)
