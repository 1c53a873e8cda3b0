"""Valid quantization scales that are so large that a signal is left with almost no quantization levels."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import format_node, summarize_nodes
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node, is_float_array
from refkern.ir.traits import DATA_MOVEMENT, OpCategory
from refkern.reporting.findings import Attribution, Finding, Severity
from refkern.reporting.formatting import pluralize, shorten_name
from refkern_kernels._arrays import Array, get_integer_range

MIN_LEVELS = 8  # A signal with fewer has lost at least 5 of 8 bits.
MIN_RANGE_RATIO = 16  # Of the shared range to the signal's. Below it, few levels are due to a narrow dtype.
MIN_SIGNAL_WIDTH = 1e-4  # A narrower calibrated range is a quantizer's default for a tensor that was always 0.
MIN_MASK_MAGNITUDE = 5e3  # BERT's -10,000 is the smallest common mask value.
MAX_SOFTMAX_SCALE = 1.0  # One LSB of this size changes a probability by a factor of e.
MAX_DISTANCE = 12  # In ops, QuantizeLinear and DequantizeLinear included.
MAX_CONCAT_DEPTH = 3
_CONVERSIONS = DATA_MOVEMENT | {OpCategory.QUANTIZE, OpCategory.DEQUANTIZE}
# The output's range lies within that of the first operand.
_RANGE_PRESERVING = _CONVERSIONS | {OpCategory.SLICE, OpCategory.GATHER}
_MASKING = (OpCategory.ADD, OpCategory.SUBTRACT, OpCategory.SELECT)
_MASK_BUILDING = _RANGE_PRESERVING | {*_MASKING, OpCategory.MULTIPLY, OpCategory.CAST, OpCategory.MINIMUM}
_OUTPUT_WIDTHS = {OpCategory.SIGMOID: 1.0, OpCategory.SOFTMAX: 1.0, OpCategory.TANH: 2.0}


@dataclass(kw_only=True, eq=False)
class CoarseScale(Finding):
    """`nodes` are the ops that combine the ranges, then the quantize ops that apply the scale."""

    kind = "coarse-scale"
    severity: Severity = "warning"
    attribution: Attribution = "quantizer"
    tensor: str  # The signal that is lost.
    scale: float

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensor": self.tensor, "scale": self.scale}


@dataclass(kw_only=True, eq=False)
class SharedConcatScale(CoarseScale):
    signal_width: float

    def format_lines(self) -> Iterable[str]:
        yield f"{format_node(self.nodes[0])} shares the scale {self.scale:.3g} between inputs of very different ranges."
        levels = pluralize(round(self.signal_width / self.scale) + 1, "quantization level")
        yield f"'{shorten_name(self.tensor)}' has a range of width {self.signal_width:.3g}, and is left with {levels}."
        yield "Make the inputs separate outputs, or normalize them to one range (boxes to [0, 1]), and quantize again."


@dataclass(kw_only=True, eq=False)
class MaskScale(CoarseScale):
    mask_value: float | None  # None if the mask is not built from a constant, as when it is a graph input.
    op_count: int

    def format_lines(self) -> Iterable[str]:
        mask = "A mask" if self.mask_value is None else f"The mask constant {self.mask_value:.3g}"
        yield f"{mask} sets the output scale of {summarize_nodes(self.nodes[: self.op_count])} to {self.scale:.3g}."
        yield f"The unmasked values of '{shorten_name(self.tensor)}' are lost in rounding to that scale."
        yield "Keep the masking op and the softmax after it in float, or mask with a small value such as -30."


class _QuantizedRange(NamedTuple):
    """The real values that a per-tensor quantization can represent."""

    scale: float
    minimum: float
    width: float

    def is_too_coarse_for(self, signal_width: float) -> bool:
        return MIN_SIGNAL_WIDTH < signal_width < min(MIN_LEVELS * self.scale, self.width / MIN_RANGE_RATIO)


def find_shared_concat_scales(scope: Scope) -> Iterator[Finding]:
    for concat in scope.find_live_nodes(OpCategory.CONCATENATE):
        shared, quantize_nodes = _find_output_range(scope, concat)
        if shared is None:
            continue
        widths = _estimate_signal_widths(scope, concat.inputs)
        lost = [name for name, width in widths.items() if shared.is_too_coarse_for(width)]
        # Without a wider input, the concatenation only inherits its scale.
        if not lost or len(lost) == len(set(concat.inputs)):
            continue
        # TFLite requires equal scales on a concatenation's inputs, so the quantize op is upstream of it.
        for node in _trace_values(scope, lost[0]):
            if node.category is OpCategory.QUANTIZE and _get_range(scope, node.outputs[0]) == shared:
                quantize_nodes.append(node)
        nodes = build_refs([concat, *quantize_nodes])
        yield SharedConcatScale(nodes=nodes, tensor=lost[0], scale=shared.scale, signal_width=widths[lost[0]])


def find_mask_scales(scope: Scope) -> Iterator[Finding]:
    """One finding for all layers, which share the mask."""
    findings = [finding for node in scope.find_live_nodes(*_MASKING) if (finding := _check_masking_op(scope, node))]
    if findings:
        masking_nodes = [finding.nodes[0] for finding in findings]
        quantize_nodes = [node for finding in findings for node in finding.nodes[1:]]
        yield replace(findings[0], nodes=masking_nodes + quantize_nodes, op_count=len(findings))


def _check_masking_op(scope: Scope, node: Node) -> MaskScale | None:
    """Report the op on any two of: a mask constant upstream, an operand that is known to be lost, a softmax after."""
    output, quantize_nodes = _find_output_range(scope, node)
    if output is None or output.minimum > -MIN_MASK_MAGNITUDE:
        return None
    operands = node.inputs[1:] if node.category is OpCategory.SELECT else node.inputs
    widths = _estimate_signal_widths(scope, operands)
    mask_values = {name: _find_mask_constant(scope, name) for name in operands}
    signals = [name for name in widths if mask_values[name] is None]
    if not signals:
        return None
    signal = min(signals, key=widths.__getitem__)
    mask_value = next((value for value in mask_values.values() if value is not None), None)
    consumers = scope.walk_downstream(node.outputs, _CONVERSIONS, MAX_DISTANCE)
    breaks_softmax = output.scale > MAX_SOFTMAX_SCALE and any(x.category is OpCategory.SOFTMAX for x in consumers)
    if sum([mask_value is not None, output.is_too_coarse_for(widths[signal]), breaks_softmax]) < 2:
        return None
    nodes = build_refs([node, *quantize_nodes])
    return MaskScale(nodes=nodes, tensor=signal, scale=output.scale, mask_value=mask_value, op_count=1)


def _find_mask_constant(scope: Scope, name: str) -> float | None:
    """The value of at least `MIN_MASK_MAGNITUDE` in this tensor, or in a constant that it is built from."""
    candidates = [name]
    for node in scope.walk_upstream([name], _MASK_BUILDING, MAX_DISTANCE):
        if node.category in _MASK_BUILDING:
            candidates += node.inputs[:1] if node.category in _RANGE_PRESERVING else node.inputs
    for candidate in candidates:
        values, quantization = scope.fold_constant(candidate), scope.graph.get_tensor(candidate).quantization
        if values is not None and quantization and quantization.scale.size == quantization.zero_point.size == 1:
            values = (values.astype(float) - quantization.zero_point.item()) * quantization.scale.item()
        if is_float_array(values) and values.size:
            extreme = float(values.flat[np.abs(values).argmax()])
            if abs(extreme) >= MIN_MASK_MAGNITUDE:
                return extreme
    return None


def _get_range(scope: Scope, name: str) -> _QuantizedRange | None:
    """The range of an integer tensor with one valid scale: its own (TFLite), or that of its QuantizeLinear."""
    tensor, producer = scope.graph.get_tensor(name), scope.producers.get(name)
    scale: Array | None
    zero_point: Array | None
    if tensor.quantization:
        scale, zero_point, dtype = tensor.quantization.scale, tensor.quantization.zero_point, tensor.dtype
    elif producer and producer.op == op_names.QUANTIZE_LINEAR:
        scale = scope.fold_operand(producer, 1)
        zero_point = scope.fold_operand(producer, 2) if any(producer.inputs[2:]) else np.zeros((), tensor.dtype or "u1")
        dtype = None if zero_point is None else zero_point.dtype
    else:
        return None
    if scale is None or zero_point is None or dtype is None or dtype.kind not in "iu":
        return None
    if scale.size != 1 or zero_point.size != 1 or not is_float_array(scale) or not 0 < scale.item() < math.inf:
        return None
    low, high = get_integer_range(dtype)
    return _QuantizedRange(scale.item(), (low - zero_point.item()) * scale.item(), (high - low) * scale.item())


def _find_output_range(scope: Scope, node: Node) -> tuple[_QuantizedRange | None, list[Node]]:
    """The range that the node's output is quantized to, with the quantize op if that is a separate node."""
    if node.outputs and (own_range := _get_range(scope, node.outputs[0])):
        return own_range, []
    for consumer in scope.walk_downstream(node.outputs, DATA_MOVEMENT, MAX_DISTANCE):
        if consumer.category is OpCategory.QUANTIZE and consumer.outputs:
            return _get_range(scope, consumer.outputs[0]), [consumer]
    return None, []


