import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from refkern_kernels.sparse import Compressed, Layout
from tests.support import DataGenerator, make_case

data = DataGenerator()
NO_TFLM = {"without": {"tflm": "it lacks the op or this form of it"}}
FLOAT, IDS = [make_output(np.float32)], make_input(np.int32([4, 0, 4, 2]))


def make_densify_case(layout, shape, dtype):
    values = np.zeros(shape, dtype)
    values.ravel()[layout.positions(shape)] = data.between(1, 99, layout.count())
    without = {"tflm": "it lacks the op", "litert": "XNNPACK fails if the result is an output"}
    return make_case("DENSIFY", [make_constant(values, sparsity=layout)], [make_output(dtype)], without=without)


def make_table(limit, q, **storage):
    return make_constant(data.between(-limit, limit - 1, 5, 64, dtype=np.int8), q, **storage)


def make_bag_operands(ids):
    places = np.int32([[0, 0, 0], [0, 0, 1], [1, 1, 0], [2, 0, 0]])
    return [
        make_input(np.int32(ids)),
        make_input(places),
        make_input(np.int32([3, 2, 2])),
        make_input(data.between(1, 4, 4)),
        make_input(data.floats(4, 3, 2)),
    ]


def make_lsh_case(length, kind, *weights):
    operands = [make_constant(data.floats(4, 8)), make_input(data.quantized(3, length)), *weights]
    return make_case("LSH_PROJECTION", operands, [make_output(np.int32)], type=kind, **NO_TFLM)


SCALES = data.between(0.1, 0.2, 5)
BLOCKS = make_quantization(data.between(0.1, 0.2, 5, 2, dtype=np.float16), axis=1, block_size=32)
KEYS, WORDS = make_constant([-11, 0, 1234]), np.array([b"minus", b"zero", b"plenty"], object)
SENTENCE = make_constant(np.array([b"The quick\tbrown fox\n jumps over it"], object))
ROWS = Compressed(np.uint8([0, 2, 2, 3]), np.uint8([0, 2, 1]))

CASES = [
    make_densify_case(Layout((0, 1), (), (3, ROWS)), (3, 4), np.float32),
    make_densify_case(Layout((1, 0), (), (3, ROWS)), (5, 3), np.float16),
    make_densify_case(Layout((0, 1, 2, 3), (0, 1), (3, ROWS, 2, 4)), (6, 12), np.int8),
    make_densify_case(
        Layout((0, 1, 2), (1,), (Compressed(np.int32([0, 3]), np.uint16([0, 2, 5])), ROWS, 2)), (7, 6), np.float32
    ),
    make_case("EMBEDDING_LOOKUP", [IDS, make_constant(data.floats(5, 2, 3))], FLOAT),
    make_case(
        "EMBEDDING_LOOKUP",
        [IDS, make_table(128, make_quantization(0.1))],
        [make_output(np.int8, make_quantization(0.1))],
    ),
    make_case("EMBEDDING_LOOKUP", [IDS, make_table(128, make_quantization(0.1))], FLOAT),
    make_case("EMBEDDING_LOOKUP", [IDS, make_table(128, make_quantization(SCALES))], FLOAT, **NO_TFLM),
    make_case("EMBEDDING_LOOKUP", [IDS, make_table(8, make_quantization(SCALES), packed="int4")], FLOAT, **NO_TFLM),
    make_case("EMBEDDING_LOOKUP", [IDS, make_table(8, BLOCKS, packed="int4")], FLOAT, **NO_TFLM),
    make_case("EMBEDDING_LOOKUP", [IDS, make_table(2, BLOCKS, packed="int2")], FLOAT, **NO_TFLM),
    make_case("EMBEDDING_LOOKUP", [IDS, make_constant(data.floats(4, 2))], FLOAT, rejected="4"),
    *(
        make_case("EMBEDDING_LOOKUP_SPARSE", make_bag_operands([1, 3, 0, 1]), FLOAT, combiner=k, **NO_TFLM)
        for k in range(3)
    ),
    make_case("EMBEDDING_LOOKUP_SPARSE", make_bag_operands([1, -1, 0, 1]), FLOAT, rejected="-1"),
    *(
        make_case(
            "HASHTABLE_LOOKUP",
            [make_input(np.int32([1234, -292, -11, 9999])), KEYS, rows],
            [make_output(rows.dtype), make_output(np.uint8)],
            **NO_TFLM,
        )
        for rows in (make_constant(data.floats(3, 2)), make_constant(WORDS))
    ),
    *(make_lsh_case(length, 2) for length in (1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125, 300)),
    make_lsh_case(8, 1, make_input(data.floats(3))),
    *(
        make_case(
            "SKIP_GRAM",
            [SENTENCE],
            [make_output(object)],
            ngram_size=n,
            max_skip_size=skip,
            include_all_ngrams=every,
            **NO_TFLM,
        )
        for n, skip, every in [(1, 0, False), (2, 2, False), (3, 1, True)]
    ),
]
