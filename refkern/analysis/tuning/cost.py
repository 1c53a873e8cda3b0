"""What keeping nodes in float costs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from refkern.analysis.tuning.simulation import select_points
from refkern.execution.mixed_precision import LinearLayer, RoundingPoint
from refkern.ir.graph import Graph, Node, is_float_array
from refkern.ir.traversal import find_consumers


@dataclass(frozen=True)
class Cost:
    """The fractions in float, with the ops that the low-precision model left in float already."""

    weight_fraction: float
    multiply_add_fraction: float


def compute_cost(
    graph: Graph, layers: Mapping[Node, LinearLayer], points: Sequence[RoundingPoint], kept: Collection[Node]
) -> Cost:
    applied = select_points(points, kept)
    rounded_tensors = {point.tensor for point in applied}
    rounded_nodes = {node for point in applied for node in point.owners if node not in kept}
    constants = {name: graph.get_tensor(name).data for name in find_consumers(graph)}
    weights = {name: x.size for name, x in constants.items() if is_float_array(x)}
    products = {node: layer.multiply_add_count for node, layer in layers.items()}
    return Cost(_compute_float_fraction(weights, rounded_tensors), _compute_float_fraction(products, rounded_nodes))


def _compute_float_fraction[T](counts: Mapping[T, int], rounded: Collection[T]) -> float:
    return sum(count for key, count in counts.items() if key not in rounded) / (sum(counts.values()) or 1)
