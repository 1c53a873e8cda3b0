import ml_dtypes
import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f = data.floats

CASES = [
    *(
        make_case("Cast", f(20, scale=30), DstT=to)
        for to in (np.int32, np.int64, bool, np.float16, float, ml_dtypes.bfloat16)
    ),
    *(make_case("Cast", np.int32([0, 300, -1]), DstT=to) for to in (np.uint8, np.int8, bool, np.float32)),
    make_case("Cast", f(3), DstT=np.float16, Truncate=True, rejected="Truncate"),
    *(make_case("Bitcast", f(3, 2), type=to) for to in (np.int32, np.uint8, np.int64)),
    make_case("FakeQuantWithMinMaxArgs", f(99, scale=4)),
    make_case("FakeQuantWithMinMaxArgs", f(99), min=-0.7, max=1.3, num_bits=4, narrow_range=True),
    make_case("FakeQuantWithMinMaxVars", f(99), np.float32(0.2), np.float32(1.5)),
    make_case("FakeQuantWithMinMaxVars", f(9), np.float32(0), np.float32(0)),
    make_case(
        "FakeQuantWithMinMaxVarsPerChannel", f(30, 2), np.float32([-1, -3]), np.float32([2, 0.4]), narrow_range=True
    ),
    make_case("Cast", np.complex64([1j, 2]), DstT=bool),
]
