"""Validating output paths, and writing tables to a file or to standard output."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nearkin._errors import NearkinError
from nearkin._runtime import progress
from nearkin._text.formatting import escape_control_characters

if TYPE_CHECKING:
    import polars as pl


def check_output_path(output: Path | None, *inputs: str | Path | None) -> None:
    """Raise `NearkinError` if `output` is a directory, has no parent directory, or would modify one of `inputs`.

    Commands call this before any slow work. An `output` of None is accepted; an input may be None, or "-" for stdin.
    """
    if output is None:
        return
    if os.path.isdir(output) or not os.path.isdir(output.parent):
        raise NearkinError(f"Cannot write {output}: {'it is a folder' if os.path.isdir(output) else 'no such folder'}.")
    for input_path in filter(None, inputs):
        if os.path.isdir(input_path) and Path(os.path.realpath(output.parent)).is_relative_to(
            os.path.realpath(input_path)
        ):
            raise NearkinError(
                f"Writing {output} would change the input folder {input_path}. Choose a place outside it."
            )
        if os.path.isfile(output) and any(
            os.path.samestat(os.stat(output), input_stat) for input_stat in _iter_file_stats(input_path)
        ):
            name = "standard input" if input_path == "-" else f"the input {input_path}"
            raise NearkinError(f"Writing {output} would replace {name}. Choose another name.")


def _iter_file_stats(source: str | Path) -> Iterator[os.stat_result]:
    """Yield `os.stat` of `source` (standard input for "-") and of each file under it, following links to files.

    Paths that cannot be accessed are skipped.
    """
    nested_paths = (os.path.join(root, name) for root, _, names in os.walk(source) for name in names)
    for file in (0 if source == "-" else source, *nested_paths):
        with suppress(OSError):
            yield os.stat(file)


def write_output(frames: Iterable["pl.DataFrame"], output: Path | None) -> None:
    """Write `frames` as one table to `output`, or as CSV to standard output if `output` is None or "-"."""
    from nearkin._io.write import write_table

    if output is None or str(output) == "-":
        print_csv(frames)
    else:
        with progress.report_progress(f"Writing {output}"):
            write_table(frames, output)


def print_csv(frames: Iterable["pl.DataFrame"]) -> None:
    """Write `frames` to standard output as one CSV table. Control characters are escaped if it is a terminal."""
    from nearkin._io.write import write_csv

    if not sys.stdout.isatty():
        write_csv(frames, sys.stdout.buffer)
        return
    for index, frame in enumerate(frames):
        buffer = io.BytesIO()
        write_csv([frame], buffer, header=index == 0)
        print("\n".join(map(escape_control_characters, buffer.getvalue().decode().split("\n"))), end="")
