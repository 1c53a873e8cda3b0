"""Inputs as users really save them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import refkern
from refkern.formats.onnx import builder as onnx_builder
from refkern.formats.tflite.builder import build_op_model, make_input, make_output, make_quantization
from refkern.formats.tflite.writer import write
from tests.support import DataGenerator

X = DataGenerator().floats(1, 4, 5, 3)


def build_negation_model(x=X):
    return write(build_op_model("NEG", [make_input(x)], [make_output(x.dtype, shape=x.shape)])[0])


def build_dequantize_model(scale, zero_point):
    x = make_input(np.zeros((1, 4), np.int8), make_quantization(scale, zero_point))
    return write(build_op_model("DEQUANTIZE", [x], [make_output(np.float32, shape=(1, 4))])[0])


@pytest.mark.parametrize(
    ("saved", "note"),
    [
        (X.astype(float), "cast"),
        (np.asfortranarray(X), "Fortran"),
        (X.astype(">f4"), "big-endian"),
        (X[0], "batch axis"),
    ],
)
def test_other_dtype_or_memory_layout_gives_the_same_result_with_a_note(saved, note, tmp_path):
    np.save(tmp_path / "x.npy", saved)
    report = refkern.run(build_negation_model(), [tmp_path / "x.npy"])
    np.testing.assert_array_equal(report.outputs["y0"], -X, strict=True)
    assert note in str(report)


def test_every_way_to_name_an_input(tmp_path):
    model, _ = onnx_builder.build_op_model("Sub", [X, X])
    directory = tmp_path / "a=b ü"
    directory.mkdir()
    np.save(one := directory / "one.npy", X)
    (two := directory / "two.pb").write_bytes(onnx.numpy_helper.from_array(2 * X).SerializeToString())
    np.savez(named := directory / "named.npz", **{"x1:0": 2 * X, "x0": X, "label": [3]})
    np.savez(unnamed := directory / "unnamed.npz", X, 2 * X)
    for inputs in [one, two], [f"x1={two}", one], [named], [unnamed], {"x1": 2 * X, "x0": X}:
        np.testing.assert_array_equal(refkern.load(model).run(inputs)["y0"], -X)
    assert "'label' is not an input" in str(refkern.run(model, named))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X.transpose(0, 3, 1, 2), r"NCHW where the model expects NHWC: save x.transpose\(0, 2, 3, 1\)"),
        (X[:, :2], r"expects float32\[1, 4, 5, 3\]"),
        ([X, X], "but got 2 unnamed"),
        ({"image": X}, "expects 'x0' .* but got 'image'"),
    ],
)
def test_mismatch_error_states_expected_input(inputs, message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(build_negation_model()).run(inputs)


@pytest.mark.parametrize("values", [[2**40], [0.5], [np.nan]])
def test_a_cast_that_would_change_integers_is_refused(values):
    with pytest.raises(refkern.RefkernError, match="would change values"):
        refkern.load(build_negation_model(np.zeros(1, np.int32))).run(np.array(values))


def test_an_integer_that_float64_cannot_hold_is_refused():
    with pytest.raises(refkern.RefkernError, match="would change values"):
        refkern.load(onnx_builder.build_op_model("Neg", [np.zeros(1)])[0]).run(np.array([2**53 + 1]))


def test_values_that_a_cast_makes_infinite_are_counted():
    report = refkern.run(build_negation_model(np.zeros(3, np.float32)), np.array([1e300, np.inf, 1.0]))
    assert any("1 of its 3 values are too large" in finding.message for finding in report.findings)


def test_float_values_are_quantized_with_a_note():
    report = refkern.run(build_dequantize_model(0.5, 10), np.array([[0.25, -0.25, 1.1, 99.0]]))
    assert report.outputs["y0"].tolist() == [[0.5, -0.5, 1.0, 58.5]]
    assert "1 of its 4 values lie outside" in str(report)


def test_quantized_values_saved_as_floats_are_not_requantized():
    outputs = refkern.load(build_dequantize_model(1 / 256, -128)).run(np.array([[-128.0, 0, 64, 127]]))
    assert outputs["y0"].tolist() == [[0, 0.5, 0.75, 255 / 256]]


def test_pickles_are_never_opened(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    with pytest.raises(refkern.RefkernError, match="pickled"):
        refkern.load(build_negation_model()).run(tmp_path / "x.npy")


def test_changing_a_result_does_not_change_the_model():
    model = refkern.load(onnx_builder.build_op_model("Neg", [onnx_builder.Constant(X)])[0])
    model.run()["y0"][...] = 0
    np.testing.assert_array_equal(model.run()["y0"], -X)


def test_input_given_twice_is_refused(tmp_path):
    np.savez(first := tmp_path / "first.npz", x0=X)
    np.savez(second := tmp_path / "second.npz", x0=2 * X)
    np.save(array := tmp_path / "x.npy", X)
    repeats = [first, second], [first, f"x0={array}"], [{"x0": X}, {"x0": X}], {"x0": X, "x0:0": 2 * X}
    for inputs in repeats:
        with pytest.raises(refkern.RefkernError, match="Input 'x0' is given twice"):
            refkern.load(build_negation_model()).run(inputs)


def test_unnamed_arrays_of_several_files_all_count(tmp_path):
    np.savez(first := tmp_path / "first.npz", X)
    np.savez(second := tmp_path / "second.npz", 3 * X)
    outputs = refkern.load(onnx_builder.build_op_model("Sub", [X, X])[0]).run([first, second])
    np.testing.assert_array_equal(outputs["y0"], X - 3 * X)
    assert refkern.run(build_negation_model(), [first, second]).sample_count == 2


def test_tensor_proto_is_matched_by_its_name(tmp_path):
    for name, value in ("x0", 10), ("x1", 1), ("other", 4):
        (tmp_path / name).write_bytes(onnx.numpy_helper.from_array(np.float32([value]), name).SerializeToString())
    model, _ = onnx_builder.build_op_model("Sub", [np.float32([0])] * 2)
    assert refkern.run(model, [tmp_path / "x1", tmp_path / "x0"]).outputs["y0"] == 9
    assert refkern.run(model, [f"x0={tmp_path / 'x1'}", f"x1={tmp_path / 'x0'}"]).outputs["y0"] == -9
    report = refkern.run(model, [tmp_path / "other", tmp_path / "x0"])
    assert report.outputs["y0"] == 6
    assert "matched by position" in str(report)


@pytest.mark.parametrize("value", [[[1, 2], [3]], None, [1, None], {"a": 1}, np.zeros(2, "V3"), ["a", "b"]], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_value_that_is_no_numeric_array_names_the_input(value, dtype):
    with pytest.raises(refkern.RefkernError, match="Input 'x0'"):
        refkern.run(build_negation_model(np.zeros(2, dtype)), {"x0": value})


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn])
def test_saved_low_precision_output_is_a_valid_input(dtype, tmp_path):
    x = np.array([0.5, -3], dtype)
    refkern.run(onnx_builder.build_op_model("Identity", [x])[0], x, output=tmp_path / "y.npz")
    cast, _ = onnx_builder.build_op_model("Cast", [x], to=onnx.TensorProto.FLOAT)
    assert refkern.run(cast, f"x0={tmp_path / 'y.npz'}").outputs["y0"].tolist() == [0.5, -3]
