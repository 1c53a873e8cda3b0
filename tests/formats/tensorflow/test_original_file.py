"""`check --against tensorflow` also runs the user's own file, unless an op in it could access other files."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import refkern
from refkern.formats.tensorflow import updates
from refkern.formats.tensorflow.original_file import build_driver_options
from refkern.runtimes.session import Session
from tests.formats.tensorflow.graphs import X, build_frozen_graph, raw, v1

INPUT = np.float32([1, 2, 3])


@pytest.fixture(scope="module")
def session():
    with Session("tensorflow") as session:
        yield session


def save_model(directory, side_effect=None, signature="serving_default"):
    """A model that returns x + 2 * x, the second term through a variable. `signature` runs `side_effect` too."""
    module = tf.Module()
    module.variable = tf.Variable([10.0, 20.0, 30.0])

    def trace(name):
        def serve(x):
            if side_effect and name == signature:
                side_effect()
            tf.cond(x[0] > 0, lambda: module.variable.assign(2 * x), lambda: x)
            return x + module.variable

        return tf.function(serve, [tf.TensorSpec([3], name="x")], autograph=False)

    tf.saved_model.save(module, directory, {name: trace(name) for name in {"serving_default", signature}})
    return directory


def save_v1_model(directory, build_main_op):
    with tf.Graph().as_default(), v1.Session() as session:
        x, variable = v1.placeholder(tf.float32, [3], "x"), v1.Variable(INPUT)
        session.run(variable.initializer)
        main_op = build_main_op(variable)
        v1.saved_model.simple_save(session, str(directory), {"x": x}, {"y": x + variable}, legacy_init_op=main_op)
    return directory


def get_finding_kinds(report):
    return [finding.kind for finding in report.findings]


def validate_file(path):
    build_driver_options(path, refkern.load(path).graph)


def test_correctly_read_files_have_no_finding(session, tmp_path):
    assert get_finding_kinds(refkern.check(save_model(tmp_path / "v2"), INPUT, against=session)) == []
    v1_model = save_v1_model(tmp_path / "v1", lambda variable: tf.no_op())
    assert get_finding_kinds(refkern.check(v1_model, INPUT, against=session)) == []
    report = refkern.check(build_frozen_graph("branches-v1"), [X, np.array(True)], against=session)
    assert get_finding_kinds(report) == []


def test_injected_freezing_fault_is_not_attributed_to_tensorflow(session, tmp_path, monkeypatch):
    monkeypatch.setattr(updates._Rewriter, "_rewrite_caller", lambda *arguments: None)  # Drops the update.
    report = refkern.check(save_model(tmp_path), INPUT, against=session)
    assert [(error.kind, error.attribution) for error in report.errors] == [("original-file-mismatch", "unknown")]
    assert "wrong" not in {row["verdict"] for row in report.ops}


def test_variable_that_the_init_op_overwrites_is_refused(tmp_path):
    path = save_v1_model(tmp_path, lambda variable: v1.assign(variable, -INPUT, name="overwrite").op)
    with pytest.raises(refkern.RefkernError, match="init op overwrites its saved value in 'overwrite'"):
        refkern.load(path).run(INPUT)


def test_unsafe_file_is_not_run_and_gets_a_note(session, tmp_path):
    path = save_model(tmp_path / "model", lambda: tf.io.write_file(str(tmp_path / "written"), "text"))
    (note,) = refkern.check(path, INPUT, against=session).findings
    assert (note.severity, note.kind) == ("note", "original-file-not-compared")
    assert "WriteFile" in note.message
    assert not (tmp_path / "written").exists()


def test_python_op_in_another_signature_is_refused(tmp_path):
    with pytest.raises(refkern.RefkernError, match="PyFunc"):
        validate_file(save_model(tmp_path, lambda: raw.PyFunc(input=[], token="unused", Tout=[]), "other"))


def test_checkpoint_op_outside_the_restore_graph_is_refused(tmp_path):
    def save(variable=None):
        return raw.SaveV2(prefix=str(tmp_path / "written"), tensor_names=["x"], shape_and_slices=[""], tensors=[1.0])

    for path in save_model(tmp_path / "signature", save), save_v1_model(tmp_path / "init", save):
        with pytest.raises(refkern.RefkernError, match="could access other files"):
            validate_file(path)


def test_restore_from_another_path_is_refused(tmp_path):
    file = save_model(tmp_path) / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    (restore,) = (node for function in functions for node in function.node_def if node.op == "RestoreV2")
    restore.input[0] = restore.input[1]
    file.write_bytes(saved.SerializeToString())
    with pytest.raises(refkern.RefkernError, match="RestoreV2"):
        validate_file(tmp_path)
