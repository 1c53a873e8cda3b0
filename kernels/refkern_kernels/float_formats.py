"""Rounding to the float formats that NumPy lacks: bfloat16 and the 8-, 6- and 4-bit ones."""

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array


def round_to_float(x: Array, dtype: DTypeLike, *, saturate: bool) -> Array:
    """The nearest number of a float format, with ties to even.

        y = round(x / ulp) * ulp,  where ulp is the format's spacing around x

    It rounds once; going through float32 would round twice. Past the largest number, `saturate` gives that
    number. Otherwise the result is infinity, or NaN if the format has no infinity, or the largest number
    if it has neither.

    >>> import ml_dtypes
    >>> round_to_float(np.array([17.0, 17.000000001, 1e6]), ml_dtypes.float8_e4m3fn, saturate=True).astype(float)
    array([ 16.,  18., 448.])
    """
    import ml_dtypes

    info, x = ml_dtypes.finfo(dtype), x.astype(np.float64)
    exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp)
    ulp = np.ldexp(1.0, exponent - info.nmant)
    y = np.rint(x / ulp) * ulp
    return np.asarray(np.clip(y, -float(info.max), float(info.max)) if saturate else y).astype(dtype)


def round_to_power_of_two(x: Array, *, mode: str, saturate: bool) -> Array:
    """|x| as float8 E8M0, which holds NaN and the powers of two from 2^-127 to 2^127.

        y = 2^ceil(log2 |x|) for mode "up", 2^floor(log2 |x|) for "down", the closer one for "nearest"

    Ties go up. Out of range, zero included, `saturate` gives the nearest limit, and otherwise the result is NaN.

    >>> round_to_power_of_two(np.array([2.0, 2.5, 3.0]), mode="nearest", saturate=True).astype(float)
    array([2., 2., 4.])
    """
    import ml_dtypes

    magnitude = np.abs(x.astype(np.float64))
    in_range = np.clip(magnitude, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(in_range)  # The fraction is from 0.5 up to 1.
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[mode]
    valid = ~np.isnan(magnitude) if saturate else in_range == magnitude
    return np.where(valid, exponent + 126 + rounds_up, 255).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
