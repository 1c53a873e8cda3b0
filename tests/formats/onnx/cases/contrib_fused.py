import functools

import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
make_contrib_case = functools.partial(make_case, domain="com.microsoft")
CONV = [data.floats(1, 4, 6, 5), Constant(data.floats(6, 2, 3, 3, scale=0.2)), data.floats(6)]

CASES = [
    *(make_contrib_case("FusedConv", CONV, group=2, activation=name) for name in ("Relu", "Tanh", "Sigmoid")),
    make_contrib_case("FusedConv", CONV, group=2, activation="LeakyRelu", activation_params=[0.3]),
    make_contrib_case("FusedConv", CONV, group=2, activation="Clip", activation_params=[-0.5, 0.75], pads=[1, 0, 1, 2]),
    make_contrib_case("FusedConv", CONV, group=2, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    make_contrib_case("FusedConv", [*CONV, data.floats(1, 6, 4, 3)], group=2, activation="Relu"),
    make_contrib_case("FusedConv", CONV, group=2, activation="Sparkle", rejected="activation Sparkle"),
    make_contrib_case("FusedMatMul", [data.floats(2, 5, 3), data.floats(4, 5)], alpha=0.3, transA=1, transB=1),
    make_contrib_case(
        "FusedMatMul", [data.floats(5, 2, 3, 4), data.floats(6, 2, 3, 4)], transBatchA=1, transBatchB=1, transB=1
    ),
    make_contrib_case("TransposeMatMul", [data.floats(5), Constant(data.floats(5, 4))], transA=1),
    make_contrib_case("Gelu", [data.floats(300, scale=3)]),
    make_contrib_case("BiasGelu", [data.floats(9, 33, scale=3), data.floats(33)]),
    make_contrib_case("FastGelu", [data.floats(9, 33, scale=3), data.floats(33)]),
    make_contrib_case("FastGelu", [data.floats(300, scale=3)]),
    make_contrib_case("QuickGelu", [data.floats(300, scale=0.5)]),
    make_contrib_case("QuickGelu", [data.floats(300, scale=0.5)], alpha=1.0),
]
GEMM = [data.floats(5, 9), Constant(data.floats(7, 9, scale=0.3)), data.floats(7)]
for name, parameters in {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}.items():
    values = {f"activation_{parameter}": value for parameter, value in zip(parameters, (0.3, 0.6))}
    CASES.append(make_contrib_case("FusedGemm", GEMM, transB=1, alpha=0.9, beta=0.5, activation=name, **values))
CASES.append(
    make_contrib_case("NhwcMaxPool", [data.quantized(1, 6, 5, 3)], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
)
CASES += [
    make_contrib_case("ScaledSiLU", [data.floats(3, 7, scale=3)], alpha=0.25),
    make_contrib_case("ScaledSiLU", [data.floats(3, 7, dtype=np.float16), np.float32(-1.5)], alpha=0.25),
    make_contrib_case("GatedAdd", [*data.floats(2, 2, 3, 5), data.floats(2, 3, 1)]),
    make_contrib_case("GatedAdd", [*data.floats(3, 2, 5), data.floats(5, 1)], rejected="gate_weight"),
]
