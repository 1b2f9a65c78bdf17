"""Choice of the k comparables among a query's nearest entities, and the taper that keeps a prediction continuous."""

import numpy as np

from nearkin._methods.comparables.adjustment import TINY
from nearkin._serialization import FloatArray, IntArray

TAPER_MARGIN = 0.1  # the margin at which a comparable has half its weight; see `compute_margins`
# (side of the reference, score of its nearest row). The scale is from 0 at the nearest candidate to 1 at the cut-off of
# the k nearest, and the two scores differ so that they never tie.
SIDE_SCORES = ((1, 0.04), (-1, 0.06))
SIDE_RAMP = 0.15  # the deviation from which a row is fully on one side, as a fraction of the candidates' mean deviation
# These are positions, which run from 0 at the nearest candidate to 1 at the farthest.
MIN_CUTOFF_POSITION = 0.02
MAX_FULL_POSITION = 0.7  # Beyond it, a side's nearest row is promoted less, and at 1 not at all.


def compute_bracketing_scores(distances: FloatArray, deviations: FloatArray, k: int) -> FloatArray:
    """Return `distances`, reduced so that the nearest row on each side of the reference is among the `k` lowest.

    Both arrays have shape `(n_queries, n_candidates)`. `distances` are ascending, and `deviations` are the adjusted
    targets minus the reference. The comparables then bracket the reference, so their weights can reach it. A row is on
    a side by a continuous degree, and the farthest candidate is never promoted, so the scores are continuous too.
    """
    is_present = np.isfinite(distances)
    farthest = distances.max(axis=1, keepdims=True, where=is_present, initial=0)
    nearest = np.minimum(distances[:, :1], farthest)
    spread = farthest - nearest
    positions = (np.minimum(distances, farthest) - nearest) / (spread + TINY)
    cutoffs = np.maximum(positions[:, : k + 1].max(axis=1, keepdims=True), MIN_CUTOFF_POSITION)
    deviations = np.where(is_present, deviations, 0)
    ramp_widths = SIDE_RAMP * compute_mean_deviations(distances, deviations) + TINY
    promoted_positions = np.full(distances.shape, np.inf)
    for side, side_score in SIDE_SCORES:
        degrees = np.clip(side * deviations, 0, ramp_widths) / ramp_widths
        side_positions = 1 - degrees * (1 - positions)
        best_positions = side_positions.min(axis=1, keepdims=True)
        promotions = (1 - side_positions) / (1 - np.minimum(best_positions, MAX_FULL_POSITION))
        # A side's rows keep their spacing, and one with no promotion is at the cut-off or beyond.
        lower_bounds = cutoffs * (1 - (1 - side_score) * promotions)
        spaced_positions = lower_bounds.min(axis=1, keepdims=True) + side_positions - best_positions
        promoted_positions = np.minimum(promoted_positions, np.maximum(spaced_positions, lower_bounds))
    return np.minimum(distances, nearest + spread * promoted_positions, out=distances.copy(), where=is_present)


def compute_mean_deviations(distances: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return the mean absolute deviation `(n_queries, 1)`, with weights that fall to 0 at the farthest candidate."""
    is_present = np.isfinite(distances)
    weights = np.maximum(distances.max(axis=1, keepdims=True, where=is_present, initial=0) - distances, 0)
    weights /= weights.sum(axis=1, keepdims=True) + TINY
    return (weights * np.abs(deviations)).sum(axis=1, keepdims=True, where=is_present)


def select_lowest_scores(scores: FloatArray, distances: FloatArray, k: int) -> tuple[IntArray, FloatArray]:
    """Return the ascending column indices of each query's `k` lowest `scores`, and a taper in [0, 1) for each.

    The taper reaches 0 as a row is displaced, and is 0 for padding. Duplicates have equal scores and `distances`.
    """
    order = np.argsort(scores, axis=1, kind="stable")
    margins = compute_margins(np.take_along_axis(scores, order, 1), k, np.take_along_axis(distances, order, 1))
    by_index = np.argsort(order[:, :k], axis=1)
    return np.take_along_axis(order, by_index, 1), np.take_along_axis(margins / (margins + TAPER_MARGIN), by_index, 1)


def compute_margins(scores: FloatArray, k: int, tie_keys: FloatArray) -> FloatArray:
    """Return `1 - score / limit` for the first `k` of each query's ascending `scores`; 0 for padding, which is inf.

    A row's limit is the score of the row that would displace it from the first `k`, which is usually the (k + 1)-th.
    Rows with equal scores and `tie_keys` are duplicates, which keep their order and so never displace each other. The
    limit of the one at rank `k` is the first row beyond them, that of the one before it the second, and so on. It is
    infinite if `scores` has no such row.
    """
    ranks = np.arange(width := scores.shape[1])
    if width > k and (scores[:, 1 : k + 1] != scores[:, :k]).all():  # Without duplicates, the limit is the (k + 1)-th.
        return 1 - scores[:, :k] / np.maximum(scores[:, k, None], TINY)
    is_run_end = np.ones(scores.shape, np.bool_)
    is_run_end[:, :-1] = (scores[:, 1:] != scores[:, :-1]) | (tie_keys[:, 1:] != tie_keys[:, :-1])
    run_ends = np.minimum.accumulate(np.where(is_run_end, ranks, width)[:, ::-1], axis=1)[:, ::-1]
    limit_ranks, lowest = run_ends[:, :k] - ranks[:k] + k, scores[:, :k]
    limits = np.where(limit_ranks < width, np.take_along_axis(scores, np.minimum(limit_ranks, width - 1), 1), np.inf)
    return 1 - np.divide(lowest, np.maximum(limits, TINY), out=np.ones(lowest.shape), where=np.isfinite(lowest))
