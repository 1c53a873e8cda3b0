"""The test that decides whether a converted tensor equals a source tensor. Every verdict of `diff` comes from it."""

import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from refkern.analysis.equivalence.error_bounds import (
    DEFAULT_ROUNDINGS,
    FALSE_POSITIVE_RATE,
    FOLDING_ROUNDINGS,
    SIGMA_MULTIPLIER,
    UNPERTURBED,
    QuantizationError,
    RoundingError,
    compute_folding_bound,
    compute_typical_magnitude,
)
from refkern.analysis.equivalence.layouts import Layout
from refkern.analysis.equivalence.recorder import ComputedTensor, Recorder
from refkern.analysis.equivalence.trace import RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import (
    compute_difference,
    compute_rms,
    find_signal_elements,
    get_real_range,
    get_unit_roundoff,
    is_all_signal,
    is_float_array,
    is_identical,
)
from refkern_kernels._arrays import Array

_MAX_TRIAL_PAIRS = 16
_MIN_TRIAL_PAIRS = 3  # Before a tensor is rejected, unless it is far outside its bound.
_HOPELESS_RATIO = 30  # Further trials do not widen a bound by this factor.
# A quantizer that rounds down errs uniformly over a whole LSB, which has twice the RMS of rounding to nearest.
_RMS_MARGIN = 2
# Clipping the largest weights shrinks a tensor by less than this, so a gain beyond it is no rounding.
_MAX_CLIPPING_GAIN = 0.02
_MAX_CLIPPED_LEVELS = 512  # Quantizers clip weights of 8 bits or fewer.
# A gain changes the rounding of n elements, and leaves that of about n others that are as near to a tie.
# A quantizer that rounds up or down for reasons of its own gives that pattern with a probability of at most 4^-n.
_MIN_CONCLUSIVE_FLIPS = math.ceil(math.log(1 / FALSE_POSITIVE_RATE, 4))
_MIN_SUSPICIOUS_FLIPS = 4
_MAX_NEAREST_ERROR = 0.505  # In LSB. A scale that is stored in float16 adds to the half.


@dataclass
class Verdict:
    is_accepted: bool
    error_ratio: float = 0.0  # The largest difference over its bound.
    is_noisy: bool = False  # Whether the bound includes the rounding of low-precision constants.
    is_vacuous: bool = False  # Whether the bound reaches the signal, so that nearly any value would pass.
    exceeds_bound: Array | None = None
    own_value: RecordedValue = None  # With the converted model's own constants, if others had been substituted.


