"""Distribute a kernel's tiles over a thread pool.

BLAS can thread a matrix product, but not the copying and rounding around it, and its threads wait for one
another by spinning, which is very slow under CPU contention. So each thread takes whole tiles, with serial BLAS.
There are as many threads as BLAS would have used, so OMP_NUM_THREADS and the like apply.
"""

import contextvars
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

Tile = tuple[Any, ...]
MIN_BLAS_THREADED_COST = 1 << 18  # Multiply-adds. Below this, BLAS uses one thread.
_MIN_PARALLEL_COST = 1 << 21  # Below this, waking a thread takes longer than its part of the work.
_pool_lock = threading.Lock()


def split_into_tiles(shape: tuple[int, ...], max_size: int, multiple: int = 1) -> Iterator[Tile]:
    """Split an array of this shape into contiguous, nearly equal tiles of at most `max_size` elements.

    >>> list(split_into_tiles((2, 3), 3))
    [(slice(0, 1, None),), (slice(1, 2, None),)]
    """
    inner_size = math.prod(shape[1:])
    if inner_size > max_size or (shape[0] == 1 and inner_size > 1):
        yield from (
            (index, *rest) for index in range(shape[0]) for rest in split_into_tiles(shape[1:], max_size, multiple)
        )
    elif inner_size:
        count = min(shape[0], math.ceil(shape[0] / (max_size // inner_size) / multiple) * multiple)
        yield from ((slice(shape[0] * i // count, shape[0] * (i + 1) // count),) for i in range(count))


def parallel_for(compute_tile: Callable[[Tile], None], shape: tuple[int, ...], *, max_size: int, cost: int) -> None:
    """Call `compute_tile` with the index of each tile of an array. `cost` is the total number of multiply-adds."""

    def run_tiles(thread_count: int) -> None:
        if (worker_count := min(thread_count, 2 * cost // _MIN_PARALLEL_COST)) > 1:
            _run_on_threads(compute_tile, iter(list(split_into_tiles(shape, max_size, worker_count))), worker_count)
        elif 0 < math.prod(shape) <= max_size:
            compute_tile((slice(None),))
        else:
            for tile in split_into_tiles(shape, max_size):
                compute_tile(tile)

    if cost < MIN_BLAS_THREADED_COST:
        run_tiles(1)
    else:
        _run_with_serial_blas(run_tiles)


def _run_with_serial_blas[T](job: Callable[[int], T]) -> T:
    """Call `job(thread_count)` with BLAS limited to one thread; `thread_count` is how many the job may use."""
    # A nested call, or a concurrent call from another thread, runs serially.
    if not _pool_lock.acquire(blocking=False):
        return job(1)
    threaded = [(library, count) for library in _find_blas_libraries() if (count := library.get_num_threads()) > 1]
    try:
        for library, _ in threaded:
            library.set_num_threads(1)
        return job(max([count for _, count in threaded], default=1))
    finally:
        for library, count in threaded:
            library.set_num_threads(count)
        _pool_lock.release()


def _run_on_threads(compute_tile: Callable[[Tile], None], pending: Iterator[Tile], worker_count: int) -> None:
    errors: list[BaseException] = []
    worker_locks = [threading.Lock() for _ in range(worker_count)]

    def process_tiles(worker: int) -> None:
        with worker_locks[worker]:
            try:
                for tile in pending:
                    if not errors:
                        compute_tile(tile)
            except BaseException as error:
                errors.append(error)

    for worker in range(1, worker_count):
        # The context carries NumPy's setting for floating-point warnings.
        _get_job_queue(os.getpid(), worker).put(
            functools.partial(contextvars.copy_context().run, process_tiles, worker)
        )
    process_tiles(0)
    for lock in worker_locks:  # A thread that has not started by now will find no tile left, so it is not waited for.
        with lock:
            pass
    if errors:
        raise errors[0]


@functools.cache
def _get_job_queue(process_id: int, worker: int) -> queue.SimpleQueue[Callable[[], None]]:
    """A thread's job queue, recreated after a fork. ThreadPoolExecutor's overhead would add 10% to MobileNetV2."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def process_jobs() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=process_jobs, name="refkern", daemon=True).start()
    return jobs


@functools.cache
def _find_blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers
