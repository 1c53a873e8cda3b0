"""`run` warns when integer overflow changes a result."""

import numpy as np
import pytest

import refkern
from refkern.analysis.nonfinite.wraparound import Wraparound
from refkern.formats.tflite.builder import (
    build_op_model,
    make_constant,
    make_input,
    make_output,
    make_quantization,
    make_variable,
)
from refkern.formats.tflite.writer import write
from tests.support.models import build_onnx_model, get_problems
from tests.support.tflite_runtimes import run_on_runtime

I8, I16, I32, I64 = np.int8, np.int16, np.int32, np.int64
UNIT, INT32_MIN = make_quantization(1.0), -(2**31)


def build_model(op, operands, output, **options):
    graph, feed = build_op_model(op, operands, [output], **options)
    return write(graph), feed


def get_overflows(report):
    """Without the linter's findings about the bias, which `run` adds as causes."""
    return [finding for finding in report.findings if isinstance(finding, Wraparound)]


def get_overflow(report):
    (finding,) = get_overflows(report)
    assert (finding.severity, finding.kind) == ("warning", "overflow")
    return finding


def build_layer(op, value, bias, output_scale, dtype=I8, operand=make_input):
    """One weight of 1, so that the accumulator is value + bias."""
    shape = (1, 1) if op == "FULLY_CONNECTED" else (1, 1, 1, 1)
    options = {} if op == "FULLY_CONNECTED" else {"stride_h": 1, "stride_w": 1}
    operands = [
        operand(np.full(shape, value, dtype), UNIT),
        make_constant(np.ones(shape, I8), UNIT),
        make_constant(bias, UNIT),
    ]
    return build_model(op, operands, make_output(dtype, make_quantization(output_scale)), **options)


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_saturated_bias_is_attributed_to_the_quantizer(op):
    content, feed = build_layer(op, -1, I32([INT32_MIN]), 2.0**25)
    report = refkern.run(content, feed)
    finding = get_overflow(report)
    assert "-2,147,483,649 wraps around, which gives 64 instead of -64" in finding.message
    assert (finding.attribution, report.outputs["y0"].item()) == ("quantizer", -64)
    assert run_on_runtime("litert-ref", content, list(feed.values()))[0].item() == 64


@pytest.mark.parametrize(
    ("value", "bias", "output_scale", "dtype"),
    [(0, I32([INT32_MIN]), 2.0**25, I8), (-1, I32([INT32_MIN]), 2.0**40, I8), (-1, I64([2 * INT32_MIN]), 2.0**25, I16)],
    ids=["accumulator_fits", "result_is_unchanged", "accumulator_is_int64"],
)
def test_harmless_accumulator_gives_no_warning(value, bias, output_scale, dtype):
    assert not get_problems(refkern.run(*build_layer("CONV_2D", value, bias, output_scale, dtype)))


def test_constant_folded_op_is_checked():
    report = refkern.run(*build_layer("CONV_2D", -1, I32([INT32_MIN]), 2.0**25, operand=make_constant))
    assert get_overflow(report).nodes[0].op == "CONV_2D"


def test_left_shift_of_a_large_multiplier_overflows():
    """The multiplier 2^24 is 0.5 * 2^25, and 100 * 2^25 is negative in int32."""
    content, feed = build_layer("CONV_2D", 100, I32([0]), 2.0**-24)
    assert "gives -128 instead of 127" in get_overflow(refkern.run(content, feed)).message
    assert run_on_runtime("litert-ref", content, list(feed.values()))[0].item() == -128


