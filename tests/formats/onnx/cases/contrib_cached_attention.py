import functools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
i32, floats = np.int32, data.floats
make_contrib_case = functools.partial(make_case, domain="com.microsoft")
TABLES = [np.cos(angles := floats(32, 8)), np.sin(angles)]


def make_group_query_case(
    count, lengths, cache_length, *extra_operands, packed=False, shared=False, bits=0, **attributes
):
    batch = len(lengths)
    qkv = [floats(batch, count, 128), None, None] if packed else [floats(batch, count, n) for n in (64, 32, 32)]
    if shared:
        qkv[1:] = floats(2, batch, 0, 32)
    past = [floats(batch, 2, cache_length, 16) if cache_length else None for _ in "kv"]
    if bits:
        past = data.quantized(2, batch, 2, cache_length, 2 * bits, dtype=np.int8 if bits == 8 else np.uint8)
    operands = [*qkv, *past, i32(lengths) - 1, i32(max(lengths)), *extra_operands]
    return make_contrib_case("GroupQueryAttention", operands, num_heads=4, kv_num_heads=2, results=3, **attributes)


def make_quantized_cache_case(count, lengths, cache_length, bits, quant_type, **attributes):
    scales = data.between(1, 3, 2, *([1] if quant_type == "PER_TENSOR" else [1, 2, 1, 16])) / 2 ** (bits - 1)
    attributes |= {"k_quant_type": quant_type, "v_quant_type": quant_type, "kv_cache_bit_width": bits}
    operands = [*TABLES, None, None, None, *scales]
    return make_group_query_case(count, lengths, cache_length, *operands, bits=bits, do_rotary=1, **attributes)


def make_sparse_case():
    """Equal scores make each output the mean of the visible values. The second block does not see the first."""
    values, cache = np.float32([1, 3, 5, 9]).reshape(1, 4, 1), np.full((1, 1, 5, 1), 7, np.float32)
    operands = [0 * values, values, 2 * values, cache, cache, i32([[0, 1, 2]]), i32([[0, 1]]), i32(4), i32([4])]
    caches = [np.float32(cache).reshape(1, 1, 5, 1) for cache in ([1, 3, 5, 9, 7], [2, 6, 10, 18, 7])]
    expected = [np.float32([2, 4, 10, 14]).reshape(1, 4, 1), *caches]
    return make_contrib_case(
        "SparseAttention", operands, num_heads=1, kv_num_heads=1, sparse_block_size=2, results=3, expected=expected
    )


CASES = [
    make_group_query_case(5, [5, 5], 0),
    make_group_query_case(5, [5, 3], 0),
    make_group_query_case(5, [5, 3], 0, *TABLES, do_rotary=1),
    make_group_query_case(5, [5], 0, *TABLES, np.arange(2, 7)[None], do_rotary=1),
    make_group_query_case(1, [7, 4], 6, *TABLES, do_rotary=1, rotary_interleaved=1, packed=True),
    make_group_query_case(1, [7, 7], 6, *TABLES, np.int64([[9], [2]]), do_rotary=1),
    make_group_query_case(3, [7], 4, local_window_size=3, softcap=2.0, scale=0.4),
    make_group_query_case(1, [5, 3], 9, smooth_softmax=1),
    make_group_query_case(4, [4], 0, None, None, None, floats(1, 4, 4, 4), floats(4)),
    make_group_query_case(4, [4], 0, causal=0),
    make_group_query_case(4, [4], 4, shared=True),
    make_group_query_case(4, [4, 3], 4, *TABLES, do_rotary=1, shared=True),
    make_group_query_case(1, [7, 4], 7, *TABLES, do_rotary=1, shared=True),
    make_group_query_case(3, [7], 9, local_window_size=3, shared=True),
    make_group_query_case(1, [5], 4, shared=True, rejected="out of range for a cache"),
    make_group_query_case(1, [9], 4, rejected="out of range for a cache"),
    make_group_query_case(1, [7], 6, kv_cache_bit_width=0),
    make_group_query_case(1, [7], 6, kv_cache_bit_width=8, rejected="kv_cache_bit_width is 8, expected 0"),
    *(
        make_group_query_case(*sizes, *TABLES, do_rotary=1, local_window_size=4, sliding_window_cache=1)
        for sizes in [(3, [3], 4), (9, [9, 9], 4), (1, [3, 5, 20], 4), (1, [6, 7, 11], 6), (5, [13], 6), (12, [30], 7)]
    ),
    make_group_query_case(1, [7], 3, local_window_size=4, sliding_window_cache=1, rejected="local_window_size is 4"),
    *(
        make_quantized_cache_case(*sizes, bits, quant_type)
        for bits in (8, 4)
        for quant_type in ("PER_TENSOR", "PER_CHANNEL")
        for sizes in [(5, [5, 5], 0), (1, [7, 4], 6)]
    ),
    make_quantized_cache_case(3, [12], 6, 8, "PER_TENSOR", local_window_size=4, sliding_window_cache=1),
    make_sparse_case(),
]
