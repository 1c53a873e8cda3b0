"""Go on past a fault with the source's values, so that one run reports every independent fault.

An unmatched tensor may be faulty, or may only lack a counterpart, as a product before its bias does. It is faulty if
a source tensor in its place makes a later tensor match, and no later op undoes the difference.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import numpy as np

from refkern.analysis.equivalence.layouts import LayoutSearch, list_channel_moves, list_layouts
from refkern.analysis.equivalence.matcher import (
    EXPLAINED_FACTOR,
    Fault,
    Matcher,
    MatchingInputs,
    cast_like,
)
from refkern.analysis.equivalence.proposals import FLOAT_DISTANCE, NOISY_DISTANCE
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor, TensorKey
from refkern.analysis.equivalence.replay import collect_region, compute_results, replay
from refkern.analysis.equivalence.source_index import iterate_descendants, merge_frontiers
from refkern.analysis.equivalence.trace import RecordedValue, TensorRecord
from refkern.analysis.equivalence.values import (
    compute_relative_error,
    fit_gain,
    get_unit_roundoff,
    has_same_elements,
    is_discrete,
    is_float_array,
    is_mask,
    is_numeric_array,
)
from refkern.ir.traits import LINEAR
from refkern.model import Model
from refkern_kernels._arrays import Array

# These limit the search. They can cost resolution, but decide no verdict.
_MAX_SUSPECTS = 10
_MAX_COUNTERPARTS = 8
_MAX_ARRANGEMENTS = 6
_MAX_CONFIRMATIONS = 16
_REPLAYS_PER_OP = 10
_MIN_REPLAYS = 4000
_MAX_UNDO_DISTANCE = 64  # In ops.

type Repairs = Mapping[TensorKey, tuple[TensorRecord, RecordedValue]]


def find_suspects(outputs: Iterable[ComputedTensor]) -> set[ComputedTensor]:
    """The unmatched tensors whose errors could have reached `outputs` without passing a cut point that shows them."""
    seen = set(pending := list(outputs))
    while pending:
        if (tensor := pending.pop()).cut is None or is_discrete(tensor.value):
            operands = {x for x in tensor.operands if x.is_input_dependent} - seen
            seen |= operands
            pending += operands
    return {tensor for tensor in seen if tensor.cut is None}


def iterate_arrangements(source: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The ways in which a converted tensor of `shape` may have been meant to hold `source`, the likeliest first."""
    moved = [source, *(source.transpose(axes) for axes in list_channel_moves(source.ndim))]
    if source.size == np.prod(shape):
        yield from (x for x in moved if x.shape == shape)
        layouts = list_layouts(source.shape, shape)[:_MAX_ARRANGEMENTS]
        yield from (layout.arrange(source, shape) for layout in layouts[source.shape == shape :])
    yield from (x for x in moved if x.shape != shape)


