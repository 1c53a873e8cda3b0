"""LiteRT's CompiledModel API, behind `--provider`."""

import runpy
from dataclasses import replace

import numpy as np
import pytest

import refkern
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Graph, Node, Tensor
from refkern.runtimes import RUNTIMES
from tests.support import ROOT

GOLDEN_MODEL = ROOT / "golden" / "tflite" / "conv_2d_int8.tflite"


def test_cpu_provider_verifies_a_quantized_model():
    report = refkern.check(GOLDEN_MODEL, against="litert", provider="cpu")
    assert report.exit_code == 0 and "CompiledModel" in report.runtime
    assert {op["provider"] for op in report.ops} == {"CPU"}


def test_signature_order_and_dynamic_shapes_are_followed():
    tensors = {name: Tensor(name, np.dtype(np.float32), (None, 3), stored_shape=(1, 3)) for name in "abyz"}
    nodes = [Node(0, "SUB", "", ("a", "b"), ("y",)), Node(1, "NEG", "", ("y",), ("z",))]
    graph = Graph("", nodes, tensors, ("a", "b"), ("y", "z"))
    graph = replace(graph, aliases={"p": "b", "q": "a", "r": "z", "s": "y"})
    inputs = dict(zip("ab", np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)))
    report = refkern.check(write(graph, {"serving_default": graph}), inputs, against="litert", provider="CPU")
    assert not report.findings and [op["verdict"] for op in report.ops] == ["exact", "exact"]


def test_missing_accelerator_is_no_verdict():
    with pytest.raises(refkern.RefkernError, match="litert-npu refuses this model: the NPU accelerator"):
        refkern.check(GOLDEN_MODEL, against="litert", provider="NPU")


def test_cpu_fallback_is_refused():
    driver = runpy.run_path(RUNTIMES["litert"].select_provider("GPU").driver_path)
    litert = driver["litert"]
    model = litert.CompiledModel.from_file(str(GOLDEN_MODEL))
    with pytest.raises(ValueError, match="GPU accelerator took 0 of 1 ops"):
        driver["require_full_delegation"](model, litert.HardwareAccelerator.GPU)


def test_unknown_provider_raises():
    with pytest.raises(refkern.RefkernError, match="expected one of CPU, GPU, NPU"):
        refkern.check(GOLDEN_MODEL, against="litert", provider="CUDA")
