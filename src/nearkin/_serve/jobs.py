"""Jobs in child processes, which can be killed at any time and do not contend for the server's GIL."""

import logging
import multiprocessing
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from signal import SIG_IGN, SIGINT, signal
from typing import Literal

from nearkin._errors import NearkinError
from nearkin._runtime import progress
from nearkin._serve.fields import format_for_page

logger = logging.getLogger("nearkin.serve")


@dataclass(frozen=True)
class JobStatus:
    """The state and progress of a job, which the page polls. A queued job counts as running."""

    state: Literal["running", "done", "failed", "cancelled"]
    text: str = ""  # the current step, or the error message
    completed_fraction: float | None = None  # of the current step; None if unknown


class Job:
    """One call of `write_output(output_path)` in a child process. Its files are in a new directory in `directory`.

    `write_output` must be picklable, and must create the file atomically. Its progress reports and any `NearkinError`
    become the job's status. `open_output(job)` is called in the server's process before the status becomes "done".
    """

    def __init__(
        self, directory: Path, write_output: Callable[[Path], object], open_output: Callable[["Job"], object]
    ) -> None:
        self.id = secrets.token_hex(6)
        self.output_path = directory / self.id / "output"
        self.status = JobStatus("running", "Waiting for other jobs to finish")
        self._write_output, self._open_output = write_output, open_output
        self._process: BaseProcess | None = None
        self._is_cancellable = True
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self.status.state == "running"

    def start(self, process_semaphore: threading.Semaphore) -> None:
        """Run the job in the background, holding `process_semaphore` meanwhile."""
        threading.Thread(target=self._run, args=(process_semaphore,), daemon=True).start()

    def cancel(self) -> None:
        """Kill the child process and delete its files. Does nothing once the process has ended."""
        with self._lock:
            if not self._is_cancellable:
                return
            self._is_cancellable, self.status = False, JobStatus("cancelled")
            if self._process is not None:
                self._process.kill()
                self._process.join()
            self.delete_files()

    def delete_files(self) -> None:
        shutil.rmtree(self.output_path.parent, ignore_errors=True)

    def _run(self, process_semaphore: threading.Semaphore) -> None:
        try:
            with process_semaphore:
                if self._run_process():
                    self._open_output(self)
                    self.status = JobStatus("done")
        except Exception:
            logger.exception("Job %s failed.", self.id)
            self.status = JobStatus("failed", "The server failed. Its terminal says why.")
            self.delete_files()

    def _run_process(self) -> bool:
        """Start the child process, relay its status updates until it exits, and return whether it wrote its output."""
        context = multiprocessing.get_context("spawn")  # Forking a multithreaded process can deadlock.
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_child, args=(self._write_output, self.output_path, sender), daemon=True)
        failure = JobStatus("failed", "The job stopped unexpectedly. It may have run out of memory.")
        with receiver:
            with self._lock, sender:
                if not self._is_cancellable:
                    return False
                self.output_path.parent.mkdir()
                process.start()
                self._process, self.status = process, JobStatus("running", "Reading the table")
            with suppress(EOFError, OSError):
                while (status := receiver.recv()).state == "running":
                    with self._lock:
                        self.status = status if self._is_cancellable else self.status
                failure = status
        with self._lock:
            if not self._is_cancellable:
                return False
            self._is_cancellable, has_output = False, self.output_path.exists()
            self.status = JobStatus("running", "Opening the result") if has_output else failure
        process.join()
        if not has_output:
            self.delete_files()
        return has_output


def _run_child(write_output: Callable[[Path], object], output_path: Path, connection: Connection) -> None:
    """Call `write_output(output_path)`, and send its progress and any `NearkinError` on `connection` as `JobStatus`."""
    signal(SIGINT, SIG_IGN)  # The server also receives Ctrl+C, and then kills this process.
    lock = threading.Lock()

    @contextmanager
    def track_task(description: str, total: int | None) -> Iterator[progress.ProgressCallback]:
        completed_steps = 0

        def advance_progress(steps: int) -> None:
            nonlocal completed_steps
            with lock:
                completed_steps += steps
                connection.send(JobStatus("running", description, completed_steps / total if total else None))

        advance_progress(0)
        yield advance_progress

    try:
        with progress.register_display(track_task):
            write_output(output_path)
    except NearkinError as error:
        connection.send(JobStatus("failed", format_for_page(error.message)))
