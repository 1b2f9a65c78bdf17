"""Detection of rows that summarize other rows: subtotals, totals and means.

A row is skipped if it is labeled as a total or is exactly a sum. A row that may be either a total or data is reported
as ambiguous. docs/tables.md lists the rules.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import polars as pl

from nearkin._errors import NearkinError
from nearkin._io.file_table import FileTable
from nearkin._io.layout.grid import CellGrid, get_trimmed_length, is_word
from nearkin._table.parsing.numbers import NumberParser
from nearkin._table.table import ParseOptions, normalize_text

_TOTAL_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt):?")
_TOTAL_WORD = re.compile(
    r"\b((sub)?tota(l[eist]?|al|ux)|sum|summ?a|somme|\w*summe|\w*gesamt\w*|итого|всего)\b|[合小总總][計计]"
)
_SUBTOTAL_WORD = re.compile(r"\b(sub[ -]?totals?|sous-total|zwischensumme)\b|小[計计]")
# Matches a superset of `_TOTAL_WORD`, and is faster.
_TOTAL_WORD_PREFILTER = "(?i)tota|sum|somme|gesamt|итого|всего|[計计]"
_MEAN_LABEL = re.compile(r"(average|avg|mean)[.:]?")
_STATISTIC_LABEL = re.compile(rf"{_MEAN_LABEL.pattern}|(median|min(imum)?|max(imum)?|count|std|stdev|sd)[.:]?")
_DATE_OR_TIME = r"[0-9][-/:][0-9]|[0-9]\.[0-9]{1,2}\.[0-9]"

_RELATIVE_TOLERANCE = 0.002  # Allows for a total of rounded values.
# Thresholds on matching significant digits: a match of 3 digits is not chance, but a sum below 20 (1.3 digits) often
# is.
_CERTAIN_DIGITS, _AMBIGUOUS_DIGITS = 3.0, 1.3
# Row counts: the final rows, which are always classified; the rows whose labels a candidate is compared with; and the
# rows sampled from each end of a long table.
TAIL_ROWS, _CONTEXT_ROWS, _SAMPLE_ROWS = 8, 50, 500
_MAX_COLUMNS = 32  # Value columns that are summed: half from each end of the table.
_LABEL_COLUMNS = 3  # Leading columns that are searched for a subtotal label.
_MAX_FALSE_LABELS = 20  # The label search in a chunk stops after this many data rows with a total word.
_MAX_GROUPS = 200  # The maximum number of groups that a total can span, unless it spans all of them.


class _RowType(Enum):
    """The classification of a row. An AMBIGUOUS row may be either data or a total."""

    DATA = auto()
    AMBIGUOUS = auto()
    TOTAL = auto()


@dataclass(frozen=True)
class _RowContrast:
    """The textual differences between a candidate total row and the rows that it may sum."""

    label: str  # Its first text cell that is new to its column, or "".
    has_total_label: bool  # A label has a total word, or extends the group's name.
    is_subtotal: bool  # A label says "subtotal", or has both a total word and the group's name.
    is_distinctive: bool  # It lacks a cell that they all have, breaks a column's pattern, or follows a blank line.
    has_interior_blank: bool  # It lacks such a cell to the left of a filled one.


class TotalRowDetector:
    """A detector of total rows, which keeps running column sums of the data rows across a file's chunks.

    `value_column_mask` marks the columns of numbers or dates. A group is a run of data rows between totals.
    """

    def __init__(self, value_column_mask: list[bool], parse_options: ParseOptions) -> None:
        self.value_column_mask = value_column_mask
        self.parse_options = ParseOptions(decimal=parse_options.decimal, invalid="missing")
        value_column_indices = [index for index, is_value_column in enumerate(value_column_mask) if is_value_column]
        self.column_indices = sorted(
            {*value_column_indices[: _MAX_COLUMNS // 2], *value_column_indices[-_MAX_COLUMNS // 2 :]}
        )
        self.running_sums, self.running_counts = np.zeros((2, len(self.column_indices)))
        self.group_start_sums = [self.running_sums]  # The running sums at the table's start and after each total.
        self.last_label: str | None = None  # The label of the most recent total.
        self.previous_tail: CellGrid | None = None  # The previous chunk's last rows, after its last total.

    def find_totals(self, grid: CellGrid, is_last_chunk: bool) -> tuple[list[int], int | None]:
        """Return the indices in `grid` of the total rows, and the index of the first ambiguous row or None.

        Chunks must be passed in order, because this updates the running sums.
        """
        is_entire_table = self.previous_tail is None and is_last_chunk
        if is_entire_table and len(grid) > 4 * _SAMPLE_ROWS and not self._has_total_candidates(grid):
            return [], None
        offset = len(self.previous_tail or ())
        self._load_chunk(
            CellGrid.concatenate([self.previous_tail, grid]) if self.previous_tail else grid, offset, is_last_chunk
        )
        ambiguous_index, row_index, false_label_count = None, offset, 0
        while (row_index := self._skip_data_rows(row_index)) < len(self.grid):
            row_type = self._classify_row(row_index) if self.group_rows else _RowType.DATA
            if row_type is _RowType.TOTAL:
                self.total_row_indices.append(row_index)
                self.group_start_sums = [
                    self.group_start_sums[0],
                    *self.group_start_sums[1:][-_MAX_GROUPS:],
                    self.running_sums,
                ]
            else:
                self._add_rows(row_index, row_index + 1)
                false_label_count += int(self.has_total_word[row_index])
                if self.has_total_word[row_index] and false_label_count == _MAX_FALSE_LABELS:
                    self.has_total_word[:] = False
                ambiguous_index = (
                    row_index - offset
                    if row_type is _RowType.AMBIGUOUS and ambiguous_index is None
                    else ambiguous_index
                )
            row_index += 1
        self.previous_tail = self.grid[max([0, *self.total_row_indices]) + bool(self.total_row_indices) :][
            -_CONTEXT_ROWS:
        ]
        if is_entire_table and not self.total_row_indices and self._is_first_row_total():
            return [0], None
        return [row_index - offset for row_index in self.total_row_indices], ambiguous_index

    def _has_total_candidates(self, grid: CellGrid) -> bool:
        """Return whether the first or last `_SAMPLE_ROWS` rows suggest a total, by a match or by an outsized value.

        This check saves most long tables from having all their numbers parsed twice.
        """
        sample_detector = TotalRowDetector(self.value_column_mask, self.parse_options)
        total_indices, ambiguous_index = sample_detector.find_totals(
            CellGrid.concatenate([grid[:_SAMPLE_ROWS], grid[-_SAMPLE_ROWS:]]), is_last_chunk=True
        )
        magnitudes = np.abs(sample_detector.amounts)
        is_outsized = magnitudes[[0, *range(-TAIL_ROWS, 0)]] > 3 * magnitudes[1:-TAIL_ROWS].max(axis=0)
        return bool(total_indices or ambiguous_index or is_outsized.any())

    def _load_chunk(self, grid: CellGrid, offset: int, is_last_chunk: bool) -> None:
        """Parse the numbers of `grid` and reset the per-chunk state.

        The first `offset` rows are carried over from the previous chunk, and are already summed. `amounts` and
        `is_present` have shape `(n_rows, len(column_indices))`, and `amounts` is 0 where a cell is not a number.
        """
        amounts = np.full((len(grid), len(self.column_indices)), np.nan)
        table = FileTable.from_frame(grid.cells[:, self.column_indices], parse_options=self.parse_options)
        for index, name in enumerate(table.names):
            raw_column = table.get_column(name)
            if not raw_column.values.drop_nulls().head(2).str.contains(_DATE_OR_TIME).all():
                with suppress(NearkinError):  # If the column is used, parsing it later reports the error.
                    amounts[:, index] = NumberParser(raw_column).parse_values()[0]
        self.is_present = np.abs(amounts) < 1e100
        self.grid, self.amounts = grid, np.where(self.is_present, amounts, 0)
        label_columns = [
            pl.nth(index)
            for index, is_value_column in enumerate(self.value_column_mask[:_LABEL_COLUMNS])
            if not (index and is_value_column)
        ]
        matches = grid.cells.select(
            pl.any_horizontal(column.str.contains(_TOTAL_WORD_PREFILTER) for column in label_columns)
        )
        self.has_total_word = matches.to_series().fill_null(False).to_numpy() & self.is_present.any(axis=1)
        self.tail_start = len(grid) - TAIL_ROWS if is_last_chunk else len(grid)
        self.group_rows = range(offset)  # The most recent run of data rows.
        self.total_row_indices: list[int] = []

    def _skip_data_rows(self, row_index: int) -> int:
        """Add rows to the running sums from `row_index` on, and return the index of the first that may be a total.

        The scan stops at `tail_start`.
        """
        follows_total = self.total_row_indices[-1:] == [row_index - 1] and row_index < len(self.grid)
        if (
            follows_total
            and _is_close(self.amounts[row_index], self.running_sums - np.array(self.group_start_sums)).any()
        ):
            return row_index
        window_size = 64  # The window doubles, so that finding each of many totals does not scan all the rows.
        while row_index < self.tail_start:
            window = self.amounts[row_index : min(row_index + window_size, self.tail_start)]
            sums_above = self.running_sums - self.group_start_sums[-1] + np.cumsum(window, axis=0) - window
            is_sum = _is_close(window, sums_above) & ((np.abs(window) >= 10) | (window % 1 != 0))
            matches = np.flatnonzero(is_sum.any(axis=1) | self.has_total_word[row_index : row_index + len(window)])
            stop = row_index + int(matches[0] if len(matches) else len(window))
            self._add_rows(row_index, stop)
            if len(matches):
                return stop
            row_index, window_size = stop, min(2 * window_size, 1 << 16)
        return row_index

    def _add_rows(self, start: int, stop: int) -> None:
        """Add the data rows `start:stop` to the running sums and counts, and extend or restart `group_rows`."""
        if start < stop:
            self.running_sums = self.running_sums + self.amounts[start:stop].sum(axis=0)
            self.running_counts = self.running_counts + self.is_present[start:stop].sum(axis=0)
            self.group_rows = range(self.group_rows.start if self.group_rows.stop == start else start, stop)

    def _classify_row(self, row_index: int) -> _RowType:
        """Classify a row by comparing its values with the sums of the preceding groups, and by its labels.

        Sets `last_label` if the row is identified as a sum or a subtotal.
        """
        row_amounts, candidate_sums = self.amounts[row_index], self.running_sums - np.array(self.group_start_sums)
        sums = candidate_sums[_is_close(row_amounts, candidate_sums).sum(axis=1).argmax()]
        is_sum = _is_close(row_amounts, sums)
        is_mean = _is_close(row_amounts, self.running_sums / np.maximum(self.running_counts, 1))
        if not (
            is_sum.any()
            or self.has_total_word[row_index]
            or (row_index >= self.tail_start and self._is_possible_summary(row_index))
        ):
            return _RowType.DATA
        contrast = self._compare_rows(row_index, self.group_rows[-_CONTEXT_ROWS:])
        sum_count, mismatch_count = is_sum.sum(), ((row_amounts != 0) & ~is_sum & ~is_mean).sum()
        addends = self.amounts[self.group_rows.start : self.group_rows.stop]
        is_last = self.tail_start <= row_index == len(self.grid) - 1
        exact_digits, close_digits = _count_matching_digits(
            row_amounts, sums, addends[-_SAMPLE_ROWS:], allow_cancellation=row_index >= self.tail_start
        )
        # A complete row with an existing label is data even if it equals the sum. So is a doubling series: 1, 2, 4, 8.
        is_unlabeled = (
            all(self.value_column_mask)
            and self.is_present[row_index].all()
            and not _is_close(row_amounts, 2 * addends[-1]).any()
        )
        is_atypical = contrast.is_distinctive or (
            len(addends) > 2 and (contrast.label or (is_last and is_unlabeled and not mismatch_count))
        )
        has_total_label = contrast.has_total_label or (
            contrast.label == self.last_label and bool(contrast.label or contrast.is_distinctive)
        )
        is_exact = exact_digits >= (
            _AMBIGUOUS_DIGITS if contrast.is_distinctive and not mismatch_count else _CERTAIN_DIGITS
        )
        # Allow for a sum of rounded values.
        is_exact |= contrast.is_distinctive and not mismatch_count and close_digits >= _CERTAIN_DIGITS
        is_mostly_sums = sum_count > mismatch_count
        is_total = (is_mostly_sums or is_exact) if has_total_label else (is_mostly_sums and is_exact and is_atypical)
        if is_total or contrast.is_subtotal:
            self.last_label = contrast.label
            return _RowType.TOTAL
        is_summary = (
            (is_sum.any() or self._is_possible_summary(row_index))
            if row_index >= self.tail_start
            else _TOTAL_LABEL.fullmatch(normalize_text(contrast.label))
        )
        if is_summary and contrast.label and (row_type := self._classify_summary_row(row_index, contrast, is_mean)):
            return row_type
        is_ambiguous = (
            is_last and is_atypical and close_digits >= (_CERTAIN_DIGITS if mismatch_count else _AMBIGUOUS_DIGITS)
        )
        return _RowType.AMBIGUOUS if is_ambiguous else _RowType.DATA

    def _is_separated(self, row_index: int) -> bool:
        """Return whether the row directly follows a total row or a blank line."""
        return self.total_row_indices[-1:] == [row_index - 1] or self.grid.is_after_blank_line(row_index)

    def _is_possible_summary(self, row_index: int) -> bool:
        """Return whether the row follows a total or a blank line, or has a cell such as "Total" or "Mean"."""
        labels = map(normalize_text, self.grid[row_index : row_index + 1].to_rows()[0][:_MAX_COLUMNS])
        return self._is_separated(row_index) or any(
            _TOTAL_LABEL.fullmatch(label) or _MEAN_LABEL.fullmatch(label) for label in labels
        )

    def _classify_summary_row(self, row_index: int, contrast: _RowContrast, is_mean: np.ndarray) -> _RowType | None:
        """Classify a labeled row that is not a sum: a statistic, or a total of rates or of rows that are not shown.

        `is_mean` marks the columns where the row equals the running mean. Return None if there is no such evidence.
        """
        label, is_present = normalize_text(contrast.label), self.is_present[row_index]
        is_separated = self._is_separated(row_index)
        if _TOTAL_LABEL.fullmatch(label):
            same_label_count = self.grid.cells.select(
                pl.any_horizontal(pl.all().str.strip_chars() == contrast.label).sum()
            )
            group_maxima = np.abs(self.amounts[self.group_rows.start : self.group_rows.stop]).max(axis=0)
            is_largest = 2 * (np.abs(self.amounts[row_index]) > group_maxima)[is_present].sum() >= is_present.sum()
            is_category = same_label_count.item() > 1 + len(self.total_row_indices)
            if row_index < self.tail_start:  # Before the tail, "Total" may also be a name, so never skip the row.
                is_atypical = contrast.is_distinctive and is_largest and len(self.group_rows) > 2
                return _RowType.AMBIGUOUS if is_atypical or not is_category else None
            if is_category:
                return None
            return _RowType.TOTAL if contrast.is_distinctive or is_separated or is_largest else _RowType.AMBIGUOUS
        has_means = is_present.any() and is_mean[is_present].all()
        # With fewer than 5 rows, "average" may be a rating.
        is_labeled_mean = has_means and _MEAN_LABEL.fullmatch(label) and len(self.group_rows) >= 5
        if is_labeled_mean or (is_separated and (has_means or _STATISTIC_LABEL.fullmatch(label))):
            return _RowType.TOTAL
        return _RowType.AMBIGUOUS if is_separated and contrast.has_interior_blank else None

    def _is_first_row_total(self) -> bool:
        """Return whether the first row is the sum of all the others, as is common in statistical tables."""
        if len(self.grid) < 4:
            return False
        row_amounts, sums = self.amounts[0], self.running_sums - self.amounts[0]
        if not (is_sum := _is_close(row_amounts, sums)).any():
            return False
        contrast = self._compare_rows(0, range(1, len(self.grid))[:_CONTEXT_ROWS])
        is_exact = (
            _count_matching_digits(row_amounts, sums, self.amounts[1:_SAMPLE_ROWS], allow_cancellation=True)[0]
            >= _CERTAIN_DIGITS
        )
        has_only_sums = (is_sum | (row_amounts == 0) | _is_close(row_amounts, sums / (len(self.grid) - 1))).all()
        return contrast.has_total_label or (
            bool(contrast.label or contrast.is_distinctive) and is_exact and bool(has_only_sums)
        )

    def _compare_rows(self, row_index: int, other_rows: range) -> _RowContrast:
        """Return how the labels and blank cells of row `row_index` differ from those of `other_rows`."""
        row, *next_rows = (
            cells[: len(self.value_column_mask)] for cells in self.grid[row_index : row_index + 2].to_rows()
        )
        columns = list(zip(*self.grid[other_rows.start : other_rows.stop].to_rows(), strict=True))
        # A label is not new if the next row repeats it, or if it differs only in digits, like `shop 31` after `shop
        # 30`.
        new_labels = {
            index: cell
            for index, cell in enumerate(row)
            if is_word(cell)
            and not (next_rows and next_rows[0][index] == cell)
            and _mask_digits(cell) not in map(_mask_digits, columns[index])
        }
        constant_cells = {index: columns[index][0] for index in new_labels if len(set(columns[index])) == 1}
        constant_cells = constant_cells if len(other_rows) > 1 or self.last_label is not None else {}
        lacks_cell = [not cell and all(column) for cell, column in zip(row, columns, strict=False)]
        # Spreadsheets label a subtotal with the group's name and a localized word.
        extends_group = any(
            group and f" {group} " in f" {new_labels[index]} " for index, group in constant_cells.items()
        )
        breaks_pattern = (constant_cells and len(other_rows) > 1) or any(
            self.value_column_mask[index] for index in new_labels
        )
        total_labels = [f" {label} " for label in map(normalize_text, new_labels.values()) if _TOTAL_WORD.search(label)]
        # A row that repeats the group's name in the same column is a member of the group: Colgate, Colgate Total.
        group_names = [
            f" {normalize_text(column[0])} "
            for cell, column in zip(row, columns, strict=False)
            if len(column) > 1 and len(set(column)) == 1 and is_word(column[0]) and cell != column[0]
        ]
        return _RowContrast(
            label=next(iter(new_labels.values()), ""),
            has_total_label=extends_group or bool(total_labels),
            is_subtotal=any(
                _SUBTOTAL_WORD.search(label) or any(name in label for name in group_names) for label in total_labels
            ),
            is_distinctive=any(lacks_cell) or bool(breaks_pattern) or self.grid.is_after_blank_line(row_index),
            has_interior_blank=any(lacks_cell[: get_trimmed_length(row)]),
        )


def _mask_digits(label: str) -> str:
    """Return `label` with each run of digits replaced by "0"."""
    return re.sub(r"\d+", "0", label)


def _is_close(values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return a mask of where `sums` is within `_RELATIVE_TOLERANCE` of `values`. A zero value never matches."""
    return np.abs(values - sums) < _RELATIVE_TOLERANCE * np.abs(values)