class RepairingMatcher(Matcher):
    def __init__(
        self,
        model: Model,
        inputs: MatchingInputs,
        advance: Callable[[], None],
        cleared: Container[TensorKey],
        repairs: Repairs,
    ) -> None:
        """`cleared` holds the tensors that an earlier pass found harmless, and `repairs` those that it found faulty."""
        super().__init__(model, inputs, advance)
        self._cleared, self._repairs = cleared, repairs
        self._replay_count = 0

    def visit_result(self, tensor: ComputedTensor) -> None:
        if tensor.cut is None:
            super().visit_result(tensor)
        if repair := self._repairs.get(tensor.key):
            self.repair(tensor, *repair)
        elif tensor.cut is None and tensor.op and tensor.op.compute and tensor.key not in self._cleared:
            region = collect_region(tensor, _MAX_SUSPECTS)
            if found := self._search(region, region[:-1]):
                self.repair_namesakes(found[0])
                if found[0].cut is None:
                    self.repair(*found)

    def repair_namesakes(self, faulty: ComputedTensor) -> bool:
        """Separate adjacent faults before `faulty`, where the source has an op of the same type and result name."""
        fault_count = len(self.faults)
        for tensor in collect_region(faulty)[:-1]:
            namesake = self.index.by_key.get(tensor.key)
            if not (tensor.op and namesake and namesake.producer and namesake.producer.op == tensor.op.op):
                continue
            is_open = tensor.cut is None and tensor.key not in self._cleared and not is_mask(tensor.value)
            if is_open and is_float_array(tensor.value) and np.shape(namesake.value) == tensor.value.shape:
                self.repair(tensor, namesake, namesake.value)
        return len(self.faults) > fault_count

    def repair_operands(self, op: ComputedOp) -> bool:
        """Look for an operand whose repair lets `op`, which has failed, give a result that the source has."""
        result = ComputedTensor("", None, op, index=len(self.trace.tensors))
        op.results.append(result)
        region = collect_region(result, _MAX_SUSPECTS)
        suspects = [*region[:-1], *(x for x in result.operands if x.is_input_dependent and x.cut)]
        if found := self._search(region, suspects):
            self.repair(*found)
        return found is not None

    def _search(
        self, region: list[ComputedTensor], suspects: list[ComputedTensor]
    ) -> tuple[ComputedTensor, TensorRecord, Array] | None:
        for suspect in suspects:
            if (
                not (suspect.op and is_numeric_array(suspect.value))
                or suspect.key in self._cleared
                or is_mask(suspect.value)
            ):
                continue
            for source, expected in self._iterate_counterparts(suspect):
                if self._replay_count > _MIN_REPLAYS + _REPLAYS_PER_OP * len(self.trace.tensors):
                    return None
                self._replay_count += len(region)
                value = replay(region, {suspect: cast_like(expected, suspect.value)})
                if not is_numeric_array(value):
                    continue
                if self._is_confirmed(region[-1], value, source, self._is_noisy(region, suspect)):
                    return suspect, source, expected
        return None

    def _iterate_counterparts(self, suspect: ComputedTensor) -> Iterator[tuple[TensorRecord, Array]]:
        value, search = suspect.value, LayoutSearch(suspect.value)
        assert suspect.op
        namesake = self.index.by_key.get(suspect.key)
        frontier = merge_frontiers([suspect.frontier, *(x.frontier for x in suspect.operands)])
        nearby = list(iterate_descendants(frontier))
        similar = [] if self.index.has_topology else self.index.find_similar(value)
        ranked = []
        for position, source in enumerate(dict.fromkeys(filter(None, [namesake, *nearby, *similar]))):
            other = source.value
            if not is_numeric_array(other) or is_float_array(other) != is_float_array(value):
                continue
            if source in self.matched and source not in frontier and source is not namesake:
                continue
            distance, layout = search.find_nearest_layout(other) if other.size == value.size else (np.inf, None)
            is_same_op = source.producer is not None and source.producer.op == suspect.op.op
            is_next = value.size > 1 and position <= len(frontier) + _MAX_COUNTERPARTS // 2
            if layout or source is namesake or (is_same_op and value.size > 1) or is_next:
                rank = source is not namesake, min(distance, NOISY_DISTANCE), not is_same_op, source in frontier
                ranked.append((rank, position, source, layout if distance < NOISY_DISTANCE else None))
        for _, _, source, layout in sorted(ranked)[:_MAX_COUNTERPARTS]:
            if layout:
                yield source, layout.arrange(source.value, value.shape)
            if not layout or suspect.cut:
                yield from ((source, x) for x in iterate_arrangements(source.value, value.shape))

    def _is_noisy(self, region: list[ComputedTensor], suspect: ComputedTensor) -> bool:
        """Whether the ops of `region` other than that of `suspect` read low-precision constants that are unmatched."""
        operands = [x for tensor in region if tensor.op is not suspect.op for x in tensor.operands]
        return self.acceptance.source_has_noise or any(x.lsb is not None and x.cut is None for x in operands)

    def _is_confirmed(self, tensor: ComputedTensor, value: Array, substitute: TensorRecord, is_noisy: bool) -> bool:
        """Whether `value`, which `tensor` takes with the substitute, is a later tensor of the source."""
        if self.index.has_topology:
            later: Iterable[TensorRecord] = itertools.islice(iterate_descendants([substitute]), 1, None)
        else:
            later = self.index.find_similar(value)
        same_size = (x for x in later if is_numeric_array(x.value) and x.value.size == value.size)
        search = LayoutSearch(value)
        for source in itertools.islice(same_size, _MAX_CONFIRMATIONS):
            distance, layout = search.find_nearest_layout(source.value)
            if distance > (NOISY_DISTANCE / 2 if is_noisy else FLOAT_DISTANCE):
                continue
            is_informative = not is_discrete(source.value) or source in self.index.trace.outputs.values()
            if not is_informative or any(has_same_elements(x, substitute.value) for x in (source.value, value)):
                continue
            if np.shape(tensor.value) != value.shape or tensor.value is None:
                return True
            expected = layout.arrange(source.value, value.shape)
            before, after = (compute_relative_error(x, expected) for x in (tensor.value, value))
            if after * (EXPLAINED_FACTOR / 2 if is_noisy else EXPLAINED_FACTOR**2) < before:
                return True
        return False


