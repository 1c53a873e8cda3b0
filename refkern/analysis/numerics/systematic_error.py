"""Detect quantized values that are each within their error bound, but err in one direction as a whole."""

from collections.abc import Sequence

import numpy as np

from refkern_kernels._arrays import Array, get_integer_range


def has_systematic_error(unrounded: Array | None, known: Sequence[Array], actual: Array) -> bool:
    """`known` has the output under each known rounding rule."""
    if unrounded is not None and (_is_biased(unrounded, known, actual) or _is_truncated(unrounded, known, actual)):
        return True
    return _is_offset(known, actual)


def _is_biased(unrounded: Array, known: Sequence[Array], actual: Array) -> bool:
    """Rounding errors have a mean of 0, or at worst that of a known rule. Truncation errors do not."""
    distances = np.abs(unrounded - np.rint(unrounded))
    is_fractional = distances > 0.01
    if (count := int(np.count_nonzero(is_fractional))) < 16:
        return False
    bias, *known_biases = (abs(float((y - unrounded)[is_fractional].mean())) for y in (actual, *known))
    tie_fraction = float(np.mean(np.abs(distances[is_fractional] - 0.5) < 0.05))
    return bias > max(known_biases) + 0.25 + tie_fraction / 2 + 1.5 / count**0.5


def _is_truncated(unrounded: Array, known: Sequence[Array], actual: Array) -> bool:
    """A lookup table can err by more than truncation, but it does not give the floor of every unrounded value."""
    distances = np.abs(unrounded - np.rint(unrounded))
    is_decisive = (distances > 0.01) & (distances < 0.45)  # Neither an integer nor a tie.
    for truncate in np.floor, np.trunc:
        truncated = truncate(unrounded)
        # The distinct values at which neither rounding nor a known rule gives the truncated value.
        distinct_count = min(
            len(np.unique(unrounded[is_decisive & (truncated != y)])) for y in (np.rint(unrounded), *known)
        )
        if distinct_count >= 10 and np.array_equal(truncated[is_decisive], actual[is_decisive]):
            return True
    return False


def _is_offset(known: Sequence[Array], actual: Array) -> bool:
    """However imprecise the known rules are, no valid rule has a mean difference of 1 LSB from all of them."""
    is_unsaturated = ~np.isin(actual, get_integer_range(actual.dtype))
    if np.count_nonzero(is_unsaturated) < 8:
        return False
    return all(abs((actual[is_unsaturated] - y[is_unsaturated].astype(float)).mean()) > 0.9 for y in known)
