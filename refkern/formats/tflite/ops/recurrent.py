"""Recurrent layers on floats, with float or quantized weights. Their variables persist between runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.tflite.ops import register
from refkern.formats.tflite.recurrent_operands import (
    Indices,
    LstmIndices,
    Operands,
    build_matmul,
    concatenate_weights,
    dequantize_operand,
    get_activation,
    get_operand,
    load_state,
    store_state,
    to_time_major,
    validate_shape,
)
from refkern.ir.traits import OpCategory
from refkern_kernels import recurrent
from refkern_kernels._arrays import Array, widen
from refkern_kernels.activation import sigmoid
from refkern_kernels.recurrent import Map

FULL, BASIC = 0, 1


def _build_input_projection(
    op: OpContext, operands: Operands, w: Indices, auxiliary: Indices, asymmetric: bool, input_size: int
) -> Map:
    """The function that projects the input onto the gates. Features past `size` are an auxiliary input."""
    main = build_matmul(op, operands, w, asymmetric)
    if not auxiliary:
        return main
    return lambda x: main(x[..., :input_size]) + build_matmul(op, operands, auxiliary, asymmetric)(x[..., input_size:])


def _get_direction_options(op: OpContext, h: Array, time_major: bool, reverse: bool) -> dict[str, Any]:
    """The kernel's options for one direction, with that direction's part of the runtime's captured outputs."""
    y = op.captured_outputs[-1 if reverse else 0] if op.captured_outputs else None
    units = h.shape[-1]
    if not isinstance(y, np.ndarray) or y.ndim != 3:
        return {"reverse": reverse}
    return {"reverse": reverse, "shown": to_time_major(y[..., -units:] if reverse else y[..., :units], time_major)}


