"""Loops that are written once and run two ways: on whole arrays in NumPy, or compiled by Numba.

    for row in each_row(row_count):
        for channel in each(channel_count):
            y[row, channel] = x[row, channel] + bias[channel]

Under NumPy `each` yields the single index `:`, so the body runs once, as `y[:, :] = x[:, :] + bias[:]`.
Under Numba it is `range`. Both apply the same operations to each element, so the results are bit-identical.
Importing Numba takes longer than most models do, so compilation starts only after a threshold of time in NumPy.

Numba does not check indices. Callers validate shapes first, and a loop indexes by a model's values only where
their dtype or a clamp keeps them inside the table.
"""

import functools
import hashlib
import inspect
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

_COMPILABLE_DTYPES = frozenset(np.dtype(character) for character in "?bBhHiIlLqQfd")
_MIN_LOOP_SECONDS = 0.002  # A loop that has run for less would not amortize its compilation.
_MIN_CALL_SECONDS = 2e-4  # A shorter call is mostly overhead, and counts for 1/30 of its time.
_registration_lock = threading.Lock()


@dataclass
class JitThreshold:
    """The seconds that loops may still spend in NumPy; 0 compiles each on its first call. It affects speed only."""

    seconds: float


jit_threshold = JitThreshold(float(os.environ.get("REFKERN_COMPILE_AFTER", "0.01")))


def set_default_jit_threshold(seconds: float) -> None:
    """Compile loops after `seconds` in NumPy, unless REFKERN_COMPILE_AFTER specifies the threshold."""
    jit_threshold.seconds = float(os.environ.get("REFKERN_COMPILE_AFTER", seconds))


def each(count: int) -> Iterable[Any]:
    """Every index below `count`, for iterations that are independent of one another."""
    return (slice(None),)


def each_row(count: int) -> Iterable[Any]:
    """`each` for an outer loop. A single row is indexed as 0, because NumPy has less overhead with fewer axes."""
    return (0 if count == 1 else slice(None),)


def clamp(x: Any, low: Any, high: Any) -> Any:
    """The nearest value within [low, high]. NaN propagates."""
    if type(low) is type(high) is float and -low == high == math.inf:
        return x
    is_large = type(x) is np.ndarray and x.size > 2048  # `clip` has more overhead, but five times the throughput.
    return x.clip(low, high) if is_large else np.minimum(np.maximum(x, low), high)


def _clamp_scalar(x: Any, low: Any, high: Any) -> Any:
    x = low if x < low else x
    return high if x > high else x


def replace_nan(x: Any, substitute: Any) -> Any:
    return np.where(np.isnan(x), substitute, x)


def get_exponent(x: Any) -> Any:
    """The e for which 2^(e - 1) <= |x| < 2^e, or 0 for zero."""
    return np.frexp(x)[1]


_SCALAR_OVERLOADS: dict[Callable[..., Any], Callable[..., Any]] = {
    clamp: _clamp_scalar,  # The comparisons are three times as fast as NumPy's functions.
    replace_nan: lambda x, substitute: x if x == x else substitute,
    get_exponent: lambda x: math.frexp(np.float64(x))[1],
}


def compile_lazily(loop: Callable[..., None], *formulas: Callable[..., Any]) -> Callable[..., None]:
    """Wrap `loop` so that it runs in NumPy until the threshold is reached, and compiled after that.

    `formulas` are the module-level functions in its closure. They and the functions that they call are compiled
    into the loop, and need no annotation.
    """
    get_compiled_loop = functools.cache(lambda: _compile_loop(loop, formulas))
    numpy_seconds = 0.0

    def run_loop(*arguments: Any) -> None:
        nonlocal numpy_seconds
        remaining = jit_threshold.seconds
        should_compile = remaining == 0 or (remaining < 0 and numpy_seconds > _MIN_LOOP_SECONDS)
        if should_compile and _is_compilable(arguments):
            get_compiled_loop()(*arguments)
            return
        start = time.thread_time()  # Time spent waiting for a busy core says nothing about the loop.
        loop(*arguments)
        elapsed = time.thread_time() - start
        numpy_seconds += elapsed
        if remaining > 0:
            jit_threshold.seconds -= elapsed if elapsed > _MIN_CALL_SECONDS else elapsed / 30

    return run_loop


def _is_compilable(arguments: tuple[Any, ...]) -> bool:
    return _COMPILABLE_DTYPES.issuperset([x.dtype for x in arguments if type(x) is np.ndarray])


@functools.cache
def _import_numba() -> Any:
    import numba
    import numba.extending

    def build_overload(implementation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *types: implementation

    for indices in each, each_row:
        numba.extending.overload(indices, inline="always", strict=False)(lambda count: lambda count: range(count))
    for function, implementation in _SCALAR_OVERLOADS.items():
        numba.extending.overload(function, strict=False)(build_overload(implementation))
    return numba


def _compile_loop(loop: Callable[..., None], formulas: Sequence[Callable[..., Any]]) -> Callable[..., None]:
    modules = _find_dependencies(formulas)
    with _registration_lock:
        numba = _import_numba()
        for module in modules:
            _register_functions(module)
    try:
        # Numba invalidates its cache only when the loop's own file changes, but names cache files after __qualname__.
        sources = b"".join(Path(inspect.getfile(module)).read_bytes() for module in [sys.modules[__name__], *modules])
        names = [function.__name__ for function in (loop, *formulas)]
        loop.__qualname__ = "_".join([*names, hashlib.sha256(sources).hexdigest()[:12]])
        return numba.njit(loop, cache=True, nogil=True, error_model="numpy")
    except OSError, RuntimeError:  # No source files, or a read-only install with no writable cache directory.
        return numba.njit(loop, nogil=True, error_model="numpy")


@functools.cache
def _register_functions(module: ModuleType) -> None:
    """Make the module's functions callable from compiled code. Numba compiles only those that a loop calls."""
    for function in list(vars(module).values()):
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            _import_numba().extending.register_jitable(error_model="numpy")(function)


def _find_dependencies(formulas: Sequence[Callable[..., Any]]) -> list[ModuleType]:
    """The modules that define `formulas`, and those that they import from the kernels or from their own packages."""
    names = list(dict.fromkeys(formula.__module__ for formula in formulas))
    packages = {name.partition(".")[0] for name in [__name__, *names]}
    for name in names:
        for value in vars(sys.modules[name]).values():
            imported = (
                value.__name__ if inspect.ismodule(value) else value.__module__ if inspect.isfunction(value) else ""
            )
            if imported.partition(".")[0] in packages and imported not in (__name__, *names):
                names.append(imported)
    return [sys.modules[name] for name in names]
