"""Quantized ops against their unrounded result, which `check` uses for a runtime with unknown rules."""

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model, make_quantization
from refkern.formats.tflite.format import FORMAT
from refkern.formats.tflite.metadata import get_node_metadata
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.unrounded import compute_unrounded
from refkern.formats.tflite.writer import write
from tests.support import gather_cases

CASES = gather_cases("tests.formats.tflite.cases")
RECURRENT = {"LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"}
# These interpolate in a table, or round intermediate values. Near a pole, single elements are far off.
APPROXIMATE = {(op, "int16") for op in ("EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SOFTMAX", "TANH")}
APPROXIMATE |= {("REDUCE_PROD", "int8"), ("REDUCE_PROD", "int16"), ("SQUARED_DIFFERENCE", "int16")}
APPROXIMATE |= {("RESIZE_BILINEAR", "int8")}


def build_graph(name):
    return build_op_model(CASES[name].op, *CASES[name].arguments, **CASES[name].options)


def is_quantized(name):
    graph, _ = build_graph(name)
    return FORMAT.get_adapter(graph.nodes[0], graph).kind == "quantized"


QUANTIZED_CASES = [name for name, case in CASES.items() if not case.rejected and is_quantized(name)]


def set_lstm_bias_scales(graph):
    """The cases draw bias scales at random. The integer kernel ignores them and assumes these."""
    (node,) = graph.nodes
    tensors = dict(enumerate(map(graph.get_tensor, node.inputs)))
    scales = {index: tensor.quantization.scale for index, tensor in tensors.items() if tensor.quantization}
    for gate in range(4):
        if 12 + gate in scales:
            scale = scales[20 + gate] / 1024 if 20 + gate in scales else scales[0] * scales[1 + gate]
            tensors[12 + gate].quantization = make_quantization(scale)
    if 17 in scales:
        hidden = graph.get_tensor(get_node_metadata(node).intermediates[4])
        tensors[17].quantization = make_quantization(scales[16] * hidden.quantization.scale)


def compute_unrounded_and_actual(name):
    graph, feed = build_graph(name)
    if get_node_metadata(graph.nodes[0]).intermediates:
        set_lstm_bias_scales(graph)
    pairs = []

    def record(executor, operands, results, frame):
        pairs.append((compute_unrounded(executor, operands)[0], results[0]))

    refkern.load(write(graph)).run(feed, observer=record)
    ((unrounded, actual),) = pairs
    if CASES[name].op == "SVDF":  # The integer kernel leaves its RELU to the output's range.
        actual = np.maximum(actual, graph.get_tensor("y0").quantization.zero_point.astype(actual.dtype))
    return unrounded, actual


@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_quantized_result_is_near_the_unrounded_result(name):
    unrounded, actual = compute_unrounded_and_actual(name)
    op, options = CASES[name].op, CASES[name].options
    assert unrounded.shape == actual.shape
    if actual.dtype.kind == "f":
        # A hybrid op quantizes its input to 8 bits, or with quant_spec to 4. The tolerance is a relative RMS error.
        tolerance = 2.0**-23 if op == "DEQUANTIZE" else 4 / 16 if "quant_spec" in options else 4 / 256
        assert np.linalg.norm(actual - unrounded) <= tolerance * np.linalg.norm(unrounded)
        return
    limits = np.iinfo(actual.dtype)
    is_defined = ~np.isnan(unrounded) if op == "LOG" else ...
    errors = np.abs(unrounded.clip(limits.min, limits.max) - actual)[is_defined]
    if op in RECURRENT:  # The quantization error of the state accumulates over the time steps.
        assert np.percentile(errors, 90) <= (limits.max - limits.min) / 85  # 3 LSB of int8.
    elif (op, actual.dtype.name) in APPROXIMATE:
        assert np.percentile(errors, 90) <= 3
    else:  # A 16-bit multiplier adds up to 1 LSB at the end of int16's range.
        assert errors.max() < (2 if actual.dtype == np.int16 else 1)


def test_every_quantized_op_has_a_case():
    assert {CASES[name].op for name in QUANTIZED_CASES} == {a.op for a in register if a.kind == "quantized"}
