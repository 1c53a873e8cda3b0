"""Verify a QDQ layer as the integer op that it stands for, when only its quantized ends were captured.

The layer rounds once, so it has the error bound of one op. Propagated error would allow it 3 LSB.
"""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch, VerificationResult, compare_arrays
from refkern.analysis.numerics.quantized import DOUBLE_ROUNDING_ERROR
from refkern.analysis.numerics.systematic_error import has_systematic_error
from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.errors import RefkernError
from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Graph, Node, Value, is_float_array
from refkern.ir.quantization import Quantization
from refkern.ir.traits import CLAMPING, LINEAR, OpCategory
from refkern.ir.traversal import find_ancestors
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels.bounded import Bounded

_NEAR_TIE = 1e-4  # In LSB. Multiplying by the reciprocal of a scale may round such a value the other way.
_MAX_SLACK = 0.25  # In LSB, for a rounded bias and float32 sums. With more, the layer does not round just once.
_OPERAND_CATEGORIES = {OpCategory.QUANTIZE, OpCategory.DEQUANTIZE, OpCategory.CONSTANT}


@dataclass
class QdqLayer:
    """Dequantized operands, one product, any clamps, and a quantization, which may be dequantized again."""

    policy: TolerancePolicy
    graph: Graph
    values: Mapping[str, Value]  # The tensors that are known without computing them.
    product: Node
    quantizer: Node
    nodes: list[Node]  # Those before the quantizer.
    _cache: dict[Node, list[Value]] = field(default_factory=dict)

    def build_executor(self, node: Node) -> NodeExecutor:
        return NodeExecutor(node, self.graph, self.policy.create_context())

    def compute_operands(self, node: Node, product: Array | None = None) -> list[Any]:
        """The operands of a node of the layer, with `product` in place of the product's result."""

        producers = {name: other for other in self.nodes for name in other.outputs}

        def compute(name: str) -> Any:
            if product is not None and name == self.product.outputs[0]:
                return product
            if not (producer := producers.get(name)):
                return self.values[name]
            if producer.category in CLAMPING:  # Its result depends on `product`.
                return self.build_executor(producer)(list(map(compute, producer.inputs)))[0]
            if producer not in self._cache:
                self._cache[producer] = self.build_executor(producer)(list(map(compute, producer.inputs)))
            return self._cache[producer][0]

        return list(map(compute, node.inputs))

    def compute_unrounded(self, product: Array | None = None, quantizer: Node | None = None) -> Array:
        """In LSB, and not clamped to the dtype's range."""
        node = quantizer or self.quantizer
        outputs = self.policy.format.compute_unrounded(self.build_executor(node), self.compute_operands(node, product))
        return np.asarray(outputs[0] if outputs else np.nan)

    @functools.cached_property
    def output(self) -> Array:
        """The quantizer's result in the reference."""
        return np.asarray(self.build_executor(self.quantizer)(self.compute_operands(self.quantizer))[0])

    @functools.cached_property
    def output_quantization(self) -> Quantization | None:
        executor, operands = self.build_executor(self.quantizer), self.compute_operands(self.quantizer)
        equivalent = self.policy.format.get_float_equivalent(executor, operands, [self.output])
        return equivalent.outputs.get(0) if equivalent else None

    def find_quantized_operand(self, index: int) -> tuple[Array, Quantization] | None:
        """The product's operand before it is dequantized."""
        node = self.graph.producers.get(self.product.inputs[index])
        if not node or node.category is not OpCategory.DEQUANTIZE:
            return None
        # Only its result may have been captured, so the integers are derived from that.
        x, parameters = self.compute_operands(self.product)[index], list(map(self.values.get, node.inputs[1:]))
        source = self.compute_operands(node)[0] if node in self.nodes else self.values.get(node.inputs[0])
        typed = next((y for y in (source, *parameters[1:]) if isinstance(y, np.ndarray)), None)
        if typed is None or any(y is None for y in parameters[:1]):
            return None
        operands = [np.zeros(x.shape, typed.dtype), *parameters]
        equivalent = self.policy.format.get_float_equivalent(self.build_executor(node), operands, [])
        if not equivalent or not (quantization := equivalent.inputs.get(0)):
            return None
        scale, zero_point = quantization.broadcast_parameters(x.shape)
        return np.rint(x / scale + zero_point).astype(typed.dtype), quantization

    def to_lsb(self, y: Array) -> Array:
        """Undo the dequantization of the layer's output."""
        assert self.output_quantization
        scale, zero_point = self.output_quantization.broadcast_parameters(y.shape)
        return np.asarray(y.astype(float) / scale + zero_point)


