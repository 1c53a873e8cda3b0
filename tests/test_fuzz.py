"""A quick slice of benchmarks/fuzz.py: a damaged model gives a result or a plain error."""

from collections import Counter
from functools import partial

import pytest

import refkern
from benchmarks import fuzz, size_sweep
from refkern.errors import ComputationError, NodeError
from refkern.execution.executor import NodeExecutor
from tests.support import FAILURES


@pytest.mark.parametrize(
    ("samples", "count"),
    [
        (fuzz.load_stored_samples, 1500),
        (lambda: fuzz.load_saved_models(FAILURES), 300),
        (fuzz.build_keras_samples, 60),
        (fuzz.build_parser_samples, 1000),
    ],
    ids=list(fuzz.MODELS),
)
def test_damaged_models_give_a_result_or_a_plain_error(samples, count, monkeypatch):
    samples = samples()
    for name, value in (fuzz.LIMITS | {"REFKERN_COMPILE_AFTER": "100"}).items():
        monkeypatch.setenv(name, value)
    outcomes = list(fuzz.fuzz(partial(fuzz.build_random_mutant, samples), range(count)))
    assert [entry for entry in outcomes if entry[2] not in fuzz.ACCEPTED] == []
    counts = Counter(outcome for _, _, outcome in outcomes)
    assert min(counts["ran"], counts["refused"]) > count / 5  # The damage is neither always fatal nor never.


def run_sweep(mutations, monkeypatch, **environment):
    for name, value in (fuzz.LIMITS | {"REFKERN_COMPILE_AFTER": "100"} | environment).items():
        monkeypatch.setenv(name, value)
    return list(fuzz.fuzz(partial(size_sweep.build_sweep_mutant, mutations), range(len(mutations)), is_sweep=True))


def test_large_values_and_axes_give_a_result_or_a_plain_error(monkeypatch):
    """The readers of compressed constants, and ops in which the whole sweep has found an unguarded allocation."""
    samples = fuzz.build_case_samples(rows_per_op=None)

    def select_samples(*ops):
        by_op = ([sample for sample in samples if f"-{op}-" in sample.name] for op in ops)
        return [sample for op_samples in by_op for sample in size_sweep.select_distinct_samples(op_samples)[:2]]

    mutations = size_sweep.list_mutations(size_sweep.build_compressed_samples() + select_samples("DENSIFY", "Fill"))
    for sample in select_samples("SVDF", "RNN", "ArrayFeatureExtractor", "EmbedLayerNormalization", "MatrixBandPart"):
        mutations += size_sweep.iter_shape_mutations(sample)
    outcomes = run_sweep(mutations, monkeypatch)
    assert [entry for entry in outcomes if entry[2] not in fuzz.ACCEPTED] == []
    counts = Counter(outcome for _, _, outcome in outcomes)
    assert min(counts["ran"], counts["refused"]) > len(mutations) / 10 > counts["skipped"]


@pytest.mark.parametrize("sample", size_sweep.build_compressed_samples(), ids=lambda sample: sample.name)
def test_sweep_finds_a_missing_guard(sample, monkeypatch):
    assert fuzz.run_sample(sample) == "ran"
    outcomes = run_sweep(size_sweep.list_mutations([sample]), monkeypatch, REFKERN_MAX_ELEMENTS=str(2**62))
    assert any(outcome.startswith("MemoryError") for _, _, outcome in outcomes)


def test_exhausted_memory_does_not_pass_for_a_refusal(monkeypatch):
    def run(*_):
        raise refkern.RefkernError("It cannot be computed.") from MemoryError()

    monkeypatch.setattr(refkern, "run", run, raising=False)
    path = fuzz.ROOT / "golden" / "onnx" / "add_float32.onnx"
    assert fuzz.run_sample(fuzz.Sample("", path.read_bytes(), {})).startswith("MemoryError")


def test_exhausted_memory_is_not_attributed_to_an_invalid_node(monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(NodeExecutor, "_call_adapter", raise_memory_error)
    with pytest.raises(NodeError, match=r"Add.*more memory than is available") as caught:
        refkern.load(fuzz.ROOT / "golden" / "onnx" / "add_float32.onnx").run()
    assert not isinstance(caught.value, ComputationError)
