"""What release 0.5.0 documented and wrote keeps working. Names and JSON keys may be added, but none may be removed.

The expected values in stored/0.5.0 were recorded from that release by stored/record.py. Only the public API is used.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import refkern
from refkern.cli import commands
from tests.stored.scenarios import (
    INT8_CONV,
    ROOT,
    SCENARIOS,
    build_model,
    describe_callable,
    list_key_paths,
    prepare_directory,
)

STORED = ROOT / "tests" / "stored" / "0.5.0"
INTERFACE, REPORTS, MANIFEST = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("interface", "reports", "golden_manifest")
)
DOCUMENTED_KINDS = """
    nan hidden-nan overflow underflow infinity growth missing-tensor cycle repeated-tensor batch-norm-training
    batch-norm-flag batch-statistics missing-variance negative-variance live-dropout random-op training-output
    non-finite-weight bad-quantization select-as-multiply unsupported-op divergence cannot-run swapped-outputs
    output-shape undone quantization-loss wrong-op wrong-together crash
    hidden-non-finite invented-non-finite signal-lost
"""
RUNTIMES = ["litert", "litert-builtin", "litert-ref", "tflm", "onnxruntime", "openvino", "tensorflow"]
X = np.float32([1, 2])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    prepare_directory(tmp_path)
    monkeypatch.chdir(tmp_path)


def invoke(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def copy_reproducer(name):
    """The copy gets one modification time for all files, which a checkout does not guarantee."""
    directory = Path(shutil.copytree(STORED / "reproducers" / name, "reproducer"))
    for path in directory.iterdir():
        os.utime(path, (1e9, 1e9))
    return directory, next(directory.glob("model.*"))


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_command_keeps_its_flags(command):
    assert set(INTERFACE["flags"][command]) <= set(re.findall(r"--?[\w-]+", invoke(command, "--help").stdout))


def test_functions_and_kernels_keep_their_paths_and_parameters():
    for path, expected in INTERFACE["callables"].items():
        (expected_positional, expected_keywords), (positional, keywords) = (
            map(str.split, description.split("*")) for description in (expected, describe_callable(path))
        )
        assert positional[: len(expected_positional)] == expected_positional, path
        assert set(expected_keywords) <= {*positional, *keywords}, path


def test_loaded_model_and_errors():
    assert isinstance(refkern.load(INT8_CONV), refkern.Model)
    with pytest.raises(refkern.RefkernError):
        refkern.load("missing.onnx")
    with pytest.raises(AssertionError):
        SCENARIOS["lint_cycle"]().raise_for_errors()


def test_flag_values():
    for precision in "declared", "float64", "float16":
        assert invoke("run", "golden/tflite/conv_2d_float32.tflite", "--precision", precision).exit_code == 0
    for like in "litert-ref", "litert-builtin", "litert", "tflm", "litert-2.4":
        assert invoke("run", INT8_CONV, "--like", like).exit_code == 0
    for like in "onnxruntime", "float64":
        assert invoke("run", "failures/missing_input/healthy.onnx", "--like", like).exit_code == 0


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_runtime_name(runtime):
    # The name is accepted, so the missing interpreter is what fails. No runtime needs to start.
    model = {"onnxruntime": "healthy.onnx", "tensorflow": "healthy.pb"}.get(runtime, "healthy.tflite")
    with pytest.raises(refkern.RefkernError, match="missing_python"):
        refkern.check(f"failures/missing_input/{model}", against=runtime, python="./missing_python")


def test_exit_codes_and_json_error():
    models = "failures/missing_input/healthy.tflite", "failures/missing_input/bad.tflite", "missing.tflite"
    results = [run_python("-m", "refkern", "lint", model, "--json") for model in models]
    assert [result.returncode for result in results] == [0, 1, 2]
    assert json.loads(results[2].stdout).keys() >= {"findings", "error"}


@pytest.mark.parametrize(
    "variable", ["REFKERN_MAX_ELEMENTS", "REFKERN_MAX_BYTES", "REFKERN_MAX_NESTING", "REFKERN_MAX_ITERATIONS"]
)
def test_limit_variable(variable, monkeypatch):
    monkeypatch.setenv(variable, "0")
    with pytest.raises(refkern.RefkernError, match=variable):
        refkern.run("failures/nan_in_loop/healthy.onnx")


def test_debug_variable():
    Path("plugin.py").write_text("raise KeyError")
    results = [run_python("-m", "refkern", "ops", "--plugin", "plugin.py", REFKERN_DEBUG=value) for value in ("", "1")]
    assert ["Traceback" in result.stderr for result in results] == [False, True]


def test_compile_after_variable():
    script = "import sys, refkern; refkern.run(sys.argv[1]); print('numba' in sys.modules)"
    outputs = [run_python("-c", script, INT8_CONV, REFKERN_COMPILE_AFTER=value).stdout for value in ("1000", "0")]
    assert outputs == ["False\n", "True\n"]


def test_verdicts():
    model = build_model("a = Neg(x)  b = Sqrt(x)  c = Abs(x)  y = RandomNormalLike(x)", "(float[2] x) => (a, b, c, y)")
    capture = {"a": -X, "b": np.nextafter(np.sqrt(X), np.float32(9)), "c": -X, "y": X}
    ops = refkern.check(model, X, against=capture).to_json()["ops"]
    assert [op["verdict"] for op in ops] == ["exact", "rounding", "wrong", "unchecked"]
    assert ops[3]["reason"]


def test_stored_reports_cover_every_documented_kind():
    kinds = {finding["kind"] for report in REPORTS.values() for finding in report.get("findings", ())}
    assert kinds >= set(DOCUMENTED_KINDS.split())


@pytest.mark.parametrize("scenario", REPORTS)
def test_report_keeps_its_finding_kinds_and_json_keys(scenario):
    assert list_key_paths(REPORTS[scenario]) - list_key_paths(SCENARIOS[scenario]().to_json()) == set()


def test_supported_ops_remain():
    actual = refkern.ops().to_json()
    for format_name, ops in REPORTS["ops"].items():
        assert set(ops) - set(actual[format_name]) == set()


def test_stored_npz_output_opens_and_keeps_its_keys():
    path = STORED / "conv_2d_int8.all.npz"
    assert [op["verdict"] for op in refkern.check(INT8_CONV, against=path).to_json()["ops"]] == ["exact"]
    refkern.run(INT8_CONV, path, keep_all=True, output="all.npz")
    np.testing.assert_equal(dict(np.load("all.npz")), dict(np.load(path)))


@pytest.mark.parametrize("name", ["tflite", "onnx", "pb", "wrong_op"])
def test_stored_reproducer_opens_and_can_be_replaced(name):
    directory, model = copy_reproducer(name)
    inputs, expected = directory / "input.npz", directory / "expected.npz"
    assert refkern.run(model, inputs, output="actual.npz").to_json()["outputs"]
    for key, array in np.load(expected).items():
        np.testing.assert_allclose(np.load("actual.npz")[key], array, rtol=1e-6)
    refkern.check(model, inputs, against=expected).raise_for_errors()
    refkern.extract(model.read_bytes(), dict(np.load(inputs)), op="0..99", output=directory)
    assert {path.name for path in directory.iterdir()} >= set(os.listdir(STORED / "reproducers" / name))


@pytest.mark.parametrize("name", ["tflite", "onnx", pytest.param("pb", marks=pytest.mark.slow)])
def test_stored_reproducer_script_passes(name):
    result = run_python(STORED / "reproducers" / name / "repro.py")
    assert result.returncode == 0, result.stderr
    assert ": 0 of " in result.stdout


@pytest.mark.parametrize("name", ["repro.py", "input.npz", "expected.npz", "model.onnx", "allowed.npz"])
def test_modified_stored_reproducer_is_not_replaced(name):
    directory, _ = copy_reproducer("wrong_op")
    path = directory / name
    if path.suffix == ".npz":
        np.savez(path, **{key: array + 1 for key, array in dict(np.load(path)).items()})
    else:
        path.write_bytes(path.read_bytes().replace(b"Neg", b"Abs").replace(b"[:5]", b"[:9]"))
    if name != "allowed.npz":  # The content alone shows the other changes.
        os.utime(path, (1e9, 1e9))
    with pytest.raises(refkern.RefkernError, match="not be overwritten"):
        refkern.extract(build_model("y = Neg(x)"), X, op=0, output=directory)


def test_driver_protocol():
    """A reproducer's script starts with its runtime's driver, so it shows the functions that a driver defines."""
    refkern.extract(build_model("y = Neg(x)"), X, op=0, output="reproducer")
    module = ast.parse(Path("reproducer/repro.py").read_text())
    functions = {f.name: [x.arg for x in f.args.args] for f in module.body if isinstance(f, ast.FunctionDef)}
    assert (functions["version"], functions["run"]) == ([], ["model_path", "inputs", "outputs", "options"])


def test_golden_manifest_keeps_its_version_and_keys():
    manifest = json.loads(Path("golden/manifest.json").read_text())
    assert (manifest["format_version"], manifest.keys() >= MANIFEST.keys()) == (1, True)
    vectors = {vector["name"]: vector for vector in manifest["vectors"]}
    for vector in MANIFEST["vectors"]:
        name = vector["name"]
        assert list_key_paths(vector) <= list_key_paths(vectors[name]), name
        assert all(os.path.isfile(f"golden/{name}.{end}") for end in (name.split("/")[0], "input.npz", "expected.npz"))
