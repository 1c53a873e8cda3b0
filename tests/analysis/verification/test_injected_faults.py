"""A fault injected in one op is reported at that op and no other."""

import numpy as np
import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from tests.support import FAILURES, SHARED, faults, needs_shared

FLOAT = FAILURES / "bn_training_mode" / "healthy.tflite", FAILURES / "bn_training_mode" / "input.npz"
QUANTIZED = (
    FAILURES / "tfl_int8_conv_2d_rounding" / "model.tflite",
    FAILURES / "tfl_int8_conv_2d_rounding" / "input.npz",
)


def get_public_files(name):
    return SHARED / "models" / name, (SHARED / "models" / name).with_suffix(".npz")


def inject_fault(files, fault, target_index=0):
    model = refkern.load(files[0])
    index = faults.find_injection_targets(model, files[1], fault)[target_index]
    return model, index, faults.capture_with_fault(model, files[1], fault, index)


@pytest.mark.parametrize(
    ("files", "fault", "text"),
    [
        (FLOAT, faults.round_weights_to_float16, "rounded to float16"),
        (FLOAT, faults.scale_one_channel, "1.01 times the expected one"),
        (FLOAT, faults.scale_one_channel, "only in channel"),
        (FLOAT, faults.shift_padding, "differ by more than rounding allows"),
        (QUANTIZED, faults.truncate_result, "truncation in place of rounding"),
        (QUANTIZED, faults.add_one_lsb, "1 LSB too high"),
        pytest.param(
            get_public_files("onnx/ultraface_rfb_320.onnx"),
            faults.change_epsilon,
            "BatchNormalization",
            marks=needs_shared,
        ),
        pytest.param(
            get_public_files("onnx/mlperf_kws_qdq.onnx"), faults.truncate_result, "QuantizeLinear", marks=needs_shared
        ),
        pytest.param(
            get_public_files("tflite/person_detect_int8.tflite"), faults.shift_padding, "CONV_2D", marks=needs_shared
        ),
    ],
)
@pytest.mark.parametrize("target_index", [0, -1])
def test_the_fault_is_reported_at_its_op(files, fault, text, target_index):
    model, index, tensors = inject_fault(files, fault, target_index)
    report = refkern.check(model, against=tensors)
    assert [op["index"] for op in report.ops if op["verdict"] == "wrong"] == [index]
    assert text in report.errors[0].message
    with pytest.raises(AssertionError, match=f"op {index} "):
        report.raise_for_errors()


def test_two_faults_show_in_one_run():
    model = refkern.load(FLOAT[0])

    def inject(executor, operands, results, frame):
        if executor.node.index in (2, 7):
            results[0] = results[0] * np.float32(1.001)

    report = refkern.check(model, against=model.run(FLOAT[1], keep_all=True, observer=inject))
    assert [error.nodes[0].index for error in report.errors] == [2, 7]


def test_a_partial_capture_reports_the_uncaptured_ops_together():
    model, index, tensors = inject_fault(FLOAT, faults.scale_one_channel, 4)
    uncaptured = [node.outputs[0] for node in model.graph.nodes[index - 1 : index + 1]]
    report = refkern.check(model, against={name: x for name, x in tensors.items() if name not in uncaptured})
    assert [[node.index for node in error.nodes] for error in report.errors] == [[index + 1, index, index - 1]]
    assert [op["index"] for op in report.ops if op["verdict"] == "unchecked"] == [index - 1, index]


def test_float16_arithmetic_is_a_warning_unless_declared():
    model = refkern.load(FLOAT[0])
    tensors = model.run(FLOAT[1], keep_all=True, precision="float16")
    assert [finding.kind for finding in refkern.check(model, FLOAT[1], against=tensors).findings] == [
        "reduced-precision"
    ]
    assert refkern.check(model, FLOAT[1], against=tensors, arithmetic="float32").errors
    assert not refkern.check(model, FLOAT[1], against=tensors, float16=True).findings


def test_an_unknown_rule_within_the_bound_is_rounding():
    model = refkern.load(QUANTIZED[0])

    def round_with_dither(executor, operands, results, frame):
        (unrounded,) = model.format.compute_unrounded(executor, operands)
        results[0] = (
            np.rint(unrounded + np.random.default_rng(0).uniform(-0.2, 0.2, unrounded.shape))
            .clip(-128, 127)
            .astype(np.int8)
        )

    (op,) = refkern.check(model, against=model.run(QUANTIZED[1], keep_all=True, observer=round_with_dither)).ops
    assert op["verdict"] == "rounding"
    assert "unknown rule" in op["reason"]


def test_a_spurious_nan_is_an_error():
    model = refkern.load(FLOAT[0])
    tensors = model.run(FLOAT[1], keep_all=True)
    tensors[model.graph.outputs[0]].flat[0] = np.nan
    (error,) = refkern.check(model, against=tensors).errors
    assert error.nodes[0].index == model.graph.nodes[-1].index
    assert "NaN" in error.message


def test_a_wrapped_accumulator_is_named():
    a, b = np.full((2, 9), 120, np.uint8), np.arange(36, dtype=np.int8).reshape(9, 4) + 60
    model, feed = build_op_model("MatMulInteger", [a, b])
    wrapped = (a.astype(np.int32) @ b).astype(np.int16).astype(np.int32)
    assert "wraps around at 16 bits" in refkern.check(model, feed, against={"y0": wrapped}).errors[0].message


def test_a_tensor_overwritten_after_use_leaves_its_consumers_correct():
    model = refkern.load(FLOAT[0])
    tensors = model.run(FLOAT[1], keep_all=True)
    tensors[model.graph.nodes[2].outputs[0]] *= np.float32(1.01)
    assert [error.nodes[0].index for error in refkern.check(model, against=tensors).errors] == [2]


@needs_shared
def test_an_offset_of_one_lsb_is_wrong_behind_an_uncaptured_op():
    model, index, tensors = inject_fault(get_public_files("tflite/person_detect_int8.tflite"), faults.add_one_lsb, 2)
    del tensors[model.graph.nodes[index].inputs[0]]
    assert [error.nodes[0].index for error in refkern.check(model, against=tensors).errors] == [index]
