"""Imputation of a user's table, returned in its original container type and formats."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import polars as pl

from nearkin._errors import Message
from nearkin._schema.schema import EncodedTable, UserExclusion
from nearkin._store.filtering.filter import Filter
from nearkin._table.table import Table
from nearkin._text.formatting import format_count
from nearkin._unsupervised.containers import replace_cells
from nearkin._unsupervised.result_tables import build_source_table
from nearkin._unsupervised.stored_table import StoredTable
from nearkin._unsupervised.value_formatting import CellFormatter

_UNPREDICTABLE_REASON = "the other columns do not predict it"


@dataclass(frozen=True)
class ImputedTable:
    """An imputed table, with the imputed cells, their donors and notes for the user."""

    table: Any  # Same container type as the input.
    imputed_cells: dict[str, dict[int, Any]]  # column name -> row index -> imputed value
    sources: pl.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class TableImputer:
    """Imputes tables from a `StoredTable`, and formats each imputed value like the training cells of its column."""

    stored: StoredTable
    formatters: dict[int, CellFormatter]  # By schema column index.

    @classmethod
    def fit(cls, stored: StoredTable, X: Any) -> Self:
        """Learn each column's cell format from `X`, the user's table that `stored` was fitted on."""
        schema, features = stored.schema, stored.store.rows.features
        index_by_name = {name: input_index for input_index, name in enumerate(schema.input_names)}
        return cls(
            stored,
            {
                column_index: CellFormatter.from_column(
                    X, index_by_name[column.name], column, features[:, column_index]
                )
                for column_index, column in zip(schema.source_indices, schema.source_columns, strict=True)
                if not column.is_vector
            },
        )

    def impute_table(
        self,
        X: Any,
        table: Table,
        encoded: EncodedTable,
        among: Filter | None = None,
        source_count: int = 0,
        first_only: bool = False,
    ) -> ImputedTable:
        """Return a copy of the user's table `X` with missing values imputed, with notes on those that remain.

        `table` and `encoded` are `X` as a `Table` and as features. `among` restricts the donors. Up to `source_count`
        donors are listed for each imputed value or, with `first_only`, for the first of each column.
        """
        schema, is_missing = self.stored.schema, np.isnan(encoded.features)
        index_by_name = {column.name: column_index for column_index, column in enumerate(schema.columns)}
        # Encoded as NaN, but not missing.
        for unseen_label in encoded.unseen_labels:
            is_missing[unseen_label.row_index, index_by_name[unseen_label.column]] = False
        imputed_columns = self.stored.imputer.impute_columns(
            self.stored.build_queries(encoded.features, among), source_count
        )
        imputed_cells: dict[str, dict[int, Any]] = {}
        for imputed_column in imputed_columns:
            for column_index, values in enumerate(imputed_column.values.T, imputed_column.span.start):
                if (is_filled := is_missing[imputed_column.row_indices, column_index] & ~np.isnan(values)).any():
                    row_indices = imputed_column.row_indices[is_filled]
                    formatted_values = self.formatters[column_index](values[is_filled])
                    imputed_cells[schema.columns[column_index].name] = dict(
                        zip(row_indices.tolist(), formatted_values, strict=True)
                    )
                    is_missing[row_indices, column_index] = False
        is_matched_by_name = (
            all(table.find_column_index(column.name) is not None for column in schema.source_columns)
            and table.has_column_names
        )
        updates = {
            table.get_column_index(name) if is_matched_by_name else schema.input_names.index(name): imputed_cells[name]
            for name in imputed_cells
        }
        reasons = dict.fromkeys(schema.source_indices, "no row that may serve has one")
        reasons |= {
            column_index: "it is a vector"
            for column_index in schema.source_indices
            if schema.columns[column_index].is_vector
        }
        reasons |= {
            imputed_column.span.start: _UNPREDICTABLE_REASON
            for imputed_column in imputed_columns
            if imputed_column.unpredictable_count
        }
        notes: list[str] = [
            Message(
                f"{format_count(missing_count, 'value')} in {name!r} could not be filled: {reasons[column_index]}.",
                column=name,
            )
            for name, column_index in index_by_name.items()
            if column_index in reasons and (missing_count := int(is_missing[:, column_index].sum()))
        ]
        listed_cells = (
            {name: dict(islice(values_by_row.items(), 1)) for name, values_by_row in imputed_cells.items()}
            if first_only
            else imputed_cells
        )
        sources = build_source_table(schema, imputed_columns if source_count else [], listed_cells)
        return ImputedTable(
            replace_cells(X, updates), imputed_cells, sources, notes + self._describe_excluded_columns(table)
        )

    def _describe_excluded_columns(self, table: Table) -> list[str]:
        """Return a note for each auto-excluded column of `table` that has missing values, which are not imputed."""
        notes: list[str] = []
        for name, reason in self.stored.schema.excluded_columns.items():
            if reason not in set(UserExclusion) and table.find_column_index(name) is not None:
                raw_column = table.get_column(name)
                if raw_column.values.has_nulls() if raw_column.is_text else np.isnan(raw_column.float_values).any():
                    notes.append(f"The missing values in {name!r} are left as they are ({reason}).")
        return notes
