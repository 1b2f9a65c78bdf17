"""The page's query, or scenario: a stored or new row, changes to its values, and a filter, all encoded in the URL."""

import math
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlencode

import numpy as np
from starlette.datastructures import QueryParams

from nearkin._core.filtered_model import apply_filter
from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueries
from nearkin._errors import AdvicePart, LocationPart, NearkinError, omit_parts
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.what_if import can_keep_comparables, explain_changes
from nearkin._schema.column import Column
from nearkin._schema.schema import EncodedTable
from nearkin._schema.types.number import Number
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.missing_values import (
    NONE_VALUE,
    apply_missing_kinds,
    classify_missing_values,
    find_optional_columns,
)
from nearkin._serve.row_references import find_excluded_rows, find_row
from nearkin._serve.served_model import ServedModel
from nearkin._store.filtering.filter import Filter, resolve_conditions
from nearkin._store.records import StoredRows
from nearkin._table.frames import to_table

DEFAULT_COVERAGE = "0.9"


@dataclass(frozen=True)
class Scenario:
    """The unparsed query parameters of the page.

    For example, `?row=12+Elm+St&set.sqft=1500&same=zip&within.location=2&where.type=Condo&exclude=4+Oak+St&curve=sqft`.
    """

    row: str  # a reference to a stored row (see row_references.py), or "" for a new row
    changes: dict[str, str]  # new values by column name
    anchor: dict[str, str]  # the `changes` at the time that the comparables were chosen
    same: list[str]
    within: dict[str, str]
    where: dict[str, list[str]]
    exclude: list[str]
    coverage: str
    curve_column: str

    @classmethod
    def from_query_params(cls, query_params: QueryParams) -> Self:
        def list_names(prefix: str) -> list[str]:
            """Return the rest of each query parameter name that starts with `prefix`."""
            return [key.removeprefix(prefix) for key in query_params if key.startswith(prefix)]

        return cls(
            row=query_params.get("row", "").strip(),
            changes={name: query_params[f"set.{name}"] for name in list_names("set.")},
            anchor={name: query_params[f"anchor.{name}"] for name in list_names("anchor.")},
            same=query_params.getlist("same"),
            within={name: limit for name in list_names("within.") if (limit := query_params[f"within.{name}"].strip())},
            where={name: query_params.getlist(f"where.{name}") for name in list_names("where.")},
            exclude=query_params.getlist("exclude"),
            coverage=query_params.get("coverage", DEFAULT_COVERAGE),
            curve_column=query_params.get("curve", ""),
        )

    def to_query_params(self) -> dict[str, object]:
        """Return the parameters that `from_query_params` reads. An empty list stands for an omitted one."""
        params: dict[str, object] = {"row": self.row or []}
        by_prefix = {"set": self.changes, "anchor": self.anchor, "within": self.within}
        params |= {f"{prefix}.{name}": text for prefix, texts in by_prefix.items() for name, text in texts.items()}
        params |= {f"where.{name}": values for name, values in self.where.items()}
        coverage = [] if self.coverage == DEFAULT_COVERAGE else self.coverage
        return params | {
            "same": self.same,
            "coverage": coverage,
            "exclude": self.exclude,
            "curve": self.curve_column or [],
        }

    def to_query_string(self) -> str:
        return urlencode(self.to_query_params(), doseq=True)

    def with_subject(self, row: str) -> Self:
        """Return the scenario of the unchanged `row`, with this one's filter except for the struck-out rows."""
        return replace(self, row=row, changes={}, anchor={}, exclude=[])

    @property
    def is_empty(self) -> bool:
        """Whether the scenario has neither a stored row nor any value to predict from."""
        return not self.row and not any(self.changes.values())

    @property
    def is_filtered(self) -> bool:
        return bool(self.same or self.within or self.where or self.exclude)


@dataclass(frozen=True)
class ScenarioQuery:
    """A validated `Scenario`: the encoded query row, and the filtered model with which to predict it."""

    model: Model  # with the scenario's filter applied
    encoded: EncodedTable
    original: EncodedTable  # the stored row before the changes; for a new row, `anchor`
    anchor: EncodedTable  # the row for which the comparables are chosen
    stored_row: StoredRows | None  # the selected stored row, which is never its own neighbour; None for a new row
    excluded_rows: dict[str, StoredRows]  # by item of `Scenario.exclude`; empty if the model no longer holds the row
    coverage: float
    differs_from_anchor: bool

    @classmethod
    def from_scenario(cls, served_model: ServedModel, scenario: Scenario) -> Self:
        """Parse and validate `scenario`. Raises `FormValidationError` with the errors of all invalid fields."""
        parser, model = _ScenarioParser(served_model, scenario), served_model.model_with_folds
        stored_row, coverage, among = parser.parse_stored_row(), parser.parse_coverage(), parser.parse_filter()
        encoded = parser.encode_query(stored_row, scenario.changes)
        if parser.field_errors:
            raise FormValidationError(parser.field_errors)
        # The anchor has no fields in which to correct an error, so a value that this model cannot read is skipped.
        has_anchor = can_keep_comparables(model) and (stored_row is not None or scenario.anchor)
        anchor_changes = scenario.anchor if has_anchor else scenario.changes
        anchor = parser.encode_query(stored_row, anchor_changes)
        kinds, anchor_kinds = (
            classify_missing_values(model, stored_row, changes) for changes in (scenario.changes, anchor_changes)
        )
        differs_from_anchor = kinds != anchor_kinds or not np.array_equal(
            anchor.features, encoded.features, equal_nan=True
        )
        original = anchor if stored_row is None else EncodedTable(model.schema, stored_row.features)
        excluded_rows = find_excluded_rows(served_model.model, scenario.exclude)
        among = replace(among, exclude=[row_id for rows in excluded_rows.values() for row_id in rows.row_ids.tolist()])
        # The anchor's kinds take precedence, because its imputation decides which comparables are kept.
        model = apply_filter(apply_missing_kinds(model, kinds | anchor_kinds), among)
        return cls(model, encoded, original, anchor, stored_row, excluded_rows, coverage, differs_from_anchor)

    @property
    def stored_matches(self) -> StoredQueries:
        """The query's `StoredQueries`, which leave the selected stored row, if any, out of its own prediction."""
        return (
            StoredQueries.create_unmatched(1)
            if self.stored_row is None
            else StoredQueries.create_unmatched(1)._replace(left_out_row_ids=self.stored_row.row_ids)
        )

    def explain(self) -> Explanation:
        """Predict the query and return the explanation."""
        return explain_changes(self.model, self.original, self.encoded, self.coverage, self.stored_matches, self.anchor)


