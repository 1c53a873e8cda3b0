"""`check` on several samples, on generated inputs, and on a runtime that does not repeat its results."""

import shlex

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.formats.tflite.builder import build_op_model, make_input, make_output
from refkern.formats.tflite.writer import write
from refkern.runtimes import RUNTIMES


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {text}').SerializeToString()


CHAIN = parse_model("(float[N, 4] x) => (float[N, 4] y) { a = Tanh(x) b = Neg(a) c = Exp(b) y = Sigmoid(c) }")
# It stands in for ONNX Runtime, whose import would take most of each test's time.
DRIVER = """
import os, numpy as np
OPS = {"a": ("x", np.tanh), "b": ("a", np.negative), "c": ("b", np.exp), "y": ("c", lambda c: 1 / (1 + np.exp(-c)))}

def version():
    return "fake 1"

def run(model_path, inputs, outputs, options):
    content, cache = open(model_path, "rb").read(), options.get("cache", {})
    if not cache:
        cache["runs"] = []
        print(len(outputs), file=open(os.path.join(os.path.dirname(__file__), "loads.txt"), "a"))
    cache["runs"].append(None)
    run_count, values = len(cache["runs"]), dict(inputs)
    is_fused = b"Neg" in content and b"Exp" in content and "b" not in outputs
    for name, (operand, function) in OPS.items():
        if operand in values and name not in values and not values.keys() >= set(outputs):
            x = values[operand]
            y = function(x.astype(float)).astype(np.float32)
            FAULT
            values[name] = y
    return {name: values[name] for name in outputs}
"""


@pytest.fixture
def check_with_fault(tmp_path):
    """The `fault` is a statement that may change `y`, the result named `name`."""

    def check(fault, *inputs, model=CHAIN, **options):
        (driver := tmp_path / "driver.py").write_text(DRIVER.replace("FAULT", fault))
        (loads := tmp_path / "loads.txt").unlink(missing_ok=True)
        report = refkern.check(model, list(inputs), driver=driver, **options)
        return report, len(loads.read_text().split())

    return check


def make_samples(*scales):
    return [{"x": np.float32([[0.1, 0.2, 0.3, 1]]) * np.float32(scale)} for scale in scales]


def test_the_model_is_loaded_once_for_all_samples(check_with_fault):
    report, load_count = check_with_fault("pass", samples=iter(make_samples(*range(1, 9))))
    assert load_count == 2  # With its tensors exposed, and unmodified.
    assert not report.findings
    assert "4 of 4 ops on 8 samples" in report.format_headline()


def test_a_fault_is_reported_once_with_its_worst_sample(check_with_fault, tmp_path):
    (directory := tmp_path / "samples").mkdir()
    for index, sample in enumerate(make_samples(1, 3, 9, 4)):
        np.save(directory / f"{index}.npy", sample["x"])
    (directory / "4.npy").write_bytes(b"damaged")
    (model := tmp_path / "model.onnx").write_bytes(CHAIN)
    fault = "if name == 'a': y -= np.maximum(x - 2, 0) / 100"
    report, _ = check_with_fault(fault, model=model, samples=directory, repro=tmp_path / "repro")
    error, skipped = (finding.to_json() for finding in report.findings)
    assert (error["kind"], error["sample"], error["sample_count"]) == ("wrong-op", "2.npy", 3)
    assert (error["attribution"], skipped["kind"], skipped["sample"]) == ("kernel", "unreadable-sample", "4.npy")
    assert np.load(tmp_path / "repro" / "input.npz")["x"].max() == 9
    assert str(directory / "2.npy") in shlex.split(report.errors[0].explain_command)


@pytest.mark.parametrize(
    ("symptom", "kind"), [("y *= 1 + np.abs(x).max() / 10", "wrong-together"), ("os._exit(3)", "crash")]
)
def test_a_fault_of_several_ops_is_reduced_once(check_with_fault, symptom, kind):
    fault = f"if name == 'c' and is_fused and np.abs(x).max() > 0.5: {symptom}"
    _, single_load_count = check_with_fault(fault, samples=make_samples(1, 0.1))
    report, load_count = check_with_fault(fault, samples=make_samples(1, 0.1, 2))
    (error,) = report.errors
    assert (error.kind, error.to_json()["sample_count"]) == (kind, 2)
    assert {node.op for node in error.nodes} == {"Neg", "Exp"}
    assert load_count <= single_load_count + 1  # The reduced graph, on the third sample.


def test_a_wrong_second_run_names_its_op(check_with_fault):
    report, _ = check_with_fault("if name == 'c' and run_count > 1: y += 1", make_samples(1)[0])
    (error,) = report.errors
    assert (error.kind, error.attribution, [node.op for node in error.nodes]) == ("nondeterministic", "kernel", ["Exp"])


def test_a_fault_that_needs_earlier_samples_is_not_attributed_to_the_input(check_with_fault):
    report, _ = check_with_fault("if name == 'c' and run_count > 2: y += 1", samples=make_samples(1, 2, 3, 4))
    assert [(error.kind, error.attribution) for error in report.errors] == [("nondeterministic", "unknown")]


def test_runs_that_differ_by_rounding_are_no_error(check_with_fault):
    report, _ = check_with_fault("if name == 'y' and run_count > 1: y = np.nextafter(y, y + 1)", make_samples(1)[0])
    assert [(finding.kind, finding.severity) for finding in report.findings] == [("nondeterministic", "note")]


def test_a_generated_batch_finds_mixed_rows_and_explain_gets_the_same_input(check_with_fault):
    report, _ = check_with_fault("if name == 'a': y[2:] = y[:1]", dim={"N": 3})
    (error,) = report.errors
    assert "--dim=N=3" in error.explain_command
    explanation = refkern.explain(CHAIN, op=0, at=error.element.index, dim={"N": 3})
    assert f"{error.mismatch.expected:.6f}"[:-2] in str(explanation)
    assert check_with_fault("if name == 'a': y[1:] = y[:1]")[0].errors


def test_a_runtime_that_cannot_resize_gets_a_batch_of_1():
    graph, _ = build_op_model("NEG", [make_input(np.ones((1, 4), np.float32))], [make_output(np.float32, shape=(1, 4))])
    for tensor in graph.tensors.values():
        tensor.shape, tensor.stored_shape = (None, 4), (1, 4)
    report = refkern.check(write(graph), against="tflm")
    (note,) = report.findings
    assert report.coverage.verified == 1
    assert "[1, 4]" in note.message.splitlines()[0] and "[2, 4]" in note.message.splitlines()[1]


def test_a_crash_on_a_generated_input_that_is_invalid_is_no_error(tmp_path):
    model = parse_model(
        "(float[4] x) => (float[1] y) <float[2] table = {1, 2}> "
        "{ m = ReduceMax(x) i = Cast <to = 7> (m) y = Gather(table, i) }"
    )
    (driver := tmp_path / "driver.py").write_text(
        f"""{RUNTIMES["onnxruntime"].driver_path.read_text()}
run_unpatched = run
def run(*arguments):
    try:
        return run_unpatched(*arguments)
    except Exception:
        os._exit(3)
"""
    )
    (note,) = refkern.check(model, driver=driver).findings
    assert "'large' was skipped" in note.message


def test_a_capture_has_no_samples():
    with pytest.raises(refkern.RefkernError, match="need a runtime"):
        refkern.check(CHAIN, against={"y": np.zeros((1, 4), np.float32)}, samples=make_samples(1))
