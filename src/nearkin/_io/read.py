"""Entry points for reading a file as a table. The format is detected from its first bytes, not from its name."""

import io
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

import numpy as np
import polars as pl

from nearkin._errors import Message, NearkinError, warn_notes
from nearkin._io.decoding import BLOCK_BYTES, TextBlockReader, prefetch_blocks
from nearkin._io.file_options import CELLS_AND_SKIP, FileOptions, MissingValueSpec
from nearkin._io.file_table import FileTable
from nearkin._io.formats.arff import is_arff, read_arff
from nearkin._io.formats.delimited import read_delimited
from nearkin._io.formats.json_lines import is_json, read_json_lines
from nearkin._io.formats.parquet import read_parquet
from nearkin._io.non_tables import SIGNATURE_BYTES, reject_binary_file, reject_text_document
from nearkin._io.typed_series import sample_numeric_columns, to_typed_series
from nearkin._schema.describe import describe_sentinels
from nearkin._table.table import ParseOptions

FilePath = str | os.PathLike[str]
_DEFAULT_OPTIONS = FileOptions()


def read_table(
    path: FilePath,
    *,
    sheet: str | int | None = None,
    cells: str | None = None,
    skip: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    missing: MissingValueSpec = None,
    header: bool | None = None,
    categorical: Sequence[str | int] | str = (),
    quotes: bool | None = None,
    date_format: Mapping[str, str] | None = None,
    last_year: int | None = None,
    invalid: str = "raise",
) -> pl.DataFrame:
    """Read a CSV or other text file, an Excel workbook, Parquet, ARFF or JSON lines as a typed Polars table.

    Options left as None are inferred from the file. If the file is ambiguous, `NearkinError` is raised.
    Skipped lines and other notes are reported as `NearkinWarning`.

    Parameters
    ----------
    path : str or path
        The file, a directory of Parquet files, or "-" for standard input.
    sheet : str or int, optional
        A workbook's sheet, by name or by number from 1.
    cells : str, optional
        The table's cell range, including its header: "A5:F15", or "A5:F" for every row from 5 on.
    skip : int, optional
        The number of lines above the header.
    encoding : str, optional
        The encoding of a text file that is not UTF-8, such as "cp1252" or "utf-16".
    delimiter : str, optional
        The delimiter of a text file. "space" stands for any run of spaces and tabs.
    decimal : {".", ","}, optional
        The decimal mark.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The order of day, month and year in dates such as 01/02/03.
    missing : value, list or dict, optional
        Additional values to treat as missing: -200 in every column, or {"age": [-1, 999]} in one.
    header : bool, optional
        Whether the first row holds the columns' names.
    categorical : str or list, optional
        Columns to keep as categories although they look like numbers.
    quotes : bool, optional
        Whether a quotation mark at the start of a cell encloses it. With False it is an ordinary character.
    date_format : dict, optional
        The `strptime` format of a column's dates, such as {"sold": "%d%m%Y"}.
    last_year : int, optional
        The latest year that two digits can stand for: with 2025, 45 is 1945.
    invalid : {"raise", "missing"}, default="raise"
        With "missing", a cell that does not parse as its column's type is a missing value.

    Returns
    -------
    polars.DataFrame

    Examples
    --------
    >>> from nearkin import read_table
    >>> table = read_table("examples/census.csv")
    >>> table.schema
    Schema([('year', Int64), ('population', Float64)])
    >>> table.row(0)
    (1790, 3.9)
    """
    options = FileOptions(sheet, encoding, delimiter, decimal, date_order, missing, header, cells, skip, quotes)
    table = open_table(path, replace(options, date_format=date_format, last_year=last_year, invalid=invalid))
    categorical_names = {
        table.get_column(name).name for name in ([categorical] if isinstance(categorical, str) else categorical)
    }
    columns = table.map_columns(
        lambda name: to_typed_series(table.get_column(name), name in categorical_names), table.names
    )
    frame = pl.DataFrame(dict(zip(table.names, columns, strict=True)))
    warn_notes(table.notes + describe_sentinels(sample_numeric_columns(frame)))
    return frame


def open_table(path: FilePath, options: FileOptions = _DEFAULT_OPTIONS) -> FileTable:
    """Read the whole file into one table. Text cells are not yet parsed as numbers or dates."""
    (table,) = _read_tables(path, options, as_single_table=True)
    return table


