import functools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, floats = np.float32, data.floats
make_attention_case = functools.partial(make_case, "Attention", opset=23)
QKV, PAST = [floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)], [floats(2, 2, 4, 8), floats(2, 2, 4, 6)]
ZEROS, RAMP = np.zeros((1, 1, 4, 1), f32), f32([1, 3, 5, 11]).reshape(1, 1, 4, 1)


def make_column(*values):
    return f32(values).reshape(1, -1, 1)


CASES = [
    make_attention_case(QKV),
    make_attention_case(QKV, is_causal=1, scale=0.7),
    make_attention_case([*QKV, floats(3, 5) > -0.5]),
    make_attention_case([*QKV, np.where(np.tri(3, 5), floats(3, 5), -np.inf).astype(f32)], softcap=1.5),
    make_attention_case([floats(2, 3, 32), floats(2, 5, 16), floats(2, 5, 12)], q_num_heads=4, kv_num_heads=2),
    *(
        make_attention_case([*QKV, floats(2, 1, 3, 9), *PAST], results=4, qk_matmul_output_mode=mode)
        for mode in range(4)
    ),
    make_attention_case([*QKV, None, None, None, np.int64([5, 3])], opset=24),
    # Equal scores make each output the mean of the values that are visible to it.
    make_attention_case(
        [ZEROS, ZEROS, RAMP], opset=25, left_window_size=1, is_causal=1, expected=[make_column(1, 2, 4, 8)[None]]
    ),
    make_attention_case(
        [ZEROS, ZEROS, RAMP, np.tri(4, 2, -1, bool)], opset=24, expected=[make_column(0, 1, 2, 2)[None]]
    ),
    # A last axis of 1 broadcasts at opset 23, and from 24 is padded so that only key 0 is visible.
    make_attention_case([ZEROS, ZEROS, RAMP, make_column(1, 0, 1, 1) > 0], expected=[make_column(5, 0, 5, 5)[None]]),
    make_attention_case([ZEROS, ZEROS, RAMP, make_column(1, 0, 1, 1)], expected=[make_column(5, 5, 5, 5)[None]]),
    make_attention_case(
        [ZEROS, ZEROS, RAMP, make_column(1, 0, 1, 1) > 0], opset=24, expected=[make_column(1, 0, 1, 1)[None]]
    ),
    make_attention_case([ZEROS, ZEROS, RAMP, np.tri(4, 2, -1, bool)], rejected="attn_mask of shape"),
    make_attention_case([floats(1, 3, 2, 4), *QKV[1:]], rejected="expected rank 4, one batch size"),
    make_case("RotaryEmbedding", [QKV[0], floats(2, 3, 4), floats(2, 3, 4)], opset=23, interleaved=1),
    make_case(
        "RotaryEmbedding",
        [floats(2, 3, 16), floats(9, 2), floats(9, 2), data.between(0, 8, 2, 3, dtype=np.int64)],
        opset=23,
        num_heads=2,
        rotary_embedding_dim=4,
    ),
    make_case(
        "RotaryEmbedding",
        [ZEROS.reshape(1, 1, 1, 4), floats(2, 2), floats(2, 2), np.int64([[2]])],
        opset=23,
        rejected="index 2",
    ),
    # The state goes 0 -> 0 + (4 - 0) / 2 = 2 -> 2 + (10 - 2) / 2 = 6.
    make_case(
        "LinearAttention",
        [make_column(1, 3), make_column(1, 1), make_column(4, 10), None, make_column(0, 0), make_column(0.5, 0.5)],
        opset=27,
        q_num_heads=1,
        kv_num_heads=1,
        results=2,
        expected=[make_column(2, 18), make_column(6)[None]],
    ),
    make_case(
        "CausalConvWithState",
        [f32([[[3, 4, 5]]]), f32([[[10, 1]]]), f32([100]), f32([[[1, 2]]])],
        opset=29,
        dilation=2,
        results=2,
        expected=[f32([[[113, 124, 135]]]), f32([[[4, 5]]])],
    ),
]
