"""The result of a quantized op before rounding: its float equivalent applied to the dequantized operands."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refkern.errors import UnsupportedError
from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.float_equivalent import FloatEquivalent
from refkern.formats.tflite.quant_spec import parse_quant_spec
from refkern.ir.graph import Tensor, Value
from refkern.ir.quantization import Quantization

_OPS_IGNORING_SCALES = ("CAST", "BITCAST", "SHAPE", "RANK")
_UNIT_QUANTIZATION = Quantization(np.ones(1, np.float32), np.zeros(1, np.int64))


def compute_unrounded(executor: NodeExecutor, operands: Sequence[Value]) -> list[Value] | None:
    """Each output in units of its scale, neither rounded nor saturated."""
    if executor.node.op == "BATCH_MATMUL" and executor.outputs[0].dtype == np.int32:
        return None  # The products of the stored integers have no scale.
    quantizations = _get_input_quantizations(executor)
    values = [q.dequantize(x) if q and isinstance(x, np.ndarray) else x for q, x in zip(quantizations, operands)]
    try:
        with np.errstate(all="ignore"):
            values = _compute_in_float(executor, values)
    except UnsupportedError:
        return None
    return [_to_quantized_units(tensor, y) for tensor, y in zip(executor.outputs, values)]


def get_float_equivalent(
    executor: NodeExecutor, operands: Sequence[Value], results: Sequence[Value]
) -> FloatEquivalent | None:
    node = executor.node
    is_quantized = any(t.quantization and t.quantization.scale.any() for t in (*executor.inputs, *executor.outputs))
    if not (is_quantized or "quant_spec" in node.attributes):
        return None
    if executor.adapter.kind == "control" or node.op in _OPS_IGNORING_SCALES:
        return None
    inputs = {index: q for index, q in enumerate(_get_input_quantizations(executor)) if q}
    outputs = {index: q for index, tensor in enumerate(executor.outputs) if (q := _get_quantization(tensor))}
    is_copy = executor.adapter.kind == "exact" or (node.op == "CONCATENATION" and executor.outputs[0].dtype != np.uint8)
    if is_copy and 0 in outputs:  # It reads its operands with its output's scale, whatever scale they declare.
        inputs = {index: outputs[0] if q.scale.size == 1 else q for index, q in inputs.items()}
    return FloatEquivalent(functools.partial(_compute_in_float, executor), inputs, outputs)


def _get_input_quantizations(executor: NodeExecutor) -> list[Quantization | None]:
    quantizations = [_get_quantization(tensor) for tensor in executor.inputs]
    if quant_spec := executor.node.attributes.get("quant_spec"):
        quantizations[1] = parse_quant_spec(quant_spec).get_weight_quantization(executor.inputs[1])
    return quantizations


def _compute_in_float(executor: NodeExecutor, values: Sequence[Value]) -> list[Value]:
    """Run the same op in float64, on dequantized `values`."""
    if executor.node.op in ("QUANTIZE", "DEQUANTIZE", "DENSIFY"):
        return list(values)
    tensors = {tensor.name: _to_float_tensor(tensor) for tensor in (*executor.inputs, *executor.outputs)}
    attributes = {name: value for name, value in executor.node.attributes.items() if name != "quant_spec"}
    context = ExecutionContext(executor.context.format, executor.profile, "float64")
    node, graph = replace(executor.node, attributes=attributes), replace(executor.graph, tensors=tensors)
    return NodeExecutor(node, graph, context)(values)


def _get_quantization(tensor: Tensor) -> Quantization | None:
    """Unquantized 8- and 16-bit integers have scale 1. Old files mark axes and sizes as unquantized by scale 0."""
    if tensor.quantization and tensor.quantization.scale.any():
        return tensor.quantization
    return _UNIT_QUANTIZATION if tensor.type_name in ("int8", "uint8", "int16") else None


def _to_float_tensor(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype=np.dtype(np.float32), quantization=None) if _get_quantization(tensor) else tensor


def _to_quantized_units(tensor: Tensor, y: Value) -> Value:
    if (quantization := _get_quantization(tensor)) is None or not isinstance(y, np.ndarray):
        return y
    scale, zero_point = quantization.broadcast_parameters(y.shape)
    return y.astype(np.float64) / scale + zero_point
