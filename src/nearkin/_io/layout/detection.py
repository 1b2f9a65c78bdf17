"""Detection of the table within a file's rows: its header, and the titles, remarks, footers and totals to skip."""

from dataclasses import replace

import numpy as np
import polars as pl

from nearkin._errors import AdvicePart, FileNamePart, Message, NearkinError, format_option
from nearkin._io.decoding import build_line_error
from nearkin._io.file_options import FileOptions, format_column_letters
from nearkin._io.file_table import FileTable
from nearkin._io.layout.footer import count_footer_rows
from nearkin._io.layout.grid import (
    HEAD_LINES,
    VALUE_PATTERN,
    CellGrid,
    TextRow,
    format_row_length_error,
    get_trimmed_length,
    is_blank,
    is_word,
)
from nearkin._io.layout.header import detect_value_columns, find_top_row, is_header, is_possible_header, is_units_row
from nearkin._io.layout.totals import TAIL_ROWS, TotalRowDetector
from nearkin._table.table import ParseOptions, deduplicate_names, normalize_text
from nearkin._text.formatting import format_count

_MAX_PREAMBLE_ROWS = 12  # Rows searched for a second header, since export metadata can resemble the table's start.
_MIN_NOTICE_WORDS = 6  # A notice is a sentence that is alone in its row.
_MAX_CHECKED_BREAKS = 50  # Line gaps per chunk that are checked for the start of a second table.


