"""Rounding rules of ONNX's quantized ops. The standard requires ties to even, but seldom specifies a precision."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern_kernels.rounding import FLOAT32_EVEN, FLOAT64_EVEN, Rounding


@dataclass(frozen=True)
class ComputePrecision:
    """The float dtype in which a value is computed before it is rounded to an integer."""

    description: str
    dtype: type[np.floating] | None  # None for the dtype of the op's scale.

    def __str__(self) -> str:
        return self.description


IN_FLOAT32 = ComputePrecision("float32 arithmetic, then ties to even", np.float32)
IN_FLOAT64 = ComputePrecision("float64 arithmetic, then ties to even", np.float64)
IN_SCALE_TYPE = ComputePrecision("division in the scale's type, then ties to even", None)


@dataclass(frozen=True)
class Profile:
    requantize: Rounding  # For the integer accumulators of a convolution, matrix product or global pool.
    quantize: ComputePrecision  # QuantizeLinear's division.
    elementwise: ComputePrecision  # The other QLinear ops.


PROFILES = {
    "onnxruntime": Profile(FLOAT32_EVEN, IN_FLOAT32, IN_FLOAT32),
    "float64": Profile(FLOAT64_EVEN, IN_SCALE_TYPE, IN_FLOAT64),
}


def _multiply(x: Any, multiplier: Any, _: Any) -> Any:
    return x * multiplier


# Belongs to no runtime: with it, an op returns its results before rounding and saturation.
UNROUNDED = Profile(Rounding("no rounding", FLOAT64_EVEN.derive, _multiply, bits=0), IN_FLOAT64, IN_FLOAT64)
