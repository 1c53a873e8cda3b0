"""Fully quantized recurrent layers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.kernel_selection import is_gemv
from refkern.formats.tflite.metadata import get_node_metadata
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.ops.recurrent import BASIC, FULL
from refkern.formats.tflite.profiles import get_rule
from refkern.formats.tflite.quantized import get_encoding, get_scale_and_zero_point
from refkern.formats.tflite.recurrent_operands import LstmIndices, Operands, load_state, store_state, to_time_major
from refkern.ir.graph import Tensor
from refkern.ir.traits import OpCategory
from refkern_kernels import integer_recurrent
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.integer_recurrent import (
    DOUBLE_FROM_FLOAT32,
    GATE_SCALE,
    CellArithmetic,
    clamp,
    rescaled_product,
    rescaler,
)
from refkern_kernels.integer_svdf import integer_svdf
from refkern_kernels.products import dense
from refkern_kernels.quantization import centre
from refkern_kernels.recurrent import Map
from refkern_kernels.rounding import DOUBLE_UP, SHORT, Lanes, Rounding, double_rounding_up

_VECTORIZED_ROUNDING = Lanes(16, replace(DOUBLE_FROM_FLOAT32, apply=double_rounding_up), DOUBLE_FROM_FLOAT32)


def _get_scale(op: OpContext, index: int) -> Any:
    return get_scale_and_zero_point(op.inputs[index])[0]


def _get_intermediates(op: OpContext) -> list[Tensor]:
    """The encodings inside the cell: those of the four gates before normalization, then that of its output."""
    names = get_node_metadata(op.node).intermediates
    if len(names) != 5:
        raise NotImplementedError(f"an integer LSTM with {len(names)} intermediate tensors")
    return [op.graph.get_tensor(name) for name in names]


def _quantize_clip_limit(clip: float, scale: Any, dtype: Any) -> int:
    return int(min(np.float32(clip) / scale, get_integer_range(dtype)[1])) if clip > 0 else 0


def _build_gate_projection(
    op: OpContext, operands: Operands, source: int, indices: Any, biases: Any, scales: Any, rounding: Rounding
) -> Map:
    """The function from operand `source` to its term of the four gates, each in the gate's own scale."""
    (scale, zero_point), units = get_scale_and_zero_point(op.inputs[source]), len(operands[indices[0]])
    w = np.concatenate([operands[index] for index in indices])
    bias = np.concatenate([operands[index] for index in biases]) if biases else None
    factors = scale, np.repeat([_get_scale(op, index) for index in indices], units), np.repeat(scales, units)
    project = rescaled_product(w, bias, zero_point, rounding, *factors)
    input_dtype = np.promote_types(get_encoding(op.inputs[source]).dtype, np.int8)  # Its range bounds the accumulators.
    return lambda x: project(x.astype(input_dtype, copy=False))


def _build_gate_refinement(
    op: OpContext, operands: Operands, indices: LstmIndices, arithmetic: CellArithmetic, scales: Any
) -> Callable[[Array, int, Array], Array]:
    def refine(z: Array, gate: int, c: Array) -> Array:
        if indices.peepholes and gate != 2:
            index = indices.peepholes[min(gate, 2)]
            z = clamp(
                z
                + _VECTORIZED_ROUNDING(
                    c * operands[index], _get_scale(op, index), _get_scale(op, indices.c), scales[gate]
                )
            )
        if not indices.gains:
            return z
        gain, bias = indices.gains[gate], operands[indices.biases[gate]]
        return integer_recurrent.layer_norm(
            z, operands[gain], bias, scale=_get_scale(op, gain), is_vectorized=arithmetic.is_vectorized
        )

    return refine


def _build_output_projection(
    op: OpContext, operands: Operands, indices: LstmIndices, arithmetic: CellArithmetic, proj_clip: float
) -> Map:
    """From the cell's output to h: requantize, and then project if there is a matrix for that."""
    state, w = op.inputs[indices.h], operands[indices.projection]
    scale, zero_point = get_scale_and_zero_point(_get_intermediates(op)[4] if arithmetic.hidden_apart else state)
    hidden = partial(rescaler, len(operands[indices.w[1]]), arithmetic.rounding, 2.0**-15, 2.0**-15, scale)
    if w is None:
        return hidden(zero_point=zero_point, within=state.dtype)
    # Before a projection, LiteRT subtracts the zero point where it would add it. That shifts the unsaturated range.
    to_hidden, (state_scale, state_zero_point) = (
        hidden(zero_point=-zero_point, within=np.int8),
        get_scale_and_zero_point(state),
    )
    factors = scale, _get_scale(op, indices.projection), state_scale
    rounding = _VECTORIZED_ROUNDING if arithmetic.is_vectorized else arithmetic.rounding
    weights, bias = PackedWeights(w), operands[indices.projection_bias]
    clip = _quantize_clip_limit(proj_clip, get_scale_and_zero_point(op.outputs[0])[0], np.int8)

    def emit(y: Array) -> Array:
        accumulators = dense(centre(to_hidden(y), -zero_point), weights, bias)
        h = clamp(rounding(accumulators.ravel(), *factors).reshape(accumulators.shape) + state_zero_point, np.int8)
        return h.clip(-clip, clip) if clip else h

    return emit


