"""ONNX Runtime's causal attention ops for LLMs, which append to a KV cache at each batch item's own length."""

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.kv_cache import CacheEncoding, append_to_cache, count_resident_positions, evict_positions
from refkern.formats.onnx.operands import reject_features
from refkern.formats.onnx.ops import register_contrib
from refkern.formats.onnx.ops.attention import apply_rotary_embedding
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array
from refkern_kernels.attention import attention, band, join_heads, split_heads
from refkern_kernels.indexing import checked


def _split_qkv(query: Array, key: Array | None, value: Array | None, heads: int, kv_heads: int) -> list[Array]:
    if key is None or value is None:
        return np.split(split_heads(query, heads + 2 * kv_heads), [heads, heads + kv_heads], 1)
    return [split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)]


def _get_past_lengths(lengths: Array, query_length: int, total_length: int) -> Array:
    starts = 0 * lengths if query_length == total_length else lengths - query_length  # A prompt is padded at its end.
    if starts.min(initial=0) < 0:
        raise ValueError(
            f"the key lengths are {lengths.tolist()}, expected at least the query's sequence length {query_length}"
        )
    return starts


def _rotate_heads(x: Array, cos: Array | None, sin: Array | None, positions: Array, interleaved: int) -> Array:
    if cos is None or sin is None:
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    return apply_rotary_embedding(x, cos, sin, positions, 2 * cos.shape[1], interleaved) if x.shape[2] else x


def _accept_unspecified_positions(op: OpContext, output_index: int, cache: Array, resident_counts: Array) -> Array:
    """A windowed cache may hold anything past its resident positions, so the runtime's own values are expected."""
    captured = op.captured_outputs[output_index] if output_index < len(op.captured_outputs) else None
    if not isinstance(captured, np.ndarray) or captured.shape != cache.shape:
        return cache
    return np.where(np.arange(cache.shape[2])[:, None] < resident_counts.reshape(-1, 1, 1, 1), cache, captured)


