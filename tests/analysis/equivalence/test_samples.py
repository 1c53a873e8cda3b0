import gc

import numpy as np
import pytest

import refkern
from refkern.analysis.equivalence.trace import TensorRecord
from tests.support.models import build_onnx_model, get_kinds, get_node_names

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((8, 8), np.float32)
SAMPLES = RANDOM.uniform(-1, 1, (6, 1, 8)).astype(np.float32)


def test_fault_is_reported_once_with_its_worst_sample():
    text = "(float[1,8] x) => (y) { y = Min(x, limit) }"
    samples = SAMPLES.copy()
    samples[2, 0, 0], samples[4, 0, 0] = 3, 5
    report = refkern.diff(
        build_onnx_model(text, limit=6), build_onnx_model(text, limit=2), samples=({"x": x} for x in samples)
    )
    (error,) = report.errors
    assert (error.to_json()["sample"], report.to_json()["sample_count"]) == (4, 6)


def test_error_distribution_and_class_score_metrics():
    quantized = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    source = build_onnx_model("(float[1,8] x) => (y) { y = Identity(x) }")
    converted = build_onnx_model(f"(float[1,8] x) => (y) {{ {quantized} }}", s=0.25, z=np.int8(0))
    report = refkern.diff(source, converted, samples=SAMPLES)
    rounded = np.rint(SAMPLES * 4) / 4
    errors = np.linalg.norm(rounded - SAMPLES, axis=-1) / np.linalg.norm(SAMPLES, axis=-1)
    p, q = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (SAMPLES, rounded))
    fields = report.to_json()["error_distribution"]["y"]
    assert (fields["max"], fields["worst_sample"]) == (pytest.approx(errors.max()), errors.argmax())
    assert fields["top1_agreement"] == pytest.approx((rounded.argmax(-1) == SAMPLES.argmax(-1)).mean())
    assert fields["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    assert [len(chart.points) for chart in report.get_charts()] == [6]


def test_unreadable_sample_is_named_and_skipped():
    model = build_onnx_model("(float[1,8] x) => (y) { y = Tanh(x) }")
    report = refkern.diff(model, model, samples=[{"x": SAMPLES[0]}, {"x": np.zeros(3)}, {"x": SAMPLES[1]}])
    assert (get_kinds(report), report.to_json()["sample_count"]) == ([("warning", "unreadable-sample")], 2)


def test_generated_batch_shows_a_reduction_across_samples():
    text = "(float[N,8] x) => (y) { m = ReduceMean(x, axes)  y = Sub(x, m) }"
    source, converted = (build_onnx_model(text, axes=np.int64(axes)) for axes in ([1], [0, 1]))
    assert get_node_names(refkern.diff(source, converted).errors[0])[0] == "m"
    assert not refkern.diff(source, converted, dim={"N": 1}).errors


def test_fault_in_reading_the_cache_shows_at_the_second_step():
    text = """(float[1,1,8] x, float[1,P,8] past_key) => (y, float[1,T,8] present_key) {
        old = Mul(past_key, gain)  present_key = Concat <axis = 1> (old, x)  y = ReduceSum(present_key, axes) }"""
    source, converted = (build_onnx_model(text, gain=gain, axes=np.int64([1])) for gain in (1, 3))
    inputs = {"x": SAMPLES[:1], "past_key": np.zeros((1, 0, 8), np.float32)}
    assert not refkern.diff(source, converted, inputs).errors
    (error,) = refkern.diff(source, converted, inputs, steps=3).errors
    assert (get_node_names(error)[0], error.to_json()["step"]) == ("old", 2)


def test_output_over_the_limit_is_one_finding_whichever_op_costs_most():
    text = "(float[1,8] x) => (y) { %s  y = Add(a, b) }"
    source = build_onnx_model(text % "a = Relu(x)  n = Neg(x)  b = Relu(n)")
    body = """p = Relu(x)  pq = QuantizeLinear(p, s, z)  a = DequantizeLinear(pq, s, z)
        n = Neg(x)  m = Relu(n)  mq = QuantizeLinear(m, s, z)  b = DequantizeLinear(mq, s, z)"""
    converted = build_onnx_model(text % body, s=0.25, z=np.int8(0))
    samples = np.stack([np.abs(SAMPLES[0]), -np.abs(SAMPLES[1])])
    (error,) = refkern.diff(source, converted, samples=samples, max_output_error=0.01).errors
    assert error.to_json()["sample_count"] == 2


def test_wrong_weight_is_found_on_the_only_sample_that_reads_it():
    """The comparison of the weights is reused from the first sample, in which their row 3 has no effect."""
    text = "(float[1,8] x) => (y) { %s  y = MatMul(x, w) }"
    scale = np.abs(W).max() / 100
    q = np.int8(np.rint(W / scale))
    q[3, 0] += 20
    samples = SAMPLES.copy()
    samples[:, 0, 3] = [0, 0, 0, 0, 1, 0]
    converted = build_onnx_model(text % "w = DequantizeLinear(q, s)", q=q, s=scale)
    (error,) = refkern.diff(build_onnx_model(text % "", w=W), converted, samples=samples).errors
    assert (error.to_json()["tensor"], error.to_json()["element"]) == ("q", [3, 0])


def test_constant_with_an_input_dependent_scale_is_decoded_for_each_sample():
    text = "(float[1,8] x) => (y) { a = Abs(x)  s = ReduceMax <keepdims = 0> (a)  %s  y = MatMul(x, w) }"
    q = np.int8(np.rint(30 * W))
    source = build_onnx_model(text % "w = Mul(units, s)", units=np.float32(q))
    converted = build_onnx_model(text % "w = DequantizeLinear(q, s)", q=q)
    assert not get_kinds(refkern.diff(source, converted, samples=SAMPLES * np.float32(np.arange(1, 7))[:, None, None]))


def test_each_trace_is_freed_before_the_next_sample():
    def count_records():
        return sum(issubclass(type(x), TensorRecord) for x in gc.get_objects())

    def iterate_samples():
        for x in SAMPLES[:3]:
            yield {"x": x}
            counts.append(count_records())

    model = build_onnx_model("(float[1,8] x) => (y) { y = Tanh(x) }")
    gc.collect()
    counts = [count_records()]
    refkern.diff(model, model, samples=iterate_samples())
    assert (counts, gc.isenabled()) == (counts[:1] * 4, True)
