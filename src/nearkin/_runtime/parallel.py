"""Parallel loops on threads. No thread outlives the call or `share_threads` block that starts it, so forks are safe."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from nearkin._errors import NearkinError
from nearkin._runtime.thread_pool import ThreadPool, get_current_pool

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _read_cpu_quota(cgroup_directory: str = "/sys/fs/cgroup") -> int | None:
    """Return the container's CPU quota in cores, rounded up, or None if it has none.

    `joblib.cpu_count` reads the same files (cgroup v2, then v1), but importing joblib would slow start-up.
    """
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path(cgroup_directory, name).read_text() for name in names).split())
        except (OSError, ValueError):  # The file is missing, or the quota is "max".
            continue
        if quota > 0 and period > 0:
            return -(-quota // period)
    return None


def _read_openmp_limit() -> int | None:
    """Return the outermost limit in OMP_NUM_THREADS, which joblib sets in its worker processes, or None."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(limit) or None) if limit.isdecimal() else None


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`, at most the available cores.

    -1 means all that the CPU quota allows, and -2 all but one. None is like -1, but at most OMP_NUM_THREADS.
    """
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is None:
        return min(core_count, _read_cpu_quota() or core_count, _read_openmp_limit() or core_count)
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise NearkinError(f"n_jobs must be a number of threads, or None or -1 for every core, not {n_jobs!r}.")
    if n_jobs > 0:
        return min(int(n_jobs), core_count)
    return max(1, min(core_count, _read_cpu_quota() or core_count) + 1 + int(n_jobs))


@contextmanager
def share_threads(n_jobs: int | None) -> Iterator[None]:
    """Run the block's parallel loops, and the loops nested in them, on one pool of `n_jobs` threads.

    Nested loops then neither oversubscribe the cores nor leave them idle. An inner block uses the outer block's pool.
    """
    thread_count = resolve_thread_count(n_jobs)
    if thread_count == 1 or get_current_pool():
        yield
    else:
        with ThreadPool(thread_count):
            yield


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None) -> list[Result]:
    """Return `function(item)` for each item, or raise the error of the first item that fails.

    `ThreadPoolExecutor` is unsuitable, because it refuses work once the main thread has finished.
    """
    if n_jobs == 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}

    def run_item(index: int, _: int) -> None:
        try:
            results[index] = function(items[index])
        except Exception as error:
            errors[index] = error

    run_parallel_chunks(run_item, len(items), chunk_size=1, n_jobs=n_jobs)
    if errors:
        raise errors[min(errors)]
    return results


def map_in_pool(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `map_in_threads` within a `share_threads` block, and a plain loop outside one."""
    return map_in_threads(function, items, n_jobs=-1 if get_current_pool() else 1)


def run_parallel_chunks(
    process_chunk: Callable[[int, int], object], item_count: int, chunk_size: int, n_jobs: int | None
) -> None:
    """Call `process_chunk(start, stop)`, on `n_jobs` threads, for each `chunk_size` items of `range(item_count)`.

    After an error or Ctrl-C, no new chunk is started, and the first exception is raised.
    """
    if item_count <= chunk_size:
        if item_count:
            process_chunk(0, item_count)
        return
    if n_jobs != 1 and (pool := get_current_pool()):
        pool.run_loop(
            lambda start: process_chunk(start, min(start + chunk_size, item_count)), range(0, item_count, chunk_size)
        )
        return
    starts = iter(range(0, item_count, chunk_size))
    failures: list[BaseException] = []

    def process_chunks() -> None:
        try:
            while not failures and (start := next(starts, None)) is not None:
                process_chunk(start, min(start + chunk_size, item_count))
        except BaseException as failure:
            failures.append(failure)

    # The calling thread processes chunks too, which saves starting one thread and waking another.
    threads = [
        Thread(target=process_chunks)
        for _ in range(min(resolve_thread_count(n_jobs), -(-item_count // chunk_size)) - 1)
    ]
    try:
        for thread in threads:
            thread.start()
        process_chunks()
        for thread in threads:
            thread.join()
    except BaseException as failure:
        failures.append(failure)
    if failures:
        raise failures[0]
