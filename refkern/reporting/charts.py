"""Data that a report asks the HTML page to plot."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ChartPoint:
    x_label: str
    value: float
    tooltip: str = ""


@dataclass(frozen=True)
class Chart:
    """Evenly spaced points, in the given order, on a logarithmic y axis."""

    title: str
    caption: str
    x_title: str
    points: Sequence[ChartPoint]
    limit: float | None = None  # Drawn as a dashed line. Points above it are marked.
    is_percentage: bool = True  # Whether the values are fractions, to be shown as percentages.
