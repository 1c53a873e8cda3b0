"""No command replaces a file that the user did not mean it to, and no write is left incomplete."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import refkern
from refkern.cli import commands
from refkern.formats.onnx.builder import build_op_model
from refkern.io.tensor_files import write_arrays
from refkern.page import write_page
from tests.support import FAILURES

X = np.arange(6, dtype=np.float32)
MODEL = FAILURES / "missing_input" / "healthy.tflite"
NEGATION = build_op_model("Neg", [X])[0]
REPRODUCER_FILES = ["allowed.npz", "expected.npz", "input.npz", "model.onnx", "repro.py"]


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def invoke(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", [*REPRODUCER_FILES, "model.onnx.data"])
def test_reproducer_does_not_replace_user_file(name, tmp_path):
    (tmp_path / name).write_text("user content")
    for command in (
        lambda: refkern.extract(NEGATION, X, op=0, output=tmp_path),
        lambda: refkern.check(NEGATION, X, against={"y0": X}, repro=tmp_path),
    ):
        with pytest.raises(refkern.RefkernError, match=f"holds {name}, which refkern did not write"):
            command()
    assert read_tree(tmp_path) == {tmp_path / name: b"user content"}


def test_subdirectory_of_repro_is_validated_before_the_runtime_runs(tmp_path):
    for name in "op3", "tflite-NEG-float32-0":
        (tmp_path / name).mkdir()
        (tmp_path / name / "input.npz").write_text("user content")
    with pytest.raises(refkern.RefkernError, match="op3 holds"):
        refkern.check(NEGATION, X, against={"y0": -X}, repro=tmp_path)
    with pytest.raises(refkern.RefkernError, match="NEG-float32-0 holds"):
        refkern.conform(against="litert", python=str(tmp_path / "missing_python"), repro=tmp_path)


@pytest.mark.parametrize("name", REPRODUCER_FILES)
def test_reproducer_is_replaced_only_while_unmodified(name, tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    refkern.extract(NEGATION, X, op=0, output=tmp_path)
    refkern.extract(NEGATION, 2 * X, op=0, output=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "expected.npz")["y0"], -2 * X)
    assert sorted(os.listdir(tmp_path)) == sorted([*REPRODUCER_FILES, "notes.txt"])
    with (tmp_path / name).open("ab") as file:
        file.write(b"# edited\n")
    before = read_tree(tmp_path)
    with pytest.raises(refkern.RefkernError, match=f"holds {name},"):
        refkern.extract(NEGATION, X, op=0, output=tmp_path)
    assert read_tree(tmp_path) == before


def test_reproducer_of_another_format_leaves_no_stale_model(tmp_path):
    refkern.extract(MODEL, op=0, output=tmp_path)
    refkern.extract(NEGATION, X, op=0, output=tmp_path)
    assert sorted(os.listdir(tmp_path)) == REPRODUCER_FILES


@pytest.mark.parametrize("name", ["model.tflite", "model.keras", "notes.txt", "report.html"])
def test_npz_does_not_replace_another_file_type(name, tmp_path):
    shutil.copy(MODEL, tmp_path / "model.tflite")
    shutil.copy(shutil.make_archive(tmp_path / "archive", "zip", MODEL.parent), tmp_path / "model.keras")
    (tmp_path / "notes.txt").write_text("user content")
    write_page(refkern.run(NEGATION, X), tmp_path / "report.html")
    before = read_tree(tmp_path)
    with pytest.raises(refkern.RefkernError, match=r"is not an \.npz file"):
        refkern.run(NEGATION, X, output=tmp_path / name)
    assert read_tree(tmp_path) == before


def test_html_replaces_only_html(tmp_path):
    np.savez(input_path := tmp_path / "input.npz", x0=X)
    report = refkern.run(NEGATION, X)
    with pytest.raises(refkern.RefkernError, match="is not an HTML file"):
        write_page(report, input_path)
    with pytest.raises(refkern.RefkernError, match="is not an HTML file"):
        invoke("run", MODEL, "-o", tmp_path / "out.npz", "--html", input_path)
    np.testing.assert_array_equal(np.load(input_path)["x0"], X)
    assert os.listdir(tmp_path) == ["input.npz"]
    write_page(report, tmp_path / "report.html")
    write_page(refkern.run(NEGATION, X, precision="float16"), tmp_path / "report.html")
    assert "in float16" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("alias", ["out", "./directory/../out", "symlink", "hard_link"])
def test_one_path_for_two_outputs_is_refused(alias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("directory")
    os.symlink("out", "symlink")
    if alias == "hard_link":
        (tmp_path / "out").touch()
        os.link("out", alias)
    with pytest.raises(refkern.RefkernError, match="both write to"):
        invoke("run", MODEL, "-o", "out", "--html", alias)
    assert not any(read_tree(tmp_path).values())


@pytest.mark.parametrize("html", ["faults", "faults/repro.py", "faults/model.tflite"])
def test_html_may_not_be_part_of_the_reproducer(html, tmp_path):
    with pytest.raises(refkern.RefkernError, match="both write to"):
        invoke("check", MODEL, "--against", "litert", "--repro", tmp_path / "faults", "--html", tmp_path / html)


def test_replaced_file_keeps_its_mode_and_its_symlink(tmp_path):
    refkern.extract(NEGATION, X, op=0, output=tmp_path)
    (tmp_path / "out.npz").touch(0o600)
    (tmp_path / "link.npz").symlink_to("out.npz")
    (tmp_path / "repro.py").chmod(0o750)
    refkern.extract(NEGATION, X, op=0, output=tmp_path)
    refkern.run(NEGATION, X, output=tmp_path / "link.npz")
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("out.npz", "repro.py")] == [0o600, 0o750]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y0"], -X)


def test_concurrent_writers_leave_one_complete_file(tmp_path):
    path = tmp_path / "out.npz"
    script = "import sys, pathlib, numpy; from refkern.io.tensor_files import write_arrays\n"
    script += "for _ in range(50): write_arrays(pathlib.Path(sys.argv[1]), {'y': numpy.full(50_000, -1)})"

    def write_until_process_exits(value):
        while True:
            write_arrays(path, {"y": np.full(50_000, value)})
            assert np.ptp(np.load(path)["y"]) == 0
            if process.poll() is not None:
                return

    with subprocess.Popen([sys.executable, "-c", script, path]) as process, ThreadPoolExecutor() as executor:
        list(executor.map(write_until_process_exits, range(3)))
    assert (process.returncode, os.listdir(tmp_path)) == (0, ["out.npz"])


def test_concurrent_reproducers_are_not_mixed(tmp_path):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda gain: refkern.extract(NEGATION, gain * X, op=0, output=tmp_path), range(16)))
    np.testing.assert_array_equal(np.load(tmp_path / "expected.npz")["y0"], -np.load(tmp_path / "input.npz")["x0"])
    assert sorted(os.listdir(tmp_path)) == REPRODUCER_FILES


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
@pytest.mark.parametrize("arguments", [["show", MODEL], ["show", MODEL, "--json"], ["show", "--json"], ["--help"]])
def test_full_stdout_gives_one_line_and_exit_code_2(arguments):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "refkern", *arguments]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
