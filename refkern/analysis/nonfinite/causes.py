"""Classify why an op produced NaN or infinity, or which input or weight contained it."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from refkern.analysis.nonfinite.observer import Element, find_first_element, iter_float_arrays
from refkern.analysis.nonfinite.provenance import ElementRef, Provenance
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.inputs.binding import Feed
from refkern.ir.graph import Value
from refkern.ir.traits import WEIGHTED, OpCategory
from refkern.reporting.formatting import format_number, shorten_name
from refkern_kernels.accuracy import Arithmetic

_CHECK_EMPTY_INPUT = "Look for the upstream slice or selection that has no elements."
_REMOVE_INFINITY = "Remove the infinity at its source."
_CLAMP_OPERAND = "Clamp the operand first, as in maximum(x, 0)."
_CLAMP_DIVISOR = "Keep the divisor away from 0, as in x / maximum(d, 1e-6)."
_EXPORT_FINITE = "Export a checkpoint that is finite."
FIX_INPUT = "Fix the code that prepares the input."
_REMAINDER_OPS = frozenset({"Mod", "FloorMod", "TruncateMod", "FLOOR_MOD"})  # Of the category DIVIDE.


class NanCause(enum.Enum):
    """The undefined operation, with what to do about it."""

    INF_OVER_INF = "inf/inf", _REMOVE_INFINITY
    ZERO_TIMES_INF = "0 times inf", _REMOVE_INFINITY
    INF_MINUS_INF = "inf - inf", _REMOVE_INFINITY
    INFINITE_TERM = "inf - inf or 0 times inf", _REMOVE_INFINITY
    INFINITE_OPERAND = "an infinite operand", _REMOVE_INFINITY
    MASKED_ROW = "a row that is all -inf, so 0/0", "Leave one position unmasked, or mask with a finite number."
    EMPTY_INPUT = "0/0 inside the op, whose input is empty", _CHECK_EMPTY_INPUT
    ZERO_OVER_ZERO = "0/0", _CLAMP_DIVISOR
    REMAINDER_BY_ZERO = "a remainder after division by 0", _CLAMP_DIVISOR
    NEGATIVE_VARIANCE = "the root of a negative variance", "Restore the moving statistics."
    NEGATIVE_ROOT = "the root of a negative number", _CLAMP_OPERAND
    NEGATIVE_LOGARITHM = "the logarithm of a negative number", _CLAMP_OPERAND
    NEGATIVE_BASE = "a fractional power of a negative number", _CLAMP_OPERAND
    CONSTANT = "the constant contains NaN", _EXPORT_FINITE
    STATE = "the op's own state or attributes", "Check the weights, and the state that earlier runs left."
    ZERO_INPUT = "0/0 inside the op, whose input is all zeros", "Give the op an epsilon, or avoid an all-zero input."
    ZERO_VARIANCE = "0/0 inside the op, which normalizes values that are all equal", "Give the op an epsilon."
    DOMAIN = "operands outside the op's domain", "Clamp the operand first."

    def __init__(self, description: str, remedy: str) -> None:
        self.description, self.remedy = description, remedy


_CAUSES_FROM_INFINITY = {
    OpCategory.DIVIDE: NanCause.INF_OVER_INF,
    OpCategory.MULTIPLY: NanCause.ZERO_TIMES_INF,
    OpCategory.ADD: NanCause.INF_MINUS_INF,
    OpCategory.SUBTRACT: NanCause.INF_MINUS_INF,
    OpCategory.SUM: NanCause.INF_MINUS_INF,
    **dict.fromkeys([*WEIGHTED, OpCategory.SOFTMAX, OpCategory.MEAN], NanCause.INFINITE_TERM),
}
_CAUSES_FROM_FINITE = {
    OpCategory.DIVIDE: NanCause.ZERO_OVER_ZERO,
    OpCategory.ROOT: NanCause.NEGATIVE_ROOT,
    OpCategory.LOGARITHM: NanCause.NEGATIVE_LOGARITHM,
    OpCategory.POWER: NanCause.NEGATIVE_BASE,
    OpCategory.CONSTANT: NanCause.CONSTANT,
}


def find_nan_cause(ref: ElementRef) -> NanCause:
    category, operands = ref.event.node.category, list(iter_float_arrays(ref.event.operands))
    if any(np.isinf(x).any() for x in ref.operand_values or operands):
        if category is OpCategory.SOFTMAX and not np.isposinf(operands[0].astype(float)).any():
            return NanCause.MASKED_ROW
        return _CAUSES_FROM_INFINITY.get(category, NanCause.INFINITE_OPERAND)
    if _has_empty_input(ref):
        return NanCause.EMPTY_INPUT
    if ref.event.node.op in _REMAINDER_OPS:
        return NanCause.REMAINDER_BY_ZERO
    if category is OpCategory.BATCH_NORM and operands[-1].min(initial=0) < 0:
        return NanCause.NEGATIVE_VARIANCE
    if category in _CAUSES_FROM_FINITE:
        return _CAUSES_FROM_FINITE[category]
    if not operands or not ref.event.executor.is_pure:
        return NanCause.STATE
    if not operands[0].any():
        return NanCause.ZERO_INPUT
    return NanCause.ZERO_VARIANCE if category in (OpCategory.BATCH_NORM, OpCategory.NORMALIZATION) else NanCause.DOMAIN


@dataclass(frozen=True)
class InfinityCause:
    ref: ElementRef
    float64_value: float
    is_pole: bool  # Infinity is the exact result, as for 1/0 and log(0), and not an overflow.

    @property
    def description(self) -> str:
        """A predicate for the op's name."""
        location = format_element(self.ref.element)
        if _has_empty_input(self.ref):
            return "gives infinity, because its input is empty"
        if self.is_pole:
            is_division = self.ref.event.node.category is OpCategory.DIVIDE
            return f"{'divides by zero' if is_division else 'gives infinity'}{location}"
        value = f"{self.float64_value:.4g}" if math.isfinite(self.float64_value) else "the result"
        return f"overflows{location}: {value} exceeds {_format_limit(self.ref.result.array.dtype)}"

    @property
    def remedy(self) -> str:
        if _has_empty_input(self.ref):
            return _CHECK_EMPTY_INPUT
        if self.is_pole:
            return "Keep the operand away from that value, with an epsilon or a clamp."
        if self.ref.result.array.itemsize < 4:
            return "Scale its operands down, or keep in float32 the ops that `refkern tune --precision float16` finds."
        return "Clamp the operand, or use a form of the formula that cannot overflow."


