"""Runtimes that crash, hang or are missing, and the reproducers that `check` writes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.formats.onnx import builder as onnx_builder
from refkern.formats.tflite.builder import build_op_model, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from refkern.runtimes import RUNTIMES, RuntimeSpec
from tests.support import FAILURES, SHARED, needs_shared

MODEL, INPUT = FAILURES / "missing_input" / "healthy.tflite", FAILURES / "missing_input" / "input.npz"


@pytest.fixture
def faulty_litert(tmp_path, monkeypatch):
    """Registers "faulty": LiteRT, with a statement that runs after any model that has the given op."""

    def register(op, statement):
        driver = tmp_path / "driver.py"
        driver.write_text(
            RUNTIMES["litert-ref"].driver_path.read_text()
            + f"""
import os, time
original_run = run
def run(model_path, inputs, outputs, options):
    results = original_run(model_path, inputs, outputs, options)
    if any(op["op_name"] == {op!r} for op in lite.Interpreter(model_path=model_path)._get_ops_details()):
        {statement}
    return results
"""
        )
        monkeypatch.setitem(RUNTIMES, "faulty", replace(RUNTIMES["litert-ref"], name="faulty", alternatives=()))
        monkeypatch.setattr(RuntimeSpec, "driver_path", driver)

    return register


@pytest.mark.parametrize(
    ("statement", "symptom"), [("os._exit(3)", "crashes (exit code 3)"), ("time.sleep(60)", "hangs")]
)
def test_crash_or_hang_is_localized_to_its_op(faulty_litert, statement, symptom):
    faulty_litert("SQUARE", statement)
    report = refkern.check(MODEL, INPUT, against="faulty", timeout=2)
    (error,) = report.errors
    assert (error.kind, error.nodes[0].op) == ("crash", "SQUARE")
    assert symptom in error.message
    assert [op["op"] for op in report.ops if op["verdict"] in ("wrong", "unchecked")] == ["SQUARE"]


def test_sigkill_is_not_attributed_to_an_op(faulty_litert):
    faulty_litert("SQUARE", "os.kill(os.getpid(), 9)")
    with pytest.raises(refkern.RefkernError, match="lack of memory"):
        refkern.check(MODEL, INPUT, against="faulty")


def test_outputs_are_verified_when_intermediates_exhaust_memory(faulty_litert):
    faulty_litert("SQUARE", "len(outputs) > 3 and os.kill(os.getpid(), 9)")
    report = refkern.check(MODEL, INPUT, against="faulty")
    assert not report.errors
    assert any(finding.kind == "not-exposed" and "lack of memory" in finding.message for finding in report.findings)
    assert report.ops[-1]["verdict"] in ("exact", "rounding")


def test_int8_softmax_abort_on_long_constant_row_is_reported():
    x, y = (
        make_input(np.zeros((1, 512), np.int8), make_quantization(0.1)),
        make_output(np.int8, make_quantization(1 / 256, -128), (1, 512)),
    )
    graph, feed = build_op_model("SOFTMAX", [x], [y], beta=1.0)
    (error,) = refkern.check(write(graph), feed, against="litert-ref").errors
    assert (error.kind, error.nodes[0].op) == ("crash", "SOFTMAX")


def test_reproducer_is_cropped_while_the_fault_persists(faulty_litert, tmp_path):
    faulty_litert("NEG", "results = {name: y + 1 for name, y in results.items()}")
    shape = (1, 64, 64, 8)
    graph, feed = build_op_model(
        "NEG", [make_input(np.ones(shape, np.float32))], [make_output(np.float32, shape=shape)]
    )
    refkern.check(write(graph), feed, against="faulty", repro=tmp_path / "repro")
    assert np.load(tmp_path / "repro" / "input.npz")["x0"].size <= 1024
    assert run_reproducer(tmp_path / "repro") == 1


def test_a_missing_runtime_gives_the_install_command(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(refkern.RefkernError, match="pip install ai-edge-litert"):
        refkern.check(MODEL, against="litert", python=tmp_path / "bin" / "python")


def test_missing_provider_raises_without_fallback():
    with pytest.raises(refkern.RefkernError, match="no execution provider Quantum"):
        refkern.check(MODEL.with_suffix(".onnx"), against="onnxruntime", provider="Quantum")


@pytest.mark.parametrize(
    ("suffix", "runtime"), [(".tflite", "tflm"), (".tflite", "openvino"), (".onnx", "openvino"), (".pb", "tensorflow")]
)
def test_every_runtime_passes_a_correct_model(suffix, runtime):
    report = refkern.check(MODEL.with_suffix(suffix), INPUT, against=runtime)
    assert {op["verdict"] for op in report.ops} <= {"exact", "rounding"}


def test_only_selected_ops_are_checked():
    assert [op["index"] for op in refkern.check(MODEL, INPUT, against="litert", op="2..4").ops] == [2, 3, 4]


@pytest.mark.parametrize("suffix", [".tflite", ".onnx", ".pb"])
def test_extracted_range_runs_standalone(suffix, tmp_path):
    model = refkern.load(MODEL.with_suffix(suffix))
    first, last = model.graph.nodes[2], model.graph.nodes[5]
    refkern.extract(model, INPUT, op=f"{first.index}..{last.index}", output=tmp_path)
    all_tensors = model.run(INPUT, keep_all=True)
    for name, y in np.load(tmp_path / "expected.npz").items():
        np.testing.assert_array_equal(y, all_tensors[name])
    assert run_reproducer(tmp_path) == 0


def run_reproducer(directory):
    return subprocess.run([sys.executable, directory / "repro.py"], capture_output=True).returncode


@pytest.mark.parametrize(
    ("dtype", "quantization", "expression"),
    [(np.int8, make_quantization(0.1), "y + 1"), (np.float32, None, "y * np.float32(1 + 1e-4 * (abs(y) < 3))")],
)
def test_a_reproducer_fails_on_a_slight_fault_and_passes_without_it(
    faulty_litert, tmp_path, dtype, quantization, expression
):
    x = np.arange(-32, 32).astype(dtype) ** (1 if quantization else 3)
    graph, feed = build_op_model(
        "ADD", [make_input(x, quantization), make_input(x, quantization)], [make_output(dtype, quantization, x.shape)]
    )
    refkern.extract(write(graph), feed, op=0, output=tmp_path / "correct")
    faulty_litert("ADD", f"results = {{name: {expression} for name, y in results.items()}}")
    assert refkern.check(write(graph), feed, against="faulty", repro=tmp_path / "faulty").errors
    assert (run_reproducer(tmp_path / "correct"), run_reproducer(tmp_path / "faulty")) == (0, 1)


def test_the_reproducer_of_a_crash_crashes(faulty_litert, tmp_path):
    faulty_litert("SQUARE", "os._exit(3)")
    refkern.check(MODEL, INPUT, against="faulty", repro=tmp_path)
    assert run_reproducer(tmp_path) == 3


def build_onnx_model(nodes):
    header = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]> g (float[2, 2] x) => (float[2, 2] y)'
    return onnx.parser.parse_model(f"{header} {{ {nodes} }}").SerializeToString()


def test_op_after_an_unsupported_op_can_be_selected():
    model = build_onnx_model("a = com.microsoft.Inverse(x) y = Neg(a)")
    assert refkern.check(model, against="onnxruntime", op="Neg").ops[0]["verdict"] == "exact"


@pytest.mark.parametrize("op", [0, 1])
def test_ops_that_share_a_sequence_are_extracted_together(op, tmp_path):
    refkern.extract(
        build_onnx_model("a = SplitToSequence(x) y = ConcatFromSequence<axis=0>(a)"), op=op, output=tmp_path
    )
    assert run_reproducer(tmp_path) == 0


def test_uncaptured_sequence_is_verified_at_its_consumer():
    model, x = build_onnx_model("a = SplitToSequence(x) y = ConcatFromSequence<axis=0>(a)"), np.eye(2, dtype=np.float32)
    assert [op["verdict"] for op in refkern.check(model, x, against={"y": x}).ops] == ["exact", "exact"]
    assert [op["verdict"] for op in refkern.check(model, x, against={"y": -x}).ops] == ["unchecked", "wrong"]


@needs_shared
def test_stateful_op_can_be_selected():
    model = SHARED / "models" / "tflite" / "micro_wake_word_alexa_v1_int8.tflite"
    assert {op["verdict"] for op in refkern.check(model, against="litert", op="READ_VARIABLE").ops} == {"exact"}


def test_context_dependent_fault_is_reproduced_with_adjacent_ops(faulty_litert, tmp_path):
    faulty_node = refkern.load(MODEL).graph.nodes[-1]
    faulty_litert("SQUARE", "results[outputs[-1]] = results[outputs[-1]] + 1")
    report = refkern.check(MODEL, INPUT, against="faulty", repro=tmp_path)
    assert [error.nodes[0].index for error in report.errors] == [faulty_node.index]
    assert "what surrounds it" in report.errors[0].message
    assert run_reproducer(tmp_path) == 1


@needs_shared
def test_branch_is_extracted_with_dynamic_dimensions():
    model = SHARED / "models" / "onnx" / "silero_vad_v6_if_lstm.onnx"
    (op,) = refkern.check(model, model.with_suffix(".npz"), against="onnxruntime", op="If").ops
    assert op["verdict"] in ("exact", "rounding")


def test_finding_names_the_input_that_triggered_it(faulty_litert):
    faulty_litert("NEG", "assert inputs['x0'].any(); results = {k: y.clip(-50, 50) for k, y in results.items()}")
    graph, _ = build_op_model("NEG", [make_input(np.ones(64, np.float32))], [make_output(np.float32, shape=(64,))])
    error, note = refkern.check(write(graph), against="faulty").findings
    assert "input of large values" in error.message
    assert "tried: signed and large.\nThe generated input 'all zeros' was skipped" in note.message


def test_a_runtime_without_providers_refuses_one():
    with pytest.raises(refkern.RefkernError, match="on the CPU only"):
        refkern.check(MODEL, against="tflm", provider="GPU")


def test_a_timeout_must_be_positive():
    with pytest.raises(refkern.RefkernError, match="positive number"):
        refkern.check(MODEL, against="litert", timeout=0)


def test_finding_reports_a_reproducer_that_misses_the_fault(faulty_litert, tmp_path):
    faulty_litert("QUANTIZE", "results = {name: np.floor(inputs['x0']).astype(np.int8) for name in results}")
    x = np.arange(64, dtype=np.float32) + np.linspace(0.55, 0.7, 64, dtype=np.float32)
    graph, feed = build_op_model("QUANTIZE", [make_input(x)], [make_output(np.int8, make_quantization(1.0), x.shape)])
    (error,) = refkern.check(write(graph), feed, against="faulty", repro=tmp_path).errors
    assert run_reproducer(tmp_path) == 0
    assert "simpler test passes" in error.message


def test_openvino_float16_does_not_enable_bfloat16():
    x = np.linspace(1, 2, 256, dtype=np.float32).reshape(1, 4, 8, 8)
    w = np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1) * np.float32(1.0039)  # bfloat16 rounds it to 1.
    model, feed = onnx_builder.build_op_model("Conv", [x, onnx_builder.Constant(w)])
    assert not refkern.check(model, feed, against="openvino", float16=True).errors
