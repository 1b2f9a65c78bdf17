"""The entry point of the in-memory search: stored rows, a distance, and the nearest eligible rows of each query."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearkin._errors import check_choice
from nearkin._runtime.parallel import resolve_thread_count
from nearkin._search.cpu.brute_force import NO_SCALING
from nearkin._search.cpu.candidates import SearchRequest, create_collector, link_reranker
from nearkin._search.cpu.point_space import sample_quasirandom_indices
from nearkin._search.cpu.range_search import CandidateRanges, RangeSearch
from nearkin._search.inner_product import InnerProductSearcher
from nearkin._search.matrix import to_flat_matrix
from nearkin._search.metrics.distance import Distance
from nearkin._search.planner import ALGORITHMS, SearchPlanner
from nearkin._search.protocol import NeighborSearch

_EMPTY_FLOATS, _EMPTY_INTS = np.empty(0), np.empty(0, np.int64)
_MAX_CACHED_REQUESTS = 8
_TYPICAL_BATCH_SIZE = 1000


class _CachedRequest(NamedTuple):
    """A small request, reused for later queries of the same shape, as setup costs several times more than running."""

    queries: np.ndarray
    run: Callable[[], None]
    distances: np.ndarray
    indices: np.ndarray


class Searcher(NeighborSearch):
    """Exact search among `rows`, which are not copied. Construction is cheap, as indexes are built lazily.

    Rows and queries may hold NaN, but no infinity. It is thread-safe and fork-safe.
    """

    rows: np.ndarray

    def __init__(
        self,
        rows: np.ndarray,
        distance: Distance,
        *,
        algorithm: str = "auto",
        n_jobs: int | None = None,
        times: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        resolve_thread_count(n_jobs)
        self.rows, self.distance, self.n_jobs, self.times, self.groups = rows, distance, n_jobs, times, groups
        self.algorithm = check_choice("algorithm", algorithm, ALGORITHMS)
        _check_shape(rows, (len(rows), len(distance.terms)))
        row_attributes = (
            _to_kernel_array(times, len(rows), _EMPTY_FLOATS),
            _to_kernel_array(groups, len(rows), _EMPTY_INTS),
        )
        self._stored_fields = distance.formula, to_flat_matrix(rows), *row_attributes
        self._planner = SearchPlanner(rows, distance, algorithm, n_jobs)
        self._cached_requests: dict[tuple[tuple[int, ...], int], _CachedRequest] = {}

    def __reduce__(self) -> Any:
        constructor = partial(
            Searcher, algorithm=self.algorithm, n_jobs=self.n_jobs, times=self.times, groups=self.groups
        )
        return constructor, (self.rows, self.distance)

    def find_nearest(
        self,
        queries: np.ndarray,
        k: int,
        *,
        before_times: np.ndarray | None = None,
        excluded_groups: np.ndarray | None = None,
        radius: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        key = (queries.shape, k) if before_times is None and excluded_groups is None and radius is None else None
        # Popping the entry keeps other threads from using it.
        if key and (cached := self._cached_requests.pop(key, None)):
            cached.queries[...] = queries
            cached.run()
            results = cached.distances.copy(), cached.indices.copy()
            self._cached_requests[key] = cached
            return results
        request = self._build_request(queries, k, before_times, excluded_groups, radius)
        if self._run_request(request) and key and self._planner.should_cache_request(request):
            self._cache_request(key, request)
        return request.distances, request.indices

    def find_any_within(self, queries: np.ndarray, k: int, *, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `find_nearest`, but return any `k` rows within `radius`, in any order, which avoids sorting."""
        request = self._build_request(queries, k, before_times=None, excluded_groups=None, radius=radius)._replace(
            is_unordered=True
        )
        self._run_request(request)
        return request.distances, request.indices

    def find_nearest_in_ranges(
        self,
        ranges: CandidateRanges,
        queries: np.ndarray,
        k: int,
        *,
        before_times: np.ndarray | None = None,
        excluded_groups: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `find_nearest`, but search only the rows that `ranges` allows for each query, by brute force.

        There must be at least one stored row.
        """
        request = self._build_request(queries, k, before_times, excluded_groups, radius=None)
        _check_shape(ranges.starts, (len(queries),))
        RangeSearch(ranges, self.n_jobs).run_request(request)
        return request.distances, request.indices

    def prepare_index(self, k: int) -> None:
        """Build the index for many queries of `k` neighbors ahead of time, so that the first is not delayed."""
        queries, k = self.rows[sample_quasirandom_indices(len(self.rows), _TYPICAL_BATCH_SIZE)], min(k, len(self.rows))
        outputs = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
        self._planner.prepare_index(
            SearchRequest(
                *self._stored_fields, to_flat_matrix(queries), _EMPTY_FLOATS, _EMPTY_INTS, _EMPTY_FLOATS, k, *outputs
            )
        )

    def _build_request(
        self,
        queries: np.ndarray,
        k: int,
        before_times: np.ndarray | None,
        excluded_groups: np.ndarray | None,
        radius: np.ndarray | None,
    ) -> SearchRequest:
        """Validate the arguments' shapes, and return a request with uninitialized (n_queries, k) outputs."""
        query_count, (row_count, column_count) = len(queries), self.rows.shape
        _check_shape(queries, (query_count, column_count))
        if (before_times is not None and self.times is None) or (excluded_groups is not None and self.groups is None):
            raise ValueError("before_times requires a searcher with times, and excluded_groups one with groups.")
        distances, indices = np.empty((query_count, k)), np.empty((query_count, k), np.int64)
        constraints = (
            _to_kernel_array(before_times, query_count, _EMPTY_FLOATS),
            _to_kernel_array(excluded_groups, query_count, _EMPTY_INTS),
            _to_kernel_array(radius, query_count, _EMPTY_FLOATS),
        )
        return SearchRequest(
            *self._stored_fields, to_flat_matrix(queries), *constraints, min(int(k), row_count), distances, indices
        )

    def _run_request(self, request: SearchRequest) -> bool:
        """Fill the request's outputs. Return False, after only padding them, if it has no queries or its k is 0."""
        if not (len(request.distances) and request.k):
            request.distances[:], request.indices[:] = np.inf, -1
            return False
        self._planner.run_request(request)
        return True

    def _cache_request(self, key: tuple[tuple[int, ...], int], request: SearchRequest) -> None:
        """Store a reusable copy of `request`, with its own buffers, under `key`: (shape of the queries, k)."""
        if len(self._cached_requests) >= _MAX_CACHED_REQUESTS:
            self._cached_requests.clear()
        queries, distances, indices = np.zeros(key[0]), request.distances.copy(), request.indices.copy()
        request = request._replace(queries=to_flat_matrix(queries), distances=distances, indices=indices)
        self._cached_requests[key] = _CachedRequest(queries, self._planner.prepare_request(request), distances, indices)


def create_searcher(
    rows: np.ndarray,
    distance: Distance,
    *,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    times: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Searcher:
    """Return an exact search among `rows`, of shape (n_rows, n_columns). Every in-memory search is constructed here.

    `times` and `groups` have shape (n_rows,), and are required by `before_times` and `excluded_groups` in queries.
    """
    return Searcher(rows, distance, algorithm=algorithm, n_jobs=n_jobs, times=times, groups=groups)


def create_any_searcher(rows: np.ndarray, distance: Distance, *, n_jobs: int | None, **options: Any) -> NeighborSearch:
    """Like `create_searcher`, but `distance` may also be the inner product, which has only one strategy."""
    if distance.name == "inner_product":
        return InnerProductSearcher(rows, n_jobs)
    return create_searcher(rows, distance, n_jobs=n_jobs, **options)


def compile_reranker() -> None:
    """Compile, or load from the cache, the reranking that every search strategy calls."""
    searcher = Searcher(np.zeros((1, 1)), Distance.from_metric("euclidean", 1))
    request = searcher._build_request(searcher.rows, 1, before_times=None, excluded_groups=None, radius=None)
    link_reranker(request, NO_SCALING, create_collector(request))


def _check_shape(array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape:  # Kernels do not check bounds.
        raise ValueError(f"Expected an array of shape {shape}, not {array.shape}.")


def _to_kernel_array(values: np.ndarray | None, length: int, empty_array: np.ndarray) -> np.ndarray:
    """Return `values` as a contiguous array of shape (length,) and `empty_array`'s dtype; `empty_array` for None."""
    if values is None:
        return empty_array
    values = np.require(values, empty_array.dtype, ["C", "W", "A"])
    _check_shape(values, (length,))
    return values
