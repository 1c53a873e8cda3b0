"""TFLite cases. Every op is written as version 1, which every release accepts."""

from dataclasses import replace
from typing import Any

import numpy as np

from refkern.analysis.conformance.sampler import (
    Case,
    CaseSampler,
    Dimensions,
    GeneratorRegistry,
    sample_binary_operands,
    sample_unary_operand,
)
from refkern.formats.tflite.builder import (
    build_op_model,
    get_input_values,
    make_constant,
    make_input,
    make_output,
    make_quantization,
)
from refkern.formats.tflite.writer import write
from refkern.ir.graph import Tensor
from refkern.ir.quantization import Quantization
from refkern.model import load
from refkern_kernels._arrays import get_integer_range

GENERATORS = register = GeneratorRegistry()
FLOAT_AND_INT8, ALL_TYPES = "float32 int8", "float32 int8 uint8 int16"


def build_case(
    sampler: CaseSampler, operands: list[Any], results: list[Tensor] | None = None, **attributes: Any
) -> Case:
    """Python numbers become constants. By default the result has the quantization of the first input."""
    tensors = [x if x is None or isinstance(x, Tensor) else make_constant(x) for x in operands]
    first = next(x for x in tensors if x and x.data is None)
    graph, feed = build_op_model(
        sampler.op, tensors, results or [make_output(sampler.dtype, first.quantization)], **attributes
    )
    for name, y in load(write(graph)).run(feed).items():  # TFLite Micro does not infer shapes.
        graph.tensors[name].shape = np.asarray(y).shape
    return write(graph), feed


def sample_quantization(sampler: CaseSampler, span: float) -> Quantization | None:
    """Quantization parameters for a range of about `span`, or None if the dtype is not quantized."""
    dtype = sampler.dtype
    if dtype not in ("int8", "uint8", "int16"):
        return None
    low, high = get_integer_range(np.dtype(dtype))
    zero_point = (
        0
        if dtype == "int16"
        else sampler.choose(low, sampler.sample_int(low, high), sampler.sample_int(low + 99, high - 99))
    )
    return make_quantization(sampler.sample_scale(span / (high - low + 1)), zero_point)


def sample_operand(sampler: CaseSampler, *shape: int, span: float = 10) -> Tensor:
    return make_input(sampler.sample_values(*shape), sample_quantization(sampler, span))


def sample_outputs(sampler: CaseSampler, span: float) -> list[Tensor]:
    return [make_output(sampler.dtype, sample_quantization(sampler, span))]


def make_fixed_outputs(sampler: CaseSampler, span: float, int8_zero_point: int) -> list[Tensor]:
    """The output of an op whose quantization the specification fixes."""
    pairs = {"int8": (span / 256, int8_zero_point), "uint8": (span / 256, int8_zero_point + 128), "int16": (2**-15, 0)}
    return [make_output(sampler.dtype, make_quantization(*pairs[sampler.dtype]) if sampler.dtype in pairs else None)]


def to_constant(tensor: Tensor) -> Tensor:
    return make_constant(get_input_values(tensor), tensor.quantization)


def sample_activation(sampler: CaseSampler) -> dict[str, Any]:
    return {"fused_activation_function": sampler.choose("NONE", "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")}


def sample_window(sampler: CaseSampler, *, dilated: bool = False) -> dict[str, Any]:
    """SAME with a stride or an even filter pads one side more than the other."""
    options = {
        "padding": sampler.cycle("SAME", "SAME", "VALID"),
        "stride_h": sampler.sample_int(1, 3),
        "stride_w": sampler.sample_int(1, 3),
    }
    if dilated and sampler.index % 2:
        options |= {"dilation_h_factor": sampler.sample_int(1, 3), "dilation_w_factor": sampler.sample_int(2, 3)}
    return options | sample_activation(sampler)


def sample_image(sampler: CaseSampler, channels: int = 0) -> Tensor:
    return sample_operand(
        sampler, sampler.sample_int(1, 2), *sampler.sample_ints(2, 10, 13), channels or sampler.sample_channel_count()
    )


