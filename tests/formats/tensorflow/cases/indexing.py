import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats
PLACES = np.int32([[2, 0], [0, 1], [1, 1]])

CASES = [
    make_case("Slice", f(3, 4, 5), [1, 0, 2], [2, -1, 1]),
    make_case("StridedSlice", f(4, 5, 6), [1, 4], [3, 0], [1, -2]),
    make_case(
        "StridedSlice",
        f(4, 5, 6),
        [0, 0, -1],
        [0, 0, 0],
        [1, 1, 1],
        ellipsis_mask=1,
        new_axis_mask=2,
        shrink_axis_mask=4,
    ),
    make_case("StridedSlice", f(4, 5), [2, 2], [2, 2], [1, -1], begin_mask=1, end_mask=2),
    make_case("TensorStridedSliceUpdate", f(4, 5), [1, 0], [3, 5], [1, 2], f(2, 3)),
    make_case("Gather", f(3, 4), PLACES),
    make_case("GatherV2", f(2, 3, 4), PLACES, -1),
    make_case("GatherV2", f(3, 2, 4), PLACES, 2, batch_dims=1),
    make_case("GatherV2", f(3, 4), PLACES, 1, batch_dims=-1),
    make_case("GatherV2", f(3), np.int32([-1]), 0, rejected="out of range"),
    make_case("GatherNd", f(3, 2, 4), PLACES),
    make_case("GatherNd", f(3, 2), PLACES, bad_indices_policy="IGNORE", rejected="bad_indices_policy"),
    *(
        make_case(f"TensorScatter{name}", f(3, 2, 4), PLACES, f(3, 4))
        for name in ("Update", "Add", "Sub", "Max", "Min")
    ),
    make_case("ScatterNd", np.int32([[1], [3], [1]]), f(3, 2), [4, 2]),
    make_case("SparseToDense", np.int32([[0, 1], [2, 0]]), [3, 2], f(2), np.float32(7)),
    make_case("SparseToDense", np.int32([0, 2]), [4], np.int32(1), np.int32(0)),
    *(make_case("OneHot", PLACES - 1, 3, np.float32(2), np.float32(-1), axis=axis) for axis in (-1, 0, 1)),
    make_case("Where", f(3, 4) > 0),
    make_case("ReverseV2", f(2, 3, 4), [0, -1]),
    make_case("ReverseSequence", f(4, 3, 2), np.int32([2, 0, 4]), seq_dim=0, batch_dim=1),
    make_case("Roll", f(3, 4), [1, -2], [0, 1]),
    *(make_case("MatrixBandPart", f(2, 4, 5), below, above) for below, above in [(-1, 0), (1, 2), (0, -1)]),
    make_case("MatrixDiagV3", f(2, 3), 0, -1, -1, np.float32(9)),
    make_case("MatrixDiagV3", f(3), 0, 3, 5, np.float32(0)),
    make_case("MatrixSetDiagV3", f(2, 3, 4), f(2, 3), 0),
    make_case("MatrixDiagPartV3", f(2, 3, 4), 0, np.float32(0)),
    make_case("MatrixDiagPartV3", f(3, 4), 1, np.float32(0), rejected="other than the main"),
    make_case("ListDiff", np.int32([5, 1, 4, 1]), np.int32([4])),
    make_case("Bucketize", np.float32([-1, 0, 0.5, 1, 9]), boundaries=[0.0, 1.0]),
    make_case("DynamicPartition", f(4, 2), np.int32([2, 0, 2, 0]), num_partitions=3),
    make_case("DynamicStitch", (np.int32([3, 0]), np.int32([[1], [2]])), (f(2, 3), f(2, 1, 3))),
    make_case("StridedSlice", f(3, 2), [2, 1], [3, 2], [1, 1], shrink_axis_mask=1, begin_mask=3),
    make_case("Bucketize", np.int32([2**24 + 3]), boundaries=[2.0**24 + 4]),
    make_case("OneHot", np.int32([]), np.int32(2**31 - 1), np.float32(1), np.float32(0), rejected="past the limit"),
]
