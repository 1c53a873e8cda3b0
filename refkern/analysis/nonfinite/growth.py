"""Exploding activations: magnitudes that grow layer after layer, far upstream of the op that finally overflows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refkern.analysis.nonfinite.context import DiagnosisContext
from refkern.analysis.nonfinite.observer import Event, NonFiniteObserver, iter_float_arrays
from refkern.inputs.binding import Feed
from refkern.ir.graph import Graph, Node
from refkern.ir.traits import WEIGHTED, OpCategory
from refkern.reporting.findings import Attribution, Finding, NodeRef

MIN_LAYERS = 3
# The total gain that is reported, if it ends in an overflow and if it does not.
MIN_GAIN_WITH_OVERFLOW, MIN_GAIN_WITHOUT_OVERFLOW = 1e3, 1e8
MAX_SINGLE_OP_FRACTION = 0.6  # Of the total log gain. More is one jump, such as a mask or a change of units.
MIN_ZERO_VARIANCE_FACTOR = 20  # 1/sqrt(epsilon) is 32 for an epsilon of 1e-3.


@dataclass
class Growth:
    layers: list[tuple[Node, float]]  # Each layer's op with the RMS of its output, from where the growth starts.
    initial_magnitude: float

    @property
    def total_gain(self) -> float:
        return self.layers[-1][1] / self.initial_magnitude

    @property
    def factor(self) -> float:
        """The median gain per layer."""
        magnitudes = [self.initial_magnitude, *(magnitude for _, magnitude in self.layers)]
        return float(np.median(np.divide(magnitudes[1:], magnitudes[:-1])))


@dataclass(kw_only=True, eq=False)
class ExplodingActivations(Finding):
    kind = "growth"
    attribution: Attribution = "model"
    growth: Growth
    overflow: Event | None

    def format_lines(self) -> Iterable[str]:
        layers, factor = self.growth.layers, self.growth.factor
        ending = f"until they overflow at {self.overflow}" if self.overflow else f"and reach {layers[-1][1]:.1e}"
        yield f"Activations grow by a factor of about {_round_factor(factor):g} per layer from {layers[0][0]} {ending}."
        series = [f"{magnitude:.1e} after op {node.index}" for node, magnitude in layers]
        if len(series) > 5:
            series[4:-1] = ["..."]
        yield f"Their RMS goes from {self.growth.initial_magnitude:.1e} to {', '.join(series)}."
        if factor > MIN_ZERO_VARIANCE_FACTOR:
            yield "That is typical of batch norm folded with zero variance, which scales a layer by 1/sqrt(epsilon)."
            yield "Export for inference with the moving statistics, and lint the source model."
        else:
            yield "Check the weights and the normalization from that op on, not the op where the growth ends."

    def get_json_fields(self) -> dict[str, Any]:
        series = [{"index": node.index, "magnitude": magnitude} for node, magnitude in self.growth.layers]
        return {"factor": self.growth.factor, "growth": series}


def _round_factor(factor: float) -> float:
    """Two digits of a small factor, or the nearest of 10, 20, 50, 100 and so on."""
    if factor < 10:
        return round(factor, 1)
    decade = 10.0 ** np.floor(np.log10(factor))
    return min((decade * digit for digit in (1, 2, 5, 10)), key=lambda rounded: abs(np.log(rounded / factor)))


def detect_exploding_activations(context: DiagnosisContext, has_output_nan: bool) -> Iterator[Finding]:
    """Report the growth that leads to the first overflow, or else to the largest magnitude."""
    magnitudes, main_graph = context.observer.max_magnitudes, context.model.graph
    if overflow := min(context.reported_overflows, key=context.observer.events.index, default=None):
        last_node, graph, min_gain = overflow.node, overflow.executor.graph, MIN_GAIN_WITH_OVERFLOW
    elif max(magnitudes.values(), default=0) > MIN_GAIN_WITHOUT_OVERFLOW:
        last_node, min_gain = max(magnitudes, key=magnitudes.__getitem__), MIN_GAIN_WITHOUT_OVERFLOW
        graph = next((graph for graph in main_graph.walk() if last_node in graph.nodes), main_graph)
    else:
        return
    input_magnitude = _compute_input_magnitude(context.feed) if graph is main_graph else 0
    growth = _measure_growth(_find_dominant_path(last_node, graph, magnitudes), magnitudes, input_magnitude)
    if growth and growth.total_gain >= min_gain:
        yield ExplodingActivations(
            severity="error" if overflow and has_output_nan else "warning",
            nodes=[NodeRef.from_node(growth.layers[0][0]), *([overflow.ref] if overflow else [])],
            growth=growth,
            overflow=overflow,
        )


def _compute_input_magnitude(feed: Feed) -> float:
    inputs = iter_float_arrays(feed.values.values())
    magnitude = max((math.sqrt(np.mean(x.astype(float) ** 2)) for x in inputs if x.size), default=0.0)
    return magnitude if math.isfinite(magnitude) else 0


def _measure_growth(path: list[Node], magnitudes: Mapping[Node, float], input_magnitude: float) -> Growth | None:
    """The steady growth along `path`, if any."""
    if not path:
        return None
    levels = np.log([input_magnitude or magnitudes[path[0]], *(magnitudes[node] for node in path)])
    levels = levels[: levels.argmax() + 1]
    if len(levels) <= MIN_LAYERS:
        return None
    # Growth starts where the log magnitude lies furthest below a line with half of its later slope.
    midpoint = int(np.flatnonzero(levels <= (levels.min() + levels[-1]) / 2)[-1])
    slope = (levels[-1] - levels[midpoint]) / max(len(levels) - 1 - midpoint, 1)
    start = int(np.argmin(levels - slope / 2 * np.arange(len(levels))))
    log_gains = np.diff(levels[start:])
    if len(log_gains) < MIN_LAYERS or log_gains.max() > MAX_SINGLE_OP_FRACTION * (levels[-1] - levels[start]):
        return None
    nodes = path[start : len(levels) - 1]
    gain_by_type: dict[OpCategory | str, float] = defaultdict(float)
    for node, log_gain in zip(nodes, log_gains):
        gain_by_type[_get_layer_type(node)] += log_gain
    dominant_type = max(gain_by_type, key=gain_by_type.__getitem__)
    layers = [(node, magnitudes[node]) for node in nodes if _get_layer_type(node) == dominant_type]
    return Growth(layers, math.exp(levels[path.index(layers[0][0])])) if len(layers) >= MIN_LAYERS else None


def _get_layer_type(node: Node) -> OpCategory | str:
    """A grouping key. All ops with weights are one group, and an op without a category is a group of its own."""
    if node.category in WEIGHTED:
        return OpCategory.MATMUL
    return node.op if node.category is OpCategory.OTHER else node.category


def _find_dominant_path(last_node: Node, graph: Graph, magnitudes: Mapping[Node, float]) -> list[Node]:
    """The path from the input to `last_node` that always follows the largest input-dependent operand."""
    input_dependent = set(graph.inputs)
    for node in (*graph.nodes, *magnitudes):  # The file's order covers integer ops, and the run's order any other.
        if not input_dependent.isdisjoint(node.dependencies):
            input_dependent.update(node.outputs)
    producers = {name: x for name, x in graph.producers.items() if name in input_dependent and magnitudes.get(x)}
    path = [last_node]
    while predecessors := [producers.pop(name) for name in path[-1].inputs if name in producers]:
        path.append(max(predecessors, key=magnitudes.__getitem__))
        producers |= {node.outputs[0]: node for node in predecessors if node is not path[-1]}
    return [node for node in reversed(path) if magnitudes.get(node)]


@dataclass(frozen=True)
class IterationGrowth:
    factor: float  # The median gain per iteration.
    first_iteration: int


def measure_iteration_growth(observer: NonFiniteObserver, event: Event) -> IterationGrowth | None:
    """The growth of a node's magnitude over the loop iterations that directly precede `event`, if any."""
    if not event.iteration:
        return None
    pairs = itertools.pairwise(reversed(observer.magnitudes[event.node][: event.iteration]))
    gains = [later / earlier for later, earlier in itertools.takewhile(lambda pair: pair[0] > pair[1] > 0, pairs)]
    if len(gains) < MIN_LAYERS:
        return None
    return IterationGrowth(float(np.median(gains)), max(event.iteration - 1 - len(gains), 0))
