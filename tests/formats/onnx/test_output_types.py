"""Outputs whose type is not that of the op's first float operand, where the file does not declare it."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model

X, SCALE = np.float16([[[1, 7]]]), np.float32([1, 3])  # The root mean square is 5, the mean 4 and the deviation 3.
CONTRIB = {"domain": "com.microsoft", "epsilon": 0.0, "results": 4}
ONE = np.ones((1, 1, 1), np.float16)
STATE = np.full((1, 1, 1, 1), 4096, np.float32)  # 4097 is no float16.


@pytest.mark.parametrize(
    ("op", "operands", "options", "expected"),
    [
        (
            "SimplifiedLayerNormalization",
            [X, SCALE],
            {"epsilon": 0.0, "results": 2},
            [np.float32([0.2, 4.2]), np.float32([0.2])],
        ),
        (
            "SimplifiedLayerNormalization",
            [np.float32(X), np.float16(SCALE)],
            {"epsilon": 0.0, "results": 2},
            [np.float16([0.2, 4.2]), np.float32([0.2])],
        ),
        ("LayerNormalization", [X, SCALE], {"epsilon": 0.0, "opset": 14}, [np.float32([-1, 3])]),
        (
            "SkipLayerNormalization",
            [X, 0 * X, np.float16(SCALE)],
            CONTRIB,
            [np.float16([-1, 3]), np.float32([4]), np.float32([1 / 3]), np.float16([1, 7])],
        ),
        (
            "SkipSimplifiedLayerNormalization",
            [X, 0 * X, np.float16(SCALE)],
            CONTRIB,
            [np.float16([0.2, 4.2]), np.float32([0]), np.float32([0.2]), np.float16([1, 7])],
        ),
        (
            "Attention",
            [ONE[None], ONE[None], STATE + 1],
            {"opset": 23, "results": 3},
            [np.float16([4096]), np.float16([1]), np.float32([4097])],
        ),
        (
            "LinearAttention",
            [ONE, ONE, ONE, STATE],
            {"opset": 27, "results": 2, "q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"},
            [np.float16([4096]), np.float32([4097])],
        ),
    ],
)
def test_outputs_have_the_types_of_the_schema(op, operands, options, expected):
    proto, feed = build_op_model(op, operands, **options)
    for output in proto.graph.output:
        output.ClearField("type")
    actual = refkern.load(proto).run(feed)
    for actual_output, expected_output in zip(actual.values(), expected, strict=True):
        np.testing.assert_array_equal(actual_output.ravel(), expected_output, strict=True)
