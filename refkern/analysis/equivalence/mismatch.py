"""Measure how a faulty tensor differs from the source's."""

import numpy as np

from refkern.analysis.equivalence import evidence
from refkern.analysis.equivalence.acceptance import Verdict
from refkern.analysis.equivalence.layouts import LayoutSearch
from refkern.analysis.equivalence.matcher import Fault, Matcher
from refkern.analysis.equivalence.parameters import (
    describe_structure,
)
from refkern.analysis.equivalence.values import (
    MASK_THRESHOLD,
    compute_difference,
    compute_relative_error,
    find_signal_elements,
    is_float_array,
    is_identical,
    is_numeric_array,
)


def describe_mismatch(
    fault: Fault, matcher: Matcher, *, has_mask: bool
) -> evidence.ValueMismatch | evidence.ShapeMismatch:
    """`has_mask` is whether the result includes the mask of the wrong elements."""
    actual, expected, name = fault.own_value, fault.expected, fault.tensor.name
    if is_float_array(actual) and is_float_array(expected) and actual.shape == expected.shape:
        # Mask constants may differ without harm.
        unmasked = np.where(
            (actual <= MASK_THRESHOLD) & ~find_signal_elements(expected) & (expected < 0), expected, actual
        )
        actual = actual if is_identical(unmasked, expected) else unmasked
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)) or actual.shape != expected.shape:
        return evidence.ShapeMismatch(name, describe_structure(actual), describe_structure(expected))
    is_numeric = is_numeric_array(actual) and is_numeric_array(expected)
    difference = compute_difference(actual, expected) if is_numeric else np.asarray(actual != expected)
    element = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
    verdict = _find_verdict(fault, matcher) if is_numeric else None
    wrong = verdict.exceeds_bound if verdict and verdict.exceeds_bound is not None else difference > 0
    return evidence.ValueMismatch(
        name,
        compute_relative_error(actual, expected) if is_float_array(actual) else float((difference > 0).mean()),
        verdict.error_ratio if verdict else None,
        bool(verdict and verdict.is_noisy),
        element,
        actual[element],
        expected[element],
        int(np.count_nonzero(~np.isfinite(actual) & np.isfinite(expected))) if is_numeric else 0,
        actual.size,
        wrong if has_mask else None,
    )


def _find_verdict(fault: Fault, matcher: Matcher) -> Verdict | None:
    miss = matcher.near_misses.get(fault.tensor)
    if miss and miss.source is fault.source and isinstance(miss.verdict, Verdict):
        return miss.verdict
    if fault.constant or fault.original_cut or not is_numeric_array(fault.source.value):
        return None
    if fault.source.value.size != np.size(fault.own_value):
        return None
    layout = LayoutSearch(fault.expected).find_nearest_layout(fault.source.value)[1]
    repaired, fault.tensor.value = fault.tensor.value, fault.own_value
    matcher.acceptance.clear_cache()
    try:
        return matcher.acceptance.compare(fault.tensor, fault.source, layout)
    finally:
        fault.tensor.value = repaired
