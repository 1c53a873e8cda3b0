"""How far a tensor of a correct conversion may be from the source's, given the errors since the last cut points.

Each trial computes the region again with every error source moved to its bound, in a random direction. Trials come in
pairs of opposite directions. A worst-case bound would grow tenfold per layer, and could not pass through integer ops.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Container

import numpy as np

from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor, Recorder
from refkern.analysis.equivalence.replay import compute_results
from refkern.analysis.equivalence.trace import RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import (
    compute_difference,
    compute_rms,
    get_unit_roundoff,
    is_float_array,
    is_numeric_array,
    select_signal,
)
from refkern.analysis.numerics.discrimination import pool_errors
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.errors import RefkernError
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import Bounded

FALSE_POSITIVE_RATE = 1e-9  # Per element.
# A weighted sum of independent uniform errors is sub-Gaussian: P(|error| > z * sigma) <= 2 * exp(-z^2 / 2).
SIGMA_MULTIPLIER = math.sqrt(2 * math.log(2 / FALSE_POSITIVE_RATE))
_NOISE_SIGMA = 1 / math.sqrt(12)  # In LSB. Rounding errs uniformly.
# A folded constant, such as weight * gamma / sqrt(variance + epsilon), has been rounded up to this many times.
FOLDING_ROUNDINGS = 8
# For an op whose kernel gives no bound: `sum_error` of 1,000 terms, relative to the typical result.
DEFAULT_ROUNDINGS = 64
_CACHE_BYTES = 1 << 29
UNPERTURBED = -1  # The trial in which no error source is moved.


@functools.cache
def _get_sign_table() -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), 1_000_003)


def _draw_signs(shape: tuple[int, ...], seed: int, trial: int) -> Array:
    table, size = _get_sign_table(), math.prod(shape)
    start = hash((seed, trial // 2)) % len(table)
    signs = table[start : start + size] if start + size <= len(table) else np.resize(np.roll(table, -start), size)
    return (-signs if trial % 2 else signs).reshape(shape)


def compute_typical_magnitude(x: Array) -> float:
    return compute_rms(select_signal(x))


def compute_folding_bound(x: Array) -> Array:
    """The error of a constant that a converter has computed. An element may be the difference of two typical ones."""
    magnitude = np.nan_to_num(np.abs(x), posinf=0) + (compute_typical_magnitude(x) if x.size > 1 else 0) * (x != 0)
    return FOLDING_ROUNDINGS * get_unit_roundoff(x.dtype) * magnitude


class _Propagation:
    """Trials of one kind of error. Subclasses say where regions end, and how operands are moved."""

    def __init__(self, boundary: Container[TensorRecord]) -> None:
        self._boundary = boundary  # Cut points besides the tensors whose `cut` is set.
        self._cache: dict[int, dict[ComputedTensor, RecordedValue]] = defaultdict(dict)
        self._cached_bytes = 0

    def clear_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def run_trial(self, target: ComputedTensor, trial: int) -> RecordedValue:
        """The value of `target` with the errors before it moved. Its own rounding is not included."""
        if self._cached_bytes > _CACHE_BYTES:
            self._cache.clear()
            self._cached_bytes = 0
        values = self._cache[trial]
        region = self._collect_region(target, values)
        for tensor in sorted(region, key=lambda member: member.index):
            if tensor not in values and tensor.op:
                results = self._run_op(tensor.op, region, values, trial)
                self._cached_bytes += sum(getattr(y, "nbytes", 0) for y in results.values())
                values |= results
        return values.get(target, target.value)

    def _run_op(
        self, op: ComputedOp, region: set[ComputedTensor], values: dict[ComputedTensor, RecordedValue], trial: int
    ) -> dict[ComputedTensor, RecordedValue]:
        if op.compute is None:
            return self._estimate_results(op, region, values, trial)
        operands = [
            x and self._perturb(x, values[x] if x in region else x.value, trial, x in region) for x in op.operands
        ]
        self._perturb_rounded_operands(op, operands, trial)
        return {tensor: tensor.value for tensor in op.results if tensor} | compute_results(op, operands)

    def _estimate_results(
        self, op: ComputedOp, region: set[ComputedTensor], values: dict[ComputedTensor, RecordedValue], trial: int
    ) -> dict[ComputedTensor, RecordedValue]:
        """A loop's own op only stacks or slices, so no element of a result errs by more than the worst operand."""
        largest = 0.0
        for x in op.operands:
            if x in region and is_float_array(x.value):
                moved = self._perturb(x, values[x], trial, is_inside=True)
                if is_float_array(moved) and moved.shape == x.value.shape:
                    move = compute_difference(moved, x.value)
                    largest = max(largest, float(move.max(initial=0, where=np.isfinite(move))))
        return {tensor: _move(tensor, tensor.value, largest, trial) for tensor in op.results if tensor}

    def _is_cut(self, tensor: ComputedTensor) -> bool:
        return tensor.cut is not None or tensor in self._boundary

    def _collect_region(self, target: ComputedTensor, known: Container[ComputedTensor]) -> set[ComputedTensor]:
        raise NotImplementedError

    def _perturb(self, tensor: ComputedTensor, value: RecordedValue, trial: int, is_inside: bool) -> RecordedValue:
        raise NotImplementedError

    def _perturb_rounded_operands(self, op: ComputedOp, operands: list[RecordedValue], trial: int) -> None:
        pass


