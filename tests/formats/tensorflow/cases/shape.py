import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats

CASES = [
    *(
        make_case(op, f(2, 3))
        for op in ("Identity", "StopGradient", "Snapshot", "PreventGradient", "Shape", "Size", "Rank")
    ),
    *(make_case(op, x) for op in ("ZerosLike", "OnesLike") for x in (f(2, 3), np.int64([4]))),
    make_case("PlaceholderWithDefault", f(2), shape=[2]),
    make_case("IdentityN", (f(2), np.int32(3))),
    make_case("CheckNumerics", f(2), message="here"),
    make_case("EnsureShape", f(2, 3), shape=[None, 3]),
    make_case("EnsureShape", f(2, 3), shape=[None, 4], rejected="the shape is"),
    make_case("ShapeN", (f(2), f(0, 3), f()), out_type=np.int64),
    make_case("Reshape", f(2, 3, 4), [4, -1]),
    make_case("Reshape", f(0, 6), [0, -1, 2]),
    make_case("Reshape", f(2, 3), np.int32([-2, 3]), rejected="no value below -1"),
    make_case("Squeeze", f(1, 2, 1)),
    make_case("Squeeze", f(1, 2, 1), axis=[-1]),
    make_case("ExpandDims", f(2, 3), -1),
    make_case("Transpose", f(2, 3, 4), [2, 0, 1]),
    make_case("InvertPermutation", np.int32([2, 0, 1])),
    make_case("BroadcastTo", f(3, 1), [2, 3, 4]),
    make_case("BroadcastArgs", np.int32([3, 1]), np.int32([2, 1, 4])),
    make_case("Tile", f(2, 3), [2, 3]),
    make_case("Tile", f(2, 3), np.int32([1 << 20, 1 << 20]), rejected="past the limit"),
    make_case("ConcatV2", (f(2, 1), f(2, 0), f(2, 3)), -1),
    make_case("Concat", 0, (f(1, 2), f(3, 2))),
    make_case("Pack", (f(2, 3), f(2, 3)), axis=-2),
    make_case("Unpack", f(2, 3), num=3, axis=1),
    make_case("Unpack", f(2), num=2),
    make_case("Split", -1, f(2, 6), num_split=3),
    make_case("SplitV", f(2, 6), [1, -1, 2], 1, num_split=3),
    make_case("Pad", f(2, 3), [[1, 0], [2, 3]]),
    make_case("PadV2", f(2, 3), [[1, 0], [2, 3]], np.float32(-4)),
    *(make_case("MirrorPad", f(3, 4), [[1, 2], [3, 0]], mode=mode) for mode in ("REFLECT", "SYMMETRIC")),
    make_case("MirrorPad", f(3), np.int32([[3, 0]]), mode="REFLECT", rejected="can mirror"),
    make_case("Fill", [2, 3], np.float32(1.5)),
    make_case("Range", np.int32(9), np.int32(-2), np.int32(-3)),
    make_case("Range", np.int64(2), np.int64(2), np.int64(1)),
    make_case("Range", np.float32(0), np.float32(0.3), np.float32(0.1)),
    make_case("Range", np.float32(-1), np.float32(7), np.float32(0.37)),
    make_case("Range", np.int32(0), np.int32(4), np.int32(-1), rejected="leads from"),
    *(make_case("LinSpace", np.float32(-1), np.float32(2.3), count) for count in (1, 12)),
    make_case("Squeeze", f(1, 1), axis=[0, -2]),
    make_case("Pad", np.array(["a"], object), [[1, 2]], expected=[np.array(["", "a", "", ""], object)]),
]
