"""ONNX cases, at opset 13 unless the op or an attribute came later, so that old releases accept them."""

from typing import Any

import numpy as np

from refkern.analysis.conformance.sampler import (
    Case,
    CaseSampler,
    GeneratorRegistry,
    sample_binary_operands,
    sample_unary_operand,
)
from refkern.formats.onnx.builder import Constant, build_op_model
from refkern_kernels._arrays import Array

GENERATORS = register = GeneratorRegistry()
FLOATS = "float32 float16"
_OPSETS = {"HardSwish": 14, "Trilu": 14, "GridSample": 16, "LayerNormalization": 17, "Mish": 18, "Gelu": 20}


def build_case(sampler: CaseSampler, operands: list[Any], **attributes: Any) -> Case:
    """Arrays become inputs, and Python integers become int64 constants."""
    operands = [Constant(np.array(x, np.int64)) if isinstance(x, int | list) else x for x in operands]
    attributes.setdefault("opset", _OPSETS.get(sampler.op, 13))
    model, feed = build_op_model(sampler.op, operands, **attributes)
    return model.SerializeToString(), feed


def sample_window(sampler: CaseSampler, rank: int, *, dilated: bool = True) -> dict[str, Any]:
    kernel_shape = sampler.choose([3] * rank, sampler.sample_ints(rank, 1, 4))
    pads = [sampler.sample_int(0, size - 1) for size in kernel_shape * 2]
    options = {"kernel_shape": kernel_shape, "strides": [sampler.sample_int(1, min(size, 3)) for size in kernel_shape]}
    explicit = {"pads": pads} | ({"dilations": sampler.sample_ints(rank, 1, 3)} if dilated else {})
    return options | sampler.cycle({"pads": pads}, explicit, {"auto_pad": sampler.choose("SAME_UPPER", "SAME_LOWER")})


def sample_image(sampler: CaseSampler, channels: int = 0, rank: int = 2) -> Array:
    return sampler.sample_values(
        sampler.sample_int(1, 2), channels or sampler.sample_channel_count(), *sampler.sample_ints(rank, 10, 13)
    )


def sample_quantization(sampler: CaseSampler, span: float) -> list[Constant]:
    midpoint = 128 * (sampler.dtype == "uint8")
    return [
        Constant(sampler.sample_scale(span / 256)),
        Constant(sampler.sample_integers(midpoint - 40, midpoint + 40, dtype=sampler.dtype)),
    ]


@register("Conv", count=9)
@register("Conv", "float16")
@register("ConvTranspose", count=6)
def build_convolution(sampler: CaseSampler) -> Case:
    rank, group = sampler.choose(1, 2, 2, 2), sampler.choose(1, 1, 3, sampler.sample_channel_count())
    if group <= 3:
        group_inputs, group_outputs = sampler.sample_channel_count(), sampler.sample_channel_count()
    else:
        group_inputs, group_outputs = 1, sampler.sample_int(1, 2)
    options = sample_window(sampler, rank)
    channel_shape = (
        (group * group_outputs, group_inputs) if sampler.op == "Conv" else (group * group_inputs, group_outputs)
    )
    w = sampler.sample_weights(*channel_shape, *options["kernel_shape"], scale=0.2)
    bias = sampler.sample_weights(group * group_outputs)
    operands = [sample_image(sampler, group * group_inputs, rank), Constant(w), Constant(bias)]
    return build_case(sampler, operands, group=group, **options)


@register("MaxPool AveragePool", count=6)
@register("AveragePool", "float16", 2)
@register("LpPool")
def build_pooling(sampler: CaseSampler) -> Case:
    options = sample_window(sampler, rank := sampler.choose(1, 2, 2), dilated=sampler.op == "MaxPool")
    if "pads" in options and sampler.op != "LpPool":
        options["ceil_mode"] = sampler.sample_int(0, 1)
    if sampler.op == "AveragePool":
        options["count_include_pad"] = sampler.sample_int(0, 1)
    return build_case(sampler, [sample_image(sampler, rank=rank)], **options)


@register("GlobalAveragePool GlobalMaxPool")
def build_global_pooling(sampler: CaseSampler) -> Case:
    return build_case(sampler, [sample_image(sampler, rank=sampler.cycle(2, 1, 2))])


