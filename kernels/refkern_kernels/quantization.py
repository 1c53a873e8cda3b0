"""Conversion between real values and quantized values q: real = scale * (q - zero_point)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend.observation import observable


class Encoding(NamedTuple):
    """The scale, zero point and dtype of a quantized tensor.

    A kernel that takes encodings returns integers in its target's encoding, which are not yet saturated.
    """

    scale: Any  # A float32, so that arithmetic on scales is in float32 unless a kernel widens it.
    zero_point: Any
    dtype: np.dtype

    def steps(self, q: Array) -> Array:
        """q - zero_point, in int64."""
        return q.astype(np.int64) - self.zero_point

    def reals(self, q: Array) -> Array:
        """The dequantized values, as a runtime computes them in float32."""
        return self.steps(q).astype(np.float32) * self.scale


@observable
def centre(codes: Array, zero_point: Any) -> Array:
    """q - zero_point, in a type wide enough to hold it. Real zero is then 0, so zero padding is correct.

    >>> centre(np.array([-128, 127], np.int8), -128)
    array([  0, 255], dtype=int16)
    """
    wider_dtype = np.int16 if codes.itemsize == 1 else np.int32 if codes.itemsize == 2 else np.int64
    centred: Array = codes.astype(wider_dtype)
    centred -= np.asarray(zero_point).astype(wider_dtype)
    return centred


@observable
def dequantize(codes: Array, scale: Any, zero_point: Any) -> Array:
    """The real values that the quantized values q represent, in float64.

        y = scale * (q - zero_point)

    Scale and zero point broadcast against q: one per tensor, per channel or per block.

    >>> dequantize(np.array([3, 7], np.uint8), 0.5, 5)
    array([-1.,  1.])
    """
    return centre(codes, zero_point) * np.asarray(scale, np.float64)


def saturate(x: Array, dtype: DTypeLike) -> Array:
    """Clamp integer values to the range of `dtype`, and cast them to it."""
    return np.clip(x, *get_integer_range(np.dtype(dtype))).astype(dtype)


def quantize(x: Array, scale: Any, zero_point: Any, *, dtype: DTypeLike, to_whole: Callable[[Array], Array]) -> Array:
    """The quantized values nearest to the real values x.

        q = clamp(round(x / scale) + zero_point)

    The division happens in the operands' type, as it does in runtimes. NaN becomes the zero point.

    For `to_whole`, ONNX rounds ties to even and TFLite's reference kernel rounds them away from zero.

    >>> quantize(np.array([0.25, 0.75, 99.0]), 0.5, 1, dtype=np.int8, to_whole=np.rint)
    array([  1,   3, 127], dtype=int8)
    """
    rounded = to_whole(x / scale)
    return saturate(np.where(np.isnan(rounded), 0, rounded).astype(np.float64) + zero_point, dtype)
