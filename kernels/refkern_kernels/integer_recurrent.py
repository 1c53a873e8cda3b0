"""Recurrent layers in integer arithmetic (Li and Alvarez, On the quantization of recurrent neural networks, 2021).

Gates enter their activations as int16 with 12 fractional bits, and leave them with 15.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refkern_kernels import fixed_point as fixed
from refkern_kernels import quantized_activation as tabulated
from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend import jit
from refkern_kernels._backend.loops import map_elements
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels.output_stage import Requantize
from refkern_kernels.products import dense
from refkern_kernels.quantization import Encoding, centre
from refkern_kernels.recurrent import Map, State, unroll
from refkern_kernels.rounding import (
    DOUBLE,
    DOUBLE_UP,
    SINGLE,
    Lanes,
    Rounding,
    double_rounding,
    double_rounding_up,
    fixed_point,
    shift_half_away,
)

GATE_SCALE = 2.0**-12
DOUBLE_FROM_FLOAT32 = Rounding(
    f"{DOUBLE}, from a float32 multiplier",
    lambda a, b, divisor: fixed_point(np.float32(a) * np.float32(b) / np.float32(divisor)),
    double_rounding,
)


@dataclass(frozen=True)
class CellArithmetic:
    """The choices in which integer LSTMs differ. Activations take int16 values and their count of integer bits."""

    description: str
    logistic: Callable[[Array, int], Array]
    tanh: Callable[[Array, int], Array]
    rounding: Rounding
    shift: Callable[[Array, int], Array]  # Divides a product of gates by a power of two.
    hidden_apart: bool  # The cell's output has an encoding of its own, even with no projection after it.
    is_vectorized: bool = False  # Normalization and projection round ties up in whole groups of 16 elements.
    basic_rounding: Rounding = DOUBLE_UP  # Of the gates of the basic cell, for a batch of more than one.

    def __str__(self) -> str:
        return self.description


def _wrap_table_activation(function: Callable[..., Array]) -> Callable[[Array, int], Array]:
    def build_encoding(bits: int) -> Encoding:
        return Encoding(np.float32(2.0 ** (bits - 15)), 0, np.dtype(np.int16))

    return lambda x, bits: function(x, build_encoding(bits), build_encoding(0))


def _shift_by_multiplier(x: Any, bits: int) -> Any:
    return double_rounding(x, 1 << 30, 1 - bits)


POLYNOMIAL = CellArithmetic(
    "an LSTM with fixed-point polynomials",
    functools.partial(fixed.logistic, width=16),
    functools.partial(fixed.tanh, width=16),
    DOUBLE_FROM_FLOAT32,
    shift_half_away,
    hidden_apart=True,
)
POLYNOMIAL_NEON = replace(
    POLYNOMIAL, description=f"{POLYNOMIAL}, vectorized for NEON", is_vectorized=True, basic_rounding=SINGLE
)
TABULATED = CellArithmetic(
    "an LSTM with interpolated tables",
    _wrap_table_activation(tabulated.logistic_of_int16),
    _wrap_table_activation(tabulated.tanh_of_int16),
    DOUBLE,
    _shift_by_multiplier,
    hidden_apart=False,
)


@functools.cache
def _build_activation_table(activation: Callable[[Array, int], Array], bits: int) -> Array:
    """An activation of every int16. Negative values index it from the end."""
    return activation(np.arange(1 << 16).astype(np.int16).astype(np.int64), bits).astype(np.int64)


def clamp(x: Array, dtype: Any = np.int16) -> Array:
    """Clamp x to the range of `dtype`, without casting it."""
    return jit.clamp(x, *get_integer_range(dtype))


def rescaled_product(
    w: Array, bias: Array | None, zero_point: int, rounding: Rounding, *scales: Any, within: Any = np.int64
) -> Map:
    """The function from quantized x to round(((x - zero_point) @ w.T + bias) * a * b / divisor), for those `scales`.

    Each scale may have one entry for each row of w. The result is clamped to the range of the type `within`.
    """
    weights, (a, b, divisor) = PackedWeights(w), scales
    stage = Requantize(np.int64, rounding, a, np.broadcast_to(b, len(w)), divisor, 0, *get_integer_range(within))
    return lambda x: dense(centre(x, zero_point), weights, bias, stage=stage)


def rescaler(units: int, rounding: Rounding, *scales: Any, zero_point: int, within: Any) -> Map:
    """The function from 32-bit rows x to round(x * a * b / divisor) + zero_point, within the range of a type."""
    (a, b, divisor), no_bias = scales, np.zeros(units, np.int64)
    stage = Requantize(np.int64, rounding, a, np.full(units, b), divisor, zero_point, *get_integer_range(within))

    def rescale(x: Array) -> Array:
        y = np.empty(x.shape, np.int64)
        stage(x.astype(np.int32), no_bias, y)
        return y

    return rescale


def layer_norm(x: Array, gain: Array, bias: Array, *, scale: float, is_vectorized: bool = False) -> Array:
    """Normalize int16 rows with 10 fractional bits, then apply a gain of this scale and a bias, giving a gate.

    >>> layer_norm(np.array([[-100, 100]]), np.array([1000, 1000]), np.zeros(2, int), scale=0.001)
    array([[-4096,  4096]])
    """

    def divide_toward_zero(a: Array, b: int) -> Array:
        return np.sign(a) * (np.abs(a) // b)

    rescale: Callable[..., Array] = Lanes(16, double_rounding_up, double_rounding) if is_vectorized else double_rounding
    n = x.shape[-1]
    mean = divide_toward_zero(1024 * x.sum(axis=-1, keepdims=True), n)
    # 2^20 // n is exact only for a power of two, so other widths get a slightly low variance.
    variance = ((x * x).sum(axis=-1, keepdims=True) * (2**20 // n) - mean * mean) >> 20
    variance = np.where(variance < 1, max(1, int(10000 * np.float32(scale))), variance)
    normalized = rescale(1024 * x - mean, *fixed.inverse_sqrt(variance))
    return clamp(rescale(shift_half_away(normalized * gain + bias, 10), *fixed_point(float(scale) / GATE_SCALE)))


def lstm(
    driven: Array,
    recur: Map,
    h: Array,
    c: Array,
    *,
    arithmetic: CellArithmetic,
    cell_scale: float,
    emit: Map,
    refine: Callable[[Array, int, Array], Array] = lambda z, gate, c: z,
    coupled: bool = False,
    cell_clip: int = 0,
) -> State:
    """`recurrent.lstm` with an int16 cell whose scale is a power of two. Returns every h, the last h and the last c.

    `driven` [time, batch, 4 * units] and `recur(h)` are the input and recurrent terms of the gates.
    `refine(z, gate, c)` adds a gate's peephole and normalization, and `emit` converts the cell's output, with 30
    fractional bits, to h. If `coupled`, the input gate is 1 minus the forget gate.

    >>> gates, zero = np.full((1, 1, 4), 32767), np.zeros((1, 1), int)
    >>> lstm(gates, lambda h: 0, zero, zero, arithmetic=POLYNOMIAL, cell_scale=2**-11, emit=lambda y: y >> 23)[1:]
    (array([[97]]), array([[2047]]))
    """
    bits, units = round(math.log2(cell_scale)) + 15, c.shape[-1]
    if abs(math.log2(cell_scale) + 15 - bits) > 1e-3 or not 0 <= bits <= 6:
        raise ValueError(f"the cell's scale must be a power of two from 2^-15 to 2^-9, got {cell_scale}")
    logistic, tanh, cell_tanh = (
        _build_activation_table(arithmetic.logistic, 3),
        _build_activation_table(arithmetic.tanh, 3),
        _build_activation_table(arithmetic.tanh, bits),
    )
    low, high = get_integer_range(np.int16)
    if 0 < cell_clip <= high:
        low, high = -cell_clip, cell_clip

    def shift(x: Array, count: int) -> Array:
        return map_elements(arithmetic.shift, x, count, dtype=np.int64)

    def run_step(z: Array, h: Array, c: Array) -> State:
        z = clamp(z + recur(h)).reshape(len(z), 4, units)
        forget_gate = logistic[refine(z[:, 1], 1, c)]
        input_gate = 32767 - forget_gate if coupled else logistic[refine(z[:, 0], 0, c)]
        candidate = tanh[refine(z[:, 2], 2, c)]
        c = jit.clamp(shift(forget_gate * c, 15) + shift(input_gate * candidate, 15 + bits), low, high)
        return emit(logistic[refine(z[:, 3], 3, c)] * cell_tanh[c]), c

    return unroll(run_step, clamp(driven), (h.astype(np.int64), c.astype(np.int64)))


def basic_lstm_step(z: Array, c: Array) -> tuple[Array, Array]:
    """The first quantized LSTM cell: h at scale 1/128, and a cell c with four integer bits.

    The gates z are [..., 4 * units] in the order input, candidate, forget, output.

    >>> basic_lstm_step(np.full(4, 32767), np.zeros(1, int))
    (array([97]), array([2047]))
    """
    logistic, tanh = _build_activation_table(POLYNOMIAL.logistic, 3), _build_activation_table(POLYNOMIAL.tanh, 3)
    input_gate, candidate, forget_gate, output_gate = np.split(z, 4, axis=-1)
    new = shift_half_away(fixed.multiply(logistic[input_gate], tanh[candidate], 16), 4)
    c = clamp(new + fixed.multiply(logistic[forget_gate], c.astype(np.int64), 16))
    return clamp(shift_half_away(fixed.multiply(logistic[output_gate], tanh[clamp(2 * c)], 16), 8), np.int8), c
