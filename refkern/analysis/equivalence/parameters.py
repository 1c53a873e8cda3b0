"""Describe how the attributes and constants of two ops differ."""

from typing import Any

import numpy as np

from refkern.analysis.equivalence import evidence
from refkern.analysis.equivalence.evidence import Cause
from refkern.analysis.equivalence.trace import OpRecord, RecordedValue
from refkern.analysis.equivalence.values import (
    compute_difference,
    fit_gain,
    is_float_array,
    is_identical,
    is_numeric_array,
)
from refkern.ir.graph import Graph
from refkern.reporting.formatting import format_number
from refkern_kernels._arrays import Array

_MAX_SPELLED_SIZE = 8  # Of a constant that a message gives in full.


def has_different_attribute(op: OpRecord, source_op: OpRecord, name: str) -> bool:
    a, b = op.attributes.get(name), source_op.attributes.get(name)
    return not isinstance(a, Graph) and _format_value(a) != _format_value(b)


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray | list | tuple) and np.ndim(value):
        return f"[{', '.join(map(format_number, np.ravel(value)[:64]))}]"
    return "unset" if value is None else format_number(value)


def describe_attribute(op: OpRecord, source_op: OpRecord, name: str) -> evidence.WrongAttribute:
    return evidence.WrongAttribute(name, *(_format_value(x.attributes.get(name)) for x in (op, source_op)))


def describe_constant(
    name: str, value: Array, expected: Array, may_be_deliberate: bool = False
) -> evidence.WrongConstant:
    if value.size <= _MAX_SPELLED_SIZE and expected.size <= _MAX_SPELLED_SIZE:
        return evidence.WrongConstant(
            name, _format_value(value), _format_value(expected), None, None, may_be_deliberate
        )
    if value.shape != expected.shape:
        return evidence.WrongConstant(name, describe_structure(value), describe_structure(expected))
    element = tuple(map(int, np.unravel_index(compute_difference(value, expected).argmax(), value.shape)))
    texts = format_number(value[element]), format_number(expected[element])
    return evidence.WrongConstant(name, *texts, element, fit_gain(value, expected), may_be_deliberate)


def find_different_parameter(op: OpRecord, source_op: OpRecord) -> Cause | None:
    """The first attribute or constant operand in which two ops of one type differ."""
    if op.op != source_op.op:
        return None
    for a, b in zip(op.inputs, source_op.inputs):
        if not (a and b and is_numeric_array(a.value) and is_numeric_array(b.value)) or a.is_input_dependent:
            continue
        if not is_identical(a.value, b.value) and (not is_float_array(a.value) or a.value.shape != b.value.shape):
            return describe_constant(a.name, a.value, b.value)
    names = (name for name in {**op.attributes, **source_op.attributes} if has_different_attribute(op, source_op, name))
    return next((describe_attribute(op, source_op, name) for name in names), None)


def describe_structure(value: RecordedValue) -> str:
    if isinstance(value, np.ndarray):
        return f"shape {list(value.shape)}"
    return "no value" if value is None else f"{len(value)} items"
