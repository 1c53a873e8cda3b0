import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
f32 = np.float32
IMAGE, FILTERS = data.floats(2, 4, 5, 4), data.floats(4, 3, 3, 2)

CASES = [
    make_case("Conv", [data.floats(2, 4, 9), Constant(data.floats(6, 2, 3)), data.floats(6)], group=2, pads=[2, 1]),
    make_case(
        "Conv", [data.floats(1, 3, 8, 7), data.floats(3, 1, 2, 3)], group=3, auto_pad="SAME_LOWER", strides=[1, 2]
    ),
    make_case("Conv", [data.floats(1, 2, 5, 6, 7), data.floats(3, 2, 2, 2, 3)], dilations=[2, 1, 2], opset=7),
    make_case("Conv", [data.floats(1, 2, 5), data.floats(3, 2, 2)], flavour=1, rejected="no attribute 'flavour'"),
    make_case("MatMul", [data.floats(2, 3, 40), Constant(data.floats(40, 5))]),
    make_case("MatMul", [data.floats(2, 1, 3, 4), data.floats(5, 4, 2)]),
    make_case("MatMul", [data.floats(4), data.floats(2, 4, 3)]),
    make_case("MatMul", [data.floats(3, 4), data.floats(4)]),
    make_case("MatMul", [data.quantized(3, 4).astype(np.int32), data.quantized(4, 2).astype(np.int32)]),
    *(
        make_case("ConvTranspose", [IMAGE, FILTERS], opset=opset, **options)
        for opset in (7, 11)
        for options in (
            {"group": 2, "dilations": [2, 1]},
            {"strides": [3, 2], "pads": [1, 0, 2, 1], "output_padding": [2, 1]},
            {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
            {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
            {"strides": [2, 2], "auto_pad": "VALID"},
            {"strides": [2, 2], "output_shape": [10, 7]},
            {"strides": [2, 2], "output_shape": [12, 9]},
            {"strides": [2, 2], "output_shape": [9, 7], "output_padding": [1, 0]},
        )
    ),
    make_case(
        "ConvTranspose", [data.floats(1, 3, 6), Constant(data.floats(3, 1, 4)), data.floats(3)], group=3, strides=[2]
    ),
    make_case(
        "ConvTranspose", [data.floats(1, 2, 2, 3, 2), data.floats(2, 3, 2, 2, 2), data.floats(3)], strides=[1, 2, 3]
    ),
    make_case("ConvTranspose", [IMAGE, FILTERS[:3]], rejected="expected 4 input channels"),
    *(
        make_case("Gemm", [data.floats(3, 70), Constant(data.floats(70, 5)), data.floats(*shape, scale=50)], opset=7)
        for shape in [(), (5,), (3, 1), (3, 5)]
    ),
    *(
        make_case(
            "Gemm", [data.floats(6, 6), data.floats(6, 6), data.floats(6)], transA=a, transB=b, alpha=0.3, beta=-2.0
        )
        for a in (0, 1)
        for b in (0, 1)
    ),
    make_case("Gemm", [data.floats(3, 4), data.floats(4, 5)], opset=11),
    make_case("Gemm", [f32([[2]]), f32([[3]]), f32([np.nan])], beta=0.0),
    make_case("Gemm", [np.int32([[2, 3]]), np.int32([[4], [5]]), np.int32([1])], expected=[np.int32([[24]])]),
    make_case("Gemm", [f32([2, 3]), f32([[4], [5]])], opset=29, expected=[f32([23])]),
    make_case("Gemm", [f32([2, 3]), f32([[4], [5]])], rejected="expected matrices"),
    make_case("Gemm", [data.floats(1, 4), data.floats(4, 5), data.floats(2, 5)], rejected="does not broadcast"),
    make_case(
        "GroupedMatMul",
        [f32([[1, 2]]), f32([[[3], [4]], [[5], [6]]]), np.int64([[1, 0]]), f32([[100], [200]])],
        opset=29,
        expected=[f32([[[217], [111]]])],
    ),
    *(
        make_case("Einsum", [data.floats(*shape) for shape in shapes], equation=equation)
        for equation, *shapes in [
            ("bij, bjk -> bik", (2, 3, 40), (2, 40, 5)),
            ("...ii->...i", (2, 3, 3)),
            ("ji", (2, 3)),
            ("i,i", (9,), (9,)),
            ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
            ("...ij,...j->...", (2, 1, 3, 4), (1, 5, 4)),
        ]
    ),
    *(make_case("Det", [data.floats(*shape)]) for shape in [(1, 1), (4, 3, 3), (12, 12)]),
    make_case("Einsum", [np.zeros((2, 0, 3))], equation="...ii->...i", rejected="diagonal"),
    make_case("Det", [np.arange(9, dtype=f32).reshape(3, 3)]),
    make_case("Det", [data.floats(2, 3)], rejected="square"),
]
