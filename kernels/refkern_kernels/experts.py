"""A mixture of experts: each token runs through a few of many feed-forward networks."""

from collections.abc import Callable

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels.activation import sigmoid


def swiglu(gate: Array, linear: Array, *, alpha: float, beta: float, limit: float) -> Array:
    """A gated linear unit whose gate is a SiLU.

        g = min(gate, limit)
        y = g * sigmoid(alpha * g) * (clip(linear, -limit, limit) + beta)

    Most models have alpha = 1, beta = 0 and no limit. gpt-oss has 1.702, 1 and 7.

    >>> swiglu(np.array([0.0, 500.0]), np.array([3.0, -500.0]), alpha=1, beta=1, limit=100)
    array([    0., -9900.])
    """
    gate = np.minimum(widen(gate), limit)
    return gate * sigmoid(alpha * gate) * (widen(linear).clip(-limit, limit) + beta)


def mixture_of_experts(x: Array, selected: Array, weights: Array, expert: Callable[[int, Array], Array]) -> Array:
    """Each token's output is a weighted sum of the outputs of its selected experts.

        y[t] = sum over j of weights[t, j] * expert(selected[t, j], x[t])

    x is [tokens, features], and `selected` and `weights` are [tokens, k]. `expert(index, rows)` maps rows of x to rows
    of the same size. It is called once per selected expert, so the weights of the others are never read.

    >>> x, selected, weights = np.array([[1.0], [10.0]]), np.array([[2, 4], [4, 0]]), np.full((2, 2), 0.5)
    >>> mixture_of_experts(x, selected, weights, lambda index, rows: index * rows)
    array([[ 3.],
           [20.]])
    """
    if not selected.size:
        return widen(x)
    outputs = [expert(index, x[np.nonzero(selected == index)[0]]) for index in np.unique(selected).tolist()]
    rows_by_expert = np.argsort(selected, axis=None, kind="stable")
    in_token_order = np.concatenate(outputs)[np.argsort(rows_by_expert).reshape(selected.shape)]
    return (widen(weights)[..., None] * in_token_order).sum(axis=1)
