"""The quantized scan's outer loops: the order in which tiles visit panels, and the collection of their hits."""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_callee, jit_inline
from nearkin._runtime.simd import (
    convert,
    count_set_bits,
    count_trailing_zeros,
    load,
    mask_less_equal,
    maximum,
    minimum,
    store,
)
from nearkin._search.cpu.boxes import BOX_GROUP_SIZE, compute_box_scores
from nearkin._search.cpu.candidates import (
    OPTIMISTIC,
    CandidateCollector,
    SearchRequest,
    has_constraints,
    init_query,
    prune_candidates,
    push_candidates,
    search_kernel,
    should_prune,
    tighten_limit_from_scores,
)
from nearkin._search.cpu.point_space import ScoreScale
from nearkin._search.cpu.quantization import PackedPoints, Quantizer
from nearkin._search.cpu.quantized_tile import (
    DECAYED_EXIT_COUNT,
    EXIT_COUNT,
    NEXT_TESTED_STAGE,
    PANEL_SIZE,
    STAGE_END,
    TILE_SIZE,
    choose_stages,
    find_next_hit,
    set_margins,
)
from nearkin._search.matrix import to_signed, to_unsigned

ROWS_PER_BOX = 64
_PANELS_PER_BOX, _ROWS_PER_BLOCK = ROWS_PER_BOX // PANEL_SIZE, ROWS_PER_BOX * BOX_GROUP_SIZE
_ALL_BOXES = (1 << BOX_GROUP_SIZE) - 1
_MAX_NEAR_BOX_FRACTION = 0.85
ABANDONED = -2
"""The first neighbor index of a query that passed more than `max_hit_count` rows, and so has no result."""
_BLOCKING_LIMIT = -8.0
"""No row passes this. It is the limit of abandoned queries, and of the padding lanes of the last tile."""


class QuantizedIndex(NamedTuple):
    """The quantized stored rows. `row_order` maps each packed point to its row index."""

    quantizer: Quantizer
    rows: PackedPoints
    row_order: np.ndarray
    bounding_boxes: np.ndarray
    """For each block, a group of boxes over the leading int16 dimensions. Empty unless the rows are reordered."""
    boxes_per_pass: int
    """The number of boxes whose rows stay in the CPU cache while every tile is scored against them."""
    is_reordered: bool


class QuantizedQueryBatch(NamedTuple):
    """A chunk of quantized queries, and the working memory of their scan."""

    queries: PackedPoints
    score_offsets: np.ndarray
    error_bounds: np.ndarray
    """Shape (2, n_queries): the `absolute_error` and the `absolute_margin` of `init_query`."""
    max_hit_count: int
    hit_counts: np.ndarray
    box_points: np.ndarray
    """Shape (n_queries, n_box_dimensions): the quantized queries in the dimensions of `bounding_boxes`."""
    box_masks: np.ndarray
    """For each tile, the result of `_find_near_boxes` for the current block."""
    leaf_offsets: np.ndarray
    """The offset in `row_order` of each query's leaf; 0 if the rows are not reordered."""
    margins: np.ndarray
    """The queries' terms minus half their limits; see `set_margins`."""
    stages: np.ndarray
    sums: np.ndarray
    """Flat (TILE_SIZE, PANEL_SIZE): the output of the latest `find_next_hit`."""
    scores: np.ndarray


