"""Build three tiny networks, each in four forms: `python benchmarks/build_tiny_models.py build/tiny`.

They are of the size that runs on a microcontroller, where an interpreter's overhead outweighs the arithmetic.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

CODES = {
    "int8": tf.lite.OpsSet.TFLITE_BUILTINS_INT8,
    "int16": tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
}


def build_networks() -> dict[str, list]:
    perceptron = [keras.Input((16,)), layers.Dense(32, "relu"), layers.Dense(16, "tanh"), layers.Dense(1, "sigmoid")]
    digits = [keras.Input((8, 8, 1)), layers.Conv2D(8, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]
    motion = [keras.Input((48, 3)), layers.Conv1D(8, 5, padding="same", activation="relu"), layers.AvgPool1D(2)]
    return {
        "perceptron": perceptron,
        "digits": [*digits, layers.Dense(16, "relu"), layers.Dense(10, "softmax")],
        "motion": [*motion, layers.SeparableConv1D(16, 3), layers.GlobalAvgPool1D(), layers.Dense(4, "softmax")],
    }


def build(name: str, model: keras.Model, directory: Path) -> None:
    spec = tf.TensorSpec((1, *model.input_shape[1:]), tf.float32, name="x")
    samples = np.random.default_rng(0).uniform(-1, 1, (16, *spec.shape)).astype(np.float32)
    np.save(directory / f"{name}.npy", samples[0])

    function = tf.function(lambda x: model(x, training=False), input_signature=[spec])
    tf2onnx.convert.from_function(function, [spec], opset=17, output_path=str(directory / f"{name}.onnx"))

    x = keras.Input(batch_shape=tuple(spec.shape))
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(x, model(x)))
    (directory / f"{name}.tflite").write_bytes(converter.convert())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample] for sample in samples)
    for quantized, ops in CODES.items():
        converter.target_spec.supported_ops = [ops]
        (directory / f"{name}_{quantized}.tflite").write_bytes(converter.convert())


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    for network, stack in build_networks().items():
        build(network, keras.Sequential(stack), target)
