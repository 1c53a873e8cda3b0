"""The rotation that spreads a language model's outliers over all channels before they are quantized."""

import math

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels.bounded import slack


def hadamard(x: Array, *, size: int) -> Array:
    """The orthonormal Walsh-Hadamard transform of each group of `size` elements along the last axis.

        y[k] = sum over t of x[t] * (-1)^(the number of bits that k and t share) / sqrt(size)

    >>> hadamard(np.array([1.0, 2, 3, 4]), size=4)
    array([ 5., -1., -2.,  0.])
    """
    if size < 1 or size & (size - 1) or x.shape[-1] % size:
        raise ValueError(f"size is {size}, expected a power of two that divides {x.shape[-1]}")
    y = widen(x)
    for bit in range(size.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << bit)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    y = y.reshape(x.shape) / math.sqrt(size)
    return slack(y, lambda: y)  # A runtime also rounds the square root.