@register("MatMul", FLOATS, 4)
def build_matmul(sampler: CaseSampler) -> Case:
    reduction_length = sampler.choose(sampler.sample_channel_count(), 1, 515)
    rows = sampler.sample_channel_count()
    columns = sampler.sample_channel_count()
    left, right = sampler.cycle(((2, rows), ()), ((2, 1, rows), (3,)), ((), (2,)), ((rows,), ()))
    b = sampler.sample_weights(*right, reduction_length, columns, scale=0.2)
    return build_case(sampler, [sampler.sample_values(*left, reduction_length), sampler.choose(b, Constant(b))])


@register("Gemm", count=6)
def build_gemm(sampler: CaseSampler) -> Case:
    transpose_a, transpose_b = sampler.sample_ints(2, 0, 1)
    rows, reduction_length, columns = (sampler.sample_channel_count() for _ in range(3))
    a = sampler.sample_values(*(rows, reduction_length)[:: 1 - 2 * transpose_a])
    b = sampler.sample_weights(*(reduction_length, columns)[:: 1 - 2 * transpose_b])
    factors = {"alpha": sampler.choose(1.0, -0.5), "beta": sampler.choose(1.0, 0.0, 2.5)}
    c = sampler.sample_weights(*sampler.sample_broadcast_shape((rows, columns)))
    return build_case(sampler, [a, Constant(b), Constant(c)], transA=transpose_a, transB=transpose_b, **factors)


@register("QLinearConv ConvInteger QLinearMatMul MatMulInteger", "uint8 int8")
def build_quantized_product(sampler: CaseSampler) -> Case:
    """Every other case pairs uint8 with int8 weights, as quantizers do by default."""
    reduction_length = sampler.sample_channel_count()
    weight_type = sampler.cycle("int8", sampler.dtype)
    is_convolution = "Conv" in sampler.op
    options = sample_window(sampler, 2) if is_convolution else {}
    x = (
        sample_image(sampler, reduction_length)
        if is_convolution
        else sampler.sample_values(2, sampler.sample_channel_count(), reduction_length)
    )
    shape = (
        (sampler.sample_channel_count(), reduction_length, *options["kernel_shape"])
        if is_convolution
        else (reduction_length, sampler.sample_channel_count())
    )
    w = Constant(sampler.sample_values(*shape, dtype=weight_type))
    w_zero = Constant(np.array(128 * (weight_type == "uint8"), weight_type))
    x_scale, x_zero = sample_quantization(sampler, 10)
    if "Integer" in sampler.op:
        return build_case(sampler, [x, w, x_zero, w_zero], **options)
    operands = [x, x_scale, x_zero, w, Constant(sampler.sample_scale(0.002)), w_zero, *sample_quantization(sampler, 20)]
    return build_case(sampler, operands, **options)


@register("QuantizeLinear DequantizeLinear", "uint8 int8")
def build_conversion(sampler: CaseSampler) -> Case:
    x = sampler.sample_values(9, 67, dtype="float32" if sampler.op == "QuantizeLinear" else "", max_magnitude=1e3)
    per_axis = [Constant(np.array([sampler.sample_scale(0.5) for _ in range(9)])), Constant(sampler.sample_values(9))]
    return build_case(sampler, [x, *sampler.cycle(sample_quantization(sampler, 200), per_axis)], axis=0)


@register("BatchNormalization", FLOATS, 4)
@register("InstanceNormalization LayerNormalization", FLOATS)
def build_normalization(sampler: CaseSampler) -> Case:
    x = sample_image(sampler, sampler.cycle(sampler.sample_channel_count(), 1), rank=sampler.choose(1, 2))
    scale, bias, mean, deviation = sampler.sample_weights(4, x.shape[-1 if sampler.op == "LayerNormalization" else 1])
    statistics = [mean, deviation**2 * sampler.choose(1, 1e-3)] if sampler.op == "BatchNormalization" else []
    return build_case(sampler, [x, *map(Constant, [scale, bias, *statistics])], epsilon=sampler.choose(1e-5, 1e-3))


