"""Lay out one value per op on a logarithmic scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Heights in pixels from the top. Zero and the non-finite values have no logarithm, so each gets a line of its own.
_NON_FINITE, _TOP, _BOTTOM, _ZERO = 10, 36, 176, 202


@dataclass
class Plot:
    points: dict[int, tuple[float, float]]  # By index among the values: percent from the left, and height.
    ticks: list[tuple[float, str]]
    labelled: list[tuple[float, int]]  # Percent from the left, and the index to label there.
    bound: float | None


def build_log_plot(values: Sequence[float | None], bound: float | None = None) -> Plot | None:
    """None if every value is missing."""
    present = {index: float(value) for index, value in enumerate(values) if value is not None}
    if not present:
        return None
    exponents = [math.log10(value) for value in [*present.values(), bound or 0] if 0 < value < math.inf] or [0]
    low, high = math.floor(min(exponents)), math.ceil(max(exponents))
    low -= low == high
    step = math.ceil((high - low) / 5)
    low, high = step * math.floor(low / step), step * math.ceil(high / step)

    def scale_exponent(exponent: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * (exponent - low) / (high - low), 1)

    def get_y(value: float) -> float:
        return _NON_FINITE if not math.isfinite(value) else scale_exponent(math.log10(value)) if value > 0 else _ZERO

    def get_x(index: int) -> float:
        return round(100 * (index + 0.5) / len(values), 2)

    points = {index: (get_x(index), get_y(value)) for index, value in present.items()}
    used = {point[1] for point in points.values()}
    ticks = [(scale_exponent(e), f"{10.0**e:g}" if abs(e) < 4 else f"1e{e}") for e in range(low, high + 1, step)]
    ticks += [tick for tick in [(_NON_FINITE, "NaN, inf"), (_ZERO, "0")] if tick[0] in used]
    stride = next(s for e in range(10) for m in (1, 2, 5) if 7 * (s := m * 10**e) >= len(values))
    labelled = [(get_x(index), index) for index in range(0, len(values), stride)]
    return Plot(points, ticks, labelled, get_y(bound) if bound else None)