def sample_weights_and_bias(
    sampler: CaseSampler, x: Tensor, shape: Dimensions, axis: int = 0, *, per_channel: bool = True
) -> list[Tensor]:
    """Weights and a bias that keep the output about as large as the input."""
    filters, gain = shape[axis], (shape[axis] / np.prod(shape)) ** 0.5
    if not x.quantization and sampler.index % 6 < 5:  # Every sixth float layer has int8 weights.
        return [
            make_constant(sampler.sample_weights(*shape, scale=gain)),
            make_constant(sampler.sample_weights(filters)),
        ]
    scales = np.array(
        [sampler.sample_scale(gain / 128) for _ in range(filters if per_channel and sampler.dtype != "uint8" else 1)]
    )
    if sampler.dtype == "uint8":
        w = make_constant(sampler.sample_values(*shape), make_quantization(scales, sampler.sample_int(118, 138)))
    else:
        w = make_constant(
            sampler.sample_integers(-127, 127, *shape, dtype="int8"), make_quantization(scales, axis=axis)
        )
    if not x.quantization:
        return [w, make_constant(sampler.sample_weights(filters))]
    bias = sampler.sample_integers(-999, 999, filters, dtype="int64" if sampler.dtype == "int16" else "int32")
    return [w, make_constant(bias, make_quantization(scales * x.quantization.scale))]


@register("CONV_2D", ALL_TYPES, 6)
def build_convolution(sampler: CaseSampler) -> Case:
    x = sample_image(sampler, channels := sampler.sample_channel_count())
    shape = sampler.sample_channel_count(), *sampler.choose((1, 1), (3, 3), sampler.sample_ints(2, 1, 4)), channels
    operands = [x, *sample_weights_and_bias(sampler, x, shape)]
    return build_case(sampler, operands, sample_outputs(sampler, 8), **sample_window(sampler, dilated=True))


@register("DEPTHWISE_CONV_2D", ALL_TYPES, 6)
def build_depthwise(sampler: CaseSampler) -> Case:
    x, multiplier = sample_image(sampler, channels := sampler.sample_channel_count()), sampler.choose(1, 1, 2, 3)
    weights = sample_weights_and_bias(
        sampler, x, (1, *sampler.choose((3, 3), sampler.sample_ints(2, 1, 4)), channels * multiplier), 3
    )
    operands = [x, *weights]
    return build_case(
        sampler,
        operands,
        sample_outputs(sampler, 8),
        depth_multiplier=multiplier,
        **sample_window(sampler, dilated=True),
    )


