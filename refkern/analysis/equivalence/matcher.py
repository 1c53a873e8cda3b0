"""Find the cut points while the converted model runs: propose source tensors, accept one, substitute its values."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from refkern.analysis.equivalence.acceptance import AcceptanceTest, ConstantVerdict, Verdict
from refkern.analysis.equivalence.constant_cache import ConstantCache
from refkern.analysis.equivalence.constant_search import ConstantMatch, ConstantSearch
from refkern.analysis.equivalence.folding import find_deferred_scale
from refkern.analysis.equivalence.layouts import SAME_ORDER, Layout, LayoutSearch
from refkern.analysis.equivalence.proposals import FLOAT_DISTANCE, NOISY_DISTANCE, rank_candidates
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor, CutPoint, Recorder, TensorKey
from refkern.analysis.equivalence.replay import collect_region, compute_results, find_boundary, replay
from refkern.analysis.equivalence.source_index import (
    SourceIndex,
    iterate_descendants,
    merge_frontiers,
)
from refkern.analysis.equivalence.trace import RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import (
    MIN_LARGE_SIZE,
    compute_distance,
    compute_relative_error,
    decode,
    encode,
    is_discrete,
    is_float_array,
    is_identical,
    is_numeric_array,
    to_lsb_units,
)
from refkern.ir.traversal import find_consumers
from refkern.model import Model
from refkern_kernels._arrays import Array

_MAX_MASKING_REGION = 64
# A difference explains a later residual if removing it shrinks that residual by this factor.
EXPLAINED_FACTOR = 4


@dataclass(frozen=True)
class NearMiss:
    """A source tensor that was proposed for a converted one, and rejected."""

    source: TensorRecord
    expected: Array  # In the converted tensor's layout.
    verdict: Verdict | ConstantVerdict


@dataclass(eq=False)
class Fault:
    """A converted tensor that should have the values of a source tensor, and has not."""

    tensor: ComputedTensor
    source: TensorRecord
    expected: RecordedValue
    own_value: RecordedValue
    region: list[ComputedTensor]  # From the last cut points to `tensor`. Empty if it matches another source tensor.
    original_cut: CutPoint | None = None
    constant: tuple[ComputedTensor, NearMiss] | None = None  # Set if only comparing this constant shows the fault.
    effect_over_noise: float = np.inf  # What that constant changes, relative to the rounding of the weights.


@dataclass
class MatchingInputs:
    """What every pass over one sample shares."""

    index: SourceIndex
    source_recorder: Recorder | None
    input_names: Mapping[str, str]  # The source's name for each input of the converted model.
    hints: Mapping[TensorKey, TensorKey]  # Cut points that an earlier sample had.
    cache: ConstantCache


class Matcher(Recorder):
    def __init__(self, model: Model, inputs: MatchingInputs, advance: Callable[[], None]) -> None:
        super().__init__(model, advance, inputs.cache)
        self.index, self._inputs = inputs.index, inputs
        self.matched: dict[TensorRecord, ComputedTensor] = {}  # The first converted tensor for each source tensor.
        self.acceptance = AcceptanceTest(self, inputs.source_recorder, self.matched)
        self.near_misses: dict[ComputedTensor, NearMiss] = {}
        self.faults: list[Fault] = []
        self.added_errors: dict[ComputedTensor, float] = {}  # What the declared precision costs, op by op.
        self.rounded_results: dict[ComputedTensor, Array] = {}  # What those ops gave, in the declared type.
        self.overflows: list[ComputedTensor] = []
        self._visited_constants: set[ComputedTensor] = set()

    def visit_input(self, tensor: ComputedTensor) -> None:
        source = self.index.by_key.get((self._inputs.input_names.get(tensor.name, ""), 0))
        if source is None:
            return
        if is_numeric_array(tensor.value) and np.size(source.value) == tensor.value.size:
            self._cut(tensor, source, LayoutSearch(tensor.value).find_nearest_layout(source.value)[1], Verdict(True))
        else:
            tensor.cut, tensor.frontier = CutPoint(source, SAME_ORDER, tensor.value), (source,)

    def visit_operands(self, op: ComputedOp) -> None:
        for tensor in op.operands:
            if tensor and not tensor.is_input_dependent and tensor not in self._visited_constants:
                self._visited_constants.add(tensor)
                if is_float_array(tensor.value) and tensor.value.size:
                    self._match_constant(tensor, op)

    def visit_result(self, tensor: ComputedTensor) -> None:
        self.match(tensor)
        if self.has_low_precision:
            self._measure_precision_loss(tensor)

    def match(self, tensor: ComputedTensor) -> None:
        value = tensor.value
        namesake = self.index.by_key.get(self._inputs.hints.get(key := tensor.key, key))
        if namesake and not self.has_low_precision and is_identical(value, namesake.value):
            self.share_memory(tensor, namesake.value)
            tensor.cut, tensor.frontier = CutPoint(namesake, SAME_ORDER, tensor.value), (namesake,)
            self.matched.setdefault(namesake, tensor)
            return
        operands = tensor.operands
        tensor.frontier = merge_frontiers(operand.frontier for operand in operands)
        is_rounded = tensor.lsb is not None or bool(tensor.op and tensor.op.rounded_positions)
        tensor.has_noise = is_rounded or any(map(_passes_noise, operands))
        if not is_numeric_array(value):
            return
        self.near_misses.pop(tensor, None)
        for source, layout in self._propose(tensor, namesake):
            verdict = self.acceptance.compare(tensor, source, layout)
            # The experiment on a constant does not depend on the bound, so it decides even if that is vacuous.
            has_wrong_constant = verdict.is_accepted and self._find_wrong_constant(tensor, source, layout, verdict)
            if has_wrong_constant or (verdict.is_accepted and not verdict.is_vacuous):
                self.near_misses.pop(tensor, None)
                return self._accept(tensor, source, layout, verdict, has_wrong_constant)
            if not verdict.is_accepted and tensor not in self.near_misses:
                self.near_misses[tensor] = NearMiss(source, layout.arrange(source.value, value.shape), verdict)

    def repair(self, tensor: ComputedTensor, source: TensorRecord, expected: RecordedValue) -> None:
        """Record a fault at `tensor`, give it the source's values, and match its descendants again."""
        region = [] if tensor.cut else collect_region(tensor)
        self.faults.append(Fault(tensor, source, expected, tensor.value, region, tensor.cut))
        tensor.cut, tensor.frontier = CutPoint(source, SAME_ORDER, tensor.value, is_forced=True), (source,)
        tensor.value = cast_like(expected, tensor.value).view()
        self.matched.setdefault(source, tensor)
        self.acceptance.clear_cache()
        changed = {tensor}
        for later in self.trace.tensors[tensor.index + 1 :]:
            assert isinstance(later, ComputedTensor)
            if later.op and not later.cut and not changed.isdisjoint(later.operands):
                later.value = compute_results(later.op, later.op.get_operand_values()).get(later, later.value)
                changed.add(later)
                self.match(later)

    def _propose(self, tensor: ComputedTensor, namesake: TensorRecord | None) -> Iterator[tuple[TensorRecord, Layout]]:
        """Source tensors that resemble `tensor`, the nearest first."""
        value = tensor.value
        is_noisy = tensor.has_noise or tensor.quantization is not None or self.acceptance.source_has_noise
        earliest = min((source.index for source in tensor.frontier), default=0) if self.index.has_topology else 0

        def iterate_similar() -> Iterator[TensorRecord]:
            """A cut point must not precede those that it depends on. Zeros or flags are found anywhere."""
            if not (self.index.has_topology and tensor.frontier and is_discrete(value)):
                yield from (source for source in self.index.find_similar(value) if source.index >= earliest)

        candidates = itertools.chain(
            [namesake] * bool(namesake), iterate_descendants(tensor.frontier), iterate_similar()
        )
        return rank_candidates(value, filter(None, candidates), NOISY_DISTANCE if is_noisy else FLOAT_DISTANCE)

    def _match_constant(self, constant: ComputedTensor, op: ComputedOp) -> None:
        value, namesake = constant.value, self.index.by_key.get(constant.key)
        if namesake and self._is_same_constant(constant, namesake):
            constant.cut = CutPoint(namesake, SAME_ORDER, value)
            self.matched.setdefault(namesake, constant)
            return

        match = self._find_constant_match(constant, op)
        if miss := match.rejected:
            self.near_misses[constant] = NearMiss(self.index.by_key[miss.source_key], miss.expected, miss.verdict)
        if found := match.accepted:
            source, verdict = self.index.by_key[found.source_key], found.verdict
            constant.cut = CutPoint(source, found.layout, value, verdict.error_ratio, verdict.is_noisy)
            if verdict != ConstantVerdict():
                constant.value = cast_like(found.expected, value)
            self.matched.setdefault(source, constant)

    def _find_constant_match(self, constant: ComputedTensor, op: ComputedOp) -> ConstantMatch:
        """The search depends on the sample only through the frontier."""
        frontier = merge_frontiers(x.frontier for x in op.operands if x)

        def find_match() -> ConstantMatch:
            scale = None
            if op.is_quantized and op.executor:
                graph = op.executor.graph
                consumers = self.cache.memoize(("consumers", graph), [], lambda: find_consumers(graph))
                scale = find_deferred_scale(op.executor.node, graph, consumers)
            return ConstantSearch(constant, self.index, frontier).find_match(scale)

        key = "match", constant.key, *(source.name for source in frontier)
        match = self.cache.memoize(key, [constant.value], find_match)
        for comparison in filter(None, [match.accepted, match.rejected]):
            source = self.index.by_key.get(comparison.source_key)
            if source is None or not is_identical(source.value, comparison.source_value):
                return find_match()  # It was a variable, or in a branch that this sample does not take.
        return match

    def _is_same_constant(self, constant: ComputedTensor, source: TensorRecord) -> bool:
        values = constant.value, source.value
        if constant.value.size <= MIN_LARGE_SIZE:
            return is_identical(*values)
        return self.cache.memoize(("identical", constant.key), values, lambda: is_identical(*values))

    def _accept(
        self, tensor: ComputedTensor, source: TensorRecord, layout: Layout, verdict: Verdict, is_explained: bool
    ) -> None:
        if (verdict.error_ratio > 0 or verdict.is_noisy) and not is_explained:
            self._find_masked_fault(tensor, source, layout)
            if tensor.cut:  # Repairing an ancestor has matched it.
                return
        self._cut(tensor, _skip_absorbed_ops(tensor, source), layout, verdict)

    def _cut(self, tensor: ComputedTensor, source: TensorRecord, layout: Layout, verdict: Verdict) -> None:
        own_value = tensor.value if verdict.own_value is None else verdict.own_value
        tensor.cut = cut = CutPoint(source, layout, own_value, verdict.error_ratio, verdict.is_noisy)
        if tensor.has_noise and tensor.op:
            tentative = [x.cut.source for x in tensor.operands if x.cut and x.cut.is_tentative]
            cut.is_copy = source in tentative or (bool(tentative) and tensor.op.is_exact)
            cut.is_tentative = verdict.is_noisy or cut.is_copy or bool(_find_similar_successors(source))
        expected = layout.arrange(source.value, tensor.value.shape)
        if not is_identical(tensor.value, expected):
            tensor.value = cast_like(expected, tensor.value)
        tensor.frontier = (source,)
        self.matched.setdefault(source, tensor)

    def _find_wrong_constant(
        self, tensor: ComputedTensor, source: TensorRecord, layout: Layout, verdict: Verdict
    ) -> bool:
        """Record a fault if the expected values of a rejected constant remove a difference that noise covers."""
        if not (self.near_misses and verdict.is_noisy):
            return False
        region, expected = collect_region(tensor, _MAX_MASKING_REGION), layout.arrange(source.value, tensor.value.shape)
        constants = {x: self.near_misses[x] for x in find_boundary(region) if x in self.near_misses}
        constants = {x: miss for x, miss in constants.items() if not x.is_input_dependent}
        if not constants or _is_nearer_to_successor(verdict.own_value, source, layout):
            return False
        residual = compute_relative_error(tensor.value, expected)
        residuals = {x: _measure_residual(region, expected, {x: miss.expected}) for x, miss in constants.items()}
        constant = min(residuals, key=residuals.__getitem__)
        together = _measure_residual(region, expected, {x: miss.expected for x, miss in constants.items()})
        # Constants that only help together cancel each other, as after cross-layer equalization.
        if not (residuals[constant] < residual and min(residuals[constant], together) * EXPLAINED_FACTOR**2 < residual):
            return False
        effect = residual / (compute_relative_error(verdict.own_value, tensor.value) or 1e-30)
        evidence = constant, constants[constant]
        self.faults.append(Fault(tensor, source, expected, verdict.own_value, region, None, evidence, effect))
        return True

    def _find_masked_fault(self, tensor: ComputedTensor, source: TensorRecord, layout: Layout) -> None:
        """A bound grows with its region, so it may cover a difference that an earlier, tighter one has rejected."""
        region = collect_region(tensor, _MAX_MASKING_REGION) if self.near_misses else []
        if not (suspects := [x for x in region[:-1] if x in self.near_misses]):
            return
        expected = layout.arrange(source.value, tensor.value.shape)
        residual = compute_relative_error(tensor.value, expected)
        measure_residual = functools.partial(_measure_residual, region, expected)
        for suspect in suspects:
            miss = self.near_misses[suspect]
            assert isinstance(miss.verdict, Verdict)
            if measure_residual({suspect: miss.expected}) * EXPLAINED_FACTOR > residual:
                continue
            # A later ReLU may discard exactly the elements that differ.
            exceeds = miss.verdict.exceeds_bound
            if (
                exceeds is None
                or not exceeds.any()
                or measure_residual({suspect: np.where(exceeds, miss.expected, suspect.value)}) < residual
            ):
                return self.repair(suspect, miss.source, miss.expected)

    def _measure_precision_loss(self, tensor: ComputedTensor) -> None:
        op, cut, stored = tensor.op, tensor.cut, tensor.stored
        if not (op and is_float_array(tensor.value) and is_numeric_array(stored)) or stored.shape != tensor.value.shape:
            return
        if tensor.is_low_precision and is_float_array(stored) and not np.isfinite(stored).all():
            has_finite_operands = all(np.isfinite(x.stored).all() for x in tensor.operands if is_float_array(x.stored))
            if has_finite_operands and (~np.isfinite(stored) & np.isfinite(tensor.value)).any():
                self.overflows.append(tensor)
            elif not has_finite_operands:
                return
        has_rounded_weights = any(x.lsb is not None for x in tensor.operands) or bool(op.rounded_positions)
        rounds = has_rounded_weights or (tensor.is_low_precision and not op.is_exact)
        if cut and not cut.is_forced and (rounds or cut.is_noisy):
            self.rounded_results[tensor] = stored
            self.added_errors[tensor] = compute_relative_error(decode(stored, tensor.quantization), tensor.value)


