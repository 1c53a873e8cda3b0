"""State that persists between runs: variables, resources and random streams."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import refkern
from refkern.formats.tflite.builder import build_op_model, make_constant, make_output
from refkern.formats.tflite.writer import write
from refkern.inputs.generation import generate_inputs
from refkern_kernels import counter_random
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded
from tests.formats.tflite.cases import random, recurrent, recurrent_integer, state
from tests.support import SHARED, DataGenerator, assert_model_matches, needs_shared
from tests.support.tflite_cases import build_case_model
from tests.support.tflite_graphs import build_graph
from tests.support.tflite_runtimes import RESOLVERS, run_on_runtime

STATEFUL = [
    case
    for case in recurrent.CASES + recurrent_integer.CASES + random.CASES
    if not case.rejected and "litert-ref" not in case.without and case.options.get("kernel_type") != 1
]


def create_interpreter(content):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=RESOLVERS["litert-ref"])
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, feed):
    for details, x in zip(interpreter.get_input_details(), feed.values(), strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    return {details["name"]: interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()}


@pytest.mark.parametrize("case", STATEFUL, ids=lambda case: case.op)
def test_later_runs_match_litert_until_a_reset(case):
    content, feed = build_case_model(case)
    model, interpreter = refkern.load(content), create_interpreter(content)
    variables = {details["name"]: details["index"] for details in interpreter.get_tensor_details()}
    first = refkern.load(content).run(feed)
    for _ in range(5):
        assert assert_model_matches(model, feed, invoke(interpreter, feed)) == 1
        # A bound covers one run, so a float variable starts the next from what LiteRT holds.
        for tensor in model.graph.tensors.values():
            if tensor.is_variable and tensor.dtype == np.float32:
                actual = interpreter.get_tensor(variables[tensor.name]).reshape(model.state[tensor].shape)
                assert np.corrcoef(actual.ravel(), model.state[tensor].ravel())[0, 1].round(2) == 1
                model.state[tensor] = actual
    model.reset()
    np.testing.assert_equal(model.run(feed), first)


def test_signatures_share_their_variables():
    node_specs = [("CALL_ONCE", "", "", {"init_subgraph": state.START}), state.HANDLE, ("READ_VARIABLE", "v", "y")]
    add, peek = replace(state.ACCUMULATE, aliases={"amount": "x"}), build_graph("", node_specs, "y", y=state.VECTOR)
    content = write(add, {"add": add, "peek": peek})
    model, interpreter = refkern.load(content), create_interpreter(content)
    for signature, total in ("peek", [10, 20]), ("add", [11, 22]), ("add", [12, 24]), ("peek", [12, 24]):
        feed = {"amount": np.float32([1, 2])} if signature == "add" else {}
        assert interpreter.get_signature_runner(signature)(**feed)["y"].tolist() == total
        y = model.run(feed, signature=signature)["y"]
        assert y.tolist() == total
        y[:] = 0  # A caller's changes must not reach the variable.
    model.reset()
    assert model.run(signature="peek")["y"].tolist() == [10, 20]


def test_a_dynamic_batch_can_change_between_runs():
    case = recurrent_integer.make_lstm_case(recurrent.SEQUENCE_LSTM, "")
    graph, feed = build_op_model(case.op, *case.arguments, **case.options)
    (expected,) = run_on_runtime("litert-ref", write(graph), [feed["x0"]])
    graph.tensors["x0"].shape = (None, None, recurrent_integer.SIZE)
    model = refkern.load(write(graph))
    np.testing.assert_array_equal(model.run(feed["x0"][:1, :7])["y0"], expected[:1, :7])
    np.testing.assert_array_equal(model.run(feed)["y0"], expected)


def test_normal_numbers_follow_the_stream_of_litert():
    def build_random_model(op):
        return write(build_op_model(op, [make_constant([1000])], [make_output(np.float32)], seed=3, seed2=8)[0])

    (uniform,), (normal,) = (
        run_on_runtime("litert-ref", build_random_model(op), []) for op in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
    )
    bound = counter_random.box_muller(Bounded(uniform, 0.0, Arithmetic.of(np.float32)))
    for values in normal, refkern.load(build_random_model("RANDOM_STANDARD_NORMAL")).run()["y0"]:
        assert (np.abs(values - bound.value) <= bound.error).all()


@needs_shared
@pytest.mark.parametrize("name", ["keyword_svdf_int8", "mnist_lstm_int8", "micro_wake_word_alexa_v1_int8"])
def test_streaming_models_match_litert_step_by_step(name):
    model, data = refkern.load(SHARED / f"models/tflite/{name}.tflite"), DataGenerator()
    produced = tuple(name for name in model.graph.producers if model.graph.tensors[name].dtype is not None)
    interpreter = create_interpreter(write(replace(model.graph, outputs=produced)))
    for _ in range(12):
        feed = {name: data.random.permuted(x) for name, x in generate_inputs(model.graph).items()}
        expected = model.run(feed, keep_all=True)
        np.testing.assert_equal([expected[name] for name in produced], list(invoke(interpreter, feed).values()))


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_small_fault_late_in_a_long_sequence_is_found(hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent, "data", DataGenerator())
    monkeypatch.setattr(recurrent, "UNITS", 64)
    monkeypatch.setattr(recurrent, "STEPS", 150)
    content, feed = build_case_model(
        recurrent.make_lstm_case(recurrent.SEQUENCE_LSTM, recurrent.make_sequence(False), hybrid, "")
    )
    (y,) = run_on_runtime("litert-ref", content, list(feed.values()))
    for fault, verdict in (0, "rounding"), (0.01, "wrong"):
        y[0, -1] += fault
        np.savez(tmp_path / "tensors.npz", **feed, y0=y)
        report = refkern.check(refkern.load(content), feed, against=str(tmp_path / "tensors.npz"))
        assert report.to_json()["ops"][0]["verdict"] == verdict
