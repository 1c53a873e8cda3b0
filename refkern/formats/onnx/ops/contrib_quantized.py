"""ONNX Runtime's layers with quantized weights, most of which return floats."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import get_choice, require_broadcast
from refkern.formats.onnx.ops import register_contrib
from refkern.formats.onnx.ops.recurrent import reorder_gates, run_lstm
from refkern.formats.onnx.quantized import (
    broadcast_parameter,
    compute_dynamic_parameters,
    compute_integer_matmul,
    requantize,
    subtract_zero_point,
    to_column_parameter,
    to_row_parameter,
    to_scalar,
)
from refkern.ir.traits import OpCategory
from refkern_kernels import products, recurrent
from refkern_kernels._arrays import Array, check_broadcast_size, is_float, reshape_along, widen
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.bounded import Bounded, is_inexact, slack, value_of
from refkern_kernels.indexing import checked, gather
from refkern_kernels.packed import unpack_bits
from refkern_kernels.recurrent import Map, State


def _dequantize_accumulators(accumulators: Array, a_scale: Array, b_scale: Array) -> Array:
    check_broadcast_size(accumulators, a_scale, b_scale)
    y = accumulators * (widen(a_scale) * widen(b_scale))
    return slack(y, lambda: 2 * y)  # A runtime also rounds the accumulators, and may apply each scale separately.


def _add_input_error(y: Any, input_error: Array, multiply: Callable[[Array, np.ufunc], Array]) -> Any:
    """Widen the bound of y = a @ w for an a that a runtime may have perturbed by up to `input_error`.

    `multiply(x, function)` computes x @ function(w).
    """
    # The perturbations have independent signs, so by Hoeffding's inequality six times their L2 norm is a safe bound.
    error = np.minimum(multiply(input_error, np.abs), 6 * np.sqrt(multiply(input_error**2, np.square)))
    return Bounded(y.value, y.error + error, y.arithmetic)


@register_contrib("QGemm", kind="quantized", category=OpCategory.MATMUL, rules="requantize", kernel=products.matmul)
def quantized_gemm(
    op: OpContext,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """alpha * (A @ B + C) on quantized values, with an int32 C. Without y_scale, the result is float."""
    accumulators = compute_integer_matmul(
        op, a.T if transA else a, to_scalar(a_zero), b, b_zero, transposed=bool(transB)
    )
    require_broadcast("C", c, accumulators.shape)
    accumulators = accumulators if c is None else accumulators + c
    if y_scale is None:
        return op.cast(_dequantize_accumulators(accumulators, alpha * widen(to_scalar(a_scale)), b_scale), np.float32)
    if y_zero is None:
        raise ValueError("y_scale requires y_zero_point, which determines the output dtype")
    a_scale, b_scale, y_scale = map(value_of, (to_scalar(a_scale), to_column_parameter(b_scale), to_scalar(y_scale)))
    return requantize(op, accumulators, alpha * widen(a_scale), b_scale, y_scale, y_zero)


@register_contrib("MatMulIntegerToFloat", category=OpCategory.MATMUL, kernel=products.matmul)
def matmul_integer_to_float(
    op: OpContext,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """(a - a_zero_point) @ (b - b_zero_point) * a_scale * b_scale + bias."""
    y = _dequantize_accumulators(
        compute_integer_matmul(op, a, a_zero, b, b_zero), to_row_parameter(a_scale), to_column_parameter(b_scale)
    )
    require_broadcast("bias", bias, y.shape)
    return y if bias is None else y + bias


@register_contrib("DynamicQuantizeMatMul", kind="native", category=OpCategory.MATMUL, kernel=products.matmul)
def dynamic_quantize_matmul(
    op: OpContext, a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    """Quantize a to uint8 as DynamicQuantizeLinear does, multiply by the quantized b, dequantize and add the bias."""
    a = a if isinstance(a, Bounded) else op.cast(a, np.float32)
    scale, zero = compute_dynamic_parameters(a)
    quantized_a = np.clip(np.rint(a / scale), -np.rint(zero), 255 - np.rint(zero))
    y = _dequantize_accumulators(
        compute_integer_matmul(op, value_of(quantized_a).astype(np.int16), None, b, b_zero),
        scale,
        to_column_parameter(b_scale),
    )
    if isinstance(quantized_a, Bounded):  # Its error is 1 wherever a tie could go either way.
        w = subtract_zero_point(b, b_zero) * value_of(b_scale)
        y = _add_input_error(y, quantized_a.error * value_of(scale), lambda x, function: x @ function(w))
    require_broadcast("bias", bias, y.shape)
    return y if bias is None else y + bias


@register_contrib("DynamicQuantizeLSTM", category=OpCategory.RECURRENT, kernel=recurrent.lstm)
def dynamic_quantize_lstm(
    op: OpContext,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    **attributes: Any,
) -> State:
    """An LSTM with transposed quantized weights. It quantizes the whole input once, and h at every time step."""
    if lengths is not None and (lengths != len(x)).any():
        raise NotImplementedError("a padded sequence, whose padding would affect the quantization,")

    def build_product(q: Array, scale: Array, zero: Array) -> Map:
        return lambda a: reorder_gates(dynamic_quantize_matmul(op, a, q, scale, zero), -1)

    weights = [
        (build_product(w[d], w_scale[d], w_zero[d]), build_product(r[d], r_scale[d], r_zero[d])) for d in range(len(w))
    ]
    return run_lstm(op, x, weights, r.shape[1], bias, lengths, h, c, peepholes, **attributes)


def _pack_unless_bounded(w: Array) -> Any:
    return w if isinstance(w, Bounded) else PackedWeights(w)


# The relative error of an element of A at each accuracy_level: float16, bfloat16, or blockwise int8.
_RELATIVE_INPUT_ERROR = {2: 2.0**-10, 3: 2.0**-7, 4: 1 / 254}


def dense_at_accuracy_level(a: Array, w: Any, bias: Array | None, accuracy_level: int, block_size: int) -> Array:
    """a @ w^T + bias, whose error bound allows a runtime to round a as `accuracy_level` says."""
    y = products.dense(a, w, bias)
    if not isinstance(y, Bounded) or accuracy_level not in _RELATIVE_INPUT_ERROR:
        return y
    magnitude, columns = np.abs(value_of(a)), np.arange(a.shape[-1])
    if accuracy_level == 4:
        magnitude = np.maximum.reduceat(magnitude, columns[::block_size], axis=-1)[..., columns // block_size]
    packed = w if isinstance(w, PackedWeights) else PackedWeights(value_of(w))
    input_error = magnitude * _RELATIVE_INPUT_ERROR[accuracy_level]
    return _add_input_error(y, input_error, lambda x, function: products.dense(x, packed.map(function)))


@register_contrib("MatMulNBits", kind="native", category=OpCategory.MATMUL, kernel=(products.dense, unpack_bits))
def matmul_n_bits(
    op: OpContext,
    a: Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Array:
    """a @ W^T + bias, where W [N, K] holds packed integers with a scale and a zero point for each block along K."""
    if weight_prepacked or not packed.size:
        raise NotImplementedError("a prepacked or empty B")
    limits.require_size((N, K))

    def dequantize(packed: Array, scales: Array, zero_points: Array | None, groups: Array | None) -> Any:
        block = np.arange(K) // block_size if groups is None else checked(groups[:K], scales.size // N)
        q = unpack_bits(packed.reshape(N, -1), bits)[:, :K]
        if zero_points is None:
            q -= 2 ** (bits - 1)
        else:
            zeros = zero_points.reshape(N, -1)
            q = q - (zeros if is_float(zeros.dtype) else unpack_bits(zeros, bits)).take(block, axis=1)
        # The bound of a sum allows for one exact scale per term, so the product below needs no bound of its own.
        w = widen(scales if is_inexact(scales) else value_of(scales)).reshape(N, -1).take(block, axis=1)
        w *= q
        return _pack_unless_bounded(w)

    w = op.memoize("dequantized_weights", dequantize, packed, scales, zero_points, groups)
    return dense_at_accuracy_level(a, w, bias, accuracy_level, block_size)


# The values of bitsandbytes' 4-bit codebooks: FP4 with a sign bit, and quantiles of the normal distribution (QLoRA).
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
_CODEBOOKS = {0: np.array([*_FP4, *-_FP4], np.float32), 1: np.array(_NF4, np.float32)}


@register_contrib("MatMulBnb4", kind="native", category=OpCategory.MATMUL, kernel=(products.dense, unpack_bits))
def matmul_bnb4(
    op: OpContext,
    a: Array,
    packed: Array,
    scales: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Array:
    """a @ W^T, where W [N, K] holds FP4 or NF4 values, high nibble first, with a scale for each block."""
    limits.require_size((N, K))

    def dequantize(packed: Array, scales: Array) -> Any:
        q = unpack_bits(packed.reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]
        w = get_choice("quant_type", quant_type, _CODEBOOKS)[q] * widen(scales).ravel()[np.arange(N * K) // block_size]
        return _pack_unless_bounded(w.reshape(N, K) if transB else w.reshape(N, K).T)

    return products.dense(a, op.memoize("dequantized_weights", dequantize, packed, scales))


@register_contrib("GatherBlockQuantized", kind="native", category=OpCategory.GATHER, kernel=gather)
def gather_block_quantized(
    op: OpContext,
    table: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Gather from a quantized table that has a scale and a zero point for each block, and dequantize.

    Unlike Gather, an out-of-range index gives zeros.
    """
    if (gather_axis - quantize_axis) % table.ndim == 0 or is_float(table.dtype):
        raise NotImplementedError("a table of floats, or gathering along the quantized axis,")
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"{bits} bits")

    in_range = (indices.ravel() >= -table.shape[gather_axis]) & (indices.ravel() < table.shape[gather_axis])

    def gather_rows(x: Array) -> Array:
        return gather(x, np.where(in_range, indices.ravel(), 0), axis=gather_axis, from_end=True)

    q, scales = gather_rows(table), gather_rows(scales)
    zero = (
        np.full(scales.shape, 2 ** (bits - 1) if table.dtype == np.uint8 else 0)
        if zero_points is None
        else gather_rows(zero_points)
    )
    if table.dtype == np.uint8:
        q = unpack_bits(q, bits)
        zero = zero if zero_points is None else unpack_bits(zero, bits)[..., : scales.shape[-1]]
    zero, scales = (broadcast_parameter(x, q.shape, quantize_axis, block_size) for x in (zero, scales))
    y, axis = subtract_zero_point(q, zero) * widen(scales), gather_axis % table.ndim
    y = np.where(reshape_along(in_range, axis, y.ndim), y, 0.0)
    return y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
