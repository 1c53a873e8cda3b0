"""TensorFlow 1 and 2 control flow against TensorFlow. The values are multiples of 1/4, so every result is exact."""

import numpy as np
import pytest

import refkern
from tests.formats.tensorflow.graphs import BUILDERS, X, build_frozen_graph
from tests.formats.tensorflow.runtime import run_tensorflow


def make_feed(flag, x=X):
    return {"x:0": x, "flag:0": np.array(flag)}


@pytest.mark.parametrize("name", BUILDERS)
def test_result_matches_before_and_after_writing(name):
    model = refkern.load(build_frozen_graph(name))
    assert model.graph.outputs == ("y:0",)
    written = model.format.write(model.file, model.graph)
    for inputs in make_feed(True), make_feed(False), make_feed(True, -X):
        expected = run_tensorflow(build_frozen_graph(name), inputs, ["y:0"])["y:0"]
        for result in model.run(inputs), refkern.load(written).run(inputs), run_tensorflow(written, inputs, ["y:0"]):
            np.testing.assert_array_equal(result["y:0"], expected, strict=True)


@pytest.mark.parametrize("name", ["branches-v1", "loop_in_branch-v1", "nested_loops-v1"])
@pytest.mark.parametrize("flag", [True, False])
def test_the_same_tensors_are_dead(name, flag):
    model = refkern.load(build_frozen_graph(name))
    actual, expected = (
        model.run(make_feed(flag), keep_all=True),
        run_tensorflow(build_frozen_graph(name), make_feed(flag), model.graph.producers),
    )
    assert set(actual) - set(make_feed(flag)) == set(expected)


@pytest.mark.parametrize("style", ["v1", "v2"])
def test_observers_see_each_iteration(style):
    seen = []

    def record_iteration(executor, operands, results, frame):
        if executor.node.op == "Mul":
            seen.append(tuple(inner.iteration for inner in frame.path if inner.iteration is not None))

    refkern.load(build_frozen_graph(f"nested_loops-{style}")).run(make_feed(False), observer=record_iteration)
    assert seen == [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]


@pytest.mark.parametrize("name", BUILDERS)
def test_check_passes_tensorflow(name):
    model = refkern.load(build_frozen_graph(name))
    captured = run_tensorflow(build_frozen_graph(name), make_feed(True), model.graph.producers)
    verdicts = {row["verdict"] for row in refkern.check(model, make_feed(True), against=captured).to_json()["ops"]}
    assert verdicts - {"unchecked"} == {"exact"}


@pytest.mark.parametrize("style", ["v1", "v2"])
def test_loops_have_a_limit(style, monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ITERATIONS", "5")
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ITERATIONS"):
        refkern.load(build_frozen_graph(f"nested_loops-{style}")).run(make_feed(True))
