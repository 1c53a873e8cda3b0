"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refkern.execution.op_context import OpContext
from refkern.formats.onnx.named_activations import build_activation
from refkern.formats.onnx.ops import register
from refkern.ir.traits import OpCategory
from refkern_kernels import recurrent, shapes
from refkern_kernels._arrays import Array, widen
from refkern_kernels.recurrent import Linear, Map, State

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _run_directions(
    op: OpContext,
    run: Callable[..., State],
    x: Array,
    lengths: Array | None,
    initial: Sequence[Array | None],
    sizes: tuple[int, int],
    default_activations: Sequence[str],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> State:
    """What the three ops share: `run(direction, functions, x, *states, **options)` once per direction."""
    if direction not in _REVERSED:
        raise NotImplementedError(f"direction {direction}")
    (direction_count, unit_count), activation_count = sizes, len(default_activations)
    names = activations or [*default_activations] * direction_count
    if (
        direction_count != len(_REVERSED[direction])
        or hidden_size not in (None, unit_count)
        or len(names) < activation_count * direction_count
    ):
        raise ValueError(
            f"direction, hidden_size or activations do not match R, of {direction_count} x {unit_count} units"
        )
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [build_activation(name, alphas, betas) for name in names]
    # The first two activations apply to the gates. An LSTM's third applies to the cell state, which is not clipped.
    functions = [
        f if clip is None or i % activation_count == 2 else _build_clipped(f, clip) for i, f in enumerate(functions)
    ]
    x = x.swapaxes(0, 1) if layout else x
    shape = (direction_count, x.shape[1], unit_count)
    states = [np.zeros(shape) if s is None else widen(s.swapaxes(0, 1) if layout else s) for s in initial]
    captured: list[Array | None] = [None] * direction_count
    if op.captured_outputs and isinstance(captured_y := op.captured_outputs[0], np.ndarray) and captured_y.ndim == 4:
        captured = list(captured_y.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3)))
    results = [
        run(
            d,
            functions[d * activation_count :],
            x,
            *(s[d] for s in states),
            reverse=reverse,
            lengths=lengths,
            shown=captured[d],
        )
        for d, reverse in enumerate(_REVERSED[direction])
    ]
    y, *final_states = (shapes.stack(parts, axis=-3) for parts in zip(*results))
    if lengths is not None:  # An empty sequence has no last step, and gives zeros as its padding does.
        final_states = [np.where(lengths[:, None] > 0, state, 0.0) for state in final_states]
    return (
        (y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in final_states)) if layout else (y, *final_states)
    )


def _build_clipped(function: Map, limit: float) -> Map:
    return lambda x: function(x.clip(-limit, limit))


def _split_bias(bias: Array | None, direction: int) -> Any:
    """The input's and the state's biases."""
    return (None, None) if bias is None else bias[direction].reshape(2, bias.shape[1] // 2)


def _sum_biases(bias: Array | None, direction: int) -> Any:
    return None if bias is None else np.add(*_split_bias(widen(bias), direction))


@register("RNN", category=OpCategory.RECURRENT, kernel=recurrent.rnn)
def rnn(
    op: OpContext,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **attributes: Any,
) -> State:
    """h = tanh(W x + R h + biases) along a sequence; returns every h and the last."""

    def run(d: int, functions: Sequence[Map], x: Array, h: Array, **options: Any) -> State:
        return recurrent.rnn(x, w[d], r[d], _sum_biases(bias, d), h, activation=functions[0], **options)

    return _run_directions(op, run, x, lengths, [h], (len(r), r.shape[2]), ["Tanh"], **attributes)


@register("GRU", category=OpCategory.RECURRENT, kernel=recurrent.gru)
def gru(
    op: OpContext,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> State:
    """A gated recurrent unit, with weights for update, reset and candidate; returns every h and the last."""

    def run(d: int, functions: Sequence[Map], x: Array, h: Array, **options: Any) -> State:
        options |= {"gate": functions[0], "activation": functions[1], "reset_after": bool(linear_before_reset)}
        input_bias, state_bias = _split_bias(bias, d)
        return recurrent.gru(x, w[d], r[d], input_bias, state_bias, h, **options)

    return _run_directions(op, run, x, lengths, [h], (len(r), r.shape[2]), ["Sigmoid", "Tanh"], **attributes)


def reorder_gates(gates: Array, axis: int = 0) -> Array:
    """From ONNX's input, output, forget, candidate to input, forget, candidate, output."""
    input_gate, output_gate, forget_gate, candidate = np.split(gates, 4, axis)
    return np.concatenate([input_gate, forget_gate, candidate, output_gate], axis)


def run_lstm(
    op: OpContext,
    x: Array,
    weights: Sequence[tuple[Linear, Linear]],
    units: int,
    bias: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> State:
    """An LSTM whose `weights` (w, r) for each direction are already in the kernel's order."""
    gate_biases = op.memoize(
        "gate_biases",
        lambda b: [b if b is None else reorder_gates(_sum_biases(b, d)) for d in range(len(weights))],
        bias,
    )

    def run(d: int, functions: Sequence[Map], x: Array, h: Array, c: Array, **options: Any) -> State:
        peephole_weights = None if peepholes is None else peepholes[d].reshape(3, units)[[0, 2, 1]]
        gate, candidate, cell_activation = functions[:3]
        variant = recurrent.LstmVariant(
            gate, candidate, cell_activation, peephole_weights, coupled="forget" if input_forget else None
        )
        return recurrent.lstm(x, *weights[d], gate_biases[d], h, c, variant=variant, **options)

    return _run_directions(
        op, run, x, lengths, [h, c], (len(weights), units), ["Sigmoid", "Tanh", "Tanh"], **attributes
    )


@register("LSTM", kind="native", category=OpCategory.RECURRENT, kernel=recurrent.lstm)
def lstm(
    op: OpContext,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    **attributes: Any,
) -> State:
    """Long short-term memory, with weights for input, output, forget and cell; returns every h, the last h and c."""
    weights = op.memoize(
        "gate_weights", lambda *pair: list(zip(*(widen(reorder_gates(m, 1)) for m in pair), strict=True)), w, r
    )
    return run_lstm(op, x, weights, r.shape[2], bias, lengths, h, c, peepholes, **attributes)
