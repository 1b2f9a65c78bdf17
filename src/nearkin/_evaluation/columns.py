"""Univariate association of each column with the target, and the column subsets that a comparison tries."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from nearkin._core.training_data import TrainingData
from nearkin._errors import NearkinError, suggest_name
from nearkin._evaluation.splits import EvaluationSet
from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray, IntArray, State
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._table.table import normalize_text

MAX_SINGLE_COLUMN_SETS = 5
MAX_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class ColumnSet:
    """A subset of a schema's columns, which projects schemas, features and rows onto itself."""

    full_schema: Schema = field(compare=False)
    column_indices: tuple[int, ...]

    @classmethod
    def from_indices(cls, full_schema: Schema, column_indices: Sequence[int]) -> Self:
        """Return the set of `column_indices` plus the time column, each expanded to its span.

        A span is a latitude with its longitude, or a text or vector column with its derived axes.
        """
        required_indices = {*column_indices, *([] if full_schema.time_index is None else [full_schema.time_index])}
        return cls(
            full_schema,
            tuple(
                sorted(
                    {
                        span_index
                        for column_index in required_indices
                        for span_index in full_schema.get_span(column_index)
                    }
                )
            ),
        )

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(self.full_schema.columns[column_index] for column_index in self.column_indices)

    @property
    def names(self) -> list[str]:
        """The names of the columns, excluding derived ones."""
        return [column.name for column in self.columns if not column.is_derived]

    @property
    def feature_count(self) -> int:
        """The number of spans other than the time column. A location counts as one."""
        return sum(
            self.full_schema.columns[column_index].span_length > 0
            for column_index in self.column_indices
            if column_index != self.full_schema.time_index
        )

    @property
    def is_single_numeric(self) -> bool:
        """Whether the set consists of exactly one continuous column."""
        return len(self.column_indices) == 1 and self.columns[0].is_continuous

    @property
    def label(self) -> str:
        """A short display name, such as "a + b" or "all 7 columns"."""
        names = self.names
        if len(names) == len(self.full_schema.source_columns) > 2:
            return f"all {len(names)} columns"
        return " + ".join(names if len(names) < 5 else [*names[:3], f"{len(names) - 3} more"])

    def project_schema(self, full_schema: Schema) -> Schema:
        """Return `full_schema` restricted to this set's columns, with its time index remapped."""
        time_index = None if full_schema.time_index is None else self.column_indices.index(full_schema.time_index)
        return replace(
            full_schema,
            columns=tuple(full_schema.columns[column_index] for column_index in self.column_indices),
            time_index=time_index,
        )

    def project_features(self, features: FloatArray) -> FloatArray:
        """Return this set's columns of the 2-D array `features`, without copying if the set has them all."""
        return (
            features
            if len(self.column_indices) == features.shape[1]
            else np.ascontiguousarray(features[:, self.column_indices])
        )

    def project_rows(self, rows: StoredRows) -> StoredRows:
        return replace(rows, features=self.project_features(rows.features))

    def project_training_data(self, training: TrainingData) -> TrainingData:
        """Return `training` with its schema and features restricted to this set's columns."""
        return replace(training, schema=self.project_schema(training.schema), rows=self.project_rows(training.rows))

    def project_evaluation_set(self, evaluation_set: EvaluationSet) -> EvaluationSet:
        """Return `evaluation_set` with its training data and rows restricted to this set's columns."""
        return replace(
            evaluation_set,
            data=self.project_training_data(evaluation_set.data),
            rows=self.project_rows(evaluation_set.rows),
        )


def resolve_column_sets(schema: Schema, sets: Sequence[Sequence[str]]) -> list[ColumnSet]:
    """Convert the user's lists of column names in `sets` to distinct column sets; raise for an unknown name.

    A schema column that no list names, such as a location declared by a table option, is added to every set.
    """
    indices_by_name = {normalize_text(column.name): column_index for column_index, column in enumerate(schema.columns)}
    for name in (name for names in sets for name in names if normalize_text(name) not in indices_by_name):
        raise NearkinError(f"Column {name!r} cannot be predicted from. {suggest_name(name, indices_by_name)}")
    column_sets = [
        ColumnSet.from_indices(schema, [indices_by_name[normalize_text(name)] for name in names]) for names in sets
    ]
    unnamed_indices = set(indices_by_name.values()).difference(*(columns.column_indices for columns in column_sets))
    return list(
        dict.fromkeys(
            ColumnSet.from_indices(schema, [*columns.column_indices, *unnamed_indices]) for columns in column_sets
        )
    )


def select_column_sets(schema: Schema, ranking: Sequence[int]) -> list[ColumnSet]:
    """Return the default column sets: the top `MAX_SINGLE_COLUMN_SETS` columns, each alone, then all columns.

    `ranking` holds column indices, best first. Duplicate sets are removed.
    """
    single_column_sets = dict.fromkeys(ColumnSet.from_indices(schema, [column_index]) for column_index in ranking)
    return list(
        dict.fromkeys(
            [
                *list(single_column_sets)[:MAX_SINGLE_COLUMN_SETS],
                ColumnSet.from_indices(schema, range(len(schema.columns))),
            ]
        )
    )


