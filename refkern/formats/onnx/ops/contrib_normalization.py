"""Layer norms that ONNX Runtime's optimizer has fused with the preceding additions."""

from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import EPSILON, get_trailing_axes
from refkern.formats.onnx.ops import register, register_contrib
from refkern.formats.onnx.quantized import subtract_zero_point, to_scalar
from refkern.formats.onnx.tensors import get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels import normalization
from refkern_kernels._arrays import Array, check_broadcast_size, widen
from refkern_kernels.elementwise import add_all
from refkern_kernels.indexing import gather


def _add_present(*terms: Array | None) -> Array:
    """The sum of the terms that are present."""
    return add_all([term for term in terms if term is not None])


def _compute_inverse_rms(x: Array, axes: int | tuple[int, ...], epsilon: float) -> Array:
    return 1 / np.sqrt(np.square(x).mean(axis=axes, keepdims=True) + epsilon)


@register(
    "SimplifiedLayerNormalization", kind="native", category=OpCategory.NORMALIZATION, kernel=normalization.rms_norm
)
@register_contrib(
    "SimplifiedLayerNormalization", kind="native", category=OpCategory.NORMALIZATION, kernel=normalization.rms_norm
)
def simplified_layer_norm(
    op: OpContext, x: Array, scale: Array, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> tuple[Array, Array]:
    """x * scale / its root mean square over the axes from `axis` on, in scale's type, and the inverse RMS."""
    axes = get_trailing_axes(axis, x.ndim)
    y = normalization.rms_norm(x, scale, axes=axes, epsilon=epsilon)
    return op.cast(y, scale.dtype), op.cast(_compute_inverse_rms(widen(x), axes, epsilon), get_dtype(stash_type))


@register_contrib("SkipLayerNormalization", category=OpCategory.NORMALIZATION, kernel=normalization.layer_norm)
def skip_layer_norm(
    op: OpContext,
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    """Layer norm of x + skip + bias; also returns that sum's mean, its inverse standard deviation, and the sum."""
    total = _add_present(x, skip, bias)
    check_broadcast_size(total, gamma, beta)
    mean, variance = normalization.moments(total, axes=-1)
    y = normalization.batch_norm(total, gamma, 0.0 if beta is None else beta, mean, variance, epsilon=epsilon)
    return y, op.cast(mean, np.float32), op.cast(1 / np.sqrt(variance + epsilon), np.float32), total


@register_contrib("SkipSimplifiedLayerNormalization", category=OpCategory.NORMALIZATION, kernel=normalization.rms_norm)
def skip_simplified_layer_norm(
    op: OpContext, x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    """RMS norm of x + skip + bias; also returns a mean of 0, the inverse RMS, and the sum."""
    total = _add_present(x, skip, bias)
    y = normalization.rms_norm(total, gamma, axes=-1, epsilon=epsilon)
    inverse_rms = op.cast(_compute_inverse_rms(total, -1, epsilon), np.float32)
    return y, op.cast(np.zeros(inverse_rms.shape), np.float32), inverse_rms, total


@register_contrib("EmbedLayerNormalization", kind="native", kernel=normalization.layer_norm)
def embed_layer_norm(
    op: OpContext,
    tokens: Array,
    segments: Array | None,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    """Layer norm of the sum of word, position and segment embeddings; also returns the mask lengths and the sum."""
    positions = np.arange(tokens.shape[1]) if positions is None else positions
    lookups = (word_table, tokens), (position_table, positions), (segment_table, segments)
    total = _add_present(*(gather(rows, ids, axis=0) for rows, ids in lookups if rows is not None and ids is not None))
    check_broadcast_size(total, gamma, beta)
    lengths = np.zeros(len(tokens), np.int32) if mask is None else (mask == 1).sum(axis=1, dtype=np.int32)
    return normalization.layer_norm(total, gamma, beta, axes=-1, epsilon=epsilon), lengths, total


@register_contrib("QEmbedLayerNormalization", kernel=normalization.layer_norm)
def quantized_embed_layer_norm(
    op: OpContext, tokens: Array, segments: Array | None, *operands: Any, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    """EmbedLayerNormalization whose three tables, gamma and beta are quantized."""
    quantized = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    dequantized: list[Any] = [
        None if x is None else subtract_zero_point(x, to_scalar(zero)) * to_scalar(scale)
        for x, scale, zero in quantized
    ]
    dequantized.append(operands[5])  # The mask.
    return embed_layer_norm(op, tokens, segments, *dequantized, epsilon=epsilon)[:2]
