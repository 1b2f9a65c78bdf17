"""Choice of a search strategy, and lazy building of its index. Costs are approximate nanoseconds on one core."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._runtime.parallel import resolve_thread_count
from nearkin._search.cpu import kd_tree, quantized
from nearkin._search.cpu.brute_force import BruteForceSearch
from nearkin._search.cpu.candidates import SearchRequest
from nearkin._search.cpu.deduplicated import DeduplicatedRows, has_many_duplicates
from nearkin._search.cpu.dtw import DTWSearch
from nearkin._search.cpu.int8_scan import build_tuned_scan
from nearkin._search.cpu.kd_tree import KDTreeSearch
from nearkin._search.cpu.point_space import SQUARED_L2_NORM, PointSpace
from nearkin._search.cpu.quantized import QuantizedBruteForce, choose_int16_quantizer
from nearkin._search.cpu.rotation import rotate_if_correlated
from nearkin._search.cpu.row_blocks import can_split_rows, search_row_blocks
from nearkin._search.cpu.strategy import SearchStrategy
from nearkin._search.matrix import round_up, to_flat_matrix
from nearkin._search.metrics.distance import Distance

ALGORITHMS = ("auto", "kd_tree", "brute")

_NEGLIGIBLE_COST = 3e3
"""No index can speed up a request that costs less than this."""
_SETUP_COST = 3e5
_MIN_ROWS_TO_TUNE, _MAX_DIMENSIONS_TO_TUNE = 512, 8192
_MIN_PAIRS_TO_TUNE, _MIN_PRODUCTS_TO_TUNE = 1e7, 1e9
"""A scan of this many pairs of points, plus this many products, takes about ten times as long as tuning it."""
_MAX_SMALL_QUERY_COUNT, _MAX_SMALL_RESULT_COUNT = 128, 1 << 14
_MIN_ROWS_TO_REORDER, _MIN_QUERIES_TO_REORDER = 8192, 600
_MIN_CALLS_TO_AMORTIZE = 4
"""After this many requests, many more are assumed to follow."""
_MIN_ELEMENTS_TO_PREBUILD = 500_000
_MIN_TREE_ROWS_PER_DIMENSION = 32
_MAX_LOW_DIMENSION_COUNT = 4
"""Up to this number of dimensions, a tree always prunes well."""
_MIN_TRIAL_ROWS, _MAX_TRIAL_SUBSAMPLING = 1000, 16
_ELEMENTS_PER_BLOCK, _MIN_BLOCK_ROWS = 1 << 21, 8192


@dataclass
class _DeduplicatedSearch:
    """The unique rows, and the planner that searches them."""

    rows: DeduplicatedRows
    planner: "SearchPlanner"


class SearchPlanner:
    """The owner of the indexes over `rows`, which picks the cheapest strategy for each request.

    The choice depends only on the rows and on the requests so far. Threads may race to build an index. That wastes time
    but is harmless, and without a lock a fork cannot deadlock.
    """

    def __init__(self, rows: np.ndarray, distance: Distance, algorithm: str, n_jobs: int | None) -> None:
        self._rows, self._distance, self._algorithm, self._n_jobs = rows, distance, algorithm, n_jobs
        self._brute_force = BruteForceSearch(len(rows), distance.formula, n_jobs)
        self._last_strategy: SearchStrategy = self._brute_force
        self._point_space: PointSpace | None = None
        self._tree: KDTreeSearch | None = None
        self._quantized_search: QuantizedBruteForce | None = None
        self._dtw_search: DTWSearch | None = None
        self._deduplicated: _DeduplicatedSearch | None = None
        self._tree_costs: dict[tuple[int, bool, bool], float] = {}
        self._call_count = self._query_count = 0
        self._total_brute_force_cost = 0.0
        self._is_tuned = self._has_offered_reordering = False

    def run_request(self, request: SearchRequest) -> None:
        """Fill the request's outputs with the cheapest strategy, building its index if that is worth the cost."""
        self._call_count += 1
        if self._point_space is None and self._deduplicated is None and not self._should_build_index(request):
            self._brute_force.run_request(request)
        elif deduplicated := self._deduplicate_rows(request):
            deduplicated.rows.run_request(request, deduplicated.planner.run_request)
        elif (block_count := self._choose_block_count(request)) > 1:
            search_row_blocks(self._scan_block, request, len(self._rows), block_count, self._n_jobs)
        else:
            with self._limit_blas_threads(request):
                self._last_strategy = strategy = self._choose_strategy(request)
                strategy.run_request(request)

    def prepare_index(self, request: SearchRequest) -> None:
        """Assume that many requests like `request` will follow, and build their index now if the rows are large."""
        self._call_count = max(self._call_count, _MIN_CALLS_TO_AMORTIZE)
        if self._rows.size >= _MIN_ELEMENTS_TO_PREBUILD:
            if deduplicated := self._deduplicate_rows(request):
                unique_rows = deduplicated.rows.unique_rows
                deduplicated.planner.prepare_index(
                    request._replace(rows=to_flat_matrix(unique_rows), k=min(request.k, len(unique_rows)))
                )
            else:
                with self._limit_blas_threads(request):
                    self._choose_strategy(request)

    def _limit_blas_threads(self, request: SearchRequest) -> AbstractContextManager[None]:
        """Keep the BLAS threads of a rotation or a cost model from competing with those of a large search."""
        return limit_blas_threads() if self._is_worth_tuning(len(request.distances)) else nullcontext()

    def _is_worth_tuning(self, query_count: int) -> bool:
        """Return whether `query_count` queries take far longer than choosing a rotation and an int8 quantizer."""
        space = self._get_point_space()
        return (
            query_count >= _MIN_QUERIES_TO_REORDER
            and space.norm == SQUARED_L2_NORM
            and _MAX_LOW_DIMENSION_COUNT < space.dimension_count <= _MAX_DIMENSIONS_TO_TUNE
            and space.row_count >= _MIN_ROWS_TO_TUNE
            and self._distance.name != "dtw"
            and query_count * space.row_count > _MIN_PAIRS_TO_TUNE + _MIN_PRODUCTS_TO_TUNE / space.dimension_count
        )

    def _deduplicate_rows(self, request: SearchRequest) -> _DeduplicatedSearch | None:
        """Return the search over unique rows, or None if there is none.

        It is built only if no other index exists, the rows have no times or groups, and many rows are repeated.
        """
        can_deduplicate = (
            self._point_space is None
            and self._deduplicated is None
            and not len(request.times)
            and not len(request.groups)
        )
        if can_deduplicate and has_many_duplicates(self._rows, len(request.distances)):
            rows = DeduplicatedRows(self._rows, self._n_jobs)
            self._deduplicated = _DeduplicatedSearch(
                rows, SearchPlanner(rows.unique_rows, self._distance, self._algorithm, self._n_jobs)
            )
        return self._deduplicated

    def should_cache_request(self, request: SearchRequest) -> bool:
        """Return whether `request`, which has just run, is small, and similar ones would use the same strategy."""
        query_count = len(request.distances)
        if (
            self._call_count < _MIN_CALLS_TO_AMORTIZE
            or self._deduplicated is not None
            or query_count > _MAX_SMALL_QUERY_COUNT
            or query_count * request.k > _MAX_SMALL_RESULT_COUNT
        ):
            return False
        return query_count * self._last_strategy.estimate_query_cost(request) < (
            _NEGLIGIBLE_COST if self._last_strategy is self._brute_force else _SETUP_COST
        )

    def prepare_request(self, request: SearchRequest) -> Callable[[], None]:
        """Return a reusable function that runs `request`, on one thread, with the most recent strategy."""
        return self._last_strategy.prepare_request(request)

    def _should_build_index(self, request: SearchRequest) -> bool:
        """Add the request's brute-force cost to the running total, and return whether an index is worth building.

        With "auto", the cost of the request, or after a few calls the total, must exceed that of the build. So small
        requests never compile an index's kernels.
        """
        if self._algorithm != "auto":
            return True
        cost = len(request.distances) * self._brute_force.estimate_query_cost(request)
        self._total_brute_force_cost += cost
        build_cost = _SETUP_COST + quantized.estimate_build_cost(*self._rows.shape)
        if self._call_count < _MIN_CALLS_TO_AMORTIZE:
            return cost > build_cost
        return cost > _NEGLIGIBLE_COST and self._total_brute_force_cost > build_cost

    def _choose_block_count(self, request: SearchRequest) -> int:
        """Return the number of row blocks in which to scan without keeping an index, or 1 to use an index.

        Blocks are used for a first request of a few queries over many rows, since it may be the only request.
        """
        block_count = min(self._rows.size // _ELEMENTS_PER_BLOCK, len(self._rows) // _MIN_BLOCK_ROWS)
        is_one_off = (
            self._call_count == 1 and len(request.distances) <= _MAX_SMALL_QUERY_COUNT and can_split_rows(request)
        )
        if block_count < 2 or not is_one_off or self._algorithm != "auto" or self._distance.name == "dtw":
            return 1
        if self._should_use_tree(self._get_point_space(), request):
            return 1
        return round_up(block_count, min(block_count, resolve_thread_count(self._n_jobs)))

    def _scan_block(self, request: SearchRequest, start: int, stop: int) -> None:
        """Run `request` over the rows in `range(start, stop)` with a temporary quantized index."""
        space = self._get_point_space()
        QuantizedBruteForce(
            space, choose_int16_quantizer(space), n_jobs=1, reorder=False, row_range=range(start, stop)
        ).run_request(request)

    def _get_point_space(self) -> PointSpace:
        """Return the `PointSpace` of the rows, creating it on first use."""
        self._point_space = space = self._point_space or PointSpace(self._rows, self._distance)
        return space

    def _choose_strategy(self, request: SearchRequest) -> SearchStrategy:
        """Return the DTW, k-d tree or quantized strategy for `request`, building its index if necessary."""
        space = self._get_point_space()
        self._query_count += len(request.distances)
        if self._distance.name == "dtw":
            self._dtw_search = dtw_search = self._dtw_search or DTWSearch(space, self._n_jobs)
            return dtw_search
        should_tune = self._is_worth_tuning(self._query_count)
        # A tree that already beats the scan gains less from a rotation than that costs.
        prefers_tree = self._algorithm == "auto" and self._should_use_tree(space, request)
        if should_tune and not self._is_tuned and self._tree is None and not prefers_tree:
            self._is_tuned, self._quantized_search = True, None
            self._point_space = space = rotate_if_correlated(space, self._query_count, request.k)
        if self._algorithm == "kd_tree" or prefers_tree:
            self._tree = tree = self._tree or KDTreeSearch(space, self._n_jobs)
            return tree
        should_reorder = space.row_count >= _MIN_ROWS_TO_REORDER and self._query_count >= _MIN_QUERIES_TO_REORDER
        should_reorder &= len(request.distances) > 1
        if (quantized_search := self._quantized_search) is None or should_reorder > self._has_offered_reordering:
            self._quantized_search = quantized_search = (
                build_tuned_scan(space, request.k, self._n_jobs, reorder=should_reorder)
                if should_tune
                else QuantizedBruteForce(space, choose_int16_quantizer(space), self._n_jobs, reorder=should_reorder)
            )
            self._has_offered_reordering = should_reorder
        return quantized_search

    def _should_use_tree(self, space: PointSpace, request: SearchRequest) -> bool:
        """Return whether a k-d tree is estimated to beat the quantized scan. The estimate may build the tree."""
        query_count, shape = len(request.distances), (space.row_count, space.dimension_count)
        # Few queries leave lanes of a tile idle, and lie too far apart for early exits.
        max_cost = quantized.estimate_scan_cost(
            space, request.k, exits_early=query_count >= _MIN_QUERIES_TO_REORDER
        ) * max(1, QuantizedBruteForce.tile_size / query_count)
        # This request alone must repay the build.
        if self._tree is None and self._call_count < _MIN_CALLS_TO_AMORTIZE:
            probe_cost = _SETUP_COST if space.dimension_count > _MAX_LOW_DIMENSION_COUNT else 0
            max_cost -= (
                kd_tree.estimate_build_cost(*shape)
                + probe_cost
                - (not self._quantized_search) * quantized.estimate_build_cost(*shape)
            ) / query_count
        if (
            kd_tree.estimate_min_query_cost(space, request.k) > max_cost
            or space.row_count < _MIN_TREE_ROWS_PER_DIMENSION * space.dimension_count
        ):
            return False
        if space.dimension_count <= _MAX_LOW_DIMENSION_COUNT:
            return True
        key = request.k, query_count < QuantizedBruteForce.tile_size, len(request.radius) > 0
        if key not in self._tree_costs:
            self._tree_costs[key] = self._estimate_tree_cost(space, request, max_cost)
        return self._tree_costs[key] < max_cost

    def _estimate_tree_cost(self, space: PointSpace, request: SearchRequest, max_cost: float) -> float:
        """Return the tree's cost per query, from probe queries, and keep the tree if that is below `max_cost`.

        The dimension count predicts the cost poorly. A cheap tree of a subsample is probed first, and the full tree is
        built only if that estimate is within `max_cost`.
        """
        size_ratio = min(_MAX_TRIAL_SUBSAMPLING, space.row_count // max(_MIN_TRIAL_ROWS, 8 * request.k))
        if self._tree is None and size_ratio > 2:
            sample_tree = KDTreeSearch(space, self._n_jobs, space.sample_row_indices(space.row_count // size_ratio))
            if (cost := sample_tree.estimate_query_cost(request, max_cost, size_ratio=size_ratio)) > max_cost:
                return cost
        tree = self._tree or KDTreeSearch(space, self._n_jobs)
        if (cost := tree.estimate_query_cost(request, max_cost)) < max_cost:
            self._tree = tree
        return cost
