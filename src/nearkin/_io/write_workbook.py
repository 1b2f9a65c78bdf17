"""Writing of a table as an Excel sheet. A value that Excel's types cannot represent exactly is stored as text."""

import io
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, BinaryIO

import polars as pl

from nearkin._errors import NearkinError
from nearkin._runtime.atomic_files import create_temporary_directory
from nearkin._table.value_formatting import TICKS_PER_SECOND, is_mixed, to_text_series

_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_MAX_SIGNIFICANT_DIGITS = 15
_UNIX_EPOCH_SERIAL = 25_569  # 1970-01-01 as an Excel date serial, in days.
# From 1900-03-01, because Excel counts a nonexistent 1900-02-29, to the end of 9999 (exclusive bound).
_MIN_DATE_SERIAL, _END_DATE_SERIAL = 61, 2_958_466
# An exponent needs a sign or a preceding fraction, as programs write it. 12E3 is a code.
_PLAIN_NUMBER = r"^-?((0|[1-9][0-9]*)(\.[0-9]+)?|[0-9](\.[0-9]+[eE][+-]?|[eE][+-])[0-9]{1,3})$"
_AMBIGUOUS_THOUSANDS = r"^-?([0-9]{1,3}|[1-9][0-9]{0,2}\.[0-9]{3})$"


@dataclass
class _SheetColumn:
    """A column's cells as values that XlsxWriter accepts, and the Excel number format of its dates or times."""

    cells: list[float | bool | str | None]
    number_format: str | None = None


class _RoundTripFloat(float):
    """A float that always formats as its `repr`. XlsxWriter uses 16 significant digits, and some floats need 17."""

    def __format__(self, specification: str) -> str:
        return float.__repr__(self).removesuffix(".0")


def write_workbook(chunks: Iterable[pl.DataFrame], file: BinaryIO) -> None:
    """Write `chunks` to `file` as an .xlsx workbook with one sheet."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    buffer = io.BytesIO()
    with create_temporary_directory() as directory:
        book = Workbook(buffer, {"constant_memory": True, "tmpdir": str(directory), "use_zip64": True})
        sheet = book.add_worksheet()
        try:
            _fill_sheet(book, sheet, chunks)
            book.close()
        except FileCreateError as error:
            cause = error.args[0]  # The underlying OSError, such as a full disk.
            traceback.clear_frames(cause.__traceback__)  # Otherwise the incomplete archive reports an error at exit.
            raise cause from None
        finally:
            with suppress(OSError):  # Windows cannot remove an open file.
                sheet.row_data_fh.close()
    file.write(buffer.getbuffer())


def _fill_sheet(book: Any, sheet: Any, chunks: Iterable[pl.DataFrame]) -> None:
    """Write a frozen header row and all `chunks` to `sheet`. Raise if they exceed Excel's row or column limit."""
    sheet.freeze_panes(1, 0)
    row_index = 0
    for chunk in chunks:
        names = chunk.columns
        if max(row_index, 1) + chunk.height > _MAX_ROWS or chunk.width > _MAX_COLUMNS:
            raise NearkinError(
                f"A sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. "
                "Write .csv or .parquet instead."
            )
        columns = [_to_sheet_column(series.alias("")) for series in chunk]
        formats = [column.number_format and book.add_format({"num_format": column.number_format}) for column in columns]
        if row_index == 0:
            for column_index, (name, column) in enumerate(zip(names, columns, strict=True)):
                _write_checked_text(sheet, row_index=0, column_index=column_index, text=name, column_name=name)
                if column.number_format:  # Excel shows #### for a date that is wider than its column.
                    sheet.set_column(column_index, column_index, len(column.number_format) + 2)
            row_index = 1
        for cells in zip(*(column.cells for column in columns), strict=True):
            for column_index, cell in enumerate(cells):
                if isinstance(cell, float):
                    sheet.write_number(row_index, column_index, _RoundTripFloat(cell), formats[column_index])
                elif isinstance(cell, bool):
                    sheet.write_boolean(row_index, column_index, cell)
                elif cell is not None:
                    _write_checked_text(sheet, row_index, column_index, text=cell, column_name=names[column_index])
            row_index += 1


def _write_checked_text(sheet: Any, row_index: int, column_index: int, text: str, column_name: str) -> None:
    """Write `text` to a cell, raising an error that names `column_name` if it exceeds Excel's length limit."""
    # Excel counts UTF-16 code units, of which an emoji has two.
    if len(text) > _MAX_CELL_CHARACTERS // 2 and len(text.encode("utf-16-le")) // 2 > _MAX_CELL_CHARACTERS:
        raise NearkinError(
            f"The text of column {column_name[:60]!r} in the sheet's row {row_index + 1:,} is longer than the "
            f"{_MAX_CELL_CHARACTERS:,} characters that a cell holds. Write .csv or .parquet instead."
        )
    write_text(sheet, row_index, column_index, text)


