"""The float equivalents of ONNX's quantized ops, whose scales and zero points are operands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refkern.execution.context import ExecutionContext
from refkern.execution.executor import NodeExecutor
from refkern.execution.float_equivalent import FloatEquivalent
from refkern.ir.graph import Value
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array, is_float, to_channels_first, to_channels_last
from refkern_kernels.packed import unpack_bits

type Operands = Sequence[Any]  # Arrays, and None where the schema lets an operand be omitted.
type Builder = Callable[[NodeExecutor, Operands, Operands], FloatEquivalent]

_BUILDERS: dict[str, Builder] = {}
_FLOAT_OPSET = 13
_MAX_OPERAND_COUNT = 12
_ONE = np.ones((), np.float32)
_BNB4_LSB = 1 / 3  # The widest gap between neighbours in the FP4 and NF4 codebooks, which span -1 to 1.


def get_float_equivalent(executor: NodeExecutor, operands: Operands, results: Operands) -> FloatEquivalent | None:
    if (build := _BUILDERS.get(executor.node.op)) is None or executor.adapter.kind == "control":
        return None
    equivalent = build(executor, _pad(operands), results)
    return replace(equivalent, compute=lambda reals: equivalent.compute(_pad(reals)))


def _pad(operands: Operands) -> Operands:
    """Omitted trailing operands as None."""
    return [*operands, *[None] * (_MAX_OPERAND_COUNT - len(operands))]


def _register(*ops: str) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        _BUILDERS.update(dict.fromkeys(ops, build))
        return build

    return register


def _build_quantization(scale: Array, zero_point: Array | None, axis: int = 0, block_size: int = 0) -> Quantization:
    zeros = np.zeros(1, np.float32) if zero_point is None else zero_point.astype(np.float32).ravel()
    return Quantization(scale.astype(np.float32).ravel(), zeros, axis, block_size)


def _run_float_op(executor: NodeExecutor, op: str, operands: Operands, domain: str = "", **attributes: Any) -> Operands:
    version = 1 if domain else _FLOAT_OPSET
    node = replace(executor.node, op=op, domain=domain, version=version, inputs=("",) * len(operands))
    context = ExecutionContext(executor.context.format, executor.profile, "float64")
    return NodeExecutor(replace(node, attributes=attributes), executor.graph, context)(operands)


def _run_spatial_op(executor: NodeExecutor, op: str, x: Array, *operands: Value) -> Operands:
    attributes = dict(executor.node.attributes)
    if not attributes.pop("channels_last", 0):
        return _run_float_op(executor, op, [x, *operands], **attributes)
    return [to_channels_last(_run_float_op(executor, op, [to_channels_first(x), *operands], **attributes)[0])]


def _multiply(executor: NodeExecutor, a: Array, b: Array, bias: Array | None = None) -> Operands:
    (product,) = _run_float_op(executor, "MatMul", [a, b])
    return [product if bias is None else product + bias]


def _read_axis_quantization(executor: NodeExecutor, operands: Operands, quantized: Array) -> dict[int, Quantization]:
    attributes = executor.node.attributes
    axis = attributes.get("axis", 1) % max(quantized.ndim, 1)
    return {0: _build_quantization(operands[1], operands[2], axis, attributes.get("block_size", 0))}


@_register("QuantizeLinear")
def _build_quantize(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    return FloatEquivalent(lambda reals: reals[:1], outputs=_read_axis_quantization(executor, x, results[0]))


@_register("DequantizeLinear")
def _build_dequantize(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    return FloatEquivalent(lambda reals: reals[:1], _read_axis_quantization(executor, x, x[0]))


@_register("DynamicQuantizeLinear")
def _build_dynamic_quantize(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    _, scale, zero_point = results
    outputs = {0: _build_quantization(scale, zero_point)}
    return FloatEquivalent(lambda reals: [reals[0], scale, zero_point], outputs=outputs)


@_register("QLinearAdd", "QLinearMul", "QLinearMatMul")
def _build_binary(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    op = executor.node.op.removeprefix("QLinear")
    inputs = {
        0: _build_quantization(x[1], x[2], max(x[0].ndim - 2, 0)),
        3: _build_quantization(x[4], x[5], max(x[3].ndim - 1, 0)),
    }
    outputs = {0: _build_quantization(x[6], x[7])}
    return FloatEquivalent(lambda reals: _run_float_op(executor, op, [reals[0], reals[3]]), inputs, outputs)


@_register("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool")
def _build_unary(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    op = executor.node.op.removeprefix("QLinear")
    inputs, outputs = {0: _build_quantization(x[1], x[2])}, {0: _build_quantization(x[3], x[4])}
    return FloatEquivalent(lambda reals: _run_spatial_op(executor, op, reals[0]), inputs, outputs)


@_register("QLinearSoftmax")
def _build_softmax(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    axis, flattens = executor.node.attributes.get("axis", -1), executor.node.attributes["opset"] < 13

    def compute(reals: Operands) -> Operands:
        rows = reals[0].reshape(*reals[0].shape[:axis], -1) if flattens else reals[0]
        return [_run_float_op(executor, "Softmax", [rows], axis=-1 if flattens else axis)[0].reshape(reals[0].shape)]

    return FloatEquivalent(compute, {0: _build_quantization(x[1], x[2])}, {0: _build_quantization(x[3], x[4])})


@_register("QLinearConcat")
def _build_concat(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {i: _build_quantization(x[i + 1], x[i + 2]) for i in range(2, len(executor.inputs), 3)}

    def compute(reals: Operands) -> Operands:
        return [np.concatenate([reals[position] for position in inputs], executor.node.attributes["axis"])]

    return FloatEquivalent(compute, inputs, {0: _build_quantization(x[0], x[1])})


@_register("QLinearWhere")
def _build_where(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {1: _build_quantization(x[2], x[3]), 4: _build_quantization(x[5], x[6])}
    outputs = {0: _build_quantization(x[7], x[8])}
    return FloatEquivalent(lambda reals: [np.where(reals[0], reals[1], reals[4])], inputs, outputs)


@_register("QLinearConv")
def _build_conv(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {
        0: _build_quantization(x[1], x[2]),
        3: _build_quantization(x[4], x[5]),
        8: _build_quantization(x[1] * x[4], None),
    }
    outputs = {0: _build_quantization(x[6], x[7])}
    return FloatEquivalent(
        lambda reals: _run_spatial_op(executor, "Conv", reals[0], reals[3], reals[8]), inputs, outputs
    )


@_register("QGemm")
def _build_gemm(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    attributes = executor.node.attributes | {"beta": executor.node.attributes.get("alpha", 1.0)}
    inputs = {
        0: _build_quantization(x[1], x[2]),
        3: _build_quantization(x[4], x[5], 0 if attributes.get("transB") else 1),
        6: _build_quantization(x[1] * x[4], None, max(np.ndim(x[6]) - 1, 0)),
    }
    outputs = {} if x[7] is None else {0: _build_quantization(x[7], x[8])}

    def compute(reals: Operands) -> Operands:
        return _run_float_op(executor, "Gemm", [reals[0], reals[3], reals[6]], **attributes)

    return FloatEquivalent(compute, inputs, outputs)


@_register("MatMulInteger")
def _build_integer_matmul(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {
        0: _build_quantization(_ONE, x[2], max(x[0].ndim - 2, 0)),
        1: _build_quantization(_ONE, x[3], x[1].ndim - 1),
    }
    return FloatEquivalent(lambda reals: _multiply(executor, *reals[:2]), inputs, {0: _build_quantization(_ONE, None)})


@_register("ConvInteger")
def _build_integer_conv(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {0: _build_quantization(_ONE, x[2]), 1: _build_quantization(_ONE, x[3])}
    outputs = {0: _build_quantization(_ONE, None)}
    return FloatEquivalent(lambda reals: _run_spatial_op(executor, "Conv", *reals[:2]), inputs, outputs)


@_register("MatMulIntegerToFloat")
def _build_matmul_to_float(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {
        0: _build_quantization(x[2], x[4], max(x[0].ndim - 2, 0)),
        1: _build_quantization(x[3], x[5], x[1].ndim - 1),
    }
    return FloatEquivalent(lambda reals: _multiply(executor, reals[0], reals[1], reals[6]), inputs)


@_register("DynamicQuantizeMatMul")
def _build_dynamic_matmul(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    inputs = {1: _build_quantization(x[2], x[3], x[1].ndim - 1)}
    return FloatEquivalent(lambda reals: _multiply(executor, reals[0], reals[1], reals[4]), inputs)


@_register("QAttention")
def _build_attention(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    def compute(reals: Operands) -> Operands:
        operands = [*reals[:3], reals[5], reals[8]]
        return _run_float_op(executor, "Attention", operands, executor.node.domain, **executor.node.attributes)

    return FloatEquivalent(compute, {0: _build_quantization(x[3], x[6]), 1: _build_quantization(x[4], x[7], 1)})


@_register("DynamicQuantizeLSTM")
def _build_lstm(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    def decode(weights: Array, scale: Array, zero_point: Array) -> tuple[Array, Array]:
        """The weights are [directions, inputs, 4 * units], the transpose of those that LSTM takes."""
        scale, zero_point = (p.reshape(len(weights), -1, 1).astype(np.float32) for p in (scale, zero_point))
        return (weights.swapaxes(1, 2) - zero_point) * scale, np.abs(scale)

    decoders = {1: functools.partial(decode, x[1], x[8], x[9]), 2: functools.partial(decode, x[2], x[10], x[11])}
    return FloatEquivalent(
        lambda reals: _run_float_op(executor, "LSTM", reals[:8], **executor.node.attributes), packed_inputs=decoders
    )


def _decode_blocks(quantized: Array, scales: Array, zeros: Array | int, block_size: int) -> tuple[Array, Array]:
    """Real values and LSBs of [..., length], as [..., blocks, block_size] where `length` is whole blocks."""
    scales, zeros = scales.astype(np.float32), np.broadcast_to(zeros, scales.shape).astype(np.float32)
    if quantized.shape[-1] % block_size:
        block = np.arange(quantized.shape[-1]) // block_size
        scales, zeros = scales[..., block], zeros[..., block]
    else:
        quantized, scales, zeros = quantized.reshape(*scales.shape, block_size), scales[..., None], zeros[..., None]
    real = quantized.astype(np.float32)
    real -= zeros
    real *= scales
    return real, np.abs(scales)


@_register("MatMulNBits")
def _build_n_bit_matmul(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    attributes = executor.node.attributes
    rows, length, bits = attributes["N"], attributes["K"], attributes.get("bits", 4)

    def decode() -> tuple[Array, Array]:
        scales, zeros, groups = x[2].reshape(rows, -1), x[3], x[4]
        if zeros is None:
            zeros = np.full(scales.shape, 2 ** (bits - 1))
        zeros = zeros.reshape(rows, -1)
        zeros = unpack_bits(zeros, bits)[:, : scales.shape[1]] if zeros.dtype == np.uint8 else zeros
        quantized = unpack_bits(x[1].reshape(rows, -1), bits)[:, :length]
        if groups is not None:
            return _decode_blocks(quantized, scales[:, groups[:length]], zeros[:, groups[:length]], 1)
        return _decode_blocks(quantized, scales, zeros, attributes["block_size"])

    def compute(reals: Operands) -> Operands:
        return _multiply(executor, reals[0], reals[1].reshape(rows, length).T, reals[5])

    return FloatEquivalent(compute, packed_inputs={1: decode})


@_register("MatMulBnb4")
def _build_bnb4_matmul(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    attributes = executor.node.attributes
    rows, length, is_transposed = attributes["N"], attributes["K"], attributes.get("transB", 1)

    def decode() -> tuple[Array, Array]:
        identity = np.eye(length if is_transposed else rows, dtype=np.float32)
        (matrix,) = _run_float_op(
            executor, executor.node.op, [identity, x[1], x[2].astype(np.float32)], executor.node.domain, **attributes
        )
        scales = x[2].astype(np.float32).ravel()[np.arange(rows * length) // attributes["block_size"]]
        scales = np.abs(scales).reshape(rows, length) * _BNB4_LSB
        return matrix.astype(np.float32), scales.T if is_transposed else scales

    return FloatEquivalent(lambda reals: _multiply(executor, *reals[:2]), packed_inputs={1: decode})


@_register("GatherBlockQuantized")
def _build_block_gather(executor: NodeExecutor, x: Operands, results: Operands) -> FloatEquivalent:
    attributes = executor.node.attributes
    table, bits, block_size = x[0], attributes.get("bits", 4), attributes.get("block_size", 128)
    axis = attributes.get("quantize_axis", 1) % table.ndim
    is_packed = table.dtype == np.uint8
    shape = (*table.shape[:-1], table.shape[-1] * (8 // bits if is_packed else 1))

    def decode() -> tuple[Array, Array]:
        quantized, scales, zeros = unpack_bits(table, bits) if is_packed else table, x[2], x[3]
        if zeros is None:
            zeros = np.full(scales.shape, 2 ** (bits - 1) if is_packed else 0)
        elif is_packed and not is_float(zeros.dtype):
            zeros = unpack_bits(zeros, bits)[..., : scales.shape[-1]]
        quantized, scales, zeros = (np.moveaxis(p, axis, -1) for p in (quantized, scales, zeros))
        return _decode_blocks(quantized, scales, zeros, block_size)

    def compute(reals: Operands) -> Operands:
        rows = np.moveaxis(reals[0].reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]), -1, axis)
        gather_axis = attributes.get("gather_axis", 0) % table.ndim
        return [rows[(slice(None),) * gather_axis + (reals[1],)]]

    return FloatEquivalent(compute, packed_inputs={0: decode})
