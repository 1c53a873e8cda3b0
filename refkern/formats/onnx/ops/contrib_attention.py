"""ONNX Runtime's attention ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, reject_features
from refkern.formats.onnx.ops import register_contrib
from refkern.formats.onnx.ops.attention import append_to_past, apply_rotary_embedding, to_heads
from refkern.formats.onnx.ops.contrib_quantized import matmul_integer_to_float
from refkern.ir.traits import OpCategory
from refkern_kernels import products
from refkern_kernels._arrays import Array, check_broadcast_size
from refkern_kernels.attention import Attended, attention, band, join_heads, rotate, split_heads
from refkern_kernels.indexing import checked


def _build_key_mask(mask: Array, batch_size: int, key_length: int) -> Array:
    """The visible keys, from a 0/1 mask or from each batch item's end index and optional start index."""
    if mask.ndim in (2, 3):
        return mask.reshape(len(mask), 1, -1, mask.shape[-1]) > 0
    if mask.shape not in ((batch_size,), (2 * batch_size,)):
        raise NotImplementedError(f"a mask of shape {mask.shape}")
    ends, *starts = mask.reshape(-1, batch_size, 1, 1, 1)
    return (np.arange(key_length) < ends) & (np.arange(key_length) >= (starts[0] if starts else 0))


def _attend(
    q: Array,
    k: Array,
    v: Array,
    past_length: int,
    mask: Array | None,
    bias: Array | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Attended:
    if mask is not None:
        penalty = np.where(_build_key_mask(mask, len(q), k.shape[2]), 0.0, mask_filter_value)
        check_broadcast_size(penalty, bias)
        bias = penalty if bias is None else bias + penalty
    causal = unidirectional and q.shape[2] > 1
    visible = band(q.shape[2], k.shape[2], offset=past_length, before=None, after=0) if causal else None
    return attention(q, k, v, scale=scale or None, bias=bias, visible=visible)


def _compute_self_attention(
    op: OpContext,
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> tuple[Array, ...]:
    reject_features(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = np.split(projected, np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3, axis=-1)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    k, v = (k, v) if past is None else append_to_past(past[0], past[1], k, v)
    y = join_heads(_attend(q, k, v, k.shape[2] - q.shape[2], mask, bias, **options).output)
    return (y, np.stack([k, v])) if any(op.node.outputs[1:]) else (y,)


@register_contrib("Attention", kind="native", category=OpCategory.ATTENTION, kernel=(attention, products.dense))
def bert_attention(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    score_bias: Array | None = None,
    past_length: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Project x to queries, keys and values with one matrix, then attend; also returns the KV cache."""
    projected = products.dense(x, op.pack_weights(w, np.transpose), bias)
    return _compute_self_attention(op, projected, mask, past, score_bias, **attributes)


@register_contrib("QAttention", category=OpCategory.ATTENTION, kernel=(attention, products.matmul))
def quantized_attention(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Self-attention whose projection to queries, keys and values is a quantized matrix product."""
    projected = matmul_integer_to_float(op, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _compute_self_attention(op, projected, mask, past, None, **attributes)


@register_contrib("MultiHeadAttention", category=OpCategory.ATTENTION, kernel=attention)
def multi_head_attention(
    op: OpContext,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    score_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Array, ...]:
    """Add their biases to queries, keys and values, then attend; also returns the KV cache."""
    reject_features(past_sequence_length=past_length, cache_indirection=cache_indirection)
    operands = [x for x in (query, key, value) if x is not None]
    packed = operands.pop() if operands[-1].ndim == 5 else None  # [batch, positions, heads, 2 or 3, features]
    unpacked = [] if packed is None else list(packed.transpose(3, 0, 2, 1, 4))
    q, k, v = [to_heads(x, num_heads) for x in operands] + unpacked
    if bias is not None:
        biases = np.split(bias, [num_heads * q.shape[3], 2 * num_heads * q.shape[3]])
        q = q + biases[0].reshape(num_heads, 1, -1)
        if key is None or key.ndim != 4:  # Keys and values that are split into heads already include their bias.
            k, v = k + biases[1].reshape(num_heads, 1, -1), v + biases[2].reshape(num_heads, 1, -1)
    k, v = append_to_past(past_key, past_value, k, v)
    attended = _attend(q, k, v, 0 if past_key is None else past_key.shape[2], mask, score_bias, **options)
    return join_heads(attended.output), k, v, attended.masked


@register_contrib("RotaryEmbedding", kernel=rotate)
def rotary_embedding(
    op: OpContext,
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """Rotate each head's pairs of features by the angles of the token's position. A single position is an offset."""
    reject_features(is_packed_batching=is_packed_batching, scale=int(scale != 1))
    heads = to_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if positions.size == 1:
        positions = positions.reshape(1, 1) + np.arange(heads.shape[2])
    y = apply_rotary_embedding(heads, cos, sin, positions, rotary_embedding_dim or 2 * cos.shape[1], interleaved)
    return y if x.ndim == 4 else join_heads(y)


@register_contrib("MRotaryEmbedding", kernel=rotate)
def multimodal_rotary_embedding(
    op: OpContext,
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """RotaryEmbedding in which each pair of features takes its position from one of 3 axes: time, height or width."""
    reject_features(is_packed_batching=is_packed_batching)
    heads = to_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    width = rotary_embedding_dim or heads.shape[3]
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not sum(mrope_section) == width // 2 <= cos.shape[1]:
        raise ValueError(
            f"mrope_section is {list(mrope_section)}, expected 3 sizes whose sum is {width // 2} "
            f"(half the rotary dimension) and at most {cos.shape[1]} (the width of cos_cache)"
        )
    if positions.shape != (expected_shape := (3, len(heads), heads.shape[2])):
        raise ValueError(f"position_ids has shape {positions.shape}, expected {expected_shape}")
    pairs = np.arange(width // 2)
    sectioned_axes = np.repeat(range(3), mrope_section)
    interleaved_axes = np.where(pairs // 3 < np.take(mrope_section, pairs % 3), pairs % 3, 0)
    axes = get_choice("mrope_layout", mrope_layout, {0: sectioned_axes, 1: interleaved_axes})
    rows = np.moveaxis(checked(positions, len(cos))[axes], 0, -1)
    cos, sin = (table[rows, pairs] if scale == 1 else scale * table[rows, pairs] for table in (cos, sin))
    y = apply_rotary_embedding(heads, cos, sin, None, width, interleaved)
    return y if x.ndim == 4 else join_heads(y)
