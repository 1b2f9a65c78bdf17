"""Reader for CSV and other delimited text, which parses blocks of lines into grids of strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress, islice, zip_longest
from typing import Any

import numpy as np
import polars as pl

from nearkin._errors import AdvicePart, format_option
from nearkin._io import limits
from nearkin._io.decoding import build_line_error, count_byte, count_byte_pair
from nearkin._io.file_options import FileOptions
from nearkin._io.file_table import FileTable
from nearkin._io.formats.delimiters import collapse_whitespace, find_delimiter
from nearkin._io.layout.detection import FileLayout
from nearkin._io.layout.grid import HEAD_LINES, CellGrid, build_text_schema, format_row_length_error, is_word
from nearkin._io.layout.header import detect_value_columns

_MIN_BISECT_BYTES = 64 << 10
_MAX_CHECKED_CELLS = 1000  # Per column of a block: the number of multiline cells checked for stray quotes.
_QUOTES_ADVICE = AdvicePart(
    " If quotation marks are ordinary characters in this file, give ", format_option("quotes", False), "."
)


def read_delimited(
    blocks: Iterable[bytes], file_name: str, options: FileOptions, as_single_table: bool
) -> Iterator[FileTable]:
    """Yield the file's data rows as one table if `as_single_table`, otherwise as chunks of bounded size.

    `blocks` are UTF-8 and consist of complete lines. The layout is detected from the first chunk, and all chunks share
    their notes, format evidence and format decisions.
    """
    cell_range = options.resolve_cell_range()
    parser = _DelimitedParser(
        file_name, options.resolve_delimiter(), options.quotes, first_line=cell_range.rows.start + 1
    )
    grids = (
        grid.slice_columns(cell_range.columns) for grid in parser.iter_grids(_slice_lines(blocks, cell_range.rows))
    )
    layout = None
    row_offset = 0
    format_evidence = dict[str, set[str]]()
    format_decisions = dict[tuple[str, str], object]()
    for grid, is_last_chunk in _merge_into_chunks(grids, as_single_table):
        if layout is None:
            layout = FileLayout(grid, file_name, options, options.to_parse_options())
            grid = grid[layout.first_data_row :]
        data_rows = layout.extract_data_rows(grid, is_last_chunk)
        values = data_rows.cells.rename(dict(zip(data_rows.cells.columns, layout.names, strict=True)))
        table = layout.build_table(values, data_rows.line_numbers)
        table.dialect |= {"format": "text", "delimiter": parser.delimiter}
        yield replace(
            table,
            row_offset=row_offset,
            delimiter=parser.delimiter,
            format_evidence=format_evidence,
            format_decisions=format_decisions,
        )
        row_offset += len(data_rows)
        for aspect in [aspect for aspect, evidence in format_evidence.items() if not evidence]:
            del format_evidence[aspect]  # Recompute empty evidence from the next chunk.
    if layout is None:
        raise options.build_empty_file_error(file_name)


def _slice_lines(blocks: Iterable[bytes], span: slice) -> Iterator[bytes]:
    """Yield the parts of `blocks` within `span`, a range of 0-based line indices in the whole file."""
    line_offset = 0
    for block in blocks:
        if line_offset >= span.start and span.stop is None:
            yield block
            continue
        lines = io.BytesIO(block).readlines()
        yield from filter(
            None, [b"".join(lines[max(0, span.start - line_offset) : span.stop and span.stop - line_offset])]
        )
        line_offset += len(lines)
        if span.stop is not None and line_offset >= span.stop:
            return


def _merge_into_chunks(grids: Iterable[CellGrid], as_single_table: bool) -> Iterator[tuple[CellGrid, bool]]:
    """Concatenate consecutive grids and yield `(chunk, is_last_chunk)`; one chunk if `as_single_table`.

    Small grids are merged with adjacent ones, so that header and footer detection each see enough rows.
    """
    pending_grids: list[CellGrid] = []
    for grid in grids:
        if not as_single_table and sum(map(len, pending_grids)) > HEAD_LINES and len(grid) > HEAD_LINES // 4:
            yield CellGrid.concatenate(pending_grids), False
            pending_grids = []
        pending_grids.append(grid)
    if pending_grids:
        yield CellGrid.concatenate(pending_grids), True


class _DelimitedParser:
    """A stateful parser from blocks of lines to `CellGrid`s.

    It infers the column count, and the delimiter if that is None, from the first lines. `quotes=False` disables
    quoting, True enables it, and None enables it with a check for stray quotes. `first_line` is 1-based.
    """

    def __init__(self, file_name: str, delimiter: str | None, quotes: bool | None, first_line: int) -> None:
        self.file_name, self.delimiter, self.quotes = file_name, delimiter, quotes
        self.has_quotes = quotes is not False
        self.next_line_number = first_line  # 1-based number of the first unparsed line.
        self.column_count = 0  # The maximum cell count among the first rows; 0 until they are parsed.
        self.typical_cell_count = 0  # The most frequent cell count among those rows.
        self.has_line_breaks = False  # Whether a quoted cell has contained a line break.
        self.has_formulas = False

    def iter_grids(self, blocks: Iterable[bytes]) -> Iterator[CellGrid]:
        """Yield the non-empty grids parsed from `blocks`, with cells such as `="01067"` unwrapped to their text."""
        first_grid = None
        for grid in filter(len, self._parse_blocks(blocks)):
            first_grid = first_grid or grid
            if self.has_line_breaks and self.quotes is None:
                self._check_stray_quotes(grid, first_grid)
            if self.has_formulas:  # Exports write ="01067" so that spreadsheets keep the value as text.
                grid = replace(
                    grid, cells=grid.cells.select(pl.all().str.replace('^="([^"]*)"$', "$1").replace("", None))
                )
            yield grid

    def _check_stray_quotes(self, grid: CellGrid, first_grid: CellGrid) -> None:
        """Raise `NearkinError` if a multiline cell of `grid` looks like several complete rows.

        Two stray quotation marks turn the rows between them into one valid cell. `first_grid` is used to detect which
        columns hold numbers or dates.
        """
        delimiter, cell_count = str(self.delimiter), self.typical_cell_count
        line_break_counts = pl.all().str.count_matches("\n+")
        delimiter_counts = pl.all().str.count_matches(delimiter, literal=True)
        is_candidate = grid.cells.select(
            pl.when(line_break_counts > 0).then(delimiter_counts == line_break_counts * (cell_count - 1)).name.keep()
        )
        # With one column, any line looks like a row, so multiline cells must also be rare and all be candidates.
        if cell_count == 1 and not (is_candidate[:, 0].all() and is_candidate[:, 0].count() <= max(1, len(grid) / 4)):
            return
        for column_index in np.flatnonzero(is_candidate.select(pl.all().any()).row(0)).tolist():
            value_column_mask = detect_value_columns(first_grid.to_rows(), self.column_count)
            for row_index in is_candidate[:, column_index].arg_true().head(_MAX_CHECKED_CELLS):
                text = (
                    delimiter * column_index
                    + grid.cells[row_index, column_index]
                    + delimiter * (cell_count - 1 - column_index)
                )
                rows = [line.split(delimiter) for line in re.split("\n+", text)]
                values = [cell.strip() for cells in rows for cell in compress(cells, value_column_mask) if cell]
                is_row_like = all(len(cells) == cell_count for cells in rows) and (
                    cell_count > 1 or (grid.cell_counts[row_index] == 1 and text.strip())
                )
                if is_row_like and 3 * sum(map(is_word, values)) <= len(values):
                    problem = f"a quotation mark joins {len(rows)} lines that each look like a whole row."
                    advice = AdvicePart(
                        _QUOTES_ADVICE, " If this is one cell, give ", format_option("quotes", True), "."
                    )
                    raise build_line_error(self.file_name, grid.line_numbers[row_index], problem, advice)

    def _parse_blocks(self, blocks: Iterable[bytes]) -> Iterator[CellGrid]:
        """Yield grids for `blocks`, carrying a row that is incomplete at the end of one block into the next."""
        remainder = b""  # The lines of a row whose quoted cell continues in the next block.
        for block in blocks:
            self.delimiter = self.delimiter or find_delimiter(_get_head_lines(block).decode(), self.has_quotes)
            self.has_formulas |= b'"' in block and b"=" in block and b'="' in block  # Single-byte searches are faster.
            data = remainder + (collapse_whitespace(block) if self.delimiter == " " else block)
            if not self.column_count:
                head = _get_head_lines(data)
                grid, remainder = self._parse_with_csv_module(head.decode())
                yield grid
                data = remainder + data[len(head) :]
            remainder = yield from self._parse_block(data)
        if remainder:
            raise build_line_error(
                self.file_name, self.next_line_number, "a quotation mark is opened and never closed.", _QUOTES_ADVICE
            )

    def _parse_block(self, data: bytes) -> Generator[CellGrid, None, bytes]:
        """Yield grids for `data`, and return the bytes of a trailing incomplete row.

        If Polars cannot parse `data`, it is bisected, so that the slow `csv` module parses only the part that needs it.
        """
        parsed = self._parse_with_polars(data)
        middle = data.rfind(b"\n", 0, len(data) // 2) + 1
        if parsed is None and middle > _MIN_BISECT_BYTES:
            remainder = yield from self._parse_block(data[:middle])
            if len(remainder) < middle:
                return (yield from self._parse_block(remainder + data[middle:]))
        grid, remainder = parsed or self._parse_with_csv_module(data.decode())
        yield grid
        return remainder

    def _parse_with_polars(self, data: bytes) -> tuple[CellGrid, bytes] | None:
        """Parse `data` with Polars, and return the grid and the bytes of a trailing incomplete row.

        Return None unless every row has `typical_cell_count` cells and is well formed, because Polars would hide the
        irregularity. On success, advance `next_line_number`.
        """
        assert self.delimiter is not None
        delimiter = self.delimiter.encode()
        cell_count = self.typical_cell_count
        is_quoted = self.has_quotes and b'"' in data
        if self.has_line_breaks:
            row_ends, data, remainder = _split_complete_rows(data, delimiter)
        else:
            row_ends, remainder = np.arange(1, count_byte(data, b"\n") + 1), b""
        row_count, stride = len(row_ends), limits.MAX_CELL_CHARACTERS // 2
        has_long_line = any(data.find(b"\n", start, start + stride) < 0 for start in range(0, len(data), stride))
        has_space_before_quote = (
            is_quoted and b" " in data and count_byte_pair(data, b' "') and delimiter + b' "' in data
        )
        if not 0 < row_count * self.column_count <= len(data) or has_space_before_quote:
            return None
        try:
            schema, null_value = build_text_schema(cell_count), "" if is_quoted else None
            cells = pl.read_csv(
                data,
                has_header=False,
                separator=self.delimiter,
                schema=schema,
                null_values=null_value,
                quote_char='"' if is_quoted else None,
            )
        except pl.exceptions.PolarsError:
            return None
        if cells.height != row_count or (has_long_line and _has_long_cell(cells)):
            return None
        cell_counts = np.full(row_count, cell_count, np.int32)
        if cell_count == 1 and cells[:, 0].has_nulls():
            line_feeds = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            cell_counts[np.diff(line_feeds, prepend=-1)[row_ends - 1] == 1] = 0
        elif cells[:, -1].has_nulls():  # Distinguish an empty last cell from a short row that Polars padded.
            quoted_delimiter_counts = (
                cells.select(pl.all().str.count_matches(self.delimiter, literal=True).sum()) if is_quoted else None
            )
            if count_byte(data, delimiter) - (
                0 if quoted_delimiter_counts is None else sum(quoted_delimiter_counts.row(0))
            ) != row_count * (cell_count - 1):
                return None
        if cell_count < self.column_count:
            cells = cells.with_columns(
                pl.lit(None, pl.String).alias(str(index)) for index in range(cell_count, self.column_count)
            )
        line_numbers = self.next_line_number + np.concatenate([[0], row_ends[:-1]])
        self.next_line_number += int(row_ends[-1])
        return CellGrid(cells, line_numbers, cell_counts), remainder

    def _parse_with_csv_module(self, text: str) -> tuple[CellGrid, bytes]:
        """Parse `text` with the `csv` module, and return the grid and the bytes of a trailing incomplete row.

        This slow path accepts irregular rows. It advances `next_line_number`, and sets `has_line_breaks` on finding a
        multiline cell.
        """
        assert self.delimiter is not None
        has_space_before_quote = f'{self.delimiter} "' in text
        lines = io.StringIO(text).readlines()
        quoting: Any = csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE
        reader = csv.reader(
            [*lines, "\n"], delimiter=self.delimiter, skipinitialspace=has_space_before_quote, quoting=quoting
        )
        rows, line_numbers, consumed_line_count = [], [], 0
        try:
            for row in reader:
                if reader.line_num > len(lines):
                    break
                # Reparse a multiline row strictly, to detect a stray quote.
                if reader.line_num > consumed_line_count + 1:
                    self.has_line_breaks = True
                    row_lines = lines[consumed_line_count : reader.line_num]
                    next(
                        csv.reader(
                            row_lines, delimiter=self.delimiter, skipinitialspace=has_space_before_quote, strict=True
                        )
                    )
                rows.append([] if lines[consumed_line_count].isspace() and len(row) == 1 else row)
                line_numbers.append(self.next_line_number + consumed_line_count)
                consumed_line_count = reader.line_num
        except csv.Error as error:
            problem = f"a cell is past the limit of {limits.MAX_CELL_CHARACTERS:,} characters, or "
            problem = (problem if "limit" in str(error) else "") + "a quotation mark is not closed."
            raise build_line_error(
                self.file_name, self.next_line_number + consumed_line_count, problem, _QUOTES_ADVICE
            ) from error
        self.next_line_number += consumed_line_count
        return self._build_grid(rows, line_numbers, len(text)), "".join(lines[consumed_line_count:]).encode()

    def _build_grid(self, rows: list[list[str]], line_numbers: list[int], character_count: int) -> CellGrid:
        """Return `rows` as a grid, padded with nulls to `column_count`. Raise if a row has extra non-blank cells.

        The first non-empty rows set `column_count` and `typical_cell_count`. `character_count` is the length of the
        parsed text, and bounds the amount of padding.
        """
        if any(rows) and not self.column_count:
            length_frequencies = Counter(len(row) for row in rows if row)
            self.column_count = max(length_frequencies)
            self.typical_cell_count = length_frequencies.most_common(1)[0][0]
            if self.column_count > limits.MAX_COLUMNS:
                problem = f"{self.column_count:,} columns are past the limit of {limits.MAX_COLUMNS:,}."
                raise build_line_error(
                    self.file_name, line_numbers[list(map(len, rows)).index(self.column_count)], problem
                )
        if self.typical_cell_count != 1:  # An empty line is a row only in a single-column table.
            rows, line_numbers = list(filter(None, rows)), list(compress(line_numbers, rows))
        cell_counts = np.array([len(row) for row in rows], dtype=np.int32)
        invalid_indices = [
            index
            for index in np.flatnonzero(cell_counts > self.column_count)
            if "".join(rows[index][self.column_count :]).strip(" \t,;")
        ]
        if not invalid_indices and len(rows) * self.column_count > max(
            10 * character_count, HEAD_LINES * limits.MAX_COLUMNS
        ):
            invalid_indices = [cell_counts.argmin()]  # Padding so many short rows would use disproportionate memory.
        if invalid_indices:
            raise build_line_error(
                self.file_name,
                line_numbers[invalid_indices[0]],
                format_row_length_error(cell_counts[invalid_indices[0]], self.typical_cell_count),
            )
        schema = build_text_schema(self.column_count)
        columns = chain(
            zip_longest(*(row[: self.column_count] for row in rows)), [[None] * len(rows)] * self.column_count
        )
        cells = pl.DataFrame([pl.Series(name, list(next(columns)), pl.String) for name in schema])
        return CellGrid(cells.select(pl.all().replace("", None)), np.array(line_numbers, dtype=np.int64), cell_counts)


def _has_long_cell(cells: pl.DataFrame) -> bool:
    """Return whether any cell has more bytes than `MAX_CELL_CHARACTERS`. A long line may just have many cells."""
    return bool((pl.concat(cells.get_columns()).str.len_bytes() > limits.MAX_CELL_CHARACTERS).any())


def _split_complete_rows(data: bytes, delimiter: bytes) -> tuple[np.ndarray, bytes, bytes]:
    """Split `data` after its last line feed outside quotes, and return `(row_ends, complete_rows, remainder)`.

    `row_ends[i]` is the number of lines up to the end of row `i`. No rows are returned if a quotation mark is not at a
    cell boundary, or if a row has more bytes than `MAX_CELL_CHARACTERS`.
    """
    byte_values = np.frombuffer(data, np.uint8)
    quote_offsets, line_feed_offsets = np.flatnonzero(byte_values == ord('"')), np.flatnonzero(byte_values == ord("\n"))
    # Index -1 is also a line feed.
    adjacent_bytes = byte_values[np.concatenate([quote_offsets[::2] - 1, quote_offsets[1::2] + 1])]
    end_line_indices = np.flatnonzero(np.searchsorted(quote_offsets, line_feed_offsets) % 2 == 0)
    is_well_formed = np.isin(adjacent_bytes, list(delimiter + b'"\n')).all() and len(end_line_indices)
    if (
        not is_well_formed
        or np.diff(line_feed_offsets[end_line_indices], prepend=0, append=len(data)).max() > limits.MAX_CELL_CHARACTERS
    ):
        return end_line_indices[:0], b"", data
    return (
        end_line_indices + 1,
        data[: line_feed_offsets[end_line_indices[-1]] + 1],
        data[line_feed_offsets[end_line_indices[-1]] + 1 :],
    )


def _get_head_lines(block: bytes) -> bytes:
    """Return the first `HEAD_LINES` lines of `block`."""
    return b"".join(islice(io.BytesIO(block), HEAD_LINES))
