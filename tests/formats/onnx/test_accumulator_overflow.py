"""`run` warns when the int32 accumulator of an ONNX matrix product overflows."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model


def has_overflow_warning(proto, feed):
    return any(finding.kind == "overflow" for finding in refkern.run(proto, feed).findings)


@pytest.mark.parametrize(("x", "overflows"), [(-1, True), (1, False)])
def test_product_added_to_a_saturated_bias(x, overflows):
    one, zero = np.float32(1), np.int8(0)
    initializers = [one, zero, np.int8([[1]]), one, zero, np.int32([-(2**31)]), np.float32(2**25), zero]
    proto, feed = build_op_model("QGemm", [np.int8([[x]]), *map(Constant, initializers)], domain="com.microsoft")
    assert has_overflow_warning(proto, feed) == overflows


@pytest.mark.parametrize(("length", "overflows"), [(33_026, True), (33_025, False)])  # 2^31 / 255^2 = 33,025.5
def test_long_reduction(length, overflows):
    a = np.full((1, length), 255, np.uint8)
    assert has_overflow_warning(*build_op_model("MatMulInteger", [a, Constant(a.T)])) == overflows
