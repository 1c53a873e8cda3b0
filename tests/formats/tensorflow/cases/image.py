import itertools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats
ALIGNMENTS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
BOXES = np.float32([[0, 0, 1, 1], [0.8, 0.13, 0.2, 0.71], [-0.3, 0.4, 0.55, 1.3]])
RESIZES = ["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"]

CASES = [
    *(
        make_case(op, f(2, 7, 8, 3), ksize=[1, 3, 2, 1], strides=[1, 2, 3, 1], padding=padding)
        for op, padding in itertools.product(["MaxPool", "AvgPool"], ["SAME", "VALID"])
    ),
    *(
        make_case(op, f(2, 3, 7, 8), ksize=[1, 1, 3, 2], strides=[1, 1, 2, 3], padding="SAME", data_format="NCHW")
        for op in ("MaxPool", "AvgPool")
    ),
    *(
        make_case(op, f(1, 4, 5, 6, 2), ksize=[1, 2, 2, 3, 1], strides=[1, 2, 2, 2, 1], padding="SAME")
        for op in ("MaxPool3D", "AvgPool3D")
    ),
    make_case("MaxPoolV2", f(1, 5, 5, 2), [1, 2, 2, 1], [1, 2, 2, 1], padding="SAME"),
    make_case(
        "MaxPool", f(1, 2, 2, 4), ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID", rejected="channel axis"
    ),
    make_case(
        "ExtractImagePatches",
        f(2, 7, 8, 3),
        ksizes=[1, 3, 2, 1],
        strides=[1, 2, 1, 1],
        rates=[1, 1, 2, 1],
        padding="SAME",
    ),
    *(
        make_case(op, f(2, 5, 8, 2), size, **alignment)
        for op, size, alignment in itertools.product(RESIZES, [[10, 16], [7, 3], [1, 13]], ALIGNMENTS)
    ),
    *(make_case(op, data.quantized(1, 4, 4, 2, dtype=np.uint8), [8, 8]) for op in RESIZES),
    make_case("ResizeBilinear", f(1, 2, 2, 1), np.int32([0, 4]), rejected="expected a 4-D image"),
    *(
        make_case(
            "ScaleAndTranslate", f(1, 9, 5, 2), [4, 12], np.float32([4 / 9, 2.4]), np.float32([0, shift]), **options
        )
        for kernel in ("triangle", "keyscubic", "lanczos1", "lanczos3", "lanczos5")
        for shift, options in [(0, {"kernel_type": kernel}), (2.2, {"kernel_type": kernel, "antialias": False})]
    ),
    *(
        make_case("CropAndResize", f(2, 6, 9, 2), BOXES, [1, 0, 1], size, method=method, extrapolation_value=7)
        for method, size in itertools.product(["bilinear", "nearest"], [[5, 3], [1, 4]])
    ),
    make_case("DepthToSpace", f(2, 2, 3, 8), block_size=2),
    make_case("SpaceToDepth", f(2, 4, 6, 3), block_size=2),
    make_case(
        "DepthToSpace",
        np.arange(8.0).reshape(1, 8, 1, 1),
        block_size=2,
        data_format="NCHW",
        expected=[np.array([[[[0.0, 2], [4, 6]], [[1, 3], [5, 7]]]])],
    ),
    make_case("SpaceToBatchND", f(2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]]),
    make_case("BatchToSpaceND", f(12, 3, 2, 3), [2, 3], [[1, 0], [0, 2]]),
]
