"""Safe use of Polars in a forked process.

A fork does not copy the threads of Polars' pool, so a Polars expression in the child deadlocks, and the pool cannot be
restarted. The child sends such work to a worker process, which it starts on first use.
"""

import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any, TypeVar

from nearkin._runtime.worker_process import WorkerProcess

ResultT = TypeVar("ResultT")


class _PolarsPickler(pickle.Pickler):
    """A pickler that stores Polars objects by value, because their own serialization uses the thread pool."""

    def reducer_override(self, value: Any) -> Any:
        polars = sys.modules["polars"]
        if isinstance(value, polars.DataFrame):
            return polars.DataFrame, (value.get_columns(),)
        if isinstance(value, polars.Series):
            is_array = (value.dtype.is_float() or value.dtype.is_integer()) and not value.has_nulls()
            return polars.Series, (value.name, value.to_numpy() if is_array else value.to_list(), value.dtype)
        if isinstance(value, polars.Enum):
            return polars.Enum, (value.categories.to_list(),)
        return NotImplemented


class _PolarsProxy:
    """A proxy that runs calls one at a time in a lazily started worker process."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._worker: WorkerProcess | None = None

    def call_function(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Return `function(*arguments)` computed in the worker, reissuing its warnings and exception here."""
        with self._lock:
            worker, self._worker = self._worker or WorkerProcess(_PolarsPickler), None
            try:
                worker.submit_call(function, *arguments)
                value, error, worker_warnings = worker.receive_result()
            except BaseException:  # The next call must not receive this call's result.
                worker.terminate()
                raise
            self._worker = worker
        for warning in worker_warnings:
            warnings.warn(warning, stacklevel=2)
        if error is not None:
            raise error
        return value


_proxy: _PolarsProxy | None = None


def _reset_after_fork() -> None:
    """Install a new proxy in a forked child if the parent had imported Polars."""
    global _proxy
    _proxy = _PolarsProxy() if "polars" in sys.modules else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def is_polars_unsafe() -> bool:
    """Return whether this process was forked from one that had imported Polars."""
    return _proxy is not None


def call_fork_safe(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Return `function(*arguments)`, computed in a worker process if Polars is unsafe in this one.

    The function, its arguments and its result must be picklable.
    """
    return function(*arguments) if _proxy is None else _proxy.call_function(function, *arguments)


def contains_polars_object(X: object) -> bool:
    """Return whether `X` is a Polars object, or a mapping with one among its values."""
    values = X.values() if isinstance(X, Mapping) else [X]
    return any(type(value).__module__.startswith("polars.") for value in values)
