"""Error bounds of arrays that are large enough for tiles, threads and float32 magnitudes."""

import numpy as np
import pytest

from refkern_kernels import dense, softmax
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.bounded import Bounded

FLOAT32 = Arithmetic.of(np.float32)


@pytest.mark.parametrize(("row_count", "term_count", "output_count"), [(3, 700, 900), (2000, 9, 80), (2000, 30, 80)])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1), (np.float32, 1e-12), (np.float64, 1e-100)])
@pytest.mark.parametrize("order", "CF")
def test_bound_of_packed_weights_follows_the_documented_formula(
    row_count, term_count, output_count, dtype, scale, order
):
    random, arithmetic = np.random.default_rng(0), Arithmetic.of(dtype)
    x, w = (scale * random.standard_normal((count, term_count), dtype) for count in (row_count, output_count))
    actual = dense(Bounded(x, 0.0, arithmetic), PackedWeights(np.asarray(w, order=order)))
    total, magnitude, k = x.astype(float) @ w.T, np.abs(x, dtype=float) @ np.abs(w.T), term_count
    units = np.minimum((k + 2) * magnitude, (2 * k**0.5 + 4) * magnitude + k * np.abs(total) / 2)
    np.testing.assert_allclose(actual.value, total, rtol=0, atol=1e-12 * scale**2)
    np.testing.assert_allclose(actual.error, arithmetic.unit * units + k * arithmetic.smallest, rtol=1e-5)


def test_bound_is_infinite_where_a_float32_partial_sum_can_overflow():
    x, w = np.float32([[3e38, -3e38], [1, 1]]), np.ones((1, 2), np.float32)
    with np.errstate(all="ignore"):
        actual = dense(Bounded(x, 0.0, FLOAT32), PackedWeights(w))
    assert actual.value.ravel().tolist() == [0, 2]
    assert np.isinf(actual.error).ravel().tolist() == [True, False]


@pytest.mark.parametrize("axis", [0, 1])
def test_tiles_give_the_bounds_of_single_slices(axis):
    x = np.random.default_rng(0).standard_normal((500, 600), np.float32)
    actual = softmax(Bounded(x, 1e-7 * np.abs(x), FLOAT32), axis=axis)
    for index in 0, 250, 499:
        row = x.take(index, 1 - axis)
        expected = softmax(Bounded(row, 1e-7 * np.abs(row), FLOAT32), axis=0)
        np.testing.assert_allclose(actual.value.take(index, 1 - axis), expected.value, rtol=1e-12)
        np.testing.assert_allclose(actual.error.take(index, 1 - axis), expected.error, rtol=1e-6)
