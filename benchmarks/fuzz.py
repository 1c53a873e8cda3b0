"""Put damaged models through load, show, lint and run. Each must give a result or a RefkernError.

A result must be the same on later runs. `--models parsers` damages input files, containers and captures instead.
`--sweep` replaces random damage with every way to make one attribute, value or pair of axes large, and runs each once.

    python -m benchmarks.fuzz --count 20000
    python -m benchmarks.fuzz --sweep
    python -m benchmarks.fuzz --models saved-model --count 5000
    python -m benchmarks.fuzz --models keras --count 1000
    python -m benchmarks.fuzz --models parsers --count 20000
    REFKERN_COMPILE_AFTER=0 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m benchmarks.fuzz --start 20000

A mutation depends only on its number, so `--start N --count 1` repeats one. They run in a child process with a cap
on time and memory. refkern's limits are scaled down with those caps, so that whatever passes them lacks a guard.
"""

import argparse
import io
import json
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import refkern
from benchmarks.mutations import MAX_ELEMENTS, Sample, build_zip, mutate
from benchmarks.parser_samples import build_parser_samples
from benchmarks.size_sweep import build_compressed_samples, build_sweep_mutant, list_mutations, select_distinct_samples
from refkern.inputs.binding import bind_inputs

ROOT = Path(__file__).parent.parent
LIMITS = {"REFKERN_MAX_ELEMENTS": str(MAX_ELEMENTS), "REFKERN_MAX_ITERATIONS": "1000", "OPENBLAS_NUM_THREADS": "1"}
MEMORY, SWEEP_MEMORY, SECONDS = 2 << 30, 1 << 30, 10
ACCEPTED = ("ran", "refused", "skipped")
BuildMutant = Callable[[int], Sample | None]  # None if the format cannot store the mutation of that number.


class Timeout(BaseException):
    """Not an Exception, which refkern would turn into an accepted error."""


def load_stored_samples() -> list[Sample]:
    files = (path for directory in ("golden", "tests/failures") for path in sorted((ROOT / directory).rglob("*")))
    models = (p for p in files if p.suffix in (".tflite", ".onnx", ".pb") and p.parent.name != "saved_model")
    samples = []
    for path in models:
        inputs = next((p for p in (path.with_suffix(".input.npz"), path.with_name("input.npz")) if p.exists()), None)
        try:
            feed = bind_inputs(refkern.load(path).graph, inputs).values
        except refkern.RefkernError:
            feed = {}
        samples.append(Sample(str(path.relative_to(ROOT)), path.read_bytes(), feed))
    return samples


def build_case_samples(rows_per_op: int | None = 3) -> list[Sample]:
    """Rows of the tests' tables, which reach every adapter. `rows_per_op=None` gives all."""
    from refkern.formats.onnx.builder import build_op_model as onnx_op
    from refkern.formats.tensorflow.builder import build_op_model as tensorflow_op
    from refkern.formats.tflite.builder import build_op_model as tflite_op
    from refkern.formats.tflite.writer import write
    from tests.support import gather_cases

    builders: dict[str, Any] = {
        "tflite": (lambda row: tflite_op(row.op, *row.arguments, **row.options), write),
        "onnx": (lambda row: onnx_op(row.op, *row.arguments, **row.options), lambda proto: proto.SerializeToString()),
        "tensorflow": (lambda row: tensorflow_op(row.op, row.arguments, **row.options), bytes),
    }
    samples = []
    for format, (build, serialize) in builders.items():
        by_op = defaultdict(list)
        for name, row in gather_cases(f"tests.formats.{format}.cases").items():
            by_op[name.rpartition("-")[0]] += [] if row.rejected else [(name, row)]
        for rows in by_op.values():
            for name, row in Random(0).sample(rows, min(len(rows), rows_per_op)) if rows_per_op else rows:
                model, feed = build(row)
                samples.append(Sample(f"{format} {name}", serialize(model), feed))
    return [s for s in samples if len(s.content) + sum(x.nbytes for x in s.feed.values()) < 100_000]


