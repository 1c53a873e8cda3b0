"""The part of protobuf's wire format needed to read and write a model's weights, which protobuf would copy twice."""

import enum
import mmap
from collections.abc import Iterator
from typing import NamedTuple

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # Field numbers in ModelProto, GraphProto and TensorProto.

type Buffer = bytes | mmap.mmap
type Chunks = list[bytes | memoryview]  # An encoding, not yet concatenated.


class WireType(enum.IntEnum):
    VARINT = 0
    I64 = 1
    LEN = 2
    I32 = 5


_FIXED_SIZES: dict[int, int] = {WireType.I64: 8, WireType.I32: 4}
_MAX_VARINT_BYTES = 10


class Span(NamedTuple):
    start: int
    end: int


def split_field(content: Buffer, messages: list[Span], field_number: int) -> tuple[bytes, list[Span]]:
    """A message without one LEN field, and the spans of that field's payloads. Protobuf merges repeated `messages`."""
    remainder, payloads = [], []
    for message in messages:
        offset = message.start
        for record_start, tag, payload in _iter_records(content, message):
            if tag == _encode_tag(field_number):
                remainder.append(content[offset:record_start])
                payloads.append(payload)
                offset = payload.end
        remainder.append(content[offset : message.end])
    return b"".join(remainder), payloads


def encode_field(field_number: int, payload: Chunks) -> Chunks:
    """The record of a LEN field: tag, length, payload."""
    return [encode_varint(_encode_tag(field_number)) + encode_varint(sum(map(len, payload))), *payload]


def decode_varint(content: Buffer, offset: int) -> tuple[int, int]:
    """The value and the offset after it. Each byte has 7 bits, least significant first, and a continuation bit."""
    value = 0
    for index, byte in enumerate(content[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError(f"the varint at byte {offset} is not terminated")


def encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def _encode_tag(field_number: int) -> int:
    return field_number << 3 | WireType.LEN


def _iter_records(content: Buffer, message: Span) -> Iterator[tuple[int, int, Span]]:
    """Each record's start offset, tag and payload."""
    end = message.start
    while (start := end) < message.end:
        tag, offset = decode_varint(content, start)
        field_number, wire_type = tag >> 3, tag & 7
        if not field_number or wire_type not in WireType:
            raise ValueError(f"invalid protobuf tag {tag} at byte {start}")
        if wire_type in _FIXED_SIZES:
            end = offset + _FIXED_SIZES[wire_type]
        else:
            value, offset = decode_varint(content, offset)
            end = offset + value if wire_type == WireType.LEN else offset
        if end > message.end:
            raise ValueError(f"the field at byte {start} is truncated by {end - message.end:,} bytes")
        yield start, tag, Span(offset, end)
