"""Filter-and-refine search: collect the candidates that a strategy's filter passes, and rerank them exactly.

A strategy gives each row an approximate *score*, and may drop the row only if that exceeds the query's `limit`.
`rerank_candidates` computes the exact distances of the rest. Once k rows are known within a distance d, the limit is

    proven_limit = ((d * scale * quantization_scale + absolute_error) * (1 + relative_error)) ** m

where m is 2 for a sum of squares, and otherwise 1. It holds because two points of a `PointSpace` are never further
apart than `scale` times their rows' exact distance; rounding the points, at `quantization_scale` filter units per
coordinate unit, adds at most `absolute_error` to that; and the filter's own sum errs by at most the fraction
`relative_error`. So a row that scores higher lies beyond d, and neither beats nor ties the k-th. The query's
`score_offset`, which its missing values add against every row, is first subtracted from (d * scale) ** m.

Exact distances cost more than scores, so an OPTIMISTIC search also sets an `optimistic_limit` just above the k-th
lowest score, and reranks only what is left at the end. If then `proven_limit <= optimistic_limit`, nothing was dropped
that the proven limit would have kept. Otherwise the query is searched again in RETRY mode, which like CONSERVATIVE mode
uses the proven limit alone.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import SharedCallee, jit_callee, jit_inline, monomorphic_kernel
from nearkin._runtime.simd import count_trailing_zeros, load, maximum, minimum, prefetch, shift_lanes, splat, store
from nearkin._search.cpu.point_space import SQUARED_L2_NORM, ScoreScale
from nearkin._search.cpu.top_k import (
    LANE_COUNT,
    SORT_RUN_LENGTH,
    estimate_kth_score,
    is_nearer,
    merge_sorted_neighbors,
    sort_neighbors,
)
from nearkin._search.matrix import (
    VECTOR_SIZE,
    FlatMatrix,
    prefetch_element,
    read_row,
    round_up,
    take_rows,
    to_flat_matrix,
    to_signed,
    to_unsigned,
)
from nearkin._search.metrics.exact_distance import DistanceFormula, FormulaType, compute_distances

OPTIMISTIC, CONSERVATIVE, RETRY = range(3)
MAX_HITS = 64
"""The maximum number of rows in one call of `push_candidates`."""

NO_LIMIT = 1e38
_MAX_SMALL_K = 16
"""Up to this k, the k lowest scores are kept sorted in one SIMD vector."""
_RELATIVE_MARGIN = 1.0005


class SearchRequest(NamedTuple):
    """The inputs and output arrays of a search for a batch of queries. Unused constraints are empty arrays.

    `times` and `groups` have shape (n_rows,); `before_times`, `excluded_groups` and `radius` have shape (n_queries,). A
    search writes to `distances` and `indices`, of shape (n_queries, k or more), and pads them with (inf, -1).
    """

    formula: DistanceFormula
    rows: FlatMatrix
    times: np.ndarray
    groups: np.ndarray
    queries: FlatMatrix
    before_times: np.ndarray
    excluded_groups: np.ndarray
    radius: np.ndarray
    k: int
    distances: np.ndarray
    indices: np.ndarray
    is_unordered: bool = False
    """Whether any k rows within the radius suffice, in any order. The mode is then always CONSERVATIVE."""

    def take(
        self, query_indices: np.ndarray, queries: np.ndarray | None = None, result_capacity: int = 0
    ) -> "SearchRequest":
        """Return a request, with new output arrays, for the queries at `query_indices`.

        If `queries` is given, it replaces their values, and they keep their constraints. The outputs have
        `result_capacity` columns, or k if that is 0. `is_unordered` is reset to False.
        """
        queries = take_rows(self.queries, query_indices, self.formula.column_count) if queries is None else queries
        before_times, excluded_groups, radius = (
            constraint[query_indices] if len(constraint) else constraint
            for constraint in (self.before_times, self.excluded_groups, self.radius)
        )
        shape = len(queries), result_capacity or self.k
        outputs = np.empty(shape), np.empty(shape, np.int64)
        return SearchRequest(
            *self[:4], to_flat_matrix(queries), before_times, excluded_groups, radius, self.k, *outputs
        )


_QUERY_STATE_DTYPE = np.dtype(
    [
        ("query_index", np.int64),
        ("mode", np.int64),  # OPTIMISTIC, CONSERVATIVE or RETRY
        ("pending_count", np.int64),  # candidates that await reranking
        ("prune_threshold", np.int64),  # the `pending_count` at which `prune_candidates` must be called
        ("result_count", np.int64),  # neighbors written to the request so far
        ("distance_bound", np.float64),  # the radius, or the exact k-th distance so far
        ("score_offset", np.float64),  # what the query's missing values add against every row
        ("absolute_error", np.float64),  # bound on the rounding error of the points, in the filter's units
        ("kth_score", np.float32),  # upper bound on the k-th lowest score so far
        ("relative_margin", np.float32),  # `tighten_limit` multiplies the k-th approximate distance by this
        ("absolute_margin", np.float32),  # and then adds this
        ("proven_limit", np.float32),
        ("optimistic_limit", np.float32),
        ("limit", np.float32),  # the lesser of the two limits; a row that scores higher may be dropped
    ],
    align=True,
)


class CandidateCollector(NamedTuple):
    """One thread's working memory. The first four arrays have a row for each query in progress."""

    query_states: np.ndarray
    scores: np.ndarray
    candidates: np.ndarray
    """The row indices of the pending candidates, aligned with `scores`."""
    lowest_scores: np.ndarray
    """For a small k, the lowest scores so far, sorted. For a larger k, `prune_candidates` selects them in bulk."""
    distances: np.ndarray
    """Shape (2, capacity), like `indices`: the double buffer of `sort_neighbors`."""
    indices: np.ndarray
    scratch: np.ndarray
    """Rows 0 and 1 are scratch space for `compute_distances`; row 2 holds the query."""
    float32_distances: np.ndarray
    tie_counts: np.ndarray
    reranker_address: np.ndarray
    reranker_frame: np.ndarray
    """It records the request and the scaling, so a collector serves only one of each."""


