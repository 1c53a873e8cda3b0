"""Gathering, scattering and reducing windows of any rank, as StableHLO defines them."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refkern_kernels._arrays import Array, check_allocation_size
from refkern_kernels.blocks import dilate
from refkern_kernels.indexing import scatter_nd
from refkern_kernels.layout import pad


def _compute_coordinates(starts: Array, start_axes: Sequence[int], sizes: Sequence[int]) -> list[Array]:
    """For each axis, the element indices of the windows that begin at `starts` [*batch, k], as [*batch, *sizes]."""
    if starts.shape[-1] != len(start_axes) or not set(start_axes) <= set(range(len(sizes))):
        raise ValueError(
            f"starts has {starts.shape[-1]} indices for start_axes {list(start_axes)}, "
            f"expected one per axis, with axes below {len(sizes)}"
        )
    window_origins = dict(zip(start_axes, np.moveaxis(starts, -1, 0).astype(np.int64)))
    origin = np.zeros(starts.shape[:-1], np.int64)
    offsets = np.indices(sizes, sparse=True)
    return [np.add.outer(window_origins.get(axis, origin), offset) for axis, offset in enumerate(offsets)]


def gather_windows(x: Array, starts: Array, *, start_axes: Sequence[int], sizes: Sequence[int]) -> Array:
    """The window of shape `sizes` at each start, which is clamped so that the window is in bounds.

        y[b, w] = x[start[b] + w], where start[b][start_axes[k]] = starts[b, k] and its other entries are 0

    >>> gather_windows(np.arange(5), np.array([[1], [9]]), start_axes=[0], sizes=[2])
    array([[1, 2],
           [3, 4]])
    """
    if len(sizes) != x.ndim or not all(0 <= size <= n for size, n in zip(sizes, x.shape)):
        raise ValueError(f"sizes is {list(sizes)}, expected one size per axis within the shape {list(x.shape)}")
    check_allocation_size((*starts.shape[:-1], *sizes))
    max_starts = np.subtract(x.shape, sizes)[list(start_axes)]
    return x[tuple(_compute_coordinates(starts.clip(0, max_starts), start_axes, sizes))]


def scatter_windows(
    x: Array, starts: Array, windows: Array, *, start_axes: Sequence[int], combine: np.ufunc | None = None
) -> Array:
    """A copy of x with the windows [*batch, *sizes] written or combined into it. Out-of-bounds elements are dropped.

    >>> scatter_windows(np.zeros(3), np.array([[1], [2]]), np.ones((2, 2)), start_axes=[0], combine=np.add)
    array([0., 1., 2.])
    """
    if windows.ndim != starts.ndim - 1 + x.ndim or windows.shape[: starts.ndim - 1] != starts.shape[:-1]:
        raise ValueError(
            f"updates have shape {list(windows.shape)}, "
            f"expected {list(starts.shape[:-1])} followed by {x.ndim} window axes"
        )
    indices = np.stack(
        np.broadcast_arrays(*_compute_coordinates(starts, start_axes, windows.shape[-x.ndim :])), axis=-1
    )
    inside = ((indices >= 0) & (indices < x.shape)).all(axis=-1)
    return scatter_nd(x, indices[inside], windows[inside], combine=combine)


def pad_between(x: Array, fill: Array, *, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Array:
    """Put `fill` between the elements along each axis, and then before and after them. Negative edges crop.

    >>> pad_between(np.array([1, 2, 3]), np.array(0), low=[-1], high=[1], interior=[1])
    array([0, 2, 0, 3, 0])
    """
    dilated = dilate(x, dilations=[gap + 1 for gap in interior], fill=fill.reshape(()))
    return pad(dilated, list(zip(low, high, strict=True)), fill=fill.reshape(()))


def reduce_windows(
    x: Array, *, reduce: Callable[..., Array], sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Array:
    """Reduce each window that fits inside x. `reduce` is a function such as np.sum.

        y[o] = reduce over t of x[o * strides + t * dilations]

    >>> reduce_windows(np.arange(5), reduce=np.sum, sizes=[2], strides=[2], dilations=[2])
    array([2, 6])
    """
    if not len(sizes) == len(strides) == len(dilations) == x.ndim or min([*sizes, *strides, *dilations], default=1) < 1:
        raise ValueError(
            f"got sizes {list(sizes)}, strides {list(strides)} and dilations {list(dilations)}, "
            f"expected {x.ndim} positive values each"
        )
    effective_sizes = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    if any(r > n for r, n in zip(effective_sizes, x.shape)):
        return x[tuple(slice(0, max(n - r + 1, 0), s) for n, r, s in zip(x.shape, effective_sizes, strides))]
    windows = sliding_window_view(x, effective_sizes)[tuple(slice(None, None, step) for step in (*strides, *dilations))]
    return reduce(windows, axis=tuple(range(x.ndim, 2 * x.ndim)))
