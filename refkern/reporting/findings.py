"""A finding holds facts, as the fields of one dataclass per kind. Its text is rendered last, from those."""

import abc
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from refkern.ir.graph import Node
from refkern.ir.source_location import SourceLocation
from refkern.text import escape_line, indent_continuation_lines
from refkern_kernels._arrays import Array

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
# The party at fault. Anything but "unknown" needs an experiment that shows it.
Attribution = Literal["model", "converter", "quantizer", "kernel", "optimizer", "unknown"]


@dataclass(frozen=True)
class NodeRef:
    """A node as a report identifies it."""

    index: int
    op: str
    name: str
    iteration: int | None = None
    location: SourceLocation | None = field(default=None, compare=False)

    @staticmethod
    def from_node(node: Node, iteration: int | None = None) -> NodeRef:
        return NodeRef(node.index, node.op, node.name, iteration, node.location)

    def to_json(self) -> dict[str, Any]:
        iteration = {} if self.iteration is None else {"iteration": self.iteration}
        return {"index": self.index, "op": self.op, "name": self.name, **iteration}


@dataclass(frozen=True)
class Occurrence:
    """Where, among several samples or steps, a finding was worst."""

    sample: str | int | None  # A file name or an index.
    affected_count: int
    sample_count: int
    step: int | None  # Counted from 1.

    def to_json(self) -> dict[str, Any]:
        samples = {} if self.sample is None else {"sample": self.sample, "sample_count": self.affected_count}
        return samples | ({} if self.step is None else {"step": self.step})

    def __str__(self) -> str:
        step = "" if self.step is None else f"step {self.step}"
        if self.sample is None:
            return f"It first occurs in {step}."
        worst = f"sample {self.sample}" + (step and f", {step}")
        return f"It occurs in {self.affected_count:,} of {self.sample_count:,} samples; the worst is {worst}."


@dataclass(kw_only=True, eq=False)
class Finding(abc.ABC):
    """A subclass sets `kind`, adds the fields that its message needs, and may change the defaults below."""

    kind: ClassVar[str]
    severity: Severity = "error"
    attribution: Attribution = "unknown"
    nodes: list[NodeRef] = field(default_factory=list)  # The faulty node first.
    occurrence: Occurrence | None = None

    @abc.abstractmethod
    def format_lines(self) -> Iterable[str]:
        """The first line stands alone. Further lines give the evidence and what to do next."""

    def get_json_fields(self) -> dict[str, Any]:
        """The JSON keys that this kind adds to the common ones."""
        return {}

    def get_subject(self) -> Hashable:
        """Equal for the findings of several samples that report one fault."""
        return self.kind, *((node.index, node.op, node.name) for node in self.nodes[:1])

    def get_faulty_nodes(self) -> dict[NodeRef, float | None]:
        """The ops that the HTML report marks, each with its own error as a multiple of its bound, if known."""
        return dict.fromkeys(self.nodes[:1], self.get_error_ratio())

    def get_mismatch_mask(self) -> Array | None:
        """Which elements of the first node's output are wrong, for the heat map of the HTML report."""
        return None

    def get_error_ratio(self) -> float | None:
        """The first node's error as a multiple of its bound, for the plot of the HTML report."""
        return None

    def get_source_location(self) -> SourceLocation | None:
        """Where the faulty op comes from in the user's code."""
        return self.nodes[0].location if self.nodes else None

    @property
    def message(self) -> str:
        lines = list(self.format_lines())
        if location := self.get_source_location():
            subject = f"op {self.nodes[0].index} {self.nodes[0].op}" if self.nodes else "the op"
            lines.insert(1, escape_line(f"Source: {subject}, from {location}."))
        if self.occurrence:
            lines.insert(1, escape_line(str(self.occurrence)))
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        nodes = [node.to_json() for node in self.nodes]
        keys: dict[str, Any] = {"severity": self.severity, "kind": self.kind, "message": self.message, "nodes": nodes}
        if self.severity == "error" or self.attribution != "unknown":
            keys["attribution"] = self.attribution
        if location := self.get_source_location():
            keys["source_location"] = location.to_json()
        if self.occurrence:
            keys |= self.occurrence.to_json()
        return keys | self.get_json_fields()

    def __str__(self) -> str:
        return indent_continuation_lines(f"{self.severity}: {self.message}")


@dataclass(kw_only=True, eq=False)
class InputNote(Finding):
    """How an input was obtained or converted."""

    kind = "input"
    severity: Severity = "note"
    text: str

    def format_lines(self) -> Iterable[str]:
        yield self.text


def build_notes(texts: Iterable[str]) -> list[Finding]:
    return [InputNote(text=text) for text in texts]
