"""What a TFLite file records beyond the fields of `Tensor`, `Node` and `ModelFile`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from refkern.formats.tflite.flatbuffer import Record
from refkern.ir.graph import ModelFile, Node, Tensor
from refkern.ir.quantization import Quantization
from refkern_kernels._arrays import Array
from refkern_kernels.sparse import Layout


@dataclass(eq=False)
class StoredQuantization:
    """The record as the file has it. The encoding selects a runtime's kernel, so the writer must not normalize it."""

    record: Record
    parameter_tensors: dict[str, Tensor]  # What the record's `scales` and `zero_points` indices refer to.
    parsed: Quantization | None = None


@dataclass(frozen=True, eq=False)
class TensorMetadata:
    type_code: int = 0  # The schema's TensorType. It is written back only for a tensor that has no dtype.
    packed_type: str | None = None  # "int4", "int2" or "uint4". The tensor's array has one value per byte.
    sparsity: Layout | None = None  # How the file stores the constant. `Tensor.data` is always dense.
    stored_quantization: StoredQuantization | None = None
    variant_tensors: list[Record] | None = None  # The element types of a variant tensor.
    raw_data: Array | None = None  # The bytes of a constant whose type is unknown.
    unsupported_feature: str | None = None  # The type or quantization that prevents every op from using the tensor.
    input_values: Array | None = None  # Set by the builder: the values to feed to this graph input.


@dataclass(frozen=True)
class NodeMetadata:
    intermediates: tuple[str, ...] = ()  # Tensors that only describe the quantization of values inside the op.


@dataclass(frozen=True)
class FileMetadata:
    entries: Mapping[str, Array | None] = field(default_factory=dict)  # The bytes of each metadata buffer, by name.


_DEFAULT_TENSOR_METADATA = TensorMetadata()


def get_tensor_metadata(tensor: Tensor) -> TensorMetadata:
    return tensor.metadata if isinstance(tensor.metadata, TensorMetadata) else _DEFAULT_TENSOR_METADATA


def update_tensor_metadata(tensor: Tensor, **changes: Any) -> None:
    tensor.metadata = replace(get_tensor_metadata(tensor), **changes)


def get_node_metadata(node: Node) -> NodeMetadata:
    return node.metadata if isinstance(node.metadata, NodeMetadata) else NodeMetadata()


def get_file_metadata(model_file: ModelFile) -> FileMetadata:
    return model_file.metadata if isinstance(model_file.metadata, FileMetadata) else FileMetadata()
