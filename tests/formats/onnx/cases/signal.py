import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()


def make_scalar(value):
    return Constant(np.int64(value))


CASES = [
    *(make_case("DFT", [data.floats(2, 8, 4, parts)], opset=opset) for parts in (1, 2) for opset in (17, 20)),
    *(make_case("DFT", [data.floats(2, 12, 1), make_scalar(n)], onesided=1) for n in (8, 16)),
    make_case("DFT", [data.floats(2, 16, 3, 2), None, make_scalar(1)], inverse=1),
    # The spectrum of [1, 2, 3, 4], and of [1, 2, 3].
    make_case(
        "DFT",
        [np.float32([[[10, 0], [-2, 2], [-2, 0]]])],
        inverse=1,
        onesided=1,
        expected=[np.float32([[[1], [2], [3], [4]]])],
    ),
    make_case(
        "DFT",
        [np.float32([[[6, 0], [-1.5, 0.75**0.5]]]), make_scalar(3)],
        inverse=1,
        onesided=1,
        expected=[np.float32([[[1], [2], [3]]])],
    ),
    make_case("DFT", [data.floats(2, 8, 2)], onesided=1, rejected="last axis has size 2"),
    make_case("DFT", [data.floats(2, 8, 2), None, make_scalar(-1)], rejected="cannot be transformed"),
    make_case("STFT", [data.floats(2, 70, 1), make_scalar(5), data.floats(16)]),
    make_case("STFT", [data.floats(1, 70, 1), make_scalar(8), None, make_scalar(32)], onesided=0),
    make_case("STFT", [data.floats(1, 70, 1), make_scalar(0), data.floats(16)], rejected="positive frame_step"),
    *(
        make_case("MelWeightMatrix", [*map(np.int64, sizes), np.float32(low), np.float32(high)])
        for sizes, low, high in [((40, 512, 16000), 20, 7600), ((80, 400, 16000), 0, 8000), ((8, 64, 8000), 300, 3400)]
    ),
]
