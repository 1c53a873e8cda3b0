import functools

import numpy as np

from refkern.formats.onnx.builder import Constant
from tests.support import DataGenerator, make_case

data = DataGenerator()
f32 = np.float32
make_contrib_case = functools.partial(make_case, domain="com.microsoft")


def generate_parameters(dtype, scale=None):
    return [Constant(data.between(0.02, 0.1) if scale is None else f32(scale)), Constant(data.quantized(dtype=dtype))]


CASES = [make_contrib_case("QLinearSigmoid", [data.quantized(2), f32([1, 2]), None, f32(1)], rejected="one scale")]
for dtype in np.uint8, np.int8:
    all_values = np.arange(256).astype(dtype)
    rows, columns = (np.ascontiguousarray(grid) for grid in np.meshgrid(all_values, all_values))
    image, lowest = data.quantized(2, 5, 6, 4, dtype=dtype), Constant(all_values.min())
    for op in "QLinearAdd", "QLinearMul":
        for a, b in (rows, columns), (all_values[:, None], all_values), (all_values, all_values[:, None]):
            for sa, sb, sy in (None, None, None), (0.1, 0.3, 0.2), (0.07, 0.07, 0.14):
                CASES.append(
                    make_contrib_case(
                        op,
                        [
                            a,
                            *generate_parameters(dtype, sa),
                            b,
                            *generate_parameters(dtype, sb),
                            *generate_parameters(dtype, sy),
                        ],
                    )
                )
    CASES += [
        make_contrib_case("QLinearSigmoid", [all_values, *generate_parameters(dtype), f32(1 / 256), lowest]),
        make_contrib_case(
            "QLinearLeakyRelu",
            [all_values, *generate_parameters(dtype, 0.1), *generate_parameters(dtype, 0.1)],
            alpha=0.1,
        ),
        make_contrib_case(
            "QLinearConcat",
            [
                *generate_parameters(dtype, 0.2),
                all_values,
                *generate_parameters(dtype, 0.1),
                all_values,
                *generate_parameters(dtype),
            ],
            axis=0,
        ),
        make_contrib_case(
            "QLinearWhere",
            [
                all_values % 3 > 0,
                all_values,
                *generate_parameters(dtype),
                all_values[::-1],
                *generate_parameters(dtype),
                *generate_parameters(dtype),
            ],
        ),
        make_contrib_case(
            "QLinearGlobalAveragePool", [image, *generate_parameters(dtype, 0.1), *generate_parameters(dtype, 0.1)]
        ),
        make_contrib_case(
            "QLinearGlobalAveragePool",
            [image, *generate_parameters(dtype), *generate_parameters(dtype)],
            channels_last=1,
        ),
    ]
    for geometry in (
        {"kernel_shape": [2, 2]},
        {"kernel_shape": [6, 4]},
        {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "channels_last": 1},
        {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "count_include_pad": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
    ):
        CASES.append(make_contrib_case("QLinearAveragePool", [image, *generate_parameters(dtype, 0.1) * 2], **geometry))
    CASES += [
        make_contrib_case(
            "QLinearSoftmax", [image, *generate_parameters(dtype), f32(1 / 256), lowest], opset_=13, axis=1
        ),
        make_contrib_case(
            "QLinearSoftmax", [image, *generate_parameters(dtype), f32(1 / 255), lowest], opset_=11, axis=2
        ),
    ]
