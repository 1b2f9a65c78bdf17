"""Brute-force search without an index. It suits small requests, and a few queries over many rows."""

import numpy as np

from nearkin._runtime.jit import jit_inline
from nearkin._runtime.parallel import resolve_thread_count
from nearkin._runtime.simd import load, reduce_sum, splat
from nearkin._search.cpu.candidates import (
    CONSERVATIVE,
    CandidateCollector,
    SearchRequest,
    create_collector,
    has_constraints,
    init_query,
    is_eligible,
    rerank_candidates,
    search_kernel,
)
from nearkin._search.cpu.point_space import ScoreScale
from nearkin._search.cpu.row_blocks import can_split_rows, search_row_blocks
from nearkin._search.cpu.strategy import SearchFunction, SearchStrategy
from nearkin._search.matrix import VECTOR_SIZE, FlatMatrix, count_elements, load_vector, read_row, to_unsigned
from nearkin._search.metrics.exact_distance import SAFE_SUM_RANGE, DistanceFormula, FormulaType

NO_SCALING = ScoreScale(norm=0, scale=1.0, sphere_radius=0.0, quantization_scale=1.0, relative_error=0.0)
"""A placeholder for searches that compute no scores, and so never use the score limit."""
_MIN_BLOCK_COST = 1e6
"""In nanoseconds: the least work that justifies a thread and a merge."""


def estimate_distance_cost(formula: DistanceFormula) -> float:
    """Return the approximate time of one exact distance, in nanoseconds."""
    if formula.formula_type == FormulaType.DTW:
        return 2.0 * formula.column_count * min(formula.column_count, 2 * formula.window + 2)
    if formula.p not in (1, 2, np.inf):
        return 30 + (3 if formula.p == 3 else 20) * formula.column_count
    if formula.formula_type == FormulaType.MIXED:
        return 30 + 3 * formula.column_count
    return (
        25 + 0.8 * formula.column_count
        if formula.formula_type == FormulaType.COSINE
        else 4 + 0.2 * formula.column_count
    )


class BruteForceSearch(SearchStrategy):
    """A linear scan of the original rows, with a float64 prefilter for Euclidean and Manhattan distances."""

    def __init__(self, row_count: int, formula: DistanceFormula, n_jobs: int | None) -> None:
        super().__init__(n_jobs)
        self.row_count = row_count
        self._row_cost = estimate_distance_cost(formula)

    def estimate_query_cost(self, request: SearchRequest) -> float:
        return self.row_count * self._row_cost + 100 * request.k

    def build_search_function(self, request: SearchRequest, query_indices: np.ndarray) -> SearchFunction:
        collector = create_collector(request)
        return lambda _: _search_all_rows(request, NO_SCALING, collector, query_indices, 0, self.row_count)

    def run_request(self, request: SearchRequest) -> None:
        """Fill the request's outputs. With fewer queries than threads, a costly scan is split by rows instead."""
        max_block_count = int(self.row_count * self._row_cost / _MIN_BLOCK_COST)
        if (
            max_block_count < 2
            or (thread_count := resolve_thread_count(self.n_jobs)) <= len(request.distances)
            or not can_split_rows(request)
        ):
            super().run_request(request)
            return

        def search_block(block_request: SearchRequest, start: int, stop: int) -> None:
            _search_all_rows(
                block_request,
                NO_SCALING,
                create_collector(block_request),
                self.order_queries(block_request),
                start,
                stop,
            )

        search_row_blocks(search_block, request, self.row_count, min(thread_count, max_block_count), self.n_jobs)


@search_kernel
def _search_all_rows(
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    query_indices: np.ndarray,
    first_row: int,
    stop_row: int,
) -> int:
    """Search rows `first_row` to `stop_row` (exclusive) for each query. Return 0, as no query needs a retry."""
    formula, candidates, is_constrained = request.formula, collector.candidates[0], has_constraints(request)
    has_prefilter = formula.formula_type == FormulaType.NUMERIC.value and (formula.p == 2 or formula.p == 1)
    # Reading whole vectors from beyond this flat index would overrun the array.
    max_vector_start = count_elements(request.rows) - formula.parameters.shape[1]
    for query_index in query_indices:
        init_query(
            request,
            scaling,
            collector,
            0,
            query_index,
            CONSERVATIVE,
            score_offset=0.0,
            absolute_error=0.0,
            absolute_margin=0.0,
        )
        read_row(request.queries, query_index, formula.column_count, collector.scratch[2])
        row, batch_size = first_row, request.k + 16
        while row < stop_row:
            count = 0
            sum_limit = (
                _compute_sum_limit(formula.p, collector.query_states[0].distance_bound) if has_prefilter else np.inf
            )
            while count < batch_size and row < stop_row:
                start = row * formula.column_count
                can_prefilter = sum_limit < np.inf and start <= max_vector_start
                if not (
                    can_prefilter
                    and _compute_approximate_sum(formula, collector.scratch[2], request.rows, start) > sum_limit
                ):
                    candidates[to_unsigned(count)] = row
                    count += not is_constrained or is_eligible(request, query_index, row)
                row += 1
            rerank_candidates(request, scaling, collector, 0, count, is_final=row == stop_row)
            # Batches start small: the first is sorted in full, later ones only where they beat the k-th distance.
            batch_size = batch_size if has_prefilter else min(2 * batch_size, len(candidates))
    return 0


@jit_inline
def _compute_sum_limit(p: float, distance: float) -> float:
    """Return an upper bound on `_compute_approximate_sum` for any row within `distance`.

    It allows for rounding and underflow, and is inf if the sum could overflow.
    """
    total = distance * distance if p == 2 else distance
    return total * (1 + 1e-9) + SAFE_SUM_RANGE[0] if total < SAFE_SUM_RANGE[1] else np.inf


@jit_inline
def _compute_approximate_sum(formula: DistanceFormula, query: np.ndarray, rows: FlatMatrix, start: int) -> float:
    """Return the sum of squared (p=2) or absolute (p=1) scaled differences; NaN if a value is missing.

    The row begins at flat index `start` of `rows`. It is read in whole vectors, and so possibly past its end.
    """
    totals = splat(0.0, VECTOR_SIZE)
    for j in range(0, formula.column_count, VECTOR_SIZE):
        differences = abs(load_vector(rows, start + j) - load(query, j, VECTOR_SIZE)) * load(
            formula.parameters, j, VECTOR_SIZE
        )
        totals += differences * differences if formula.p == 2 else differences
    return reduce_sum(totals)
