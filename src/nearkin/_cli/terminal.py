"""Terminal output: results go to standard output; notes, errors and progress bars go to standard error."""

import json
import math
import os
import shutil
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from nearkin._cli.streams import print_to_stderr
from nearkin._errors import format_for_cli
from nearkin._runtime import progress
from nearkin._text.aligned_table import format_text_table
from nearkin._text.formatting import escape_control_characters

_PROGRESS_DELAY_SECONDS = 0.4  # Faster tasks show no progress bar, and do not import Rich.


def get_terminal_width() -> int:
    """Return the terminal's width in characters, clipped to the range 40 to 120."""
    return max(40, min(shutil.get_terminal_size().columns, 120))


def print_paragraph(text: str = "", indent: str = "") -> None:
    """Print `text` to standard output, wrapped to the terminal width. With no text, print an empty line."""
    print(_wrap_text(text, indent, indent))


def print_note(text: str) -> None:
    """Print `text` to standard error with the prefix "Note:", wrapped only if that is a terminal."""
    print_to_stderr(
        _wrap_text(text, "Note: ", "      ")
        if sys.stderr.isatty()
        else f"Note: {escape_control_characters(format_for_cli(text))}"
    )


def print_notes(texts: Iterable[str]) -> None:
    """Print each distinct text in `texts` as a note."""
    for text in dict.fromkeys(texts):
        print_note(text)


def print_error(text: str) -> None:
    """Print each line of `text` to standard error with the prefix "Error:". A combined error has several lines."""
    for line in text.split("\n"):
        print_to_stderr(
            _wrap_text(line, "Error: ", "       ")
            if sys.stderr.isatty()
            else f"Error: {escape_control_characters(line)}"
        )


def print_json(data: object) -> None:
    """Print `data` to standard output as indented JSON, with null for NaN and infinity."""
    print(json.dumps(_to_json_compatible(data), indent=2, allow_nan=False))


def print_labeled_lines(pairs: Sequence[tuple[str, str]]) -> None:
    """Print `(label, text)` pairs in two aligned columns, with each text wrapped to the terminal width."""
    margin = max(len(label) for label, _ in pairs) + 2
    for label, text in pairs:
        print(_wrap_text(text, escape_control_characters(label).ljust(margin), " " * margin))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Iterable[int] = ()) -> None:
    """Print an aligned table, truncating its widest columns to fit the terminal.

    `right_aligned` has the indices of the columns to align to the right.
    """
    print(format_text_table(header, rows, get_terminal_width(), set(right_aligned)))


def format_metric(value: float | None) -> str:
    """Format `value` to 4 significant digits, or as an integer from 1,000 to 1e15. None and NaN give "-"."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


@contextmanager
def show_warnings_as_notes() -> Iterator[None]:
    """Print every warning that is shown inside the block as a note on standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: print_note(format_for_cli(message))
        yield


def show_progress_bars() -> Any:
    """Return a context manager that shows progress bars for slow tasks, if standard error is a terminal."""
    # A notebook runs `!nearkin` on a pseudo-terminal, but cannot erase a line, so the bars would stay in its output.
    can_erase_lines = sys.stderr.isatty() and "JPY_PARENT_PID" not in os.environ
    return progress.register_display(_ProgressBars().track_task) if can_erase_lines else nullcontext()


class _ProgressBars:
    """A progress display with a bar for each task that outlasts `_PROGRESS_DELAY_SECONDS`.

    The Rich display starts with the first bar, and is erased when the last one ends.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.display: Any = None

    @contextmanager
    def track_task(self, description: str, total: int | None) -> Iterator[progress.ProgressCallback]:
        """Track a task of `total` steps (None if unknown) during the block, and yield a callback that adds steps."""
        completed_steps, task_id, is_finished = 0, None, False

        def show_bar() -> None:
            nonlocal task_id
            with self.lock:
                if not is_finished:
                    self.display = self.display or _start_progress_display()
                    task_id = self.display.add_task(
                        escape_control_characters(description), total=total, completed=completed_steps
                    )

        def advance_progress(steps: int) -> None:
            nonlocal completed_steps
            with self.lock:
                completed_steps += steps
                if task_id is not None:
                    self.display.update(task_id, completed=completed_steps)

        timer = threading.Timer(_PROGRESS_DELAY_SECONDS, show_bar)
        timer.daemon = True
        timer.start()
        try:
            yield advance_progress
        finally:
            timer.cancel()
            with self.lock:
                is_finished = True
                if task_id is not None:
                    self.display.remove_task(task_id)
                    if not self.display.tasks:
                        self.display.stop()
                        self.display = None


def _start_progress_display() -> Any:
    """Start and return a transient Rich `Progress` display on standard error."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(16), TaskProgressColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    display.start()
    return display


def _wrap_text(text: str, initial_indent: str, subsequent_indent: str) -> str:
    """Wrap `text` to the terminal width, with parameters named as options and control characters escaped."""
    lines = textwrap.wrap(
        escape_control_characters(format_for_cli(text)),
        get_terminal_width(),
        initial_indent=initial_indent,
        subsequent_indent=subsequent_indent,
        break_on_hyphens=False,
    )
    return "\n".join(lines) or initial_indent.rstrip()


def _to_json_compatible(value: Any) -> Any:
    """Recursively replace NaN and infinity in `value` with None, and convert messages to command-line wording."""
    if isinstance(value, str):
        return format_for_cli(value)
    if isinstance(value, dict):
        return {key: _to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_compatible(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
