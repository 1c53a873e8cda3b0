"""Keras models, saved and exported: the frozen graph is equivalent to the model, and each op matches TensorFlow's."""

import keras
import numpy as np
import pytest
from keras import applications

import refkern
from refkern.inputs.generation import generate_inputs
from tests.formats.tensorflow.runtime import run_tensorflow
from tests.support.keras_models import build_attention_model, build_convolutional_model, build_recurrent_model


def assert_equivalent(original, path):
    """On one runtime, only the order of additions differs between the model and its frozen graph."""
    model = refkern.load(path)
    feed = generate_inputs(model.graph)
    captured = run_tensorflow(model.format.write(model.file, model.graph), feed, model.graph.producers)
    report = refkern.check(model, feed, against=captured).to_json()
    assert {row["verdict"] for row in report["ops"]} - {"unchecked"} == {"exact", "rounding"}
    named_inputs = {key: feed[name] for key, name in model.graph.aliases.items() if name in feed}
    expected = keras.tree.flatten(
        original(named_inputs if len(named_inputs) > 1 else next(iter(named_inputs.values())))
    )
    for name, keras_output in zip(model.graph.outputs, expected, strict=True):
        assert np.abs(captured[name] - keras_output).max() <= np.finfo(np.float16).eps * np.abs(keras_output).max()


@pytest.mark.parametrize("build", [build_convolutional_model, build_recurrent_model, build_attention_model])
def test_saved_and_exported(build, tmp_path):
    keras.utils.set_random_seed(0)
    original = build()
    original.save(tmp_path / "model.keras")
    assert_equivalent(original, (tmp_path / "model.keras").rename(tmp_path / "model.bin"))
    original.export(tmp_path / "exported", verbose=False)
    assert_equivalent(original, tmp_path / "exported")


@pytest.mark.slow
@pytest.mark.parametrize("build", [applications.MobileNetV2, applications.ResNet50, applications.EfficientNetB0])
def test_full_size(build, tmp_path):
    keras.utils.set_random_seed(0)
    original = build(weights=None)
    original.save(tmp_path / "model.keras")
    assert_equivalent(original, tmp_path / "model.keras")
