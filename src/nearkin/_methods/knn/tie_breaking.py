"""Tie breaking between classes that have equal votes."""

import numpy as np

from nearkin._methods.knn.voting import (
    DISTANCE,
    TIE_BREAKS,
    TIE_TOLERANCE,
    compute_kernel_weight,
    find_kth_tie_range,
    find_tie_end,
)
from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._serialization import BoolArray, FloatArray
from nearkin._store.unique_rows import ROW_COUNT, TARGET_MEAN, TOTAL_WEIGHT, Neighbors

NEAREST, NEXT, WEIGHTED = range(3)  # indices into TIE_BREAKS
TIE_BREAK_MARGIN = 1e-12  # The winner of a tie gains this much, so that it is the argmax of the probabilities.


def resolve_class_ties(
    neighbors: Neighbors,
    probabilities: FloatArray,
    k: int,
    share_ties: bool,
    tie_break: str,
    class_sizes: FloatArray,
    has_enough_neighbors: BoolArray,
) -> FloatArray:
    """Return a copy of `probabilities` `(n_queries, n_classes)` in which one class wins each tie for first place.

    The winner is chosen by the `tie_break` rule, then by the largest `class_sizes`, then by the lowest class index, and
    gains `TIE_BREAK_MARGIN`. `has_enough_neighbors` is cleared in place for queries whose tie needs more neighbours.
    """
    resolved = probabilities.copy()
    scratch_arrays = (np.empty((2, len(class_sizes)), np.bool_), np.empty(len(class_sizes)))
    _resolve_class_ties(
        neighbors.distances,
        neighbors.stats,
        k,
        share_ties,
        TIE_BREAKS.index(tie_break),
        class_sizes,
        resolved,
        has_enough_neighbors,
        *scratch_arrays,
    )
    return resolved


@jit_inline
def _filter_top_classes(scores: FloatArray, is_tied: BoolArray) -> int:
    """Clear `is_tied` for all but the tied classes with the highest `scores`, and return how many remain."""
    top_score = 0.0
    for label in range(len(scores)):
        if is_tied[label]:
            top_score = max(top_score, scores[label])
    tied_count = 0
    for label in range(len(scores)):
        is_tied[label] = is_tied[label] and scores[label] >= top_score * (1 - TIE_TOLERANCE)
        tied_count += is_tied[label]
    return tied_count


@jit_inline
def _resolve_by_next_neighbors(
    distances: FloatArray, stats: FloatArray, rank: int, share_ties: bool, is_tied: BoolArray, scores: FloatArray
) -> bool:
    """Add the votes of the neighbours from `rank` on to `scores`, until one class of `is_tied` leads.

    Mutates `scores` and `is_tied`. Returns False if the retrieved neighbours ran out first and more rows may exist.
    """
    while rank < len(distances) and stats[rank, ROW_COUNT] > 0:
        end = find_tie_end(distances, stats, rank) if share_ties else rank + 1
        if end == len(distances):
            return False
        for tied_rank in range(rank, end):
            scores[int(stats[tied_rank, TARGET_MEAN])] += stats[tied_rank, TOTAL_WEIGHT]
        if _filter_top_classes(scores, is_tied) == 1:
            return True
        rank = end
    return rank < len(distances)


@noalloc_kernel
def _resolve_class_ties(
    distances: FloatArray,
    stats: FloatArray,
    k: int,
    share_ties: bool,
    tie_break: int,
    class_sizes: FloatArray,
    probabilities: FloatArray,
    has_enough_neighbors: BoolArray,
    class_masks: BoolArray,
    scores: FloatArray,
) -> None:
    """Break class ties in `probabilities` in place; see `resolve_class_ties`.

    `tie_break` is an index into `TIE_BREAKS`. `class_masks` `(2, n_classes)` and `scores` `(n_classes,)` are scratch
    space.
    """
    class_count, is_tied, is_leading = len(class_sizes), class_masks[0], class_masks[1]
    for query in range(len(probabilities)):
        query_distances, query_stats, query_probabilities = distances[query], stats[query], probabilities[query]
        for label in range(class_count):
            is_tied[label] = True
        tied_count = _filter_top_classes(query_probabilities, is_tied)
        if tied_count < 2:
            continue
        for label in range(class_count):
            is_leading[label], scores[label] = is_tied[label], 0.0
        start, end, tie_fraction = find_kth_tie_range(query_distances, query_stats, k, share_ties, 0, 0.0)
        if tie_break == NEXT:
            has_enough_neighbors[query] &= _resolve_by_next_neighbors(
                query_distances, query_stats, start if tie_fraction < 1 else end, share_ties, is_leading, scores
            )
        else:
            min_distance = -1.0
            for rank in range(end):
                label = int(query_stats[rank, TARGET_MEAN])
                if is_tied[label]:
                    min_distance = query_distances[rank] if min_distance < 0 else min_distance
                    inverse_distance = compute_kernel_weight(DISTANCE, query_distances[rank], min_distance, 0.0)
                    vote = inverse_distance * query_stats[rank, TOTAL_WEIGHT] * (1.0 if rank < start else tie_fraction)
                    scores[label] = (
                        max(scores[label], inverse_distance) if tie_break == NEAREST else scores[label] + vote
                    )
            _filter_top_classes(scores, is_leading)
        _filter_top_classes(class_sizes, is_leading)
        mean_probability, winner = 0.0, class_count
        for label in range(class_count):
            mean_probability += query_probabilities[label] * is_tied[label] / tied_count
            winner = min(winner, label) if is_leading[label] else winner
        for label in range(class_count):
            if is_tied[label]:
                query_probabilities[label] = (
                    mean_probability + TIE_BREAK_MARGIN
                    if label == winner
                    else mean_probability - TIE_BREAK_MARGIN / (tied_count - 1)
                )