def find_rescaled_layers(matcher: Matcher) -> list[ComputedTensor]:
    """The unmatched results of weighted ops that are a multiple of the source's next result."""
    rescaled = []
    for tensor in matcher.trace.tensors:
        if not (isinstance(tensor, ComputedTensor) and tensor.cut is None and tensor.op and tensor.frontier):
            continue
        if tensor.op.category in LINEAR and is_float_array(tensor.stored):
            following = (y.value for op in tensor.frontier[0].consumers[:4] for y in op.outputs)
            same_shape = (y for y in following if is_float_array(y) and y.shape == tensor.value.shape)
            rescaled += [tensor] * any(fit_gain(tensor.value, y) for y in same_shape)
    return rescaled


def find_undone_faults(matcher: Matcher) -> set[Fault]:
    """The faults whose differences later ops remove, as with a scale that was moved from one layer to the next."""
    by_tensor = {fault.tensor: fault for fault in matcher.faults}
    outputs = set(matcher.trace.outputs.values())
    undone: set[Fault] = set()
    for fault in matcher.faults:
        if fault not in undone and np.shape(fault.own_value) == np.shape(fault.expected):
            undone |= _follow_difference(fault, by_tensor, outputs)
    return undone


def _follow_difference(
    fault: Fault, faults: Mapping[ComputedTensor, Fault], outputs: Container[TensorRecord]
) -> set[Fault]:
    """Compute on from the unrepaired value. If the difference ends, give `fault` and the faults that cancel it."""
    values: dict[ComputedTensor, RecordedValue] = {fault.tensor: fault.own_value}
    if fault.tensor in outputs:
        return set()
    pending = {op for op in fault.tensor.consumers if isinstance(op, ComputedOp) and op.outputs}
    cancelled = {fault}
    for _ in range(_MAX_UNDO_DISTANCE):
        if not pending:
            return cancelled if len(cancelled) > 1 or not fault.constant else set()
        pending.remove(op := min(pending, key=lambda op: op.outputs[0].index))
        operands = [values.get(x, x.value) if x else None for x in op.operands]
        if not (results := compute_results(op, operands)):
            return set()
        for tensor, value in results.items():
            if np.shape(value) != np.shape(tensor.value):
                return set()
            if _has_converged(tensor, value, faults.get(tensor)):
                cancelled |= {faults[tensor]} if tensor in faults else set()
            elif tensor in outputs:
                return set()
            else:
                values[tensor] = value
                pending |= {x for x in tensor.consumers if isinstance(x, ComputedOp) and x.outputs}
    return set()


def _has_converged(tensor: ComputedTensor, value: RecordedValue, fault: Fault | None) -> bool:
    if not is_numeric_array(value):
        return False
    if fault:
        if np.shape(fault.own_value) != value.shape or np.shape(fault.expected) != value.shape:
            return False
        # Independent errors add in quadrature, so an error that shrinks is cancelled.
        errors = [compute_relative_error(x, fault.expected) for x in (value, fault.own_value)]
        return errors[0] * (1.25 if tensor.has_noise else EXPLAINED_FACTOR) < errors[1]
    if not is_float_array(value):
        return bool(tensor.consumers) and np.array_equal(value, tensor.value)  # A shape.
    if tensor.cut is None or is_discrete(tensor.value):
        return False
    residual = compute_relative_error(tensor.cut.own_value, tensor.value)
    return compute_relative_error(value, tensor.value) <= 2 * residual + EXPLAINED_FACTOR * get_unit_roundoff(
        value.dtype
    )
