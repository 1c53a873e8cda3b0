"""Conversions: between element types, and fake quantization."""

from collections.abc import Sequence

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import conversion
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.bounded import value_of
from refkern_kernels.fake_quantization import fake_quantize


def _is_valid_cast(op: OpContext, outputs: Sequence[Array], x: Array, *, DstT: np.dtype, **_: object) -> bool:
    return conversion.is_truncation(outputs[0], x, DstT)


@register("Cast", kind="exact", tie=_is_valid_cast, category=OpCategory.CAST)
def cast(op: OpContext, x: Array, *, DstT: np.dtype | None, Truncate: bool = False) -> Array:
    """x in another type. Floats round to nearest; integers drop the fraction and keep the low bits."""
    if DstT is None or (Truncate and is_float(x.dtype) and is_float(DstT) and DstT.itemsize < x.itemsize):
        raise NotImplementedError("a cast with Truncate to a narrower float, or to a non-numeric DstT,")
    return op.cast(x.real if x.dtype.kind == "c" and DstT.kind != "c" else x, DstT)


@register("Bitcast", kind="exact", kernel=conversion.bitcast)
def bitcast(op: OpContext, x: Array, *, type: np.dtype) -> Array:
    """The same bytes as another type. A last axis is added for a narrower type, and removed for a wider one."""
    if op.context.precision != "declared" and is_float(x.dtype):
        raise NotImplementedError(f"reading the bits of a float at precision {op.context.precision}")
    return conversion.bitcast(x, type)


@register(
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsPerChannel",
    category=OpCategory.FAKE_QUANTIZE,
    kernel=fake_quantize,
)
def fake_quant(
    op: OpContext, x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    """x rounded to the nearest of 2^num_bits levels from low to high, which are shifted so that 0 is one of them."""
    if not 2 <= num_bits <= 16:
        raise ValueError(f"num_bits is {num_bits}, expected 2 to 16")
    if not np.any(low) and not np.any(high):  # The range has not been trained yet.
        return np.zeros_like(x)
    return fake_quantize(x, value_of(low), value_of(high), levels=2**num_bits - narrow_range)


@register("FakeQuantWithMinMaxArgs", category=OpCategory.FAKE_QUANTIZE, kernel=fake_quantize)
def fake_quant_args(
    op: OpContext, x: Array, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    """x rounded to the nearest of 2^num_bits levels from min to max, which are shifted so that 0 is one of them."""
    return fake_quant(op, x, np.array(min), np.array(max), num_bits=num_bits, narrow_range=narrow_range)
