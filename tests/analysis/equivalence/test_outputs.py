import numpy as np
import pytest

import refkern
from tests.support.models import build_onnx_model, get_kinds, get_node_names

RANDOM = np.random.default_rng(0)
W, V = RANDOM.standard_normal((2, 16, 16), np.float32)
X = RANDOM.standard_normal((4, 16), np.float32)
LAYERS = "(float[4,16] x) => (y) { a = MatMul(x, w)  r = Tanh(a)  y = MatMul(r, v) }"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_sequence_output_is_compared(is_faulty):
    text = "(float[4,16] x) => (y) { a = %s  y = SequenceConstruct(x, a) }"
    source = build_onnx_model(text % "Div(x, c)", c=3)
    report = refkern.diff(source, build_onnx_model(text % "Mul(x, c)", c=1 / (3.001 if is_faulty else 3)))
    assert [get_node_names(error)[0] for error in report.errors] == ["a"] * is_faulty
    assert report.coverage.verified == 1


def test_empty_output_is_compared_by_shape():
    text = "(float[4,16] x) => (y) { y = Slice(x, zero, zero, axis) }"
    rows, columns = (build_onnx_model(text, zero=np.int64([0]), axis=np.int64([axis])) for axis in (0, 1))
    assert refkern.diff(rows, rows).exit_code == 0
    assert get_kinds(refkern.diff(rows, columns)) == [("error", "divergence")]


def test_missing_output_is_in_the_headline_and_lowers_coverage():
    source = build_onnx_model("(float[8] x) => (a, b) { a = Tanh(x)  b = Neg(x) }")
    converted = build_onnx_model("(float[8] x) => (a) { a = Tanh(x) }")
    report = refkern.diff(source, converted, min_coverage=0.5)
    assert report.format_headline() == "The converted model lacks the source's output 'b'. Verified 1 of 2 outputs."
    assert not report.errors
    assert [error.kind for error in refkern.diff(source, converted, min_coverage=0.51).errors] == ["low-coverage"]


def test_output_type_is_compared():
    text = "(float[8] x) => (y) { p = Greater(x, zero)  y = Cast <to = %d> (p) }"
    report = refkern.diff(build_onnx_model(text % 7, zero=0), build_onnx_model(text % 1, zero=0))
    assert get_kinds(report) == [("warning", "output-type")]


def test_lost_tensor_names_the_source_op():
    source = build_onnx_model("(float[8] x) => (y) { a = Tanh(x)  y = Neg(a) }")
    (error,) = refkern.diff(source, build_onnx_model("(float[8] x) => (y) { y = Neg(a) }")).errors
    assert (error.kind, [node["op"] for node in error.to_json()["omitted"]]) == ("cannot-run", ["Tanh"])


@pytest.mark.parametrize("has_intermediates", [False, True])
def test_recorded_tensors_serve_as_source(has_intermediates, tmp_path):
    hidden = np.tanh(X @ W)
    tensors = {"x": X, "logits": hidden @ V} | ({"hidden": hidden} if has_intermediates else {})
    np.savez(path := tmp_path / "source.npz", **tensors)
    assert refkern.diff(path, build_onnx_model(LAYERS, w=W, v=V)).exit_code == 0
    (error,) = refkern.diff(tensors, build_onnx_model(LAYERS, w=W, v=V * np.float32(1.001))).errors
    assert get_node_names(error) == (["y"] if has_intermediates else ["a", "r", "y"])


def test_recorded_tensors_need_their_inputs():
    model = build_onnx_model(LAYERS, w=W, v=V)
    with pytest.raises(refkern.RefkernError, match="do not include the input 'x'"):
        refkern.diff({"logits": np.tanh(X @ W) @ V}, model)
    assert refkern.diff({"logits": np.tanh(X @ W) @ V}, model, X).exit_code == 0
