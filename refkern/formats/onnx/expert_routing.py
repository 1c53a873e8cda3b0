"""Select the experts of each token for MoE and QMoE, and accept any valid resolution of a tie."""

from collections.abc import Callable

import numpy as np

from refkern.execution.op_context import OpContext
from refkern_kernels._arrays import Array, widen
from refkern_kernels.bounded import Bounded, value_of
from refkern_kernels.experts import mixture_of_experts
from refkern_kernels.probability import softmax
from refkern_kernels.selection import top_k

Expert = Callable[[int, Array], Array]
_SOFTMAX_ERROR_UNITS = 4  # A runtime may rank rounded probabilities, so logits this many units apart can tie.


def route_tokens(
    op: OpContext, x: Array, logits: Array, router_weights: Array | None, expert: Expert, *, k: int, normalize: bool
) -> Array:
    """Mix the outputs of each token's k experts with the largest logits.

    Their weights are `router_weights`, or else the softmax of all logits. `normalize` scales them to a sum of 1.
    """
    tokens = x.reshape(-1, x.shape[-1])
    if logits.ndim != 2 or len(logits) != len(tokens) or not 1 <= k <= logits.shape[1]:
        raise ValueError(f"router_probs has shape {logits.shape}, expected {len(tokens)} rows of at least k={k} >= 1")
    if router_weights is not None and router_weights.shape != logits.shape:
        raise ValueError(f"router_weights has shape {router_weights.shape}, expected {logits.shape}")
    all_weights = softmax(logits, axis=1) if router_weights is None else widen(router_weights)

    def mix_experts(rows: slice | list[int], selected: Array) -> Array:
        weights = np.take_along_axis(all_weights[rows], selected, 1)
        if normalize:
            total = weights.sum(axis=1, keepdims=True)
            weights = weights / np.where(total == 0, 1.0, total)
        return mixture_of_experts(tokens[rows], selected, weights, expert)

    # Of equal logits, ONNX Runtime's CPU kernels select the last.
    selected = logits.shape[1] - 1 - top_k(value_of(logits)[:, ::-1], k, axis=1)[1]
    captured = op.captured_outputs[0] if op.captured_outputs else None
    if isinstance(logits, Bounded) and isinstance(captured, np.ndarray) and captured.shape == x.shape:
        actual = captured.reshape(tokens.shape).astype(float)
        is_required, is_eligible = _find_eligible_experts(logits, k)
        for token in np.flatnonzero((is_eligible.sum(axis=1) > k) & np.isfinite(actual).all(axis=1)).tolist():
            eligible = np.flatnonzero(is_eligible[token])
            outputs = np.concatenate([value_of(expert(index, tokens[[token]])) for index in eligible.tolist()])
            fitted = eligible[_fit_selection(outputs, actual[token], is_required[token, eligible], k)]
            candidates = np.stack([selected[token], fitted])
            distances = np.abs(value_of(mix_experts([token, token], candidates)) - actual[token]).sum(axis=1)
            selected[token] = candidates[distances.argmin()]
    return mix_experts(slice(None), selected).reshape(x.shape)


def _find_eligible_experts(logits: Bounded, k: int) -> tuple[Array, Array]:
    """Masks of the experts that every correct runtime selects, and of those that one may select."""
    shifted = logits - logits.value.max(axis=1, keepdims=True)
    margin = shifted.error + _SOFTMAX_ERROR_UNITS * logits.arithmetic.unit
    low, high = shifted.value - margin, shifted.value + margin
    kth_low = np.sort(low, axis=1)[:, [-k]]
    next_high = np.sort(high, axis=1)[:, [max(high.shape[1] - k - 1, 0)]]
    return low > next_high, high >= kth_low


def _fit_selection(outputs: Array, actual: Array, is_required: Array, k: int) -> Array:
    """The indices of the k rows of `outputs` that `actual` is a weighted sum of.

    Least squares gives the other rows a coefficient of 0, so the subsets need not be enumerated.
    """
    coefficients = np.linalg.lstsq(np.nan_to_num(outputs.T, posinf=0, neginf=0), actual)[0]
    return top_k(np.where(is_required, np.inf, np.abs(coefficients)), k, axis=0)[1]
