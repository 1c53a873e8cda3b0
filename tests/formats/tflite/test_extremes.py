"""Scales and accumulators that overflow a runtime's integers still give the quantized exact result."""

import math

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from refkern_kernels._backend import jit

VALUES = np.array([-100, -1, 0, 1, 100])
UNIT, WINDOW = make_quantization(1.0), {"stride_h": 1, "stride_w": 1}


@pytest.fixture(autouse=True, params=[0.0, math.inf], ids=["compiled", "numpy"])
def set_jit_threshold(request, monkeypatch):
    monkeypatch.setattr(jit.jit_threshold, "seconds", request.param)


def load_op_model(op, operands, output, **options):
    graph, feed = build_op_model(op, operands, [output], **options)
    return refkern.load(write(graph)), feed


def run_op(op, operands, output, like=None, **options):
    model, feed = load_op_model(op, operands, output, **options)
    (y,) = model.run(feed, like=like).values()
    return y.ravel().tolist()


def build_sign_preserving_ops(dtype):
    """Ops whose exact result is a positive multiple of VALUES."""
    x, one = make_input(VALUES.astype(dtype).reshape(1, 5, 1, 1), UNIT), make_constant(np.ones(1, dtype), UNIT)
    filters = make_constant(np.full((1, 1, 1, 1), 127, np.int8), UNIT)
    bias = make_constant(np.zeros(1, np.int32 if dtype == np.int8 else np.int64), UNIT)
    return {
        "CONV_2D": ([x, filters, bias], WINDOW),
        "DEPTHWISE_CONV_2D": ([x, filters, bias], WINDOW),
        "FULLY_CONNECTED": ([x, make_constant(np.full((1, 1), 127, np.int8), UNIT), bias], {}),
        "BATCH_MATMUL": ([x, make_constant(np.ones((1, 1), dtype), UNIT)], {}),
        "MUL": ([x, one], {}),
        "DIV": ([x, one], {}),
        "ADD": ([x, make_constant(np.zeros(1, dtype), UNIT)], {}),
        "MEAN": ([x, make_constant([2])], {}),
        "SUM": ([x, make_constant([2])], {}),
        "LEAKY_RELU": ([x], {"alpha": 0.5}),
        "QUANTIZE": ([x], {}),
    }


@pytest.mark.parametrize("op", build_sign_preserving_ops(np.int8))
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_tiny_output_scale_saturates(op, dtype):
    (operands, options), limits = build_sign_preserving_ops(dtype)[op], np.iinfo(dtype)
    for like in "litert-ref", "litert-builtin", "litert", "tflm":
        for scale in 1e-5, 8e-9, 3e-11, 1e-20:
            y = run_op(op, operands, make_output(dtype, make_quantization(scale)), like, **options)
            assert y == [limits.min, limits.min, 0, limits.max, limits.max], (like, scale)


def test_explain_reports_a_multiplier_that_is_too_large():
    operands, options = build_sign_preserving_ops(np.int16)["CONV_2D"]
    model, feed = load_op_model("CONV_2D", operands, make_output(np.int16, make_quantization(2.0**-20)), **options)
    *_, rescaled, quantized = refkern.explain(model, feed, op=0, at="0,1,0,0").to_json()["roundings"][0]["steps"]
    assert (rescaled["value"], quantized["value"]) == (-127 * 2**20, -32768)
    assert "overflows a runtime's integers" in rescaled["how"]


@pytest.mark.parametrize(("op", "scale"), [("MEAN", 1.5), ("SUM", 1.5 * 540 * 960)])
def test_reduction_accumulator_may_exceed_32_bits(op, scale):
    x = make_input(np.full((1, 540, 960, 1), 30_000, np.int16), UNIT)
    assert run_op(op, [x, make_constant([1, 2])], make_output(np.int16, make_quantization(scale))) == [20_000]


def test_long_cumsum_does_not_overflow():
    operands = [make_input(np.full(1200, 100, np.int8), UNIT), make_constant(0)]
    assert run_op("CUMSUM", operands, make_output(np.int8, make_quantization(1000.0)))[9::10] == list(range(1, 121))


def test_int16_softmax_handles_the_scale_of_masked_scores():
    """A masked score counts as 10 below the largest, which leaves it 32768 / e^10 = 1.5 LSB."""
    x = make_input(np.array([[0, *range(-32767, 0, 1000)]], np.int16), make_quantization(1e9 / 32767))
    first, *masked = run_op("SOFTMAX", [x], make_output(np.int16, make_quantization(2.0**-15)), beta=1.0)
    assert first > 32700
    assert max(masked) <= 2


@pytest.mark.parametrize("like", ["litert-ref", "litert", "tflm"])
@pytest.mark.parametrize("bias", [None, np.int32, np.int64])
def test_dense_accumulator_may_exceed_32_bits(bias, like):
    x, w = make_input(np.full((1, 2048), 30_000, np.int16), UNIT), make_constant(np.full((1, 2048), 100, np.int8), UNIT)
    operands = [x, w, bias and make_constant(np.zeros(1, bias), UNIT)]
    assert run_op("FULLY_CONNECTED", operands, make_output(np.int16, make_quantization(2048 * 150.0)), like) == [20_000]


@pytest.mark.parametrize("scale", [2e5, 1e9])
def test_comparison_handles_large_scales(scale):
    a, b = (make_input(np.int8(values), make_quantization(scale)) for values in ([120, 100, 100], [100, 100, 120]))
    assert run_op("GREATER", [a, b], make_output(bool)) == [True, False, False]


def test_zero_has_the_zero_point_even_if_the_scale_has_no_reciprocal():
    x = make_input(np.float32([-1, 0, np.nan, 1] * 4))
    assert run_op("QUANTIZE", [x], make_output(np.int8, make_quantization(1e-45, 5)), "litert") == [-128, 5, 5, 127] * 4


def test_softmax_of_a_scalar_is_one():
    x = make_input(np.array(3, np.int8), UNIT)
    assert run_op("SOFTMAX", [x], make_output(np.int8, make_quantization(1 / 256, -128)), beta=1.0) == [127]
