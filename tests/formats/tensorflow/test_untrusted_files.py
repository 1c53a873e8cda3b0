"""Untrusted Keras archives, SavedModels and graphs with side effects. Each could affect only the test's directory."""

import base64
import io
import json
import pickle
import re
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import refkern
from benchmarks.mutations import build_zip
from refkern.formats.tensorflow.side_effects import extract_safe_functions
from refkern.ir.graph import Graph, Node
from tests.support import FAILURES

KERNEL = "layers/dense/vars/0"
SAVED_MODEL = FAILURES / "where_as_mul" / "saved_model"


@pytest.fixture
def members(tmp_path):
    keras.Sequential([keras.Input([2]), keras.layers.Dense(3)]).save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def patch_layer(members, *, settings=None, **entry):
    config = json.loads(members["config.json"])
    config["config"]["layers"][1] |= entry
    config["config"]["layers"][1]["config"] |= settings or {}
    return build_zip(members | {"config.json": json.dumps(config).encode()})


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_foreign_module_is_not_imported(members, tmp_path, monkeypatch):
    (tmp_path / "foreign.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(refkern.RefkernError, match=r"uses 'foreign\.Dense'"):
        refkern.load(patch_layer(members, module="foreign"))
    assert not (tmp_path / "foreign.py.ran").exists()


@pytest.mark.parametrize(
    "function",
    [
        {"module": "keras.config", "class_name": "function", "config": "set_epsilon"},
        {"module": "keras", "class_name": "function", "config": "config.set_epsilon"},
        {"module": "keras.models", "class_name": "clone_model", "config": {}},
    ],
)
def test_non_arithmetic_keras_functions_are_refused(function, members):
    with pytest.raises(refkern.RefkernError, match=r"uses 'keras\."):
        refkern.load(patch_layer(members, settings={"activation": function}))
    assert keras.config.epsilon() == 1e-7


def test_a_lambda_is_refused_even_without_bytecode(tmp_path):
    keras.Sequential([keras.Input([2]), keras.layers.Lambda(keras.ops.relu)]).save(tmp_path / "model.keras")
    with pytest.raises(refkern.RefkernError, match="a Lambda layer"):
        refkern.load(tmp_path / "model.keras")


def test_a_layer_that_the_users_program_registered_is_loaded(tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    keras.Sequential([keras.Input([1]), Twice()]).save(tmp_path / "model.keras")
    with pytest.raises(refkern.RefkernError, match="Twice"):
        refkern.load(tmp_path / "model.keras")
    with keras.saving.custom_object_scope({"Twice": Twice}):
        assert [*refkern.load(tmp_path / "model.keras").run(np.float32([[3]])).values()] == [6]


def test_nothing_is_unpickled(members, tmp_path):
    np.savez(weights := io.BytesIO(), __root__=np.array(Touch(tmp_path / "ran"), object))
    other_members = {name: content for name, content in members.items() if name != "model.weights.h5"}
    module = base64.b64encode(pickle.dumps(Touch(tmp_path / "ran"))).decode()
    for content in (
        build_zip(other_members | {"model.weights.npz": weights.getvalue()}),
        build_zip(members | {"model.weights.h5": weights.getvalue()}),
        patch_layer(members, class_name="TorchModuleWrapper", config={"module": module}),
    ):
        with pytest.raises(refkern.RefkernError):
            refkern.load(content)
    assert not (tmp_path / "ran").exists()


def test_no_layer_reads_another_file(members, tmp_path):
    (tmp_path / "words").write_text("one\ntwo\n")
    for layer, config, reason in [
        ("StringLookup", {"vocabulary": str(tmp_path / "words")}, "vocabulary file outside"),
        ("TFSMLayer", {"filepath": str(SAVED_MODEL)}, "TFSMLayer"),
    ]:
        with pytest.raises(refkern.RefkernError, match=reason):
            refkern.load(patch_layer(members, class_name=layer, config=config))


@pytest.mark.parametrize("mechanism", ["link", "raw", "virtual"])
def test_no_weight_comes_from_another_file(mechanism, members, tmp_path):
    with h5py.File(private := str(tmp_path / "private.h5"), "w") as file:
        file["x"] = np.ones((2, 3), np.float32)
    with h5py.File(weights := io.BytesIO(members["model.weights.h5"]), "r+") as file:
        del file[KERNEL]
        if mechanism == "link":
            file[KERNEL] = h5py.ExternalLink(private, "x")
        elif mechanism == "raw":
            file.create_dataset(KERNEL, (2, 3), np.float32, external=[(private, 0, 24)])
        else:
            layout = h5py.VirtualLayout((2, 3), np.float32)
            layout[:] = h5py.VirtualSource(private, "x", (2, 3))
            file.create_virtual_dataset(KERNEL, layout)
    with pytest.raises(refkern.RefkernError, match="Not allowed"):
        refkern.load(build_zip(members | {"model.weights.h5": weights.getvalue()}))


def test_asset_path_cannot_escape_the_directory(members, tmp_path):
    traversal_path = f"assets/{'../' * 20}{tmp_path}/escaped"
    refkern.load(build_zip(members | {traversal_path: b"text"}))
    assert not (tmp_path / "escaped").exists()


def test_weights_larger_than_the_file_are_not_allocated(members):
    with pytest.raises(refkern.RefkernError, match="more weights than the file holds"):
        refkern.load(patch_layer(members, settings={"units": 2**40}))


def test_symlinked_variables_directory_is_refused(tmp_path):
    shutil.copy(SAVED_MODEL / "saved_model.pb", tmp_path)
    (tmp_path / "variables").symlink_to(SAVED_MODEL / "variables")
    with pytest.raises(refkern.RefkernError, match="outside the model's directory"):
        refkern.load(tmp_path)


def test_saved_model_is_detected_by_content(tmp_path):
    directory = shutil.copytree(SAVED_MODEL, tmp_path / "saved")
    expected = refkern.load(directory).run()
    file = (directory / "saved_model.pb").rename(directory / "SAVED_MODEL.PB")
    np.testing.assert_equal(refkern.load(directory).run(), expected)
    np.testing.assert_equal(refkern.load(file.rename(directory / "graph")).run(), expected)
    for other in "source.pb", "../nan_in_loop/bad.onnx":
        shutil.copy(original := SAVED_MODEL.parent / other, directory / "saved_model.pb")
        assert refkern.load(directory / "saved_model.pb").graph.outputs == refkern.load(original).graph.outputs


@pytest.mark.parametrize("op", ["WriteFile", "PrintV2"])
def test_tensorflow_is_not_given_a_graph_that_writes_a_file(op, tmp_path):
    def branch():
        if op == "WriteFile":
            tf.io.write_file(str(tmp_path / "written"), "text")
        else:
            tf.raw_ops.PrintV2(input="text", output_stream=f"file://{tmp_path}/written")
        return -x

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        tf.cond(x[0] > 0, branch, branch)
    with pytest.raises(refkern.RefkernError, match=f"{op}.*could access files"):
        refkern.check(graph.as_graph_def(), against="tensorflow")
    assert not (tmp_path / "written").exists()


def test_every_op_with_a_path_argument_is_refused():
    path_argument_pattern = re.compile(r"file_?(name|pattern)|_file$|path$|prefix|dir(ectory)?$|_ur[il]s?$|^address$")
    definitions = filter(None, map(op_def_registry.get, dir(tf.raw_ops)))
    ops = [
        op.name for op in definitions if any(path_argument_pattern.search(x.name) for x in [*op.input_arg, *op.attr])
    ]
    assert {"ReadFile", "SaveV2", "TFRecordDataset"} < set(ops)
    for op in ops:
        with pytest.raises(refkern.RefkernError, match="could access files"):
            extract_safe_functions(Graph("", [Node(0, op, "", (), ())], {}, (), ()), b"")
