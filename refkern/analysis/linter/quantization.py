"""Quantization parameters that are invalid for any integer kernel."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import format_node
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node, Shape, Tensor, is_float_array
from refkern.ir.traits import OpCategory
from refkern.reporting.findings import Attribution, Finding, Severity
from refkern.reporting.formatting import format_number, pluralize, shorten_name
from refkern_kernels._arrays import Array, get_integer_range, is_float

MAX_BIAS_SCALE_ERROR = 0.02  # As a fraction of the output scale. TFLite rejects a larger one.


@dataclass(kw_only=True, eq=False)
class BadQuantization(Finding):
    kind = "bad-quantization"
    tensors: list[str] = field(default_factory=list)

    def get_json_fields(self) -> dict[str, Any]:
        return {"tensors": self.tensors}


@dataclass(kw_only=True, eq=False)
class InvalidQuantizationAxis(BadQuantization):
    severity: Severity = "warning"
    axis: int

    def format_lines(self) -> Iterable[str]:
        yield f"'{shorten_name(self.tensors[0])}' is quantized along axis {self.axis}, which is out of range."
        yield "LiteRT rejects such a file; TFLite Micro runs it. Convert again with a newer converter."


@dataclass(kw_only=True, eq=False)
class InvalidQuantization(BadQuantization):
    """A subclass is one kind of invalid parameter, which all of `tensors` have."""

    attribution: Attribution = "quantizer"

    @abc.abstractmethod
    def format_parameter(self) -> str:
        """The actual and the expected value."""

    def format_lines(self) -> Iterable[str]:
        others = f" The same applies to {pluralize(len(self.tensors) - 1, 'other tensor')}." if self.tensors[1:] else ""
        tensor, node = shorten_name(self.tensors[0]), format_node(self.nodes[0])
        yield f"'{tensor}' at {node} has {self.format_parameter()}.{others}"
        yield "Quantize again, with calibration data that is finite and gives every tensor a nonzero range."


@dataclass(kw_only=True, eq=False)
class ImpossibleScale(InvalidQuantization):
    scale: float

    def format_parameter(self) -> str:
        return f"the impossible scale {format_number(self.scale)}, expected a positive finite number"


@dataclass(kw_only=True, eq=False)
class ZeroPointOutOfRange(InvalidQuantization):
    zero_point: int
    dtype: np.dtype

    def format_parameter(self) -> str:
        return f"the zero point {self.zero_point}, outside the range of {self.dtype}"


@dataclass(kw_only=True, eq=False)
class ZeroPointCountMismatch(InvalidQuantization):
    scale_count: int
    zero_point_count: int

    def format_parameter(self) -> str:
        return f"{pluralize(self.zero_point_count, 'zero point')}, expected {self.scale_count} (one per scale)"


@dataclass(kw_only=True, eq=False)
class ScaleCountMismatch(InvalidQuantization):
    scale_count: int
    axis: int
    axis_length: int

    def format_parameter(self) -> str:
        return f"{self.scale_count} scales, expected 1 or {self.axis_length} (one per slice along axis {self.axis})"


@dataclass(kw_only=True, eq=False)
class EmptyRange(InvalidQuantization):
    minimum: float
    maximum: float

    def format_parameter(self) -> str:
        return f"the empty range from min {format_number(self.minimum)} to max {format_number(self.maximum)}"


@dataclass(kw_only=True, eq=False)
class BiasScaleMismatch(InvalidQuantization):
    def format_parameter(self) -> str:
        return "a scale that differs from input scale * weight scale"


def find_invalid_parameters(scope: Scope) -> Iterator[Finding]:
    """One finding per distinct invalid parameter, with all the tensors that have it."""
    groups: dict[str, list[tuple[InvalidQuantization, str, list[Node]]]] = defaultdict(list)
    for name, tensor in scope.graph.tensors.items():
        producers = [scope.producers[name]] if name in scope.producers else []
        if (nodes := producers + scope.consumers.get(name, [])) and (fault := _check_tensor(tensor)):
            groups[fault.format_parameter()].append((fault, name, nodes))
    for node in scope.live_nodes:
        for name, fault in _check_operands(scope, node):
            groups[fault.format_parameter()].append((fault, name, [node]))
    for group in groups.values():
        faults, names, node_lists = zip(*group)
        refs = build_refs(node for nodes in node_lists for node in nodes)
        yield replace(faults[0], tensors=list(dict.fromkeys(names)), nodes=refs)


def find_invalid_axes(scope: Scope) -> Iterator[Finding]:
    """Old converters gave a per-channel bias the axis of its weights."""
    axes = {
        name: tensor.invalid_quantization_axis
        for name, tensor in scope.graph.tensors.items()
        if tensor.invalid_quantization_axis is not None and name in scope.consumers
    }
    if axes:
        consumers = build_refs(node for name in axes for node in scope.consumers[name])
        yield InvalidQuantizationAxis(nodes=consumers, tensors=list(axes), axis=next(iter(axes.values())))


def _check_tensor(tensor: Tensor) -> InvalidQuantization | None:
    quantization = tensor.quantization
    if quantization is None or tensor.dtype is None:
        return None
    scale, zero_point = quantization.scale, quantization.zero_point
    if tensor.data is not None and not tensor.data.any() and not scale.any():
        return None
    if fault := _check_scale(scale, is_weight=tensor.data is not None, allow_negative=bool(quantization.block_size)):
        return fault
    low, high = (-np.inf, np.inf) if is_float(tensor.dtype) else get_integer_range(tensor.dtype)
    if (out_of_range := zero_point[(zero_point < low) | (zero_point > high)]).size:
        return ZeroPointOutOfRange(zero_point=out_of_range[0].item(), dtype=tensor.dtype)
    if zero_point.size not in (1, scale.size):
        return ZeroPointCountMismatch(scale_count=scale.size, zero_point_count=zero_point.size)
    return None if quantization.block_size else _check_scale_count(scale, tensor.shape, quantization.axis)


def _check_scale(scale: Array, *, is_weight: bool, allow_negative: bool) -> InvalidQuantization | None:
    """Weights are only ever multiplied by their scale, so 0 is a valid way to store a channel of zeros."""
    scale = scale.astype(float)
    allow_zero = is_weight and scale.any()
    is_valid = np.isfinite(scale) & ((scale > 0) | (allow_zero & (scale == 0)) | (allow_negative & (scale < 0)))
    return None if is_valid.all() else ImpossibleScale(scale=float(scale[~is_valid][0]))


def _check_scale_count(scale: Array, shape: Shape | None, axis: int) -> InvalidQuantization | None:
    if scale.size == 1 or shape is None:
        return None
    length = shape[axis] if -len(shape) <= axis < len(shape) else 0
    if not isinstance(length, int) or length == scale.size:
        return None
    return ScaleCountMismatch(scale_count=scale.size, axis=axis, axis_length=length)


def _check_operands(scope: Scope, node: Node) -> Iterator[tuple[str, InvalidQuantization]]:
    """Check the parameters that are operands or attributes, or that must be consistent across tensors."""
    if node.op in (op_names.QUANTIZE_LINEAR, op_names.DEQUANTIZE_LINEAR):
        yield from _check_scale_operands(scope, node)
        if fault := _check_operand_counts(scope, node):
            yield node.inputs[1], fault
    elif node.op in op_names.QLINEAR:
        yield from _check_scale_operands(scope, node)
    elif node.category is OpCategory.FAKE_QUANTIZE:
        if fault := _check_range(scope, node):
            yield node.outputs[0], fault
    elif node.op in op_names.SCALED_BIAS and _has_bias_scale_mismatch(scope, node):
        yield node.inputs[2], BiasScaleMismatch()


def _check_scale_operands(scope: Scope, node: Node) -> Iterator[tuple[str, InvalidQuantization]]:
    """In ONNX's quantized ops, every float operand after the first is the scale of the operand before it."""
    dequantizes_constant = node.op == op_names.DEQUANTIZE_LINEAR and scope.fold_operand(node, 0) is not None
    for index in range(1, len(node.inputs)):
        scale = scope.fold_operand(node, index)
        if not is_float_array(scale):
            continue
        is_weight = scope.fold_operand(node, index - 1) is not None and (dequantizes_constant or scale.size > 1)
        if fault := _check_scale(scale, is_weight=is_weight, allow_negative=dequantizes_constant):
            yield node.inputs[index], fault


