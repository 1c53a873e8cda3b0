"""Softmax, the normalizations and dropout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import (
    EPSILON,
    get_choice,
    get_trailing_axes,
    normalize_axes,
    require_broadcast,
    round_to_float32,
)
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.tensors import get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels import indexing, layout, normalization, probability
from refkern_kernels._arrays import Array, to_channels_first, to_channels_last, widen
from refkern_kernels.accuracy import Arithmetic

_MOMENTUM = round_to_float32(0.9)


@register("Softmax", category=OpCategory.SOFTMAX, kernel=probability.softmax)
def softmax_flattened(op: OpContext, x: Array, *, axis: int = 1) -> Array:
    """Softmax over all the axes from `axis` on, taken together."""
    return probability.softmax(x, axis=get_trailing_axes(axis, x.ndim))


@register("Softmax", since=13, category=OpCategory.SOFTMAX, kernel=probability.softmax)
def softmax(op: OpContext, x: Array, *, axis: int = -1) -> Array:
    """Softmax along one axis."""
    return probability.softmax(x, axis=axis)


@register("LogSoftmax", category=OpCategory.SOFTMAX, kernel=probability.log_softmax)
def log_softmax_flattened(op: OpContext, x: Array, *, axis: int = 1) -> Array:
    """The logarithm of the softmax over all the axes from `axis` on, taken together."""
    return probability.log_softmax(x, axis=get_trailing_axes(axis, x.ndim))


@register("LogSoftmax", since=13, category=OpCategory.SOFTMAX, kernel=probability.log_softmax)
def log_softmax(op: OpContext, x: Array, *, axis: int = -1) -> Array:
    """The logarithm of the softmax along one axis."""
    return probability.log_softmax(x, axis=axis)


@register("Hardmax", kind="exact", kernel=(np.argmax, indexing.one_hot), category=OpCategory.EXTREMUM)
def hardmax_flattened(op: OpContext, x: Array, *, axis: int = 1) -> Array:
    """1 at the first largest value over all the axes from `axis` on, and 0 elsewhere."""
    return hardmax(op, layout.as_matrix(x, axis=axis)).reshape(x.shape)


@register("Hardmax", kind="exact", since=13, kernel=(np.argmax, indexing.one_hot), category=OpCategory.EXTREMUM)
def hardmax(op: OpContext, x: Array, *, axis: int = -1) -> Array:
    """1 at the first largest value along one axis, and 0 elsewhere."""
    return indexing.one_hot(np.asarray(np.argmax(x, axis)), x.shape[axis], 1, 0, axis=axis).astype(x.dtype)


def _require_vectors(count: int, *parameters: Array) -> None:
    if invalid_shapes := [p.shape for p in parameters if p.shape != (count,)]:
        raise ValueError(f"expected parameters of shape {(count,)}, got {invalid_shapes[0]}")


@register(
    "BatchNormalization", kind="native", since=14, category=OpCategory.BATCH_NORM, kernel=normalization.batch_norm
)
def batch_norm(
    op: OpContext,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = EPSILON,
    momentum: float = _MOMENTUM,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset per channel. Training uses the batch's own statistics."""
    pixels = to_channels_last(x if x.ndim > 1 else x[:, None])
    _require_vectors(pixels.shape[-1], scale, offset, mean, variance)
    if not training_mode:
        y = normalization.batch_norm(pixels, scale, offset, mean, variance, epsilon=epsilon)
        return (to_channels_first(y).reshape(x.shape),)
    y, *batch_statistics = normalization.batch_norm_training(pixels, scale, offset, epsilon=epsilon)
    running = (widen(old) * momentum + new * (1 - momentum) for old, new in zip((mean, variance), batch_statistics))
    return (
        to_channels_first(y).reshape(x.shape),
        *(op.cast(values, mean.dtype) for values in running),
        *batch_statistics,
    )


@register("BatchNormalization", kind="native", category=OpCategory.BATCH_NORM, kernel=normalization.batch_norm)
def batch_norm_by_outputs(
    op: OpContext, x: Array, *parameters: Array, spatial: int = 1, **constants: Any
) -> tuple[Array, ...]:
    """Batch norm per channel, or per element if not `spatial`. Requesting statistics as outputs selects training."""
    training = any(op.node.outputs[1:])
    if spatial:
        return batch_norm(op, x, *parameters, training_mode=training, **constants)
    flat = (values.ravel() for values in parameters)
    y, *statistics = batch_norm(op, layout.as_matrix(x, axis=1), *flat, training_mode=training, **constants)
    return y.reshape(x.shape), *(values.reshape(parameters[0].shape) for values in statistics)


@register("InstanceNormalization", category=OpCategory.NORMALIZATION, kernel=normalization.layer_norm)
def instance_norm(op: OpContext, x: Array, scale: Array, offset: Array, *, epsilon: float = EPSILON) -> Array:
    """Standardize each channel of each example over its pixels, then scale and offset it."""
    _require_vectors(x.shape[1], scale, offset)
    axes = tuple(range(1, x.ndim - 1))
    return to_channels_first(normalization.layer_norm(to_channels_last(x), scale, offset, axes=axes, epsilon=epsilon))


@register("GroupNormalization", category=OpCategory.NORMALIZATION, kernel=normalization.layer_norm)
def group_norm(
    op: OpContext,
    x: Array,
    scale: Array,
    offset: Array,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> Array:
    """Standardize each group of channels of each example. Scale and offset are per channel; before 21, per group."""
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups is {num_groups}, expected a divisor of the {x.shape[1]} channels")
    _require_vectors(x.shape[1] if op.node.version >= 21 else num_groups, scale, offset)
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:]))
    scale, offset = scale.reshape(num_groups, -1, 1), offset.reshape(num_groups, -1, 1)
    return normalization.layer_norm(groups, scale, offset, axes=(2, 3), epsilon=epsilon).reshape(x.shape)


