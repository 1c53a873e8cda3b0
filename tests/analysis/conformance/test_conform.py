"""`refkern conform`: its cases are valid, it passes correct kernels, and it detects faulty ones."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest

import refkern
from refkern.analysis.conformance.sampler import CaseSampler
from refkern.formats import FORMAT_NAMES
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from refkern.runtimes.session import Session


def load_generators(format):
    return list(importlib.import_module(f"refkern.analysis.conformance.{format}").GENERATORS)


def get_verdicts(report):
    return {row["op"]: row["verdict"] for row in report.ops}


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_every_generator_builds_a_model_with_finite_outputs(format):
    assert len({(generator.op, generator.dtype) for generator in load_generators(format)}) == len(
        load_generators(format)
    )
    for seed, generator in enumerate(load_generators(format)):
        content, feed = generator.build(CaseSampler(generator.op, generator.dtype, seed % generator.count, seed))
        model = refkern.load(content)
        assert model.graph.nodes[-1].op == generator.op
        assert all(np.isfinite(y).all() for y in model.run(feed).values()), generator


def test_case_is_determined_by_the_seed():
    generator = load_generators("tflite")[0]
    first, again, other = (
        generator.build(CaseSampler(generator.op, generator.dtype, 0, seed))[0] for seed in (5, 5, 6)
    )
    assert first == again != other


def test_only_the_known_faulty_litert_reference_kernel_is_reported():
    report = refkern.conform(against="litert-ref")
    assert [finding.nodes[0].op for finding in report.errors] == ["LOCAL_RESPONSE_NORMALIZATION"]
    micro_only = [result for result in report.results if result.name.startswith("CUMSUM-int8")]
    assert {result.outcome for result in micro_only} == {"refused"}
    assert {result.outcome for result in report.results if result not in micro_only} == {"exact", "rounding", "wrong"}


def test_zero_point_padding_fault_is_reported_if_and_only_if_present(tmp_path):
    scale = make_quantization(0.1, -128)
    operands = [make_input(np.int8([[[5]]]), scale), make_constant([2]), make_constant([[0, 1]])]
    graph, feed = build_op_model("SPACE_TO_BATCH_ND", operands, [make_output(np.int8, scale, (2, 1, 1))])
    (tmp_path / "model.tflite").write_bytes(write(graph))
    with Session("tflm") as session:
        (y,) = session.run(tmp_path / "model.tflite", feed, graph.outputs).tensors.values()
        is_faulty = y.ravel().tolist() != [5, -128]
    report = refkern.conform(against="tflm", op="SPACE_TO_BATCH_ND")
    assert any(result.outcome == "wrong" for result in report.results if "-int8-" in result.name) == is_faulty


@pytest.mark.parametrize(("runtime", "op"), [("onnxruntime", "PRelu"), ("openvino", "Tan"), ("tensorflow", "Sigmoid")])
def test_correct_kernel_passes(runtime, op):
    report = refkern.conform(against=runtime, op=op.lower())
    assert get_verdicts(report) in ({op: "exact"}, {op: "rounding"})
    assert str(report).startswith("No op is wrong")


def test_detects_prelu_bug_of_old_runtime(old_python, tmp_path):
    report = refkern.conform(against="litert", python=old_python, repro=tmp_path)
    assert "PRELU" in report.format_headline() and report.runtime == "litert (tflite-runtime 2.14.0)"
    assert len(list(tmp_path.iterdir())) == sum(result.outcome == "wrong" for result in report.results)
    script = (
        next(finding for finding in report.errors if finding.nodes[0].op == "PRELU").get_json_fields()["reproducer"]
        / "repro.py"
    )
    for python, exit_code in (old_python, 1), (sys.executable, 0):
        process = subprocess.run([python, script], capture_output=True, text=True)
        assert process.returncode == exit_code and "are wrong" in process.stdout


def test_refused_case_is_not_an_error():
    report = refkern.conform(against="tflm", op=["POW", "NEG"])
    assert get_verdicts(report) == {"POW": "unchecked", "NEG": "exact"}
    assert not report.errors and "refused" in report.format_headline()


def test_command_writes_no_files_without_repro(tmp_path):
    command = [sys.executable, "-m", "refkern", "conform", "--against", "tflm", "--op", "relu6"]
    text, data = (
        subprocess.run(command + flags, cwd=tmp_path, capture_output=True, text=True) for flags in ([], ["--json"])
    )
    assert text.returncode == data.returncode == 1
    assert "--repro DIR" in text.stdout and not any(tmp_path.iterdir())
    assert json.loads(data.stdout)["findings"][0]["nodes"][0]["op"] == "RELU6"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": "lite"}, "not a runtime. Choose from litert"),
        ({"against": "litert", "op": "prelux"}, "Did you mean PRELU"),
        ({"against": "litert", "seed": 1, "python": "no-such-python"}, "Cannot run no-such-python"),
        ({"against": "onnxruntime", "op": "Abs", "provider": "Abacus"}, "refuses every case: no execution provider"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.conform(**options)
