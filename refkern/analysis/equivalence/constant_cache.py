"""Keep what is computed from constants alone from one sample to the next."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class ConstantCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Sequence[object], Any]] = {}

    def memoize[T](self, key: Hashable, operands: Sequence[object], compute: Callable[[], T]) -> T:
        """`compute()`, or the last result under `key` if that came from the same `operands`, by identity."""
        entry = self._entries.get(key)
        if entry is None or len(entry[0]) != len(operands) or not all(map(operator.is_, entry[0], operands)):
            entry = self._entries[key] = operands, compute()
        result: T = entry[1]
        return result
