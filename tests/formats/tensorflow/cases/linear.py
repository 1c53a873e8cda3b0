import itertools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats


def make_per_axis_list(layout, *spatial, batch=1, channels=1):
    return [batch, channels, *spatial] if layout[1] == "C" else [batch, *spatial, channels]


CASES = []
for layout, padding, stride in itertools.product(["NHWC", "NCHW"], ["SAME", "VALID"], [1, 2]):
    shape = make_per_axis_list(layout, 7, 8, batch=2, channels=4)
    options = {"strides": make_per_axis_list(layout, stride, stride), "padding": padding, "data_format": layout}
    small = [-(-(n - (k - 1) * (padding == "VALID")) // stride) for n, k in ((7, 3), (8, 2))]
    CASES += [
        make_case("Conv2D", f(*shape), f(3, 2, 4, 5), **options),
        make_case("DepthwiseConv2dNative", f(*shape), f(3, 2, 4, stride), **options),
        make_case(
            "Conv2DBackpropInput",
            shape,
            f(3, 2, 4, 5),
            f(*make_per_axis_list(layout, *small, batch=2, channels=5)),
            **options,
        ),
    ]

ONES, EXPLICIT = [1, 1, 1, 1], {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 0, 1, 3, 0, 0]}
CASES += [
    make_case("Conv2D", f(1, 9, 9, 2), f(3, 3, 2, 3), strides=ONES, padding="SAME", dilations=[1, 2, 3, 1]),
    make_case("Conv2D", f(1, 6, 6, 2), f(3, 3, 2, 3), strides=[1, 2, 1, 1], **EXPLICIT),
    make_case("Conv2D", f(1, 5, 5, 4), f(3, 3, 2, 6), strides=ONES, padding="SAME"),
    make_case("Conv2D", f(1, 5, 5, 2, dtype=float), f(3, 3, 2, 2, dtype=float), strides=ONES, padding="VALID"),
    make_case(
        "Conv2D",
        f(1, 5, 5, 2),
        f(3, 3, 3, 2),
        strides=ONES,
        padding="VALID",
        rejected="expected channel and filter counts",
    ),
    make_case("Conv2D", f(2, 5, 5, 2), f(3, 3, 2, 2), strides=[2, 1, 1, 1], padding="VALID", rejected="the batch"),
    make_case("Conv2DBackpropInput", [5, 5], f(1, 1, 2, 3), f(1, 2, 2, 3), strides=[1, 3, 3, 1], padding="SAME"),
    make_case("Conv2DBackpropInput", [1, 5, 5, 2], f(3, 3, 2, 3), f(1, 5, 7, 3), strides=ONES, **EXPLICIT),
    make_case("Conv3D", f(1, 4, 5, 6, 2), f(2, 3, 3, 2, 3), strides=[1, 1, 2, 2, 1], padding="SAME"),
    make_case(
        "Conv3D", f(1, 2, 4, 5, 6), f(2, 3, 3, 2, 3), strides=[1, 1, 1, 2, 1], padding="VALID", data_format="NCDHW"
    ),
    make_case(
        "Conv3DBackpropInputV2",
        [1, 4, 5, 6, 2],
        f(2, 3, 3, 2, 3),
        f(1, 2, 3, 3, 3),
        strides=[1, 2, 2, 2, 1],
        padding="SAME",
    ),
    *(
        make_case("MatMul", f(5, 5), f(5, 5), transpose_a=a, transpose_b=b)
        for a in (False, True)
        for b in (False, True)
    ),
    make_case("MatMul", data.quantized(2, 3).astype(np.int32), data.quantized(3, 4).astype(np.int32)),
    make_case("MatMul", f(2, 3, dtype=np.float16), f(3, 4, dtype=np.float16)),
    make_case("MatMul", f(2, 2, 3), f(3, 4), rejected="two matrices"),
    make_case("BatchMatMul", f(2, 4, 3), f(2, 5, 4), adj_x=True, adj_y=True),
    make_case("BatchMatMulV2", f(2, 1, 3, 4), f(3, 4, 5)),
    make_case("BatchMatMulV2", f(2, 3, 4), f(4, 5)),
    make_case("BatchMatMulV3", data.quantized(2, 3, 4), data.quantized(2, 4, 5), Tout=np.int32),
    make_case("BatchMatMulV3", f(2, 3, 4), f(2, 4, 5), Tout=np.float32),
    make_case("Einsum", (f(2, 3, 4), f(4, 5, 6)), equation="abc,cde->abde"),
    make_case("Einsum", (f(2, 3, 4, 5), f(2, 6, 4, 5)), equation="aecd,abcd->acbe"),
    make_case("Einsum", (f(2, 3, 4), f(4, 5)), equation="...c,cd->...d"),
    make_case("Einsum", (f(3, 3, 4),), equation="iij->j"),
]
