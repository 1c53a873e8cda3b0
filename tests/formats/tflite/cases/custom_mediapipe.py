import struct

import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output
from tests.support import DataGenerator, make_case

data = DataGenerator()
FLOAT = make_output(np.float32)
XNNPACK_ONLY = dict.fromkeys(["litert-ref", "litert-builtin", "tflm"], "only XNNPACK has the op")
POOL = {"domain": "custom", "custom_options": struct.pack("<10i", 1, 2, 2, 2, 2, 0, 0, 0, 0, 0)}


def make_image(rows):
    return np.float32(rows)[None, :, :, None]


def make_transposed_case(size, padding, stride_w, stride_h):
    operands = [
        make_input(data.floats(1, 4, 5, 3)),
        make_constant(data.floats(2, *size, 3)),
        make_constant(data.floats(2)),
    ]
    options = {"custom_options": struct.pack("<3i", padding, stride_w, stride_h), "without": XNNPACK_ONLY}
    return make_case("Convolution2DTransposeBias", operands, [FLOAT], domain="custom", **options)


def make_unpooling_case(indices, **options):
    valid = struct.pack("<10i", 2, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    return make_case(
        "MaxUnpooling2D",
        [make_input(make_image([[7, 8]])), make_input(indices)],
        [FLOAT],
        domain="custom",
        custom_options=valid,
        **options,
    )


UNPOOLED = [make_image([[0, 7, 0, 0], [0, 0, 8, 0]])]

CASES = [
    make_transposed_case((2, 2), 1, 2, 2),
    make_transposed_case((4, 3), 1, 2, 2),
    make_transposed_case((3, 2), 2, 1, 2),
    make_case(
        "MaxPoolingWithArgmax2D",
        [make_input(make_image([[1, 7, -5], [7, 2, -3]]))],
        [FLOAT, FLOAT],
        **POOL,
        expected=[make_image([[7, -3]]), make_image([[1.1, 2.1]])],
    ),
    make_unpooling_case(make_image([[1.1, 2.1]]), expected=UNPOOLED),
    make_unpooling_case(np.uint32([2, 1]).view(np.float32).reshape(1, 1, 2, 1), without=XNNPACK_ONLY),
    make_unpooling_case(np.int32([1, 6]).reshape(1, 1, 2, 1), expected=UNPOOLED),
    make_unpooling_case(make_image([[1.1, 4.1]]), rejected="4"),
]
