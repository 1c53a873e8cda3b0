"""Quantized convolutions and dense layers as a kernel author writes them, without refkern, and mutants of them."""

import math
from dataclasses import dataclass

import numpy as np


def quantize_multiplier(multiplier):
    """multiplier = quantized * 2^(shift - 31)."""
    mantissa, shift = math.frexp(multiplier)
    return math.floor(mantissa * 2**31 + 0.5), shift


def shift_half_up(x, bit_count):
    return (x + (1 << bit_count >> 1)) >> bit_count


def round_twice(accumulator, multiplier, tie_correction=1):
    """gemmlowp's rounding doubling high multiplication, then a shift with ties away from zero."""
    quantized, shift = quantize_multiplier(multiplier)
    high = shift_half_up((accumulator << max(shift, 0)) * quantized, 31)
    return shift_half_up(high - tie_correction * (high < 0), -shift) if shift < 0 else high


def round_twice_with_ties_up(accumulator, multiplier):
    return round_twice(accumulator, multiplier, tie_correction=0)


def round_once_with_ties_up(accumulator, multiplier):
    quantized, shift = quantize_multiplier(multiplier)
    return shift_half_up(accumulator * quantized, 31 - shift)


def round_with_16_bit_multiplier(accumulator, multiplier):
    quantized, shift = quantize_multiplier(multiplier)
    return shift_half_up(accumulator * min(shift_half_up(quantized, 16), 0x7FFF), 15 - shift)


def round_half_to_even(accumulator, multiplier):
    return round(accumulator * multiplier)


def truncate_by_shift(accumulator, multiplier):
    quantized, shift = quantize_multiplier(multiplier)
    return accumulator * quantized >> (31 - shift)


def truncate_last_shift(accumulator, multiplier):
    quantized, shift = quantize_multiplier(multiplier)
    return shift_half_up(accumulator * quantized, 31) >> -shift


def truncate_by_cast(accumulator, multiplier):
    return int(accumulator * multiplier)


@dataclass
class Layer:
    """x is [N, H, W, C] and weights are [O, H, W, C / groups]. A dense layer has H = W = 1."""

    x: np.ndarray
    input_zero_point: int
    weights: np.ndarray  # Minus their zero point.
    bias: np.ndarray
    multipliers: np.ndarray
    output_zero_point: int
    activation_range: tuple
    rounding: object
    padding: tuple = ((0, 0), (0, 0))
    strides: tuple = (1, 1)
    dilations: tuple = (1, 1)

    def run(self, rounding=None, pads_with_zero=False, multiplier_index=None, clamps=True, applies_activation=True):
        """The output in x's dtype. Each argument injects one fault."""
        fill = 0 if pads_with_zero else self.input_zero_point
        x = np.pad(self.x.astype(np.int64), [(0, 0), *self.padding, (0, 0)], constant_values=fill)
        filter_count, *taps, group_size = self.weights.shape
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(taps, self.dilations)]
        windows = np.lib.stride_tricks.sliding_window_view(x - self.input_zero_point, spans, (1, 2))
        windows = windows[:, :: self.strides[0], :: self.strides[1], :, :: self.dilations[0], :: self.dilations[1]]
        multipliers = np.broadcast_to(self.multipliers, filter_count)
        y = np.empty((*windows.shape[:3], filter_count), np.int64)
        for *position, channel in np.ndindex(y.shape):
            first = channel // (filter_count * group_size // x.shape[-1]) * group_size
            products = windows[*position, first : first + group_size].transpose(1, 2, 0) * self.weights[channel]
            multiplier = float(multipliers[channel if multiplier_index is None else multiplier_index])
            y[*position, channel] = (rounding or self.rounding)(int(products.sum() + self.bias[channel]), multiplier)
        y += self.output_zero_point
        if clamps:
            y = y.clip(np.iinfo(self.x.dtype).min, np.iinfo(self.x.dtype).max)
            y = y.clip(*self.activation_range) if applies_activation else y
        return y.astype(self.x.dtype)
