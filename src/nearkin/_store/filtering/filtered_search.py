"""Exact nearest-neighbor search under a filter. Each query uses the first of three strategies that completes it.

    unfiltered  If enough of its nearest rows pass the filter, over-fetch from the ordinary index and post-filter.
    block       Queries with similar candidate rows share an index of only those rows.
    range       Compute the distance to every candidate row.

The first two search a superset of the allowed rows. That completes a query if k of the results are allowed, or if the
superset is exhausted. So the strategy affects only the running time, never the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin._runtime.parallel import resolve_thread_count, run_parallel_chunks
from nearkin._search.cpu.range_search import CandidateRanges, ValueWindows
from nearkin._search.duplicates import find_duplicates
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin._search.protocol import NeighborSearch
from nearkin._search.searcher import Searcher, create_searcher
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import SearchLimits
from nearkin._store.filtering.filtered_rows import KM_PER_DEGREE, FilteredRows

MIN_PASS_RATE = 1 / 4  # the fraction of results that must pass the filter to use the unfiltered index
PILOT_QUERY_COUNT = 32  # queries from which the pass rate is first estimated
MIN_BLOCK_PAIRS = 1 << 14  # (query, row) pairs; scanning fewer is faster than building a block's index
MIN_BLOCK_QUERIES = 8  # applies only with windows, where blocks overlap and are numerous
MIN_CHUNK_SIZE = 256  # queries per parallel task
NEIGHBOR_GROWTH_FACTOR = 8
MAX_CACHED_ROW_RATIO = 5  # rows in cached blocks, per row of `FilteredRows.order`
ROWS_PER_RESULT = 16  # Scanning this many rows costs as much as one more search result.


class IndexedSpace(NamedTuple):
    """The coordinates of all the unique rows in one metric space, with their distance and their searcher."""

    coordinates: np.ndarray
    distance: Distance
    unfiltered_searcher: NeighborSearch


class _RowBlock(NamedTuple):
    """A subset of the unique rows, indexed for queries that have similar candidates."""

    indices: IntArray  # unique row indices, ascending so that ties break as in the unfiltered index
    searchers: list[NeighborSearch]  # one for each metric space


@dataclass
class _PassRateEstimate:
    """A running estimate of the fraction of one strategy's search results that pass the filter.

    Updates are not synchronized. A lost update affects only speed.
    """

    query_count: int = 0
    pass_rate_sum: float = 0.0

    @property
    def pass_rate(self) -> float:
        """The mean pass rate per query, smoothed by a prior of one query at 0.5."""
        return (self.pass_rate_sum + 0.5) / (self.query_count + 1)

    def compute_overfetch_count(self, k: int) -> int:
        """Return how many rows to fetch so that `k` of them almost always pass the filter.

        The factor is rounded up to a power of sqrt(2), because each distinct count needs its own search plan.
        """
        return k * math.ceil(2 ** (math.ceil(2 * math.log2((1 + 2 / math.sqrt(k)) / self.pass_rate)) / 2))


@dataclass
class _FilteredSearchState:
    """A batch of queries in one metric space, with its partial results, shape (n_queries, k)."""

    points: FloatArray
    ranges: CandidateRanges
    limits: SearchLimits
    distances: FloatArray
    indices: IntArray
    is_complete: BoolArray

    def search_queries(self, searcher: NeighborSearch, query_indices: IntArray, k: int) -> tuple[FloatArray, IntArray]:
        """Return the `k` nearest rows in `searcher` for `query_indices`, under `limits` but ignoring the filter."""
        before_times, excluded_groups = self.limits.take(query_indices)
        return searcher.find_nearest(
            self.points[query_indices], k, before_times=before_times, excluded_groups=excluded_groups
        )


class FilteredSearch:
    """The search under one filter. It caches block indexes and pass rate estimates between calls."""

    def __init__(
        self,
        filtered_rows: FilteredRows,
        spaces: Sequence[IndexedSpace],
        time_column: int | None,
        algorithm: str,
        n_jobs: int | None,
    ) -> None:
        self.filtered_rows, self._spaces, self._algorithm, self._n_jobs = filtered_rows, spaces, algorithm, n_jobs
        self._times = None if time_column is None else filtered_rows.unique_rows.features[:, time_column].copy()
        self._range_searchers = [self._create_searcher(space, slice(None), n_jobs) for space in spaces]
        self._has_windows = len(filtered_rows.windows.terms) > 0
        self._blocks: dict[bytes, _RowBlock] = {}
        self._cached_row_count = 0
        self._unfiltered_pass_rates, self._block_pass_rates = ([_PassRateEstimate() for _ in spaces] for _ in range(2))

    def find_nearest(
        self,
        query_features: FloatArray,
        points: Sequence[FloatArray],
        neighbor_counts: Sequence[int],
        limits: SearchLimits,
    ) -> list[tuple[FloatArray, IntArray]]:
        """Return, for each space, the distances and indices of the nearest unique rows that pass the filter.

        `points` and `neighbor_counts` have one entry for each space. The results have shape (n_queries, k), and are
        padded with inf and -1.
        """
        keys, ranges = self.filtered_rows.find_query_ranges(query_features)
        states = [
            _FilteredSearchState(
                space_points,
                ranges,
                limits,
                *_create_empty_results(len(query_features), k),
                ranges.starts == ranges.stops,
            )
            for space_points, k in zip(points, neighbor_counts, strict=False)
        ]
        for space, state, estimate in zip(self._spaces, states, self._unfiltered_pass_rates, strict=False):
            self._search_unfiltered_index(space, state, estimate)
        self._search_blocks(keys, ranges, states)
        for range_searcher, state in zip(self._range_searchers, states, strict=False):
            if len(pending_indices := np.flatnonzero(~state.is_complete)):
                # Consecutive queries then read the same rows, which stay in the CPU cache.
                pending_indices = pending_indices[np.argsort(ranges.starts[pending_indices], kind="stable")]
                before_times, excluded_groups = limits.take(pending_indices)
                state.distances[pending_indices], state.indices[pending_indices] = (
                    range_searcher.find_nearest_in_ranges(
                        ranges.take(pending_indices),
                        state.points[pending_indices],
                        state.indices.shape[1],
                        before_times=before_times,
                        excluded_groups=excluded_groups,
                    )
                )
        return [(state.distances, state.indices) for state in states]

    def _search_unfiltered_index(
        self, space: IndexedSpace, state: _FilteredSearchState, estimate: _PassRateEstimate
    ) -> None:
        """Complete queries in `state` by over-fetching from the unfiltered index and post-filtering.

        Only queries with many candidates are tried. Without windows, a block contains exactly the allowed rows, and is
        faster unless those are a large fraction. After a pilot batch, the rest are skipped if the pass rate in
        `estimate` is below MIN_PASS_RATE.
        """
        row_count = len(space.coordinates)
        candidate_counts = state.ranges.stops - state.ranges.starts
        k = state.indices.shape[1]
        min_candidate_count = min(
            MIN_PASS_RATE * row_count, 2 * k * ROWS_PER_RESULT if self._has_windows else row_count
        )
        query_indices = np.flatnonzero(~state.is_complete & (candidate_counts >= min_candidate_count))
        for chunk_indices in np.split(query_indices, [max(0, PILOT_QUERY_COUNT - estimate.query_count)]):
            if len(chunk_indices) and (estimate.query_count < PILOT_QUERY_COUNT or estimate.pass_rate >= MIN_PASS_RATE):
                fetch_count = (
                    estimate.compute_overfetch_count(k)
                    if self._has_windows
                    else k + min(k, row_count - int(candidate_counts[chunk_indices].min()))
                )
                self._accept_results(
                    state,
                    chunk_indices,
                    *state.search_queries(space.unfiltered_searcher, chunk_indices, fetch_count),
                    estimate,
                )
                if (
                    self._has_windows
                    and estimate.pass_rate >= MIN_PASS_RATE
                    and len(chunk_indices := chunk_indices[~state.is_complete[chunk_indices]])
                ):
                    results = state.search_queries(
                        space.unfiltered_searcher, chunk_indices, NEIGHBOR_GROWTH_FACTOR * fetch_count
                    )
                    self._accept_results(state, chunk_indices, *results)

    def _search_blocks(self, keys: IntArray, ranges: CandidateRanges, states: list[_FilteredSearchState]) -> None:
        """Group the incomplete queries by key and grid point, and search each large enough group in its own block.

        `states`, one for each space, are updated in place. Blocks are searched in parallel.
        """
        pending_indices = np.flatnonzero(~np.all([state.is_complete for state in states], axis=0))
        if (ranges.stops - ranges.starts)[pending_indices].sum() < MIN_BLOCK_PAIRS:
            return
        centers, is_near = _snap_to_grid(ranges.query_values[pending_indices], ranges.windows)
        pending_indices, block_keys = (
            pending_indices[is_near],
            np.column_stack([keys[pending_indices], centers])[is_near],
        )
        block_indices, first_indices = find_duplicates(block_keys)
        query_counts = np.bincount(block_indices)
        pair_counts = np.bincount(block_indices, (ranges.stops - ranges.starts)[pending_indices])
        is_large_enough = (pair_counts >= MIN_BLOCK_PAIRS) & (query_counts >= MIN_BLOCK_QUERIES * self._has_windows)
        sorted_indices, block_ends = pending_indices[np.argsort(block_indices, kind="stable")], np.cumsum(query_counts)
        chunk_size = max(MIN_CHUNK_SIZE, -(-len(pending_indices) // resolve_thread_count(self._n_jobs)))
        chunks = [
            (block_keys[first_indices[block]], sorted_indices[start : min(start + chunk_size, block_ends[block])])
            for block in np.flatnonzero(is_large_enough)
            for start in range(block_ends[block] - query_counts[block], block_ends[block], chunk_size)
        ]

        def search_chunk(chunk_index: int, _: int) -> None:
            block_key, query_indices = chunks[chunk_index]
            block = self._get_block(block_key)
            for searcher, state, estimate in zip(block.searchers, states, self._block_pass_rates, strict=False):
                self._search_block(block.indices, searcher, state, query_indices, estimate)

        run_parallel_chunks(search_chunk, len(chunks), 1, self._n_jobs)

    def _search_block(
        self,
        member_indices: IntArray,
        searcher: NeighborSearch,
        state: _FilteredSearchState,
        query_indices: IntArray,
        estimate: _PassRateEstimate,
    ) -> None:
        """Search one block for the incomplete queries in `query_indices`, updating `state` in place.

        `member_indices` maps the rows of `searcher` to unique rows. The fetch count grows until every query is
        complete, or a range scan would be cheaper.
        """
        k, member_indices = state.indices.shape[1], np.append(member_indices, -1)
        fetch_count = estimate.compute_overfetch_count(k) if self._has_windows else k
        active_estimate: _PassRateEstimate | None = estimate  # Retried queries would bias the estimate.
        while len(
            query_indices := query_indices[~state.is_complete[query_indices]]
        ) and fetch_count * ROWS_PER_RESULT < len(member_indices):
            distances, found_indices = state.search_queries(searcher, query_indices, fetch_count)
            self._accept_results(state, query_indices, distances, member_indices[found_indices], active_estimate)
            fetch_count, active_estimate = NEIGHBOR_GROWTH_FACTOR * fetch_count, None

    def _accept_results(
        self,
        state: _FilteredSearchState,
        query_indices: IntArray,
        distances: FloatArray,
        found_indices: IntArray,
        estimate: _PassRateEstimate | None = None,
    ) -> None:
        """Post-filter search results, and store them in `state` for each query that they complete.

        A query is complete if k of its `found_indices` pass the filter, or the search was exhausted (they end in -1).
        `estimate`, if given, is updated with the observed pass rate.
        """
        k = state.indices.shape[1]
        allowed_mask = state.ranges.take(query_indices).compute_allowed_mask(self.filtered_rows.ranks[found_indices])
        if estimate:
            estimate.pass_rate_sum += int(np.count_nonzero(allowed_mask)) / allowed_mask.shape[1]
            estimate.query_count += len(query_indices)
        if allowed_mask[:, :k].all():
            state.distances[query_indices], state.indices[query_indices] = distances[:, :k], found_indices[:, :k]
            state.is_complete[query_indices] = True
            return
        allowed_counts = np.cumsum(allowed_mask, axis=1)
        is_complete = (allowed_counts[:, -1] >= k) | (found_indices[:, -1] < 0)
        is_accepted = allowed_mask & (allowed_counts <= k) & is_complete[:, None]
        output_indices = np.repeat(query_indices, is_accepted.sum(axis=1)), allowed_counts[is_accepted] - 1
        state.distances[output_indices], state.indices[output_indices] = (
            distances[is_accepted],
            found_indices[is_accepted],
        )
        state.is_complete[query_indices] = is_complete

    def _get_block(self, block_key: FloatArray) -> _RowBlock:
        """Return the block of all candidate rows of any query near a grid point, caching it if there is capacity.

        `block_key` is the key of the `same` columns, followed by the grid point's value in each window column.
        """
        if block := self._blocks.get(block_key.tobytes()):
            return block
        filtered_rows, windows = self.filtered_rows, self.filtered_rows.windows
        wider_windows = windows._replace(limits=(windows.limits + _compute_center_tolerances(windows)) * (1 + 1e-6))
        ranges = filtered_rows.find_window_ranges(
            block_key[:1].astype(np.int64), block_key[None, 1:].copy(), wider_windows
        )
        ranks = np.arange(ranges.starts[0], ranges.stops[0])
        indices = np.sort(filtered_rows.order[ranks[ranges.compute_allowed_mask(ranks[None])[0]]])
        block = _RowBlock(indices, [self._create_searcher(space, indices, n_jobs=1) for space in self._spaces])
        if self._cached_row_count + len(indices) <= MAX_CACHED_ROW_RATIO * len(filtered_rows.order):
            self._blocks[block_key.tobytes()], self._cached_row_count = block, self._cached_row_count + len(indices)
        return block

    def _create_searcher(self, space: IndexedSpace, selection: IntArray | slice, n_jobs: int | None) -> Searcher:
        """Return a searcher over the unique rows `selection` in `space`, with their times and groups."""
        times, groups = (
            None if values is None else values[selection]
            for values in (self._times, self.filtered_rows.unique_rows.groups)
        )
        rows = space.coordinates[selection]
        return create_searcher(
            rows, space.distance, algorithm=self._algorithm, n_jobs=n_jobs, times=times, groups=groups
        )


def _create_empty_results(query_count: int, k: int) -> tuple[FloatArray, IntArray]:
    return np.full((query_count, k), np.inf), np.full((query_count, k), -1)


def _compute_center_tolerances(windows: ValueWindows) -> FloatArray:
    """Return the maximum distance, for each window, between a query and its block's center.

    For a location it is 1.5 times the limit, which covers the corner of a grid square (sqrt(2)).
    """
    return windows.limits * np.where(windows.terms == TermType.LATITUDE, 1.5, 1.0)


def _snap_to_grid(query_values: FloatArray, windows: ValueWindows) -> tuple[FloatArray, BoolArray]:
    """Round `query_values`, shape (n_queries, n_window_columns), to a grid with a step of twice each limit.

    Return the grid points, and a mask of the queries that are within `_compute_center_tolerances` of theirs.
    """
    is_location = np.isin(windows.terms, (TermType.LATITUDE, TermType.LONGITUDE))
    steps = np.tile(2 * windows.limits / np.where(is_location, KM_PER_DEGREE, 1), (len(query_values), 1))
    centers = query_values.copy()
    with np.errstate(all="ignore"):
        for column, term in enumerate(windows.terms):
            if term == TermType.LONGITUDE:
                steps[:, column] /= np.cos(np.radians(centers[:, column - 1]))
            rounded = np.rint(query_values[:, column] / steps[:, column]) * steps[:, column]
            rounded = np.clip(rounded, -90, 90) if term == TermType.LATITUDE else rounded
            centers[:, column] = np.where(np.isfinite(rounded), rounded, query_values[:, column])
    query_indices = np.arange(len(query_values))
    center_ranges = CandidateRanges(
        row_order=query_indices,
        stored_values=centers,
        windows=windows._replace(limits=_compute_center_tolerances(windows)),
        query_values=query_values,
        starts=query_indices,
        stops=query_indices + 1,
    )
    return centers, center_ranges.compute_allowed_mask(query_indices[:, None])[:, 0]
