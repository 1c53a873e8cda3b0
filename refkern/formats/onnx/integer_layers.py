"""ONNX's integer convolutions and matrix products, as `IntegerLayer`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refkern.execution.executor import NodeExecutor
from refkern.execution.integer_layer import (
    Factors,
    Indices,
    IntegerLayer,
    OutputStage,
    gather_conv_factors,
    gather_matmul_factors,
)
from refkern.formats.onnx.spatial import build_window
from refkern.ir.graph import Value
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array, get_integer_range, is_float, reshape_along, to_channels_last

_INTEGER_OPERANDS = ("x", "w", "x_zero_point", "w_zero_point")
_QLINEAR_OPERANDS = ("x", "x_scale", "x_zero_point", "w", "w_scale", "w_zero_point", "y_scale", "y_zero_point", "bias")
_OPERAND_NAMES = {
    "MatMulInteger": _INTEGER_OPERANDS,
    "ConvInteger": _INTEGER_OPERANDS,
    "QLinearMatMul": _QLINEAR_OPERANDS,
    "QLinearConv": _QLINEAR_OPERANDS,
}


def get_integer_layer(executor: NodeExecutor, operands: Sequence[Value]) -> IntegerLayer | None:
    if not (names := _OPERAND_NAMES.get(executor.node.op)):
        return None
    arrays = {name: x for name, x in zip(names, operands) if isinstance(x, np.ndarray)}
    channel_axis = -1 if executor.node.attributes.get("channels_last") else 1
    return _Layer(executor, arrays["x"], arrays["w"], arrays.get("bias"), channel_axis, arrays)


def build_saturation_model() -> tuple[bytes, dict[str, Array], dict[str, Array]]:
    """A model in which every pair of products overflows 16 bits, with its inputs and expected outputs."""
    from refkern.formats.onnx.builder import Constant, build_op_model  # Imports the onnx package.

    x, weights = np.full((4, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    model, feed = build_op_model("MatMulInteger", [x, Constant(weights)])
    return model.SerializeToString(), feed, {"y0": np.full((4, 16), 16 * 255 * 127)}


@dataclass
class _Layer(IntegerLayer):
    operands: dict[str, Array]

    def gather_factors(self, indices: Indices) -> Iterator[Factors]:
        node, x = self.executor.node, self.input
        if node.category is OpCategory.MATMUL:
            yield gather_matmul_factors(x, self.weights, indices)
            return
        if self.channel_axis == 1:
            x, indices = to_channels_last(x), (indices[0], *indices[2:], indices[1])
        geometry = (node.attributes.get(name) for name in ("pads", "strides", "dilations"))
        window = build_window(
            x.shape[1:-1], self.weights.shape[2:], node.attributes.get("auto_pad", "NOTSET"), *geometry
        )
        yield from gather_conv_factors(
            window.view(x, self._get_input_zero_point()), to_channels_last(self.weights), indices
        )

    def get_factor_offsets(self, channels: Array) -> tuple[int, Array | int]:
        zero_points = np.broadcast_to(self.operands["w_zero_point"].ravel(), len(self.weights))
        return self._get_input_zero_point(), zero_points[channels, None]

    def get_output_range(self, dtype: np.dtype) -> tuple[float, float]:
        return (-np.inf, np.inf) if is_float(dtype) else get_integer_range(dtype)

    def get_output_stage(self, shape: tuple[int, ...]) -> OutputStage:
        if "y_scale" not in self.operands:
            return 1, 0
        x_scale, w_scale, y_scale = (self.operands[name].astype(float) for name in ("x_scale", "w_scale", "y_scale"))
        if self.executor.node.category is OpCategory.MATMUL:
            x_scale = x_scale[:, None] if x_scale.ndim == 1 else x_scale
        elif self.channel_axis == 1:
            w_scale = reshape_along(w_scale, 1, self.input.ndim)
        return x_scale * w_scale / y_scale, self.operands.get("y_zero_point", 0)

    def _get_input_zero_point(self) -> int:
        return int(self.operands["x_zero_point"].item()) if "x_zero_point" in self.operands else 0
