"""Time one op of each family on a small and a large tensor beside its peer: `python -m benchmarks.families`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import refkern
from benchmarks.speed import build_peer, measure_milliseconds
from refkern.formats.onnx import builder as onnx
from refkern.formats.tflite import builder as tflite
from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write

CHANNELS = 32
random = np.random.default_rng(0)


def generate_floats(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def iter_tflite_models(side: int) -> Iterator[tuple[str, Any]]:
    x, y = make_input(generate_floats(1, side, side, CHANNELS)), [make_output(np.float32)]
    q, quantized = make_quantization(0.05, 3), random.integers(-128, 128, (1, side, side, CHANNELS), np.int8)
    strides, pool = (
        {"stride_h": 1, "stride_w": 1},
        {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2},
    )
    bias, size = make_constant(generate_floats(CHANNELS)), make_constant([2 * side, 2 * side])
    rows = {
        "CONV_2D": ([x, make_constant(generate_floats(CHANNELS, 3, 3, CHANNELS)), bias], y, strides),
        "DEPTHWISE_CONV_2D": ([x, make_constant(generate_floats(1, 3, 3, CHANNELS)), bias], y, strides),
        "TRANSPOSE_CONV": (
            [make_constant([1, side, side, CHANNELS]), make_constant(generate_floats(CHANNELS, 3, 3, CHANNELS)), x],
            y,
            strides,
        ),
        "FULLY_CONNECTED": ([x, make_constant(generate_floats(CHANNELS, CHANNELS)), bias], y, {}),
        "MAX_POOL_2D": ([x], y, pool),
        "AVERAGE_POOL_2D": ([x], y, pool),
        "ADD": ([x, bias], y, {}),
        "PRELU": ([x, bias], y, {}),
        "LOGISTIC": ([x], y, {}),
        "GELU": ([x], y, {}),
        "SOFTMAX": ([x], y, {"beta": 1.0}),
        "MEAN": ([x, make_constant([1, 2])], y, {}),
        "TRANSPOSE": ([x, make_constant([0, 3, 1, 2])], y, {}),
        "RESIZE_BILINEAR": ([x, size], y, {}),
        "ADD int8": ([make_input(quantized, q), make_input(quantized, q)], [make_output(np.int8, q)], {}),
        "SOFTMAX int8": (
            [make_input(quantized, q)],
            [make_output(np.int8, make_quantization(1 / 256, -128))],
            {"beta": 1.0},
        ),
        "RESIZE_BILINEAR int8": ([make_input(quantized, q), size], [make_output(np.int8, q)], {}),
        "QUANTIZE": ([x], [make_output(np.int8, q)], {}),
    }
    for name, (operands, results, options) in rows.items():
        graph, feed = tflite.build_op_model(name.split()[0], operands, results, **options)
        yield name, (write(graph), feed)


def iter_onnx_models(side: int) -> Iterator[tuple[str, Any]]:
    x, stored = generate_floats(1, CHANNELS, side, side), onnx.Constant
    rows: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "Conv": ([x, stored(generate_floats(CHANNELS, CHANNELS, 3, 3))], {}),
        "MatMul": ([x, stored(generate_floats(side, side))], {}),
        "BatchNormalization": ([x, *[stored(np.abs(generate_floats(CHANNELS)))] * 4], {}),
        "LayerNormalization": ([x, stored(generate_floats(side))], {}),
        "Softmax": ([x], {}),
        "Erf": ([x], {}),
        "ReduceMean": ([x], {}),
        "Gather": ([x, stored(np.arange(side)[::-1])], {"axis": 2}),
        "LSTM": (
            [generate_floats(side, 1, 64), stored(generate_floats(1, 256, 64)), stored(generate_floats(1, 256, 64))],
            {"hidden_size": 64},
        ),
    }
    for name, (operands, options) in rows.items():
        model, feed = onnx.build_op_model(name, operands, **options)
        yield name, (model.SerializeToString(), feed)


def format_times(path: Path, content: bytes, feed: dict[str, np.ndarray]) -> str:
    path.write_bytes(content)
    model = refkern.load(content)
    runs = lambda: model.run(feed), build_peer(path, feed)
    return " / ".join(f"{measure_milliseconds(run, 0.1):.3g}" for run in runs)


if __name__ == "__main__":
    print("| Op | 8x8x32: refkern / peer, ms | 256x256x32 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, np.errstate(all="ignore"):
        for suffix, ops in (".tflite", iter_tflite_models), (".onnx", iter_onnx_models):
            for (name, small), (_, large) in zip(ops(8), ops(256)):
                cells = (
                    format_times(Path(directory, f"{name}{size}{suffix}"), *case)
                    for size, case in enumerate([small, large])
                )
                print(f"| {name} | {' | '.join(cells)} |", flush=True)
