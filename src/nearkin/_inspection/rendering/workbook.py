"""Export of explanations to an Excel workbook: one adjustment grid per query, with its sums as formulas."""

import io
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from xlsxwriter import Workbook
from xlsxwriter.utility import xl_range, xl_rowcol_to_cell

from nearkin._errors import NearkinError
from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.rendering.grid import GridLine, LineKind, build_grid, format_group_value
from nearkin._inspection.rendering.layout import SUBJECT_HEADER, build_explanation_layout
from nearkin._inspection.rendering.provenance import format_title, list_provenance
from nearkin._inspection.rendering.sentences import iter_footnotes
from nearkin._inspection.subject import format_row_labels
from nearkin._io.write_workbook import write_text
from nearkin._runtime.atomic_files import write_atomically
from nearkin._text.formatting import escape_control_characters

MAX_SHEETS, MAX_NEIGHBORS = 100, 1000
MAX_TEXT_LENGTH = 2000
# Sheet column indices. From FIRST_NEIGHBOR_COLUMN on, each neighbor has a value column and an adjustment column.
LABEL_COLUMN, QUERY_COLUMN, FIRST_NEIGHBOR_COLUMN = range(3)
LABEL_WIDTH, QUERY_WIDTH, VALUE_WIDTH, ADJUSTMENT_WIDTH = 24, 20, 16, 12  # characters
LINE_HEIGHT, MAX_ROW_HEIGHT = 15, 409  # points
MAX_VALUE_LINES = 4  # The rest of a longer value is in its cell, but hidden.
NEIGHBORS_PER_PAGE = 5
LAST_TEXT_COLUMN = QUERY_COLUMN + 2 * NEIGHBORS_PER_PAGE  # Sentences span the first printed page.
NOTE_COLOR, INPUT_COLOR = "#52606D", "#0000FF"


def save_workbook(queries: Sequence[QueryExplanation], model_description: str, path: str | os.PathLike[str]) -> None:
    """Write an .xlsx file to `path` atomically, with one sheet per query.

    Raise `NearkinError` for more than `MAX_SHEETS` queries, or a query with more than `MAX_NEIGHBORS` neighbors.
    """
    if len(queries) > MAX_SHEETS:
        raise NearkinError(f"A workbook explains at most {MAX_SHEETS} rows, not {len(queries):,}.")
    if (neighbor_count := max(len(query.rows) for query in queries)) > MAX_NEIGHBORS:
        raise NearkinError(
            f"A workbook's grid holds at most {MAX_NEIGHBORS:,} neighbours, and there are {neighbor_count:,}."
        )
    buffer = io.BytesIO()
    with Workbook(buffer, {"in_memory": True, "nan_inf_to_errors": True}) as workbook:
        for index, explanation in enumerate(queries):
            name = "Grid" if len(queries) == 1 else f"Query {index}"
            _SheetWriter(workbook, name, explanation).write_sheet(model_description)
    with write_atomically(path) as file:
        file.write(buffer.getbuffer())


