import itertools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, floats = np.float32, data.floats
X = np.maximum(floats(2, 4, 7, 9), 0)
# Random points, some far outside, then every centre and edge of a pixel.
EDGES = np.stack(np.meshgrid(np.linspace(-1, 1, 19), np.linspace(-1, 1, 15)), axis=-1).astype(f32)
GRID = np.stack([floats(15, 19, 2, scale=1.5), EDGES])
REGIONS = np.concatenate(
    [np.sort(data.between(-4, 22, 12, 2, 2), axis=1).reshape(12, 4), f32([[2, 2, 2, 2], [0, 0, 12, 8]])]
)
IMAGES = data.between(0, 1, 14, dtype=np.int64)
BOXES, SCORES = data.between(0.2, 1, 2, 60, 4), data.between(0, 1, 2, 3, 60)
BINS = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}

CASES = [
    *(
        make_case("GridSample", [X, GRID], mode=mode, padding_mode=padding, align_corners=aligned)
        for mode, padding, aligned in itertools.product(
            ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
        )
    ),
    make_case("GridSample", [X, GRID], mode="bilinear", opset=16),
    make_case("GridSample", [floats(1, 2, 3, 4, 5), floats(1, 3, 3, 3, 3)], padding_mode="reflection"),
    make_case("GridSample", [X, GRID], mode="sharp", rejected="mode sharp"),
    make_case("AffineGrid", [floats(2, 2, 3), np.int64([2, 1, 30, 7])]),
    make_case("AffineGrid", [floats(1, 3, 4), np.int64([1, 1, 3, 4, 5])], align_corners=1),
    *(
        make_case("RoiAlign", [X - 0.2, REGIONS, IMAGES], opset=opset, mode=mode, sampling_ratio=ratio, **BINS)
        for opset, mode, ratio in itertools.product((10, 16), ("avg", "max"), (0, 2))
    ),
    make_case("RoiAlign", [X, REGIONS[:1], np.int64([2])], rejected="index 2"),
    make_case("RoiAlign", [X, REGIONS[:1], np.int64([[0, 0]])], rejected="do not match batch_indices"),
    make_case(
        "MaxRoiPool", [X - 1, np.hstack([f32(IMAGES[:, None]), REGIONS])], pooled_shape=[3, 2], spatial_scale=0.5
    ),
    make_case("DeformConv", [X, floats(3, 4, 2, 3), floats(2, 12, 6, 7)], opset=19),
    make_case(
        "DeformConv",
        [X, floats(6, 2, 2, 2), floats(2, 16, 4, 8, scale=2), floats(6), floats(2, 8, 4, 8)],
        group=2,
        offset_group=2,
        pads=[1, 0, 1, 1],
        strides=[2, 1],
        dilations=[1, 2],
        opset=22,
    ),
    make_case("NonMaxSuppression", [BOXES, SCORES], opset=10),
    make_case("NonMaxSuppression", [BOXES, SCORES, np.int64([30]), f32([0.2]), f32([0.4])]),
    make_case("NonMaxSuppression", [BOXES, SCORES, np.int64([5]), f32([0.5])], center_point_box=1),
]
