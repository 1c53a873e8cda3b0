"""Report each fault once, however many samples and steps show it."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from refkern.inputs.binding import Feed
from refkern.inputs.samples import SampleId, Samples
from refkern.reporting.findings import SEVERITIES, Finding, InputNote, Occurrence
from refkern.text import escape_line

_MAX_NOTES = 10  # A note may quote a sample's own values, so there can be one per sample.


@dataclass(kw_only=True, eq=False)
class UnreadableSample(Finding):
    kind = "unreadable-sample"
    sample: SampleId
    reason: str

    def format_lines(self) -> Iterable[str]:
        yield escape_line(f"Sample {self.sample} was skipped: {self.reason}")

    def get_json_fields(self) -> dict[str, SampleId]:
        return {"sample": self.sample}


@dataclass
class FindingCollector:
    """Keeps, for each kind and faulty node, the worst finding and a count of the samples that have one."""

    samples: Samples
    sample_count: int = 0
    _worst: dict[Hashable, tuple[Finding, Feed]] = field(default_factory=dict)
    _affected_counts: Counter[Hashable] = field(default_factory=Counter)
    _keys_of_sample: set[Hashable] = field(default_factory=set)
    _notes: dict[str, None] = field(default_factory=dict)
    _has_steps: bool = False

    def add(self, feed: Feed, findings: Iterable[Finding]) -> None:
        """Call this once per step of each sample, in order."""
        if feed.step == 1:
            self.sample_count, self._keys_of_sample = self.sample_count + 1, set()
        self._has_steps |= feed.step > 1
        self._notes |= dict.fromkeys(feed.notes[: _MAX_NOTES - len(self._notes)] if self._notes else feed.notes)
        occurrence_counts = Counter[Hashable]()
        for finding in findings:
            subject = finding.get_subject()
            # One run may have several findings of a kind about one node, such as one per output.
            occurrence_counts[subject] += 1
            key = subject, occurrence_counts[subject]
            self._affected_counts[key] += key not in self._keys_of_sample
            self._keys_of_sample.add(key)
            if key not in self._worst or self._is_worse(finding, feed, *self._worst[key]):
                self._worst[key] = finding, Feed(sample=feed.sample, step=feed.step)

    def get_worst(self) -> list[Finding]:
        """The worst finding of each fault so far."""
        return [finding for finding, _ in self._worst.values()]

    def get_findings(self) -> list[Finding]:
        for key, (finding, feed) in self._worst.items():
            if feed.sample is not None or self._has_steps:
                step = feed.step if self._has_steps else None
                finding.occurrence = Occurrence(feed.sample, self._affected_counts[key], self.sample_count, step)
        skipped = self.samples.unreadable.items()
        return [
            *self.get_worst(),
            *(UnreadableSample(severity="warning", sample=sample, reason=reason) for sample, reason in skipped),
            *(InputNote(text=text) for text in self._notes),
        ]

    @staticmethod
    def _is_worse(new: Finding, new_feed: Feed, old: Finding, old_feed: Feed) -> bool:
        """More severe, then at an earlier step, since later ones may only inherit the fault, then with more error."""

        def rank(finding: Finding, feed: Feed) -> tuple[int, int, float]:
            return -SEVERITIES.index(finding.severity), -feed.step, finding.get_error_ratio() or 0

        return rank(new, new_feed) > rank(old, old_feed)


def format_extent(sample_count: int, steps: int) -> str:
    """How much was run, as " on 8 samples for 2 steps". Empty for one invocation."""
    return f" on {sample_count:,} samples" * (sample_count > 1) + f" for {steps:,} steps" * (steps > 1)
