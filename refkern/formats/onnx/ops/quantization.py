"""Quantization and dequantization."""

from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.profiles import UNROUNDED
from refkern.formats.onnx.quantized import (
    broadcast_parameter,
    compute_dynamic_parameters,
    round_and_saturate,
    subtract_zero_point,
)
from refkern.formats.onnx.tensors import get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels import quantization
from refkern_kernels._arrays import Array, is_float, widen
from refkern_kernels.bounded import Bounded, slack, value_of
from refkern_kernels.float_formats import round_to_float
from refkern_kernels.packed import GGUF, decode_blocks


@register(
    "QuantizeLinear",
    kind="quantized",
    since=10,
    category=OpCategory.QUANTIZE,
    rules="quantize",
    kernel=(quantization.quantize, round_to_float),
)
@register(
    "QuantizeLinear",
    kind="quantized",
    domain="com.microsoft",
    category=OpCategory.QUANTIZE,
    rules="quantize",
    kernel=(quantization.quantize, round_to_float),
)
def quantize_linear(
    op: OpContext,
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """clamp(round(x / scale) + zero_point), with ties to even; one scale per tensor, slice or block."""
    dtype = get_dtype(output_dtype) if output_dtype else get_quantized_dtype(op, zero_point)
    compute_dtype = op.profile.quantize.dtype or scale.dtype
    if precision and op.profile is not UNROUNDED:
        compute_dtype = get_dtype(precision)
    elif x.dtype == np.int32 and scale.dtype == np.int32:
        compute_dtype = np.float64
    elif np.dtype(compute_dtype).itemsize == 1:  # A float8e8m0 scale is a power of two, so the quotient is exact.
        compute_dtype = np.float32
    divisor = op.cast(broadcast_parameter(value_of(scale), x.shape, axis, block_size), compute_dtype)
    zero = np.zeros(()) if zero_point is None else broadcast_parameter(value_of(zero_point), x.shape, axis, block_size)
    scaled = value_of(x).astype(divisor.dtype, copy=False) / divisor
    if is_float(dtype):
        return quantize_to_float(scaled, zero, dtype, saturate=bool(saturate))
    return round_and_saturate(op, scaled if scaled.itemsize > 2 else widen(scaled), zero, dtype)


def get_quantized_dtype(op: OpContext, zero_point: Array | None) -> Any:
    if isinstance(zero_point, Bounded):  # A low-precision float, widened for the error bound.
        return op.outputs[0].dtype or op.inputs[-1].dtype
    return np.dtype(np.uint8) if zero_point is None else zero_point.dtype


def quantize_to_float(scaled: Array, zero_point: Array, dtype: Any, *, saturate: bool) -> Array:
    """scaled + zero_point as a float of 8 bits or fewer. A zero point of 0 keeps the sign of -0."""
    return round_to_float(
        np.where(zero_point == 0, scaled, widen(scaled) + widen(zero_point)), dtype, saturate=saturate
    )


@register("DequantizeLinear", kind="native", since=10, category=OpCategory.DEQUANTIZE, kernel=quantization.dequantize)
@register(
    "DequantizeLinear",
    kind="native",
    domain="com.microsoft",
    category=OpCategory.DEQUANTIZE,
    kernel=quantization.dequantize,
)
def dequantize_linear(
    op: OpContext,
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    """(x - zero_point) * scale, with one scale per tensor, slice or block."""
    dtype = get_dtype(output_dtype) if output_dtype else scale.dtype if scale.dtype.itemsize > 1 else np.float32
    zero = None if zero_point is None else broadcast_parameter(zero_point, x.shape, axis, block_size)
    scale = broadcast_parameter(
        scale if scale.dtype == dtype == np.float32 else widen(scale), x.shape, axis, block_size
    )
    y = subtract_zero_point(x, zero) * scale
    if zero is not None:  # As x * scale - zero_point * scale, each product rounds at its own magnitude.
        y = slack(y, lambda: 2 * np.abs(widen(value_of(zero)) * value_of(scale)) + np.abs(value_of(y)))
    # A runtime first rounds 16-bit and wider values, or a scale of another dtype, to the dtype that it multiplies in.
    return op.cast(slack(y, lambda: y) if x.dtype.itemsize > 1 or output_dtype else y, dtype)


@register(
    "DynamicQuantizeLinear", kind="quantized", since=11, category=OpCategory.QUANTIZE, kernel=quantization.quantize
)
def dynamic_quantize_linear(op: OpContext, x: Array) -> tuple[Array, Array, Array]:
    """Quantize to uint8 over the range that x and zero span; also returns the scale and the zero point."""
    x_float = op.cast(value_of(x), np.float32)
    scale, zero_point = compute_dynamic_parameters(x_float)
    q = round_and_saturate(op, x_float / scale, np.rint(zero_point), np.uint8)
    return (
        q,
        compute_dynamic_parameters(x)[0] if isinstance(x, Bounded) else scale,
        round_and_saturate(op, zero_point, 0, np.uint8),
    )


@register("DequantizePacked", kind="exact", since=29, kernel=decode_blocks)
def dequantize_packed(op: OpContext, x: Array, *, format: str, shape: list[int], output_dtype: int = 1) -> Array:
    """Decode bytes that hold GGUF blocks of quantized values and scales."""
    blocks = decode_blocks(x, get_choice("format", format, {f"gguf:{name}": layout for name, layout in GGUF.items()}))
    if min(shape, default=-1) < 0 or shape[-1] % blocks.shape[1]:
        raise ValueError(f"shape is {shape}, expected a last dimension divisible by {blocks.shape[1]}")
    return op.cast(blocks.reshape(shape), get_dtype(output_dtype))
