"""Real AArch64 runtimes under QEMU. REFKERN_ARM64 names an existing output directory of tools/setup_arm64.py."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import refkern
from refkern.runtimes.allowances import get_allowances
from refkern.runtimes.session import Session
from tests.formats.tflite.arm64.cases import CASES, RECORDED_OUTPUTS, record_outputs, run_in_session
from tests.support import FAILURES, ROOT, assert_model_matches, gather_cases
from tests.support.tflite_cases import build_case_model

pytestmark = pytest.mark.arm64


@pytest.fixture(scope="module")
def arm64_directory(tmp_path_factory):
    if existing_directory := os.environ.get("REFKERN_ARM64"):
        return Path(existing_directory)
    directory = tmp_path_factory.mktemp("arm64")
    subprocess.run([sys.executable, ROOT / "tools" / "setup_arm64.py", directory], check=True)
    return directory


def test_runtime_gives_the_recorded_outputs(arm64_directory):
    with np.load(RECORDED_OUTPUTS) as recorded:
        np.testing.assert_equal(record_outputs(arm64_directory), dict(recorded))


def test_builtin_kernels_round_alike_without_the_dot_product_extension(arm64_directory):
    cases = {name: replace(case, cpu="cortex-a53") for name, case in CASES.items() if case.runtime == "litert-builtin"}
    with np.load(RECORDED_OUTPUTS) as recorded:
        np.testing.assert_equal(record_outputs(arm64_directory, cases), {name: recorded[name] for name in cases})


def test_profile_reproduces_every_quantized_case(arm64_directory, subtests):
    cases = {
        name: case
        for name, case in gather_cases("tests.formats.tflite.cases").items()
        if name.startswith(("linear", "quantized", "recurrent_integer"))
        and not (case.rejected or case.expected or "litert-builtin" in case.without)
    }
    assert len(cases) > 300
    allowances = get_allowances("litert-builtin")
    with Session("litert-builtin", python=arm64_directory / "python-cortex-a76") as session:
        for name, case in cases.items():
            with subtests.test(name):
                content, feed = build_case_model(case)
                model = refkern.load(content)
                actual = run_in_session(session, content, feed, model.graph.outputs)
                assert assert_model_matches(model, feed, actual, like="litert-builtin-arm64", allowances=allowances)


def test_check_expects_the_profile_of_the_workers_architecture(arm64_directory):
    """This op rounds alike on both architectures, so only the worker's report can select the ARM profile."""
    content, feed = build_case_model(CASES["dense_gemv_int8"].case)
    report = refkern.check(content, feed, against="litert-builtin", python=arm64_directory / "python-cortex-a53")
    assert [op["bit_exact"]["profile"] for op in report.ops] == ["litert-builtin-arm64"]
    assert "XNNPACK" not in str(report)


def test_onnxruntime_on_arm64_does_not_saturate_pair_sums(arm64_directory):
    directory = FAILURES / "ort_u8s8_saturation"
    python = arm64_directory / "python-cortex-a76"
    report = refkern.check(directory / "model.onnx", directory / "input.npz", against="onnxruntime", python=python)
    assert {op["verdict"] for op in report.ops} == {"exact"}
