import itertools

import numpy as np

from refkern.formats.tflite.builder import make_constant
from tests.support import DataGenerator
from tests.support.tflite_cases import make_plain_case

data = DataGenerator()
GRID = np.linspace(-8, 8, 193, dtype=np.float32)
IMAGE = (2, 3, 4, 5)
# Every way to share a slope: each axis has its size or 1, and leading axes may be left out.
SLOPES = sorted({shape[start:] for shape in itertools.product(*((1, n) for n in IMAGE)) for start in range(5)})

CASES = [
    *(
        make_plain_case(op, GRID)
        for op in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LOGISTIC", "TANH", "ELU", "HARD_SWISH", "GELU")
    ),
    make_plain_case("GELU", GRID, approximate=True),
    *(make_plain_case("LEAKY_RELU", GRID, alpha=alpha) for alpha in (0.0, 0.2, -0.5, 3.0)),
    *(make_plain_case("PRELU", data.floats(*IMAGE), make_constant(data.floats(*shape, scale=2))) for shape in SLOPES),
    make_plain_case("PRELU", data.floats(3, 1), data.floats(2, 1, 4), rejected="do not broadcast"),
    make_plain_case("RELU6", np.float32([np.nan, np.inf, -np.inf]), expected=[np.float32([np.nan, 6, 0])]),
    make_plain_case("LOGISTIC", np.float32([-np.inf, 200, np.nan]), expected=[np.float32([0, 1, np.nan])]),
    make_plain_case("PRELU", data.floats(2, 3), data.floats(2), rejected="broadcast"),
]
