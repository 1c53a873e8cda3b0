"""Fourier transforms, and the complex numbers that they give."""

import numpy as np

from refkern import limits
from refkern.execution.op_context import OpContext
from refkern.formats.tensorflow.ops import register
from refkern_kernels._arrays import Array, widen
from refkern_kernels.fourier import dft, mirror_counts, real_dft


@register("FFT", "FFT2D", "IFFT", "IFFT2D", kernel=dft)
def fft(op: OpContext, x: Array) -> Array:
    """The Fourier transform over the last axis or the last two, or for IFFT its inverse."""
    axes = range(-2 if op.node.op.endswith("2D") else -1, 0)
    real, imaginary = dft(x.real, x.imag, axes=axes, lengths=x.shape[axes[0] :], inverse=op.node.op[0] == "I")
    return real + 1j * imaginary


@register("RFFT", "RFFT2D", kernel=real_dft)
def real_fft(op: OpContext, x: Array, fft_length: Array) -> Array:
    """The Fourier transform over the last axes, cropped or padded to fft_length, without its mirrored half."""
    if fft_length.shape != (count := 2 if op.node.op == "RFFT2D" else 1,):
        raise ValueError(f"fft_length has shape {list(fft_length.shape)}, expected [{count}]")
    return real_dft(x, fft_length.tolist())


@register("IRFFT", kernel=dft)
def inverse_real_fft(op: OpContext, x: Array, fft_length: Array) -> Array:
    """The real signal of this length whose spectrum along the last axis begins with x."""
    limits.require_size([*x.shape[:-1], length := fft_length.item()])
    half = x[..., : length // 2 + 1]
    multiplicities = mirror_counts(half.shape[-1], length)
    return dft(half.real * multiplicities, half.imag * multiplicities, axes=[-1], lengths=[length], inverse=True)[0]


@register("Complex", kind="exact")
def complex_number(op: OpContext, real: Array, imaginary: Array) -> Array:
    """real + i * imaginary."""
    y = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    y.real, y.imag = real, imaginary
    return y


@register("Conj", kind="exact", kernel=np.conj)
def conjugate(op: OpContext, x: Array) -> Array:
    """x with the sign of its imaginary part flipped."""
    return np.conj(x)


@register("Real", "Imag", kind="exact")
def complex_part(op: OpContext, x: Array) -> Array:
    """The real part of a complex number, or for Imag the imaginary part."""
    return x.real if op.node.op == "Real" else x.imag


@register("ComplexAbs", kernel=np.hypot)
def magnitude(op: OpContext, x: Array) -> Array:
    """The absolute value of a complex number."""
    return np.hypot(widen(x.real), widen(x.imag))
