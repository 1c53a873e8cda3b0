"""Support for quantized adapters: a node's encodings, saturation, and lookup tables for elementwise kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.fused_activation import get_activation_range
from refkern.formats.tflite.profiles import get_rule
from refkern.ir.graph import Tensor
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend.jit import clamp
from refkern_kernels._overflow import is_monitoring
from refkern_kernels.quantization import Encoding
from refkern_kernels.quantized_arithmetic import quantize_by_division, quantize_to_even_code
from refkern_kernels.quantized_tables import every_code, look_up
from refkern_kernels.rounding import Lanes

Kernel = Callable[..., Array]

_MIN_INT16_TABLE_ELEMENTS = 4096  # A smaller input does not amortize a table of 65,536 entries.


def get_scale_and_zero_point(tensor: Tensor) -> tuple[Any, int]:
    """The float32 scale and the zero point of a tensor with per-tensor quantization."""
    quantization = tensor.quantization
    if quantization is None or quantization.scale.size != 1:
        raise NotImplementedError(
            f"tensor '{tensor.name}' with {quantization.scale.size if quantization else 'no'} scales here"
        )
    if quantization.block_size:
        raise NotImplementedError(f"tensor '{tensor.name}' with blockwise quantization here")
    if not 0 < quantization.scale[0] < math.inf:
        raise ValueError(
            f"tensor '{tensor.name}' has the impossible scale {quantization.scale[0]}, expected a finite number > 0"
        )
    return quantization.scale[0], int(quantization.zero_point[0])


def get_encoding(tensor: Tensor) -> Encoding:
    return Encoding(*get_scale_and_zero_point(tensor), np.dtype(tensor.dtype))


def get_encodings(op: OpContext, input_count: int = 1) -> tuple[Encoding, ...]:
    """The encodings of the first `input_count` inputs, followed by that of the output."""
    return tuple(map(get_encoding, (*op.inputs[:input_count], op.outputs[0])))


def find_power_of_two(scale: float) -> int | None:
    """The exponent n, if `scale` equals 2^n within LiteRT's tolerance."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def get_quantized_range(op: OpContext, activation: str) -> tuple[int, int]:
    """The minimum and maximum quantized output value under a fused activation."""
    dtype_range = get_integer_range(op.outputs[0].dtype)
    if activation == "NONE":
        return dtype_range
    limits, target = np.array(get_activation_range(activation)), get_encoding(op.outputs[0])
    values = quantize_by_division(limits, target).clip(*dtype_range)
    if (values != quantize_to_even_code(limits, target).clip(*dtype_range)).any():  # Only then does the profile matter.
        values = get_rule(op, "activation_limits")(limits, target).clip(*dtype_range)
    return int(values[0]), int(values[1])


def saturate(op: OpContext, values: Array, activation: str = "NONE") -> Array:
    """Clamp integers to the range of the output dtype and of a fused activation, and cast them to that dtype."""
    if activation == "NONE" and values.dtype == op.outputs[0].dtype:
        return values
    low, high = get_quantized_range(op, activation)
    return clamp(values, low, high).astype(op.outputs[0].dtype)


def dequantize_blocks(op: OpContext, quantization: Quantization, x: Array) -> Array:
    """Dequantize by `block_shape` in float32, so that a fractional zero point causes a rounding of its own."""
    scale, zero_point = quantization.broadcast_parameters(x.shape)
    return op.cast((op.cast(x, np.float32) - zero_point.astype(np.float32)) * scale, op.get_result_dtype(0, []))


def apply_elementwise(
    op: OpContext, kernel: Kernel | Lanes, *operands: Array, activation: str = "NONE", variant: str = ""
) -> Array:
    """The saturated `kernel(*operands, *encodings)`, for 1 or 2 quantized operands.

    Where a lookup table is faster, the kernel is tabulated once per node. If the choice of kernel depends on the
    operands' shapes, `variant` must name that choice.
    """
    if not isinstance(kernel, Lanes):
        return _apply_kernel(op, kernel, operands, activation, f"{variant}_table")
    loop_length = _compute_inner_loop_length(*(x.shape for x in operands))
    vector_length = kernel.split(loop_length)
    if vector_length == 0:
        return _apply_kernel(op, kernel.tail, operands, activation, f"{variant}_tail_table")
    vector = _apply_kernel(op, kernel.vector, operands, activation, f"{variant}_vector_table")
    if vector_length == loop_length:
        return vector
    tail = _apply_kernel(op, kernel.tail, operands, activation, f"{variant}_tail_table")
    is_vectorized = np.arange(loop_length) < vector_length
    return np.where(is_vectorized, vector.reshape(-1, loop_length), tail.reshape(-1, loop_length)).reshape(tail.shape)


def _apply_kernel(
    op: OpContext, kernel: Kernel, operands: tuple[Array, ...], activation: str, table_name: str
) -> Array:
    def compute(*values: Array) -> Array:
        return saturate(op, kernel(*values, *get_encodings(op, len(values))), activation)

    def build_table() -> Array:
        return compute(*np.ix_(*(every_code(x.dtype) for x in operands)))

    if _prefers_table(operands):
        return look_up(op.memoize(table_name, build_table), *operands)
    return compute(*operands)


def _prefers_table(operands: tuple[Array, ...]) -> bool:
    x, *others = operands
    if all(operand.itemsize == 1 for operand in operands):
        return True
    # While overflows are monitored, a table would report those of all 16-bit values instead of those in x.
    return not others and x.itemsize == 2 and x.size >= _MIN_INT16_TABLE_ELEMENTS and not is_monitoring()


def _compute_inner_loop_length(*shapes: tuple[int, ...]) -> int:
    """The output count of a runtime's inner loop, which merges trailing axes that have the same broadcast pattern."""
    length, pattern = 1, None
    for axis, size in enumerate(reversed(np.broadcast_shapes(*shapes)), 1):
        if size <= 1:
            continue
        is_broadcast = [len(shape) < axis or shape[-axis] == 1 for shape in shapes]
        if pattern not in (None, is_broadcast):
            break
        length, pattern = length * size, is_broadcast
    return length


def map_lanes(rule: Any, bind: Callable[[Any], Kernel]) -> Kernel | Lanes:
    """`bind(rule)`. For a rule that depends on the SIMD lane, `bind` is applied to its vector and tail rules."""
    return Lanes(rule.width, bind(rule.vector), bind(rule.tail)) if isinstance(rule, Lanes) else bind(rule)
