"""The work that people wait for, beside its peer or its limit: `python -m benchmarks build/models`.

The directory is the one that `build_models.py` fills. The two sides of a row alternate, and each has its best time.
"""

import functools
import math
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import refkern
from benchmarks.commands import measure_process
from benchmarks.files import find_input
from benchmarks.speed import build_peer
from benchmarks.synthetic_models import build_chain, build_loop
from refkern.inputs.binding import bind_inputs
from refkern.ir.traits import LINEAR, OpCategory
from refkern.runtimes.session import Session

type Timer = Callable[[], float]  # Does the work once, and returns the seconds.

# Polygraphy imports PyTorch if that is installed, which would add seconds to its time.
POLYGRAPHY = "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())"
SCAN_OPTIONS = "--onnxrt", "--onnx-outputs", "mark", "all", "--validate"
FURTHER_SAMPLE_COUNT = 5


class Row(NamedTuple):
    work: str
    timer: Timer
    baseline: str
    baseline_timer: Timer
    repeat_count: int = 3


def build_call_timer(function: Callable[..., Any], *arguments: Any, **options: Any) -> Timer:
    return lambda: timeit.timeit(functools.partial(function, *arguments, **options), "import gc; gc.enable()", number=1)


def build_warm_timer(function: Callable[..., Any], *arguments: Any) -> Timer:
    def measure_warm_call() -> float:
        time.sleep(0.2)  # The idle BLAS threads of the other side spin for a while.
        return min(timeit.repeat(functools.partial(function, *arguments), number=1, repeat=10))

    return measure_warm_call


def build_command_timer(*arguments: object, exit_code: int = 0) -> Timer:
    return lambda: measure_process("-m", "refkern", *arguments, exit_code=exit_code)[0]


def load_with_feed(path: Path) -> tuple[refkern.Model, dict[str, Any]]:
    model = refkern.load(path)
    return model, bind_inputs(model.graph, find_input(path)).values


def build_check_row(name: str, path: Path, scratch: Path) -> Row:
    from polygraphy.json import save_json

    save_json([load_with_feed(path)[1]], str(inputs := scratch / "inputs.json"))
    scan = "-c", POLYGRAPHY, "run", path, *SCAN_OPTIONS, "--load-inputs", inputs
    check = build_command_timer("check", path, find_input(path), "--against", "onnxruntime")
    return Row(f"`check` of {name}", check, "Polygraphy's scan for NaN", lambda: measure_process(*scan)[0])


def iter_diff_rows(scratch: Path) -> Iterator[Row]:
    source, converted, inputs = scratch / "source.onnx", scratch / "converted.onnx", scratch / "x.npy"
    run = build_command_timer("run", source, inputs)
    for node_count in 5_000, 20_000:
        content, x = build_chain(node_count)
        source.write_bytes(content), np.save(inputs, x)
        diff = build_command_timer("diff", source, source, inputs)
        yield Row(f"`diff` of a chain of {node_count:,} nodes with itself", diff, "`run`", run)
    (content, x), (faulty, _) = build_loop(5_000), build_loop(5_000, last_gain=1.01)
    source.write_bytes(content), converted.write_bytes(faulty), np.save(inputs, x)
    diff = build_command_timer("diff", source, converted, inputs, exit_code=1)
    yield Row("`diff` of a loop with a fault in its 5,000th iteration", diff, "`run`", run)


def count_multiply_adds(model: refkern.Model, feed: dict[str, Any]) -> int:
    """Those of the convolutions and matrix products."""
    tensors, count = model.graph.constants | model.run(feed, keep_all=True), 0
    for node in model.graph.nodes:
        if node.category in LINEAR:
            x, w, y = (tensors[name] for name in (*node.inputs[:2], node.outputs[0]))
            channel_count = y.shape[model.format.image_channel_axis]
            count += y.size * (w.size // channel_count if node.category is OpCategory.CONVOLUTION else x.shape[-1])
    return count


def build_blas_row(path: Path) -> Row:
    (model, feed), matrix = load_with_feed(path), np.ones((1024, 1024))
    multiply, ratio = build_warm_timer(np.matmul, matrix, matrix), count_multiply_adds(model, feed) / len(matrix) ** 3
    baseline = "its multiply-adds at the float64 BLAS rate"
    return Row(f"Warm run of {path.name}", build_warm_timer(model.run, feed), baseline, lambda: ratio * multiply())


def iter_sample_rows(path: Path, session: Session) -> Iterator[Row]:
    """The time for further samples is that of a data set, minus that of two samples."""
    model, feed = load_with_feed(path)
    random = np.random.default_rng(0)
    samples = [{name: random.permuted(x) for name, x in feed.items()} for _ in range(2 + FURTHER_SAMPLE_COUNT)]
    commands = {
        "check": functools.partial(refkern.check, against=session),
        "diff": functools.partial(refkern.diff, path),
    }
    for name, command in commands.items():
        timers = [build_call_timer(command, path, samples=subset) for subset in (samples, samples[:2])]

        def measure_further_sample(timers: list[Timer] = timers) -> float:
            all_seconds, first_seconds = measure_best(timers, 3)
            return (all_seconds - first_seconds) / FURTHER_SAMPLE_COUNT

        work = f"A further sample in `{name}` of {path.name}"
        yield Row(work, measure_further_sample, "a warm run", build_warm_timer(model.run, feed), repeat_count=1)


def iter_rows(directory: Path, scratch: Path) -> Iterator[Row]:
    yield build_check_row("resnet50.onnx", directory / "resnet50.onnx", scratch)
    yield build_check_row("a SmolLM2-135M prefill", directory / "smollm2" / "model.onnx", scratch)
    yield from iter_diff_rows(scratch)
    model, feed = load_with_feed(path := directory / "magika.onnx")
    peer = build_warm_timer(build_peer(path, feed))
    yield Row(f"Warm run of {path.name}", build_warm_timer(model.run, feed), "onnx.reference", peer)
    yield from (build_blas_row(directory / name) for name in ("minilm.onnx", "mobilenet_v2.tflite"))
    with Session("onnxruntime") as session:
        for name in "resnet50.onnx", "minilm.onnx", "mobilenet_v2.onnx":
            yield from iter_sample_rows(directory / name, session)


def measure_best(timers: list[Timer], repeat_count: int) -> list[float]:
    best = [math.inf] * len(timers)
    for _ in range(repeat_count):
        best = [min(seconds, timer()) for seconds, timer in zip(best, timers)]
    return best


if __name__ == "__main__":
    print("| Work | Time, s | Baseline | Its time, s | Time / baseline |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch_directory:
        for row in iter_rows(Path(sys.argv[1]), Path(scratch_directory)):
            seconds, baseline = measure_best([row.timer, row.baseline_timer], row.repeat_count)
            print(
                f"| {row.work} | {seconds:.3g} | {row.baseline} | {baseline:.3g} | {seconds / baseline:.2f} |",
                flush=True,
            )
