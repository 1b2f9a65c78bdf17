"""The classic kNN vote: which neighbours count, and with what weight."""

import numpy as np

from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.unique_rows import ROW_COUNT, TARGET_MEAN, TOTAL_WEIGHT, Neighbors

WEIGHTINGS = ("uniform", "distance", "triangular", "epanechnikov", "gaussian")
TIE_BREAKS = ("nearest", "next", "weighted")
UNIFORM, DISTANCE, TRIANGULAR, EPANECHNIKOV, GAUSSIAN = range(5)  # indices into WEIGHTINGS

TIE_TOLERANCE = 1e-9  # Distances or votes within this relative difference are tied.


def compute_votes(
    neighbors: Neighbors, k_values: list[int], weighting: str, share_ties: bool, class_count: int
) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Compute the vote of the k nearest rows for each k in the ascending `k_values`.

    With `share_ties`, rows tied at the k-th distance share the remaining votes. `class_count` is 0 for regression.
    Returns the predictions `(len(k_values), n_queries, n_outputs)`, NaN for a query with no neighbour; the normalised
    weights `(n_queries, n_neighbors)` for the last k; and a mask of the queries for which `neighbors` was long enough.
    """
    query_count = len(neighbors.distances)
    predictions = np.empty((len(k_values), query_count, max(class_count, 1)))
    weights = np.zeros(neighbors.distances.shape)
    has_enough_neighbors = np.ones(query_count, np.bool_)
    vote_arguments = np.array(k_values), WEIGHTINGS.index(weighting), share_ties, class_count > 0
    _compute_votes(
        neighbors.distances,
        neighbors.stats,
        *vote_arguments,
        predictions,
        weights,
        has_enough_neighbors,
        np.empty((4, predictions.shape[2] + 1)),
    )
    return predictions, weights, has_enough_neighbors


@jit_inline
def find_tie_end(distances: FloatArray, stats: FloatArray, rank: int) -> int:
    """Return the exclusive end of the run of neighbours whose distance ties with that of neighbour `rank`."""
    end = rank + 1
    while (
        end < len(distances) and stats[end, ROW_COUNT] > 0 and distances[end] <= distances[rank] * (1 + TIE_TOLERANCE)
    ):
        end += 1
    return end


@jit_inline
def find_kth_tie_range(
    distances: FloatArray, stats: FloatArray, k: int, share_ties: bool, start: int, preceding_row_count: float
) -> tuple[int, int, float]:
    """Return `(start, end, fraction)` for the neighbours of one query that tie with its k-th nearest row.

    Ranks below `start` get a full vote, and ranks in `[start, end)` get `fraction` of one. A neighbour is a unique row,
    which counts as `stats[rank, ROW_COUNT]` rows. The scan resumes at the argument `start`, which must not exceed the
    returned one and is preceded by `preceding_row_count` rows.
    """
    kth_rank = start
    while (
        preceding_row_count + stats[kth_rank, ROW_COUNT] < k
        and kth_rank + 1 < len(distances)
        and stats[kth_rank + 1, ROW_COUNT] > 0
    ):
        preceding_row_count += stats[kth_rank, ROW_COUNT]
        kth_rank += 1
    start, end = kth_rank, find_tie_end(distances, stats, kth_rank) if share_ties else kth_rank + 1
    while share_ties and start > 0 and distances[start - 1] * (1 + TIE_TOLERANCE) >= distances[kth_rank]:
        start -= 1
        preceding_row_count -= stats[start, ROW_COUNT]
    tied_row_count = 0.0
    for rank in range(start, end):
        tied_row_count += stats[rank, ROW_COUNT]
    return start, end, 1.0 if tied_row_count <= k - preceding_row_count else (k - preceding_row_count) / tied_row_count


@jit_inline
def compute_kernel_weight(weighting: int, distance: float, min_distance: float, bandwidth: float) -> float:
    """Return the unnormalised weight of a neighbour at `distance`; `weighting` is an index into `WEIGHTINGS`."""
    if weighting == UNIFORM:
        return 1.0
    # 1/d is scaled by the nearest distance, so it cannot overflow and exact matches take all the weight.
    if weighting == DISTANCE:
        return 1.0 if distance == min_distance else min_distance / distance
    ratio = distance / bandwidth if 0 < bandwidth < np.inf else 0.0
    if weighting == TRIANGULAR:
        return 1 - ratio
    return 1 - ratio * ratio if weighting == EPANECHNIKOV else np.exp(-0.5 * ratio * ratio)


@jit_inline
def _add_compensated(total: float, compensation: float, addend: float) -> tuple[float, float]:
    """Add `addend` to `total` by Knuth's TwoSum, and return the new total and accumulated rounding error.

    Compensated summation makes the result independent of the order of tied neighbours.
    """
    new_total = total + addend
    rounded_addend = new_total - total
    return new_total, compensation + ((total - (new_total - rounded_addend)) + (addend - rounded_addend))


@jit_inline
def _accumulate_vote(
    sums: FloatArray, compensations: FloatArray, target: float, weight: float, is_classifier: bool
) -> None:
    """Add one neighbour's vote to the compensated `sums`, in place.

    A classifier adds `weight` to `sums[target]`, and a regressor `weight * target` to `sums[0]`. `sums[-1]` accumulates
    the total weight.
    """
    output = int(target) if is_classifier else 0
    sums[output], compensations[output] = _add_compensated(
        sums[output], compensations[output], weight if is_classifier else weight * target
    )
    sums[-1], compensations[-1] = _add_compensated(sums[-1], compensations[-1], weight)


@noalloc_kernel
def _compute_votes(
    distances: FloatArray,
    stats: FloatArray,
    k_values: IntArray,
    weighting: int,
    share_ties: bool,
    is_classifier: bool,
    predictions: FloatArray,
    weights: FloatArray,
    has_enough_neighbors: BoolArray,
    workspace: FloatArray,
) -> None:
    """Fill `predictions`, `weights` and `has_enough_neighbors`; see `compute_votes`.

    `workspace` is scratch space of shape `(4, n_outputs + 1)`.
    """
    n_neighbors, output_count = distances.shape[1], predictions.shape[2]
    full_sums, full_compensations = workspace[0], workspace[1]  # over the neighbours with a full vote
    sums, compensations = workspace[2], workspace[3]
    for query in range(len(distances)):
        query_distances, query_stats, query_weights = distances[query], stats[query], weights[query]
        summed_end, summed_row_count, end, total_weight = 0, 0.0, 0, 1.0
        for k_index, k in enumerate(k_values):
            if query_stats[0, ROW_COUNT] == 0:
                for output in range(output_count):
                    predictions[k_index, query, output] = np.nan
                continue
            start, end, tie_fraction = find_kth_tie_range(
                query_distances, query_stats, k, share_ties, summed_end, summed_row_count
            )
            next_rank = (
                end if share_ties or weighting <= DISTANCE else find_tie_end(query_distances, query_stats, end - 1)
            )
            has_enough_neighbors[query] = next_rank < n_neighbors
            # If no row lies beyond the k-th, the bandwidth is twice the k-th distance.
            bandwidth = (
                query_distances[next_rank]
                if next_rank < n_neighbors and query_stats[next_rank, ROW_COUNT] > 0
                else 2 * query_distances[end - 1]
            )
            # Each k reuses the previous k's sums, unless its bandwidth changes every weight.
            if k_index == 0 or weighting > DISTANCE:
                summed_end, summed_row_count = 0, 0.0
                for output in range(output_count + 1):
                    full_sums[output] = full_compensations[output] = 0.0
            for rank in range(summed_end, start):
                query_weights[rank] = query_stats[rank, TOTAL_WEIGHT] * compute_kernel_weight(
                    weighting, query_distances[rank], query_distances[0], bandwidth
                )
                _accumulate_vote(
                    full_sums, full_compensations, query_stats[rank, TARGET_MEAN], query_weights[rank], is_classifier
                )
                summed_row_count += query_stats[rank, ROW_COUNT]
            summed_end = start
            for output in range(output_count + 1):
                sums[output], compensations[output] = full_sums[output], full_compensations[output]
            for rank in range(start, end):
                query_weights[rank] = (
                    tie_fraction
                    * query_stats[rank, TOTAL_WEIGHT]
                    * compute_kernel_weight(weighting, query_distances[rank], query_distances[0], bandwidth)
                )
                _accumulate_vote(
                    sums, compensations, query_stats[rank, TARGET_MEAN], query_weights[rank], is_classifier
                )
            total_weight = sums[-1] + compensations[-1]
            for output in range(output_count):
                predictions[k_index, query, output] = (sums[output] + compensations[output]) / total_weight
        for rank in range(end):
            query_weights[rank] /= total_weight
