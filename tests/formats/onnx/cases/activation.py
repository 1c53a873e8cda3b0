import math

import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
f32 = np.float32
SWEEP = np.concatenate([data.floats(300, scale=4), data.floats(40, scale=1e-3), f32([0, 0.5, -0.5, 1, 3, -3, 30, -30])])
PLAIN = "Relu Sigmoid Softplus Softsign HardSwish Mish LeakyRelu ThresholdedRelu Elu Selu Celu HardSigmoid Shrink Gelu"

CASES = [
    *(make_case(op, [SWEEP]) for op in PLAIN.split()),
    *(
        make_case(op, [SWEEP], alpha=alpha)
        for op in ("LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "HardSigmoid")
        for alpha in (0.3, 2.5)
    ),
    make_case("Relu", [data.quantized(9)]),
    make_case("Shrink", [SWEEP], bias=1.5, lambd=1.0),
    make_case("Shrink", [np.int32([-5, 1, 5])], bias=1.5, lambd=1.0),
    make_case("Gelu", [SWEEP], approximate="tanh"),
    make_case("Gelu", [SWEEP], approximate="fast", rejected="approximate fast"),
    make_case("Swish", [SWEEP], alpha=1.5, opset=24),
    make_case("SwiGLU", [f32([1]), f32([3])], alpha=2.0, opset=28, expected=[f32([3 / (1 + math.exp(-2))])]),
    make_case("SwiGLU", [f32([1]), f32([3, 4])], opset=28, rejected="the gate has shape"),
    make_case("GeGLU", [f32([1]), f32([2])], opset=29, expected=[f32([1 + math.erf(0.5**0.5)])]),
    *(
        make_case("PRelu", [data.floats(2, 3, 4, 3), data.floats(*shape, scale=2)], opset=opset)
        for shape in [(), (1,), (3,), (4, 1), (3, 1, 1), (1, 3, 1, 1), (2, 1, 4, 1), (2, 3, 4, 3)]
        for opset in (7, 16)
    ),
    make_case("PRelu", [np.int32([-3, 3]), np.int32([2])], expected=[np.int32([-6, 3])]),
    make_case("PRelu", [data.floats(1, 3), data.floats(2, 3)], rejected="does not broadcast"),
]