def write_text(sheet: Any, row_index: int, column_index: int, text: str, *cell_format: Any) -> None:
    """Write `text` to a cell as a literal string, never as a formula, a number or markup."""
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would write this as raw XML.
        sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:], *cell_format)
    else:
        sheet.write_string(row_index, column_index, text, *cell_format)


def _to_sheet_column(series: pl.Series) -> _SheetColumn:
    """Convert `series` to sheet cells, using text for any value that Excel cannot store exactly.

    A string column is stored as numbers if that is unambiguous and lossless.
    """
    dtype = series.dtype
    if is_mixed(series):
        typed = _to_sheet_column(series.struct["typed"])
        return _SheetColumn(_coalesce_lists(series.struct["text"].to_list(), typed.cells), typed.number_format)
    if dtype == pl.Boolean:
        return _SheetColumn(series.to_list())
    if dtype.is_temporal():
        serials, number_format = _to_date_serials(series)
        return _SheetColumn(_coalesce_lists(serials.to_list(), to_text_series(series).to_list()), number_format)
    if dtype.is_float():  # Converting through text keeps a Float32 0.1 as 0.1.
        floats = (series if dtype == pl.Float64 else to_text_series(series).cast(pl.Float64)).fill_nan(None)
        return _SheetColumn([cell if cell is None or abs(cell) < float("inf") else str(cell) for cell in floats])
    text = to_text_series(series)
    numbers = (
        _cast_lossless_floats(text) if dtype.is_numeric() or (dtype == pl.String and _is_numeric_text(text)) else None
    )
    return _SheetColumn(text.to_list() if numbers is None else _coalesce_lists(numbers.to_list(), text.to_list()))


def _coalesce_lists(first: list[Any], second: list[Any]) -> list[Any]:
    """Return `first` with each None replaced by the corresponding item of `second`."""
    return [fallback if cell is None else cell for cell, fallback in zip(first, second, strict=True)]


def _is_numeric_text(text: pl.Series) -> bool:
    """Return whether all the cells that contain digits can safely be stored as numbers.

    They cannot for codes such as 01067, if 25.000 may be thousands, or if 1.1 and 1.10 would become equal.
    """
    cells = text.filter(text.str.contains("[0-9]"))
    if not cells.str.contains(_PLAIN_NUMBER).all():
        return False
    if cells.str.contains(".", literal=True).any() and cells.str.contains(_AMBIGUOUS_THOUSANDS).all():
        return False
    return cells.cast(pl.Float64).n_unique() == cells.n_unique()


def _cast_lossless_floats(text: pl.Series) -> pl.Series | None:
    """Return `text` as floats, with null for cells that are not finite numbers.

    Return None if any cell would lose a digit, so that all the column's numbers are stored in one way.
    """
    numbers = text.cast(pl.Float64, strict=False)
    numbers = numbers.set(~numbers.is_finite().fill_null(False), None)
    may_lose_digits = numbers.is_not_null() & text.str.contains(f"^-?[0-9.]{{{_MAX_SIGNIFICANT_DIGITS + 1}}}|[eE]")
    for cell in text.filter(may_lose_digits).unique():
        if cell.lstrip("-").isdigit() or Decimal(repr(float(cell))) != Decimal(cell):
            return None
    return numbers


def _to_date_serials(series: pl.Series) -> tuple[pl.Series, str]:
    """Return dates, times or durations as Excel serials (in days), and the number format that displays them.

    A serial is null if Excel cannot represent the value: it has a time zone, is out of range or negative, or is finer
    than a millisecond.
    """
    dtype, ticks = series.dtype, series.to_physical()
    if dtype == pl.Date:
        serials, number_format = ticks.cast(pl.Float64), "yyyy-mm-dd"
    else:
        ticks_per_second = TICKS_PER_SECOND[getattr(dtype, "time_unit", "ns")]
        serials = (ticks / (86_400 * ticks_per_second)).set(
            (ticks % (ticks_per_second // 1000) != 0).fill_null(True), None
        )
        format_prefix = "[h]" if dtype == pl.Duration else "hh" if dtype == pl.Time else "yyyy-mm-dd hh"
        number_format = f"{format_prefix}:mm:ss{'.000' if (ticks % ticks_per_second != 0).any() else ''}"
    is_date = dtype in (pl.Date, pl.Datetime)
    serials = serials + _UNIX_EPOCH_SERIAL if is_date else serials
    is_representable = (
        (serials >= (_MIN_DATE_SERIAL if is_date else 0))
        & (serials < _END_DATE_SERIAL)
        & (not getattr(dtype, "time_zone", None))
    )
    return serials.set(~is_representable.fill_null(False), None), number_format