def open_chunks(path: FilePath, options: FileOptions = _DEFAULT_OPTIONS) -> Iterator[FileTable]:
    """Return an iterator over tables of bounded size, which share their notes.

    Only delimited text and Parquet are chunked; other formats yield a single table.
    """
    return _read_tables(path, options, as_single_table=False)


def build_single_row_table(values: dict[str, str], options: FileOptions, source_name: str) -> FileTable:
    """Return a one-row text table from `values`, a mapping of column name to text. Empty text is missing.

    Per-column options for absent columns are ignored. Error messages give `source_name` as the location.
    """
    frame = pl.DataFrame(
        {column: [value or None] for column, value in values.items()}, dict.fromkeys(values, pl.String)
    )
    table, parse_options = FileTable.from_frame(frame), options.to_parse_options()
    missing_by_column, date_formats = (
        tuple(pair for pair in pairs if table.find_column_index(pair[0]) is not None)
        for pairs in (parse_options.missing_by_column, parse_options.date_formats)
    )
    parse_options = replace(parse_options, missing_by_column=missing_by_column, date_formats=date_formats)
    return FileTable.from_frame(frame, file_name=source_name, parse_options=parse_options, line_numbers=np.empty(0))


def _read_tables(path: FilePath, options: FileOptions, as_single_table: bool) -> Iterator[FileTable]:
    """Detect the format of `path` (a file, a Parquet directory, or "-" for standard input) and yield its tables."""
    if not isinstance(path, str | os.PathLike):
        raise NearkinError(f"path must be the path of a file, not a {type(path).__name__}.")
    file_name = options.display_name or ("standard input" if path == "-" else os.fspath(path))
    try:
        if os.path.isdir(path):
            yield from read_parquet(
                path, file_name, _require_no_cell_range(options, file_name, "Parquet"), as_single_table
            )
            return
        with _open_stream(path) as stream:
            first_bytes = stream.peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]  # type: ignore[attr-defined]
            reject_binary_file(first_bytes, file_name)
            if first_bytes.startswith(b"PAR1"):
                source = path if os.path.isfile(path) else stream.read()
                yield from read_parquet(
                    source, file_name, _require_no_cell_range(options, file_name, "Parquet"), as_single_table
                )
            elif first_bytes.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                from nearkin._io.formats.workbook import read_workbook

                yield read_workbook(stream.read(), file_name, options)
            else:
                block_reader = TextBlockReader(stream, file_name, options.resolve_encoding())
                is_large = as_single_table and os.path.isfile(path) and os.path.getsize(path) > BLOCK_BYTES
                for table in _read_text_tables(
                    prefetch_blocks(iter(block_reader)) if is_large else iter(block_reader),
                    file_name,
                    options,
                    as_single_table,
                ):
                    table.dialect["encoding"] = block_reader.encoding
                    yield table
    except OSError as error:
        raise NearkinError(f"Cannot read {file_name}: {error.strerror or error}.") from error


def _read_text_tables(
    blocks: Iterator[bytes], file_name: str, options: FileOptions, as_single_table: bool
) -> Iterator[FileTable]:
    """Yield the tables of a text file, detecting ARFF, JSON lines or delimited text from its first block."""
    first_block = next(blocks, b"")
    blocks = chain([first_block] if first_block else [], blocks)
    if is_arff(first_block):
        yield read_arff(blocks, file_name, _require_no_cell_range(options, file_name, "ARFF"))
    elif is_json(first_block) and not options.has_explicit_start:
        yield read_json_lines(blocks, file_name, options.to_parse_options())
    else:
        reject_text_document(first_block, file_name, options)
        yield from read_delimited(blocks, file_name, options, as_single_table)


def _require_no_cell_range(options: FileOptions, file_name: str, format_name: str) -> ParseOptions:
    """Return the parse options, or raise if `cells` or `skip` is set, which `format_name` does not support."""
    if options.has_explicit_start:
        problem = f"{file_name} is {format_name}, which holds nothing but its table."
        raise NearkinError(Message(problem, " Leave out ", CELLS_AND_SKIP, "."))
    return options.to_parse_options()


def _open_stream(path: FilePath) -> AbstractContextManager[BinaryIO]:
    """Return a context manager for a binary stream with `peek`. "-" is standard input, which is left open."""
    if path != "-":
        return open(path, "rb")
    if sys.stdin is None:
        raise NearkinError("Cannot read standard input: it is closed.")
    stream = sys.stdin.buffer
    return nullcontext(stream if hasattr(stream, "peek") else io.BufferedReader(stream))  # type: ignore[type-var]
