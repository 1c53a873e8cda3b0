"""Follow a tensor back through the ops that only move its elements."""

import itertools

import numpy as np

from refkern.analysis.equivalence.matcher import Matcher, cast_like
from refkern.analysis.equivalence.recorder import ComputedOp, ComputedTensor
from refkern.analysis.equivalence.source_index import collect_ancestors, iterate_descendants
from refkern.analysis.equivalence.trace import OpRecord, RecordedValue
from refkern.analysis.equivalence.values import (
    has_same_elements,
    is_identical,
    is_numeric_array,
)
from refkern.ir.traits import WEIGHTED
from refkern_kernels._arrays import Array


def find_rearranging_op(tensor: ComputedTensor, value: Array, matcher: Matcher) -> ComputedOp | None:
    """The op at which `tensor` came to hold the source's elements in an order or shape that the source never has."""

    def is_rearranged(x: ComputedTensor) -> bool:
        own = value if x is tensor else x.value
        if not (x.cut and x.is_input_dependent and is_numeric_array(own)):
            return False
        namesake = matcher.index.by_key.get(x.key)
        if namesake and has_same_elements(own, namesake.value):
            sources = [namesake]
        else:
            sources = [*iterate_descendants([x.cut.source]), *collect_ancestors(x.cut.source, (), 8)]
        same_shape = [source.value for source in sources if np.shape(source.value) == own.shape]
        return not any(is_identical(own, cast_like(y, own)) for y in same_shape if is_numeric_array(y))

    chain = [tensor] if is_rearranged(tensor) else []
    while chain:
        last, op = chain[-1], chain[-1].op
        if op is None or op.category in WEIGHTED:
            has_two_operands = sum(x.is_input_dependent for x in last.operands) > 1
            if has_two_operands and last.cut and not last.cut.layout.keeps_order:
                break  # A product of swapped operands is the transpose of the expected one.
            # The whole model has another layout, so only an op that moves elements can be at fault.
            chain = list(itertools.takewhile(lambda x: x.op is not None and x.op.is_exact, chain))
            break
        if (earlier := next(filter(is_rearranged, last.operands), None)) is None:
            break
        chain.append(earlier)
    return chain[-1].op if chain else None


def collect_copies(tensor: ComputedTensor, value: RecordedValue) -> list[ComputedTensor]:
    """`tensor` and the tensors before it that have the same elements, the earliest first."""
    copies = [tensor]
    while earlier := next((x for x in copies[0].operands if has_same_elements(x.value, value)), None):
        copies.insert(0, earlier)
    return copies


def is_copy(op: OpRecord) -> bool:
    return any(x and y and has_same_elements(x.value, y.value) for x in op.inputs for y in op.outputs[:1])
