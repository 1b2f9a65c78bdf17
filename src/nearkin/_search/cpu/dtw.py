"""Dynamic time warping (DTW) search, with one stored series in each SIMD lane.

The LB_Keogh lower bound eliminates most rows. The rest are gathered into batches, and their DTW is computed in float32,
only over those entries of the cost matrix from which some lane can still finish within the limit.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_callee, jit_inline
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._runtime.simd import NATIVE_LANE_COUNT, fma, load, mask_less_equal, maximum, minimum, splat, store
from nearkin._search.cpu.candidates import (
    CandidateCollector,
    SearchRequest,
    create_collector,
    init_query,
    is_eligible,
    prune_candidates,
    push_candidates,
    search_kernel,
    should_prune,
)
from nearkin._search.cpu.point_space import PointSpace, ScoreScale
from nearkin._search.cpu.strategy import SearchFunction, SearchStrategy
from nearkin._search.matrix import allocate_aligned, round_up, to_unsigned

_LANE_COUNT = 4 * NATIVE_LANE_COUNT
"""Each entry of the cost matrix depends on the previous one, so it takes several registers to hide the latency."""
_ELEMENTS_PER_CHUNK = 1 << 17
_LOW, _HIGH, _PADDED = range(3)


class _DTWScratch(NamedTuple):
    """One thread's working memory for `_search_series`."""

    envelope: np.ndarray
    """Rows `_LOW` and `_HIGH` are the query's envelope; row `_PADDED` is the query between windows of NaN."""
    bounds: np.ndarray
    """Shape (2, padded row count): each row's LB_Keogh, and its squared Euclidean distance (an upper bound)."""
    batch: np.ndarray
    """The row index in each lane."""
    series: np.ndarray
    tail_bounds: np.ndarray
    """By sample and lane: a lower bound on the cost that the later samples add."""
    costs: np.ndarray
    """By query sample and lane: the current row of the cost matrix."""


