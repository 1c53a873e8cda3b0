"""The models that `benchmarks/build_models.py` builds, tensor by tensor. REFKERN_MODELS names their directory."""

import os
from pathlib import Path

import numpy as np
import pytest

import refkern
from refkern.inputs.binding import bind_inputs
from tests.support.tflite_runtimes import start_litert_with_intermediates

MODEL_DIRECTORY = Path(os.environ.get("REFKERN_MODELS", "build/models"))
NETWORKS = ["mobilenet_v2", "resnet50"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("runtime", ["litert-ref", "litert-builtin", "litert"])
@pytest.mark.parametrize("network", NETWORKS)
def test_every_int8_tensor_is_equal_end_to_end(network, runtime):
    model = refkern.load(MODEL_DIRECTORY / f"{network}_int8.tflite")
    feed = bind_inputs(model.graph, MODEL_DIRECTORY / f"{network}.npy").values
    expected = model.run(feed, like=runtime, keep_all=True)
    for name, actual in start_litert_with_intermediates(model, runtime)(feed).items():
        np.testing.assert_array_equal(expected[name], actual, err_msg=name)


@pytest.mark.parametrize(
    ("suffix", "runtime"), [(".tflite", "litert-ref"), (".tflite", "litert"), (".onnx", "onnxruntime")]
)
@pytest.mark.parametrize("network", NETWORKS)
def test_every_float_tensor_is_within_its_bound(network, suffix, runtime):
    report = refkern.check(MODEL_DIRECTORY / f"{network}{suffix}", MODEL_DIRECTORY / f"{network}.npy", against=runtime)
    assert not report.findings
    assert {op["verdict"] for op in report.ops} <= {"exact", "rounding"}