def _run_rnn(
    op: OpContext,
    operands: Operands,
    x: Array,
    first: int = 1,
    auxiliary: Indices = (),
    *,
    time_major: bool = True,
    reverse: bool = False,
    fused_activation_function: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    """Run the layer whose weights, recurrent weights, bias and variable start at operand `first`."""
    x, (units, input_size) = to_time_major(x, time_major), operands[first].shape
    validate_shape(operands, [first + 1], (units, units))
    validate_shape(operands, [first + 2], (units,))
    validate_shape(operands, auxiliary, (units, "input size"))
    w = _build_input_projection(op, operands, [first], auxiliary, asymmetric_quantize_inputs, input_size)
    r = build_matmul(op, operands, [first + 1], asymmetric_quantize_inputs)
    h = load_state(op, operands, first + 3, (x.shape[1], units))
    activation, direction_options = (
        get_activation(fused_activation_function),
        _get_direction_options(op, h, time_major, reverse),
    )
    y, h = recurrent.rnn(x, w, r, operands[first + 2], h, activation=activation, **direction_options)
    store_state(op, first + 3, h)
    return to_time_major(y, time_major)


def _run_lstm(
    op: OpContext,
    operands: Operands,
    x: Array,
    indices: LstmIndices,
    *,
    time_major: bool = True,
    reverse: bool = False,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    x, (units, input_size), asymmetric = (
        to_time_major(x, time_major),
        operands[indices.w[1]].shape,
        asymmetric_quantize_inputs,
    )
    projection, activation = operands[indices.projection], get_activation(fused_activation_function)
    variant = recurrent.LstmVariant(
        candidate=activation,
        squash=activation,
        peepholes=concatenate_weights(op, operands, indices.peepholes).reshape(3, units) if indices.peepholes else None,
        gains=concatenate_weights(op, operands, indices.gains).reshape(4, units) if indices.gains else None,
        coupled="input" if indices.is_coupled else None,
        cell_clip=cell_clip if cell_clip > 0 else None,
        projection=None if projection is None else build_matmul(op, operands, [indices.projection], asymmetric),
        projection_bias=operands[indices.projection_bias],
        projection_clip=proj_clip if proj_clip > 0 else None,
    )
    w, r = (
        _build_input_projection(op, operands, indices.w, indices.auxiliary, asymmetric, input_size),
        build_matmul(op, operands, indices.r, asymmetric),
    )
    h = load_state(op, operands, indices.h, (x.shape[1], units if projection is None else len(projection)))
    c = load_state(op, operands, indices.c, (x.shape[1], units))
    bias, direction_options = (
        concatenate_weights(op, operands, indices.biases),
        _get_direction_options(op, h, time_major, reverse),
    )
    y, h, c = recurrent.lstm(x, w, r, bias, h, c, variant=variant, **direction_options)
    store_state(op, indices.h, h)
    store_state(op, indices.c, c)
    return to_time_major(y, time_major)


def _run_bidirectional(
    run: Callable[[Array, int], Array], x: Array, auxiliary: Array | None, has_auxiliary_weights: bool, merge: bool
) -> Any:
    """An auxiliary input with weights feeds both directions. Without weights, it replaces x in the backward one."""
    sources = (
        [x, x]
        if auxiliary is None
        else [np.concatenate([x, auxiliary], axis=-1)] * 2
        if has_auxiliary_weights
        else [x, auxiliary]
    )
    ys = tuple(run(source, direction) for direction, source in enumerate(sources))
    return np.concatenate(ys, axis=-1) if merge else ys


@register("RNN", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.rnn)
def rnn(op: OpContext, *operands: Array, **options: Any) -> Array:
    """One time step of h = activation(w x + r h + bias)."""
    return _run_rnn(op, operands, operands[0][None], **options)[0]


@register(
    "UNIDIRECTIONAL_SEQUENCE_RNN", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.rnn
)
def sequence_rnn(op: OpContext, *operands: Array, time_major: bool = False, **options: Any) -> Array:
    """h = activation(w x + r h + bias) along a sequence."""
    return _run_rnn(op, operands, operands[0], time_major=time_major, **options)


@register(
    "BIDIRECTIONAL_SEQUENCE_RNN", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.rnn
)
def bidirectional_rnn(
    op: OpContext, *operands: Array, time_major: bool = False, merge_outputs: bool = False, **options: Any
) -> Any:
    """One RNN forwards and one backwards along a sequence."""
    has_auxiliary_weights = get_operand(operands, 10) is not None

    def run(x: Array, direction: int) -> Array:
        return _run_rnn(
            op,
            operands,
            x,
            1 + 4 * direction,
            [10 + direction] * has_auxiliary_weights,
            time_major=time_major,
            reverse=bool(direction),
            **options,
        )

    return _run_bidirectional(run, operands[0], get_operand(operands, 9), has_auxiliary_weights, merge_outputs)


@register("LSTM", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.lstm)
def lstm(op: OpContext, *operands: Array, kernel_type: int = FULL, **options: Any) -> Any:
    """One time step of an LSTM, optionally with coupled gates, peepholes, layer normalization or a projection."""
    if kernel_type == BASIC:
        return _run_basic_lstm(op, operands)
    return _run_lstm(op, operands, operands[0][None], LstmIndices.locate(operands, 1, 18, gains=20), **options)[0]


def _run_basic_lstm(op: OpContext, operands: Operands) -> tuple[Array, ...]:
    """One matrix multiplies [x, h], with gate order input, candidate, forget, output. Scratch tensors are outputs."""
    x, _, w, bias, _ = operands
    validate_shape(operands, [3], (len(w),))
    h, c = (load_state(op, operands, index, (*x.shape[:-1], len(w) // 4)) for index in (1, 4))
    concatenated = np.concatenate([x, h], axis=-1)
    input_gate, candidate, forget_gate, output_gate = np.split(
        gates := recurrent.linear(w, bias)(concatenated), 4, axis=-1
    )
    c = sigmoid(forget_gate) * c + sigmoid(input_gate) * np.tanh(candidate)
    h = sigmoid(output_gate) * np.tanh(c)
    store_state(op, 1, h)
    store_state(op, 4, c)
    return h, c, concatenated, gates


@register(
    "UNIDIRECTIONAL_SEQUENCE_LSTM", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.lstm
)
def sequence_lstm(
    op: OpContext, *operands: Array, time_major: bool = False, diagonal_recurrent_tensors: bool = False, **options: Any
) -> Array:
    """An LSTM along a sequence, optionally with coupled gates, peepholes, layer normalization or a projection."""
    indices = LstmIndices.locate(operands, 1, 18, gains=20)
    return _run_lstm(op, operands, operands[0], indices, time_major=time_major, **options)


@register(
    "BIDIRECTIONAL_SEQUENCE_LSTM", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.lstm
)
def bidirectional_lstm(
    op: OpContext, *operands: Array, time_major: bool = True, merge_outputs: bool = False, **options: Any
) -> Any:
    """One LSTM forwards and one backwards along a sequence."""

    def run(x: Array, direction: int) -> Array:
        indices = LstmIndices.locate(operands, 1 + 17 * direction, 35 + 2 * direction, auxiliary=40 + 4 * direction)
        return _run_lstm(op, operands, x, indices, time_major=time_major, reverse=bool(direction), **options)

    return _run_bidirectional(
        run, operands[0], get_operand(operands, 39), get_operand(operands, 41) is not None, merge_outputs
    )


@register("SVDF", kind="native", types="float32", category=OpCategory.RECURRENT, kernel=recurrent.svdf)
def svdf(
    op: OpContext,
    *operands: Array,
    rank: int,
    fused_activation_function: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
) -> Array:
    """Project the input onto features, keep their recent values, and filter those over time: a low-rank convolution."""
    x, _, filters, bias, _ = operands
    validate_shape(operands, [1], (len(filters), "input size"))
    features = build_matmul(op, operands, [1], asymmetric_quantize_inputs)(x)
    memory = load_state(op, operands, 4, (len(x), *filters.shape))
    y, memory = recurrent.svdf(features, widen(dequantize_operand(op, operands, 2)), bias, memory, rank=rank)
    store_state(op, 4, memory)
    return get_activation(fused_activation_function)(y)