def compute_capacity(k: int) -> int:
    """Return the length of one query's candidate buffer in a search for `k` neighbors."""
    return round_up(2 * k + 2 * MAX_HITS, LANE_COUNT)


def create_collector(request: SearchRequest, query_count: int = 1, capacity: int = 0) -> CandidateCollector:
    """Allocate a collector for `query_count` simultaneous queries. Each must be set up by `init_query`.

    `capacity` is the length of each query's candidate buffer, or 0 for the least that `request` needs.
    """
    capacity = capacity or compute_capacity(request.k)
    return CandidateCollector(
        query_states=np.empty(query_count, _QUERY_STATE_DTYPE),
        scores=np.empty((query_count, capacity + LANE_COUNT), np.float32),
        candidates=np.empty((query_count, capacity), np.uint32),
        lowest_scores=np.empty((query_count, _MAX_SMALL_K), np.float32),
        distances=np.empty((2, capacity)),
        indices=np.empty((2, capacity), np.int64),
        scratch=np.zeros((3, round_up(request.formula.column_count) + VECTOR_SIZE)),
        float32_distances=np.empty(SORT_RUN_LENGTH, np.float32),
        tie_counts=np.empty(SORT_RUN_LENGTH, np.int32),
        reranker_address=_RERANKER.address,
        reranker_frame=_RERANKER.create_frame(),
    )


