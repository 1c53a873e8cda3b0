"""Attention, and the ops that carry a state from one token to the next."""

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import require_broadcast
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.tensors import get_dtype
from refkern.ir.traits import OpCategory
from refkern_kernels import attention as kernels
from refkern_kernels._arrays import (
    Array,
    check_allocation_size,
    check_broadcast_size,
    to_channels_first,
    to_channels_last,
    widen,
)
from refkern_kernels.accuracy import Arithmetic
from refkern_kernels.activation import sigmoid
from refkern_kernels.attention import join_heads, split_heads
from refkern_kernels.bounded import Bounded
from refkern_kernels.convolution import conv
from refkern_kernels.indexing import gather
from refkern_kernels.window import Window


def to_heads(x: Array, heads: int) -> Array:
    return x if x.ndim == 4 else split_heads(x, heads)


def append_to_past(past_key: Array | None, past_value: Array | None, k: Array, v: Array) -> tuple[Array, Array]:
    if past_key is None and past_value is None:
        return k, v
    if past_key is None or past_value is None:
        raise ValueError("expected both past_key and past_value, or neither")
    return np.concatenate([past_key, k], axis=2), np.concatenate([past_value, v], axis=2)


@register("Attention", kind="native", since=23, category=OpCategory.ATTENTION, kernel=(kernels.attention, kernels.band))
def attention(
    op: OpContext,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[Array, ...]:
    """softmax(scale * Q K^T + mask) V for each head; also returns the updated KV cache and the scores."""
    if qk_matmul_output_mode not in range(4):
        raise NotImplementedError(f"qk_matmul_output_mode {qk_matmul_output_mode}")
    q = to_heads(query, q_num_heads)
    k, v = append_to_past(past_key, past_value, to_heads(key, kv_num_heads), to_heads(value, kv_num_heads))
    query_length, key_length = q.shape[2], k.shape[2]
    offset = past_key.shape[2] if past_key is not None else 0 if lengths is None else lengths - query_length
    before, after = (None if size < 0 else size for size in (left_window_size, 0 if is_causal else right_window_size))
    visible = kernels.band(query_length, key_length, offset=offset, before=before, after=after)
    if lengths is not None:
        visible = visible & (np.arange(key_length) < lengths.reshape(-1, 1, 1, 1))
    if mask is not None and mask.ndim and op.node.version >= 24:  # Opset 23 only broadcasts; 24 pads with -inf.
        visible = visible & (np.arange(key_length) < mask.shape[-1])
        mask = np.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, key_length - mask.shape[-1])])
    require_broadcast("attn_mask", mask, (*q.shape[:3], key_length))
    if mask is not None and mask.dtype == bool:
        visible, mask = visible & mask, None
    if softmax_precision and isinstance(q, Bounded):
        arithmetic = max(
            q.arithmetic, Arithmetic.of(get_dtype(softmax_precision)), key=lambda candidate: candidate.unit
        )
        q = Bounded(q.value, q.error, arithmetic)
    y, *stages = kernels.attention(q, k, v, scale=scale, softcap=softcap, bias=mask, visible=visible)
    return y if query.ndim == 4 else join_heads(y), k, v, stages[qk_matmul_output_mode]


