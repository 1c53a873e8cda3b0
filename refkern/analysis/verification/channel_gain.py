"""Detect a gain error in a half-precision layer that is smaller than its error bound.

The bound must allow float16 accumulation, which can cost over 1%. But such a kernel is noisy. A channel that equals the
expected values times one factor, up to their last bits, is not explained by rounding.
"""

from collections.abc import Callable

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch, VerificationResult
from refkern.ir.graph import Node, Value
from refkern.ir.traits import LINEAR
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import Bounded

_FLOAT16_UNIT = 2.0**-11
_STORAGE_NOISE = 2 * _FLOAT16_UNIT  # From storing the operands and the result, relative to the channel's RMS.
_MIN_GAIN_ERROR = 12 * _FLOAT16_UNIT
_MIN_CHANNEL_RMS = 2.0**-6
_MIN_DISTINCT_VALUES = 10


def verify_channel_gain(
    node: Node, operands: list[Value], bound: Value | Bounded, output: Value
) -> VerificationResult | None:
    """The verdict `wrong` for a float16 convolution or matrix product in which a channel or row has a gain error."""
    # Other ops may correctly scale a whole row by one rounded sum, as normalizations do.
    if node.category not in LINEAR or not isinstance(bound, Bounded) or not isinstance(output, np.ndarray):
        return None
    if not all(isinstance(x, np.ndarray) and x.dtype == np.float16 for x in (*operands[:2], output)):
        return None
    if output.ndim < 2 or output.shape != bound.shape or not output.size:
        return None
    return _verify_slices(bound.value, output.astype(float), (1, output.ndim - 1), _has_gain_error)


def verify_noisy_gain(expected: Array, actual: Array) -> VerificationResult | None:
    """The same for a product in reduced precision, whose algorithm may be as noisy as Winograd's."""
    if actual.ndim < 2 or actual.shape != expected.shape or not actual.size:
        return None
    return _verify_slices(expected, actual.astype(float), (1, actual.ndim - 1, 0), _has_noisy_gain_error)


def _verify_slices(
    expected: Array, actual: Array, axes: tuple[int, ...], test: Callable[[Array, Array, int], Array]
) -> VerificationResult | None:
    for axis in dict.fromkeys(axes):
        if (is_faulty := test(expected, actual, axis)).any():
            errors, error_bound = np.abs(actual - expected) * is_faulty, _STORAGE_NOISE * np.abs(expected)
            ratio = float(errors.max() / error_bound.flat[errors.argmax()])
            return VerificationResult("wrong", "", ratio, Mismatch(errors > error_bound, expected, actual, error_bound))
    return None


def _has_gain_error(expected: Array, actual: Array, axis: int) -> Array:
    """For each slice along `axis`, shaped to broadcast."""
    power, gain, noise_power = _fit_gain(expected, actual, axis)
    is_precise = noise_power < _STORAGE_NOISE**2 * power
    # Subnormal numbers have few bits and may be flushed, which takes the gain to 0. The error bound covers those.
    is_normal = (power > _MIN_CHANNEL_RMS**2) & (gain > 0.5)
    # A long sum of terms of one sign is consistently too small, since its small terms are absorbed.
    has_both_signs = (_average(expected > 0, axis) > 0) & (_average(expected < 0, axis) > 0)
    is_faulty = is_precise & is_normal & (np.where(has_both_signs, np.abs(gain - 1), gain - 1) > _MIN_GAIN_ERROR)
    return _require_distinct_values(is_faulty, expected, axis)


def _has_noisy_gain_error(expected: Array, actual: Array, axis: int) -> Array:
    power, gain, noise_power = _fit_gain(expected, actual, axis)
    # Noise mimics a gain where a few elements dominate, so count the elements that contribute.
    effective_count = expected.size / expected.shape[axis] * power**2 / _average(expected**4, axis)
    min_gain_error = np.maximum(_MIN_GAIN_ERROR, np.sqrt(noise_power / power) * (1.5 + 8 / np.sqrt(effective_count)))
    has_both_signs = (_average(expected > 0, axis) > 0) & (_average(expected <= 0, axis) > 0)
    is_normal = (power > _MIN_CHANNEL_RMS**2) & (gain > 0.5) & (effective_count > _MIN_DISTINCT_VALUES / 3)
    is_faulty = has_both_signs & is_normal & (np.abs(gain - 1) > min_gain_error)
    return _require_distinct_values(is_faulty, expected, axis) | _has_gain_error(expected, actual, axis)


def _fit_gain(expected: Array, actual: Array, axis: int) -> tuple[Array, Array, Array]:
    """For each slice: the mean square of `expected`, the least-squares gain, and the mean square of the residual."""
    power = _average(expected**2, axis)
    gain = _average(actual * expected, axis) / power
    return power, gain, _average((actual - gain * expected) ** 2, axis)


def _average(x: Array, axis: int) -> Array:
    return np.asarray(x.mean(axis=tuple(other for other in range(x.ndim) if other != axis), keepdims=True))


def _require_distinct_values(is_faulty: Array, expected: Array, axis: int) -> Array:
    """Equal values share their rounding error, so only many distinct ones can show a gain."""
    for index in np.flatnonzero(is_faulty):
        values = expected.take(index, axis)
        is_faulty.flat[index] = len(np.unique(np.rint(64 * values / np.abs(values).max()))) >= _MIN_DISTINCT_VALUES
    return np.asarray(is_faulty)
