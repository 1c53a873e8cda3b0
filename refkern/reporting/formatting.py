"""Numbers, names and tables as report text."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

from refkern.text import escape_line


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten_name(name: str) -> str:
    """Converters join the names of all the ops that they fuse."""
    return escape_line(name if len(name) <= 60 else f"{name[:28]}...{name[-28:]}")


def format_number(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    return f"{value:.6g}" if isinstance(value, float | complex) else escape_line(str(value))


def format_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(escape_line(str(cell)) for cell in row))
    Console(file=(text := io.StringIO()), width=400, markup=False, emoji=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
