"""Convert TensorFlow's data types, shapes and stored tensors to and from NumPy."""

import math

import numpy as np

from refkern import limits
from refkern.errors import UnsupportedError
from refkern.formats.tensorflow.messages import Message
from refkern.ir.graph import Shape
from refkern_kernels._arrays import Array

STRING, BFLOAT16, RESOURCE, VARIANT = 7, 14, 20, 21
# By DataType number: NumPy's name, and the field that holds values which are not stored as raw bytes.
_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    STRING: ("object", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    BFLOAT16: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
_DATA_TYPES_BY_NAME = {name: data_type for data_type, (name, _) in _TYPES.items()}


def decode_dtype(data_type: int) -> np.dtype | None:
    """None for a resource, a variant and the other types that are no plain arrays."""
    if data_type == BFLOAT16:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_TYPES[data_type][0]) if data_type in _TYPES else None


def encode_dtype(dtype: np.dtype | None) -> int:
    if dtype is None or dtype.name not in _DATA_TYPES_BY_NAME:
        raise UnsupportedError(f"A tensor of type {dtype or 'unknown'} cannot be written to a TensorFlow graph.")
    return _DATA_TYPES_BY_NAME[dtype.name]


def read_shape(proto: Message) -> Shape | None:
    return None if proto.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def write_shape(shape: Shape | None, proto: Message) -> None:
    proto.Clear()
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=size if isinstance(size, int) else -1)


def read_array(proto: Message) -> Array:
    """A list of values that is too short repeats its last one, and an empty list means zeros."""
    dtype, shape = decode_dtype(proto.dtype), [dim.size for dim in proto.tensor_shape.dim]
    if dtype is None:
        raise UnsupportedError(f"A constant of TensorFlow's DataType {proto.dtype} is not implemented.")
    if content := proto.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    field = _TYPES[proto.dtype][1]
    stored_values = list(getattr(proto, field))
    if proto.dtype == STRING:
        values = np.array([text.decode(errors="surrogateescape") for text in stored_values] or [""], object)
    elif stored_values and (field == "half_val" or dtype.kind == "c"):
        values = np.array(stored_values, np.uint16 if field == "half_val" else np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(stored_values or [0], dtype)
    limits.require_size(shape)
    size = math.prod(shape)
    values = np.append(values[:size], values[-1:].repeat(max(size - len(values), 0))).reshape(shape)
    values.flags.writeable = False
    return limits.track_allocation(values)


def write_array(values: Array, proto: Message) -> None:
    proto.dtype = encode_dtype(values.dtype)
    write_shape(values.shape, proto.tensor_shape)
    if proto.dtype == STRING:
        proto.string_val.extend(x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in values.flat)
    else:
        proto.tensor_content = values.tobytes()
