"""Find the source's values for a constant of the converted model.

Rounding noise hides small faults in a layer's result, so a low-precision constant is compared element by element, with
whatever the converter may have derived it from: a constant of the source, folded or reordered.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refkern.analysis.equivalence.acceptance import ConstantVerdict, compare_constants
from refkern.analysis.equivalence.folding import iterate_folded_biases, iterate_folded_weights, list_broadcasts
from refkern.analysis.equivalence.layouts import SAME_ORDER, Layout, LayoutSearch
from refkern.analysis.equivalence.proposals import NOISY_DISTANCE, rank_candidates
from refkern.analysis.equivalence.recorder import ComputedTensor, TensorKey
from refkern.analysis.equivalence.reordering import iterate_reordered
from refkern.analysis.equivalence.source_index import SourceIndex, iterate_nearby_constants
from refkern.analysis.equivalence.trace import TensorRecord
from refkern.analysis.equivalence.values import compute_relative_error, is_float_array
from refkern_kernels._arrays import Array

# These limit the search. They can cost resolution, but decide no verdict.
_MAX_NEARBY_WEIGHTS = 8
_MAX_IN_ORDER_ERROR = 0.25  # A constant with a lower relative error has not been reordered.


@dataclass(frozen=True)
class ConstantComparison:
    """It holds no record of a trace, so that it can serve later samples."""

    source_key: TensorKey
    source_value: Array
    layout: Layout
    expected: Array  # In the converted constant's layout and units.
    verdict: ConstantVerdict


@dataclass(frozen=True)
class ConstantMatch:
    accepted: ConstantComparison | None = None
    # The nearest that was rejected. It is kept beside a reordered match, whose order may be the fault.
    rejected: ConstantComparison | None = None


class ConstantSearch:
    def __init__(self, constant: ComputedTensor, index: SourceIndex, frontier: Sequence[TensorRecord]) -> None:
        self._constant, self._index, self._frontier = constant, index, frontier
        self._value: Array = constant.value
        self._is_vector = self._value.size == max(self._value.shape, default=1)

    def find_match(self, deferred_scale: Array | None) -> ConstantMatch:
        """`deferred_scale` is a factor that the converted model applies to the result of the constant's op."""
        rejected = None
        for comparison in self._iterate_stored():
            if comparison.verdict.is_accepted:
                return ConstantMatch(comparison)
            rejected = rejected or comparison
        if self._constant.lsb is None:
            return ConstantMatch(rejected=rejected)
        scales = [np.ones((), np.float32)]
        scales += [] if deferred_scale is None else list_broadcasts(deferred_scale, self._value.shape)
        nearby = self._list_nearby_weights()
        least_error = compute_relative_error(self._value, rejected.expected) if rejected else np.inf
        for is_reordered, scale in itertools.product((False, True), scales):
            if is_reordered and least_error < _MAX_IN_ORDER_ERROR:
                break
            for comparison in (self._iterate_reordered if is_reordered else self._iterate_folded)(nearby, scale):
                if comparison.verdict.is_accepted:
                    return ConstantMatch(comparison, rejected if is_reordered else None)
                if (error := compute_relative_error(self._value, comparison.expected)) < least_error:
                    rejected, least_error = comparison, error
        return ConstantMatch(rejected=rejected)

    def _compare(self, source: TensorRecord, layout: Layout, expected: Array) -> ConstantComparison:
        verdict = compare_constants(self._constant, source, expected)
        return ConstantComparison(self._index.keys[source], source.value, layout, expected, verdict)

    def _iterate_candidates(self) -> Iterator[TensorRecord]:
        namesake = self._index.by_key.get(self._constant.key)
        yield from [namesake] if namesake and not namesake.is_input_dependent else []
        yield from iterate_nearby_constants(self._frontier)
        yield from self._index.find_similar(self._value, is_input_dependent=False)

    def _iterate_stored(self) -> Iterator[ConstantComparison]:
        value = self._value
        same_size = (x for x in self._iterate_candidates() if is_float_array(x.value) and x.value.size == value.size)
        first, compared = list(itertools.islice(same_size, 1)), set()
        for source, layout in rank_candidates(value, itertools.chain(first, same_size), NOISY_DISTANCE):
            compared.add(source)
            yield self._compare(source, layout, layout.arrange(source.value, value.shape))
        # A constant that resembles none of the source's is held against the likeliest one.
        for source in set(first) - compared:
            layout = LayoutSearch(value).find_nearest_layout(source.value)[1]
            yield self._compare(source, layout, layout.arrange(source.value, value.shape))

    def _list_nearby_weights(self) -> list[TensorRecord]:
        """The source's unquantized constants that have two or more axes."""
        weights = (
            x
            for x in dict.fromkeys(self._iterate_candidates())
            if is_float_array(x.value) and x.value.ndim > 1 and x.value.size > 1
        )
        unquantized = (x for x in weights if not isinstance(x, ComputedTensor) or x.lsb is None)
        return list(itertools.islice(unquantized, _MAX_NEARBY_WEIGHTS))

    def _iterate_folded(self, nearby: Iterable[TensorRecord], scale: Array) -> Iterator[ConstantComparison]:
        shape, size = self._value.shape, self._value.size
        search = LayoutSearch(np.asarray(self._value * scale))
        for weights in nearby:
            derived = itertools.chain(
                itertools.chain([weights.value], iterate_folded_weights(weights)) if weights.value.size == size else (),
                iterate_folded_biases(weights) if self._is_vector else (),
            )
            for x in (x for x in derived if x.size == size):
                distance, layout = search.find_nearest_layout(x)
                if distance < NOISY_DISTANCE:
                    yield self._compare(weights, layout, np.asarray(layout.arrange(x, shape) / scale))

    def _iterate_reordered(self, nearby: Iterable[TensorRecord], scale: Array) -> Iterator[ConstantComparison]:
        assert self._constant.lsb is not None
        if self._is_vector:
            return
        derived = [(x, y) for x in nearby for y in (x.value, *iterate_folded_weights(x))]
        value, lsb = self._value * scale, self._constant.lsb * np.abs(scale)
        for position, x in iterate_reordered(value, lsb, [y for _, y in derived]):
            yield self._compare(derived[position][0], SAME_ORDER, x / scale)
