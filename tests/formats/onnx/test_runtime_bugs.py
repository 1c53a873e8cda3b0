"""Ops that ONNX Runtime computes wrongly, with expected values derived from its own schemas."""

import numpy as np
import onnxruntime
import pytest

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model


def build_bnb4_case():
    # FP4 nibble 3 is 1 and nibble 5 is 1/2, so every row of B [4, 16] is its block's scale times 1, 1/2, 1, 1/2, ...
    a = np.arange(1, 17, dtype=np.float32)[None, :4]  # A view, because ONNX Runtime reads 16 elements of A.
    operands = [a, Constant(np.full(32, 0x35, np.uint8)), Constant(np.float32([1, 2, 4, 8]))]
    attributes = {"K": 16, "N": 4, "block_size": 16, "quant_type": 0, "transB": 0}
    return "MatMulBnb4", operands, attributes, [[49, 24.5] * 8]  # 1 + 4 + 12 + 32 = 49


def build_causal_cross_attention_case():
    # Equal scores make query i the mean of values 0 to i.
    values = np.float32([2, 4, 9, 17]).reshape(1, 4, 1)
    operands = [np.zeros((1, 2, 1), np.float32), np.zeros((1, 4, 1), np.float32), values]
    return "MultiHeadAttention", operands, {"num_heads": 1, "unidirectional": 1}, [[[2], [3]]]


def build_group_index_case():
    # Every weight is 5. Group 0 has scale 1 and zero point 1; group 1 has scale 10 and zero point 2.
    initializers = [
        np.full((1, 2, 8), 0x55, np.uint8),
        np.float32([[1, 10]]),
        np.uint8([[0x21]]),
        np.int32([0, 1] * 16),
    ]
    operands = [np.ones((1, 32), np.float32), *map(Constant, initializers)]
    return "MatMulNBits", operands, {"K": 32, "N": 1, "bits": 4, "block_size": 16}, [[16 * 4 + 16 * 30]]


def build_wide_rotary_cache_case():
    # Only column 0 counts: position 0 rotates by 0 degrees and position 1 by 90, so (1, 2) becomes (-2, 1).
    cos, sin = np.float32([[1, -1], [0, -1]]), np.float32([[0, 0], [1, 0]])
    operands = [np.float32([[[1, 2, 3, 4]] * 2]), np.int64([[0, 1]]), cos, sin]
    return "RotaryEmbedding", operands, {"num_heads": 1, "rotary_embedding_dim": 2}, [[[1, 2, 3, 4], [-2, 1, 3, 4]]]


@pytest.mark.parametrize(
    "build_case",
    [build_bnb4_case, build_causal_cross_attention_case, build_group_index_case, build_wide_rotary_cache_case],
)
def test_refkern_is_correct_and_reports_the_runtime_only_while_it_is_wrong(build_case):
    op, operands, attributes, expected = build_case()
    proto, feed = build_op_model(op, operands, domain="com.microsoft", **attributes)
    np.testing.assert_array_equal(refkern.load(proto).run(feed)["y0"], np.float32(expected), strict=True)
    (actual,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    is_runtime_wrong = not np.allclose(actual, expected)
    assert bool(refkern.check(proto, feed, against={"y0": actual}).errors) == is_runtime_wrong
