"""A statistical test for long sums in low precision, whose bound per element can exceed the signal."""

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch, VerificationResult
from refkern.analysis.numerics.discrimination import estimate_typical_magnitude
from refkern.ir.graph import Value, is_float_array
from refkern_kernels.bounded import Bounded

_MIN_SUSPICIOUS_ERROR = 0.02  # Relative. The RMS bound costs another run of the op, so smaller errors skip it.


def has_suspicious_error(expected: Value | Bounded, actual: Value) -> bool:
    if not isinstance(expected, Bounded) or not is_float_array(actual) or actual.shape != expected.shape:
        return False
    errors = np.abs(actual - expected.value)
    floor = _MIN_SUSPICIOUS_ERROR * estimate_typical_magnitude(expected.value)
    return bool(np.any(errors > floor) and np.any(errors > floor + _MIN_SUSPICIOUS_ERROR * np.abs(expected.value)))


def verify_rms_error(expected: Value | Bounded, actual: Value) -> VerificationResult:
    """Compare with RMS bounds: over the tensor, over each slice along each axis, and element by element.

    Each error is divided by its own element's bound. The RMS of n such ratios may reach 1 + 2 / sqrt(n).
    """
    if not (isinstance(expected, Bounded) and is_float_array(actual) and has_suspicious_error(expected, actual)):
        return VerificationResult("rounding")
    values, actual = expected.value, actual.astype(float)
    ratios = np.abs(actual - values) / (expected.error + 1e-300)
    is_counted = np.isfinite(ratios) & np.isfinite(expected.error) & ((values != 0) | (actual != 0))
    ratios = np.where(is_counted, ratios, 0)
    axes = tuple(range(values.ndim))
    for group in axes, *(axes[:axis] + axes[axis + 1 :] for axis in axes), ():
        count = np.maximum(is_counted.sum(group, keepdims=True), 1)
        excess = np.sqrt(np.sum(ratios**2, group, keepdims=True) / count) / (1 + 2 / np.sqrt(count))
        if excess.max() > 1:
            mismatch = Mismatch(np.asarray((excess > 1) & (ratios > 1)), values, actual, expected.error)
            return VerificationResult("wrong", "", float(ratios.max()), mismatch)
    return VerificationResult("rounding")