class _ScenarioParser:
    """A parser of a scenario's fields, which collects errors in `field_errors` by field name instead of raising."""

    def __init__(self, served_model: ServedModel, scenario: Scenario) -> None:
        self.served_model, self.scenario, self.schema = served_model, scenario, served_model.model.schema
        self.columns_by_name = {column.name: column for column in self.schema.source_columns}
        self.field_errors: dict[str, str] = {}

    def parse_stored_row(self) -> StoredRows | None:
        """Return the selected stored row, or None if none is selected or the selection is invalid."""
        try:
            return find_row(self.served_model.model, self.scenario.row) if self.scenario.row else None
        except NearkinError as error:
            self.field_errors["row"] = str(error)
            return None

    def parse_coverage(self) -> float:
        """Return the coverage as a float, and record an error unless it is strictly between 0 and 1."""
        if not 0 < (coverage := _parse_number(self.scenario.coverage)) < 1:
            self.field_errors["coverage"] = "The coverage must lie between 0 and 1."
        return coverage

    def parse_filter(self) -> Filter:
        """Return the scenario's `Filter`, without its struck-out rows.

        Each condition is validated separately, so that its error names its field.
        """
        scenario, store = self.scenario, self.served_model.model.store
        within = {name: _parse_number(text, self.columns_by_name.get(name)) for name, text in scenario.within.items()}
        for name in [name for name, limit in within.items() if not limit >= 0]:
            self.field_errors[f"within.{name}"] = "Give a number, 0 or more, such as 1500."
            del within[name]
        filters_by_field = {"same": Filter(same=scenario.same)} if scenario.same else {}
        filters_by_field |= {f"within.{name}": Filter(within={name: limit}) for name, limit in within.items()}
        filters_by_field |= {f"where.{name}": Filter(values={name: values}) for name, values in scenario.where.items()}
        for field, field_filter in filters_by_field.items():
            try:
                resolve_conditions(field_filter, store)
            except NearkinError as error:
                self.field_errors[field] = str(error)
        return Filter(scenario.same, within, scenario.where)

    def encode_query(self, stored_row: StoredRows | None, changes: dict[str, str]) -> EncodedTable:
        """Return the encoded query: the features of `stored_row` (all missing if None), with `changes`.

        An invalid change is recorded in `field_errors` and skipped.
        """
        for name in changes.keys() - self.columns_by_name.keys():
            self.field_errors[f"set.{name}"] = f"The model has no column {name!r}."
        cells = {name: text.strip() or None for name, text in changes.items() if name in self.columns_by_name}
        optional_columns = find_optional_columns(self.served_model.model)
        cells |= {
            name: None
            for name, text in changes.items()
            if name in optional_columns and text.strip().lower() == NONE_VALUE
        }
        features = np.full((1, len(self.schema.columns)), np.nan) if stored_row is None else stored_row.features
        unchanged = EncodedTable(self.schema, features)
        while cells:
            try:
                return unchanged.with_changes(to_table([cells]))
            except NearkinError as error:
                for column_error in error.errors:
                    if column_error.column is None or column_error.column not in cells:
                        raise
                    problem = omit_parts(column_error.message, LocationPart, AdvicePart)
                    self.field_errors[f"set.{column_error.column}"] = (
                        f"{problem} {_get_input_hint(self.columns_by_name[column_error.column])}"
                    )
                    del cells[column_error.column]
        return unchanged


def _get_input_hint(column: Column) -> str:
    """Return the advice to append to the error for an invalid value in `column`."""
    return "Write a date as 2024-01-31." if column.is_date else "Leave it empty if it is unknown."


def _parse_number(text: str, column: Column | None = None) -> float:
    """Return `text` as a float, read as a cell of `column` if that is a column of numbers; NaN if it is invalid."""
    number_column = column if type(column) is Number else Number("number")
    try:
        return float(number_column.encode(to_table({"number": [text]}).get_column("number"))[1][0])
    except NearkinError:
        return math.nan
