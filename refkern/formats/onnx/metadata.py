"""What the reader keeps of an ONNX file beyond the graph, so that the writer can restore it."""

from dataclasses import dataclass, field

from refkern.ir.graph import ModelFile, Node, Tensor


@dataclass(frozen=True)
class ModelMetadata:
    ir_version: int
    opsets: dict[str, int]  # By domain.
    functions: list[bytes]  # Each a serialized FunctionProto.


@dataclass(frozen=True)
class NodeMetadata:
    attribute_types: dict[str, int] = field(default_factory=dict)  # An empty list does not show its AttributeType.
    standard_opset: int = 0  # The version of the default domain, which a function body of another domain uses.
    overload: str = ""


@dataclass(frozen=True)
class TensorMetadata:
    type_proto: bytes = b""  # The serialized type of a sequence, optional or map.


def get_model_metadata(model_file: ModelFile) -> ModelMetadata:
    assert isinstance(model_file.metadata, ModelMetadata)
    return model_file.metadata


def get_node_metadata(node: Node) -> NodeMetadata:
    return node.metadata if isinstance(node.metadata, NodeMetadata) else NodeMetadata()


def get_tensor_metadata(tensor: Tensor) -> TensorMetadata:
    return tensor.metadata if isinstance(tensor.metadata, TensorMetadata) else TensorMetadata()
