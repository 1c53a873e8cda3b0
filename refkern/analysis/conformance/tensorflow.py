"""TensorFlow cases."""

from typing import Any

from refkern.analysis.conformance.sampler import (
    Case,
    CaseSampler,
    GeneratorRegistry,
    sample_binary_operands,
    sample_unary_operand,
)
from refkern.formats.tensorflow.builder import build_op_model
from refkern_kernels._arrays import Array

GENERATORS = register = GeneratorRegistry()


def sample_image(sampler: CaseSampler) -> Array:
    return sampler.sample_values(
        sampler.sample_int(1, 2), *sampler.sample_ints(2, 10, 13), sampler.sample_channel_count()
    )


@register("Conv2D DepthwiseConv2dNative", count=6)
def build_convolution(sampler: CaseSampler) -> Case:
    x, strides = sample_image(sampler), [1, *[sampler.sample_int(1, 3)] * 2, 1]
    w = sampler.sample_weights(
        *sampler.sample_ints(2, 1, 4),
        x.shape[3],
        sampler.sample_channel_count() if sampler.op == "Conv2D" else sampler.sample_int(1, 3),
    )
    options: dict[str, Any] = {"padding": sampler.cycle("SAME", "EXPLICIT", "VALID"), "strides": strides}
    if options["padding"] == "EXPLICIT":
        options["explicit_paddings"] = [0, 0, *sampler.sample_ints(4, 0, 2), 0, 0]
    if sampler.op == "Conv2D" and sampler.index % 2:
        options |= {"strides": [1] * 4, "dilations": strides}
    return build_op_model(sampler.op, [x, w], **options)


