"""From scores to probabilities."""

import numpy as np

from refkern_kernels._arrays import Array, widen
from refkern_kernels._backend.tiling import per_slice
from refkern_kernels.bounded import slack


def _subtract_maximum(x: Array, axis: int | tuple[int, ...]) -> Array:
    return widen(x) - x.max(axis=axis, keepdims=True, initial=-np.inf)


@per_slice
def softmax(x: Array, *, axis: int | tuple[int, ...]) -> Array:
    """Turn scores into positive numbers that add up to 1 along `axis`.

        y[i] = exp(x[i] - m) / sum over j of exp(x[j] - m),  with m the largest x[j]

    Only the differences between scores matter. A score that is higher by log(3) is three times as likely:

    >>> softmax(np.array([5.0, 5.0 + np.log(3)]), axis=0)
    array([0.25, 0.75])

    So subtracting m changes nothing in exact arithmetic. In floating point it is what keeps exp from overflowing, as it
    does from 89 on in float32: the largest term becomes exp(0) = 1, and the sum can be neither infinite nor zero.

    >>> softmax(np.array([1000.0, 1000.0, -np.inf]), axis=0)
    array([0.5, 0.5, 0. ])

    A score of -inf gets probability 0, which is how attention masks a position. If a whole row is masked, x - m is
    -inf + inf, and the row is NaN.

    TFLite and TensorFlow use the last axis, and TFLite multiplies x by `beta` first. ONNX uses one axis
    from opset 13, and before that all the axes from `axis` on, taken together.
    """
    weights = np.exp(_subtract_maximum(x, axis))
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


@per_slice
def log_softmax(x: Array, *, axis: int | tuple[int, ...]) -> Array:
    """The logarithm of `softmax`, which stays finite where the probability itself would round to 0.

        y[i] = x[i] - m - log(sum over j of exp(x[j] - m))

    >>> log_softmax(np.array([0.0, -1000.0]), axis=0)
    array([    0., -1000.])
    """
    shifted = _subtract_maximum(x, axis)
    # Keeping the largest term, 1, out of the sum keeps the others from being lost to rounding. Runtimes include it.
    is_maximum = shifted == 0
    others = np.where(is_maximum, 0, np.exp(shifted)).sum(axis, keepdims=True) + (
        is_maximum.sum(axis, keepdims=True) - 1
    )
    return shifted - slack(np.log1p(others), lambda: x.size / max(others.size, 1) / 2 + 8)
