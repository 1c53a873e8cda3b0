"""Write a graph as a self-contained directory: the model, its inputs, the expected outputs and a script."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import compare_arrays
from refkern.analysis.numerics.perturbation import compute_output_bounds
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.faults import has_wrong_node
from refkern.analysis.verification.findings import Crash
from refkern.analysis.verification.reproducer_directory import (
    ARRAY_FILE_NAMES,
    SCRIPT_NAME,
    list_file_names,
    stage_files,
    validate_directory,
)
from refkern.analysis.verification.results import FailureCase, ModelResult
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.errors import RefkernError
from refkern.execution.interpreter import run_graph
from refkern.io.tensor_files import require_not_an_input, write_arrays
from refkern.ir.graph import Graph, Value
from refkern.ir.subgraph import build_subgraph
from refkern.model import Model
from refkern.reporting.findings import Finding
from refkern.runtimes import RuntimeSpec, find_runtimes
from refkern.runtimes.session import RuntimeCrash
from refkern.runtimes.user_driver import read_driver_source
from refkern_kernels._arrays import Array

_CROPPING_TIMEOUT_SECONDS = 60  # Each trial of a hang takes the runtime's whole timeout.
_MIN_CROPPED_ELEMENTS = 1024

# Names from the model stay in the .npz files, so nothing of an untrusted model becomes code.
_SCRIPT = '''"""Checks the outputs of the model beside this file. Needs: pip install {package}"""

{driver}

if __name__ == "__main__":
    import pathlib
    import sys

    import numpy as np

    directory = pathlib.Path(__file__).parent
    inputs, expected_outputs, error_bounds = (
        dict(np.load(directory / f"{{name}}.npz")) for name in ("input", "expected", "allowed")
    )
    outputs = run(str(directory / "model{suffix}"), inputs, list(expected_outputs), {options!r})
    failed = False
    for name, expected in expected_outputs.items():
        actual = np.asarray(outputs[name])
        if actual.shape != expected.shape and not actual.size == expected.size == 1:
            sys.exit(f"{{version()}}: {{name!a}} has shape {{actual.shape}}, expected {{expected.shape}}")
        actual = actual.reshape(expected.shape)
        wrong = (actual != expected) & ((actual == actual) | (expected == expected))
        if expected.dtype.kind in "fiuc":
            wrong &= ~(np.abs(actual.astype(complex) - expected) <= error_bounds[name])
        print(f"{{version()}}: {{wrong.sum()}} of {{wrong.size}} values of {{name!a}} are wrong")
        if wrong.any():
            failed = True
            print("  expected", expected[wrong][:5], "\\n  actual  ", actual[wrong][:5])
    sys.exit(failed)
'''
# A user's driver gets a namespace of its own, since it may have a main block or use the script's variable names.
_USER_DRIVER = """import os
import sys