def _check_operand_counts(scope: Scope, node: Node) -> InvalidQuantization | None:
    """ONNX's QuantizeLinear and DequantizeLinear take one scale and zero point, or one pair per slice."""
    scale, zero_point = scope.fold_operand(node, 1), scope.fold_operand(node, 2)
    if scale is None:
        return None
    if zero_point is not None and zero_point.size != scale.size:
        return ZeroPointCountMismatch(scale_count=scale.size, zero_point_count=zero_point.size)
    if node.attributes.get("block_size"):
        return None
    x = scope.fold_operand(node, 0)
    shape = scope.graph.get_tensor(node.inputs[0]).shape if x is None else x.shape
    return _check_scale_count(scale, shape, node.attributes.get("axis", 1))


def _check_range(scope: Scope, node: Node) -> InvalidQuantization | None:
    minimum = node.attributes.get("min", scope.fold_operand(node, 1))
    maximum = node.attributes.get("max", scope.fold_operand(node, 2))
    if minimum is None or maximum is None:
        return None
    for low, high in zip(np.ravel(minimum), np.ravel(maximum)):
        if not low <= high:
            return EmptyRange(minimum=float(low), maximum=float(high))
    return None


def _has_bias_scale_mismatch(scope: Scope, node: Node) -> bool:
    if len(node.inputs) != 3 or not node.outputs:
        return False
    x, w, bias, y = (scope.graph.get_tensor(name).quantization for name in (*node.inputs, node.outputs[0]))
    if not (x and w and bias and y and x.scale.size == y.scale.size == 1 and w.scale.size == bias.scale.size):
        return False
    is_mismatch = np.abs(x.scale.astype(float) * w.scale - bias.scale) > MAX_BIAS_SCALE_ERROR * y.scale
    return bool(is_mismatch.any() and min(x.scale.min(), w.scale.min(), y.scale.min()) > 0)
