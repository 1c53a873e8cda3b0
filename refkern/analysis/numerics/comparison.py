"""Compare a runtime's tensor with the expected one, and give a verdict."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from refkern.analysis.numerics.discrimination import NOTHING_FINITE, get_unverified_reason, is_negligible
from refkern.ir.graph import Value
from refkern_kernels._arrays import Array, is_float
from refkern_kernels._backend.tiling import map_tiles

Verdict = Literal["exact", "rounding", "unchecked", "wrong"]
VERDICTS: tuple[Verdict, ...] = ("exact", "rounding", "unchecked", "wrong")  # From best to worst.
NON_FINITE_DIFFERENCE = "differs in NaN or infinity"
_MIN_BOUND = 1e-300  # Keeps an error of 0 within a bound of 0.
_MIN_PROBED_ELEMENTS = 1 << 14


@dataclass
class Mismatch:
    """The elements of one output that lie outside their error bound."""

    mask: Array
    expected: Array
    actual: Array
    error_bound: Array
    output_index: int = 0

    @functools.cached_property
    def worst_index(self) -> tuple[int, ...]:
        """The element farthest outside its bound. NaN and infinity rank below all finite elements."""
        is_numeric = self.expected.dtype.kind in "fc"
        excess = np.abs(self.actual - self.expected) - self.error_bound if is_numeric else self.mask
        score = np.where(self.mask, np.where(np.isfinite(excess), np.abs(excess), 0), -1)
        return tuple(map(int, np.unravel_index(np.argmax(score), self.mask.shape)))


@dataclass(frozen=True)
class ExactMatch:
    """The profile whose outputs a quantized op's outputs equal bit for bit, and its rounding rule for that op."""

    profile: str
    rule: str  # Empty if all profiles compute the op in the same way.


@dataclass
class VerificationResult:
    verdict: Verdict
    reason: str = ""  # The rounding rule, why it is unchecked, or what is wrong if there is no `mismatch`.
    error_ratio: float = 0.0  # The largest ratio of an element's error to its bound.
    mismatch: Mismatch | None = None
    non_finite: Mismatch | None = None  # Where only one side has a NaN or an infinity, and the op is not at fault.
    signal_loss: str = ""  # How quantization removes the signal of a correctly computed op.
    magnitude: float | None = None  # The largest absolute value of the actual output.
    covered_by: int | None = None  # If the output was not captured: the index of the op that it was verified with.
    exact_match: ExactMatch | None = None
    is_negligible: bool = False  # Whether every error was seen to be far below the signal.

    @property
    def is_verified(self) -> bool:
        return self.verdict in ("exact", "rounding")

    @property
    def is_wrong(self) -> bool:
        return self.verdict == "wrong"


def select_worst(results: Iterable[VerificationResult]) -> VerificationResult:
    """The first of the worst results; `exact` if there are none."""
    return max(
        results,
        key=lambda result: (VERDICTS.index(result.verdict), result.non_finite is not None, result.error_ratio),
        default=VerificationResult("exact"),
    )


def combine_results(results: list[VerificationResult]) -> VerificationResult:
    """The result of a node from those of its outputs, in order."""
    for output_index, result in enumerate(results):
        for mismatch in filter(None, [result.mismatch, result.non_finite]):
            mismatch.output_index = output_index
    return select_worst(results)


