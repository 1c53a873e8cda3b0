import numpy as np
import pytest

import refkern
from tests.support.models import build_onnx_model

X = np.random.default_rng(0).standard_normal((32, 64), np.float32)
QDQ = "{0}_q = QuantizeLinear({0}, {1}, zero)  {0}_d = DequantizeLinear({0}_q, {1}, zero)"
UNIFORM_RMS = 12**-0.5  # Of a rounding error, in LSB.


def build_pair(text, scales, **constants):
    """In `text`, `{name}` marks where the converted model rounds `name` to `name_d`."""
    source = text.format_map({name: f"{name}_d = Identity({name})" for name in scales})
    converted = text.format_map({name: QDQ.format(name, f"{name}_scale") for name in scales})
    parameters = {f"{name}_scale": scale for name, scale in scales.items()}
    return (
        build_onnx_model(source, **constants),
        build_onnx_model(converted, zero=np.int8(0), **parameters, **constants),
    )


def test_op_with_largest_local_error_ranks_last_if_the_output_attenuates_it():
    text = """(float[32,64] x) => (y) {{ fine = Neg(x)  {fine}  coarse = Abs(x)  {coarse}
        small = Mul(coarse_d, gain)  y = Add(fine_d, small) }}"""
    report = refkern.diff(*build_pair(text, {"fine": 0.05, "coarse": 0.5}, gain=0.01), X)
    fine, coarse = report.to_json()["ranking"]
    assert (fine["name"], coarse["name"]) == ("fine_q", "coarse_q")
    assert [fine["added_error"], coarse["added_error"]] == pytest.approx([0.05 * UNIFORM_RMS, 0.5 * UNIFORM_RMS], 0.1)
    assert fine["output_effect"] == pytest.approx(0.05 * UNIFORM_RMS, rel=0.1)
    assert coarse["output_effect"] == pytest.approx(0.01 * 0.5 * UNIFORM_RMS, rel=0.1)
    assert "Layers by their effect on 'y'" in str(report)


def test_op_that_feeds_only_a_cache_has_no_effect():
    text = """(float[32,64] x) => (present, y) {{ fine = Neg(x)  {fine}  coarse = Abs(x)  {coarse}
        present = Neg(coarse_d)  y = Relu(fine_d) }}"""
    fine, coarse = refkern.diff(*build_pair(text, {"fine": 0.05, "coarse": 0.5}), X).to_json()["ranking"]
    assert (fine["name"], coarse["name"], coarse["output_effect"]) == ("fine_q", "coarse_q", 0)


def test_ops_beyond_the_budget_come_last_without_an_effect():
    """The first half of a chain of 24 layers alone takes 9 runs to measure."""
    layers = "  ".join(f"t{i + 1} = Add(t{i}_d, bias)  {{t{i + 1}}}" for i in range(24))
    text = f"(float[32,64] t0_d) => (y) {{{{ {layers}  y = Neg(t24_d) }}}}"
    scales = {f"t{i + 1}": 0.2 for i in range(24)}
    ranking = refkern.diff(*build_pair(text, scales, bias=0.25), X).to_json()["ranking"]
    measured = [entry for entry in ranking if entry["output_effect"] is not None]
    unmeasured = ranking[len(measured) :]
    assert 8 <= len(measured) < len(ranking) == 24
    assert ranking[: len(measured)] == measured
    assert min(entry["added_error"] for entry in measured) >= max(entry["added_error"] for entry in unmeasured)


@pytest.mark.parametrize(("box_gain", "is_destroyed"), [(100, True), (1, False)])
def test_scores_beside_much_larger_boxes_are_measured_alone(box_gain, is_destroyed):
    text = """(float[32,64] x) => (y) {{ boxes = Mul(x, gain)  scores = Sigmoid(x)
        joined = Concat<axis=1>(boxes, scores)  {joined}  y = Identity(joined_d) }}"""
    report = refkern.diff(*build_pair(text, {"joined": 4 * box_gain / 127}, gain=float(box_gain)), X)
    assert report.to_json()["output_errors"]["y"] < 0.02
    assert [(error.kind, error.nodes[0].op) for error in report.errors] == [
        ("quantization-loss", "Concat")
    ] * is_destroyed
