"""The state that the diagnoses of one run share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from refkern.analysis.nonfinite.observer import Event, NonFiniteObserver
from refkern.analysis.nonfinite.provenance import ElementRef
from refkern.inputs.binding import Feed
from refkern.ir.graph import Node, Value
from refkern.ir.traits import CLAMPING, OpCategory
from refkern.model import Model
from refkern.reporting.hints import format_explain_command

_NON_ARITHMETIC = {OpCategory.SELECT, OpCategory.COMPARE, OpCategory.SHAPE}
_SUPPRESSING = CLAMPING | {OpCategory.CAST, OpCategory.QUANTIZE, OpCategory.SIGN, OpCategory.EXTREMUM, OpCategory.POOL}


@dataclass
class DiagnosisContext:
    model: Model
    feed: Feed
    observer: NonFiniteObserver
    outputs: Mapping[str, Value]
    reported_nodes: set[Node] = field(default_factory=set)  # So that no op is reported twice.
    reported_overflows: list[Event] = field(default_factory=list)

    def format_explain_command(self, path: Sequence[ElementRef]) -> str:
        """The command for the first op of the main graph that contains the value, or else for the enclosing op."""
        ref = next((ref for ref in path if not ref.event.callers and not ref.result.output_index), path[-1])
        node = next(iter(ref.event.callers), ref.event.node)
        return format_explain_command(self.model, self.feed, node, ref.element)


def is_suppressing(event: Event) -> bool:
    """Whether the op computed finite results from a non-finite value, as opposed to discarding it."""
    if event.non_finite_results or event.node.category in _NON_ARITHMETIC:
        return False
    return can_suppress(event.node) or event.executor.adapter.kind != "exact"


def can_suppress(node: Node) -> bool:
    """Whether the op can map a non-finite operand to a finite result."""
    return node.category in _SUPPRESSING
