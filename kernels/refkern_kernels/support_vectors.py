"""Support vector machines with several classes, which decide between each pair of classes first."""

from collections.abc import Callable

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels.bounded import Bounded, bounded_by

_TOLERANCE, _MAX_ITERATIONS = 0.005, 100  # As in LIBSVM, which trains these models.


def pair_weights(coefficients: Array, classes: Array) -> Array:
    """The weight of each support vector in the decision between classes i < j, as [vectors, pairs].

    coefficients[:, v] holds vector v's weight against each class but its own, classes[v].

    >>> pair_weights(np.array([[1.0, 2, 3], [4, 5, 6]]), np.arange(3))
    array([[1., 4., 0.],
           [2., 0., 5.],
           [0., 3., 6.]])
    """
    i, j = np.triu_indices(len(coefficients) + 1, 1)
    own_class = classes[:, None]
    return np.where(own_class == i, coefficients[j - 1].T, np.where(own_class == j, coefficients[i].T, 0))


def _bound_pair_coupling(kernel: Callable[..., Array], wins: Bounded, *, classes: int) -> Bounded:
    """Rounding may change the iteration count by one."""
    error = _TOLERANCE + wins.error.sum(1, keepdims=True)
    return Bounded(kernel(wins.value, classes=classes), error, wins.arithmetic)


@bounded_by(_bound_pair_coupling)
def couple_pairs(wins: Array, *, classes: int) -> Array:
    """Class probabilities p[N, classes] from the probabilities wins[N, pairs] that class i beats class j, for i < j.

        p minimizes the sum over i != j of (r[j, i] p[i] - r[i, j] p[j])^2 = p Q p,  with sum(p) = 1

    This is the second method of Wu, Lin and Weng, Probability Estimates for Multi-class Classification
    by Pairwise Coupling (2004): improve one p[t] at a time until all of Q p is equal.

    >>> couple_pairs(np.array([[0.75]]), classes=2).round(2)
    array([[0.75, 0.25]])
    """
    r, (i, j) = np.zeros((len(wins), classes, classes)), np.triu_indices(classes, 1)
    r[:, i, j], r[:, j, i] = wins, 1 - wins
    q = np.eye(classes) * (r * r).sum(1)[:, None] - r * r.swapaxes(1, 2)
    p = np.full((len(wins), classes), 1 / classes)

    def compute_residual() -> Array:
        gradient = np.einsum("nij,nj->ni", q, p)
        return gradient - (p * gradient).sum(1, keepdims=True)

    for _ in range(_MAX_ITERATIONS):
        is_unconverged = np.abs(compute_residual()).max(1) >= _TOLERANCE / classes
        if not is_unconverged.any():
            break
        for t in range(classes):
            p[:, t] -= is_unconverged * compute_residual()[:, t] / q[:, t, t]
            p /= p.sum(1, keepdims=True)
    return p