@register("TRANSPOSE_CONV", FLOAT_AND_INT8, 4)
def build_transposed_convolution(sampler: CaseSampler) -> Case:
    options, kernel_shape, sizes = sample_window(sampler), sampler.sample_ints(2, 1, 4), sampler.sample_ints(2, 7, 10)
    del options["fused_activation_function"]  # Older releases silently ignore it.
    extent = kernel_shape if options["padding"] == "VALID" else [1, 1]
    spatial = [(n - k) // options[f"stride_{axis}"] + 1 for n, k, axis in zip(sizes, extent, "hw")]
    filters, channels = sampler.sample_channel_count(), sampler.sample_channel_count()
    x = sample_operand(sampler, 1, *spatial, channels)
    w, bias = sample_weights_and_bias(sampler, x, (filters, *kernel_shape, channels))
    return build_case(sampler, [[1, *sizes, filters], w, x, bias], sample_outputs(sampler, 8), **options)


@register("FULLY_CONNECTED", ALL_TYPES, 4)
def build_fully_connected(sampler: CaseSampler) -> Case:
    reduction_length = sampler.cycle(sampler.sample_channel_count(), 1, 515, sampler.sample_channel_count())
    x = sample_operand(sampler, *sampler.sample_ints(sampler.sample_int(1, 2), 1, 5), reduction_length)
    w, bias = sample_weights_and_bias(sampler, x, (sampler.sample_channel_count(), reduction_length), per_channel=False)
    options = sample_activation(sampler) | {"keep_num_dims": sampler.sample_bool()}
    return build_case(sampler, [x, w, sampler.choose(bias, bias, None)], sample_outputs(sampler, 8), **options)


@register("BATCH_MATMUL", FLOAT_AND_INT8, 4)
def build_batch_matmul(sampler: CaseSampler) -> Case:
    left, right = sampler.cycle(((2,), (2,)), ((2, 1), (3,)), ((3,), ()), ((), (2,)))
    reduction_length, adj_x, adj_y = sampler.sample_channel_count(), sampler.sample_bool(), sampler.sample_bool()
    a = sample_operand(sampler, *left, *(sampler.sample_channel_count(), reduction_length)[:: -1 if adj_x else 1])
    b = sample_operand(
        sampler, *right, *(reduction_length, sampler.sample_channel_count())[:: -1 if adj_y else 1], span=2
    )
    return build_case(sampler, [a, b], sample_outputs(sampler, 60), adj_x=adj_x, adj_y=adj_y)


@register("AVERAGE_POOL_2D MAX_POOL_2D", ALL_TYPES)
@register("L2_POOL_2D")
def build_pooling(sampler: CaseSampler) -> Case:
    height, width = sampler.choose((2, 2), (3, 3), sampler.sample_ints(2, 1, 9))
    operands = [sample_image(sampler)]
    return build_case(sampler, operands, filter_height=height, filter_width=width, **sample_window(sampler))


@register("PRELU", "float32 int8 uint8", 8)
def build_prelu(sampler: CaseSampler) -> Case:
    shape = sampler.sample_shape(4)
    slopes = sampler.cycle((1, 1, 1), (1, 1, shape[3]), (1,), shape[3:], shape[1:], (*shape[1:3], 1), (1,) * 4, ())
    slope = (
        to_constant(sample_operand(sampler, *slopes, span=3))
        if "int" in sampler.dtype
        else sampler.sample_weights(*slopes)
    )
    return build_case(sampler, [sample_operand(sampler, *shape), slope], sample_outputs(sampler, 10))


@register("ADD SUB MUL", "float32 int8 uint8 int16 int32", 4)
@register("DIV", "float32 int32", 4)
def build_arithmetic(sampler: CaseSampler) -> Case:
    a, b = (make_input(x, sample_quantization(sampler, sampler.choose(2, 10))) for x in sample_binary_operands(sampler))
    options = sample_activation(sampler) | ({"pot_scale_int16": False} if sampler.op in ("ADD", "SUB") else {})
    return build_case(sampler, [a, sampler.choose(b, to_constant(b))], sample_outputs(sampler, 12), **options)


@register("SQUARED_DIFFERENCE", FLOAT_AND_INT8)
@register("FLOOR_DIV FLOOR_MOD", "float32 int32")
@register("POW")
def build_binary(sampler: CaseSampler) -> Case:
    return build_case(
        sampler,
        [make_input(x, sample_quantization(sampler, 10)) for x in sample_binary_operands(sampler)],
        sample_outputs(sampler, 100),
    )


@register("MAXIMUM MINIMUM EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", ALL_TYPES, 2)
def build_comparison(sampler: CaseSampler) -> Case:
    shared, selects_operand = sample_quantization(sampler, 10), sampler.op in ("MAXIMUM", "MINIMUM")
    return build_case(
        sampler,
        [make_input(x, shared) for x in sample_binary_operands(sampler)],
        None if selects_operand else [make_output(bool)],
    )


@register("RELU RELU6 RELU_N1_TO_1 LEAKY_RELU HARD_SWISH ELU GELU ABS", FLOAT_AND_INT8)
@register("RELU LEAKY_RELU ABS", "int16", 2)
@register("NEG SQUARE SQRT RSQRT EXP LOG SIN COS FLOOR CEIL ROUND SIGN")
def build_unary(sampler: CaseSampler) -> Case:
    options: dict[str, Any] = {
        "LEAKY_RELU": {"alpha": sampler.cycle(0.2, 1.5, -0.25)},
        "GELU": {"approximate": sampler.sample_bool()},
    }
    x = make_input(sample_unary_operand(sampler), sample_quantization(sampler, 12))
    return build_case(sampler, [x], sample_outputs(sampler, 10), **options.get(sampler.op, {}))


@register("LOGISTIC TANH", ALL_TYPES)
def build_sigmoid_or_tanh(sampler: CaseSampler) -> Case:
    x = make_input(sample_unary_operand(sampler), sample_quantization(sampler, sampler.choose(4, 16, 50)))
    return build_case(sampler, [x], make_fixed_outputs(sampler, *((2, 0) if sampler.op == "TANH" else (1, -128))))


@register("SOFTMAX", ALL_TYPES, 4)
@register("LOG_SOFTMAX L2_NORMALIZATION", FLOAT_AND_INT8)
def build_normalization(sampler: CaseSampler) -> Case:
    x = sample_operand(
        sampler,
        *sampler.sample_shape()[:-1],
        sampler.cycle(sampler.sample_channel_count(), 1, 301),
        span=sampler.choose(4, 30),
    )
    span, zero_point = {"SOFTMAX": (1, -128), "LOG_SOFTMAX": (16, 127), "L2_NORMALIZATION": (2, 0)}[sampler.op]
    options = {"beta": sampler.choose(1.0, 1.0, 0.5, 2.0)} if sampler.op == "SOFTMAX" else {}
    return build_case(sampler, [x], make_fixed_outputs(sampler, span, zero_point), **options)


@register("LOCAL_RESPONSE_NORMALIZATION")
def build_local_response(sampler: CaseSampler) -> Case:
    x = make_input(sampler.sample_weights(*sampler.sample_shape(4), scale=3))
    operands = [x]
    return build_case(
        sampler, operands, radius=sampler.sample_int(1, 3), bias=1.5, alpha=0.3, beta=sampler.cycle(0.75, 0.5, 1.0)
    )


@register("MEAN", ALL_TYPES, 4)
@register("SUM REDUCE_MAX REDUCE_MIN", FLOAT_AND_INT8, 4)
@register("REDUCE_PROD")
def build_reduction(sampler: CaseSampler) -> Case:
    shape = sampler.sample_shape(4)
    x = (
        make_input(1 + sampler.sample_weights(*shape, scale=0.1))
        if sampler.op == "REDUCE_PROD"
        else sample_operand(sampler, *shape)
    )
    results = sample_outputs(sampler, 10 if sampler.op == "MEAN" else 60) if sampler.op in ("MEAN", "SUM") else None
    operands = [x, sampler.cycle([1, 2], sampler.sample_axes(4), [-1], sampler.sample_axes(4))]
    return build_case(sampler, operands, results, keep_dims=sampler.sample_bool())


@register("ARG_MAX ARG_MIN", FLOAT_AND_INT8)
def build_arg_extreme(sampler: CaseSampler) -> Case:
    operands = [sample_operand(sampler, *sampler.sample_shape(3)), [sampler.sample_axis(3)]]
    return build_case(sampler, operands, [make_output("int32")], output_type=2)


@register("TOPK_V2")
def build_top_k(sampler: CaseSampler) -> Case:
    operands = [sample_operand(sampler, 3, 19), sampler.cycle(5, 1, 19)]
    return build_case(sampler, operands, [make_output("float32"), make_output("int32")])


@register("CUMSUM", FLOAT_AND_INT8)
def build_cumulative_sum(sampler: CaseSampler) -> Case:
    operands = [sample_operand(sampler, *sampler.sample_shape(3)), sampler.sample_axis(3)]
    return build_case(sampler, operands, exclusive=sampler.sample_bool(), reverse=sampler.sample_bool())


@register("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", FLOAT_AND_INT8, 6)
def build_resize(sampler: CaseSampler) -> Case:
    x = sample_operand(sampler, 1, *sampler.sample_ints(2, 1, 9), sampler.sample_channel_count())
    options = sampler.cycle({}, {"half_pixel_centers": True}, {"align_corners": True})
    return build_case(sampler, [x, sampler.sample_ints(2, 1, 20)], **options)


@register("QUANTIZE", "int8 uint8 int16", 4)
def build_quantize(sampler: CaseSampler) -> Case:
    x = sampler.cycle(
        make_input(sampler.sample_values(9, 67, dtype="float32", max_magnitude=1e3)), sample_operand(sampler, 9, 67)
    )
    return build_case(sampler, [x], sample_outputs(sampler, sampler.choose(10, 200)))


@register("DEQUANTIZE", "int8 uint8 int16", 2)
def build_dequantize(sampler: CaseSampler) -> Case:
    return build_case(sampler, [sample_operand(sampler, 9, 67)], [make_output("float32")])


@register("PAD MIRROR_PAD", ALL_TYPES)
def build_pad(sampler: CaseSampler) -> Case:
    shape = sampler.sample_shape()
    options = {"mode": sampler.cycle(0, 1)} if sampler.op == "MIRROR_PAD" else {}
    operands = [sample_operand(sampler, *shape), [sampler.sample_ints(2, 0, min(n - 1, 3)) for n in shape]]
    return build_case(sampler, operands, **options)


@register("CONCATENATION", ALL_TYPES)
def build_concatenation(sampler: CaseSampler) -> Case:
    shape, axis, shared = list(sampler.sample_shape(4)), sampler.sample_axis(4), sample_quantization(sampler, 10)
    parts = []
    for size in sampler.sample_ints(sampler.sample_int(2, 5), 1, 4):
        shape[axis] = size
        parts.append(replace(sample_operand(sampler, *shape), quantization=shared))
    return build_case(sampler, parts, axis=axis)


@register("STRIDED_SLICE", ALL_TYPES, 6)
def build_strided_slice(sampler: CaseSampler) -> Case:
    masks: dict[str, Any] = {"begin_mask": sampler.sample_int(0, 7), "end_mask": sampler.sample_int(0, 7)}
    return build_case(sampler, [sample_operand(sampler, 6, 7, 7), *sampler.sample_slices(3)], **masks)


@register("TRANSPOSE GATHER TILE REVERSE_V2 SLICE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", ALL_TYPES)
@register("SPACE_TO_DEPTH DEPTH_TO_SPACE", "float32 int8 uint8")
def build_movement(sampler: CaseSampler) -> Case:
    shape = (6, 6, 6, 36) if sampler.op == "DEPTH_TO_SPACE" else (6, 6, 6, sampler.sample_int(1, 5))
    axis = sampler.sample_axis(4)
    arguments: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "TRANSPOSE": ([sampler.random.permutation(4).tolist()], {}),
        "GATHER": ([sampler.sample_integers(0, shape[axis] - 1, *sampler.cycle((5,), (), (2, 3)))], {"axis": axis}),
        "TILE": ([sampler.sample_ints(4, 1, 2)], {}),
        "REVERSE_V2": ([[axis]], {}),
        "SLICE": ([[*sampler.sample_ints(3, 0, 3), 0], [sampler.choose(-1, 1, 3), 2, sampler.choose(-1, 3), -1]], {}),
        "SPACE_TO_BATCH_ND": ([[2, 3], [[1, 1], sampler.choose([1, 2], [3, 0])]], {}),
        "BATCH_TO_SPACE_ND": ([[2, 3], [sampler.sample_ints(2, 0, 2), sampler.sample_ints(2, 0, 3)]], {}),
    }
    rest, options = arguments.get(sampler.op, ([], {"block_size": sampler.cycle(2, 3)}))
    return build_case(sampler, [sample_operand(sampler, *shape), *rest], **options)
