"""Resource limits on a model. Each limit can be changed with the environment variable of its name."""

import contextlib
import gc
import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import numpy as np

from refkern.errors import RefkernError
from refkern_kernels._arrays import Array


def read_memory_size(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the lowest limit of this process's cgroups, as in a container."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**35]
    with contextlib.suppress(OSError):  # Only Linux has cgroups.
        for controller, group in re.findall(r"(?m)^\d+:(|memory):/(.*)$", (root / "proc/self/cgroup").read_text()):
            file_name = "memory.limit_in_bytes" if controller else "memory.max"  # Versions 1 and 2.
            for directory in Path(group), *Path(group).parents:
                with contextlib.suppress(OSError, ValueError):  # It is outside the container, or holds "max".
                    sizes.append(int((root / "sys/fs/cgroup" / controller / directory / file_name).read_text()))
    return min(sizes)


def _read_swap_size() -> int:
    with contextlib.suppress(OSError):
        return 1024 * sum(map(int, re.findall(r"SwapTotal: *(\d+)", Path("/proc/meminfo").read_text())))
    return 0


_MEMORY_BYTES = read_memory_size()
DEFAULTS = {
    "REFKERN_MAX_ELEMENTS": 2**30,
    "REFKERN_MAX_BYTES": _MEMORY_BYTES // 2,  # Kernels need scratch memory besides the tensors.
    "REFKERN_MAX_NESTING": 32,
    "REFKERN_MAX_ITERATIONS": 100_000,
}
MIN_TRACKED_ELEMENTS = 1 << 16
_RESERVED_BYTES_PER_CPU = 128 << 20  # Thread stacks and BLAS buffers are mapped, but hardly any of it is resident.


def _get_limit(variable: str) -> int:
    limit = os.environ.get(variable, str(DEFAULTS[variable]))
    if not limit.isdecimal():
        raise RefkernError(f"{variable} is {limit!r}, expected a non-negative integer.")
    return int(limit)


def _require(variable: str, amount: int, subject: str) -> None:
    if amount > (limit := _get_limit(variable)):
        raise RefkernError(f"{subject} is past the limit of {limit:,}. If you trust the model, raise {variable}.")


def limit_process_memory() -> None:
    """Make an allocation that cannot fit raise MemoryError, where Linux would grant it and later kill the process.

    This covers scratch arrays, which no other limit counts. Read-only mapped files do not count, but copy-on-write
    ones do, and child processes inherit the limit. It is global state, so only the command line sets it.
    """
    if sys.platform != "linux":
        return
    import resource

    limit = max(_MEMORY_BYTES + _read_swap_size(), 2 * _get_limit("REFKERN_MAX_BYTES"))
    limit += _RESERVED_BYTES_PER_CPU * len(os.sched_getaffinity(0))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if soft_limit == resource.RLIM_INFINITY and limit <= sys.maxsize:  # A limit that the user set stays.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))


def is_size_allowed(shape: Iterable[int]) -> bool:
    return math.prod(shape) <= _get_limit("REFKERN_MAX_ELEMENTS")


def require_size(shape: Iterable[int]) -> None:
    """Call this before allocating a tensor whose shape comes from the model."""
    sizes = [int(size) for size in shape]
    if len(sizes) > 64:  # NumPy's limit. A longer product of large numbers takes minutes.
        raise RefkernError(f"A tensor cannot have {len(sizes):,} axes.")
    _require("REFKERN_MAX_ELEMENTS", math.prod(max(abs(size), 1) for size in sizes), f"A tensor of shape {sizes}")


class _LiveTensors:
    """The tensors that have been allocated and not yet freed."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.total = 0
        self._lock = threading.RLock()  # The garbage collector may remove a tensor while another is being added.

    def add(self, x: Array) -> None:
        with self._lock:
            if id(x) not in self.sizes:
                self.sizes[id(x)] = x.nbytes
                self.total += x.nbytes
                weakref.finalize(x, self._remove, id(x))

    def _remove(self, key: int) -> None:
        with self._lock:
            self.total -= self.sizes.pop(key)


_live_tensors = _LiveTensors()


def track_allocation(x: Array) -> Array:
    """Count a tensor against the limit on memory for as long as it lives."""
    # Views of one array count once. A broadcast counts as the array that it will become.
    is_view = isinstance(x.base, np.ndarray) and x.base.nbytes >= x.nbytes
    owner = cast(Array, x.base) if is_view else x
    if owner.flags.owndata or 0 in owner.strides:  # Any other array is memory-mapped from the model's files.
        _live_tensors.add(owner)
    if _live_tensors.total > _get_limit("REFKERN_MAX_BYTES"):
        gc.collect()  # Models that are no longer in use may still hold theirs.
        require_bytes(_live_tensors.total)
    return x


def require_bytes(count: int) -> None:
    _require("REFKERN_MAX_BYTES", count, f"Holding {count:,} bytes of tensors at once")


def require_expansion(extra_bytes: int, label: str) -> None:
    """Unpacking an archive may add as much as the largest float32 tensor takes."""
    _require("REFKERN_MAX_ELEMENTS", extra_bytes // 4, f"{label} unpacks to {extra_bytes // 4:,} more elements, which")


def require_depth(depth: int) -> None:
    _require("REFKERN_MAX_NESTING", depth, f"Nesting subgraphs {depth} deep")


def require_calls(count: int) -> None:
    """Call counts can grow exponentially without a loop. One loop iteration may make several calls."""
    _require(
        "REFKERN_MAX_ITERATIONS",
        count // 10,
        f"Calling subgraphs {count:,} times, of which ten count as one iteration,",
    )


def require_iterations(count: int) -> None:
    _require("REFKERN_MAX_ITERATIONS", count, f"Running loop bodies {count:,} times")
