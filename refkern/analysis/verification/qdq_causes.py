"""Known faults of an integer kernel that fuses a QDQ layer, of which only the quantized ends were captured."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch
from refkern.analysis.numerics.windows import record_windowed_call
from refkern.analysis.verification.integer_causes import build_multiplier_cause, build_padding_cause
from refkern.analysis.verification.qdq_layer import QdqLayer
from refkern.analysis.verification.wrong_output import Cause, WrongOutput, is_reproduced
from refkern.execution.integer_layer import (
    Factors,
    Indices,
    IntegerLayer,
    OutputStage,
    gather_conv_factors,
    gather_matmul_factors,
)
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array, get_integer_range, is_float, reshape_along

_TOLERANCE = 1  # In LSB.


def build_wrong_output(layer: QdqLayer, mismatch: Mismatch, dtype: np.dtype) -> WrongOutput:
    """The evidence against the layer's quantizer, in LSB. `dtype` is that of the captured tensor."""
    if is_float(dtype):
        actual, expected = np.rint(layer.to_lsb(mismatch.actual)), layer.to_lsb(mismatch.expected)
        error_bound = np.abs(layer.to_lsb(mismatch.expected + mismatch.error_bound) - expected)
        mismatch = Mismatch(mismatch.mask, expected, actual, error_bound)
    executor, operands = layer.build_executor(layer.quantizer), layer.compute_operands(layer.quantizer)
    outputs = [mismatch.actual.astype(layer.output.dtype)]
    wrong = WrongOutput(layer.policy, executor, operands, list(outputs), mismatch, layer.output.dtype)
    wrong.integer_layer = _build_integer_layer(layer)
    return wrong


def match_product_fault(layer: QdqLayer, wrong: WrongOutput) -> Cause | None:
    """The faults that need the layer's product to be run again."""
    mismatch, limits = wrong.mismatch, get_integer_range(wrong.dtype)
    for predicted, cause in _iter_predictions(layer, mismatch):
        if is_reproduced(mismatch, mismatch.actual - predicted.clip(*limits), _TOLERANCE):
            return cause
    return None


@dataclass
class _FusedLayer(IntegerLayer):
    layer: QdqLayer
    input_zero_point: int
    output_stage: OutputStage

    def gather_factors(self, indices: Indices) -> Iterator[Factors]:
        x, w, attributes = self.input, self.weights, self.executor.node.attributes
        if self.executor.node.category is OpCategory.MATMUL:
            yield gather_matmul_factors(
                x.T if attributes.get("transA") else x, w.T if attributes.get("transB") else w, indices
            )
        elif call := record_windowed_call(self.executor, [x.astype(np.float32), w.astype(np.float32)]):
            indices = (indices[0], *indices[2:], indices[1]) if call.is_channels_first else indices
            windows = call.window.view(call.input.astype(x.dtype), self.input_zero_point)
            yield from gather_conv_factors(windows, call.weights.astype(w.dtype), indices)

    def get_factor_offsets(self, channels: Array) -> tuple[int, Array | int]:
        return self.input_zero_point, 0

    def get_output_range(self, dtype: np.dtype) -> tuple[float, float]:
        limits, shape = get_integer_range(dtype), self.layer.output.shape
        low, high = (self.layer.compute_unrounded(np.full(shape, x, np.float32)).clip(*limits) for x in (-1e30, 1e30))
        return float(np.rint(low.min())), float(np.rint(high.max()))

    def get_output_stage(self, shape: tuple[int, ...]) -> OutputStage:
        return self.output_stage


def _build_integer_layer(layer: QdqLayer) -> IntegerLayer | None:
    x, w, y = layer.find_quantized_operand(0), layer.find_quantized_operand(1), layer.output_quantization
    if not (x and w and y and x[1].scale.size == y.scale.size == 1 and layer.output.ndim >= 2):
        return None
    axis = 1 if layer.product.category is OpCategory.CONVOLUTION else layer.output.ndim - 1
    if w[1].scale.size not in (1, layer.output.shape[axis]):
        return None
    multiplier = reshape_along(w[1].scale.astype(float), axis, layer.output.ndim) * x[1].scale.item() / y.scale.item()
    executor, stage = layer.build_executor(layer.product), (multiplier, int(y.zero_point.item()))
    return _FusedLayer(executor, x[0], w[0], None, axis, layer, int(x[1].zero_point.item()), stage)


def _iter_predictions(layer: QdqLayer, mismatch: Mismatch) -> Iterator[tuple[Array, Cause]]:
    """The layer's unrounded output under each fault."""
    executor, operands = layer.build_executor(layer.product), layer.compute_operands(layer.product)
    source, weights = (operand[1] if operand else None for operand in map(layer.find_quantized_operand, (0, 1)))
    if source and source.scale.size == 1 and (call := record_windowed_call(executor, operands)):
        zero_point = int(source.zero_point.item())
        padded_product = call.run_with_padding(-zero_point * float(source.scale.item()))
        yield layer.compute_unrounded(padded_product), build_padding_cause(zero_point)
    if weights and (scales := weights.scale).size > 1:
        product = np.asarray(executor(operands)[0])
        for axis in (axis for axis, size in enumerate(product.shape) if size == scales.size):
            # The channel whose multiplier is shared has no error.
            errors = np.moveaxis(np.abs(mismatch.actual - mismatch.expected), axis, 0).reshape(scales.size, -1)
            for channel in dict.fromkeys([0, scales.size - 1, int(errors.sum(axis=1).argmin())]):
                gains = reshape_along(scales[channel] / scales, axis, product.ndim)
                cause = build_multiplier_cause(f"that of channel {channel}", mismatch.mask, axis)
                yield layer.compute_unrounded(product * gains), cause
