"""Verify the outputs of the user's own file, in a format whose reader freezes the graph.

Every other run gives the runtime the frozen graph that refkern writes, so a fault in freezing would be on both sides.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refkern.analysis.verification.faults import find_wrong_output
from refkern.analysis.verification.findings import CheckFinding, OriginalFileMismatch, OriginalFileNotCompared
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.errors import RefkernError
from refkern.io.model_files import find_graph_file
from refkern.ir.graph import Graph, Value


def verify_original_file(
    runner: RuntimeRunner, feed: Mapping[str, Value], frozen_outputs: Mapping[str, Value]
) -> list[CheckFinding]:
    """`frozen_outputs` are the runtime's outputs for the frozen graph on the same `feed`."""
    model, runtime = runner.model, runner.runtime.name
    if not (build_options := model.format.build_original_file_options):
        return []
    if runner.runtime.has_user_driver:
        return [OriginalFileNotCompared(runtime=runtime, reason="a --driver gets only the frozen graph")]
    try:
        _require_deterministic(model.graph)
        actual = _run_original_file(runner, feed, build_options(model.file.source, model.graph))
        fault = find_wrong_output(runner.policy, model.graph, feed, actual, frozen_outputs)
    except RefkernError as error:
        return [OriginalFileNotCompared(runtime=runtime, reason=str(error))]
    return [OriginalFileMismatch(runtime=runtime, output_name=fault.output_name)] if fault else []


def _require_deterministic(graph: Graph) -> None:
    for node in (node for subgraph in graph.walk() for node in subgraph.nodes):
        if "random" in node.traits.kinds:
            raise RefkernError(f"{node} generates random numbers")


def _run_original_file(runner: RuntimeRunner, feed: Mapping[str, Value], options: dict[str, Any]) -> dict[str, Value]:
    source = runner.model.file.source
    if isinstance(source, Path):
        path = find_graph_file(source).absolute()
    else:
        path = runner.session.make_scratch_path(runner.model.format.suffix)
        path.write_bytes(source)
    return runner.session.run(path, feed, runner.model.graph.outputs, **options).tensors
