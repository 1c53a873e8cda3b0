"""Detection of integer wraparound in the fixed-width registers of quantized kernels.

Inside `monitor_overflows`, a kernel whose intermediate value leaves its register computes the result with and without
wraparound, and reports the pair. Monitoring never changes a kernel's result.

>>> log = []
>>> with monitor_overflows(log):
...     check_register("accumulator", np.array([5, 2**31]), np.int32, lambda x: (x >> 20).clip(-128, 127))
>>> log[0].value, log[0].expected, log[0].wrapped
(2147483648, 127, -128)
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from refkern_kernels._arrays import Array, get_integer_range


@dataclass(frozen=True)
class Overflow:
    """The elements of one kernel call that wraparound changes, and the values of the worst one."""

    register: str
    dtype: np.dtype
    element_count: int
    value: int  # What the register would have to hold.
    expected: int  # The result without wraparound.
    wrapped: int
    is_emulated: bool  # Whether the kernel returns `wrapped`, as runtimes do, rather than `expected`.


_log: ContextVar[list[Overflow] | None] = ContextVar("overflow_log", default=None)


@contextlib.contextmanager
def monitor_overflows(log: list[Overflow]) -> Iterator[None]:
    """Append to `log` every overflow that changes a result."""
    token = _log.set(log)
    try:
        yield
    finally:
        _log.reset(token)


def is_monitoring() -> bool:
    return _log.get() is not None


def find_out_of_range(values: Array, dtype: DTypeLike) -> Array:
    low, high = get_integer_range(np.dtype(dtype))
    return (values < low) | (values > high)


def check_register(
    register: str, values: Array, dtype: DTypeLike, to_result: Callable[[Array], Array], *, is_emulated: bool = False
) -> None:
    """Report the int64 `values` that do not fit `dtype`, where wrapping them changes `to_result(values)`."""
    if is_monitoring() and find_out_of_range(values, dtype).any():
        wrapped = to_result(values.astype(dtype).astype(np.int64))
        report_overflow(register, values, dtype, to_result(values), wrapped, is_emulated=is_emulated)


def report_overflow(
    register: str, values: Array, dtype: DTypeLike, expected: Array, wrapped: Array, *, is_emulated: bool
) -> None:
    """Log the elements whose `values` do not fit `dtype` and whose results differ by more than rounding (1 LSB)."""
    errors = np.where(find_out_of_range(values, dtype), np.abs(np.subtract(expected, wrapped, dtype=np.float64)), 0)
    if (log := _log.get()) is not None and (count := int(np.count_nonzero(errors > 1))):
        value, exact, actual = (int(np.ravel(x)[errors.argmax()]) for x in (values, expected, wrapped))
        log.append(Overflow(register, np.dtype(dtype), count, value, exact, actual, is_emulated))
