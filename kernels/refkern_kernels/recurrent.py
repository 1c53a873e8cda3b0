"""Recurrent layers. Sequences are [time, batch, features], and states are [batch, units].

Weights are matrices [outputs, inputs], or functions that replace the product with one. A format that
clips the input of its activations does so inside the activation that it passes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, widen
from refkern_kernels.activation import sigmoid
from refkern_kernels.bounded import Bounded, bounded_by
from refkern_kernels.shapes import stack

Map = Callable[[Array], Array]
Linear = Array | Map
State = tuple[Array, ...]
Quantizer = Callable[[Array], tuple[Array, Array]]


def unroll(
    step: Callable[..., State],
    xs: Array,
    state: State,
    *,
    reverse: bool = False,
    lengths: Array | None = None,
    shown: Array | None = None,
) -> State:
    """Run `state = step(x, *state)` along a sequence. Returns every time step's first state, then the last states.

    With `reverse` it starts at the end, and outputs keep the positions of their inputs. Past a sequence's entry in
    `lengths`, its state is unchanged and its outputs are zero.

    An error bound can grow with every time step until it accepts anything. So to verify a runtime's captured
    outputs, passed as `shown`, each time step starts from the runtime's previous output.

    >>> unroll(lambda x, total: (total + x,), np.ones((3, 2, 1)), (np.zeros((2, 1)),), lengths=np.array([3, 1]))[1]
    array([[3.],
           [1.]])
    """
    if xs.ndim != 3 or any(part.shape[:-1] != xs.shape[1:2] for part in state):
        raise ValueError(
            f"the state has shape {state[0].shape} for an input of shape {xs.shape}, "
            "expected [batch, units] and [time, batch, features]"
        )
    if lengths is not None and (lengths.shape != xs.shape[1:2] or ((lengths < 0) | (lengths > len(xs))).any()):
        raise ValueError(f"lengths is {lengths.tolist()}, expected {xs.shape[1]} values from 0 to {len(xs)}")
    if not len(xs):
        return state[0][None][:0], *state
    check_allocation_size((len(xs), *state[0].shape))
    if isinstance(xs, Bounded):
        state = tuple(_convert_to_bounded(xs, part) for part in state)
    outputs: list[Array] = []
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        h = state[0]
        if outputs and shown is not None and shown.shape == (len(xs), *h.shape):
            h = _convert_to_bounded(xs, shown[t + 1 if reverse else t - 1])
            h = h if lengths is None else np.where((t + reverse < lengths)[:, None], h, state[0])
        next_state = step(xs[t], h, *state[1:])
        if lengths is None or (is_active := (t < lengths)[:, None]).all():
            state = next_state
            outputs.append(state[0])
        else:
            state = tuple(np.where(is_active, new, old) for new, old in zip(next_state, state))
            outputs.append(np.where(is_active, state[0], 0))
    return stack(outputs[::-1] if reverse else outputs, axis=0), *state


def linear(w: Linear, bias: Array | None = None) -> Map:
    """The function x -> x @ w.T + bias."""
    if callable(w):
        return w if bias is None else lambda x: w(x) + bias
    matrix = widen(w).T

    def apply_linear(x: Array) -> Array:
        shape = check_allocation_size((*x.shape[:-1], matrix.shape[1]))
        y = x @ matrix if x.ndim == 2 else (x.reshape(-1, x.shape[-1]) @ matrix).reshape(shape)
        return y if bias is None else y + bias

    return apply_linear


def _bound_dynamic_quantization(kernel: Callable[..., Array], x: Bounded, *, quantizer: Quantizer) -> Bounded:
    """An error in a row's extrema changes its scale, and an element near a tie may round differently by 1 LSB."""
    y, scale = kernel(x.value, quantizer=quantizer), quantizer(x.value.astype(np.float32))[1]
    rounding = 8 * x.arithmetic.unit * np.abs(x.value).max(axis=-1, keepdims=True, initial=0)
    scale_error = 2 * x.error.max(axis=-1, keepdims=True, initial=0) + rounding
    input_error = x.error + scale_error
    return Bounded(
        y, np.where(np.abs(y - x.value) + input_error >= scale / 2, scale + input_error, scale_error), x.arithmetic
    )


