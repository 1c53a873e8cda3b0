import numpy as np

from tests.support import DataGenerator
from tests.support.tflite_cases import make_plain_case

data = DataGenerator()
LRN = {"bias": 1.5, "alpha": 0.3, "without": {"litert-ref": "leaves out the last channel of each window"}}

CASES = [
    *(make_plain_case("SOFTMAX", data.floats(3, 40, scale=5), beta=beta) for beta in (0.7, 1.0)),
    make_plain_case("SOFTMAX", data.floats(2, 1, 3, 7) + 1000, beta=0.3),
    make_plain_case("SOFTMAX", np.float32([0, 0, -np.inf]), beta=1.0, expected=[np.float32([0.5, 0.5, 0])]),
    *(make_plain_case("LOG_SOFTMAX", data.floats(*shape, scale=9)) for shape in ((3, 40), (5,), (2, 1, 3, 7))),
    *(make_plain_case("L2_NORMALIZATION", data.floats(2, 3, 17, scale=scale)) for scale in (1, 1e-8, 0)),
    *(
        make_plain_case("LOCAL_RESPONSE_NORMALIZATION", data.floats(2, 3, 2, 9), radius=radius, beta=beta, **LRN)
        for radius, beta in ((0, 1.0), (2, 0.5), (20, 0.75))
    ),
    make_plain_case("L2_NORMALIZATION", data.floats(4), fused_activation_function="RELU", rejected="not implemented"),
]
