"""The `check` rows of tests/failures/README.md."""

import subprocess
import sys

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from refkern.runtimes.session import Session
from tests.support import FAILURES


def check_case(case, against):
    model = next((FAILURES / case).glob("model.*"))
    return refkern.check(model, FAILURES / case / "input.npz", against=against)


def list_problems(report):
    return [(f.severity, f.kind, f.nodes[0].op) for f in report.findings if f.severity != "note"]


def run_unmodified_model(case, runtime):
    """What the runtime gives, asked directly. Runtimes get fixed and CPUs differ, so a fault is confirmed first."""
    path = next((FAILURES / case).glob("model.*"))
    with Session(runtime) as session:
        tensors = session.run(
            path, dict(np.load(FAILURES / case / "input.npz")), refkern.load(path).graph.outputs
        ).tensors
        return np.array(next(iter(tensors.values())))


@pytest.mark.parametrize(
    ("case", "runtime", "ops", "text"),
    [
        ("tfl_xnnpack_transpose_bmm_nhwc", "litert", {"TRANSPOSE", "BATCH_MATMUL"}, "correct with litert-builtin"),
        ("ort_double_qdq", "onnxruntime", {"QuantizeLinear", "DequantizeLinear"}, "DoubleQDQPairsRemover"),
        ("ort_qdq_matmul_saturation", "onnxruntime", {"MatMul"}, "QDQSelectorActionTransformer"),
        ("ort_u8s8_saturation", "onnxruntime", {"MatMulInteger"}, "16-bit saturation"),
    ],
)
def test_live_faults_are_errors_exactly_while_they_exist(case, runtime, ops, text):
    has_fault = not np.allclose(
        run_unmodified_model(case, runtime), np.load(FAILURES / case / "expected.npz")["y"], atol=1e-4
    )
    errors = check_case(case, runtime).errors
    assert len(errors) == has_fault
    for error in errors:
        assert ops <= {node.op for node in error.nodes}
        assert text in error.message
        assert "refkern explain" in error.message.splitlines()[-1]


def test_saturated_pair_sums_are_named_on_any_cpu():
    model = refkern.load(FAILURES / "ort_u8s8_saturation" / "model.onnx")
    inputs = dict(np.load(FAILURES / "ort_u8s8_saturation" / "input.npz"))
    a, b = ((model.graph.constants | inputs)[name].astype(np.int64) for name in model.graph.nodes[0].inputs[:2])
    pairs = (a[:, :, None] * b).reshape(len(a), -1, 2, b.shape[1]).sum(axis=2)
    as_on_avx2 = pairs.clip(-32768, 32767).sum(axis=1).astype(np.int32)
    (error,) = refkern.check(model, inputs, against={model.graph.outputs[0]: as_on_avx2}).errors
    assert "16-bit saturation of pair sums" in error.message


@pytest.mark.parametrize(
    ("case", "runtime"),
    [
        ("ort_qdq_add_one_step", "onnxruntime"),
        ("ort_resize_nearest_floor", "onnxruntime"),
        *(("tfl_int8_conv_2d_rounding", runtime) for runtime in ("litert", "litert-builtin", "litert-ref", "tflm")),
    ],
)
def test_ties_and_rounding_rules_are_no_problem(case, runtime):
    assert list_problems(check_case(case, runtime)) == []


def test_the_rounding_rule_is_named():
    (op,) = check_case("tfl_int8_conv_2d_rounding", "litert").ops
    assert (op["verdict"], op["reason"]) == ("rounding", "bit-exact with float32 ties-to-even, as in profile litert")
    assert op["delegated"]


@pytest.mark.parametrize(
    ("case", "runtime", "kind", "op"),
    [
        ("tfl_div_zero_clamped", "litert-ref", "hidden-non-finite", "DIV"),
        ("tfl_reduce_max_swallows_nan", "litert-ref", "hidden-non-finite", "REDUCE_MAX"),
        ("conv_tflite_int8_concat_scale", "litert", "signal-lost", "QUANTIZE"),
        ("tfl_dynamic_range_outlier", "litert", "signal-lost", "FULLY_CONNECTED"),
    ],
)
def test_warnings(case, runtime, kind, op):
    report = check_case(case, runtime)
    actual = list_problems(report)
    assert all("refkern explain" in f.message.splitlines()[-1] for f in report.findings if f.kind == kind)
    assert ("warning", kind, op) in actual
    assert all(severity == "warning" for severity, _, _ in actual)


def test_the_8_bit_multiplier_of_older_xnnpack_is_rounding(litert_2_4):
    quantized = np.arange(-128, 128, dtype=np.int8)
    graph, feed = build_op_model(
        "QUANTIZE",
        [make_input(quantized, make_quantization(0.031))],
        [make_output(np.int8, make_quantization(0.1), (256,))],
    )
    for python, rule in (litert_2_4, "in 256ths"), (sys.executable, "a 15-bit multiplier"):
        (op,) = refkern.check(write(graph), feed, against="litert", python=python).ops
        assert op["verdict"] == "rounding"
        assert rule in op["reason"]


def test_older_litert_ignores_the_scales_of_an_int16_comparison(litert_2_4):
    operands = [
        make_input(np.int16([2, 3, 5]), make_quantization(0.001)),
        make_input(np.int16([2, 2, 2]), make_quantization(0.002)),
    ]
    graph, feed = build_op_model("LESS", operands, [make_output(bool, None, (3,))])
    assert refkern.check(write(graph), feed, against="litert", python=litert_2_4).errors[0].nodes[0].op == "LESS"
    assert refkern.check(write(graph), feed, against="litert").errors == []


def test_the_prelu_bug_of_tflite_runtime_2_14(old_python, tmp_path):
    directory = FAILURES / "prelu_shared_alpha"
    for inputs in directory / "input.npz", None:
        (error,) = refkern.check(
            directory / "bad.tflite", inputs, against="litert", python=old_python, repro=tmp_path
        ).errors
        assert error.nodes[0].op == "PRELU"
        assert "only for negative inputs" in error.message
        assert "litert-ref" in error.message.partition("It is correct with")[2]
    assert subprocess.run([old_python, tmp_path / "repro.py"], capture_output=True).returncode == 1
    assert subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True).returncode == 0
    assert list_problems(refkern.check(directory / "healthy.tflite", against="litert", python=old_python)) == []
