"""The AArch64 profiles against recorded outputs, which needs no emulator."""

import numpy as np
import pytest

import refkern
from tests.formats.tflite.arm64.cases import CASES, RECORDED_OUTPUTS
from tests.support.tflite_cases import build_case_model
from tests.support.tflite_runtimes import run_on_runtime


def load_recorded_output(name):
    with np.load(RECORDED_OUTPUTS) as outputs:
        return outputs[name]


@pytest.mark.parametrize("name", CASES)
def test_profile_reproduces_recorded_output(name):
    (content, feed), runtime = build_case_model(CASES[name].case), CASES[name].runtime
    model, recorded = refkern.load(content), load_recorded_output(name)
    (arm64_output,), (x86_output,) = (model.run(feed, like=like).values() for like in (CASES[name].profile, runtime))
    np.testing.assert_array_equal(arm64_output, recorded, strict=True)
    assert np.array_equal(x86_output, recorded) != CASES[name].differs_from_x86


def check_capture(name, output):
    content, feed = build_case_model(CASES[name].case)
    return refkern.check(content, feed, against={"y0": output})


def test_verdict_names_the_rule_and_the_profile():
    report = check_capture("conv_int8", load_recorded_output("conv_int8"))
    (op,) = report.ops
    assert op["bit_exact"] == {"profile": "litert-builtin-arm64", "rule": "fixed-point single rounding, ties up"}
    assert "rounding: bit-exact with fixed-point single rounding, ties up" in str(report)
    assert "Bit-exact with profile litert-builtin-arm64: 1 of 1 op." in str(report)


@pytest.mark.parametrize("name", CASES)
def test_check_accepts_recorded_output(name):
    output = load_recorded_output(name)
    (op,) = check_capture(name, output).ops
    assert op["verdict"] in ("exact", "rounding")
    assert "bit_exact" in op or output.dtype == np.float32


def test_result_of_no_known_rule_is_not_called_bit_exact():
    content, feed = build_case_model(CASES["conv_int8"].case)
    (ties_to_even,) = run_on_runtime("litert", content, list(feed.values()))
    ties_up = load_recorded_output("conv_int8")
    report = check_capture("conv_int8", np.concatenate([ties_to_even[:, :2], ties_up[:, 2:]], axis=1))
    (op,) = report.ops
    assert op["verdict"] == "rounding"
    assert "bit_exact" not in op
    assert "bit-exact" not in str(report).lower()


def test_exact_verdict_names_the_rule():
    (op,) = refkern.check(*build_case_model(CASES["conv_int8"].case), against="tflm").ops
    assert op["verdict"] == "exact"
    assert op["bit_exact"] == {"profile": "tflm", "rule": "fixed-point double rounding, ties away from zero"}
