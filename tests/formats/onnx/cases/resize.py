import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, i64 = np.float32, np.int64
IMAGE, NONE = data.floats(1, 2, 7, 10), f32([])
ALIGNMENTS = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
TARGETS = [
    [f32([1, 1, 2, 3])],
    [f32([1, 1, 0.6, 1.7])],
    [f32([1, 1, 0.5, 0.7])],
    [None, i64([1, 2, 13, 4])],
    [None, i64([1, 2, 1, 25])],
]
FILTERS = [
    *({"nearest_mode": how} for how in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    *({"mode": mode, "antialias": antialias} for mode in ("linear", "cubic") for antialias in (0, 1)),
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]

CASES = [
    *(
        make_case("Resize", [IMAGE, None, *target], coordinate_transformation_mode=alignment, **options)
        for alignment in ALIGNMENTS
        for options in FILTERS
        for target in TARGETS
    ),
    *(
        make_case("Resize", [IMAGE, *target], mode=mode, opset=10)
        for mode in ("nearest", "linear")
        for target in TARGETS[:3]
    ),
    *(
        make_case("Resize", [IMAGE, NONE, NONE, i64([1, 2, 9, 4])], mode=mode, opset=11)
        for mode in ("nearest", "linear", "cubic")
    ),
    make_case("Resize", [IMAGE, NONE, *TARGETS[1]], coordinate_transformation_mode="tf_half_pixel_for_nn", opset=11),
    *(
        make_case(
            "Resize",
            [IMAGE, f32([0, 0, 0.2, -0.15, 1, 1, 0.9, 1.3]), None, i64([1, 2, rows, 6])],
            mode=mode,
            coordinate_transformation_mode="tf_crop_and_resize",
            extrapolation_value=9.0,
        )
        for mode in ("nearest", "linear", "cubic")
        for rows in (1, 5)
    ),
    *(
        make_case(
            "Resize", [IMAGE, None, None, i64([5, 9])], axes=[3, 2], mode="linear", keep_aspect_ratio_policy=policy
        )
        for policy in ("stretch", "not_larger", "not_smaller")
    ),
    make_case("Resize", [data.floats(1, 1, 3, 4, 5), None, f32([1, 1, 2, 1.5, 0.5])], mode="linear"),
    make_case("Resize", [data.floats(1, 1, 2, 1500), None, None, i64([1, 1, 3, 1111])], mode="linear"),
    make_case("Resize", [data.quantized(1, 1, 3, 3), None, f32([1, 1, 2, 2])]),
    make_case("Resize", [np.uint8([0, 100]), None, f32([2])], mode="linear", expected=[np.uint8([0, 25, 75, 100])]),
    make_case("Resize", [IMAGE, None, f32([1, 1, 2, 2]), i64([1, 2, 3, 4])], rejected="either"),
    make_case("Resize", [IMAGE, None, f32([1, 1, 1e6, 1e6])], rejected="past the limit"),
    make_case("Resize", [IMAGE, None, *TARGETS[0]], mode="area", rejected="mode area"),
    *(
        make_case("Upsample", [IMAGE], scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
        for mode in ("nearest", "linear")
    ),
    *(make_case("Upsample", [IMAGE, f32([1, 1, 3, 2.5])], mode=mode, opset=9) for mode in ("nearest", "linear")),
]
