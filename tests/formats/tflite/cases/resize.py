import numpy as np

from refkern.formats.tflite.builder import make_input, make_quantization
from tests.support import DataGenerator
from tests.support.tflite_cases import exclude_tflm, make_plain_case

data = DataGenerator()
SIZES = [((3, 4), [6, 8]), ((7, 5), [3, 11]), ((1, 9), [4, 1]), ((26, 14), [22, 46]), ((6, 2), [74, 82])]
ALIGNMENTS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
BOTH = {"align_corners": True, "half_pixel_centers": True}

CASES = [
    *(
        make_plain_case(op, data.floats(2, *image, 3), size, **alignment)
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for image, size in SIZES
        for alignment in ALIGNMENTS
    ),
    make_plain_case("RESIZE_NEAREST_NEIGHBOR", data.floats(1, 3, 4, 2), [7, 3], without=exclude_tflm(), **BOTH),
    *(
        make_plain_case(
            "RESIZE_NEAREST_NEIGHBOR",
            make_input(data.quantized(1, *image, 2, dtype=dtype), make_quantization(0.1)),
            size,
        )
        for dtype in (np.int8, np.uint8, np.int16)
        for image, size in SIZES[1::2]
    ),
    make_plain_case("RESIZE_BILINEAR", data.floats(1, 2, 2, 1), [4, 4], rejected="exclude each other", **BOTH),
    make_plain_case("RESIZE_BILINEAR", data.floats(1, 2, 2, 1), [0, 4], rejected="cannot be resized"),
    make_plain_case("RESIZE_NEAREST_NEIGHBOR", data.floats(1, 2, 2, 1), [2**20, 2**20], rejected="past the limit"),
]
