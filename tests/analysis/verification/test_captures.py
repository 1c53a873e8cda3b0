"""Captures as LiteRT returns them."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx import builder
from refkern.formats.tflite.builder import build_op_model, make_input, make_output
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Graph, Node, Tensor

X, WEIGHTS = np.linspace(1, 2, 8, dtype=np.float32), np.linspace(-3, 4, 8).astype(np.float16)


def build_float16_weight_model():
    tensors = {name: Tensor(name, X.dtype, X.shape) for name in "xwy"}
    tensors["half"] = Tensor("half", WEIGHTS.dtype, WEIGHTS.shape, data=WEIGHTS)
    nodes = [Node(0, "DEQUANTIZE", "", ("half",), ("w",)), Node(1, "MUL", "", ("x", "w"), ("y",))]
    return write(Graph("", nodes, tensors, ("x",), ("y",)))


@pytest.mark.parametrize(
    ("w", "y", "verdicts"),
    [
        (np.zeros_like(X), X * WEIGHTS, ["unchecked", "exact"]),
        (np.full_like(X, np.nan), X * WEIGHTS, ["unchecked", "exact"]),
        (np.zeros_like(X), X * WEIGHTS + 1, ["unchecked", "wrong"]),
        (X, X * X, ["wrong", "exact"]),
    ],
)
def test_unpacked_weights_are_wrong_only_if_later_ops_used_them(w, y, verdicts):
    report = refkern.check(build_float16_weight_model(), against={"x": X, "half": WEIGHTS, "w": w, "y": y})
    assert [op["verdict"] for op in report.ops] == verdicts


@pytest.mark.parametrize(("y", "verdict"), [(np.float32(-2), "exact"), (-2.0, "exact"), (np.float32(2), "wrong")])
def test_a_tensor_of_rank_0_may_be_a_scalar(y, verdict):
    graph, feed = build_op_model("NEG", [make_input(np.array(2, np.float32))], [make_output(np.float32, shape=())])
    assert refkern.check(write(graph), feed, against={graph.outputs[0]: y}).ops[0]["verdict"] == verdict


def test_float16_is_not_offered_as_the_cause_of_errors_near_zero():
    x = np.geomspace(1e-9, 1e-6, 64, dtype=np.float32)
    graph, feed = build_op_model("ADD", [make_input(x), make_input(x)], [make_output(np.float32, shape=x.shape)])
    y = 2 * x * np.random.default_rng(0).uniform(1.01, 1.05, x.shape).astype(np.float32)
    y[0] *= 1000
    (error,) = refkern.check(write(graph), feed, against={graph.outputs[0]: y}).errors
    assert "float16" not in error.message


def test_a_capture_from_the_quantized_model_is_refused():
    with pytest.raises(refkern.RefkernError, match="captured from"):
        refkern.check(build_float16_weight_model(), X, against={"y": np.ones(8, np.int8)})


@pytest.mark.parametrize(("captured", "note_count"), [(X.astype(np.float16), 0), (X + 1, 1)])
def test_another_input_than_the_captured_one_gets_a_note(captured, note_count):
    report = refkern.check(build_float16_weight_model(), X, against={"x": captured, "y": X * WEIGHTS})
    assert str(report).count("is not the given one") == note_count


def test_a_wrong_quantize_with_a_nan_among_its_inputs_still_gets_its_cause():
    x = np.append(np.arange(32) + 0.25, np.nan).astype(np.float32)
    model, feed = builder.build_op_model("QuantizeLinear", [x, builder.Constant(np.float32(1))])
    (error,) = refkern.check(model, feed, against={"y0": np.arange(2, 35, dtype=np.uint8)}).errors
    assert "2 LSB too high" in error.message


def test_errors_that_are_barely_wrong_are_not_attributed_to_an_offset():
    x = np.linspace(1, 1.4, 64, dtype=np.float32)
    graph, feed = build_op_model("ADD", [make_input(x), make_input(x)], [make_output(np.float32, shape=x.shape)])
    y = 2 * x + np.float32(2**-22) * np.resize(np.float32([1, 1, -1]), 64)
    (error,) = refkern.check(write(graph), feed, against={graph.outputs[0]: y}).errors
    assert "Cause" not in error.message
