"""Captures as a directory of dumps, or as one file."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import refkern
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Graph, Node, Tensor
from tests.support.cli import run_cli

X = np.linspace(-3, 4, 12, dtype=np.float32).reshape(2, 6)
NAMES = ("input:0", "model/neg/Neg;fused", "Output:0")
VALUES = (X, -X, np.abs(X))


def build_tflite_model(names=NAMES, outputs=None):
    tensors = {name: Tensor(name, X.dtype, X.shape) for name in names}
    nodes = [Node(0, "NEG", "", names[:1], names[1:2]), Node(1, "ABS", "", names[1:2], names[2:])]
    return write(Graph("", nodes, tensors, names[:1], outputs or names[2:]))


def build_dynamic_onnx_model():
    """The file declares no dtype or shape for the intermediate tensors, and two dynamic axes for the output."""
    nodes = [
        helper.make_node("Transpose", ["x"], ["/t/Transpose_output_0"]),
        helper.make_node("Cast", ["/t/Transpose_output_0"], ["onnx::Neg_2"], to=TensorProto.INT64),
        helper.make_node("Neg", ["onnx::Neg_2"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 6])
    y = helper.make_tensor_value_info("y", TensorProto.INT64, ["rows", "columns"])
    return helper.make_model(helper.make_graph(nodes, "", [x], [y]), opset_imports=[helper.make_opsetid("", 18)])


def write_dumps(directory, file_names, values=VALUES):
    for file_name, x in zip(file_names, values):
        (path := directory / file_name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.save(file, x) if path.suffix == ".npy" else file.write(x.tobytes())
    return directory


def get_verdicts(report):
    return [op["verdict"] for op in report.ops]


@pytest.mark.parametrize(
    "file_names",
    [
        ("input:0.npy", "model/neg/Neg;fused.npy", "Output:0.npy"),
        ("input_0.bin", "model_neg_Neg;fused.raw", "Output_0.BIN"),
        ("input.raw", "model_neg_Neg_fused.npy", "Output.bin"),
        ("0.bin", "001.npy", "#2.raw"),
        ("tensor_0.bin", "tensor_01.bin", "tensor_2.bin"),
    ],
)
def test_files_are_matched_by_name_or_index(tmp_path, file_names):
    write_dumps(tmp_path, [".DS_Store", "._1.bin", "Thumbs.db"])
    report = refkern.check(build_tflite_model(), against=write_dumps(tmp_path, file_names))
    assert get_verdicts(report) == ["exact", "exact"] and not report.findings
    write_dumps(tmp_path, file_names, (X, X, np.abs(X)))
    assert get_verdicts(refkern.check(build_tflite_model(), against=str(tmp_path))) == ["wrong", "exact"]


@pytest.mark.parametrize(("offset", "verdict"), [(0, "exact"), (1, "wrong")])
def test_undeclared_dtypes_and_shapes_come_from_the_oracle(tmp_path, offset, verdict):
    integers = X.T.astype(np.int64)
    file_names = ["x.bin", "t/Transpose_output_0.bin", "onnx__Neg_2.bin", "y.bin"]
    write_dumps(tmp_path, file_names, [X, X.T, integers, offset - integers])
    assert get_verdicts(refkern.check(build_dynamic_onnx_model(), against=tmp_path)) == ["exact", "exact", verdict]


@pytest.mark.parametrize(
    ("file_names", "values", "message"),
    [
        (["1.bin"], [X[0]], r"1\.bin has 24 bytes, expected 48 for 'model/neg/Neg;fused' float32\[2, 6\]"),
        (["0.bin", "2.bin"], [X[0], X], r"0\.bin has 24 bytes, expected 48"),
        (["2.bin", "Output.npy"], VALUES, r"2\.bin and Output\.npy both hold 'Output:0'"),
        (["layer.bin", "log.txt"], VALUES, r"Unmatched: 'layer\.bin', 'log\.txt'"),
        ([], [], "No captured array"),
    ],
)
def test_invalid_directory_raises(tmp_path, file_names, values, message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.check(build_tflite_model(), against=write_dumps(tmp_path, file_names, values))


def test_wrong_size_of_an_undeclared_tensor_names_the_file(tmp_path):
    write_dumps(tmp_path, ["_t_Transpose_output_0.raw"], [X.astype(np.float16)])
    with pytest.raises(refkern.RefkernError, match=r"output_0\.raw has 24 bytes, expected 48"):
        refkern.check(build_dynamic_onnx_model(), X, against=tmp_path)


@pytest.mark.parametrize(
    ("names", "file_name"),
    [(("x", "a/b", "a:b"), "a_b.bin"), (("x", "a/b", "a_b"), "a_b.bin"), (("x", "2", "y"), "2.bin")],
)
def test_ambiguous_file_name_raises(tmp_path, names, file_name):
    with pytest.raises(refkern.RefkernError, match=f"{file_name} is ambiguous"):
        refkern.check(build_tflite_model(names), X, against=write_dumps(tmp_path, [file_name]))


def test_similar_names_are_unambiguous_if_each_has_its_file(tmp_path):
    write_dumps(tmp_path, ["x.bin", "a/b.bin", "a_b.bin"])
    assert get_verdicts(refkern.check(build_tflite_model(("x", "a/b", "a_b")), against=tmp_path)) == ["exact"] * 2


def test_unmatched_files_are_named_in_a_note(tmp_path):
    write_dumps(tmp_path, ["0.bin", "1.bin", "ouput.bin"])
    report = refkern.check(build_tflite_model(), against=tmp_path)
    assert get_verdicts(report) == ["exact", "unchecked"] and "'ouput.bin'" in str(report)


@pytest.mark.parametrize(("file_name", "gain", "exit_code"), [("result.npy", 1, 0), ("result.bin", 1.01, 1)])
def test_one_file_is_the_only_output(tmp_path, file_name, gain, exit_code):
    (tmp_path / "model.tflite").write_bytes(build_tflite_model())
    write_dumps(tmp_path, ["x.bin", file_name], [X, gain * np.abs(X)])
    process = run_cli("check", tmp_path / "model.tflite", tmp_path / "x.bin", "--against", tmp_path / file_name)
    assert process.returncode == exit_code, process.stderr


def test_one_file_is_refused_for_two_outputs(tmp_path):
    write_dumps(tmp_path, ["result.bin"])
    with pytest.raises(refkern.RefkernError, match="the model has 2 outputs"):
        refkern.check(build_tflite_model(outputs=NAMES[1:]), X, against=tmp_path / "result.bin")