def compare_values(
    expected: Value, actual: Value, compute_bound: Callable[[Array], Array | float] = lambda expected: 0
) -> VerificationResult:
    """Compare arrays, sequences or maps. `compute_bound` gives the error bound of each expected array."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        keys = sorted(expected)
        expected, actual = (np.array([items[key] for key in keys], np.float32) for items in (expected, actual))
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return select_worst(compare_values(a, b, compute_bound) for a, b in zip(expected, actual))
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        if expected.dtype.kind in "OSU":
            expected, actual = _encode_strings(expected), _encode_strings(actual)
        elif are_equal(expected, actual):
            return VerificationResult("exact")
        return compare_arrays(expected, expected, compute_bound(expected), actual, [expected])
    if expected is None and actual is None:
        return VerificationResult("exact")
    return VerificationResult("wrong", "its output is another kind of value", np.inf)


def compare_arrays(
    rounded: Array, expected: Array, error_bound: Array | float, actual: Array, operands: Sequence[Value] = ()
) -> VerificationResult:
    """Compare by distance. `expected` is the unrounded result, and `rounded` is that in the tensor's dtype.

    Every tolerance is applied here. A tensor that passes only because `error_bound` reaches the signal is unchecked.
    """
    if actual.shape != expected.shape:
        if actual.size != expected.size or expected.size > 1:  # Runtimes disagree on the rank of a scalar.
            reason = f"its output has shape {list(actual.shape)}, expected {list(expected.shape)}"
            return VerificationResult("wrong", reason, np.inf)
        actual = actual.reshape(expected.shape)
    if are_equal(rounded, actual):
        return VerificationResult("exact")
    if expected.dtype.kind in "OSU" or (expected.dtype.kind in "iub" and not np.any(error_bound)):
        mismatch = Mismatch(rounded != actual, _widen(expected), _widen(actual), np.zeros(expected.shape))
        return VerificationResult("wrong", "", np.inf, mismatch)
    max_error, max_bound, max_ratio = np.max(map_tiles(_compute_maxima, expected, error_bound, actual), axis=0).tolist()
    result = VerificationResult("rounding", error_ratio=max_ratio)
    result.is_negligible = max_ratio <= 1 and max_bound < np.inf and is_negligible(max_error, expected)
    if result.is_negligible:
        return result

    expected, actual, bounds = _widen(expected), _widen(actual), np.broadcast_to(error_bound, expected.shape)
    if not max_ratio <= 1:
        ratios = np.abs(actual - expected) / (bounds + _MIN_BOUND)
        result = _compare_outliers(rounded, expected, bounds, actual, ratios, operands)
    if result.verdict == "rounding" and (reason := get_unverified_reason(rounded, expected, bounds, actual)):
        result.verdict, result.reason = "unchecked", reason
    return result


def are_equal(a: Array, b: Array) -> bool:
    """`np.array_equal`, but faster on large arrays that differ or have different memory layouts."""
    if a.shape != b.shape or a.size < _MIN_PROBED_ELEMENTS:
        return np.array_equal(a, b)
    probes = np.arange(0, a.size, a.size // 61 + 1)
    return np.array_equal(a.flat[probes], b.flat[probes]) and all(map_tiles(np.array_equal, a, b))


def _compute_maxima(expected: Array, error_bound: Array | float, actual: Array) -> tuple[float, float, float]:
    """The largest error, error bound, and ratio of the two. NaN propagates."""
    errors = np.empty_like(expected, complex if expected.dtype.kind == "c" else float)
    errors[...] = actual  # In the layout of `expected`, so that the passes below are contiguous.
    errors -= _widen(expected)
    errors = np.abs(errors, out=errors.real)
    max_error = errors.max()
    errors /= np.add(error_bound, _MIN_BOUND)
    return max_error, np.max(error_bound), errors.max()


def _compare_outliers(
    rounded: Array, expected: Array, error_bound: Array, actual: Array, ratios: Array, operands: Sequence[Value]
) -> VerificationResult:
    """Compare a tensor in which one of the `ratios` of error to bound is above 1, or NaN."""
    differs = (actual != rounded) & ~(np.isnan(actual) & np.isnan(expected))
    if not differs.any():
        is_all_nan = np.isnan(expected).all()
        return VerificationResult("unchecked", NOTHING_FINITE) if is_all_nan else VerificationResult("exact")
    is_outside = differs & ~(ratios <= 1)
    # A finite number may turn into NaN or infinity by an overflow inside the op, or next to a non-finite operand.
    may_be_non_finite = ~np.isfinite(error_bound) | (not are_all_finite(operands))
    is_exempt = ~np.isfinite(_widen(rounded)) | (~np.isfinite(actual) & may_be_non_finite)
    is_wrong = is_outside & ~is_exempt & ~np.isnan(error_bound)
    max_ratio = float(np.nanmax(ratios, where=differs & ~is_exempt, initial=0))
    non_finite = None
    if (is_outside & is_exempt).any():
        non_finite = Mismatch(is_outside & is_exempt, _widen(rounded), actual, error_bound)
    if is_wrong.any():
        return VerificationResult("wrong", "", max_ratio, Mismatch(is_wrong, expected, actual, error_bound), non_finite)
    return VerificationResult("rounding", NON_FINITE_DIFFERENCE if non_finite else "", max_ratio, non_finite=non_finite)


def accept_mismatch(mismatch: Mismatch | None, reason: str) -> VerificationResult:
    """The verdict on a mismatch that is no fault: `rounding` for `reason`, or `unchecked` if the mismatch is gross."""
    if mismatch and mismatch.expected.dtype.kind in "fc":
        expected, actual = mismatch.expected, mismatch.actual
        if get_unverified_reason(expected, expected, mismatch.error_bound, actual):
            return VerificationResult("unchecked", f"too many of its values are undetermined ({reason})")
    return VerificationResult("rounding", reason)


def are_all_finite(values: Sequence[Value]) -> bool:
    return all(np.isfinite(x).all() for x in values if isinstance(x, np.ndarray) and is_float(x.dtype))


def _widen(x: Array) -> Array:
    return x if x.dtype.kind in "OSUc" else x.astype(np.float64, copy=False)


def _encode_strings(strings: Array) -> Array:
    encoded = [s.encode(errors="surrogateescape") if isinstance(s, str) else s for s in strings.ravel().tolist()]
    return np.array(encoded, object).reshape(strings.shape)
