"""Order the source tensors that may match a converted one by their distance from it."""

from collections.abc import Iterable, Iterator

from refkern.analysis.equivalence.layouts import Layout, LayoutSearch
from refkern.analysis.equivalence.trace import TensorRecord
from refkern.analysis.equivalence.values import is_float_array, is_numeric_array
from refkern_kernels._arrays import Array

# In units of `compute_distance`. These can cost resolution, but decide no verdict.
NOISY_DISTANCE = 0.5  # Unrelated tensors are farther apart.
FLOAT_DISTANCE = 0.01  # Float rounding leaves a match nearer.
_CERTAIN_DISTANCE = 1e-4  # The search need not go on.
_MAX_PROPOSALS = 3


def rank_candidates(
    value: Array, candidates: Iterable[TensorRecord], max_distance: float
) -> Iterator[tuple[TensorRecord, Layout]]:
    """The candidates within `max_distance`. One that is nearly equal comes at once, and the rest nearest first."""
    search, is_float = LayoutSearch(value), is_float_array(value)
    seen: set[TensorRecord] = set()
    near: list[tuple[float, int, TensorRecord, Layout]] = []
    certain_count = 0
    for source in candidates:
        other = source.value
        if source in seen or not is_numeric_array(other) or other.size != value.size:
            continue
        seen.add(source)
        distance, layout = search.find_nearest_layout(other)
        if is_float != is_float_array(other) and (distance > 0 or value.size == 1):
            continue
        if distance <= _CERTAIN_DISTANCE and certain_count < _MAX_PROPOSALS:
            certain_count += 1
            yield source, layout
        elif distance <= max_distance:
            near.append((distance, len(near), source, layout))
    distinct = {distance: (position, source, layout) for distance, position, source, layout in reversed(near)}
    # Noise decides among distances that are nearly equal, so there the order of the candidates does.
    least = 1.5 * min(distinct, default=0)
    for distance in sorted(distinct, key=lambda x: (max(x, least), distinct[x][0]))[:_MAX_PROPOSALS]:
        yield distinct[distance][1:]
