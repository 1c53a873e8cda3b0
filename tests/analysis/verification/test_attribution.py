"""Each error names the party that an experiment shows to be at fault, and the headline states what was verified."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.errors import NothingVerifiedError
from refkern.execution.format import Format
from refkern.formats.tflite import builder
from refkern.formats.tflite.writer import write
from refkern.runtimes import RUNTIMES, RuntimeSpec
from refkern.runtimes.session import Session, WorkerError

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {text}').SerializeToString()


CHAIN = parse_model("(float[3, 4] x) => (float[3, 4] y) { a = Tanh(x) b = Neg(a) c = Exp(b) y = Sigmoid(c) }")


@pytest.fixture
def patch_driver(tmp_path, monkeypatch):
    """Runs a statement after each call of a driver. `ops` has the op types, and `fused` is true for Neg into Exp."""

    def patch(statement, runtime="onnxruntime", prefix=""):
        path = tmp_path / "driver.py"
        path.write_text(
            f"""{RUNTIMES[runtime].driver_path.read_text()}
import os, sys, time
{prefix}
run_unpatched = run
def run(model_path, inputs, outputs, options):
    results = run_unpatched(model_path, inputs, outputs, options)
    ops = [op for op in ("Neg", "Exp") if op.encode() in open(model_path, "rb").read()]
    optimized = options.get("level") != "ORT_DISABLE_ALL"
    fused = len(ops) == 2 and "b" not in outputs
    {statement}
    return results