def cast_like(value: RecordedValue, model_value: RecordedValue) -> RecordedValue:
    is_castable = isinstance(value, np.ndarray) and isinstance(model_value, np.ndarray)
    return value.astype(model_value.dtype, copy=False) if is_castable else value


def _measure_residual(
    region: list[ComputedTensor], expected: Array, overrides: Mapping[ComputedTensor, RecordedValue]
) -> float:
    """The relative error of the last tensor of `region` with `overrides`."""
    value = replay(region, {x: cast_like(y, x.value) for x, y in overrides.items()})
    return compute_relative_error(value, expected) if np.shape(value) == expected.shape else np.inf


def _passes_noise(operand: ComputedTensor) -> bool:
    if not operand.is_input_dependent:
        return operand.lsb is not None and (operand.cut is None or operand.cut.is_noisy)
    return operand.has_noise if operand.cut is None else operand.cut.is_tentative


def _list_successors(source: TensorRecord) -> list[TensorRecord]:
    """The results of ops that take `source` as their only input-dependent operand, and keep its shape."""
    return [
        output
        for op in source.consumers[:4]
        if all(x is None or x is source or not x.is_input_dependent for x in op.inputs)
        for output in op.outputs[:1]
        if is_float_array(output.value) and output.value.shape == np.shape(source.value)
    ]