class DTWSearch(SearchStrategy):
    """DTW search over series stored in panels of `_LANE_COUNT` rows, laid out by sample and then by lane."""

    def __init__(self, space: PointSpace, n_jobs: int | None) -> None:
        super().__init__(n_jobs)
        self.space, length = space, space.dimension_count
        row_indices = np.arange(round_up(space.row_count, _LANE_COUNT), dtype=np.uint32).clip(max=space.row_count - 1)
        self.panels = allocate_aligned(len(row_indices) * length, np.float32)

        def pack_panels(start: int, stop: int) -> None:
            points = space.embed_rows(row_indices[start:stop])[: (stop - start) * length].reshape(
                -1, _LANE_COUNT, length
            )
            self.panels[start * length : stop * length] = points.transpose(0, 2, 1).ravel()

        run_parallel_chunks(
            pack_panels, len(row_indices), round_up(1 + _ELEMENTS_PER_CHUNK // length, _LANE_COUNT), n_jobs
        )

    def estimate_query_cost(self, request: SearchRequest) -> float:
        length = self.space.dimension_count
        return (
            (self.space.row_count / _LANE_COUNT + request.k + 1)
            * length
            * (10 + min(length, 2 * request.formula.window))
        )

    def build_search_function(self, request: SearchRequest, query_indices: np.ndarray) -> SearchFunction:
        space, length = self.space, self.space.dimension_count
        scratch = _DTWScratch(
            np.full((3, 3 * length + 2 * NATIVE_LANE_COUNT), np.nan, np.float32),
            np.empty((2, round_up(space.row_count, _LANE_COUNT)), np.float32),
            np.zeros(_LANE_COUNT, np.uint32),
            *(allocate_aligned((length + 1) * _LANE_COUNT, np.float32) for _ in range(3)),
        )
        points, _, embed_queries = space.prepare_query_embedding(request.queries, query_indices)
        collector = create_collector(request)
        arguments = (
            self.panels,
            space.row_count,
            space.absolute_error,
            request,
            space.scaling,
            collector,
            query_indices,
            points,
            scratch,
        )

        def search_queries(mode: int) -> int:
            embed_queries()
            return _search_series(*arguments, mode)

        return search_queries


@search_kernel
def _search_series(
    panels: np.ndarray,
    row_count: int,
    absolute_error: float,
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    query_indices: np.ndarray,
    points: np.ndarray,
    scratch: _DTWScratch,
    mode: int,
) -> int:
    """Search for each query in `mode`. Move those that need a retry to the front of `query_indices`, and count them."""
    length, window, state = request.formula.column_count, request.formula.window, collector.query_states[0]
    bounds, batch, retry_count = scratch.bounds, scratch.batch, 0
    for i in range(len(query_indices)):
        query = points[i * length : (i + 1) * length]
        # A path has fewer than 2 * length steps, and float32 moves each by 2 ** -23 of the query's largest value.
        error = absolute_error + 2.0**-23 * math.sqrt(2 * length) * _compute_envelope(query, window, scratch.envelope)
        init_query(
            request,
            scaling,
            collector,
            0,
            query_indices[i],
            mode,
            score_offset=0.0,
            absolute_error=error,
            absolute_margin=2 * error,
        )
        _compute_bounds(panels, query, scratch.envelope, bounds)
        # The first batch holds each lane's row with the lowest upper bound, to tighten the limit early.
        batch_size = row = 0
        for lane in range(_LANE_COUNT if row_count > _LANE_COUNT else row_count):
            best_row = lane
            for other_row in range(lane, row_count, _LANE_COUNT):
                best_row = (
                    other_row if bounds[1, to_unsigned(other_row)] < bounds[1, to_unsigned(best_row)] else best_row
                )
            batch[batch_size], bounds[0, best_row] = best_row, np.inf
            batch_size += is_eligible(request, query_indices[i], best_row)
        while batch_size or row < row_count:
            if batch_size:
                scores = _compute_batch_dtw(panels, query, window, batch_size, state.limit, scratch)
                store(scratch.costs, 0, scores)
                hit_mask = mask_less_equal(scores, state.limit) & (
                    (1 << batch_size) - 1 if batch_size < _LANE_COUNT else -1
                )
                push_candidates(request, scaling, collector, 0, hit_mask, scratch.costs, batch, 0)
                if should_prune(collector, 0):
                    prune_candidates(request, scaling, collector, 0, is_final=False)
            batch_size = 0
            while batch_size < _LANE_COUNT and row < row_count:
                batch[batch_size] = row
                batch_size += bounds[0, to_unsigned(row)] <= state.limit and is_eligible(request, query_indices[i], row)
                row += 1
        if not prune_candidates(request, scaling, collector, 0, is_final=True):
            query_indices[retry_count], query_indices[i] = query_indices[i], query_indices[retry_count]
            retry_count += 1
    return retry_count


@jit_callee
def _compute_envelope(query: np.ndarray, window: int, envelope: np.ndarray) -> float:
    """Write the running minimum and maximum of `query` over ±`window` to `envelope`. Return max(abs(query))."""
    length, stride, max_magnitude = len(query), envelope.shape[1], 0.0
    for j in range(length):
        envelope[_PADDED, window + j] = query[j]
        max_magnitude = max_magnitude if max_magnitude > abs(query[j]) else abs(query[j])
    for j in range(0, length, NATIVE_LANE_COUNT):
        low, high = splat(np.float32(np.inf), NATIVE_LANE_COUNT), splat(np.float32(-np.inf), NATIVE_LANE_COUNT)
        for shift in range(2 * window + 1):
            values = load(envelope, _PADDED * stride + j + shift, NATIVE_LANE_COUNT)
            low, high = minimum(values, low), maximum(values, high)
        store(envelope, _LOW * stride + j, low)
        store(envelope, _HIGH * stride + j, high)
    for end in 0, length - 1:  # Every path matches the first samples, and the last.
        envelope[_LOW, end] = envelope[_HIGH, end] = query[end]
    return max_magnitude


@jit_inline
def _add_envelope_excess(total: Any, samples: Any, envelope: np.ndarray, sample_index: int) -> Any:
    """Return `total` plus the squared distance of `samples` from the envelope at `sample_index`: an LB_Keogh term."""
    excess = samples - minimum(
        maximum(samples, envelope[_LOW, to_unsigned(sample_index)]), envelope[_HIGH, to_unsigned(sample_index)]
    )
    return fma(excess, excess, total)


@jit_callee
def _compute_bounds(panels: np.ndarray, query: np.ndarray, envelope: np.ndarray, bounds: np.ndarray) -> None:
    """Write each stored row's LB_Keogh to `bounds[0]`, and its squared Euclidean distance to `bounds[1]`."""
    length, count = len(query), bounds.shape[1]
    for panel_start in range(0, count, _LANE_COUNT):
        lower = upper = splat(np.float32(0), _LANE_COUNT)
        for j in range(length):
            samples = load(panels, panel_start * length + j * _LANE_COUNT, _LANE_COUNT)
            lower = _add_envelope_excess(lower, samples, envelope, j)
            upper = fma(samples - query[j], samples - query[j], upper)
        store(bounds, panel_start, lower)
        store(bounds, count + panel_start, upper)


@jit_callee
def _compute_batch_dtw(
    panels: np.ndarray, query: np.ndarray, window: int, batch_size: int, limit: float, scratch: _DTWScratch
) -> Any:
    """Return a SIMD vector of the squared DTW distances from `query` to the first `batch_size` rows of the batch.

    The batch is `scratch.batch`. Because of early abandoning, a score above `limit` may be overestimated, or inf.
    """
    length, series, costs, tail_bounds = len(query), scratch.series, scratch.costs, scratch.tail_bounds
    for lane in range(_LANE_COUNT):
        row = scratch.batch[lane if lane < batch_size else 0]
        offset = row // _LANE_COUNT * _LANE_COUNT * length + row % _LANE_COUNT
        for j in range(length):
            series[to_unsigned(j * _LANE_COUNT + lane)] = panels[to_unsigned(offset + j * _LANE_COUNT)]
    tail_bound, infinity = splat(np.float32(0), _LANE_COUNT), splat(np.float32(np.inf), _LANE_COUNT)
    for i in range(length - 1, -1, -1):
        store(tail_bounds, i * _LANE_COUNT, tail_bound)
        tail_bound = _add_envelope_excess(tail_bound, load(series, i * _LANE_COUNT, _LANE_COUNT), scratch.envelope, i)
    start = stop = 0  # The entries of the previous cost row that can still finish within `limit`.
    for i in range(length):
        samples = load(series, i * _LANE_COUNT, _LANE_COUNT)
        max_costs = limit - load(tail_bounds, i * _LANE_COUNT, _LANE_COUNT)
        left, diagonal = infinity, infinity if i else splat(np.float32(0), _LANE_COUNT)
        if start < i - window:
            diagonal = load(costs, start * _LANE_COUNT, _LANE_COUNT)
            start += 1
        for j in range(start, stop):
            difference, above = samples - query[to_unsigned(j)], load(costs, j * _LANE_COUNT, _LANE_COUNT)
            left, diagonal = fma(difference, difference, minimum(minimum(diagonal, above), left)), above
            store(costs, j * _LANE_COUNT, left)
        left = minimum(diagonal, left)
        while stop < length and stop <= i + window and mask_less_equal(left, max_costs):
            difference = samples - query[to_unsigned(stop)]
            left = fma(difference, difference, left)
            store(costs, stop * _LANE_COUNT, left)
            stop += 1
        while start < stop and not mask_less_equal(load(costs, start * _LANE_COUNT, _LANE_COUNT), max_costs):
            start += 1
        if start == stop:
            return infinity
        while not mask_less_equal(load(costs, (stop - 1) * _LANE_COUNT, _LANE_COUNT), max_costs):
            stop -= 1
    return load(costs, (length - 1) * _LANE_COUNT, _LANE_COUNT) if stop == length else infinity
