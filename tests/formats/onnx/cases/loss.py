import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()

CASES = [
    *(
        make_case(op, [data.floats(4, 5, 3), data.between(0, 4, 4, 3, dtype=np.int64), *weights], opset=13, **options)
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for weights in ([], [data.between(0.5, 2, 5)])
        for options in ({}, {"reduction": "none", "ignore_index": 2}, {"reduction": "sum"}, {"ignore_index": 0})
    ),
    make_case("NegativeLogLikelihoodLoss", [data.floats(2, 3), np.int64([0, 3])], rejected="3"),
]
