"""Arrays in CSV and JSON files, also as spreadsheets and Windows programs save them."""

import csv
import itertools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from refkern.errors import RefkernError
from refkern.text import escape_line
from refkern_kernels._arrays import Array

_COMMENT = re.compile(r"#(?![A-Z]{2}|N/)|sep=")  # Not a spreadsheet's error value, such as #N/A or #DIV/0!.
_INVALID_VALUE = re.compile(r"\W*+\d[\W\de]*+|n/?a|null|none|#\S++|[-?]", re.IGNORECASE)  # It is no column name.
_INTEGER = re.compile(r"[+-]?\d{1,20}")
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class TableArray(np.ndarray):
    """Numbers from a CSV file. A table cannot state a tensor's shape, so the input's shape may be applied to it."""


class _ContentError(RefkernError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(escape_line(f"{path}: {reason}"))


def read_json(path: Path) -> Any:
    """Nested lists as an array, an object as arrays by name, and a list of objects as those arrays stacked."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            repeated_key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise _ContentError(path, f"an object has the key {repeated_key!r:.40} twice. Remove one.")
        return content

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except ValueError as error:
        raise _ContentError(path, f"invalid JSON. {error}.") from error
    if isinstance(content, list) and content and all(isinstance(item, dict) for item in content):
        for index, item in enumerate(content):
            if keys := item.keys() ^ content[0].keys():
                raise _ContentError(path, f"only one of the objects 0 and {index} has the key {min(keys)!r:.40}.")
        content = {name: [item[name] for item in content] for name in content[0]}
    if isinstance(content, dict):
        return {name: _convert_nested_lists(x, path) for name, x in content.items()}
    return _convert_nested_lists(content, path)


def _convert_nested_lists(lists: Any, path: Path) -> Array:
    items = np.array(lists, object)
    types = set(map(type, items.ravel()))
    if list in types:
        raise _ContentError(path, f"the lists at depth {items.ndim} differ in length, expected a rectangular array.")
    if str in types and types != {str}:
        text = next(item for item in items.ravel() if isinstance(item, str))
        raise _ContentError(path, f"an array mixes strings, such as {text!r:.40}, with other values.")
    return items if str in types else np.array(lists)  # A string dtype would pad every item to the longest.


def read_csv(path: Path) -> Array:
    """The table [rows, columns], without header rows and without the unnamed index column that pandas writes."""
    content = path.read_bytes()
    rows, delimiter = _split_cells(content.decode(json.detect_encoding(content), errors="replace"), path)
    if not (rows := _remove_labels(rows, path)):
        raise _ContentError(path, "no row holds numbers.")
    for row_index, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise _ContentError(path, f"data row {row_index} has {len(row)} values, expected {len(rows[0])}.")
        if invalid := [cell for cell in row if not _is_number(cell)]:
            raise _ContentError(path, f"data row {row_index} has {invalid[0]!r:.40}, expected a number.")
    cells = [cell for row in rows for cell in row]
    _validate_decimal_separator(cells, delimiter, path)
    return _parse_numbers(cells).reshape(len(rows), -1).view(TableArray)


def _split_cells(text: str, path: Path) -> tuple[list[list[str]], str]:
    """The rows without their trailing empty cells, and the delimiter."""
    lines = [line + "\n" for line in text.splitlines() if line.strip(" \t,;") and not _COMMENT.match(line.lstrip())]
    # Where a decimal comma is usual, spreadsheets separate cells by semicolons.
    delimiter = next((candidate for candidate in "\t;," if lines and candidate in lines[-1]), " ")
    if declared := re.match(r"sep=([\t;,|])", text):
        delimiter = declared[1]
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise _ContentError(path, f"invalid CSV ({error}). Check its quotation marks.") from error
    rows = [[cell.strip() for cell in row] for row in rows]
    return [row[: max((index for index, cell in enumerate(row) if cell), default=0) + 1] for row in rows], delimiter


def _remove_labels(rows: list[list[str]], path: Path) -> list[list[str]]:
    """Drop the leading rows of text, and the first column if the header leaves it unnamed."""

    def is_text(row: list[str]) -> bool:
        return any(row) and not any(_is_number(cell) or _INVALID_VALUE.fullmatch(cell) for cell in row)

    def is_range(row: list[str]) -> bool:  # The column names of a pandas DataFrame that has none.
        return bool(row) and row == list(map(str, range(len(row))))

    headers = list(itertools.takewhile(lambda row: is_text(row) or (not row[0] and is_range(row[1:])), rows))
    if not (rows := rows[len(headers) :]):
        return rows
    if not headers:
        if rows[0][1:] and is_range(rows[0]) and any("." in cell or "," in cell for row in rows for cell in row):
            raise _ContentError(path, "row 1 (0, 1, ...) may be a header or data. Remove it, or write its 0 as 0.0.")
        return rows
    if headers[1:] and not rows[0][1:]:  # In a single column, the second may be an invalid value.
        return headers[1:] + rows
    if len(headers[-1]) < len(rows[0]):
        raise _ContentError(
            path,
            f"the header has {len(headers[-1])} cell(s), but data row 1 has {len(rows[0])}. "
            "Name every column, and write numbers with a decimal point and no thousands separator.",
        )
    return rows if headers[-1][0] or not rows[0][1:] else [row[1:] for row in rows]


def _validate_decimal_separator(cells: list[str], delimiter: str, path: Path) -> None:
    """Raise if a comma or a point could be a thousands separator."""
    with_comma, with_point = ([cell for cell in cells if separator in cell] for separator in ",.")
    advice = "Write numbers with a decimal point and no thousands separator, and separate them by commas."
    if with_comma and with_point:
        raise _ContentError(path, f"{with_comma[0]:.40} and {with_point[0]:.40} use different separators. {advice}")
    unusual = with_point if delimiter == ";" else with_comma
    if unusual and all(map(_GROUPED_THOUSANDS.fullmatch, unusual)):
        raise _ContentError(path, f"{unusual[0]} may have a decimal or a thousands separator. {advice}")


def _parse_numbers(cells: list[str]) -> Array:
    if all(map(_INTEGER.fullmatch, cells)):  # float64 would round integers past 2^53.
        integers = list(map(int, cells))
        for dtype in np.int64, np.uint64:
            if np.iinfo(dtype).min <= min(integers) and max(integers) <= np.iinfo(dtype).max:
                return np.array(integers, dtype)
    return np.array([float(cell.replace(",", ".")) for cell in cells])


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell  # Python reads 1_2 as 12.
