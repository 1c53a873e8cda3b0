"""Conversions between element types."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import require_array
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.tensors import get_bit_width, get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.conversion import is_truncation
from refkern_kernels.float_formats import round_to_float, round_to_power_of_two


def _is_equal_where_defined(
    op: NodeExecutor, outputs: Sequence[Array], x: Array, *like: Array, **attributes: Any
) -> bool:
    """The standard specifies neither how numbers are formatted, nor the result for an out-of-range float."""
    expected, actual = require_array(op([x, *like])[0]), outputs[0]
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not is_float(x.dtype):
        return False
    if expected.dtype == object:  # ONNX Runtime prints eight digits.
        precision = max(1e-7, float(ml_dtypes.finfo(x.dtype).eps))
        return np.allclose(actual.astype(np.float64), x.astype(np.float64), rtol=precision, atol=0, equal_nan=True)
    if "int" in expected.dtype.name:
        return is_truncation(actual, x, expected.dtype)
    # A runtime may round a double to float32 before rounding it to a narrower float.
    double_rounded = require_array(op([x.astype(np.float32), *like])[0])
    return np.array_equal(double_rounded.astype(float), actual.astype(float), equal_nan=True)


@register(
    "Cast", kind="exact", tie=_is_equal_where_defined, category=OpCategory.CAST, kernel=(np.astype, round_to_float)
)
def cast(op: OpContext, x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """x in another type. Floats round to nearest; integers drop the fraction and keep the low bits."""
    return _convert(op, x, op.context.get_storage_dtype(get_dtype(to)), saturate, round_mode)


@register(
    "CastLike",
    kind="exact",
    since=15,
    tie=_is_equal_where_defined,
    category=OpCategory.CAST,
    kernel=(np.astype, round_to_float),
)
def cast_like(op: OpContext, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    """x in the type of the second input, converted as by Cast."""
    return _convert(op, x, like.dtype, saturate, round_mode)


@register("BitCast", kind="exact", since=26)
def bit_cast(op: OpContext, x: Array, *, to: int) -> Array:
    """The same bits, read as another type of the same width."""
    if op.context.precision != "declared" and is_float(x.dtype) and x.itemsize > 1:
        raise NotImplementedError(f"reading the bits of a float at precision {op.context.precision}")
    if get_bit_width(x.dtype) != get_bit_width(dtype := get_dtype(to)):
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return x.view(dtype)


def _convert(op: OpContext, x: Array, dtype: np.dtype, saturate: int, round_mode: str) -> Array:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c" or dtype.kind == "c":
        raise NotImplementedError("casting complex numbers")
    if not _is_numpy_dtype(x.dtype):  # Every ml_dtypes value is exact in float32 or int8.
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if dtype.kind == "O":
        return _format_numbers(x)
    if x.dtype.kind == "O":
        x = _parse_numbers(x, dtype)
    if _is_numpy_dtype(dtype) or not is_float(dtype):
        return x.astype(dtype)
    if dtype == ml_dtypes.float8_e8m0fnu:
        if round_mode not in ("up", "down", "nearest"):
            raise NotImplementedError(f"round_mode {round_mode}")
        return round_to_power_of_two(x, mode=round_mode, saturate=bool(saturate))
    if dtype.name.endswith("fnuz") and op.node.version < 24:  # Infinity did not saturate in these formats then.
        x = np.where(np.isinf(x), np.nan, x)
    return round_to_float(x, dtype, saturate=bool(saturate) and dtype.itemsize == 1)


def _is_numpy_dtype(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def _format_numbers(x: Array) -> Array:
    if not is_float(x.dtype):
        return (x.astype(np.uint8) if x.dtype == bool else x).astype(str).astype(object)
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    strings = (np.format_float_positional(value, trim="-") for value in x.flat)
    return np.array([special.get(text, text) for text in strings], object).reshape(x.shape)


def _parse_numbers(x: Array, dtype: np.dtype) -> Array:
    if is_float(dtype) or dtype.kind == "b":
        return x.astype(np.float64)
    # Integers bypass float64, which cannot represent all of them.
    numbers = (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text)) for text in x.flat)
    return np.array([number % 2**64 for number in numbers], np.uint64).reshape(x.shape)
