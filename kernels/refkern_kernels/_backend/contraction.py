"""Sums of products through BLAS: floating point in float64, integers exactly, tile by tile on all cores."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import MIN_CHECKED_ELEMENTS, Array, check_allocation_size, is_float, widen
from refkern_kernels._backend.loops import accumulate_depthwise
from refkern_kernels._backend.observation import observable
from refkern_kernels._backend.packing import PackedWeights, Weights, exact_carrier, largest_magnitude
from refkern_kernels._backend.parallel import MIN_BLAS_THREADED_COST, Tile, parallel_for
from refkern_kernels._backend.windows import compute_pixel_indices, get_pixels
from refkern_kernels.output_stage import OutputStage, resolve_output_stage

_MAX_TILE_ELEMENTS = 1 << 17  # The scratch space of one tile, sized to stay in the cache.
_MAX_WEIGHT_TILE_ELEMENTS = 1 << 18
_MIN_ROWS_TO_PACK = 512


def contract(x: Array, w: Weights, bias: Array | None, stage: OutputStage | None) -> Array:
    """Compute y[..., o] = stage(bias[o] + sum over t and c of x[..., t, first(o) + c] * w[o, t, c]).

    `w` is [O, *taps, C / groups] and `x` is [..., *taps, C]. If there are tap axes, `x` must be a `Window.view`.
    """
    w = w if isinstance(w, PackedWeights) else PackedWeights(w)
    bias, stage = resolve_output_stage(x, w, bias, stage)
    tap_rank = len(w.shape) - 2
    y = np.empty(check_allocation_size((*x.shape[: -1 - tap_rank], w.shape[0])), stage.dtype)
    if not y.size:
        return y
    out, group_count = y.reshape(-1, w.shape[0]), x.shape[-1] // w.shape[-1] if tap_rank else 1
    is_small = y.size * w.reduction_length < MIN_BLAS_THREADED_COST
    dtype, chunk_length = w.select_accumulator(x if is_small or not tap_rank or is_float(x.dtype) else get_pixels(x))
    is_one_chunk = chunk_length >= w.reduction_length
    bias = bias.astype(dtype, copy=False) if bias.dtype.kind == "f" else bias

    if is_small and is_one_chunk and group_count == 1:
        # The layout sets BLAS's summation order.
        rows = x.astype(dtype, "C", copy=False).reshape(len(out), w.reduction_length)
        stage(rows @ w.pack_matrices(dtype, 1)[0], bias, out)
    elif is_one_chunk and w.shape[-1] == 1 and group_count > 1:
        _contract_depthwise(x, w.pack_depthwise(dtype), bias, stage, y)
    elif tap_rank:
        get_rows = functools.partial(_copy_window_rows, x, group_count, dtype, w.reduction_length)
        _multiply_rows(get_rows, w, group_count, dtype, chunk_length, bias, stage, y)
    else:
        get_rows = functools.partial(_convert_rows, x.reshape(len(out), w.reduction_length), dtype)
        _multiply_rows(get_rows, w, 1, dtype, chunk_length, bias, stage, out)
    return y


def _convert_rows(rows: Array, dtype: DTypeLike, tile: Tile) -> Array:
    return rows[tile].astype(dtype, copy=False)[None]


def _copy_window_rows(windows: Array, group_count: int, dtype: DTypeLike, row_length: int, tile: Tile) -> Array:
    """im2col: each group's part of each window becomes one row of [groups, rows, row_length]."""
    patches = windows[tile]
    if group_count > 1:
        patches = patches.reshape(*patches.shape[:-1], group_count, -1)
        patches = patches.transpose(-2, *range(patches.ndim - 2), -1)
    return patches.astype(dtype, order="C", copy=False).reshape(group_count, -1, row_length)


