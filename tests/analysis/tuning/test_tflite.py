"""`tune` on a TFLite model. The TFLite converter, ai-edge-quantizer and LiteRT give the expected errors."""

import subprocess

import numpy as np
import pytest

import refkern
from benchmarks.tune.small_models import append_yolo_scores, build_yolo_head
from benchmarks.tune.tools import compute_error, run_litert, run_snippet
from tests.conftest import create_environment
from tests.support.models import get_kinds

TARGET = 0.01


class YoloCase:
    def __init__(self):
        self.build_converter, self.samples = build_yolo_head()
        self.source = self.build_converter(is_quantized=False).convert()
        self.quantized = self.build_converter(is_quantized=True).convert()
        self.inputs = [sample["image"] for sample in self.samples]
        self.report = refkern.tune(self.source, samples=self.inputs, quantized=self.quantized, max_output_error=TARGET)
        self.result = self.report.to_json()

    def measure_error(self, model):
        return compute_error(*(append_yolo_scores(run_litert(x, self.samples)) for x in (model, self.source)))


@pytest.fixture(scope="module")
def yolo():
    return YoloCase()


def test_converter_snippet_meets_target(yolo):
    code, converter = yolo.result["snippets"]["denylisted_nodes"], yolo.build_converter(is_quantized=True)
    measured = yolo.measure_error(run_snippet(code, converter=converter)["tuned_model"])
    assert get_kinds(yolo.report) == []
    assert yolo.result["error_before"] == pytest.approx(yolo.measure_error(yolo.quantized), rel=0.05)
    assert yolo.result["error_before"] > 0.1 and measured <= TARGET
    assert measured == pytest.approx(yolo.result["predicted_error"], rel=0.25)


def test_no_op_can_be_dropped(yolo):
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator

    calibrated = Calibrator(yolo.source).calibrate(lambda: ([x] for x in yolo.inputs))
    for dropped in yolo.report.keep_float:
        names = [name for name in yolo.report.keep_float if name != dropped]
        assert yolo.measure_error(mlir_quantize(calibrated, denylisted_nodes=names)) > TARGET


def test_recipe_snippet_meets_target(yolo, tmp_path):
    """ai-edge-quantizer pins an older LiteRT, so it has an environment of its own."""
    (tmp_path / "source.tflite").write_bytes(yolo.source)
    np.save(tmp_path / "inputs.npy", yolo.inputs)
    script = f"""
import numpy as np, pathlib
source_path = "source.tflite"
calibration_data = {{"serving_default": [{{"image": x}} for x in np.load("inputs.npy")]}}
{yolo.result["snippets"]["recipe"]}
pathlib.Path("tuned.tflite").write_bytes(tuned_model)
"""
    python = create_environment(tmp_path / "environment", "ai-edge-quantizer")
    subprocess.run([python, "-c", script], cwd=tmp_path, check=True)
    tuned = (tmp_path / "tuned.tflite").read_bytes()
    graph = refkern.load(tuned).graph
    types = {node.outputs[0]: graph.get_tensor(node.outputs[0]).type_name for node in graph.nodes}
    assert {types[name] for name in yolo.report.keep_float} == {"float32"} and "qint8" in types.values()
    assert yolo.measure_error(tuned) <= TARGET
    assert yolo.measure_error(tuned) == pytest.approx(yolo.result["predicted_error"], rel=0.25)


def test_output_file_is_refused(yolo, tmp_path):
    with pytest.raises(refkern.RefkernError, match="only ONNX"):
        refkern.tune(yolo.source, quantized=yolo.quantized, max_output_error=TARGET, output=tmp_path / "tuned.tflite")


def test_dynamic_range_prediction_includes_the_rounding_of_activations():
    import tensorflow as tf

    random = np.random.default_rng(0)
    w0, w1, w2 = (tf.constant(w, tf.float32) for w in random.normal(size=(3, 64, 64)))
    w0 *= np.float32([100] + [1] * 63)  # One large channel sets the scale of the next layer's input.
    w1 *= np.float32([0.01] + [1] * 63)[:, None]
    function = tf.function(lambda x: x @ w0 @ w1 @ w2).get_concrete_function(tf.TensorSpec((16, 64)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    source = converter.convert()
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    quantized, samples = converter.convert(), [{"x": x} for x in np.float32(random.normal(size=(4, 16, 64)))]
    report = refkern.tune(source, samples=samples, quantized=quantized, max_output_error=0.03)
    measured = compute_error(run_litert(quantized, samples), run_litert(source, samples))
    assert get_kinds(report) == []
    assert [node.index for node in report.result.nodes] == [1]
    assert report.to_json()["trade_off"][0]["error"] == pytest.approx(measured, rel=0.2)
