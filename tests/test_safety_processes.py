"""How refkern interacts with terminals, pipes, signals and read-only installations."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from refkern.formats.onnx.builder import build_op_model as onnx_op
from refkern.formats.tflite.builder import build_op_model, make_input, make_output
from refkern.formats.tflite.writer import write
from tests.support import ROOT
from tests.support.cli import INPUT, MODEL, run_cli

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SOURCE, TARGET = "../вход данных/x=1:0", "/出力 \\'y\""
REFKERN = [sys.executable, "-m", "refkern"]


def write_model_with_special_names(directory, suffix):
    directory.mkdir()
    if suffix == ".onnx":
        proto, _ = onnx_op("Neg", [X])
        proto.graph.input[0].name = proto.graph.node[0].input[0] = SOURCE
        proto.graph.output[0].name = proto.graph.node[0].output[0] = TARGET
        content = proto.SerializeToString()
    else:
        graph, _ = build_op_model("NEG", [make_input(X)], [make_output(np.float32, shape=X.shape)])
        graph.tensors["x0"].name, graph.tensors["y0"].name = SOURCE, TARGET
        content = write(graph)
    (path := directory / f"模型 (1){suffix.upper()}").write_bytes(content)
    return path


@pytest.mark.parametrize(("suffix", "runtime"), [(".onnx", "onnxruntime"), (".tflite", "litert")])
def test_special_characters_in_names_work_in_every_command(suffix, runtime, tmp_path):
    model = write_model_with_special_names(directory := tmp_path / "мои файлы", suffix)
    np.save(x := directory / "a=b ü.npy", X)
    output_path, extract_directory = directory / "出 力.npz", directory / "một phần"
    assert run_cli("run", model, f"{SOURCE}={x}", "--all", "-o", output_path).returncode == 0
    np.testing.assert_equal(dict(np.load(output_path)), {SOURCE: X, TARGET: -X})
    for against in output_path, runtime:
        assert run_cli("check", model, x, "--against", against).returncode == 0
    assert run_cli("extract", model, x, "--op", "0", "-o", extract_directory).returncode == 0
    assert subprocess.run([sys.executable, extract_directory / "repro.py"], capture_output=True).returncode == 0


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_unencodable_characters_are_escaped(encoding, tmp_path):
    model = write_model_with_special_names(tmp_path / "models", ".tflite")
    result = subprocess.run(
        [*REFKERN, "run", model], capture_output=True, env=os.environ | {"PYTHONIOENCODING": encoding}
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"float32[2, 3]" in result.stdout


def test_closed_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*REFKERN, "show", MODEL], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_terminated_check_leaves_no_worker_and_no_directory(name, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "driver.py").write_text(
        "import os, pathlib, time\n"
        "def version(): return 'slow'\n"
        f"def run(*_): pathlib.Path({str(tmp_path)!r}, f'{{os.getpid()}}.pid').touch(); time.sleep(100)\n"
    )
    (tmp_path / "plugin.py").write_text(
        f"import refkern.runtimes\nrefkern.runtimes.RuntimeSpec.driver_path = {str(tmp_path / 'driver.py')!r}\n"
    )
    with subprocess.Popen(
        [*REFKERN, "check", MODEL, INPUT, "--against", "litert", "--plugin", tmp_path / "plugin.py"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        wait_until(lambda: any(tmp_path.glob("*.pid")))
        assert any(scratch.iterdir())
        # A terminal signals the whole group, and `kill` only the one process.
        (os.killpg if name in ("SIGINT", "SIGHUP") else os.kill)(process.pid, getattr(signal, name))
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode not in (0, 1)
    wait_until(lambda: not is_running(next(tmp_path.glob("*.pid")).stem))
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("writable", [True, False])
def test_concurrent_runs_with_empty_jit_cache(writable, tmp_path):
    for package in ROOT / "refkern", ROOT / "kernels" / "refkern_kernels":
        shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    if not writable:  # Permissions do not stop root, but a file at the path of each cache directory does.
        for path in tmp_path / "home", *(module.with_name("__pycache__") for module in tmp_path.rglob("__init__.py")):
            path.touch()
    environment = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path / "home"), "REFKERN_COMPILE_AFTER": "0"}
    command = [*REFKERN, "run", ROOT / "golden" / "tflite" / "conv_2d_float32.tflite"]
    runs = [subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) for _ in "ab"]
    assert [(run.communicate()[0], run.returncode) for run in runs] == [(run_cli(*command[3:]).stdout, 0)] * 2
    assert any(tmp_path.rglob("*.nbi")) == writable


def test_usage_error_is_one_json_object():
    result = run_cli("extract", MODEL, "-o", "unused", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (
        2,
        {"findings": [], "error": "Missing option '--op'."},
    )