def build_saved_model_samples() -> list[Sample]:
    """The stored ones, and exports of the Keras models."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in _build_keras_models().items():
            model.export(Path(scratch, name), verbose=False)
        return load_saved_models(ROOT / "tests" / "failures") + load_saved_models(Path(scratch))


def load_saved_models(root: Path) -> list[Sample]:
    samples = []
    for directory in sorted(path.parent for path in root.rglob("saved_model.pb")):
        files = [directory / "saved_model.pb", *sorted(directory.glob("variables/*"))]
        content = build_zip({str(file.relative_to(directory)): file.read_bytes() for file in files})
        samples.append(Sample(str(directory.relative_to(root)), content, {}, is_directory=True))
    return samples


def build_keras_samples() -> list[Sample]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in _build_keras_models().items():
            model.save(Path(scratch, f"{name}.keras"))
        return [Sample(path.name, path.read_bytes(), {}) for path in sorted(Path(scratch).iterdir())]


def _build_keras_models() -> dict[str, Any]:
    import keras

    from tests.support.keras_models import build_attention_model, build_convolutional_model, build_recurrent_model

    keras.utils.set_random_seed(0)
    return {
        build.__name__: build() for build in (build_attention_model, build_convolutional_model, build_recurrent_model)
    }


MODELS = {
    "files": lambda: load_stored_samples() + build_case_samples(),
    "saved-model": build_saved_model_samples,
    "keras": build_keras_samples,
    "parsers": build_parser_samples,
}


def _parse_file[T](sample: Sample, parse: Callable[[Path], T]) -> T:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, sample.file_name)
        if sample.is_directory:
            zipfile.ZipFile(io.BytesIO(sample.content)).extractall(path)
        else:
            path.write_bytes(sample.content)
        return parse(path)


def run_sample(sample: Sample, check_warm_runs: bool = True) -> str:
    """One of `ACCEPTED`, or what went wrong and where."""
    try:
        if sample.parse:
            _parse_file(sample, sample.parse)
            return "ran"
        model = _parse_file(sample, refkern.load) if sample.is_directory else refkern.load(sample.content)
        for report in refkern.show(model), refkern.lint(model):
            json.dumps(report.to_json(), allow_nan=False)
        try:
            feed = bind_inputs(model.graph, sample.feed)
        except refkern.RefkernError:
            feed = None
        ran = refkern.run(model, feed)
        json.dumps([str(ran), ran.to_json()], allow_nan=False)
        if check_warm_runs:
            _require_same_when_warm(model, feed)
        return "ran"
    except (Exception, Timeout) as error:
        cause: BaseException = error
        while isinstance(cause, refkern.RefkernError) and cause.__cause__:
            cause = cause.__cause__
        exhausted = isinstance(cause, MemoryError) or "OOM when allocating" in str(cause)  # TensorFlow's words.
        out_of_bounds = str(cause) == "index is out of bounds"  # Numba's words, under NUMBA_BOUNDSCHECK=1.
        if isinstance(error, refkern.RefkernError) and not (exhausted or out_of_bounds):
            return "refused"
        frames = [f for f in traceback.extract_tb(cause.__traceback__) if f.filename.startswith(str(ROOT))]
        frames = [f for f in frames if f.filename != __file__]
        locations = (f"{Path(f.filename).relative_to(ROOT)}:{f.lineno}" for f in frames[:-4:-1])
        return f"{type(cause).__name__} at {' < '.join(locations)}\n{str(cause)[:150]}"


def _require_same_when_warm(model: refkern.Model, feed: Any) -> None:
    """Later runs take paths that the first has only prepared."""
    first = model.clone().run(feed)
    try:
        for _ in range(3):
            model.reset()
            later = model.run(feed)
    except refkern.RefkernError as error:
        raise AssertionError(f"only a later run fails: {error}") from error
    np.testing.assert_equal(*([_get_bits(y) for y in outputs.values()] for outputs in (later, first)))


def _get_bits(y: Any) -> Any:
    """NumPy's assertions take two NaNs to differ if they are bfloat16 or objects."""
    if not isinstance(y, np.ndarray):
        return y
    return y.shape, repr(y.tolist()) if y.dtype == object else y.tobytes()


def build_random_mutant(samples: list[Sample], number: int) -> Sample:
    random = Random(number)
    return mutate(random.choice(samples), random)


def _serve(build_mutant: BuildMutant, numbers: Sequence[int], is_sweep: bool, parent: Connection) -> None:
    def raise_timeout(*_: Any) -> None:
        raise Timeout

    resource.setrlimit(resource.RLIMIT_DATA, (SWEEP_MEMORY if is_sweep else MEMORY,) * 2)
    signal.signal(signal.SIGPROF, raise_timeout)
    warnings.simplefilter("ignore")
    for number in numbers:
        if (sample := build_mutant(number)) is None:
            parent.send(("", "skipped"))
            continue
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        outcome = run_sample(sample, check_warm_runs=not is_sweep)
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send((sample.name, outcome))


def fuzz(build_mutant: BuildMutant, numbers: Sequence[int], is_sweep: bool = False) -> Iterator[tuple[int, str, str]]:
    """Each mutation's number, name and outcome. The environment should hold `LIMITS`."""
    context = multiprocessing.get_context("spawn")
    while numbers:
        outcomes, sender = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(build_mutant, numbers, is_sweep, sender), daemon=True)
        child.start()
        sender.close()
        try:
            while numbers and outcomes.poll(6 * SECONDS):  # A signal cannot stop one long call of NumPy.
                yield numbers[0], *outcomes.recv()
                numbers = numbers[1:]
            ending = "Timeout in one call"
        except EOFError:
            child.join()
            ending = f"Crash with exit code {child.exitcode}"
        finally:
            child.kill()
            child.join()
        if numbers:
            sample = build_mutant(numbers[0])
            yield numbers[0], sample.name if sample else "", ending
            numbers = numbers[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", choices=MODELS, default="files")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, help="default: 20000, or the whole sweep")
    options = parser.parse_args()
    if options.sweep and options.models != "files":
        parser.error("--sweep requires --models files")
    build_mutant: BuildMutant
    if options.sweep:
        samples = select_distinct_samples(build_case_samples(rows_per_op=None)) + build_compressed_samples()
        build_mutant = partial(build_sweep_mutant, mutations := list_mutations(samples))
        numbers = range(options.start, len(mutations))[: options.count]
    else:
        build_mutant = partial(build_random_mutant, samples := MODELS[options.models]())
        numbers = range(options.start, options.start + (options.count or 20_000))
    os.environ.update(LIMITS)
    started, counts = time.monotonic(), Counter[str]()
    for number, name, outcome in fuzz(build_mutant, numbers, options.sweep):
        counts[outcome if outcome in ACCEPTED else "failed"] += 1
        if outcome not in ACCEPTED:
            print(f"{number} ({name}): {outcome}".replace("\n", ": "), flush=True)
    print(f"{len(numbers):,} mutations of {len(samples):,} files in {time.monotonic() - started:.0f} s: {dict(counts)}")
    raise SystemExit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
