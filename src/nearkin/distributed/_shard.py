"""One shard of a model: an ordinary store on a worker, which finds candidate neighbors and returns their rows."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from dask.sizeof import sizeof

from nearkin._core.predictor import NeighborPredictor
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.embedding import Embedding
from nearkin._store.empty_results import find_unmet_conditions
from nearkin._store.neighbor_index import LocalIndex, NeighborBatch
from nearkin._store.records import StoredRows
from nearkin._store.row_store import RowStore
from nearkin._store.unique_rows import combine_stats
from nearkin.distributed._bounds import BoundingBox

EMPTY_INDICES = np.empty(0, np.int64)


@sizeof.register(StoredRows)
def _estimate_rows_nbytes(rows: StoredRows) -> int:
    """Estimate the size of `rows` in bytes. Dask uses it to decide when to spill to disk."""
    return sizeof(list(vars(rows).values())) + (0 if rows.row_labels is None else 64 * len(rows))


class GatherRequest(NamedTuple):
    """The specification of the rows to gather for a batch of queries."""

    queries: Queries
    neighbor_counts: Sequence[int]  # the minimum number of nearest unique rows in each space
    predictor: NeighborPredictor | None = None  # if given, also gather any further rows that its vote needs
    row_ids: IntArray = EMPTY_INDICES  # also gather the rows with these ids
    max_repeats: int | None = None  # per shard; above it, repeats are sent as `PooledRepeats`


class ShardCandidates(NamedTuple):
    """One shard's nearest unique rows for the queries that were routed to it."""

    query_indices: IntArray
    distances: list[FloatArray]  # (n_queries, n_neighbors) for each space
    indices: list[IntArray]
    extra_indices: IntArray  # further unique rows, needed by a vote or to diagnose an empty result


class PooledRepeats(NamedTuple):
    """Repeats that are too numerous to send, aggregated into one pool for each unique row."""

    row_ids: IntArray  # (n_pools,): the id of a sent row that equals the pool's rows
    stats: FloatArray  # (n_pools, 4), with the columns of `UniqueRows.stats`


class ShardBounds(NamedTuple):
    """The bounds of a shard's coordinates and times, from which the router prunes it."""

    boxes: list[BoundingBox]  # one for each metric space
    min_time: float