@bounded_by(_bound_dynamic_quantization)
def quantized_on_the_fly(x: Array, *, quantizer: Quantizer) -> Array:
    """The effective input of a hybrid layer: each row quantized by a function from `hybrid`, and dequantized again.

    >>> from refkern_kernels import hybrid
    >>> quantized_on_the_fly(np.array([-254, 1.2, 100]), quantizer=hybrid.symmetric)
    array([-254.,    2.,  100.])
    """
    centred, scale = quantizer(x.astype(np.float32))
    return widen(centred) * scale


def rnn(
    x: Array,
    w: Linear,
    r: Linear,
    bias: Array | None,
    h: Array,
    *,
    activation: Map = np.tanh,
    reverse: bool = False,
    lengths: Array | None = None,
    shown: Array | None = None,
) -> State:
    """The plain recurrent layer. Returns every h and the last one.

        h = activation(w x + r h + bias)

    >>> one = np.ones((1, 1))
    >>> rnn(np.ones((3, 1, 1)), one, 2 * one, None, 0 * one, activation=np.abs)[0].ravel()
    array([1., 3., 7.])
    """
    project_state = linear(r)

    def run_step(z: Array, h: Array) -> State:
        return (activation(z + project_state(h)),)

    return unroll(run_step, linear(w, bias)(x), (h,), reverse=reverse, lengths=lengths, shown=shown)


def gru(
    x: Array,
    w: Array,
    r: Array,
    input_bias: Array | None,
    recurrent_bias: Array | None,
    h: Array,
    *,
    reset_after: bool,
    gate: Map = sigmoid,
    activation: Map = np.tanh,
    reverse: bool = False,
    lengths: Array | None = None,
    shown: Array | None = None,
) -> State:
    """The gated recurrent unit. Returns every h and the last one.

        update, reset = gate(w x + r h + biases)
        candidate = activation(w x + r (reset * h) + biases)
        h = update * h + (1 - update) * candidate

    Weights and biases stack their rows as update, reset, candidate. With `reset_after`, which is Keras's
    default and ONNX's linear_before_reset, the candidate has reset * (r h + recurrent_bias) instead.

    >>> zeros = np.zeros((3, 1))
    >>> gru(np.ones((2, 1, 1)), zeros, zeros, None, None, np.ones((1, 1)), reset_after=True)[0].ravel()
    array([0.5 , 0.25])
    """
    units = h.shape[-1]
    _validate_gate_weights(3, units, w, r)
    project_gates, project_candidate = (
        linear(r[rows], None if recurrent_bias is None else recurrent_bias[rows])
        for rows in (slice(2 * units), slice(2 * units, None))
    )

    def run_step(z: Array, h: Array) -> State:
        gates = gate(z[:, : 2 * units] + project_gates(h))
        update, reset = gates[:, :units], gates[:, units:]
        candidate = activation(
            z[:, 2 * units :] + (reset * project_candidate(h) if reset_after else project_candidate(reset * h))
        )
        return (update * h + (1 - update) * candidate,)

    return unroll(run_step, linear(w, input_bias)(x), (h,), reverse=reverse, lengths=lengths, shown=shown)


@dataclass(frozen=True)
class LstmVariant:
    """Optional features of an LSTM. The gate order is input, forget, candidate, output."""

    gate: Map = sigmoid
    candidate: Map = np.tanh
    squash: Map = np.tanh
    peepholes: Array | None = None  # [3, units]: the input, forget and output gates also read the cell.
    gains: Array | None = None  # [4, units]: each gate is layer-normalized, then scaled, and only then biased.
    epsilon: float = 1e-8
    coupled: Literal["input", "forget"] | None = None  # This gate is 1 minus the other, and its weights are unused.
    cell_clip: float | None = None
    projection: Linear | None = None
    projection_bias: Array | None = None
    projection_clip: float | None = None


