"""A progress bar on stderr that appears only when work takes long."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_DELAY_SECONDS = 1.5


@contextlib.contextmanager
def track_progress(description: str, total: int | None, *, enabled: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each of `total` units of work."""
    started, completed, enabled = time.monotonic(), 0, enabled and sys.stderr.isatty()
    bar: Any = None

    def advance() -> None:
        nonlocal bar, completed
        completed += 1
        if bar is None and enabled and time.monotonic() - started > _DELAY_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(description, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=completed)

    with contextlib.ExitStack() as stack:
        yield advance
