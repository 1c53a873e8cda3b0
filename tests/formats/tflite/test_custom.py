"""Custom ops: plugins, Flex ops, and alternative valid results."""

import json
import subprocess
import sys

import numpy as np
import pytest
from flatbuffers import flexbuffers

import refkern
from refkern.execution.executor import NodeExecutor
from refkern.formats.tensorflow.messages import NodeDef
from refkern.formats.tflite.builder import build_op_model, make_constant, make_input, make_output
from refkern.formats.tflite.format import FORMAT
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Node
from refkern.ir.traits import OpCategory
from tests.formats.tflite.cases import custom_detection, custom_mediapipe
from tests.support.tflite_cases import build_case_model

PLUGIN = """
import refkern

@refkern.custom_op("Scale")
def outdated(x):
    return x

@refkern.custom_op("Scale")
def scale(x, *, gain):
    return gain * x, x.sum()
"""


def test_plugin_implements_a_custom_op(tmp_path):
    options = bytes(flexbuffers.Dumps({"gain": 2.5}))
    graph, feed = build_op_model(
        "Scale",
        [make_input(np.float32([2, -4]))],
        [make_output(np.float32)] * 2,
        domain="custom",
        custom_options=options,
    )
    with pytest.raises(refkern.RefkernError, match=r"op 0 Scale.*custom op is not implemented"):
        refkern.load(write(graph)).run(feed)
    (tmp_path / "model.tflite").write_bytes(write(graph))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    np.savez(tmp_path / "in.npz", **feed)
    arguments = [
        tmp_path / "model.tflite",
        tmp_path / "in.npz",
        "-o",
        tmp_path / "out.npz",
        "--plugin",
        tmp_path / "plugin.py",
    ]
    process = subprocess.run(
        [sys.executable, "-m", "refkern", "run", "--json", *arguments], capture_output=True, check=True
    )
    assert not [finding for finding in json.loads(process.stdout)["findings"] if finding["severity"] != "note"]
    np.testing.assert_equal(dict(np.load(tmp_path / "out.npz")), {"y0": np.float32([5, -10]), "y1": np.float32(-2)})


def run_flex_op(op, operands, **integers):
    node = NodeDef(name="n", op=op, input=[f"in{i}" for i in range(len(operands))])
    for name, value in integers.items():
        node.attr[name].i = value
    options = bytes(flexbuffers.Dumps([op, node.SerializeToString().decode()]))
    graph, feed = build_op_model(
        f"Flex{op}", operands, [make_output(np.float32)], domain="custom", custom_options=options
    )
    return refkern.load(write(graph)).run(feed)["y0"]


def test_flex_op_runs_the_tensorflow_adapter():
    assert run_flex_op("AddV2", [make_input(np.float32([1, 2])), make_constant(0.5)]).tolist() == [1.5, 2.5]
    assert run_flex_op("Pack", [make_input(np.float32([1, 2])), make_constant([3.0, 4.0])], axis=1).tolist() == [
        [1, 3],
        [2, 4],
    ]
    with pytest.raises(refkern.RefkernError, match=r"op 0 FlexNoSuchOp.*not implemented"):
        run_flex_op("NoSuchOp", [make_input(np.float32([1]))])


def run_with_tie_predicate(case):
    """The outputs for a case, and a predicate for whether other outputs are valid too."""
    content, feed = build_case_model(case)
    model = refkern.load(content)
    executor = NodeExecutor(node := model.graph.nodes[0], model.graph, model.get_context())
    operands = [(model.graph.constants | feed)[name] for name in node.inputs]
    return executor(operands), lambda *outputs: executor.adapter.tie(
        executor, list(outputs), *operands, **node.attributes
    )


@pytest.mark.parametrize(("op", "category"), [("FlexAddV2", OpCategory.ADD), ("FlexSum", OpCategory.SUM)])
def test_flex_op_has_the_category_of_the_tensorflow_op(op, category):
    assert FORMAT.get_traits(Node(0, op, "y", ("a", "b"), ("y",), domain="custom")).category is category


def test_detections_may_differ_in_rounding_and_in_unused_slots():
    (boxes, classes, scores, count), is_valid = run_with_tie_predicate(
        custom_detection.make_detection_case(custom_detection.FLOATS, max_detections=99)
    )
    classes[0, int(count[0]) :] = 77
    assert is_valid(np.nextafter(boxes, 9), classes, scores, count)
    assert not is_valid(boxes * np.float32(1.001), classes, scores, count)
    assert not is_valid(boxes, (classes + 1) % 4, scores, count)
    assert not is_valid(boxes, classes, scores, count - 1)


def test_argmax_pooling_may_select_any_maximum():
    (values, _), is_valid = run_with_tie_predicate(next(case for case in custom_mediapipe.CASES if "Argmax" in case.op))
    assert is_valid(values, custom_mediapipe.make_image([[2.1, 2.1]]))
    assert is_valid(values, np.uint32([2, 1]).view(np.float32).reshape(values.shape))
    assert not is_valid(values, custom_mediapipe.make_image([[0.1, 2.1]]))
