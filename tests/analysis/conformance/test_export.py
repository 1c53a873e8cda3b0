"""`conform --export DIR`, and `conform --against DIR` with LiteRT as the device."""

import json
import shutil

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import refkern
from tests.support.cli import run_cli


def get_verdicts(report):
    return {row["op"]: row["verdict"] for row in report.ops}


def run_on_device(directory):
    """Use only the manifest and the raw files, as a harness in C would."""
    for case in json.loads((directory / "manifest.json").read_text())["cases"]:
        interpreter = Interpreter(str(directory / case["model"]))
        interpreter.allocate_tensors()
        for details, tensor in zip(interpreter.get_input_details(), case["inputs"], strict=True):
            x = np.fromfile(directory / f"{tensor['file']}.bin", tensor["dtype"]).reshape(tensor["shape"])
            assert np.array_equal(x, np.load(directory / f"{tensor['file']}.npy"))
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        for details, tensor in zip(interpreter.get_output_details(), case["outputs"], strict=True):
            interpreter.get_tensor(details["index"]).tofile(directory / f"{tensor['file']}.bin")


@pytest.fixture(scope="module")
def completed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    refkern.conform(export=directory, format="tflite", op=["NEG", "SQUARED_DIFFERENCE"], seed=3)
    run_on_device(directory)
    return directory


@pytest.fixture
def directory(completed_directory, tmp_path):
    return shutil.copytree(completed_directory, tmp_path / "cases")


def test_correct_device_passes(directory):
    path = directory / "tflite-NEG-float32-0" / "output_0.bin"
    np.save(path.with_suffix(".npy"), np.fromfile(path, np.float32))
    path.unlink()
    report = refkern.conform(against=directory)
    assert {result.outcome for result in report.results} <= {"exact", "rounding"} and not report.findings
    assert (report.exit_code, report.seed, len(report.ops)) == (0, 3, 2)


def test_injected_fault_is_found_in_its_case(directory, tmp_path):
    y = np.fromfile(path := directory / "tflite-NEG-float32-1" / "output_0.bin", np.float32)
    y[np.abs(y).argmax()] *= 1.001
    y.tofile(path)
    report = refkern.conform(against=str(directory), op="neg", repro=tmp_path / "repro")
    assert [result.name for result in report.results if result.outcome == "wrong"] == ["NEG-float32-1"]
    assert report.exit_code == 1 and get_verdicts(report) == {"NEG": "wrong"}
    assert (tmp_path / "repro" / "tflite-NEG-float32-1" / "repro.py").exists()


def test_missing_truncated_and_modified_files_are_unchecked(directory):
    (directory / "tflite-NEG-float32-0" / "output_0.bin").rename(directory / "tflite-NEG-float32-0" / "out.bin")
    (directory / "tflite-NEG-float32-1" / "output_0.bin").write_bytes(bytes(8))
    np.save(path := directory / "tflite-NEG-float32-2" / "input_0.npy", np.load(path) + 1)
    report = refkern.conform(against=directory, op="NEG", fail_on="warning")
    assert sum(result.outcome == "unchecked" for result in report.results) == 3
    assert not report.errors and report.exit_code == 1
    for text in "No verified op", "0/output_0.bin or .npy is missing", "has 8 bytes", "changed after", "0/out.bin":
        assert text in str(report)


def test_directory_without_outputs_exits_with_2(tmp_path):
    assert run_cli("conform", "--export", tmp_path / "cases", "--against", "tflm", "--op", "neg").returncode == 0
    process = run_cli("conform", "--against", tmp_path / "cases", "--json")
    assert process.returncode == 2 and json.loads(process.stdout)["coverage"] == {"verified": 0, "total": 1}


def test_export_overwrites_nothing(tmp_path):
    (tmp_path / "manifest.json").write_text("mine")
    for path in tmp_path, tmp_path / "manifest.json":
        with pytest.raises(refkern.RefkernError, match="will not be overwritten"):
            refkern.conform(export=path, format="tflite", op="NEG")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2, expected 1"),
        ('"cases"', '"others"', "is damaged"),
        ('"model": "', '"model": "../', "invalid name or path"),
    ],
)
def test_invalid_manifest_raises(directory, old, new, message):
    (directory / "manifest.json").write_text((directory / "manifest.json").read_text().replace(old, new))
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.conform(against=directory)
