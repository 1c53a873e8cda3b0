"""A select that was rewritten as a product with a 0/1 mask, which propagates the NaN that it should discard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import format_node
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node
from refkern.ir.traits import DATA_MOVEMENT, WEIGHTED, OpCategory
from refkern.reporting.findings import Finding, NodeRef, Severity
from refkern.reporting.formatting import shorten_name

MAX_DISTANCE = 4  # In ops.
_NAN_PROPAGATING = DATA_MOVEMENT | {
    OpCategory.CAST,
    OpCategory.ADD,
    OpCategory.SUBTRACT,
    OpCategory.NEGATE,
    OpCategory.MULTIPLY,
    OpCategory.DIVIDE,
    OpCategory.TANH,
}
_SIGN_PRESERVING = DATA_MOVEMENT | {OpCategory.CAST, OpCategory.SUM, OpCategory.MEAN}
_POSITIVE = {OpCategory.EXPONENTIAL, OpCategory.SOFTPLUS, OpCategory.SIGMOID}


@dataclass(kw_only=True, eq=False)
class SelectAsMultiply(Finding):
    """`nodes` are the multiplication and the op whose result it should guard."""

    kind = "select-as-multiply"
    severity: Severity = "warning"
    condition: str
    comparison: NodeRef | None  # The producer of `condition`; None if that is a graph input.

    def format_lines(self) -> Iterable[str]:
        product, guarded = map(format_node, self.nodes)
        guard = format_node(self.comparison) if self.comparison else f"the input '{shorten_name(self.condition)}'"
        yield f"A select was rewritten as a multiplication at {product}, applied to {guarded}."
        yield f"Where {guard} should discard NaN or infinity, the product with 0 is NaN."
        yield "Keep the select as a Where, or clamp the operand first, as in x / maximum(d, 1e-12)."


def find_selects_as_products(scope: Scope) -> Iterator[Finding]:
    for product in scope.find_live_nodes(OpCategory.MULTIPLY):
        for mask, value in (product.inputs, product.inputs[::-1]) if len(product.inputs) == 2 else ():
            condition = _find_condition(scope, mask)
            if condition and (guarded := _find_guarded_op(scope, product, condition, value)):
                comparison = scope.producers.get(condition)
                yield SelectAsMultiply(
                    nodes=build_refs([product, guarded]),
                    condition=condition,
                    comparison=NodeRef.from_node(comparison) if comparison else None,
                )
                break


def _find_condition(scope: Scope, mask: str) -> str | None:
    """The comparison result or boolean input that a 0/1 mask, or its complement, was cast from."""
    cast = scope.find_producer(mask, DATA_MOVEMENT)
    if cast and cast.inputs and cast.category is OpCategory.SUBTRACT and np.all(scope.fold_operand(cast, 0) == 1):
        cast = scope.find_producer(cast.inputs[-1], DATA_MOVEMENT)
    if cast is None or not cast.inputs or not (cast.category is OpCategory.CAST or _is_select_with_zero(scope, cast)):
        return None
    name = scope.find_source(cast.inputs[0], DATA_MOVEMENT | {OpCategory.CAST, OpCategory.LOGIC})
    if producer := scope.producers.get(name):
        return name if producer.category is OpCategory.COMPARE else None
    return name if name in scope.graph.inputs and scope.graph.get_tensor(name).dtype == bool else None


def _is_select_with_zero(scope: Scope, node: Node) -> bool:
    return node.category is OpCategory.SELECT and any(np.all(scope.fold_operand(node, index) == 0) for index in (1, 2))


def _find_guarded_op(scope: Scope, product: Node, condition: str, value: str) -> Node | None:
    """The division, root or logarithm upstream of `value` that the condition is meant to guard.

    Masks also zero out padding, after any op. So the condition must test that op's operand, or be an input that is
    applied directly to its result, or the product must be one term of a complete select.
    """
    comparison = scope.producers.get(condition)
    compared = _find_nearby_ancestors(scope, comparison.inputs) if comparison else set()
    for node in scope.walk_upstream([value], _NAN_PROPAGATING, MAX_DISTANCE):
        operand = _find_restricted_operand(scope, node)
        if not operand or _is_safe_operand(scope, operand):
            continue
        if _find_nearby_ancestors(scope, (operand,)) & compared or _has_complementary_term(scope, product, condition):
            return node
        is_applied_directly = comparison is None and node is scope.find_producer(value, DATA_MOVEMENT)
        if is_applied_directly and not _is_padding_pattern(scope, operand, condition):
            return node
    return None


def _is_padding_pattern(scope: Scope, operand: str, condition: str) -> bool:
    """Masked means and masked log-probabilities are written as products on purpose."""
    producer = scope.find_producer(operand, DATA_MOVEMENT)
    is_probability = producer is not None and producer.category is OpCategory.SOFTMAX
    return is_probability or condition in _find_nearby_ancestors(scope, (operand,))


def _has_complementary_term(scope: Scope, product: Node, condition: str) -> bool:
    """Whether the product is added to another with a second mask from that condition, as in m * a + (1 - m) * b."""
    additions = [node for node in scope.get_consumers(product) if node.category is OpCategory.ADD]
    terms = [scope.find_producer(name) for node in additions for name in node.inputs]
    other_products = [term for term in terms if term and term.category is OpCategory.MULTIPLY and term is not product]
    masks = [name for other in other_products for name in other.inputs if name not in product.inputs]
    return any(_find_condition(scope, mask) == condition for mask in masks)


def _find_nearby_ancestors(scope: Scope, names: tuple[str, ...]) -> set[str]:
    """These tensors and those up to `MAX_DISTANCE` ops upstream, without constants."""

    def is_traversed(node: Node) -> bool:
        return node.category not in WEIGHTED | {OpCategory.SHAPE, OpCategory.SELECT}

    nodes = filter(is_traversed, scope.walk_upstream(names, is_traversed, MAX_DISTANCE))
    ancestors = {*names, *(name for node in nodes for name in node.inputs)}
    return {name for name in ancestors if name and scope.fold_constant(name) is None}


def _find_restricted_operand(scope: Scope, node: Node) -> str | None:
    """The operand for which the op is undefined at 0 or at negative values."""
    if node.category is OpCategory.POWER and (exponent := scope.fold_operand(node, 1)) is not None:
        return node.inputs[0] if ((exponent < 0) | (exponent % 1 != 0)).any() else None
    if node.category not in (OpCategory.DIVIDE, OpCategory.LOGARITHM, OpCategory.ROOT) or not node.inputs:
        return None
    return None if node.op in op_names.DEFINED_AT_ZERO and _is_non_negative(scope, node.inputs[0]) else node.inputs[-1]


def _is_non_negative(scope: Scope, name: str) -> bool:
    producer = scope.find_producer(name, _SIGN_PRESERVING)
    if producer is None:
        return False
    if producer.op in op_names.NON_NEGATIVE:
        return True
    if producer.category is OpCategory.MULTIPLY:
        return len(set(producer.inputs)) == 1
    return producer.category is OpCategory.POWER and bool(np.all(scope.fold_operand(producer, 1) == 2))


def _is_safe_operand(scope: Scope, name: str) -> bool:
    """Whether an operand is kept positive, is already guarded by a select, or is a constant or a size."""
    if scope.fold_constant(name) is not None:
        return True
    producer = scope.find_producer(name, _SIGN_PRESERVING | {OpCategory.ROOT, OpCategory.GATHER, OpCategory.SLICE})
    if producer is None:
        return False
    if producer.category in (OpCategory.ADD, OpCategory.MAXIMUM, OpCategory.CLAMP):
        lower_bounds = [producer.attributes.get("min"), *(scope.fold_operand(producer, index) for index in (0, 1))]
        return any(bound is not None and np.all(bound > 0) for bound in lower_bounds)
    return producer.category in _POSITIVE | {OpCategory.SHAPE, OpCategory.SELECT}
