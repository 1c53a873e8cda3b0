"""Recompute the accumulators of an 8-bit layer, to recognize their saturation or overflow."""

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch
from refkern.execution.integer_layer import Indices, IntegerLayer
from refkern_kernels._arrays import Array, is_float

_MAX_RECOMPUTED_ELEMENTS = 256


def has_pair_sum_saturation(layer: IntegerLayer, mismatch: Mismatch, output_dtype: np.dtype) -> bool:
    """Whether the wrong values are those of AVX2's uint8 by int8 product, which clamps each pair's sum to 16 bits."""
    if not _is_8_bit_layer(layer, mismatch):
        return False
    shape, (low, high) = mismatch.mask.shape, layer.get_output_range(output_dtype)
    resolution = mismatch.error_bound if is_float(output_dtype) else np.broadcast_to(1.0, shape)
    # Where the expected value is clamped, its accumulator is unknown.
    is_unclamped = (mismatch.expected > low + resolution / 2) & (mismatch.expected < high - resolution / 2)
    if not (mismatch.mask & is_unclamped).any():
        return False
    indices = _sample_indices(mismatch.mask & is_unclamped)
    multiplier = np.broadcast_to(layer.get_output_stage(shape)[0], shape)[indices]
    tolerance = 0 if output_dtype == np.int32 else resolution[indices]
    for x, weights in layer.gather_factors(indices):
        errors = _compute_saturation_errors(x, weights)
        predicted = (mismatch.expected[indices] + errors * multiplier).clip(low, high)
        if errors.all() and np.all(np.abs(predicted - mismatch.actual[indices]) <= tolerance):
            return True
    return False


def has_int32_overflow(layer: IntegerLayer, mismatch: Mismatch) -> bool:
    """Whether the exact sum of products and bias is outside the int32 range at the mismatched elements."""
    if layer.bias is None or layer.bias.dtype != np.int32 or not _is_8_bit_layer(layer, mismatch):
        return False
    indices = _sample_indices(mismatch.mask)
    channels = indices[layer.channel_axis]
    x, weights = (factors.astype(np.int64) for factors in next(layer.gather_factors(indices)))
    input_offset, weight_offsets = layer.get_factor_offsets(channels)
    accumulators = ((x - input_offset) * (weights - weight_offsets)).sum(axis=1) + layer.bias.ravel()[channels]
    return bool(np.all(accumulators != accumulators.astype(np.int32)))


def _is_8_bit_layer(layer: IntegerLayer, mismatch: Mismatch) -> bool:
    factors = layer.input, layer.weights
    return mismatch.mask.ndim >= 2 and all(x.ndim >= 2 and x.dtype in (np.int8, np.uint8) for x in factors)


def _sample_indices(mask: Array) -> Indices:
    flat_indices = np.flatnonzero(mask)
    stride = -(-flat_indices.size // _MAX_RECOMPUTED_ELEMENTS)
    return np.unravel_index(flat_indices[::stride], mask.shape)


def _compute_saturation_errors(x: Array, weights: Array) -> Array:
    """What the clamp adds to each accumulator. A kernel first adds 128 to int8 inputs, since they must be unsigned."""
    products = (x.astype(np.int64) + 128 * (x.dtype == np.int8)) * weights
    pair_sums = np.add.reduceat(products, np.arange(0, x.shape[1], 2), axis=1)
    return np.asarray((pair_sums.clip(-(2**15), 2**15 - 1) - pair_sums).sum(axis=1))
