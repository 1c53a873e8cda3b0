import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import exclude_tflm, generate_small_values, make_plain_case

data = DataGenerator()
F32, I32, I64 = np.float32, np.int32, np.int64
X, IMAGE, SCALE = data.floats(4, 5, 6), data.floats(2, 4, 6, 8), make_quantization(0.1, -7)
PADDINGS = [[1, 0], [2, 3], [0, 4]]
UNSET_PADDING = exclude_tflm("it pads with whatever its arena held")


def generate_each_type(*shape):
    return [data.floats(*shape), generate_small_values(data, I32, *shape), make_input(data.quantized(*shape), SCALE)]


def sample_slice_case():
    ends = [data.between(-7, 7, 3, dtype=I32).tolist() for _ in ("begin", "end")]
    begin_mask, end_mask = data.between(0, 7, 2, dtype=I32).tolist()
    strides = data.random.choice([-2, -1, 1, 3], 3).tolist()
    return make_plain_case(
        "STRIDED_SLICE", X, *ends, strides, begin_mask=begin_mask, end_mask=end_mask, without=exclude_tflm()
    )


CASES = [
    *(make_plain_case("TRANSPOSE", x, [2, 0, 1]) for x in generate_each_type(2, 3, 4)),
    make_plain_case("TRANSPOSE", data.floats(2, 3, 1, 2, 4), [4, -2, 0, 2, 1], without=exclude_tflm()),
    make_plain_case("TRANSPOSE", X, [0, 0, 1], rejected="repeated axis"),
    *(make_plain_case("REVERSE_V2", X, axes) for axes in ([0], [-1], [1, 2])),
    *(make_plain_case("REVERSE_SEQUENCE", X, t([0, 6, 3, 1, 2]), seq_dim=2, batch_dim=1) for t in (I32, I64)),
    make_plain_case("REVERSE_SEQUENCE", X, [9, 0, 0, 0], seq_dim=1, rejected="expected 4 values from 0 to 5"),
    *(
        make_plain_case("TILE", x, [2, 1, 3])
        for x in (*generate_each_type(2, 3, 1), generate_small_values(data, object, 1, 2, 2))
    ),
    make_plain_case("TILE", X, [2], rejected="expected 3 non-negative values"),
    make_plain_case("TILE", X, [2**12] * 3, rejected="past the limit"),
    *(
        make_plain_case(
            "CONCATENATION",
            generate_small_values(data, dtype, 2, 3, 2),
            generate_small_values(data, dtype, 2, 1, 2),
            axis=axis,
        )
        for dtype in (F32, I32, I64, bool)
        for axis in (1, -2)
    ),
    make_plain_case("CONCATENATION", X, data.floats(4, 5, 0), X, axis=2, without=exclude_tflm()),
    make_plain_case("CONCATENATION", X, IMAGE, rejected="dimensions"),
    make_plain_case("CONCATENATION", X, X, fused_activation_function="RELU", rejected="not implemented"),
    *(
        make_plain_case("PACK", x, x, x, values_count=3, axis=axis)
        for x, axis in zip(generate_each_type(2, 4), (0, -1, 1))
    ),
    make_plain_case("PACK", data.floats(), data.floats(), values_count=2),
    make_plain_case("PACK", X, X, values_count=3, rejected="values_count"),
    *(
        make_plain_case("UNPACK", x, outputs=3, num=3, axis=axis)
        for x, axis in zip(generate_each_type(3, 3, 3), (0, -1, 1))
    ),
    make_plain_case("UNPACK", data.floats(2), outputs=2, num=2),
    make_plain_case("UNPACK", X, outputs=2, num=2, rejected="size 4, expected 2"),
    *(
        make_plain_case("SPLIT", axis, x, outputs=2, num_splits=2)
        for x, axis in zip(generate_each_type(2, 4, 6), (-1, 0, 1))
    ),
    make_plain_case("SPLIT", 1, X, outputs=2, num_splits=2, rejected="2 equal parts"),
    *(make_plain_case("SPLIT_V", x, [1, 3, 2], -1, outputs=3, num_splits=3) for x in generate_each_type(2, 6)),
    make_plain_case("SPLIT_V", X, [2, -1, 0], 1, outputs=3, num_splits=3, without=exclude_tflm()),
    make_plain_case("SPLIT_V", X, [2, 2], 1, outputs=2, num_splits=2, rejected="size 5 cannot be split"),
    *(
        make_plain_case("SLICE", x, [1, 0, 2], [2, -1, 3])
        for x in (*generate_each_type(4, 5, 6), generate_small_values(data, object, 4, 5, 6))
    ),
    make_plain_case("SLICE", X, make_constant(I64([4, 1, 1])), make_constant(I64([0, 1, -1])), without=exclude_tflm()),
    make_plain_case("SLICE", X, [3, 0, 0], [2, 1, 1], rejected="out of bounds"),
    *(sample_slice_case() for _ in range(16)),
    *(make_plain_case("STRIDED_SLICE", x, [1, -1, 0], [3, 0, 9], [1, -2, 2]) for x in generate_each_type(4, 5, 6)),
    *(
        make_plain_case("STRIDED_SLICE", X, [1, -2], [2, 4], [1, 1], without=exclude_tflm(), **masks)
        for masks in (
            {},
            {"shrink_axis_mask": 2},
            {"shrink_axis_mask": 1, "begin_mask": 1},
            {"ellipsis_mask": 1},
            {"ellipsis_mask": 1, "shrink_axis_mask": 2},
            {"new_axis_mask": 1},
            {"new_axis_mask": 2, "ellipsis_mask": 1},
        )
    ),
    make_plain_case("STRIDED_SLICE", X, [1, 2, -1], [2, 3, 0], [1, 1, 1], shrink_axis_mask=7),
    make_plain_case("STRIDED_SLICE", X, [1, -3, 4], [2, 2, -3], [1, 1, -1], offset=True, without=exclude_tflm()),
    make_plain_case("STRIDED_SLICE", X, [0], [1], [0], rejected="cannot be zero"),
    make_plain_case("STRIDED_SLICE", X, [4], [5], [1], shrink_axis_mask=1, rejected="out of bounds"),
    *(make_plain_case("DYNAMIC_UPDATE_SLICE", X, data.floats(2, 5, 3), I32(at)) for at in ([1, 0, 2], [9, 9, -9])),
    make_plain_case("DYNAMIC_UPDATE_SLICE", data.floats(2), data.floats(3), [0], rejected="sizes within"),
    *(make_plain_case("PAD", x, PADDINGS) for x in generate_each_type(2, 3, 4)),
    make_plain_case("PAD", IMAGE, [[0, 0], [1, 2], [2, 1], [0, 0]]),
    make_plain_case(
        "PAD", make_input(data.quantized(3, dtype=np.uint8), make_quantization(0.1, 200)), make_constant(I64([[1, 2]]))
    ),
    make_plain_case(
        "PAD",
        make_input(data.quantized(3), SCALE),
        [[1, 2]],
        to=make_output(np.int8, make_quantization(0.2, 9)),
        without={"litert": "rejects it"},
    ),
    make_plain_case("PADV2", X, PADDINGS, -2.5),
    make_plain_case("PADV2", make_input(data.quantized(3), SCALE), [[1, 2]], make_constant(np.int8([99]), SCALE)),
    make_plain_case("PAD", X, [[0, 0], [-1, 0], [0, 0]], rejected="expected non-negative"),
    *(make_plain_case("MIRROR_PAD", x, PADDINGS, mode=mode) for x in generate_each_type(2, 4, 5) for mode in (0, 1)),
    make_plain_case("MIRROR_PAD", data.floats(3), [[3, 3]], mode=1),
    make_plain_case("MIRROR_PAD", data.floats(3), [[3, 0]], rejected="can mirror"),
    *(
        make_plain_case("DILATE", generate_small_values(data, t, 2, 3, 4), [3, 1, 2], make_constant(t(9)))
        for t in (F32, np.int8, I64)
    ),
    make_plain_case("DILATE", X, [1, 0, 1], 0.0, rejected="3 positive values"),
    *(
        make_plain_case("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 0], [2, 3]], without=UNSET_PADDING)
        for x in generate_each_type(2, 3, 4, 2)
    ),
    make_plain_case("SPACE_TO_BATCH_ND", X, [3], [[0, 1]], without=UNSET_PADDING),
    make_plain_case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[0, 0], [0, 0]]),
    make_plain_case("SPACE_TO_BATCH_ND", X, [5], [[0, 0]]),
    make_plain_case("SPACE_TO_BATCH_ND", X, [3], [[0, 0]], rejected="divisible by"),
    *(make_plain_case("BATCH_TO_SPACE_ND", x, [2, 3], [[1, 0], [2, 3]]) for x in generate_each_type(12, 2, 3, 2)),
    make_plain_case("BATCH_TO_SPACE_ND", X, [2], [[0, 1]]),
    make_plain_case("BATCH_TO_SPACE_ND", X, [3], [[0, 0]], rejected="batch divisible"),
    *(
        make_plain_case(op, x, block_size=2)
        for op in ("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
        for x in generate_each_type(2, 4, 6, 8)
    ),
    *(
        make_plain_case(op, IMAGE, block_size=3, rejected="divisible by 3")
        for op in ("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
    ),
    *(make_plain_case("MATRIX_DIAG", x) for x in generate_each_type(2, 3)),
    *(
        make_plain_case("MATRIX_SET_DIAG", data.floats(2, *shape), data.floats(2, 3))
        for shape in ((3, 3), (3, 5), (4, 3))
    ),
    make_plain_case("MATRIX_SET_DIAG", X, data.floats(4, 6), rejected="one main diagonal"),
]
