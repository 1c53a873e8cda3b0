import numpy as np
from onnx import numpy_helper

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, i64 = np.float32, np.int64
X, IMAGE, WORDS = data.floats(2, 3, 4), data.floats(2, 8, 4, 6), np.array([["a", "b"], ["c", "d"]], object)
ONES = data.floats(1, 3, 1)
END = 2**63 - 1

CASES = [
    make_case("Constant", [], value=numpy_helper.from_array(X), expected=[X]),
    make_case("Constant", [], value_float=1.5, expected=[np.array(1.5, f32)]),
    make_case("Constant", [], value_ints=[1, 2], expected=[i64([1, 2])]),
    make_case("Constant", [], value_strings=["a"], expected=[np.array(["a"], object)]),
    make_case("Constant", [], value_int=1, value_float=1.0, rejected="exactly one"),
    *(make_case("ConstantOfShape", [i64(shape)]) for shape in ([2, 3], [0], [])),
    make_case("ConstantOfShape", [i64([2])], value=numpy_helper.from_array(np.int32([7]))),
    make_case("ConstantOfShape", [i64([2**20, 2**20])], rejected="past the limit"),
    make_case("EyeLike", [X[0]], k=1),
    make_case("EyeLike", [X[0]], k=-2, dtype=7),
    *(
        make_case("Range", list(ends))
        for ends in (i64([10, 3, -3]), np.int32([1, 1, 1]), np.int16([0, 9, 2]), f32([0, 30, 0.1]))
    ),
    make_case("Range", list(i64([0, 3, 0])), rejected="delta is zero"),
    make_case("Identity", [WORDS]),
    make_case("Size", [X]),
    *(make_case("Shape", [X], **ends) for ends in ({}, {"start": -2}, {"start": 1, "end": 9}, {"start": 2, "end": 1})),
    *(make_case("Reshape", [X, i64(shape)], opset=opset) for shape in ([0, -1], [4, 0, 2], [-1]) for opset in (7, 14)),
    make_case("Reshape", [data.floats(0, 3), i64([3, 0])], allowzero=1),
    *(
        make_case("Reshape", [np.zeros((0, 3)), i64([0, -1])], allowzero=allow, rejected="cannot be inferred")
        for allow in (0, 1)
    ),
    *(make_case("Reshape", [X, i64(shape)], rejected="shape") for shape in ([5, -1], [-2, 4], [2, 3, 4, 0])),
    *(make_case("Flatten", [X], axis=axis) for axis in (0, 1, 3, -1)),
    make_case("Flatten", [X], axis=4, rejected="out of range"),
    *(
        make_case(op, [ONES], axes=axes, opset=opset)
        for op in ("Squeeze", "Unsqueeze")
        for axes, opset in [([2, 0], 7), ([-1], 11)]
    ),
    *(make_case(op, [ONES, i64([-1, 0])], opset=13) for op in ("Squeeze", "Unsqueeze")),
    *(make_case("Squeeze", [ONES], opset=opset) for opset in (7, 13)),
    make_case("Squeeze", [ONES, i64([])]),
    make_case("Squeeze", [ONES, i64([1])], rejected="size"),
    make_case("Transpose", [X]),
    make_case("Transpose", [X], perm=[1, 2, 0]),
    *(make_case("Expand", [ONES, i64(shape)]) for shape in ([2, 1, 4], [5], [2, 1, 1, 0])),
    *(make_case("Tile", [X, i64(repeats)]) for repeats in ([2, 1, 3], [1, 0, 1])),
    make_case("Tile", [X, i64([2])], rejected="repeats"),
    *(make_case("Concat", [X, X[:, :1], X[:, :0]], axis=axis, opset=opset) for axis, opset in [(1, 7), (-2, 11)]),
    make_case("Concat", [WORDS, WORDS], axis=0),
    *(make_case("Split", [X], axis=2, results=2, opset=opset) for opset in (7, 11, 13)),
    make_case("Split", [X], axis=-1, split=[1, 0, 3], results=3, opset=11),
    make_case("Split", [X, i64([3, 1])], axis=2, results=2, opset=13),
    make_case("Split", [data.floats(7)], num_outputs=3, results=3, opset=18),
    make_case("Split", [X], axis=1, results=2, opset=13, rejected="cannot be split"),
    make_case("Slice", [X], starts=[1, -3], ends=[9, -1], opset=7),
    make_case("Slice", [X], starts=[1], ends=[3], axes=[2], opset=9),
    *(
        make_case("Slice", [X, i64([start]), i64([end]), i64([-1]), i64([step])], opset=opset)
        for start in (-9, -2, 1, 9)
        for end in (-END, -1, 0, 9)
        for step, opset in [(2, 11), (-1, 13)]
    ),
    make_case("Slice", [X, i64([1]), i64([END])], opset=10),
    make_case("Slice", [X, i64([0]), i64([1]), i64([0]), i64([0])], rejected="zero"),
    *(
        make_case("Pad", [X], pads=[0, 1, 2, 0, 2, 1], mode=mode, value=1.5, opset=7)
        for mode in ("constant", "reflect", "edge")
    ),
    *(
        make_case("Pad", [X, i64(pads)], mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
        for pads in ([1, 0, 3, 0, 2, 1], [0, 0, -1, 0, 1, 2])
    ),
    make_case("Pad", [data.quantized(2, 3), i64([1, 2]), np.int8(5), i64([-1])], opset=18),
    make_case("Pad", [X, i64([0, 1, 0, 0, 0, -2]), f32(9)], opset=11),
    make_case("Pad", [WORDS[0], i64([1, 0])], expected=[np.array(["", "a", "b"], object)]),
    make_case("Pad", [X, i64([1, 1])], rejected="2 pads"),
    make_case("Pad", [X[0, 0], i64([1, 1])], mode="symmetric", rejected="mode symmetric"),
    make_case("CenterCropPad", [X, i64([5, 2, 1])]),
    make_case("CenterCropPad", [X, i64([7])], axes=[-1]),
    *(make_case("Trilu", [X, *k], upper=upper) for upper in (0, 1) for k in ([], [i64(1)], [i64(-1)], [i64(9)])),
    *(
        make_case("DepthToSpace", [IMAGE], blocksize=2, **options)
        for options in ({"opset": 7}, {"mode": "CRD", "opset": 11}, {})
    ),
    make_case("DepthToSpace", [IMAGE], blocksize=3, rejected="C divisible by"),
    make_case("SpaceToDepth", [IMAGE], blocksize=2),
    make_case(
        "SpaceToDepth",
        [np.arange(8).reshape(1, 2, 2, 2)],
        blocksize=2,
        mode="CRD",
        opset=28,
        expected=[np.arange(8).reshape(1, 8, 1, 1)],
    ),
    make_case("ReverseSequence", [X, i64([2, 1, 2])]),
    make_case("ReverseSequence", [X, i64([3, 2])], batch_axis=0, time_axis=1),
    make_case("ReverseSequence", [X, i64([3, 1, 1])], rejected="expected 3 values from 0 to 2"),
]