def _move(tensor: ComputedTensor, value: RecordedValue, amplitude: Array | float, trial: int) -> RecordedValue:
    if trial == UNPERTURBED or not is_float_array(value) or np.shape(tensor.value) != value.shape:
        return value
    moved = np.asarray(value + amplitude * _draw_signs(value.shape, tensor.index, trial), value.dtype)
    return moved if np.isfinite(moved).all() else np.where(np.isfinite(moved), moved, value)


class RoundingError(_Propagation):
    """Floating-point rounding, by the same per-op bounds that `check` holds a runtime to."""

    def __init__(self, recorder: Recorder, boundary: Container[TensorRecord] = ()) -> None:
        super().__init__(boundary)
        self._recorder, self._policy = recorder, TolerancePolicy(recorder.model.format)
        self._bounds: dict[ComputedTensor, Array | float] = {}
        self._bound_bytes = 0

    def clear_cache(self) -> None:
        super().clear_cache()
        self._bounds.clear()

    def get_own_bound(self, tensor: ComputedTensor) -> Array | float:
        """The error that the op of `tensor` may add, given exact operands."""
        if tensor not in self._bounds:
            if self._bound_bytes > _CACHE_BYTES:
                self._bounds.clear()
                self._bound_bytes = 0
            self._bounds |= (bounds := self._compute_own_bounds(tensor.op) if tensor.op else {})
            self._bound_bytes += sum(np.asarray(bound).nbytes for bound in bounds.values())
        return self._bounds.setdefault(tensor, 0.0)

    def _compute_own_bounds(self, op: ComputedOp) -> dict[ComputedTensor, Array | float]:
        if (op.is_exact and not op.is_quantized) or op.compute is None or op.executor is None:
            return {}
        bounds: list[RecordedValue] = [None] * len(op.results)
        if not op.is_quantized:
            executor, results = (
                self._recorder.get_replay_executor(op.executor),
                [x.value if x else None for x in op.results],
            )
            executor.context.state.clear()
            with contextlib.suppress(RefkernError):
                bounds = self._policy.compute_bounds(executor, op.get_operand_values(), results)
        found: dict[ComputedTensor, Array | float] = {}
        for tensor, bound in zip(op.results, bounds):
            if tensor and isinstance(bound, Bounded) and bound.shape == np.shape(tensor.value):
                error = np.broadcast_to(bound.error, bound.shape)
                if np.isnan(error).any() or not np.isfinite(tensor.value).all():
                    error = np.where(np.isfinite(tensor.value), np.where(np.isnan(error), np.inf, error), 0)
                found[tensor] = error
            elif tensor and is_float_array(y := tensor.value):
                magnitude = np.nan_to_num(np.abs(y), posinf=0) + compute_typical_magnitude(y)
                found[tensor] = DEFAULT_ROUNDINGS * get_unit_roundoff(y.dtype) * magnitude
        return found

    def _collect_region(self, target: ComputedTensor, known: Container[ComputedTensor]) -> set[ComputedTensor]:
        region, pending = {target}, [target]
        while pending:
            if (tensor := pending.pop()) in known:
                continue
            for x in tensor.operands:
                if x not in region and x.op and not self._is_cut(x) and (x.is_input_dependent or x.lsb is None):
                    region.add(x)
                    pending.append(x)
        return region

    def _perturb(self, tensor: ComputedTensor, value: RecordedValue, trial: int, is_inside: bool) -> RecordedValue:
        if isinstance(value, np.ndarray) and value.dtype.kind == "c" and is_inside:
            bound = np.nan_to_num(self.get_own_bound(tensor), posinf=0)
            return np.asarray(value + (1 + 1j) * bound * _draw_signs(value.shape, tensor.index, trial), value.dtype)
        if not (is_float_array(value) and is_numeric_array(value)) or np.shape(tensor.value) != value.shape:
            return value
        x, cut = tensor.value, tensor.cut
        # Twice the unit roundoff, or the move would be rounded away again.
        amplitude = 2 * get_unit_roundoff(x.dtype) * np.abs(x)
        if is_inside:
            if tensor.op and tensor.op.is_exact:
                return value
            amplitude = amplitude + self.get_own_bound(tensor)
        elif cut and not (cut.is_noisy or cut.is_forced or cut.own_value is x):
            # The match may be one negligible op away from the true one, such as the addition of an epsilon.
            # Rounding cancels that op's effect in some elements, so the differences are pooled.
            amplitude = amplitude + 2 * pool_errors(compute_difference(cut.own_value, x), x)
        elif not tensor.is_input_dependent:
            amplitude = 0 if self._is_cut(tensor) else compute_folding_bound(x)
        # Masks and counts are computed exactly, and (1 - mask) * -3e38 would turn any move into 1e31.
        is_small_integer = (x == np.rint(x)) & (np.abs(x) <= 1)
        return _move(tensor, value, np.where(is_small_integer, 0, np.nan_to_num(amplitude, posinf=0)), trial)


