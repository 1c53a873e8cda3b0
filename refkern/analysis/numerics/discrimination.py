"""Keep a tolerance from passing a grossly wrong tensor.

An error bound may be as large as the signal. So a tensor within its bound is verified only if it is also close to the
expected one in proportion to that signal, which a zeroed, negated or shuffled tensor never is.
"""

import functools
import math

import numpy as np

from refkern_kernels._arrays import Array

MASK_THRESHOLD = -9e3  # Values below it are taken for additive attention masks, which are no signal.
_SAMPLE_SIZE = 2048
_GROSS_ERROR = 0.1  # Relative to the signal.
_NEGLIGIBLE_ERROR = 1e-3
_OUTLIER_FACTOR = 4
_PEER_EXPONENT_RANGE = 6  # Elements up to 2^6 times larger than an element count as being of its magnitude.

BOUND_REACHES_SIGNAL = "its error bound is as large as the signal, so a wrong result would pass too"
NOTHING_FINITE = "its output has no finite, nonzero value to compare"


def estimate_typical_magnitude(x: Array, quantile: float = 0.5) -> float:
    """The median magnitude of the finite, nonzero, unmasked elements of `x`; 0 if there are none."""
    values = subsample(x)
    values = values.astype(complex if values.dtype.kind == "c" else float)
    magnitudes = np.sort(np.abs(values[np.isfinite(values) & (values != 0) & (values.real > MASK_THRESHOLD)]))
    return float(magnitudes[int(quantile * (magnitudes.size - 1))]) if magnitudes.size else 0.0


def pool_errors(errors: Array, values: Array | None = None) -> Array:
    """Turn one observed error per element into a tolerance per element.

    An element may be observed with little error by chance, so it also gets the error that is common in its tensor.
    Outliers do not count towards that, nor do elements whose floating-point `values` are far larger than its own.
    """
    errors = np.where(np.isfinite(errors), errors, 0)
    is_observed = errors > 0
    observed = subsample(errors[is_observed])
    if values is None:
        return np.asarray(np.maximum(errors, _compute_common_error(observed)))
    magnitudes = np.fmax(np.abs(values).astype(float), estimate_typical_magnitude(values, 0.1))
    exponents = np.frexp(np.maximum(magnitudes, np.finfo(float).tiny))[1]
    observed_exponents, lowest = subsample(exponents[is_observed]), exponents.min(initial=0)
    common = np.zeros(exponents.max(initial=0) - lowest + 1)
    for index in np.flatnonzero(np.bincount(np.ravel(exponents - lowest))):
        common[index] = _compute_common_error(observed[observed_exponents <= lowest + index + _PEER_EXPONENT_RANGE])
    return np.asarray(np.maximum(errors, common[exponents - lowest]))


def is_negligible(largest_error: float, expected: Array) -> bool:
    """A cheap sufficient test that errors up to `largest_error` are far below the signal."""
    return largest_error <= _NEGLIGIBLE_ERROR * estimate_typical_magnitude(expected)


def get_unverified_reason(rounded: Array, expected: Array, error_bound: Array, actual: Array) -> str:
    """Why `actual`, which is within `error_bound` of `expected`, is still not verified; empty if it is."""
    dtype = complex if expected.dtype.kind == "c" else float
    rounded, expected, actual = (x.astype(dtype, copy=False) for x in (rounded, expected, actual))
    if np.mean(~np.isfinite(error_bound) & np.isfinite(rounded) & (actual != rounded)) > 0.5:
        return "it has no finite error bound on these operands"
    is_finite = np.isfinite(rounded) & np.isfinite(expected) & np.isfinite(actual)
    if not is_finite.all() and not np.any(expected[is_finite]):
        return NOTHING_FINITE
    rounded, expected, actual = rounded[is_finite], expected[is_finite], actual[is_finite]
    errors = np.where(np.abs(actual - rounded) < np.abs(actual - expected), actual - rounded, actual - expected)
    is_gross = _is_gross_in_rms(expected, errors) or _is_gross_in_many_elements(expected, errors)
    return BOUND_REACHES_SIGNAL if is_gross else ""


def _is_gross_in_rms(expected: Array, errors: Array) -> bool:
    scale = max(np.abs(expected).max(), np.abs(errors).max()) or 1  # Squares of float64 values may overflow.
    expected, errors = expected / scale, errors / scale
    signal, variation = np.linalg.norm(expected) / expected.size**0.5, expected.std()
    if np.linalg.norm(errors) / errors.size**0.5 > _GROSS_ERROR * signal:
        return True
    # Under a large common offset, the variation is the signal.
    return bool(variation > 2 * _NEGLIGIBLE_ERROR * signal and errors.std() > variation / 2)


def _is_gross_in_many_elements(expected: Array, errors: Array) -> bool:
    """A few huge elements dominate an RMS, but not a count."""
    threshold = _GROSS_ERROR * (np.abs(expected) + estimate_typical_magnitude(expected)) + _NEGLIGIBLE_ERROR
    signal_count = np.count_nonzero((expected != 0) & (expected.real > MASK_THRESHOLD))
    return bool(np.count_nonzero(np.abs(errors) > threshold) > signal_count / 4)


def _compute_common_error(errors: Array) -> float:
    """The largest error, capped at a multiple of the 90th percentile. A single error says nothing about others."""
    if errors.size < 2:
        return 0.0
    errors = np.sort(errors)
    return float(min(errors[-1], _OUTLIER_FACTOR * errors[int(0.9 * (errors.size - 1))]))


def subsample(values: Array) -> Array:
    """A vector of elements from all over `values`. Equal shapes give equal positions."""
    return values.ravel() if values.size <= _SAMPLE_SIZE else values[_compute_sample_index(values.shape)]


@functools.lru_cache(maxsize=128)
def _compute_sample_index(shape: tuple[int, ...]) -> tuple[Array, ...]:
    # A prime stride modulo the size does not lock onto one channel.
    return np.unravel_index(np.arange(_SAMPLE_SIZE, dtype=np.int64) * 1_000_000_007 % math.prod(shape), shape)
