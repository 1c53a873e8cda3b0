"""Error bounds for single floating-point operations of a correct runtime.

Figures are in units of u, the unit roundoff: 2^-24 for float32, so that a correctly rounded result
errs by at most u·|r|. They come from the TOSA 1.0 specification, whose eps is 2u, unless noted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array


class Function(StrEnum):
    """The functions for which a runtime can have an `Allowance`."""

    ERF = auto()
    LOG = auto()
    LOGADDEXP = auto()
    RECIPROCAL = auto()
    SIGMOID = auto()


UFUNC_FUNCTIONS: dict[np.ufunc, Function] = {
    np.log: Function.LOG,
    np.logaddexp: Function.LOGADDEXP,
    np.reciprocal: Function.RECIPROCAL,
}


@dataclass(frozen=True)
class Allowance:
    """The extra tolerance for one runtime's approximation of a function, in units of u."""

    reason: str
    relative: float = 0.0
    absolute: float = 0.0


@dataclass(frozen=True)
class Arithmetic:
    """The floating-point format that a runtime computes in."""

    unit: float
    smallest: float  # Below the smallest normal number, a runtime may flush to zero.
    largest: float
    allowances: Mapping[Function, Allowance] = field(default_factory=dict)
    is_rms: bool = False  # Whether a sum's bound holds for the RMS error of many sums, in place of each single one.
    factor_unit: float = 0.0  # The unit roundoff of a product's factors, if they are narrowed, as to TF32.
    winograd_unit: float = 0.0  # The unit roundoff of a Winograd convolution's transformed tiles; 0 if it is not used.

    @staticmethod
    def of(dtype: DTypeLike, allowances: Mapping[Function, Allowance] | None = None) -> Arithmetic:
        if str(dtype) != "bfloat16" and np.dtype(dtype).kind in "fc":  # NumPy knows that name only through ml_dtypes.
            info = np.finfo(np.dtype(dtype).name)
        else:
            import ml_dtypes

            info = ml_dtypes.finfo(dtype)
        # A float64 runtime is as exact as the oracle, so the oracle's own rounding must be included.
        unit = max(float(info.eps) / 2, 2.0**-50)
        return Arithmetic(unit, float(info.smallest_normal), float(info.max), allowances or {})


def sum_error(total: Array, magnitude: Array, terms: float, arithmetic: Arithmetic) -> Array:
    """The error of adding `terms` products in any order; `magnitude` is the sum of their absolute values.

        error = u * min((k + 2) * B, (2 * sqrt(k) + 4) * B + k * |total| / 2),  for k terms of magnitude B

    Every addition errs by up to u times a partial sum, so (terms + 2)·u·magnitude always holds (Higham,
    Accuracy and Stability of Numerical Algorithms, 3.1; two more roundings allow for a scale factor).
    That is too loose to notice float16 operands. Errors of mixed sign add up like a random walk, which
    gives 2·sqrt(terms)·u·magnitude. They correlate only when equal terms move the partial sums steadily
    towards the total, which adds at most terms·u·|total|/2.
    """
    error = np.abs(total)
    error *= arithmetic.unit * terms / 2
    error += arithmetic.unit * (2 * terms**0.5 + 4) * magnitude
    if terms < 24:  # From there on the worst case is the larger one, since |total| <= magnitude.
        error = np.minimum(error, arithmetic.unit * (terms + 2) * magnitude)
    if arithmetic.unit < 1e-4:
        error += terms * arithmetic.smallest
    else:
        z = (terms + 2) * arithmetic.unit  # A sum of one sign keeps the fraction 1/(1 + z), so it stays above 0.
        error = np.minimum(error, z / (1 + z) * magnitude) + _compute_flush_error(total, magnitude, terms, arithmetic)
    if arithmetic.is_rms:
        error = np.minimum(error, _compute_rms_sum_error(total, magnitude, terms, arithmetic))
    if not np.max(magnitude, initial=0) <= arithmetic.largest:
        error = np.where(magnitude > arithmetic.largest, np.inf, error)  # A partial sum may overflow.
    return error


def factor_error(total: Array, magnitude: Array, norm: Array, arithmetic: Arithmetic) -> Array:
    """The error from narrowing both factors of each term; `norm` is the root of the sum of the squared terms.

        error = factor_unit * min(4 * B, 5 * norm + 4 * |total|)

    Truncating both factors costs a term up to 4u. That part of it which all terms share scales the total. The rest is
    random, with a standard deviation of at most 0.7·u·norm.
    """
    return arithmetic.factor_unit * np.minimum(4 * magnitude, 5 * norm + 4 * np.abs(total))


