"""Functions of quantized values as lookup tables: complete ones for 8 bits, and interpolated ones for 16."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array
from refkern_kernels._backend.loops import map_pairs
from refkern_kernels._overflow import find_out_of_range, is_monitoring, report_overflow
from refkern_kernels.quantization import Encoding, saturate
from refkern_kernels.rounding import MultiplyAdd, multiply_then_add, round_half_away, shift_half_up

RealFunction = Callable[[Array], Array]
_UNSIGNED_DTYPES = {1: np.uint8, 2: np.uint16}


def every_code(dtype: DTypeLike) -> Array:
    """All values of an 8-bit or 16-bit dtype, ordered by bit pattern."""
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=_UNSIGNED_DTYPES[size]).view(dtype)


def look_up(table: Array, *operands: Array) -> Array:
    """The entry for each value, or each pair of 8-bit values, of a table over `every_code`. Pairs broadcast.

    >>> look_up(every_code(np.int8) // 2, np.array([-6, 6], np.int8))
    array([-3,  3], dtype=int8)
    """
    if len(operands) == 1 and table.shape == (256 ** (size := operands[0].itemsize),):
        return table.take(operands[0].view(_UNSIGNED_DTYPES[size]))
    if table.shape != (256, 256) or [x.itemsize for x in operands] != [1, 1]:
        raise ValueError(
            f"table has shape {table.shape} for {[x.dtype.name for x in operands]} inputs, "
            "expected one entry per input value or pair"
        )
    a, b = (x.view(np.uint8) for x in operands)
    return map_pairs(_look_up_pair, a, b, table.ravel(), dtype=table.dtype)


def _look_up_pair(a: Array, b: Array, table: Array) -> Array:
    return table[np.uint16(a) << np.uint16(8) | b]  # Two bytes cannot index past a table of 65,536 entries.


def in_float32(function: RealFunction) -> RealFunction:
    """Evaluate `function` in float64 and round the result. NumPy's float32 functions vary with the CPU."""
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def through_float32(function: RealFunction, x: Array, source: Encoding, target: Encoding) -> Array:
    """Dequantize, apply a function and quantize, all in float32, with ties away from zero.

        y = round(function(x) * (1 / scale)) + zero_point

    >>> halves = Encoding(np.float32(0.5), 0, np.dtype(np.int8))
    >>> through_float32(np.square, np.array([3]), halves, halves)
    array([5.], dtype=float32)
    """
    scaled = function(source.reals(x)) * (1 / target.scale)
    return round_half_away(scaled.clip(-(2**24), 2**24)) + target.zero_point


def through_float32_to_even(function: RealFunction, x: Array, source: Encoding, target: Encoding) -> Array:
    """As `through_float32`, with the zero point added before rounding and ties to even."""
    return np.rint(function(source.reals(x)) * (1 / target.scale) + np.float32(target.zero_point))


def sample_512(
    function: RealFunction,
    scale: Any,
    zero_point: int,
    target_scale: Any,
    multiply_add: MultiplyAdd = multiply_then_add,
) -> Array:
    """A function of 16-bit values at the ends of 512 equal segments, computed in the type of the scales.

    Each sample moves by half the error that a straight line would have in the middle of its segment.
    """
    float_type = type(scale)
    first, last = scale * float_type(-32768 - zero_point), scale * float_type(32767 - zero_point)
    step, gain = (last - first) / 512, 65536 / (target_scale * 32767 + target_scale * 32768)
    starts = multiply_add(np.arange(513, dtype=float_type), step, first)

    def evaluate_scaled(points: Array) -> Array:
        return (function(points) * gain).clip(-(2**60), 2**60)

    samples, middles = (round_half_away(evaluate_scaled(starts[:-1] + offset)) for offset in (0, step / 2))
    end_sums = multiply_add(function(starts[1:]), gain, samples).clip(-(2**61), 2**61)
    midpoint_error = round_half_away(end_sums / 2) - middles
    table = np.append(samples - round_half_away(midpoint_error / 2), round_half_away(evaluate_scaled(np.array([last]))))
    return saturate(table, np.int16).astype(np.int64)


def interpolate_512(table: Array, x: Any) -> Any:
    """Read a table from `sample_512`: the top nine bits of x select the segment, and seven the offset in it.

    >>> interpolate_512(np.arange(513) * 10, np.array([-32768, -32704, 0]))
    array([   0,    5, 2560], dtype=int16)
    """
    wide = np.int64(x)
    segment, fraction = (wide >> 7) + 256, wide & 127
    start = table[segment]
    slope = np.int16(table[1:][segment] - start)  # Runtimes keep it in 16 bits, where a steep one wraps.
    return np.int16(start + shift_half_up(slope * fraction, 7))


def through_512_segments(
    function: RealFunction,
    x: Array,
    source: Encoding,
    target: Encoding,
    *,
    multiply_add: MultiplyAdd = multiply_then_add,
) -> Array:
    """A function of 16-bit values, interpolated linearly between float32 samples."""
    table = sample_512(function, source.scale, source.zero_point, target.scale, multiply_add)
    y = interpolate_512(table, x)
    if is_monitoring() and find_out_of_range(slopes := np.diff(table), np.int16).any():
        segment, offset = np.divmod(x.astype(np.int64) + 32768, 128)
        expected = table[segment] + shift_half_up(slopes[segment] * offset, 7)
        report_overflow("table slope", slopes[segment], np.int16, expected, y, is_emulated=True)
    return y
