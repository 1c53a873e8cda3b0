"""Name the op and the cause of a fault, by experiments on its region. Nothing here changes a verdict."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refkern.analysis.equivalence import evidence
from refkern.analysis.equivalence.acceptance import ConstantVerdict
from refkern.analysis.equivalence.copies import collect_copies, find_rearranging_op, is_copy
from refkern.analysis.equivalence.error_bounds import compute_typical_magnitude
from refkern.analysis.equivalence.evidence import Cause
from refkern.analysis.equivalence.findings import Divergence
from refkern.analysis.equivalence.layouts import LayoutSearch, list_layouts
from refkern.analysis.equivalence.matcher import EXPLAINED_FACTOR, Fault, Matcher, cast_like
from refkern.analysis.equivalence.mismatch import describe_mismatch
from refkern.analysis.equivalence.parameters import (
    describe_attribute,
    describe_constant,
    has_different_attribute,
)
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor
from refkern.analysis.equivalence.repair import iterate_arrangements
from refkern.analysis.equivalence.replay import collect_region, collect_while, find_boundary, replay
from refkern.analysis.equivalence.source_index import collect_ancestors, iterate_descendants
from refkern.analysis.equivalence.trace import OpRecord, RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import (
    MASK_THRESHOLD,
    compute_difference,
    compute_relative_error,
    find_signal_elements,
    fit_gain,
    has_same_elements,
    is_discrete,
    is_float_array,
    is_identical,
    is_mask,
    is_numeric_array,
)
from refkern.errors import RefkernError
from refkern.ir.source_location import SourceLocation
from refkern.ir.traits import DATA_MOVEMENT, WEIGHTED, OpCategory
from refkern.reporting.findings import Severity
from refkern_kernels._arrays import Array

_CARRYING = DATA_MOVEMENT | {OpCategory.CAST, OpCategory.QUANTIZE, OpCategory.DEQUANTIZE, OpCategory.DROPOUT}
_MAX_REGION_SIZE = 64  # Experiments are skipped in a larger region.
_MAX_WEIGHTED_OPS = 5
_MAX_REPLAYS = 100  # For each kind of experiment.
_MAX_LAYER_SIZE = 16  # In tensors. A converter decomposes no layer into more.
_MIN_CORRELATION = 0.7
# Quantizers that compensate errors, such as GPTQ, move a weight by more than one LSB, but not by this many.
_MAX_DELIBERATE_LSB = 3
# An error of this fraction of the quantization noise adds 3% to that noise.
_NEGLIGIBLE_EFFECT = 0.25


@dataclass
class _Blame:
    ops: list[ComputedOp]
    cause: Cause | None = None
    last_match: ComputedTensor | None = None
    earlier_fault: Fault | None = None  # Set if an operand is the faulty tensor, although it matches a source tensor.


def explain_fault(fault: Fault, matcher: Matcher) -> Divergence | None:
    """None if the fault is negligible beside the quantization noise."""
    severity = _grade_constant(fault)
    return severity and _Explainer(fault, matcher).build_divergence(severity)


def _grade_constant(fault: Fault) -> Severity | None:
    if fault.constant is None:
        return "error"
    verdict = fault.constant[1].verdict
    assert isinstance(verdict, ConstantVerdict)
    if verdict.has_few_levels:
        has_wrong_gain = verdict.gain_ratio > 1 and verdict.is_gain_conclusive
        return "error" if has_wrong_gain or verdict.error_ratio > _MAX_DELIBERATE_LSB else "warning"
    effect = fault.effect_over_noise
    return "error" if effect > 1 else "warning" if effect > _NEGLIGIBLE_EFFECT else None


class _Explainer:
    def __init__(self, fault: Fault, matcher: Matcher) -> None:
        self._fault, self._matcher = fault, matcher
        self._region = [tensor for tensor in fault.region if tensor.op]
        self._ops = list(dict.fromkeys(tensor.op for tensor in self._region if tensor.op))
        boundary = find_boundary(self._region)
        self._cuts = [x for x in boundary if x.is_input_dependent and x.cut]
        self._constants = [x for x in boundary if not x.is_input_dependent]
        earlier = _MatchedBefore(matcher.matched, fault)
        is_extra = any(x.cut and x.cut.source is fault.source for x in self._cuts)
        self._source_region = [] if is_extra else collect_ancestors(fault.source, earlier, _MAX_REGION_SIZE)
        self._source_ops = list(dict.fromkeys(x.producer for x in self._source_region if x.producer))
        self._replay_count = 0
        self._error = self._measure_error(fault.own_value)

    def build_divergence(self, severity: Severity) -> Divergence:
        fault, blame = self._fault, self._find_blame(severity)
        if blame.earlier_fault:
            return _Explainer(blame.earlier_fault, self._matcher).build_divergence(severity)
        is_gap = isinstance(blame.cause, evidence.OmittedOps)
        is_rearranged = isinstance(blame.cause, evidence.WrongArrangement)
        is_certain = is_gap or is_rearranged or isinstance(blame.cause, evidence.WrongOperand | evidence.WrongConstant)
        ops = blame.ops if is_certain or fault.constant else list(dict.fromkeys([*blame.ops, *self._ops]))
        has_mask = self._ops[:1] == [fault.tensor.op]
        return Divergence(
            severity=severity,
            nodes=[op.ref for op in ops],
            source_nodes=[op.ref for op in self._source_ops],
            last_match=self._find_last_match(blame),
            mismatch=None if is_gap or is_rearranged else describe_mismatch(fault, self._matcher, has_mask=has_mask),
            cause=blame.cause,
            source_location=self._find_source_location(),
            is_localized=bool(blame.cause or self._matcher.index.has_topology or len(self._ops) <= 3),
        )

    def _find_source_location(self) -> SourceLocation | None:
        """That of the region's main op, which reads the most elements: a convolution, and not its activation."""
        located = (op for op in self._source_ops if op.location)
        main = max(located, key=lambda op: sum(getattr(x.value, "size", 0) for x in op.inputs if x), default=None)
        return main.location if main else None

    def _find_blame(self, severity: Severity) -> _Blame:
        fault = self._fault
        if fault.constant:
            constant, miss = fault.constant
            return self._blame_constant(constant, miss.expected, may_be_deliberate=severity == "warning")
        if fault.original_cut:
            return self._blame_operand(fault.tensor, fault.source, fault.expected, None)
        if blame := self._find_fully_masked_rows():
            return blame
        experiments = (self._try_attributes, self._try_constants, self._try_swaps, self._try_operands)
        is_small = len(self._region) <= _MAX_REGION_SIZE
        is_small &= sum(op.category in WEIGHTED for op in self._ops) <= _MAX_WEIGHTED_OPS
        for experiment in experiments if is_small else ():
            self._replay_count = 0
            if blame := experiment():
                return blame
        if len(self._region) > _MAX_LAYER_SIZE and (blame := self._narrow_region()):
            return blame
        return self._find_nonfinite_origin() or _Blame(self._find_first_ops(), self._describe_difference())

    def _narrow_region(self) -> _Blame | None:
        """Consecutive faulty layers form one region. Explain its first op alone if a source tensor resembles it."""
        first = (op := self._find_first_ops()[0]).outputs[0]
        if not (isinstance(first, ComputedTensor) and is_float_array(first.value)) or first is self._fault.tensor:
            return None
        x, best, best_correlation = first.value, None, _MIN_CORRELATION
        for source in iterate_descendants(first.frontier):
            if source in self._matcher.matched or not is_float_array(source.value) or source.value.size != x.size:
                continue
            if best is None and source.producer and source.producer.op == op.op and source.value.shape == x.shape:
                best = Fault(first, source, source.value, x, collect_region(first))
            for y in itertools.islice(iterate_arrangements(source.value, x.shape), 2):
                if y.shape == x.shape and (correlation := np.corrcoef(x.ravel(), y.ravel())[0, 1]) > best_correlation:
                    best, best_correlation = Fault(first, source, y, x, collect_region(first)), correlation
        return _Blame([], earlier_fault=best) if best else None

    def _measure_error(self, value: RecordedValue) -> float:
        expected = self._fault.expected
        if not (is_numeric_array(value) and is_numeric_array(expected)) or value.size != expected.size:
            return np.inf
        if value.shape != expected.shape:
            if np.shape(self._fault.own_value) == value.shape:
                return np.inf
            expected = LayoutSearch(value).find_nearest_layout(expected)[1].arrange(expected, value.shape)
        is_unmasked = ~((value <= MASK_THRESHOLD) & (expected <= MASK_THRESHOLD) & ~find_signal_elements(expected))
        if not is_unmasked.all():
            value, expected = value[is_unmasked], expected[is_unmasked]
        if compute_difference(value, expected)[~find_signal_elements(expected)].any():
            return np.inf
        return compute_relative_error(value, expected)

    def _is_fixed(self, overrides: Mapping[ComputedTensor, RecordedValue]) -> bool:
        self._replay_count += 1
        if self._replay_count > _MAX_REPLAYS:
            return False
        value = replay(self._region, {tensor: cast_like(y, tensor.value) for tensor, y in overrides.items()})
        is_noisy = any(x.lsb is not None and not x.cut for x in self._constants)
        return self._measure_error(value) * EXPLAINED_FACTOR ** (1 if is_noisy else 3) < min(self._error, 1)

    def _is_fixed_by_results(self, op: ComputedOp, results: Sequence[RecordedValue]) -> bool:
        return self._is_fixed({tensor: y for tensor, y in zip(op.results, results) if tensor})

    def _is_fixed_by_operands(self, op: ComputedOp, operands: list[RecordedValue]) -> bool:
        assert op.compute
        try:
            results = op.compute(operands)
        except RefkernError, ValueError:
            return False
        return self._is_fixed_by_results(op, results)

    def _try_attributes(self) -> _Blame | None:
        for op, source_op in self._iterate_same_ops():
            if op.executor is None or op.compute is None or op.is_quantized:
                continue
            names = [
                name
                for name in {**op.attributes, **source_op.attributes}
                if has_different_attribute(op, source_op, name)
            ]
            trials = [[name] for name in names] + [names] * (len(names) > 1)
            for changed in trials:
                attributes = {k: v for k, v in op.attributes.items() if k not in changed}
                attributes |= {name: source_op.attributes[name] for name in changed if name in source_op.attributes}
                try:
                    results = self._matcher.compute_node(op.executor, op.get_operand_values(), attributes)
                except RefkernError:
                    continue
                if self._is_fixed_by_results(op, results):
                    return _Blame([op], describe_attribute(op, source_op, changed[0]))
        return None

    def _iterate_same_ops(self) -> Iterator[tuple[ComputedOp, OpRecord]]:
        return ((op, other) for op in self._ops for other in self._source_ops if op.op == other.op)

    def _try_constants(self) -> _Blame | None:
        misses = {x: self._matcher.near_misses[x] for x in self._constants if x in self._matcher.near_misses}
        # A constant that equals one of the source's may still be the wrong one, but it is the less likely.
        for constant in sorted(self._constants, key=lambda x: x.cut is not None):
            for expected in self._iterate_source_constants(constant) if is_numeric_array(constant.value) else ():
                if not is_identical(expected, constant.value) and self._is_fixed({constant: expected}):
                    return self._blame_constant(constant, expected)
        if len(misses) > 1 and self._is_fixed({x: miss.expected for x, miss in misses.items()}):
            constant = max(misses, key=lambda x: x.value.size)
            blame = self._blame_constant(constant, misses[constant].expected)
            blame.ops += [op for op in self._ops if op not in blame.ops and any(x in misses for x in op.operands)]
            return blame
        return None

    def _iterate_source_constants(self, constant: ComputedTensor) -> Iterator[Array]:
        value = constant.value
        if miss := self._matcher.near_misses.get(constant):
            yield miss.expected
        for op, source_op in self._iterate_same_ops():
            for operand, other in zip(op.operands, source_op.inputs):
                if operand is constant and other and is_numeric_array(other.value):
                    yield other.value
        if constant.cut or not is_float_array(value):
            return
        for source_op in self._source_ops:
            for other in source_op.inputs:
                if other and not other.is_input_dependent and is_float_array(x := other.value) and x.size == value.size:
                    yield from (layout.arrange(x, value.shape) for layout in list_layouts(x.shape, value.shape)[:6])
            for attribute in source_op.attributes.values() if value.size == 1 else ():
                if isinstance(attribute, float | int):
                    yield np.full(value.shape, attribute, value.dtype)

    def _blame_constant(self, constant: ComputedTensor, expected: Array, may_be_deliberate: bool = False) -> _Blame:
        consumer = next(op for op in self._ops if constant in op.operands)
        value = constant.cut.own_value if constant.cut else constant.value
        # A wrong constant that ops compute from others is their fault, unless they only decode it.
        chain = collect_while(constant, lambda x: x.op is not None and not self._is_in_source(x))
        producers = [x.op for x in chain if x.op and x.lsb is None]
        stored = next((x for x in collect_while(constant, lambda x: x.lsb is not None) if not x.op), constant)
        cause = describe_constant(stored.name, value, expected, may_be_deliberate)
        return _Blame([*producers[:1], consumer], cause)

    def _is_in_source(self, constant: ComputedTensor) -> bool:
        index, value = self._matcher.index, constant.value
        if namesake := index.by_key.get(constant.key):
            return has_same_elements(value, namesake.value)
        similar = index.find_similar(value, is_input_dependent=False) if is_numeric_array(value) else []
        return any(has_same_elements(value, source.value) for source in similar)

    def _try_swaps(self) -> _Blame | None:
        for op in self._ops:
            if op.compute and len(op.operands) > 1 and op.operands[0] and op.operands[1]:
                first, second, *others = op.get_operand_values()
                if is_float_array(first) != is_float_array(second):
                    continue
                if self._is_fixed_by_operands(op, [second, first, *others]):
                    return _Blame([op], evidence.SwappedOperands())
        for a, b in itertools.combinations([x for x in self._cuts if is_float_array(x.value)][:4], 2):
            assert a.cut and b.cut
            if not is_numeric_array(a.value) or np.shape(a.cut.source.value) != np.shape(b.cut.source.value):
                continue
            pairs = (a, a.cut, b.cut), (b, b.cut, a.cut)
            if a.value.size == b.value.size == a.cut.source.value.size and self._is_fixed(
                {x: cut.layout.arrange(other.source.value, x.value.shape) for x, cut, other in pairs}
            ):
                return _Blame([self._find_first_common_consumer(a, b)], evidence.SwappedOperands())
        return None

    def _find_first_common_consumer(self, a: ComputedTensor, b: ComputedTensor) -> ComputedOp:
        after_a, after_b = {a}, {b}
        for op in self._ops:
            reads_a, reads_b = (not after.isdisjoint(op.operands) for after in (after_a, after_b))
            if reads_a and reads_b:
                return op
            (after_a if reads_a else after_b if reads_b else set()).update(filter(None, op.results))
        return self._ops[-1]

    def _try_operands(self) -> _Blame | None:
        inputs = (x for op in self._source_ops for x in op.inputs if x and x.is_input_dependent)
        candidates = [x for x in dict.fromkeys(inputs) if is_numeric_array(x.value)]
        for operand in self._cuts[:8]:
            if not is_numeric_array(operand.value):
                continue
            consumer = next(op for op in self._ops if operand in op.operands)
            for source in candidates[-8:]:
                for expected in iterate_arrangements(source.value, operand.value.shape):
                    if self._is_fixed({operand: expected}) or self._is_fixed_at(consumer, operand, expected):
                        return self._blame_operand(operand, source, expected, consumer)
        return None

    def _is_fixed_at(self, op: ComputedOp, operand: ComputedTensor, expected: Array) -> bool:
        """For an op that reads one tensor twice, where only one of the two is wrong."""
        positions = [position for position, x in enumerate(op.operands) if x is operand]
        for position in positions if len(positions) > 1 and op.compute else ():
            values = op.get_operand_values()
            values[position] = cast_like(expected, operand.value)
            if self._is_fixed_by_operands(op, values):
                return True
        return False

    def _blame_operand(
        self, operand: ComputedTensor, source: TensorRecord, expected: RecordedValue, consumer: ComputedOp | None
    ) -> _Blame:
        """`operand` matches a source tensor, but should have been `source`."""
        is_fault = operand is self._fault.tensor
        cut, value = (self._fault.original_cut, self._fault.own_value) if is_fault else (operand.cut, operand.value)
        assert cut
        matcher, after = self._matcher, [consumer] if consumer else []
        if has_same_elements(value, source.value) and (op := find_rearranging_op(operand, value, matcher)):
            if op.category in WEIGHTED:
                return _Blame([op], evidence.SwappedOperands())
            return _Blame([op], evidence.WrongArrangement(value.shape, np.shape(expected)))
        copies = collect_copies(operand, value)
        origin, copied_sources = copies[0], {x.cut.source for x in copies if x.cut} - {source} | {cut.source}
        is_available = matcher.matched.get(source, operand) not in copies and not is_discrete(source.value)
        path = collect_ancestors(source, _MatchedBefore(matcher.matched, self._fault, copied_sources), _MAX_REGION_SIZE)
        path_ops = list(dict.fromkeys(x.producer for x in path if x.producer))
        if not is_available and any(not copied_sources.isdisjoint(op.inputs) for op in path_ops):
            omitted = [op for op in path_ops if not is_copy(op)] or path_ops
            # The op may be there, but have no effect.
            for copy in copies[1:]:
                op = copy.op
                if op and (
                    any(op.op == other.op for other in omitted) or not (op.is_exact or op.category in _CARRYING)
                ):
                    return self._blame_earlier(copy, source)
            before = [origin.op] if origin.op else []
            # An activation may be missing from the op before the gap. Otherwise the op after it reads too early.
            is_activation = (
                len(omitted) == 1 and sum(x is not None and np.size(x.value) > 1 for x in omitted[0].inputs) == 1
            )
            ops = [*before, *after] if is_activation else [*after, *before]
            refs = (x[0].ref if x else None for x in (before, after))
            return _Blame(ops, evidence.OmittedOps(tuple(op.ref for op in omitted), *refs), last_match=origin)
        is_duplicate = matcher.matched.get(cut.source) not in copies
        if origin.op and (consumer is None or (is_duplicate and not is_available)):
            return self._blame_earlier(origin, source)
        # The wrong edge is where the chain of copies branches off from the tensor's other consumers.
        branches = [x.op for earlier, x in itertools.pairwise(copies) if x.op and len(earlier.consumers) > 1]
        ops = after if len(operand.consumers) > 1 or not branches else branches[-1:]
        return _Blame(ops, evidence.WrongOperand(operand.name, source.name))

    def _blame_earlier(self, tensor: ComputedTensor, source: TensorRecord) -> _Blame:
        value = self._fault.own_value if tensor is self._fault.tensor else tensor.value
        expected = next(iterate_arrangements(source.value, value.shape))
        return _Blame([], earlier_fault=Fault(tensor, source, expected, value, collect_region(tensor)))

    def _find_nonfinite_origin(self) -> _Blame | None:
        fault = self._fault
        if not (is_float_array(fault.own_value) and np.shape(fault.expected) == fault.own_value.shape):
            return None
        if not (~np.isfinite(fault.own_value) & np.isfinite(fault.expected)).any():
            return None
        for tensor in self._region:
            value = fault.own_value if tensor is fault.tensor else tensor.value
            if not (tensor.op and is_float_array(value)) or np.isfinite(value).all():
                continue
            operands = [x.value for x in tensor.operands if is_float_array(x.value)]
            if any(np.isnan(x).any() for x in operands):
                return _Blame([tensor.op], evidence.PropagatedNaN())
            if all(np.isfinite(x).all() for x in operands):
                is_overflow = bool(np.isinf(value).any()) and all(x.all() for x in operands)
                return _Blame([tensor.op], evidence.Overflow(value.dtype.name) if is_overflow else None)
        return None

    def _find_fully_masked_rows(self) -> _Blame | None:
        """Softmax is undefined on such a row. Frameworks give zeros, NaN or a uniform distribution."""
        actual, expected = self._fault.own_value, self._fault.expected
        if not (is_float_array(actual) and is_float_array(expected)) or actual.shape != expected.shape:
            return None
        differs = compute_difference(actual, expected) > 1e-4 * compute_typical_magnitude(expected)
        inputs = [x for op in self._source_ops for x in op.inputs if x]
        masks = [x.value <= MASK_THRESHOLD for x in (*self._region, *self._cuts, *inputs) if is_float_array(x.value)]
        attention_inputs = [x for op in self._ops if op.category is OpCategory.ATTENTION for x in op.operands if x]
        masks += [~x.value for x in attention_inputs if is_numeric_array(x.value) and x.value.dtype == bool]
        if any(mask.ndim >= 3 and 0 < differs.mean() <= mask.all(-1).mean() for mask in masks):
            return _Blame(self._find_first_ops(), evidence.FullyMaskedRows())
        return None

    def _find_first_ops(self) -> list[ComputedOp]:
        """The earliest op of the region, unless it only computes a mask or a shape, or has proved harmless."""

        def rank(tensor: ComputedTensor) -> tuple[bool, bool, bool]:
            value = self._fault.own_value if tensor is self._fault.tensor else tensor.value
            namesake = self._matcher.index.by_key.get(tensor.key)
            if namesake and namesake in self._source_region and np.shape(namesake.value) == np.shape(value):
                return False, False, False
            is_harmless = any(
                x.cut and not x.cut.is_forced and not is_discrete(x.value)
                for op in tensor.consumers
                for x in op.outputs
                if isinstance(x, ComputedTensor) and x not in self._region
            )
            is_parameter = np.size(value) == 1 < np.size(self._fault.own_value)  # Such as a dynamic scale.
            return not is_float_array(value) or is_parameter, is_mask(value), is_harmless

        first = min(self._region, key=rank, default=None)
        return [first.op] if first and first.op else []

    def _describe_difference(self) -> Cause | None:
        fault = self._fault
        if not self._source_ops and self._matcher.index.has_topology:
            return evidence.ExtraOps()
        if np.shape(fault.own_value) != np.shape(fault.expected) or not is_float_array(fault.own_value):
            return None
        if gain := fit_gain(fault.own_value, fault.expected):
            weights = [x for constant in self._constants for x in collect_while(constant, lambda x: x.lsb is not None)]
            return evidence.WrongGain(gain, next((x.name for x in weights if x.lsb is not None and not x.op), None))
        return None

    def _find_last_match(self, blame: _Blame) -> tuple[str, str] | None:
        if result := blame.last_match:
            cut = self._fault.original_cut if result is self._fault.tensor else result.cut
            return (result.name, cut.source.name) if cut else None
        operands = [x for op in blame.ops[:1] for x in op.operands if x and x.is_input_dependent and x.cut]
        last = max(operands or self._cuts, key=lambda x: (is_float_array(x.value), _has_nan(x), x.index), default=None)
        return (last.name, last.cut.source.name) if last and last.cut else None


@dataclass(frozen=True)
class _MatchedBefore:
    """The source's tensors that had been matched when the faulty tensor was computed."""

    matched: Mapping[TensorRecord, ComputedTensor]
    fault: Fault
    others: frozenset[TensorRecord] | set[TensorRecord] = frozenset()

    def __contains__(self, source: object) -> bool:
        assert isinstance(source, TensorRecord)
        converted = self.matched.get(source)
        return source in self.others or (converted is not None and converted.index < self.fault.tensor.index)


def _has_nan(tensor: ComputedTensor) -> bool:
    return is_float_array(tensor.value) and bool(np.isnan(tensor.value).any())
