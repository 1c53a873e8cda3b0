"""`lint` finds int32 biases that are saturated or that overflow the accumulator."""

import numpy as np
import pytest

import refkern
from tests.support.models import FAILURES, build_onnx_model, get_kinds, replace_weights

DEQUANTIZE = "a = DequantizeLinear(x, s, z)  k = DequantizeLinear(%s, s)  c = DequantizeLinear(bias, s)"
LAYERS = {
    "QLinearConv": "y = QLinearConv(x, s, z, filters, s, signed_zero, s, z, bias)",
    "Conv": DEQUANTIZE % "filters" + "  y = Conv(a, k, c)",
    "Gemm": DEQUANTIZE % "matrix" + "  y = Gemm(a, k, c)",
    "MatMul": DEQUANTIZE % "matrix" + "  p = MatMul(a, k)  y = Add(p, c)",
    "MatMulInteger": "p = MatMulInteger(x, matrix)  y = Add(p, bias)",
}
ERROR, WARNING = [("error", "bias-overflow")], [("warning", "bias-overflow")]


# Four weights of 100 on inputs from 0 to 255 add between 0 and 102,000, and 51,000 on average.
@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        (-(2**31), ERROR),
        (2**31 - 1, ERROR),
        (2**31 - 50_000, ERROR),
        (2**31 - 102_000, WARNING),
        (2**31 - 102_001, []),
        (-(2**31) + 1000, []),
    ],
)
@pytest.mark.parametrize("op", LAYERS)
def test_onnx_bias(op, bias, expected):
    matrix = np.full((4, 2), 100, np.int8)
    constants = {"matrix": matrix, "filters": matrix.reshape(2, 4, 1, 1), "z": np.uint8(0), "signed_zero": np.int8(0)}
    model = build_onnx_model(f"(x) => (y) {{ {LAYERS[op]} }}", s=1, bias=np.int32([5, bias]), **constants)
    report = refkern.lint(model)
    assert get_kinds(report) == expected
    for finding in report.findings:
        assert (finding.attribution, finding.nodes[0].op) == ("quantizer", op)
        assert finding.get_json_fields() == {"tensor": "bias", "channels": [1]}


@pytest.mark.parametrize(("bias", "expected"), [(-(2**31), ERROR), (2**31 - 200, ERROR), (2**30 + 1, [])])
def test_tflite_bias(bias, expected):
    model = refkern.load(FAILURES / "tfl_int8_conv_2d_rounding/model.tflite")
    name = next(node.inputs[2] for node in model.graph.nodes if node.op == "CONV_2D")
    assert get_kinds(refkern.lint(replace_weights(model, name, lambda stored: np.full_like(stored, bias)))) == expected


@pytest.mark.parametrize(("weight_scale", "expected"), [(1e-9, ERROR), (1e-12, [])])
@pytest.mark.parametrize(
    "body",
    [
        "y = QLinearConv(x, s, z, filters, tiny, signed_zero, s, z, bias)",
        "a = DequantizeLinear(x, s, z)  k = DequantizeLinear(filters, tiny)  c = DequantizeLinear(bias, tiny)  "
        "h = Conv(a, k, c)  y = QuantizeLinear(h, s, z)",
    ],
)
def test_overflow_is_reported_only_if_it_can_change_the_output(body, weight_scale, expected):
    # A wraparound moves the output by 2^32 * weight_scale: 4.3 or 0.004 LSB.
    constants = {"filters": np.ones((1, 4, 1, 1), np.int8), "z": np.uint8(0), "signed_zero": np.int8(0)}
    model = build_onnx_model(f"(x) => (y) {{ {body} }}", s=1, tiny=weight_scale, bias=np.int32([-(2**31)]), **constants)
    assert get_kinds(refkern.lint(model)) == expected
