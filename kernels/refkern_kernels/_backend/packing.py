"""The choice of an accumulator dtype, and weights converted to that dtype for BLAS."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array, is_float

_MIN_CHUNK_LENGTH = 128  # Splitting a sum into shorter chunks costs more than float32 saves.
_MAX_TRANSPOSED_ELEMENTS = 1 << 16


def largest_magnitude(x: Array) -> int:
    """The maximum absolute value in an integer array, and at least 1."""
    return max(-int(x.min(initial=0)), int(x.max(initial=0)), 1)


def exact_carrier(largest_product: int, terms: int) -> tuple[Any, int]:
    """The fastest dtype that accumulates integer products exactly, and the maximum number of terms per chunk.

    float32 represents every integer up to 2^24, and float64 up to 2^53. While the absolute values of the
    products sum to no more than that, no partial sum is rounded, in whatever order BLAS adds.

    >>> exact_carrier(255 * 127, 4608)
    (<class 'numpy.float32'>, 518)
    """
    if largest_product * terms > 2**53:
        return np.int64, terms
    chunk_length = 2**24 // largest_product
    return (np.float32, chunk_length) if chunk_length >= min(terms, _MIN_CHUNK_LENGTH) else (np.float64, terms)


class PackedWeights:
    """A layer's weights [outputs, ...], which are converted to an accumulator dtype as a whole or tile by tile."""

    _function: np.ufunc | None = None
    _float_dtype: DTypeLike = np.float64

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reduction_length = math.prod(array.shape[1:])
        self._cache: dict[Any, Array] = {}

    @functools.cached_property
    def _matrix(self) -> Array:
        """[outputs, reduction length]."""
        # BLAS reads a transposed matrix in place, and transposing a large one takes longer than the product.
        if self.array.ndim == 2 and self.array.size > _MAX_TRANSPOSED_ELEMENTS and self.array.flags.f_contiguous:
            return self.array
        return np.ascontiguousarray(self.array).reshape(self.shape[0], self.reduction_length)

    @functools.cached_property
    def max_magnitude(self) -> int:
        return largest_magnitude(self.array)

    def map(self, function: np.ufunc, float_dtype: DTypeLike = np.float64) -> PackedWeights:
        """`function` of each weight, evaluated as it is converted. Its products are added in `float_dtype`."""
        mapped = PackedWeights(self.array)
        mapped._matrix, mapped._function, mapped._float_dtype = self._matrix, function, float_dtype
        return mapped

    def select_accumulator(self, x: Array) -> tuple[Any, int]:
        """The accumulator dtype for products of `x` and these weights, and its maximum chunk length."""
        if is_float(self.dtype) or is_float(x.dtype):
            return self._float_dtype, self.reduction_length
        # For a small product, scanning x costs more than float32 saves, so its dtype gives the limit.
        is_small = x.itemsize <= 2 and x.size * self.shape[0] <= 1 << 14
        max_input = 1 << 16 if is_small else largest_magnitude(x)
        return exact_carrier(max_input * self.max_magnitude, self.reduction_length)

    def convert_columns(self, dtype: Any, group_count: int, columns: slice) -> Array:
        """[groups, reduction length, `columns` of each group's outputs]: the right operands of the matrix products."""
        by_group = self._matrix.reshape(group_count, self.shape[0] // group_count, self.reduction_length)
        return self._convert(by_group[:, columns], dtype).swapaxes(1, 2)

    def pack_matrices(self, dtype: Any, group_count: int) -> Array:
        """`convert_columns` for all columns, cached."""
        if (dtype, group_count) not in self._cache:
            self._cache[dtype, group_count] = self.convert_columns(dtype, group_count, slice(None))
        return self._cache[dtype, group_count]

    def pack_depthwise(self, dtype: Any) -> Array:
        """[taps, outputs], contiguous."""
        if dtype not in self._cache:
            self._cache[dtype] = self._convert(self._matrix.T.copy(), dtype)
        return self._cache[dtype]

    def _convert(self, weights: Array, dtype: Any) -> Array:
        return self._function(weights, dtype=dtype) if self._function else weights.astype(dtype, copy=False)


type Weights = Array | PackedWeights


def unpack_weights(w: Weights) -> Array:
    return w.array if isinstance(w, PackedWeights) else w
