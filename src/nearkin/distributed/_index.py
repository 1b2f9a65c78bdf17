"""`ShardedIndex`: a `NeighborIndex` whose rows are stored on Dask workers."""

from collections.abc import Iterator
from typing import Any, NoReturn

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from nearkin._errors import NearkinError, check_choice
from nearkin._search.index import NeighborIndex
from nearkin._search.input_validation import check_finite, check_locations, read_matrix
from nearkin._search.merge import merge_top_k
from nearkin._search.metrics.distance import Distance
from nearkin._search.planner import ALGORITHMS
from nearkin._search.protocol import NeighborSearch
from nearkin._search.searcher import create_searcher
from nearkin._serialization import FloatArray, IntArray
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._bounds import BoundingBox

# Rows kept on the client. A query's k-th distance among them prunes the shards that are farther away.
ROUTING_SAMPLE_SIZE = 4096
MAX_BATCH_VALUES = 1 << 20  # array elements in a batch of queries and one shard's results for it
MIN_BATCH_SIZE = 256

# Query indices, with the distances and row ids of their neighbors, each of shape (n_queries, k).
ShardResult = tuple[IntArray, FloatArray, IntArray]


class ShardedIndex(NeighborIndex):
    """Exact nearest neighbours among the rows of a Dask array. Each chunk of rows is indexed on one worker.

    The methods and their results are those of `NeighborIndex`. Queries and results are in the caller's memory.

    Parameters
    ----------
    X : dask.array.Array of shape (n_rows, n_columns)
        The rows to search.
    metric, p, window, algorithm
        As for `NeighborIndex`, except that `metric` cannot be "inner_product".

    Examples
    --------
    >>> import dask.array as da
    >>> from nearkin.distributed import ShardedIndex
    >>> index = ShardedIndex(da.arange(100.0, chunks=50)[:, None])
    >>> distances, rows = index.query([[49.25]], 2)
    >>> rows
    array([[49, 50]])
    """

    def __init__(
        self,
        X: da.Array,
        metric: str = "euclidean",
        *,
        p: float = 2,
        window: int | None = None,
        algorithm: str = "auto",
    ) -> None:
        if not isinstance(X, da.Array) or X.ndim != 2:
            raise NearkinError(
                f"X must be a Dask array with 2 dimensions; got {type(X).__name__} "
                f"of shape {getattr(X, 'shape', 'unknown')}. For rows in memory, use NeighborIndex."
            )
        tasks.prepare_cluster()
        X = (X.copy().compute_chunk_sizes() if np.isnan(X.shape).any() else X).rechunk({1: -1})
        if not X.size:
            raise NearkinError(f"X is empty: it must have at least 1 row and 1 column; got shape {X.shape}.")
        distance = Distance.from_metric(metric, X.shape[1], p, window)
        self._column_names, self._metric = None, metric
        self._searcher: _ShardedSearcher = _ShardedSearcher(
            X, distance, check_choice("algorithm", algorithm, ALGORITHMS)
        )

    def query_radius(self, Q: Any, r: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the same as `NeighborIndex.query_radius`, except that `Q` must not be None."""
        if Q is None:
            raise NearkinError("A ShardedIndex needs the queries Q for query_radius. Pass the rows, a part at a time.")
        return super().query_radius(Q, r)

    def add(self, X: Any) -> NoReturn:
        """Raise `NearkinError`: the shards are fixed."""
        raise NearkinError("A ShardedIndex cannot add rows. Build a new one from the concatenated Dask arrays.")

    def save(self, path: Any) -> NoReturn:
        """Raise `NearkinError`: the rows are on the workers."""
        raise NearkinError("A ShardedIndex cannot be saved. Save its Dask array, and build the index from that.")

    def __repr__(self) -> str:
        return f"Sharded{super().__repr__().removeprefix('Neighbor')[:-1]}, shards={len(self._searcher.shards)})"


class _ArrayShard:
    """One validated chunk of the array with its searcher, on a worker. Its row ids start at `first_row_id`."""

    def __init__(self, chunk: np.ndarray, first_row_id: int, distance: Distance, algorithm: str) -> None:
        rows = np.ascontiguousarray(read_matrix(chunk, "X")[0])
        check_finite(rows, "X", None, first_row_id)
        if distance.terms.any():
            check_locations(rows, "X", first_row_id)
        self.searcher, self.first_row_id = create_searcher(rows, distance, algorithm=algorithm, n_jobs=1), first_row_id

    def __sizeof__(self) -> int:
        """Estimate the size in bytes, including the index. Dask uses it to decide when to spill to disk."""
        rows = self.searcher.rows
        return rows.nbytes + 4 * rows.size

    def get_bounds_and_sample(self, step: int) -> tuple[BoundingBox, np.ndarray]:
        """Return the bounding box of the rows, and a copy of the rows whose id is a multiple of `step`."""
        rows = self.searcher.rows
        return BoundingBox.from_points(rows, self.searcher.distance), rows[-self.first_row_id % step :: step].copy()

    def search_batch(self, batch: tuple[np.ndarray, FloatArray], query_indices: IntArray, k: int) -> ShardResult:
        """Return `query_indices` with the distances and global ids of their `k` nearest rows in this shard.

        `batch` is (queries, search radii), which `query_indices` indexes. The results are padded with inf and -1.
        """
        queries, radius = (array[query_indices] for array in batch)
        distances, row_indices = self.searcher.find_nearest(
            queries, k, radius=radius if np.isfinite(radius).any() else None
        )
        return query_indices, distances, np.where(row_indices < 0, -1, row_indices + self.first_row_id)


class _ShardedSearcher(NeighborSearch):
    """A searcher over a Dask array, with one shard for each chunk. The rows have no times or groups."""

    def __init__(self, rows: da.Array, distance: Distance, algorithm: str) -> None:
        self.rows, self.distance = rows, distance
        row_counts = rows.chunks[0]
        chunks = zip(rows.to_delayed().ravel(), np.cumsum([0, *row_counts[:-1]]).tolist(), row_counts, strict=True)
        shard_tasks = [
            tasks.create_task(_ArrayShard, chunk, first_row_id, distance, algorithm, name=tasks.SHARD_TASK_PREFIX)
            for chunk, first_row_id, row_count in chunks
            if row_count
        ]
        self.shards = tasks.persist_balanced(shard_tasks, [row_count for row_count in row_counts if row_count])
        step = -(-len(rows) // ROUTING_SAMPLE_SIZE)
        bounds_and_samples = tasks.compute_tasks(
            [tasks.create_shard_task(_ArrayShard.get_bounds_and_sample, shard, step) for shard in self.shards]
        )
        self._boxes = [box for box, _ in bounds_and_samples]
        self._sample_searcher = create_searcher(
            np.concatenate([sample for _, sample in bounds_and_samples]), distance, n_jobs=1
        )

    def find_nearest(
        self,
        queries: Any,
        k: int,
        *,
        before_times: np.ndarray | None = None,
        excluded_groups: np.ndarray | None = None,
        radius: np.ndarray | None = None,
    ) -> tuple[FloatArray, IntArray]:
        if before_times is not None or excluded_groups is not None:
            raise ValueError(
                "before_times and excluded_groups must be None: a sharded search stores no times or groups."
            )
        query_count, thread_count, shard_count = len(queries), tasks.count_cluster_threads(), len(self.shards)
        distances, row_ids = np.full((query_count, k), np.inf), np.full((query_count, k), -1)
        # Create enough tasks to keep every thread busy.
        batch_size = max(MIN_BATCH_SIZE, -(-query_count // -(-4 * thread_count // shard_count)))
        batch_size = max(1, min(batch_size, MAX_BATCH_VALUES // (queries.shape[1] + 2 * k)))

        def iter_batch_tasks() -> Iterator[tuple[int, Delayed]]:
            for start in range(0, query_count, batch_size):
                batch = read_matrix(queries[start : start + batch_size], "Q")[0]
                batch_radius = np.full(len(batch), np.inf) if radius is None else radius[start : start + batch_size]
                if search_tasks := self._create_search_tasks(batch, k, batch_radius):
                    yield start, tasks.create_tree_reduction(_merge_shard_results, search_tasks)

        for start, (query_indices, *result) in tasks.iter_prefetched_results(
            iter_batch_tasks(), prefetch_count=2 + thread_count // shard_count
        ):
            distances[start + query_indices], row_ids[start + query_indices] = result
        return distances, row_ids

    def _create_search_tasks(self, queries: np.ndarray, k: int, radius: FloatArray) -> list[Delayed]:
        """Return a `ShardResult` task for each shard that may contain a neighbor of any of `queries`.

        `radius`, shape (n_queries,), is first reduced to the `k`-th distance among the sample rows. A shard searches
        only the queries whose lower bound is within it.
        """
        lower_bounds = np.array([box.compute_lower_bounds(queries, self.distance) for box in self._boxes])
        prunable_indices, radius = np.flatnonzero(lower_bounds.any(axis=0)), radius.copy()
        if k <= len(self._sample_searcher.rows):
            radius[prunable_indices] = np.minimum(
                radius[prunable_indices], self._sample_searcher.find_nearest(queries[prunable_indices], k)[0][:, -1]
            )
        batch = tasks.create_constant_task((queries, radius))
        return [
            tasks.create_shard_task(_ArrayShard.search_batch, shard, batch, np.flatnonzero(is_routed), k)
            for shard, is_routed in zip(self.shards, lower_bounds <= radius, strict=True)
            if is_routed.any()
        ]


def _merge_shard_results(shard_results: list[ShardResult]) -> ShardResult:
    """Merge the shards' results into the k nearest rows of each query that any of them searched.

    `shard_results` must be in order of row id, so that the stable merge breaks ties by id.
    """
    merged_indices, k = np.unique(np.concatenate([result[0] for result in shard_results])), shard_results[0][1].shape[1]
    shape = len(shard_results), len(merged_indices), k
    distances, row_ids = np.full(shape, np.inf), np.full(shape, -1)
    for shard_index, (query_indices, *shard_result) in enumerate(shard_results):
        offsets = np.searchsorted(merged_indices, query_indices)
        distances[shard_index, offsets], row_ids[shard_index, offsets] = shard_result
    return merged_indices, *merge_top_k(zip(distances, row_ids, strict=True), k)
