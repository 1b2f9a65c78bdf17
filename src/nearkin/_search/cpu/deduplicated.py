"""Search for data with many repeated rows: search the unique rows, then expand each to its repeats."""

import math
from collections.abc import Callable

import numpy as np

from nearkin._runtime.jit import noalloc_kernel
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._search.cpu.candidates import SearchRequest
from nearkin._search.cpu.point_space import sample_quasirandom_indices
from nearkin._search.cpu.top_k import merge_sorted_neighbors
from nearkin._search.duplicates import compute_row_hashes, find_duplicates
from nearkin._search.matrix import COMPACT_DTYPES, to_2d_array, to_flat_matrix, to_unsigned

_MIN_ROWS, _MIN_QUERIES = 500, 200
_MAX_UNIQUE_QUERY_FRACTION = 0.8
_MEAN_REPEAT_COUNT_RANGE = 1, 8
"""The repeats per row that repay deduplication: the first for many costly queries, and the second for any."""
_MIN_COSTLY_COLUMNS = 8
"""With fewer, a tree answers a query about as fast as its repeats can be expanded."""
_RESULTS_PER_CHUNK = 1 << 18


def _to_hashable(rows: np.ndarray) -> np.ndarray:
    """Return compact `rows` as bytes, which kernels can read. Rows that then differ, by a -0.0, merely tie."""
    return np.ascontiguousarray(rows).view(np.int8) if rows.dtype in COMPACT_DTYPES else rows


def has_many_duplicates(rows: np.ndarray, query_count: int) -> bool:
    """Estimate, from the equal pairs in a sample, whether deduplication pays for `query_count` queries."""
    if len(rows) < _MIN_ROWS:
        return False
    sample_indices = np.sort(compute_row_hashes(np.arange(4.0 * math.isqrt(len(rows)))[:, None]) % len(rows))
    hashes = np.sort(
        compute_row_hashes(_to_hashable(rows[sample_indices[1:][sample_indices[1:] > sample_indices[:-1]]]))
    )
    equal_pair_count = int((np.arange(len(hashes)) - hashes.searchsorted(hashes)).sum())
    low, high = _MEAN_REPEAT_COUNT_RANGE
    min_repeat_count = (
        min(max(len(rows) / (4 * query_count), low), high) if rows.shape[1] >= _MIN_COSTLY_COLUMNS else high
    )
    return 2 * equal_pair_count * len(rows) > min_repeat_count * len(hashes) ** 2


