"""A table fitted without a target, which serves neighbor search, outlier scoring and imputation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearkin._errors import Message, NearkinError, build_variant_message, check_choice
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.parallel import resolve_thread_count
from nearkin._schema.inference import infer_column_types, infer_schema
from nearkin._schema.schema import Schema, TableOptions
from nearkin._search.duplicates import find_duplicates
from nearkin._search.metrics.exact_distance import TermType
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.constraints import Queries
from nearkin._store.filtering.filter import Filter, resolve_conditions
from nearkin._store.metric import SCALES, ColumnMetric, resolve_column_weights
from nearkin._store.records import StoredRows
from nearkin._store.row_store import RowStore
from nearkin._table.frames import to_table
from nearkin._table.table import Table, normalize_text
from nearkin._table.values import CellType, TypedValues
from nearkin._unsupervised.locations import find_remote_locations

# These import SciPy, which a neighbor search does not need.
if TYPE_CHECKING:
    from nearkin._unsupervised.imputation import ColumnImputer
    from nearkin._unsupervised.outliers import OutlierScorer

METRICS = ("euclidean", "manhattan", "gower")
FeatureWeights = Mapping[Any, float] | Sequence[float] | None
_N_NEIGHBORS_PARAMETER = build_variant_message(python_text="n_neighbors", cli_text="-k")


@dataclass(eq=False)
class StoredTable:
    """The encoded rows of a table without a target, and the fitted distance between them."""

    store: RowStore
    metric: ColumnMetric
    column_weights: FloatArray  # (n_columns,) the user's weight for each schema column

    @classmethod
    def fit(
        cls,
        X: object,
        options: TableOptions,
        feature_weights: FeatureWeights = None,
        metric: str = "euclidean",
        scale: str = "standard",
        n_jobs: int | None = None,
        detect_text: bool = True,
    ) -> Self:
        """Infer the schema of `X`, store its rows and fit the distance.

        If the table has only nearly unique labels, which would leave no feature, they are used as text columns.
        """
        table = to_table(X)
        check_settings(table, options, metric, scale, n_jobs)
        try:
            encoded = infer_schema(table, options, detect_text=detect_text, n_jobs=n_jobs)
        except NearkinError:
            if not (text_names := _find_fallback_text_columns(table, options)):
                raise
            encoded = infer_schema(table, replace(options, text=text_names), n_jobs=n_jobs)
        store = RowStore(encoded.schema, StoredRows.from_encoded_table(encoded), n_jobs=n_jobs)
        # Weights of auto-excluded columns apply only to record linkage.
        if isinstance(feature_weights, Mapping):
            excluded_names = set(map(normalize_text, encoded.schema.auto_excluded_columns))
            feature_weights = {
                key: weight for key, weight in feature_weights.items() if normalize_text(str(key)) not in excluded_names
            }
        weights = resolve_column_weights(store.schema, feature_weights)
        return cls(
            store,
            ColumnMetric.fit(
                _compute_inlier_statistics(store), metric, p=2, scale=scale, feature_weights=feature_weights
            ),
            weights,
        )

    @property
    def schema(self) -> Schema:
        return self.store.schema

    def with_schema(self, schema: Schema) -> Self:
        """Return a copy with `schema`, which extends the stored schema with the unseen labels of some queries."""
        return replace(self, store=self.store.create_variant(schema=schema))

    def with_compared_columns(self, is_compared: BoolArray) -> Self:
        """Return a copy whose distance uses only the columns in the mask `is_compared`, shape (n_columns,)."""
        distance = replace(self.metric.distance, factors=self.metric.distance.factors * is_compared)
        if not distance.factors.any():
            raise NearkinError("None of the given columns counts in the distance, so there is nothing to compare.")
        return replace(self, metric=replace(self.metric, distance=distance))

    def build_queries(self, query_features: FloatArray | None, among: Filter | None = None) -> Queries:
        """Build `Queries` restricted by the filter `among`.

        If `query_features` is None, the queries are the stored rows, each excluding itself and its group.
        """
        queries = Queries.from_stored_rows(self.store.rows) if query_features is None else Queries(query_features)
        return queries.with_conditions(resolve_conditions(among, self.store))

    def find_neighbors(self, queries: Queries, n_neighbors: int) -> tuple[FloatArray, IntArray]:
        """Return the distances and row ids of each query's nearest rows, both of shape (n_queries, n_neighbors).

        A non-categorical column that is missing in a query is left out of that query's distance.
        """
        if isinstance(n_neighbors, bool) or not isinstance(n_neighbors, Integral) or n_neighbors < 1:
            raise NearkinError(
                Message(_N_NEIGHBORS_PARAMETER, f" must be a whole number, 1 or more, not {n_neighbors!r}.")
            )
        if n_neighbors > self.store.row_count:
            raise NearkinError(
                Message(
                    _N_NEIGHBORS_PARAMETER, f" is {n_neighbors}, but the table has only {self.store.row_count} rows."
                )
            )
        # Any difference assumed for a query's missing value would favor rows near the column's mean, so each pattern of
        # missing values gets its own search. A missing category differs equally from every row, and needs none.
        distance = self.metric.distance
        is_ignored = np.isnan(queries.features) & (distance.terms != TermType.CATEGORY) & (distance.factors > 0)
        if not is_ignored.any():
            return self.store.find_nearest_rows(self.metric, queries, int(n_neighbors))
        distances = np.empty((len(is_ignored), n_neighbors))
        row_ids = np.empty((len(is_ignored), n_neighbors), np.int64)
        pattern_indices, first_queries = find_duplicates(
            np.logical_or.reduceat(is_ignored, self._span_starts, axis=1) * 1.0
        )
        query_groups = np.split(
            np.argsort(pattern_indices, kind="stable"), np.cumsum(np.bincount(pattern_indices))[:-1]
        )
        for query_indices, first_query in zip(query_groups, first_queries, strict=True):
            is_compared = np.repeat(
                ~np.logical_or.reduceat(is_ignored[first_query], self._span_starts), list(map(len, self.schema.spans))
            )
            metric = (
                self.with_compared_columns(is_compared).metric if distance.factors[is_compared].any() else self.metric
            )
            distances[query_indices], row_ids[query_indices] = self.store.find_nearest_rows(
                metric, queries.take(query_indices), int(n_neighbors)
            )
        return distances, row_ids

    @cached_property
    def _span_starts(self) -> list[int]:
        return [span.start for span in self.schema.spans]

    @cached_property
    def outlier_scorer(self) -> "OutlierScorer":
        from nearkin._unsupervised.outliers import OutlierScorer

        return OutlierScorer(self.store, self.column_weights)

    @cached_property
    def imputer(self) -> "ColumnImputer":
        from nearkin._unsupervised.imputation import ColumnImputer

        return ColumnImputer(self.store, self.column_weights)


def check_settings(table: Table, options: TableOptions, metric: str, scale: str, n_jobs: int | None) -> None:
    """Validate `metric`, `scale` and `n_jobs`, and check `options` against the column names, without reading cells."""
    resolve_thread_count(n_jobs)
    check_choice("metric", metric, METRICS)
    check_choice("scale", scale, SCALES)
    empty_column = TypedValues(CellType.NUMBER, np.empty(0))
    infer_column_types(
        Table(table.names, 0, lambda _: empty_column, table.has_column_names, file_name=table.file_name), options
    )


def list_nearly_unique(excluded_columns: dict[str, str]) -> list[str]:
    """Return the names in `excluded_columns` (name to reason) that were excluded for having nearly unique labels."""
    return [name for name, reason in excluded_columns.items() if reason.endswith("nearly every row differs")]


def _find_fallback_text_columns(table: Table, options: TableOptions) -> list[str]:
    """Return the columns to use as text if `table` has only text and nearly unique labels, and otherwise []."""
    try:
        fitted_columns, excluded_columns = infer_column_types(table, options)
    except NearkinError:
        return []
    return (
        [*fitted_columns, *list_nearly_unique(excluded_columns)]
        if all(column.is_text for column, _ in fitted_columns.values())
        else []
    )


def _compute_inlier_statistics(store: RowStore) -> ColumnStatistics:
    """Compute column statistics without remote locations, such as (0, 0), which would inflate the location's scale."""
    features = store.rows.features
    for span in store.schema.spans:
        if (
            store.schema.columns[span.start].is_latitude
            and (is_remote := find_remote_locations(features[:, span])).any()
        ):
            features = features.copy()
            features[is_remote, span.start : span.stop] = np.nan
    return store.statistics if features is store.rows.features else ColumnStatistics(store.schema, features)
