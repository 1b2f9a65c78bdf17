"""Detection of the table's first row, and of whether that row is a header."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nearkin._io.layout.grid import CellGrid, TextRow, is_missing, is_number_or_date, is_word
from nearkin._table.table import normalize_column_name

_MAX_TITLE_ROWS = 8  # Title rows tolerated above a very short table when deciding whether it has several columns.


def detect_value_columns(rows: list[TextRow], column_count: int) -> list[bool]:
    """Return, for each column, whether most of its non-missing cells in the first `rows` are numbers or dates."""
    rows = rows[: 2 + 20_000 // column_count]
    columns = [[row[index] for row in rows if not is_missing(row[index])] for index in range(column_count)]
    return [2 * sum(map(is_number_or_date, cells)) > len(cells) for cells in columns]


def find_top_row(rows: list[TextRow], grid: CellGrid) -> int:
    """Return the index of the table's first row, skipping titles. `rows` are the leading rows of `grid`.

    It is the first row with more than half the typical number of filled cells, unless it is a title: a row that is
    followed by column names, and is either separated from them or shorter.
    """
    filled_counts = [sum(map(bool, row)) for row in rows]
    multi_cell_counts = sorted(count for count in filled_counts if count > 1)
    # In a single-column table, an occasional second cell is an error. The first name may be blank, above row numbers.
    is_multicolumn = (
        filled_counts[0] > 1 or 2 * np.count_nonzero(grid.cell_counts[: len(rows)] > 1) > len(rows) - _MAX_TITLE_ROWS
    )
    typical_count = multi_cell_counts[len(multi_cell_counts) // 2] if multi_cell_counts and is_multicolumn else 1
    line_numbers = grid.line_numbers
    candidate_indices = [
        index
        for index, row in enumerate(rows)
        if filled_counts[index] and 2 * (filled_counts[index] + (not row[0] and row[-1] != "")) > typical_count
    ]
    value_column_mask = detect_value_columns(
        [rows[index] for index in candidate_indices[len(candidate_indices) // 2 :]], len(rows[0])
    )
    for index, next_index in pairwise(candidate_indices):
        value_column_cells = [
            cell
            for cell, is_value_column in zip(rows[next_index], value_column_mask, strict=True)
            if is_value_column and cell
        ]
        is_followed_by_header = 2 * sum(map(is_word, value_column_cells)) > len(value_column_cells)
        is_separated = (
            line_numbers[next_index] > line_numbers[index] + 1
            or next_index > index + 1
            or rows[index][0].startswith("#")
        )
        if not (is_followed_by_header and (is_separated or filled_counts[index] < filled_counts[next_index])):
            return index
    return candidate_indices[-1]


def is_header(
    row: TextRow, rows_below: list[TextRow], value_column_mask: list[bool], expected_columns: Sequence[str]
) -> bool:
    """Return whether `row` holds column names rather than data.

    It does unless its cells in the value columns (those of numbers or dates) are numbers or dates too. Even then it
    does if it contains one of `expected_columns`, numbers the columns consecutively, or has years above values that are
    not years.
    """
    value_column_cells = {
        index: cell for index, cell in enumerate(row) if cell and (value_column_mask[index] or not rows_below)
    }
    if any(map(is_word, value_column_cells.values())) or not any(map(is_number_or_date, value_column_cells.values())):
        return True
    unique_cells = [cell for index, cell in enumerate(row) if all(other_row[index] != cell for other_row in rows_below)]
    default_names = {str(index) for index in range(len(row) + 1)}  # Generated names of headerless columns.
    if not ({normalize_column_name(name) for name in expected_columns} - default_names).isdisjoint(
        map(normalize_column_name, unique_cells)
    ):
        return True
    # Columns numbered from 0, as pandas writes them; or from 1, if the row also has a name that no row below has.
    numbers, has_name = list(filter(is_number_or_date, row)), any(map(is_word, unique_cells))
    if any(numbers == [str(start + index) for index in range(max(2, len(numbers)))] for start in range(1 + has_name)):
        return True
    match_year = re.compile(r"(19|20)\d\d").fullmatch
    return all(
        match_year(cell) and not all(match_year(other_row[index]) for other_row in rows_below[:3])
        for index, cell in value_column_cells.items()
    )


def is_units_row(row: TextRow, value_column_mask: list[bool]) -> bool:
    """Return whether `row` has words or dashes in most value columns, and no other non-blank cells."""
    unit_flags = [
        is_value_column and (cell == "-" or is_word(cell))
        for cell, is_value_column in zip(row, value_column_mask, strict=True)
        if cell
    ]
    return all(unit_flags) and 2 * len(unit_flags) > sum(value_column_mask)


def is_possible_header(row: TextRow, value_column_mask: list[bool]) -> bool:
    """Return whether the non-blank cells of `row` are two or more distinct words, at least one in a value column."""
    cells = list(filter(None, row))
    fills_value_column = any(
        cell and is_value_column for cell, is_value_column in zip(row, value_column_mask, strict=False)
    )
    return fills_value_column and len(set(cells)) == len(cells) > 1 and all(map(is_word, cells))
