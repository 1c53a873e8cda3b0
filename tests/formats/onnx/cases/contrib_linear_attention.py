import functools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
floats = data.floats
make_contrib_case = functools.partial(make_case, domain="com.microsoft")


def make_linear_case(q_heads, k_heads, v_heads, rule="gated_delta", *, decay_size=1, has_state=True, **attributes):
    qkv = [floats(2, 5, 4 * q_heads), floats(2, 5, 4 * k_heads, scale=0.4), floats(2, 5, 3 * v_heads)]
    decay = data.between(-1, 0, 2, 5, v_heads * decay_size) if "gated" in rule else None
    beta = data.between(0, 1, 2, 5, v_heads) if "delta" in rule else None
    operands = [*qkv, floats(2, v_heads, 4, 3) if has_state else None, decay, beta]
    attributes |= {"q_num_heads": q_heads, "kv_num_heads": v_heads, "update_rule": rule}
    return make_contrib_case("LinearAttention", operands, results=2, **attributes)


def make_delta_net_case(token_shape, *, offsets=None, packed=False, decay_shape=(), dtype=np.float32, **attributes):
    """Two sequences, with 2 key heads of 8 features and 4 value heads of 6."""
    qkv = [floats(*token_shape, *shape, scale=0.3, dtype=dtype) for shape in [(2, 8), (2, 8), (4, 6)]]
    if packed:
        qkv = [floats(*token_shape, 56, scale=0.3, dtype=dtype), None, None]
    rule = attributes.get("update_rule", "gated_delta")
    decay = data.between(-1, 0, *token_shape, 4, *decay_shape) if "gated" in rule else None
    beta = data.between(0, 1, *token_shape, 4) if "delta" in rule else None
    gate_parameters = [floats(4), floats(4, *decay_shape)] if "gate_activation" in attributes else []
    state = None if offsets and not packed else floats(2, 4, 6, 8)
    operands = [*qkv, offsets and np.int32(offsets), decay, beta, state, *gate_parameters]
    return make_contrib_case("GatedDeltaNet", operands, results=2, **attributes)


CONVOLUTION_WEIGHTS = [floats(6, 1, 3), floats(6)]
CASES = [
    *(make_linear_case(2, 2, 2, rule) for rule in ("linear", "gated", "delta", "gated_delta")),
    make_linear_case(4, 2, 2, decay_size=4, scale=0.7, state_window=0),
    make_linear_case(2, 2, 4, has_state=False),
    make_linear_case(4, 1, 4),
    make_linear_case(2, 2, 2, state_window=2, rejected="state_window"),
    *(make_delta_net_case([6], update_rule=rule) for rule in ("linear", "gated", "delta", "gated_delta")),
    make_delta_net_case([2, 3], gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1, scale=0.5),
    make_delta_net_case([2, 3], gate_activation="qwen", packed=True, dtype=np.float16, chunk_size=32),
    make_delta_net_case([7], offsets=[0, 2, 7], decay_shape=[8], gate_activation="kda", gate_lower_bound=-3.0),
    make_delta_net_case([7], offsets=[0, 0, 7], packed=True, gate_activation="sigmoid"),
    make_delta_net_case([7], offsets=[0, 2, 6], rejected="sequence offsets"),
    make_delta_net_case([6], state_update_capacity=2, rejected="state_update_capacity"),
    make_contrib_case("CausalConvWithState", [floats(2, 6, 5), CONVOLUTION_WEIGHTS[0]], results=2),
    make_contrib_case(
        "CausalConvWithState",
        [floats(2, 6, 1), *CONVOLUTION_WEIGHTS, floats(2, 6, 2)],
        activation="silu",
        ndim=1,
        state_window=0,
        results=2,
    ),
    make_contrib_case(
        "CausalConvWithState",
        [floats(2, 5, 2, 3), *CONVOLUTION_WEIGHTS, floats(2, 4, 2, 3)],
        channels_last=1,
        dilation=2,
        results=2,
    ),
    make_contrib_case("LinearAttentionGate", [floats(2, 3, 4, scale=10), *floats(2, 4), floats(2, 3, 4)], results=2),
    make_contrib_case("LinearAttentionGate", [floats(2, 3, 4, dtype=np.float16), *floats(2, 4)]),
    make_contrib_case("GatedRMSNorm", [floats(2, 3, 12), floats(4), floats(2, 3, 12)]),
    make_contrib_case("GatedRMSNorm", [floats(3, 8), floats(8), floats(3, 8)], activation="sigmoid", epsilon=0.1),
]
