"""Text from a model cannot add a line to a report or an error message, and JSON keeps it unchanged."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

import refkern
from refkern.formats.onnx.builder import build_op_model
from refkern.formats.tflite import builder, flatbuffer
from refkern.formats.tflite.writer import write

SUFFIX = "\nFORGED\r\x1b[2J\u2028FORGED"
X = np.float32([-1, 2])


def build_model(op="Log", suffix=SUFFIX, domain="", operand="x", **attributes):
    """A NaN in a float output, and a string output. Every name ends in `suffix`."""
    text = helper.make_tensor("text" + suffix, TensorProto.STRING, [1], [("value" + suffix).encode()])
    nodes = [
        helper.make_node(op, [operand + suffix], ["y" + suffix], "node" + suffix, domain=domain, **attributes),
        helper.make_node("Identity", [text.name], ["label" + suffix], "copy" + suffix),
    ]
    x, y = (helper.make_tensor_value_info(name + suffix, TensorProto.FLOAT, ["size" + suffix]) for name in "xy")
    label = helper.make_tensor_value_info("label" + suffix, TensorProto.STRING, [1])
    graph = helper.make_graph(nodes, "graph" + suffix, [x], [y, label], [text])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


MODELS = {
    "names": build_model(),
    "long names": build_model(suffix=SUFFIX + "-" * 80 + SUFFIX),
    "op": build_model(op="Log" + SUFFIX),
    "domain": build_model(domain="domain" + SUFFIX),
    "missing tensor": build_model(operand="missing"),
    "attribute name": build_model(**{"axis" + SUFFIX: 1}),
    "attribute value": build_model(op="Gelu", approximate="tanh" + SUFFIX),
    "string operand": build_op_model("Cast", [np.array(["1" + SUFFIX], object)], to=TensorProto.FLOAT)[0],
    "tflite custom op": write(
        builder.build_op_model(
            "Custom" + SUFFIX, [builder.make_input(X)], [builder.make_output(np.float32)], domain="custom"
        )[0]
    ),
}
COMMANDS = {
    "run": lambda model: refkern.run(model),
    "run with wrong shape": lambda model: refkern.run(model, np.zeros((3, 3))),
    "run with wrong name": lambda model: refkern.run(model, {"other" + SUFFIX: X}),
    "show": lambda model: refkern.show(model),
    "show nodes": lambda model: refkern.show(model, nodes=True),
    "lint": lambda model: refkern.lint(model),
    "explain": lambda model: refkern.explain(model, op=0),
    "explain string": lambda model: refkern.explain(model, op=1),
    "check": lambda model: refkern.check(model, X, against={refkern.load(model).graph.outputs[0]: X}),
    "diff": lambda model: refkern.diff(build_model("Abs"), model),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("model", MODELS)
def test_model_text_starts_no_line(model, command):
    try:
        text = str(COMMANDS[command](MODELS[model]))
    except refkern.RefkernError as error:
        text = str(error)
    assert all(line.isprintable() and not line.lstrip().startswith("FORGED") for line in text.split("\n")), text


def test_json_and_files_keep_true_names(tmp_path):
    report = refkern.run(MODELS["names"], {"x" + SUFFIX: X}, output=tmp_path / "out.npz")
    data = json.loads(json.dumps(report.to_json()))
    assert [output["name"] for output in data["outputs"]] == ["y" + SUFFIX, "label" + SUFFIX]
    assert list(np.load(tmp_path / "out.npz")) == ["y" + SUFFIX, "label" + SUFFIX]
    assert data["findings"][0]["nodes"][0]["name"] == "node" + SUFFIX
    assert "op 0 Log 'node\\nFORGED\\r\\x1b[2J\\u2028FORGED'" in str(report)


def test_signature_name_starts_no_line():
    graph, _ = builder.build_op_model("NEG", [builder.make_input(X)], [builder.make_output(np.float32)])
    model = flatbuffer.decode(memoryview(write(graph)))
    ends = {"inputs": [{"name": "x" + SUFFIX, "tensor_index": 0}], "outputs": [{"name": "y", "tensor_index": 1}]}
    model["signature_defs"] = [{"signature_key": key + SUFFIX, **ends} for key in ("first", "second")]
    report = refkern.show(content := flatbuffer.encode(model, 1024))
    assert report.to_json()["signatures"] == ["first" + SUFFIX, "second" + SUFFIX]
    with pytest.raises(refkern.RefkernError, match="No signature") as error:
        refkern.show(content, signature="third")
    assert "\nFORGED" not in f"{report}{error.value}"


def test_runtime_receives_true_names():
    assert refkern.check(build_model("Abs"), X, against="onnxruntime").ops[0]["verdict"] == "exact"
