"""Numbers, arrays and untrusted text as C99 source, and the file that holds it."""

import hashlib
import math
import os
import re
import textwrap
from pathlib import Path

import numpy as np

from refkern.errors import RefkernError, UnsupportedError
from refkern.io.atomic import open_atomic
from refkern.io.paths import validate_regular_file
from refkern_kernels._arrays import Array, is_float

_MAX_STRING_BYTES = 4095  # The longest string literal that C99 guarantees.
_DIGEST_PREFIX = b"/* refkern replaces this file only while the text above has the SHA-256 digest"


def to_identifier(text: str) -> str:
    identifier = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return identifier if identifier[:1].isalpha() else f"op_{identifier}"


def format_string(text: str | bytes) -> str:
    """A string literal. Octal escapes leave no quote, trigraph, line break or comment delimiter in it."""
    encoded = (text.encode(errors="backslashreplace") if isinstance(text, str) else text)[:_MAX_STRING_BYTES]
    escaped = re.sub(rb'[^ -~]|["\\?*]', lambda match: b"\\%03o" % ord(match[0]), encoded)
    return f'"{escaped.decode()}"'


def format_number(value: int | float, c_type: str = "") -> str:
    """A constant expression whose value is exactly `value`."""
    if isinstance(value, int):
        if value == -(2**63):  # Its magnitude is no valid literal.
            return "INT64_MIN"
        return f"{value:d}{'u' * (value >= 2**63)}"
    if math.isnan(value):
        return "NAN"
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f" if c_type == "float" else repr(value)


def get_c_type(dtype: np.dtype) -> str:
    """The narrowest standard type that holds every value of `dtype`."""
    if is_float(dtype):
        return "double" if dtype.itemsize == 8 else "float"
    if not np.can_cast(dtype, np.int64) and not np.can_cast(dtype, np.uint64):
        raise UnsupportedError(f"A C header cannot hold a tensor of type {dtype}. Omit --format c.")
    return f"{'u' * np.can_cast(dtype, np.uint64)}int{8 * dtype.itemsize}_t"


def format_array(name: str, values: Array) -> str:
    """The definition of a flat array in row-major order. C has no empty array, so that holds one 0."""
    c_type = get_c_type(values.dtype)
    numbers = values.astype(float).ravel().tolist() if is_float(values.dtype) else map(int, values.ravel().tolist())
    items = ", ".join(format_number(number, c_type) for number in numbers) or "0"
    if len(items) > 60:
        rows = (row.strip() for row in re.findall(r".{1,114}(?: |$)", items))
        items = "\n" + textwrap.indent("\n".join(rows), "    ") + "\n"
    return f"static const {c_type} {name}[{max(values.size, 1)}] = {{{items}}};"


def validate_source_file(path: Path) -> None:
    """Raise unless `path` is new, or a file from `write_source_file` that has not changed since."""
    validate_regular_file(path)
    if os.path.exists(path) and (content := path.read_bytes()) != _append_digest(content.rpartition(_DIGEST_PREFIX)[0]):
        raise RefkernError(
            f"{path} was not written by refkern or has changed since, and will not be overwritten. Choose another name."
        )


def write_source_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RefkernError(f"Cannot write {path}: {error.strerror or error}.") from error
    validate_source_file(path)
    with open_atomic(path) as file:
        file.write(_append_digest(text.encode("ascii")))


def _append_digest(content: bytes) -> bytes:
    return b"%s%s\n   %s */\n" % (content, _DIGEST_PREFIX, hashlib.sha256(content).hexdigest().encode())
