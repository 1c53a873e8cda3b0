"""Quantized reductions and normalizations."""

import math

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite import operands
from refkern.formats.tflite.ops import QUANTIZED, register
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quantized import get_encodings, saturate
from refkern.ir.traits import OpCategory
from refkern_kernels import quantized_normalization, quantized_reduction, reduction
from refkern_kernels._arrays import Array, Flag
from refkern_kernels._overflow import check_register


def _read_axes(x: Array, axes: Array) -> tuple[int, ...]:
    """The sorted, distinct reduction axes. A scalar has none."""
    if not x.size:
        raise NotImplementedError("a quantized reduction of an empty tensor")
    return tuple(sorted(reduction.distinct_axes(operands.read_integers(axes) if x.ndim else [], x.ndim)))


def _reduce_by_sum(op: OpContext, x: Array, rule_name: str, axes: tuple[int, ...], keep_dims: Flag) -> Array:
    """Sum the quantized values, and requantize the accumulators by the profile's rule `rule_name`."""
    kernel, (source, target) = get_rule(op, rule_name), get_encodings(op)
    accumulators = np.asarray(x.sum(axes, np.int64, keepdims=keep_dims))
    reduction_length = x.size // accumulators.size

    def requantize(accumulators: Array) -> Array:
        return saturate(op, kernel(accumulators, reduction_length, source, target))

    if reduction_length * 256**x.itemsize >= 2**31:
        check_register("accumulator", accumulators, np.int32, requantize)
    return requantize(accumulators)


@register(
    "MEAN",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.MEAN,
    kernel=quantized_reduction.mean_in_fixed_point,
    rules="mean image_mean image_mean_int16",
)
def mean(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The mean over some axes, rescaled to the output."""
    is_spatial = keep_dims and x.ndim == 4 and sorted(axes.ravel().tolist()) == [1, 2]
    return _reduce_by_sum(op, x, "image_mean" if is_spatial else "mean", _read_axes(x, axes), keep_dims)


@register(
    "SUM",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.SUM,
    kernel=quantized_reduction.sum_in_fixed_point,
    rules="sum",
)
def reduce_sum(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The sum over some axes, rescaled to the output."""
    return _reduce_by_sum(op, x, "sum", _read_axes(x, axes), keep_dims)


@register("REDUCE_PROD", kind="quantized", types="qint8 qint16", kernel=quantized_reduction.product)
def reduce_prod(op: OpContext, x: Array, axes: Array, *, keep_dims: Flag = False) -> Array:
    """The product over some axes, rescaled and rounded after every factor."""
    reduced = _read_axes(x, axes)
    shape = [1 if axis in reduced else n for axis, n in enumerate(x.shape) if keep_dims or axis not in reduced]
    factors = np.moveaxis(x, reduced, range(len(reduced))).reshape(-1, math.prod(shape))
    return saturate(op, quantized_reduction.product(factors, *get_encodings(op))).reshape(shape)


@register("CUMSUM", kind="quantized", types="qint8", kernel=quantized_reduction.cumsum)
def cumsum(op: OpContext, x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Running sums along an axis, rescaled to the output."""
    axis_index = operands.read_integer(axis)
    return saturate(
        op, quantized_reduction.cumsum(x, *get_encodings(op), axis=axis_index, exclusive=exclusive, reverse=reverse)
    )


@register(
    "SOFTMAX",
    kind="quantized",
    types=QUANTIZED,
    category=OpCategory.SOFTMAX,
    kernel=(quantized_normalization.softmax_in_fixed_point, quantized_normalization.softmax_of_int16),
    rules="softmax softmax_int16 softmax_of_int16",
)
def softmax(op: OpContext, x: Array, *, beta: float = 0.0) -> Array:
    """Softmax of beta * x along the last axis."""
    kernel = get_rule(op, "softmax" if x.itemsize == 1 else "softmax_of_int16")
    source, target = get_encodings(op)
    return saturate(op, kernel(x, source, target, beta=beta))


@register(
    "LOG_SOFTMAX",
    kind="quantized",
    types="qint8 quint8",
    category=OpCategory.SOFTMAX,
    kernel=quantized_normalization.log_softmax_in_fixed_point,
    rules="log_softmax",
)
def log_softmax(op: OpContext, x: Array) -> Array:
    """The logarithm of softmax along the last axis."""
    return saturate(op, get_rule(op, "log_softmax")(x, *get_encodings(op)))


@register(
    "L2_NORMALIZATION",
    kind="quantized",
    types="qint8 quint8",
    category=OpCategory.NORMALIZATION,
    kernel=quantized_normalization.l2_normalize,
)
def l2_normalization(op: OpContext, x: Array, *, fused_activation_function: str = "NONE") -> Array:
    """Each vector along the last axis, divided by its L2 norm."""
    if fused_activation_function != "NONE":
        raise NotImplementedError(f"fused activation {fused_activation_function}")
    return saturate(op, quantized_normalization.l2_normalize(x, *get_encodings(op)))