def _find_similar_successors(source: TensorRecord, depth: int = 3) -> list[TensorRecord]:
    """The results of following ops that change little, which the converter may have folded into the weights."""
    similar = []
    for successor in _list_successors(source) if depth else ():
        if is_identical(successor.value, source.value):
            similar += _find_similar_successors(successor, depth - 1)
        elif compute_distance(successor.value.ravel()[:4096], source.value.ravel()[:4096]) < NOISY_DISTANCE / 2:
            similar += [successor, *_find_similar_successors(successor, depth - 1)]
    return similar


def _is_nearer_to_successor(value: Array, source: TensorRecord, layout: Layout) -> bool:
    """Whether `value` may be a layer into which the converter has folded the op after `source`."""
    candidates = [source, *_find_similar_successors(source)]
    errors = [compute_relative_error(value, layout.arrange(x.value, value.shape)) for x in candidates]
    return min(errors) < errors[0]


def _skip_absorbed_ops(tensor: ComputedTensor, source: TensorRecord) -> TensorRecord:
    """The result of a clamp or a fake quantization after `source`, if quantizing `tensor` has the same effect."""
    quantization = tensor.quantization
    if quantization is None or quantization.scale.size > 1 or len(source.consumers) != 1:
        return source
    for successor in _list_successors(source):
        x, y = source.value, successor.value
        if is_identical(x, y) or y.min() == y.max():
            break
        units, dtype = to_lsb_units(y, quantization), tensor.stored.dtype
        is_clamp = np.array_equal(x.clip(y.min(), y.max()), y)
        is_on_grid = np.abs(units - np.rint(units)).max() < 0.01 and np.ptp(units) > 1
        if is_clamp or is_on_grid:
            quantized_x, quantized_y = (encode(z, dtype, quantization).astype(np.float32) for z in (x, y))
            if np.abs(quantized_x - quantized_y).max() <= (0 if is_clamp else 1):
                return _skip_absorbed_ops(tensor, successor)
    return source
