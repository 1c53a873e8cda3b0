"""The graph that every format is read into. One op in the file is one node."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from refkern.ir.quantization import Quantization
from refkern.ir.source_location import SourceLocation
from refkern.ir.traits import OpCategory, OpTraits
from refkern_kernels._arrays import Array, is_float

# What flows between nodes: an array, a list for a sequence, a dict for a map, None for an empty optional.
type Value = Array | list[Any] | dict[Any, Any] | None
Shape = tuple[int | str | None, ...]  # A string or None is a dynamic dimension.


def matches_shape(shape: tuple[int, ...], declared: Shape) -> bool:
    return len(shape) == len(declared) and all(n == d or not isinstance(d, int) for n, d in zip(shape, declared))


def is_float_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def is_float_or_complex(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and (is_float(value.dtype) or value.dtype.kind == "c")


@dataclass(eq=False)
class Tensor:
    """What the file declares about a value. Anything that it does not declare is None."""

    name: str
    dtype: np.dtype | None = None
    shape: Shape | None = None
    quantization: Quantization | None = None
    data: Array | None = None  # A constant's contents, read-only.
    container: str = ""  # "sequence", "optional" or "map", if it is not a plain tensor.
    is_variable: bool = False  # State that an op updates in place and that persists between runs.
    index: int | None = None  # In the file's table of tensors, if the format has one.
    stored_shape: tuple[int, ...] | None = None  # TFLite's concrete shape, which stands for the dynamic dimensions too.
    invalid_quantization_axis: int | None = None  # The axis in the file, if it is out of range and was replaced.
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # An image input's mean and std.
    metadata: object = None  # A dataclass of the format's own, which only that format reads.

    @property
    def type_name(self) -> str:
        """The dtype's name, with the prefix q if it is quantized: float32, int8, qint8."""
        name = "unknown" if self.dtype is None else "string" if self.dtype.kind in "OSU" else self.dtype.name
        return f"q{name}" if self.quantization else name

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.container} {self.type_name}[{', '.join(sizes)}]".lstrip()


@dataclass(eq=False)
class Node:
    index: int
    op: str
    name: str
    inputs: tuple[str, ...]  # An optional input or output that is omitted is "".
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)  # Subgraphs are Graph values in here.
    version: int = 1
    domain: str = ""
    implicit_inputs: tuple[str, ...] = ()  # Dependencies that are not operands, such as those of a subgraph.
    metadata: object = None  # A dataclass of the format's own, which only that format reads.
    location: SourceLocation | None = None  # In the user's code, if the exporter recorded it.
    traits: OpTraits = field(default_factory=OpTraits)  # Copied from the op's registration when the model is loaded.

    @property
    def category(self) -> OpCategory:
        return self.traits.category

    @property
    def dependencies(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs + self.implicit_inputs if name)

    @property
    def subgraphs(self) -> list[Graph]:
        values = (item for value in self.attributes.values() for item in (value if type(value) is list else [value]))
        return [value for value in values if isinstance(value, Graph)]

    def __str__(self) -> str:
        name = self.name if len(self.name) <= 60 else f"{self.name[:28]}...{self.name[-28:]}"
        return f"op {self.index} {self.op}" + (f" '{name}'" if name else "")


@dataclass(eq=False)
class Graph:
    name: str
    nodes: list[Node]
    tensors: dict[str, Tensor]
    inputs: tuple[str, ...]  # One that also has data is optional: the data is its default.
    outputs: tuple[str, ...]
    aliases: dict[str, str] = field(default_factory=dict)  # Signature names of inputs and outputs.

    def get_tensor(self, name: str) -> Tensor:
        return self.tensors.get(name) or Tensor(name)

    @property
    def constants(self) -> dict[str, Array]:
        return {name: tensor.data for name, tensor in self.tensors.items() if tensor.data is not None}

    @property
    def required_inputs(self) -> list[Tensor]:
        return [tensor for tensor in map(self.get_tensor, self.inputs) if tensor.data is None]

    @property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def walk(self) -> Iterator[Graph]:
        """This graph and every graph inside it, each once."""
        graphs, visited = [self], {self}
        for graph in graphs:
            yield graph
            subgraphs = dict.fromkeys(subgraph for node in graph.nodes for subgraph in node.subgraphs)
            graphs += [subgraph for subgraph in subgraphs if subgraph not in visited]
            visited.update(subgraphs)


@dataclass(eq=False)
class ModelFile:
    """A whole model file: its entry graphs by signature name, the default one first."""

    source: Path | bytes
    signatures: dict[str, Graph]
    metadata: object = None  # A dataclass of the format's own, which only that format reads.
    external_files: list[Path] = field(default_factory=list)  # Those that hold its weights.
