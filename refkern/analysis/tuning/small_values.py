"""Find the small values of an output, such as scores beside boxes in pixels, whichever ops have put them there."""

from collections.abc import Iterator

import numpy as np

from refkern.analysis.equivalence.output_parts import MIN_RANGE_RATIO
from refkern.analysis.equivalence.values import find_signal_elements
from refkern_kernels._arrays import Array

_MIN_SLICE_SIZE = 8  # Fewer values can be small by chance.
_MIN_SLICE_FRACTION = 1 / 8  # Fewer small slices are taken for inactive channels.

type SliceIndex = tuple[slice | Array, ...]


def iter_small_slices(output: Array) -> Iterator[SliceIndex]:
    """For each axis, the slices whose largest magnitude is under 1 / `MIN_RANGE_RATIO` of that of every other slice."""
    magnitudes = np.where(find_signal_elements(output), np.abs(output.astype(float)), 0)
    if magnitudes.max(initial=0) <= 1:  # Probabilities are small because their class is absent.
        return
    for axis, size in enumerate(output.shape):
        if output.size < _MIN_SLICE_SIZE * size:
            continue
        peaks = np.moveaxis(magnitudes, axis, 0).reshape(size, -1).max(axis=1)
        ordered = np.sort(peaks[peaks > 0])
        below_gap = ordered[:-1][ordered[1:] > MIN_RANGE_RATIO * ordered[:-1]].max(initial=0)
        if np.count_nonzero(ordered <= below_gap) >= _MIN_SLICE_FRACTION * size:
            yield (*[slice(None)] * axis, np.flatnonzero(peaks <= below_gap))
