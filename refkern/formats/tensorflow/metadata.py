"""What the TensorFlow reader records about nodes and tensors, beyond the format-independent fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from refkern.ir.graph import Node, Tensor


@dataclass(frozen=True)
class NodeMetadata:
    proto: bytes = b""  # The serialized NodeDef, for the writer.
    library: bytes = b""  # The serialized function library of the node's GraphDef.
    producer_version: int = 0
    type_attributes: Mapping[str, np.dtype | None] = field(default_factory=dict)  # Such as T, which no adapter gets.
    unsupported_reason: str | None = None


@dataclass(frozen=True)
class TensorMetadata:
    control_dependencies: tuple[str, ...] = ()  # A constant in a TensorFlow 1 branch is dead if one of these is.
    state_input: str = ""  # The variable whose value the tensor holds at the start of a run.
    state_output: str = ""  # The variable whose value it holds at the end.


def get_node_metadata(node: Node) -> NodeMetadata:
    return node.metadata if isinstance(node.metadata, NodeMetadata) else NodeMetadata()


def get_tensor_metadata(tensor: Tensor) -> TensorMetadata:
    return tensor.metadata if isinstance(tensor.metadata, TensorMetadata) else TensorMetadata()
