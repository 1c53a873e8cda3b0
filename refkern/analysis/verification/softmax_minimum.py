"""A lower limit for the probabilities of a softmax whose error bound reaches 0.

A long 16-bit sum can lose most of its terms, so the bound exceeds the probabilities, and it is symmetric. But that only
makes them larger. No addition rounds up by more than the term that it adds, so the sum is at most doubled.
"""

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch, VerificationResult
from refkern.ir.graph import Node, Value, is_float_array
from refkern.ir.traits import OpCategory
from refkern_kernels.bounded import Bounded


def verify_softmax_minimum(
    node: Node, operands: list[Value], bound: Value | Bounded, actual: Value
) -> VerificationResult | None:
    """The verdict `wrong` if a probability is smaller than any order of addition can make it."""
    if node.category is not OpCategory.SOFTMAX or not isinstance(bound, Bounded):
        return None
    x, expected, arithmetic = operands[0], bound.value, bound.arithmetic
    if not (is_float_array(x) and is_float_array(actual) and x.shape == actual.shape == expected.shape):
        return None
    # The roundings of x and of the row's maximum, which is at most x - log(y), move the exponent.
    exponent_error = 8 * arithmetic.unit * (np.abs(x.astype(float)) - np.log(expected) + 1)
    minimum = expected / 2 * np.exp(-exponent_error)  # NaN for a log-softmax.
    mask = np.asarray((actual < minimum) & (minimum > arithmetic.smallest))
    if not mask.any():
        return None
    actual, error_bound = actual.astype(float), np.where(mask, expected - minimum, bound.error)
    ratio = float(np.max((expected - actual)[mask] / error_bound[mask]))
    return VerificationResult("wrong", "", ratio, Mismatch(mask, expected, actual, error_bound))
