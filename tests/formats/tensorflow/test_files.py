"""Frozen graphs, SavedModels and Keras files: what is read from them, and what is refused."""

import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import refkern
from refkern.formats.tensorflow.messages import GraphDef
from refkern.formats.tensorflow.reader import read_node
from refkern.formats.tensorflow.tensors import read_array
from refkern.ir.subgraph import build_subgraph
from tests.formats.tensorflow.graphs import X, build_frozen_graph, control_flow_v1, v1
from tests.formats.tensorflow.runtime import assert_each_op_matches, run_tensorflow
from tests.support import ROOT

FAILURES = ROOT / "tests/failures"


@pytest.mark.parametrize(
    "value", [np.float16([1.5, 2]), np.complex64(1 + 2j), np.int8([-3]), np.array([b"a", b"\xff"], object), True, 2**40]
)
def test_constants_stored_as_lists(value):
    node = GraphDef().node.add()
    node.attr["value"].tensor.ParseFromString(tf.make_tensor_proto(value, shape=[3]).SerializeToString())
    expected = tf.make_ndarray(tf.make_tensor_proto(value, shape=[3])).tolist()
    actual = read_array(node.attr["value"].tensor).tolist()
    assert [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in actual] == expected


def test_nodes_keep_their_index_in_the_file():
    path = FAILURES / "bn_under_cond/bad.pb"
    file_nodes = v1.GraphDef.FromString(path.read_bytes()).node
    assert all(
        (file_nodes[node.index].name, file_nodes[node.index].op) == (node.name, node.op)
        for node in refkern.load(path).graph.nodes
    )


def test_single_node_can_be_read():
    node = read_node(
        next(
            n for n in v1.GraphDef.FromString(build_frozen_graph("scan-v1")).node if n.op == "Enter"
        ).SerializeToString()
    )
    assert (node.op, node.attributes["is_constant"]) == ("Enter", False)


def test_a_missing_node_loads_but_does_not_run():
    model = refkern.load(FAILURES / "missing_input/bad.pb")
    assert model.graph.outputs == ("logits:0", "train_attention:0")
    with pytest.raises(refkern.RefkernError, match="Nothing produces 'Add_2:0'"):
        model.run()


def test_a_cycle_loads_but_does_not_run():
    model = refkern.load(GraphDef(node=[{"name": a, "op": "Neg", "input": [b]} for a, b in ("ab", "ba")]))
    with pytest.raises(refkern.RefkernError, match="cycle"):
        model.run()


def test_a_placeholder_with_a_default_is_an_optional_input():
    with tf.Graph().as_default() as graph:
        tf.negative(v1.placeholder_with_default(2.0, [], "x"), "y")
    model = refkern.load(graph.as_graph_def())
    assert (model.run()["y:0"], model.run({"x": np.float32(5)})["y:0"]) == (-2, -5)


def test_unused_generated_and_resource_placeholders_are_not_inputs():
    with tf.Graph().as_default() as graph:
        tf.negative(v1.placeholder(tf.float32, [], "x"), "y")
        v1.placeholder(tf.float32, [], "unused_user_input")
        v1.placeholder(tf.resource, [], "handle")
        for dtype in tf.bool, tf.variant:
            v1.placeholder(dtype, [], "unused_control_flow_input")
    assert refkern.load(graph.as_graph_def()).graph.inputs == ("x:0", "unused_user_input:0")


def test_subgraph_inputs_keep_their_tensor_names():
    with tf.Graph().as_default() as graph:
        tf.subtract(*tf.split(v1.placeholder(tf.float32, [4, 3], "x"), 2), "y")
    model = refkern.load(graph.as_graph_def())
    subgraph, feed = build_subgraph(model.graph, model.graph.nodes[-1:], ["y:0"], model.run(X, keep_all=True))
    content = model.format.write(model.file, subgraph)
    assert list(feed) == ["split:0", "split:1"]
    for outputs in run_tensorflow(content, feed, ["y:0"]), refkern.load(content).run(feed):
        np.testing.assert_array_equal(outputs["y:0"], X[:2] - X[2:])


