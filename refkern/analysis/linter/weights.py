"""Stored values that are invalid: NaN, infinity, and variances that are missing or negative."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import summarize_nodes
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.analysis.linter.training import is_in_training_mode
from refkern.ir.graph import Node, is_float_array
from refkern.ir.traits import DATA_MOVEMENT, WEIGHTED, OpCategory
from refkern.reporting.findings import Finding
from refkern.reporting.formatting import format_number, shorten_name
from refkern_kernels._arrays import Array

MAX_COPY_DISTANCE = 6  # In ops.
MAX_SUBGRAPH_DEPTH = 4
_COPIES = DATA_MOVEMENT | {OpCategory.SWITCH, OpCategory.CAST, OpCategory.DEQUANTIZE}
# The constant operands of these are learned parameters.
_PARAMETERIZED = WEIGHTED | {OpCategory.BATCH_NORM, OpCategory.NORMALIZATION, OpCategory.ACTIVATION}
_ARITHMETIC = {OpCategory.ADD, OpCategory.SUBTRACT, OpCategory.MULTIPLY, OpCategory.DIVIDE, OpCategory.POWER}
# NaN and infinity are valid operands of these: a fill value, or a limit to compare with.
_NON_FINITE_ALLOWED = {OpCategory.SELECT, OpCategory.COMPARE, OpCategory.SHAPE, OpCategory.PAD}
_RESTORE_STATISTICS = "Restore the moving statistics from the checkpoint, and export again."


@dataclass(kw_only=True, eq=False)
class NonFiniteWeight(Finding):
    kind = "non-finite-weight"
    tensor: str
    data: Array
    is_multiplier: bool  # Whether the first node is an elementwise multiplication.

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.data).any())

    @property
    def invalid_mask(self) -> Array:
        return np.isnan(self.data) if self.has_nan else np.isinf(self.data)

    @property
    def first_element(self) -> list[int]:
        return np.argwhere(self.invalid_mask)[0].tolist()

    def format_lines(self) -> Iterable[str]:
        contents = "NaN" if self.has_nan else "infinity"
        if self.data.size > 1:
            count = np.count_nonzero(self.invalid_mask)
            contents += f" in {count:,} of {self.data.size:,} elements, first at {self.first_element}"
        yield f"The weight '{shorten_name(self.tensor)}' of {summarize_nodes(self.nodes)} contains {contents}."
        if not self.has_nan and self.data.dtype == np.float16:
            yield "A value above 65504 overflows float16: keep this layer in float32."
        elif not self.has_nan and self.data.size == 1 and self.is_multiplier:
            yield "0 * inf = NaN. To mask, use a Where or a large finite number."
        else:
            yield "Export a checkpoint from before training diverged, or check the pass that folded this weight."

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor, "element": self.first_element}


@dataclass(kw_only=True, eq=False)
class MissingVariance(Finding):
    kind = "missing-variance"
    is_all_zeros: bool = False

    def format_lines(self) -> Iterable[str]:
        nodes = summarize_nodes(self.nodes)
        if self.is_all_zeros:
            yield f"The variance at {nodes} is all zeros, so the layer multiplies by 1/sqrt(epsilon)."
        else:
            yield f"The batch norm at {nodes} is in inference mode but has no variance."
        yield _RESTORE_STATISTICS


@dataclass(kw_only=True, eq=False)
class NegativeVariance(Finding):
    kind = "negative-variance"
    min_variance: float

    def format_lines(self) -> Iterable[str]:
        minimum = format_number(self.min_variance)
        yield f"The variance at {summarize_nodes(self.nodes)} is negative: minimum {minimum}, expected at least 0."
        yield _RESTORE_STATISTICS


def find_non_finite_weights(scope: Scope) -> Iterator[Finding]:
    literals = {
        name: scope.fold_constant(name) for node in scope.find_live_nodes(OpCategory.CONSTANT) for name in node.outputs
    }
    for name, data in (scope.graph.constants | literals).items():
        if not is_float_array(data) or np.isfinite(data).all():
            continue
        if nodes := [node for node, operand in _find_uses(scope, name) if _is_invalid_operand(node, operand, data)]:
            is_multiplier = nodes[0].category is OpCategory.MULTIPLY
            yield NonFiniteWeight(nodes=build_refs(nodes), tensor=name, data=data, is_multiplier=is_multiplier)


def _find_uses(scope: Scope, name: str, max_depth: int = MAX_SUBGRAPH_DEPTH) -> Iterator[tuple[Node, str]]:
    """Yield each op that computes with the tensor, through copies and into subgraphs, with its operand's name."""
    descendants = list(scope.walk_downstream([name], _COPIES, MAX_COPY_DISTANCE))
    copies = {name, *(copy for node in descendants if node.category in _COPIES for copy in node.outputs)}
    for node in descendants:
        for operand in (operand for operand in dict.fromkeys(node.dependencies) if operand in copies):
            if not node.subgraphs and node.category not in _COPIES:
                yield node, operand
            for graph in node.subgraphs if max_depth else ():
                # Every format aligns a subgraph's last inputs with its caller's.
                inner_names = [inner for outer, inner in zip(node.inputs[::-1], graph.inputs[::-1]) if outer == operand]
                if operand in node.implicit_inputs:
                    inner_names.append(operand)
                for inner in inner_names:
                    yield from _find_uses(Scope(scope.model, graph, scope, node), inner, max_depth - 1)


