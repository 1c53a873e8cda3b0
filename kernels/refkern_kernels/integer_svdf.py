"""SVDF in integer arithmetic: 8-bit inputs and weights, and a memory of 8 or 16 bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refkern_kernels._arrays import Array, get_integer_range
from refkern_kernels._backend.jit import clamp
from refkern_kernels._backend.loops import map_elements
from refkern_kernels._backend.packing import PackedWeights
from refkern_kernels._overflow import check_register
from refkern_kernels.products import dense
from refkern_kernels.quantization import Encoding, saturate
from refkern_kernels.rounding import DOUBLE, double_rounding


def integer_svdf(
    w: Array, filters: Array, bias: Array | None, *, rank: int, encodings: tuple[Encoding, ...], scales: tuple[Any, Any]
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """`recurrent.svdf` on quantized values, as a function from (x, memory) to (y, new memory).

        features[b, f] = rescale(sum over i of w[f, i] * x[b, i])
        y[b, u] = rescale(bias[u] + sum over k < rank and t of filters[u * rank + k, t] * memory[b, u * rank + k, t])

    The features are first appended to the memory, and both rescalings are a `double_rounding`. `encodings` are those
    of x, the memory and y, and `scales` those of w and the filters.

    >>> ones = (Encoding(np.float32(1), 0, np.dtype(np.int8)),) * 3
    >>> step = integer_svdf(np.array([[3]]), np.array([[10, 1]]), None, rank=1, encodings=ones, scales=(1, 1))
    >>> step(np.array([[1]], np.int8), np.array([[[1, 2]]], np.int8))
    (array([[23]], dtype=int8), array([[[2, 3]]], dtype=int8))
    """
    if rank < 1 or not w.ndim == filters.ndim == 2 or len(w) != len(filters) or len(w) % rank or not filters.size:
        raise ValueError(
            f"w has shape {w.shape} and filters {filters.shape}, "
            f"expected non-empty matrices with units * rank rows each, for rank {rank}"
        )
    if not w.dtype.kind == filters.dtype.kind == "i":
        raise NotImplementedError(f"an integer SVDF with {w.dtype} weights and {filters.dtype} filters")
    source, state, target = encodings
    weights, unit_filters = PackedWeights(w), filters.reshape(len(w) // rank, -1).astype(np.int64)
    # Each zero point contributes a constant to its accumulator.
    feature_offsets = -source.zero_point * w.sum(axis=1, dtype=np.int64)
    output_offsets = -state.zero_point * unit_filters.sum(axis=1)
    output_offsets += 0 if bias is None else bias  # In place, so that a bias of another shape is an error.
    # Runtimes clamp a feature before they add its zero point, so a large feature wraps around.
    to_state = _build_requantizer(source, scales[0], state, clamp_first=True)
    to_output = _build_requantizer(state, scales[1], target, clamp_first=False)
    saturate_state = partial(saturate, dtype=state.dtype)

    def run_step(x: Array, memory: Array) -> tuple[Array, Array]:
        if x.shape[1:] != w.shape[1:]:
            raise ValueError(f"x has shape {x.shape}, expected [batch, {w.shape[1]}]")
        if memory.shape != (len(x), *filters.shape):
            raise ValueError(f"memory has shape {memory.shape}, expected {(len(x), *filters.shape)}")
        features = to_state(dense(x, weights, feature_offsets))
        check_register("state", features, state.dtype, saturate_state, is_emulated=True)
        memory = np.concatenate([memory[:, :, 1:], features[:, :, None]], axis=2, dtype=state.dtype, casting="unsafe")
        accumulators = np.vecdot(memory.reshape(len(x), *unit_filters.shape), unit_filters) + output_offsets
        check_register("accumulator", accumulators, np.int32, to_output, is_emulated=True)
        wrapped = accumulators.astype(np.int32).astype(np.int64)  # Runtimes accumulate in int32.
        return to_output(wrapped).astype(target.dtype), memory

    return run_step


def _build_requantizer(
    source: Encoding, weight_scale: Any, target: Encoding, *, clamp_first: bool
) -> Callable[[Array], Array]:
    """The function from accumulators to `target`. With `clamp_first`, it clamps before adding the zero point."""
    q, e = DOUBLE.derive(source.scale, weight_scale, target.scale)
    low, high = (limit - (0 if clamp_first else target.zero_point) for limit in get_integer_range(target.dtype))
    constants = np.array([q, e, low, high, target.zero_point], np.int64).tolist()
    return lambda accumulators: map_elements(_requantize, accumulators, *constants, dtype=np.int64)


def _requantize(accumulator: Array, q: int, e: int, low: int, high: int, zero_point: int) -> Array:
    return clamp(double_rounding(accumulator, q, e), low, high) + zero_point
