"""Models with more weights than a flatbuffer or a protobuf can hold. `-s` shows each command's peak memory."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import refkern
from refkern.formats.onnx import builder as onnx_builder
from refkern.formats.tflite import builder
from refkern.formats.tflite.writer import write

WIDTH, LAYERS = 8192, 15  # A billion weights, in 3.75 GiB of float32.
X = np.random.default_rng(0).standard_normal((1, WIDTH)).astype(np.float32)
# A child's peak starts at its parent's, so a small process in between does the measuring.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def write_chain(path):
    """Layer k moves its input k elements along, so the expected output needs no arithmetic."""
    if path.suffix == ".onnx":
        content = onnx_builder.build_op_model("Gemm", [X, onnx_builder.Constant(X)], transB=1)[0]
    else:
        operands = [builder.make_input(X), builder.make_constant(X), None]
        content = write(builder.build_op_model("FULLY_CONNECTED", operands, [builder.make_output(np.float32)])[0])
    model = refkern.load(content)
    (node,), tensors = model.graph.nodes, model.graph.tensors
    nodes, x = [], "x0"
    for k in range(LAYERS):
        w = np.zeros((WIDTH, WIDTH), np.float32)
        w[np.arange(WIDTH), np.arange(WIDTH) - k] = 1
        tensors[f"w{k}"] = replace(tensors["x1"], name=f"w{k}", shape=w.shape, data=w)
        tensors[f"y{k}"] = replace(tensors["x0"], name=f"y{k}")
        nodes.append(replace(node, index=k, name=f"y{k}", inputs=(x, f"w{k}", *node.inputs[2:]), outputs=(f"y{k}",)))
        x = f"y{k}"
    model.format.save(model.file, replace(model.graph, nodes=nodes, outputs=(x,)), path)
    return np.roll(X, sum(range(LAYERS)))


def measure_peak_memory(*arguments):
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "refkern", *arguments]
    text, _, peak = (
        subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip().rpartition("\n")
    )
    print(f"{arguments[0]} {arguments[1].name}: {int(peak) / 2**30:.1f} GiB. {text.splitlines()[0]}")
    return int(peak), text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's unit")
@pytest.mark.parametrize(("suffix", "runtime"), [(".tflite", "litert"), (".onnx", "onnxruntime")])
def test_a_billion_weights_run_and_check(suffix, runtime):
    with tempfile.TemporaryDirectory() as directory:  # pytest would keep its own.
        model, x, y = (Path(directory, name) for name in (f"model{suffix}", "x.npy", "y.npz"))
        expected = write_chain(model)
        size = sum(file.stat().st_size for file in Path(directory).iterdir())
        assert size > 2**31
        np.save(x, X)
        assert measure_peak_memory("run", model, x, "-o", y)[0] < 2 * size
        np.testing.assert_equal(list(np.load(y).values()), [expected])
        peak, text = measure_peak_memory("check", model, x, "--against", runtime)
        assert peak < 3 * size
        assert "unchecked" not in text