@register_contrib("GroupQueryAttention", category=OpCategory.ATTENTION, kernel=attention, is_partly_unspecified=True)
def group_query_attention(
    op: OpContext,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    score_bias: Array | None = None,
    sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_lengths: Array | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 1e-6,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Array, ...]:
    """Causal attention with a cache, in which groups of query heads share a key head; also returns the new cache."""
    reject_features(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    reject_features(query_seqlens=query_lengths, qk_output=qk_output)
    k_encoding = CacheEncoding.parse(k_quant_type, k_scale, kv_cache_bit_width, past_key, kv_num_heads)
    v_encoding = CacheEncoding.parse(v_quant_type, v_scale, kv_cache_bit_width, past_value, kv_num_heads)
    q, k, v = _split_qkv(query, key, value, num_heads, kv_num_heads)
    query_length, total, lengths = q.shape[2], total_length.item(), last_positions.reshape(len(q)) + 1
    starts = _get_past_lengths(lengths, query_length, total)
    is_shared_cache = not k.shape[2]  # Another layer has already appended this step's keys and values.
    if not is_shared_cache and k.shape[2] != query_length:
        raise ValueError(
            f"key has sequence length {k.shape[2]}, expected {query_length} (as query) or 0 (a shared cache)"
        )
    if do_rotary:
        if positions is None:
            positions = starts[:, None] + np.arange(query_length)
        elif query_length == total:
            positions = positions.ravel()[:1, None] + np.arange(query_length)
        q, k = (_rotate_heads(x, cos, sin, positions, rotary_interleaved) for x in (q, k))
    past_capacity = 0 if past_key is None else past_key.shape[2]
    if sliding_window_cache:
        if is_shared_cache or score_bias is not None:
            raise NotImplementedError("sliding_window_cache with a shared cache or an attention_bias")
        resident_counts = count_resident_positions(lengths, past_capacity, local_window_size)
        # The masks depend only on distances, so positions can be counted from the oldest resident one.
        evicted_counts = starts - count_resident_positions(starts, past_capacity, local_window_size)
        starts, lengths = starts - evicted_counts, lengths - evicted_counts
        total = int(starts.max()) + query_length
    past_lengths, capacity = lengths if is_shared_cache else starts, max(total, past_capacity)
    k = append_to_cache(k_encoding.unpack(past_key), k_encoding.quantize(k), past_lengths, capacity)
    v = append_to_cache(v_encoding.unpack(past_value), v_encoding.quantize(v), past_lengths, capacity)
    before = local_window_size - 1 if local_window_size >= 0 else None  # The window includes the query itself.
    visible = band(query_length, total, offset=starts, before=before, after=0 if causal else None)
    attended = attention(
        q,
        k_encoding.dequantize(k[:, :, :total]),
        v_encoding.dequantize(v[:, :, :total]),
        scale=scale or None,
        softcap=softcap,
        bias=None if score_bias is None else score_bias[..., :total],
        visible=visible & (np.arange(total) < lengths.reshape(-1, 1, 1, 1)),
        sink=np.zeros(1) if sink is None and smooth_softmax == 1 else sink,
    )
    caches = [k_encoding.pack(k), v_encoding.pack(v)]
    if sliding_window_cache:
        caches = [evict_positions(cache, lengths, resident_counts, past_capacity) for cache in caches]
        caches = [_accept_unspecified_positions(op, i, cache, resident_counts) for i, cache in enumerate(caches, 1)]
    return join_heads(attended.output), *caches


def _expand_block_layouts(row_starts: Array, columns: Array) -> Array:
    """The masks [layouts, query blocks, key blocks] that are stored in compressed sparse row format."""
    block_count = row_starts.shape[1] - 1
    limits.require_size(shape := (len(row_starts), block_count, block_count))
    masks = np.zeros(shape, bool)
    for mask, starts, indices in zip(masks, row_starts, columns, strict=True):
        if starts[0] or (np.diff(starts) < 0).any() or starts[-1] > len(indices):
            raise ValueError(f"block_row_indices must rise from 0 to at most {len(indices)} (the column index count)")
        mask[np.repeat(np.arange(block_count), np.diff(starts)), checked(indices[: starts[-1]], block_count)] = True
    return masks


@register_contrib("SparseAttention", category=OpCategory.ATTENTION, kernel=attention)
def sparse_attention(
    op: OpContext,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array,
    past_value: Array,
    row_starts: Array,
    columns: Array,
    total_length: Array,
    lengths: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> tuple[Array, ...]:
    """Causal attention within the blocks of each head's layout; also returns the cache, which is updated in place."""
    q, k, v = _split_qkv(query, key, value, num_heads, kv_num_heads)
    query_length, total, capacity = q.shape[2], total_length.item(), past_key.shape[2]
    starts = _get_past_lengths(lengths, query_length, total)
    positions = starts[:, None] + np.arange(query_length)
    if do_rotary:
        q, k = (_rotate_heads(x, cos, sin, positions, rotary_interleaved) for x in (q, k))
    is_written = np.arange(capacity)[:, None] < (starts + query_length).reshape(-1, 1, 1, 1)
    k = np.where(is_written, append_to_cache(past_key, k, starts, capacity), past_key)
    v = np.where(is_written, append_to_cache(past_value, v, starts, capacity), past_value)
    limits.require_size((len(q), num_heads, query_length, total))
    masks = _expand_block_layouts(row_starts, columns)
    layouts = np.arange(num_heads)[:, None, None] % len(masks)
    in_layout = masks[layouts, positions[:, None, :, None] // sparse_block_size, np.arange(total) // sparse_block_size]
    visible = band(query_length, total, offset=starts, before=None, after=0) & in_layout
    visible &= np.arange(total) < lengths.reshape(-1, 1, 1, 1)
    attended = attention(q, k[:, :, :total], v[:, :, :total], scale=scale or None, visible=visible)
    return join_heads(attended.output), k, v
