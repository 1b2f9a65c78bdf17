"""The unique rows that a filter allows, sorted so that each query's candidates form one contiguous range."""

import math

import numpy as np

from nearkin._schema.schema import Schema
from nearkin._search.cpu.point_space import sample_quasirandom_indices
from nearkin._search.cpu.range_search import RELATIVE_TOLERANCE, CandidateRanges, ValueWindows
from nearkin._search.metrics.exact_distance import TermType
from nearkin._search.metrics.haversine import EARTH_RADIUS
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.conditions import (
    Conditions,
    RowIdCondition,
    SameValueCondition,
    ValueCondition,
    WindowCondition,
    convert_precision,
    is_float32_column,
)
from nearkin._store.unique_rows import UniqueRows

KM_PER_DEGREE = math.radians(EARTH_RADIUS)
SAMPLE_SIZE = 256  # rows from which a window's selectivity is estimated


class FilteredRows:
    """The unique rows that satisfy a filter's query-independent conditions, sorted for range queries.

    `order` lists their indices, sorted by key (an integer that identifies the values in the `same` columns) and then by
    the column of the most selective window. `ranks` is the inverse of `order`, with -1 for an excluded row.
    """

    def __init__(self, unique_rows: UniqueRows, conditions: Conditions, schema: Schema) -> None:
        self._same_columns = [
            condition.column_index for condition in conditions if isinstance(condition, SameValueCondition)
        ]
        self._window_columns, self.windows = _build_windows(
            [condition for condition in conditions if isinstance(condition, WindowCondition)], schema
        )
        self.windows = _widen_float32_windows(self.windows, unique_rows.features[:, self._window_columns])
        self._is_float32 = {
            column_index: is_float32_column(unique_rows.features[:, column_index])
            for column_index in self._same_columns
        }
        allowed_mask = np.ones(len(unique_rows), np.bool_)
        for condition in conditions:
            if isinstance(condition, RowIdCondition):
                unique_rows = unique_rows.filter_members(condition.compute_allowed_mask(unique_rows.rows.row_ids))
                allowed_mask &= np.bincount(unique_rows.inverse_indices + 1, minlength=len(unique_rows) + 1)[1:] > 0
            elif isinstance(condition, ValueCondition):
                allowed_mask &= condition.compute_allowed_mask(unique_rows.features)
        for column_index in (*self._same_columns, *self._window_columns):
            allowed_mask &= ~np.isnan(unique_rows.features[:, column_index])
        self.unique_rows, indices = unique_rows, np.flatnonzero(allowed_mask)
        self._sort_window = self._find_most_selective_window(indices)
        self._sort_values = np.zeros(len(indices))
        if self._sort_window is not None:
            values = unique_rows.features[indices, self._window_columns[self._sort_window]]
            value_order = np.argsort(values)
            indices, self._sort_values = indices[value_order], values[value_order]
        self._key_tables: list[tuple[FloatArray, IntArray]] = []
        keys = self._fit_keys(indices)
        key_order = np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")
        # key * row count + rank of the sort value, so that one binary search finds both.
        self._composite_keys = keys[key_order] * len(indices) + key_order
        self.order = indices[key_order]
        self._window_values = unique_rows.features[self.order[:, None], self._window_columns]
        # The extra last entry maps the padding index -1 to -1.
        self.ranks = np.full(len(unique_rows) + 1, -1)
        self.ranks[self.order] = np.arange(len(self.order))

    def find_query_ranges(self, query_features: FloatArray) -> tuple[IntArray, CandidateRanges]:
        """Return each query's key, and its range of candidate rows under the filter.

        The key is -1, and the range is empty, if no row has the query's values in the `same` columns.
        """
        keys = np.zeros(len(query_features), np.int64)
        for column_index, (values, key_code_pairs) in zip(self._same_columns, self._key_tables, strict=True):
            codes = _find_sorted_indices(values, query_features[:, column_index])
            if (is_absent := codes < 0).any():
                codes[is_absent] = _find_sorted_indices(
                    values, convert_precision(query_features[is_absent, column_index], self._is_float32[column_index])
                )
            keys = np.where(
                (keys < 0) | (codes < 0), -1, _find_sorted_indices(key_code_pairs, keys * len(values) + codes)
            )
        return keys, self.find_window_ranges(
            keys, np.ascontiguousarray(query_features[:, self._window_columns]), self.windows
        )

    def find_window_ranges(self, keys: IntArray, query_values: FloatArray, windows: ValueWindows) -> CandidateRanges:
        """Return, for each query, a range of `order` that contains all rows with its key within `windows`.

        `query_values` has shape (n_queries, n_window_columns). A range is narrowed by the sort window only, so it is a
        superset. It is empty for a key of -1 or a missing value.
        """
        row_count = len(self.order)
        start_ranks, stop_ranks = np.zeros(len(keys), np.int64), np.full(len(keys), row_count)
        if self._sort_window is not None:
            centers, limit = query_values[:, self._sort_window], _get_window_radius(windows, self._sort_window)
            # The radius is slightly too wide on purpose: the exact window test is applied afterwards.
            radius = (limit + 4 * RELATIVE_TOLERANCE * np.abs(centers)) * (1 + 1e-9)
            start_ranks = np.searchsorted(self._sort_values, centers - radius)
            stop_ranks = np.searchsorted(self._sort_values, centers + radius, side="right")
        starts, stops = (
            np.searchsorted(self._composite_keys, keys * row_count + value_ranks)
            for value_ranks in (start_ranks, stop_ranks)
        )
        is_empty = (keys < 0) | np.isnan(query_values).any(axis=1)
        return CandidateRanges(
            row_order=self.order,
            stored_values=self._window_values,
            windows=windows,
            query_values=query_values,
            starts=starts,
            stops=np.where(is_empty, starts, stops),
        )

    def _fit_keys(self, indices: IntArray) -> IntArray:
        """Return the key of each unique row in `indices`, and fill `_key_tables` for looking up queries' keys.

        Keys are factorized again after each `same` column, so they stay below the row count and cannot overflow.
        """
        keys = np.zeros(len(indices), np.int64)
        for column_index in self._same_columns:
            values, codes = _factorize_values(self.unique_rows.features[indices, column_index])
            key_code_pairs, keys = (
                _factorize_values(keys * len(values) + codes) if self._key_tables else (np.arange(len(values)), codes)
            )
            self._key_tables.append((values, key_code_pairs))
        return keys

    def _find_most_selective_window(self, indices: IntArray) -> int | None:
        """Return the index of the window that passes the fewest pairs in a sample of the unique rows `indices`.

        Only numbers and latitudes are considered, as a cyclic column has no linear order. Return None if there are
        none.
        """
        sample = self.unique_rows.features[indices[sample_quasirandom_indices(len(indices), SAMPLE_SIZE)]]

        def count_passing_pairs(window_index: int) -> int:
            values = sample[:, self._window_columns[window_index]]
            return int(
                np.count_nonzero(np.abs(values - values[:, None]) <= _get_window_radius(self.windows, window_index))
            )

        sortable_indices = np.flatnonzero(np.isin(self.windows.terms, (TermType.NUMBER, TermType.LATITUDE)))
        return min(sortable_indices.tolist(), key=count_passing_pairs, default=None)


