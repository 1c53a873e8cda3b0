"""Bilinear resizing of quantized values [N, H, W, C], in the three ways that TFLite's runtimes round it.

Output i of an axis reads position i * step, or (i + 1/2) * step - 1/2 with `half_pixel`. The step is
inputs / outputs, or (inputs - 1) / (outputs - 1) with `align_corners`. Scales and zero points are not used.
"""

from collections.abc import Callable, Sequence

import numpy as np

from refkern_kernels._arrays import Array, reshape_along
from refkern_kernels._backend.parallel import Tile, parallel_for
from refkern_kernels.rounding import MultiplyAdd, multiply_then_add, shift_half_away, shift_half_up


def _compute_step_fraction(inputs: int, outputs: int, align_corners: bool) -> tuple[int, int]:
    return (inputs - 1, outputs - 1) if align_corners and outputs > 1 else (inputs, outputs)


def _interpolate_axis(x: Array, axis: int, positions: Array, bits: int) -> Array:
    """Interpolate exactly at fixed-point positions. The result has `bits` more fractional bits."""
    low, weight = np.divmod(np.maximum(positions, 0), 1 << bits)
    near, far = (x.take(index, axis, mode="clip") for index in (low, low + 1))
    weight = reshape_along(weight.astype(x.dtype), axis, x.ndim)
    near *= (1 << bits) - weight
    far *= weight
    near += far
    return near


def _interpolate_bilinear(
    x: Array, rows: Array, columns: Array, bits: int, shift: Callable[[Array, int], Array]
) -> Array:
    """Interpolate along both axes and round once, in tiles of rows that stay in the cache."""
    values = x.astype(np.int32 if x.itemsize == 1 else np.int64, "C")
    y = np.empty((len(x), len(rows), len(columns), x.shape[3]), x.dtype)

    def compute_tile(tile: Tile) -> None:
        y[:, tile[0]] = shift(
            _interpolate_axis(_interpolate_axis(values, 1, rows[tile], bits), 2, columns, bits), 2 * bits
        )

    parallel_for(compute_tile, rows.shape, max_size=max(1, (len(rows) << 17) // max(y.size, 1)), cost=32 * y.size)
    return y


def bilinear_with_10_bit_steps(x: Array, size: Sequence[int], *, align_corners: bool, half_pixel: bool) -> Array:
    """The step is rounded to multiples of 2^-10, so positions drift along the axis. Ties go away from zero.

    >>> x = np.array([0, 5]).reshape(1, 1, 2, 1)
    >>> bilinear_with_10_bit_steps(x, (1, 3), align_corners=True, half_pixel=False).ravel()
    array([0, 3, 5])
    """

    def compute_positions(inputs: int, outputs: int) -> Array:
        span, count = _compute_step_fraction(inputs, outputs, align_corners)
        step = (1024 * span + count // 2) // count
        return np.arange(outputs) * step + half_pixel * (step // 2 - 512)

    rows, columns = map(compute_positions, x.shape[1:3], size)
    return _interpolate_bilinear(x, rows, columns, 10, shift_half_away)


def bilinear_with_11_bit_weights(x: Array, size: Sequence[int], *, align_corners: bool, half_pixel: bool) -> Array:
    """Positions are found in float32 and rounded to multiples of 2^-11. Ties go up."""

    def compute_positions(inputs: int, outputs: int) -> Array:
        step = np.divide(*np.array(_compute_step_fraction(inputs, outputs, align_corners), np.float32))
        coordinates = np.arange(outputs, dtype=np.float32) * step + (step / 2 - 0.5 if half_pixel else 0)
        return np.rint(coordinates * 2048).astype(np.int64)

    rows, columns = map(compute_positions, x.shape[1:3], size)
    return _interpolate_bilinear(x, rows, columns, 11, shift_half_up)


def bilinear_in_float32(
    x: Array,
    size: Sequence[int],
    *,
    align_corners: bool,
    half_pixel: bool,
    weights_first: bool,
    multiply_add: MultiplyAdd = multiply_then_add,
) -> Array:
    """Unsigned values are weighted and added in float32, and ties go up.

    With `weights_first` a corner's two weights are multiplied together before they are applied.
    """

    def compute_neighbours(axis: int) -> list[tuple[Array, Array]]:
        step = np.divide(*np.array(_compute_step_fraction(x.shape[axis], size[axis - 1], align_corners), np.float32))
        index = np.arange(size[axis - 1], dtype=np.float32)
        positions = multiply_add(index + 0.5, step, -0.5) if half_pixel else index * step
        low = np.maximum(np.floor(positions), 0)
        weight = reshape_along(positions - low, axis, 4)
        return [(low.astype(int), 1 - weight), (np.ceil(positions).astype(int), weight)]

    def compute_factors(row: tuple[Array, Array], column: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = x.take(row[0], 1, mode="clip").astype(np.float32)
        values = (rows if weights_first else rows * row[1]).take(column[0], 2, mode="clip")
        return values, row[1] * column[1] if weights_first else column[1]

    (top, bottom), (left, right) = compute_neighbours(1), compute_neighbours(2)
    second, third = ((top, right), (bottom, left)) if weights_first else ((bottom, left), (top, right))
    total = np.multiply(*compute_factors(*second))
    for corner in (top, left), third, (bottom, right):
        total = multiply_add(*compute_factors(*corner), total)
    return np.trunc(total + 0.5)
