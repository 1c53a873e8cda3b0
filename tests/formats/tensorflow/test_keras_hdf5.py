"""HDF5 files of Keras 2 and 3, and untrusted ones. A payload could only create a marker file."""

import base64
import io
import json
import marshal

import h5py
import keras
import numpy as np
import pytest

import refkern

KERNEL = "model_weights/layer/w0"
WEIGHTS = [np.float32([[1, 2], [3, -4]]), np.float32([0.5, 0])]


def build_keras2_file(class_name="Dense", weights=WEIGHTS, shape=(2,), version="2.4.0", entry=None, **settings):
    """A Sequential model of one layer, which declares the input as old versions of Keras do."""
    config = {"name": "layer", "dtype": "float32", "batch_input_shape": [None, *shape]}
    config |= ({"units": 2} if class_name == "Dense" else {}) | settings
    layers = [{"class_name": class_name, "config": config} | (entry or {})]
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": {"name": "m", "layers": layers}})
        file.attrs.update(keras_version=np.bytes_(version), backend=np.bytes_("tensorflow"))
        file.create_group("model_weights").attrs["layer_names"] = np.array([b"layer"])
        group = file.create_group("model_weights/layer")
        group.update({f"w{index}": w for index, w in enumerate(weights)})
        group.attrs["weight_names"] = np.array(list(group), "S")
    return content.getvalue()


def run_model(content, x):
    (y,) = refkern.load(content).run(np.float32(x)).values()
    return y


def test_keras3_file_gives_the_saved_models_outputs(tmp_path):
    x = keras.Input([4, 4, 2])
    y = keras.layers.BatchNormalization()(keras.layers.Conv2D(2, 1, activation="hard_sigmoid")(x))
    model = keras.Model(x, keras.layers.Normalization(axis=1, mean=[1, 2, 3, 4], variance=[1, 2, 3, 4])(y))
    model.save(path := tmp_path / "model.hdf5")
    sample = np.random.default_rng(0).standard_normal((1, 4, 4, 2), np.float32)
    np.testing.assert_allclose(run_model(path, sample), model(sample), atol=1e-5)


def test_keras2_hard_sigmoid_keeps_its_slope():
    """x @ kernel + bias is [1.5, 2], and Keras 2 computes 0.2 * x + 0.5."""
    np.testing.assert_allclose(run_model(build_keras2_file(activation="hard_sigmoid"), [[1, 0]]), [[0.8, 0.9]], 1e-6)


def test_keras2_arguments_without_effect_are_ignored():
    settings = {"kernel_size": [1, 1], "use_bias": False, "kernel_initializer": "glorot_uniform", "groups": 1}
    content = build_keras2_file("DepthwiseConv2D", [np.full((1, 1, 1, 1), 3, np.float32)], (1, 1, 1), **settings)
    assert run_model(content, [[[[2]]]]).item() == 6
    weights = [np.float32([[2]]), np.float32([[10]])]
    settings = {"units": 1, "use_bias": False, "activation": "linear"}
    assert run_model(build_keras2_file("SimpleRNN", weights, (2, 1), time_major=False, **settings), [[[1], [3]]]) == 26
    with pytest.raises(refkern.RefkernError, match="time_major"):
        refkern.load(build_keras2_file("SimpleRNN", weights, (2, 1), time_major=True, **settings))


def test_keras2_wrapped_layer_is_found_without_a_module_and_keeps_its_activation():
    """Both directions compute 0.2 * (2 * x) + 0.5 for the one time step."""
    settings = {"name": "rnn", "units": 1, "use_bias": False, "activation": "hard_sigmoid", "time_major": False}
    weights = [np.float32([[2]]), np.float32([[0]])] * 2
    content = build_keras2_file("Bidirectional", weights, (1, 1), layer={"class_name": "SimpleRNN", "config": settings})
    np.testing.assert_allclose(run_model(content, [[[1]]]), [[0.9, 0.9]], 1e-6)


