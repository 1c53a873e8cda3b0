"""Verify a float32 convolution or matrix product under a reduced precision, by emulating how its factors are rounded.

A bound that covers every valid algorithm exceeds 1%. But a kernel that rounds its factors and adds in float32 can be
reproduced almost exactly, and one that evidently does so on most elements is held to that on all of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.discrimination import estimate_typical_magnitude, subsample
from refkern.analysis.numerics.precision import ReducedPrecision
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Value, is_float_array
from refkern.ir.traits import LINEAR
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import Bounded

_NEAR_TIE = 2.0**-21  # Relative. A fused kernel recomputes an operand to within a few float32 roundings.
_MIN_MATCHING_VALUES = 9


@dataclass(frozen=True)
class Rounding:
    """How a kernel converts its operands to a reduced precision."""

    to_integer: np.ufunc | None  # None if it keeps them in float32.
    includes_bias: bool = False

    def apply(self, precision: ReducedPrecision, operands: list[Value]) -> list[Value]:
        rounded = list(operands)
        if self.to_integer:
            for index, x in _find_float_operands(operands)[: None if self.includes_bias else 2]:
                rounded[index] = precision.round(x, self.to_integer).astype(x.dtype)
        return rounded


NEAREST, TRUNCATION = Rounding(np.rint), Rounding(np.trunc)
REDUCING_ROUNDINGS = NEAREST, TRUNCATION, Rounding(np.rint, True), Rounding(np.trunc, True)


def is_float32_product(executor: NodeExecutor, operands: list[Value]) -> bool:
    """Whether the op is a convolution or matrix product of two float32 factors, with no quantized operand."""
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    return (
        executor.node.category in LINEAR
        and executor.adapter.kind in ("rounded", "native")
        and len(executor.node.outputs) == 1
        and all(x.dtype in (np.float32, np.int32, np.int64) for x in arrays)
        and sum(x.dtype == np.float32 for x in arrays) >= 2
    )


def emulate_product(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], rounding: Rounding, *, is_stored: bool
) -> Bounded | None:
    """The product of the rounded factors, added in float32. With `is_stored`, the bound covers a 16-bit result."""
    precision = policy.precision
    assert precision
    arithmetic = replace(policy, arithmetic="float32", float16=False).get_arithmetic([])
    arguments: list[Any] = rounding.apply(precision, operands)
    for position, (index, x) in enumerate(_find_float_operands(operands)):
        error: Array | float = 0.0
        if position >= 2 and (is_stored or rounding.to_integer):  # The bias may be rounded, and added afterwards.
            error = 3 * precision.unit * np.abs(x.astype(float))
        elif position < 2 and rounding.to_integer:
            error = _compute_conversion_error(precision, x, rounding)
        arguments[index] = Bounded(arguments[index], error, arithmetic)
    (y,) = executor.compute_bounds(arguments, arithmetic)
    if not isinstance(y, Bounded):
        return None
    if not is_stored:
        return y
    # A kernel may store the sum, and then the sum plus the bias or another partial sum.
    magnitude = 2 * np.abs(y.value) + estimate_typical_magnitude(y.value)
    error = y.error + precision.unit * magnitude + 2.0**precision.min_exponent
    return Bounded(y.value, np.where(np.abs(y.value) + error > precision.largest, np.inf, error), arithmetic)


def iter_emulations(
    policy: TolerancePolicy, executor: NodeExecutor, operands: list[Value], *, is_stored: bool
) -> Iterator[Bounded]:
    """The result under each rounding, the most common first. Libraries leave some products in float32."""
    has_bias = len(_find_float_operands(operands)) > 2
    for rounding in *REDUCING_ROUNDINGS, Rounding(None):
        if rounding.includes_bias and not has_bias:
            continue
        if (y := emulate_product(policy, executor, operands, rounding, is_stored=is_stored)) is not None:
            yield y


def is_mostly_reproduced(precision: ReducedPrecision, expected: Array, actual: Array, *, is_stored: bool) -> bool:
    """Whether so many elements equal the emulation that the kernel cannot use a noisier algorithm."""
    expected, actual = subsample(expected), subsample(actual)
    # Equal values, as over a constant background, are one observation.
    values, indices = np.unique(expected, return_index=True)
    expected, actual = values[values != 0], actual[indices][values != 0]
    if is_stored:
        count, min_fraction = np.count_nonzero(precision.round(expected) == actual), 7 / 8
    else:
        count, min_fraction = np.count_nonzero(np.abs(actual / expected - 1) < precision.unit / 64), 1 / 2
    return bool(count >= max(min_fraction * expected.size, _MIN_MATCHING_VALUES))


def _find_float_operands(operands: list[Value]) -> list[tuple[int, Array]]:
    """With their indices. The first two are the factors."""
    return [(index, x) for index, x in enumerate(operands) if is_float_array(x)]


def _compute_conversion_error(precision: ReducedPrecision, x: Array, rounding: Rounding) -> Array | float:
    """Hardware breaks ties to even or away from zero, and may flush subnormal numbers."""
    x = np.abs(x.astype(float))
    error = np.where(x < 2.0**precision.min_exponent, x, 0)
    if rounding.to_integer is np.rint:
        error += np.nan_to_num(precision.round(x * (1 + _NEAR_TIE)) - precision.round(x * (1 - _NEAR_TIE)))
    # A product adds these in quadrature, which is too little for a few errors of one sign.
    return 2 * error if error.any() else 0.0