def _build_windows(conditions: list[WindowCondition], schema: Schema) -> tuple[IntArray, ValueWindows]:
    """Return the indices of the columns in `conditions`, and their windows.

    A location comes last, because it is the slowest to test.
    """
    conditions = sorted(conditions, key=lambda condition: schema.columns[condition.column_index].is_latitude)
    limits = {
        column_index: condition.limit
        for condition in conditions
        for column_index in schema.get_span(condition.column_index)
    }
    columns = [schema.columns[column_index] for column_index in limits]
    terms = np.array([TermType[column.distance_term.upper()] for column in columns], np.int8)
    periods = np.array([column.period for column in columns], np.float64)
    return np.array(list(limits), np.int64), ValueWindows(terms, periods, np.array(list(limits.values()), np.float64))


def _widen_float32_windows(windows: ValueWindows, stored_values: FloatArray) -> ValueWindows:
    """Return `windows` with each float32 column's rounding error added to its limit, so a value at the limit passes.

    `stored_values` has shape (n_rows, n_window_columns).
    """
    limits = windows.limits.copy()
    for index, values in enumerate(stored_values.T):
        if windows.terms[index] == TermType.NUMBER and is_float32_column(values):
            limits[index] += np.finfo(np.float32).eps * np.nanmax(np.abs(values))
    return windows._replace(limits=limits)


def _get_window_radius(windows: ValueWindows, window_index: int) -> float:
    """Return the limit of one window in its column's encoded units: degrees, not km, for a latitude."""
    return float(windows.limits[window_index]) / (
        KM_PER_DEGREE if windows.terms[window_index] == TermType.LATITUDE else 1
    )


def _factorize_values(values: np.ndarray) -> tuple[np.ndarray, IntArray]:
    """Return the same as `np.unique(values, return_inverse=True)`, but faster."""
    distinct_values = np.unique(values)
    return distinct_values, np.searchsorted(distinct_values, values)


def _find_sorted_indices(sorted_values: np.ndarray, values: np.ndarray) -> IntArray:
    """Return the index of each of `values` in `sorted_values`, or -1 if it is absent."""
    indices = np.searchsorted(sorted_values, values)
    return np.where(np.searchsorted(sorted_values, values, side="right") > indices, indices, -1)
