"""Chunked writing of tables as CSV, Parquet or Excel, with protection against formula injection."""

import gzip
import io
import os
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import polars as pl

from nearkin._errors import NearkinError, NearkinWarning
from nearkin._io.write_workbook import write_workbook
from nearkin._runtime.atomic_files import create_temporary_directory, write_atomically
from nearkin._table.parsing.numbers import CURRENCY_PATTERN
from nearkin._table.value_formatting import TIME_FORMAT, is_mixed, to_text_series

OUTPUT_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
_FORMULA_START = r"^(\s*[=+@\uff1d\uff0b\uff0d\uff20-]|[\t\r])"
_SIGNED_NUMBER = rf"^\s*[+-]\s*({CURRENCY_PATTERN})?[0-9.,:'\s]*([eE][+-]?[0-9]+)?\s*({CURRENCY_PATTERN}|%)?\s*$"
_PLAIN_WORDS = r"^ *[+@-][\pL\pM0-9 +/_.,%°-]*$"  # No bracket, quote, colon or pipe, so no call, range or link.
# A cell reference, a boolean literal or an arithmetic expression.
_COMPUTABLE = r"(?i)\b([a-z]{1,3}[0-9]+|true|false)\b|^[^\pL]*[0-9]([^\pL]|e[0-9+-])*$"


def write_table(chunks: Iterable[pl.DataFrame], path: str | os.PathLike[str]) -> None:
    """Write `chunks` to `path` in the format of its suffix, or as CSV if it has none.

    The write is atomic: an existing file is replaced only after every chunk has been written.
    """
    name = os.fspath(path).lower()
    if Path(name).suffix and not name.endswith(OUTPUT_SUFFIXES):
        raise NearkinError(f"Cannot tell in what format to write {path}. End its name with .csv, .parquet or .xlsx.")
    with write_atomically(path) as file:
        if name.endswith(".parquet"):
            _write_parquet(chunks, file)
        elif name.endswith(".xlsx"):
            write_workbook(chunks, file)
        else:
            with gzip.GzipFile("", "wb", 6, file, mtime=0) if name.endswith(".gz") else nullcontext(file) as stream:
                write_csv(chunks, stream, "\t" if name.removesuffix(".gz").endswith(".tsv") else ",")  # type: ignore[arg-type]


def write_csv(chunks: Iterable[pl.DataFrame], stream: BinaryIO, delimiter: str = ",", header: bool = True) -> None:
    """Write `chunks` to `stream` as delimited text, escaping cells that a spreadsheet would evaluate."""
    for chunk_index, chunk in enumerate(chunks):
        # Use a buffer, because Polars would wrap a closed pipe or a full disk in its own exception type.
        buffer = io.BytesIO()
        if header and chunk_index == 0:
            names = pl.Series("names", [name or None for name in chunk.columns], pl.String).to_frame()
            _escape_formulas(names).transpose().write_csv(buffer, include_header=False, separator=delimiter)
        # Name the columns by index, because Polars would treat a name such as ^a$ as a regex.
        cells = pl.DataFrame({str(index): _to_csv_column(series.alias("")) for index, series in enumerate(chunk)})
        _escape_formulas(cells).write_csv(buffer, include_header=False, separator=delimiter, time_format=TIME_FORMAT)
        stream.write(buffer.getbuffer())
    stream.flush()


def _to_csv_column(series: pl.Series) -> pl.Series:
    """Return `series` unchanged if Polars can write its type to CSV, and otherwise as text."""
    dtype = series.dtype
    is_scalar = dtype.is_numeric() or dtype in (pl.String, pl.Boolean, pl.Date, pl.Datetime, pl.Time)
    return series if is_scalar else to_text_series(series)


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula, and warn if any changed.

    Other programs read the apostrophe as part of the value. Signed numbers and durations are therefore exempt, as are
    plain words such as `-ve`, from which a spreadsheet can compute nothing.
    """
    text = pl.col(pl.String)
    is_formula_like = text.str.contains(_FORMULA_START) & ~text.str.contains(_SIGNED_NUMBER)
    if not (names := [flag.name for flag in frame.select(is_formula_like.any()) if flag.item()]):
        return frame
    is_plain_text = text.str.contains(_PLAIN_WORDS) & ~text.str.contains(_COMPUTABLE)
    escaped = frame.select(names).select(
        pl.when(is_formula_like & ~is_plain_text).then("'" + text).otherwise(text).name.keep()
    )
    if not escaped.equals(frame.select(names)):
        warnings.warn(
            NearkinWarning(
                "Text that a spreadsheet would run, such as =1+1, has been given a leading apostrophe. "
                "Write .xlsx or .parquet to keep it as it is."
            ),
            stacklevel=1,  # A fixed location, so that Python shows the warning once.
        )
    return frame.with_columns(escaped.get_columns())


def _write_parquet(chunks: Iterable[pl.DataFrame], file: BinaryIO) -> None:
    """Write `chunks` to `file` as one Parquet table, through temporary files so that memory use is bounded."""
    with create_temporary_directory() as directory:
        part_paths = []
        for chunk_index, chunk in enumerate(chunks):
            buffer = io.BytesIO()
            columns = {series.name: _to_parquet_column(series) for series in chunk}
            pl.DataFrame(columns).write_parquet(buffer, compression="lz4")
            part_paths.append(directory / str(chunk_index))
            part_paths[-1].write_bytes(buffer.getbuffer())
        try:
            pl.scan_parquet(part_paths, glob=False, low_memory=True).sink_parquet(file)
        except pl.exceptions.PolarsError as error:
            raise OSError(str(error).splitlines()[0]) from error


def _to_parquet_column(series: pl.Series) -> pl.Series:
    """Return a mixed-type or object column as text, since a Parquet column has one type; any other unchanged."""
    return to_text_series(series.alias("")) if is_mixed(series) or series.dtype == pl.Object else series
