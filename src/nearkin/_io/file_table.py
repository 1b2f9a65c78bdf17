"""The `Table` subclass that every file reader returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from nearkin._io.file_options import resolve_column_names
from nearkin._table.frames import from_polars
from nearkin._table.table import ParseOptions, Table, deduplicate_names
from nearkin._table.value_formatting import mark_as_text


@dataclass(eq=False)
class FileTable(Table):
    """A table read from a file, with its cells as Polars frames and a description of the file's dialect."""

    values: pl.DataFrame = field(default_factory=pl.DataFrame)  # The cells, with the types that the file declares.
    # The cells as written to output. Unlike in `values`, mixed-type columns are text.
    display_frame: pl.DataFrame = field(default_factory=pl.DataFrame)
    original_names: Sequence[str] = ()  # The header cells before normalization and deduplication.
    dialect: dict[str, Any] = field(default_factory=dict)  # Format, encoding, delimiter, header line and so on.

    @staticmethod
    def from_frame(
        values: pl.DataFrame,
        *,
        file_name: str | None = None,
        parse_options: ParseOptions | None = None,
        line_numbers: np.ndarray | None = None,
        display_frame: pl.DataFrame | None = None,
    ) -> "FileTable":
        """Wrap the frame `values`, resolving the column names in `parse_options` against it.

        `line_numbers` holds each row's 1-based line in the file. `display_frame` defaults to `values`.
        """
        base_table, display_frame = from_polars(values), values if display_frame is None else display_frame
        table = FileTable(
            base_table.names,
            base_table.row_count,
            base_table.fetch_column,
            file_name=file_name,
            line_numbers=line_numbers,
            values=values,
            display_frame=display_frame,
        )
        table.original_names = base_table.names
        table.parse_options = resolve_column_names(table, parse_options or ParseOptions())
        return table

    def build_output_frame(self, frame: pl.DataFrame | None = None) -> pl.DataFrame:
        """Return `frame` (by default `display_frame`) with the deduplicated original names, for `write_table`.

        `frame` must have this table's columns in order. The workbook writer stores numeric text as numbers, so columns
        that the input file typed as text are marked to stay text.
        """
        columns = (self.display_frame if frame is None else frame).get_columns()
        for index in range(len(columns)):
            if self.is_typed_text(index):
                columns[index] = mark_as_text(columns[index])
        return pl.DataFrame(dict(zip(deduplicate_names(self.original_names), columns, strict=True)))

    def is_typed_text(self, column_index: int) -> bool:
        """Return whether the file format declares cell types, and declares this column as text."""
        return self.dialect.get("format", "text") != "text" and self.values.to_series(column_index).dtype == pl.String

    def iter_chunks(self, max_rows: int) -> Iterator["FileTable"]:
        """Yield slices of at most `max_rows` rows. They infer decimal marks and date orders from the whole table."""
        for start in range(0, max(1, self.row_count), max_rows):
            values = self.values.slice(start, max_rows)
            yield replace(
                self,
                row_count=values.height,
                fetch_column=from_polars(values).fetch_column,
                values=values,
                display_frame=self.display_frame.slice(start, max_rows),
                line_numbers=None if self.line_numbers is None else self.line_numbers[start : start + max_rows],
                row_offset=self.row_offset + start,
                parent=self,
            )
