"""Keep text from a model file from controlling the terminal or forging a line of a report."""

from collections.abc import Iterable


def escape_control_characters(text: str) -> str:
    """Escape control characters other than newline, so that a name from a model cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def escape_line(text: str) -> str:
    """Escape every control character, newlines included, so that `text` occupies one line."""
    return escape_control_characters(text).replace("\n", "\\n")


def indent_continuation_lines(text: str) -> str:
    """Only refkern starts a line in the first column, whatever a message quotes from a model or a runtime."""
    return text.replace("\n", "\n  ")


def join_names(names: Iterable[str]) -> str:
    return escape_line(", ".join(names))
