"""Faults that are smaller than the propagated error of the uncaptured ops."""

import numpy as np
import pytest

import refkern
from tests.support import SHARED, faults, needs_shared
from tests.support.models import build_onnx_model

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-128, 128, (64, 64), np.int8)
WEIGHTS = RANDOM.integers(-127, 128, (2, 64, 64), np.int8)
MULTIPLIER = np.float32(0.0013)
ROUNDINGS = {
    "nearest": np.rint,
    "dithered": lambda y: np.rint(y + np.random.default_rng(0).uniform(-0.02, 0.02, y.shape)),
    "double": lambda y: np.floor(np.rint(2 * y) / 2 + 0.5),
    "floor": np.floor,
    "toward zero": np.trunc,
    "1 LSB low": lambda y: np.rint(y) - 1,
    "one value 2 LSB off": lambda y: np.rint(y) + 2 * (np.arange(y.size).reshape(y.shape) == np.abs(y).argmin()),
}


def check_qdq_layers(*rounding_names):
    """Check the output of one fused layer for each rounding."""
    body, y = "", X
    for index, name in enumerate(rounding_names):
        body += f"""
            a{index} = DequantizeLinear(x{index}, one, zero)  b{index} = DequantizeLinear(w{index}, scale, zero)
            c{index} = MatMul(a{index}, b{index})  x{index + 1} = QuantizeLinear(c{index}, one, zero)"""
        y = ROUNDINGS[name](y.astype(float) @ WEIGHTS[index] * MULTIPLIER).clip(-128, 127).astype(np.int8)
    output, constants = f"x{len(rounding_names)}", {"one": 1.0, "zero": np.int8(0), "scale": MULTIPLIER}
    model = build_onnx_model(f"(int8[] x0) => (int8[] {output}) {{{body}}}", w0=WEIGHTS[0], w1=WEIGHTS[1], **constants)
    return refkern.check(model, X, against={output: y})


@pytest.mark.parametrize("name", ["nearest", "dithered", "double"])
def test_a_qdq_layer_may_follow_any_accurate_rule(name):
    assert check_qdq_layers(name).ops[-1]["verdict"] in ("exact", "rounding")


@pytest.mark.parametrize(
    ("name", "text"),
    [("floor", "truncation"), ("1 LSB low", "1 LSB too low"), ("one value 2 LSB off", "1 of 4,096 values")],
)
def test_a_qdq_layer_has_the_bound_of_one_op(name, text):
    (error,) = check_qdq_layers(name).errors
    assert text in error.message


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["floor", "floor"], "truncation in place of rounding in every QuantizeLinear"),
        (["toward zero", "nearest"], "truncation toward zero in place of rounding in op 3 QuantizeLinear"),
        (["nearest", "floor"], "truncation in place of rounding in op 7 QuantizeLinear"),
    ],
)
def test_truncation_is_found_among_uncaptured_integer_ops(names, text):
    (error,) = check_qdq_layers(*names).errors
    assert text in error.message


def test_a_difference_that_nothing_reproduces_is_reported_with_its_size():
    report = check_qdq_layers("dithered", "dithered")
    assert not report.errors
    assert "a difference of at most 1 LSB after several ops" in report.ops[-1]["reason"]


@pytest.mark.parametrize("narrowed", [(), (0,), (1,), (0, 1)])
def test_float16_weights_are_found_among_uncaptured_float_ops(narrowed):
    x, *weights = np.random.default_rng(0).normal(size=(3, 512, 512)).astype(np.float32)
    model = build_onnx_model(
        "(float[] x) => (float[] y) { t = MatMul(x, w0)  y = MatMul(t, w1) }", w0=weights[0], w1=weights[1]
    )
    w0, w1 = (np.float32(np.float16(w)) if index in narrowed else w for index, w in enumerate(weights))
    errors = refkern.check(model, x[:8], against={"y": x[:8] @ w0 @ w1}).errors
    assert ["weights rounded to float16" in error.message for error in errors] == [True] * bool(narrowed)


@needs_shared
def test_an_integer_output_is_matched_with_a_profile_or_a_fault():
    path = SHARED / "models/tflite/mlperf_resnet8_int8.tflite"
    model, inputs = refkern.load(path), path.with_suffix(".npz")
    (name,) = model.graph.nodes[3].outputs

    def check_capture(tensors):
        return refkern.check(model, inputs, against={name: tensors[name]})

    match = check_capture(model.run(inputs, keep_all=True, like="litert")).ops[3]["bit_exact"]
    assert match["profile"].startswith("litert") and match["profile"] != "litert-ref"
    (error,) = check_capture(faults.capture_with_fault(model, inputs, faults.truncate_result, 2)).errors
    assert "truncation in place of rounding in op 2 CONV_2D" in error.message


@needs_shared
@pytest.mark.parametrize("like", ["litert", "litert-builtin"])
def test_uncaptured_hybrid_ops_may_quantize_their_input_in_any_known_way(like):
    path = SHARED / "models/tflite/mlperf_kws_dynamic_range.tflite"
    model, inputs = refkern.load(path), path.with_suffix(".npz")
    tensors = model.run(inputs, keep_all=True, like=like)
    captured = {node.outputs[0]: tensors[node.outputs[0]] for node in model.graph.nodes[2::3]}
    report = refkern.check(model, inputs, against=captured)
    assert not report.errors and report.coverage.verified == len(captured)
    captured[model.graph.nodes[5].outputs[0]] *= np.float32(1.2)
    assert refkern.check(model, inputs, against=captured).errors[0].nodes[0].index == 5
