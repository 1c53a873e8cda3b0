"""`lint` finds scales that leave a signal almost no quantization levels."""

import numpy as np
import pytest

import refkern
from refkern.analysis.linter import MaskScale, SharedConcatScale
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from tests.support import SHARED, needs_shared
from tests.support.models import FAILURES, build_onnx_model, get_node_names


def format_qdq(name, scale, zero_point):
    """Quantize `name` to `name_q`, and dequantize that to `name_d`."""
    parameters = f"{scale}, {zero_point}"
    return f" {name}_q = QuantizeLinear({name}, {parameters})  {name}_d = DequantizeLinear({name}_q, {parameters}) "


def lint_body(body, **constants):
    text = f"(float[4] x, float[4] b, bool[4] keep) => (y) {{ {body} }}"
    return refkern.lint(build_onnx_model(text, low=np.int8(-128), high=np.int8(127), zero=np.int8(0), **constants))


@pytest.mark.parametrize(
    ("scores", "box_range", "is_reported"),
    [
        ("s = Sigmoid(x)", 640, True),
        ("s = Sigmoid(x)", 2, False),
        ("t = Softmax(x)  s = Transpose(t)", 640, True),
        ("t = Sigmoid(x)  u = Sigmoid(b)  s = Concat <axis = 0> (t, u)", 640, True),
        ("s = LogSoftmax(x)", 640, False),
        (format_qdq("x", "fine", "low") + "s = Identity(x_d)", 640, True),
        (format_qdq("x", "fine", "low") + "s = Identity(x_d)", 10, False),
        ("s = Relu(x)", 640, False),  # The range is unknown.
        ("s = Identity(fine)", 640, False),  # A constant is no signal.
    ],
)
def test_onnx_concat(scores, box_range, is_reported):
    body = f"{scores}  c = Concat <axis = 0> (b, s) {format_qdq('c', 'shared', 'low')} y = Identity(c_d)"
    findings = lint_body(body, shared=box_range / 255, fine=1 / 255).findings
    assert [(type(x), x.attribution, x.tensor, get_node_names(x)) for x in findings] == [
        (SharedConcatScale, "quantizer", "s", ["c", "c_q"])
    ] * is_reported


@pytest.mark.parametrize(("dtype", "is_reported"), [(np.int8, True), (np.int16, False)])
def test_tflite_concat(dtype, is_reported):
    """Scores in [0, 1] get 0.4 of the 255 intervals of int8, and 102 of the 65,535 of int16."""
    limits = np.iinfo(dtype)
    boxes, scores = (make_quantization(width / (limits.max - limits.min), limits.min) for width in (640, 1))
    operands = [make_input(np.zeros(4, dtype), quantization) for quantization in (boxes, scores)]
    graph, _ = build_op_model("CONCATENATION", operands, [make_output(dtype, boxes)], axis=0)
    assert [finding.tensor for finding in refkern.lint(write(graph)).findings] == [graph.inputs[1]] * is_reported


@pytest.mark.parametrize(("mask", "is_reported"), [(-3e38, True), (-1e9, True), (-1e4, True), (-30, False)])
@pytest.mark.parametrize(
    "masking",
    [
        "bias = Where(keep, none, mask)  m = Add(x_d, bias)",
        "f = Cast <to = 1> (keep)  n = Sub(one, f)  bias = Mul(n, mask)  m = Add(bias, x_d)",
        "m = Where(keep, x_d, mask)",
        "m = Add(x_d, b)",  # The mask is a graph input.
    ],
)
def test_onnx_mask(masking, mask, is_reported):
    body = f"{format_qdq('x', 'fine', 'zero')} {masking} {format_qdq('m', 'coarse', 'high')} y = Softmax(m_d)"
    findings = lint_body(body, fine=0.04, coarse=-mask / 255, mask=mask, none=0, one=1).findings
    assert [(type(x), x.attribution, x.tensor, get_node_names(x)) for x in findings] == [
        (MaskScale, "quantizer", "x_d", ["m", "m_q"])
    ] * is_reported


@pytest.mark.parametrize(
    "body",
    [
        "bias = Where(keep, none, mask)  m = Add(x, bias)  y = Softmax(m)",
        f"bias = Where(keep, none, mask) {format_qdq('bias', 'coarse', 'high')} m = Add(x, bias_d)  y = Softmax(m)",
        f"m = Add(x, b) {format_qdq('m', 'coarse', 'zero')} y = Softmax(m_d)",
    ],
    ids=["float", "only_the_mask_is_quantized", "large_activations"],
)
def test_scale_that_no_mask_imposes_on_a_signal_is_not_reported(body):
    assert not lint_body(body, coarse=1e9 / 255, mask=-1e9, none=0).findings


@pytest.mark.parametrize(("mask", "is_reported"), [(-1e9, True), (-30, False)])
def test_tflite_mask(mask, is_reported):
    coarse = make_quantization(-mask / 255, 127)
    operands = [make_input(np.zeros(2, np.int8), make_quantization(0.04)), make_constant(np.int8([127, -128]), coarse)]
    graph, _ = build_op_model("ADD", operands, [make_output(np.int8, coarse)])
    findings = refkern.lint(write(graph)).findings
    assert [finding.mask_value for finding in findings] == [pytest.approx(mask)] * is_reported


def test_converted_detector_reports_the_concat_and_the_quantize_op():
    (finding,) = refkern.lint(FAILURES / "conv_tflite_int8_concat_scale/model.tflite").findings
    assert [node.op for node in finding.nodes] == ["CONCATENATION", "QUANTIZE"]
    assert "is left with 1 quantization level." in finding.message


@needs_shared
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("diff/yolo_concat_scale/yolo_int8.tflite", [[41, 27]]),
        ("diff/quantized_mask_missed/converted.onnx", [[27, 28]]),
        ("diff/quantized_mask_missed/fixed.onnx", []),
    ],
)
def test_quantizer_outputs(path, expected):
    findings = refkern.lint(SHARED / "cases" / path).findings
    assert [[node.index for node in finding.nodes] for finding in findings] == expected
