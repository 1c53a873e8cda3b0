"""Faults far below the rounding noise of a layer, in weights that the converter derived from the source's."""

import numpy as np
import pytest

import refkern
from tests.support.models import build_onnx_model, get_kinds

RANDOM = np.random.default_rng(0)
SIZE = 32
X, W, V = (RANDOM.standard_normal(shape, np.float32) for shape in [(1, SIZE), (SIZE, SIZE), (SIZE, SIZE)])
GAMMA, BETA, MEAN, VARIANCE = RANDOM.uniform(0.3, 3, (4, SIZE)).astype(np.float32)
GAIN = GAMMA / np.sqrt(VARIANCE + np.float32(0.01))
ORDER = RANDOM.permutation(SIZE)
SIGNATURE = f"(float[1,{SIZE}] x) => (y)"
DEQUANTIZE = "w = DequantizeLinear <axis = 1> (q, scale)"
DIVERGENCE = [("error", "divergence")]

# The source's ops, the converted model's, and the weights that make the two equal.
CONVERSIONS = {
    "batch norm": (
        "m = MatMul(x, w)  y = BatchNormalization <epsilon = 0.01> (m, gamma, beta, mean, variance)",
        f"{DEQUANTIZE}  y = Gemm(x, w, bias)",
        W * GAIN,
    ),
    "decomposed batch norm": (
        "m = MatMul(x, w)  c = Sub(m, mean)  s = Mul(c, gain)  y = Add(s, beta)",
        f"{DEQUANTIZE}  y = Gemm(x, w, bias)",
        W * GAIN,
    ),
    "input gain": ("s = Mul(x, gain)  y = MatMul(s, w)", f"{DEQUANTIZE}  y = MatMul(x, w)", GAIN[:, None] * W),
    "reordered": (
        "g = Gather <axis = 1> (x, order)  y = MatMul(g, w)",
        f"{DEQUANTIZE}  y = MatMul(x, w)",
        W[np.argsort(ORDER)],
    ),
    "fused": (
        "a = MatMul(x, w)  b = MatMul(x, v)  y = Concat <axis = 1> (a, b)",
        f"{DEQUANTIZE}  y = MatMul(x, w)",
        np.hstack([W, V]),
    ),
    "deferred scale": (
        "y = MatMul(x, w)",
        """xq, xs, xz = DynamicQuantizeLinear(x)  m = MatMulInteger(xq, q, xz)
        f = Cast <to = 1> (m)  s = Mul(xs, scale)  y = Mul(f, s)""",
        W,
    ),
}


def quantize_columns(weights, largest=127):
    scale = np.abs(weights).max(0) / np.float32(largest)
    return np.int8(np.rint(weights / scale)), scale


def build_model(body, **constants):
    used = {name: x for name, x in constants.items() if any(f"{a}{name}{b}" in body for a in "( " for b in ",)")}
    return build_onnx_model(f"{SIGNATURE} {{ {body} }}", **used)


def compare_conversion(name, q, scale, bias=BETA - MEAN * GAIN):
    source_body, converted_body, _ = CONVERSIONS[name]
    statistics = {"gamma": GAMMA, "beta": BETA, "mean": MEAN, "variance": VARIANCE, "gain": GAIN}
    source = build_model(source_body, w=W, v=V, order=ORDER, **statistics)
    return refkern.diff(source, build_model(converted_body, q=q, scale=scale, bias=bias), X)


@pytest.mark.parametrize("largest", [127, 7])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_correct_conversion_is_compared_within_float_rounding(name, largest):
    report = compare_conversion(name, *quantize_columns(CONVERSIONS[name][2], largest))
    assert (get_kinds(report), report.to_json()["within_noise"]) == ([], [])


@pytest.mark.parametrize("name", CONVERSIONS)
def test_one_wrong_weight_is_found(name):
    """5 LSB times an input under 0.3 is less than the sqrt(32 / 12) = 1.6 LSB of noise in each output."""
    q, scale = quantize_columns(CONVERSIONS[name][2])
    row = np.abs(np.abs(X[0]) - 0.2).argmin()
    column = np.abs(q[row]).argmin()
    q[row, column] += 5
    (error,) = compare_conversion(name, q, scale).errors
    assert (error.to_json()["tensor"], error.to_json()["element"]) == ("q", [row, column])


@pytest.mark.parametrize("name", CONVERSIONS)
def test_gain_below_the_noise_of_4_bits_is_found(name):
    q, scale = quantize_columns(CONVERSIONS[name][2], 7)
    assert get_kinds(compare_conversion(name, q, scale * np.float32(1.05))) == DIVERGENCE


def test_weights_that_cannot_be_derived_are_listed():
    """No constant of the source resembles the product of two matrices."""
    q, scale = quantize_columns(W @ V)
    source = build_model("m = MatMul(x, w)  y = MatMul(m, v)", w=W, v=V)
    report = refkern.diff(source, build_model(f"{DEQUANTIZE}  y = MatMul(x, w)", q=q, scale=scale), X)
    assert (get_kinds(report), [op["index"] for op in report.to_json()["within_noise"]]) == ([], [1])
    assert "Compared 1 op only within the rounding noise of the weights" in str(report)


def test_padding_of_reordered_weights_is_no_fault():
    q, scale = quantize_columns(np.vstack([W[np.argsort(ORDER)], V[:4]]))
    source = build_model(CONVERSIONS["reordered"][0], w=W, order=ORDER)
    body = f"{DEQUANTIZE}  p = Pad(x, pads)  y = MatMul(p, w)"
    report = refkern.diff(source, build_model(body, q=q, scale=scale, pads=np.int64([0, 0, 0, 4])), X)
    assert (get_kinds(report), report.to_json()["within_noise"]) == ([], [])


def compare_small_matrix(weights, q, scale):
    x, text = X[:, : len(weights)], f"(float[1,{len(weights)}] x) => (y) {{ %s  y = MatMul(x, w) }}"
    return refkern.diff(
        build_onnx_model(text % "", w=weights), build_onnx_model(text % DEQUANTIZE, q=q, scale=scale), x
    )


@pytest.mark.parametrize("gain", [0.95, 1.05])
@pytest.mark.parametrize(("shape", "severity"), [((16, 16), "error"), ((8, 8), "warning")])
def test_gain_is_found_in_a_small_4_bit_matrix(shape, severity, gain):
    weights = W[: shape[0], : shape[1]]
    q, scale = quantize_columns(weights, 7)
    assert get_kinds(compare_small_matrix(weights, q, scale * np.float32(gain))) == [(severity, "divergence")]


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "clipped", "refitted scale"])
@pytest.mark.parametrize("seed", range(5))
def test_other_quantizers_of_a_small_matrix_have_no_wrong_gain(seed, rounding):
    random = np.random.default_rng(seed)
    weights = random.standard_normal((16, 12), np.float32)
    scale = np.abs(weights).max() / (8 if rounding == "clipped" else 7)
    offset = random.random(weights.shape) if rounding == "stochastic" else 0.5
    q = np.int8(np.floor(weights / scale + offset).clip(-8, 7))
    if rounding == "refitted scale":
        scale = (weights * q).sum() / (np.float32(q) ** 2).sum()
    report = compare_small_matrix(weights, q, np.full(12, scale, np.float32))
    assert "divergence" not in [finding.kind for finding in report.findings]
