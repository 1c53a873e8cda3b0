"""Locate the bytes of constant tensors, and decode or encode their values."""

import functools
import math
from pathlib import Path

import numpy as np

from refkern.errors import UnsupportedError
from refkern.formats.tflite.flatbuffer import Record
from refkern.io.model_files import ExternalData
from refkern_kernels._arrays import Array

# Indexed by the schema's TensorType.
TYPES = (
    *("float32", "float16", "int32", "uint8", "int64", "object", "bool", "int16", "complex64", "int8", "float64"),
    *("complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4", "bfloat16", "int2", "uint4"),
    *("float8_e4m3fn", "float8_e5m2"),
)
PACKED_BITS = {"int4": 4, "int2": 2, "uint4": 4}


@functools.cache
def get_array_dtype(type_name: str) -> np.dtype | None:
    """The dtype of a tensor's array: one byte per value for packed integers, and None for handles."""
    if type_name in ("resource", "variant"):
        return None
    if type_name in PACKED_BITS:
        return np.dtype(type_name[:-1] + "8")
    if type_name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, type_name))
    return np.dtype(type_name)


class Buffers:
    """A model's constants: inside the flatbuffer, after it, or in external files."""

    def __init__(self, model: Record, content: memoryview, source: Path | bytes) -> None:
        self._model = model
        self._content = np.frombuffer(content, np.uint8)
        self.files = ExternalData(source)
        self._external = {entry.get("id", 0): entry for entry in model.get("external_buffers", ())}
        self._decoded: dict[tuple, Array | None] = {}

    def read_values(self, tensor: Record, type_name: str, shape: tuple[int, ...]) -> Array | None:
        """A tensor's contents, if it has any. Tensors that share a buffer share the array."""
        index, external = tensor.get("buffer", 0), tensor.get("external_buffer", 0)
        key = index, external, type_name, shape
        if key not in self._decoded:
            raw: Array | None = None
            if external:
                raw = self._read_external(self._external[external])
            elif index:
                raw = self.read_bytes(index)
            self._decoded[key] = None if raw is None or not raw.size else decode_buffer(raw, type_name, shape)
        return self._decoded[key]

    def read_bytes(self, index: int) -> Array | None:
        buffer = self._model.get("buffers", ())[index]
        offset = buffer.get("offset", 0)
        return self.read_range(offset, buffer.get("size", 0)) if offset > 1 else buffer.get("data")

    def read_range(self, offset: int, size: int) -> Array:
        content = self._content
        if offset + size > len(content):
            raise ValueError(f"it has {len(content):,} bytes, but a buffer ends at byte {offset + size:,}")
        return content[offset : offset + size]

    def _read_external(self, entry: Record) -> Array:
        name = self._model["external_buffer_groups"][entry.get("group", 0)].get("name", "")
        if entry.get("packing", "") not in ("", "unpacked"):
            raise UnsupportedError(
                f"The weights in {name!r} are packed as {entry['packing']!r}, which is not implemented."
            )
        return self.files.read(name, entry.get("offset", 0), entry.get("length", 0))


def decode_buffer(raw: Array, type_name: str, shape: tuple[int, ...]) -> Array:
    count, dtype = math.prod(shape), np.dtype(get_array_dtype(type_name))
    bits = 32 if type_name == "object" else PACKED_BITS.get(type_name, 8 * dtype.itemsize)
    size = -(-count * bits // 8)
    if min(shape, default=0) < 0 or size > raw.size:
        raise ValueError(f"{raw.size:,} bytes cannot hold {type_name}{list(shape)}")
    if type_name == "object":
        values = _decode_strings(raw)
    elif bits < 8:
        values = np.empty((size, 8 // bits), dtype)
        for k in range(8 // bits):  # The first value is in the lowest bits; a signed shift extends its sign.
            values[:, k] = (raw[:size] << (8 - bits - k * bits)).view(dtype) >> (8 - bits)
        values = values.ravel()[:count]
    else:
        values = raw[:size].view(dtype)
    values = values.reshape(shape) if values.flags.aligned else values.reshape(shape).copy()
    values.flags.writeable = False
    return values


def encode_buffer(values: Array, type_name: str) -> Array:
    if type_name == "object":
        strings = encode_strings(values).ravel().tolist()
        offsets = np.cumsum([4 * len(strings) + 8, *map(len, strings)])
        return np.frombuffer(np.array([len(strings), *offsets], np.int32).tobytes() + b"".join(strings), np.uint8)
    raw = np.ascontiguousarray(values, get_array_dtype(type_name)).reshape(-1).view(np.uint8)
    if bits := PACKED_BITS.get(type_name):
        groups = np.pad(raw & (2**bits - 1), (0, -raw.size % (8 // bits))).reshape(-1, 8 // bits)
        return functools.reduce(np.bitwise_or, (column << k * bits for k, column in enumerate(groups.T)))
    return raw


def encode_strings(x: Array) -> Array:
    """TFLite's strings are bytes; text is encoded as UTF-8. Numeric arrays are returned unchanged."""
    if x.dtype.kind not in "OSU":
        return x
    return np.array([s.encode() if isinstance(s, str) else s for s in x.ravel().tolist()], object).reshape(x.shape)


def _decode_strings(raw: Array) -> Array:
    """The layout is the string count, then count + 1 offsets, then the characters."""
    count = int(np.frombuffer(raw, np.uint32, 1)[0])
    offsets = np.frombuffer(raw, np.int32, count + 1, 4)
    if offsets[0] < 0 or offsets[-1] > raw.size or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("a string lies outside its buffer")
    text = raw.tobytes()
    return np.array([text[start:end] for start, end in zip(offsets.tolist(), offsets[1:].tolist())], object)
