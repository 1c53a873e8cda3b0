"""Parse models that are embedded in C source as byte arrays, as by `xxd -i` and for TFLite Micro."""

import codecs
import contextlib
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO

from refkern.errors import RefkernError
from refkern.formats.detection import is_tflite

MAX_SOURCE_BYTES = 1 << 28  # A model of about 40 MB.

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Windows PowerShell redirects output as UTF-16.
# The patterns are possessive or length-limited, so that matching takes linear time on any text.
_COMMENT_OR_STRING = re.compile(rb'//[^\r\n]*+|/\*.*?(?:\*/|\Z)|"(?:[^"\\\r\n]|\\.)*+"?', re.DOTALL)
_DEFINITION = re.compile(rb"\b(\w++)\s*+\[[^\[\]]{0,200}+\][^=;{}\[]{0,200}+=\s*+\{([^{}]*+)(\}?)")
_DECLARATION = re.compile(rb"\bextern\s[^;\[]{0,200}+\[")
_ELEMENT = re.compile(rb"[^,\s]++")
_INTEGER = re.compile(rb"(-?(?:(0x[0-9a-f]{1,8})|(0[0-7]{0,8})|[1-9][0-9]{0,2}))u?", re.IGNORECASE)


def is_text(header: bytes) -> bool:
    return header.startswith(_UTF16_MARKS) or not re.search(rb"[\0-\x08\x0e-\x1f]", header)


def find_c_arrays(file: IO[bytes], label: str) -> dict[str, Callable[[], bytes]]:
    """A reader for each array that holds a TFLite model, by its name; or else for the only array of bytes."""
    if (size := file.seek(0, io.SEEK_END)) > MAX_SOURCE_BYTES:
        raise RefkernError(
            f"{label} is {size:,} bytes of text, past the limit of {MAX_SOURCE_BYTES:,} for a C array. "
            "Give the model in binary form."
        )
    file.seek(0)
    text = file.read()
    if text.startswith(_UTF16_MARKS):
        text = text.decode("utf-16", errors="replace").encode()
    code = _COMMENT_OR_STRING.sub(b" ", text)
    headers = {}
    for definition in _DEFINITION.finditer(code):
        with contextlib.suppress(ValueError):  # It is an array of something else.
            headers[definition] = bytes(itertools.islice(_iter_bytes(definition[2]), 8))
    models = [definition for definition, header in headers.items() if is_tflite(header)]
    if not models and len(headers) == 1:
        models = list(headers)
    if not models and headers:
        raise RefkernError(f"{label} defines {len(headers)} byte arrays, and none is a TFLite model.")
    if not models and _DECLARATION.search(code):
        raise RefkernError(f"{label} only declares an array. Give the source file that defines it.")
    readers = {definition[1].decode(): functools.partial(_read_array, definition, label) for definition in models}
    if len(readers) < len(models):
        raise RefkernError(f"{label} defines one array several times, and #if is not evaluated. Keep one definition.")
    return dict(readers)


def _read_array(definition: re.Match[bytes], label: str) -> bytes:
    name, elements, closing_brace = definition.groups()
    if not closing_brace:
        raise RefkernError(f"{label} is truncated: the array {name.decode()} has no closing brace.")
    try:
        return bytes(_iter_bytes(elements))
    except ValueError as error:
        raise RefkernError(f"The array {name.decode()} in {label} {error}.") from None


def _iter_bytes(elements: bytes) -> Iterator[int]:
    return (_parse_byte(element[0]) for element in _ELEMENT.finditer(elements))


@functools.lru_cache(maxsize=1024)
def _parse_byte(literal: bytes) -> int:
    match = _INTEGER.fullmatch(literal)
    if not match or not -128 <= (value := int(match[1], 16 if match[2] else 8 if match[3] else 10)) <= 255:
        raise ValueError(f"has the element '{literal[:40].decode(errors='replace')}', expected a byte")
    return value % 256