@search_kernel
def scan_rows(
    index: QuantizedIndex,
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    query_indices: np.ndarray,
    batch: QuantizedQueryBatch,
    warm_start_panel_count: int,
    mode: int,
) -> int:
    """Search for each query in `mode`. Move those that need a retry to the front of `query_indices`, and count them."""
    query_count = len(query_indices)
    stages = batch.stages
    tile_count = (query_count + TILE_SIZE - 1) // TILE_SIZE
    panel_count = (len(index.row_order) + PANEL_SIZE - 1) // PANEL_SIZE
    block_count, stage_count = (
        (len(index.row_order) + _ROWS_PER_BLOCK - 1) // _ROWS_PER_BLOCK,
        len(index.quantizer.stage_ends),
    )
    for state_index in range(tile_count * TILE_SIZE):
        if state_index < query_count:
            batch.hit_counts[state_index] = 0
            init_query(
                request,
                scaling,
                collector,
                state_index,
                query_indices[state_index],
                mode,
                score_offset=batch.score_offsets[state_index],
                absolute_error=batch.error_bounds[0, state_index],
                absolute_margin=batch.error_bounds[1, state_index],
            )
        _update_margins(
            index,
            batch,
            state_index,
            collector.query_states[state_index].limit if state_index < query_count else _BLOCKING_LIMIT,
        )
    for stage in range(stage_count):
        stages[STAGE_END, stage], stages[NEXT_TESTED_STAGE, stage] = index.quantizer.stage_ends[stage], stage_count - 1
    if mode == OPTIMISTIC and not has_constraints(request) and not len(request.radius):
        for tile in range(tile_count):
            _init_limits(index, request, scaling, collector, batch, tile, warm_start_panel_count)
    # Each tile starts with the block that holds its leaf, for a tight limit. All tiles then visit the other blocks
    # together, with a coprime stride: on sorted rows, steadily decreasing distances would make every row a candidate.
    stride, shared_block = to_signed(block_count * 0.618) | 1, 0
    while math.gcd(stride, block_count) > 1:
        stride += 1
    are_boxes_selective = True
    for iteration in range(block_count + 1):
        shared_block = (shared_block + stride) % block_count
        is_profiling = iteration % 32 == 1 or iteration == 4
        for stage in range(stage_count if is_profiling else 0):
            stages[NEXT_TESTED_STAGE, stage], stages[EXIT_COUNT, stage] = stage, 0
        tests_boxes, near_box_count = len(index.bounding_boxes) > 0 and (is_profiling or are_boxes_selective), 0
        for first_box in range(0, BOX_GROUP_SIZE, index.boxes_per_pass):
            pass_mask = ((1 << index.boxes_per_pass) - 1) << first_box
            for tile in range(tile_count):
                leaf_block = batch.leaf_offsets[tile * TILE_SIZE] // _ROWS_PER_BLOCK
                block = shared_block if iteration else leaf_block
                if iteration and block == leaf_block:
                    continue
                if not first_box:
                    batch.box_masks[tile] = (
                        _find_near_boxes(index, collector, batch, tile, block) if tests_boxes else _ALL_BOXES
                    )
                    near_box_count += count_set_bits(batch.box_masks[tile])
                box_mask = batch.box_masks[tile] & pass_mask
                while box_mask:  # Scan each run of set bits.
                    carried = box_mask + (box_mask & -box_mask)
                    start = (block * BOX_GROUP_SIZE + count_trailing_zeros(box_mask)) * _PANELS_PER_BOX
                    stop = (block * BOX_GROUP_SIZE + count_trailing_zeros(carried)) * _PANELS_PER_BOX
                    box_mask &= carried
                    if start < panel_count:
                        _scan_panels(index, request, scaling, collector, batch, tile, start, min(stop, panel_count))
        if is_profiling:
            are_boxes_selective = near_box_count < _MAX_NEAR_BOX_FRACTION * BOX_GROUP_SIZE * tile_count
            for stage in range(stage_count):
                stages[DECAYED_EXIT_COUNT, stage] = (
                    stages[DECAYED_EXIT_COUNT, stage] * 3 // 4 + stages[EXIT_COUNT, stage]
                )
            choose_stages(stages)
    retry_count = 0
    for state_index in range(query_count):
        if batch.hit_counts[state_index] > batch.max_hit_count:
            request.indices[query_indices[state_index], 0] = ABANDONED
        elif not prune_candidates(request, scaling, collector, state_index, is_final=True):
            query_indices[retry_count], query_indices[state_index] = (
                query_indices[state_index],
                query_indices[retry_count],
            )
            retry_count += 1
    return retry_count


@jit_inline
def _find_near_boxes(
    index: QuantizedIndex, collector: CandidateCollector, batch: QuantizedQueryBatch, tile: int, block: int
) -> int:
    """Return the bit mask of the boxes of `block` that are within the limit of a query of `tile`."""
    box_mask = 0
    for i in range(tile * TILE_SIZE, min((tile + 1) * TILE_SIZE, len(batch.score_offsets))):
        scores = compute_box_scores(index.quantizer.norm, index.bounding_boxes, block, batch.box_points[i])
        box_mask |= mask_less_equal(scores, collector.query_states[i].limit)
    return box_mask


