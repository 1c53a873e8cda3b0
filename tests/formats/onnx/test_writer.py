"""A written model keeps the types, values and optional inputs of the one that was read."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import refkern
from refkern.model import apply_input_overrides
from tests.support.models import build_onnx_model

NARROW_TYPES = ["bfloat16", "int4", "uint4", "int2", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"]
ARRAYS = [*(np.array([1, 0, 1]).astype(getattr(ml_dtypes, name)) for name in NARROW_TYPES)]
ARRAYS += [np.array(["a", "", "é\n"], object)]
X, GAIN = np.float32([1, 2]), np.float32([-5, -7])


@pytest.mark.parametrize("index", [slice(None), slice(0), (0, ...)], ids=["vector", "empty", "scalar"])
@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: array.dtype.name)
def test_inputs_initializers_and_attributes_keep_their_type(array, index):
    array = array[index]
    tensor = numpy_helper.from_array(array, "stored")
    x, *outputs = (helper.make_tensor_value_info(name, tensor.data_type, array.shape) for name in "xabc")
    nodes = [
        helper.make_node("Identity", ["x"], ["a"]),
        helper.make_node("Identity", ["stored"], ["b"]),
        helper.make_node("Constant", [], ["c"], value=tensor),
    ]
    graph = helper.make_graph(nodes, "types", [x], outputs, [tensor])
    model = refkern.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)]))
    written = onnx.load_from_string(model.format.write(model.file, model.graph))
    onnx.checker.check_model(written, full_check=True)
    assert [*written.graph.input, *written.graph.output] == [x, *outputs]
    for proto in written.graph.initializer[0], written.graph.node[2].attribute[0].t:
        actual = numpy_helper.to_array(proto)
        assert (actual.dtype, actual.tolist()) == (array.dtype, array.tolist())


def build_model_with_optional_input():
    text = "(float[2] x, float[2] gain) => (float[2] y) { g = Neg(gain)  p = Mul(x, g)  y = Relu(p) }"
    return build_onnx_model(text, gain=[-1, -3])


def test_written_initializer_can_still_be_overridden():
    model = build_model_with_optional_input()
    session = onnxruntime.InferenceSession(model.format.write(model.file, model.graph))
    assert session.run(None, {"x": X})[0].tolist() == [1, 6]
    assert session.run(None, {"x": X, "gain": GAIN})[0].tolist() == [5, 14]


def test_overridden_initializer_becomes_a_required_input():
    model = build_model_with_optional_input()
    overridden = apply_input_overrides(model, ["x", "gain"])
    assert [tensor.name for tensor in overridden.graph.required_inputs] == ["x", "gain"]
    assert model.run({"x": X})["y"].tolist() == [1, 6]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_check_uses_the_overriding_value(runtime):
    report = refkern.check(build_model_with_optional_input(), {"x": X, "gain": GAIN}, against=runtime)
    assert not report.findings
    assert [op["verdict"] for op in report.ops] == ["exact"] * 3


def test_capture_is_checked_against_the_overriding_value():
    model, feed = build_model_with_optional_input(), {"x": X, "gain": GAIN}
    assert not refkern.check(model, feed, against={"y": np.float32([5, 14])}).errors
    assert refkern.check(model, feed, against={"y": np.float32([1, 6])}).errors


@pytest.mark.parametrize(("op", "expected"), [(0, [5, 7]), (1, [5, 14])])
def test_extract_uses_the_overriding_value(tmp_path, op, expected):
    refkern.extract(build_model_with_optional_input(), {"x": X, "gain": GAIN}, op=op, output=tmp_path)
    assert [array.tolist() for array in np.load(tmp_path / "expected.npz").values()] == [expected]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, dict(np.load(tmp_path / "input.npz")))[0].tolist() == expected


def test_explain_uses_the_overriding_value():
    report = refkern.explain(build_model_with_optional_input(), {"x": X, "gain": GAIN}, op=1, at=[1])
    assert "14" in str(report)
