"""Record calls to kernels, so that `refkern explain` can derive a result from the kernel's actual arguments."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


# If set, the list to which observable functions append their calls. Calls that they make in turn are left out.
recorded_calls: ContextVar[list[Call] | None] = ContextVar("recorded_calls", default=None)


def observable[F: Callable[..., Any]](function: F) -> F:
    """Make the calls to `function` appear in `recorded_calls`. Its results do not change."""

    @functools.wraps(function)
    def call_and_record(*operands: Any, **options: Any) -> Any:
        calls = recorded_calls.get()
        if calls is None:
            return function(*operands, **options)
        with recorded_calls.set(None):
            result = function(*operands, **options)
        calls.append(Call(call_and_record, operands, options, result))
        return result

    return cast(F, call_and_record)
