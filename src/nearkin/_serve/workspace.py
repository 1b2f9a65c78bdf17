"""The uploaded tables and the jobs run on them, by ID, within limits on their number and their size on disk."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import HTTPException

from nearkin._errors import NearkinError
from nearkin._serve.jobs import Job
from nearkin._serve.uploads import Upload

MAX_ENTRIES = 50  # tables and jobs together
MAX_STORED_BYTES = 2 << 30  # Running jobs may exceed it by the size of their outputs.
MAX_RUNNING_JOBS = 8  # including those that are queued
MAX_PROCESSES = 2
FORECAST_SUFFIX = "-forecast.csv"


@dataclass(eq=False)
class TableEntry:
    """An uploaded table."""

    upload: Upload
    form_url: str  # the start page, with the choices last made for this table
    last_used: float = field(default_factory=time.monotonic)

    @property
    def byte_count(self) -> int:
        return self.upload.path.stat().st_size


@dataclass(eq=False)
class JobEntry:
    """A job on an uploaded table, and its output file."""

    job: Job
    upload: Upload
    name: str  # of the output, when it is downloaded
    description: str
    form_url: str  # the start page, with the choices that started the job
    draft_url: str  # the same, with any later changes made on returning from the result
    is_downloaded: bool = False
    last_used: float = field(default_factory=time.monotonic)

    @property
    def is_forecast(self) -> bool:
        return self.name.endswith(FORECAST_SUFFIX)

    @property
    def byte_count(self) -> int:
        return self.job.output_path.stat().st_size if self.job.status.state == "done" else 0


class Workspace:
    """The tables and jobs of all clients, with their files in `directory`.

    At a limit, the least recently used entries expire. A running job, its table, an output that has not been downloaded
    and the latest output never expire: the new table or job is refused instead.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries: dict[str, TableEntry | JobEntry] = {}  # in order of creation
        self._process_semaphore = threading.Semaphore(MAX_PROCESSES)
        self._lock = threading.RLock()

    def list_tables(self) -> list[TableEntry]:
        """Return the tables, newest first."""
        return [entry for entry in list(self._entries.values())[::-1] if isinstance(entry, TableEntry)]

    def list_jobs(self, *states: str) -> list[JobEntry]:
        """Return the jobs that are in one of `states`, newest first."""
        entries = list(self._entries.values())[::-1]
        return [entry for entry in entries if isinstance(entry, JobEntry) and entry.job.status.state in states]

    def find_table(self, table_id: str) -> TableEntry | None:
        """Return the table with `table_id` and mark it as used, or None if it has expired."""
        return entry if isinstance(entry := self._touch_entry(table_id), TableEntry) else None

    def find_job(self, job_id: str) -> JobEntry | None:
        """Return the job with `job_id` and mark it as used, or None if it has expired."""
        return entry if isinstance(entry := self._touch_entry(job_id), JobEntry) else None

    def require_upload(self, table_id: str) -> Upload:
        """Return the upload with `table_id`, or raise HTTP 410."""
        if (table := self.find_table(table_id)) is None:
            raise HTTPException(410, describe_expiry("table") + " Drop its file on the start page again.")
        return table.upload

    def add_table(self, upload: Upload, form_url: str) -> None:
        """Take ownership of `upload`'s file. Raises HTTP 507, and deletes the file, if the workspace is full."""
        with self._lock:
            table = TableEntry(upload, form_url)
            try:
                self._evict_entries(table.byte_count)
            except HTTPException:
                upload.delete_file()
                raise
            self._entries[upload.id] = table

    def start_job(
        self,
        upload: Upload,
        write_output: Callable[[Path], object],
        open_output: Callable[[Job], object],
        *,
        suffix: str,
        description: str,
        form_url: str,
    ) -> JobEntry:
        """Start a `Job` that reads `upload`, without waiting for it. Its output is named after `upload`, with `suffix`.

        Raises HTTP 429 if too many jobs are running, and 507 if the workspace is full.
        """
        with self._lock:
            self.require_upload(upload.id)
            if len(self.list_jobs("running")) >= MAX_RUNNING_JOBS:
                raise HTTPException(429, f"{MAX_RUNNING_JOBS} jobs are running. Wait for one to finish, or cancel one.")
            self._evict_entries(0, upload)
            used_names = {entry.name for entry in self.list_jobs("running", "done")}
            names = (f"{upload.stem}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
            name = next(name for name in names if name not in used_names)
            job = Job(self.directory, write_output, open_output)
            entry = self._entries[job.id] = JobEntry(job, upload, name, description, form_url, draft_url=form_url)
            job.start(self._process_semaphore)
            return entry

    def delete_entry(self, entry_id: str) -> None:
        """Delete the table or job with `entry_id`, if there is one. Raises `NearkinError` if a running job needs it."""
        with self._lock:
            if any(entry_id in (entry.job.id, entry.upload.id) for entry in self.list_jobs("running")):
                raise NearkinError("A running job needs this. Cancel the job first, or wait for it to finish.")
            match self._entries.pop(entry_id, None):
                case TableEntry(upload=upload):
                    upload.delete_file()
                case JobEntry(job=job):
                    job.delete_files()

    def cancel_jobs(self) -> None:
        """Cancel every running job."""
        for entry in self.list_jobs("running"):  # Newest first, so that no queued job starts meanwhile.
            entry.job.cancel()

    def _touch_entry(self, entry_id: str) -> TableEntry | JobEntry | None:
        if (entry := self._entries.get(entry_id)) is not None:
            entry.last_used = time.monotonic()
        return entry

    def _evict_entries(self, new_byte_count: int, required_upload: Upload | None = None) -> None:
        """Delete entries until one more, of `new_byte_count` bytes, is within the limits. `required_upload` is kept.

        Raises HTTP 507, and deletes nothing, if that is impossible.
        """
        # Listed first, so that a job that finishes meanwhile is in at least one list.
        running_jobs, finished_jobs = self.list_jobs("running"), self.list_jobs("done")
        pinned_ids = {entry.job.id for entry in running_jobs + finished_jobs[:1]}
        pinned_ids |= {entry.job.id for entry in finished_jobs if not entry.is_downloaded}
        pinned_ids |= {upload.id for upload in (required_upload, *(entry.upload for entry in running_jobs)) if upload}
        byte_counts = {entry_id: entry.byte_count for entry_id, entry in self._entries.items()}
        # Failed and cancelled jobs, which have no file, expire first.
        candidate_ids = sorted(
            byte_counts.keys() - pinned_ids, key=lambda key: (byte_counts[key] > 0, self._entries[key].last_used)
        )
        while len(byte_counts) >= MAX_ENTRIES or sum(byte_counts.values()) + new_byte_count > MAX_STORED_BYTES:
            if not candidate_ids:
                raise HTTPException(
                    507, "The server's storage is full. Download or delete some of the models listed on this page."
                )
            del byte_counts[candidate_ids.pop(0)]
        for entry_id in self._entries.keys() - byte_counts.keys():
            self.delete_entry(entry_id)


def describe_expiry(noun: str) -> str:
    """Return the sentence that says why the requested `noun`, such as "table", no longer exists."""
    return f"The server no longer has this {noun}: it was deleted, it expired, or the server was restarted."