def lstm(
    x: Array,
    w: Linear,
    r: Linear,
    bias: Array | None,
    h: Array,
    c: Array,
    *,
    variant: LstmVariant | None = None,
    reverse: bool = False,
    lengths: Array | None = None,
    shown: Array | None = None,
) -> State:
    """Long short-term memory. Returns every h, the last h and the last c.

        input, forget, output = sigmoid(w x + r h + bias)
        c = forget * c + input * tanh(w x + r h + bias)
        h = output * tanh(c)

    Weights and bias stack their rows as input, forget, candidate, output, as in TFLite and Keras. ONNX has
    input, output, forget, candidate, and TensorFlow's block cell has input, candidate, forget, output.

    >>> zeros, one = np.zeros((4, 1)), np.ones((1, 1))
    >>> lstm(np.ones((2, 1, 1)), zeros, zeros, None, one, one)[2]
    array([[0.25]])
    """
    v, units = variant or LstmVariant(), c.shape[-1]
    _validate_gate_weights(4, units, w, r)
    project_state, project = linear(r), None if v.projection is None else linear(v.projection, v.projection_bias)
    rows = [slice(k * units, (k + 1) * units) for k in range(4)]

    def compute_preactivation(z: Array, k: int, c: Array) -> Array:
        z = z[:, rows[k]]
        if v.peepholes is not None and k != 2:
            z = z + v.peepholes[min(k, 2)] * c
        if v.gains is None:
            return z
        z = z - z.mean(axis=-1, keepdims=True)
        z = z / np.sqrt((z * z).mean(axis=-1, keepdims=True) + v.epsilon) * v.gains[k]
        return z if bias is None else z + bias[rows[k]]

    def run_step(z: Array, h: Array, c: Array) -> State:
        z = z + project_state(h)
        all_gates = v.gate(z) if v.peepholes is None and v.gains is None else None  # One call is faster than three.

        def compute_gate(k: int, c: Array) -> Array:
            return v.gate(compute_preactivation(z, k, c)) if all_gates is None else all_gates[:, rows[k]]

        input_gate, forget_gate = compute_gate(0, c), compute_gate(1, c)
        if v.coupled:
            input_gate, forget_gate = (
                (1 - forget_gate, forget_gate) if v.coupled == "input" else (input_gate, 1 - input_gate)
            )
        c = _clip_symmetric(forget_gate * c + input_gate * v.candidate(compute_preactivation(z, 2, c)), v.cell_clip)
        h = compute_gate(3, c) * v.squash(c)
        return _clip_symmetric(project(h), v.projection_clip) if project else h, c

    projected_inputs = linear(w, bias if v.gains is None else None)(x)
    return unroll(run_step, projected_inputs, (h, c), reverse=reverse, lengths=lengths, shown=shown)


def svdf(features: Array, w: Array, bias: Array | None, memory: Array, *, rank: int) -> State:
    """One time step of a layer whose units each filter `rank` features over time. Returns y and the new memory.

        y[b, u] = bias[u] + sum over k < rank and t of w[u * rank + k, t] * memory[b, u * rank + k, t]

    `features` [batch, filters] is first appended to `memory` [batch, filters, time], whose oldest entry is dropped.

    >>> svdf(np.array([[3.0]]), np.array([[10.0, 1.0]]), None, np.array([[[1.0, 2.0]]]), rank=1)[0]
    array([[23.]])
    """
    if rank < 1 or len(w) % rank or memory.shape[1:] != w.shape:
        raise ValueError(
            f"w has shape {w.shape} and memory {memory.shape}, "
            f"expected [units * {rank}, time] and [batch, units * {rank}, time]"
        )
    memory = np.concatenate([memory[:, :, 1:], features[:, :, None]], axis=2)
    accumulators = (memory * w).reshape(len(memory), len(w) // rank, -1).sum(-1)
    return accumulators if bias is None else accumulators + bias.reshape(accumulators.shape[1]), memory


def _convert_to_bounded(reference: Any, x: Any) -> Any:
    return Bounded(x, 0.0, reference.arithmetic) if isinstance(reference, Bounded) and not isinstance(x, Bounded) else x


def _clip_symmetric(x: Array, limit: float | None) -> Array:
    return x if limit is None else x.clip(-limit, limit)


def _validate_gate_weights(gates: int, units: int, *weights: Linear) -> None:
    for w in weights:
        if not callable(w) and (w.ndim != 2 or len(w) != gates * units):
            raise ValueError(
                f"weights have shape {w.shape}, expected {gates * units} rows ({gates} gates of {units} units)"
            )