class DeduplicatedRows:
    """The unique rows of a matrix, and for each of them the indices of the rows that equal it."""

    def __init__(self, rows: np.ndarray, n_jobs: int | None) -> None:
        set_ids, first_row_indices = find_duplicates(_to_hashable(rows), n_jobs)
        self.unique_rows, self._n_jobs = rows[first_row_indices], n_jobs
        self._member_offsets = np.zeros(len(first_row_indices) + 1, np.int64)
        self._members = np.empty(len(rows), np.int64)
        _list_members(set_ids, self._member_offsets, self._members)
        repeat_counts = np.sort(np.diff(self._member_offsets)[sample_quasirandom_indices(len(first_row_indices), 255)])
        self._lower_quartile_repeat_count = int(repeat_counts[len(repeat_counts) // 4])

    def run_request(self, request: SearchRequest, search_unique_rows: Callable[[SearchRequest], None]) -> None:
        """Fill the request's outputs, using `search_unique_rows` to run requests over `unique_rows`.

        If many queries are equal and all have the same radius, each distinct query is searched once.
        """
        query_count = len(request.distances)
        if query_count >= _MIN_QUERIES and (request.radius == request.radius[:1]).all():
            query_set_ids, first_query_indices = find_duplicates(
                _to_hashable(to_2d_array(request.queries, request.formula.column_count)), self._n_jobs
            )
            if len(first_query_indices) <= _MAX_UNIQUE_QUERY_FRACTION * query_count:
                unique_request = request.take(first_query_indices, result_capacity=request.distances.shape[1])
                self._search_with_retry(unique_request, search_unique_rows)
                # The default mode, "raise", would buffer the output.
                unique_request.distances.take(query_set_ids, axis=0, out=request.distances, mode="clip")
                unique_request.indices.take(query_set_ids, axis=0, out=request.indices, mode="clip")
                return
        self._search_with_retry(request, search_unique_rows)

    def _search_with_retry(self, request: SearchRequest, search_unique_rows: Callable[[SearchRequest], None]) -> None:
        """Search for fewer than k unique rows, which usually suffices, and retry with k where it does not."""
        request = request._replace(is_unordered=False)  # The expansion needs sorted input.
        unique_neighbor_count = (
            request.k if len(request.radius) else min(request.k, 1 + -(-request.k // self._lower_quartile_repeat_count))
        )
        if len(
            retry_indices := np.flatnonzero(self._search_and_expand(request, search_unique_rows, unique_neighbor_count))
        ):
            retry_request = request.take(retry_indices)
            self._search_and_expand(retry_request, search_unique_rows, request.k)
            request.distances[retry_indices, : request.k], request.indices[retry_indices, : request.k] = (
                retry_request.distances,
                retry_request.indices,
            )

    def _search_and_expand(
        self, request: SearchRequest, search_unique_rows: Callable[[SearchRequest], None], unique_neighbor_count: int
    ) -> np.ndarray:
        """Fill the request's outputs with the repeats of the `unique_neighbor_count` nearest unique rows.

        Return a mask, of shape (n_queries,), of the queries for which that count may have been too small.
        """
        search_unique_rows(
            request._replace(rows=to_flat_matrix(self.unique_rows), k=min(unique_neighbor_count, len(self.unique_rows)))
        )
        max_distances = request.distances[:, unique_neighbor_count - 1].copy()

        def expand_chunk(start: int, stop: int) -> None:
            scratch = np.empty((2, request.distances.shape[1])), np.empty(unique_neighbor_count, np.int64)
            _expand_repeats(
                self._member_offsets,
                self._members,
                request.distances[start:stop],
                request.indices[start:stop],
                *scratch,
            )

        run_parallel_chunks(expand_chunk, len(max_distances), 1 + _RESULTS_PER_CHUNK // request.k, self._n_jobs)
        return (max_distances <= request.distances[:, request.k - 1]) & (unique_neighbor_count < request.k)


@noalloc_kernel
def _list_members(set_ids: np.ndarray, member_offsets: np.ndarray, members: np.ndarray) -> None:
    """Group the row indices by set id (counting sort), filling `members` and the zeroed CSR `member_offsets`."""
    for set_id in set_ids:
        member_offsets[to_unsigned(set_id)] += 1
    for set_id in range(1, len(member_offsets)):
        member_offsets[set_id] += member_offsets[set_id - 1]
    for row in range(len(members) - 1, -1, -1):
        set_id = to_unsigned(set_ids[row])
        member_offsets[set_id] -= 1
        members[to_unsigned(member_offsets[set_id])] = row


@noalloc_kernel
def _expand_repeats(
    member_offsets: np.ndarray,
    members: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
    scratch: np.ndarray,
    set_ids: np.ndarray,
) -> None:
    """Replace, in place, each query's nearest unique rows by their repeats, sorted by (distance, index).

    `set_ids` is scratch space, whose length is the number of unique neighbors to read.
    """
    k = distances.shape[1]
    for query in range(len(distances)):
        for i in range(len(set_ids)):
            scratch[0, i], set_ids[i] = distances[query, i], indices[query, i]
        result_count = 0
        for i in range(len(set_ids)):
            if set_ids[i] < 0 or (result_count == k and scratch[0, i] > distances[query, k - 1]):
                break
            repeats = members[member_offsets[set_ids[i]] : member_offsets[set_ids[i] + 1]][:k]
            for j in range(len(repeats)):
                scratch[1, j] = scratch[0, i]
            result_count = merge_sorted_neighbors(
                distances[query], indices[query], result_count, scratch[1, : len(repeats)], repeats
            )
