"""What correct exports from PyTorch, Keras and ONNX Runtime's quantizer contain, and a runtime may do with it."""

import numpy as np
import onnx.parser
import pytest

import refkern


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> graph {text}')


@pytest.mark.parametrize(
    ("op", "output", "valid", "wrong", "expected"),
    [
        ("Cast <to = 1> (x)", "float", np.float32([2.9995, 2.8284]), np.float32([2.998, 2.8284]), "rounding"),
        # One of two values is undetermined, so a zeroed output could pass too.
        ("Floor(x)", "float16", np.float16([2, 2]), np.float16([3, 3]), "unchecked"),
        ("Less(x, three)", "bool", np.array([True, True]), np.array([False, False]), "unchecked"),
    ],
)
def test_a_float16_tensor_may_be_held_with_more_bits(op, output, valid, wrong, expected):
    model = parse_model(f"(float16[2] x, float16 three) => ({output}[2] y) {{ y = {op} }}")
    feed = {"x": np.float16([3, 2.8284]), "three": np.array(3, np.float16)}
    verdicts = [refkern.check(model, feed, against={"y": y}).ops[0]["verdict"] for y in (valid, wrong)]
    assert verdicts == [expected, "wrong"]


def test_an_empty_constant_may_be_captured_as_one_number():
    model = parse_model(
        "(float[2] x) => (float[2] y) { c = Constant <value = float[0] {}> () y = Concat <axis = 0> (x, c) }"
    )
    x = np.float32([1, 2])
    assert not refkern.check(model, x, against={"c": np.zeros((), np.float32), "y": x}).errors


def test_a_softmax_fused_with_its_quantization_is_no_fault():
    model = parse_model(
        """(uint8[1, 3] x) => (float[1, 3] y) <float s = {0.05}, float t = {0.003921569}, uint8 z = {0}> {
            a = DequantizeLinear(x, s, z)  b = Softmax(a)  c = QuantizeLinear(b, t, z)  y = DequantizeLinear(c, t, z)
        }"""
    )
    assert not refkern.check(model, np.uint8([[255, 0, 0]]), against="onnxruntime").errors


def test_masked_scores_do_not_hide_a_wrong_softmax():
    model = parse_model("(float[4] x) => (float[4] y) { a = Identity(x) y = Softmax(a) }")
    x = np.float32([0, -1e9, -1e9, 0])
    assert refkern.check(model, x, against={"a": x, "y": np.float32([0.505, 0, 0, 0.5])}).errors
