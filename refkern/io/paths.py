"""Refuse an output path whose use would lose a file."""

import os
from pathlib import Path
from typing import Any, Literal

from refkern.errors import RefkernError
from refkern.io.model_files import HEADER_BYTES

FileType = Literal[".npz", "HTML"]


def parse_path(value: Any, parameter: str) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise RefkernError(f"{parameter} is {value!r:.60}, expected a path.")
    return Path(value)


def is_same_path(first: Path, second: Path) -> bool:
    """Whether both lead to one file, through symbolic or hard links. The file need not exist yet."""
    if os.path.exists(first) and os.path.exists(second):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def validate_output_file(path: Path, file_type: FileType) -> None:
    """Raise unless `path` is a new file in an existing directory, an empty file, or a file of `file_type`."""
    try:
        if not os.path.isdir(path.parent):
            raise RefkernError(f"Cannot write {path}: the directory {path.parent} does not exist.")
        validate_regular_file(path)
        if os.path.exists(path) and path.stat().st_size and not _has_file_type(path, file_type):
            raise RefkernError(
                f"{path} exists and is not an {file_type} file, so it will not be overwritten. Choose another name."
            )
    except OSError as error:
        raise RefkernError(f"Cannot write {path}: {error.strerror or error}.") from error


def validate_regular_file(path: Path) -> None:
    if os.path.exists(path) and not path.is_file():  # Renaming would replace a device or a pipe itself.
        raise RefkernError(f"Cannot write {path}: it is a directory or a device. Give the name of a file.")


def _has_file_type(path: Path, file_type: FileType) -> bool:
    import zipfile

    with path.open("rb") as file:
        if file_type == "HTML":
            return file.read(HEADER_BYTES).lstrip().lower().startswith((b"<!doctype html", b"<html"))
        try:
            with zipfile.ZipFile(file) as archive:  # A .keras file is a zip archive too.
                return all(name.endswith(".npy") for name in archive.namelist())
        except zipfile.BadZipFile, NotImplementedError, ValueError:
            return False
