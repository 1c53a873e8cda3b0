"""A low-precision model as its float source plus rounding points, and what `tune` needs from a format about them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from refkern.ir.graph import Graph, ModelFile, Node, Tensor
from refkern.ir.quantization import Quantization
from refkern.ir.traits import OpCategory
from refkern_kernels._arrays import Array


@dataclass(frozen=True, eq=False)
class Rounding:
    """A low-precision type. Tensors that share a scale share one instance."""

    dtype: np.dtype
    quantization: Quantization | None = None
    saturates: bool = False  # For a float type: finite values stay finite, and nonzero ones nonzero.


@dataclass(frozen=True, eq=False)
class RoundingPoint:
    """The rounding of one tensor of the source. It applies until all of its `owners` are kept in float.

    Of several points for one tensor and consumer, the first that applies is used.
    """

    tensor: str
    rounding: Rounding
    owners: frozenset[Node]
    consumer: Node | None = None  # Set if only this node reads the rounded values.
    other_owners: frozenset[Node] | None = None  # Keeping all of these in float removes it too.

    def is_removed_by(self, kept: frozenset[Node]) -> bool:
        return self.owners <= kept or (self.other_owners is not None and self.other_owners <= kept)


@dataclass
class NodeRoundings:
    """How the quantized model stores the operands and results of a node of the source, by tensor name."""

    operands: dict[str, Rounding] = field(default_factory=dict)
    results: dict[str, Rounding] = field(default_factory=dict)
    is_integer_op: bool = False  # Whether the op itself reads quantized values, with no dequantization before it.


@dataclass(frozen=True)
class QuantizedGraph:
    source: Graph
    converted: Graph
    tensors: Mapping[str, Tensor]  # The source's tensors, with the dtypes and shapes that they had in one run.
    nodes: Mapping[Node, NodeRoundings]  # A node that the quantizer removed is missing.
    # (tensor, rounding) -> a rounding of the same type for the range that the tensor has in the samples.
    calibrate: Callable[[str, Rounding], Rounding]


@dataclass(frozen=True)
class LinearLayer:
    weights: str
    channel_axis: int  # Of the weights: one index per output channel.
    multiply_add_count: int


@dataclass(frozen=True)
class Snippet:
    """Python code that passes the ops to keep in float to a tool."""

    tool: str
    parameter: str
    code: str


@dataclass(frozen=True)
class Float16Converter:
    # (node, tensors) -> the float32 operands that are not converted, or None if the node as a whole is not.
    find_float32_operands: Callable[[Node, Mapping[str, Tensor]], Collection[str] | None]
    build_snippets: Callable[[Graph, Sequence[Node]], list[Snippet]]
    # (source, tensors, the points that apply) -> the mixed-precision graph.
    build_graph: Callable[[Graph, Mapping[str, Tensor], Sequence[RoundingPoint]], Graph]


@dataclass(frozen=True)
class MixedPrecisionTools:
    """The rules of a format's quantizer and float16 converter."""

    get_node_name: Callable[[Node], str]  # As the tools take it.
    find_linear_layer: Callable[[Node, Mapping[str, Tensor]], LinearLayer | None]
    list_quantization_points: Callable[[QuantizedGraph], list[RoundingPoint]]
    # (source, the nodes to keep in float, every point of the quantized model) -> a snippet for each quantizer.
    build_quantizer_snippets: Callable[[Graph, Sequence[Node], Sequence[RoundingPoint]], list[Snippet]]
    remedy_options: Mapping[str, str]  # The quantizer's option for each of `tune`'s alternatives.
    # (source, each rounded tensor's rounding, each rounded constant's quantized values) -> the mixed-precision graph.
    build_quantized_graph: Callable[[Graph, Mapping[str, Rounding], Mapping[str, Array]], Graph] | None = None
    float16: Float16Converter | None = None
    build_model_file: Callable[[ModelFile, Graph], ModelFile] = lambda source, graph: source
    # The ops whose quantized results have a fixed range, whatever the calibration.
    fixed_range_categories: Collection[OpCategory] = ()
    has_symmetric_int16: bool = False  # Whether 16-bit activations must have a zero point of 0.


def format_name_list(names: Iterable[str]) -> str:
    """The statement `keep_float = [...]`. Each name is a string literal, whatever characters it has."""
    return "keep_float = [\n" + "".join(f"    {name!a},\n" for name in names) + "]"


def saturate_to_float16(x: Array) -> Array:
    """Convert a constant as converters do: a finite value stays finite, and a nonzero one nonzero."""
    limits = np.finfo(np.float16)
    clamped = np.copysign(np.abs(x).clip(limits.smallest_subnormal, limits.max), x)
    return np.where(np.isfinite(x) & (x != 0), clamped, x).astype(np.float16)
