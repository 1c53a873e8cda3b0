"""Search for a small set of nodes whose return to float brings the output error under a limit.

1. Measure the effect of each rounding alone, in a model that is otherwise float, where no other error can hide it.
2. Take the squared effects as additive, and order sets of nodes greedily by the error removed per node.
3. Bisect that sequence, on measured errors, for the first set that meets the limit.
4. Drop each node that the set does not need, until none can be dropped.
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from refkern.analysis.tuning.simulation import Sample, Simulator, select_points
from refkern.execution.mixed_precision import RoundingPoint
from refkern.ir.graph import Node
from refkern.ir.traits import DATA_MOVEMENT

type NodeSet = frozenset[Node]

_GROUP_SIZE = 8  # Roundings are first measured in groups, since most are harmless.
_MAX_EFFECT = 1.0  # A squared relative error: the signal is lost, and NaN is no worse.


@dataclass(eq=False)
class _Site:
    """Points that round the same values in the same way, so that removing only some of them gains nothing."""

    points: list[RoundingPoint] = field(default_factory=list)
    effect: float = 0.0  # The squared relative error of the outputs with this rounding alone.

    @functools.cached_property
    def owner_sets(self) -> list[NodeSet]:
        """Keeping any one of these sets in float removes the site."""
        owners = frozenset(node for point in self.points for node in point.owners)
        others = frozenset(node for point in self.points for node in point.other_owners or point.owners)
        return list(dict.fromkeys([owners, others]))

    def is_removed_by(self, kept: NodeSet) -> bool:
        return any(owners <= kept for owners in self.owner_sets)


class Search:
    def __init__(self, simulator: Simulator, points: Sequence[RoundingPoint], samples: Sequence[Sample]) -> None:
        self._simulator, self._points, self._samples = simulator, points, list(samples)
        self.errors: dict[NodeSet, float] = {}  # Of each set that was measured on all samples.
        self._lower_bounds: dict[NodeSet, float] = {}  # Of each set whose measurement stopped early.
        self._sites = _group_points(simulator, points)
        self._sites_by_node: dict[Node, list[_Site]] = defaultdict(list)
        for site in self._sites:
            for node in frozenset().union(*site.owner_sets):
                self._sites_by_node[node].append(site)

    def find_minimal_set(self, limit: float, probe_count: int) -> NodeSet:
        """If only the float model meets `limit`, the set with the least error that leaves arithmetic rounded."""
        errors = self._simulator.compute_errors(select_points(self._points), self._samples)
        self.errors[frozenset()] = max(errors)
        if self.errors[frozenset()] <= limit:
            return frozenset()
        # An overflow may occur in few samples, and those also end a failing measurement soonest.
        sample_errors = dict(zip(self._samples, errors))
        self._samples.sort(key=lambda sample: -sample_errors[sample])
        self._measure_effects(self._samples[:probe_count], limit)
        sequence = self._order_greedily()
        index = bisect.bisect_left(sequence, True, hi=len(sequence) - 1, key=lambda x: self.measure(x) <= limit)
        kept = self._prune(sequence[index], limit)
        if self._is_float_model(kept):
            kept = min((x for x in self.errors if not x or not self._is_float_model(x)), key=self.errors.__getitem__)
            kept = self._prune(kept, max(self.errors[kept], limit)) if math.isfinite(self.errors[kept]) else kept
        self.measure(kept)
        return kept

    def measure(self, kept: NodeSet, limit: float = math.inf) -> float:
        """The error with the nodes `kept` in float, or a lower bound of it that exceeds `limit`."""
        if kept in self.errors:
            return self.errors[kept]
        if self._lower_bounds.get(kept, 0) > limit:
            return self._lower_bounds[kept]
        errors = self._simulator.compute_errors(select_points(self._points, kept), self._samples, limit)
        (self.errors if len(errors) == len(self._samples) else self._lower_bounds)[kept] = max(errors)
        return max(errors)

    def _is_float_model(self, kept: NodeSet) -> bool:
        """Whether the nodes that remain in low precision only move values."""
        return all(node in kept or "exact" in node.traits.kinds for node in self._sites_by_node)

    def _measure_effects(self, probes: Sequence[Sample], limit: float) -> None:
        def measure_effect(sites: Sequence[_Site]) -> float:
            points = select_points(point for site in sites for point in site.points)
            return min(self._simulator.measure_error(points, probes) ** 2, _MAX_EFFECT)

        negligible = limit**2 / (2 * len(self._sites))
        # From the outputs backwards, so that each measurement reuses the float tensors before its rounding.
        for group in itertools.batched(reversed(self._sites), _GROUP_SIZE, strict=False):
            mean_effect = measure_effect(group) / len(group)
            for site in group:
                site.effect = mean_effect if mean_effect <= negligible else measure_effect([site])

    def _estimate_effect(self, nodes: NodeSet, kept: NodeSet) -> float:
        """The squared error that is removed by adding `nodes` to `kept`."""
        sites = dict.fromkeys(site for node in sorted(nodes, key=_get_index) for site in self._sites_by_node[node])
        both = kept | nodes
        return sum(site.effect for site in sites if site.is_removed_by(both) and not site.is_removed_by(kept))

    def _order_greedily(self) -> list[NodeSet]:
        """Growing sets, from the empty one to the one that removes every rounding."""
        kept: NodeSet = frozenset()
        sequence = [kept]
        while remaining := [site for site in self._sites if not site.is_removed_by(kept)]:
            additions = dict.fromkeys(owners - kept for site in remaining for owners in site.owner_sets)
            kept |= max(additions, key=lambda nodes: self._estimate_effect(nodes, kept) / len(nodes))
            sequence.append(kept)
        return sequence

    def _prune(self, kept: NodeSet, limit: float) -> NodeSet:
        """Errors can cancel, so the nodes are tested again after a pass that has dropped one."""
        previous = None
        while kept != previous:
            previous, untested = kept, set(kept)
            while untested:
                losses = {node: self._estimate_effect(frozenset([node]), kept - {node}) for node in untested}
                untested.remove(node := min(untested, key=lambda node: (losses[node], -node.index)))
                if self.measure(kept - {node}, limit) <= limit:
                    kept -= {node}
        return kept


def _get_index(node: Node) -> int:
    return node.index


def _group_points(simulator: Simulator, points: Sequence[RoundingPoint]) -> list[_Site]:
    """The sites, in the order of the first node that each affects."""
    origins: dict[str, str] = {}
    positions: dict[str, int] = {}
    for position, node in enumerate(simulator.nodes):
        for name in (*node.inputs, *node.outputs):
            positions.setdefault(name, position)
        if node.category in DATA_MOVEMENT and node.inputs:
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
    sites: dict[object, _Site] = defaultdict(_Site)
    for point in sorted(points, key=lambda point: positions[point.tensor]):
        # A node's constants, such as its weights and bias, are rounded or kept together.
        is_constant = simulator.graph.get_tensor(point.tensor).data is not None
        key = point.owners if is_constant else (origins.get(point.tensor, point.tensor), point.rounding)
        sites[key].points.append(point)
    return list(sites.values())
