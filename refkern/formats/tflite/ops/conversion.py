"""Casts, bucketing, fake quantization and the Fourier transform."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.operands import read_shape
from refkern.formats.tflite.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import conversion
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.fake_quantization import fake_quantize
from refkern_kernels.fourier import real_dft


def _is_valid_cast(op: OpContext, outputs: Sequence[Array], x: Array, **options: Any) -> bool:
    """C leaves that conversion undefined, and only LiteRT's newer kernels saturate."""
    return conversion.is_truncation(outputs[0], x, np.dtype(op.outputs[0].dtype))


@register("CAST", kind="exact", tie=_is_valid_cast, category=OpCategory.CAST, kernel=conversion.truncate)
def cast(op: OpContext, x: Array, *, in_data_type: Any = None, out_data_type: Any = None) -> Array:
    """x in the output's type. Floats become integers by dropping the fraction and saturating. Scales are ignored."""
    dtype = np.dtype(op.outputs[0].dtype)
    if "O" in (x.dtype.kind, dtype.kind):
        raise NotImplementedError("a cast of strings")
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if is_float(x.dtype) and dtype.kind not in "bc" and not is_float(dtype):
        return conversion.truncate(x, dtype)
    return op.cast(x, dtype)


@register("BITCAST", kind="exact", kernel=conversion.bitcast)
def bitcast(op: OpContext, x: Array) -> Array:
    """The same bytes read as another type. A narrower type adds a last axis, and a wider one removes it."""
    return conversion.bitcast(x.astype(op.inputs[0].dtype), np.dtype(op.outputs[0].dtype))


@register("BUCKETIZE", kind="exact", types="float32 float64 int32 int64", kernel=conversion.bucketize)
def bucketize(op: OpContext, x: Array, *, boundaries: tuple[float, ...] = ()) -> Array:
    """The number of sorted boundaries that are <= x."""
    return conversion.bucketize(x, boundaries)


@register("FAKE_QUANT", types="float32", category=OpCategory.FAKE_QUANTIZE, kernel=fake_quantize)
def fake_quant(op: OpContext, x: Array, *, min: float = 0.0, max: float = 0.0, num_bits: int = 0) -> Array:
    """x rounded to the nearest of 2^num_bits levels from min to max, which are shifted so that 0 is one of them."""
    if not (min < max and 1 <= num_bits <= 16):
        raise ValueError(f"expected min < max and 1 <= num_bits <= 16, got min={min}, max={max}, num_bits={num_bits}")
    return fake_quantize(x, min, max, levels=2**num_bits)


@register("RFFT2D", types="float32", kernel=real_dft)
def rfft2d(op: OpContext, x: Array, fft_length: Array) -> Array:
    """The Fourier transform over the last two axes, cropped or padded to fft_length, without the redundant half."""
    height, width = read_shape(fft_length)
    return real_dft(x, (height, width))
