"""Remedies that keep no op in float, as changes to the rounding points."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refkern.analysis.equivalence.values import get_real_range
from refkern.analysis.tuning.simulation import Simulator
from refkern.execution.mixed_precision import LinearLayer, MixedPrecisionTools, Rounding, RoundingPoint
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array, get_integer_range


class Remedy(enum.Enum):
    PER_CHANNEL = "per-channel"
    INT16_ACTIVATIONS = "int16-activations"
    CALIBRATION = "calibration"


def build_rounding(dtype: np.dtype, low: float, high: float, *, is_symmetric: bool) -> Rounding:
    """Min-max calibration: the type covers `low` to `high`, and represents 0 exactly."""
    first, last = get_integer_range(dtype)
    low, high = np.nan_to_num(np.array([low, high], np.float32)).astype(float)
    low, high = (-max(-low, high), max(-low, high)) if is_symmetric else (min(low, 0), max(high, 0))
    scale = (high - low) / (last - first - is_symmetric) or 1.0
    zero_point = (first + last + 1) // 2 if is_symmetric else round(first - low / scale)
    return Rounding(dtype, Quantization(np.array([scale], np.float32), np.array([zero_point])))


def calibrate_like(rounding: Rounding, low: float, high: float) -> Rounding:
    """The same type for another range, and symmetric if `rounding` is."""
    if not rounding.quantization or rounding.dtype.kind not in "iu" or rounding.quantization.scale.size > 1:
        return rounding
    is_symmetric = rounding.quantization.zero_point.item() == (sum(get_integer_range(rounding.dtype)) + 1) // 2
    return build_rounding(rounding.dtype, low, high, is_symmetric=is_symmetric)


def list_alternatives(
    simulator: Simulator, points: Sequence[RoundingPoint], layers: Iterable[LinearLayer], tools: MixedPrecisionTools
) -> Iterator[tuple[Remedy, list[RoundingPoint]]]:
    """Each remedy that applies to the model, with the points that result."""
    constants = simulator.graph.constants
    # A bias's scale follows from the others, and at 32 bits adds no error of its own.
    points = [x for x in points if x.rounding.dtype.itemsize < 4]
    axes = {layer.weights: layer.channel_axis for layer in layers if layer.weights in constants}
    per_channel = {
        point: _build_per_channel_rounding(constants[point.tensor], axes[point.tensor], point.rounding.dtype)
        for point in points
        if point.tensor in axes and _is_per_tensor_integer(point.rounding) and constants[point.tensor].ndim > 1
    }
    activations: dict[Rounding, list[RoundingPoint]] = defaultdict(list)
    for point in points:
        if point.tensor not in constants and _is_per_tensor_integer(point.rounding):
            activations[point.rounding].append(point)
    fixed = {node.outputs[0] for node in simulator.nodes if node.category in tools.fixed_range_categories}
    widened: dict[RoundingPoint, Rounding] = {}
    calibrated: dict[RoundingPoint, Rounding] = {}
    for rounding, sharing in activations.items():
        assert rounding.quantization
        if rounding.dtype.itemsize == 1:
            low, high = get_real_range(rounding.dtype, rounding.quantization)
            int16 = build_rounding(np.dtype(np.int16), low, high, is_symmetric=tools.has_symmetric_int16)
            widened |= dict.fromkeys(sharing, int16)
        if not any(point.tensor in fixed and point.consumer is None for point in sharing):
            lows, highs = zip(*(simulator.ranges.get(point.tensor, (0, 0)) for point in sharing))
            calibrated |= dict.fromkeys(sharing, calibrate_like(rounding, min(lows), max(highs)))
    for remedy, changes in zip(Remedy, (per_channel, widened, calibrated)):
        if changes:
            yield remedy, [replace(point, rounding=changes.get(point, point.rounding)) for point in points]


def _is_per_tensor_integer(rounding: Rounding) -> bool:
    return rounding.quantization is not None and rounding.quantization.scale.size == 1 and rounding.dtype.kind in "iu"


def _build_per_channel_rounding(weights: Array, axis: int, dtype: np.dtype) -> Rounding:
    signed = np.dtype(f"int{8 * dtype.itemsize}")
    magnitudes = np.abs(np.moveaxis(weights, axis, 0)).reshape(weights.shape[axis], -1).max(axis=1)
    scale = np.where(magnitudes > 0, magnitudes / get_integer_range(signed)[1], 1).astype(np.float32)
    return Rounding(signed, Quantization(scale, np.zeros(scale.shape, int), axis))
