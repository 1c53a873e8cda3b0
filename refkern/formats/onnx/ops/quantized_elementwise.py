"""ONNX Runtime's QLinear ops that have no weights.

Each computes "dequantize, apply the op, quantize". The order of the operations is ONNX Runtime's on x86-64,
so that in float32 it gives that runtime's results, ties included; in float64 the order makes no difference.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.ops import register_contrib
from refkern.formats.onnx.profiles import IN_FLOAT32
from refkern.formats.onnx.quantized import requantize, round_and_saturate, subtract_zero_point, to_scalar
from refkern.formats.onnx.spatial import Ints, apply_ceil_mode, build_window
from refkern.ir.traits import OpCategory
from refkern_kernels import _arrays, activation, elementwise, pooling, probability, reduction
from refkern_kernels._arrays import Array

ZeroPoint = Array | None
register_quantized = functools.partial(register_contrib, kind="quantized")


def _to_compute_dtype(op: OpContext, *values: Any) -> list[Array]:
    return [np.asarray(value).astype(op.profile.elementwise.dtype) for value in values]


def _dequantize(op: OpContext, x: Array, scale: Array, zero: ZeroPoint) -> Array:
    return np.multiply(*_to_compute_dtype(op, subtract_zero_point(x, to_scalar(zero)), to_scalar(scale)))


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """a * b + c with one rounding."""
    return (a.astype(np.float64) * b + c).astype(c.dtype)


def _apply_lookup_table(op: OpContext, function: Callable[[Array], Array], x: Array, *parameters: Any) -> Array:
    """Tabulate a function for all 256 quantized values, and look up x in the table."""

    def build_table(x_scale: Array, x_zero: ZeroPoint, y_scale: Array, y_zero: ZeroPoint) -> Array:
        values = function(_dequantize(op, np.arange(256, dtype=np.uint8).view(x.dtype), x_scale, x_zero))
        return round_and_saturate(
            op, np.divide(*_to_compute_dtype(op, values, to_scalar(y_scale))), to_scalar(y_zero), x.dtype
        )

    if x.dtype not in (np.int8, np.uint8):
        raise NotImplementedError(f"type {x.dtype}")
    return op.memoize("lookup_table", build_table, *parameters).take(x.view(np.uint8))


def _is_broadcast_innermost(a: Array, b: Array) -> bool:
    """Whether broadcasting repeats a along the innermost axis that is longer than 1."""
    sizes = zip((*a.shape[::-1], *[1] * b.ndim), (*b.shape[::-1], *[1] * a.ndim))
    return next((m == 1 for m, n in sizes if max(m, n) > 1), True)


@register_quantized("QLinearAdd", category=OpCategory.ADD, kernel=elementwise.add, rules="elementwise")
def qlinear_add(
    op: OpContext,
    a: Array,
    a_scale: Array,
    a_zero: ZeroPoint,
    b: Array,
    b_scale: Array,
    b_zero: ZeroPoint,
    y_scale: Array,
    y_zero: ZeroPoint = None,
) -> Array:
    """a + b on quantized values, with broadcasting."""
    if _is_broadcast_innermost(a, b):
        a, a_scale, a_zero, b, b_scale, b_zero = b, b_scale, b_zero, a, a_scale, a_zero
    sa, za, sb, zb, sy, zy = _to_compute_dtype(op, *map(to_scalar, (a_scale, a_zero, b_scale, b_zero, y_scale, y_zero)))
    offset = zy - _multiply_add(za, sa / sy, zb * (sb / sy))
    return round_and_saturate(op, _multiply_add(a, sa / sy, _multiply_add(b, sb / sy, offset)), 0, a.dtype)


@register_quantized("QLinearMul", category=OpCategory.MULTIPLY, kernel=np.multiply, rules="elementwise")
def qlinear_mul(
    op: OpContext,
    a: Array,
    a_scale: Array,
    a_zero: ZeroPoint,
    b: Array,
    b_scale: Array,
    b_zero: ZeroPoint,
    y_scale: Array,
    y_zero: ZeroPoint = None,
) -> Array:
    """a * b on quantized values, with broadcasting."""
    left, right = _to_compute_dtype(
        op, subtract_zero_point(a, to_scalar(a_zero)), subtract_zero_point(b, to_scalar(b_zero))
    )
    sa, sb, sy, zy = _to_compute_dtype(op, *map(to_scalar, (a_scale, b_scale, y_scale, y_zero)))
    return round_and_saturate(op, left * right * (sa * sb / sy) + zy, 0, a.dtype)


@register_quantized("QLinearSigmoid", category=OpCategory.SIGMOID, kernel=activation.sigmoid, rules="elementwise")
def qlinear_sigmoid(
    op: OpContext, x: Array, x_scale: Array, x_zero: ZeroPoint, y_scale: Array, y_zero: ZeroPoint = None
) -> Array:
    """1 / (1 + exp(-x)) on quantized values."""
    return _apply_lookup_table(op, activation.sigmoid, x, x_scale, x_zero, y_scale, y_zero)


@register_quantized("QLinearLeakyRelu", category=OpCategory.ACTIVATION, kernel=activation.prelu, rules="elementwise")
def qlinear_leaky_relu(
    op: OpContext,
    x: Array,
    x_scale: Array,
    x_zero: ZeroPoint,
    y_scale: Array,
    y_zero: ZeroPoint = None,
    *,
    alpha: float = 0.01,
) -> Array:
    """x if x >= 0 else alpha * x, on quantized values."""
    return _apply_lookup_table(op, lambda values: activation.prelu(values, alpha), x, x_scale, x_zero, y_scale, y_zero)


@register_quantized("QLinearConcat", category=OpCategory.CONCATENATE, kernel=np.concatenate, rules="elementwise")
def qlinear_concat(op: OpContext, y_scale: Array, y_zero: Array, *parts: Array, axis: int) -> Array:
    """Join tensors along `axis`, each rescaled to the output's scale and zero point."""
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return np.concatenate([_apply_lookup_table(op, np.positive, *triple, y_scale, y_zero) for triple in triples], axis)