def find_infinity_cause(ref: ElementRef) -> InfinityCause:
    if values := ref.operand_values:
        is_singular = any(value == 0 or abs(value) == 1 for value in values)
    else:
        is_singular = any(not x.any() for x in iter_float_arrays(ref.event.operands[:1]))
    float64_value = _recompute_in_float64(ref)
    return InfinityCause(ref, float64_value, is_pole=is_singular and not math.isfinite(float64_value))


def _has_empty_input(ref: ElementRef) -> bool:
    return any(not x.size for x in iter_float_arrays(ref.event.operands[:1]))


def _recompute_in_float64(ref: ElementRef) -> float:
    """The element's value, or infinity if the op cannot be executed again."""
    executor = ref.event.executor
    if not executor.is_pure:
        return math.inf
    context = replace(executor.context, precision="float64", plans={})
    try:
        operands = [context.to_storage(x) for x in ref.event.operands]
        results = NodeExecutor(executor.node, executor.graph, context)(operands)
    except RefkernError:
        return math.inf
    return float(ref.result.select_from(results)[ref.element])


@dataclass(frozen=True)
class ExternalValue:
    """A non-finite value that no op computed: an input, a weight or the model's state contains it."""

    role: Literal["input", "weight", "operand"]
    tensor: str
    element: Element
    value: float  # Finite if it only became infinite in `storage_dtype`.
    storage_dtype: np.dtype
    is_fill_value: bool

    @property
    def description(self) -> str:
        value = "NaN" if math.isnan(self.value) else format_number(self.value)
        subject = f"the {self.role} '{shorten_name(self.tensor)}' contains {value}"
        if math.isfinite(self.value):
            return f"{subject}, which exceeds {_format_limit(self.storage_dtype)}"
        return subject + format_element(self.element)

    @property
    def remedy(self) -> str:
        if math.isfinite(self.value):
            return "Use a value within the range of that dtype."
        if self.role == "weight":
            return "Use a finite fill value." if self.is_fill_value else _EXPORT_FINITE
        return FIX_INPUT if self.role == "input" else "Check the inputs and the model's state."


def describe_external_value(provenance: Provenance, feed: Feed) -> ExternalValue | None:
    if provenance.external is None:
        return None
    (operand, element), event = provenance.external, provenance.origin.event
    graphs = (*event.executor.context.plans, event.executor.graph)
    weights: dict[str, Value] = {name: data for graph in graphs for name, data in graph.constants.items()}
    arrays = {name: x for name, value in (weights | feed.values).items() for x in iter_float_arrays([value])}
    name = next((name for name, x in zip(event.node.inputs, event.operands) if x is operand), "")
    # A subgraph has its own names for its arguments, and a scan passes it slices.
    if arrays.get(name) is not operand:
        name = next((other for other, x in arrays.items() if np.may_share_memory(x, operand)), name)
    stored, value = arrays.get(name, operand), operand[element]
    if stored.shape != operand.shape:
        element = find_first_element(np.isnan(stored) if np.isnan(value) else np.isinf(stored))
    elif np.isfinite(stored[element]):
        value = stored[element]
    return ExternalValue(
        role="input" if name in feed.values else "weight" if name in weights else "operand",
        tensor=name,
        element=element,
        value=float(value),
        storage_dtype=operand.dtype,
        is_fill_value=event.node.category is OpCategory.SELECT,
    )


def format_operands(ref: ElementRef) -> str:
    """The operands of one element, as "'x' = 0 and 'norm' = 0", or their ranges if the op is not elementwise."""
    pairs = zip(map(shorten_name, ref.event.node.inputs), ref.event.operands)
    operands = [(name, x) for name, x in pairs if isinstance(x, np.ndarray)]
    if values := ref.operand_values:
        return " and ".join(f"'{name}' = {format_number(value)}" for (name, _), value in zip(operands, values))
    numeric = [(name, x.astype(float)) for name, x in operands if x.size and x.dtype.kind not in "OSUc"]
    return ", ".join(
        f"'{name}' from {format_number(np.fmin.reduce(x, None))} to {format_number(np.fmax.reduce(x, None))}"
        for name, x in numeric[:3]
    )


def format_element(element: Element) -> str:
    return f" at element {list(element)}" if element else ""


def _format_limit(dtype: np.dtype) -> str:
    return f"the {dtype} maximum, {Arithmetic.of(dtype).largest:.5g}"