class FileLayout:
    """The table's position and header, inferred from a file's first rows and then applied to each chunk in order.

    It is stateful: running totals, row counts, skipped lines and notes accumulate across chunks. A value column is one
    that holds mostly numbers or dates.
    """

    def __init__(
        self, grid: CellGrid, file_name: str, options: FileOptions, parse_options: ParseOptions, column_offset: int = 0
    ) -> None:
        """Infer the layout from the first `HEAD_LINES` rows of `grid`, raising `NearkinError` if it is ambiguous.

        `parse_options` describes the number format within `grid`. `column_offset` is the number of file columns to the
        left of `grid`, and is used for cell ranges in messages.
        """
        self.file_name, self.options, self.column_offset = file_name, options, column_offset
        self.notes, self.skipped_lines, self.remark_lines = list[str](), list[int](), list[int]()
        rows = grid[:HEAD_LINES].to_rows()
        if not any(map(any, rows)):
            raise options.build_empty_file_error(file_name)
        top_index = (
            next(index for index, row in enumerate(rows) if any(row))
            if options.has_explicit_start
            else find_top_row(rows, grid)
        )
        rows_below = [row for row in rows[top_index + 1 :] if any(row)]
        value_column_mask = detect_value_columns(rows_below, grid.cells.width)
        self.has_header = options.header or (
            options.header is None
            and is_header(rows[top_index], rows_below, value_column_mask, options.expected_columns)
        )
        self.first_data_row, self.top_line = top_index + self.has_header, int(grid.line_numbers[top_index])
        self.skipped_lines += [
            int(line_number) for line_number, row in zip(grid.line_numbers, rows[:top_index], strict=False) if any(row)
        ]
        if (
            self.has_header
            and len(rows_below) > 2
            and any(rows[self.first_data_row])
            and is_units_row(rows[self.first_data_row], value_column_mask)
        ):
            self.skipped_lines.append(int(grid.line_numbers[self.first_data_row]))
            self.first_data_row += 1

        self.typical_cell_count = int(
            min(grid.cell_counts[top_index], np.median(grid.cell_counts[top_index : len(rows)]))
        )
        self.column_count = self._infer_column_count(rows[top_index][: grid.cell_counts[top_index]], rows_below)
        self.min_cell_count = 0  # The minimum valid row length, updated with each chunk.
        self.first_column_index = min(index for row in rows[top_index:] for index, cell in enumerate(row) if cell)
        self.value_column_mask = value_column_mask[: self.column_count]
        self.normalized_header = (
            [normalize_text(cell) for cell in rows[top_index][: self.column_count]] if self.has_header else None
        )
        if self.has_header:
            self.original_names = [cell or "" for cell in grid.cells.row(top_index)[: self.column_count]]
            self.names = self._build_column_names(rows[top_index][: self.column_count])
        else:
            self.names = self.original_names = [str(index) for index in range(self.column_count)]
            if options.header is None:
                advice = AdvicePart(
                    f" If line {self.top_line} holds their names, give ", format_option("header", True), "."
                )
                problem = f" starts with data, so its columns are named 0 to {self.column_count - 1}."
                self.notes.append(Message(FileNamePart(file_name), problem, advice))
        self.first_column_labels = [row[self.first_column_index] for row in rows_below if sum(map(bool, row)) > 1]
        # A notice must be much longer than these labels, and is recognized only if single-cell rows are rare.
        max_label_words = max((len(label.split()) for label in self.first_column_labels), default=0)
        self.min_notice_words = (
            max(_MIN_NOTICE_WORDS, 1.5 * max_label_words)
            if len(rows_below) - len(self.first_column_labels) <= 3
            else np.inf
        )
        self.row_count = 0  # Data rows in the chunks so far.
        self.total_detector = TotalRowDetector(self.value_column_mask, parse_options)
        if not options.has_explicit_start:
            self._check_title_line(grid[: top_index + 1], rows_below)
            self._check_second_header(rows[self.first_data_row :], grid.line_numbers[self.first_data_row :])
        if self.has_header and options.cells is None:
            self._check_adjacent_table(rows[top_index][: self.column_count], rows_below)

    def extract_data_rows(self, grid: CellGrid, is_last_chunk: bool) -> CellGrid:
        """Return the data rows of a chunk, without blank rows, repeated headers, titles, footers and totals.

        Chunks must be passed in order, the first starting at `first_data_row`. Skipped lines are recorded. Raise
        `NearkinError` for a row of the wrong length, an ambiguous total or a second table.
        """
        if self.column_count == self.first_column_index + 1:
            return self._validate_row_lengths(self._extract_single_column_rows(grid, is_last_chunk), is_last_chunk)
        grid = self._drop_non_data_rows(grid)
        if self.options.cells is None:
            if is_last_chunk and (footer_row_count := count_footer_rows(grid, self.value_column_mask)):
                self.skipped_lines += grid.line_numbers[-footer_row_count:].tolist()
                grid = grid[:-footer_row_count]
            self._check_stacked_table(grid)
        total_indices, ambiguous_index = self.total_detector.find_totals(grid, is_last_chunk)
        if ambiguous_index is not None and self.options.cells is None:
            advice = Message("give ", self._format_cells_option(grid.line_numbers[ambiguous_index - 1]))
            # A cell range would also drop the rows below it.
            if not is_last_chunk or ambiguous_index < len(grid) - TAIL_ROWS:
                advice = Message("delete the line")
            problem = Message("this may be a total, or a row like the others. To leave it out, ", advice)
            full_range_option = self._format_cells_option(grid.line_numbers[-1] if is_last_chunk else None)
            raise build_line_error(
                self.file_name, grid.line_numbers[ambiguous_index], problem, "; to keep it, ", full_range_option, "."
            )
        self.skipped_lines += grid.line_numbers[total_indices].tolist()
        return self._validate_row_lengths(grid.drop_rows(total_indices), is_last_chunk)

    def build_table(
        self, values: pl.DataFrame, line_numbers: np.ndarray, display_frame: pl.DataFrame | None = None
    ) -> FileTable:
        """Return a `FileTable` of the data rows `values`, with this layout's header information and notes."""
        dialect = {
            "header_line": self.top_line if self.has_header else None,
            "skipped_lines": sorted(self.skipped_lines),
        }
        table = FileTable.from_frame(
            values,
            file_name=self.file_name,
            parse_options=self.options.to_parse_options(),
            line_numbers=line_numbers,
            display_frame=display_frame,
        )
        return replace(
            table,
            has_column_names=self.has_header,
            notes=self.notes,
            original_names=self.original_names,
            dialect=dialect,
        )

    def _infer_column_count(self, top_row: TextRow, rows_below: list[TextRow]) -> int:
        """Return the table's column count.

        It extends to the last column that is filled in `top_row` or in most of `rows_below`. Without a header, or with
        `cells`, any filled cell counts. It never exceeds the length of `top_row`.
        """
        mostly_filled = [
            2 * sum(bool(row[index]) for row in rows_below) > len(rows_below) for index in range(len(top_row))
        ]
        column_count = get_trimmed_length(
            [cell or is_mostly_filled for cell, is_mostly_filled in zip(top_row, mostly_filled, strict=True)]
        )
        if self.has_header and self.options.cells is None:
            return column_count
        return max([column_count, *(min(get_trimmed_length(row), len(top_row)) for row in rows_below)])

    def _build_column_names(self, header: TextRow) -> list[str]:
        """Return unique names from `header`, using `unnamed_N` for blank cells. Add a note if any needed a suffix."""
        raw_names = [" ".join(cell.split()) or f"unnamed_{index + 1}" for index, cell in enumerate(header)]
        names = deduplicate_names(raw_names)
        if renamed := [name for name, raw_name in zip(names, raw_names, strict=True) if name != raw_name]:
            text = f"{len(renamed)} repeated column name(s) got a suffix, as in {renamed[0]!r}."
            self.notes.append(Message(text, column=renamed[0]))
        return names

    def _is_repeated_header(self, row: TextRow) -> bool:
        """Return whether `row` equals the header after text normalization."""
        return list(map(normalize_text, row[: self.column_count])) == self.normalized_header

    def _extract_single_column_rows(self, grid: CellGrid, is_last_chunk: bool) -> CellGrid:
        """Return the rows of a single-column table, without repeated headers and trailing empty lines.

        Any other empty line is a row with a missing value.
        """
        if (
            self.normalized_header
            and (
                equals_header := grid.cells[:, self.first_column_index] == self.original_names[self.first_column_index]
            ).any()
        ):
            header_mask = equals_header.fill_null(False).to_numpy()
            self.skipped_lines += grid.line_numbers[header_mask].tolist()
            grid = grid.filter_rows(~header_mask)
        return grid[: get_trimmed_length(grid.cell_counts)] if is_last_chunk else grid  # type: ignore[arg-type]

    def _drop_non_data_rows(self, grid: CellGrid) -> CellGrid:
        """Return `grid` without blank rows, repeated headers and single-cell text rows, such as a title or source.

        The lines of the last two kinds are added to `skipped_lines`.
        """
        # In all such rows the second column is blank or equals its header, so most chunks need only that column
        # scanned.
        first_column = pl.nth(self.first_column_index)
        second_column = pl.nth(self.first_column_index + 1)
        table_cells = grid.cells[:, : self.column_count]
        matches_header = (
            second_column.eq_missing(self.original_names[self.first_column_index + 1])
            if self.normalized_header
            else pl.lit(False)
        )
        starts_blank = (second_column < "!").fill_null(True)  # Whitespace sorts before "!".
        candidates = (
            table_cells.select((starts_blank | matches_header).arg_true()).to_series().to_numpy().astype(np.intp)
        )
        if not len(candidates):
            return grid
        last_cells = pl.nth(self.column_count - 1).gather(candidates)
        candidate_matches_header = second_column.gather(candidates).eq_missing(
            self.original_names[self.first_column_index + 1]
        ) & bool(self.normalized_header)
        candidates = candidates[
            table_cells.select(is_blank(last_cells) | candidate_matches_header).to_series().to_numpy()
        ]
        rest_is_blank = pl.all_horizontal(is_blank(pl.exclude(str(self.first_column_index))))
        flags = table_cells[candidates].select(
            is_blank=rest_is_blank & is_blank(first_column),
            is_single_cell=rest_is_blank
            & ~first_column.str.strip_chars().str.contains(f"^{VALUE_PATTERN}$").fill_null(True),
            matches_header=matches_header & pl.repeat(True, pl.len()),
        )
        blank_rows, single_cell_rows, header_candidates = (candidates[column.to_numpy()] for column in flags)
        repeated_headers = [
            row_index
            for row_index, row in zip(header_candidates.tolist(), grid.take(header_candidates).to_rows(), strict=True)
            if self._is_repeated_header(row)
        ]
        if self.options.cells is not None:
            single_cell_rows = single_cell_rows[:0]
        elif not self.value_column_mask[self.first_column_index]:
            # In a label column, a single cell is data unless its context suggests a title.
            texts = table_cells[single_cell_rows, self.first_column_index].to_list()
            follows_blank_line = np.isin(single_cell_rows - 1, blank_rows) | grid.mark_rows_after_blank_line(
                single_cell_rows
            )
            is_notice = np.array([len(text.split()) for text in texts]) >= self.min_notice_words
            is_title = (grid.cell_counts[single_cell_rows] == 1) & ~np.isin(texts, self.first_column_labels)
            single_cell_rows = single_cell_rows[
                follows_blank_line | np.isin(single_cell_rows + 1, repeated_headers) | is_notice | is_title
            ]
        title_rows = [
            row_index
            for row_index, row in zip(single_cell_rows.tolist(), grid.take(single_cell_rows).to_rows(), strict=True)
            if is_word(row[self.first_column_index])
        ]
        self.skipped_lines += grid.line_numbers[[*repeated_headers, *title_rows]].tolist()
        return grid.drop_rows([*blank_rows.tolist(), *repeated_headers, *title_rows])

    def _validate_row_lengths(self, grid: CellGrid, is_last_chunk: bool) -> CellGrid:
        """Return `grid` cut to `column_count` columns. Raise `NearkinError` if a row has too many or too few cells.

        The cells of such a row are probably in the wrong columns. This also updates `row_count` and `min_cell_count`,
        records remarks beside the table, and adds the notes about skipped lines after the last chunk.
        """
        if not self.min_cell_count and len(grid):
            self.min_cell_count = 1 if grid.cell_counts[0] >= self.column_count else self.column_count
        # Excel omits the delimiters of empty trailing columns in some rows, but never in the first.
        is_filled = [series.null_count() < len(series) for series in grid.cells[:, : self.column_count]]
        self.min_cell_count = max(self.min_cell_count, get_trimmed_length(is_filled))
        has_wrong_length = grid.cell_counts < (self.min_cell_count if self.column_count > 1 else 0)
        if grid.cells.width > self.column_count:
            has_extra_cells = (
                ~grid.cells[:, self.column_count :].select(pl.all_horizontal(is_blank(pl.all()))).to_series().to_numpy()
            )
            has_wrong_length |= has_extra_cells & (grid.cell_counts > self.typical_cell_count)
            self._record_remarks(grid.filter_rows(has_extra_cells & ~has_wrong_length))
        if has_wrong_length.any():
            row_index = int(has_wrong_length.argmax())
            raise build_line_error(
                self.file_name,
                grid.line_numbers[row_index],
                Message(
                    format_row_length_error(grid.cell_counts[row_index], self.column_count),
                    row=self.row_count + row_index,
                ),
            )
        self.row_count += len(grid)
        if is_last_chunk:
            for description, line_numbers in (
                ("titles, notes or totals", self.skipped_lines),
                ("remarks beside the table", self.remark_lines),
            ):
                if line_numbers:
                    line_list = ", ".join(map(str, sorted(line_numbers)[:8])) + (
                        ", ..." if len(line_numbers) > 8 else ""
                    )
                    self.notes.append(
                        Message(f"Skipped as {description}: line{'s' * (len(line_numbers) > 1)} {line_list}.")
                    )
        return CellGrid(grid.cells[:, : self.column_count], grid.line_numbers, grid.cell_counts)

    def _record_remarks(self, grid: CellGrid) -> None:
        """Add the lines of `grid`, whose rows have cells to the right of the table, to `remark_lines`.

        Raise if the cell adjacent to the table is filled but not a word: it may have been shifted out of the table.
        """
        for line_number, (cell,) in zip(
            grid.line_numbers.tolist(),
            grid.slice_columns(slice(self.column_count, self.column_count + 1)).to_rows(),
            strict=True,
        ):
            if cell and not is_word(cell):
                advice = Message(
                    "Correct the row, name the column, or leave it out with ", self._format_cells_option(), "."
                )
                raise build_line_error(
                    self.file_name, line_number, f"{cell!r} stands in a column without a name. ", advice
                )
            self.remark_lines.append(line_number)

    def _check_title_line(self, grid: CellGrid, rows_below: list[TextRow]) -> None:
        """Raise if the skipped line directly above the table may be a header with a different number of cells.

        `grid` ends with the table's top row. The check applies only if that row looks like data.
        """
        *rows_above, top_row = grid.to_rows()
        if not rows_above or grid.line_numbers[-2] + 1 < grid.line_numbers[-1] or self.options.header is not None:
            return
        is_data = not self.has_header or (
            any(
                cell and cell == other_cell
                for row in rows_below
                if row != top_row
                for cell, other_cell in zip(top_row, row, strict=True)
            )
            and not any(self.value_column_mask)
        )
        if is_data and any(rows_above[-1]) and not rows_above[-1][0].startswith(("#", "%", "sep=")):
            problem = (
                f"the row has {format_count(self.column_count, 'cell')} "
                f"where line {grid.line_numbers[-2]} has {get_trimmed_length(rows_above[-1])}."
            )
            title_advice = Message(" If that line is a title, give ", format_option("skip", self.top_line - 1), ".")
            header_advice = Message(" If it is the header, correct it or give ", format_option("delimiter"), ".")
            raise build_line_error(self.file_name, self.top_line, problem, AdvicePart(title_advice, header_advice))

    def _check_second_header(self, rows: list[TextRow], line_numbers: np.ndarray) -> None:
        """Raise if one of the first data `rows` also looks like a header, which makes the table's start ambiguous."""
        parse_options = self.options.to_parse_options()
        missing_tokens = set(
            map(normalize_text, [*parse_options.missing, *(value for _, value in parse_options.missing_by_column)])
        )
        for row_index, row in enumerate(rows[:_MAX_PREAMBLE_ROWS]):
            value_column_cells = [
                (column_index, row[column_index])
                for column_index, is_value_column in enumerate(self.value_column_mask)
                if is_value_column
            ]
            if (
                not is_possible_header(row, self.value_column_mask)
                or self._is_repeated_header(row)
                or not all(row[: self.column_count])
            ):
                continue
            other_rows = [*rows[:row_index], *rows[row_index + 1 :]]
            is_new = all(
                other_row[column_index] != cell for other_row in other_rows for column_index, cell in value_column_cells
            )
            cells_above = [
                other_row[column_index] for other_row in rows[:row_index] for column_index, _ in value_column_cells
            ]
            names_value_columns = len(value_column_cells) > 1 or (bool(cells_above) and any(map(is_word, cells_above)))
            if (
                is_new
                and names_value_columns
                and len(other_rows) > 2 * row_index
                and missing_tokens.isdisjoint(map(normalize_text, row))
            ):
                problem = (
                    f"{self.file_name}: lines {self.top_line} and {line_numbers[row_index]} "
                    "could each start the table. "
                )
                later_advice = Message(
                    f"If the names are on line {line_numbers[row_index]}, give ",
                    format_option("skip", int(line_numbers[row_index]) - 1),
                )
                earlier_advice = Message(
                    "if that line is a row of the table, give ", format_option("skip", self.top_line - 1)
                )
                raise NearkinError(Message(problem, later_advice, "; ", earlier_advice, "."))

    def _check_adjacent_table(self, header: TextRow, rows_below: list[TextRow]) -> None:
        """Raise if there seem to be two tables side by side: the columns after an empty one end well above the rest."""
        for column_index in range(self.first_column_index + 1, self.column_count - 1):
            if not header[column_index] and not any(row[column_index] for row in rows_below):
                is_filled = [any(row[column_index : self.column_count]) for row in rows_below]
                if 1 < sum(is_filled) == get_trimmed_length(is_filled) < 0.8 * len(rows_below):
                    problem = f"{self.file_name} seems to hold two tables side by side. For the first, give "
                    first_range = self._format_cells_option(column_count=column_index)
                    full_range = self._format_cells_option()
                    raise NearkinError(Message(problem, first_range, ". If they are one, give ", full_range, "."))

    def _check_stacked_table(self, grid: CellGrid) -> None:
        """Raise if a row after a blank line looks like a header, and so starts a second table."""
        if len(grid) < 2 or grid.line_numbers[-1] - grid.line_numbers[0] < len(grid):
            return
        rows_after_gap = np.flatnonzero(np.diff(grid.line_numbers) > 1)[:_MAX_CHECKED_BREAKS] + 1
        rows_after_gap = rows_after_gap[grid.mark_rows_after_blank_line(rows_after_gap)]
        for row_index, row in zip(rows_after_gap, grid.take(rows_after_gap).to_rows(), strict=True):
            if is_possible_header(row, self.value_column_mask):
                problem = "another table seems to start here. For the first, give "
                raise build_line_error(
                    self.file_name,
                    grid.line_numbers[row_index],
                    problem,
                    self._format_cells_option(grid.line_numbers[row_index - 1]),
                    ".",
                )

    def _format_cells_option(self, last_line: int | None = None, column_count: int | None = None) -> str:
        """Return the `cells` option, for a message, that selects the table from `top_line` to `last_line`.

        The range is open-ended if `last_line` is None. `column_count` defaults to the table's.
        """
        left = format_column_letters(self.column_offset)
        right = format_column_letters(self.column_offset + (column_count or self.column_count) - 1)
        return format_option("cells", f"{left}{self.top_line}:{right}{last_line or ''}")