def _contract_depthwise(windows: Array, w: Array, bias: Array, stage: OutputStage, y: Array) -> None:
    """Each filter reads one channel, so there is no matrix product for BLAS. `w` is [taps, filters]."""
    filter_count, channel_count, output_rank = y.shape[-1], windows.shape[-1], y.ndim - 1
    pixels, pixel_size = get_pixels(windows), channel_count * windows.itemsize
    origins = compute_pixel_indices(windows.shape[:output_rank], windows.strides[:output_rank], pixel_size)
    offsets = compute_pixel_indices(windows.shape[output_rank:-1], windows.strides[output_rank:-1], pixel_size)
    if filter_count != channel_count:
        check_allocation_size((len(pixels), filter_count))
        pixels = pixels.repeat(filter_count // channel_count, axis=-1)
    out = y.reshape(-1, filter_count)

    def compute_tile(tile: Tile) -> None:
        accumulators = np.zeros(out[tile].shape, w.dtype)
        accumulate_depthwise(pixels, origins[tile], offsets, w, accumulators)
        stage(accumulators, bias, out[tile])

    cost = 2 * y.size * len(w)  # Outside BLAS, a multiply-add takes twice as long.
    parallel_for(compute_tile, origins.shape, max_size=max(1, _MAX_TILE_ELEMENTS // filter_count), cost=cost)


def _multiply_rows(
    get_rows: Callable[[Tile], Array],
    w: PackedWeights,
    group_count: int,
    dtype: DTypeLike,
    chunk_length: int,
    bias: Array,
    stage: OutputStage,
    y: Array,
) -> None:
    """Fill `y` [..., outputs] tile by tile with `get_rows(tile)` [groups, rows, reduction length] times `w`."""
    reduction_length, output_count = w.reduction_length, y.shape[-1]
    row_count, column_count, cost = y.size // output_count, output_count // group_count, y.size * reduction_length

    def apply_stage(accumulators: Array, out: Array) -> None:
        stage(accumulators.swapaxes(0, 1).reshape(-1, output_count), bias, out.reshape(-1, output_count))

    def compute_row_tile(tile: Tile) -> None:
        apply_stage(_multiply_in_chunks(get_rows(tile), matrices, chunk_length), y[tile])

    if row_count >= min(column_count, _MIN_ROWS_TO_PACK) or cost < MIN_BLAS_THREADED_COST:
        matrices = w.pack_matrices(dtype, group_count)
        # BLAS repacks the weights for every tile, so a tile needs enough rows to amortize that.
        cached_rows = _MAX_TILE_ELEMENTS // (group_count * (reduction_length + column_count))
        max_rows = max(cached_rows, 400 if reduction_length < 8192 else 64)
        parallel_for(compute_row_tile, y.shape[:-1], max_size=max_rows, cost=cost)
        return

    # With few rows, reading the weights dominates. So the tiles are columns, each converted while it is in the cache.
    rows, is_one_chunk = get_rows(()), chunk_length >= reduction_length
    accumulators = np.empty((group_count, row_count, column_count), dtype if is_one_chunk else np.float64)

    def compute_column_tile(tile: Tile) -> None:
        columns = w.convert_columns(dtype, group_count, tile[0])
        _multiply_in_chunks(rows, columns, chunk_length, out=accumulators[..., tile[0]])

    max_columns = max(_MAX_WEIGHT_TILE_ELEMENTS // (group_count * reduction_length), 4 * row_count, 128)
    parallel_for(compute_column_tile, (column_count,), max_size=max_columns, cost=cost + 8 * w.array.size)
    apply_stage(accumulators, y)


def _multiply_in_chunks(a: Array, b: Array, chunk_length: int, out: Array | None = None) -> Array:
    """a @ b, accumulating at most `chunk_length` terms in the operands' dtype and the partial sums in float64."""
    reduction_length = a.shape[-1]
    if chunk_length >= reduction_length:
        return np.matmul(a, b, out=out)
    chunk_length = math.ceil(reduction_length / math.ceil(reduction_length / chunk_length))
    total = np.positive(a[..., :chunk_length] @ b[..., :chunk_length, :], out=out, dtype=np.float64)
    for start in range(chunk_length, reduction_length, chunk_length):
        total += a[..., start : start + chunk_length] @ b[..., start : start + chunk_length, :]
    return total


@observable
def multiply_matrices(a: Array, b: Array) -> Array:
    """Compute `a @ b` in float64 if either operand is floating point, and otherwise exactly in int64."""
    are_matrices = min(a.ndim, b.ndim) > 1
    if are_matrices and math.prod(a.shape[:-1] + b.shape[:-2]) * b.shape[-1] > MIN_CHECKED_ELEMENTS:
        check_allocation_size((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    if is_float(a.dtype) or is_float(b.dtype):
        is_large = are_matrices and a.size * b.size >= MIN_BLAS_THREADED_COST * a.shape[-1]
        return _multiply_in_tiles(a, b) if is_large and type(a) is type(b) is np.ndarray else widen(a) @ widen(b)
    if b.ndim == 1:
        return multiply_matrices(a, b[:, None])[..., 0]
    dtype, chunk_length = exact_carrier(largest_magnitude(a) * largest_magnitude(b), a.shape[-1])
    return _multiply_in_chunks(a.astype(dtype), b.astype(dtype), chunk_length).astype(np.int64)


def _multiply_in_tiles(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = np.empty((*batch, a.shape[-2], b.shape[-1]))
    a, b = (x if x.shape[:-2] == batch else np.broadcast_to(widen(x), (*batch, *x.shape[-2:])) for x in (a, b))

    def compute_tile(tile: Tile) -> None:
        np.matmul(widen(a[tile]), widen(b[tile[: len(batch)]]), out=y[tile])

    parallel_for(compute_tile, y.shape[:-1], max_size=max(y.size, 1), cost=y.size * a.shape[-1])
    return y