def search_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `monomorphic_kernel` that reranks candidates. Any other kernel that does needs `link_reranker`.

    The reranking is compiled after the kernel, which gives a background process time to cache it.
    """
    return monomorphic_kernel(function, on_compile=link_reranker)


def link_reranker(*arguments: Any) -> None:
    """Make `rerank_candidates` callable, given `arguments` that include a request, a scaling and a collector."""
    by_type = {type(argument): argument for argument in arguments}
    _RERANKER.link((by_type[SearchRequest], by_type[ScoreScale], by_type[CandidateCollector]), (0, 0, False))


@jit_inline
def init_query(
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    state_index: int,
    query_index: int,
    mode: int,
    score_offset: float,
    absolute_error: float,
    absolute_margin: float,
) -> None:
    """Reset the collector's state `state_index` to start a search for query `query_index` in `mode`.

    `absolute_error` bounds the filter's rounding error, and `absolute_margin` is the optimistic limit's allowance for
    that error. In RETRY mode, the first search's k-th distance is the initial distance bound.
    """
    state, result_capacity = collector.query_states[state_index], request.distances.shape[1]
    state.query_index, state.mode, state.pending_count, state.result_count = query_index, mode, 0, 0
    state.prune_threshold = (
        request.k + 5
        if mode != OPTIMISTIC
        else request.k
        if request.k > _MAX_SMALL_K
        else _get_max_pending_count(collector)
    )
    state.score_offset = score_offset
    state.absolute_error = absolute_error
    state.relative_margin = _RELATIVE_MARGIN + 2 * scaling.relative_error
    state.absolute_margin = absolute_margin
    state.distance_bound = request.radius[query_index] if len(request.radius) else np.inf
    if mode == RETRY and request.distances[query_index, request.k - 1] < state.distance_bound:
        state.distance_bound = request.distances[query_index, request.k - 1]
    state.proven_limit = state.limit = _compute_score_limit(
        request.formula.formula_type, scaling, state.distance_bound, score_offset, absolute_error
    )
    state.kth_score = state.optimistic_limit = NO_LIMIT
    store(collector.lowest_scores, state_index * _MAX_SMALL_K, splat(np.float32(np.inf), _MAX_SMALL_K))
    for offset in range(0, _MAX_SMALL_K + 1, VECTOR_SIZE):
        prefetch(request.distances, query_index * result_capacity + offset)
        prefetch(request.indices, query_index * result_capacity + offset)


@jit_inline
def _compute_score_limit(
    formula_type: int, scaling: ScoreScale, distance: float, score_offset: float, absolute_error: float
) -> float:
    """Return the proven limit: the highest score that a row within the exact `distance` can have.

    The module docstring derives it. A cosine or great-circle distance is first converted to its chord length.
    """
    if distance == np.inf:
        return NO_LIMIT
    if formula_type == FormulaType.COSINE.value:
        distance = math.sqrt(2 * distance)
    elif scaling.sphere_radius and not score_offset and distance < 3 * scaling.sphere_radius:
        distance = 2 * scaling.sphere_radius * math.sin(distance / (2 * scaling.sphere_radius))
    max_distance = distance * scaling.scale * (1 + 1e-9)
    if score_offset:
        max_distance = (
            max_distance * max_distance - score_offset
            if scaling.norm == SQUARED_L2_NORM
            else max_distance - score_offset
        )
        max_distance = (
            0.0 if max_distance < 0 else math.sqrt(max_distance) if scaling.norm == SQUARED_L2_NORM else max_distance
        )
    max_distance = (max_distance * scaling.quantization_scale + absolute_error) * (1 + scaling.relative_error)
    score = max_distance * max_distance if scaling.norm == SQUARED_L2_NORM else max_distance
    return score if score < NO_LIMIT else NO_LIMIT


@jit_inline
def has_constraints(request: SearchRequest) -> bool:
    """Return whether the request has a time or group constraint. A radius does not count."""
    return len(request.before_times) + len(request.excluded_groups) > 0


@jit_inline
def is_eligible(request: SearchRequest, query_index: int, row_index: int) -> bool:
    """Return whether the row satisfies the query's time and group constraints."""
    if len(request.before_times) and not request.times[row_index] < request.before_times[query_index]:
        return False
    return len(request.excluded_groups) == 0 or request.groups[row_index] != request.excluded_groups[query_index]


@jit_inline
def push_candidates(
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    state_index: int,
    hit_mask: int,
    scores: np.ndarray,
    row_indices: np.ndarray,
    offset: int,
) -> None:
    """Append row `row_indices[offset + i]`, with score `scores[i]`, for each set bit i of `hit_mask`.

    The rows become pending candidates of query state `state_index`; ineligible ones are skipped. In an OPTIMISTIC
    search with a small k, this also tightens the query's limit.
    """
    state = collector.query_states[state_index]
    lowest_scores = load(collector.lowest_scores, state_index * _MAX_SMALL_K, _MAX_SMALL_K)
    query_index, pending_count = state.query_index, state.pending_count
    pending_scores, candidates = collector.scores[state_index], collector.candidates[state_index]
    is_constrained, tracks_lowest = has_constraints(request), state.mode == OPTIMISTIC and request.k <= _MAX_SMALL_K
    while hit_mask:
        lane = count_trailing_zeros(hit_mask)
        hit_mask &= hit_mask - 1
        row, score = row_indices[to_unsigned(offset + lane)], scores[to_unsigned(lane)]
        if not is_constrained or is_eligible(request, query_index, row):
            pending_scores[to_unsigned(pending_count)], candidates[to_unsigned(pending_count)] = score, row
            pending_count += 1
            # Branchless sorted insertion: a lane keeps its score, or takes the new one or its predecessor's.
            if tracks_lowest:
                lowest_scores = minimum(lowest_scores, maximum(shift_lanes(-1.0, lowest_scores), score))
    state.pending_count = pending_count
    if tracks_lowest:
        store(collector.lowest_scores, state_index * _MAX_SMALL_K, lowest_scores)
        tighten_limit(scaling, state, collector.lowest_scores[state_index, to_unsigned(request.k - 1)])


