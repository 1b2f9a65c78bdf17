"""A limit of one BLAS thread during fits, because multithreaded BLAS rounds differently for each thread count."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Event, Lock, Thread

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)


def _hold_limit(is_limited: Event, is_released: Event) -> None:
    """Limit BLAS to one thread, set `is_limited`, and restore the limit once `is_released` is set."""
    try:
        with _get_controller().limit(limits=1, user_api="blas"):
            is_limited.set()
            is_released.wait()
    finally:
        is_limited.set()


class _SharedBLASLimit:
    """A reference-counted context manager that limits BLAS to one thread.

    The limit is process-wide, and only the thread that set it can remove it. Fits may overlap and end in any order, so
    a dedicated thread sets it for the first and removes it after the last.
    """

    def __init__(self) -> None:
        self._lock, self._active_fit_count, self._cleanup = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_fit_count:
                # Not an executor, which refuses work once the main thread has finished.
                is_limited, is_released = Event(), Event()
                limit_thread = Thread(target=_hold_limit, args=(is_limited, is_released), daemon=True)
                limit_thread.start()
                self._cleanup.callback(limit_thread.join)
                self._cleanup.callback(is_released.set)
                is_limited.wait()
            self._active_fit_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_fit_count -= 1
            if not self._active_fit_count:
                self._cleanup.close()


_shared_limit = _SharedBLASLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, process-wide, during the block. Blocks in different threads may overlap.

    The calling thread sets the limit too, in case its own code set one earlier and so owns it.
    """
    with _shared_limit, _get_controller().limit(limits=1, user_api="blas"):
        yield
