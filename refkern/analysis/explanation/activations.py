"""The range to which a node's fused activation clamps its output."""

import math
from dataclasses import replace

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.ir.graph import Tensor
from refkern_kernels._arrays import get_integer_range
from refkern_kernels.quantization import Encoding
from refkern_kernels.quantized_arithmetic import quantize_by_division

UNLIMITED = (-math.inf, math.inf)

_ATTRIBUTE = "fused_activation_function"
_RANGES = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def get_activation_range(executor: NodeExecutor) -> tuple[float, float]:
    return _RANGES.get(executor.node.attributes.get(_ATTRIBUTE, ""), UNLIMITED)


def get_quantized_range(executor: NodeExecutor, dtype: np.dtype) -> tuple[int, int]:
    """The minimum and maximum quantized output value."""
    if (target := get_encoding(executor.outputs[0])) is None:
        return get_integer_range(dtype)
    low, high = quantize_by_division(np.array(get_activation_range(executor)), target).clip(*get_integer_range(dtype))
    return int(low), int(high)


def remove_activation(executor: NodeExecutor) -> NodeExecutor:
    attributes = {name: value for name, value in executor.node.attributes.items() if name != _ATTRIBUTE}
    return NodeExecutor(replace(executor.node, attributes=attributes), executor.graph, executor.context)


def get_encoding(tensor: Tensor) -> Encoding | None:
    """None unless the tensor has per-tensor quantization."""
    quantization = tensor.quantization
    if quantization is None or quantization.scale.size != 1 or not quantization.scale[0] > 0:
        return None
    return Encoding(quantization.scale[0], int(quantization.zero_point[0]), np.dtype(tensor.dtype))