DRIVER_PATH = {path!r}  # Only for the files and modules beside the driver.
DRIVER_SOURCE = (
{source_lines})
sys.path.append(os.path.dirname(DRIVER_PATH))
driver = sys.modules["user_driver"] = type(sys)("user_driver")
driver.__file__ = DRIVER_PATH
exec(DRIVER_SOURCE, vars(driver))
version, run = driver.version, driver.run
"""


def write_reproducers(directory: Path, model_result: ModelResult, findings: Collection[Finding]) -> None:
    """Write a reproducer for each error in `findings`, the first in `directory` itself, and record it in the error."""
    model, policy, runner = model_result.model, model_result.policy, model_result.runner
    runtime = runner.runtime if runner else find_runtimes(model.format.name)[0]
    options = runner.session.options if runner else runtime.options
    cases = [case for case in model_result.failure_cases if case.finding in findings]
    targets = list(zip(cases, _iter_directories(directory, cases)))
    for _, target in targets:
        validate_target(target, model, model_result.input_files)
    for case, target in targets:
        finding, is_crash = case.finding, isinstance(case.finding, Crash)
        if case.needs_state:
            finding.reproducer_error = "the fault needs the state of earlier invocations."
            continue
        try:
            graph, feed, _ = _specialize_graph(policy, case.graph, case.feed)
        except RefkernError as error:
            finding.reproducer_error = str(error)
            continue
        if runner:
            graph, feed = _crop_inputs(runner, graph, feed, is_crash)
        write_reproducer(target, model, policy, graph, feed, runtime, options)
        finding.reproducer = target
        finding.is_missed_by_script = bool(runner and not is_crash and _is_within_output_bounds(runner, graph, feed))


def validate_target(directory: Path, model: Model, input_files: Sequence[str]) -> None:
    """Raise if a reproducer in `directory` would replace `model`, one of `input_files`, or another user file."""
    for name in list_file_names(model.format.suffix):
        require_not_an_input(directory / name, [model.file, *input_files])
    validate_directory(directory, model.format.suffix)


def write_reproducer(
    directory: Path,
    model: Model,
    policy: TolerancePolicy,
    graph: Graph,
    feed: Mapping[str, Value],
    runtime: RuntimeSpec,
    options: Mapping[str, Any],
) -> None:
    graph, inputs, values = _specialize_graph(policy, graph, feed)
    expected = {name: values[name] for name in graph.outputs}
    script = _SCRIPT.format(
        package=runtime.package,
        driver=_format_user_driver(runtime.driver_path) if runtime.has_user_driver else runtime.driver_path.read_text(),
        suffix=model.format.suffix,
        options={**options, **({} if inputs else runtime.options_for_constants)},
    )
    with stage_files(directory, model.format.suffix) as staging_directory:
        model.format.save(model.file, graph, staging_directory / f"model{model.format.suffix}")
        for name, arrays in zip(ARRAY_FILE_NAMES, [inputs, expected, compute_output_bounds(policy, graph, values)]):
            write_arrays(staging_directory / name, arrays)
        (staging_directory / SCRIPT_NAME).write_bytes(script.encode())


def _format_user_driver(path: Path) -> str:
    lines = read_driver_source(path).splitlines(keepends=True)
    return _USER_DRIVER.format(path=str(path), source_lines="".join(f"    {line!r}\n" for line in lines))


def _iter_directories(directory: Path, cases: list[FailureCase]) -> Iterator[Path]:
    """A different directory for each case, though two may name the same op index, or none."""
    yield directory
    counts: Counter[str] = Counter()
    for case in cases[1:]:
        name = f"op{case.finding.nodes[0].index}" if case.finding.nodes else "whole"
        counts[name] += 1
        yield directory / (name if counts[name] == 1 else f"{name}-{counts[name]}")


def _is_within_output_bounds(runner: RuntimeRunner, graph: Graph, feed: Mapping[str, Value]) -> bool:
    """The test of repro.py. It misses a fault that shows only in statistics, or as 1 or 2 LSB after several ops."""
    try:
        actual = runner.run(graph, feed).tensors
    except RefkernError:
        return False
    _, _, expected = _specialize_graph(runner.policy, graph, feed)
    bounds = compute_output_bounds(runner.policy, graph, expected)
    results = (
        compare_arrays(expected[name], expected[name], bounds[name], np.asarray(y)) for name, y in actual.items()
    )
    return not any(result.is_wrong for result in results)


def _crop_inputs(
    runner: RuntimeRunner, graph: Graph, feed: dict[str, Array], is_crash: bool
) -> tuple[Graph, dict[str, Array]]:
    """Halve the inputs, axis by axis, while the model stays valid and the fault persists."""
    deadline = time.monotonic() + _CROPPING_TIMEOUT_SECONDS
    for axis in range(max((x.ndim for x in feed.values()), default=0)):
        while sum(x.size for x in feed.values()) > _MIN_CROPPED_ELEMENTS and time.monotonic() < deadline:
            attempts = (_try_reproduce(runner, graph, half, is_crash) for half in _iter_halves(feed, axis))
            if not (cropped := next(filter(None, attempts), None)):
                break
            graph, feed = cropped
    return graph, feed


def _iter_halves(feed: Mapping[str, Array], axis: int) -> Iterator[dict[str, Array]]:
    """`feed` with each half in turn of the inputs that are longest along `axis`."""
    sizes = {name: x.shape[axis] for name, x in feed.items() if x.ndim > axis}
    max_size = max(sizes.values())
    for half in (slice(max_size // 2), slice(max_size // 2, None)) if max_size > 1 else ():
        index = (slice(None),) * axis + (half,)
        yield {name: x[index] if sizes.get(name) == max_size else x for name, x in feed.items()}


def _try_reproduce(
    runner: RuntimeRunner, graph: Graph, feed: dict[str, Array], is_crash: bool
) -> tuple[Graph, dict[str, Array]] | None:
    """`graph` specialized to `feed`, if it fails in the same way: a crash is no reproducer of wrong values."""
    try:
        graph, feed, _ = _specialize_graph(runner.policy, graph, feed)
        is_reproduced = has_wrong_node(runner, graph, feed) and not is_crash
    except RuntimeCrash:
        is_reproduced = is_crash
    except RefkernError:
        is_reproduced = False
    return (graph, feed) if is_reproduced else None


def _specialize_graph(
    policy: TolerancePolicy, graph: Graph, feed: Mapping[str, Value]
) -> tuple[Graph, dict[str, Array], dict[str, Any]]:
    """`graph` with its inputs and outputs declared as they are on `feed`; those inputs; and every expected value."""
    values = run_graph(graph, feed, policy.create_context(), keep_all=True)
    graph, inputs = build_subgraph(graph, graph.nodes, graph.outputs, values)
    if not graph.outputs or not all(isinstance(values[name], np.ndarray) for name in (*inputs, *graph.outputs)):
        raise RefkernError("A reproducer needs ops whose inputs and outputs are tensors. Choose others with --op.")
    return graph, {name: np.asarray(x) for name, x in inputs.items()}, values
