"""TensorProto and ValueInfoProto as arrays and `Tensor`s."""

import functools
import math
import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refkern import limits
from refkern.errors import UnsupportedError
from refkern.formats.onnx.metadata import TensorMetadata
from refkern.io.model_files import ExternalData
from refkern.ir.graph import Tensor
from refkern_kernels._arrays import Array


@functools.cache
def get_dtype(element_type: int) -> np.dtype:
    if element_type not in helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"Element type {element_type} is not one that ONNX {onnx.__version__} defines.")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def get_bit_width(dtype: np.dtype) -> int:
    """The bits per element in a file. In memory, a sub-byte element takes a byte."""
    packed = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return int(packed[1]) if packed else 8 * dtype.itemsize


def read_array(proto: onnx.TensorProto, external: ExternalData, raw: Array | None = None) -> Array:
    """A read-only array. `raw` is the tensor's raw data, if that was taken out of the protobuf."""
    dtype, count = get_dtype(proto.data_type), math.prod(proto.dims)
    if min(proto.dims, default=0) < 0:
        raise ValueError(f"'{proto.name}' has a negative dimension in its shape {proto.dims}")
    if not count:
        limits.require_size(proto.dims)  # Any other shape is validated against the size of its data.
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        entries, size = (
            {entry.key: entry.value for entry in proto.external_data},
            (count * get_bit_width(dtype) + 7) // 8,
        )
        if int(entries.get("length", size)) not in (0, size):
            raise ValueError(f"the external data of '{proto.name}' has length {entries['length']}, expected {size}")
        raw = external.read(entries.get("location", ""), int(entries.get("offset", 0)), size)
    if raw is None:
        array = numpy_helper.to_array(proto)
    elif get_bit_width(dtype) < 8:
        packed = onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=raw.tobytes())
        array = numpy_helper.to_array(packed)
    else:
        array = np.require(raw.view(dtype).reshape(proto.dims), requirements="A")
    array.flags.writeable = False
    return array


def read_sparse(proto: onnx.SparseTensorProto, external: ExternalData) -> Array:
    """The dense array. Indices are either flat, or one row of coordinates per value."""
    limits.require_size(proto.dims)
    values, indices = read_array(proto.values, external), read_array(proto.indices, external)
    array = np.full(proto.dims, "" if values.dtype == object else 0, values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
    array[np.unravel_index(flat, array.shape)] = values
    array.flags.writeable = False
    return limits.track_allocation(array)


def read_value_info(value: onnx.ValueInfoProto) -> Tensor:
    type_proto, container = value.type, ""
    while (field := type_proto.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        container = container or field.removesuffix("_type")
        type_proto = type_proto.map_type.value_type if field == "map_type" else getattr(type_proto, field).elem_type
    declared = type_proto.sparse_tensor_type if field == "sparse_tensor_type" else type_proto.tensor_type
    return Tensor(
        value.name,
        get_dtype(declared.elem_type) if declared.elem_type else None,
        tuple(map(_read_dimension, declared.shape.dim)) if declared.HasField("shape") else None,
        container=container,
        metadata=TensorMetadata(value.type.SerializeToString()) if container else None,
    )


def _read_dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
