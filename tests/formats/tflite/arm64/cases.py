"""Small models for the rules in which LiteRT on AArch64 differs from x86-64, and for each kernel selection boundary.

outputs.npz holds their outputs from ai-edge-litert 2.5.1 under emulation. To record it again:

    python -m tests.formats.tflite.arm64.cases DIRECTORY
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from refkern.runtimes.session import Session
from tests.support import Case, DataGenerator, make_case
from tests.support.tflite_cases import build_case_model

I8, U8, I16 = np.int8, np.uint8, np.int16
RECORDED_OUTPUTS = Path(__file__).with_name("outputs.npz")


@dataclass
class ArmCase:
    case: Case
    differs_from_x86: bool = True  # False for a shape just outside the domain of an ARM-only rule.
    runtime: str = "litert-builtin"
    cpu: str = "cortex-a76"

    @property
    def profile(self):
        return f"{self.runtime}-{'arm64' if self.cpu == 'cortex-a76' else self.cpu}"


def make_layer(op, dtype, x_shape, w_shape, *, seed=0, output_scale=4, **attributes):
    """A layer with small operands. Its default multiplier is 1/4, so that a quarter of its results are exact ties."""
    data, zero_point = DataGenerator(seed), 128 * (dtype == U8)
    channel_count = w_shape[3 if op == "DEPTHWISE_CONV_2D" else 0]
    x, w = ((data.between(-4, 4, *shape, dtype=I16) + zero_point) for shape in (x_shape, w_shape))
    operands = [
        make_input(x.astype(dtype), make_quantization(1, zero_point)),
        make_constant(w.astype(U8 if dtype == U8 else I8), make_quantization(1, zero_point)),
        make_constant(data.between(-9, 9, channel_count, dtype=np.int32), make_quantization(1)),
    ]
    if op != "FULLY_CONNECTED":
        attributes = {"stride_h": 1, "stride_w": 1, "padding": "SAME"} | attributes
    if op == "DEPTHWISE_CONV_2D":
        attributes["depth_multiplier"] = channel_count // x_shape[3]
    return make_case(op, operands, [make_output(dtype, make_quantization(output_scale, zero_point))], **attributes)


def make_dense(dtype, batch_size, input_count, output_count, seed=0):
    return make_layer("FULLY_CONNECTED", dtype, (batch_size, input_count), (output_count, input_count), seed=seed)


def make_depthwise(x_shape, multiplier=1, stride=1, **attributes):
    w_shape = (1, 3, 3, x_shape[2] * multiplier)
    return make_layer("DEPTHWISE_CONV_2D", U8, (1, *x_shape), w_shape, stride_h=stride, stride_w=stride, **attributes)


def make_unary(op, dtype, shape, source, target, *constants, seed=0, **attributes):
    """`source` and `target` are (scale, zero point), or None for float32."""
    x = make_input(DataGenerator(seed).quantized(*shape, dtype=dtype), make_quantization(*source))
    y = make_output(dtype, make_quantization(*target)) if target else make_output(np.float32)
    return make_case(op, [x, *map(make_constant, constants)], [y], **attributes)


def make_multiply():
    a, b = (make_input(DataGenerator(seed).between(-9, 9, 99, dtype=I8), make_quantization(1)) for seed in (0, 1))
    return make_case("MUL", [a, b], [make_output(I8, make_quantization(4))])


_CORTEX_A53 = {"runtime": "litert", "cpu": "cortex-a53"}
_RESIZE = make_unary("RESIZE_BILINEAR", U8, (1, 4, 5, 8), (1, 0), (1, 0), [12, 12], half_pixel_centers=True)

CASES = {
    "conv_int8": ArmCase(make_layer("CONV_2D", I8, (1, 4, 4, 3), (5, 3, 3, 3))),
    "conv_uint8": ArmCase(make_layer("CONV_2D", U8, (1, 4, 4, 3), (5, 3, 3, 3))),
    "conv_int16": ArmCase(make_layer("CONV_2D", I16, (1, 4, 4, 3), (5, 3, 3, 3))),
    "conv_one_pixel": ArmCase(make_layer("CONV_2D", I8, (1, 3, 3, 2), (40, 3, 3, 2), padding="VALID"), False),
    "conv_one_pixel_batch_2": ArmCase(make_layer("CONV_2D", I8, (2, 1, 1, 8), (40, 1, 1, 8))),
    "dense_batch_2": ArmCase(make_dense(I8, 2, 8, 40)),
    "dense_gemv_int8": ArmCase(make_dense(I8, 1, 8, 40), False),
    "dense_gemv_uint8": ArmCase(make_dense(U8, 1, 8, 40), False),
    "dense_gemv_4_outputs": ArmCase(make_dense(I8, 1, 8, 4, seed=1), False),
    "dense_3_outputs": ArmCase(make_dense(I8, 1, 8, 3)),
    "dense_7_inputs": ArmCase(make_dense(I8, 1, 7, 40)),
    "dense_int16": ArmCase(make_dense(I16, 1, 8, 40)),
    "depthwise_same": ArmCase(make_depthwise((4, 4, 8))),
    "depthwise_valid": ArmCase(make_depthwise((5, 5, 8), padding="VALID")),
    "depthwise_one_pixel": ArmCase(make_depthwise((1, 1, 64))),
    "depthwise_stride_2_odd_size": ArmCase(make_depthwise((5, 5, 8), stride=2)),
    "depthwise_stride_2_even_size": ArmCase(make_depthwise((6, 6, 8), stride=2), False),
    "depthwise_stride_2_mixed_size": ArmCase(make_depthwise((5, 6, 8), stride=2), False),
    "depthwise_stride_3": ArmCase(make_depthwise((7, 7, 8), stride=3), False),
    "depthwise_one_row": ArmCase(make_depthwise((1, 9, 8)), False),
    "depthwise_12_channels": ArmCase(make_depthwise((4, 4, 12)), False),
    "depthwise_multiplier_2": ArmCase(make_depthwise((4, 4, 8), multiplier=2), False),
    "depthwise_dilated": ArmCase(make_depthwise((7, 7, 8), padding="VALID", dilation_h_factor=2), False),
    "dequantize": ArmCase(make_unary("DEQUANTIZE", I8, (67,), (0.013, -37), None)),
    "hard_swish": ArmCase(make_unary("HARD_SWISH", I8, (263,), (2**-5, 3), (2**-4, -9))),
    "softmax": ArmCase(make_unary("SOFTMAX", I8, (40, 19), (0.05, 0), (1 / 256, -128), beta=1.0)),
    "log_softmax": ArmCase(make_unary("LOG_SOFTMAX", I8, (40, 19), (0.05, 0), (1 / 16, 127), seed=391)),
    "sum": ArmCase(make_unary("SUM", I8, (200, 3), (0.03, 17), (0.1, 0), [1])),
    "table_int16": ArmCase(make_unary("LOG", I16, (500,), (3e-4, 0), (7e-5, 0))),
    "resize": ArmCase(_RESIZE),
    "reference_resize": ArmCase(_RESIZE, runtime="litert-ref"),
    "xnnpack_conv_int8": ArmCase(make_layer("CONV_2D", I8, (1, 4, 4, 3), (5, 3, 3, 3)), False, "litert"),
    "xnnpack_conv_uint8": ArmCase(make_layer("CONV_2D", U8, (1, 4, 4, 3), (5, 3, 3, 3)), runtime="litert"),
    "xnnpack_depthwise_uint8": ArmCase(make_depthwise((4, 4, 8)), runtime="litert"),
    "xnnpack_dense_uint8": ArmCase(make_dense(U8, 1, 8, 40), runtime="litert"),
    "xnnpack_multiply": ArmCase(make_multiply(), runtime="litert"),
    "xnnpack_sum": ArmCase(make_unary("SUM", I8, (200, 3), (0.03, 17), (0.1, 0), [1]), runtime="litert"),
    "cortex_a53_conv": ArmCase(make_layer("CONV_2D", U8, (1, 4, 4, 3), (5, 3, 3, 3), output_scale=2.1), **_CORTEX_A53),
    "cortex_a53_dense": ArmCase(make_layer("FULLY_CONNECTED", U8, (1, 8), (40, 8), output_scale=2.1), **_CORTEX_A53),
    "cortex_a53_depthwise": ArmCase(make_depthwise((4, 4, 8)), **_CORTEX_A53),
    "cortex_a53_depthwise_multiplier_2": ArmCase(make_depthwise((4, 4, 8), 2, output_scale=2.1), **_CORTEX_A53),
    "cortex_a53_depthwise_30_taps": ArmCase(
        make_layer("DEPTHWISE_CONV_2D", U8, (1, 4, 4, 8), (1, 5, 6, 8), output_scale=2.1), **_CORTEX_A53
    ),
}


def run_in_session(session, content, feed, output_names):
    path = session.make_scratch_path(".tflite")
    path.write_bytes(content)
    return session.run(path, feed, output_names).tensors


def record_outputs(directory, cases=CASES):
    """Each case's output from the emulated LiteRT in `directory`."""
    outputs = {}
    for runtime, cpu in dict.fromkeys((arm_case.runtime, arm_case.cpu) for arm_case in cases.values()):
        with Session(runtime, python=Path(directory, f"python-{cpu}")) as session:
            for name, arm_case in cases.items():
                if (arm_case.runtime, arm_case.cpu) == (runtime, cpu):
                    outputs |= run_in_session(session, *build_case_model(arm_case.case), [name])
    return outputs


if __name__ == "__main__":
    np.savez_compressed(RECORDED_OUTPUTS, **record_outputs(sys.argv[1]))