def sample_rows(rows: StoredRows, max_rows: int) -> StoredRows:
    """Return a deterministic random sample of at most `max_rows` rows, in their original order."""
    if len(rows) <= max_rows:
        return rows
    return rows.take(np.sort(sample_evenly(np.random.default_rng(0).permutation(len(rows)), max_rows)))


def compute_explained_variance_ratios(schema: Schema, rows: StoredRows, class_count: int) -> FloatArray:
    """Return the adjusted R² of predicting the target from the bins of each column alone, shape `(n_columns,)`.

    At most `MAX_SAMPLE_ROWS` rows are used, unweighted. A latitude and its longitude share the ratio of a 2-D grid. A
    column with derived axes gets the maximum over itself and them. `class_count` is 0 for regression.
    """
    rows = sample_rows(rows, MAX_SAMPLE_ROWS)
    bin_count, ratios = int(np.clip(np.sqrt(len(rows)), 2, 30)), np.zeros(len(schema.columns))
    for column_index, column in enumerate(schema.columns):
        codes = _assign_bins(rows.features[:, column_index], None if column.is_categorical else bin_count)
        if column.is_longitude:
            grid_size = max(2, bin_count // 3)
            latitude_codes = _assign_bins(rows.features[:, column_index - 1], grid_size)
            codes = latitude_codes * (grid_size + 1) + _assign_bins(rows.features[:, column_index], grid_size)
            ratios[column_index - 1] = _compute_adjusted_r2(codes, rows.targets, class_count)
        ratios[column_index] = _compute_adjusted_r2(codes, rows.targets, class_count)
        parent_index = schema.parent_indices[column_index]
        ratios[parent_index] = max(ratios[parent_index], ratios[column_index])
    return ratios


def summarize_columns(
    schema: Schema, rows: StoredRows, class_count: int, explained_variance_ratios: FloatArray
) -> list[State]:
    """Return a summary dict for each non-derived column, by descending `explained_variance_ratios`.

    The Pearson correlation with the target is None for classification and for unordered or periodic columns.
    """
    summaries = []
    for column_index in np.argsort(-explained_variance_ratios, kind="stable"):
        if (column := schema.columns[column_index]).is_derived:
            continue
        has_correlation = not class_count and not (column.accepts_new_levels or column.period)
        summaries.append(
            {
                "name": column.name,
                "kind": str(column.type_name),
                "strength": float(explained_variance_ratios[column_index]),
                "correlation": _compute_correlation(rows.features[:, column_index], rows.targets)
                if has_correlation
                else None,
                "missing": int(np.isnan(rows.features[:, column_index]).sum()),
            }
        )
    return summaries


def _assign_bins(feature_values: FloatArray, bin_count: int | None) -> IntArray:
    """Return each value's quantile bin code, consecutive from 0. NaN gets a code of its own.

    Each distinct value is a bin if `bin_count` is None or there are at most `bin_count` of them.
    """
    present_values = feature_values[~np.isnan(feature_values)]
    if bin_count is not None and len(np.unique(present_values)) > bin_count:
        edges = np.quantile(present_values, np.arange(1, bin_count) / bin_count, method="lower")
        feature_values = np.where(np.isnan(feature_values), np.nan, np.searchsorted(edges, feature_values))
    return np.unique(feature_values, return_inverse=True)[1]


def _compute_adjusted_r2(codes: IntArray, targets: FloatArray, class_count: int) -> float:
    """Return the adjusted R² of predicting `targets` by the mean of each bin in `codes`, clipped below at 0.

    Classes are one-hot encoded. The result is 0 if the target is constant or every bin has one row.
    """
    bin_sizes, row_count = np.bincount(codes), len(codes)
    if class_count:  # Sums of squares of the one-hot targets, added over the classes.
        bin_class_codes, counts = np.unique(codes * class_count + targets.astype(np.int64), return_counts=True)
        total_sum_squares = row_count - (np.bincount(targets.astype(np.int64)) ** 2).sum() / row_count
        residual_sum_squares = row_count - (counts**2 / bin_sizes[bin_class_codes // class_count]).sum()
    else:
        means = np.bincount(codes, targets) / np.maximum(bin_sizes, 1)
        total_sum_squares = ((targets - targets.mean()) ** 2).sum()
        residual_sum_squares = ((targets - means[codes]) ** 2).sum()
    degrees_of_freedom = row_count - np.count_nonzero(bin_sizes)
    return (
        max(0.0, 1 - residual_sum_squares / degrees_of_freedom / (total_sum_squares / (row_count - 1)))
        if degrees_of_freedom and total_sum_squares > 0
        else 0.0
    )


def _compute_correlation(feature_values: FloatArray, targets: FloatArray) -> float | None:
    """Return the Pearson correlation over non-missing rows, or None with under 3 rows or a constant input."""
    is_present = ~np.isnan(feature_values)
    x, y = feature_values[is_present], targets[is_present]
    if len(x) < 3 or not np.ptp(x) or not np.ptp(y):
        return None
    return float(np.corrcoef(x / np.ptp(x), y / np.ptp(y))[0, 1])
