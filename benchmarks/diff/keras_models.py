"""Tiny Keras architectures as SavedModels, converted by the TFLite converter and by tf2onnx."""

import contextlib
import io
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

from benchmarks.diff.cases import INPUT_FILE, Case
from benchmarks.diff.injection import write_cases
from benchmarks.diff.onnx_editor import OnnxEditor
from benchmarks.diff.tflite_editor import TfliteEditor

CALIBRATION_SAMPLE_COUNT = 8
SOURCE_DIRECTORY = "source"
TFLITE_PRECISIONS = ("float32", "float16", "dynamic", "int8", "int16x8")
# The LSTM becomes a WHILE loop, whose body the editor leaves alone. LiteRT refuses the transformer in int16x8.
EXCLUDED_CONVERSIONS = {("lstm", "int8"), ("lstm", "int16x8"), ("transformer", "int16x8")}


def add_conv_block(x: keras.KerasTensor, width: int, strides: int, activation: str | None) -> keras.KerasTensor:
    x = layers.Conv2D(width, 3, strides, "same", use_bias=False)(x)
    return layers.Activation(activation)(layers.BatchNormalization()(x))


def build_cnn() -> keras.Model:
    image = keras.Input((16, 16, 3), 1)
    x = add_conv_block(image, 16, 2, "relu6")
    y = layers.DepthwiseConv2D(3, padding="same", activation="hard_swish")(x)
    gate = layers.Conv2D(16, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    x = layers.MaxPooling2D()(x + add_conv_block(y * gate, 16, 1, None))
    x = layers.GlobalAveragePooling2D()(add_conv_block(x, 24, 1, "relu"))
    return keras.Model(image, layers.Softmax()(layers.Dense(10)(x)))


def build_detector() -> keras.Model:
    image = keras.Input((16, 16, 3), 1)
    fine = add_conv_block(image, 12, 2, "silu")
    coarse = layers.LeakyReLU(0.1)(add_conv_block(fine, 12, 2, None))
    merged = layers.Concatenate()([fine, layers.UpSampling2D(interpolation="bilinear")(coarse)])
    levels = [add_conv_block(merged, 12, 1, "relu"), coarse]
    boxes, logits = (
        layers.Concatenate(1)([layers.Reshape((-1, size))(layers.Conv2D(size, 1)(level)) for level in levels])
        for size in (4, 3)
    )
    return keras.Model(image, [boxes * 8 + 4, layers.Activation("sigmoid")(logits)])


def build_lstm() -> keras.Model:
    sequence = keras.Input((5, 16), 1)
    x = layers.LSTM(16, return_sequences=True)(layers.Dense(16, "relu")(sequence))
    return keras.Model(sequence, layers.Dense(8)(layers.Dense(16, "tanh")(layers.Flatten()(x))))


def build_transformer() -> keras.Model:
    approximate_gelu = partial(keras.activations.gelu, approximate=True)  # tf2onnx lacks the Erfc of the exact form.
    x = sequence = keras.Input((8, 32), 1)
    for _ in range(2):
        normalized = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 16)(normalized, normalized)
        x = x + layers.Dense(32)(layers.Dense(48, approximate_gelu)(layers.LayerNormalization()(x)))
    return keras.Model(sequence, layers.Dense(10)(x))


MODEL_BUILDERS = {"cnn": build_cnn, "detector": build_detector, "lstm": build_lstm, "transformer": build_transformer}


def convert_to_tflite(source: Path, precision: str, samples: np.ndarray) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    if precision != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if precision in ("int8", "int16x8"):
        converter.representative_dataset = lambda: ([sample] for sample in samples)
    if precision == "int16x8":
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
            tf.lite.OpsSet.TFLITE_BUILTINS,
        ]
    return converter.convert()


def build_cases(directory: Path, architecture: str, seed: int) -> list[Case]:
    keras.utils.set_random_seed(seed)
    model, generator = MODEL_BUILDERS[architecture](), np.random.default_rng(seed)
    for variable in model.weights:  # The initial zeros and ones would hide faults.
        if np.ptp(variable.numpy()) == 0:
            variable.assign(variable + generator.uniform(-0.3, 0.3, variable.shape).astype(np.float32))
    samples = generator.standard_normal((CALIBRATION_SAMPLE_COUNT, *model.input_shape), np.float32)
    np.save(directory / INPUT_FILE, x := samples[0])
    expected = [output.numpy() for output in keras.tree.flatten(model(x))]
    signature = [tf.TensorSpec(x.shape, name="x")]
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(source := directory / SOURCE_DIRECTORY, input_signature=signature)
    converted, _ = tf2onnx.convert.from_function(tf.function(lambda x: model(x)), signature, opset=18)
    cases = list(write_cases(directory, source.name, expected, "tf2onnx", OnnxEditor(converted, x)))
    for precision in TFLITE_PRECISIONS:
        if (architecture, precision) not in EXCLUDED_CONVERSIONS:
            editor = TfliteEditor(convert_to_tflite(source, precision, samples), x)
            cases += write_cases(directory, source.name, expected, f"tflite-{precision}", editor)
    return cases