"""
        )
        monkeypatch.setattr(RuntimeSpec, "driver_path", path)

    return patch


@pytest.mark.parametrize(
    ("symptom", "kind"),
    [
        ("results = {name: y + 1 for name, y in results.items()}", "wrong-together"),
        ("raise RuntimeError('invalid rank')", "optimizer-failure"),
        ("os._exit(3)", "crash"),
    ],
)
def test_optimizer_faults_are_reduced_to_their_ops_and_rewrite_rule(patch_driver, symptom, kind):
    patch_driver(f"if fused and optimized and 'Pad_Fusion' not in options.get('disabled', []): {symptom}")
    (error,) = refkern.check(CHAIN, X, against="onnxruntime").errors
    assert (error.kind, error.attribution, error.to_json()["passes"]) == (kind, "optimizer", ["Pad_Fusion"])
    assert {node.op for node in error.nodes} == {"Neg", "Exp"}
    assert "disabled_optimizers=['Pad_Fusion']" in error.message


def test_passes_that_replace_each_other_are_disabled_together(patch_driver):
    patch_driver(
        "active = [name for name in ('FusionL1', 'FusionL2') if name not in options.get('disabled', [])]\n"
        "    if fused and optimized and active:\n"
        "        print(f'GraphTransformer {active[0]} modified: 1', file=sys.stderr, flush=True)\n"
        "        raise RuntimeError('invalid rank')"
    )
    (error,) = refkern.check(CHAIN, X, against="onnxruntime").errors
    assert "disabled_optimizers=['FusionL1', 'FusionL2']" in error.message


def test_a_fault_without_a_workaround_says_so(patch_driver):
    patch_driver("if fused: results = {name: y + 1 for name, y in results.items()}")
    (error,) = refkern.check(CHAIN, X, against="onnxruntime").errors
    assert "also wrong with graph_optimization_level = ORT_DISABLE_ALL" in error.message
    assert "No setting" in error.message


@pytest.mark.parametrize(("probe_result", "is_saturating"), [(16 * 255 * 127, False), (8 * 32767, True)])
def test_saturation_is_named_only_if_the_kernels_saturate(patch_driver, probe_result, is_saturating):
    """The setting against saturation also prevents some fusions, and so avoids unrelated faults."""
    patch_driver(
        f"if 'y0' in results: results['y0'][:] = {probe_result}\n"
        "    if fused and optimized and 'session.x64quantprecision' not in options.get('config', {}):\n"
        "        results = {name: y + 1 for name, y in results.items()}"
    )
    (error,) = refkern.check(CHAIN, X, against="onnxruntime").errors
    assert ("16-bit saturation of pair sums" in error.message) == is_saturating


def test_nodes_missing_from_the_optimized_graph_are_listed(patch_driver):
    model = parse_model("(float[3, 4] x) => (float[3, 4] y) { a = Neg(x) b = Identity(a) y = Exp(b) }")
    patch_driver("if fused and 'a' not in outputs and optimized and 'b' not in inputs: results['y'] += 1")
    (error,) = refkern.check(model, X, against="onnxruntime").errors
    assert error.to_json()["removed"] == [1]


def test_an_openvino_pass_that_raises_is_reduced(patch_driver):
    patch_driver("if len(ops) == 2: raise RuntimeError('[FuseNegExp] END: CALLBACK HAS THROWN')", "openvino")
    report = refkern.check(CHAIN, X, against="openvino")
    (error,) = report.errors
    assert (error.kind, error.attribution, error.to_json()["passes"]) == (
        "optimizer-failure",
        "optimizer",
        ["FuseNegExp"],
    )
    assert {node.op for node in error.nodes} == {"Neg", "Exp"}
    assert report.coverage.verified == 4


def test_an_unsupported_op_is_a_refusal(patch_driver):
    patch_driver("if 'Exp' in ops: raise RuntimeError('Exp is not implemented')")
    with pytest.raises(refkern.RefkernError, match="refuses this model: Exp is not implemented"):
        refkern.check(CHAIN, X, against="onnxruntime")


@pytest.mark.parametrize(("condition", "attribution"), [("True", "kernel"), ("optimized", "optimizer")])
@pytest.mark.parametrize("symptom", ["results['y'] += 1", "os._exit(3)"])
def test_a_single_op_is_attributed_by_turning_optimization_off(patch_driver, symptom, condition, attribution):
    patch_driver(f"if 'Exp' in ops and {condition}: {symptom}")
    model = parse_model("(float[3, 4] x) => (float[3, 4] y) { a = Tanh(x) y = Exp(a) }")
    (error,) = refkern.check(model, X, against="onnxruntime").errors
    assert (error.nodes[0].op, error.to_json()["attribution"]) == ("Exp", attribution)


def test_a_capture_implicates_a_kernel_only_if_its_operands_were_captured():
    a = np.tanh(X)
    assert refkern.check(CHAIN, X, against={"a": a, "b": a}).errors[0].attribution == "kernel"
    assert refkern.check(CHAIN, X, against={"b": a}).errors[0].attribution == "unknown"


@pytest.mark.parametrize(("numerator", "expected"), [(1, ("overflow", "model")), (2, ("wrong-together", "optimizer"))])
def test_a_float16_overflow_accepts_only_the_unoverflowed_result(patch_driver, numerator, expected):
    patch_driver(
        f"if 'y' in results: results['y'] = inputs['x'] / results['square'] if 'square' in results else "
        f"inputs['x'] / inputs['square'] if 'square' in inputs else {numerator} / inputs['x']"
    )
    model = parse_model("(float16[4] x) => (float16[4] y) { square = Mul(x, x) y = Div(x, square) }")
    (finding,) = refkern.check(model, np.float16([300, 400, 250, 200]), against="onnxruntime").findings
    assert (finding.kind, finding.attribution) == expected
    assert "Mul" in {node.op for node in finding.nodes}


COUNTDOWN = parse_model(
    """(float x) => (float y) <float zero = {0}, float one = {1}> {
        start = Greater(x, zero)
        y = Loop("", start, x) <body = body (int64 i, bool running, float value) => (bool more, float next) {
            next = Sub(value, one)
            more = Greater(next, zero)
        }>
    }"""
)


def test_an_endless_loop_is_attributed_to_the_model():
    report = refkern.check(COUNTDOWN, np.array(2**30, np.float32), against="onnxruntime", timeout=2)
    (finding,) = report.findings
    assert (finding.kind, finding.attribution, finding.nodes[0].op) == ("endless-loop", "model", "Loop")
    assert report.exit_code == 2


@pytest.mark.parametrize("runtime", ["onnxruntime", "litert"])
def test_a_runtime_that_crashes_on_every_model_is_a_broken_installation(patch_driver, runtime):
    patch_driver("os._exit(3)", runtime)
    with pytest.raises(refkern.RefkernError, match=f"installation of {runtime} is broken"):
        refkern.conform(against=runtime, op="neg")


def test_a_driver_error_is_not_a_refusal(patch_driver):
    patch_driver("results['missing']")
    with pytest.raises(WorkerError, match=r"no fault of the runtime.*KeyError"):
        refkern.check(CHAIN, X, against="onnxruntime")
    with pytest.raises(refkern.RefkernError, match=r"no fault of the runtime.*KeyError"):
        refkern.conform(against="onnxruntime", op="Neg")


def test_a_writer_error_is_not_a_fault_of_the_runtime(monkeypatch):
    save = Format.save

    def save_wrong_op(self, model_file, graph, path, weight_files):
        nodes = [replace(node, op="Abs") if node.op == "Neg" else node for node in graph.nodes]
        save(self, model_file, replace(graph, nodes=nodes), path)

    monkeypatch.setattr(Format, "save", save_wrong_op)
    with pytest.raises(refkern.RefkernError, match="refkern's model writer is at fault"):
        refkern.check(CHAIN, X, against="onnxruntime")


def test_a_cpu_fallback_is_unchecked():
    report = refkern.check(CHAIN, X, against="onnxruntime", provider="Azure")
    assert {(op["verdict"], op["provider"]) for op in report.ops} == {("unchecked", "CPUExecutionProvider")}
    assert report.exit_code == 2
    assert "fell back from AzureExecutionProvider to CPUExecutionProvider" in str(report)


def test_a_compiled_partition_counts_for_the_provider(patch_driver):
    kernels = [("partition_0", "partition_0", "AzureExecutionProvider"), ("node3_kernel_time", "Sigmoid", "CPU")]
    patch_driver(f"facts['kernels'] = {kernels}")
    report = refkern.check(CHAIN, X, against="onnxruntime", provider="Azure")
    assert [op["provider"] for op in report.ops] == [*["AzureExecutionProvider"] * 3, "CPU"]
    assert report.to_json()["coverage"] == {"verified": 3, "total": 4}


@pytest.mark.parametrize(("runtime", "provider"), [("onnxruntime", "CPUExecutionProvider"), ("openvino", "CPU")])
def test_provider_names_are_case_insensitive(runtime, provider):
    report = refkern.check(CHAIN, X, against=runtime, provider="cpu")
    assert (report.coverage.verified, {op["provider"] for op in report.ops}) == (4, {provider})


@pytest.mark.parametrize("has_ml_dtypes", [True, False])
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_extended_types_round_trip(runtime, has_ml_dtypes, tmp_path, monkeypatch):
    if not has_ml_dtypes:
        (tmp_path / "ml_dtypes.py").write_text("raise ImportError")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    expected = np.float32([[1, 2, 3], [4, 6, 7], [0, 5, 1]])
    with Session(runtime) as session:
        for name in "bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4":
            dtype, type_name = np.dtype(getattr(ml_dtypes, name)), name.replace("_", "")
            x = expected * (-1 if name == "int4" else 1)
            path = session.make_scratch_path(".onnx")
            path.write_bytes(
                parse_model(
                    f"(float[3, 3] x, {type_name}[3, 3] narrow) => ({type_name}[3, 3] y, float[3, 3] wide) {{"
                    f"y = Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(dtype)}>(x) wide = Cast<to = 1>(narrow) }}"
                )
            )
            tensors = session.run(path, {"x": x, "narrow": x.astype(dtype)}, ["y", "wide"]).tensors
            assert tensors["y"].dtype == dtype
            np.testing.assert_array_equal([tensors["y"].astype(np.float32), tensors["wide"]], [x, x])


def test_litert_takes_a_bfloat16_input():
    x = X.astype(ml_dtypes.bfloat16)
    graph, feed = builder.build_op_model(
        "CAST", [builder.make_input(x)], [builder.make_output(np.float32, shape=x.shape)]
    )
    assert refkern.check(write(graph), feed, against="litert").ops[0]["verdict"] == "exact"


def test_openvino_takes_a_string_input():
    model = parse_model("(string[2] x) => (string[1] y) <int64[1] i = {1}> { y = Gather(x, i) }")
    assert refkern.check(model, np.array(["a", "büro"], object), against="openvino").ops[0]["verdict"] == "exact"


def test_nothing_verified_is_inconclusive():
    report = refkern.check(CHAIN, against={"y": np.full_like(X, np.nan)})
    assert (report.exit_code, report.to_json()["coverage"]) == (2, {"verified": 0, "total": 4})
    with pytest.raises(NothingVerifiedError):
        report.raise_for_errors()


def test_a_partial_capture_reports_its_coverage_and_its_outputs():
    y = 1 / (1 + np.exp(-np.exp(-np.tanh(X))))
    captures = {"y": y}, {"y": y / 2}, {"a": np.tanh(X)}
    correct, wrong, no_output = (refkern.check(CHAIN, X, against=capture) for capture in captures)
    assert [report.to_json()["outputs_agree"] for report in (correct, wrong, no_output)] == [True, False, None]
    assert correct.format_headline().startswith("No verified op is wrong in the captured tensors. Verified 1 of 4 ops")
    assert "outputs agree" in correct.format_headline() and "outputs were not verified" in no_output.format_headline()
    reports = [refkern.check(CHAIN, X, against={"y": y}, min_coverage=fraction) for fraction in (0.25, 0.5)]
    assert [[error.kind for error in report.errors] for report in reports] == [[], ["low-coverage"]]


def test_experiments_share_one_copy_of_the_weights(patch_driver, tmp_path):
    text = "(float[3, 200] x) => (float[3, 200] y) { m = MatMul(x, w) a = Neg(m) b = Identity(a) y = Exp(b) }"
    model, random = onnx.load_from_string(parse_model(text)), np.random.default_rng(0)
    w = random.standard_normal((200, 200), np.float32) / 20
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    log = tmp_path / "sizes.txt"
    patch_driver(
        "files = os.scandir(os.path.dirname(model_path))\n"
        "    sizes = [file.stat().st_size for file in files if file.name.endswith('.weights')]\n"
        f"    print(*sizes, file=open({str(log)!r}, 'a'))\n"
        "    if fused and optimized and {'m', 'a', 'b'}.isdisjoint([*inputs, *outputs]): results['y'] += 1"
    )
    with Session("onnxruntime") as session:
        (error,) = refkern.check(model, random.standard_normal((3, 200), np.float32), against=session).errors
        assert not list(session.scratch_directory.glob("*.weights"))
    assert error.to_json()["removed"] == [2]
    sizes = log.read_text().splitlines()
    assert len(sizes) > 5 and set(sizes) == {str(w.nbytes)}
