"""Rows of every table of cases, explained: the result is the kernel's, and the steps lead to it."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import refkern
from refkern.formats.onnx import builder as onnx_builder
from refkern.formats.tensorflow import builder as tensorflow_builder
from refkern.formats.tflite import builder as tflite_builder
from refkern.formats.tflite.writer import write
from tests.support import gather_cases

# Ops that must have a step-by-step derivation.
DERIVED_OPS = re.compile(
    r"(DEPTHWISE_|TRANSPOSE_)?CONV(_[23]D)?|FULLY_CONNECTED|BATCH_MATMUL|(AVERAGE|MAX)_POOL_2D|ADD|SUB|MUL|DIV|PRELU"
    r"|(LOG_)?SOFTMAX|RELU6?|LOGISTIC|TANH|EXP|HARD_SWISH"
    r"|(QLinear)?(Conv|MatMul|Add|Mul|Sigmoid|Softmax|(Global)?AveragePool)|(Conv|MatMul)Integer|ConvTranspose|Q?Gemm"
    r"|(Global)?MaxPool|BatchNormalization|PRelu|LogSoftmax|Sub|Div|Relu|Exp|Tanh|Where"
    r"|Conv[23]D(BackpropInput)?|DepthwiseConv2dNative|BatchMatMulV2|AvgPool|FusedBatchNormV3|AddV2|BiasAdd|LeakyRelu"
)


def select_cases(format):
    """A few rows for each type of the derived ops, and one of every other op."""
    counts = Counter()
    for name, row in gather_cases(f"tests.formats.{format}.cases").items():
        typed = format != "tensorflow" and DERIVED_OPS.fullmatch(row.op)
        key = row.op, typed and getattr(row.arguments[0][0], "dtype", None)
        counts[key] += not row.rejected
        if not row.rejected and counts[key] <= (3 if DERIVED_OPS.fullmatch(row.op) else 1):
            yield pytest.param(format, row, id=f"{format}-{name}")


def build_model(format, row):
    if format == "tensorflow":
        return tensorflow_builder.build_op_model(row.op, row.arguments, **row.options)
    if format == "onnx":
        return onnx_builder.build_op_model(row.op, *row.arguments, **row.options)
    graph, feed = tflite_builder.build_op_model(row.op, *row.arguments, **row.options)
    return write(graph), feed


def assert_steps_lead_to(result, report, *, is_derived):
    explanation, data = report.explanation, report.to_json()
    json.dumps(data, allow_nan=False)
    assert f"op {report.executor.node.index} " in str(report)
    np.testing.assert_equal(report.result, result)
    assert data["steps"] or not is_derived
    if is_derived and report.executor.node.op != "QGemm":  # Its float form scales the sum after the kernel.
        assert "rest of the op" not in [step["name"] for step in data["steps"]]
    for runtime_result in explanation.runtime_results:
        if runtime_result.steps:
            assert runtime_result.steps[-1].value == runtime_result.value
    if not explanation.derivation:
        return
    steps = explanation.derivation.steps
    if steps[-1].name == "unrounded code":
        if quantization := report.output.quantization:
            unrounded = steps[-2].value / float(quantization.scale[0]) + quantization.zero_point[0]
            assert unrounded == pytest.approx(explanation.unrounded, nan_ok=True)
    elif explanation.runtime_results and explanation.runtime_results[0].steps:
        assert explanation.runtime_results[0].steps[-1].value == result
    elif not (steps[-1].value == result or (result != result and steps[-1].value != steps[-1].value)):
        assert abs(steps[-1].value - result) <= explanation.error_bound  # The order of summation differs.


@pytest.mark.parametrize(
    ("format", "row"), [*select_cases("tflite"), *select_cases("onnx"), *select_cases("tensorflow")]
)
def test_steps_lead_to_the_kernels_result(format, row):
    content, feed = build_model(format, row)
    model = refkern.load(content)
    node = model.graph.nodes[-1].index
    y = next(iter(model.run(feed).values()), None)
    if y is None or not isinstance(y, np.ndarray) or not y.size:
        assert " gives " in str(refkern.explain(model, feed, op=node))
        return
    is_derived = (
        bool(DERIVED_OPS.fullmatch(row.op)) and y.dtype.kind != "c" and (format, row.op) != ("tensorflow", "Where")
    )
    for flat in {0, y.size * 5 // 8} if is_derived else {y.size // 2}:
        at = np.unravel_index(flat, y.shape)
        assert_steps_lead_to(y[at], refkern.explain(model, feed, op=node, at=at), is_derived=is_derived)
