"""Reader for one sheet of an Excel workbook, which preserves cell types."""

import datetime
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import polars as pl
import python_calamine as calamine

from nearkin._errors import AdvicePart, FileNamePart, Message, NearkinError, format_option, suggest_name
from nearkin._io.file_options import CellRange, FileOptions
from nearkin._io.file_table import FileTable
from nearkin._io.formats.cell_types import MixedColumn
from nearkin._io.formats.workbook_size import check_archive_size, check_sheet_size
from nearkin._io.layout.detection import FileLayout
from nearkin._io.layout.grid import CellGrid
from nearkin._table.table import ParseOptions, normalize_text

_FORMULA_ERROR = r"^#([A-Z]{3,12}!|DIV/0!|NAME\?|N/A|GETTING_DATA)$"  # The error values of failed formulas.
_EPOCHS = (datetime.datetime(1899, 12, 31), datetime.datetime(1904, 1, 1))  # Excel's 1900 and 1904 date systems.


def read_workbook(data: bytes, file_name: str, options: FileOptions) -> FileTable:
    """Read the table in the workbook bytes `data`, from `options.sheet` or else the first sheet that has one."""
    cell_range = options.resolve_cell_range()
    with _translate_errors(file_name):
        archive = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
        if archive:
            check_archive_size(archive, file_name)
        book = calamine.load_workbook(io.BytesIO(data))

        def load_sheet(sheet_name: str) -> Any:
            if archive:
                check_sheet_size(archive, file_name, sheet_name, has_row_limit=cell_range.rows.stop is not None)
            return book.get_sheet_by_name(sheet_name, load_merged_cells=True)

        sheet_names = book.sheet_names
        sheet = (
            _find_first_table_sheet(book, load_sheet)
            if options.sheet is None
            else load_sheet(_resolve_sheet_name(sheet_names, options.sheet, file_name))
        )
        columns = _read_columns(sheet, cell_range)
    display_name = file_name if len(sheet_names) == 1 else f"{file_name} (sheet {sheet.name!r})"
    empty_column_count = next((index for index, column in enumerate(columns) if column.parts), 0)
    columns = columns[empty_column_count:]
    grid = _build_grid(columns, cell_range.rows.start + 1)
    layout = FileLayout(
        grid,
        display_name,
        options,
        ParseOptions(decimal="."),
        column_offset=cell_range.columns.start + empty_column_count,
    )
    data_rows = layout.extract_data_rows(grid[layout.first_data_row :], is_last_chunk=True)
    data_columns = [
        column.take(data_rows.line_numbers - cell_range.rows.start - 1) for column in columns[: layout.column_count]
    ]
    value_series, display_series = zip(*map(_to_value_and_display_series, data_columns), strict=True)
    table = layout.build_table(
        _build_frame(layout.names, value_series),
        data_rows.line_numbers,
        display_frame=_build_frame(layout.names, display_series),
    )
    table.dialect |= {"format": "excel", "sheet": sheet.name}
    if len(sheet_names) > 1 and options.sheet is None:
        sheet_note = f"Sheet {sheet.name!r} was read, of {len(sheet_names)} in "
        table.notes.append(
            Message(
                sheet_note,
                FileNamePart(file_name),
                ".",
                AdvicePart(" Choose another with ", format_option("sheet"), "."),
            )
        )
    return table


def _read_columns(sheet: Any, cell_range: CellRange) -> list[MixedColumn]:
    """Return the sheet's columns within `cell_range`, with formula errors as text and merged cells filled down."""
    rows = sheet.to_python(skip_empty_area=False, nrows=cell_range.rows.stop, preserve_errors=True, empty_as_none=True)
    # A vertically merged cell gives its value to each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        if rows and left < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    columns = list(zip(*rows[cell_range.rows], strict=True))[cell_range.columns]
    return [MixedColumn.from_cells(_convert_errors_to_text(cells)) for cells in columns]


def _convert_errors_to_text(cells: tuple[Any, ...]) -> Any:
    """Return `cells` with each formula error replaced by its text, such as "#DIV/0!"."""
    if calamine.CellError not in set(map(type, cells)):
        return cells
    return [cell.value if isinstance(cell, calamine.CellError) else cell for cell in cells]