def _run_lstm(
    op: OpContext,
    operands: Operands,
    x: Array,
    *,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    if fused_activation_function != "TANH":
        raise NotImplementedError(f"an integer LSTM with the activation {fused_activation_function}")
    indices, arithmetic = LstmIndices.locate(operands, 1, 18, gains=20), get_rule(op, "lstm")

    def build_gate_functions(*_: Array) -> tuple[Any, ...]:
        gates = _get_intermediates(op)[:4] if indices.gains else []
        scales = [
            get_scale_and_zero_point(gates[max(k, indices.is_coupled)])[0] if gates else GATE_SCALE for k in range(4)
        ]
        rounding = SHORT if x.dtype == np.int16 else arithmetic.rounding
        project_input = _build_gate_projection(
            op, operands, 0, indices.w, () if indices.gains else indices.biases, scales, rounding
        )
        project_state = _build_gate_projection(op, operands, indices.h, indices.r, (), scales, rounding)
        return (
            project_input,
            project_state,
            _build_output_projection(op, operands, indices, arithmetic, proj_clip),
            _build_gate_refinement(op, operands, indices, arithmetic, scales),
        )

    project_input, project_state, emit, refine = op.memoize("gate_functions", build_gate_functions, *operands[1:])
    units, size = operands[indices.r[1]].shape
    h, c = (
        load_state(op, operands, indices.h, (x.shape[1], size)),
        load_state(op, operands, indices.c, (x.shape[1], units)),
    )
    cell = {
        "cell_scale": _get_scale(op, indices.c),
        "cell_clip": _quantize_clip_limit(cell_clip, _get_scale(op, indices.c), np.int16),
    }
    y, h, c = integer_recurrent.lstm(
        project_input(x),
        project_state,
        h,
        c,
        arithmetic=arithmetic,
        emit=emit,
        refine=refine,
        coupled=indices.is_coupled,
        **cell,
    )
    store_state(op, indices.h, h)
    store_state(op, indices.c, c)
    return y.astype(op.outputs[0].dtype)


@register(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    kind="quantized",
    types="qint8 qint16",
    category=OpCategory.RECURRENT,
    kernel=integer_recurrent.lstm,
    rules="lstm",
)
def sequence_lstm(op: OpContext, *operands: Array, time_major: bool = False, **options: Any) -> Array:
    """Long short-term memory along a sequence, with 8-bit weights and 16-bit gates and cell."""
    return to_time_major(_run_lstm(op, operands, to_time_major(operands[0], time_major), **options), time_major)


@register(
    "LSTM",
    kind="quantized",
    types="qint8 quint8",
    category=OpCategory.RECURRENT,
    kernel=(integer_recurrent.lstm, integer_recurrent.basic_lstm_step),
    rules="lstm",
)
def lstm(op: OpContext, *operands: Array, kernel_type: int = FULL, **options: Any) -> Any:
    """One time step of long short-term memory, with 8-bit weights and 16-bit gates and cell."""
    return (
        _run_basic_lstm(op, operands)
        if kernel_type == BASIC
        else _run_lstm(op, operands, operands[0][None], **options)[0]
    )


def _run_basic_lstm(op: OpContext, operands: Operands) -> tuple[Array, ...]:
    x, _, w, bias, _ = operands
    if x.dtype != np.uint8 or not math.isclose(get_scale_and_zero_point(op.outputs[1])[0], 2**-11, rel_tol=1e-3):
        raise NotImplementedError("a basic LSTM other than on uint8 with a cell scale of 2^-11")
    h, c = (load_state(op, operands, index, (*x.shape[:-1], len(w) // 4)) for index in (1, 4))
    concatenated, weights = np.concatenate([x, h], axis=-1), centre(w, get_scale_and_zero_point(op.inputs[2])[1])
    rounding = DOUBLE_UP if is_gemv(concatenated, w) else get_rule(op, "lstm").basic_rounding
    gates = rescaled_product(weights, bias, 128, rounding, _get_scale(op, 3), 1.0, GATE_SCALE, within=np.int16)(
        concatenated
    )
    h, c = integer_recurrent.basic_lstm_step(gates, c)
    store_state(op, 1, h + 128)
    store_state(op, 4, c)
    return (h + 128).astype(np.uint8), c.astype(np.int16), concatenated, gates.astype(np.int16)


@register("SVDF", kind="quantized", types="qint8", category=OpCategory.RECURRENT, kernel=integer_svdf)
def svdf(
    op: OpContext,
    *operands: Array,
    rank: int,
    fused_activation_function: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    """SVDF with a memory of 16 or 8 bits. Runtimes leave its RELU to the output's range, which should start at zero."""
    x, w, filters, bias, _ = operands
    if fused_activation_function not in ("NONE", "RELU"):
        raise NotImplementedError(f"an integer SVDF with the activation {fused_activation_function}")
    if op.outputs[0].dtype != np.int8:
        raise NotImplementedError(f"an integer SVDF with an output of {op.outputs[0].dtype}")
    encodings = get_encoding(op.inputs[0]), get_encoding(op.inputs[4]), get_encoding(op.outputs[0])
    build_step = partial(integer_svdf, rank=rank, encodings=encodings, scales=(_get_scale(op, 1), _get_scale(op, 2)))
    step = op.memoize("svdf_step", build_step, w, filters, bias)
    y, memory = step(x, load_state(op, operands, 4, (len(x), *filters.shape)))
    store_state(op, 4, memory)
    return y
