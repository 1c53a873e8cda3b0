"""The float16 ops that only XNNPACK runs, and QUANTIZE from float16."""

import numpy as np

from refkern.formats.tflite.builder import make_constant, make_output, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import make_plain_case

data = DataGenerator()
F16 = np.float16
ONLY_XNNPACK = dict.fromkeys(["litert-ref", "litert-builtin"], "it has no float16 kernel")
IMAGE = data.floats(2, 9, 8, 5, dtype=F16)
POOL = {"filter_height": 3, "filter_width": 2, "stride_h": 2, "stride_w": 1}

CASES = [
    *(
        make_plain_case(op, IMAGE, axes, keep_dims=keep_dims, without=ONLY_XNNPACK)
        for op in ("MEAN", "REDUCE_MAX", "REDUCE_MIN")
        for axes, keep_dims in [([1, 2], True), ([3], False)]
    ),
    make_plain_case(
        "MEAN", data.floats(3, 5000, dtype=F16) + 20, [1], without=ONLY_XNNPACK
    ),  # The sum exceeds float16's range.
    *(
        make_plain_case("AVERAGE_POOL_2D", IMAGE, padding=padding, without=ONLY_XNNPACK, **POOL)
        for padding in ("SAME", "VALID")
    ),
    make_plain_case("SQUARED_DIFFERENCE", IMAGE, data.floats(5, dtype=F16), without=ONLY_XNNPACK),
    make_plain_case("PRELU", IMAGE, make_constant(data.floats(5, dtype=F16)), without=ONLY_XNNPACK),
    *(
        make_plain_case(
            "QUANTIZE", np.arange(-300, 303, dtype=F16) / 8, to=make_output(dtype, make_quantization(scale, zero_point))
        )
        for dtype, zero_point in [(np.int8, -3), (np.uint8, 130), (np.int16, 0)]
        for scale in (0.25, 0.3, 0.1)
    ),
]