def _count_matching_digits(
    values: np.ndarray, sums: np.ndarray, addends: np.ndarray, allow_cancellation: bool
) -> tuple[float, float]:
    """Return the significant digits to which `values` match `sums`, totaled over exact and over close matches.

    More digits make a coincidence less likely. `values` and `sums` have shape `(n_columns,)`, and `addends`, the rows
    summed, `(n_rows, n_columns)`. A value must exceed every addend in magnitude, unless `allow_cancellation` is set and
    it matches to `_CERTAIN_DIGITS`.
    """
    # Sets, because proportional columns give equal digit counts and must count only once.
    exact_digits, close_digits = set(), set()
    for column_index in np.flatnonzero(_is_close(values, sums) & (np.count_nonzero(addends, axis=0) > 1)):
        magnitude = abs(values[column_index])
        error = abs(values[column_index] - sums[column_index])
        addend_magnitudes = np.abs(addends[:, column_index])
        precision = max(1e-6, 10.0 ** np.ceil(np.log10(addend_magnitudes.max()) - 15))
        resolution = max(1, int(np.gcd.reduce(np.round(addend_magnitudes / precision).astype(np.int64)))) * precision
        # A data row is rarely much larger than all the others, so that ratio is evidence too.
        digits = round(
            float(
                np.log10(max(1, magnitude / max(resolution, 2 * error)) * max(1, magnitude / addend_magnitudes.max()))
            ),
            6,
        )
        # In a long column of mixed signs, the running sum can equal the next value by chance.
        if magnitude > addend_magnitudes.max() or (allow_cancellation and digits >= _CERTAIN_DIGITS):
            close_digits.add(digits)
            exact_digits.add(digits if error < max(resolution / 2, 1e-12 * magnitude) else 0)
    return sum(exact_digits), sum(close_digits)
