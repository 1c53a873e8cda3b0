"""No false positive on correct models, built here or public, under every runtime that runs them."""

import pytest

import refkern
from refkern.runtimes import RUNTIMES, SATURATION
from refkern.runtimes.session import Session
from tests.analysis.verification.built_models import BUILDERS
from tests.support import SHARED, needs_shared

# Here the runtime's own outputs are far from those of LiteRT or ONNX Runtime; see docs/runtime-quirks.md.
TRUE_FAULTS = {("tflm", "dtln_1_while_float.tflite"): "WHILE", ("openvino", "kaldi_qlstm_scan.onnx"): "Scan"}
PAIRS = [
    (runtime.name, path)
    for runtime in RUNTIMES.values()
    for path in sorted(SHARED.glob(f"models/{runtime.formats[0]}/*.{runtime.formats[0]}"))
]


@pytest.mark.parametrize("runtime", list(RUNTIMES))
def test_every_op_of_the_built_models_is_verified(runtime):
    with Session(runtime) as session:
        for build_model in BUILDERS[session.runtime.formats[0]]:
            report = refkern.check(build_model(), against=session)
            assert [str(finding) for finding in report.findings if finding.severity != "note"] == [], build_model
            assert {op.verdict for op in report.op_results} <= {"exact", "rounding"}, build_model
            assert report.coverage.verified >= 3, build_model


@needs_shared
@pytest.mark.parametrize("runtime", sorted({name for name, _ in PAIRS}))
def test_public_models_have_no_false_positive(runtime):
    checked = []
    with Session(runtime) as session:
        for path in (path for name, path in PAIRS if name == runtime):
            try:
                report = refkern.check(path, path.with_suffix(".npz"), against=session)
            except refkern.RefkernError as error:
                assert f"{runtime} refuses this model" in str(error)
                continue
            checked.append(path)
            faulty_op = TRUE_FAULTS.get((runtime, path.name))
            errors = [str(error) for error in report.errors if error.nodes[-1].op != faulty_op]
            assert [error for error in errors if SATURATION not in error] == [], path.name  # True on some CPUs.
            assert sum(op["verdict"] == "unchecked" for op in report.ops) < len(report.ops) / 10, path.name
    assert len(checked) >= 14


@needs_shared
def test_openvino_may_keep_the_fractions_of_16_bit_tensors():
    path = SHARED / "models/tflite/ds_cnn_small_int16x8.tflite"
    report = refkern.check(path, path.with_suffix(".npz"), against="openvino")
    assert report.errors == []
    assert all(op["verdict"] != "unchecked" for op in report.ops)
