"""The cut points of one comparison, as a result that outlives its tensors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from refkern.analysis.equivalence.layouts import Layout
from refkern.analysis.equivalence.matcher import Matcher
from refkern.analysis.equivalence.outputs import OutputPair
from refkern.analysis.equivalence.recorder import ComputedTensor, TensorKey
from refkern.analysis.equivalence.values import compute_rms, is_float_array, is_numeric_array
from refkern.ir.graph import Node
from refkern.reporting.findings import NodeRef


@dataclass(slots=True)
class TensorMatch:
    """A converted tensor or constant, and the source's that it equals."""

    converted: TensorKey
    source: TensorKey
    layout: Layout
    node: Node | None  # The converted op that computes it. None for an input or a stored constant.
    source_node: NodeRef | None  # The source op that computes it or, for a stored constant, the first that reads it.
    is_constant: bool
    error_ratio: float
    magnitude: float  # The RMS of its values.


@dataclass
class Matching:
    matches: list[TensorMatch] = field(default_factory=list)
    matched_count: int = 0  # Of `float_tensor_count`.
    float_tensor_count: int = 0  # Input-dependent float results of the converted model, each counted once in a loop.
    # The ops that match only within the rounding noise of low-precision weights, and not within float rounding.
    noisy_ops: list[NodeRef] = field(default_factory=list)
    nodes: Sequence[Node] = ()  # Of the converted model's main graph.

    @property
    def matched_fraction(self) -> float:
        return self.matched_count / self.float_tensor_count if self.float_tensor_count else 1

    def list_layers(self) -> list[dict[str, Any]]:
        """A row for each op of the converted model, as `Report.layers` gives them."""
        rows = {node: NodeRef.from_node(node).to_json() for node in self.nodes}
        for match in reversed(self.matches):
            if match.node in rows and not match.is_constant:
                assert match.node
                figures = {"magnitude": match.magnitude, "error_ratio": match.error_ratio}
                rows[match.node] |= figures | {"source": match.source[0]}
        return list(rows.values())

    @functools.cached_property
    def source_keys(self) -> dict[TensorKey, TensorKey]:
        return {match.converted: match.source for match in self.matches if match.converted != match.source}


def build_matching(matcher: Matcher, outputs: Sequence[OutputPair]) -> Matching:
    matching, keys = Matching(nodes=matcher.model.graph.nodes), matcher.index.keys
    floats: dict[tuple[Node | None, str], bool] = {}
    for tensor in matcher.trace.tensors:
        assert isinstance(tensor, ComputedTensor)
        op, cut = tensor.op, None if tensor.cut is None or tensor.cut.is_forced else tensor.cut
        if op and op.executor and tensor.is_input_dependent and is_float_array(tensor.value):
            floats[op.node, tensor.name] = cut is not None or floats.get((op.node, tensor.name), False)
        if cut:
            source_op = cut.source.producer or next(
                iter(cut.source.consumers if not tensor.is_input_dependent else ()), None
            )
            matching.matches.append(
                TensorMatch(
                    tensor.key,
                    keys[cut.source],
                    cut.layout,
                    op.node if op else None,
                    source_op.ref if source_op else None,
                    not tensor.is_input_dependent,
                    cut.error_ratio,
                    compute_rms(tensor.value) if tensor.is_input_dependent and is_numeric_array(tensor.value) else 0,
                )
            )
    noisy = [x for x in matcher.trace.tensors if isinstance(x, ComputedTensor) and x.cut and x.cut.is_noisy]
    noisy += [pair.converted.tensor for pair in outputs if pair.is_noisy]
    nodes = dict.fromkeys(x.op.node for x in noisy if x.op and x.is_input_dependent)
    matching.noisy_ops = [NodeRef.from_node(node) for node in nodes if node]
    matching.matched_count, matching.float_tensor_count = sum(floats.values()), len(floats)
    return matching
