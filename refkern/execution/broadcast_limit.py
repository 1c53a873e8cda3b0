"""Refuse an elementwise op whose broadcast result exceeds the size limit, before NumPy allocates it."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from refkern import limits
from refkern.ir.graph import Value
from refkern_kernels._arrays import MIN_CHECKED_ELEMENTS

Compute = Callable[[Sequence[Value]], list[Value]]


def require_broadcast_size(operands: Sequence[Value], compute: Compute) -> None:
    if math.prod([x.size or 1 for x in operands if type(x) is np.ndarray]) <= MIN_CHECKED_ELEMENTS:
        return
    shapes = [x.shape for x in operands if type(x) is np.ndarray]
    shape = [max(sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]
    if math.prod(shape) <= MIN_CHECKED_ELEMENTS or limits.is_size_allowed(shape):
        return
    if _is_broadcasting(compute, operands, shape):
        limits.require_size(shape)


def _is_broadcasting(compute: Compute, operands: Sequence[Value], shape: list[int]) -> bool:
    """Whether the op broadcasts its operands to `shape`. It is tried on the first two indices of every axis."""
    slices = [x[(slice(2),) * x.ndim + (...,)] if type(x) is np.ndarray else x for x in operands]
    try:
        np.broadcast_shapes(*(x.shape for x in operands if type(x) is np.ndarray))
        y = compute(slices)[0]
        return isinstance(y, np.ndarray) and y.shape == tuple(min(size, 2) for size in shape)
    except NotImplementedError, TypeError:  # The full operands would raise the same, but after the allocation.
        raise
    except Exception:  # An op that rejects the slices is not elementwise.
        return False
