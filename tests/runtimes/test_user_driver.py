"""`--driver FILE.py`: a runtime of the user's own."""

import json
import subprocess
import sys

import numpy as np
import pytest

import refkern
from refkern.runtimes import RUNTIMES
from tests.support import ROOT
from tests.support.cli import run_cli
from tests.support.models import build_onnx_model

X = np.linspace(-3, 4, 12, dtype=np.float32)
VERSION = "def version():\n    return 'mine 1.0'\n"
RUN = "def run(model_path, inputs, outputs, options):\n"
# It has all that would break a reproducer into which it was simply pasted.
DRIVER = '''"""A runtime whose Neg is scaled by a gain."""
from __future__ import annotations

import pathlib

import onnx.reference
from gain_settings import GAIN

name = pathlib.Path(__file__).with_name("name.txt").read_text()


class Neg(onnx.reference.op_run.OpRun):
    def _run(self, x):
        return (-GAIN * x,)


def version():
    return name


def run(model_path, inputs, outputs, options):
    evaluator = onnx.reference.ReferenceEvaluator(onnx.load(model_path), new_ops=[Neg])
    return dict(zip(outputs, evaluator.run(outputs, inputs)))


if __name__ == "__main__":
    raise SystemExit(7)
'''


def build_model():
    return build_onnx_model("(float[12] x) => (float[12] z) { y = Neg(x) z = Abs(y) }")


def write_driver(directory, source, gain=1):
    (directory / "gain_settings.py").write_text(f"GAIN = {gain}")
    (directory / "name.txt").write_text("mine 1.0")
    (directory / "mine.py").write_text(source, "utf-8-sig")
    return directory / "mine.py"


def test_correct_driver_passes_without_against(tmp_path):
    model = build_model()
    (tmp_path / "model.onnx").write_bytes(model.format.write(model.file, model.graph))
    driver = write_driver(tmp_path, DRIVER)
    process = run_cli("check", tmp_path / "model.onnx", "--driver", driver, "--python", sys.executable, "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["runtime"]) == (0, "mine.py (mine 1.0)")
    assert report["coverage"] == {"verified": 2, "total": 2}


def test_fault_is_located_and_reproduced(tmp_path):
    driver = write_driver(tmp_path, DRIVER, gain=1.01)
    report = refkern.check(build_model(), X, driver=driver, repro=tmp_path / "repro")
    assert [op["verdict"] for op in report.ops] == ["wrong", "exact"]
    driver.unlink()
    process = subprocess.run([sys.executable, tmp_path / "repro" / "repro.py"], capture_output=True, text=True)
    assert process.returncode == 1 and process.stdout.startswith("mine 1.0: 12 of 12 values")


def test_driver_that_wraps_a_known_runtime_gets_its_options():
    model = ROOT / "golden" / "tflite" / "conv_2d_int8.tflite"
    report = refkern.check(model, against="litert-ref", driver=RUNTIMES["litert-ref"].driver_path)
    assert report.exit_code == 0 and report.runtime.startswith("litert-ref")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def version(:", r"not valid Python: .*line 1"),
        ("import no_such_runtime", "Cannot load the driver .*mine.py.*No module named 'no_such_runtime'"),
        ("\n1 / 0", r"ZeroDivisionError.*mine.py, line 2"),
        (VERSION, r"expected a function run\(model_path, inputs, outputs, options\)"),
        (VERSION + "def run(model_path, inputs): pass", "expected a function run"),
        (RUN + "    pass", r"expected a function version\(\)"),
        ("FORMATS = ['coreml']", "FORMATS in the driver .* expected a literal list"),
        ("FORMATS = ['tflite']", "runs tflite models, not onnx"),
        (VERSION + RUN + "    return result", r"no fault of the runtime.*NameError.*mine.py, line 4"),
        (VERSION + RUN + "    return list(inputs.values())", "returned list, expected a dict"),
        (VERSION + RUN + "    return {0: inputs['x']}", "returned 0, expected the names"),
        (VERSION + RUN + "    return {name: [inputs['x']] for name in outputs}", "a list for 'z', expected a NumPy"),
        (VERSION + RUN + "    raise SystemExit(3)", "The driver .* crashes .* even on trivial"),
    ],
)
def test_broken_driver_is_no_fault_of_the_runtime(tmp_path, source, message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.check(build_model(), X, driver=write_driver(tmp_path, source))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"driver": None}, "Give --against .* or give --driver"),
        ({"driver": "missing.py"}, "Cannot read the driver missing.py"),
        ({"against": "tensors.npz"}, "With --driver, omit --against"),
        ({"provider": "GPU"}, "declares its PROVIDERS"),
    ],
)
def test_invalid_options_raise(tmp_path, options, message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.check(build_model(), X, **{"driver": write_driver(tmp_path, DRIVER), **options})


def test_conform_detects_the_format_and_finds_the_fault(tmp_path):
    report = refkern.conform(driver=write_driver(tmp_path, DRIVER, gain=1.01), op="Neg")
    assert [(row["format"], row["verdict"]) for row in report.ops] == [("onnx", "wrong")]


@pytest.mark.parametrize("declaration", ["", "FORMATS = ['onnx']\n"])
def test_conform_raises_for_a_broken_driver(tmp_path, declaration):
    with pytest.raises(refkern.RefkernError, match="NameError"):
        refkern.conform(driver=write_driver(tmp_path, declaration + VERSION + RUN + "    return result"), op="Neg")
