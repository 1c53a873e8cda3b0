"""Find the tensors of a source trace that may match a converted one, without scanning the trace."""

import bisect
import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from refkern.analysis.equivalence.recorder import TensorKey
from refkern.analysis.equivalence.trace import ExecutionTrace, OpRecord, TensorRecord
from refkern.analysis.equivalence.values import MASK_THRESHOLD, is_numeric_array
from refkern_kernels._arrays import Array

# These limit the search. They can cost resolution, but decide no verdict.
_MAX_DESCENDANTS = 64
_MAX_CONSUMERS = 16
_NEIGHBOUR_COUNT = 3  # On each side, in the order of mean magnitudes.
_MAX_FRONTIER_SIZE = 4


class SourceIndex:
    def __init__(self, trace: ExecutionTrace) -> None:
        self.trace = trace
        self.by_key: dict[TensorKey, TensorRecord] = {}
        counts: Counter[str] = Counter()
        for tensor in trace.tensors:
            self.by_key[tensor.name, counts[tensor.name]] = tensor
            counts[tensor.name] += 1
        self._sorted: dict[tuple[int, bool], tuple[list[float], list[TensorRecord]]] = {}

    @functools.cached_property
    def keys(self) -> dict[TensorRecord, TensorKey]:
        return {tensor: key for key, tensor in self.by_key.items()}

    @functools.cached_property
    def has_topology(self) -> bool:
        return any(tensor.producer for tensor in self.trace.tensors)

    @functools.cached_property
    def _by_size(self) -> dict[tuple[int, bool], list[TensorRecord]]:
        groups = defaultdict(list)
        for tensor in self.trace.tensors:
            if is_numeric_array(tensor.value):
                groups[tensor.value.size, tensor.is_input_dependent].append(tensor)
        return groups

    def find_similar(self, value: Array, *, is_input_dependent: bool = True) -> list[TensorRecord]:
        """The tensors of the same size whose mean magnitude, which no layout changes, is nearest to that of `value`."""
        key = value.size, is_input_dependent
        if len(group := self._by_size.get(key, [])) <= 2 * _NEIGHBOUR_COUNT:
            return group
        if key not in self._sorted:
            pairs = sorted((_compute_mean_magnitude(tensor.value), i) for i, tensor in enumerate(group))
            self._sorted[key] = [magnitude for magnitude, _ in pairs], [group[i] for _, i in pairs]
        magnitudes, tensors = self._sorted[key]
        middle = bisect.bisect_left(magnitudes, _compute_mean_magnitude(value))
        return tensors[max(middle - _NEIGHBOUR_COUNT, 0) : middle + _NEIGHBOUR_COUNT]


def _compute_mean_magnitude(x: Array) -> float:
    return float(np.fmin(np.abs(x.astype(np.float64)), -MASK_THRESHOLD).mean())


def merge_frontiers(frontiers: Iterable[tuple[TensorRecord, ...]]) -> tuple[TensorRecord, ...]:
    """The latest tensors of several frontiers, the latest first."""
    tensors = set(itertools.chain.from_iterable(frontiers))
    return tuple(sorted(tensors, key=lambda tensor: -tensor.index)[:_MAX_FRONTIER_SIZE])


def iterate_descendants(frontier: Sequence[TensorRecord]) -> Iterator[TensorRecord]:
    """`frontier` and the tensors computed from it, the nearest first."""
    seen, pending = set(frontier), deque(frontier)
    latest = max((tensor.index for tensor in frontier), default=0)
    for _ in range(_MAX_DESCENDANTS):
        if not pending:
            return
        yield (tensor := pending.popleft())
        for op in _get_next_consumers(tensor, latest):
            pending += [output for output in op.outputs if output not in seen]
            seen.update(op.outputs)


def _get_next_consumers(tensor: TensorRecord, latest_index: int) -> list[OpRecord]:
    """A tensor that every iteration of a loop reads has too many consumers to visit all."""
    if len(tensor.consumers) <= _MAX_CONSUMERS:
        return tensor.consumers
    ops = tensor.consumers
    start = bisect.bisect_left(ops, latest_index, key=lambda op: op.outputs[0].index if op.outputs else latest_index)
    return ops[max(start - _MAX_CONSUMERS // 2, 0) :][:_MAX_CONSUMERS]


def iterate_nearby_constants(frontier: Sequence[TensorRecord]) -> Iterator[TensorRecord]:
    """The constant operands of the ops that follow `frontier`."""
    for tensor in iterate_descendants(frontier):
        if tensor.producer:
            yield from (x for x in tensor.producer.inputs if x and not x.is_input_dependent)


def collect_ancestors(tensor: TensorRecord, boundary: Container[TensorRecord], limit: int) -> list[TensorRecord]:
    """`tensor` and up to `limit` input-dependent tensors between `boundary` and it, in execution order."""
    found: dict[TensorRecord, None] = {}
    pending = deque([tensor])
    while pending and len(found) < limit:
        current = pending.popleft()
        if current in found or (current is not tensor and (current in boundary or not current.is_input_dependent)):
            continue
        found[current] = None
        pending += filter(None, current.producer.inputs if current.producer else ())
    return sorted(found, key=lambda ancestor: ancestor.index)
