"""`onnx.backend.test` on refkern. Select cases by name: pytest tests/formats/onnx/test_backend.py -k 'test_conv'."""

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import refkern
from refkern import onnx_backend
from refkern.formats.onnx.builder import build_op_model
from refkern.formats.onnx.format import FORMAT
from refkern.ir.graph import is_float_array
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded
from tests.support import gather_cases
from tests.support.onnx_node_cases import EXPECTED_FAILURES, get_case_inputs, load_node_cases

CASES = load_node_cases()
# Only the node cases: the suite's other groups download models.
SUITE = onnx.backend.test.BackendTest(onnx_backend, __name__).test_cases["OnnxBackendNodeModelTest"]()
# They are random, or take maps or sequences: see test_random_and_maps.py and test_control.py.
TESTED_ELSEWHERE = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
}
TESTED_ELSEWHERE |= {"CastMap", "DictVectorizer", "ConcatFromSequence", "SequenceAt", "SequenceErase"}


def get_marks(name):
    return [pytest.mark.xfail(reason=EXPECTED_FAILURES[name], strict=True)] if name in EXPECTED_FAILURES else []


@pytest.mark.parametrize("name", [pytest.param(name, marks=get_marks(name)) for name in CASES])
def test_node_case(name):
    if "image_decoder" in name:
        pytest.importorskip("PIL")
    getattr(SUITE, f"{name}_cpu")()


def test_loop_with_scalar_in_sequence():
    inputs, expected = CASES["test_loop16_seq_none"].data_sets[0]
    np.testing.assert_equal(list(onnx_backend.run_model(CASES["test_loop16_seq_none"].model, inputs)), expected)


def assert_has_bound(executor, operands, results, frame):
    if executor.adapter.kind not in ("rounded", "native") or not any(map(is_float_array, operands)):
        return
    dtype = next(x.dtype for x in [*results, *operands] if is_float_array(x))
    for y, bound in zip(results, executor.compute_bounds(operands, Arithmetic.of(dtype))):
        if is_float_array(y) and y.size:
            assert isinstance(bound, Bounded), executor.node
            rounded = bound.value.astype(y.dtype)
            is_within_bound = (
                (np.abs(y.astype(float) - bound.value) <= bound.error) | (y == rounded) | np.isnan(bound.value)
            )
            assert y.shape == bound.shape and is_within_bound.all(), executor.node


# An expanded case repeats ops that have cases of their own.
@pytest.mark.parametrize("name", [name for name in CASES if "_expanded" not in name and "image_decoder" not in name])
def test_node_case_has_an_error_bound(name):
    refkern.load(CASES[name].model).run(get_case_inputs(CASES[name]), observer=assert_has_bound)


def test_every_op_has_a_case():
    table_ops = {case.op for case in gather_cases("tests.formats.onnx.cases").values() if not case.rejected}
    passing = {
        node.op_type for name, case in CASES.items() if name not in EXPECTED_FAILURES for node in case.model.graph.node
    }
    assert {adapter.op for adapter in FORMAT.registry} - table_ops - passing == TESTED_ELSEWHERE - passing


def test_every_standard_op_is_implemented():
    standard = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    missing = standard - {(adapter.domain, adapter.op) for adapter in FORMAT.registry}
    assert missing == {("ai.onnx.preview.training", "Gradient")}


def test_adapter_registrations_are_unique():
    keys = [(adapter.domain, adapter.op, adapter.since, adapter.types) for adapter in FORMAT.registry]
    assert len(keys) == len(set(keys))


def test_run_node():
    outputs = onnx_backend.run_node(helper.make_node("Sub", ["a", "b"], ["y"]), [np.int32([5, 7]), np.int32([1])])
    np.testing.assert_array_equal(outputs["y"], [4, 6])
    assert onnx_backend.run_node(helper.make_node("SequenceLength", ["s"], ["n"]), [[np.ones(1), np.ones(2)]]) == (2,)


def test_is_compatible_and_supported_devices():
    supported, unsupported = (build_op_model(op, [np.float32([1])])[0] for op in ("Relu", "Unheard"))
    assert onnx_backend.is_compatible(supported) and not onnx_backend.is_compatible(unsupported)
    with pytest.raises(refkern.RefkernError, match="CPU only"):
        onnx_backend.prepare(supported, "CUDA")