def _compute_rms_sum_error(total: Array, magnitude: Array, terms: float, arithmetic: Arithmetic) -> Array:
    """A bound on the RMS error of sums of k = `terms` products of magnitude B, added in any order.

    A rounding errs by 0.43·u·|partial sum| RMS. With all positive terms first, the partial sums rise to B/2 and fall
    again, which gives 0.125·sqrt(k)·u·B; 0.3 leaves a margin. Errors correlate to the extent |total|/B that the terms
    share a sign. A term is lost only beside a partial sum 1/u times its size, so with z = k·u at most the fraction
    z/(1 + z) of the total is lost.
    """
    z, total = terms * arithmetic.unit, np.abs(total)
    drift = min(z / 2, z / (1 + z)) * total * np.minimum(1, 2 * total / np.maximum(magnitude, 1e-300, dtype=float))
    flush_error = _compute_flush_error(total, magnitude, terms, arithmetic)
    return (0.3 * terms**0.5 + 4) * arithmetic.unit * magnitude + drift + flush_error


def _compute_flush_error(total: Array, magnitude: Array, terms: float, arithmetic: Arithmetic) -> Array:
    """The error from flushing subnormal products and partial sums to zero.

    Each term loses less than the smallest normal number s. The losses are a random walk, and add up only to the extent
    |total|/B that the terms share a sign.
    """
    s = arithmetic.smallest
    worst = np.minimum(magnitude, terms * s)
    sign_agreement = np.abs(total) / np.maximum(magnitude, 1e-300, dtype=float)
    return s + np.minimum(worst, 2 * terms**0.5 * s + worst * sign_agreement)


def _build_ulp_bound(count: float) -> Callable[..., Array]:
    return lambda r, *operands: 2 * count * np.abs(r)


def _bound_exp(r: Array, x: Array) -> Array:
    return 2 * np.abs(r) * (3 + 2 * np.abs(x))


def _bound_log(r: Array, x: Array) -> Array:
    return 2 * np.maximum(0.5, 5 * np.abs(r))


def _bound_power(r: Array, x: Array, y: Array) -> Array:
    exponent = np.abs(y * np.log(np.where(x == 0, 1, np.abs(x))))
    return 2 * np.abs(r) * (np.maximum(5.5 * exponent, 0.55 * np.abs(y)) + 3 + 2 * exponent)


def _bound_trigonometric(r: Array, x: Array) -> Array:
    # TOSA allows sqrt(eps), which would pass float16. Reducing x by multiples of pi costs a few u·|x|.
    return 8 * (1 + np.abs(x)) * (1 + r * r)


def _bound_inverse_trigonometric(r: Array, *operands: Array) -> Array:
    # Not in TOSA: OpenCL's 6 ULP for atan2, the loosest of these, and a floor for those built on log(1 + x).
    return 12 * np.abs(r) + 2


EXACT_FUNCTIONS = frozenset(
    {np.absolute, np.negative, np.positive, np.maximum, np.minimum, np.fmax, np.fmin, np.copysign}
    | {np.floor, np.ceil, np.rint, np.trunc, np.sign, np.fmod}
)

# The error of each function as (result, *operands) -> units of u.
FUNCTION_ERRORS: dict[np.ufunc, Callable[..., Array]] = {
    **dict.fromkeys([np.add, np.subtract, np.multiply, np.square, np.remainder], _build_ulp_bound(0.5)),
    np.reciprocal: _build_ulp_bound(1),
    np.divide: _build_ulp_bound(1.5),  # A reciprocal, then a product.
    np.sqrt: _build_ulp_bound(2.5),  # A reciprocal square root, then a product.
    np.hypot: _build_ulp_bound(4),
    np.exp: _bound_exp,
    **dict.fromkeys([np.expm1, np.sinh, np.cosh], lambda r, x: _bound_exp(np.abs(r) + 1, x)),
    **dict.fromkeys([np.log, np.log1p, np.log2, np.log10], _bound_log),
    np.logaddexp: lambda r, x, y: 2 * _bound_log(r, x) + 8,
    np.tanh: lambda r, x: 2 * np.maximum(0.5, 4 * np.abs(r) * (3 + 2 * np.minimum(np.abs(x), 10))),
    np.power: _bound_power,
    **dict.fromkeys([np.sin, np.cos, np.tan], _bound_trigonometric),
    **dict.fromkeys(
        [np.arcsin, np.arccos, np.arctan, np.arctan2, np.arcsinh, np.arccosh, np.arctanh], _bound_inverse_trigonometric
    ),
}
