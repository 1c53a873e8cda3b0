"""The output stage of a convolution or matrix product: add the bias, round, clamp, store.

A kernel passes its accumulators tile by tile, while they are still in the cache.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array, is_float
from refkern_kernels._backend.jit import clamp
from refkern_kernels._backend.loops import add_bias_and_clamp, build_requantize_loop
from refkern_kernels._backend.packing import Weights
from refkern_kernels._backend.tiling import per_element
from refkern_kernels._overflow import check_register, is_monitoring
from refkern_kernels.rounding import Lanes, Rounding, magnifies

_clip_in_tiles = per_element(np.clip)


class OutputStage(Protocol):
    @property
    def dtype(self) -> DTypeLike: ...

    def __call__(self, accumulators: Array, bias: Array, out: Array) -> None:
        """Fill `out` [rows, channels] from `accumulators` of that shape and a `bias` per channel."""


@dataclass(frozen=True)
class Store:
    """Round each accumulator plus its bias once to `dtype`, within [low, high]. NaN propagates."""

    dtype: DTypeLike = np.float64
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, accumulators: Array, bias: Array, out: Array) -> None:
        if bias.dtype.kind == "i":
            out[...] = totals = self.limit(accumulators.astype(np.int64) + bias)
            if out.dtype == np.int32:
                check_register("accumulator", totals, np.int32, np.asarray, is_emulated=True)
        else:
            _validate_shapes(accumulators, bias, out)
            add_bias_and_clamp(accumulators, bias, float(self.low), float(self.high), out)

    def limit(self, x: Any) -> Any:
        return x if (self.low, self.high) == (-math.inf, math.inf) else _clip_in_tiles(x, self.low, self.high)


def get_accumulator_dtype(x: Array, w: Weights) -> type[np.number]:
    """float64 if `x` or `w` is floating point, and otherwise int64."""
    return np.float64 if is_float(w.dtype) or is_float(x.dtype) else np.int64


def resolve_output_stage(
    x: Array, w: Weights, bias: Array | None, stage: OutputStage | None
) -> tuple[Array, OutputStage]:
    """The bias in the accumulator dtype, and the stage. The defaults, zeros and `Store`, keep the accumulators."""
    dtype, channel_count = get_accumulator_dtype(x, w), w.shape[0]
    if bias is not None and bias.size != channel_count:
        raise ValueError(f"bias has {bias.size} elements, expected {channel_count} (one per output channel)")
    bias = np.zeros(channel_count, dtype) if bias is None else bias.astype(dtype, copy=False).ravel()
    return bias, stage or Store(dtype)


def _validate_shapes(accumulators: Array, bias: Array, out: Array) -> None:
    """Compiled loops do not check their indices."""
    if out.shape != accumulators.shape or bias.shape != accumulators.shape[1:]:
        raise ValueError(
            f"out has shape {out.shape} and bias {bias.shape}, expected {accumulators.shape} and [channels]"
        )


@dataclass(frozen=True)
class Requantize:
    """Convert integer accumulators to quantized output values.

        y = clamp(round((accumulator + bias) * input_scale * weight_scale / output_scale) + zero_point, low, high)

    The accumulator has the scale input_scale * weight_scale, and the bias is stored with that same scale. Dividing
    by output_scale converts to the output's scale. A fused ReLU is only a narrower [low, high].

    `weight_scale` has one entry per channel, and `rounding` says how to multiply and round. Here channel 0 is
    (30 + 10) * 0.25 + 3, and channel 1 saturates:

    >>> from refkern_kernels.rounding import DOUBLE
    >>> out = np.empty((1, 2), np.int8)
    >>> stage = Requantize(np.int8, DOUBLE, 0.5, np.array([0.5, 2.0]), 1.0, zero_point=3, low=-128, high=127)
    >>> stage(np.array([[30, 300]]), np.array([10, 0]), out)
    >>> out
    array([[ 13, 127]], dtype=int8)
    """

    dtype: DTypeLike
    rounding: Rounding
    input_scale: Any
    weight_scale: Array
    output_scale: Any
    zero_point: int
    low: int
    high: int
    accumulator_dtype: DTypeLike = np.int32  # The runtime's, for overflow monitoring only.

    @functools.cached_property
    def multiplier(self) -> tuple[Array, Array]:
        factor, exponent = self.rounding.derive(self.input_scale, self.weight_scale, self.output_scale)
        return np.array(factor), np.full(factor.shape, exponent)

    @functools.cached_property
    def _has_multiplier_above_one(self) -> bool:
        return self.rounding.bits > 0 and magnifies(self.input_scale, self.weight_scale, self.output_scale)

    def __call__(self, accumulators: Array, bias: Array, out: Array) -> None:
        factor, exponent = self.multiplier
        if factor.shape != bias.shape:
            raise ValueError(f"weight_scale has {factor.size} elements, expected {bias.size} (one per output channel)")
        _validate_shapes(accumulators, bias, out)
        if is_monitoring() and self.accumulator_dtype == np.int32:
            self._check_accumulators(accumulators, bias)
        if self._may_overflow(accumulators):
            out[...] = self._requantize(accumulators.astype(np.int64) + bias)
        else:  # The same formula, without the rule's overflow handling.
            requantize = build_requantize_loop(self.rounding.apply)
            requantize(accumulators, bias, factor, exponent, self.zero_point, self.low, self.high, out)

    def _may_overflow(self, accumulators: Array) -> bool:
        is_wide = self.rounding.bits > 16 and accumulators.itemsize > 4  # float32 accumulators are below 2^24.
        return self._has_multiplier_above_one or (is_wide and np.abs(accumulators).max(initial=0) >= 2**31)

    def _requantize(self, totals: Array) -> Array:
        rescaled = self.rounding(totals, self.input_scale, self.weight_scale, self.output_scale)
        return clamp(rescaled + self.zero_point, self.low, self.high)

    def _check_accumulators(self, accumulators: Array, bias: Array) -> None:
        max_accumulator = (
            2**24
            if accumulators.dtype == np.float32
            else max(accumulators.max(initial=0), -float(accumulators.min(initial=0)))
        )
        if max_accumulator + np.abs(bias).max(initial=0) >= 2**31:
            check_register("accumulator", accumulators.astype(np.int64) + bias, np.int32, self._requantize)
        if (
            self._has_multiplier_above_one and self.rounding.bits > 16
        ):  # A multiplier above 1 starts with a left shift in int32.
            shift = self.multiplier[1].clip(0, 31)
            shifted = (accumulators.astype(np.int64) + bias).astype(np.int32).astype(np.int64) << shift
            check_register("shifted accumulator", shifted, np.int32, lambda x: self._requantize(x >> shift))


@dataclass(frozen=True)
class SplitChannels:
    """One stage for the channels below `split`, and another for the rest."""

    dtype: DTypeLike
    split: int
    first: OutputStage
    rest: OutputStage

    def __call__(self, accumulators: Array, bias: Array, out: Array) -> None:
        for stage, channels in (self.first, slice(self.split)), (self.rest, slice(self.split, None)):
            stage(accumulators[:, channels], bias[channels], out[:, channels])


def requantizer(dtype: DTypeLike, rounding: Rounding | Lanes, *scales_and_limits: Any) -> OutputStage:
    """`Requantize`, also for a rule that depends on the channel's SIMD lane."""
    if isinstance(rounding, Rounding):
        return Requantize(dtype, rounding, *scales_and_limits)
    stage = Requantize(dtype, rounding.vector, *scales_and_limits)
    split = rounding.split(len(stage.weight_scale))
    first = replace(stage, weight_scale=stage.weight_scale[:split])
    rest = replace(stage, weight_scale=stage.weight_scale[split:], rounding=rounding.tail)
    return SplitChannels(dtype, split, first, rest) if len(rest.weight_scale) else stage