@register("Conv2DBackpropInput")
def build_transposed_convolution(sampler: CaseSampler) -> Case:
    sizes = sampler.sample_ints(2, 7, 10)
    strides = sampler.sample_ints(2, 1, 3)
    filters = sampler.sample_channel_count()
    channels = sampler.sample_channel_count()
    x = sampler.sample_values(1, *(-(-size // stride) for size, stride in zip(sizes, strides)), channels)
    w = sampler.sample_weights(*sampler.sample_ints(2, 1, 4), filters, channels)
    return build_op_model(sampler.op, [[1, *sizes, filters], w, x], strides=[1, *strides, 1], padding="SAME")


@register("MaxPool AvgPool", count=4)
def build_pooling(sampler: CaseSampler) -> Case:
    options = {"ksize": [1, *sampler.sample_ints(2, 1, 5), 1], "strides": [1, *sampler.sample_ints(2, 1, 3), 1]}
    return build_op_model(sampler.op, [sample_image(sampler)], padding=sampler.cycle("SAME", "VALID"), **options)


@register("MatMul BatchMatMulV2", count=4)
def build_matmul(sampler: CaseSampler) -> Case:
    reduction_length = sampler.choose(sampler.sample_channel_count(), 1, 515)
    transposed = [sampler.sample_bool(), sampler.sample_bool()]
    left, right = ((), ()) if sampler.op == "MatMul" else sampler.cycle(((2,), (2,)), ((2, 1), (3,)), ((3,), ()))
    a = sampler.sample_values(*left, *(sampler.sample_channel_count(), reduction_length)[:: 1 - 2 * transposed[0]])
    b = sampler.sample_weights(*right, *(reduction_length, sampler.sample_channel_count())[:: 1 - 2 * transposed[1]])
    names = ("transpose_a", "transpose_b") if sampler.op == "MatMul" else ("adj_x", "adj_y")
    return build_op_model(sampler.op, [a, b], **dict(zip(names, transposed)))


@register("FusedBatchNormV3", count=4)
def build_batch_norm(sampler: CaseSampler) -> Case:
    x = sample_image(sampler)
    scale, bias, mean, deviation = sampler.sample_weights(4, x.shape[3])
    operands = [x, scale, bias, mean, deviation**2]
    return build_op_model(sampler.op, operands, epsilon=sampler.choose(0.001, 0.0001), is_training=False)


@register("LRN")
def build_local_response(sampler: CaseSampler) -> Case:
    x = sampler.sample_weights(*sampler.sample_shape(4), scale=3)
    operands = [x]
    return build_op_model(
        sampler.op, operands, depth_radius=sampler.sample_int(1, 3), alpha=0.3, beta=sampler.cycle(0.75, 0.5, 1.0)
    )


@register("AddV2 Sub Mul FloorDiv FloorMod", "float32 int32")
@register("RealDiv Pow Maximum Minimum SquaredDifference Atan2 Equal Less GreaterEqual")
def build_binary(sampler: CaseSampler) -> Case:
    return build_op_model(sampler.op, sample_binary_operands(sampler))


@register("Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softplus Softsign Softmax LogSoftmax Erf Erfc")
@register("Exp Expm1 Log Log1p Sqrt Rsqrt Reciprocal Sin Cos Tan Round Floor Sign Sinh Asin Atan Atanh")
def build_unary(sampler: CaseSampler) -> Case:
    options = {"alpha": sampler.cycle(0.2, 1.5, -0.25)} if sampler.op == "LeakyRelu" else {}
    return build_op_model(sampler.op, [sample_unary_operand(sampler)], **options)


@register("Sum Mean Max Min Prod")
def build_reduction(sampler: CaseSampler) -> Case:
    x = (
        1 + sampler.sample_weights(*sampler.sample_shape(4), scale=0.1)
        if sampler.op == "Prod"
        else sampler.sample_values(*sampler.sample_shape(4))
    )
    return build_op_model(sampler.op, [x, sampler.sample_axes(4)], keep_dims=sampler.sample_bool())


@register("ArgMax ArgMin Cumsum")
def build_along_axis(sampler: CaseSampler) -> Case:
    options = {"exclusive": sampler.sample_bool(), "reverse": sampler.sample_bool()} if sampler.op == "Cumsum" else {}
    operands = [sampler.sample_values(*sampler.sample_shape(3)), sampler.sample_axis(3)]
    return build_op_model(sampler.op, operands, **options)


@register("TopKV2")
def build_top_k(sampler: CaseSampler) -> Case:
    return build_op_model(sampler.op, [sampler.sample_values(3, 19), sampler.cycle(5, 1, 19)])


@register("ResizeBilinear ResizeNearestNeighbor ResizeBicubic")
def build_resize(sampler: CaseSampler) -> Case:
    options = sampler.cycle({}, {"half_pixel_centers": True}, {"align_corners": True})
    operands = [
        sampler.sample_values(1, *sampler.sample_ints(2, 1, 9), sampler.sample_channel_count()),
        sampler.sample_ints(2, 1, 20),
    ]
    return build_op_model(sampler.op, operands, **options)


@register("Pad MirrorPad")
def build_pad(sampler: CaseSampler) -> Case:
    shape = sampler.sample_shape()
    options = {"mode": sampler.cycle("REFLECT", "SYMMETRIC")} if sampler.op == "MirrorPad" else {}
    operands = [sampler.sample_values(*shape), [sampler.sample_ints(2, 0, min(n - 1, 3)) for n in shape]]
    return build_op_model(sampler.op, operands, **options)


@register("StridedSlice")
def build_strided_slice(sampler: CaseSampler) -> Case:
    masks = {"begin_mask": sampler.sample_int(0, 7), "end_mask": sampler.sample_int(0, 7)}
    return build_op_model(sampler.op, [sampler.sample_values(6, 7, 7), *sampler.sample_slices(3)], **masks)


@register("Transpose")
def build_transpose(sampler: CaseSampler) -> Case:
    operands = [sampler.sample_values(*sampler.sample_shape(4)), sampler.random.permutation(4).tolist()]
    return build_op_model(sampler.op, operands)
