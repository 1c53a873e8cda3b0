"""What a quantized op computes when nothing is rounded. Each format derives it from its own quantized ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refkern.ir.graph import Value
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array

# Gives the real values of a quantized operand, and their LSB, which broadcasts against them.
type Decoder = Callable[[], tuple[Array, Array]]


@dataclass(frozen=True)
class FloatEquivalent:
    """`compute` takes the op's operands, with real values for the quantized ones, and gives real results."""

    compute: Callable[[Sequence[Any]], Sequence[Value]]  # Which operands may be None depends on the op.
    inputs: Mapping[int, Quantization] = field(default_factory=dict)  # By operand position.
    outputs: Mapping[int, Quantization] = field(default_factory=dict)
    packed_inputs: Mapping[int, Decoder] = field(default_factory=dict)  # Several quantized values to a byte.


def decode_with_lsb(x: Array, quantization: Quantization) -> tuple[Array, Array]:
    """The real values of `x` in float32, and the distance between neighbouring quantized values."""
    scale, zero_point = quantization.broadcast_parameters(x.shape)
    scale = scale.astype(np.float32)
    real = (x.astype(np.float32) - zero_point.astype(np.float32)) * scale
    return np.asarray(real).reshape(x.shape), np.abs(scale).reshape(scale.shape if x.ndim else ())