def _trace_values(scope: Scope, name: str) -> Iterator[Node]:
    """Yield the producers that pass on this tensor's values, nearest first, and last the op that computes them."""
    for _ in range(MAX_DISTANCE):
        if (node := scope.producers.get(name)) is None:
            return
        yield node
        if node.category not in _RANGE_PRESERVING or not node.inputs:
            return
        name = node.inputs[0]


def _estimate_signal_widths(scope: Scope, names: Iterable[str], max_depth: int = MAX_CONCAT_DEPTH) -> dict[str, float]:
    """The width of the range of each tensor that is not constant; infinity if the file does not bound it."""
    widths = {}
    for name in names:
        if not name or scope.fold_constant(name) is not None:
            continue
        nodes = list(_trace_values(scope, name))
        copies = [name, *(x for node in nodes if node.category in _RANGE_PRESERVING for x in node.inputs[:1])]
        bounds = [quantized.width for copy in copies if (quantized := _get_range(scope, copy))]
        if nodes and nodes[-1].op not in op_names.LOG_SOFTMAX:
            bounds.append(_OUTPUT_WIDTHS.get(nodes[-1].category, math.inf))
        if max_depth and nodes and nodes[-1].category is OpCategory.CONCATENATE:
            input_widths = _estimate_signal_widths(scope, nodes[-1].inputs, max_depth - 1)
            bounds.append(max(input_widths.values(), default=math.inf))
        widths[name] = min(bounds, default=math.inf)
    return widths