@jit_callee
def _init_limits(
    index: QuantizedIndex,
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    batch: QuantizedQueryBatch,
    tile: int,
    panel_count: int,
) -> None:
    """Set the initial optimistic limits of a tile's queries from about `panel_count` panels, with no branch on a score.

    The panels surround the tile's leaf if the rows are reordered, and are otherwise evenly spaced. Each entry of a
    query's `collector.scores` is a bucket that keeps the minimum of its scores. The k-th lowest of these minima is a
    close upper bound on the k-th lowest score in those panels.
    """
    full_panel_count, stride = len(index.row_order) // PANEL_SIZE, collector.scores.shape[1]
    panel_count = min(max(panel_count, (2 * request.k + PANEL_SIZE - 1) // PANEL_SIZE), full_panel_count)
    bucket_count = min(panel_count, collector.candidates.shape[1] // PANEL_SIZE) * PANEL_SIZE
    lane_count = min(TILE_SIZE, len(batch.score_offsets) - tile * TILE_SIZE)
    if bucket_count <= request.k:
        return
    first_panel = min(
        max(batch.leaf_offsets[tile * TILE_SIZE] // PANEL_SIZE - panel_count // 2, 0),
        full_panel_count - panel_count,
    )
    bucket = 0
    for iteration in range(panel_count):
        panel = first_panel + iteration if index.is_reordered else iteration * full_panel_count // panel_count
        _find_next_tile_hit(index, batch, tile, panel, panel + 1)  # No limit is set yet, so every row passes.
        for lane in range(lane_count):
            scores, i = _compute_scores(index, batch, tile, lane, panel), (tile * TILE_SIZE + lane) * stride + bucket
            if iteration * PANEL_SIZE >= bucket_count:
                scores = minimum(scores, load(collector.scores, i, PANEL_SIZE))
            store(collector.scores, i, scores)
        bucket = bucket + PANEL_SIZE if bucket + PANEL_SIZE < bucket_count else 0
    for i in range(tile * TILE_SIZE, tile * TILE_SIZE + lane_count):
        tighten_limit_from_scores(request, scaling, collector, i, bucket_count)
        _update_margins(index, batch, i, collector.query_states[i].limit)


@jit_inline
def _scan_panels(
    index: QuantizedIndex,
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    batch: QuantizedQueryBatch,
    tile: int,
    panel: int,
    stop: int,
) -> None:
    """Score `tile` against the panels from `panel` to `stop` (exclusive), and push the rows within the limits."""
    while True:
        panel = _find_next_tile_hit(index, batch, tile, panel, stop)
        if panel == stop:
            return
        remaining_rows, lane_mask = len(index.row_order) - panel * PANEL_SIZE, 0
        for lane in range(TILE_SIZE):  # A branch per lane would often be mispredicted.
            lane_mask |= (mask_less_equal(_compute_excess(index, batch, lane, panel), -1) != 0) << lane
        while lane_mask:
            lane = count_trailing_zeros(lane_mask)
            lane_mask, state_index = lane_mask & (lane_mask - 1), tile * TILE_SIZE + lane
            if state_index < len(batch.score_offsets):
                hit_mask = mask_less_equal(_compute_excess(index, batch, lane, panel), -1) & (
                    (1 << remaining_rows) - 1 if remaining_rows < PANEL_SIZE else -1
                )
                store(batch.scores, 0, _compute_scores(index, batch, tile, lane, panel))
                push_candidates(
                    request,
                    scaling,
                    collector,
                    state_index,
                    hit_mask,
                    batch.scores,
                    index.row_order,
                    panel * PANEL_SIZE,
                )
                if should_prune(collector, state_index):
                    prune_candidates(request, scaling, collector, state_index, is_final=False)
                batch.hit_counts[state_index] += count_set_bits(hit_mask)
                is_abandoned = batch.hit_counts[state_index] > batch.max_hit_count
                limit = _BLOCKING_LIMIT if is_abandoned else collector.query_states[state_index].limit
                _update_margins(index, batch, state_index, limit)
        panel += 1


@jit_inline
def _find_next_tile_hit(index: QuantizedIndex, batch: QuantizedQueryBatch, tile: int, panel: int, stop: int) -> int:
    """Call `find_next_hit` for `tile`: return the first panel with a passing row, or `stop`, and fill `batch.sums`."""
    quantizer = index.quantizer
    query_values = batch.queries.values[tile * TILE_SIZE * quantizer.stage_ends[-1] :]
    stage_offset = tile * TILE_SIZE * len(quantizer.stage_ends)
    return find_next_hit(
        quantizer.norm,
        quantizer.int16_word_count,
        batch.stages,
        index.rows,
        panel,
        stop,
        query_values,
        batch.queries.initial_sums[stage_offset:],
        batch.margins[stage_offset:],
        batch.sums,
    )


@jit_inline
def _compute_excess(index: QuantizedIndex, batch: QuantizedQueryBatch, lane: int, panel: int) -> Any:
    """Return each row's half score minus the half limit, for query `lane` of the latest hit. Negative values pass."""
    row_terms = load(index.rows.terms, ((panel + 1) * len(index.quantizer.stage_ends) - 1) * PANEL_SIZE, PANEL_SIZE)
    return load(batch.sums, lane * PANEL_SIZE, PANEL_SIZE) + row_terms


@jit_inline
def _compute_scores(index: QuantizedIndex, batch: QuantizedQueryBatch, tile: int, lane: int, panel: int) -> Any:
    """Return the float32 scores of the rows of `panel`, which must be the latest hit, for query `lane` of `tile`."""
    term_index = to_unsigned(((tile + 1) * len(index.quantizer.stage_ends) - 1) * TILE_SIZE + lane)
    half_scores = _compute_excess(index, batch, lane, panel) + (
        batch.queries.terms[term_index] - batch.margins[term_index]
    )
    return convert(maximum(half_scores, 0), np.float32) * 2


@jit_inline
def _update_margins(index: QuantizedIndex, batch: QuantizedQueryBatch, state_index: int, limit: float) -> None:
    """Set the margins of query `state_index` so that the scan passes the rows that score at most `limit`."""
    set_margins(batch.margins, batch.queries.terms, len(index.quantizer.stage_ends), state_index, limit)
