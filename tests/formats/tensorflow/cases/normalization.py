import itertools

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f, EMPTY = data.floats, np.zeros(0, np.float32)


def make_batch_norm_parameters():
    return f(3), f(3), f(3), data.between(0.1, 2, 3)


CASES = [
    make_case("Softmax", f(2, 3, 7, scale=10)),
    make_case("LogSoftmax", f(3, 7, scale=10)),
    make_case("SoftmaxCrossEntropyWithLogits", f(3, 5), data.between(0, 1, 3, 5)),
    make_case("SparseSoftmaxCrossEntropyWithLogits", f(3, 5), np.int32([4, 0, 2])),
    make_case("LRN", f(1, 2, 2, 9), depth_radius=2, bias=2.0, alpha=0.5, beta=0.75),
    *(
        make_case(op, f(2, 3, 4, 3), *make_batch_norm_parameters(), data_format=layout, **mode)
        for op, layout, mode in itertools.product(
            ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"],
            ["NHWC", "NCHW"],
            [{"is_training": False}, {"epsilon": 0.01}, {"exponential_avg_factor": 0.25}],
        )
    ),
    make_case("FusedBatchNormV3", f(2, 3, 4, 3), f(3), f(3), EMPTY, EMPTY),
    make_case(
        "FusedBatchNormV3", f(2, 2, 3, 4, 3), *make_batch_norm_parameters(), data_format="NDHWC", is_training=False
    ),
    make_case("FusedBatchNormV3", f(2, 3, 4, 3, dtype=np.float16), *make_batch_norm_parameters(), is_training=False),
    make_case(
        "FusedBatchNormV3", f(2, 3, 4, 3), f(3), f(3), EMPTY, EMPTY, is_training=False, rejected="expected 3 each"
    ),
]
