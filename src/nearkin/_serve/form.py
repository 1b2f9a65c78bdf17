"""The page's scenario form: an input field suited to each column's type, and the filters available for each column."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from nearkin._core.model import Model
from nearkin._evaluation.diagnostics import compute_span_relevances
from nearkin._schema.column import Column
from nearkin._schema.types.number import Number
from nearkin._serialization import State
from nearkin._serve.missing_values import NONE_VALUE, find_optional_columns
from nearkin._serve.scenario import Scenario
from nearkin._serve.served_model import ServedModel
from nearkin._store.filtering.filter import LOCATION_NAME
from nearkin._store.records import StoredRows
from nearkin._text.formatting import format_value

MAX_SELECT_OPTIONS = 30  # A column with more levels gets a text field with suggestions.
MAX_FILTER_VALUES = 200  # A column with more levels offers only the values already selected.
MAX_SUGGESTIONS = 2000
MIN_PRIMARY_GROUPS, MAX_KEY_GROUPS = 8, 12  # A group is a column, or the two of a location.
KEY_RELEVANCE = 0.8  # the fraction of the total relevance that the key columns account for


@dataclass(frozen=True)
class ValueField:
    """The input control for one column of the query."""

    value: str
    stored_value: str  # the selected stored row's value; only a `value` that differs from it is put in the URL
    control_type: str  # "select", "date" or "text"
    options: list[str]
    hint: str
    empty_label: str  # what an empty value means


@dataclass(frozen=True)
class ColumnControls:
    """The form's controls for one column: its value and its filters."""

    name: str
    index: int  # among the source columns; it makes element IDs unique
    is_key: bool  # whether it is among the columns that matter most
    is_primary: bool  # whether a long form shows it outside its collapsed section
    field: ValueField
    limit_name: str | None  # the name in a `within` filter; None if the column cannot have one
    limit_unit: str
    filter_values: list[str] | None  # the values that a `where` filter offers; None unless it is categorical


def build_form(served_model: ServedModel, scenario: Scenario, stored_row: StoredRows | None) -> list[ColumnControls]:
    """Return the controls for `scenario`: the primary columns' by relevance, and then the others' in table order.

    Unchanged fields show the values of `stored_row`, or are empty if it is None.
    """
    schema, (key_indices, primary_indices) = served_model.model.schema, _select_columns(served_model.model)
    optional_names, controls = find_optional_columns(served_model.model), {}
    for index, column_index in enumerate(schema.source_indices):
        if (column := schema.columns[column_index]).is_vector:  # Vectors cannot be edited in the form.
            continue
        stored_value = None if stored_row is None else _format_field_value(column, stored_row.features[0, column_index])
        has_limit, labels = column.is_continuous or column.period, list_labels(column)
        allowed_values = scenario.where.get(column.name, [])
        filter_values = list(dict.fromkeys(labels * (len(labels) <= MAX_FILTER_VALUES) + allowed_values))
        controls[column_index] = ColumnControls(
            name=column.name,
            index=index,
            is_key=column_index in key_indices,
            is_primary=column_index in primary_indices,
            field=_build_field(
                column, served_model.column_summaries[index], stored_value, scenario, column.name in optional_names
            ),
            limit_name=LOCATION_NAME if column.is_latitude else column.name if has_limit else None,
            limit_unit="km" if column.is_latitude else _get_unit(column),
            filter_values=filter_values if column.is_categorical or allowed_values else None,
        )
    return [controls[index] for index in dict.fromkeys([*primary_indices, *controls]) if index in controls]


def _select_columns(model: Model) -> tuple[list[int], list[int]]:
    """Return the indices of the key columns and of the primary ones, each by descending relevance.

    The primary columns include the key ones, the time, and all those for which comparables are adjusted.
    """
    relevances, grid_columns = model.get_cached(compute_span_relevances), model.predictor.traits.grid_columns
    order = np.argsort(-relevances, kind="stable")
    spans, cumulative_relevances = [model.schema.spans[index] for index in order], np.cumsum(relevances[order])
    key_count = min(MAX_KEY_GROUPS, 1 + int((cumulative_relevances < KEY_RELEVANCE * relevances.sum()).sum()))
    required_starts = {model.schema.time_index, *(() if grid_columns is None else grid_columns.tolist())}
    primary_spans = [
        span
        for rank, span in enumerate(spans)
        if rank < max(key_count, MIN_PRIMARY_GROUPS) or span.start in required_starts
    ]
    key_spans = spans[:key_count] if relevances.any() else []
    return list(chain(*key_spans)), list(chain(*primary_spans))


def _get_unit(column: Column) -> str:
    """Return the unit in which differences in `column` are measured, or "" if it has none."""
    return "days" if column.is_date else column.encoded_unit or (column.unit if isinstance(column, Number) else "")


def _format_field_value(column: Column, feature_value: float) -> str:
    """Decode `feature_value` to the text of a form field, or "" if it is missing.

    Numbers use the column's decimal mark, so that an edited value is parsed in the same way as the training data.
    """
    (value,) = column.decode(np.array([feature_value]))
    if isinstance(value, float):
        return f"{value:.12g}".replace(".", column.decimal if isinstance(column, Number) else ".")
    return "" if value is None else _join_lines(value)


def list_labels(column: Column) -> list[str]:
    """Return up to `MAX_SUGGESTIONS` levels of a categorical column as text; an empty list for any other column.

    The levels of removed rows, whose names start with NUL, are omitted.
    """
    if not column.is_categorical or column.is_text:
        return []
    labels = column.decode(np.arange(min(len(column.levels) or 2, MAX_SUGGESTIONS)))
    return [text for text in map(_join_lines, labels) if not text.startswith("\0")]


def _join_lines(value: object) -> str:
    """Return `str(value)` with each line break replaced by a space.

    A browser strips line breaks from an input field, which would make an unedited value appear changed.
    """
    return " ".join(str(value).splitlines())


def _build_field(
    column: Column, column_summary: State, stored_value: str | None, scenario: Scenario, is_optional: bool
) -> ValueField:
    """Return the control for `column`: a drop-down list for few levels, a date picker for ISO dates, or a text field.

    Its value is the scenario's change to the column if there is one, and otherwise `stored_value`, which is None for a
    new row. With `is_optional`, it offers `NONE_VALUE`.
    """
    empty_label, stored_value = "empty" if stored_value == "" else "unknown", stored_value or ""
    value, labels = scenario.changes.get(column.name, stored_value), list_labels(column)
    options, bounds = [NONE_VALUE] * is_optional + labels, [column_summary.get("min"), column_summary.get("max")]
    if 0 < len(labels) <= MAX_SELECT_OPTIONS:
        control_type, hint = "select", ""
        options += [value] if value and value not in options else []
    elif labels:
        control_type, hint = "text", f"such as {labels[0]}"
    else:
        has_iso_dates = column.is_date and all(map(_is_iso_date, [*bounds, *filter(None, [value, stored_value])]))
        control_type = "date" if has_iso_dates and not is_optional else "text"
        hint = " to ".join(map(format_value, bounds)) if "min" in column_summary else ""
    return ValueField(value, stored_value, control_type, options, hint, empty_label)


def _is_iso_date(text: object) -> bool:
    """Return whether `text` is a date in the form YYYY-MM-DD, with no time."""
    try:
        return str(np.datetime64(str(text), "D")) == text
    except ValueError:
        return False
