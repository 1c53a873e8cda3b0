"""`check` over consecutive invocations: variables, recurrent state and KV caches."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.formats.tflite.metadata import TensorMetadata
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Graph, Node, Tensor
from refkern.runtimes import RUNTIMES
from refkern.runtimes.session import Session

RECURRENT_MODELS = sorted((Path(__file__).parents[3] / "golden" / "tflite").glob("recurrent*.tflite"))
LSTM = next(path for path in RECURRENT_MODELS if path.name == "recurrent-unidirectional_sequence_lstm.tflite")
X = np.float32([1, 2, 3, 4])
DECODER = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    graph (int64[1, N] input_ids, float[1, past_length, 1] past_key)
    => (float[1, total, 1] y, float[1, total, 1] present_key)
    <float[5, 1] table = {1, 2, 3, 4, 5}> {
        key = Gather(table, input_ids)  present_key = Concat <axis = 1> (past_key, key)  y = Sqrt(present_key)
    }""").SerializeToString()  # fmt: skip


def build_accumulator():
    """y = total + x, and then total = y."""
    tensors = {name: Tensor(name, X.dtype, X.shape) for name in ("x", "total", "y")}
    tensors["handle"] = Tensor("handle", shape=(), metadata=TensorMetadata(type_code=13))  # RESOURCE
    tensors["zeros"] = Tensor("zeros", X.dtype, X.shape, data=0 * X)
    handle = ("VAR_HANDLE", (), ("handle",), {"shared_name": "total"})

    def build_graph(rows, inputs=(), outputs=()):
        nodes = [Node(index, op, "", *fields) for index, (op, *fields) in enumerate(rows)]
        return Graph("", nodes, tensors, inputs, outputs)

    initializer = build_graph([handle, ("ASSIGN_VARIABLE", ("handle", "zeros"), ())])
    rows = [
        ("CALL_ONCE", (), (), {"init_subgraph": initializer}),
        handle,
        ("READ_VARIABLE", ("handle",), ("total",)),
        ("ADD", ("total", "x"), ("y",)),
        ("ASSIGN_VARIABLE", ("handle", "y"), ()),
    ]
    return write(build_graph(rows, ("x",), ("y",)))


@pytest.fixture
def patch_driver(tmp_path):
    """A driver that runs the statement `before` or `after` each run of the runtime's own."""

    def patch(runtime, before="pass", after="pass"):
        (path := tmp_path / "driver.py").write_text(
            f"""{RUNTIMES[runtime].driver_path.read_text()}
run_unpatched = run
def run(model_path, inputs, outputs, options):
    cache = options.get("cache", {{}})
    {before}
    results = run_unpatched(model_path, inputs, outputs, options)
    {after}
    return results
"""
        )
        return {"against": runtime, "driver": path}

    return patch


def test_correct_recurrent_ops_pass_every_step():
    with Session("litert") as session:
        for path in RECURRENT_MODELS:
            report = refkern.check(path, path.with_suffix(".input.npz"), against=session, steps=5)
            assert not report.findings, path.name
            assert "Verified 1 of 1 op for 5 steps" in report.format_headline()


def test_a_recurrent_op_that_loses_its_state_is_wrong_in_step_2(patch_driver, tmp_path):
    driver = patch_driver("litert", before="if cache: cache['interpreter'].reset_all_variables()")
    (error,) = refkern.check(LSTM, repro=tmp_path / "repro", **driver).errors
    assert (error.kind, error.attribution, error.to_json()["step"]) == ("wrong-op", "kernel", 2)
    assert "needs the state of earlier invocations" in error.message
    assert not refkern.check(LSTM, steps=1, **driver).errors


def test_a_driver_that_reloads_the_model_gets_no_error(patch_driver):
    report = refkern.check(
        build_accumulator(), X, **patch_driver("litert-builtin", before="options.pop('cache', None)")
    )
    (warning,) = report.findings
    assert (warning.severity, warning.to_json()["step"]) == ("warning", 2)
    assert "steps" not in report.format_headline()


def test_each_sample_starts_from_the_initial_state():
    report = refkern.check(build_accumulator(), samples=[{"x": X}, {"x": 2 * X}], against="litert-builtin")
    assert not report.findings
    assert "5 of 5 ops on 2 samples for 2 steps" in report.format_headline()


def test_a_wrong_read_names_its_step(patch_driver):
    fault = "if 'total' in results and results['total'][0] == 2: results['total'] += 1; results['y'] += 1"
    report = refkern.check(build_accumulator(), X, steps=3, **patch_driver("litert-builtin", after=fault))
    assert [(error.nodes[0].op, error.to_json()["step"]) for error in report.errors] == [("READ_VARIABLE", 3)]


def test_a_capture_of_a_later_invocation_is_verified_from_its_state():
    model = build_accumulator()
    report = refkern.check(model, against={"x": X, "total": 2 * X, "y": 3 * X})
    assert not report.errors and report.outputs_agree
    assert [op["verdict"] for op in report.ops[2:4]] == ["unchecked", "exact"]
    (error,) = refkern.check(model, against={"x": X, "total": 2 * X, "y": 4 * X}).errors
    assert error.nodes[0].op == "ADD"
    (error,) = refkern.check(model, against={"x": X, "y": 3 * X}).errors
    assert "assumes the model's initial state" in error.message


def test_a_kv_cache_is_fed_back(patch_driver):
    """The prompt has 16 tokens, so the cache has 18 after step 3."""
    fault = "if 'y' in results and results['y'].shape[1] >= 18: results['y'] += 1"
    report = refkern.check(DECODER, steps=4, **patch_driver("onnxruntime", after=fault))
    assert [(error.nodes[0].op, error.to_json()["step"]) for error in report.errors] == [("Sqrt", 3)]
