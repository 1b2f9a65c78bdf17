"""Scatter-gather of the candidate neighbor rows of a batch of queries from the shards.

    route   Use bounding boxes to find the shards that could contain a neighbor of each query.
    search  Find each shard's nearest unique rows. Only their distances and indices are transferred.
    select  Keep the unique rows that are among the nearest across all the shards.
    fetch   Transfer the member rows of those.
    merge   Concatenate them, to fill an ordinary store.

Extra rows never change a vote, and the radius of a vote among a subset of the rows is at least that of the vote among
all. So each step may return a superset, and a model of the merged rows predicts exactly as a model of all rows would.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from dask.delayed import Delayed

from nearkin._methods.knn.voting import TIE_TOLERANCE
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.constraints import Queries
from nearkin._store.embedding import Embedding
from nearkin._store.imputation.imputer import ImputationPolicy, QueryImputer
from nearkin._store.neighbor_index import BatchHandler, NeighborBatch, RowIndex
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._store.row_store import RowStore
from nearkin._store.unique_rows import UniqueRows
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._shard import (
    EMPTY_INDICES,
    GatherRequest,
    PooledRepeats,
    Shard,
    ShardBounds,
    ShardCandidates,
    merge_rows_by_id,
)

ROUTING_SAMPLE_SIZE = 4096  # rows from which the router bounds each query's neighbor radius
MAX_BATCH_VALUES = 1 << 22  # array elements in the rows gathered for one batch
MIN_BATCH_SIZE = 2048  # With fewer queries, scheduling would cost more than searching.


class GatheredRows(NamedTuple):
    """The rows fetched from all the shards, sorted by id, and the statistics of repeats that were not sent."""

    rows: StoredRows
    pooled_repeats: list[PooledRepeats]


@dataclass(eq=False, kw_only=True)
class GatheredStore(RowStore):
    """A subset of a sharded table's rows, with the statistics of the whole table.

    For the queries that the rows were gathered for, it gives the same results as the whole table.
    """

    global_row_count: int
    global_class_sizes: FloatArray
    global_statistics: ColumnStatistics
    pooled_repeats: Sequence[PooledRepeats] = ()
    global_imputer: QueryImputer | None = None

    def with_gathered_rows(self, gathered: GatheredRows) -> "GatheredStore":
        """Return a copy of this store whose rows and pooled repeats are replaced by those of `gathered`."""
        return replace(self, rows=gathered.rows, pooled_repeats=gathered.pooled_repeats)

    @property
    def row_count(self) -> int:
        return self.global_row_count

    @cached_property
    def class_sizes(self) -> FloatArray:
        return self.global_class_sizes

    @cached_property
    def statistics(self) -> ColumnStatistics:
        return self.global_statistics

    def get_imputer(self, policy: ImputationPolicy, importances: FloatArray) -> QueryImputer:
        """Return `global_imputer` if it is set, so that donors do not depend on which rows were gathered."""
        return self.global_imputer or super().get_imputer(policy, importances)

    def with_duplicates_grouped(self) -> Self:
        """Return `self`: duplicate records are detected for the whole table, and gathered with their groups."""
        return self

    def _build_unique_rows(self, merge_repeats: bool) -> UniqueRows:
        """Deduplicate the gathered rows, and add `pooled_repeats` to their stats."""
        unique_rows = super()._build_unique_rows(merge_repeats)
        if self.pooled_repeats:
            row_ids, stats = map(np.concatenate, zip(*self.pooled_repeats, strict=True))
            unique_rows.add_pooled_repeats(self.row_id_lookup.find_row_indices(row_ids), stats)
        return unique_rows


@dataclass(frozen=True)
class ShardSet:
    """The shards of a table on the workers, indexed under one embedding, with their query router."""

    persisted_shards: list[Delayed]  # each a `Shard`
    router: Delayed  # a `_QueryRouter`
    row_count: int

    @classmethod
    def from_shard_rows(
        cls,
        shard_rows: list[Delayed],
        row_count: int,
        sample_store: RowStore,
        embedding: Embedding,
        merge_repeats: bool,
    ) -> "ShardSet":
        """Persist a `Shard` for each `StoredRows` task in `shard_rows`, and broadcast a router of their bounds.

        `sample_store` is a local store of a sample of all `row_count` rows. It supplies the shards' settings and the
        router's sample.
        """
        template = tasks.broadcast_value(
            (sample_store.with_rows(sample_store.rows.take(EMPTY_INDICES)), embedding, merge_repeats)
        )
        persisted_shards = tasks.persist_tasks(
            [tasks.create_task(_create_shard, rows, template, name=tasks.SHARD_TASK_PREFIX) for rows in shard_rows]
        )
        shard_bounds = tasks.compute_tasks(
            [tasks.create_shard_task(Shard.compute_bounds, shard) for shard in persisted_shards]
        )
        routing_store = sample_store.with_rows(
            sample_store.rows.take(sample_evenly(np.arange(len(sample_store.rows)), ROUTING_SAMPLE_SIZE))
        )
        return cls(
            persisted_shards,
            tasks.broadcast_value(_QueryRouter(routing_store, embedding, merge_repeats, shard_bounds)),
            row_count,
        )

    def compute_batch_size(self, n_neighbors: int, column_count: int) -> int:
        """Return the number of queries to gather for at once, if each needs `n_neighbors` unique rows."""
        # The gathered rows are searched again, so they should be a small fraction of the table.
        preferred_size = max(MIN_BATCH_SIZE, self.row_count // (32 * n_neighbors))
        return max(1, min(preferred_size, MAX_BATCH_VALUES // (n_neighbors * (column_count + 8))))

    def gather_rows(self, request: Delayed) -> Delayed:
        """Return a task that computes the `GatheredRows` for `request`, a task that computes a `GatherRequest`."""
        routing_mask = tasks.create_task(_QueryRouter.route_queries, self.router, request)
        shard_candidates = [
            tasks.create_shard_task(_search_shard, shard, request, routing_mask, shard_index)
            for shard_index, shard in enumerate(self.persisted_shards)
        ]
        selected_indices = tasks.create_task(_select_candidates, request, shard_candidates)
        fetched = [
            tasks.create_shard_task(_fetch_shard_rows, shard, request, selected_indices, shard_index)
            for shard_index, shard in enumerate(self.persisted_shards)
        ]
        return tasks.create_task(_merge_fetched_rows, fetched)


def search_once(
    index: RowIndex, queries: Queries, handle_batch: BatchHandler, neighbor_counts: Sequence[int]
) -> BoolArray:
    """Search `index` once, and return the mask of the `queries` for which `handle_batch` had enough neighbors."""
    batches = index.search_once(queries, np.arange(len(queries.features)), handle_batch, neighbor_counts)
    return np.concatenate([np.empty(0, np.bool_), *(has_enough for _, has_enough in batches)])


@dataclass(frozen=True)
class _QueryRouter:
    """Prunes the shards that cannot contain a neighbor of a query."""

    sample_store: RowStore  # a few stored rows, whose distances are upper bounds on those of the true neighbors
    embedding: Embedding
    merge_repeats: bool
    shard_bounds: list[ShardBounds]

    def route_queries(self, request: GatherRequest) -> BoolArray:
        """Return a mask, shape (n_shards, n_queries), of the shards in which each query must be searched.

        A shard is pruned if, in every space, its lower bound exceeds the query's neighbor radius among the sample rows.
        It is also pruned if there is a time column and none of its rows is earlier than the query.
        """
        features, embedding, time_column = request.queries.features, self.embedding, self.sample_store.schema.time_index
        routing_mask = np.zeros((len(self.shard_bounds), len(features)), np.bool_)
        if not len(features):
            return routing_mask
        lower_bounds = [
            np.array(
                [
                    shard_bound.boxes[space].compute_lower_bounds(coordinates, distance)
                    for shard_bound in self.shard_bounds
                ]
            )
            for space, (coordinates, distance) in enumerate(
                zip(embedding.embed_rows(features).coordinates, embedding.distances, strict=True)
            )
        ]
        prunable_indices = np.flatnonzero(np.all(lower_bounds, axis=0).any(axis=0))
        radii = np.full((len(lower_bounds), len(features)), np.inf)

        def record_radii(query_indices: IntArray, batch: NeighborBatch) -> BoolArray:
            for radius, neighbors, n_neighbors in zip(radii, batch.neighbors, request.neighbor_counts, strict=True):
                if neighbors.distances.shape[1] >= n_neighbors:
                    radius[prunable_indices[query_indices]] = _sort_distinct_distances(neighbors.distances)[
                        :, n_neighbors - 1
                    ]
            return np.ones(len(query_indices), np.bool_)

        self.sample_store.get_index(embedding, self.merge_repeats).search_until_enough(
            request.queries.take(prunable_indices),
            record_radii,
            [2 * n_neighbors for n_neighbors in request.neighbor_counts],
        )
        for bounds, radius in zip(lower_bounds, radii, strict=True):
            routing_mask |= bounds <= radius
        if time_column is not None:
            routing_mask &= (
                np.array([[shard_bound.min_time] for shard_bound in self.shard_bounds]) < features[:, time_column]
            )
        return routing_mask


def _sort_distinct_distances(distances: FloatArray) -> FloatArray:
    """Return each row of `distances` sorted, with ties (within TIE_TOLERANCE) kept once, and padded with inf.

    A vote among k neighbors uses no row beyond the k-th distinct distance.
    """
    distinct_distances = np.sort(distances, axis=1)
    distinct_distances[:, 1:][distinct_distances[:, 1:] <= distinct_distances[:, :-1] * (1 + TIE_TOLERANCE)] = np.inf
    return np.sort(distinct_distances, axis=1)


def _create_shard(rows: StoredRows, template: tuple[RowStore, Embedding, bool]) -> Shard:
    """Return a `Shard` of `rows`. `template` is (an empty store with the settings, embedding, merge_repeats)."""
    store, embedding, merge_repeats = template
    return Shard(store.with_rows(rows), embedding, merge_repeats)


def _search_shard(shard: Shard, request: GatherRequest, routing_mask: BoolArray, shard_index: int) -> ShardCandidates:
    """Return the shard's candidates for the queries that `routing_mask[shard_index]` routes to it."""
    return shard.find_candidates(request, np.flatnonzero(routing_mask[shard_index]))