class Shard:
    """A store of one partition's rows, sorted by id, with the embedding under which they are searched.

    The index is built on first use. It is not pickled, so it is rebuilt after the shard is spilled to disk.
    """

    def __init__(self, store: RowStore, embedding: Embedding, merge_repeats: bool) -> None:
        self.store, self._embedding, self._merge_repeats = store, embedding, merge_repeats

    def __sizeof__(self) -> int:
        """Estimate the size in bytes, including the unique rows and each space's coordinates and index."""
        dimension_count = sum(len(distance.terms) for distance in self._embedding.distances)
        return _estimate_rows_nbytes(self.get_rows()) + len(self.get_rows()) * (56 + 8 * dimension_count)

    def get_rows(self) -> StoredRows:
        return self.store.rows

    @property
    def _index(self) -> LocalIndex:
        return cast(LocalIndex, self.store.get_index(self._embedding, self._merge_repeats))

    def compute_bounds(self) -> ShardBounds:
        """Return the bounding box in each space and the earliest time, which is -inf without a time column."""
        spaces = zip(self._index.embedded_rows.coordinates, self._embedding.distances, strict=True)
        time_column = self.store.schema.time_index
        min_time = -np.inf if time_column is None else self.get_rows().features[:, time_column].min()
        return ShardBounds(
            [BoundingBox.from_points(coordinates, distance) for coordinates, distance in spaces], min_time
        )

    def find_candidates(self, request: GatherRequest, query_indices: IntArray) -> ShardCandidates:
        """Return the nearest unique rows for the queries of `request` at `query_indices`.

        The search is repeated with more neighbors until the vote of `request.predictor`, if any, has enough. The rows
        found by those repetitions are returned as `extra_indices`.
        """
        if not len(query_indices):
            return ShardCandidates(query_indices, [], [], EMPTY_INDICES)
        index = self._index
        shapes = [
            (len(query_indices), min(n_neighbors, len(index.unique_rows) + 1))
            for n_neighbors in request.neighbor_counts
        ]
        distances, indices = [np.empty(shape) for shape in shapes], [np.empty(shape, np.int64) for shape in shapes]
        is_extra = np.zeros(len(index.unique_rows) + 1, np.bool_)  # The last entry absorbs the padding index -1.

        def record_candidates(batch_indices: IntArray, batch: NeighborBatch) -> BoolArray:
            has_enough = find_complete_queries(request.predictor, batch)
            for space, neighbors in enumerate(batch.neighbors):
                if neighbors.indices.shape[1] == shapes[space][1]:
                    distances[space][batch_indices], indices[space][batch_indices] = (
                        neighbors.distances,
                        neighbors.indices,
                    )
                else:
                    is_extra[neighbors.indices[has_enough]] = True
            return has_enough

        queries = request.queries.take(query_indices)
        index.search_until_enough(queries, record_candidates, request.neighbor_counts)
        # Add the rows that show which filter condition left a query without neighbors.
        is_extra[find_unmet_conditions(index, queries.take(indices[0][:, 0] < 0), len(shapes)).unique_indices] = True
        return ShardCandidates(query_indices, distances, indices, np.flatnonzero(is_extra[:-1]))

    def fetch_rows(self, request: GatherRequest, unique_indices: IntArray) -> tuple[StoredRows, PooledRepeats | None]:
        """Return the member rows of `unique_indices`, and of the unique rows that contain any of `request.row_ids`.

        If there are over `request.max_repeats` repeats, each unique row sends only its first
        `max(request.neighbor_counts)` members and any requested by id. The second result pools the others, and is
        otherwise None.
        """
        rows = self.get_rows()
        unique_rows = self._index.get_filtered_unique_rows(request.queries.constraints.conditions)
        requested_indices = find_row_indices(rows, request.row_ids)
        # Target outliers and filtered-out rows belong to no unique row.
        excluded_indices = requested_indices[unique_rows.inverse_indices[requested_indices] < 0]
        unique_indices = np.setdiff1d(np.r_[unique_indices, unique_rows.inverse_indices[requested_indices]], -1)
        if len(unique_rows) == len(rows):
            return rows.take(np.r_[unique_indices, excluded_indices]), None
        member_indices, offsets = unique_rows.get_members(unique_indices)
        if request.max_repeats is None or len(member_indices) - len(unique_indices) <= request.max_repeats:
            return rows.take(np.r_[member_indices, excluded_indices]), None
        member_ranks = np.arange(len(offsets)) - np.searchsorted(offsets, offsets)
        is_sent = (member_ranks < max(request.neighbor_counts)) | np.isin(member_indices, requested_indices)
        pooled_offsets, pool_indices = np.unique(offsets[~is_sent], return_inverse=True)
        pooled_indices = member_indices[~is_sent]
        stats = np.column_stack(
            [
                np.ones(len(pooled_indices)),
                rows.weights[pooled_indices],
                rows.targets[pooled_indices],
                np.zeros(len(pooled_indices)),
            ]
        )
        pool_row_ids = rows.row_ids[unique_rows.first_row_indices[unique_indices[pooled_offsets]]]
        return rows.take(np.r_[member_indices[is_sent], excluded_indices]), PooledRepeats(
            pool_row_ids, combine_stats(stats, pool_indices)
        )


def find_row_indices(rows: StoredRows, row_ids: IntArray) -> IntArray:
    """Return the indices in `rows`, which must be sorted by id, of the `row_ids` that it has. Others are omitted."""
    row_indices = np.minimum(np.searchsorted(rows.row_ids, row_ids), len(rows) - 1)
    return row_indices[rows.row_ids[row_indices] == row_ids]


def merge_rows_by_id(parts: Sequence[StoredRows]) -> StoredRows:
    """Concatenate `parts`, and return the rows sorted by id, with each id once."""
    rows = parts[0].map_arrays(lambda *arrays: np.concatenate(arrays), *parts[1:])
    return rows if (np.diff(rows.row_ids) > 0).all() else rows.take(np.unique(rows.row_ids, return_index=True)[1])


def find_complete_queries(predictor: NeighborPredictor | None, batch: NeighborBatch) -> BoolArray:
    """Return a mask of the queries that have enough neighbors in `batch`."""
    if predictor is not None and (isinstance(predictor, KNNPredictor) or predictor.traits.selects_neighbors):
        return predictor.compute_vote(batch).has_enough_neighbors
    return np.ones(len(batch.queries.features), np.bool_)
