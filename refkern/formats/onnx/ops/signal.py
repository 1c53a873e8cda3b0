"""Fourier transforms, window functions and mel filters. A last axis of size 2 holds a complex number."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from refkern import limits
from refkern.execution.executor import NodeExecutor
from refkern.execution.op_context import OpContext
from refkern.formats.onnx.operands import require_array
from refkern.formats.onnx.ops import register
from refkern.formats.onnx.tensors import get_dtype
from refkern_kernels import fourier
from refkern_kernels._arrays import Array, is_float
from refkern_kernels.bounded import Bounded, slack, value_of


@register("DFT", since=17, kernel=fourier.dft)
def dft_17(
    op: OpContext, x: Array, length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    """The discrete Fourier transform along the axis that an attribute names, or its inverse."""
    return dft(op, x, length, np.array(axis), inverse=inverse, onesided=onesided)


@register("DFT", since=20, kernel=fourier.dft)
def dft(
    op: OpContext,
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    """The discrete Fourier transform along an axis, or its inverse. One-sided, half of the spectrum is omitted."""
    dft_axis = normalize_axis_index(-2 if axis is None else axis.item(), x.ndim)
    if dft_axis == x.ndim - 1:
        raise ValueError("the last axis holds the parts of a complex number, and cannot be transformed")
    if not (inverse and onesided):
        return _compute_spectrum(x, dft_axis, x.shape[dft_axis] if length is None else length.item(), inverse, onesided)
    n = 2 * (x.shape[dft_axis] - 1) if length is None else length.item()
    multiplicities = fourier.mirror_counts(x.shape[dft_axis], n).reshape(-1, *[1] * (x.ndim - 1 - dft_axis))
    return _compute_spectrum(x * multiplicities, dft_axis, n, inverse=True, onesided=False)[..., :1]


@register("STFT", since=17, kernel=fourier.dft)
def stft(
    op: OpContext, x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int = 1
) -> Array:
    """The Fourier transform of each windowed frame of a signal, as [batch, frames, bins, 2]."""
    n = length.item() if length is not None else x.shape[1] if window is None else len(window)
    if step.item() < 1 or (window is not None and window.shape != (n,)):
        raise ValueError(f"expected a positive frame_step (got {step.item()}) and a window of frame_length {n}")
    signal = x[..., None] if x.ndim == 2 else x  # PyTorch's exporter leaves out the last axis.
    frames = sliding_window_view(signal, n, 1)[:, :: step.item()].swapaxes(2, 3)
    return _compute_spectrum(frames if window is None else frames * window[:, None], 2, n, False, onesided)


def _compute_spectrum(x: Array, axis: int, n: int, inverse: int, onesided: int) -> Array:
    if x.shape[-1] != 1 and (onesided or x.shape[-1] != 2):
        raise ValueError(f"the last axis has size {x.shape[-1]}, expected {'1' if onesided else '1 or 2'}")
    limits.require_size((*x.shape[:axis], n, *x.shape[axis + 1 :]))
    parts = (x[..., part] for part in range(x.shape[-1]))
    y = np.stack(fourier.dft(*parts, axes=[axis], lengths=[n], inverse=bool(inverse), onesided=bool(onesided)), -1)
    # Lengths that are not a power of two may use Bluestein's algorithm, whose angles, up to pi n, get rounded.
    if isinstance(y, Bounded) and n & (n - 1) and (chirp := y.arithmetic.allowances.get("chirp")):
        return slack(y, lambda: chirp.relative * n * np.abs(value_of(y)).max((axis, -1), keepdims=True))
    return y


def _build_tolerance_tie(roundoff_units: int) -> Any:
    """For ops that compute floats of at most 1 from integers, so that no operand propagates an error bound."""

    def is_within_tolerance(op: NodeExecutor, outputs: Sequence[Array], *operands: Array, **attributes: Any) -> bool:
        expected, actual = require_array(op(operands)[0]), outputs[0]
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            return False
        spacing = 1.0 if not is_float(expected.dtype) else float(np.spacing(np.ones((), expected.dtype)))
        return bool(
            (np.abs(expected.astype(float) - actual.astype(float)) <= max(spacing, roundoff_units * 2.0**-24)).all()
        )

    return is_within_tolerance


# `accuracy` allows a cosine 16 (1 + |x|) units, and these reach x = 4 pi with a weight well below 1.
register_window = functools.partial(register, kind="exact", since=17, tie=_build_tolerance_tie(64))


@register_window("HannWindow")
def hann_window(op: OpContext, size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    """0.5 - 0.5 cos(2 pi n / N), where N is the size if periodic, and otherwise one less."""
    return _compute_cosine_window(op, [0.5, -0.5], size, periodic, output_datatype)


@register_window("HammingWindow")
def hamming_window_17(op: OpContext, size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    """25/46 - 21/46 cos(2 pi n / N), where N is the size if periodic, and otherwise one less."""
    return _compute_cosine_window(op, [25 / 46, -21 / 46], size, periodic, output_datatype)


@register_window("HammingWindow", since=29)
def hamming_window(
    op: OpContext, size: Array, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Array:
    """alpha - beta cos(2 pi n / N), where N is the size if periodic, and otherwise one less."""
    return _compute_cosine_window(op, [alpha, -beta], size, periodic, output_datatype)


@register_window("BlackmanWindow")
def blackman_window(op: OpContext, size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    """0.42 - 0.5 cos(2 pi n / N) + 0.08 cos(4 pi n / N), where N is the size if periodic, and otherwise one less."""
    return _compute_cosine_window(op, [0.42, -0.5, 0.08], size, periodic, output_datatype)


def _compute_cosine_window(
    op: OpContext, weights: Sequence[float], size: Array, periodic: int, element_type: int
) -> Array:
    limits.require_size([count := size.item()])
    angle = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    return op.cast(np.cos(np.outer(angle, range(len(weights)))) @ weights, get_dtype(element_type))


@register("MelWeightMatrix", kind="exact", since=17, tie=_build_tolerance_tie(2))
def mel_weight_matrix(
    op: OpContext, bands: Array, length: Array, rate: Array, lowest: Array, highest: Array, *, output_datatype: int = 1
) -> Array:
    """Triangular filters, evenly spaced in mel, that turn a one-sided spectrum into mel bands: [bins, bands]."""
    limits.require_size(shape := (length.item() // 2 + 1, bands.item()))
    # Mel is a multiple of log(1 + f / 700). The standard's own case stops one step short of the highest frequency.
    low, high = (np.log1p(float(hertz.item()) / 700) for hertz in (lowest, highest))
    mels = np.linspace(low, high, shape[1] + 2, endpoint=False)
    band_edges = np.floor((length.item() + 1) * 700 * np.expm1(mels) / rate.item())
    if band_edges.min() < 0 or band_edges.max() >= shape[0]:
        raise ValueError("the frequencies must lie between 0 and half the sample rate")
    bins, left, peak, right = np.arange(shape[0])[:, None], band_edges[:-2], band_edges[1:-1], band_edges[2:]
    slope = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return op.cast(np.where(bins == peak, 1, slope.clip(min=0)), get_dtype(output_datatype))
