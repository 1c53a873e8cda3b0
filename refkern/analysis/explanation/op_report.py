"""The report of `refkern explain OP`."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from refkern.analysis.explanation.catalog import FORMAT_TITLES, Entry, find_entries, find_synonyms, normalize_name
from refkern.analysis.explanation.error_bounds import describe_error_bound
from refkern.analysis.explanation.source import Source
from refkern.execution.registry import Function
from refkern.reporting.report import Report
from refkern_kernels import convolution

# The loop nests that define kernels whose own body is vectorized.
_DEFINITIONS: dict[Function, Function] = {convolution.conv: convolution.conv_by_definition}


@dataclass
class OpReport(Report):
    subject: str  # The name that the user typed.
    entries: list[Entry]

    @property
    def main_entry(self) -> Entry:
        """The best match for `subject`: spelled alike, in the default domain, on floats, and the newest."""

        def compute_rank(entry: Entry) -> tuple[int, ...]:
            adapter = entry.adapter
            is_synonym = normalize_name(adapter.op) != normalize_name(self.subject)
            is_unrelated = is_synonym and adapter.function.__name__ != self.subject.lower()
            name_rank = adapter.op != self.subject, is_synonym, is_unrelated
            return *name_rank, bool(adapter.domain), adapter.kind == "quantized", -adapter.since

        return min(self.entries, key=compute_rank)

    @property
    def named_kernel(self) -> Source | None:
        """The kernel that has the op's name, so that its formula is the op's. `sigmoid` is only a part of Swish."""
        names = find_synonyms(normalize_name(self.main_entry.adapter.op))
        kernels = [kernel for kernel in self.main_entry.kernels if kernel.is_kernel and kernel.formula]
        return next((kernel for kernel in kernels if any(normalize_name(kernel.name) in name for name in names)), None)

    @property
    def kernels(self) -> list[Source]:
        """The declared kernels with their definitions, and the kernel of each adapter's default rounding rule."""
        kernels = []
        for entry in self.main_entry, *self.entries:
            for kernel in entry.kernels + entry.rule_kernels[:1]:
                definition = _DEFINITIONS.get(kernel.function)
                kernels += [kernel, Source(definition)] if definition else [kernel]
        return [kernel for kernel in dict.fromkeys(kernels) if not kernel.is_numpy]

    @property
    def sources(self) -> list[Source]:
        """The kernels, and the adapters that no kernel's source explains."""
        adapters = [entry.source for entry in self.entries if all(kernel.is_numpy for kernel in entry.kernels)]
        return list(dict.fromkeys([self.named_kernel or self.main_entry.source, *self.kernels, *adapters]))

    @property
    def differences(self) -> list[str]:
        notes = list(dict.fromkeys(note for kernel in self.kernels for note in kernel.differences))
        formats = {entry.format for entry in self.entries}
        if missing := [title for name, title in FORMAT_TITLES.items() if name not in formats]:
            notes.append(f"refkern has no op of this name in {' or '.join(missing)}.")
        return notes

    def format_headline(self) -> str:
        return _wrap_text(f"{self.main_entry.adapter.op}: {self.main_entry.source.summary}", "")

    def format_body(self) -> Iterable[str]:
        if kernel := self.named_kernel:
            yield f"Formula\n{_wrap_text(kernel.summary)}\n\n{textwrap.indent(kernel.formula, '      ')}"
        entries_by_adapter = defaultdict(list)
        for entry in self.entries:
            entries_by_adapter[entry.source].append(entry)
        yield "\n".join(["In each format", *map(_format_adapter, entries_by_adapter.values())])
        if self.differences:
            yield "\n".join(["Where formats differ", *map(_wrap_text, self.differences)])
        yield "\n".join(["Error bound", *self._format_error_bounds()])
        sources = self.sources
        for source in sources:
            yield f"Source, {source.location}\n{textwrap.indent(source.text, '  ')}"
        all_kernels = dict.fromkeys(kernel for entry in self.entries for kernel in entry.all_kernels)
        if others := [f"  {kernel.name}, {kernel.location}" for kernel in all_kernels if kernel not in sources]:
            yield "\n".join(["Kernels of other rounding rules", *others])

    def _format_error_bounds(self) -> Iterable[str]:
        """Adapters of one kind share a heading."""
        details: dict[str, list[str]] = defaultdict(list)
        entries = defaultdict(list)
        for entry in self.entries:
            heading, *lines = describe_error_bound(entry)
            details[heading] += lines
            entries[heading].append(entry)
        for heading, lines in details.items():
            yield _wrap_text(f"For {_format_labels(entries[heading])}:\n{heading}" if len(entries) > 1 else heading)
            yield from (_wrap_text(f"- {line}", "    ", "  ") for line in dict.fromkeys(lines))

    def get_json_fields(self) -> dict[str, Any]:
        entry, kernel = self.main_entry, self.named_kernel
        return {
            "op": entry.adapter.op,
            "meaning": entry.source.summary,
            "formula": kernel.formula if kernel else entry.source.summary,
            "differences": self.differences,
            "error_bound": describe_error_bound(entry),
            "adapters": list(map(_serialize_entry, self.entries)),
            "sources": [source.to_json() for source in self.sources],
        }


def explain_op(name: str) -> OpReport:
    return OpReport([], name, find_entries(name))


def _format_labels(entries: list[Entry]) -> str:
    by_format = itertools.groupby(entries, lambda entry: FORMAT_TITLES[entry.format])
    return "; ".join(f"{title} {', '.join(entry.label for entry in group)}" for title, group in by_format)


def _format_adapter(entries: list[Entry]) -> str:
    """Describe the ops that share one adapter function."""
    source = entries[0].source
    lines = [source.summary, f"Takes {entries[0].signature}", f"Adapter: {source.location}"]
    if kernel_names := dict.fromkeys(kernel.name for entry in entries for kernel in entry.kernels):
        lines.append(f"Kernels: {', '.join(kernel_names)}")
    return "\n".join([_wrap_text(_format_labels(entries)), *(_wrap_text(line, "    ", "  ") for line in lines)])


def _serialize_entry(entry: Entry) -> dict[str, object]:
    return {
        "format": entry.format,
        **{key: getattr(entry.adapter, key) for key in ("op", "domain", "since", "kind")},
        "types": sorted(entry.adapter.types),
        "meaning": entry.source.summary,
        "signature": entry.signature,
        "error_bound": describe_error_bound(entry),
        "file": entry.source.file,
        "line": entry.source.line,
        "kernels": [kernel.name for kernel in entry.all_kernels],
    }


def _wrap_text(text: str, indent: str = "  ", hanging_indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(110, indent, indent + hanging_indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n")))
