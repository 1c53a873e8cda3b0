"""Convert between a flatbuffer's bytes and nested dicts, using the tables in `schema`.

A dict has only the fields that the file has. Vectors of numbers are arrays that view the file.
"""

import functools
import struct
from typing import Any

import flatbuffers
import numpy as np

from refkern.formats.tflite.schema import UNIONS, Field, get_fields

Record = dict[str, Any]
UNKNOWN_FIELD_PREFIX = "field_"
_SCALARS = {code: struct.Struct(f"<{code}") for code in "?bBhHiIqQfd"}
_read_uint32, _read_int32, _read_uint16 = (_SCALARS[code].unpack_from for code in "IiH")


def decode(content: memoryview) -> Record:
    """The model's table. Raises ValueError or struct.error if anything points outside the content."""
    return _Decoder(content).read_table("Model", _read_uint32(content, 0)[0])


def get_integers(record: Record, field: str) -> tuple[int, ...]:
    return tuple(record[field].tolist()) if field in record else ()


class _Decoder:
    def __init__(self, content: memoryview) -> None:
        self.content = content
        self.layouts: dict[tuple[str, int], list[tuple[Field, int]]] = {}
        # Tables may be shared, so a small file could otherwise describe a model of unbounded size.
        self.budget = 4 * len(content) + (1 << 16)

    def read_table(self, name: str, position: int) -> Record:
        content = self.content
        record: Record = {}
        key = name, position - _read_int32(content, position)[0]
        self.consume_budget(16)
        if key not in self.layouts:
            self.layouts[key] = self.read_layout(*key)
        for field, offset in self.layouts[key]:
            type_name, field_position = field.type, position + offset
            if not type_name:
                record[field.name] = True
            elif type_name in _SCALARS and not field.is_vector:
                record[field.name] = _SCALARS[type_name].unpack_from(content, field_position)[0]
            elif field.is_vector or type_name == "string":
                record[field.name] = self.read_vector(
                    type_name, field_position + _read_uint32(content, field_position)[0]
                )
            elif table_name := _get_table_name(field, record):
                record[field.name] = self.read_table(
                    table_name, field_position + _read_uint32(content, field_position)[0]
                )
        return record

    def read_layout(self, name: str, vtable: int) -> list[tuple[Field, int]]:
        """The fields that are present, with their offsets. An option newer than the schema is named `field_N`."""
        if vtable < 0:
            raise ValueError(f"a {name} table lies outside the file")
        size, known_fields = _read_uint16(self.content, vtable)[0], get_fields(name)
        self.consume_budget(size // 4)
        offsets = struct.unpack_from(f"<{max(size - 4, 0) // 2}H", self.content, vtable + 4)
        first_unknown_slot = max(known_fields, default=-1) + 1 if name.endswith("Options") else len(offsets)
        return [
            (known_fields.get(slot) or Field(f"{UNKNOWN_FIELD_PREFIX}{slot}", ""), offset)
            for slot, offset in enumerate(offsets)
            if offset and (slot in known_fields or slot >= first_unknown_slot)
        ]

    def read_vector(self, type_name: str, position: int) -> Any:
        count, start = _read_uint32(self.content, position)[0], position + 4
        items = np.frombuffer(self.content, _get_element_dtype(type_name), count, start)
        self.consume_budget(0 if type_name == "B" else count)
        if type_name == "string":
            return items.tobytes().decode(errors="backslashreplace")
        if type_name in _SCALARS:
            return items
        return [self.read_table(type_name, start + 4 * i + int(offset)) for i, offset in enumerate(items)]

    def consume_budget(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise ValueError("it describes more than it holds")


@functools.cache
def _get_element_dtype(type_name: str) -> np.dtype:
    return np.dtype(np.dtype(type_name if type_name in _SCALARS else "B" if type_name == "string" else "I").name)


def _get_table_name(field: Field, record: Record) -> str | None:
    """The table that a field holds, or None for a member that its union does not list."""
    if field.type not in UNIONS:
        return field.type
    code = record.get(f"{field.name}_type")
    return UNIONS[field.type].get(code) if code else None


def encode(model: Record, size_hint: int) -> memoryview:
    builder = flatbuffers.Builder(size_hint)
    builder.Finish(_encode_table(builder, "Model", model), b"TFL3")
    return memoryview(builder.Bytes)[builder.Head() :]


def _encode_table(builder: flatbuffers.Builder, name: str, record: Record) -> int:
    layout = get_fields(name)
    if unknown := record.keys() - {field.name for field in layout.values()}:
        raise ValueError(f"{name} has no field {min(unknown)}")
    present = [
        (slot, field, record[field.name]) for slot, field in layout.items() if record.get(field.name) is not None
    ]
    offsets = {
        slot: _encode_vector(builder, field.type, value)
        if field.is_vector or field.type == "string"
        else _encode_table(builder, _get_table_name(field, record) or "", value)
        for slot, field, value in present
        if field.is_vector or field.type not in _SCALARS
    }
    builder.StartObject(max(layout, default=-1) + 1)
    for slot, field, value in present:
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            getattr(builder, f"Prepend{_get_builder_type_name(field.type)}Slot")(slot, value, field.default)
    return builder.EndObject()


@functools.cache
def _get_builder_type_name(type_name: str) -> str:
    return _get_element_dtype(type_name).name.capitalize()


def _encode_vector(builder: flatbuffers.Builder, type_name: str, items: Any) -> int:
    if type_name == "string":
        return builder.CreateString(items)
    if type_name not in _SCALARS:
        offsets = [_encode_table(builder, type_name, item) for item in items]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    array = (
        np.frombuffer(items, np.uint8)
        if isinstance(items, bytes)
        else np.ascontiguousarray(items, _get_element_dtype(type_name))
    )
    # Runtimes read weights in place, with aligned loads.
    builder.StartVector(array.itemsize, array.size, 16 if type_name == "B" else array.itemsize)
    builder.head -= array.nbytes
    np.frombuffer(builder.Bytes, array.dtype, array.size, builder.head)[:] = array.ravel()
    return builder.EndVector()
