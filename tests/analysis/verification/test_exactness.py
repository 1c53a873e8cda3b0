"""`check --exact-like`."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import refkern
from refkern.errors import RefkernError
from refkern.formats.tflite.writer import write
from tests.support import integer_kernels as kernels
from tests.support.cli import run_cli
from tests.support.golden_vectors import GOLDEN, get_model_path, read_arrays, run_layer
from tests.support.tflite_runtimes import run_on_runtime

CONV = "tflite/conv_2d_int8_ties"


def check_layer(name, rounding, **options):
    captured = read_arrays(name, "input") | {"y0": run_layer(name, rounding=rounding)}
    return refkern.check(get_model_path(name), against=captured, **options)


@pytest.mark.parametrize(
    ("name", "profile", "required", "other", "cause"),
    [
        (CONV, "tflm", kernels.round_twice, kernels.round_twice_with_ties_up, "double rounding, ties up"),
        (CONV, "tflm", kernels.round_twice, kernels.round_half_to_even, "ties-to-even"),
        (CONV, "litert", kernels.round_half_to_even, kernels.round_twice, "double rounding, ties away from zero"),
        (
            "onnx/qlinearconv_int8_ties",
            "onnxruntime",
            kernels.round_half_to_even,
            kernels.round_once_with_ties_up,
            "single rounding to nearest with ties up",
        ),
        (
            "onnx/qlinearmatmul_int8_ties",
            "onnxruntime",
            kernels.round_half_to_even,
            kernels.round_twice,
            "double rounding, ties away from zero",
        ),
    ],
)
def test_another_valid_rule_is_an_error_that_names_it(name, profile, required, other, cause):
    assert not check_layer(name, required, exact_like=profile).errors
    assert not check_layer(name, other).errors
    (error,) = check_layer(name, other, exact_like=profile).errors
    wrong_count = np.count_nonzero(run_layer(name, rounding=required) != run_layer(name, rounding=other))
    assert error.to_json()["wrong_count"] == wrong_count
    assert f"not bit-exact with {profile}" in error.message and cause in error.message


def test_a_truncating_shift_after_a_rounding_multiplication_is_named():
    (error,) = check_layer(CONV, kernels.truncate_last_shift, exact_like="tflm").errors
    assert "truncation in place of rounding" in error.message


def test_the_output_of_uncaptured_integer_ops_must_be_exact():
    name = "tflite/depthwise_conv_2d_int8_ties"
    graph, feed = refkern.load(get_model_path(name)).graph, read_arrays(name, "input")
    first = graph.nodes[0]
    second = replace(first, index=1, op="MAX_POOL_2D", version=2, inputs=("y0",), outputs=("y1",))
    second.attributes = {"stride_h": 1, "stride_w": 1, "filter_height": 1, "filter_width": 1}
    tensors = graph.tensors | {"y1": replace(graph.tensors["y0"], name="y1", index=None)}
    content = write(replace(graph, nodes=[first, second], tensors=tensors, outputs=("y1",)))
    for runtime, is_exact in ("tflm", True), ("litert", False):
        captured = feed | {"y1": run_on_runtime(runtime, content, list(feed.values()))[0]}
        assert not refkern.check(content, against=captured).errors
        report = refkern.check(content, against=captured, exact_like="tflm")
        assert (not report.errors, report.outputs_agree) == (is_exact, is_exact)


def test_integers_after_uncaptured_float_arithmetic_are_not_required_to_be_exact():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]> g (float[64] x) => (uint8[64] y)
        <float scale = {1}> { t = Sqrt(x) y = QuantizeLinear(t, scale) }""")
    roots = np.arange(64, dtype=np.float32) + 0.2
    roots[2] = 2.5
    captured = {"x": roots**2, "y": np.floor(roots + 0.5).astype(np.uint8)}
    report = refkern.check(model, against=captured, exact_like="onnxruntime")
    assert not report.errors and "bit-exactness cannot be tested" in report.ops[1]["reason"]
    assert refkern.check(model, against=captured | {"t": roots}, exact_like="onnxruntime").errors


def test_a_runtime_that_follows_another_rule_fails_in_its_kernel():
    arguments = "check", get_model_path(CONV), GOLDEN / f"{CONV}.input.npz", "--against", "litert"
    process = run_cli(*arguments, "--exact-like", "tflm")
    assert process.returncode == 1 and "ties-to-even" in process.stdout
    assert "In isolation the op is correct" not in process.stdout


def test_an_unknown_profile_is_refused():
    with pytest.raises(RefkernError, match="No rounding rules for 'onnxruntime'"):
        check_layer(CONV, None, exact_like="onnxruntime")
