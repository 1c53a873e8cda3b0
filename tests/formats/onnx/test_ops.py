"""Every ONNX case against ONNX Runtime, or against a result derived from the specification."""

import pytest

import refkern
from refkern.formats.onnx.builder import build_op_model
from refkern.runtimes.allowances import get_allowances
from tests.support import assert_model_matches, assert_warm_runs_agree, gather_cases
from tests.support.onnx_runtimes import run_onnxruntime

CASES = gather_cases("tests.formats.onnx.cases")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.rejected])
def test_matches_expected(name):
    case = CASES[name]
    proto, feed = build_op_model(case.op, *case.arguments, **case.options)
    expected = run_onnxruntime(proto.SerializeToString(), feed) if case.expected is None else case.expected
    model = refkern.load(proto)
    tensors = dict(zip(model.graph.outputs, expected))
    allowances = get_allowances("onnxruntime") if case.expected is None else None
    assert assert_model_matches(model, feed, tensors, allowances=allowances) == 1


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.rejected])
def test_warm_run_equals_first_run(name):
    case = CASES[name]
    assert_warm_runs_agree(*build_op_model(case.op, *case.arguments, **case.options))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rejected])
def test_rejection_names_node_and_cause(name):
    case = CASES[name]
    proto, feed = build_op_model(case.op, *case.arguments, **case.options)
    with pytest.raises(refkern.RefkernError, match=f"(?s)op 0 {case.op}.*{case.rejected}"):
        refkern.load(proto).run(feed)
