"""A tolerance passes correct kernels, and neither reaches the signal nor spreads from one element to another."""

import numpy as np
import onnx
import pytest

import refkern
from refkern.analysis.numerics.discrimination import pool_errors
from refkern.analysis.numerics.tolerance import TolerancePolicy, is_within_rounding
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern.formats.onnx.format import FORMAT
from tests.support import SHARED, DataGenerator, needs_shared


def get_verdict(op, operands, actual, *, float16=False, **attributes):
    report = refkern.check(*build_op_model(op, operands, **attributes), against={"y0": actual}, float16=float16)
    return report.ops[0]["verdict"]


def get_product_verdict(x, w, actual, dtype):
    operands = [x.astype(dtype), Constant(w.astype(dtype))]
    return get_verdict("MatMul", operands, actual.astype(dtype), float16=dtype == np.float32)


def generate_factors(length, kind):
    data = DataGenerator()
    x, w = data.floats(8, length), data.floats(length, 16)
    factors = {
        "mixed": (x, w),
        "one sign": (np.abs(x), np.abs(w)),
        "sorted by sign": (np.abs(x), np.sort(w, axis=0)),
        "equal": (np.ones_like(x), np.full_like(w, 1.01)),
        "two values": (np.ones_like(x), np.where(w > -0.67, 0.1, -0.3)),
        "offset": (x + 1, w + 0.2),
    }
    return (factor.astype(np.float16).astype(float) for factor in factors[kind])


def parse_model(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>' + text)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("length", [64, 512, 4096])
@pytest.mark.parametrize("kind", ["mixed", "one sign", "sorted by sign", "equal", "two values", "offset"])
def test_sequential_float16_accumulation_is_not_wrong(kind, length, dtype):
    x, w = generate_factors(length, kind)
    actual = np.cumsum((x[:, :, None] * w).astype(np.float16), axis=1, dtype=np.float16)[:, -1]
    verdict = get_product_verdict(x, w, actual, dtype)
    assert verdict == "rounding" if kind == "mixed" else verdict != "wrong"


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("kind", "length", "compute_actual"),
    [
        ("mixed", 4096, lambda x, w: 0 * (x @ w)),
        ("mixed", 4096, lambda x, w: (x @ w)[::-1, ::-1]),
        ("mixed", 4096, lambda x, w: x[:, :2048] @ w[:2048]),
        ("mixed", 4096, lambda x, w: x @ w * (np.arange(8) != 3)[:, None]),
        ("mixed", 512, lambda x, w: 1.2 * (x @ w)),
        ("mixed", 512, lambda x, w: 0.8 * (x @ w)),
        ("one sign", 4096, lambda x, w: 0 * (x @ w)),
        ("one sign", 512, lambda x, w: 0.8 * (x @ w)),
    ],
)
def test_gross_errors_of_long_float16_products_are_wrong(kind, length, compute_actual, dtype):
    x, w = generate_factors(length, kind)
    assert get_product_verdict(x, w, compute_actual(x, w), dtype) == "wrong"


def test_an_output_within_a_bound_that_reaches_the_signal_is_unchecked():
    ones = np.ones((4, 4096))
    assert get_product_verdict(ones, ones.T, np.full((4, 4), 2048), np.float16) == "unchecked"


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("length", "spread"), [(4096, 0.1), (4096, 5), (30000, 1), (30000, 5)])
def test_a_long_float16_softmax_may_be_too_large_but_not_zero(length, spread, dtype):
    x = np.float16(spread * DataGenerator().floats(4, length))
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    y = weights / np.cumsum(weights, axis=1, dtype=np.float16)[:, -1:]
    y[y < 2.0**-14] = 0
    operands, float16 = [x.astype(dtype)], dtype == np.float32
    assert get_verdict("Softmax", operands, y.astype(dtype), float16=float16) != "wrong"
    assert get_verdict("Softmax", operands, np.zeros_like(x, dtype), float16=float16) == "wrong"


def test_an_all_nan_output_is_unchecked():
    x = np.full(4, np.nan, np.float32)
    assert get_verdict("Exp", [x], x) == "unchecked"


def test_an_output_captured_as_none_is_unchecked():
    assert get_verdict("Exp", [np.ones(4, np.float32)], None) == "unchecked"


@pytest.mark.parametrize("outlier", [-3e38, 1e12])
@pytest.mark.parametrize("outlier_count", [1, 24])
@pytest.mark.parametrize("is_intermediate_captured", [True, False])
def test_huge_elements_widen_no_other_tolerance(outlier, outlier_count, is_intermediate_captured):
    model = parse_model("g (float[64] x, float[64] mask) => (float[64] y) { t = Add(x, mask) y = Add(t, x) }")
    x, mask = DataGenerator().floats(64), np.where(np.arange(64) < outlier_count, outlier, 0).astype(np.float32)
    captured = {"x": x, "mask": mask, "y": x + mask + x} | ({"t": x + mask} if is_intermediate_captured else {})
    expected, captured["y"] = captured["y"], captured["y"] + np.float32(0.01) * (np.arange(64) == 50)
    (error,) = refkern.check(model, against=captured).errors
    assert error.element.index == (50,)
    assert not is_within_rounding(TolerancePolicy(FORMAT), expected, captured["y"], op_count=2)
    assert is_within_rounding(TolerancePolicy(FORMAT), expected, np.nextafter(expected, np.float32(0)), op_count=2)


