"""Attention and its supporting ops. Tensors are [batch, heads, positions, features]."""

from typing import Any, NamedTuple

import numpy as np

from refkern_kernels._arrays import Array, check_allocation_size, check_broadcast_size, widen
from refkern_kernels.bounded import slack
from refkern_kernels.probability import softmax


class Attended(NamedTuple):
    """The result of `attention`, then the [batch, heads, queries, keys] intermediate values."""

    output: Array
    scores: Array
    capped: Array
    masked: Array
    weights: Array


def split_heads(x: Array, heads: int) -> Array:
    """View [batch, positions, heads * features] as [batch, heads, positions, features].

    >>> split_heads(np.zeros((1, 5, 6)), 2).shape
    (1, 2, 5, 3)
    """
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"x has shape {x.shape}, expected [batch, positions, heads * features] with {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    """The inverse of `split_heads`.

    >>> join_heads(np.zeros((1, 2, 5, 3))).shape
    (1, 5, 6)
    """
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def band(queries: int, keys: int, *, offset: Any, before: int | None, after: int | None) -> Array:
    """Which keys each query attends to, as [batch or 1, 1, queries, keys].

        visible[b, 0, i, j] = -before <= j - (offset[b] + i) <= after

    `offset` counts the keys that precede the first query, and None means no limit on that side. Causal attention
    has after = 0.

    >>> band(2, 4, offset=1, before=1, after=0)[0, 0].astype(int)
    array([[1, 1, 0, 0],
           [0, 1, 1, 0]])
    """
    check_allocation_size((np.size(offset), queries, keys))
    distance = np.arange(keys) - np.arange(queries)[:, None] - np.reshape(offset, (-1, 1, 1, 1))
    return (distance >= (-np.inf if before is None else -before)) & (distance <= (np.inf if after is None else after))


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Array | None = None,
    visible: Array | None = None,
    sink: Array | None = None,
) -> Attended:
    """Each query takes a mean of the values, weighted by how well it matches their keys.

        y[b, h, i] = sum over visible j of softmax(scale * q[b, h, i] . k[b, g, j] + bias[b, h, i, j]) * v[b, g, j]

    k and v may have fewer heads than q; then neighbouring heads h share one g. The scale defaults to
    1 / sqrt(features). A `softcap` c replaces each score s by c * tanh(s / c) before the bias. `sink` [heads]
    is the score of an extra key whose value is zero. A query with no visible key gives zeros.

    ONNX masks a key with -inf. ONNX Runtime's BERT ops add -10000, so a fully masked query attends to all keys.

    >>> q, v = np.zeros((1, 1, 3, 1)), np.array([2.0, 4, 9]).reshape(1, 1, 3, 1)
    >>> attention(q, q, v, visible=band(3, 3, offset=0, before=None, after=0)).output.ravel()
    array([2., 3., 5.])
    """
    if not q.ndim == k.ndim == 4 or k.shape[:3] != v.shape[:3] or len(q) != len(k) or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, "
            "expected rank 4, one batch size, and matching heads and key positions"
        )
    scores = _multiply_grouped_heads(q, k.swapaxes(2, 3)) * (q.shape[3] ** -0.5 if scale is None else scale)
    capped = softcap * np.tanh(scores / softcap) if softcap else scores
    masked = capped if bias is None else capped + np.broadcast_to(bias, scores.shape)
    if visible is not None:
        masked = np.where(np.broadcast_to(visible, scores.shape), masked, -np.inf)
    if sink is None:
        weights = softmax(masked, axis=-1)
    else:
        extra = np.broadcast_to(sink.reshape(-1, 1, 1), (*scores.shape[:3], 1))
        weights = softmax(np.concatenate([masked, extra], axis=-1), axis=-1)[..., :-1]
    if (is_fully_masked := (masked == -np.inf).all(axis=-1, keepdims=True)).any():
        weights = np.where(is_fully_masked, 0.0, weights)
    return Attended(_multiply_grouped_heads(weights, v), scores, capped, masked, weights)


def _multiply_grouped_heads(a: Array, b: Array) -> Array:
    """a @ b, where each head of b is shared by several neighbouring heads of a."""
    shape = check_allocation_size((*a.shape[:3], b.shape[3]))
    rows = widen(a).reshape(len(a), b.shape[1], a.shape[1] // b.shape[1] * a.shape[2], a.shape[3])
    return (rows @ widen(b)).reshape(shape)


def rotate(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Rotary position embedding: rotate pairs of features by angles that depend on the position.

        (a, b) -> (a * cos - b * sin, a * sin + b * cos)

    cos and sin are [..., n] and broadcast against x. Pair i is features (i, i + n), or if `interleaved`
    (2 i, 2 i + 1). Features from 2 n on are unchanged.

    >>> rotate(np.array([1.0, 2, 3]), np.zeros(1), np.ones(1), interleaved=False)
    array([-2.,  1.,  3.])
    """
    x, n = widen(x), cos.shape[-1]
    if 2 * n > x.shape[-1] or cos.shape != sin.shape:
        raise ValueError(
            f"cos has shape {cos.shape} and sin {sin.shape}, "
            f"expected equal shapes with at most {x.shape[-1] // 2} angles"
        )
    a, b = (x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2]) if interleaved else (x[..., :n], x[..., n : 2 * n])
    rotated = np.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    return np.concatenate([rotated.reshape(*x.shape[:-1], 2 * n), x[..., 2 * n :]], axis=-1)


def remember(memory: Array, k: Array, v: Array, *, decay: Array | None, rate: Array | None) -> Array:
    """One step of linear attention, whose memory maps keys to values and is read as q @ memory.

        decayed = exp(decay) * memory
        memory = decayed + outer(k, v)
        memory = decayed + outer(k, rate * (v - k @ decayed))  with a `rate` (the delta rule)

    memory is [..., key features, value features]. decay broadcasts against k, and rate against v.

    >>> remember(np.array([[4.0]]), np.ones(1), np.array([10.0]), decay=None, rate=np.array([0.5]))
    array([[7.]])
    """
    by_key, by_value = ([x for x in pair if x is not None] for pair in ((k, decay), (v, rate)))
    check_broadcast_size(memory, *(x[..., None] for x in by_key), *(x[..., None, :] for x in by_value))
    decayed = widen(memory) if decay is None else np.exp(widen(decay))[..., None] * memory
    if rate is not None:
        v = rate * (v - (k[..., None, :] @ decayed)[..., 0, :])
    update = widen(k)[..., None] * v[..., None, :]
    return slack(decayed + update, lambda: update)  # Runtimes may apply the rate to k instead.
