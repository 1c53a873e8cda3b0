"""Two operands of a million elements each are refused before their product of 10^12 elements is allocated."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model as build_onnx_model
from refkern.formats.tensorflow.builder import build_op_model as build_tensorflow_model
from refkern.formats.tflite import builder as tflite
from refkern.formats.tflite.writer import write

LENGTH = 10**6
LIMIT = "REFKERN_MAX_ELEMENTS"


def build_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("FusedConv", [build_zeros(1, 1, LENGTH), build_zeros(1, 1, 1), None, build_zeros(LENGTH, 1)], "Z of shape"),
        (
            "EmbedLayerNormalization",
            [
                build_zeros(LENGTH, 1, dtype=np.int32),
                None,
                *[build_zeros(1, LENGTH)] * 2,
                None,
                *[build_zeros(LENGTH)] * 2,
            ],
            LIMIT,
        ),
        (
            "DynamicQuantizeMatMul",
            [build_zeros(LENGTH, 1), build_zeros(1, 1, dtype=np.int8), np.float32([1]), None, build_zeros(LENGTH)],
            "bias of shape",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_onnx_op_refuses_before_allocating(op, operands, message):
    proto, feed = build_onnx_model(op, operands, domain="com.microsoft")
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(proto).run(feed)


def test_compress_refuses_a_long_condition_before_allocating():
    proto, feed = build_onnx_model("Compress", [build_zeros(1, LENGTH), np.ones(LENGTH, bool)], axis=0)
    with pytest.raises(refkern.RefkernError, match="condition is true at an index out of bounds"):
        refkern.load(proto).run(feed)


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("Select", [build_zeros(1, dtype=bool), build_zeros(1, LENGTH), build_zeros(LENGTH, 1, 1)], LIMIT),
        (
            "SparseSoftmaxCrossEntropyWithLogits",
            [build_zeros(LENGTH, 1), build_zeros(LENGTH, 1, dtype=np.int32)],
            "labels has shape",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensorflow_op_refuses_before_allocating(op, operands, message):
    content, feed = build_tensorflow_model(op, operands)
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(bytes(content)).run(feed)


def test_loss_refuses_class_weights_that_are_no_vector():
    operands = [build_zeros(LENGTH, 1), build_zeros(LENGTH, dtype=np.int64), build_zeros(1, 1)]
    proto, feed = build_onnx_model("NegativeLogLikelihoodLoss", operands)
    with pytest.raises(refkern.RefkernError, match="weight has shape"):
        refkern.load(proto).run(feed)


def test_antialiased_resize_refuses_a_filter_of_too_many_taps():
    proto, feed = build_onnx_model(
        "Resize", [build_zeros(4, 4), None, np.float32([1e-12, 0.5])], mode="linear", antialias=1
    )
    with pytest.raises(refkern.RefkernError, match=LIMIT):
        refkern.load(proto).run(feed)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({12: (LENGTH, 1, 1)}, r"input 12 has shape \[1000000, 1, 1\], expected \[1\]"),
        ({2: (1,)}, r"input 2 has shape \[1\], expected \[1, input size\]"),
        ({5: (1, 2)}, r"input 5 has shape \[1, 2\], expected \[1, 1\] or \[1\]"),
        (dict.fromkeys(range(5, 9), (1, LENGTH)) | {16: (LENGTH, 1)}, LIMIT),
    ],
    ids=["bias", "weights", "recurrent weights", "projection"],
)
def test_tflite_lstm_refuses_before_allocating(shapes, message):
    shapes = dict.fromkeys(range(1, 9), (1, 1)) | dict.fromkeys(range(12, 16), (1,)) | shapes
    weights = [tflite.make_constant(build_zeros(*shapes[i])) if i in shapes else None for i in range(1, 18)]
    state = [tflite.make_variable(np.float32, (1, 1)) for _ in range(2)]
    operands = [tflite.make_input(build_zeros(1, LENGTH, 1)), *weights, *state]
    graph, feed = tflite.build_op_model("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [tflite.make_output(np.float32)])
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(write(graph)).run(feed)