def apply_rotary_embedding(
    x: Array, cos: Array, sin: Array, positions: Array | None, width: int, interleaved: int
) -> Array:
    """Rotate the first `width` features of each head, by the table rows at `positions` [batch, length]."""
    if cos.shape[-1] < width // 2 or width % 2:
        raise ValueError(f"the rotary dimension is {width}, expected an even number of at most {2 * cos.shape[-1]}")
    if positions is not None:
        limits.require_size([positions.size, max(cos[:1].size, sin[:1].size)])
        cos, sin = gather(cos, positions, axis=0), gather(sin, positions, axis=0)
    cos, sin = (table[:, None, :, : width // 2] for table in (cos, sin))
    check_broadcast_size(x[..., : width // 2], cos, sin)
    return kernels.rotate(x, cos, sin, interleaved=bool(interleaved))


@register("RotaryEmbedding", since=23, kernel=kernels.rotate)
def rotary_embedding(
    op: OpContext,
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    """Rotate each head's pairs of features by the angles of the token's position."""
    heads = to_heads(x, num_heads)
    y = apply_rotary_embedding(heads, cos, sin, positions, rotary_embedding_dim or heads.shape[3], interleaved)
    return y if x.ndim == 4 else join_heads(y)


def validate_update_rule(update_rule: str, decay: Array | None, beta: Array | None) -> None:
    if update_rule not in ("linear", "gated", "delta", "gated_delta"):
        raise NotImplementedError(f"update_rule {update_rule}")
    if ("gated" in update_rule) != (decay is not None) or ("delta" in update_rule) != (beta is not None):
        raise ValueError(f"the decay and beta inputs do not match update_rule {update_rule}")


def scan_linear_attention(
    q: Array,
    k: Array,
    v: Array,
    state: Array | None,
    decays: Array | None,
    rates: Array | None,
    *,
    scale: float,
    keep_states: bool = False,
) -> tuple[Array, list[Array]]:
    """The outputs, and the last state or with `keep_states` all from the initial one on.

    Operands are [batch, heads, positions, features]. There is one state per value head, and neighbouring ones share a
    query or key head.
    """
    head_count = v.shape[1]
    if head_count % k.shape[1] or max(head_count, q.shape[1]) % min(head_count, q.shape[1]):
        raise ValueError(f"{q.shape[1]} query, {k.shape[1]} key and {head_count} value heads cannot be grouped")
    q, k = (np.repeat(widen(x), max(head_count // x.shape[1], 1), axis=1) for x in (q, k))
    state_shape = (len(q), head_count, k.shape[3], v.shape[3])
    states = [np.zeros(check_allocation_size(state_shape)) if state is None else widen(state)]
    outputs = [np.zeros((len(q), q.shape[1], 0, v.shape[3]))]
    for t in range(q.shape[2]):
        decay, rate = (None if x is None else x[:, :, t] for x in (decays, rates))
        state = kernels.remember(
            states[-1] if keep_states else states.pop(), k[:, :, t], v[:, :, t], decay=decay, rate=rate
        )
        outputs.append((q[:, :, t].reshape(len(q), head_count, -1, q.shape[3]) @ state).reshape(*q.shape[:2], 1, -1))
        states.append(state)
    return np.concatenate(outputs, axis=2) * (scale or q.shape[3] ** -0.5), states


@register("LinearAttention", kind="native", since=27, kernel=kernels.remember)
def linear_attention(
    op: OpContext,
    query: Array,
    key: Array,
    value: Array,
    state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Array, ...]:
    """Attention without softmax: each token adds outer(key, value) to a decaying state, and its query reads that."""
    validate_update_rule(update_rule, decay, beta)
    head_count = v_num_heads or kv_num_heads
    state_dtype = (query if state is None else state).dtype  # A float16 model may keep its state in float32.
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, head_count)
    decays = None if decay is None else split_heads(decay, head_count)
    rates = None if beta is None else split_heads(beta, beta.shape[2])
    y, states = scan_linear_attention(q, k, v, state, decays, rates, scale=scale, keep_states=len(op.outputs) > 2)
    return join_heads(y), op.cast(states[-1], state_dtype), op.cast(np.stack(states, axis=1)[:, 1:], state_dtype)


@register("CausalConvWithState", since=27, kernel=conv)
def causal_conv_with_state(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    """A depthwise 1-D convolution over the past samples followed by x; also returns the new state."""
    if activation not in ("none", "silu", "swish"):
        raise NotImplementedError(f"activation {activation}")
    window = Window.of(w.shape[2:], dilations=[dilation])
    limits.require_size(state_shape := (*x.shape[:2], window.reach[0] - 1))
    if past is not None and past.shape != state_shape:
        raise ValueError(f"the past state has shape {past.shape}, expected {state_shape}")
    samples = np.concatenate([np.zeros(state_shape) if past is None else past, x], axis=2)
    y = to_channels_first(conv(to_channels_last(samples), to_channels_last(w), bias, window=window)) if x.size else x
    return y if activation == "none" else y * sigmoid(y), samples[:, :, x.shape[2] :]
