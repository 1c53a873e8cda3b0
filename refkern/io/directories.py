"""List the files that a user put in a directory."""

import re
from pathlib import Path

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}


def list_visible_files(directory: Path) -> list[Path]:
    """The files at any depth, in natural order, without hidden files and those that file managers add."""

    def is_visible(file: Path) -> bool:
        parts = file.relative_to(directory).parts
        return file.is_file() and not any(part.startswith(".") or part.lower() in _SYSTEM_FILES for part in parts)

    def get_sort_key(file: Path) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(file)))]

    return sorted(filter(is_visible, directory.rglob("*")), key=get_sort_key)
