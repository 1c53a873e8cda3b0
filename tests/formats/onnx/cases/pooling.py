import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32, i64 = np.float32, np.int64
IMAGE = data.floats(2, 3, 7, 6)


def make_random_pool_case(op, opset, *, dilated=False, ceil=False, **options):
    """A pool over 1 to 3 axes with a seeded window, on values with many ties."""
    rank = int(data.random.integers(1, 4))
    size = data.random.integers(1, 4, rank)
    options |= {"kernel_shape": size.tolist(), "strides": data.random.integers(1, 4, rank).tolist()}
    options["pads"] = data.random.integers(0, np.tile(size, 2)).tolist()
    if dilated:
        options["dilations"] = data.random.integers(1, 3, rank).tolist()
    if ceil:
        options["ceil_mode"] = 1
    return make_case(op, [data.floats(2, 2, *data.random.integers(5, 9, rank)).round(1)], opset=opset, **options)


CASES = [
    *(make_random_pool_case("MaxPool", 7) for _ in range(4)),
    *(make_random_pool_case("MaxPool", 8, results=2, storage_order=i % 2) for i in range(6)),
    *(
        make_random_pool_case("MaxPool", opset, dilated=True, ceil=i % 3, results=1 + i % 2)
        for opset in (10, 12, 22)
        for i in range(6)
    ),
    *(
        make_random_pool_case("AveragePool", opset, ceil=opset > 7, dilated=opset > 18, count_include_pad=i % 2)
        for opset in (7, 10, 11, 19, 22)
        for i in range(8)
    ),
    *(
        make_random_pool_case("LpPool", opset, ceil=opset > 17, dilated=opset > 17, p=p)
        for opset in (7, 11, 18, 22)
        for p in (1, 2, 3)
    ),
    *(
        make_case(op, [IMAGE], kernel_shape=[2, 3], strides=[2, 2], auto_pad=auto_pad)
        for op in ("MaxPool", "AveragePool", "LpPool")
        for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    make_case("MaxPool", [data.quantized(1, 2, 5, 5)], kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    make_case("MaxPool", [IMAGE], kernel_shape=[2], rejected="2 spatial axes, expected 1"),
    make_case("AveragePool", [IMAGE], kernel_shape=[2, 2], strides=[0, 1], rejected="must be positive"),
    *(make_case(op, [x]) for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool") for x in (IMAGE, IMAGE[0])),
    make_case("GlobalLpPool", [IMAGE], p=3),
    *(
        make_case(
            "MaxUnpool",
            [data.floats(1, 2, 1, 2), i64([[[[1, 6]], [[12, 11]]]]), *shape],
            kernel_shape=[2, 2],
            strides=[2, 2],
        )
        for shape in ([], [i64([1, 2, 3, 5])])
    ),
    make_case("MaxUnpool", [f32([[[1]]]), i64([[[2]]])], kernel_shape=[2], rejected="out of range"),
    make_case(
        "MaxUnpool", [f32([[[1]]]), i64([[[0]]]), i64([1, -(2**20), -(2**20)])], kernel_shape=[2], rejected="limit"
    ),
    make_case("Col2Im", [data.floats(2, 12, 12), i64([4, 6]), i64([2, 3])]),
    make_case(
        "Col2Im", [data.floats(1, 8, 15), i64([5, 5]), i64([2, 2])], pads=[1, 0, 0, 2], strides=[2, 1], dilations=[1, 2]
    ),
    make_case("Col2Im", [data.floats(1, 4, 3), i64([5, 5]), i64([2, 2])], rejected="does not match block_shape"),
]
