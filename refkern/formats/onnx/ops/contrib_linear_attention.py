"""ONNX Runtime's linear attention ops, and the convolution and gates that surround them in a hybrid LLM."""

import itertools

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import EPSILON, get_choice, reject_features, require_broadcast
from refkern.formats.onnx.ops import register_contrib
from refkern.formats.onnx.ops.attention import causal_conv_with_state, scan_linear_attention, validate_update_rule
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels.activation import sigmoid, softplus
from refkern_kernels.attention import join_heads, remember, split_heads
from refkern_kernels.convolution import conv
from refkern_kernels.normalization import rms_norm

_L2_NORM_EPSILON = 1e-12


@register_contrib("LinearAttention", kind="native", kernel=remember)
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
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, ...]:
    """The standard op, except that kv_num_heads counts the value heads. The key may have fewer."""
    reject_features(state_window=state_window)
    validate_update_rule(update_rule, decay, beta)
    q, v = split_heads(query, q_num_heads), split_heads(value, kv_num_heads)
    k = split_heads(key, key.shape[-1] // q.shape[3])
    decays = None if decay is None else split_heads(decay, kv_num_heads)
    rates = None if beta is None else split_heads(beta, beta.shape[2])
    y, states = scan_linear_attention(q, k, v, state, decays, rates, scale=scale)
    return join_heads(y), op.cast(states[-1], (query if state is None else state).dtype)


def _activate_decay(decay: Array, a_log: Array | None, bias: Array | None, name: str, lower_bound: float) -> Array:
    """The logarithm of the decay [tokens, heads, 1 or key features], from its projection."""
    if name == "none":
        return decay
    if a_log is None or bias is None:
        raise ValueError(f"gate_activation {name} requires a_log and dt_bias")
    require_broadcast("dt_bias", bias := bias.reshape(decay.shape[1], -1), decay.shape)
    rate, shifted = np.exp(widen(a_log)).reshape(decay.shape[1], 1), widen(decay) + bias
    is_softplus = get_choice("gate_activation", name, {"softplus": True, "qwen": True, "sigmoid": False, "kda": False})
    return -rate * softplus(shifted) if is_softplus else lower_bound * sigmoid(rate * shifted)


def _get_sequence_offsets(offsets: Array | None, token_shape: tuple[int, ...], state: Array | None) -> list[int]:
    """The index of each sequence's first token, then the token count."""
    token_count = int(np.prod(token_shape))
    if offsets is None:
        if state is None and len(token_shape) == 1:
            raise ValueError("packed tokens require cu_seqlens or initial_state, which gives the batch size")
        batch_size = token_shape[0] if state is None or len(token_shape) == 2 else len(state)
        offsets = np.arange(batch_size + 1) * (token_count // batch_size)
    if offsets[0] != 0 or offsets[-1] != token_count or (np.diff(offsets) < 0).any():
        raise ValueError(f"the sequence offsets are {offsets.tolist()}, expected them to rise from 0 to {token_count}")
    return offsets.tolist()


@register_contrib("GatedDeltaNet", kind="native", kernel=remember)
def gated_delta_net(
    op: OpContext,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    offsets: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    state: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    capture_count: Array | None = None,
    state_update_active: Array | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, ...]:
    """Linear attention over packed sequences, with fused gates. Its state is [batch, heads, values, keys]."""
    reject_features(state_update_capacity=state_update_capacity, capture_count=capture_count)
    validate_update_rule(update_rule, decay, beta)
    if key is None or value is None:
        if state is None:
            raise ValueError("packed QKV requires initial_state, which gives the head count and sizes")
        key_size = (query.shape[-1] - state.shape[1] * state.shape[2]) // 2
        query, key, value = (
            x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
            for x, size in zip(np.split(query, [key_size, 2 * key_size], -1), np.take(state.shape, [3, 3, 2]))
        )
    starts = _get_sequence_offsets(offsets, value.shape[:-2], state)
    q, k, v = (widen(x).reshape(starts[-1], *x.shape[-2:]) for x in (query, key, value))
    if qk_l2_norm:
        q, k = (x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + _L2_NORM_EPSILON) for x in (q, k))
    if decay is not None:
        decay = _activate_decay(decay.reshape(*v.shape[:2], -1), a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None:
        beta = get_choice("beta_activation", beta_activation, {"none": widen, "sigmoid": sigmoid})(beta)
        beta = beta.reshape(*v.shape[:2], 1)
    state_shape = check_allocation_size((len(starts) - 1, *v.shape[1:], k.shape[2]))
    if state is not None and state.shape != state_shape:
        raise ValueError(f"initial_state has shape {state.shape}, expected {state_shape}")
    outputs, final_states = [], []
    for index, (start, end) in enumerate(itertools.pairwise(starts)):
        queries, keys, values = (x[None, start:end].swapaxes(1, 2) for x in (q, k, v))
        decays, rates = (None if x is None else x[None, start:end].swapaxes(1, 2) for x in (decay, beta))
        initial_state = None if state is None else state[index, None].swapaxes(2, 3)
        y, states = scan_linear_attention(queries, keys, values, initial_state, decays, rates, scale=scale)
        outputs.append(y[0].swapaxes(0, 1))
        final_states.append(states[-1].swapaxes(2, 3))
    return np.concatenate(outputs).reshape(value.shape), op.cast(np.concatenate(final_states), np.float32)


@register_contrib("CausalConvWithState", kernel=conv)
def contrib_causal_conv_with_state(
    op: OpContext,
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Array, ...]:
    """The standard op. With channels_last, x and the state are [batch, positions, *channels]."""
    reject_features(state_window=state_window, state_update_capacity=state_update_capacity)
    if ndim != 1:
        raise NotImplementedError(f"ndim {ndim}")
    if not channels_last:
        return causal_conv_with_state(op, x, w, bias, past, activation=activation, dilation=dilation)

    def flatten_channels(a: Array) -> Array:
        return a.reshape(*a.shape[:2], len(w)).swapaxes(1, 2)

    past = None if past is None else flatten_channels(past)
    results = causal_conv_with_state(op, flatten_channels(x), w, bias, past, activation=activation, dilation=dilation)
    return tuple(y.swapaxes(1, 2).reshape(len(x), y.shape[2], *x.shape[2:]) for y in results)


@register_contrib("LinearAttentionGate", kernel=(softplus, sigmoid))
def linear_attention_gate(
    op: OpContext, a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None
) -> tuple[Array, ...]:
    """The decay, decay_scale * softplus(a + dt_bias), and the update rate, sigmoid(b)."""
    require_broadcast("dt_bias", dt_bias, a.shape)
    require_broadcast("decay_scale", decay_scale, a.shape)
    decay = decay_scale * softplus(a + dt_bias)
    return (decay,) if b is None else (decay, sigmoid(b))


@register_contrib("GatedRMSNorm", category=OpCategory.NORMALIZATION, kernel=(rms_norm, sigmoid))
def gated_rms_norm(
    op: OpContext, x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = EPSILON
) -> Array:
    """The RMS norm of each group of len(scale) features, times the activation of the gate."""
    require_broadcast("gate", gate, x.shape)
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // len(scale), len(scale))
    y = rms_norm(groups, scale, axes=-1, epsilon=epsilon).reshape(x.shape) * sigmoid(gate)
    return y * gate if get_choice("activation", activation, {"silu": True, "swish": True, "sigmoid": False}) else y
