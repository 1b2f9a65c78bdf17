"""A grid of text cells before header and footer detection, and predicates on single cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from nearkin._errors import Message, format_option
from nearkin._table.parsing.labels import MISSING_AMONG_VALUES

HEAD_LINES = 100  # The number of leading lines from which the delimiter, column count and header are inferred.
# Matches a number or a date.
VALUE_PATTERN = r"[-+(\u2212]? ?([A-Z]{0,3}[$€£¥] ?)?-?[.,]?\d[\d\s.,:/'eETZ+-]*[%)€]?"
_VALUE_REGEX = re.compile(VALUE_PATTERN)
_BLANK_CHARACTERS = " \t\xa0,;"  # A file re-saved by another program can accumulate that program's delimiters.

TextRow = list[str]


@dataclass(frozen=True)
class CellGrid:
    """Rows of text cells from a file or sheet, with each row's line number and original length."""

    cells: pl.DataFrame  # String columns named "0", "1", ...; null for an empty cell.
    line_numbers: np.ndarray  # (n_rows,): the 1-based line on which each row starts.
    cell_counts: np.ndarray  # (n_rows,): the number of cells in each row before padding.

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __getitem__(self, rows: slice) -> "CellGrid":
        return CellGrid(self.cells[rows], self.line_numbers[rows], self.cell_counts[rows])

    def filter_rows(self, mask: np.ndarray) -> "CellGrid":
        return (
            self
            if mask.all()
            else CellGrid(self.cells.filter(pl.Series(mask)), self.line_numbers[mask], self.cell_counts[mask])
        )

    def take(self, row_indices: np.ndarray) -> "CellGrid":
        return CellGrid(self.cells[row_indices], self.line_numbers[row_indices], self.cell_counts[row_indices])

    def drop_rows(self, row_indices: Sequence[int]) -> "CellGrid":
        if not row_indices:
            return self
        keep_mask = np.ones(len(self), dtype=bool)
        keep_mask[list(row_indices)] = False
        return self.filter_rows(keep_mask)

    def slice_columns(self, span: slice) -> "CellGrid":
        """Return the columns in `span`, renamed from "0", with `cell_counts` adjusted to match."""
        start, stop, _ = span.indices(self.cells.width)
        if stop - start == self.cells.width:
            return self
        cells = self.cells[:, start:stop]
        cells.columns = list(build_text_schema(cells.width))
        return CellGrid(cells, self.line_numbers, np.clip(self.cell_counts - start, 0, cells.width))

    def to_rows(self) -> list[TextRow]:
        """Return the rows as lists of whitespace-stripped strings, with "" for a blank cell."""
        return [
            [cell.strip() if cell and cell.strip(_BLANK_CHARACTERS) else "" for cell in row]
            for row in self.cells.iter_rows()
        ]

    def is_after_blank_line(self, row_index: int) -> bool:
        """Return `mark_rows_after_blank_line` for a single row."""
        return bool(self.mark_rows_after_blank_line(np.array([row_index]))[0])

    def mark_rows_after_blank_line(self, row_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the `row_indices` that have more omitted lines above them than the previous row has.

        The comparison with the previous row keeps a double-spaced file from having every row marked.
        """
        return self._count_omitted_lines(row_indices) > self._count_omitted_lines(row_indices - 1)

    def _count_omitted_lines(self, row_indices: np.ndarray) -> np.ndarray:
        """Return, for each of `row_indices`, the number of file lines between it and the previous row of the grid."""
        counts = np.where(
            row_indices > 0, self.line_numbers[row_indices] - self.line_numbers[np.maximum(row_indices - 1, 0)] - 1, 0
        )
        if (has_gap := counts > 0).any():  # The previous row may span several lines.
            line_break_count = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))
            counts[has_gap] -= self.cells[row_indices[has_gap] - 1].select(line_break_count).to_series().to_numpy()
        return np.maximum(counts, 0)

    @staticmethod
    def concatenate(grids: Sequence["CellGrid"]) -> "CellGrid":
        """Stack `grids`, which must have the same columns, vertically."""
        return CellGrid(
            pl.concat([grid.cells for grid in grids], rechunk=False),
            np.concatenate([grid.line_numbers for grid in grids]),
            np.concatenate([grid.cell_counts for grid in grids]),
        )


def build_text_schema(column_count: int) -> dict[str, type[pl.String]]:
    """Return a Polars schema of `column_count` string columns named "0", "1", ..."""
    return {str(index): pl.String for index in range(column_count)}


def is_blank(cells: pl.Expr) -> pl.Expr:
    """Return an expression that is true where a cell is null or has only `_BLANK_CHARACTERS`."""
    return cells.str.strip_chars(_BLANK_CHARACTERS).fill_null("") == ""


def is_number_or_date(cell: str) -> bool:
    return bool(_VALUE_REGEX.fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a default missing-value token, ignoring case."""
    return cell.lower() in MISSING_AMONG_VALUES


def is_word(cell: str) -> bool:
    """Return whether `cell` is text other than a number, a date or a missing-value token."""
    return not is_number_or_date(cell) and not is_missing(cell)


def get_trimmed_length(row: Sequence[object]) -> int:
    """Return the length of `row` without its trailing falsy items, such as empty cells."""
    return next((index + 1 for index in range(len(row) - 1, -1, -1) if row[index]), 0)


def format_row_length_error(cell_count: int, expected_count: int) -> str:
    """Return the message, with advice, for a row of `cell_count` cells in a table of `expected_count` columns."""
    count_text = "1 cell" if cell_count == 1 else f"{cell_count} cells"
    advice = (
        "Put quotes round any cell that holds the delimiter"
        if cell_count > expected_count
        else "Add the cells that it lacks"
    )
    return Message(
        f"the row has {count_text} where the table has {expected_count}. {advice}, or give ",
        format_option("delimiter"),
        ". If the table starts further down, give ",
        format_option("skip"),
        ".",
    )
