import functools

import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
i32, floats = np.int32, data.floats
make_contrib_case = functools.partial(make_case, domain="com.microsoft")
BERT = [floats(2, 5, 12), Constant(floats(12, 48, scale=0.3)), floats(48)]
QUANTIZED_BERT = [
    data.quantized(2, 5, 12, dtype=np.uint8),
    Constant(data.between(-63, 63, 12, 48, dtype=np.int8)),
    floats(48),
]
MASKS = [None, i32([5, 3]), i32([5, 4, 0, 2]), i32([[1, 1, 0, 1, 0], [0] * 5]), i32(floats(2, 5, 5) > -0.5)]
CROSS = [floats(2, 3, 16), floats(2, 5, 16), floats(2, 5, 12)]
TABLES = [np.cos(angles := floats(16, 8)), np.sin(angles)]
POSITIONS_3D = data.between(0, 15, 3, 2, 3, dtype=np.int64)

CASES = [
    *(make_contrib_case("Attention", [*BERT, mask], num_heads=2) for mask in MASKS),
    make_contrib_case(
        "Attention", [*BERT, MASKS[1], None, floats(1, 2, 5, 5)], num_heads=2, scale=0.2, mask_filter_value=-2.0
    ),
    make_contrib_case("Attention", [*BERT, None, floats(2, 2, 2, 3, 8)], num_heads=2, unidirectional=1, results=2),
    make_contrib_case("Attention", BERT, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    make_contrib_case("Attention", BERT, num_heads=2, do_rotary=1, rejected="do_rotary"),
    make_contrib_case(
        "QAttention",
        [*QUANTIZED_BERT, np.float32(0.01), np.float32(0.01), MASKS[1], np.uint8(120), np.int8(0)],
        num_heads=4,
    ),
    make_contrib_case(
        "QAttention", [*QUANTIZED_BERT, np.float32(0.01), data.between(0.001, 0.004, 48)], num_heads=2, unidirectional=1
    ),
    make_contrib_case("MultiHeadAttention", CROSS, num_heads=2),
    make_contrib_case("MultiHeadAttention", [*CROSS, floats(44), MASKS[3], floats(2, 1, 3, 5)], num_heads=2, scale=0.3),
    make_contrib_case(
        "MultiHeadAttention", [CROSS[0], floats(2, 2, 5, 8), floats(2, 2, 5, 8), floats(48)], num_heads=2
    ),
    make_contrib_case(
        "MultiHeadAttention",
        [*floats(3, 2, 3, 16), floats(48), None, None, *floats(2, 2, 2, 4, 8)],
        num_heads=2,
        unidirectional=1,
        results=3,
    ),
    make_contrib_case("RotaryEmbedding", [floats(2, 3, 32), np.int64([4]), *TABLES]),
    make_contrib_case(
        "RotaryEmbedding", [floats(2, 2, 3, 16), np.int64([[0, 5, 2], [7, 8, 9]]), *TABLES], interleaved=1
    ),
    make_contrib_case(
        "RotaryEmbedding", [floats(1, 3, 48), np.int64([[0, 5, 2]]), *TABLES], num_heads=2, rotary_embedding_dim=16
    ),
    make_contrib_case(
        "MRotaryEmbedding", [floats(2, 3, 32), POSITIONS_3D, *TABLES], mrope_section=[2, 3, 3], num_heads=2
    ),
    make_contrib_case(
        "MRotaryEmbedding",
        [floats(2, 2, 3, 16), POSITIONS_3D, *TABLES],
        mrope_section=[5, 2, 1],
        mrope_layout=1,
        interleaved=1,
        scale=1.25,
    ),
    make_contrib_case(
        "MRotaryEmbedding",
        [floats(2, 3, 48), POSITIONS_3D, *TABLES],
        mrope_section=[1, 4, 3],
        mrope_layout=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    make_contrib_case(
        "MRotaryEmbedding", [floats(2, 3, 32), POSITIONS_3D, *TABLES], mrope_section=[2, 3, 2], rejected="mrope_section"
    ),
]