def test_outputs_are_preserved_in_a_round_trip():
    model = refkern.load(FAILURES / "where_as_mul/source.pb")
    exposed = replace(model.graph, outputs=tuple(model.graph.producers))
    assert refkern.load(model.format.write(model.file, exposed)).graph.outputs == exposed.outputs


class Module(tf.Module):
    def __init__(self):
        self.table, self.gain, self.calls = tf.Variable(X), tf.Variable(2.0), tf.Variable(0.0)

    @tf.function
    def row(self, i):
        return tf.gather(self.table, i) * tf.cond(i > 1, lambda: self.gain.read_value(), lambda: -self.gain)

    @tf.function(input_signature=[tf.TensorSpec([3], name="start"), tf.TensorSpec([], tf.int32, name="count")])
    def total(self, start, count):
        self.calls.assign_add(1.0)
        _, y = tf.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y + self.row(i)), (0, start))
        return {"sum": y, "second": self.row(tf.constant(1))}

    @tf.function(input_signature=[])
    def counted(self):
        self.calls.assign_add(1.0)
        return self.calls + 0


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, directory = Module(), tmp_path_factory.mktemp("saved")
    tf.saved_model.save(module, directory, {"counted": module.counted, "serving_default": module.total})
    return directory


@pytest.mark.parametrize("file", ["", "saved_model.pb"])
def test_saved_model_with_variables_inside_control_flow(saved, file):
    model = refkern.load(saved / file)
    outputs = model.run({"start": X[0], "count": np.int32(4)})
    np.testing.assert_array_equal(outputs["sum:0"], 2 * (X[2] + X[3] - X[0] - X[1]) + X[0])
    np.testing.assert_array_equal(outputs[model.graph.aliases["second"]], -2 * X[1])
    assert assert_each_op_matches(model.clone(), dict(zip(model.graph.inputs, [np.array(4, np.int32), X[0]])))


def test_freezing_keeps_an_update_that_is_read(saved):
    assert [*refkern.load(saved, signature="counted").run().values()] == [1]


@pytest.mark.parametrize("resource", [False, True])
def test_tensorflow_1_saved_model(tmp_path, resource):
    with control_flow_v1(), tf.Graph().as_default(), v1.Session() as session:
        x, w = v1.placeholder(tf.float32, [3], "x"), v1.Variable(X, use_resource=resource)
        y = tf.while_loop(lambda i, y: i < 4, lambda i, y: (i + 1, y + tf.gather(w, i)), (0, x))[1]
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"first": x}, {"result": y})
    model = refkern.load(tmp_path / "model")
    written = run_tensorflow(model.format.write(model.file, model.graph), {"x:0": X[0]}, model.graph.outputs)
    for outputs in model.run({"first": X[0]}), written:
        np.testing.assert_array_equal(outputs[model.graph.aliases["result"]], X.sum(0) + X[0])


def test_only_keras_files_need_tensorflow(saved, tmp_path):
    keras.Sequential([keras.Input([2]), keras.layers.ReLU()]).save(tmp_path / "model.keras")
    script = """
import sys
sys.modules["tensorflow"] = None
import refkern
for path in sys.argv[1:]:
    refkern.load(path).run()
    print("ran")
"""
    paths = [FAILURES / "nan_in_loop/source.pb", saved, tmp_path / "model.keras"]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.stdout.split() == ["ran", "ran"]
    assert 'pip install ".[tensorflow]"' in result.stderr


def test_keras_file_with_code_in_it_is_refused(tmp_path):
    keras.Sequential([keras.Input([2]), keras.layers.Lambda(lambda x: x + 1)]).save(tmp_path / "model.keras")
    with pytest.raises(refkern.RefkernError, match=r"safe mode.*Lambda.*model\.export"):
        refkern.load(tmp_path / "model.keras")
