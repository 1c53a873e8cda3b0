import functools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
floats = data.floats
make_contrib_case = functools.partial(make_case, domain="com.microsoft")
X, generate_ids = floats(2, 3, 40), functools.partial(data.between, dtype=np.int32)
TABLES = [floats(9, 40), floats(6, 40), floats(2, 40), floats(40), floats(40)]
QUANTIZED_TABLES = [data.quantized(*table.shape, dtype=np.uint8) for table in TABLES]
TABLE_PARAMETERS = [*data.between(0.01, 0.03, 5), *data.between(100, 150, 5, dtype=np.uint8)]

CASES = [
    make_contrib_case(
        "QEmbedLayerNormalization",
        [
            generate_ids(0, 8, 2, 5),
            generate_ids(0, 1, 2, 5),
            *QUANTIZED_TABLES,
            generate_ids(1, 1, 2, 5),
            *TABLE_PARAMETERS,
        ],
        results=2,
    ),
    make_case("SimplifiedLayerNormalization", [X, floats(40)], opset=14),
    make_case("SimplifiedLayerNormalization", [X, floats(3, 40)], axis=1, epsilon=0.1),
    make_contrib_case("SkipLayerNormalization", [X, floats(2, 3, 40), floats(40), floats(40), floats(40)], results=4),
    make_contrib_case("SkipLayerNormalization", [X + 30, floats(3, 40), floats(40)], epsilon=0.01),
    make_contrib_case("SkipSimplifiedLayerNormalization", [X, floats(1, 3, 40), floats(40), floats(40)], results=4),
    make_contrib_case(
        "EmbedLayerNormalization",
        [generate_ids(0, 8, 2, 5), generate_ids(0, 1, 2, 5), *TABLES, np.tri(2, 5, 2, np.int32)],
        results=3,
    ),
    make_contrib_case(
        "EmbedLayerNormalization",
        [generate_ids(0, 8, 2, 5), None, *TABLES[:2], None, *TABLES[3:], None, generate_ids(0, 5, 1, 5)],
        results=2,
    ),
    make_contrib_case(
        "EmbedLayerNormalization",
        [generate_ids(9, 9, 2, 5), generate_ids(0, 1, 2, 5), *TABLES],
        results=2,
        rejected="index 9",
    ),
]
