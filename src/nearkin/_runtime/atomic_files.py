"""Atomic file writes, temporary paths and file locks, which survive errors, signals and concurrent processes."""

import os
import re
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from nearkin._errors import NearkinError
from nearkin._runtime.progress import report_progress

_TERMINATING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@dataclass
class _TerminationHandler:
    """A signal handler that runs `cleanup`, and then lets the signal terminate the process."""

    cleanup: Callable[[], object]
    previous_handler: Any
    process_id: int

    def __call__(self, signal_number: int, frame: Any) -> NoReturn:
        if os.getpid() == self.process_id:  # A forked child must not delete its parent's files.
            with suppress(OSError):
                self.cleanup()
        if isinstance(self.previous_handler, _TerminationHandler):
            self.previous_handler(signal_number, frame)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        os._exit(128 + signal_number)  # PID 1, as in a container, survives its own signal.


@contextmanager
def ensure_cleanup(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` when the block ends, even on SIGTERM or SIGHUP, which skip `finally`. It may be called twice.

    A signal that the program handles or ignores keeps its handler. Outside the main thread, where Python forbids it, no
    handler is installed.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in _TERMINATING_SIGNALS if in_main_thread
    }
    replaced_handlers = {
        signal_number: handler
        for signal_number, handler in handlers.items()
        if handler == signal.SIG_DFL or isinstance(handler, _TerminationHandler)
    }
    for signal_number, handler in replaced_handlers.items():
        signal.signal(signal_number, _TerminationHandler(cleanup, handler, os.getpid()))
    try:
        yield
    finally:
        try:
            cleanup()
        finally:
            for signal_number, handler in replaced_handlers.items():
                signal.signal(signal_number, handler)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private temporary directory, and delete it when the block ends, even on SIGTERM or SIGHUP."""
    directory = Path(tempfile.gettempdir(), f"nearkin-{secrets.token_hex(8)}")
    with ensure_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True)):
        directory.mkdir(0o700)
        yield directory


@contextmanager
def reserve_temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`, and delete the file or directory at it when the block ends.

    SIGKILL leaves it behind. So a writer locks its path, and after success deletes the unlocked ones of this `target`.
    """
    from filelock import FileLock, Timeout

    prefix = f".{target.name[:48]}."  # A file name has at most 255 bytes.
    lock_path = target.with_name(f"{prefix}{secrets.token_hex(8)}.lock")
    target.parent.stat()  # FileLock would create a missing directory.
    with ensure_cleanup(lambda: _delete_temporary_path(lock_path)), FileLock(lock_path):
        yield lock_path.with_suffix(".partial")
    with suppress(OSError):  # The write has succeeded, even if the directory cannot be listed.
        for name in filter(re.compile(re.escape(prefix) + r"[0-9a-f]{16}\.lock").fullmatch, os.listdir(target.parent)):
            with suppress(Timeout, OSError):
                with FileLock(target.with_name(name), timeout=0):
                    pass
                _delete_temporary_path(target.with_name(name))


def _delete_temporary_path(lock_path: Path) -> None:
    """Delete `lock_path` and the ".partial" file or directory that it guards, if they exist."""
    path = lock_path.with_suffix(".partial")
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
    lock_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that atomically replaces `path` if the block ends without an error.

    A pipe or a device is written directly. An `OSError`, except a broken pipe, is raised as `NearkinError`.
    """
    target = Path(os.path.realpath(path))
    try:
        if Path(path).exists() and not Path(path).is_file():  # A pipe or a device must not be replaced by a file.
            with open(path, "wb") as stream:
                yield stream
            return
        with reserve_temporary_path(target) as temporary_path:
            with open(temporary_path, "xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise NearkinError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def lock_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold an exclusive inter-process lock for `path` during the block, waiting for it if necessary.

    The operating system releases the lock of a process that dies.
    """
    from filelock import FileLock

    target = Path(os.path.realpath(path))
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    with report_progress(f"Waiting for another change to {path}"):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
