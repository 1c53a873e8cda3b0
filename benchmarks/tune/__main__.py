"""Print a table row for `tune` and for its peer on each case: float ops, predicted and measured error, CPU time.

    python -m benchmarks.tune MODEL_DIRECTORY [CASE...] [--no-peers]

The directory has the files of build_pytorch_models.py, and MobileNetV2 from build_models.py. Needs nncf,
onnxconverter-common and scikit-learn, whose two photographs are cropped for samples. Set OMP_NUM_THREADS=1.
"""

import argparse
import codecs
import contextlib
import functools
import importlib
import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import refkern
from benchmarks.tune import peers, small_models, tools

SAMPLE_COUNT = 8


def crop_photographs(size):
    """Square crops as NHWC arrays from 0 to 1."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    random, photographs = np.random.default_rng(0), load_sample_images().images
    for index in range(SAMPLE_COUNT):
        top, left = random.integers(0, (127, 340))
        crop = Image.fromarray(photographs[index % 2][top : top + 300, left : left + 300])
        yield np.float32(crop.resize((size, size)))[None] / 255


def resize_input(model, shape):
    del model.graph.value_info[:]
    for dimension, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape):
        dimension.dim_value = size
    return model


def load_resnet18(directory):
    images = ((x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225] for x in crop_photographs(112))
    samples = [{"x": np.ascontiguousarray(x.transpose(0, 3, 1, 2), np.float32)} for x in images]
    return resize_input(onnx.load(directory / "resnet18.onnx"), (1, 3, 112, 112)), samples


def load_mobilenet(directory):
    model = resize_input(onnx.load(directory / "mobilenet_v2.onnx"), (1, 96, 96, 3))
    return model, [{"image": 2 * x - 1} for x in crop_photographs(96)]


def load_minilm(directory):
    """Pairs of lines of the Zen of Python, padded to 10 tokens."""
    from huggingface_hub import hf_hub_download

    with contextlib.redirect_stdout(io.StringIO()):
        import this
    vocabulary = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "vocab.txt")).read_text().splitlines()
    rows = []
    for line in codecs.decode(this.s, "rot13").lower().splitlines()[2:][:SAMPLE_COUNT]:
        words = ["[CLS]", *[word for word in line.replace(".", " .").split() if word in vocabulary][:8], "[SEP]"]
        rows.append([*map(vocabulary.index, words), *[0] * (10 - len(words))])
    pairs = np.reshape(rows, (-1, 2, 10))
    samples = [{"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids} for ids in pairs]
    return onnx.load(directory / "minilm.onnx"), samples


def load_mobilenet_tflite(directory):
    source = (directory / "mobilenet_v2.tflite").read_bytes()
    name = refkern.load(source).graph.inputs[0]
    return source, [{name: 2 * x - 1} for x in crop_photographs(224)][:4]


def load_yolo_head(directory):
    build_converter, samples = small_models.build_yolo_head()
    return build_converter(is_quantized=False).convert(), samples


def measure_cpu_time(function, *arguments, **keywords):
    started = time.process_time()
    return function(*arguments, **keywords), time.process_time() - started


def print_row(tool, op_count, predicted, measured, seconds):
    prediction = "" if predicted is None else f"{predicted:.2%}"
    print(f"| {tool} | {op_count} | {prediction} | {measured:.2%} | {seconds:.1f} s |", flush=True)


def run_tune(source, samples, target, measure_error, **options):
    report, seconds = measure_cpu_time(refkern.tune, source, samples=samples, max_output_error=target, **options)
    result = report.to_json()
    print(report.format_headline(), [finding.kind for finding in report.findings], result["alternatives"])
    if result["keep_float"]:
        print_row("refkern", len(result["keep_float"]), result["predicted_error"], measure_error(result), seconds)


def benchmark_onnx(load, target, directory, has_peers, *, is_float16=False, **quantizer_options):
    model, samples = load(directory)
    with tempfile.TemporaryDirectory() as temporary:
        source, quantized, tuned = (f"{temporary}/{name}.onnx" for name in ("source", "quantized", "tuned"))
        onnx.save(model, source)
        expected = tools.run_onnxruntime(source, samples)
        run = tools.run_onnxruntime_by_node if is_float16 else tools.run_onnxruntime

        def measure_error(result):
            (code,) = result["snippets"].values()
            tools.run_snippet(
                code, source_path=source, output_path=tuned, calibration_reader=tools.SampleReader(samples)
            )
            return tools.compute_error(run(tuned, samples), expected)

        if is_float16:
            run_tune(source, samples, target, measure_error, precision="float16")
            name, peer = "onnxconverter-common", peers.run_auto_mixed_precision
        else:
            _, seconds = measure_cpu_time(tools.quantize_onnx, source, quantized, samples, **quantizer_options)
            print_row("quantize_static", 0, None, tools.compute_error(run(quantized, samples), expected), seconds)
            run_tune(source, samples, target, measure_error, quantized=quantized)
            name, peer = "NNCF", functools.partial(peers.run_nncf, is_transformer=load is load_minilm)
        if has_peers:
            (op_count, model), seconds = measure_cpu_time(peer, source, samples, target)
            onnx.save(model, tuned)
            print_row(name, op_count, None, tools.compute_error(run(tuned, samples), expected), seconds)


def run_yolo_head(model, samples):
    return small_models.append_yolo_scores(tools.run_litert(model, samples))


def benchmark_tflite(load, target, directory, has_peers, run=tools.run_litert):
    """These two functions are the steps of the converter that follow the float conversion."""
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator

    source, samples = load(directory)
    calibrated = Calibrator(source).calibrate(lambda: (list(sample.values()) for sample in samples))
    expected = run(source, samples)

    def measure_error(result):
        tuned = mlir_quantize(calibrated, denylisted_nodes=result["keep_float"])
        return tools.compute_error(run(tuned, samples), expected)

    run_tune(source, samples, target, measure_error, quantized=mlir_quantize(calibrated))
    if has_peers:
        (op_count, model), seconds = measure_cpu_time(
            peers.run_quantization_debugger, source, calibrated, samples, target, run
        )
        print_row(
            "QuantizationDebugger",
            op_count,
            None,
            tools.compute_error(run(model, samples), expected),
            seconds,
        )


CASES = {
    "resnet18": functools.partial(benchmark_onnx, load_resnet18, 0.1),
    "resnet18-per-channel": functools.partial(benchmark_onnx, load_resnet18, 0.025, per_channel=True),
    "minilm": functools.partial(benchmark_onnx, load_minilm, 0.2),
    "mobilenet": functools.partial(benchmark_onnx, load_mobilenet, 0.1, per_channel=True),
    "attention": functools.partial(benchmark_onnx, lambda _: small_models.build_masked_attention(), 0.05),
    "rms-norm": functools.partial(
        benchmark_onnx, lambda _: small_models.build_rms_norm_blocks(), 0.01, is_float16=True
    ),
    "yolo": functools.partial(benchmark_tflite, load_yolo_head, 0.01, run=run_yolo_head),
    "mobilenet-tflite": functools.partial(benchmark_tflite, load_mobilenet_tflite, 0.1),
}

if __name__ == "__main__":
    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    if not arguments.no_peers:  # Imports are not timed.
        for module in "nncf.onnx.quantization.quantize_model", "onnxconverter_common":
            importlib.import_module(module)
    importlib.import_module("refkern.commands.tune")
    for case in arguments.cases or CASES:
        print(f"\n{case}", flush=True)
        CASES[case](arguments.directory, not arguments.no_peers)