class _SheetWriter:
    """A writer of one query's sheet, from top to bottom. `_row_index` is the last row that was started.

    The lines are those of `build_grid`, except that an adjustment is beside its feature's value instead of below it, so
    that a reviewer can add one to any line. Each formula is stored with its value, for viewers that do not recalculate.
    """

    def __init__(self, workbook: Any, name: str, explanation: QueryExplanation) -> None:
        self._workbook, self._sheet = workbook, workbook.add_worksheet(name)
        self._explanation, self._layout = explanation, build_explanation_layout(explanation)
        self._row_index = -1
        self._rows_by_kind: dict[LineKind, int] = {}  # the latest sheet row of each kind of line
        self._adjustment_columns = [FIRST_NEIGHBOR_COLUMN + 2 * rank + 1 for rank in range(len(explanation.rows))]
        number_format = self._layout.number_format
        if number_format.is_probability:
            self._value_format = "0.0%"
        elif (decimal_count := number_format.decimal_count) is None:
            self._value_format = "0.000E+00"
        else:
            self._value_format = "#,##0" + f".{'0' * decimal_count}" * bool(decimal_count)

    def write_sheet(self, model_description: str) -> None:
        """Write the title, provenance, grid and notes, and set the column widths and print layout."""
        explanation, layout, sheet = self._explanation, self._layout, self._sheet
        self._write_paragraph(None, format_title(explanation), bold=True)
        for heading, text in list_provenance(explanation, layout, model_description):
            self._write_paragraph(heading, text)
        for flag in explanation.flags:
            self._write_paragraph("Warning", f"{flag}.", font_color="#9C4400")
        self._row_index += 1
        if neighbor_count := len(explanation.rows):
            grid = build_grid(explanation, layout.number_format, neighbor_count, is_complete=True)
            self._write_header()
            for line in grid:
                self._write_line(line)
            self._row_index += 1
            notes = ["Blue figures come from the model. Change one, or set a weight to 0, and the sums follow."]
            if explanation.interval is not None:
                notes.append("The interval is the model's own, and does not follow such changes.")
            self._write_paragraph(None, " ".join([*notes, *iter_footnotes(explanation, grid)]), font_color=NOTE_COLOR)
        else:
            self._write_paragraph(None, layout.headline)
        sheet.set_column(LABEL_COLUMN, LABEL_COLUMN, LABEL_WIDTH)
        sheet.set_column(QUERY_COLUMN, QUERY_COLUMN, QUERY_WIDTH)
        for column in range(FIRST_NEIGHBOR_COLUMN, max([LAST_TEXT_COLUMN, *self._adjustment_columns]), 2):
            sheet.set_column(column, column, VALUE_WIDTH)
            sheet.set_column(column + 1, column + 1, ADJUSTMENT_WIDTH)
        sheet.hide_gridlines(2)
        sheet.set_landscape()
        sheet.set_footer("&RPage &P of &N")
        if neighbor_count > NEIGHBORS_PER_PAGE:
            sheet.freeze_panes(0, FIRST_NEIGHBOR_COLUMN)
            sheet.repeat_columns(LABEL_COLUMN, QUERY_COLUMN)
        sheet.fit_to_pages(-(-neighbor_count // NEIGHBORS_PER_PAGE) or 1, 0)

    def _write_header(self) -> None:
        """Write the row of labels. Each neighbor's spans its two columns, and wraps."""
        style = {"bold": True, "bottom": 1, "bg_color": "#F1F7FB", "text_wrap": True, "align": "center"}
        labels = format_row_labels(self._explanation.rows)
        self._start_row("", SUBJECT_HEADER, [], **style)
        for column, label in zip(self._adjustment_columns, labels, strict=True):
            self._write_merged_text(column - 1, column, label, **style, left=1, left_color="#D9DFE5")
        self._set_row_height(max(_count_lines(label, VALUE_WIDTH + ADJUSTMENT_WIDTH) for label in labels))
        self._sheet.repeat_rows(self._row_index)

    def _write_line(self, line: GridLine) -> None:
        """Write one line of the grid: in a new row, or for an adjustment in the row of its feature."""
        explanation, rows_by_kind = self._explanation, self._rows_by_kind
        style = {"bold": line.is_strong or line.is_changed, "top": int(line.kind in ("total", "similarity"))}
        if line.kind == "adjustment":
            self._write_numbers(line, rows_by_kind["feature"])
            return
        if line.kind == "prediction":
            self._write_prediction(line)
            return
        if line.group is not None and line.group.distances_km is not None:
            distances = [None if np.isnan(distance) else distance for distance in line.group.distances_km.tolist()]
            location = format_group_value(line.group.query_value)
            self._start_row(line.label, location, distances, **style, num_format='#,##0.00" km"')
        elif line.group is not None:
            self._start_row(line.label, line.group.query_value, line.group.neighbor_values, **style)
        elif line.numbers is None:
            self._start_row(line.indented_label, line.subject, line.cells, **style)
        else:
            target = explanation.subject.target if line.kind == "target" else None
            blanks = [""] * len(line.cells)
            self._start_row(
                line.label, "" if target is None else target, blanks, **style, num_format=self._value_format
            )
        # The adjustments are added to a classifier's vote, as they are to a regressor's target.
        rows_by_kind["target" if line.kind == "vote" else line.kind] = self._row_index
        self._write_numbers(line, self._row_index, **style)

    def _write_numbers(self, line: GridLine, row_index: int, **style: Any) -> None:
        """Write the numbers of `line` in the adjustment columns of `row_index`, as formulas if they are derived.

        A feature's cells are left blank, but formatted for an adjustment.
        """
        rows, is_relative = self._rows_by_kind, "net" in self._rows_by_kind
        value_format = self._value_format
        signed_format = f"+{value_format};-{value_format};0"
        number_format, formula = {
            "target": (value_format, None),
            "vote": (value_format, None),
            "total": (signed_format, "SUM({adjustments})"),
            "net": ("+0.0%;-0.0%;0.0%", "{total}/{target}"),
            "gross": ("0.0%", "SUMPRODUCT(ABS({adjustments}))/{target}")
            if is_relative
            else (value_format, "SUMPRODUCT(ABS({adjustments}))"),
            "adjusted": (value_format, "{target}+{total}"),
            "weight": ('[<=0]0.0%;[<0.0005]"<0.1%";0.0%', None),
            "similarity": ("0%", None),
        }.get(line.kind, (signed_format, None))
        is_input = formula is None and line.kind != "similarity"
        cell_format = self._workbook.add_format(
            style | {"num_format": number_format, "valign": "top"} | ({"font_color": INPUT_COLOR} if is_input else {})
        )
        for rank, column in enumerate(self._adjustment_columns):
            if line.numbers is None:
                self._sheet.write_blank(row_index, column, None, cell_format)
            elif formula is None:
                self._sheet.write_number(row_index, column, line.numbers[rank], cell_format)
            else:
                cells = {str(kind): xl_rowcol_to_cell(row, column) for kind, row in rows.items()}
                adjustments = xl_range(rows["target"] + 1, column, rows["total"] - 1, column)
                text = "=" + formula.format(adjustments=adjustments, **cells)
                self._sheet.write_formula(row_index, column, text, cell_format, float(line.numbers[rank]))

    def _write_prediction(self, line: GridLine) -> None:
        """Write the prediction as a formula for the weighted mean of the adjusted targets, and any interval bounds."""
        explanation = self._explanation
        weights, adjusted = (
            xl_range(row, FIRST_NEIGHBOR_COLUMN, row, self._adjustment_columns[-1])
            for row in (self._rows_by_kind["weight"], self._rows_by_kind["adjusted"])
        )
        self._start_row(line.label, "", [], bold=True)
        self._sheet.write_formula(
            self._row_index,
            QUERY_COLUMN,
            f"=SUMPRODUCT({weights},{adjusted})/SUM({weights})",
            self._workbook.add_format({"num_format": self._value_format, "bold": True, "border": 1}),
            float(explanation.values[explanation.output_index]),
        )
        for end, bound in zip(("from", "to"), explanation.interval or (), strict=False):
            self._start_row(f"{explanation.coverage * 100:g}% interval {end}", bound, [], num_format=self._value_format)

    def _start_row(self, label: str, query_value: Any, values: Sequence[Any], **style: Any) -> None:
        """Start a row with `label`, `query_value` and the neighbors' `values`, if any. None is written as "missing"."""
        self._row_index += 1
        style = {"text_wrap": True, "valign": "top"} | style
        cells = [(label, LABEL_WIDTH), (query_value, QUERY_WIDTH), *((value, VALUE_WIDTH) for value in values)]
        line_count = max(_count_lines(value, width) for value, width in cells if isinstance(value, str))
        self._set_row_height(min(line_count, MAX_VALUE_LINES))
        self._write_cell(LABEL_COLUMN, label, **style | {"align": "left"})
        self._write_cell(QUERY_COLUMN, "missing" if query_value is None else query_value, **style)
        for column, value in zip(self._adjustment_columns, values, strict=False):
            self._write_cell(column - 1, "missing" if value is None else value, **style, left=1, left_color="#D9DFE5")

    def _write_paragraph(self, heading: str | None, text: str, **style: Any) -> None:
        """Write `text` in a new row, wrapped across the first page, after any `heading` in the label column."""
        self._row_index += 1
        style |= {"align": "left", "valign": "top", "text_wrap": True}
        if heading is not None:
            self._write_cell(LABEL_COLUMN, heading, **style | {"bold": True})
        self._write_merged_text(LABEL_COLUMN if heading is None else QUERY_COLUMN, LAST_TEXT_COLUMN, text, **style)
        self._set_row_height(_count_lines(text, NEIGHBORS_PER_PAGE * (VALUE_WIDTH + ADJUSTMENT_WIDTH)))

    def _write_merged_text(self, first_column: int, last_column: int, text: str, **style: Any) -> None:
        """Merge the current row's cells from `first_column` to `last_column`, and write `text` there."""
        row_index = self._row_index
        self._sheet.merge_range(row_index, first_column, row_index, last_column, "", self._workbook.add_format(style))
        self._write_cell(first_column, text, **style)

    def _set_row_height(self, line_count: int) -> None:
        """Make the current row `line_count` lines high. Spreadsheets do not fit a row to its merged cells."""
        self._sheet.set_row(self._row_index, min(LINE_HEIGHT * line_count, MAX_ROW_HEIGHT))

    def _write_cell(self, column_index: int, value: Any, **style: Any) -> None:
        """Write a boolean, number or literal text in the current row, with the XlsxWriter format properties `style`.

        Text is escaped and truncated to `MAX_TEXT_LENGTH`, and an empty string gives a blank cell.
        """
        cell_format = self._workbook.add_format({"align": "right"} | style)
        if isinstance(value, bool):
            self._sheet.write_boolean(self._row_index, column_index, value, cell_format)
        elif not isinstance(value, str):
            self._sheet.write_number(self._row_index, column_index, value, cell_format)
        elif value:
            text = escape_control_characters(value)[:MAX_TEXT_LENGTH]
            write_text(self._sheet, self._row_index, column_index, text, cell_format)
        else:
            self._sheet.write_blank(self._row_index, column_index, None, cell_format)


def _count_lines(text: str, width: int) -> int:
    """Estimate the number of lines of `text` in a cell that is `width` digits wide. Letters are a little wider."""
    return len(textwrap.wrap(text[:MAX_TEXT_LENGTH], int(0.9 * width))) or 1
