import numpy as np
import pytest

import refkern
from benchmarks.diff.scoring import score_quick_slice
from tests.support.models import build_onnx_model, get_node_names

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((32, 32), np.float32) / np.float32(32**0.5)
BLOCKS = """(float[8,32] x) => (y) {
    m1 = MatMul(x, w1)  act1 = LeakyRelu <alpha = %(alpha)s> (m1)
    m2 = MatMul(act1, w2)  act2 = LeakyRelu <alpha = %(alpha)s> (m2)
    m3 = MatMul(act2, w3)  y = %(head)s(m3) }"""


def build_blocks(alpha=0.1, head="Tanh", gain=1):
    return build_onnx_model(BLOCKS % {"alpha": alpha, "head": head}, w1=W * np.float32(gain), w2=W.T, w3=-W)


def test_independent_faults_are_reported_and_identical_ones_grouped():
    report = refkern.diff(build_blocks(), build_blocks(alpha=0.2, head="Sigmoid"))
    assert [get_node_names(error) for error in report.errors] == [["act1", "act2"], ["y"]]
    assert len(report.errors[0].to_json()["occurrences"]) == 2


def test_float_gain_that_later_bounds_cover_is_found():
    (error,) = refkern.diff(build_blocks(), build_blocks(gain=1 + 1e-5)).errors
    assert (get_node_names(error), error.to_json()["tensor"]) == (["m1"], "w1")


def test_fault_in_the_last_iteration_of_a_loop():
    text = """(float[8] x) => (y, all) { y, all = Loop <body = body (int64 i, bool go, float[8] a) => (bool on, b, c) {
        on = Identity(go)  hit = Equal(i, last)  k = Where(hit, %s, one)  c = Add(a, k)  b = Sin(c) }> (n, yes, x) }"""
    constants = {"n": np.int64(200), "last": np.int64(199), "yes": np.True_, "one": 1, "other": 1.5}
    source, converted = (build_onnx_model(text % name, **constants) for name in ("one", "other"))
    (error,) = refkern.diff(source, converted, W[0, :8]).errors
    assert (error.nodes[0].op, error.nodes[0].iteration) == ("Where", 199)


@pytest.mark.parametrize("scale", [0.25, 0.26])
def test_additive_mask_neither_hides_a_fault_nor_takes_the_blame(scale):
    text = """(float[1,8,8] x) => (y) {
        s = Mul(x, scale)  masked = Add(s, mask)  p = Softmax(masked)  y = MatMul(p, x) }"""
    is_masked = ~np.tri(8, dtype=bool)
    source = build_onnx_model(text, scale=0.25, mask=np.float32(np.where(is_masked, -3e38, 0)))
    converted = build_onnx_model(text, scale=scale, mask=np.float32(np.where(is_masked, -np.inf, 0)))
    errors = refkern.diff(source, converted).errors
    assert [get_node_names(error)[0] for error in errors] == ["s"] * (scale != 0.25)


def test_benchmark_slice(tmp_path):
    results = score_quick_slice(tmp_path)
    assert [x.case.id for x in results if x.outcome in ("exception", "false-positive", "miss")] == []
    assert sum(result.outcome == "pass" for result in results) >= 0.95 * len(results)


@pytest.mark.parametrize(("offset", "is_folded"), [(1e-8, True), (3e-8, True), (1e-7, True), (1e-3, False)])
def test_folded_offset_as_small_as_rounding_is_not_taken_for_an_omitted_op(offset, is_folded):
    random = np.random.default_rng(0)
    x, gain = random.standard_normal((512, 32), np.float32), random.uniform(0.5, 2, 32).astype(np.float32)
    bias = np.float32(offset) * random.standard_normal(32, np.float32)
    signature = "(float[512,32] x) => (y)"
    source = build_onnx_model(
        signature + "{ m = MatMul(x, w)  s = Mul(m, gain)  a = Add(s, bias)  y = Relu(a) }", w=W, gain=gain, bias=bias
    )
    converted = build_onnx_model(signature + "{ g = Gemm(x, w, b)  y = Relu(g) }", w=W * gain, b=bias * is_folded)
    assert bool(refkern.diff(source, converted, x).errors) != is_folded
