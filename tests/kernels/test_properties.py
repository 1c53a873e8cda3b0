"""The kernels against their definitions, in NumPy and compiled."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from refkern_kernels import Window, conv, conv_transpose, dense, matmul, pooling, prelu, softmax
from refkern_kernels._backend import jit
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.activation import erf
from refkern_kernels.bounded import Bounded
from refkern_kernels.convolution import conv_by_definition
from refkern_kernels.integer_svdf import integer_svdf
from refkern_kernels.normalization import moments
from refkern_kernels.output_stage import Requantize, Store
from refkern_kernels.quantization import Encoding, centre
from refkern_kernels.quantized_arithmetic import (
    quantize_by_division,
    quantize_by_float64_division,
    quantize_by_reciprocal,
    saturating,
)
from refkern_kernels.quantized_normalization import softmax_in_fixed_point, softmax_of_int16
from refkern_kernels.quantized_reduction import mean_in_fixed_point
from refkern_kernels.rounding import DOUBLE, DOUBLE_UP, FLOAT32_EVEN, FLOAT64_AWAY, round_half_away

examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def draw_convolution(draw):
    rank, small = draw(st.integers(1, 3)), st.integers(1, 3)
    size, strides, dilations = ([draw(small) for _ in range(rank)] for _ in range(3))
    padding = [(draw(st.integers(0, 2)), draw(st.integers(0, 2))) for _ in range(rank)]
    window = Window.of(size, strides=strides, dilations=dilations, padding=padding)
    groups, channels, filters = draw(small), draw(small), draw(small)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    x = random.integers(-255, 256, (2, *(size + draw(small) for size in window.reach), groups * channels))
    assume(x.size * filters * math.prod(size) <= 20_000)  # The loop nest runs in Python.
    return x, random.integers(-127, 128, (groups * filters, *size, channels)), window


@examples
@given(draw_convolution())
def test_conv_matches_its_definition(case):
    x, w, window = case
    expected = conv_by_definition(x, w, window=window)
    np.testing.assert_array_equal(conv(x, w, window=window), expected, strict=True)
    np.testing.assert_array_equal(conv(x.astype(np.float32), w.astype(np.float32), window=window), expected)


@examples
@given(draw_convolution())
def test_conv_transpose_is_the_adjoint_of_conv(case):
    x, w, window = case
    x = x[..., : w.shape[-1]]
    y = conv(x, w, window=window)
    unused_sizes = [
        (n - reach) % s for n, reach, s in zip(window.padded_shape(x.shape[1:-1]), window.reach, window.strides)
    ]
    padding = [(before, after - extra) for (before, after), extra in zip(window.padding, unused_sizes)]
    transposed_window = Window.of(window.size, strides=window.strides, dilations=window.dilations, padding=padding)
    assert (conv_transpose(y, w.swapaxes(0, -1), window=transposed_window) * x).sum() == (y * y).sum()


@pytest.mark.parametrize("magnitude", [127, 255, 2**15, 2**26])
@pytest.mark.parametrize("term_count", [1, 519, 5000])
def test_integer_products_are_exact_at_maximum_magnitude(magnitude, term_count):
    magnitude = min(magnitude, math.isqrt(2**62 // term_count))
    a, b = np.full((2, term_count), magnitude), np.full((term_count, 3), magnitude - 2)
    assert matmul(a, b)[0, 0] == dense(a, b.T)[1, 2] == term_count * magnitude * (magnitude - 2)


@examples
@given(st.integers(-(2**31), 2**31 - 1), st.floats(1e-9, 0.999))
def test_each_rounding_rule_stays_within_its_error_bound(accumulator, multiplier):
    exact = accumulator * Fraction(multiplier)
    for rule, max_error, relative in (
        (DOUBLE, 0.75, 2**-31),
        (DOUBLE_UP, 0.75, 2**-31),
        (FLOAT64_AWAY, 0.5, 2**-52),
        (FLOAT32_EVEN, 0.5, 2**-22),
    ):
        assert abs(int(rule(np.array(accumulator), multiplier)) - exact) <= max_error + relative * abs(exact)


QUANTIZERS = quantize_by_division, quantize_by_float64_division, quantize_by_reciprocal


def test_compiled_loops_are_bit_identical_to_numpy(monkeypatch):
    random, window = np.random.default_rng(0), Window.of([3, 3], strides=[2, 1], padding=[(1, 1), (0, 2)])
    x, w = random.standard_normal((2, 9, 9, 19)).astype(np.float32), random.standard_normal((19, 3, 3, 1))
    x[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    quantized = (
        random.integers(-255, 255, x.shape).astype(np.int16),
        random.integers(-127, 127, w.shape).astype(np.int16),
    )
    stage = Requantize(np.int8, DOUBLE, 0.5, np.full(19, 0.01, np.float32), 1.0, 3, -128, 127)
    encoding = Encoding(np.float32(0.03), -5, np.dtype(np.int8))
    halves = np.append(np.arange(-300, 300, dtype=np.float32) * encoding.scale / 2, x[0, 0, 0])

    def build_score_rows(dtype):
        scores = (quantized[0] * 128 + quantized[0] // 2).astype(dtype)
        return scores, scores[0, 0, 0], scores[..., :1], scores.T

    def compute_results(jit_threshold):
        monkeypatch.setattr(jit.jit_threshold, "seconds", jit_threshold)
        with np.errstate(all="ignore"):
            return [
                conv(x, w, window=window, stage=Store(np.float32, 0, 6)),
                conv(*quantized, window=window, stage=stage),
                erf(x),
                *(softmax_in_fixed_point(row, encoding, encoding, beta=1.0) for row in build_score_rows(np.int8)),
                *(
                    softmax_of_int16(row, encoding, encoding, beta=0.01, tables=np.float64)
                    for row in build_score_rows(np.int16)
                ),
                *(saturating(rule)(halves, target=encoding) for rule in QUANTIZERS),
                mean_in_fixed_point(quantized[0].astype(np.int64), 7, encoding, encoding),
            ]

    np.testing.assert_equal(compute_results(0.0), compute_results(math.inf))


def test_erf_has_float64_accuracy():
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-300, 1, 300)])
    np.testing.assert_array_max_ulp(erf(x), np.vectorize(math.erf)(x), 4)


@pytest.mark.parametrize("term_count", [9, 600, 50_000])
def test_the_sum_bound_covers_sequential_float32_sums(term_count):
    random = np.random.default_rng(term_count)
    rows = np.concatenate(
        [
            random.standard_normal((20, term_count)),
            random.random((20, term_count)),
            random.random((20, 1)).repeat(term_count, 1),
        ]
    )
    rows = rows.astype(np.float32)
    bound = Bounded(rows, 0.0, Arithmetic.of(np.float32)).sum(axis=1)
    assert (np.abs(rows.cumsum(axis=1)[:, -1] - bound.value) <= bound.error).all()


def test_a_masked_score_leaves_softmax_tightly_bounded():
    with np.errstate(all="ignore"):
        assert softmax(Bounded([0, 1, -np.inf], 0.0, Arithmetic.of(np.float32)), axis=0).error.max() < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_half_away_edge_cases(dtype):
    x = np.array([np.nextafter(dtype(0.5), dtype(0)), 0.5, -2.5, 2**23 + 1, np.inf, -np.inf], dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            round_half_away(x), np.array([0, 1, -3, 2**23 + 1, np.inf, -np.inf], dtype), strict=True
        )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_tiled_kernels_match_their_formulas(order):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 61, 67, 19)).transpose(order)
    per_channel = random.uniform(1, 2, (x.shape[1], 1, 1))
    np.testing.assert_array_equal(prelu(x, per_channel), np.where(x < 0, x * per_channel, x), strict=True)
    assert prelu(x, 0.5).strides == x.strides
    for axis in 0, -1, (1, 2), (0, 1, 2, 3):
        np.testing.assert_allclose(softmax(x, axis=axis), np.exp(x) / np.exp(x).sum(axis, keepdims=True), rtol=1e-11)
        np.testing.assert_allclose(moments(x, axes=axis)[1], x.var(axis, keepdims=True), rtol=1e-11)


@pytest.mark.parametrize(("rows", "term_count", "outputs"), list(itertools.product([1, 3], repeat=3)))
def test_zero_times_infinity_is_nan_in_every_shape_of_product(rows, term_count, outputs):
    """`ndarray.dot` would skip a factor that is a single zero."""
    for a, b in (0.0, np.inf), (np.inf, 0.0):
        with np.errstate(all="ignore"):
            assert np.isnan(dense(np.full((rows, term_count), a), np.full((outputs, term_count), b))).all()


@examples
@given(draw_convolution(), st.sampled_from([(np.int8, -128), (np.uint8, 3), (np.int16, 0), (np.int64, 9)]))
def test_packed_weights_are_reusable_across_inputs(case, encoding):
    (x, w, window), (dtype, zero_point) = case, encoding
    packed, bias = PackedWeights(w.astype(np.int8)), np.arange(len(w))
    for batch in x[:1], -x[1:]:
        centred = centre(batch.astype(dtype), zero_point)
        expected = conv_by_definition(centred, w, bias, window=window)
        np.testing.assert_array_equal(conv(centred, packed, bias, window=window), expected, strict=True)


@pytest.mark.parametrize(("dtype", "term_count"), [(np.int8, 515), (np.int8, 5001), (np.int16, 5), (np.int32, 50_001)])
def test_packed_weights_first_used_on_zeros_are_exact_at_maximum_magnitude(dtype, term_count):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    packed = PackedWeights(np.full((2, term_count), 127))
    for value in low, high:
        actual = dense(centre(np.full(term_count, value, dtype), low), packed)
        assert actual.tolist() == [term_count * 127 * (value - low)] * 2


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((2, 3000, 16), (40, 3, 16)),
        ((1, 9000, 40), (80, 3, 1)),
        ((1, 300, 32), (64, 3, 16)),
        ((1, 5, 700), (600, 3, 700)),
    ],
    ids=["row tiles", "depthwise tiles", "groups", "column tiles"],
)
def test_tiled_conv_matches_its_definition_at_sampled_positions(x_shape, w_shape):
    random, window = np.random.default_rng(0), Window.of([3])
    x, w = random.integers(-255, 256, x_shape), random.integers(-127, 128, w_shape)
    actual = conv(x, w, window=window)
    if x_shape[-1] == w_shape[-1]:  # With one group, a subset of the filters is a convolution too.
        actual, w = actual[..., ::39], w[::39]
    for start in 0, actual.shape[1] // 2, actual.shape[1] - 1:
        expected = conv_by_definition(x[:, start : start + 3], w, window=window)
        np.testing.assert_array_equal(actual[:, start : start + 1], expected)


@pytest.mark.parametrize(("length", "channels", "taps"), [(9, 2, 3), (9000, 2, 3), (400, 1, 70), (9, 0, 3), (1, 2, 5)])
def test_pools_match_their_formulas(length, channels, taps):
    x = np.random.default_rng(0).integers(-99, 0, (2, length, channels))
    window = Window.of([taps], strides=[2], padding=[(1, 1)])
    windows = [x[:, max(start, 0) : start + taps] for start in range(-1, length + 2 - taps, 2)]
    for pool, formula in (pooling.max_pool, np.max), (pooling.sum_pool, np.sum), (pooling.average_pool, np.mean):
        y = pool(x, window=window)
        assert y.shape == (2, len(windows), channels)
        assert y.swapaxes(0, 1).tolist() == [formula(part, axis=1).tolist() for part in windows]


def wrap_integer(number, bits):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


@pytest.mark.parametrize("jit_threshold", [0.0, math.inf], ids=["compiled", "numpy"])
@pytest.mark.parametrize(("batch", "units", "rank", "time"), [(1, 1, 1, 1), (1, 1, 1, 9), (3, 4, 2, 9), (1, 2, 3, 2)])
def test_integer_svdf_wraps_as_a_runtime_does(batch, units, rank, time, jit_threshold, monkeypatch):
    """The multipliers are 4 and 2^-24, so nothing but the last shift rounds."""
    monkeypatch.setattr(jit.jit_threshold, "seconds", jit_threshold)
    random, count = np.random.default_rng(0), units * rank
    w, filters = random.integers(64, 128, (count, 5), np.int8), random.integers(2**14, 2**15, (count, time), np.int16)
    x, memory = random.integers(-20, 128, (batch, 5), np.int8), np.full((batch, count, time), 30_000, np.int16)
    encodings = [Encoding(1.0, zero, np.dtype(dtype)) for zero, dtype in ((-7, np.int8), (99, np.int16), (5, np.int8))]
    step = integer_svdf(w, filters, np.arange(units), rank=rank, encodings=encodings, scales=(4.0, 2.0**-24))
    y, new_memory = step(x, memory)

    features = wrap_integer((4 * (x.astype(int) + 7) @ w.T).clip(-32768, 32767) + 99, 16)
    expected = np.concatenate([memory[:, :, 1:], features[:, :, None]], axis=2)
    accumulators = wrap_integer(
        ((expected - 99) * filters).reshape(batch, units, -1).sum(axis=2) + np.arange(units), 32
    )
    assert (features < 0).any()
    np.testing.assert_array_equal(new_memory, expected)
    np.testing.assert_array_equal(y, (np.rint(accumulators / 2**24) + 5).clip(-128, 127))


@pytest.mark.parametrize("width", [8, 2048])
def test_integer_svdf_rejects_an_input_of_another_width(width):
    ones, w = (Encoding(1.0, 0, np.dtype(np.int8)),) * 3, np.full((2, 3000), 127, np.int8)
    step = integer_svdf(w, np.ones((2, 3), np.int8), None, rank=1, encodings=ones, scales=(1.0, 1.0))
    with pytest.raises(ValueError, match=r"expected \[batch, 3000\]"):
        step(np.ones((1, width), np.int8), np.zeros((1, 2, 3), np.int8))
