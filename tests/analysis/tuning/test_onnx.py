"""`tune` on ONNX models. ONNX Runtime's quantizer, converter and kernels give the expected errors."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

import refkern
from benchmarks.tune import small_models
from benchmarks.tune.tools import (
    SampleReader,
    compute_error,
    quantize_onnx,
    run_onnxruntime,
    run_onnxruntime_by_node,
    run_snippet,
)
from refkern.analysis.tuning.small_values import iter_small_slices
from refkern.page import write_page
from tests.support.cli import run_cli
from tests.support.models import get_kinds


class Case:
    """A model and its samples, quantized with `options` or else converted to float16."""

    def __init__(self, directory, model, samples, *, is_float16=False, **options):
        self.source, self.output, self.samples = directory / "source.onnx", directory / "tuned.onnx", samples
        onnx.save(model, self.source)
        self.expected = run_onnxruntime(self.source, samples)
        self.run = run_onnxruntime_by_node if is_float16 else run_onnxruntime
        self.keywords = {"precision": "float16"}
        if not is_float16:
            self.keywords = {"quantized": quantize_onnx(self.source, directory / "int8.onnx", samples, **options)}

    def tune(self, max_output_error, **keywords):
        keywords = {"samples": self.samples} | self.keywords | keywords
        return refkern.tune(self.source, max_output_error=max_output_error, **keywords)

    def measure_file(self, path):
        return compute_error(self.run(path, self.samples), self.expected)

    def measure_snippet(self, report, without=None):
        (code,) = report.to_json()["snippets"].values()
        code = code.replace(f"    {without!r},\n", "")
        reader = SampleReader(self.samples)
        run_snippet(code, source_path=self.source, output_path=str(self.output), calibration_reader=reader)
        return self.measure_file(self.output)


@pytest.mark.parametrize(
    ("build", "target", "options", "expected"),
    [
        (small_models.build_masked_attention, 0.05, {}, ["masked", "probabilities"]),
        (
            small_models.build_masked_attention,
            0.05,
            {"per_channel": True, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
            None,
        ),
        (small_models.build_cnn, 0.025, {}, ["scaled", "restored"]),
        (small_models.build_cnn, 0.02, {"extra_options": {"ActivationSymmetric": True}}, None),
        (small_models.build_cnn, 0.02, {"activation_type": QuantType.QInt16}, None),
        (
            small_models.build_rms_norm_blocks,
            0.01,
            {"is_float16": True},
            [f"{op}{block}" for block in (0, 2) for op in ("square", "mean", "sum", "root")],
        ),
    ],
)
def test_result_is_minimal_and_meets_target_with_real_tool(tmp_path, build, target, options, expected):
    case = Case(tmp_path, *build(), **options)
    report = case.tune(target, output=tmp_path / "written.onnx")
    result = report.to_json()
    assert get_kinds(report) == []
    assert report.keep_float == (expected or report.keep_float) != []
    assert result["error_before"] > target >= result["held_back_error"]
    onnx.checker.check_model(tmp_path / "written.onnx", full_check=True)
    for measured in case.measure_snippet(report), case.measure_file(tmp_path / "written.onnx"), result["written_error"]:
        assert measured <= target
        assert measured == pytest.approx(result["predicted_error"], rel=0.25)
    assert all(case.measure_snippet(report, without=name) > target for name in report.keep_float)


def test_alternatives_match_real_quantizer(tmp_path):
    model, samples = small_models.build_cnn()
    case = Case(tmp_path, model, samples)
    narrow = [{"x": sample["x"] / 3} for sample in samples]

    def measure(calibration_samples, **options):
        return case.measure_file(quantize_onnx(case.source, case.output, calibration_samples, **options))

    report = case.tune(0.03)
    alternatives = report.to_json()["alternatives"]
    assert report.to_json()["error_before"] == pytest.approx(measure(samples), rel=0.05)
    assert alternatives["per-channel"] == pytest.approx(measure(samples, per_channel=True), rel=0.25)
    assert alternatives["int16-activations"] == pytest.approx(
        measure(samples, activation_type=QuantType.QInt16), rel=0.25
    )
    assert "A cheaper remedy meets the target" in str(report)
    miscalibrated = case.tune(0.15, quantized=quantize_onnx(case.source, tmp_path / "narrow.onnx", narrow)).to_json()
    assert miscalibrated["error_before"] > 0.3
    assert miscalibrated["alternatives"]["calibration"] == pytest.approx(measure(samples), rel=0.25)


def test_cost_counts_weights_and_multiply_adds(tmp_path):
    report = Case(tmp_path, *small_models.build_cnn()).tune(0.025)
    weight_counts, multiply_add_counts = [216, 8, 64, 64, 2880], [144 * 216, 36 * 64, 36 * 64, 2880]
    assert report.to_json()["cost"] == pytest.approx(
        {"float_weights": 128 / sum(weight_counts), "float_multiply_adds": 72 * 64 / sum(multiply_add_counts)}
    )
    (chart,) = report.get_charts()
    assert {"0", "2"} <= {point.x_label for point in chart.points}


def test_accurate_model_keeps_nothing(tmp_path):
    report = Case(tmp_path, *small_models.build_cnn()).tune(0.5)
    assert (report.keep_float, report.exit_code, report.to_json()["snippets"]) == ([], 0, {})


def test_unreachable_target_gives_best_result_and_exit_code_1(tmp_path):
    case = Case(tmp_path, *small_models.build_cnn())
    np.save(tmp_path / "samples.npy", [sample["x"] for sample in case.samples])
    options = ["--samples", tmp_path / "samples.npy", "--quantized", case.keywords["quantized"], "--json"]
    process = run_cli("tune", case.source, *options, "--max-output-error", "0.001%", "--html", tmp_path / "report.html")
    result = json.loads(process.stdout)
    assert (process.returncode, [finding["kind"] for finding in result["findings"]]) == (1, ["unreachable-target"])
    assert result["keep_float"] and 1e-5 < result["predicted_error"] < result["error_before"] / 5
    assert "Error against cost" in (tmp_path / "report.html").read_text()


def test_overflow_in_only_a_held_back_sample_is_fixed(tmp_path):
    model, samples = small_models.build_rms_norm_blocks(gains=(1,))
    samples[3]["x0"] *= 300
    model.graph.output[0].name = "normalized0"
    case = Case(tmp_path, model, samples, is_float16=True)
    report = case.tune(0.01)
    assert get_kinds(report) == [("warning", "held-back-error")]
    assert report.to_json()["findings"][0]["sample"] == 3
    assert report.to_json()["held_back_error"] is None
    assert case.measure_snippet(report) < 0.01


@pytest.mark.parametrize("name", ["", "'); raise SystemExit  # \"\n\\ \x1b 名"])
def test_snippet_works_with_any_node_names(tmp_path, name):
    model, samples = small_models.build_masked_attention()
    for node in model.graph.node:
        node.name = name and node.name + name
    case = Case(tmp_path, model, samples)
    report = case.tune(0.05)
    assert report.keep_float == [f"masked{name}", f"probabilities{name}"]
    assert report.to_json()["snippets"]["nodes_to_exclude"] in str(report)
    assert case.measure_snippet(report) < 0.05


def test_renamed_nodes_are_matched_by_value(tmp_path):
    case = Case(tmp_path, *small_models.build_cnn())
    quantized = onnx.load(case.keywords["quantized"])
    for index, node in enumerate(quantized.graph.node):
        node.name = str(index)
    renamed = onnx.compose.add_prefix(quantized, "renamed/")
    assert case.tune(0.025, quantized=renamed).keep_float == ["scaled", "restored"]


def test_float16_model_converts_constants_and_casts(tmp_path):
    model = small_models.parse_model(
        """(float[1, 1, 4, 4] x, int64[1] size) => (float[1, 1, 8, 8] y) {
            large = Constant<value_float = 100000.0>()  ones = ConstantOfShape<value = float[1] {1}>(size)
            count = Cast<to = 1>(size)  resized = Resize(x, "", scales)  product = Mul(resized, large)
            quotient = Div(product, large)  shifted = Add(quotient, ones)  floor = Max(shifted, ones)
            y = Mul(floor, count)
        }""",
        scales=[1.0, 1.0, 2.0, 2.0],
    )
    samples = [sample | {"size": np.array([8])} for sample in small_models.generate_samples(x=(1, 1, 4, 4))]
    case = Case(tmp_path, model, samples, is_float16=True)
    report = case.tune(0.01, output=tmp_path / "written.onnx")
    onnx.checker.check_model(tmp_path / "written.onnx", full_check=True)
    assert report.keep_float == ["product", "quotient"]
    assert case.measure_file(tmp_path / "written.onnx") < 0.01
    assert case.measure_snippet(report) < 0.01


def test_error_that_rounding_does_not_explain_is_an_error(tmp_path):
    case = Case(tmp_path, *small_models.build_cnn())
    quantized = onnx.load(case.keywords["quantized"])
    weights = next(x for x in quantized.graph.initializer if x.name == "w3_quantized")
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights)[::-1], weights.name))
    assert get_kinds(case.tune(0.02, quantized=quantized)) == [("error", "simulation-mismatch")]


def test_invalid_arguments_are_refused(tmp_path):
    case = Case(tmp_path, *small_models.build_cnn())
    (notes := tmp_path / "notes.txt").write_text("Some notes.")
    operators = quantize_onnx(case.source, case.output, case.samples, quant_format=QuantFormat.QOperator)
    quantize_dynamic(case.source, tmp_path / "dynamic.onnx")
    for keywords, message in [
        ({"precision": "float16"}, "exactly one of"),
        ({"quantized": case.source}, "No float op of the source is quantized"),
        ({"quantized": operators}, "QuantFormat.QDQ"),
        ({"quantized": tmp_path / "dynamic.onnx"}, "QuantFormat.QDQ"),
        ({"output": case.source}, "is an input"),
        ({"output": case.keywords["quantized"]}, "is an input"),
        ({"output": notes}, "will not be overwritten"),
    ]:
        with pytest.raises(refkern.RefkernError, match=message):
            case.tune(0.02, **keywords)


def test_nan_output_is_tuned_and_plotted(tmp_path):
    model = small_models.parse_model(
        "(float[4, 8] x) => (float[4, 8] y) { z = Mul(x, gain)  e = Exp(z)  s = Add(e, gain)  y = Div(e, s) }",
        gain=16.0,
    )
    case = Case(tmp_path, model, small_models.generate_samples(x=(4, 8)), is_float16=True)
    report = case.tune(0.01)
    assert (report.to_json()["error_before"], report.keep_float) == ("inf", ["e", "s", "y"])
    write_page(report, tmp_path / "report.html")
    assert "NaN or infinity" in (tmp_path / "report.html").read_text()
    assert case.measure_snippet(report) < 0.01


def test_subgraphs_stay_in_float32(tmp_path):
    model = small_models.parse_model(
        """(float[4, 8] x) => (float[4, 8] y) {
            z = Mul(x, gain)  square = Mul(z, z)  condition = Constant<value = bool {1}>()
            root = If(condition) <then_branch = a () => (float[4, 8] r) { r = Sqrt(square) },
                                  else_branch = b () => (float[4, 8] r) { r = Identity(z) }>
            y = Div(root, gain)
        }""",
        gain=400.0,
    )
    case = Case(tmp_path, model, small_models.generate_samples(x=(4, 8)), is_float16=True)
    report = case.tune(0.01, output=case.output)
    assert (report.keep_float, get_kinds(report)) == (["square"], [("warning", "untuned-subgraphs")])
    onnx.checker.check_model(case.output, full_check=True)
    assert compute_error(run_onnxruntime(case.output, case.samples), case.expected) < 0.01


@pytest.mark.parametrize(
    "head",
    [
        "y = Concat<axis = 1>(boxes, scores)",
        "c = Concat<axis = 1>(boxes, scores)  t = Transpose(c)  y = Transpose(t)",
        "a = MatMul(boxes, left)  b = MatMul(scores, right)  y = Add(a, b)",
    ],
)
def test_small_part_of_output_meets_target(tmp_path, head):
    random = np.random.default_rng(0)
    model = small_models.parse_model(
        f"""(float[16, 16] x) => (float[16, 8] y) {{
            boxes = MatMul(x, w0)  logits = MatMul(x, w1)  scores = Sigmoid(logits)  {head}
        }}""",
        w0=random.normal(0, 50, (16, 4)),
        w1=random.normal(0, 0.25, (16, 4)),
        left=np.eye(8)[:4],
        right=np.eye(8)[4:],
    )
    case = Case(tmp_path, model, small_models.generate_samples(x=(16, 16)))

    def measure_score_error(path):
        actual, expected = (np.array(run_onnxruntime(x, case.samples))[..., 4:] for x in (path, case.source))
        return compute_error(actual[:, None], expected[:, None])

    result = case.tune(0.05, output=case.output).to_json()
    assert case.measure_file(case.keywords["quantized"]) < 0.05 < 0.9 < measure_score_error(case.keywords["quantized"])
    assert result["error_before"] == pytest.approx(measure_score_error(case.keywords["quantized"]), rel=0.05)
    assert measure_score_error(case.output) <= 0.05


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([100, 1, 100, 1e-3], [[1, 3]]),
        ([0.1, 1e-3, 1e-3, 1e-3], []),  # Probabilities.
        ([100] * 15 + [1], []),  # One inactive channel.
        ([100, 0, 0, 0], []),
        (np.geomspace(100, 0.01, 16), []),  # A spectrum.
    ],
)
def test_small_slices_need_a_gap_in_magnitude(gains, expected):
    output = np.random.default_rng(0).normal(size=(64, len(gains))) * gains
    assert [index[1].tolist() for index in iter_small_slices(output)] == expected


def test_worst_sample_decides_as_in_diff(tmp_path):
    random = np.random.default_rng(0)
    model = small_models.parse_model(
        "(float[4, 16] x) => (float[4, 16] y) { t = MatMul(x, w0)  y = MatMul(t, w1) }",
        w0=random.normal(size=(16, 16)),
        w1=random.normal(size=(16, 16)),
    )
    samples = small_models.generate_samples(x=(4, 16))
    samples[1]["x"] /= 20
    case = Case(tmp_path, model, samples)
    options = {"samples": samples, "max_output_error": 0.05}
    assert refkern.diff(case.source, case.keywords["quantized"], **options).errors
    report = case.tune(0.05)
    assert report.to_json()["error_before"] == pytest.approx(case.measure_file(case.keywords["quantized"]), rel=0.05)
    assert report.errors
