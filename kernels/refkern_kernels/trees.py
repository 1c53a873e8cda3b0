"""Ensembles of decision trees. All rows traverse all trees together, one level at a time."""

from dataclasses import dataclass, field

import numpy as np

from refkern_kernels._arrays import Array
from refkern_kernels.bounded import averages
from refkern_kernels.indexing import checked

LESS, EQUAL, GREATER, MISSING = range(4)  # How a feature can compare with a threshold.
_MAX_TRAVERSALS_PER_TILE = 1 << 15  # Few enough to stay in the processor's cache.


@dataclass(frozen=True, eq=False)
class Forest:
    """Branches are numbered from 0 and leaves from -1 down, so that leaf i is ~i."""

    roots: Array
    features: Array  # The column that each branch reads.
    thresholds: Array
    children: Array  # [branches, 4]: where each branch leads for LESS, EQUAL, GREATER and MISSING.
    first_votes: Array  # Leaf i casts the votes from first_votes[i] up to first_votes[i + 1].
    vote_targets: Array
    targets: int
    # Pairs branch + 1j * value. A branch that has any tests membership: its values are EQUAL, and all others LESS.
    members: Array = field(default_factory=lambda: np.empty(0, complex))

    def __post_init__(self) -> None:
        checked(self.vote_targets, self.targets)
        level = self.roots
        for _ in range(len(self.features) + 1):
            checked(~level[level < 0], len(self.first_votes) - 1)
            level = np.unique(self.children[checked(level[level >= 0], len(self.features))])
            if not level.size:
                return
        raise ValueError("a tree contains a cycle")


def reach_leaves(x: Array, forest: Forest) -> Array:
    """The leaf at which each row of x[N, F] ends in each tree, as [N, trees].

    >>> stump = Forest(*map(np.array, ([0], [0], [0.5], [[~0, ~0, ~1, ~1]], [0, 1, 2], [0, 0])), targets=1)
    >>> reach_leaves(np.array([[0.5], [0.6], [np.nan]]), stump).ravel()
    array([0, 1, 1])
    """
    position = np.tile(forest.roots, len(x))
    active = np.flatnonzero(position >= 0)
    branch, row_start = position[active], active // max(len(forest.roots), 1) * x.shape[1]
    while active.size:
        value, threshold = x.take(row_start + forest.features.take(branch)), forest.thresholds.take(branch)
        outcome = (value >= threshold).view(np.int8) + (value > threshold)
        if forest.members.size:
            in_set = np.isin(branch + 1j * value, forest.members)
            outcome = np.where(np.isin(branch, forest.members.real), in_set * EQUAL, outcome)
        outcome[np.isnan(value)] = MISSING
        branch = forest.children.take(4 * branch + outcome)
        if (is_leaf := branch < 0).any():
            position[active] = branch
            remaining = np.flatnonzero(~is_leaf)
            active, branch, row_start = active.take(remaining), branch.take(remaining), row_start.take(remaining)
    return ~position.reshape(len(x), len(forest.roots))


@averages(lambda weights, x, *, forest, combine: len(forest.roots))
def tally_votes(weights: Array, x: Array, *, forest: Forest, combine: np.ufunc) -> Array:
    """Combine the weights of the votes that each row of x[N, F] collects, for each target: [N, targets].

        y[n, t] = combine over the trees, and over the votes v for t of the leaf that row n reaches, of weights[v]

    `combine` is np.add, np.fmin or np.fmax. A target without any vote gets 0.

    >>> stump = Forest(*map(np.array, ([0], [0], [0.5], [[~0, ~0, ~1, ~1]], [0, 1, 2], [0, 0])), targets=1)
    >>> tally_votes(np.array([3.0, 7.0]), np.array([[0.0], [1.0]]), forest=stump, combine=np.add).ravel()
    array([3., 7.])
    """
    checked(forest.features, x.shape[1])
    y = np.full((len(x), forest.targets), 0.0 if combine is np.add else np.nan)
    rows = max(_MAX_TRAVERSALS_PER_TILE // max(len(forest.roots), 1), 1)
    for start in range(0, len(x), rows):
        leaves = reach_leaves(np.ascontiguousarray(x[start : start + rows]), forest)
        first = forest.first_votes[leaves]
        counts = forest.first_votes[leaves + 1] - first
        # Each leaf's range of votes, concatenated.
        votes = np.repeat(first.ravel() + counts.ravel() - counts.cumsum(), counts.ravel()) + np.arange(counts.sum())
        row = np.repeat(np.arange(start, start + len(leaves)), counts.sum(1))
        combine.at(y.reshape(-1), row * forest.targets + forest.vote_targets[votes], weights[votes])
    return y if combine is np.add else np.where(np.isnan(y), 0, y)