def _build_grid(columns: list[MixedColumn], first_line: int) -> CellGrid:
    """Return `columns` as a text grid for layout detection, without leading empty rows.

    `first_line` is the 1-based sheet row of the columns' first cell.
    """
    cells = pl.DataFrame({str(index): column.to_text() for index, column in enumerate(columns)})
    is_filled = cells.select(pl.any_horizontal(False, pl.all().is_not_null())).to_series().to_numpy()[: cells.height]
    grid = CellGrid(cells, np.arange(cells.height) + first_line, is_filled * cells.width)
    return grid[int(is_filled.argmax()) :] if is_filled.any() else grid


def _to_value_and_display_series(column: MixedColumn) -> tuple[pl.Series, pl.Series]:
    """Return the column as two series: its typed values, and its cells as they are written to output.

    A formula error is null in the first and text in the second. Floats that are all integers become Int64.
    """
    parts, has_errors = dict(column.parts), False
    if (text := parts.get(str)) is not None:
        is_error = text.str.contains(_FORMULA_ERROR).fill_null(False)
        parts[str], has_errors = text.set(is_error | (text.str.strip_chars() == ""), None), is_error.any()
    if float in parts and (parts[float] % 1 == 0).all() and (parts[float].abs() < 2**53).all():
        parts[int] = _coalesce_series(parts.pop(float).cast(pl.Int64), parts.get(int))
    if datetime.time in parts:
        _convert_elapsed_times(parts)
    values = replace(column, parts=parts).to_series()
    return values, column.to_text() if has_errors or values.dtype == pl.Struct else values


def _convert_elapsed_times(parts: dict[type, pl.Series]) -> None:
    """Convert date parts that lie within 58 days of an Excel epoch to durations, modifying `parts` in place.

    In a column of times, a cell of 24 hours or more is loaded as such a date.
    """
    for python_type, epoch in product((datetime.date, datetime.datetime), _EPOCHS):
        if (
            python_type in parts
            and (elapsed := parts[python_type].cast(pl.Datetime("us")) - epoch).dt.total_days().is_between(0, 58).all()
        ):
            del parts[python_type]
            parts[datetime.timedelta] = _coalesce_series(elapsed, parts.get(datetime.timedelta))


def _coalesce_series(series: pl.Series, fallback: pl.Series | None) -> pl.Series:
    """Return `series` with its nulls filled from `fallback`, if that is not None."""
    return series if fallback is None else series.fill_null(fallback)


def _build_frame(names: list[str], columns: tuple[pl.Series, ...]) -> pl.DataFrame:
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def _find_first_table_sheet(book: calamine.CalamineWorkbook, load_sheet: Callable[[str], Any]) -> Any:
    """Return the first visible sheet with several columns; else the tallest visible sheet; else the first sheet."""
    visible_names = (
        metadata.name for metadata in book.sheets_metadata if metadata.visible == calamine.SheetVisibleEnum.Visible
    )
    tallest = None
    for sheet in map(load_sheet, visible_names):
        if sheet.width > 1:
            return sheet
        tallest = sheet if tallest is None or sheet.height > tallest.height else tallest
    return tallest or load_sheet(book.sheet_names[0])


def _resolve_sheet_name(sheet_names: list[str], sheet: str | int, file_name: str) -> str:
    """Return the exact name of `sheet`, which is a case-insensitive name or a 1-based number. Raise if unknown."""
    names_by_key = {str(number): name for number, name in enumerate(sheet_names, 1)} | {
        normalize_text(name): name for name in sheet_names
    }
    if normalize_text(str(sheet)) not in names_by_key:
        raise NearkinError(f"{file_name} has no sheet {sheet!r}. {suggest_name(sheet, sheet_names)}", parameter="sheet")
    return names_by_key[normalize_text(str(sheet))]


@contextmanager
def _translate_errors(file_name: str) -> Iterator[None]:
    """Convert the exceptions raised while reading a workbook to `NearkinError`."""
    try:
        yield
    except calamine.PasswordError as error:
        raise NearkinError(f"{file_name} is protected by a password. Save a copy without one.") from error
    except calamine.MergedCellsNotSupported as error:
        raise NearkinError(f"{file_name} is an OpenDocument spreadsheet. Save it as .xlsx or CSV.") from error
    except OverflowError as error:
        raise NearkinError(f"{file_name} has a cell that is formatted as a time, and is too large for one.") from error
    except (
        calamine.CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        KeyError,
        ParseError,
    ) as error:
        raise NearkinError(f"{file_name} is not an Excel workbook, or is damaged.") from error