@register_quantized("QLinearWhere", kernel=np.where, rules="elementwise")
def qlinear_where(
    op: OpContext,
    condition: Array,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    """a where the condition holds and b elsewhere, each rescaled to the output's scale and zero point."""
    triples = (a, a_scale, a_zero), (b, b_scale, b_zero)
    return np.where(condition, *(_apply_lookup_table(op, np.positive, *triple, y_scale, y_zero) for triple in triples))


@register_quantized("QLinearSoftmax", category=OpCategory.SOFTMAX, kernel=probability.softmax, rules="elementwise")
def qlinear_softmax(
    op: OpContext,
    x: Array,
    x_scale: Array,
    x_zero: ZeroPoint,
    y_scale: Array,
    y_zero: ZeroPoint,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    """Softmax on quantized values: along `axis`, or if `opset` is below 13 over all the axes from there on."""
    rows = x.reshape(*x.shape[:axis], -1) if opset < 13 else np.moveaxis(x, axis, -1)
    exponents = subtract_zero_point(rows, rows.max(axis=-1, keepdims=True)) * float(to_scalar(x_scale))
    inverse_scale = 1 / _to_compute_dtype(op, to_scalar(y_scale))[0]
    if op.profile.elementwise is IN_FLOAT32:
        # ONNX Runtime scales the exponentials to the top of float32's range, and truncates 1 / y_scale.
        exponents += math.log(np.finfo(np.float32).max / np.float32(rows.shape[-1])) - 5
        inverse_scale = np.floor(inverse_scale)
    weights = _to_compute_dtype(op, np.exp(exponents))[0] / 2**64  # An exact division, which rules out overflow below.
    y = round_and_saturate(op, weights * inverse_scale / weights.cumsum(axis=-1)[..., -1:], to_scalar(y_zero), x.dtype)
    return y.reshape(x.shape) if opset < 13 else np.moveaxis(y, -1, axis)


@register_quantized(
    "QLinearGlobalAveragePool", category=OpCategory.POOL, kernel=reduction.mean, rules="requantize elementwise"
)
def qlinear_global_average_pool(
    op: OpContext,
    x: Array,
    x_scale: Array,
    x_zero: ZeroPoint,
    y_scale: Array,
    y_zero: ZeroPoint,
    *,
    channels_last: int = 0,
) -> Array:
    """The mean of each channel, on quantized values."""
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    accumulators = subtract_zero_point(x, to_scalar(x_zero)).sum(axis=axes, keepdims=True)
    divisor = np.multiply(*_to_compute_dtype(op, to_scalar(y_scale), math.prod(x.shape[axis] for axis in axes)))
    return requantize(op, accumulators, to_scalar(x_scale), 1.0, divisor, to_scalar(y_zero).astype(x.dtype))


@register_quantized("QLinearAveragePool", category=OpCategory.POOL, kernel=pooling.average_pool, rules="elementwise")
def qlinear_average_pool(
    op: OpContext,
    x: Array,
    x_scale: Array,
    x_zero: ZeroPoint,
    y_scale: Array,
    y_zero: ZeroPoint = None,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """The mean of each window, on quantized values. With `count_include_pad`, the divisor is the full window size."""
    image = x if channels_last else _arrays.to_channels_last(x)
    spatial = image.shape[1:-1]
    window = build_window(spatial, kernel_shape, auto_pad, pads, strides, None)
    if window.size == spatial and not window.is_padded:
        return qlinear_global_average_pool(op, x, x_scale, x_zero, y_scale, y_zero, channels_last=channels_last)
    window = apply_ceil_mode(window, spatial) if ceil_mode else window
    limits.require_size([len(image), *window.padded_shape(spatial), image.shape[-1]])
    windows: Any = window.view(_dequantize(op, image, x_scale, x_zero), 0)
    accumulators = functools.reduce(
        np.add, (windows[..., *tap, :] for tap in window.taps())
    )  # The order decides the ties.
    element_count = math.prod(window.size) if count_include_pad else pooling.cells_inside(spatial, window)
    count, scale, zero = _to_compute_dtype(op, element_count, to_scalar(y_scale), to_scalar(y_zero))
    y = round_and_saturate(op, accumulators / count / scale + zero, 0, x.dtype)
    return y if channels_last else _arrays.to_channels_first(y)
