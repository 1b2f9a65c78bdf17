"""`RowStore`: the stored rows, and the statistics, groupings and indexes derived from them."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.lru_cache import LRUCache
from nearkin._schema.schema import Schema
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.constraints import Queries
from nearkin._store.duplicate_records import DuplicateRecordRule
from nearkin._store.embedding import Embedding
from nearkin._store.feature_sets import FeatureSets
from nearkin._store.forecast_origins import assign_forecast_origins, find_forecast_origins
from nearkin._store.imputation.imputer import ImputationPolicy, QueryImputer
from nearkin._store.neighbor_index import LocalIndex, NeighborBatch, RowIndex
from nearkin._store.records import UNBOUNDED, StoredRows, TargetBounds, count_rows_by_class, is_within_bounds
from nearkin._store.repeats import RepeatedLabels, RepeatSets
from nearkin._store.row_lookup import MatchQuery, RowIdLookup, RowMatcher, RowMatches
from nearkin._store.unique_rows import UniqueRows

MAX_CACHED_IMPUTERS = 4


@dataclass(eq=False)
class RowStore:
    """Stored rows with their search settings, and caches of everything derived from them.

    The fields are never mutated, so no cache becomes stale. The distributed stores override the methods.
    """

    schema: Schema
    rows: StoredRows
    class_count: int = 0  # 0 for regression. Rows of different classes are never merged.
    algorithm: str = "auto"
    n_jobs: int | None = None
    target_bounds: TargetBounds = UNBOUNDED  # A row whose target is outside them is stored, but is never a neighbor.
    dropped_range: FloatArray | None = None  # (2, n_columns): the minima and maxima of rows dropped by condensing
    base_store: "RowStore | None" = field(default=None, repr=False)  # the store whose caches a variant shares

    def __post_init__(self) -> None:
        # An index lives while a model references it. The latest is also kept, for reuse by the next model.
        self._indexes: WeakValueDictionary[tuple[Embedding, bool], RowIndex] = WeakValueDictionary()
        self._latest_index: RowIndex | None = None
        self._unique_rows_cache: WeakValueDictionary[bool, UniqueRows] = WeakValueDictionary()
        self._imputers: LRUCache[tuple[ImputationPolicy, bytes], QueryImputer] = LRUCache(MAX_CACHED_IMPUTERS)

    def create_variant(
        self,
        *,
        schema: Schema | None = None,
        rows: StoredRows | None = None,
        algorithm: str | None = None,
        n_jobs: int | None = None,
        target_bounds: TargetBounds | None = None,
    ) -> Self:
        """Return a store of the same features with other settings or groups, sharing this one's statistics.

        `rows` must have the same features as `self.rows`. An argument that is None keeps this store's value.
        """
        return replace(
            self,
            schema=self.schema if schema is None else schema,
            rows=self.rows if rows is None else rows,
            algorithm=algorithm or self.algorithm,
            n_jobs=n_jobs or self.n_jobs,
            target_bounds=target_bounds or self.target_bounds,
            base_store=self.base_store or self,
        )

    def with_rows(
        self,
        rows: StoredRows,
        *,
        schema: Schema | None = None,
        class_count: int | None = None,
        dropped_range: FloatArray | None = None,
    ) -> Self:
        """Return a store of different `rows`, which shares no cache. An argument that is None keeps its value."""
        return replace(
            self,
            schema=self.schema if schema is None else schema,
            rows=rows,
            class_count=self.class_count if class_count is None else class_count,
            dropped_range=self.dropped_range if dropped_range is None else dropped_range,
            base_store=None,
        )

    def with_added_rows(self, schema: Schema, new_rows: StoredRows, embedding: Embedding, merge_repeats: bool) -> Self:
        """Return a store with `new_rows` appended. Their targets must be within `target_bounds`.

        If this store has a cached local index for `embedding` and `merge_repeats`, it is extended rather than rebuilt.
        """
        store = self.with_rows(self.rows.with_appended_rows(new_rows), schema=schema)
        if isinstance(index := self._indexes.get((embedding, merge_repeats)), LocalIndex):
            store._cache_index(embedding, merge_repeats, index.with_added_rows(store.rows, new_rows, store.class_sizes))
        return store

    @property
    def row_count(self) -> int:
        """The total number of rows. In a distributed store, `rows` is only a subset of them."""
        return len(self.rows)

    @cached_property
    def class_sizes(self) -> FloatArray:
        """The number of rows in each class, shape (class_count,)."""
        return count_rows_by_class(self.rows, self.class_count)

    @property
    def inlier_mask(self) -> BoolArray | None:
        """A mask of the rows whose targets are within `target_bounds`, or None if those are unbounded."""
        return None if self.target_bounds == UNBOUNDED else is_within_bounds(self.target_bounds, self.rows.targets)

    @property
    def inlier_rows(self) -> StoredRows:
        """The rows whose targets are within `target_bounds`. Only these can be neighbors."""
        return self.rows if self.inlier_mask is None else self.rows.take(self.inlier_mask)

    @cached_property
    def statistics(self) -> ColumnStatistics:
        """The column statistics of the rows, including `dropped_range`."""
        if self.base_store is not None:
            return self.base_store.statistics
        features = self.rows.features
        return ColumnStatistics(
            self.schema, features if self.dropped_range is None else np.vstack([features, self.dropped_range])
        )

    def get_imputer(self, policy: ImputationPolicy, importances: FloatArray) -> QueryImputer:
        """Return the cached imputer that all variants of this store share. `importances` has shape (n_columns,)."""
        if self.base_store is not None:
            return self.base_store.get_imputer(policy, importances)
        imputer = QueryImputer(self.schema, self.rows, importances, policy, self.n_jobs)
        return self._imputers.get_or_create((policy, importances.tobytes()), lambda: imputer)

    @cached_property
    def forecast_origins(self) -> FloatArray:
        """The forecast origins of validation, in ascending order. There are none without a time column."""
        time_column = self.schema.time_index
        return np.empty(0) if time_column is None else find_forecast_origins(self.inlier_rows.features[:, time_column])

    def get_validation_queries(self, rows: StoredRows) -> Queries:
        """Return `rows` as queries that exclude their own row and group, and any rows after their forecast origin."""
        return self.apply_forecast_origins(Queries.from_stored_rows(rows))

    def apply_forecast_origins(self, queries: Queries) -> Queries:
        """Return `queries`, each limited to rows no later than the last forecast origin before its time.

        Without a time column, `queries` is returned unchanged.
        """
        if (time_column := self.schema.time_index) is None:
            return queries
        origins = assign_forecast_origins(queries.features[:, time_column], self.forecast_origins)
        return Queries(queries.features, replace(queries.constraints, forecast_origins=origins))

    @cached_property
    def feature_sets(self) -> FeatureSets:
        """The sets of rows with equal features. Variants with the same `rows` share them."""
        if self.base_store is not None and self.base_store.rows is self.rows:
            return self.base_store.feature_sets
        return FeatureSets(self.rows, self.n_jobs)

    @cached_property
    def is_repeated(self) -> BoolArray:
        """A mask of the rows whose features equal those of another row that could be their neighbor."""
        if self.base_store is not None:
            return self.base_store.is_repeated
        if self.schema.time_index is not None:  # Equal rows have equal times, and a neighbor must be earlier.
            return np.zeros(len(self.rows), np.bool_)
        return self.feature_sets.sizes[self.feature_sets.set_indices] > 1

    def with_training_groups(self) -> Self:
        """Return a store grouped so that held-out rows represent both new and repeated queries.

        Return `self` if the rows already have groups, or no set of repeats needs to be held out.
        """
        return self._training_variant or self

    @cached_property
    def _training_variant(self) -> Self | None:
        """The cached result of `with_training_groups`, or None in place of `self`."""
        if self.rows.groups is not None or not self.is_repeated.any():
            return None
        repeat_sets = RepeatSets.choose_held_out_sets(self.feature_sets, self.rows.compute_canonical_order(self.schema))
        return self.group_by_rule(repeat_sets) if len(repeat_sets.hashes) else None

    def with_duplicates_grouped(self) -> Self:
        """Return a store in which duplicate records share a cross-validation group, for leave-one-out queries.

        Return `self` if the rows already have groups, or have no duplicate records.
        """
        return self._duplicate_grouped_variant or self

    @cached_property
    def _duplicate_grouped_variant(self) -> Self | None:
        """The cached result of `with_duplicates_grouped`, or None in place of `self`."""
        rule = DuplicateRecordRule.from_feature_sets(self.feature_sets)
        return None if rule is None else self.group_by_rule(rule)

    def group_by_rule(self, rule: DuplicateRecordRule | RepeatSets | RepeatedLabels) -> Self:
        """Return a variant of this store whose rows have the groups that `rule` assigns."""
        return self.create_variant(rows=rule.assign_groups(self.rows))

    def get_rows_by_id(self, row_ids: IntArray) -> StoredRows:
        """Return the rows with `row_ids`, in that order. Every id must be a stored row's."""
        return self.rows.take(self.row_id_lookup.find_row_indices(row_ids))

    def has_row_ids(self, row_ids: IntArray) -> BoolArray:
        """Return a mask of the `row_ids` that are stored."""
        return self.row_id_lookup.find_row_indices(row_ids) >= 0

    def find_ids_by_label(self, row_labels: list[str]) -> dict[str, list[int]]:
        """Return the ids of the rows that have each of `row_labels`. Unmatched labels are omitted."""
        return self.rows.find_ids_by_label(row_labels)

    def iter_rows_by_id(self) -> Iterator[StoredRows]:
        """Yield all the rows in ascending order of id, in one or more chunks."""
        yield self.rows.take(self.row_id_lookup.order)

    @cached_property
    def row_id_lookup(self) -> RowIdLookup:
        return RowIdLookup(self.rows.row_ids)

    def may_have_match(self, features: FloatArray) -> bool:
        """Return False only if no row of `features` equals a stored row's: a cheap check before `match_rows`."""
        return self._matcher.has_any_match(features)

    def match_rows(self, match_query: MatchQuery) -> RowMatches:
        """Return the stored rows that equal each row of `match_query` in features, and in features and target."""
        return self._matcher.match_rows(match_query)

    @cached_property
    def _matcher(self) -> RowMatcher:
        return RowMatcher(self.rows)

    def get_index(self, embedding: Embedding, merge_repeats: bool = True) -> RowIndex:
        """Return the index of the rows under `embedding`, building and caching it if necessary.

        With `merge_repeats`, equal rows are indexed as one unique row.
        """
        index = self._indexes.get((embedding, merge_repeats)) or self._build_index(embedding, merge_repeats)
        return self._cache_index(embedding, merge_repeats, index)

    def _cache_index(self, embedding: Embedding, merge_repeats: bool, index: RowIndex) -> RowIndex:
        """Cache `index`, keep a strong reference to it as the latest index, and return it."""
        self._indexes[embedding, merge_repeats] = self._latest_index = index
        return index

    def _build_index(self, embedding: Embedding, merge_repeats: bool) -> RowIndex:
        """Build an index under `embedding`, reusing the unique rows of any live index with this `merge_repeats`."""
        unique_rows = self._unique_rows_cache.get(merge_repeats) or self._unique_rows_cache.setdefault(
            merge_repeats, self._build_unique_rows(merge_repeats)
        )
        return LocalIndex(
            unique_rows,
            embedding,
            class_sizes=self.class_sizes,
            schema=self.schema,
            algorithm=self.algorithm,
            n_jobs=self.n_jobs,
        )

    def _build_unique_rows(self, merge_repeats: bool) -> UniqueRows:
        return UniqueRows(
            self.rows,
            by_class=self.class_count > 0,
            merge_repeats=merge_repeats,
            inlier_mask=self.inlier_mask,
            n_jobs=self.n_jobs,
        )

    def get_unmerged_index(self, embedding: Embedding) -> RowIndex:
        """Return an index in which each unique row is a single row, in stored order."""
        merged_index = self._indexes.get((embedding, True))
        if isinstance(merged_index, LocalIndex) and len(merged_index.unique_rows) == len(self.rows):
            return merged_index
        return self.get_index(embedding, merge_repeats=False)

    def find_nearest_rows(self, embedding: Embedding, queries: Queries, k: int) -> tuple[FloatArray, IntArray]:
        """Return the distances and ids of the `k` nearest rows in the first space of `embedding`.

        Both have shape (n_queries, k), and are padded with inf and -1.
        """
        distances, row_ids = np.full((len(queries.features), k), np.inf), np.full((len(queries.features), k), -1)

        def record_neighbors(query_indices: IntArray, batch: NeighborBatch) -> BoolArray:
            neighbors, unique_rows = batch.neighbors[0], batch.unique_rows
            neighbor_ids = np.where(
                neighbors.indices < 0, -1, unique_rows.rows.row_ids[unique_rows.first_row_indices[neighbors.indices]]
            )
            distances[query_indices, : neighbor_ids.shape[1]], row_ids[query_indices, : neighbor_ids.shape[1]] = (
                neighbors.distances,
                neighbor_ids,
            )
            return np.ones(len(query_indices), np.bool_)

        self.get_unmerged_index(embedding).search_until_enough(queries, record_neighbors, [k])
        return distances, row_ids

    def __getstate__(self) -> dict[str, Any]:
        detached = replace(self, base_store=None)
        return {store_field.name: getattr(detached, store_field.name) for store_field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # joblib loads read-only arrays, for which Numba would recompile every kernel.
        vars(self).update(state)
        if not self.rows.features.flags.writeable:
            vars(self).update(deepcopy(state))
        self.__post_init__()