def test_an_op_that_fails_on_a_wrong_tensor_does_not_hide_it():
    body = "{ a = Neg(i) b = Neg(a) c = Gather(x, b) y = Neg(c) }"
    model = parse_model(f"g (float[4] x, int64[1] i) => (float[1] y) {body}")
    x = DataGenerator().floats(4)
    (error,) = refkern.check(model, against={"x": x, "i": np.int64([1]), "b": np.int64([9]), "y": -x[1:2]}).errors
    assert error.nodes[0].index == 1


def test_an_outlier_does_not_raise_the_pooled_error():
    np.testing.assert_array_equal(pool_errors(np.array([1000.0, 0, *[1] * 20])), [1000, *[4] * 21])
    np.testing.assert_array_equal(pool_errors(np.array([1000.0, 0])), [1000, 0])


@needs_shared
def test_wrapped_svdf_elements_widen_no_other_tolerance():
    directory = SHARED / "cases/verdicts/check_svdf_inverted"
    report = refkern.check(SHARED / "models/tflite/keyword_svdf_int8.tflite", against=directory / "capture.npz")
    assert [op["op"] for op in report.ops if op["verdict"] == "wrong"] == ["SVDF"] * 7


@pytest.mark.parametrize(
    ("op", "others", "expected"),
    [
        ("Sqrt", [], [2, np.inf, 3, 1]),
        ("PRelu", [Constant(np.float32([0.5]))], [4, np.inf, 9, 1]),
        ("Reciprocal", [], [1 / 4, 0, 1 / 9, 1]),
        ("Identity", [], [4, np.inf, 9, 1]),
    ],
)
@pytest.mark.parametrize("index", [1, 2])
def test_an_elementwise_op_may_not_turn_an_infinity_into_nan(op, others, expected, index):
    operands, actual = [np.float32([4, np.inf, 9, 1]), *others], np.float32(expected)
    assert get_verdict(op, operands, actual) in ("exact", "rounding")
    actual[index] = np.nan
    assert get_verdict(op, operands, actual) == "wrong"


@pytest.mark.parametrize(
    ("op", "operands", "actual"),
    [
        ("MatMul", [np.float32([[np.inf, 1], [2, 3]]), np.ones((2, 2), np.float32)], [[np.nan, np.nan], [5, 5]]),
        ("Softmax", [np.float32([[-np.inf, 0], [0, 0]])], [[np.nan, np.nan], [0.5, 0.5]]),
        ("Max", [np.float32([np.nan, 1]), np.float32([0, 0])], [0, 1]),
    ],
)
def test_a_nan_that_depends_on_the_algorithm_is_a_warning(op, operands, actual):
    report = refkern.check(*build_op_model(op, operands), against={"y0": np.float32(actual)})
    assert [finding.severity for finding in report.findings] == ["warning"]


def test_an_infinite_operand_exempts_no_other_comparison():
    operands = [np.float32([-np.inf, 1, 2]), np.float32(0)]
    assert get_verdict("Greater", operands, np.array([False, True, False])) == "wrong"


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(
    "convert", [lambda y: y[None], np.ravel, lambda y: y.astype(np.float16)], ids=["leading axis", "flat", "float16"]
)
def test_a_capture_takes_undeclared_types_and_shapes_from_its_ops(convert, is_wrong):
    model = parse_model("g (float[4, 4] x) => (float[4, 4] y) { a = Exp(x) b = MatMul(a, x) y = Neg(b) }")
    x = DataGenerator().floats(4, 4)
    a = np.exp(x)
    b = a @ x + is_wrong
    report = refkern.check(model, x, against={"a": convert(a), "b": convert(b), "y": convert(-b)}, float16=True)
    assert [op["verdict"] in ("exact", "rounding") for op in report.ops] == [True, not is_wrong, True]
    assert len(report.errors) == is_wrong


def test_a_capture_of_strings_is_refused_by_name():
    with pytest.raises(refkern.RefkernError, match=r"'y0' holds strings.*float32"):
        get_verdict("Exp", [np.ones(2, np.float32)], np.array(["a", "b"]))


@pytest.mark.parametrize(("bias", "overflows"), [(-(2**31), True), (-(2**30), False)])
def test_int32_accumulator_overflow_is_named(bias, overflows):
    x, w = np.full((1, 4, 2, 2), 10, np.uint8), np.full((2, 4, 1, 1), 3, np.int8)
    one, scale = Constant(np.float32(1)), Constant(np.float32(2**25))
    zero_points = [Constant(value) for value in (np.uint8(20), np.int8(0), np.uint8(128))]
    operands = [x, one, zero_points[0], Constant(w), one, zero_points[1], scale, zero_points[2]]
    # The products add up to 4 * (10 - 20) * 3 = -120, so INT32_MIN wraps to about 2^31, or 64 LSB.
    actual = np.uint8([192, 128]).repeat(4).reshape(1, 2, 2, 2)
    model, feed = build_op_model("QLinearConv", [*operands, Constant(np.int32([bias, 0]))])
    (error,) = (e for e in refkern.check(model, feed, against={"y0": actual}).errors if e.kind == "wrong-op")
    assert ("int32 accumulator overflow" in error.message) == overflows
