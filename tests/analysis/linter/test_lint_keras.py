"""`lint` on SavedModels as Keras 3 exports them."""

import keras
import pytest
import tensorflow as tf

import refkern
from tests.support.models import get_kinds


def export_model(directory, shape, layers, *, training=False):
    model = keras.Sequential([keras.Input(batch_shape=shape), *layers])
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", lambda x: model(x, training=training), [tf.TensorSpec(shape)])
    archive.write_out(str(directory), verbose=False)
    return directory


@pytest.mark.parametrize("training", [True, False])
def test_only_training_mode_batch_norm_is_reported(tmp_path, training):
    layers = [
        keras.layers.Conv2D(4, 1),
        keras.layers.BatchNormalization(name="first"),
        keras.layers.LayerNormalization(),
        keras.layers.GroupNormalization(2),
        keras.layers.GroupNormalization(-1),
        keras.layers.Flatten(),
        keras.layers.BatchNormalization(name="second"),
    ]
    report = refkern.lint(export_model(tmp_path, (None, 3, 3, 2), layers, training=training))
    assert get_kinds(report) == [("warning", "batch-statistics")] * training
    layer_names = [node.name.split("/")[1].split("_")[0] for finding in report.findings for node in finding.nodes]
    assert layer_names == ["first", "second"] * training


@pytest.mark.parametrize(("shape", "is_rejected"), [((None, 3, 2), True), ((1, 3, 2), False), ((1, None, 2), False)])
def test_dynamic_batch_rnn_gets_a_hint(tmp_path, shape, is_rejected):
    report = refkern.lint(export_model(tmp_path, shape, [keras.layers.LSTM(2)]))
    assert get_kinds(report) == [("warning", "dynamic-batch-rnn")] * is_rejected
    assert ("static batch size" in str(report)) == is_rejected


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(None, 3, 2), (1, 3, 2), (1, None, 2)])
def test_hint_predicts_the_converter(tmp_path, shape):
    report = refkern.lint(export_model(tmp_path, shape, [keras.layers.GRU(2, return_sequences=True)]))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    if report.findings:
        with pytest.raises(Exception, match="TensorListReserve"):
            converter.convert()
    else:
        assert converter.convert()