@pytest.mark.parametrize(
    ("bias", "state_dtype", "state_zero_point", "register"),
    [(2**31 - 10, I16, 0, "accumulator"), (0, I8, 100, "state"), (2**31 - 200, I16, 0, None), (0, I8, 20, None)],
)
def test_svdf_overflow(bias, state_dtype, state_zero_point, register):
    """The feature is 100, and the filter's one weight is 1."""
    operands = [
        make_input(I8([[100]]), UNIT),
        make_constant(I8([[1]]), UNIT),
        make_constant(np.ones((1, 1), state_dtype), UNIT),
        make_constant(I32([bias]), UNIT),
        make_variable(state_dtype, (1, 1), make_quantization(1.0, state_zero_point)),
    ]
    report = refkern.run(*build_model("SVDF", operands, make_output(I8, make_quantization(2.0**25)), rank=1))
    expected = [(register, "model")] if register else []
    assert [
        (finding.get_json_fields()["register"], finding.attribution) for finding in get_overflows(report)
    ] == expected


def test_quantized_product_overflow():
    """100^5 = 10^10 is 1,410,065,408 modulo 2^32, and 100 times that is negative in int32."""
    operands = [make_input(I8([[100] * 6, [2] * 6]), UNIT), make_constant([1])]
    report = refkern.run(*build_model("REDUCE_PROD", operands, make_output(I8, UNIT)))
    finding = get_overflow(report)
    assert "in 1 element: 10,000,000,000 wraps around, which gives -128 instead of 127" in finding.message
    assert report.outputs["y0"].tolist() == [-128, 64]


def test_int16_mean_overflow():
    operands = [make_input(np.full((1, 80_000), 30_000, I16), UNIT), make_constant([1])]
    finding = get_overflow(refkern.run(*build_model("MEAN", operands, make_output(I16, UNIT))))
    assert "2,400,000,000 wraps around, which gives -23,687 instead of 30,000" in finding.message


def test_int16_table_overflow_depends_on_the_input():
    """log rises from -inf to +4.85 in the segment that starts at 0, which is more than 32,767 output LSBs."""
    content, _ = build_model("LOG", [make_input(I16([0]), UNIT)], make_output(I16, make_quantization(0.0002)))
    model = refkern.load(content)
    for _ in range(4):
        assert not get_problems(refkern.run(model, I16([1000])))
    assert get_overflow(refkern.run(model, I16([100]))).get_json_fields()["register"] == "table slope"


@pytest.mark.parametrize(
    ("op", "operands", "value"),
    [
        ("ADD", [I32([2**31 - 1]), I32([1])], "2,147,483,648"),
        ("MUL", [I64([2**40]), I64([2**30])], f"{2**70:,}"),
        ("SUM", [I32([2**30] * 3), I32([0])], "3,221,225,472"),
        ("REDUCE_PROD", [I32([2**16, 2**16]), I32([0])], "4,294,967,296"),
        ("ADD", [I64([2**63 - 2]), I64([1])], None),
        ("SUB", [I64([2**63 - 1]), I64([1000])], None),
        ("MUL", [np.uint32([2**31]), np.uint32([6])], None),
        ("MEAN", [I32([2**30] * 3), I32([0])], None),
    ],
)
def test_plain_integer_overflow(op, operands, value):
    report = refkern.run(
        *build_model(op, [make_input(operands[0]), make_constant(operands[1])], make_output(operands[0].dtype))
    )
    if value:
        assert f"{value} wraps around" in get_overflow(report).message
    else:
        assert not get_problems(report)


def test_onnx_integer_overflow():
    model = build_onnx_model("(int32[2] x) => (int32[2] y) { y = Mul(x, x) }")
    assert get_overflow(refkern.run(model, I32([50_000, 3]))).get_json_fields()["count"] == 1
    assert not get_problems(refkern.run(model, I32([40_000, 3])))


def test_onnx_saturated_bias():
    model = build_onnx_model(
        "(int8[1, 1, 1, 1] x) => (int8[1, 1, 1, 1] y) { y = QLinearConv(x, one, zero, w, one, zero, scale, zero, b) }",
        one=1.0,
        scale=2.0**25,
        zero=I8(0),
        w=np.ones((1, 1, 1, 1), I8),
        b=I32([INT32_MIN]),
    )
    assert get_overflow(refkern.run(model, np.full((1, 1, 1, 1), -1, I8))).attribution == "quantizer"