class QuantizationError(_Propagation):
    """The rounding of low-precision constants. The region extends through tentative cut points."""

    def __init__(self, sigma_count: float, boundary: Container[TensorRecord] = ()) -> None:
        """Each trial moves every element of those constants by `sigma_count` standard deviations."""
        super().__init__(boundary)
        self._amplitude = sigma_count * _NOISE_SIGMA

    def _collect_region(self, target: ComputedTensor, known: Container[ComputedTensor]) -> set[ComputedTensor]:
        region, pending = {target}, [(target, True)]
        while pending:
            tensor, may_retract = pending.pop()
            for x in () if tensor in known else tensor.operands:
                if x in region or not (x.op and x.is_input_dependent):
                    continue
                if not self._is_cut(x):
                    pending.append((x, may_retract))
                elif may_retract and x.cut and x.cut.is_tentative:
                    pending.append((x, x.cut.is_copy))
                else:
                    continue
                region.add(x)
        return region

    def _perturb(self, tensor: ComputedTensor, value: RecordedValue, trial: int, is_inside: bool) -> RecordedValue:
        if tensor.lsb is None:
            return value
        if not is_inside and self._is_cut(tensor):
            if tensor.is_input_dependent or not (tensor.cut and tensor.cut.is_noisy):
                return value
            value = tensor.cut.own_value
        return _move(tensor, value, self._amplitude * tensor.lsb, trial)

    def _perturb_rounded_operands(self, op: ComputedOp, operands: list[RecordedValue], trial: int) -> None:
        for position in op.rounded_positions:
            tensor = op.operands[position]
            assert tensor
            operands[position] = _move(tensor, operands[position].astype(np.float32), self._amplitude, trial)

    def run_trial_with_own_error(self, target: ComputedTensor, trial: int) -> RecordedValue:
        return self._perturb(target, self.run_trial(target, trial), trial, is_inside=True)