@register("LRN")
def build_local_response(sampler: CaseSampler) -> Case:
    operands = [sampler.sample_weights(1, sampler.sample_channel_count(), 3, 4, scale=3)]
    return build_case(sampler, operands, size=sampler.cycle(3, 5), alpha=0.3, bias=1.5)


@register("Softmax", FLOATS, 4)
@register("LogSoftmax Hardmax")
def build_softmax(sampler: CaseSampler) -> Case:
    """Before opset 13, all axes from `axis` on are flattened into one."""
    operands = [sampler.sample_values(*sampler.sample_shape(3))]
    return build_case(sampler, operands, axis=sampler.sample_axis(3), opset=sampler.cycle(13, 11))


@register("PRelu", count=6)
def build_prelu(sampler: CaseSampler) -> Case:
    shape = sampler.choose(sampler.sample_shape(4), (2, 5, 5, 5))
    slopes = sampler.cycle((1,), (shape[1], 1, 1), shape[3:], (1, 1, 1), shape[1:], ())
    return build_case(sampler, [sampler.sample_values(*shape), Constant(sampler.sample_weights(*slopes))])


@register("Add Mul", "float32 float16 int32", 4)
@register("Sub Div", "float32 int32")
@register("Pow Max Min")
@register("Equal Less Greater LessOrEqual GreaterOrEqual", count=2)
def build_binary(sampler: CaseSampler) -> Case:
    a, b = sample_binary_operands(sampler)
    return build_case(sampler, [a, sampler.choose(b, Constant(b))])


@register("Mod", "float32 int32")
def build_modulo(sampler: CaseSampler) -> Case:
    return build_case(sampler, sample_binary_operands(sampler), fmod=sampler.cycle(1, int(sampler.dtype == "float32")))


@register("Relu Sigmoid Tanh Erf Exp Log Sqrt Reciprocal Sin Cos Tan Round Softplus HardSwish Mish Gelu")
@register("Sigmoid Tanh Erf Gelu", "float16", 2)
@register("LeakyRelu Elu Selu Celu HardSigmoid")
@register("Abs Neg Sign Floor Ceil Softsign Sinh Cosh Asin Acos Atan Asinh Acosh Atanh", count=1)
def build_unary(sampler: CaseSampler) -> Case:
    options: dict[str, Any] = {"approximate": sampler.cycle("none", "tanh")} if sampler.op == "Gelu" else {}
    if sampler.op in ("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid"):
        options["alpha"] = sampler.cycle(0.2, 1.5, -0.25 if sampler.op == "LeakyRelu" else 1.0)
    return build_case(sampler, [sample_unary_operand(sampler)], **options)


@register("Clip")
def build_clip(sampler: CaseSampler) -> Case:
    limits = sampler.cycle((0, 6), (None, -0.5), (2, 1))
    operands = [
        sampler.sample_values(9, 67),
        *(None if limit is None else Constant(np.float32(limit)) for limit in limits),
    ]
    return build_case(sampler, operands)


@register("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 ReduceLogSumExp")
def build_reduction(sampler: CaseSampler) -> Case:
    shape, axes, keepdims = sampler.sample_shape(4), sampler.sample_axes(4), sampler.sample_int(0, 1)
    x = 1 + sampler.sample_weights(*shape, scale=0.1) if sampler.op == "ReduceProd" else sampler.sample_values(*shape)
    if sampler.op == "ReduceSum":
        return build_case(sampler, [x, axes], keepdims=keepdims)
    return build_case(sampler, [x], axes=axes, keepdims=keepdims)


@register("ArgMax ArgMin")
def build_arg_extreme(sampler: CaseSampler) -> Case:
    options = {
        "axis": sampler.sample_axis(3),
        "keepdims": sampler.sample_int(0, 1),
        "select_last_index": sampler.sample_int(0, 1),
    }
    return build_case(sampler, [sampler.sample_values(*sampler.sample_shape(3))], **options)


@register("TopK")
def build_top_k(sampler: CaseSampler) -> Case:
    k = sampler.cycle(5, 1, 19)
    operands = [sampler.sample_values(19, 19), [k]]
    return build_case(sampler, operands, results=2, axis=sampler.sample_axis(2), largest=sampler.sample_int(0, 1))


