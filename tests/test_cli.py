"""The command line as a script sees it: exit codes, JSON, files, and what is imported."""

import gzip
import inspect
import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import refkern
from refkern.cli import commands
from refkern.formats.onnx.builder import Constant, build_op_model
from tests.support import FAILURES, SHARED, needs_shared
from tests.support.cli import INPUT, MODEL, run_cli


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        (["run", MODEL, INPUT], 0),
        (["run", FAILURES / "where_as_mul" / "bad.onnx", FAILURES / "where_as_mul" / "input.npz"], 1),
        (["check", MODEL, INPUT, "--against", "litert"], 0),
        (["diff", MODEL, MODEL.with_suffix(".onnx"), INPUT], 0),
        (["lint", MODEL.with_name("bad.tflite")], 1),
        (["show", MODEL], 0),
        (["explain", "softmax"], 0),
    ],
)
def test_json_is_one_strict_object(arguments, exit_code):
    process = run_cli(*arguments, "--json")
    assert process.returncode == exit_code, process.stderr
    assert any(finding["severity"] == "error" for finding in parse_strict_json(process.stdout)["findings"]) == bool(
        exit_code
    )


def test_ops_lists_each_format():
    listed = parse_strict_json(run_cli("ops", "--json").stdout)
    assert list(listed) == ["tflite", "onnx", "tensorflow"]
    assert all(op in names for op, names in zip(["CONV_2D", "Conv", "Conv2D"], listed.values()))


def test_all_writes_every_tensor_and_check_reads_them(tmp_path):
    assert run_cli("run", MODEL, INPUT, "--all", "-o", tmp_path / "all.npz").returncode == 0
    assert set(refkern.load(MODEL).graph.producers) <= set(np.load(tmp_path / "all.npz"))
    assert {op["verdict"] for op in refkern.check(MODEL, against=tmp_path / "all.npz").ops} == {"exact"}


def test_an_input_is_never_overwritten(tmp_path):
    shutil.copy(INPUT, copy := tmp_path / "input.npz")
    process = run_cli("run", MODEL, copy, "-o", copy)
    assert (process.returncode, copy.read_bytes()) == (2, INPUT.read_bytes())


def test_unsupported_ops_are_listed_together_before_anything_is_written(tmp_path):
    model, _ = build_op_model("Frobnicate", [np.zeros(2, np.float32)])
    model.graph.node.add(op_type="Twiddle\x1b[2J", input=["y0"], output=["z"])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    process = run_cli("run", tmp_path / "model.onnx", "-o", tmp_path / "out.npz")
    assert process.returncode == 2
    assert "op 0 Frobnicate" in process.stderr
    assert "op 1 Twiddle\\x1b[2J" in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def build_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner/net.tflite", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (b"", "empty"),
        (MODEL.read_bytes()[:3000], "truncated"),
        (MODEL.with_suffix(".onnx").read_bytes()[:3000], "truncated"),
        (gzip.compress(MODEL.read_bytes()), "archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_model_file_type_is_identified(content, message, tmp_path):
    (tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(tmp_path / "model.tflite")


def test_only_tflite_model_in_a_zip_archive_is_loaded(tmp_path):
    (tmp_path / "model.tflite").write_bytes(build_zip(MODEL.read_bytes()))
    np.testing.assert_equal(refkern.load(tmp_path / "model.tflite").run(INPUT), refkern.load(MODEL).run(INPUT))


def test_format_is_detected_from_content(tmp_path):
    shutil.copy(MODEL, disguised := tmp_path / "моя модель.ONNX")
    assert not refkern.check(disguised, INPUT, against="litert").errors


@pytest.mark.parametrize("command", ["run", "show", "lint"])
def test_small_tflite_model_imports_no_large_library(command):
    imported = {
        line.rpartition("|")[2].strip()
        for line in run_cli(command, MODEL, python_options=["-X", "importtime"]).stderr.splitlines()
    }
    assert "numpy" in imported
    assert not imported & {"numba", "onnx", "ml_dtypes", "tensorflow", "ai_edge_litert"}


@needs_shared
def test_all_omits_resource_handles(tmp_path):
    model = SHARED / "models" / "tflite" / "micro_wake_word_alexa_v1_int8.tflite"
    refkern.run(model, keep_all=True, output=tmp_path / "all.npz")
    handles = {node.outputs[0] for node in refkern.load(model).graph.nodes if node.op == "VAR_HANDLE"}
    assert set(refkern.load(model).graph.producers) - set(np.load(tmp_path / "all.npz")) == handles


def invoke(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("command", ["show", "lint", "run"])
def test_fail_on_warning_gives_exit_code_1(command, tmp_path):
    model, _ = build_op_model("Frobnicate", [np.zeros(2, np.float32)], domain="com.microsoft")
    if command == "run":
        model, _ = build_op_model("Mul", [np.zeros(64, np.float32), Constant(np.float32(3e38))])
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert [invoke(command, path, *flags).exit_code for flags in ([], ["--fail-on", "warning"])] == [0, 1]
    with pytest.raises(AssertionError, match="warning: "):
        getattr(refkern, command)(path, fail_on="warning").raise_for_errors()


def test_every_command_with_findings_takes_fail_on():
    for name in commands.commands.keys() - {"ops"}:
        assert "--fail-on" in invoke(name, "--help").stdout
        assert "fail_on" in inspect.signature(getattr(refkern, name)).parameters


@pytest.mark.parametrize(
    ("text", "exit_code"), [("100%", 0), ("0.9", 0), ("90", 2), ("101%", 2), ("nan", 2), ("most", 2)]
)
def test_min_coverage_is_a_percentage_or_a_fraction(text, exit_code):
    assert invoke("diff", MODEL, MODEL, INPUT, "--min-coverage", text).exit_code == exit_code


def test_nothing_verified_gives_exit_code_2_and_a_message(tmp_path):
    model, _ = build_op_model("Mul", [np.zeros(2, np.float32), Constant(np.float32(np.nan))])
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    result = invoke("diff", path, path, "--json", "--html", tmp_path / "report.html")
    assert (result.exit_code, result.stderr) == (2, f"refkern: {parse_strict_json(result.stdout)['error']}\n")
    assert "Verified 0 of 1 output</span>" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("value", [3.5, ["a"], np.ones(3)], ids=repr)
@pytest.mark.parametrize("parameter", ["model", "output", "like", "precision", "fail_on"])
def test_argument_of_a_wrong_type_raises_refkern_error(parameter, value):
    with pytest.raises(refkern.RefkernError):
        refkern.run(**{"model": MODEL, parameter: value})


def test_text_lists_only_the_first_items_of_a_long_sequence():
    model, feed = build_op_model("SplitToSequence", [np.arange(50, dtype=np.float32)])
    report = refkern.run(model, feed)
    assert "[19]: float32[1]" in str(report) and "[20]" not in str(report)
    assert "has 30 more items" in str(report)
    assert len(report.to_json()["outputs"]) == 50
