"""Repeated runs of one model read each new input and cache no large array."""

import tracemalloc

import numpy as np
import onnxruntime
import pytest

import refkern
from refkern.formats.onnx.builder import Constant, build_op_model

POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("op", "shape", "constants", "options"),
    [
        ("MaxPool", (2, 3, 6, 5), [], POOL),
        ("AveragePool", (2, 3, 6, 5), [], POOL),
        ("AveragePool", (2, 3, 6, 5), [], POOL | {"count_include_pad": 1}),
        ("Gemm", (2, 3), [(3, 4), (4,)], {}),
        ("Gemm", (3, 2), [(4, 3), (4,)], {"transA": 1, "transB": 1}),
        ("Gemm", (3, 2), [(3, 4), (2, 1)], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    ],
)
def test_each_run_matches_onnxruntime(op, shape, constants, options):
    random = np.random.default_rng(0)

    def generate_array(shape):
        return random.integers(-9, 9, shape).astype(np.float32)

    source, (name,) = build_op_model(
        op, [generate_array(shape), *(Constant(generate_array(size)) for size in constants)], **options
    )
    model, runtime = refkern.load(source), onnxruntime.InferenceSession(source.SerializeToString())
    for _ in range(4):
        feed = {name: generate_array(shape)}
        np.testing.assert_allclose(*model.run(feed).values(), *runtime.run(None, feed), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("op", "x", "constant", "options"),
    [
        ("Conv", np.ones((1, 1, 8000), np.float32), np.ones((1, 1, 31), np.float32), {}),
        ("QuantizeLinear", np.ones((64, 4096), np.float32), np.ones((64, 16), np.float32), {"block_size": 256}),
        ("DequantizeLinear", np.ones((64, 4096), np.int8), np.ones((64, 16), np.float32), {"block_size": 256}),
    ],
)
def test_repeated_runs_cache_no_large_array(op, x, constant, options):
    source, feed = build_op_model(op, [x, Constant(constant)], **options)
    model = refkern.load(source)
    model.run(feed)
    tracemalloc.start()
    try:
        for _ in range(4):
            model.run(feed)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) < 200_000
