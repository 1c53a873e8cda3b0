"""`refkern ops`: what is supported?"""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from refkern.formats import FORMAT_NAMES, load_format
from refkern.reporting.report import Report


@dataclass
class OpsReport(Report):
    names: dict[str, list[str]]

    def to_json(self) -> dict[str, Any]:
        return dict(self.names)

    def format_body(self) -> Iterable[str]:
        for format, names in self.names.items():
            yield f"{format}: {len(names)} ops\n" + textwrap.indent(textwrap.fill(" ".join(names), 100), "  ")


def ops() -> OpsReport:
    """The ops of each format that have an adapter."""
    return OpsReport(
        [], {name: sorted({adapter.op for adapter in load_format(name).registry}) for name in FORMAT_NAMES}
    )
