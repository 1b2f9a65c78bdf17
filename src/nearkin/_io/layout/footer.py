"""Detection of footer rows below a table, such as a source, a print date or footnotes."""

import re

from nearkin._io.layout.grid import CellGrid, TextRow, is_number_or_date, is_word

_MAX_FOOTER_ROWS = 20
_CONTEXT_CELLS = 2000  # Cells above the footer candidates, with which they are compared.
_NOTE_MARKERS = re.compile(r"^[*#©†(\[`]|:(\s|$)")


def count_footer_rows(grid: CellGrid, value_column_mask: list[bool]) -> int:
    """Return the number of trailing rows of `grid` that are notes rather than data.

    A data row with mostly missing cells can resemble a note, so a footer needs further evidence: a blank line above it,
    a single cell, prose, or a word in a value column (marked by `value_column_mask`).
    """
    column_count = len(value_column_mask)
    if len(grid) < 2 or not _is_sparse(grid[-1:].to_rows()[0][:column_count]):
        return 0
    tail = grid[-(2 * _MAX_FOOTER_ROWS + _CONTEXT_CELLS // column_count) :]
    rows = [row[:column_count] for row in tail.to_rows()]
    start = len(rows)
    while start > max(1, len(rows) - _MAX_FOOTER_ROWS):
        row, is_short = rows[start - 1], tail.cell_counts[start - 1] < min(tail.cell_counts[: start - 1])
        if not _is_possible_note(row, rows[: start - 1], value_column_mask) and not (is_short and is_word(row[0])):
            break
        start -= 1
    data_rows = rows[:start]
    for row_index in range(start, len(rows)):
        if tail.is_after_blank_line(row_index) or tail.cell_counts[row_index] == 1:
            return len(rows) - row_index
        words = {column_index: cell for column_index, cell in enumerate(rows[row_index]) if is_word(cell)}
        has_prose = any(
            _is_prose(cell, [row[column_index] for row in data_rows]) for column_index, cell in words.items()
        )
        if has_prose or (
            any(value_column_mask[column_index] for column_index in words)
            and tail.cell_counts[row_index] >= column_count
        ):
            # The ambiguous rows just above are part of the footer, unless the table has equally sparse rows.
            has_sparse_rows = (
                min(map(_count_filled_cells, data_rows)) <= _count_filled_cells(rows[start])
                or tail.cell_counts[start] < column_count
            )
            return len(rows) - (row_index if has_sparse_rows else start)
    return 0


def _is_sparse(row: TextRow) -> bool:
    """Return whether `row` has a blank cell, or a note marker such as * in its first cell."""
    return not all(row) or bool(_NOTE_MARKERS.search(row[0]))


def _is_possible_note(row: TextRow, rows_above: list[TextRow], value_column_mask: list[bool]) -> bool:
    """Return whether `row` may be a note: a caption with a value, or a sparse row of words new to their columns."""
    cells = {column_index: cell for column_index, cell in enumerate(row) if cell}
    is_caption = row[0].endswith(":") and len(cells) == 2 < len(row)  # Such as `Printed:` beside a date.
    has_value = any(value_column_mask[column_index] and is_number_or_date(cell) for column_index, cell in cells.items())
    is_new = all(other_row[column_index] != cell for other_row in rows_above for column_index, cell in cells.items())
    is_note_like = any(map(is_word, cells.values())) and (any(value_column_mask) or len(cells) <= 2)
    return is_caption or (_is_sparse(row) and not has_value and is_new and is_note_like)


def _is_prose(cell: str, column: list[str]) -> bool:
    """Return whether `cell` has a note marker that `column` lacks, or far more words than any cell of `column`."""
    if _NOTE_MARKERS.search(cell) and not any(map(_NOTE_MARKERS.search, column)):
        return True
    return any(column) and len(cell.split()) > 1 + 2 * max(len(other_cell.split()) for other_cell in column)


def _count_filled_cells(row: TextRow) -> int:
    return sum(map(bool, row))
