"""Convert between a flatbuffer tensor and a `Tensor`."""

from collections.abc import Callable, Sequence

import numpy as np

from refkern import limits
from refkern.formats.tflite.buffers import PACKED_BITS, TYPES, Buffers, get_array_dtype
from refkern.formats.tflite.flatbuffer import Record, get_integers
from refkern.formats.tflite.metadata import TensorMetadata, get_tensor_metadata, update_tensor_metadata
from refkern.formats.tflite.quantization_records import read_quantization, write_quantization
from refkern.ir.graph import Tensor
from refkern_kernels import sparse
from refkern_kernels._arrays import Array

_INDEX_VECTOR_TYPES = {"uint16": 2, "uint8": 3}


@np.errstate(invalid="ignore")  # A damaged scale may be any bit pattern.
def read_tensors(records: Sequence[Record], names: Sequence[str], buffers: Buffers) -> list[Tensor]:
    tensors = [_read_tensor(record, name, index, buffers) for index, (record, name) in enumerate(zip(records, names))]
    for tensor, record in zip(tensors, records):
        if "quantization" in record:
            read_quantization(record["quantization"], tensor, tensors)
    return tensors


def _read_tensor(record: Record, name: str, index: int, buffers: Buffers) -> Tensor:
    type_code, shape = record.get("type", 0), get_integers(record, "shape")
    signature = get_integers(record, "shape_signature")
    tensor = Tensor(name, is_variable=record.get("is_variable", False))
    tensor.index, tensor.stored_shape = index, shape
    if len(signature) == len(shape):
        tensor.shape = tuple(None if min(size, declared) < 0 else size for size, declared in zip(shape, signature))
    else:
        tensor.shape = tuple(None if size < 0 else size for size in shape)
    if not 0 <= type_code < len(TYPES):
        raw_data = buffers.read_bytes(record["buffer"]) if record.get("buffer") else None
        tensor.metadata = TensorMetadata(type_code, raw_data=raw_data, unsupported_feature=f"type number {type_code}")
        return tensor
    type_name = TYPES[type_code]
    tensor.dtype = get_array_dtype(type_name)
    packed_type = type_name if type_name in PACKED_BITS else None
    tensor.metadata = TensorMetadata(type_code, packed_type, variant_tensors=record.get("variant_tensors"))
    if tensor.dtype is not None and not tensor.is_variable:
        if "sparsity" in record:
            limits.require_size(shape)
            layout = _read_layout(record["sparsity"])
            update_tensor_metadata(tensor, sparsity=layout)
            values = buffers.read_values(record, type_name, (layout.count(),))
            values = np.zeros(0, tensor.dtype) if values is None else values
            tensor.data = limits.track_allocation(sparse.densify(values, layout, shape))
            tensor.data.flags.writeable = False
        else:
            tensor.data = buffers.read_values(record, type_name, shape)
    if tensor.data is not None:
        tensor.shape = shape
    elif not shape and not record.get("has_rank"):
        tensor.shape = None
    return tensor


def _read_layout(record: Record) -> sparse.Layout:
    levels = [
        sparse.Compressed(level["segments"]["values"], level["indices"]["values"])
        if level.get("format")
        else level.get("dense_size", 0)
        for level in record["dim_metadata"]
    ]
    return sparse.Layout(get_integers(record, "traversal_order"), get_integers(record, "block_map"), tuple(levels))


def write_tensor(
    tensor: Tensor, add_buffer: Callable[[Array, str], int], add_tensor: Callable[[Tensor], int]
) -> Record:
    """`add_buffer(values, type_name)` and `add_tensor(tensor)` each return the index of the added entry."""
    metadata, data = get_tensor_metadata(tensor), tensor.data
    type_code = metadata.type_code if tensor.dtype is None else TYPES.index(metadata.packed_type or tensor.dtype.name)
    declared = tensor.shape or () if data is None else data.shape
    signature = [size if isinstance(size, int) else -1 for size in declared]
    stored = tensor.stored_shape or ()
    defaults = stored if len(stored) == len(signature) else [1] * len(signature)
    record = {
        "name": tensor.name,
        "type": type_code,
        "shape": [default if size < 0 else size for size, default in zip(signature, defaults)],
        "shape_signature": signature if -1 in signature else None,
        "has_rank": tensor.shape is not None,
        "is_variable": tensor.is_variable,
        "variant_tensors": metadata.variant_tensors,
        "quantization": write_quantization(tensor, add_tensor),
    }
    if data is not None and (layout := metadata.sparsity):
        record["sparsity"], data = _write_layout(layout), data.ravel()[layout.positions(data.shape)]
    if metadata.raw_data is not None:
        return record | {"buffer": add_buffer(metadata.raw_data, "uint8")}
    return record if data is None else record | {"buffer": add_buffer(data, TYPES[type_code])}


def _write_layout(layout: sparse.Layout) -> Record:
    def write_level(level: int | sparse.Compressed) -> Record:
        if not isinstance(level, sparse.Compressed):
            return {"dense_size": level}
        record: Record = {"format": 1}
        for name, values in level._asdict().items():
            record |= {f"{name}_type": _INDEX_VECTOR_TYPES.get(values.dtype.name, 1), name: {"values": values}}
        return record

    levels = [write_level(level) for level in layout.levels]
    return {"traversal_order": layout.order, "block_map": layout.blocked, "dim_metadata": levels}
