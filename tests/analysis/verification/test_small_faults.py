"""Faults that stay within the op's error bound, element by element."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx import builder
from refkern.formats.tflite.builder import build_op_model, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from tests.support.onnx_runtimes import run_onnxruntime


@pytest.mark.parametrize(("op", "function", "scale"), [("TANH", np.tanh, 2.0**-15), ("EXP", np.exp, 2.0**-9)])
@pytest.mark.parametrize(("to_integer", "is_wrong"), [(np.rint, False), (np.floor, True), (np.trunc, True)])
def test_truncation_is_wrong_where_tables_err_by_more(op, function, scale, to_integer, is_wrong):
    x, input_scale = np.arange(-30000, 30000, 97, dtype=np.int16), np.float32(1.3e-4)
    graph, feed = build_op_model(
        op, [make_input(x, make_quantization(input_scale))], [make_output(np.int16, make_quantization(scale), x.shape)]
    )
    y = to_integer(function(x * float(input_scale)) / scale).astype(np.int16)
    errors = refkern.check(write(graph), feed, against={graph.outputs[0]: y}).errors
    assert ["truncation" in error.message for error in errors] == [True] * is_wrong


def test_ties_that_all_go_down_are_not_truncation():
    x = np.arange(64, dtype=np.float32) + 0.5
    graph, feed = build_op_model("QUANTIZE", [make_input(x)], [make_output(np.int8, make_quantization(1.0), x.shape)])
    assert not refkern.check(write(graph), feed, against={graph.outputs[0]: np.arange(64, dtype=np.int8)}).errors


def find_float16_product_errors(x, w, y):
    return refkern.check(*builder.build_op_model("MatMul", [x, builder.Constant(w)]), against={"y0": y}).errors


def test_a_float16_channel_that_is_one_percent_high_is_wrong():
    x, w = (np.random.default_rng(0).normal(size=shape).astype(np.float16) for shape in [(32, 256), (256, 8)])
    y = x.astype(float) @ w
    y[:, 5] *= 1.01
    (error,) = find_float16_product_errors(x, w, y.astype(np.float16))
    assert "only in channel 5" in error.message


@pytest.mark.parametrize(("term_count", "magnitude"), [(1, 1e-4), (3, 1), (64, 1), (4608, 1)])
@pytest.mark.parametrize("lowest", [-1, 0])
def test_adding_in_float16_is_no_wrong_gain(term_count, magnitude, lowest):
    random = np.random.default_rng(0)
    x = (random.uniform(lowest, 1, (32, term_count)) * random.random((32, 1))).astype(np.float16)
    w = (random.uniform(lowest, 1, (term_count, 8)) * magnitude).astype(np.float16)
    y = np.zeros((32, 8), np.float16)
    for column, row in zip(x.T, w):
        y += column[:, None] * row
    assert not find_float16_product_errors(x, w, np.where(np.abs(y) < 2.0**-14, 0, y))


def test_small_terms_that_a_float16_sum_loses_are_no_wrong_gain():
    x = np.linspace(1, 1.9, 32)[:, None].repeat(256, axis=1).astype(np.float16)
    w = np.float16([[1]] + [[1e-4]] * 255)
    y = np.cumsum(x * w.T, axis=1, dtype=np.float16)[:, -1:]
    assert np.array_equal(y, x[:, :1])
    assert not find_float16_product_errors(x, w, y)


@pytest.mark.parametrize("index", [(0, 0, 0, 0), (0, 17, 33, 5), (0, 63, 63, 63)])
@pytest.mark.parametrize("change", [1e-3, np.nan])
@pytest.mark.parametrize("op", ["Conv", "Transpose"])
def test_one_wrong_element_is_found_in_any_tile_of_a_large_tensor(op, index, change):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((1, 64, 64, 64), np.float32), random.standard_normal((64, 64, 1, 1), np.float32) / 8
    operands, attributes = ([x, builder.Constant(w)], {}) if op == "Conv" else ([x], {"perm": [0, 3, 1, 2]})
    model, feed = builder.build_op_model(op, operands, **attributes)
    (y,) = run_onnxruntime(model.SerializeToString(), feed)
    capture = {model.graph.output[0].name: y}
    assert not refkern.check(model, feed, against=capture).errors
    y[index] += change
    (error,) = refkern.check(model, feed, against=capture).errors
    assert error.element.index == index
