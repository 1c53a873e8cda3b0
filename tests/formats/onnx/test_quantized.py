"""What the case tables cannot show: unrounded values, tight error bounds, and every packed format."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.onnx.unrounded import compute_unrounded
from refkern_kernels._arrays import get_integer_range
from refkern_kernels.packed import GGUF
from tests.formats.onnx.cases.quantization import HALVES
from tests.support import DataGenerator, gather_cases

f32 = np.float32
QUANTIZED_CASES = {
    name: case
    for name, case in gather_cases("tests.formats.onnx.cases").items()
    if case.op.startswith(("QLinear", "QuantizeLinear", "DynamicQuantizeLinear", "QGemm"))
    and not case.rejected
    and "precision" not in case.options
    and case.arguments[0][0] is not HALVES
}


@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_quantized_values_are_nearest_to_unrounded_values(name):
    def assert_nearest(executor, operands, results, frame):
        for quantized, unrounded in zip(results, compute_unrounded(executor, operands), strict=True):
            assert (unrounded is None) == (quantized.dtype == f32)
            if unrounded is not None:
                distance = np.abs(quantized.astype(float) - np.clip(unrounded, *get_integer_range(quantized.dtype)))
                assert not (distance.round(9) > 0.5).any()

    case = QUANTIZED_CASES[name]
    proto, feed = build_op_model(case.op, *case.arguments, **case.options)
    refkern.load(proto).run(feed, like="float64", observer=assert_nearest)


def compute_verdict(proto, feed, y):
    return refkern.check(refkern.load(proto), feed, against={"y0": y}).ops[0]["verdict"]


def test_check_accepts_other_ties_but_not_truncation():
    x = np.arange(400, dtype=f32) / 8
    proto, feed = build_op_model("QuantizeLinear", [x, Constant(f32(1))])
    quantized = np.rint(x), np.floor(x + 0.5), np.floor(x)
    assert [compute_verdict(proto, feed, y.astype(np.uint8)) for y in quantized] == ["exact", "rounding", "wrong"]


def test_internal_tie_may_round_either_way_and_no_further():
    # The range makes the scale 1, so 2.5 is a tie, and the weights select it.
    proto, feed = build_op_model(
        "DynamicQuantizeMatMul", [f32([[255, 2.5]]), Constant(np.int8([[0], [10]])), f32(1)], domain="com.microsoft"
    )
    assert [compute_verdict(proto, feed, f32([[y]])) for y in (20, 30, 40)] == ["exact", "unchecked", "wrong"]


def test_masked_key_does_not_widen_the_bound_of_its_row():
    zeros, ramp = np.zeros((1, 1, 3, 1), f32), f32([2, 4, 9]).reshape(1, 1, 3, 1)
    proto, feed = build_op_model("Attention", [zeros, zeros, ramp], opset=23, is_causal=1)
    assert compute_verdict(proto, feed, f32([2, 3.001, 5]).reshape(ramp.shape)) == "wrong"


@pytest.mark.parametrize("name", GGUF)
def test_packed_formats_match_the_standards_own_decoder(name):
    size = sum(np.dtype(kind).itemsize * count for _, kind, count in GGUF[name].fields)
    elements = {"q1_0": 128, "q2_0": 64, "nvfp4": 64}.get(name, 32 if size < 40 else 256)
    payload = DataGenerator().quantized(200 * size, dtype=np.uint8)
    proto, feed = build_op_model("DequantizePacked", [payload], opset=29, format=f"gguf:{name}", shape=[200, elements])
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, feed)
    np.testing.assert_array_equal(refkern.load(proto).run(feed)["y0"], expected, strict=True)