@register("CumSum")
def build_cumulative_sum(sampler: CaseSampler) -> Case:
    operands = [sampler.sample_values(*sampler.sample_shape(3)), sampler.sample_axis(3)]
    return build_case(sampler, operands, exclusive=sampler.sample_int(0, 1), reverse=sampler.sample_int(0, 1))


@register("Resize", count=9)
def build_resize(sampler: CaseSampler) -> Case:
    x = sampler.sample_values(1, sampler.sample_int(1, 5), *sampler.sample_ints(2, 2, 9))
    options = {
        "mode": sampler.cycle("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": sampler.choose(
            "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
        ),
        "nearest_mode": sampler.choose("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    return build_case(sampler, [x, None, None, [*x.shape[:2], *sampler.sample_ints(2, 2, 20)]], **options)


@register("GridSample")
def build_grid_sample(sampler: CaseSampler) -> Case:
    options = {"mode": sampler.cycle("bilinear", "nearest", "bicubic"), "align_corners": sampler.sample_int(0, 1)}
    padding = sampler.choose("zeros", "border", "reflection")
    operands = [sampler.sample_values(1, 3, 5, 6), sampler.sample_weights(1, 7, 4, 2)]
    return build_case(sampler, operands, padding_mode=padding, **options)


@register("LSTM GRU RNN", count=2)
def build_recurrent(sampler: CaseSampler) -> Case:
    hidden_size = sampler.sample_int(3, 9)
    inputs = sampler.sample_channel_count()
    direction = sampler.cycle("bidirectional", "reverse", "forward")
    leading = 1 + (direction == "bidirectional"), hidden_size * {"LSTM": 4, "GRU": 3, "RNN": 1}[sampler.op]
    weights = [sampler.sample_weights(*leading, size, scale=0.3) for size in (inputs, hidden_size)]
    bias = sampler.sample_weights(leading[0], 2 * leading[1])
    options = {"hidden_size": hidden_size, "direction": direction}
    if sampler.op == "GRU":
        options["linear_before_reset"] = sampler.sample_int(0, 1)
    operands = [sampler.sample_weights(3, 2, inputs), *map(Constant, [*weights, bias])]
    return build_case(sampler, operands, results=2, **options)


@register("Pad")
def build_pad(sampler: CaseSampler) -> Case:
    shape = sampler.sample_shape()
    pads = [sampler.sample_int(0, min(size - 1, 3)) for size in shape * 2]
    return build_case(sampler, [sampler.sample_values(*shape), pads], mode=sampler.cycle("reflect", "edge", "constant"))


@register("Slice", count=4)
def build_strided_slice(sampler: CaseSampler) -> Case:
    starts, ends, steps = sampler.sample_slices(3)
    return build_case(sampler, [sampler.sample_values(6, 7, 7), starts, ends, [0, -1, 1], steps])


@register("Transpose Gather GatherElements Concat Tile Trilu SpaceToDepth DepthToSpace", count=2)
def build_movement(sampler: CaseSampler) -> Case:
    x, axis = sampler.sample_values(2, 8, 4, 6), sampler.sample_axis(4)
    arguments: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "Transpose": ([], {"perm": sampler.random.permutation(4).tolist()}),
        "Gather": ([sampler.sample_integers(-2, 1, *sampler.cycle((2, 3), ()), dtype="int64")], {"axis": axis}),
        "GatherElements": ([sampler.sample_integers(-2, 1, *x.shape, dtype="int64")], {"axis": axis}),
        "Concat": ([sampler.sample_values(*x.shape).take([0], axis), -x], {"axis": axis}),
        "Tile": ([sampler.sample_ints(4, 1, 2)], {}),
        "Trilu": ([sampler.sample_int(-5, 7)], {"upper": sampler.sample_int(0, 1)}),
        "SpaceToDepth": ([], {"blocksize": 2}),
        "DepthToSpace": ([], {"blocksize": 2, "mode": sampler.cycle("CRD", "DCR")}),
    }
    return build_case(sampler, [x, *arguments[sampler.op][0]], **arguments[sampler.op][1])
