"""What the rest of refkern needs from a model format. Each package under `refkern.formats` has one, as `FORMAT`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refkern.errors import RefkernError, UnsupportedError
from refkern.execution.float_equivalent import FloatEquivalent
from refkern.execution.mixed_precision import MixedPrecisionTools
from refkern.execution.registry import Adapter, Registry
from refkern.io.atomic import open_atomic
from refkern.io.weight_files import WeightFiles
from refkern.ir.graph import Graph, ModelFile, Node, Value
from refkern.ir.traits import OpTraits
from refkern_kernels._arrays import Array

if TYPE_CHECKING:
    from refkern.execution.integer_layer import IntegerLayer


@dataclass(frozen=True)
class Format:
    name: str
    suffix: str
    registry: Registry
    # Each runtime's rounding rules by runtime name, the default first. str() of a profile's field describes the rule.
    profiles: Mapping[str, Any]
    read: Callable[[Path | bytes], ModelFile]
    # Serializes a graph whose nodes come from the file: a subgraph of it, or one with other constants or outputs.
    write: Callable[[ModelFile, Graph], bytes]
    # Why a node is outside what the adapters were written for, such as a newer op version.
    get_unsupported_reason: Callable[[Node, Graph], str | None] = lambda node, graph: None
    # Raises if a node's operands have dtypes that its op does not accept.
    validate_operands: Callable[[Node, Sequence[Value]], None] = lambda node, operands: None
    # (executor, operands) -> each output of a quantized op before rounding, in units of its scale; None if unknown.
    compute_unrounded: Callable[[Any, Sequence[Value]], Sequence[Value] | None] = lambda executor, operands: None
    # A subclass of `Plan`, if nodes cannot simply run in topological order.
    plan: type | None = None
    # Like `write`, but to a path, with the weights in the given files, or in a second one if they exceed a size limit.
    write_to: Callable[[ModelFile, Graph, Path, WeightFiles | None], None] | None = None
    # (op, operands, results) -> what a quantized op computes without rounding; None for any other op.
    get_float_equivalent: Callable[[Any, Sequence[Value], Sequence[Value]], FloatEquivalent | None] = lambda *_: None
    mixed_precision: MixedPrecisionTools | None = None  # The rules of the format's quantizer, for `tune`.

    # The fields below serve `check` alone.
    image_channel_axis: int = -1
    sequence_ops: frozenset[str] = frozenset()  # The ops that produce a sequence, which not every runtime can return.
    has_stale_tensors: bool = False  # Whether a dump of a runtime's tensors includes some that it never wrote.
    # (executor, operands) -> the products of an integer convolution or matrix product; None for any other op.
    get_integer_layer: Callable[[Any, Sequence[Value]], IntegerLayer | None] = lambda executor, operands: None
    # A model that shows whether a runtime saturates sums of 8-bit products, with its inputs and expected outputs.
    build_saturation_model: Callable[[], tuple[bytes, dict[str, Array], dict[str, Array]]] | None = None
    # Set if `read` freezes the graph: the driver options that run a signature of the file itself.
    build_original_file_options: Callable[[Path | bytes, Graph], dict[str, Any]] | None = None

    def save(self, model_file: ModelFile, graph: Graph, path: Path, weight_files: WeightFiles | None = None) -> None:
        if self.write_to:
            return self.write_to(model_file, graph, path, weight_files)
        with open_atomic(path) as file:
            file.write(self.write(model_file, graph))

    def get_profile(self, like: str | None) -> Any:
        if like is not None and like not in self.profiles:
            raise RefkernError(
                f"No rounding rules for '{like}' on this format. Choose from {', '.join(self.profiles)}."
            )
        return self.profiles[like or next(iter(self.profiles))]

    def get_traits(self, node: Node) -> OpTraits:
        return self.registry.get_traits(node)

    def get_adapter(self, node: Node, graph: Graph) -> Adapter:
        """The adapter that implements the node. Raises `UnsupportedError` with the reason if there is none."""
        candidates = self.registry.find_candidates(node)
        if not candidates:
            if any((adapter.domain, adapter.op) == (node.domain, node.op) for adapter in self.registry):
                raise UnsupportedError(f"version {node.version} is not implemented")
            raise UnsupportedError(self.describe_unknown_op(node))
        for adapter in candidates:
            operand = node.inputs[adapter.typed_by] if adapter.typed_by < len(node.inputs) else ""
            if not adapter.types or graph.get_tensor(operand).type_name in adapter.types:
                if reason := self.get_unsupported_reason(node, graph) or adapter.get_unsupported_reason(node):
                    raise UnsupportedError(reason)
                return adapter
        raise UnsupportedError(f"type {graph.get_tensor(operand).type_name} is not implemented")

    def describe_unknown_op(self, node: Node) -> str:
        return f"this {node.domain} op is not implemented" if node.domain else "this op is not implemented"

    def find_unsupported_nodes(self, graph: Graph) -> dict[Node, str]:
        """Every node that has no adapter, in subgraphs too, with the reason."""
        reasons = {}
        for subgraph in graph.walk():
            for node in subgraph.nodes:
                try:
                    self.get_adapter(node, subgraph)
                except UnsupportedError as error:
                    reasons[node] = str(error)
        return reasons


def strip_release(like: str) -> str:
    """The name of a profile without its release suffix: `litert` for `litert-2.4`."""
    return re.sub(r"-[\d.]+$", "", like)