@pytest.mark.parametrize("nested_class", ["Functional", "Sequential"])
def test_keras2_nested_model_that_is_called_twice(nested_class):
    """With f(x) = x @ kernel + bias, f([1, 0]) is [1.5, 2] and f(f([1, 0])) is [8, -5]."""

    def build_entry(class_name, name, *calls, **config):
        return {"class_name": class_name, "name": name, "config": {"name": name, **config}, "inbound_nodes": calls}

    def build_graph(layers, *outputs):
        inputs = [build_entry("InputLayer", "x", batch_input_shape=[None, 2])]
        return {"layers": inputs + layers, "input_layers": [["x", 0, 0]], "output_layers": outputs}

    inner = build_graph([build_entry("Dense", "dense", [["x", 0, 0, {}]], units=2)], ["dense", 0, 0])
    nested = build_entry(nested_class, "layer", [["x", 0, 0, {}]], [["layer", 1, 0, {"training": False}]], **inner)
    difference = build_entry("Subtract", "difference", [["layer", 2, 0, {}], ["layer", 1, 0, {}]])
    outer = build_entry("Functional", "m", **build_graph([nested, difference], ["difference", 0, 0], ["layer", 2, 0]))
    with h5py.File(content := io.BytesIO(build_keras2_file()), "r+") as file:
        file.attrs["model_config"] = json.dumps(outer)
    outputs = refkern.load(content.getvalue()).run(np.float32([[1, 0]]))
    assert [y.tolist() for y in outputs.values()] == [[[6.5, -7]], [[8, -5]]]


def test_files_that_keras3_would_misread_are_refused():
    with pytest.raises(refkern.RefkernError, match=r"Softmax layer with axis \[1, 2\]"):
        refkern.load(build_keras2_file("Softmax", [], (2, 2), axis=[1, 2]))
    with pytest.raises(refkern.RefkernError, match=r"from Keras '1\.2\.2'"):
        refkern.load(build_keras2_file(version="1.2.2"))


def test_weights_file_is_identified(tmp_path):
    keras.Sequential([keras.Input([2]), keras.layers.Dense(3)]).save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(refkern.RefkernError, match="only weights"):
        refkern.load(path)


def test_configuration_runs_no_code_and_reads_no_file(tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "foreign.py").write_text(f"open({str(marker)!r}, 'w').close()")
    (tmp_path / "words").write_text("one\ntwo\n")
    monkeypatch.syspath_prepend(tmp_path)
    code = compile(f"open({str(marker)!r}, 'w').close()", "payload", "eval")
    bytecode = base64.b64encode(marshal.dumps(code)).decode()
    function = {"class_name": "__lambda__", "config": {"value": [bytecode, None, None]}}
    lambda_layer = {"class_name": "Lambda", "config": {"function": [bytecode, None, None], "function_type": "lambda"}}
    for content, message in [
        (build_keras2_file("Lambda", [], **lambda_layer["config"]), "a Lambda layer"),
        (build_keras2_file("TimeDistributed", [], layer=lambda_layer), "a Lambda layer"),
        (build_keras2_file(activation=function), "a __lambda__ layer"),
        (build_keras2_file(entry={"module": "foreign"}), r"uses 'foreign\.Dense'"),
        (build_keras2_file("deserialize", []), "uses 'deserialize'"),
        (build_keras2_file("StringLookup", [], vocabulary=str(tmp_path / "words")), "vocabulary file outside"),
        (build_keras2_file(units=10**6), "more weights than the file holds"),
    ]:
        with pytest.raises(refkern.RefkernError, match=message):
            refkern.load(content)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("mechanism", "message"),
    [
        ("link", "external or soft link"),
        ("raw", "stored outside"),
        ("virtual", "stored outside"),
        ("oversized", "bytes of weights"),
        ("repeated", "bytes of weights"),
        ("filter", "has a filter"),
    ],
)
def test_weights_come_only_from_the_files_own_bytes(mechanism, message, tmp_path):
    with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
        file["x"] = WEIGHTS[0]
    with h5py.File(content := io.BytesIO(build_keras2_file()), "r+") as file:
        del file[KERNEL]
        if mechanism == "link":
            file[KERNEL] = h5py.ExternalLink(other, "x")
        elif mechanism == "raw":
            file.create_dataset(KERNEL, (2, 2), np.float32, external=[(other, 0, 16)])
        elif mechanism == "virtual":
            layout = h5py.VirtualLayout((2, 2), np.float32)
            layout[:] = h5py.VirtualSource(other, "x", (2, 2))
            file.create_virtual_dataset(KERNEL, layout)
        elif mechanism == "oversized":
            file.create_dataset(KERNEL, (2000, 2000), np.float32)
        elif mechanism == "repeated":
            file[KERNEL] = np.ones((100, 100), np.float32)
            file["model_weights/layer"].attrs["weight_names"] = np.array([b"w0", b"./w0"] * 50)
        else:
            file.create_dataset(KERNEL, data=WEIGHTS[0], compression="gzip")
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(content.getvalue())
