"""Build the benchmark models into a directory: `python benchmarks/build_models.py build/models`.

Keras MobileNetV2 and ResNet50 get seeded random weights. Their batch norms are calibrated, because
otherwise the activations die out and the int8 conversions compute nothing of interest.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from huggingface_hub import hf_hub_download

IMAGE = tf.TensorSpec((1, 224, 224, 3), tf.float32, name="image")
NETWORKS = {"mobilenet_v2": keras.applications.MobileNetV2, "resnet50": keras.applications.ResNet50}


def build_calibrated_model(network: str, images: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = NETWORKS[network](weights=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def build_network(network: str, directory: Path) -> None:
    images = np.random.default_rng(0).uniform(-1, 1, (9, *IMAGE.shape[1:])).astype(np.float32)
    model = build_calibrated_model(network, images[1:])
    model.save(directory / f"{network}.keras")
    np.save(directory / f"{network}.npy", images[:1])

    function = tf.function(lambda image: model(image, training=False), input_signature=[IMAGE])
    tf2onnx.convert.from_function(function, [IMAGE], opset=17, output_path=str(directory / f"{network}.onnx"))

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    (directory / f"{network}.tflite").write_bytes(converter.convert())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images[1:5])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (directory / f"{network}_int8.tflite").write_bytes(converter.convert())


def fetch_minilm(directory: Path) -> None:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), directory / "minilm.onnx")
    tokens = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    mask = np.ones_like(tokens)
    np.savez(directory / "minilm.npz", input_ids=tokens, attention_mask=mask, token_type_ids=0 * mask)


def copy_magika(directory: Path) -> None:
    shutil.copyfile(files("magika") / "models/standard_v3_3/model.onnx", directory / "magika.onnx")
    np.save(directory / "magika.npy", np.random.default_rng(0).integers(0, 257, (1, 2048), np.int32))


def build_smollm2(directory: Path) -> None:
    """As onnxruntime-genai exports it, in a directory of its own, with a prefill of 16 tokens as input."""
    options = "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", directory, "-p", "fp32", "-e", "cpu"
    options += "--extra_options", "hf_token=false"  # The model is public.
    with tempfile.TemporaryDirectory() as cache:
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options, "-c", cache], check=True)
    tokens = np.random.default_rng(0).integers(0, 49152, (1, 16))
    empty = np.zeros((1, 3, 0, 64), np.float32)
    past = {f"past_key_values.{layer}.{part}": empty for layer in range(30) for part in ("key", "value")}
    np.savez(directory / "model.npz", input_ids=tokens, attention_mask=np.ones_like(tokens), **past)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    fetch_minilm(target)
    copy_magika(target)
    build_smollm2(target / "smollm2")
    for name in NETWORKS:
        build_network(name, target)
