"""Batched neighbor search over stored rows, repeated with more neighbors until the caller has enough."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from nearkin._runtime.lru_cache import LRUCache
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._runtime.progress import report_progress
from nearkin._schema.schema import Schema
from nearkin._search.appendable import AppendableSearcher, append_rows, copy_with_capacity
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.conditions import Conditions
from nearkin._store.constraints import Queries
from nearkin._store.embedding import EmbeddedRows, Embedding
from nearkin._store.filtering.filtered_rows import FilteredRows
from nearkin._store.filtering.filtered_search import FilteredSearch, IndexedSpace
from nearkin._store.records import StoredRows
from nearkin._store.unique_rows import Neighbors, UniqueRows

MAX_NEIGHBORS_PER_SEARCH = 1 << 21  # bounds the memory of one search, however many rows are tied
MAX_NEIGHBORS_PER_BATCH = 1 << 15  # per call of a `BatchHandler`, so that its data fits in the CPU cache
NEIGHBOR_GROWTH_FACTOR = 4
MAX_CACHED_FILTERS = 4


class NeighborBatch(NamedTuple):
    """A batch of queries with their nearest unique rows."""

    queries: Queries
    embedded_queries: EmbeddedRows
    neighbors: list[Neighbors]  # one for each metric space
    unique_rows: UniqueRows  # the rows that `Neighbors.indices` refers to
    embedded_rows: EmbeddedRows  # the embedding of `unique_rows`
    class_sizes: FloatArray  # the number of stored rows in each class; empty for regression


# Takes query indices and their batch, and returns a mask of the queries that had enough neighbors.
BatchHandler = Callable[[IntArray, NeighborBatch], BoolArray]
Result = TypeVar("Result")


class RowIndex(ABC):
    """An index of stored rows in each metric space of one embedding, either local or on a cluster."""

    def search_until_enough(self, queries: Queries, handle_batch: BatchHandler, neighbor_counts: Sequence[int]) -> None:
        """Pass each query's nearest unique rows to `handle_batch`, repeating until it reports enough neighbors.

        `neighbor_counts` has the initial count for each space, and grows by NEIGHBOR_GROWTH_FACTOR in each round.
        `handle_batch` may be called from several threads at once.
        """
        pending_indices = np.arange(len(queries.features))
        with report_progress("Finding neighbours", len(pending_indices)) as advance:
            while len(pending_indices):
                incomplete_indices = []
                pending_queries = (
                    queries if len(pending_indices) == len(queries.features) else queries.take(pending_indices)
                )
                for query_indices, has_enough in self.search_once(
                    pending_queries, pending_indices, handle_batch, neighbor_counts
                ):
                    incomplete_indices.append(query_indices[~has_enough])
                    advance(int(has_enough.sum()))
                pending_indices = np.concatenate(incomplete_indices)
                neighbor_counts = [n_neighbors * NEIGHBOR_GROWTH_FACTOR for n_neighbors in neighbor_counts]

    def map_batches(
        self,
        queries: Queries,
        function: Callable[[IntArray, NeighborBatch], tuple[Result, BoolArray]],
        neighbor_counts: Sequence[int],
    ) -> list[Result]:
        """Return the result of `function(query_indices, batch)` for each batch of `search_until_enough`.

        `function` returns its result and a mask of the queries that had enough neighbors. The other queries recur in a
        later batch. The order of the results does not depend on thread timing, so their sum is reproducible.
        """
        results: dict[tuple[int, int], list[Result]] = {}

        def collect_result(query_indices: IntArray, batch: NeighborBatch) -> BoolArray:
            result, has_enough = function(query_indices, batch)
            neighbor_count = sum(neighbors.indices.shape[1] for neighbors in batch.neighbors)
            results.setdefault((neighbor_count, query_indices[0]), []).append(result)
            return has_enough

        self.search_until_enough(queries, collect_result, neighbor_counts)
        return [result for key in sorted(results) for result in results[key]]

    @abstractmethod
    def search_once(
        self, queries: Queries, query_indices: IntArray, handle_batch: BatchHandler, neighbor_counts: Sequence[int]
    ) -> Iterator[tuple[IntArray, BoolArray]]:
        """Search once for `neighbor_counts` unique rows (one count per space), passing batches to `handle_batch`.

        `query_indices` has the caller's index for each of `queries`. Yield consecutive slices of it, each with the mask
        that `handle_batch` returned for those queries.
        """

    def prepare_search(self, neighbor_counts: Sequence[int]) -> None:  # noqa: B027
        """Eagerly build the search structures that the first search for `neighbor_counts` would build."""


@dataclass(frozen=True)
class FilteredIndex(RowIndex):
    """A wrapper of `unfiltered` that replaces the filter conditions of every query with `conditions`."""

    unfiltered: RowIndex
    conditions: Conditions

    def search_once(
        self, queries: Queries, query_indices: IntArray, handle_batch: BatchHandler, neighbor_counts: Sequence[int]
    ) -> Iterator[tuple[IntArray, BoolArray]]:
        return self.unfiltered.search_once(
            queries.with_conditions(self.conditions), query_indices, handle_batch, neighbor_counts
        )


class LocalIndex(RowIndex):
    """An in-process `RowIndex`, with one searcher over the embedded unique rows for each metric space."""

    def __init__(
        self,
        unique_rows: UniqueRows,
        embedding: Embedding,
        *,
        class_sizes: FloatArray,
        schema: Schema,
        algorithm: str,
        n_jobs: int | None,
    ) -> None:
        self.unique_rows, self.embedding, self._class_sizes = unique_rows, embedding, class_sizes
        self._schema, self._time_column, self._algorithm, self._n_jobs = schema, schema.time_index, algorithm, n_jobs
        self.embedded_rows = embedding.embed_rows(unique_rows.features).map_arrays(
            lambda array: array if array is unique_rows.features else copy_with_capacity(array)
        )
        self._searchers = [AppendableSearcher(distance, algorithm, n_jobs) for distance in embedding.distances]
        self._index_new_rows()

    def _index_new_rows(self) -> None:
        """Finish construction: extend the searchers to all the unique rows, and start an empty filter cache."""
        times = None if self._time_column is None else self.unique_rows.features[:, self._time_column]
        self._searchers = [
            searcher.with_rows(coordinates, times, self.unique_rows.groups)
            for searcher, coordinates in zip(self._searchers, self.embedded_rows.coordinates, strict=True)
        ]
        self._filtered_searches: LRUCache[Conditions, FilteredSearch] = LRUCache(MAX_CACHED_FILTERS)

    def get_filtered_unique_rows(self, conditions: Conditions) -> UniqueRows:
        """Return the unique rows without the member rows that a `RowIdCondition` in `conditions` excludes."""
        return self._get_filtered_search(conditions).filtered_rows.unique_rows if conditions else self.unique_rows

    def _get_filtered_search(self, conditions: Conditions) -> FilteredSearch:
        """Return the `FilteredSearch` for `conditions` from the LRU cache, creating it if necessary."""

        def create_filtered_search() -> FilteredSearch:
            spaces = list(map(IndexedSpace, self.embedded_rows.coordinates, self.embedding.distances, self._searchers))
            filtered_rows = FilteredRows(self.unique_rows, conditions, self._schema)
            return FilteredSearch(filtered_rows, spaces, self._time_column, self._algorithm, self._n_jobs)

        return self._filtered_searches.get_or_create(conditions, create_filtered_search)

    def prepare_search(self, neighbor_counts: Sequence[int]) -> None:
        for searcher, n_neighbors in zip(self._searchers, neighbor_counts, strict=True):
            searcher.prepare_index(n_neighbors)

    def with_added_rows(self, rows: StoredRows, new_rows: StoredRows, class_sizes: FloatArray) -> Self:
        """Return an index of `rows`, which are this index's rows followed by `new_rows`. This one is unchanged."""
        unique_rows = self.unique_rows
        embedded = self.embedding.embed_rows(new_rows.features)
        candidate_indices = np.empty(0, np.int64)
        # A repeat that this search misses becomes a separate unique row, which is still correct.
        if unique_rows.merges_repeats:
            points = np.asarray(embedded.coordinates[0], np.float64)
            _, match_indices = self._searchers[0].find_nearest(points, 16, radius=np.zeros(len(new_rows)))
            candidate_indices = match_indices[match_indices >= 0]
        extended = copy(self)
        extended.unique_rows, extended._class_sizes = unique_rows.with_added_rows(rows, candidate_indices), class_sizes
        # Indices into `new_rows`.
        first_row_indices = extended.unique_rows.first_row_indices[len(unique_rows) :] - len(unique_rows.rows)
        extended.embedded_rows = self.embedded_rows.map_arrays(
            lambda old_array, new_array: (
                extended.unique_rows.features
                if old_array is unique_rows.features
                else append_rows(old_array, new_array[first_row_indices])
            ),
            embedded,
        )
        extended._index_new_rows()
        return extended

    def search_once(
        self, queries: Queries, query_indices: IntArray, handle_batch: BatchHandler, neighbor_counts: Sequence[int]
    ) -> Iterator[tuple[IntArray, BoolArray]]:
        # One more than the unique row count suffices: a trailing -1 shows that every row was found.
        neighbor_counts = [min(n_neighbors, len(self.unique_rows) + 1) for n_neighbors in neighbor_counts]
        batch_size = max(1, MAX_NEIGHBORS_PER_SEARCH // (sum(neighbor_counts) + queries.features.shape[1] // 8))
        for start in range(0, len(query_indices), batch_size):
            batch_slice = slice(start, start + batch_size)
            batch_queries = queries if len(query_indices) <= batch_size else queries.take(batch_slice)
            yield (
                query_indices[batch_slice],
                self._search_batch(batch_queries, query_indices[batch_slice], handle_batch, neighbor_counts),
            )

    def _search_batch(
        self, queries: Queries, query_indices: IntArray, handle_batch: BatchHandler, neighbor_counts: Sequence[int]
    ) -> BoolArray:
        """Search for `queries` and pass the neighbors to `handle_batch` in parallel chunks.

        Return the mask, shape (n_queries,), of the queries for which `handle_batch` reported enough neighbors.
        """
        (query_features, constraints), embedded = queries, self.embedding.embed_rows(queries.features)
        limits = constraints.get_search_limits(query_features, self._time_column)
        points = [np.asarray(coordinates, np.float64) for coordinates in embedded.coordinates]
        unique_rows = self.unique_rows
        search_counts = [n_neighbors + constraints.extra_neighbor_count for n_neighbors in neighbor_counts]
        if constraints.conditions:
            filtered_search = self._get_filtered_search(constraints.conditions)
            unique_rows = filtered_search.filtered_rows.unique_rows
            search_results = filtered_search.find_nearest(query_features, points, search_counts, limits)
        else:
            spaces = zip(self._searchers, points, search_counts, strict=False)
            search_results = [
                searcher.find_nearest(
                    coordinates, n_neighbors, before_times=limits.before_times, excluded_groups=limits.excluded_groups
                )
                for searcher, coordinates, n_neighbors in spaces
            ]
        own_row_indices = (
            None
            if constraints.own_row_ids is None
            else self.unique_rows.row_id_lookup.find_row_indices(constraints.own_row_ids)
        )
        has_enough = np.empty(len(query_features), np.bool_)

        def handle_chunk(start: int, stop: int) -> None:
            chunk = slice(start, stop)
            chunk_own_indices = None if own_row_indices is None else own_row_indices[chunk]
            neighbors = [
                unique_rows.gather_neighbors(distances[chunk], indices[chunk], n_neighbors, chunk_own_indices)
                for (distances, indices), n_neighbors in zip(search_results, neighbor_counts, strict=True)
            ]
            is_single_chunk = stop - start == len(query_features)
            chunk_queries = (
                (queries, embedded)
                if is_single_chunk
                else (queries.take(chunk), embedded.map_arrays(lambda array: array[chunk]))
            )
            has_enough[chunk] = handle_batch(
                query_indices[chunk],
                NeighborBatch(*chunk_queries, neighbors, unique_rows, self.embedded_rows, self._class_sizes),
            )

        run_parallel_chunks(
            handle_chunk, len(query_features), max(1, MAX_NEIGHBORS_PER_BATCH // sum(neighbor_counts)), self._n_jobs
        )
        return has_enough
