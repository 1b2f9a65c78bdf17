"""Kernel compilation on a second core. Numba compiles serially within a process, so this uses a worker process.

The processes share only the disk cache. So the worker may be late, fail or be terminated: any kernel that it has not
saved is compiled as usual.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nearkin._runtime.parallel import resolve_thread_count
from nearkin._runtime.worker_process import WorkerProcess

_pending_starts: list[Callable[[], None]] = []


@contextmanager
def compile_in_background(warm_up: Callable[[int], None], argument: int, n_jobs: int | None) -> Iterator[None]:
    """Run `warm_up(argument)` in a worker process if any kernel has to be compiled within the block.

    The worker is terminated when the block ends. None is started if `n_jobs` resolves to one thread.
    """
    workers: list[WorkerProcess] = []

    def start_worker() -> None:
        with suppress(OSError):
            workers.append(WorkerProcess())
            workers[-1].submit_call(warm_up, argument)

    # The executable of a frozen program is that program, not Python.
    if resolve_thread_count(n_jobs) > 1 and sys.executable and not getattr(sys, "frozen", False):
        _pending_starts.append(start_worker)
    try:
        yield
    finally:
        with suppress(ValueError):
            _pending_starts.remove(start_worker)
        for worker in workers:
            worker.terminate()


def start_background_compile() -> None:
    """Start the latest pending `compile_in_background` worker, if any. Called on a kernel cache miss."""
    with suppress(IndexError):
        _pending_starts.pop()()
