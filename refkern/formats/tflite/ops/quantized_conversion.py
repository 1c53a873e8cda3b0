"""Ops that quantize, requantize or dequantize."""

from functools import partial

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.formats.tflite.profiles import Rule, get_rule
from refkern.formats.tflite.quantized import (
    Kernel,
    apply_elementwise,
    dequantize_blocks,
    get_encoding,
    get_encodings,
    map_lanes,
    saturate,
)
from refkern.ir.traits import OpCategory
from refkern_kernels import quantization, quantized_arithmetic
from refkern_kernels._arrays import Array
from refkern_kernels.bounded import value_of
from refkern_kernels.rounding import round_half_away


@register(
    "QUANTIZE",
    kind="quantized",
    types="float16 float32",
    category=OpCategory.QUANTIZE,
    kernel=quantization.quantize,
    rules="quantize quantize_float16_to_int8",
)
def quantize(op: OpContext, x: Array) -> Array:
    """round(x / scale) + zero_point, saturated. NaN becomes the zero point."""
    output = op.outputs[0]
    if output.quantization and output.quantization.block_shape:
        raise NotImplementedError("an output with block_shape")
    if output.quantization and output.quantization.scale.size > 1:
        parameters, dtype = output.quantization.broadcast_parameters(x.shape), np.dtype(output.dtype)
        return quantization.quantize(_to_float32(x), *parameters, dtype=dtype, to_whole=round_half_away)
    target = get_encoding(output)
    rule_name = (
        "quantize_float16_to_int8" if (op.inputs[0].dtype, target.dtype) == (np.float16, np.int8) else "quantize"
    )
    quantizer = op.memoize(
        "quantizer", lambda: map_lanes(get_rule(op, rule_name), partial(_build_quantizer, target=target))
    )
    return quantizer(_to_float32(x).ravel()).reshape(x.shape)


def _build_quantizer(rule: Rule, target: quantization.Encoding) -> Kernel:
    return partial(quantized_arithmetic.saturating(rule.kernel), target=target)


def _to_float32(x: Array) -> Array:
    return value_of(x).astype(np.float32, copy=False)


@register(
    "QUANTIZE",
    kind="quantized",
    types=f"{QUANTIZED} qint32",
    category=OpCategory.QUANTIZE,
    kernel=quantized_arithmetic.rescale,
    rules="requantize rescale",
)
def requantize(op: OpContext, x: Array) -> Array:
    """x converted to the output's scale, zero point and dtype."""

    rule_name = "requantize" if x.itemsize == np.dtype(op.outputs[0].dtype).itemsize == 1 else "rescale"
    kernel = map_lanes(
        get_rule(op, rule_name), lambda rounding: partial(quantized_arithmetic.rescale, rounding=rounding)
    )
    return apply_elementwise(op, kernel, x)


@register(
    "DEQUANTIZE",
    kind="quantized",
    types=f"{QUANTIZED} qint32",
    category=OpCategory.DEQUANTIZE,
    kernel=quantization.dequantize,
    rules="dequantize",
)
def dequantize(op: OpContext, x: Array) -> Array:
    """scale * (x - zero_point)."""
    parameters = op.inputs[0].quantization
    assert parameters
    if parameters.block_shape:
        return dequantize_blocks(op, parameters, x)
    dtype = op.get_result_dtype(0, [])
    if parameters.scale.size > 1 or parameters.block_size or x.itemsize > 2 or op.context.precision == "float64":
        return op.cast(parameters.dequantize(x), dtype)
    kernel, source = get_rule(op, "dequantize"), get_encoding(op.inputs[0])
    return op.cast(kernel(source, x.ravel()).reshape(x.shape), dtype)


@register(
    "DEQUANTIZE", kind="exact", types="float16 bfloat16 float8_e4m3fn float8_e5m2", category=OpCategory.DEQUANTIZE
)
def widen(op: OpContext, x: Array) -> Array:
    """Low-precision floats cast to float32."""
    return op.cast(x, np.float32)


@register(
    "CONCATENATION",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.CONCATENATE,
    kernel=(np.concatenate, quantized_arithmetic.rescale_in_float32),
)
def concatenation(op: OpContext, *parts: Array, axis: int = 0, fused_activation_function: str = "NONE") -> Array:
    """Tensors joined along an axis. uint8 values are rescaled to the output, and other types are copied unchanged."""
    if fused_activation_function != "NONE":
        raise NotImplementedError(f"fused activation {fused_activation_function}")
    *sources, target = get_encodings(op, len(parts))

    def rescale_part(x: Array, source: quantization.Encoding) -> Array:
        return x if source == target else saturate(op, quantized_arithmetic.rescale_in_float32(x, source, target))

    rescaled = list(map(rescale_part, parts, sources)) if target.dtype == np.uint8 else parts
    return np.concatenate(rescaled, axis, dtype=target.dtype, casting="no")
