"""Large values dominate an output's RMS error, as boxes in pixels do, and hide the loss of the scores beside them."""

import itertools
from collections.abc import Sequence

import numpy as np

from refkern_kernels._arrays import Array

MIN_RANGE_RATIO = 10  # Between values that share a scale, for the smaller to count as hidden. It costs over 3 bits.

type Part = tuple[slice, ...]


def find_small_parts(output: Array, operand_shapes: Sequence[tuple[int, ...]]) -> list[Part | None]:
    """For each operand of the concatenation `output`, its index if its values are far below the largest."""
    shapes = operand_shapes if all(len(shape) == output.ndim for shape in operand_shapes) else []
    axes = [axis for axis, size in enumerate(output.shape) if shapes[1:] and sum(s[axis] for s in shapes) == size]
    if not axes:
        return [None] * len(operand_shapes)
    offsets = itertools.accumulate((shape[axes[0]] for shape in shapes), initial=0)
    parts = [(slice(None),) * axes[0] + (slice(*bounds),) for bounds in itertools.pairwise(offsets)]
    limit = np.abs(output).max(initial=0) / MIN_RANGE_RATIO
    return [part if 0 < np.abs(output[part]).max(initial=0) < limit else None for part in parts]
