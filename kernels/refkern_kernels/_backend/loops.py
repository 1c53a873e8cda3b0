"""The compiled loops. Each applies a branch-free formula, which the kernel's module defines on plain arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array
from refkern_kernels._backend.jit import clamp, compile_lazily, each, each_row, replace_nan
from refkern_kernels.quantization import Encoding

type Formula = Callable[..., Any]


def map_elements(formula: Formula, x: Array, *constants: Any, dtype: DTypeLike) -> Array:
    """Compute `formula(x, *constants)` as `dtype`, without intermediate arrays."""
    y = np.empty(x.shape, dtype)
    _build_unary_loop(formula)(x.ravel(), constants, y.ravel())
    return y


def map_pairs(formula: Formula, a: Array, b: Array, *constants: Any, dtype: DTypeLike) -> Array:
    """Compute `formula(a, b, *constants)` as `dtype`, without intermediate arrays. `a` and `b` broadcast."""
    if a.shape != b.shape:
        a, b = np.broadcast_arrays(a, b)
    y = np.empty(a.shape, dtype)
    _build_binary_loop(formula)(a.ravel(), b.ravel(), constants, y.ravel())
    return y


@functools.cache
def _build_unary_loop(formula: Formula) -> Callable[..., None]:
    def apply_unary(x: Array, constants: tuple[Any, ...], y: Array) -> None:
        for i in each(len(y)):
            y[i] = formula(x[i], *constants)

    return compile_lazily(apply_unary, formula)


@functools.cache
def _build_binary_loop(formula: Formula) -> Callable[..., None]:
    def apply_binary(a: Array, b: Array, constants: tuple[Any, ...], y: Array) -> None:
        for i in each(len(y)):
            y[i] = formula(a[i], b[i], *constants)

    return compile_lazily(apply_binary, formula)


@compile_lazily
def add_bias_and_clamp(accumulators: Array, bias: Array, low: float, high: float, out: Array) -> None:
    for row in each_row(accumulators.shape[0]):
        for channel in each(accumulators.shape[1]):
            out[row, channel] = clamp(accumulators[row, channel] + bias[channel], low, high)


@functools.cache
def build_requantize_loop(rescale: Formula) -> Callable[..., None]:
    """The loop of `Requantize` for one rounding rule, with a factor `q` and an exponent `e` per channel."""

    def requantize(
        accumulators: Array, bias: Array, q: Array, e: Array, zero_point: int, low: int, high: int, out: Array
    ) -> None:
        for row in each_row(accumulators.shape[0]):
            for channel in each(accumulators.shape[1]):
                rescaled = rescale(np.int64(accumulators[row, channel]) + bias[channel], q[channel], e[channel])
                out[row, channel] = clamp(rescaled + zero_point, low, high)

    return compile_lazily(requantize, rescale)


@compile_lazily
def accumulate_depthwise(pixels: Array, origins: Array, offsets: Array, w: Array, y: Array) -> None:
    """y[p, c] += sum over t of pixels[origins[p] + offsets[t], c] * w[t, c]."""
    remainder = len(offsets) % 3
    for p in each_row(len(origins)):
        for t in range(remainder):
            i = origins[p] + offsets[t]
            for c in each(w.shape[1]):
                y[p, c] += pixels[i, c] * w[t, c]
        for t in range(remainder, len(offsets), 3):  # Unrolling by three saves two loads and stores of y.
            i, j, k = origins[p] + offsets[t], origins[p] + offsets[t + 1], origins[p] + offsets[t + 2]
            for c in each(w.shape[1]):
                y[p, c] += pixels[i, c] * w[t, c] + pixels[j, c] * w[t + 1, c] + pixels[k, c] * w[t + 2, c]


@functools.cache
def build_quantize_loop(rule: Formula) -> Callable[..., None]:
    """The loop that applies a quantization `rule(x, encoding)`, maps NaN to the zero point and saturates."""

    def quantize(x: Array, scale: np.float32, zero_point: int, low: int, high: int, y: Array) -> None:
        target = Encoding(scale, zero_point, y.dtype)
        for i in each(len(x)):
            y[i] = clamp(replace_nan(rule(x[i], target), zero_point), low, high)

    return compile_lazily(quantize, rule)
