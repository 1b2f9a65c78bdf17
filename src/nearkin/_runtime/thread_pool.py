"""A pool of threads for nested fork-join loops. Use it through `parallel.share_threads`."""

from collections import deque
from collections.abc import Callable, Iterable
from threading import Condition, Thread, local
from typing import Self


class _Loop:
    """The state of one `ThreadPool.run_loop` call. The pool's lock guards it."""

    def __init__(self, function: Callable[[int], object], items: Iterable[int], parent: "_Loop | None") -> None:
        self.function, self.pending_items = function, deque(items)
        self.lineage: tuple[_Loop, ...] = (*parent.lineage, self) if parent else (self,)  # outermost loop first
        self.running_count = 0
        self.failures: list[BaseException] = []


class _ThreadState(local):
    pool: "ThreadPool | None" = None
    loop: _Loop | None = None  # the innermost loop of which the thread is running an item


_thread_state = _ThreadState()


def get_current_pool() -> "ThreadPool | None":
    """Return the pool that the calling thread entered or works for, if any."""
    return _thread_state.pool


class ThreadPool:
    """A context manager for `thread_count` threads, of which the entering thread is one.

    An idle thread takes an item of the oldest loop, which has the coarsest work. A thread that waits for its own loop
    takes only items of loops nested in that one, so unrelated work can neither delay it nor need a lock that it holds.
    """

    def __init__(self, thread_count: int) -> None:
        self._condition, self._loops, self._is_closed = Condition(), list[_Loop](), False
        self._workers = [Thread(target=self._run_worker) for _ in range(thread_count - 1)]

    def __enter__(self) -> Self:
        try:
            for worker in self._workers:
                worker.start()
        except BaseException:
            self._close()
            raise
        _thread_state.pool = self
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _thread_state.pool = None
        self._close()
        if error_type is not KeyboardInterrupt:
            for worker in self._workers:
                worker.join()

    def run_loop(self, function: Callable[[int], object], items: Iterable[int]) -> None:
        """Call `function(item)` for each of `items`, on the calling thread and on any that are idle.

        After an error or Ctrl-C, no new item of this loop or of those nested in it starts, and the error is raised.
        """
        loop = _Loop(function, items, _thread_state.loop)
        with self._condition:
            self._loops.append(loop)
            self._condition.notify_all()
            try:
                while loop.pending_items or loop.running_count:
                    self._run_next_item(loop)
            except BaseException as failure:
                loop.failures.append(failure)
            finally:
                self._loops.remove(loop)
        if loop.failures:
            raise loop.failures[0]

    def _close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _run_worker(self) -> None:
        _thread_state.pool = self
        with self._condition:
            while not self._is_closed:
                self._run_next_item(ancestor=None)

    def _run_next_item(self, ancestor: _Loop | None) -> None:
        """Run one pending item of `ancestor` or of a loop nested in it (None allows any), or else wait for a change.

        The caller holds the lock, which is released meanwhile.
        """
        loop = next(
            (loop for loop in self._loops if loop.pending_items and (not ancestor or ancestor in loop.lineage)), None
        )
        if loop is None:
            self._condition.wait()
            return
        item, outer_loop = loop.pending_items.popleft(), _thread_state.loop
        if failures := [failure for enclosing in loop.lineage for failure in enclosing.failures]:
            loop.failures.append(failures[0])
            loop.pending_items.clear()
        else:
            loop.running_count += 1
            _thread_state.loop = loop
            try:
                self._condition.release()
                loop.function(item)
            except BaseException as failure:
                loop.failures.append(failure)
            finally:
                self._condition.acquire()
                _thread_state.loop = outer_loop
                loop.running_count -= 1
        if not (loop.pending_items or loop.running_count):
            self._condition.notify_all()
