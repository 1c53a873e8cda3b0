"""The `fused_activation_function` option, which clamps an op's output."""

import math

from refkern_kernels._arrays import Array

_RANGES = {"NONE": (-math.inf, math.inf), "RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def get_activation_range(activation: str) -> tuple[float, float]:
    if activation not in _RANGES:
        raise NotImplementedError(f"fused activation {activation}")
    return _RANGES[activation]


def apply_activation(y: Array, activation: str) -> Array:
    low, high = get_activation_range(activation)
    if activation == "NONE":
        return y
    return y.clip(low, None if high == math.inf else high) if y.dtype.kind in "iu" else y.clip(low, high)
