"""A training-mode batch norm that is decomposed into reductions over the batch axis and elementwise ops."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import summarize_nodes
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.analysis.linter.training import EXPORT_FOR_INFERENCE, is_unreachable
from refkern.ir.graph import Node
from refkern.ir.traits import CLAMPING, DATA_MOVEMENT, WEIGHTED, OpCategory
from refkern.reporting.findings import Attribution, Finding, Severity

_CONVERSIONS = DATA_MOVEMENT | {OpCategory.CAST, OpCategory.QUANTIZE, OpCategory.DEQUANTIZE}
_ARITHMETIC = (
    _CONVERSIONS
    | CLAMPING
    | {OpCategory.ADD, OpCategory.SUBTRACT, OpCategory.MULTIPLY, OpCategory.DIVIDE, OpCategory.POWER}
)
MAX_DISTANCE = 24  # In ops. Keras 3 puts 10 between the mean and the root, and quantization adds more.
_BATCH_NORM_NAME = re.compile(r"batch_?norm|\bbn", re.IGNORECASE)


@dataclass(kw_only=True, eq=False)
class BatchStatistics(Finding):
    kind = "batch-statistics"
    severity: Severity = "warning"
    attribution: Attribution = "model"

    def format_lines(self) -> Iterable[str]:
        yield f"Mean and variance are computed from the batch at {summarize_nodes(self.nodes)}."
        yield "That is a batch norm in training mode, so a result depends on its batch."
        yield EXPORT_FOR_INFERENCE


class _Layout(NamedTuple):
    """What is known without running the model about a tensor that depends on an input."""

    batch_axis: int | None
    rank: int | None
    is_layer_output: bool = False  # Whether an op with weights lies between an input and this tensor.


def find_batch_statistics(scopes: list[Scope]) -> Iterator[Finding]:
    means = [node for scope in scopes for node in _find_batch_means(scope) if not is_unreachable(scope, node)]
    if means:
        yield BatchStatistics(nodes=build_refs(means))


def _find_batch_means(scope: Scope) -> list[Node]:
    """Return the op that computes the mean, for each normalization by the moments of the batch."""
    candidates = [
        node for node in scope.live_nodes if _is_reduction(node) or node.op == op_names.MEAN_VARIANCE_NORMALIZATION
    ]
    layouts = _infer_layouts(scope) if candidates else {}
    reductions = {node for node in candidates if _is_batch_reduction(scope, node, layouts)}
    means = {node for node in reductions if not _is_reduction(node)}
    for root in scope.live_nodes if reductions else ():
        if not (_is_square_root(scope, root) and _is_activation_scale(scope, root, layouts)):
            continue
        ancestors = scope.walk_upstream(root.inputs, _is_arithmetic, MAX_DISTANCE)
        moments = [node for node in ancestors if node in reductions]
        variances = [node for node in moments if _is_sum_of_squares(scope, node)]
        first_moments = [node for node in moments if node not in variances and not _is_centered(scope, node)]
        if variances and first_moments:
            means.add(first_moments[0])
    return [node for node in scope.live_nodes if node in means]


def _infer_layouts(scope: Scope) -> dict[str, _Layout]:
    """Propagate the batch axis from axis 0 of the inputs. Constants, such as standardized weights, get no entry."""
    # A loop may iterate over the batch, so axis 0 has no known meaning in its body.
    is_loop_body = scope.caller is not None and scope.caller.category is OpCategory.LOOP
    layouts = {}
    for name in (*scope.graph.inputs, *(scope.caller.implicit_inputs if scope.caller else ())):
        if scope.fold_constant(name) is None:
            shape = scope.graph.get_tensor(name).shape
            layouts[name] = _Layout(None if is_loop_body else 0, None if shape is None else len(shape))
    for node in scope.live_nodes:
        operands = [layouts[name] for name in node.dependencies if name in layouts]
        if operands and node.category is not OpCategory.SHAPE:
            highest_rank = max(operands, key=lambda layout: (layout.batch_axis is not None, layout.rank or np.inf))
            layout = _transform_layout(scope, node, highest_rank)
            for name in node.outputs:
                shape = scope.graph.get_tensor(name).shape
                layouts[name] = layout._replace(rank=len(shape)) if shape else layout
    return layouts


def _transform_layout(scope: Scope, node: Node, layout: _Layout) -> _Layout:
    batch_axis, rank, is_layer_output = layout
    is_reshaping = node.category in (OpCategory.REARRANGE, OpCategory.BROADCAST)
    preserves_axes = node.op in op_names.TRANSPOSE or (_is_arithmetic(node) and not is_reshaping)
    if batch_axis and not preserves_axes:
        batch_axis = None  # Other ops keep a leading batch axis by convention, but may move or drop any other.
    if node.op in op_names.TRANSPOSE:
        order = _get_integers(scope, node, "perm") or [*reversed(range(rank or 0))]
        batch_axis, rank = order.index(batch_axis) if batch_axis in order else None, len(order) or None
    elif node.op in op_names.RESHAPE:
        rank = len(_get_integers(scope, node, "shape")) or None
    elif node.op in op_names.SQUEEZE or _is_reduction(node):
        axes = {axis % rank if rank else axis for axis in _get_integers(scope, node, "axes", "squeeze_dims")}
        batch_axis = None if batch_axis in axes else batch_axis
        default_keepdims = node.op in op_names.KEEP_AXES_BY_DEFAULT
        if not node.attributes.get("keepdims", node.attributes.get("keep_dims", default_keepdims)):
            batch_axis = batch_axis and batch_axis - sum(0 <= axis < batch_axis for axis in axes)
            rank = max(rank - len(axes), 0) if rank and axes else None
    elif node.op in op_names.RANK_2_OUTPUT:
        rank = 2
    elif node.op in op_names.UNSQUEEZE or node.category is OpCategory.GATHER:
        rank = None
    return _Layout(batch_axis, rank, is_layer_output or node.category in WEIGHTED)


def _get_integers(scope: Scope, node: Node, *attribute_names: str) -> list[int]:
    """Return a list that is an attribute or operand 1, depending on the format. An unknown one is empty."""
    values = next((node.attributes[name] for name in attribute_names if name in node.attributes), None)
    values = np.asarray(scope.fold_operand(node, 1) if values is None else values).ravel()
    return values.tolist() if values.dtype.kind in "iu" else []


def _is_batch_reduction(scope: Scope, node: Node, layouts: dict[str, _Layout]) -> bool:
    """Whether the op reduces the batch axis and keeps another. Layer, instance and group norm keep the batch axis."""
    if not node.inputs or node.inputs[0] not in layouts:
        return False
    batch_axis, rank, is_layer_output = layouts[node.inputs[0]]
    listed = _get_integers(scope, node, "axes") or ([] if _is_reduction(node) else [0, 2, 3])
    axes = {axis % rank if rank else axis for axis in listed}
    if len(axes) == rank:
        return False
    if _BATCH_NORM_NAME.search(node.name) and 0 in axes:
        return True
    # A front end may standardize unbatched [time, features] input over axis 0, before any layer.
    return batch_axis in axes and (is_layer_output or len(axes) > 2)


def _is_reduction(node: Node) -> bool:
    return node.category in (OpCategory.SUM, OpCategory.MEAN) or node.op in op_names.SQUARE_REDUCTIONS


def _is_arithmetic(node: Node) -> bool:
    return _is_reduction(node) or node.category in _ARITHMETIC


def _is_square_root(scope: Scope, node: Node) -> bool:
    exponent = scope.fold_operand(node, 1) if node.category is OpCategory.POWER else None
    return node.category is OpCategory.ROOT or (exponent is not None and bool(np.all(np.abs(exponent) == 0.5)))


def _is_activation_scale(scope: Scope, root: Node, layouts: dict[str, _Layout]) -> bool:
    """Whether the root multiplies or divides another activation, unlike a deviation that is itself a feature."""
    consumers = scope.walk_downstream(root.outputs, _ARITHMETIC, MAX_DISTANCE // 2)
    products = (node for node in consumers if node.category in (OpCategory.MULTIPLY, OpCategory.DIVIDE))
    return any(len(layouts.keys() & node.inputs) == 2 for node in products)


def _is_sum_of_squares(scope: Scope, reduction: Node) -> bool:
    if reduction.op in op_names.SQUARE_REDUCTIONS:
        return True
    producer = scope.find_producer(reduction.inputs[0], _CONVERSIONS)
    while producer and _is_reduction(producer) and producer.index < reduction.index:  # One axis at a time.
        reduction = producer
        producer = scope.find_producer(producer.inputs[0], _CONVERSIONS) if producer.inputs else None
    if producer is None:
        return False
    if producer.category is OpCategory.MULTIPLY:
        return len({scope.find_source(name, _CONVERSIONS) for name in producer.inputs}) == 1
    return producer.category is OpCategory.POWER or producer.op in op_names.SQUARED_DIFFERENCE


def _is_centered(scope: Scope, reduction: Node) -> bool:
    """Whether the operand already has its mean subtracted, as in the correction term of Keras 3's variance."""
    difference = scope.find_producer(reduction.inputs[0], _CONVERSIONS)
    if difference is None or difference.category is not OpCategory.SUBTRACT or not difference.inputs:
        return False
    subtrahend = scope.find_producer(difference.inputs[-1], _CONVERSIONS)
    return subtrahend is not None and _is_reduction(subtrahend)