def _is_invalid_operand(node: Node, operand: str, data: Array) -> bool:
    """Whether the non-finite values in `data` are a fault for this op, as opposed to a mask or a fill value."""
    category = node.category
    if category in _NON_FINITE_ALLOWED:
        return False
    is_factor = category is OpCategory.MULTIPLY or (category in WEIGHTED and operand in node.inputs[:2])
    if not is_factor and data.max() < np.inf and (category is OpCategory.ATTENTION or np.unique(data).size <= 2):
        return False  # A mask of -inf.
    if category in _PARAMETERIZED or node.op == op_names.EMBEDDING_LOOKUP:
        return True
    if np.isnan(data).any() and (data.size > 1 or category in _ARITHMETIC):
        return True
    if category in (OpCategory.ADD, OpCategory.SUBTRACT, OpCategory.GATHER):
        # An additive mask contains infinity and at most one other value; a bias or an embedding contains many.
        return np.unique(data).size > 2 and data.max() == np.inf
    return category is OpCategory.MULTIPLY


def find_invalid_variances(scope: Scope) -> Iterator[Finding]:
    missing, negative, all_zeros, min_variance = [], [], [], 0.0
    for node in scope.find_live_nodes(OpCategory.BATCH_NORM, OpCategory.ROOT):
        is_batch_norm = node.category is OpCategory.BATCH_NORM
        if is_batch_norm and is_in_training_mode(node):
            continue
        variance = scope.fold_operand(node, 4) if is_batch_norm else _fold_decomposed_variance(scope, node)
        if is_batch_norm and (not any(node.inputs[4:]) or (variance is not None and not variance.size)):
            missing.append(node)
        elif is_float_array(variance) and variance.size:
            if (variance < 0).any():
                negative.append(node)
                min_variance = min(min_variance, float(np.nanmin(variance)))
            elif variance.size > 1 and not variance.any():
                all_zeros.append(node)
    if missing:
        yield MissingVariance(nodes=build_refs(missing))
    if negative:
        yield NegativeVariance(nodes=build_refs(negative), min_variance=min_variance)
    if all_zeros:
        yield MissingVariance(nodes=build_refs(all_zeros), is_all_zeros=True)


def _fold_decomposed_variance(scope: Scope, root: Node) -> Array | None:
    """The constant operand of a root, as in rsqrt(variance + epsilon). Epsilon is dropped if the variance is 0."""
    total = scope.fold_operand(root, 0)
    producer = scope.find_producer(root.inputs[0]) if root.inputs else None
    if total is None or producer is None or producer.category is not OpCategory.ADD:
        return total
    terms = [term for index in range(len(producer.inputs)) if (term := scope.fold_operand(producer, index)) is not None]
    has_zero_term = any(not term.any() for term in terms)
    return max(terms, key=np.size) if has_zero_term and not (total < 0).any() else total
