"""Public models against LiteRT and TFLite Micro, tensor by tensor."""

from dataclasses import replace

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.writer import write
from refkern.runtimes.allowances import get_allowances
from tests.support import SHARED, DataGenerator, assert_model_matches, needs_shared
from tests.support.tflite_runtimes import RESOLVERS, run_on_runtime, start_litert, start_litert_with_intermediates

pytestmark = needs_shared
MODEL_DIRECTORY = SHARED / "models" / "tflite"
MODELS = sorted(path.stem for path in MODEL_DIRECTORY.glob("*.tflite"))
QUANTIZED = [name for name in MODELS if name.endswith(("int8", "int16x8"))]
NEED_MEDIAPIPE = ["hair_segmentation_float", "selfie_segmentation_fp16"]  # Only XNNPACK has their custom ops.
TFLM_MODELS = [
    "ds_cnn_small_int16x8",
    "keyword_svdf_int8",
    "micro_speech_int8",
    "mlperf_resnet8_int8",
    "mnist_lstm_int8",
]
TFLM_MODELS += ["person_detect_int8"]
REJECTED_BY_RUNTIME = {(name, "litert-ref") for name in ("qwen_fc_blockwise_int4", *NEED_MEDIAPIPE)}


def load_model(name):
    model, stored = refkern.load(MODEL_DIRECTORY / f"{name}.tflite"), np.load(MODEL_DIRECTORY / f"{name}.npz")
    inputs = model.graph.inputs
    return model, {key: stored[key if len(inputs) > 1 else stored.files[0]] for key in inputs}


def generate_feeds(feed):
    """The stored input, uniform noise over the same range, and a low-contrast blend."""
    data = DataGenerator()
    noise = {name: data.between(x.min(), x.max(), *x.shape, dtype=x.dtype) for name, x in feed.items()}
    low_contrast = {name: (x / 4 + noise[name] / 16 + x.mean() / 2).astype(x.dtype) for name, x in feed.items()}
    return [feed, noise, low_contrast]


@pytest.mark.parametrize(
    ("name", "runtime"),
    [(n, e) for n in MODELS for e in ("litert-ref", "litert") if (n, e) not in REJECTED_BY_RUNTIME],
)
def test_every_node_matches_litert(name, runtime):
    model, feed = load_model(name)
    if name == "hair_segmentation_float":  # XNNPACK breaks argmax ties differently, which only `check` accepts.
        refkern.check(model, feed, against=runtime).raise_for_errors()
    else:
        actual = start_litert_with_intermediates(model, runtime)(feed)
        assert assert_model_matches(model, feed, actual, like=runtime, allowances=get_allowances(runtime))


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize("name", QUANTIZED)
def test_integer_tensors_are_equal_end_to_end(name, runtime):
    """No intermediate tensor is replaced by LiteRT's, and state persists between inputs."""
    model, first = load_model(name)
    run = start_litert_with_intermediates(model, runtime)
    is_stateful = any(t.is_variable or t.dtype is None for t in model.graph.tensors.values())
    for feed in generate_feeds(first) * (4 if is_stateful else 1):
        expected = model.run(feed, like=runtime, keep_all=True)
        for tensor, actual in run(feed).items():
            if actual.dtype.kind in "iu":
                np.testing.assert_array_equal(expected[tensor], actual, err_msg=str(model.graph.producers[tensor]))


@pytest.mark.parametrize("name", QUANTIZED)
def test_outputs_are_equal_when_xnnpack_is_free_to_fuse(name):
    model, feed = load_model(name)
    actual = start_litert("litert", write(model.graph))(list(feed.values()))
    for expected, runtime_output in zip(model.run(feed, like="litert").values(), actual, strict=True):
        if "ssd" not in name:  # Its boxes are decoded in float arithmetic, which the first test bounds.
            np.testing.assert_array_equal(expected, runtime_output)


@pytest.mark.parametrize("name", TFLM_MODELS)
def test_integer_tensors_equal_those_of_tflite_micro(name):
    model, feed = load_model(name)
    expected = model.run(feed, like="tflm", keep_all=True)
    # TFLite Micro plans its memory from the shapes in the file.
    produced = {key: replace(model.graph.get_tensor(key), shape=expected[key].shape) for key in model.graph.producers}
    content = write(replace(model.graph, outputs=tuple(produced), tensors=model.graph.tensors | produced))
    for key, actual in zip(produced, run_on_runtime("tflm", content, list(feed.values())), strict=True):
        np.testing.assert_array_equal(expected[key], actual, err_msg=str(model.graph.producers[key]))
