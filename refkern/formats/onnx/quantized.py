"""Shared by ONNX's quantized ops. Scales and zero points are operands here, not properties of tensors."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.profiles import UNROUNDED
from refkern_kernels import products, quantization
from refkern_kernels._arrays import Array, get_integer_range, is_float, reshape_along, widen
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels._overflow import check_register
from refkern_kernels.bounded import value_of
from refkern_kernels.output_stage import Requantize


def subtract_zero_point(q: Array, zero_point: Array | None) -> Array:
    """q - zero_point, for integers and for low-precision floats. An omitted zero point is 0."""
    if is_float(q.dtype):
        return widen(q) if zero_point is None else widen(q) - value_of(widen(zero_point))
    return quantization.centre(q, 0 if zero_point is None else zero_point)


def to_scalar(parameter: Array | None) -> Any:
    """A per-tensor scale or zero point, as a scalar. An omitted zero point is 0."""
    if parameter is not None and parameter.size != 1:
        raise ValueError(f"expected one scale or zero point for the tensor, got {parameter.size}")
    return np.int32(0) if parameter is None else parameter.reshape(())


def broadcast_parameter(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """Per-tensor, per-axis or blockwise scales or zero points, shaped to broadcast against `shape`."""
    if parameter.size == 1 and not block_size:
        return parameter.reshape(())
    axis = np.lib.array_utils.normalize_axis_index(axis, len(shape))
    if not block_size and parameter.shape == (shape[axis],):
        return reshape_along(parameter, axis, len(shape))
    if block_size > 0 and parameter.shape == (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]):
        return parameter.take(np.arange(shape[axis]) // block_size, axis)
    blocks = f" in blocks of {block_size}" if block_size else ""
    raise ValueError(f"scales of shape {parameter.shape} do not match axis {axis} of shape {shape}{blocks}")


def to_row_parameter(parameter: Array) -> Array:
    """Scales or zero points of the left matrix of a product. A vector has one per row."""
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None] if parameter.ndim == 1 else parameter


def to_column_parameter(parameter: Array) -> Array:
    """Scales or zero points of the right matrix of a product. A vector has one per column."""
    return parameter.reshape(()) if parameter.size == 1 else parameter


def round_and_saturate(op: OpContext, scaled: Array, zero_point: Any, dtype: DTypeLike) -> Array:
    """clamp(round(scaled) + zero_point), with ties to even. NaN becomes the minimum, as in ONNX Runtime."""
    if op.profile is UNROUNDED:
        return widen(scaled) + np.asarray(zero_point).astype(np.float64)
    low, high = get_integer_range(np.dtype(dtype))
    q = np.asarray(np.rint(scaled))
    q += np.asarray(zero_point).astype(q.dtype)
    return np.minimum(np.fmax(q, low, out=q), high, out=q).astype(dtype)


def requantize(
    op: OpContext, accumulators: Array, a_scale: Any, b_scale: Any, divisor: Any, zero_point: Array
) -> Array:
    """accumulators * a_scale * b_scale / divisor, quantized by the profile's rule."""
    rule = op.profile.requantize

    def rescale(values: Array) -> Array:
        return round_and_saturate(
            op, rule.apply(values, *rule.derive(a_scale, b_scale, divisor)), to_scalar(zero_point), zero_point.dtype
        )

    if accumulators.dtype.kind == "i":
        check_register("accumulator", accumulators, np.int32, rescale)
    return rescale(accumulators)


def build_output_stage(
    op: OpContext, x_scale: Array, w_scale: Array, y_scale: Array, y_zero: Array, channel_count: int
) -> Requantize:
    """`requantize` as the last stage of a convolution."""
    output_range: Any = (-math.inf, math.inf) if op.profile is UNROUNDED else get_integer_range(y_zero.dtype)
    dtype = np.dtype(np.float64) if op.profile is UNROUNDED else y_zero.dtype
    scales = w_scale.repeat(channel_count) if w_scale.size == 1 else w_scale
    return Requantize(
        dtype,
        op.profile.requantize,
        to_scalar(x_scale),
        scales,
        to_scalar(y_scale),
        int(to_scalar(y_zero)),
        *output_range,
    )


def compute_integer_matmul(
    op: OpContext, a: Array, a_zero: Array | None, b: Array, b_zero: Array | None, *, transposed: bool = False
) -> Array:
    """(a - a_zero) @ (b - b_zero) exactly, with zero points per tensor, per row of a or per column of b."""

    def pack_weights(b: Array, zero: Array | None) -> PackedWeights:
        return PackedWeights(subtract_zero_point(b.T if transposed else b, zero).T)

    rows = subtract_zero_point(a, None if a_zero is None else to_row_parameter(a_zero))
    if b.ndim != 2 or is_float(b.dtype):
        return products.matmul(rows, subtract_zero_point(b, b_zero))
    return products.dense(rows, op.memoize("packed_weights", pack_weights, b, b_zero))


def compute_dynamic_parameters(x: Array) -> tuple[Array, Array]:
    """The scale and the unrounded zero point for which the uint8 range covers both x and zero."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    return scale, -low / scale
