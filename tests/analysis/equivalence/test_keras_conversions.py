"""Full-size Keras models against their real conversions."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import refkern
from refkern.ir.traits import WEIGHTED
from tests.support import ROOT
from tests.support.models import replace_weights

pytestmark = pytest.mark.slow


def build_attention(directory):
    import keras
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    layers, spec = keras.layers, [tf.TensorSpec((1, 12, 32), name="x")]
    x = tokens = keras.Input((12, 32), batch_size=1)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, activation="silu")(x)))
    model = keras.Model(tokens, layers.Dense(5, activation="softmax")(layers.GlobalAveragePooling1D()(x)))
    model.save(directory / "attention.keras")
    function = tf.function(lambda x: model(x, training=False), input_signature=spec)
    tf2onnx.convert.from_function(function, spec, opset=17, output_path=str(directory / "attention.onnx"))
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    (directory / "attention.tflite").write_bytes(converter.convert())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    samples = np.random.default_rng(1).standard_normal((20, 1, 1, 12, 32), np.float32)
    converter.representative_dataset = lambda: map(list, samples)
    (directory / "attention_int8.tflite").write_bytes(converter.convert())


@pytest.fixture(scope="module", params=["attention", "mobilenet_v2", "resnet50"])
def network(request, tmp_path_factory):
    """The Keras model, and the path of its conversions without their endings."""
    pytest.importorskip("tensorflow")
    name, directory = request.param, Path(os.environ.get("REFKERN_MODELS", "."))
    if not (directory / f"{name}.keras").exists():
        pytest.importorskip("tf2onnx")
        directory = tmp_path_factory.mktemp(name)
        if name == "attention":
            build_attention(directory)
        else:
            runpy.run_path(str(ROOT / "benchmarks/build_models.py"))["build_network"](name, directory)
    return refkern.load(directory / f"{name}.keras"), directory / name


@pytest.mark.parametrize("ending", [".tflite", ".onnx", "_int8.tflite"])
def test_real_conversions_agree_and_a_injected_fault_is_found(network, ending):
    source, converted = network[0], refkern.load(f"{network[1]}{ending}")
    report = refkern.diff(source, converted)
    assert not report.errors
    assert report.get_json_fields()["aligned"]["share"] >= 0.9
    constants = converted.graph.constants
    layers = [node for node in converted.graph.nodes if node.category in WEIGHTED and node.inputs[1] in constants]
    for node in layers[0], layers[len(layers) // 2], layers[-1]:
        broken = replace_weights(converted, node.inputs[1], lambda w: np.roll(w, 1))
        assert refkern.diff(source, broken).errors[0].nodes[0].index == node.index
