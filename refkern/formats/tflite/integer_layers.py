"""TFLite's integer convolutions and matrix products, as `IntegerLayer`."""

from collections.abc import Iterator, Sequence

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.execution.integer_layer import Factors, Indices, IntegerLayer, gather_conv_factors, gather_matmul_factors
from refkern.formats.tflite.fused_activation import get_activation_range
from refkern.formats.tflite.quantized import get_quantized_range
from refkern.formats.tflite.spatial import build_window
from refkern.ir.graph import Value
from refkern_kernels._arrays import Array, is_float

_OPS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL")


def get_integer_layer(executor: NodeExecutor, operands: Sequence[Value]) -> IntegerLayer | None:
    if executor.node.op not in _OPS:
        return None
    x, weights, *others = operands
    bias = others[0] if others and isinstance(others[0], np.ndarray) else None
    return _Layer(executor, np.asarray(x), np.asarray(weights), bias, channel_axis=-1)


class _Layer(IntegerLayer):
    def gather_factors(self, indices: Indices) -> Iterator[Factors]:
        op, attributes = self.executor.node.op, self.executor.node.attributes
        x, weights = self.input, self.weights.astype(np.int16) - self._get_zero_point(1)
        if op == "FULLY_CONNECTED":
            rows = x if len(indices) > 2 else x.reshape(-1, weights.shape[1])
            yield rows[indices[:-1]], weights[indices[-1]]
        elif op == "BATCH_MATMUL":
            a = x.swapaxes(-1, -2) if attributes.get("adj_x") else x
            b = weights.swapaxes(-1, -2) if attributes.get("adj_y") else weights
            yield gather_matmul_factors(a, b, indices)
        else:
            strides = [attributes.get(f"stride_{axis}", 1) for axis in "hw"]
            dilations = [attributes.get(f"dilation_{axis}_factor", 1) for axis in "hw"]
            window = build_window(x, weights.shape[1:3], attributes.get("padding", "SAME"), strides, dilations)
            filters = weights if op == "CONV_2D" else weights.swapaxes(0, 3)
            yield from gather_conv_factors(window.view(x, self._get_zero_point(0)), filters, indices)

    def get_factor_offsets(self, channels: Array) -> tuple[int, Array | int]:
        return self._get_zero_point(0), 0

    def get_output_range(self, dtype: np.dtype) -> tuple[float, float]:
        activation = self.executor.node.attributes.get("fused_activation_function", "NONE")
        return get_activation_range(activation) if is_float(dtype) else get_quantized_range(self.executor, activation)

    def _get_zero_point(self, input_index: int) -> int:
        quantization = self.executor.inputs[input_index].quantization
        return int(quantization.zero_point.flat[0]) if quantization else 0
