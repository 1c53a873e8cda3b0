"""Trace one NaN or infinite element back to its origin.

No op needs a rule of its own. The op is executed again with the non-finite values of its operands replaced by 1. If the
element is still non-finite, it originates here. Otherwise, restoring subsets of them identifies the one it came from.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refkern.analysis.nonfinite.observer import (
    Element,
    Event,
    NonFiniteArray,
    find_first_element,
    iter_float_arrays,
)
from refkern.errors import RefkernError
from refkern.ir.graph import Value, is_float_array
from refkern.ir.traits import CLAMPING, OpCategory
from refkern_kernels._arrays import Array

type Predicate = Callable[[Array], Array]  # np.isnan or np.isinf
_ELEMENTWISE = CLAMPING | {
    OpCategory.ADD,
    OpCategory.SUBTRACT,
    OpCategory.MULTIPLY,
    OpCategory.DIVIDE,
    OpCategory.ROOT,
    OpCategory.LOGARITHM,
    OpCategory.POWER,
    OpCategory.SELECT,
    OpCategory.CAST,
}


@dataclass(frozen=True)
class ElementRef:
    """One element of an op's result."""

    result: NonFiniteArray
    element: Element

    @property
    def event(self) -> Event:
        return self.result.event

    @property
    def operand_values(self) -> list[Array]:
        """The operands' values at this element; empty unless the op is elementwise."""
        shape, category = self.result.array.shape, self.event.node.category
        operands = [x for x in self.event.operands if isinstance(x, np.ndarray)]
        is_unary = len(operands) == 1 and operands[0].shape == shape and category is not OpCategory.SOFTMAX
        if not (is_unary or category in _ELEMENTWISE):
            return []
        try:
            return [np.broadcast_to(x, shape)[self.element] for x in operands]
        except ValueError:
            return []


@dataclass
class Provenance:
    path: list[ElementRef]  # From the first op whose result contains the value to the last.
    external: tuple[Array, Element] | None  # The input or weight that contained it, if no op computed it.

    @property
    def origin(self) -> ElementRef:
        return self.path[0]


def trace_element(ref: ElementRef, predicate: Predicate) -> Provenance:
    path = [ref]
    while True:
        if inner := _find_subgraph_source(ref, predicate):
            ref = inner
        elif (source := _find_source_operand(ref, predicate)) is None:
            return Provenance(path[::-1], None)
        elif (previous := _find_producer_element(ref.event, *source, predicate)) is None:
            return Provenance(path[::-1], source)
        else:
            ref = previous
        path.append(ref)


def trace_infinite_operand(nan: ElementRef) -> Provenance | None:
    """The provenance of the infinity that this NaN was computed from, if any."""
    values = nan.operand_values
    for index, x in enumerate(x for x in nan.event.operands if isinstance(x, np.ndarray)):
        if not is_float_array(x) or not np.isinf(values[index] if values else x).any():
            continue
        if values:  # Undo the broadcast.
            element = tuple(i % size for i, size in zip(nan.element[len(nan.element) - x.ndim :], x.shape))
        else:
            element = find_first_element(np.isinf(x))
        if previous := _find_producer_element(nan.event, x, element, np.isinf):
            return trace_element(previous, np.isinf)
        return Provenance([nan], (x, element))
    return None


def _find_producer_element(event: Event, operand: Array, element: Element, predicate: Predicate) -> ElementRef | None:
    """The operand's element as a result of its producer. None if no op produced the operand."""
    if (result := event.non_finite_operands.get(id(operand))) is None:
        return None
    return ElementRef(result, element if result.array is operand else find_first_element(predicate(result.array)))


def _find_subgraph_source(ref: ElementRef, predicate: Predicate) -> ElementRef | None:
    """The earliest subgraph output that is a slice of this result, as a loop stacks them."""
    candidates = [output for output in ref.event.subgraph_outputs if predicate(output.array).any()]
    stacked = ref.result.array
    for output in candidates:
        for axis in range(stacked.ndim):
            if np.array_equal(stacked.take(ref.element[axis], axis), output.array, equal_nan=True):
                return ElementRef(output, ref.element[:axis] + ref.element[axis + 1 :])
    return ElementRef(candidates[0], find_first_element(predicate(candidates[0].array))) if candidates else None


def _find_source_operand(ref: ElementRef, predicate: Predicate) -> tuple[Array, Element] | None:
    """The operand and its element that the value propagates from. None if it originates at this op."""
    candidates = {id(x): x for x in iter_float_arrays(ref.event.operands) if predicate(x).any()}
    if not candidates:
        return None

    def is_reproduced(restored: Array | None = None, indices: Array | None = None) -> bool:
        """Execute the op with all matching values replaced by 1, except those of `restored` at the flat `indices`."""

        def replace_values(x: Value) -> Value:
            if isinstance(x, list):
                return [replace_values(item) for item in x]
            if not isinstance(x, np.ndarray) or id(x) not in candidates:
                return x
            replaced = np.where(predicate(x), np.ones((), x.dtype), x)
            if x is restored and indices is not None:
                replaced.flat[indices] = x.flat[indices]
            return replaced

        y = ref.result.select_from(ref.event.executor([replace_values(x) for x in ref.event.operands]))
        return y.shape == ref.result.array.shape and bool(predicate(y[ref.element]))

    with contextlib.suppress(RefkernError):  # 1 may be invalid for an operand.
        if ref.event.executor.is_pure:
            if is_reproduced():
                return None
            for x in candidates.values():
                if (index := _bisect_operand(x, ref, predicate, is_reproduced)) is not None:
                    return x, tuple(map(int, np.unravel_index(index, x.shape)))
    x = next(iter(candidates.values()))
    return x, find_first_element(predicate(x))


def _bisect_operand(
    x: Array, ref: ElementRef, predicate: Predicate, is_reproduced: Callable[[Array, Array], bool]
) -> int | None:
    """The flat index of one non-finite value of `x` that suffices to make the element non-finite."""
    indices = np.flatnonzero(predicate(x))
    likely_indices = [indices[0]]
    if x.shape == ref.result.array.shape and x.ndim and predicate(x[ref.element]):
        likely_indices.insert(0, np.ravel_multi_index(ref.element, x.shape))
    for index in dict.fromkeys(likely_indices):
        if is_reproduced(x, np.array([index])):
            return int(index)
    if not is_reproduced(x, indices):
        return None
    while indices.size > 1:
        low, high = np.array_split(indices, 2)
        indices = low if is_reproduced(x, low) else high
    return int(indices[0])
