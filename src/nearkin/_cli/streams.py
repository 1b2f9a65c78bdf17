"""Handling of standard streams that are closed, full or broken pipes."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from nearkin._errors import NearkinError


class _ClosedStream(io.RawIOBase):
    """A substitute for a closed stdin or stdout, which raises `NearkinError` when it is read or written."""

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        raise NearkinError("Standard input is closed. Give the table's file name in place of -.")

    def write(self, data: Any) -> int:
        if len(data):
            raise NearkinError("Cannot write the output: standard output is closed.")
        return 0


def replace_closed_streams() -> None:
    """Replace each standard stream that is None because it was closed when the process started.

    Using stdin or stdout then raises `NearkinError`, and output to stderr is discarded.
    """
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        # Otherwise the next file opened would reuse this descriptor, and receive C libraries' output.
        if stream is None:
            _redirect_to_devnull(descriptor)
    if sys.stdin is None:
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_ClosedStream()))
    if sys.stdout is None:
        sys.stdout = io.TextIOWrapper(_ClosedStream(), "utf-8", write_through=True)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115


def print_to_stderr(line: str) -> None:
    """Print `line` to standard error. If that fails, discard the stream's output and continue."""
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        _discard_output(sys.stderr)


def flush_or_discard(stream: TextIO) -> None:
    """Flush `stream`, or discard its pending and future output if flushing fails."""
    try:
        stream.flush()
    except OSError:
        _discard_output(stream)


@contextmanager
def suppress_broken_pipe() -> Iterator[None]:
    """End the block without an error if the reader of standard output closes the pipe, as `head` does.

    Also makes standard output escape characters that it cannot encode, and flushes it at the end of the block.
    """
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        _discard_output(sys.stdout)


def _is_closed_pipe(error: OSError) -> bool:
    """Return whether `error` means that the reader of a pipe has closed it."""
    if os.name == "nt" and error.errno == errno.EINVAL and error.filename is None:  # Windows has no EPIPE for this.
        return stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def _discard_output(stream: TextIO) -> None:
    """Redirect `stream` to the null device if it is the process's original stdout or stderr.

    Otherwise the flush at interpreter exit would fail again.
    """
    if stream in (sys.__stdout__, sys.__stderr__):
        _redirect_to_devnull(stream.fileno())


def _redirect_to_devnull(descriptor: int) -> None:
    """Make the file descriptor `descriptor`, which may be closed, refer to the null device."""
    if (null_descriptor := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)
