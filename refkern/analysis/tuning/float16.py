"""The rounding points of a model that is converted to float16."""

from collections.abc import Mapping

import numpy as np

from refkern.execution.mixed_precision import Float16Converter, Rounding, RoundingPoint
from refkern.ir.graph import Graph, Tensor
from refkern.ir.traits import OpCategory

_ACTIVATION = Rounding(np.dtype(np.float16))
_CONSTANT = Rounding(np.dtype(np.float16), saturates=True)


def list_float16_points(
    graph: Graph, tensors: Mapping[str, Tensor], converter: Float16Converter | None
) -> list[RoundingPoint]:
    """A float16 op rounds its operands and its results, and accumulates in higher precision."""
    points = []
    for node in graph.nodes:
        if (unconverted := converter.find_float32_operands(node, tensors) if converter else ()) is None:
            continue
        owners = frozenset([node])
        for name in dict.fromkeys(node.inputs):
            if name and name not in unconverted and tensors[name].dtype == np.float32:
                points.append(
                    RoundingPoint(name, _ACTIVATION if tensors[name].data is None else _CONSTANT, owners, node)
                )
        rounding = _CONSTANT if node.category is OpCategory.CONSTANT else _ACTIVATION
        points += [RoundingPoint(x, rounding, owners) for x in node.outputs if x and tensors[x].dtype == np.float32]
    return points
