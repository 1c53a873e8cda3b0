"""Tune one model: list its rounding points, search, and measure the result and the alternatives."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from refkern.analysis.equivalence.values import encode
from refkern.analysis.tuning.alternatives import Remedy, calibrate_like, list_alternatives
from refkern.analysis.tuning.cost import Cost, compute_cost
from refkern.analysis.tuning.findings import HeldBackError, SimulationMismatch, UnreachableTarget, UntunedSubgraphs
from refkern.analysis.tuning.float16 import list_float16_points
from refkern.analysis.tuning.quantized_model import compute_model_error, read_node_roundings
from refkern.analysis.tuning.search import NodeSet, Search
from refkern.analysis.tuning.simulation import Sample, Simulator, select_points
from refkern.errors import RefkernError
from refkern.execution.mixed_precision import MixedPrecisionTools, QuantizedGraph, Rounding, RoundingPoint, Snippet
from refkern.inputs.samples import Samples
from refkern.ir.graph import Graph, Node
from refkern.model import Model
from refkern.reporting.findings import Finding, NodeRef, Severity

MAX_SAMPLE_COUNT = 256
MAX_SEARCH_SAMPLE_COUNT = 24
HOLD_BACK_INTERVAL = 4
SEARCH_LIMIT = 0.9  # Of the target. A runtime rounds some values the other way, which moves the error by a few percent.
MAX_SIMULATION_RATIO = 1.25  # Between the simulated error of the quantized model and its own.
_PROBE_MULTIPLY_ADDS = 2 * 10**8  # Effects are measured on as many samples as take this much work, and on 1 to 4.
_MAX_TRADE_OFF_ROWS = 7
_TRADE_OFF_STEP = 0.95  # A row must have less than this fraction of the previous row's error.


@dataclass(frozen=True)
class TradeOff:
    nodes: list[Node]
    error: float
    cost: Cost


@dataclass
class TuningResult:
    nodes: list[Node]  # To keep in float.
    error_before: float
    predicted_error: float
    cost: Cost
    sample_count: int
    held_back_count: int
    held_back_error: float | None
    worst_sample: tuple[str | int | None, float]
    trade_off: list[TradeOff]  # On the samples of the search.
    alternatives: dict[Remedy, float]  # Each one's error, with no further op in float.
    snippets: list[Snippet]
    findings: list[Finding] = field(default_factory=list)


class Tuner:
    """`quantized` is None to tune for float16."""

    def __init__(
        self,
        source: Model,
        quantized: Model | None,
        tools: MixedPrecisionTools,
        data: Samples,
        advance: Callable[[], None],
    ) -> None:
        self._source, self._quantized, self._tools = source, quantized, tools
        self._simulator = simulator = Simulator(source, advance)
        self.samples: list[Sample] = []
        self._search_samples: list[Sample] = []
        for feed in itertools.islice(data, MAX_SAMPLE_COUNT):
            with data.skip_on_error(feed):
                is_held_back = (len(self.samples) + 1) % HOLD_BACK_INTERVAL == 0
                is_searched = not is_held_back and len(self._search_samples) < MAX_SEARCH_SAMPLE_COUNT
                self.samples.append(simulator.add_sample(feed, is_cached=is_searched))
                self._search_samples += self.samples[-1:] * is_searched
        if not self.samples:
            raise RefkernError(f"No sample could be used. {next(iter(data.unreadable.values()))}")
        if 1 < len(self.samples) < HOLD_BACK_INTERVAL:
            self._search_samples.pop()
        layers = {node: tools.find_linear_layer(node, simulator.tensors) for node in simulator.nodes}
        self._layers = {node: layer for node, layer in layers.items() if layer}
        self._points = self._list_points()

    def tune(self, max_output_error: float) -> TuningResult:
        error_before = simulated_before = max(self._compute_errors(frozenset()).values())
        if self._quantized:
            error_before = self.measure_model_error(self._quantized)
        findings = list(self._find_simulation_gaps(error_before, simulated_before, max_output_error))
        held_back = [sample for sample in self.samples if sample not in self._search_samples]
        search, kept = Search(self._simulator, self._points, self._search_samples), frozenset[Node]()
        if error_before > max_output_error:
            search, kept = self._search(self._search_samples, max_output_error)
        errors = self._compute_errors(kept)
        held_back_error = max((errors[sample] for sample in held_back), default=None)
        # Otherwise a search on more samples cannot succeed either, or the model meets the target as it is.
        may_repeat = max(errors[sample] for sample in self._search_samples) <= max_output_error < error_before
        if held_back_error and held_back_error > SEARCH_LIMIT * max_output_error and may_repeat:
            worst = max(held_back, key=errors.__getitem__)
            if held_back_error > max_output_error:
                findings.append(HeldBackError(error=held_back_error, sample=worst.feed.sample))
            search, kept = self._search(self.samples, max_output_error)
            errors, held_back, held_back_error = self._compute_errors(kept), [], None
        nodes = sorted(kept, key=lambda node: node.index)
        predicted_error = max(errors.values()) if kept else error_before
        if predicted_error > max_output_error:
            references = [NodeRef.from_node(node) for node in nodes]
            findings.append(
                UnreachableTarget(nodes=references, max_output_error=max_output_error, best_error=predicted_error)
            )
        worst = max(self.samples, key=errors.__getitem__)
        return TuningResult(
            nodes,
            error_before,
            predicted_error,
            self._compute_cost(kept),
            len(self.samples),
            len(held_back),
            held_back_error,
            (worst.feed.sample, errors[worst]),
            self._list_trade_offs(search, kept),
            self._measure_alternatives() if error_before > max_output_error else {},
            self._build_snippets(nodes) if nodes else [],
            findings,
        )

    def build_graph(self, kept: Sequence[Node]) -> Graph:
        graph, points = self._source.graph, select_points(self._points, kept)
        if not self._quantized:
            assert self._tools.float16
            return self._tools.float16.build_graph(graph, self._simulator.tensors, points)
        assert self._tools.build_quantized_graph
        roundings = {point.tensor: point.rounding for point in points}
        constants = {
            name: encode(data, rounding.dtype, rounding.quantization)
            for name, rounding in roundings.items()
            if (data := graph.get_tensor(name).data) is not None
        }
        return self._tools.build_quantized_graph(graph, roundings, constants)

    def measure_model_error(self, converted: Model) -> float:
        return max(compute_model_error(self._source, converted, sample) for sample in self.samples)

    def _list_points(self) -> list[RoundingPoint]:
        graph, simulator = self._source.graph, self._simulator
        if not self._quantized:
            if points := list_float16_points(graph, simulator.tensors, self._tools.float16):
                return points
            raise RefkernError("The source has no float32 op to convert. Give the model from before its conversion.")

        def calibrate(name: str, rounding: Rounding) -> Rounding:
            return calibrate_like(rounding, *simulator.ranges.get(name, (0, 0)))

        nodes = read_node_roundings(self._source, self._quantized, self.samples[0].feed)
        points = self._tools.list_quantization_points(
            QuantizedGraph(graph, self._quantized.graph, simulator.tensors, nodes, calibrate)
        )
        if points := [point for point in points if "float" in simulator.tensors[point.tensor].type_name]:
            return points
        raise RefkernError(
            "No float op of the source is quantized in the model given as --quantized. "
            "Give the float model first; for a float16 model, use --precision float16."
        )

    def _find_simulation_gaps(self, measured: float, simulated: float, max_output_error: float) -> Iterator[Finding]:
        """`measured` is the error of the quantized file itself, and `simulated` that of the source with its points."""
        if measured > max_output_error and not _are_close(measured, simulated):
            # An error that rounding does not explain, and that exceeds the target, survives any choice of ops.
            is_decisive = measured - simulated > max(max_output_error, simulated)
            severity: Severity = "error" if is_decisive else "warning"
            yield SimulationMismatch(severity=severity, simulated_error=simulated, measured_error=measured)
        if callers := [NodeRef.from_node(node) for node in self._simulator.nodes if node.subgraphs]:
            yield UntunedSubgraphs(nodes=callers)

    def _search(self, samples: Sequence[Sample], max_output_error: float) -> tuple[Search, NodeSet]:
        search = Search(self._simulator, self._points, samples)
        work = sum(layer.multiply_add_count for layer in self._layers.values()) + 10**5 * len(self._simulator.nodes)
        probe_count = min(max(_PROBE_MULTIPLY_ADDS // work, 1), 4)
        return search, search.find_minimal_set(SEARCH_LIMIT * max_output_error, probe_count)

    def _compute_errors(self, kept: NodeSet) -> dict[Sample, float]:
        return dict(zip(self.samples, self._simulator.compute_errors(select_points(self._points, kept), self.samples)))

    def _compute_cost(self, kept: NodeSet) -> Cost:
        return compute_cost(self._source.graph, self._layers, self._points, kept)

    def _list_trade_offs(self, search: Search, kept: NodeSet) -> list[TradeOff]:
        """Of the sets that the search measured, some of those that no smaller one beats."""
        front: list[NodeSet] = []
        for nodes in sorted(search.errors, key=lambda nodes: (len(nodes), search.errors[nodes])):
            if not front or nodes == kept or search.errors[nodes] < _TRADE_OFF_STEP * search.errors[front[-1]]:
                front.append(nodes)
        step = math.ceil(len(front) / (_MAX_TRADE_OFF_ROWS - 1))
        return [
            TradeOff(sorted(nodes, key=lambda node: node.index), search.errors[nodes], self._compute_cost(nodes))
            for index, nodes in enumerate(front)
            if index % step == 0 or nodes == kept
        ]

    def _measure_alternatives(self) -> dict[Remedy, float]:
        if not self._quantized:
            return {}
        alternatives = list_alternatives(
            self._simulator, select_points(self._points), self._layers.values(), self._tools
        )
        return {remedy: self._simulator.measure_error(points, self.samples) for remedy, points in alternatives}

    def _build_snippets(self, nodes: Sequence[Node]) -> list[Snippet]:
        if self._quantized:
            return self._tools.build_quantizer_snippets(self._source.graph, nodes, select_points(self._points))
        return self._tools.float16.build_snippets(self._source.graph, nodes) if self._tools.float16 else []


def _are_close(a: float, b: float) -> bool:
    """Errors above 100% mean only that the signal is lost."""
    return min(max(a, b), 1) <= MAX_SIMULATION_RATIO * min(a, b, 1)
