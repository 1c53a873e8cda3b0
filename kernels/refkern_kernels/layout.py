"""Rearranging a tensor: padding, moving blocks between space and depth, reversing, and setting diagonals."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size
from refkern_kernels._backend.observation import observable
from refkern_kernels.bounded import Bounded

Pairs = Sequence[Sequence[int]]
PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


@observable
def pad(x: Array, padding: Pairs, *, mode: PadMode = "constant", fill: Any = 0) -> Array:
    """Add (before, after) elements to each axis. A negative count removes elements, before any are added.

        constant  f f | a b c | f f        reflect    c b | a b c | b a        wrap  b c | a b c | a b
        edge      a a | a b c | c c        symmetric  b a | a b c | c b

    The result keeps the memory order of x.

    >>> pad(np.array([1, 2, 3]), [(2, -1)], mode="edge")
    array([1, 1, 1, 2])
    """
    shape = tuple([before + n + after for n, (before, after) in zip(x.shape, padding)])
    if len(padding) != x.ndim or min(shape, default=0) < 0:
        raise ValueError(
            f"paddings are {list(padding)} for shape {list(x.shape)}, "
            "expected one pair per axis and non-negative output sizes"
        )
    check_allocation_size(shape)
    if _has_negative_padding(padding):
        x, padding = _crop(x, padding)
    if mode != "constant":
        return np.pad(x, padding, mode=mode) if x.ndim else x
    if isinstance(x, Bounded):
        return np.pad(x, padding, constant_values=fill) if x.ndim else x
    y = np.empty_like(x, shape=shape)
    y[...] = fill
    inside: list[Any] = [slice(before, before + n) for n, (before, _) in zip(x.shape, padding)]
    y[*inside, ...] = x
    return y


def _has_negative_padding(padding: Pairs) -> bool:
    return min(itertools.chain([0], *padding)) < 0


def _crop(x: Array, padding: Pairs) -> tuple[Array, Pairs]:
    """Apply the negative counts. Returns the cropped x and the remaining padding."""
    region, remaining_padding = [], []
    for n, (before, after) in zip(x.shape, padding):
        indices = range(max(-before, 0), max(n + min(after, 0), 0))
        missing = before + n + after - len(indices)
        leading = min(max(before, 0), missing)
        region.append(slice(indices.start, indices.stop))
        remaining_padding.append((leading, missing - leading))
    return x[*region], remaining_padding


def grow(x: Array, padding: Pairs, *, mode: PadMode = "constant", fill: Any = 0) -> Array:
    """`pad` as TFLite and TensorFlow allow it: it removes nothing, and mirrors no more elements than there are.

    >>> grow(np.array([1, 2, 3]), [(2, 0)], mode="reflect")
    array([3, 2, 1, 2, 3])
    """
    if _has_negative_padding(padding):
        raise ValueError(f"paddings are {list(padding)}, expected non-negative values")
    if mode != "constant" and any(max(pair) > max(n - (mode == "reflect"), 0) for n, pair in zip(x.shape, padding)):
        raise ValueError(f"paddings are {list(padding)}, expected no more than shape {list(x.shape)} can mirror")
    return pad(x, padding, mode=mode, fill=fill)


def depth_to_space(x: Array, *, block: int, channels_outermost: bool = False) -> Array:
    """Distribute each pixel's channels over a square block of pixels.

        y[n, h * block + i, w * block + j, c] = x[n, h, w, (i * block + j) * C + c]

    y is [N, H * block, W * block, C]. With `channels_outermost`, which is ONNX's mode CRD and PyTorch's pixel
    shuffle, the channel read is (c * block + i) * block + j.

    >>> depth_to_space(np.arange(4).reshape(1, 1, 1, 4), block=2)[0, :, :, 0]
    array([[0, 1],
           [2, 3]])
    """
    if x.ndim != 4 or block < 1 or x.shape[3] % block**2:
        raise ValueError(f"x has shape {x.shape}, expected [N, H, W, C] with C divisible by {block} * {block}")
    n, h, w, c = *x.shape[:3], x.shape[3] // block**2
    if channels_outermost:
        blocks = x.reshape(n, h, w, c, block, block).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = x.reshape(n, h, w, block, block, c).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(n, h * block, w * block, c)


def space_to_depth(x: Array, *, block: int, channels_outermost: bool = False) -> Array:
    """Stack each square block of pixels into the channels of one: the inverse of `depth_to_space`.

    >>> space_to_depth(np.arange(4).reshape(1, 2, 2, 1), block=2)
    array([[[[0, 1, 2, 3]]]])
    """
    if x.ndim != 4 or block < 1 or x.shape[1] % block or x.shape[2] % block:
        raise ValueError(f"x has shape {x.shape}, expected [N, H, W, C] with H and W divisible by {block}")
    n, h, w, c = len(x), x.shape[1] // block, x.shape[2] // block, x.shape[3]
    order = (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 1, 3, 2, 4, 5)
    return x.reshape(n, h, block, w, block, c).transpose(order).reshape(n, h, w, c * block**2)


def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    """Reverse the first lengths[b] time steps of each sequence, and leave the rest unchanged.

        y[b, t] = x[b, lengths[b] - 1 - t] if t < lengths[b] else x[b, t]

    >>> reverse_sequence(np.array([[1, 2, 3]]), np.array([2]), batch_axis=0, time_axis=1)
    array([[2, 1, 3]])
    """
    x = np.moveaxis(x, (batch_axis, time_axis), (0, 1))
    if lengths.shape != x.shape[:1] or ((lengths < 0) | (lengths > x.shape[1])).any():
        raise ValueError(f"lengths is {lengths}, expected {len(x)} values from 0 to {x.shape[1]}")
    time_steps, ends = np.arange(x.shape[1]), lengths.astype(np.intp)[:, None]
    y = x[np.arange(len(x))[:, None], np.where(time_steps < ends, ends - 1 - time_steps, time_steps)]
    return np.moveaxis(y, (0, 1), (batch_axis, time_axis))


def as_matrix(x: Array, *, axis: int) -> Array:
    """Merge the axes before `axis` into rows and the rest into columns.

    >>> as_matrix(np.zeros((2, 3, 4)), axis=-1).shape
    (6, 4)
    """
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def set_diagonal(x: Array, diagonal: Array) -> Array:
    """A copy of the matrices x [..., rows, columns] with their main diagonals replaced.

    >>> set_diagonal(np.zeros((2, 3), int), np.array([7, 8]))
    array([[7, 0, 0],
           [0, 8, 0]])
    """
    if x.ndim < 2 or diagonal.shape != (*x.shape[:-2], min(x.shape[-2:])):
        raise ValueError(
            f"diagonal has shape {list(diagonal.shape)}, expected one main diagonal per matrix of {list(x.shape)}"
        )
    y, indices = x.copy(), np.arange(diagonal.shape[-1])
    y[..., indices, indices] = diagonal
    return y
