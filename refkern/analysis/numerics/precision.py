"""The reduced precisions in which GPUs and NPUs compute float32 models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from refkern.errors import RefkernError
from refkern.ir.graph import Value, is_float_array
from refkern_kernels._arrays import Array

ArithmeticName = Literal["float32", "tf32", "float16", "bfloat16"]
ARITHMETIC_NAMES: tuple[ArithmeticName, ...] = get_args(ArithmeticName)


@dataclass(frozen=True)
class ReducedPrecision:
    name: ArithmeticName
    significand_bits: int
    min_exponent: int  # Of the smallest normal number.
    largest: float
    storage_type: str | None  # TF32 exists only inside a multiplier.

    @property
    def unit(self) -> float:
        return 2.0**-self.significand_bits

    def round(self, x: Array, to_integer: np.ufunc = np.rint) -> Array:
        """`x` in this precision, as float64: by default to nearest, with ties to even. Overflow is not modelled."""
        x = x.astype(float)
        exponent = np.maximum(np.frexp(x)[1], self.min_exponent + 1) - self.significand_bits
        return np.asarray(np.ldexp(to_integer(np.ldexp(x, -exponent)), exponent))

    def is_storage_of(self, x: object) -> bool:
        """Whether `x` is a float32 array that may have been stored in this precision."""
        if not (self.storage_type and isinstance(x, np.ndarray) and x.dtype == np.float32):
            return False
        return all(np.array_equal(self.round(part), part, equal_nan=True) for part in (x.flat[:256], x))


TF32 = ReducedPrecision("tf32", 11, -126, 3.4e38, None)
FLOAT16 = ReducedPrecision("float16", 11, -14, 65504, "float16")
BFLOAT16 = ReducedPrecision("bfloat16", 8, -126, 3.39e38, "bfloat16")
REDUCED_PRECISIONS: dict[str | None, ReducedPrecision] = {p.name: p for p in (TF32, FLOAT16, BFLOAT16)}


def flush_subnormals(operands: Sequence[Value], smallest_normal: float) -> list[Value] | None:
    """The operands as a kernel reads them that treats subnormal numbers as 0. None if they contain no such number."""
    flushed, is_changed = list(operands), False
    for index, x in enumerate(operands):
        if is_float_array(x) and (is_subnormal := (x != 0) & (np.abs(x) < smallest_normal)).any():
            flushed[index], is_changed = np.where(is_subnormal, 0, x).astype(x.dtype), True
    return flushed if is_changed else None


def validate_arithmetic(arithmetic: ArithmeticName | None, float16: bool) -> None:
    if arithmetic not in (None, *ARITHMETIC_NAMES):
        raise RefkernError(f"arithmetic is {arithmetic!r}, expected one of {', '.join(ARITHMETIC_NAMES)}.")
    if float16 and arithmetic not in (None, "float16"):
        raise RefkernError(f"--float16 contradicts --arithmetic {arithmetic}. Give one of them.")
