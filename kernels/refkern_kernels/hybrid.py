"""Dynamic-range quantization: a float input is quantized to 8 or 4 bits at run time, with one scale per row.

Each quantizer takes float32 [..., row] and returns the centred quantized values and the scales [..., 1].
Their product is the effective input of a hybrid op. All agree on a row of zeros.
"""

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels._backend.jit import clamp
from refkern_kernels.rounding import round_half_away


def _compute_range_with_zero(x: Array) -> tuple[Array, Array]:
    return x.min(axis=-1, keepdims=True, initial=0), x.max(axis=-1, keepdims=True, initial=0)


def to_bfloat16(scales: Array) -> Array:
    """Float32 scales rounded to 8 significant bits, with ties to even.

    >>> to_bfloat16(np.array([257, 259], np.float32))
    array([256., 260.], dtype=float32)
    """
    mantissa, exponent = np.frexp(scales)
    return np.ldexp(np.rint(mantissa * 256), exponent - 8)


def symmetric(x: Array) -> tuple[Array, Array]:
    """Quantize so that the maximum magnitude maps to ±127, with ties away from zero.

    >>> symmetric(np.array([-254, 1, 100], np.float32))
    (array([-127.,    1.,   50.], dtype=float32), array([2.], dtype=float32))
    """
    max_magnitude = np.abs(x).max(axis=-1, keepdims=True, initial=0)
    max_magnitude[max_magnitude == 0] = 127
    return clamp(round_half_away(x * (127 / max_magnitude)), -127, 127), max_magnitude / 127


def asymmetric(x: Array) -> tuple[Array, Array]:
    """Map the range, extended to include zero, to all 256 values. Ties go away from zero.

    >>> asymmetric(np.array([-10, 3, 500], np.float32))
    (array([ -5.,   2., 250.], dtype=float32), array([2.], dtype=float32))
    """
    low, high = (limit.astype(np.float64) for limit in _compute_range_with_zero(x))
    exact_scale = np.where(low == high, 1, (high - low) / 255)
    from_low = 128 - low / exact_scale < 127 + high / exact_scale  # Anchor at the end that loses less precision.
    zero_point = round_half_away(
        clamp(np.where(from_low, -128 - low / exact_scale, 127 - high / exact_scale), -128, 127)
    )
    scale, zero_point = exact_scale.astype(np.float32), zero_point.astype(np.float32)
    return clamp(round_half_away(x * (1 / scale)), -128 - zero_point, 127 - zero_point), scale


def asymmetric_to_even(x: Array) -> tuple[Array, Array]:
    """As `asymmetric`, computed in float32 from the reciprocal of the scale, with ties to even."""
    low, high = _compute_range_with_zero(x)
    gain = 255 / np.where(low == high, 255, high - low)
    from_low = (low * gain - 128) + (high * gain + 127) > 0
    zero_point = np.rint(np.where(from_low, -128 - low * gain, 127 - high * gain).clip(-128, 127))
    return np.rint(x * gain).clip(-128 - zero_point, 127 - zero_point), 1 / gain


def quantize_to_int4(x: Array, *, dilation: float) -> tuple[Array, Array]:
    """Values in [-8, 7] with a power-of-two scale, with ties to even. A positive `dilation` lets the largest clip.

        scale = 2^ceil(log2(max |x| / (7 + dilation)))

    >>> quantize_to_int4(np.array([-10, 1, 5], np.float32), dilation=0)
    (array([-5.,  0.,  2.], dtype=float32), array([2.], dtype=float32))
    """
    smallest_scale = np.abs(x).max(axis=-1, keepdims=True, initial=0) / (7 + np.float32(dilation))
    smallest_scale[smallest_scale == 0] = 1
    # Rounding the float64 logarithm gives the same float32 on every platform.
    scale = np.exp2(np.ceil(np.log2(smallest_scale, dtype=np.float64).astype(np.float32)))
    return clamp(np.rint(x / scale), -8, 7), scale
