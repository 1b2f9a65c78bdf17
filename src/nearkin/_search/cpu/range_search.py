"""Search under per-query conditions: a contiguous range of sorted rows, and tolerance windows on some values."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._search.cpu.brute_force import NO_SCALING, estimate_distance_cost
from nearkin._search.cpu.candidates import (
    CONSERVATIVE,
    CandidateCollector,
    SearchRequest,
    create_collector,
    has_constraints,
    init_query,
    is_eligible,
    link_reranker,
    rerank_candidates,
)
from nearkin._search.cpu.point_space import ScoreScale
from nearkin._search.cpu.strategy import SearchFunction, SearchStrategy
from nearkin._search.metrics.exact_distance import TermType
from nearkin._search.metrics.haversine import EARTH_RADIUS, compute_haversine_distance

RELATIVE_TOLERANCE = 1e-15
"""Relative to the values' magnitude. It keeps 0.4 within 0.3 of 0.1 despite floating-point rounding."""


class ValueWindows(NamedTuple):
    """For each constrained column: its `TermType`, its period and the largest allowed difference.

    A location's limit is in km, at the index of its latitude.
    """

    terms: np.ndarray
    periods: np.ndarray
    limits: np.ndarray


class CandidateRanges(NamedTuple):
    """The rows allowed for each query.

    Query q allows those of `row_order[starts[q] : stops[q]]` whose values lie within `windows` of `query_values[q]`.
    """

    row_order: np.ndarray
    stored_values: np.ndarray
    """Shape (n_rows, n_window_columns), in the order of `row_order`."""
    windows: ValueWindows
    query_values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def take(self, query_indices: np.ndarray) -> "CandidateRanges":
        """Return the ranges of the queries at `query_indices`."""
        return self._replace(
            query_values=self.query_values[query_indices],
            starts=self.starts[query_indices],
            stops=self.stops[query_indices],
        )

    def compute_allowed_mask(self, ranks: np.ndarray) -> np.ndarray:
        """Return whether each query allows each of its `ranks`: (n_queries, n) indices into `row_order`, or -1."""
        allowed = np.empty(ranks.shape, np.bool_)
        _fill_allowed_mask(self, np.ascontiguousarray(ranks), allowed)
        return allowed


class RangeSearch(SearchStrategy):
    """Brute-force search that computes the exact distance to every row that `ranges` allows."""

    def __init__(self, ranges: CandidateRanges, n_jobs: int | None) -> None:
        super().__init__(n_jobs)
        self._ranges = ranges

    def estimate_query_cost(self, request: SearchRequest) -> float:
        return (
            float(np.mean(self._ranges.stops - self._ranges.starts)) * estimate_distance_cost(request.formula)
            + 100 * request.k
        )

    def build_search_function(self, request: SearchRequest, query_indices: np.ndarray) -> SearchFunction:
        collector = create_collector(request)
        link_reranker(request, NO_SCALING, collector)
        return lambda _: _search_ranges(request, NO_SCALING, collector, query_indices, self._ranges)


@jit_inline
def _compute_min_distance_km(latitude: float, longitude_difference: float) -> float:
    """Return a cheap lower bound, from truncated series, on the great-circle distance between two locations.

    `latitude` is the larger of their absolute latitudes. Both arguments are in degrees.
    """
    latitude_radians = math.radians(latitude)
    longitude_radians = math.radians(abs(longitude_difference - 360 * np.rint(longitude_difference * (1 / 360))))
    return (
        0.999
        * EARTH_RADIUS
        * (1 - latitude_radians * latitude_radians / 2)
        * longitude_radians
        * (1 - longitude_radians * longitude_radians * (1 / 24))
    )


@jit_inline
def _is_within_windows(ranges: CandidateRanges, query_index: int, rank: int) -> bool:
    """Return whether the row at `rank` in `row_order` is within all the query's windows. NaN is within none."""
    terms, periods, limits = ranges.windows
    for j in range(len(terms)):
        a, b = ranges.query_values[query_index, j], ranges.stored_values[rank, j]
        difference = abs(a - b)
        if terms[j] == TermType.LONGITUDE.value:
            continue
        if terms[j] == TermType.LATITUDE.value:
            a_longitude, b_longitude = ranges.query_values[query_index, j + 1], ranges.stored_values[rank, j + 1]
            if _compute_min_distance_km(max(abs(a), abs(b)), a_longitude - b_longitude) > limits[j]:
                return False
            difference = compute_haversine_distance(a, a_longitude, b, b_longitude)
        elif terms[j] == TermType.CYCLE.value:
            difference = min(difference % periods[j], periods[j] - difference % periods[j])
        if not difference <= limits[j] + RELATIVE_TOLERANCE * max(abs(a), abs(b)):
            return False
    return True


@noalloc_kernel
def _fill_allowed_mask(ranges: CandidateRanges, ranks: np.ndarray, allowed: np.ndarray) -> None:
    """Set `allowed[q, j]` to whether `ranks[q, j]` is within the range and the windows of query q."""
    for query_index in range(len(ranks)):
        for j in range(ranks.shape[1]):
            rank = ranks[query_index, j]
            allowed[query_index, j] = ranges.starts[query_index] <= rank < ranges.stops[
                query_index
            ] and _is_within_windows(ranges, query_index, rank)


@noalloc_kernel
def _search_ranges(
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    query_indices: np.ndarray,
    ranges: CandidateRanges,
) -> int:
    """Search the allowed rows of each query exactly. Return 0, as no query needs a retry."""
    candidates, is_constrained = collector.candidates[0], has_constraints(request)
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
        rank, stop, is_final = ranges.starts[query_index], ranges.stops[query_index], False
        while not is_final:
            count = 0
            while rank < stop and count < len(candidates):
                row = candidates[count] = ranges.row_order[rank]
                count += _is_within_windows(ranges, query_index, rank) and (
                    not is_constrained or is_eligible(request, query_index, row)
                )
                rank += 1
            is_final = rank >= stop
            rerank_candidates(request, scaling, collector, 0, count, is_final)
    return 0