def find_qdq_layer(policy: TolerancePolicy, graph: Graph, values: Mapping[str, Value], name: str) -> QdqLayer | None:
    """The layer that computes the tensor `name` from `values`, if nothing else lies between them."""
    producers = graph.producers
    quantizer = last = producers[name]
    if last.category is OpCategory.DEQUANTIZE and last.inputs[0] in producers and last.inputs[0] not in values:
        quantizer = producers[last.inputs[0]]
    if quantizer.category is not OpCategory.QUANTIZE:
        return None
    nodes = find_ancestors(graph, quantizer.inputs, stop_at=values)
    others = [node for node in nodes if node.category not in _OPERAND_CATEGORIES | CLAMPING]
    if len(others) != 1 or (product := others[0]).category not in LINEAR:
        return None
    after_product = set(nodes) - set(find_ancestors(graph, product.outputs, stop_at=values))
    if any(node.category is OpCategory.QUANTIZE for node in after_product):
        return None
    produced = {output for node in nodes for output in node.outputs}
    if not all(x in values or x in produced for node in (*nodes, quantizer) for x in node.inputs):
        return None
    layer = QdqLayer(policy, graph, values, product, quantizer, nodes)
    if last is not quantizer and not _has_equal_parameters(layer, last):
        return None
    return layer


def verify_qdq_layer(
    policy: TolerancePolicy, graph: Graph, values: Mapping[str, Value], name: str
) -> VerificationResult | None:
    """The verdict on `values[name]`. None unless it is the output of a layer with one 8-bit rounding."""
    with contextlib.suppress(RefkernError):
        layer, actual = find_qdq_layer(policy, graph, values, name), values[name]
        if layer and isinstance(actual, np.ndarray) and (slack := _compute_slack(layer)) is not None:
            return _verify_output(layer, actual, slack) if actual.shape == layer.output.shape else None
    return None


def _has_equal_parameters(layer: QdqLayer, dequantizer: Node) -> bool:
    """Whether `dequantizer` has the scale and zero point of the layer's quantizer."""
    if not layer.output_quantization or not all(name in layer.values for name in dequantizer.inputs[1:]):
        return False
    operands = [layer.output, *(layer.values[name] for name in dequantizer.inputs[1:])]
    y = np.asarray(layer.build_executor(dequantizer)(operands)[0])
    return y.dtype == np.float32 and np.allclose(layer.to_lsb(y), layer.output, 0, 1e-3)


def _compute_slack(layer: QdqLayer) -> Array | None:
    """The error that a fused or unfused kernel may have before it rounds its result, in LSB."""
    x, w, y = layer.find_quantized_operand(0), layer.find_quantized_operand(1), layer.output_quantization
    if not (x and w and y) or layer.output.dtype not in (np.int8, np.uint8):
        return None
    for node in (node for node in layer.nodes if node.category is OpCategory.QUANTIZE):
        if not np.all(np.abs(layer.compute_unrounded(quantizer=node) % 1 - 0.5) > _NEAR_TIE):
            return None
    executor, operands = layer.build_executor(layer.product), layer.compute_operands(layer.product)
    bound = layer.policy.compute_bounds(executor, operands, [], fused=True)[0]
    if not isinstance(bound, Bounded):
        return None
    accumulator_lsb = float(np.abs(x[1].scale).max()) * float(np.abs(w[1].scale).max())  # The bias is rounded to it.
    slack = (bound.error + accumulator_lsb / 2) / np.abs(y.scale).min() + 0.01
    return np.asarray(slack) if slack.max(initial=0) <= _MAX_SLACK else None


def _verify_output(layer: QdqLayer, actual: Array, slack: Array) -> VerificationResult | None:
    rounded, limits, is_dequantized = layer.output, get_integer_range(layer.output.dtype), is_float_array(actual)
    expected, quantized = layer.compute_unrounded().clip(*limits), layer.to_lsb(actual) if is_dequantized else actual
    if not np.isfinite(quantized).all():
        return None
    result = compare_arrays(rounded, expected, DOUBLE_ROUNDING_ERROR + slack, quantized)
    integers = np.rint(quantized).clip(*limits).astype(rounded.dtype)
    if not result.is_wrong and has_systematic_error(expected, [rounded], integers):
        mismatch = Mismatch(integers != rounded, expected, integers.astype(float), np.full(rounded.shape, 0.5))
        result = VerificationResult("wrong", "", 1.0, mismatch)
    if result.mismatch and is_dequantized:
        assert layer.output_quantization
        scale, zero_point = layer.output_quantization.broadcast_parameters(actual.shape)
        result.mismatch = Mismatch(
            result.mismatch.mask,
            (expected - zero_point) * scale,
            actual.astype(float),
            result.mismatch.error_bound * scale,
        )
    return replace(result, reason="one rounding, as in a fused QDQ layer") if result.verdict == "rounding" else result