@register("LayerNormalization", kind="native", category=OpCategory.NORMALIZATION, kernel=normalization.layer_norm)
def layer_norm(
    op: OpContext,
    x: Array,
    scale: Array,
    offset: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    """Standardize over the axes from `axis` on, then scale and offset. Also returns Mean and InvStdDev."""
    require_broadcast("scale", scale, x.shape)
    require_broadcast("B", offset, x.shape)
    mean, variance = normalization.moments(x, axes=get_trailing_axes(axis, x.ndim))
    y = normalization.batch_norm(
        x, widen(scale), 0.0 if offset is None else widen(offset), mean, variance, epsilon=epsilon
    )
    if op.node.version < 17:  # ONNX Runtime's own schema, in which Y has the type of scale.
        y = op.cast(y, scale.dtype)
    if len(op.outputs) == 1:
        return (y,)
    return y, op.cast(mean, get_dtype(stash_type)), op.cast(1 / np.sqrt(variance + epsilon), get_dtype(stash_type))


@register("RMSNormalization", kind="native", category=OpCategory.NORMALIZATION, kernel=normalization.rms_norm)
def rms_norm(
    op: OpContext, x: Array, scale: Array, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Array:
    """x / sqrt(mean(x^2) + epsilon) * scale over the axes from `axis` on, in the type of the scale."""
    require_broadcast("scale", scale, x.shape)
    return op.cast(normalization.rms_norm(x, scale, axes=get_trailing_axes(axis, x.ndim), epsilon=epsilon), scale.dtype)


@register("MeanVarianceNormalization", category=OpCategory.NORMALIZATION, kernel=normalization.moments)
def mean_variance_norm(
    op: OpContext, x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = round_to_float32(1e-9)
) -> Array:
    """(x - mean) / (sqrt(variance) + epsilon) over the listed axes."""
    mean, variance = normalization.moments(x, axes=normalize_axes(axes or None, x.ndim))
    return (x - mean) / (np.sqrt(variance) + epsilon)


@register("LpNormalization", category=OpCategory.NORMALIZATION)
def lp_norm(op: OpContext, x: Array, *, axis: int = -1, p: int = 2) -> Array:
    """x divided by its L1 or L2 norm along `axis`. Zeros stay zeros."""
    total = get_choice("p", p, {1: np.abs, 2: np.square})(x).sum(axis, keepdims=True)
    return np.where(total == 0, 0, x / (total if p == 1 else np.sqrt(total)))


@register("LRN", category=OpCategory.NORMALIZATION, kernel=normalization.local_response_norm)
def local_response_norm(
    op: OpContext, x: Array, *, size: int, alpha: float = round_to_float32(1e-4), beta: float = 0.75, bias: float = 1.0
) -> Array:
    """x / (bias + alpha / size * the sum of squares of `size` neighbouring channels) ^ beta."""
    return to_channels_first(
        normalization.local_response_norm(
            to_channels_last(x), before=(size - 1) // 2, after=size // 2, bias=bias, alpha=alpha / size, beta=beta
        )
    )


def _is_valid_inference_dropout(op: OpContext, outputs: Sequence[Array], x: Array, **_: Any) -> bool:
    """Before opset 12, the mask's value at inference is unspecified."""
    return np.array_equal(outputs[0], x, equal_nan=True)


@register("Dropout", kind="exact", tie=_is_valid_inference_dropout, category=OpCategory.DROPOUT)
def dropout_at_inference(op: OpContext, x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    """x unchanged, and a mask that keeps everything. Before opset 10 the mask has the type of x."""
    return x, np.broadcast_to(np.ones((), bool if op.node.version >= 10 else x.dtype), x.shape)


def _get_drop_probability(ratio: Array | None, training: Array | None) -> float:
    drop_ratio = 0.0 if training is None or not training.item() else 0.5 if ratio is None else float(ratio.item())
    if not 0 <= drop_ratio < 1:
        raise ValueError(f"ratio is {drop_ratio}, expected a value in [0, 1)")
    return drop_ratio


def _is_valid_training_dropout(
    op: OpContext, outputs: Sequence[Array], x: Array, ratio: Any = None, training: Any = None, **_: Any
) -> bool:
    """In training any mask is valid, if the elements that it keeps are divided by 1 - ratio."""
    drop_ratio, y = _get_drop_probability(ratio, training), widen(outputs[0])
    kept = outputs[1] if len(outputs) > 1 and outputs[1] is not None else y != 0
    return drop_ratio > 0 and np.allclose(
        y, kept * widen(x) / (1 - drop_ratio), 4 * Arithmetic.of(x.dtype).unit, equal_nan=True
    )


@register("Dropout", kind="native", since=12, tie=_is_valid_training_dropout, category=OpCategory.DROPOUT)
def dropout(
    op: OpContext, x: Array, ratio: Array | None = None, training: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    """x unchanged. In training, a random fraction `ratio` of it is zeroed and the rest is divided by 1 - ratio."""
    if not (drop_ratio := _get_drop_probability(ratio, training)):
        return dropout_at_inference(op, x)
    # This generator is the one that the standard's own examples draw from.
    mask = np.random.RandomState((op.node.index if seed is None else seed) % 2**32).uniform(size=x.shape) >= drop_ratio
    return widen(x) * mask / (1 - drop_ratio), mask