@jit_inline
def tighten_limit(scaling: ScoreScale, state: Any, kth_score: np.float32) -> None:
    """Lower the optimistic limit in `state`, given that k rows score at most `kth_score`. It never raises it."""
    if not kth_score < state.kth_score:
        return
    state.kth_score = kth_score
    max_distance = (
        np.sqrt(kth_score) if scaling.norm == SQUARED_L2_NORM else kth_score
    ) * state.relative_margin + state.absolute_margin
    state.optimistic_limit = optimistic_limit = (
        max_distance * max_distance if scaling.norm == SQUARED_L2_NORM else max_distance
    )
    state.limit = optimistic_limit if optimistic_limit < state.proven_limit else state.proven_limit


@jit_callee
def tighten_limit_from_scores(
    request: SearchRequest, scaling: ScoreScale, collector: CandidateCollector, state_index: int, count: int
) -> None:
    """Tighten the optimistic limit from the query's first `count` `collector.scores`, which are of distinct rows."""
    tighten_limit(
        scaling,
        collector.query_states[state_index],
        estimate_kth_score(
            collector.scores[state_index], count, request.k, collector.query_states[state_index].kth_score
        ),
    )


@jit_inline
def should_prune(collector: CandidateCollector, state_index: int) -> bool:
    """Return whether `prune_candidates` must be called before the next `push_candidates`."""
    return collector.query_states[state_index].pending_count >= collector.query_states[state_index].prune_threshold


@jit_inline
def _get_max_pending_count(collector: CandidateCollector) -> int:
    """Return the largest pending count that still leaves space for one call of `push_candidates`."""
    return collector.candidates.shape[1] - MAX_HITS


