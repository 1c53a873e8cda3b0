"""Each peer's way to the same target. A function returns the number of ops kept in float, and the model."""

import bisect
import contextlib
import csv
import io
import logging
import re

import onnx

from benchmarks.tune.tools import compute_error, run_onnxruntime


def run_nncf(source_path, samples, target, *, is_transformer):
    """Accuracy-controlled quantization, with 1 minus the output error as the metric."""
    import nncf

    expected = {id(sample): y for sample, y in zip(samples, run_onnxruntime(source_path, samples))}

    def validate(model, items):
        items = list(items)
        outputs = run_onnxruntime(model.SerializeToString(), items)
        references = [expected[id(item)] for item in items]
        scores = [1 - compute_error([y], [reference]) for y, reference in zip(outputs, references)]
        return 1 - compute_error(outputs, references), scores

    logging.getLogger("nncf").addHandler(logging.StreamHandler(log := io.StringIO()))
    dataset, model_type = nncf.Dataset(samples), nncf.ModelType.TRANSFORMER if is_transformer else None
    with contextlib.redirect_stdout(io.StringIO()):
        model = nncf.quantize_with_accuracy_control(
            onnx.load(source_path),
            dataset,
            dataset,
            validate,
            max_drop=target,
            subset_size=len(samples),
            model_type=model_type,
        )
    reverted = re.search(r"(\d+) out of \d+ were reverted", log.getvalue())
    is_float = not any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    return int(reverted[1]) if reverted else "all" if is_float else 0, model


def run_auto_mixed_precision(source_path, samples, target):
    """It takes one sample."""
    from onnxconverter_common import auto_convert_mixed_precision

    def validate(expected, actual):
        return compute_error([actual], [expected]) <= target

    with contextlib.redirect_stdout(log := io.StringIO()):
        model = auto_convert_mixed_precision(onnx.load(source_path), samples[0], validate, keep_io_types=True)
    return re.search(r"Done: (.*)", log.getvalue())[1].count("'") // 2, model


def run_quantization_debugger(source, calibrated, samples, target, run):
    """It only ranks layers, by RMSE over scale. Bisection finds how many of the first must be denylisted."""
    import tensorflow as tf
    from tensorflow.lite.python.convert import mlir_quantize

    debugger = tf.lite.experimental.QuantizationDebugger(
        quant_debug_model_content=mlir_quantize(calibrated, enable_numeric_verify=True),
        debug_dataset=lambda: (list(sample.values()) for sample in samples),
    )
    debugger.run()
    debugger.layer_statistics_dump(table := io.StringIO())
    rows = list(csv.DictReader(table.getvalue().splitlines()))
    rows.sort(key=lambda row: -(float(row["mean_squared_error"]) ** 0.5) / float(row["scale"]))
    names, expected = [row["tensor_name"] for row in rows], run(source, samples)

    def meets_target(count):
        model = mlir_quantize(calibrated, denylisted_nodes=names[:count])
        return compute_error(run(model, samples), expected) <= target

    count = bisect.bisect_left(range(len(names)), True, key=meets_target)
    return count, mlir_quantize(calibrated, denylisted_nodes=names[:count])
