import numpy as np
from tflite import TensorType

from refkern.formats.tflite.builder import make_constant, make_input, make_output, make_quantization
from tests.formats.tflite.quantized_models import I8, I16, U8, build_family, generate_cases
from tests.support import DataGenerator, make_case

F32 = np.float32
FLOAT = [make_output(F32)]


def sample_layer(sampler, x_shape, w_shape, axis, weights, bias_type=np.int32):
    """Input, weights and bias, and the result. `weights` is float, tensor, channel, int4, int2 or blockwise."""
    outputs, hybrid = w_shape[axis], sampler.dtype == F32
    x = (
        make_input(sampler.floats(*x_shape) + sampler.choose(F32(0), F32(1)))
        if hybrid
        else sampler.sample_input(10, *x_shape)
    )
    if weights == "float":
        return [x, make_constant(sampler.floats(*w_shape)), make_constant(sampler.floats(outputs))], FLOAT
    bits = {"int4": 4, "blockwise": 4, "int2": 2}.get(weights, 8)
    max_value, packing = 2 ** (bits - 1) - 1, {"packed": f"int{bits}"} if bits < 8 else {}
    count = {"tensor": 1, "blockwise": np.prod(w_shape) // 32}.get(weights, outputs)
    scales = F32([sampler.sample_scale(0.5 / max_value / np.sqrt(np.prod(w_shape) / outputs)) for _ in range(count)])
    if sampler.dtype == U8:
        w = make_constant(
            sampler.quantized(*w_shape, dtype=U8), make_quantization(scales, sampler.sample_size(118, 138))
        )
    elif weights == "blockwise":
        scales = scales.astype(np.float16).astype(F32)
        parameters = make_quantization(scales.reshape(outputs, -1), axis=1, block_size=32)
        w = make_constant(sampler.between(-8, 7, *w_shape, dtype=I8), parameters, **packing)
    else:
        w = make_constant(
            sampler.between(-max_value, max_value, *w_shape, dtype=I8), make_quantization(scales, axis=axis), **packing
        )
    if hybrid:
        return [x, w, make_constant(sampler.floats(outputs))], FLOAT
    bias = make_constant(
        sampler.between(-99, 99, outputs, dtype=bias_type), make_quantization(scales * x.quantization.scale)
    )
    return [x, w, bias], sampler.sample_output(6)


def sample_window_options(sampler, axes="hw", dilated=True):
    attributes = {f"stride_{axis}": sampler.choose(1, 1, 2, 3) for axis in axes} | sampler.sample_activation()
    if dilated and sampler.choose(False, False, True):
        attributes |= {f"dilation_{axis}_factor": sampler.sample_size(1, 2) for axis in axes}
    return attributes | {"padding": sampler.choose("SAME", "VALID")}


def build_conv_sampler(*kind, groups=1):
    def make(sampler):
        channels, taps = sampler.choose(2, 4, 8, 18), sampler.choose((1, 1), (1, 1), (3, 3), (2, 3))
        filters = groups * sampler.choose(1, 4, 8, 19, 32)
        x_shape = (sampler.sample_size(1, 2), sampler.sample_size(6, 16), sampler.sample_size(6, 16), channels * groups)
        return *sample_layer(sampler, x_shape, (filters, *taps, channels), 0, *kind), sample_window_options(sampler)

    return make


def build_depthwise_sampler(*kind):
    def make(sampler):
        channels, multiplier, taps = (
            sampler.choose(2, 3, 8, 13, 21, 32),
            sampler.choose(1, 1, 2),
            sampler.choose((3, 3), (2, 3)),
        )
        x_shape, w_shape = (
            (2, sampler.sample_size(6, 16), sampler.sample_size(6, 16), channels),
            (1, *taps, channels * multiplier),
        )
        return *sample_layer(sampler, x_shape, w_shape, 3, *kind), sample_window_options(sampler) | {
            "depth_multiplier": multiplier
        }

    return make


def sample_transposed_operands(sampler, attributes, axes, get_weight_shape, axis, *kind):
    taps, output_sizes, spatial = (
        [sampler.sample_size(1, 4) for _ in axes],
        [sampler.sample_size(7, 12) for _ in axes],
        [],
    )
    for name, size, n in zip(axes, taps, output_sizes):
        effective_size = (size - 1) * attributes.get(f"dilation_{name}_factor", 1) + 1
        spatial.append(
            (n - (effective_size if attributes["padding"] == "VALID" else 1)) // attributes[f"stride_{name}"] + 1
        )
    filters, channels = sampler.choose(2, 5, 8, 21), sampler.sample_size(2, 9)
    (x, w, bias), results = sample_layer(
        sampler, (2, *spatial, channels), get_weight_shape(filters, taps, channels), axis, *kind
    )
    return [make_constant([2, *output_sizes, filters]), w, x, bias], results, attributes


def build_transpose_conv_sampler(*kind):
    return lambda d: sample_transposed_operands(
        d, sample_window_options(d, dilated=False), "hw", lambda o, t, c: (o, *t, c), 0, *kind
    )


def sample_conv_3d_transpose(sampler):
    return sample_transposed_operands(
        sampler, sample_window_options(sampler, "dhw"), "dhw", lambda o, t, c: (*t, o, c), 3, "float"
    )


def sample_conv_3d(sampler):
    return *sample_layer(
        sampler, (2, 5, 6, 7, 3), (2, 3, sampler.sample_size(1, 3), 3, 4), 4, "float"
    ), sample_window_options(sampler, "dhw")


def build_fully_connected_sampler(*kind):
    def make(sampler):
        reduction_length = sampler.choose(4, 20, 64)
        x_shape = sampler.choose((1, reduction_length), (3, 20, reduction_length), (70, reduction_length))
        operands, results = sample_layer(sampler, x_shape, (sampler.choose(2, 8, 37, 130), reduction_length), 0, *kind)
        flags = {name: sampler.choose(False, True) for name in ("keep_num_dims", "asymmetric_quantize_inputs")}
        return (
            [*operands[:2], sampler.choose(operands[2], operands[2], None)],
            results,
            sampler.sample_activation() | flags,
        )

    return make


def build_batch_matmul_sampler(weights):
    def make(sampler):
        flags = {name: sampler.choose(False, True) for name in ("adj_x", "adj_y", "asymmetric_quantize_inputs")}
        (left, right), reduction_length = (
            sampler.choose(((2,), (2,)), ((2, 1), (3,)), ((3,), ())),
            sampler.sample_size(2, 20),
        )
        a_shape = (*left, *(30, reduction_length)[:: -1 if flags["adj_x"] else 1])
        b_shape = (*right, *(reduction_length, 19)[:: -1 if flags["adj_y"] else 1])
        operands, results = sample_layer(sampler, a_shape, b_shape, len(b_shape) - 1 - flags["adj_y"], weights)
        return [operands[0], sampler.sample_input(1, *b_shape) if weights == "fed" else operands[1]], results, flags

    return make


def add_float_output(make, dtype):
    """The same quantized product, with a float bias and a float output."""

    def make_with_float_output(sampler):
        (x, w, *biases), _, options = make(sampler)
        biases = [
            bias and make_constant(sampler.floats(*bias.shape).astype(sampler.choose(F32, dtype))) for bias in biases
        ]
        return [x, w, *biases], [make_output(dtype)], options

    return make_with_float_output


def build_layer_families(op, make, hybrid=("channel", "tensor", "int4")):
    return [
        *build_family(op, make("float"), F32),
        *build_family(op, make("channel"), I8),
        *build_family(op, make("channel", np.int64), I16),
        *build_family(op, make("tensor"), I8, U8),
        *(generator for weights in hybrid for generator in build_family(op, make(weights), F32, tflm_dtypes=[])),
    ]


def sample_blockwise(sampler):
    return *sample_layer(
        sampler, (sampler.choose(1, 9), 96), (sampler.choose(8, 37), 96), 0, "blockwise"
    ), sampler.sample_activation()


def remove_bias(make, bias_type):
    def make_without_bias(sampler):
        operands, results, attributes = make(sampler)
        return [*operands[:-1], None], results, attributes | {"quantized_bias_type": bias_type}

    return make_without_bias


NO_BLOCKS = {"litert-ref": "it has no blockwise kernel"}
FAMILIES = [
    *build_layer_families("CONV_2D", build_conv_sampler),
    *build_family("CONV_2D", build_conv_sampler("channel"), I16),
    *build_family("CONV_2D", build_conv_sampler("int4"), I8),
    *build_family("CONV_2D", build_conv_sampler("float", groups=3), F32),
    *build_family("CONV_2D", build_conv_sampler("channel", groups=2), I8, I16, F32, tflm_dtypes=[I8, I16]),
    *build_layer_families("DEPTHWISE_CONV_2D", build_depthwise_sampler, hybrid=["channel"]),
    *build_family("DEPTHWISE_CONV_2D", build_depthwise_sampler("int4"), I8),
    *build_layer_families("TRANSPOSE_CONV", build_transpose_conv_sampler, hybrid=["channel", "tensor"]),
    *build_family(
        "TRANSPOSE_CONV", build_transpose_conv_sampler("channel"), I16, without={"tflm": "it misreads a 32-bit bias"}
    ),
    *build_layer_families("FULLY_CONNECTED", build_fully_connected_sampler),
    *build_family("FULLY_CONNECTED", build_fully_connected_sampler("channel"), I16),
    *build_family("FULLY_CONNECTED", build_fully_connected_sampler("tensor"), I16),
    *build_family("FULLY_CONNECTED", build_fully_connected_sampler("tensor", np.int64), I16),
    *build_family("FULLY_CONNECTED", build_fully_connected_sampler("int4"), I8, tflm_dtypes=[]),
    *build_family("FULLY_CONNECTED", build_fully_connected_sampler("int2"), I8, F32, tflm_dtypes=[]),
    *build_family("FULLY_CONNECTED", sample_blockwise, F32, tflm_dtypes=[], without=NO_BLOCKS),
    *build_family(
        "FULLY_CONNECTED", remove_bias(build_fully_connected_sampler("channel"), TensorType.INT32), I16, tflm_dtypes=[]
    ),
    *build_family("FULLY_CONNECTED", remove_bias(build_fully_connected_sampler("channel"), TensorType.INT64), I16),
    *build_family(
        "TRANSPOSE_CONV",
        remove_bias(build_transpose_conv_sampler("channel"), TensorType.FLOAT32),
        I8,
        I16,
        tflm_dtypes=[],
    ),
    *build_family(
        "TRANSPOSE_CONV", remove_bias(build_transpose_conv_sampler("channel"), TensorType.INT32), I16, tflm_dtypes=[]
    ),
    *build_family("CONV_3D", sample_conv_3d, F32, tflm_dtypes=[]),
    *build_family("CONV_3D_TRANSPOSE", sample_conv_3d_transpose, F32, tflm_dtypes=[]),
    *(
        row
        for op, make, kinds in [
            ("FULLY_CONNECTED", build_fully_connected_sampler, ("tensor", "channel", "int4")),
            ("BATCH_MATMUL", build_batch_matmul_sampler, ("tensor", "fed")),
        ]
        for kind in kinds
        for dtype in (F32, np.float16)
        for row in build_family(op, add_float_output(make(kind), dtype), I8, tflm_dtypes=[])
    ),
    *build_family("BATCH_MATMUL", build_batch_matmul_sampler("float"), F32),
    *build_family("BATCH_MATMUL", build_batch_matmul_sampler("tensor"), I8, I16, F32, tflm_dtypes=[I8]),
    *build_family("BATCH_MATMUL", build_batch_matmul_sampler("channel"), F32, tflm_dtypes=[]),
    *build_family("BATCH_MATMUL", build_batch_matmul_sampler("fed"), I8, I16),
]
data = DataGenerator()
IMAGE, FILTERS = make_input(data.floats(1, 4, 4, 3)), make_constant(data.floats(5, 1, 1, 3))

CASES = [
    *generate_cases(FAMILIES),
    make_case(
        "CONV_2D", [IMAGE, make_constant(data.floats(5, 1, 1, 2))], FLOAT, stride_h=1, stride_w=1, rejected="groups"
    ),
    make_case(
        "TRANSPOSE_CONV", [make_constant([1, 9, 8, 5]), FILTERS, IMAGE], FLOAT, stride_h=2, stride_w=2, rejected="shape"
    ),
    make_case("BATCH_MATMUL", [IMAGE, make_input(data.floats(3))], FLOAT, rejected="not a matrix"),
]
