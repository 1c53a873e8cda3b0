"""Run a NumPy formula on a large array tile by tile, in parallel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels._backend.observation import observable
from refkern_kernels._backend.parallel import Tile, parallel_for

_MAX_TILE_ELEMENTS = 1 << 16  # Elements. Smaller tiles suit the cache better, but threads then contend for the GIL.


def per_slice[F: Callable[..., Any]](kernel: F) -> F:
    """Declare that a kernel treats each slice of x along its `axis` option independently.

    Its other operands broadcast against x. A large x is then processed in tiles, so intermediates stay in the cache.
    """

    @observable
    @functools.wraps(kernel)
    def run_in_tiles(x: Any, *others: Any, **options: Any) -> Any:
        if getattr(x, "size", 0) < 2 * _MAX_TILE_ELEMENTS or not all(_is_broadcastable(a, x.shape) for a in others):
            return kernel(x, *others, **options)
        reduced_axes = np.lib.array_utils.normalize_axis_tuple(options.get("axis", ()), x.ndim)
        if len(reduced_axes) == x.ndim:
            return kernel(x, *others, **options)

        def compute_tile(index: Tile) -> Any:
            return kernel(*(_slice_operand(operand, index) for operand in (x, *others)), **options)

        def fill_tile(index: Tile) -> None:
            y[index] = compute_tile(index)

        first = tuple(slice(None if axis in reduced_axes else 1) for axis in range(x.ndim))
        sample = compute_tile(first)
        shape = [sample.shape[axis] if axis in reduced_axes else size for axis, size in enumerate(x.shape)]
        y = np.empty_like(x if type(sample) is type(x) else sample, sample.dtype, shape=shape)
        y[first] = sample  # This makes a `Bounded` allocate its errors before the threads write them.
        _run_per_tile(fill_tile, x, reduced_axes, max(sample.size, x[first].size))
        return y

    return cast(F, run_in_tiles)


def per_element[F: Callable[..., Any]](kernel: F) -> F:
    """Declare that a kernel treats each element of x independently: `per_slice` without an axis."""
    return per_slice(kernel)


def map_tiles[T](function: Callable[..., T], x: Array, *others: Any) -> list[T]:
    """`function` of each tile of x and of the `others`, which broadcast against it, in any order."""
    if x.size < 2 * _MAX_TILE_ELEMENTS:
        return [function(x, *others)]
    results: list[T] = []
    _run_per_tile(lambda index: results.append(function(*(_slice_operand(a, index) for a in (x, *others)))), x, (), 1)
    return results


def _run_per_tile(compute_tile: Callable[[Tile], None], x: Array, whole_axes: Sequence[int], slice_size: int) -> None:
    """Call `compute_tile` with one slice per axis. Tiles follow the memory order of x, and span its `whole_axes`."""
    free_axes = sorted(set(range(x.ndim)) - set(whole_axes), key=lambda axis: -abs(x.strides[axis]))

    def compute_expanded_tile(tile: Tile) -> None:
        slices = {axis: i if isinstance(i, slice) else slice(i, i + 1) for axis, i in zip(free_axes, tile)}
        compute_tile(tuple(slices.get(axis, slice(None)) for axis in range(x.ndim)))

    shape, slices_per_tile = tuple(x.shape[axis] for axis in free_axes), max(1, _MAX_TILE_ELEMENTS // slice_size)
    parallel_for(compute_expanded_tile, shape, max_size=slices_per_tile, cost=32 * x.size)


def _is_broadcastable(operand: Any, shape: tuple[int, ...]) -> bool:
    """Whether `operand` is a scalar, or an array that broadcasts to `shape`."""
    if not hasattr(operand, "shape"):
        return np.isscalar(operand)
    return operand.ndim <= len(shape) and all(n in (1, full) for n, full in zip(operand.shape[::-1], shape[::-1]))


def _slice_operand(operand: Any, index: Tile) -> Any:
    """The part of `operand` that broadcasts against one tile."""
    if not np.ndim(operand):
        return operand
    return operand[
        tuple(subscript if n > 1 else slice(None) for subscript, n in zip(index[-operand.ndim :], operand.shape))
    ]
