"""Convert between an operator's options and a node's attributes.

Attributes are the fields that differ from their defaults. `x_subgraph_index` becomes the graph `x_subgraph`,
and `x_subgraph_indices` the list `x_subgraphs`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refkern.formats.tflite.flatbuffer import Record
from refkern.formats.tflite.schema import find_options_table, get_enum_names, get_fields
from refkern.ir.graph import Graph

_ENUMS = {"padding": get_enum_names("Padding"), "fused_activation_function": get_enum_names("ActivationFunctionType")}


def read_options(op: str, operator: Record, graphs: Sequence[Graph]) -> dict[str, Any]:
    if (location := find_options_table(op)) is None:
        return {}
    union, code, table = location
    # Like LiteRT, ignore a table that belongs to another op.
    stored = operator.get(union, {}) if operator.get(f"{union}_type") == code else {}
    defaults: dict[str, Any] = {field.name: field.default for field in get_fields(table).values()}
    attributes: dict[str, Any] = {}
    for name, value in (defaults | stored).items():
        if name.endswith("subgraph_index"):
            attributes[name.removesuffix("_index")] = _get_subgraph(graphs, value)
        elif name.endswith("subgraph_indices"):
            attributes[name.replace("_indices", "s")] = [_get_subgraph(graphs, i) for i in stored.get(name, ())]
        elif isinstance(value, np.ndarray):
            if value.size or value.dtype != np.uint8:
                attributes[name] = value.tobytes() if value.dtype == np.uint8 else tuple(value.tolist())
        elif value != defaults.get(name):
            attributes[name] = _ENUMS.get(name, {}).get(value, value)
    return attributes


def _get_subgraph(graphs: Sequence[Graph], index: int) -> Graph:
    if not 0 <= index < len(graphs):
        raise ValueError(f"an op calls subgraph {index} of {len(graphs)}")
    return graphs[index]


def write_options(op: str, attributes: dict[str, Any], graphs: Sequence[Graph]) -> Record:
    """The operator's fields that hold these attributes."""
    if (location := find_options_table(op)) is None:
        return {}
    stored: Record = {}
    for name, value in attributes.items():
        if name.endswith("subgraph"):
            stored[f"{name}_index"] = graphs.index(value)
        elif name.endswith("subgraphs"):
            stored[f"{name[:-1]}_indices"] = [graphs.index(graph) for graph in value]
        elif name in _ENUMS and isinstance(value, str):
            stored[name] = {member: code for code, member in _ENUMS[name].items()}[value]
        else:
            stored[name] = value
    union, code, _ = location
    return {f"{union}_type": code, union: stored}
