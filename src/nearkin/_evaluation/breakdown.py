"""Grouping of evaluated rows by the `by` argument: by category level, or by quantile bin of a number or date."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nearkin._core.model import Model
from nearkin._errors import Message, NearkinError, format_option, suggest_name
from nearkin._evaluation.plot_points import build_target_column
from nearkin._schema.column import Column
from nearkin._schema.schema import EncodedTable
from nearkin._schema.target import Target
from nearkin._schema.types import fit_category, infer_column
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.records import StoredRows
from nearkin._table.frames import to_column_values
from nearkin._table.table import RawColumn, Table
from nearkin._text.formatting import format_value

QUANTILE_BIN_COUNT = 5
MAX_UNBINNED_VALUES = 12  # Up to this many distinct numbers, such as months or room counts, form one group each.
MAX_GROUPS = 200


@dataclass(frozen=True)
class Breakdown:
    """The column that evaluation results are grouped by, with its encoded value in each row."""

    column: Column
    feature_values: FloatArray  # (n_rows,), encoded by `column`

    @classmethod
    def from_stored_rows(cls, by: Any, model: Model, rows: StoredRows) -> Self:
        """Resolve `by` for the model's own `rows`.

        `by` is a column name, a column index, or an array with one value per row. A column must be a feature or the
        target, because a model stores no others.
        """
        if not isinstance(by, str | int | np.integer):
            return cls._from_values(by, len(rows))
        schema, feature_names = model.schema, [column.name for column in model.schema.columns]
        # An empty table resolves `by` by the usual rules for column names and indices.
        empty_table = Table(
            names=tuple(dict.fromkeys([*schema.input_names, model.target.name])),
            row_count=0,
            fetch_column=lambda _: to_column_values(np.empty(0), ""),
        )
        name = (
            by
            if isinstance(by, str) and empty_table.find_column_index(by) is None
            else empty_table.names[empty_table.get_column_index(by)]
        )
        if name in feature_names:
            return cls(schema.columns[feature_names.index(name)], rows.features[:, feature_names.index(name)])
        if name == model.target.name:
            return cls(build_target_column(model.target), rows.targets)
        problem = f"The model keeps no column {by!r}. {suggest_name(by, [*feature_names, model.target.name])}"
        raise NearkinError(
            Message(problem, " To use another column in ", format_option("by"), ", give a table that has it.")
        )

    @classmethod
    def from_table(cls, by: Any, table: Table, encoded: EncodedTable, target: Target, targets: FloatArray) -> Self:
        """Resolve `by` for the rows of `table`, whose features are `encoded` and whose encoded targets are `targets`.

        `by` is the target's name, the name or index of any column of `table`, or an array with one value per row.
        """
        if not isinstance(by, str | int | np.integer):
            return cls._from_values(by, table.row_count)
        if by == target.name:
            return cls(build_target_column(target), targets)
        column_index, schema = table.get_column_index(by), encoded.schema
        name = table.names[column_index]
        for column, feature_values in zip(schema.columns, encoded.features.T, strict=True):
            if table.find_column_index(column.name) == column_index:
                return cls(column, feature_values)
        return cls._from_raw_column(
            table.get_column(name), is_categorical=name in (schema.group_column, schema.id_column)
        )

    @classmethod
    def _from_values(cls, by: Any, row_count: int) -> Self:
        """Build a breakdown from the array-like `by`, which must have shape `(row_count,)`."""
        if np.shape(by) != (row_count,):
            raise NearkinError(
                f"by must name one column, or hold one value for each of the {row_count:,} rows; "
                f"got shape {np.shape(by)}."
            )
        name = str(getattr(by, "name", None) or "group")
        values = to_column_values(by if hasattr(by, "to_numpy") else np.asarray(by), name)
        return cls._from_raw_column(Table((name,), row_count, lambda _: values).get_column(name))

    @classmethod
    def _from_raw_column(cls, raw_column: RawColumn, is_categorical: bool = False) -> Self:
        """Encode `raw_column` with an inferred type, or as a category if `is_categorical` or if inference fails."""
        try:
            return cls(*(fit_category if is_categorical else infer_column)(raw_column))
        except NearkinError:  # A mix of text and numbers is invalid as a feature, but valid as group labels.
            return cls(*fit_category(raw_column))

    def take(self, selection: np.ndarray) -> Self:
        """Return the breakdown of the rows in `selection`, a boolean mask or an index array."""
        return type(self)(self.column, self.feature_values[selection])

    def iter_groups(self) -> Iterator[tuple[str, IntArray]]:
        """Yield the name and row indices of each group. The groups partition the rows; missing values come last."""
        is_missing = np.isnan(self.feature_values)
        values, counts = np.unique(self.feature_values[~is_missing], return_counts=True)
        if self.column.is_categorical or len(values) <= MAX_UNBINNED_VALUES:
            yield from self._iter_level_groups(values, counts)
        else:
            yield from self._iter_quantile_groups(values, counts)
        if is_missing.any():
            yield "(missing)", np.flatnonzero(is_missing)

    def _iter_level_groups(self, values: FloatArray, counts: IntArray) -> Iterator[tuple[str, IntArray]]:
        """Yield one group for each of the distinct `values`, whose row counts are `counts`.

        With more than `MAX_GROUPS` values, the least frequent are pooled into the last group.
        """
        values_by_frequency = values[np.argsort(-counts, kind="stable")]
        unpooled_count = MAX_GROUPS if len(values) <= MAX_GROUPS else MAX_GROUPS - 1
        common_values, rare_values = np.sort(values_by_frequency[:unpooled_count]), values_by_frequency[unpooled_count:]
        for value, label in zip(common_values, self.column.decode(common_values), strict=True):
            yield format_value(label), np.flatnonzero(self.feature_values == value)
        if len(rare_values):
            yield f"({len(rare_values):,} others)", np.flatnonzero(np.isin(self.feature_values, rare_values))

    def _iter_quantile_groups(self, values: FloatArray, counts: IntArray) -> Iterator[tuple[str, IntArray]]:
        """Yield up to `QUANTILE_BIN_COUNT` value ranges with about equal row counts. Equal values share a range.

        `values` are the sorted distinct values, and `counts` their row counts.
        """
        bin_indices = (QUANTILE_BIN_COUNT * (np.cumsum(counts) - counts / 2) / counts.sum()).astype(np.int64)
        for bin_index in np.unique(bin_indices):
            bounds = values[bin_indices == bin_index][[0, -1]]
            name = " to ".join(dict.fromkeys(map(format_value, self.column.decode(bounds))))
            yield name, np.flatnonzero((bounds[0] <= self.feature_values) & (self.feature_values <= bounds[1]))
