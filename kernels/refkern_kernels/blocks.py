"""Dilation, and moving spatial blocks to and from the batch axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size
from refkern_kernels.layout import Pairs, pad


def _validate_blocks(x: Array, block: Sequence[int], margins: Pairs) -> None:
    if len(margins) != len(block) or len(block) >= x.ndim or min(block, default=1) < 1 or np.any(np.less(margins, 0)):
        raise ValueError(
            f"block is {list(block)} and margins {list(margins)} for shape {list(x.shape)}, "
            "expected one positive size and one non-negative pair per spatial axis"
        )


def space_to_batch(x: Array, *, block: Sequence[int], padding: Pairs, fill: Any = 0) -> Array:
    """Pad the spatial axes, split them into blocks, and move the position within a block to the batch axis.

        y[t * N + n, p, ...] = padded[n, p * block + t, ...]

    x is [N, *spatial, ...]. A plain convolution between this and `batch_to_space` is a dilated one.

    >>> space_to_batch(np.array([[1, 2, 3]]), block=[2], padding=[(0, 1)])
    array([[1, 3],
           [2, 0]])
    """
    _validate_blocks(x, block, padding)
    rank, trailing_shape = len(block), x.shape[1 + len(block) :]
    padded = pad(x, [(0, 0), *padding, *[(0, 0)] * len(trailing_shape)], fill=fill)
    if any(n % size for n, size in zip(padded.shape[1:], block)):
        raise ValueError(f"the padded shape is {list(padded.shape)}, expected spatial sizes divisible by {list(block)}")
    counts = [n // size for n, size in zip(padded.shape[1:], block)]
    blocked = padded.reshape(len(x), *(n for pair in zip(counts, block) for n in pair), *trailing_shape)
    return np.moveaxis(blocked, range(2, 2 * rank + 1, 2), range(rank)).reshape(
        len(x) * math.prod(block), *counts, *trailing_shape
    )


def batch_to_space(x: Array, *, block: Sequence[int], crops: Pairs) -> Array:
    """The inverse of `space_to_batch`: interleave the batch entries, then crop.

        uncropped[n, p * block + t, ...] = x[t * N + n, p, ...]

    >>> batch_to_space(np.array([[1, 3], [2, 0]]), block=[2], crops=[(0, 1)])
    array([[1, 2, 3]])
    """
    _validate_blocks(x, block, crops)
    rank, batch = len(block), len(x) // math.prod(block)
    spatial = [n * size for n, size in zip(x.shape[1:], block)]
    if len(x) % math.prod(block) or any(sum(crop) > n for crop, n in zip(crops, spatial)):
        raise ValueError(
            f"block is {list(block)} and crops {list(crops)} for shape {list(x.shape)}, "
            "expected a batch divisible by the block size and crops within the output"
        )
    interleaved = np.moveaxis(x.reshape(*block, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    region = (slice(before, n - after) for (before, after), n in zip(crops, spatial))
    return interleaved.reshape(batch, *spatial, *x.shape[1 + rank :])[:, *region]


def dilate(x: Array, *, dilations: Sequence[int], fill: Any) -> Array:
    """Insert `dilation - 1` elements of `fill` between neighbours, along every axis.

        y[i * dilations[0], j * dilations[1], ...] = x[i, j, ...]

    >>> dilate(np.array([1, 2]), dilations=[3], fill=9)
    array([1, 9, 9, 2])
    """
    if len(dilations) != x.ndim or min(dilations, default=1) < 1:
        raise ValueError(f"dilations is {list(dilations)}, expected {x.ndim} positive values (one per axis)")
    shape = check_allocation_size(tuple(max(0, (n - 1) * dilation + 1) for n, dilation in zip(x.shape, dilations)))
    y = np.broadcast_to(fill, shape).astype(x.dtype)
    y[tuple(slice(None, None, dilation) for dilation in dilations)] = x
    return y