class AcceptanceTest:
    def __init__(self, converted: Recorder, source: Recorder | None, matched: Container[TensorRecord]) -> None:
        """`source` is None if the source cannot be computed again. `matched` holds its tensors at cut points."""
        self.source_has_noise = bool(source and source.has_low_precision)
        self._rounding, self._source_rounding = RoundingError(converted), source and RoundingError(source, matched)
        self._extreme_noise, self._typical_noise = (
            _Noise(QuantizationError(size), QuantizationError(size, matched) if self.source_has_noise else None)
            for size in (SIGMA_MULTIPLIER, 1)
        )

    def compare(
        self, tensor: ComputedTensor, source: TensorRecord, layout: Layout, *, is_output: bool = False
    ) -> Verdict:
        """Stop at the first bound that holds. An output gets every trial before it is rejected."""
        expected = layout.arrange(source.value, tensor.value.shape)
        if is_identical(tensor.value, expected):
            return Verdict(True)
        value = _saturate_like(tensor, tensor.value, expected)
        if value is not tensor.value and is_identical(value, expected):
            return Verdict(True)
        difference = compute_difference(value, expected)
        storage = _compute_storage_bound(tensor.value, expected)
        if (difference <= storage).all():
            return Verdict(True, _compute_ratio(difference, storage) / FOLDING_ROUNDINGS)
        pair = _Pair(tensor, source, layout, expected)
        has_noise = tensor.has_noise or self.source_has_noise
        verdict, bound = self._test_rounding(pair, difference, storage, is_output and not has_noise)
        if verdict.is_accepted or not has_noise:
            return verdict
        return self._test_noise(pair, bound, is_output)

    def clear_cache(self) -> None:
        """Call this after changing the value of a tensor that later ones were computed from."""
        self._rounding.clear_cache()
        self._extreme_noise.converted.clear_cache()
        self._typical_noise.converted.clear_cache()

    def is_signal_above_rounding(self, tensor: ComputedTensor) -> bool:
        """False for a tensor that is zero in exact arithmetic, such as the mean of centered values."""
        operands = [x.value for x in tensor.operands if x.is_input_dependent and is_float_array(x.value)]
        magnitude = min(map(compute_typical_magnitude, operands), default=0)
        return (
            compute_typical_magnitude(tensor.value)
            > DEFAULT_ROUNDINGS * get_unit_roundoff(tensor.value.dtype) * magnitude
        )

    def _test_rounding(
        self, pair: _Pair, difference: Array, storage: Array, is_exhaustive: bool
    ) -> tuple[Verdict, Array]:
        bound, best_count = storage, difference.size
        for pair_count, bound in enumerate(self._iterate_rounding_bounds(pair, storage), -1):
            if not (count := int(np.count_nonzero(difference > bound))):
                is_vacuous = _reaches_signal(bound, pair.expected)
                return Verdict(True, _compute_ratio(difference, bound), is_vacuous=is_vacuous), bound
            # A few elements outside the bound are those whose errors have cancelled in every trial so far.
            is_widespread = count > max(difference.size // 100, _MIN_TRIAL_PAIRS)
            is_stalled = is_widespread and count >= best_count and pair_count >= _MIN_TRIAL_PAIRS
            is_hopeless = pair_count >= 1 and _compute_median_ratio(difference, bound) > _HOPELESS_RATIO
            if not is_exhaustive and (is_stalled or (is_hopeless and count > difference.size // 4)):
                break
            best_count = min(count, best_count)
        return Verdict(False, _compute_ratio(difference, bound), exceeds_bound=difference > bound), bound

    def _iterate_rounding_bounds(self, pair: _Pair, storage: Array) -> Iterator[Array]:
        """Ever wider bounds: the converted op's own, the source op's, and the errors before them trial by trial."""
        tensor, source, source_rounding = pair.tensor, pair.source, self._source_rounding
        # A source that cannot be computed again rounds as much as the converted model, or not at all in float64.
        factor = 1 if source_rounding or source.value.itemsize > tensor.value.itemsize else 2
        own = storage + factor * self._rounding.get_own_bound(tensor)
        yield own
        if source_rounding and isinstance(source, ComputedTensor):
            own = own + pair.arrange(source_rounding.get_own_bound(source))
        yield own
        inherited = source_inherited = np.zeros(())
        for trial in range(2 * _MAX_TRIAL_PAIRS):
            inherited = np.maximum(inherited, _measure_move(self._rounding.run_trial(tensor, trial), tensor.value))
            if source_rounding and isinstance(source, ComputedTensor):
                move = _measure_move(source_rounding.run_trial(source, trial), source.value)
                source_inherited = np.maximum(source_inherited, pair.arrange(move))
            if trial % 2:
                yield own + factor * inherited + source_inherited

    def _test_noise(self, pair: _Pair, rounding_bound: Array, is_exhaustive: bool) -> Verdict:
        """Each element must be within the bound of its noise, and the tensor's RMS error within that of the whole."""
        own_value = self._extreme_noise.converted.run_trial(pair.tensor, UNPERTURBED)
        if not isinstance(own_value, np.ndarray) or own_value.shape != pair.expected.shape:
            own_value = pair.tensor.value
        difference = compute_difference(_saturate_like(pair.tensor, own_value, pair.expected), pair.expected)
        excess = np.where(difference > rounding_bound, difference, 0)
        is_float, is_signal = is_float_array(own_value), find_signal_elements(pair.expected)
        rms_error = compute_rms(excess[is_signal]) if is_float else 0.0
        bound, moves, rms_ratio = np.zeros(()), list[Array](), np.inf
        for index in range(_MAX_TRIAL_PAIRS):
            up, down = (self._extreme_noise.measure_move(pair, own_value, 2 * index + i) for i in (0, 1))
            largest = np.maximum(np.abs(up), np.abs(down))
            # An element that a ReLU has cut off may move in no trial, so it gets at least the tensor's RMS move.
            pooled = compute_rms(largest[is_signal])
            bound = np.maximum(bound, np.maximum(largest, pooled) if is_float else np.where(largest > 0, np.inf, 0))
            if rms_ratio > 1:
                rms_ratio = _compute_ratio(np.asarray(rms_error), pooled / SIGMA_MULTIPLIER)
            if rms_ratio > 1:  # A saturating op scales no error linearly, so take the RMS from noise of the true size.
                moves.append(self._typical_noise.measure_move(pair, own_value, 2 * index)[is_signal])
                rms_ratio = _compute_ratio(np.asarray(rms_error), _compute_rms_bound(moves))
            if (ratio := max(_compute_ratio(excess, bound + rounding_bound), rms_ratio)) <= 1:
                is_vacuous = _reaches_signal(np.minimum(bound, pooled) if is_float else bound, pair.expected)
                return Verdict(True, ratio, True, is_vacuous, own_value=own_value)
            if not is_exhaustive and rms_ratio > (1 if index + 1 >= _MIN_TRIAL_PAIRS else _HOPELESS_RATIO):
                break
        return Verdict(False, ratio, True, exceeds_bound=excess > bound + rounding_bound, own_value=own_value)


@dataclass(frozen=True)
class _Noise:
    """The quantization noise of both models."""

    converted: QuantizationError
    source: QuantizationError | None

    def measure_move(self, pair: _Pair, own_value: Array, trial: int) -> Array:
        """How far a trial moves the difference between the two tensors."""
        move = _measure_signed_move(self.converted.run_trial_with_own_error(pair.tensor, trial), own_value)
        if self.source and isinstance(pair.source, ComputedTensor):
            # Another trial number, so that equal tensor indices in the two models do not draw equal signs.
            moved = self.source.run_trial_with_own_error(pair.source, trial + 2 * _MAX_TRIAL_PAIRS)
            move = move - pair.arrange(_measure_signed_move(moved, pair.source.value))
        return np.asarray(move)


@dataclass(frozen=True)
class _Pair:
    tensor: ComputedTensor
    source: TensorRecord
    layout: Layout
    expected: Array

    def arrange(self, x: Array | float) -> Array:
        return self.layout.arrange(np.broadcast_to(x, self.source.value.shape), self.expected.shape)


@dataclass(frozen=True)
class ConstantVerdict:
    error_ratio: float = 0.0  # The largest difference over one LSB, or over the error of folding.
    gain_ratio: float = 0.0  # The gain error over its bound.
    is_noisy: bool = False  # Whether the two differ by the rounding of a low-precision type.
    has_few_levels: bool = False  # Whether it is quantized to 8 bits or fewer.
    is_gain_conclusive: bool = True  # False if too few elements show the gain to rule out a quantizer's own choices.

    @property
    def is_accepted(self) -> bool:
        return max(self.error_ratio, self.gain_ratio) <= 1


def compare_constants(constant: ComputedTensor, source: TensorRecord, expected: Array) -> ConstantVerdict:
    """Whether a constant is the source's, up to folding, one LSB, and the clipping of its largest elements."""
    value = constant.value
    if np.array_equal(value, expected):
        return ConstantVerdict()
    difference = np.abs(value - expected) if np.isfinite(value).all() else compute_difference(value, expected)
    source_lsb = source.lsb if isinstance(source, ComputedTensor) else None
    if constant.lsb is None and source_lsb is None:
        bound = compute_folding_bound(value) + SIGMA_MULTIPLIER * source.folding_error
        return ConstantVerdict(_compute_ratio(difference, bound))
    lsb = np.asarray((0 if constant.lsb is None else constant.lsb) + (0 if source_lsb is None else source_lsb.max()))
    gain_ratio, is_gain_conclusive = _compute_gain_ratio(value, expected, lsb)
    if (difference <= lsb).all() and gain_ratio <= 1:
        return ConstantVerdict(is_noisy=True)
    levels = np.nan_to_num(np.abs(value) / lsb, posinf=0)
    if has_few_levels := bool(levels.max() < _MAX_CLIPPED_LEVELS):
        is_clipped = (levels >= levels.max() / 2) & (np.abs(expected) > np.abs(value)) & (expected * value > 0)
        difference = np.where(is_clipped, 0, difference)
    error_ratio = _compute_ratio(difference, compute_folding_bound(value) + lsb)
    return ConstantVerdict(error_ratio, gain_ratio, True, has_few_levels, is_gain_conclusive)


def _compute_gain_ratio(value: Array, expected: Array, lsb: Array) -> tuple[float, bool]:
    """The least-squares gain error of a constant over its bound, and whether an excess is conclusive.

    With 4 bits, a wrong scale stays within one LSB.
    """
    signal = float(np.vdot(expected, expected))
    if not 0 < signal < np.inf:
        return 0.0, True
    noise = compute_rms(lsb) / math.sqrt(12 * signal / value.size)
    gain = float(np.vdot(value - expected, expected)) / signal
    # Clipping only shrinks a tensor, and so does a scale that minimizes the squared error: by noise^2.
    allowance = max(_MAX_CLIPPING_GAIN, noise**2) if gain < 0 else _MAX_CLIPPING_GAIN / 2
    ratio = abs(gain) / (allowance + SIGMA_MULTIPLIER * noise / math.sqrt(value.size))
    if ratio <= 1 < abs(gain) / allowance and (count := _count_flips(value, expected, lsb)) >= _MIN_SUSPICIOUS_FLIPS:
        return abs(gain) / allowance, count >= _MIN_CONCLUSIVE_FLIPS
    return ratio, True


def _count_flips(value: Array, expected: Array, lsb: Array) -> int:
    """How many elements are not `expected` rounded to nearest, if all are `gain * expected` rounded to nearest.

    Each element confines that gain to an interval, so together they determine it far better than least squares does.
    """
    aligned, magnitude = np.where(expected < 0, -value, value), np.abs(expected)
    low, high = ((aligned + sign * _MAX_NEAREST_ERROR * lsb) / magnitude for sign in (-1, 1))
    levels = np.nan_to_num(np.abs(value) / lsb, posinf=0)
    high = np.where((levels >= 0.8 * levels.max()) & (aligned > 0), np.inf, high)  # These may have been clipped.
    is_consistent = np.fmax.reduce(low, None) <= np.fmin.reduce(high, None)
    return int(np.count_nonzero((low > 1) | (high < 1))) if is_consistent else 0


def _saturate_like(tensor: ComputedTensor, value: Array, expected: Array) -> Array:
    """Quantizers remove a clamp, such as ReLU6, if the range of the quantized type is no wider than the clamp's."""
    if tensor.quantization is None or not is_float_array(expected):
        return value
    low, high = get_real_range(tensor.stored.dtype, tensor.quantization)
    lsb, least, greatest = float(tensor.quantization.scale.max()), expected.min(), expected.max()
    if not greatest - least > lsb:
        return value
    return np.asarray(
        value.clip(least if least <= low + lsb else -np.inf, greatest if greatest >= high - lsb else np.inf)
    )


def _compute_storage_bound(value: Array, expected: Array) -> Array:
    units = [get_unit_roundoff(x.dtype) for x in (value, expected) if is_float_array(x)]
    if not units:
        return np.zeros(())
    smallest = float(np.finfo(np.float32).smallest_normal) if max(units) > 1e-10 else 0.0
    bound = np.asarray(np.abs(expected, dtype=np.float64))
    if not bound.max(initial=0) < np.inf:
        np.nan_to_num(bound, copy=False, posinf=0)
    bound *= 2 * max(units)
    bound += smallest
    return bound


def _measure_signed_move(moved: RecordedValue, value: Array) -> Array:
    """A trial that gives NaN or another shape has left the op's domain. Its opposite trial has not."""
    if np.shape(moved) != value.shape:
        return np.zeros(value.shape)
    return np.nan_to_num(np.subtract(moved, value, dtype=np.float64), posinf=0, neginf=0)


def _measure_move(moved: RecordedValue, value: Array) -> Array:
    if np.shape(moved) != value.shape:
        return np.zeros(value.shape)
    if not is_float_array(value):  # A tie that rounding can break either way.
        return np.where(moved != value, np.inf, 0)
    return np.where(np.isnan(moved) & ~np.isnan(value), 0, compute_difference(moved, value))


def _compute_ratio(difference: Array, bound: Array | float) -> float:
    """The largest quotient, in which 0 / 0 counts as 0 and inf / inf as 1."""
    if not math.isnan(ratio := float(np.max(difference / bound, initial=0))):
        return ratio
    return float(np.where(difference > 0, np.nan_to_num(difference / bound, nan=1, posinf=np.inf), 0).max(initial=0))


def _compute_median_ratio(difference: Array, bound: Array) -> float:
    return float(np.median(np.nan_to_num(difference / bound, nan=1, posinf=np.inf)[difference > 0]))


def _reaches_signal(bound: Array, expected: Array) -> bool:
    """Whether the bound of most elements is as large as the spread of `expected`."""
    bound, signal = np.broadcast_to(bound, expected.shape), expected
    if not is_all_signal(expected):
        is_signal = find_signal_elements(expected)
        bound, signal = bound[is_signal], expected[is_signal]
    if not signal.size:
        return False
    spread = compute_rms(signal - signal.mean(dtype=np.float64)) or compute_rms(signal)
    is_over = bound > spread
    return bool(2 * np.count_nonzero(is_over) >= is_over.size and np.median(bound) > spread)


def _compute_rms_bound(moves: list[Array]) -> float:
    """The RMS of n independent errors exceeds (1 + z / sqrt(n)) * sigma as rarely as one exceeds z * sigma.

    See Laurent and Massart (2000), lemma 1. The mean squared cosine between independent trials is 1 / n.
    """
    units = [move / norm for move in moves[:8] if (norm := np.linalg.norm(move)) > 0]
    inverse_count = compute_rms([a @ b for a, b in itertools.combinations(units, 2)]) ** 2
    sigma = compute_rms([compute_rms(move) for move in moves])
    return sigma * (_RMS_MARGIN + SIGMA_MULTIPLIER * math.sqrt(inverse_count))