def _select_candidates(request: GatherRequest, shard_candidates: list[ShardCandidates]) -> list[IntArray]:
    """Return, for each shard, the indices of the unique rows to fetch.

    They are its `extra_indices`, and its candidates that are within some query's k-th distinct distance across all the
    shards, where k is the space's entry in `request.neighbor_counts`.
    """
    selected_indices = [[candidates.extra_indices] for candidates in shard_candidates]
    searched_shards = [
        (candidates, shard_indices)
        for candidates, shard_indices in zip(shard_candidates, selected_indices, strict=True)
        if len(candidates.query_indices)
    ]
    for space, n_neighbors in enumerate(request.neighbor_counts):
        distinct_distances = np.full((len(request.queries.features), n_neighbors), np.inf)
        for candidates, _ in searched_shards:
            distinct_distances[candidates.query_indices] = _sort_distinct_distances(
                np.hstack([distinct_distances[candidates.query_indices], candidates.distances[space]])
            )[:, :n_neighbors]
        for candidates, shard_indices in searched_shards:
            indices = candidates.indices[space]
            shard_indices.append(
                indices[
                    (candidates.distances[space] <= distinct_distances[candidates.query_indices, -1:]) & (indices >= 0)
                ]
            )
    return [np.unique(np.concatenate(shard_indices)) for shard_indices in selected_indices]


def _fetch_shard_rows(
    shard: Shard, request: GatherRequest, selected_indices: list[IntArray], shard_index: int
) -> tuple[StoredRows, PooledRepeats | None]:
    return shard.fetch_rows(request, selected_indices[shard_index])


def _merge_fetched_rows(fetched: list[tuple[StoredRows, PooledRepeats | None]]) -> GatheredRows:
    return GatheredRows(
        merge_rows_by_id([rows for rows, _ in fetched]),
        [pooled_repeats for _, pooled_repeats in fetched if pooled_repeats],
    )