@jit_inline
def prune_candidates(
    request: SearchRequest, scaling: ScoreScale, collector: CandidateCollector, state_index: int, is_final: bool
) -> bool:
    """Drop the pending candidates above the limit, and rerank the rest if necessary.

    They are reranked if `is_final`, if the mode is not OPTIMISTIC, or if too many remain. Return whether the result so
    far is proven exact; False from the final call means that the query needs a RETRY.
    """
    state, k, max_pending_count = collector.query_states[state_index], request.k, _get_max_pending_count(collector)
    scores, candidates, count = collector.scores[state_index], collector.candidates[state_index], state.pending_count
    selects_in_bulk = state.mode == OPTIMISTIC and k > _MAX_SMALL_K
    if selects_in_bulk and count >= k:
        tighten_limit_from_scores(request, scaling, collector, state_index, count)
    if is_final or count >= max_pending_count or not selects_in_bulk:
        count = _drop_above_limit(state.limit, scores, candidates, count)
        if is_final or state.mode != OPTIMISTIC or count >= max_pending_count - k // 2 - MAX_HITS // 2:
            for i in range(count):
                prefetch_element(request.rows, candidates[i] * request.formula.column_count)
            rerank_candidates(request, scaling, collector, state_index, count, is_final)
            count = 0
    state.pending_count = count
    if selects_in_bulk:
        state.prune_threshold = min(max(count + k // 3, k), max_pending_count)
    return state.proven_limit <= state.optimistic_limit


@jit_inline
def prefetch_candidates(request: SearchRequest, collector: CandidateCollector, state_index: int) -> None:
    """Drop the pending candidates above the limit, and start loading the rows of the rest into the CPU cache."""
    state, candidates = collector.query_states[state_index], collector.candidates[state_index]
    state.pending_count = _drop_above_limit(state.limit, collector.scores[state_index], candidates, state.pending_count)
    for i in range(state.pending_count):
        prefetch_element(request.rows, candidates[i] * request.formula.column_count)


@jit_inline
def select_nearest_candidate(
    request: SearchRequest, scaling: ScoreScale, collector: CandidateCollector, state_index: int
) -> bool:
    """Write the nearest pending candidate as the query's only neighbor, and return whether that is proven exact.

    This replaces the final `prune_candidates` when the output has one column, and avoids sorting. It must follow
    `prefetch_candidates`, and the query must have a pending candidate and no result yet.
    """
    state = collector.query_states[state_index]
    candidates, count = collector.candidates[state_index], state.pending_count
    exact_distances = collector.distances[0]
    read_row(request.queries, state.query_index, request.formula.column_count, collector.scratch[2])
    compute_distances(
        request.formula, collector.scratch[2], request.rows, candidates[:count], exact_distances, collector.scratch
    )
    distance, row = exact_distances[0], to_signed(candidates[0])
    for i in range(1, count):
        if is_nearer(exact_distances[i], to_signed(candidates[i]), distance, row):
            distance, row = exact_distances[i], to_signed(candidates[i])
    request.distances[to_unsigned(state.query_index), 0], request.indices[to_unsigned(state.query_index), 0] = (
        distance,
        row,
    )
    return (
        _compute_score_limit(request.formula.formula_type, scaling, distance, state.score_offset, state.absolute_error)
        <= state.optimistic_limit
    )


@jit_inline
def _drop_above_limit(limit: float, scores: np.ndarray, candidates: np.ndarray, count: int) -> int:
    """Compact the first `count` candidates, in place, to those that score at most `limit`. Return their count."""
    kept_count = 0
    for i in range(count):
        score = scores[i]
        scores[to_unsigned(kept_count)], candidates[to_unsigned(kept_count)] = score, candidates[i]
        kept_count += score <= limit
    return kept_count


@jit_inline
def rerank_candidates(
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    state_index: int,
    count: int,
    is_final: bool,
) -> None:
    """Compute the exact distances of the first `count` candidates, and merge them into the request's outputs.

    Once there are k results, this lowers the proven limit. If `is_final`, the outputs are padded with (inf, -1).
    """
    varying = to_signed(state_index), to_signed(count), bool(is_final)
    _call_reranker(collector.reranker_address[0], collector.reranker_frame, (request, scaling, collector), varying)


def _rerank_candidates(
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    state_index: int,
    count: int,
    is_final: bool,
) -> None:
    state, k, column_count = collector.query_states[state_index], request.k, request.formula.column_count
    query_index, candidates = state.query_index, collector.candidates[state_index]
    read_row(request.queries, query_index, column_count, collector.scratch[2])
    compute_distances(
        request.formula,
        collector.scratch[2],
        request.rows,
        candidates[:count],
        collector.distances[0],
        collector.scratch,
    )
    distances, indices = request.distances[query_index], request.indices[query_index]
    if request.is_unordered:
        _append_within_radius(state, candidates[:count], collector.distances[0], distances[:k], indices[:k])
        count = 0
    distance_bound, last_index = state.distance_bound, indices[k - 1] if state.result_count == k else 1 << 62
    kept_count = 0
    for i in range(count):
        distance = collector.distances[0, i]
        collector.distances[0, to_unsigned(kept_count)], collector.indices[0, to_unsigned(kept_count)] = (
            distance,
            candidates[i],
        )
        kept_count += is_nearer(distance, to_signed(candidates[i]), distance_bound, last_index)
    if kept_count:
        buffer_index = sort_neighbors(
            collector.distances, collector.indices, kept_count, collector.float32_distances, collector.tie_counts
        )
        new_distances = collector.distances[buffer_index, :kept_count]
        new_indices = collector.indices[buffer_index, :kept_count]
        state.result_count = merge_sorted_neighbors(
            distances[:k], indices[:k], state.result_count, new_distances, new_indices
        )
        if state.result_count == k:
            state.distance_bound = distances[k - 1]
            state.proven_limit = _compute_score_limit(
                request.formula.formula_type, scaling, state.distance_bound, state.score_offset, state.absolute_error
            )
            state.limit = state.proven_limit if state.proven_limit < state.optimistic_limit else state.optimistic_limit
    for i in range(state.result_count, len(distances) if is_final else 0):
        distances[i], indices[i] = np.inf, -1


@jit_inline
def _append_within_radius(
    state: Any, row_indices: np.ndarray, candidate_distances: np.ndarray, distances: np.ndarray, indices: np.ndarray
) -> None:
    """Append the candidates within the radius to `distances` and `indices`, unsorted, until those are full."""
    result_count, radius = state.result_count, state.distance_bound
    for i in range(len(row_indices)):
        if result_count == len(indices):
            state.proven_limit = state.limit = 0.0
            break
        distances[to_unsigned(result_count)], indices[to_unsigned(result_count)] = (
            candidate_distances[i],
            row_indices[i],
        )
        result_count += candidate_distances[i] <= radius
    state.result_count = result_count


_RERANKER = SharedCallee(_rerank_candidates)
_call_reranker = _RERANKER.call
