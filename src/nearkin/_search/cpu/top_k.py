"""Selection, and sorting by (distance, index), written to minimize branch mispredictions."""

import numpy as np

from nearkin._runtime.jit import jit_callee, jit_inline
from nearkin._runtime.simd import count_set_bits, load, mask_less_equal, maximum, reduce_max, splat, store
from nearkin._search.matrix import to_signed, to_unsigned

SORT_RUN_LENGTH = 128
LANE_COUNT = 32
_MAX_BISECTION_STEPS = 12


@jit_inline
def _count_less_equal(values: np.ndarray, count: int, limit: np.float32) -> int:
    """Count the first `count` `values` that are at most `limit`. The padding to LANE_COUNT must be inf or NaN."""
    total = j = 0
    while j < count:
        total += count_set_bits(mask_less_equal(load(values, j, LANE_COUNT), limit))
        j += LANE_COUNT
    return total


@jit_callee
def estimate_kth_score(scores: np.ndarray, count: int, k: int, upper_bound: np.float32) -> np.float32:
    """Return a close upper bound, by bisection, on the k-th lowest of the first `count` `scores`.

    The result is capped at `upper_bound`. The LANE_COUNT entries after those scores are overwritten.
    """
    maxima = zero = splat(np.float32(0), LANE_COUNT)
    store(scores, count, zero)
    for j in range(0, count, LANE_COUNT):
        maxima = maximum(maxima, load(scores, j, LANE_COUNT))
    store(scores, count, zero + np.inf)
    low, upper_bound = np.float32(0), min(upper_bound, reduce_max(maxima))
    for _ in range(_MAX_BISECTION_STEPS):
        middle = (low + upper_bound) * np.float32(0.5)
        lower_count = _count_less_equal(scores, count, middle)
        if k <= lower_count <= k + k // 16:
            return middle
        low, upper_bound = (middle, upper_bound) if lower_count < k else (low, middle)
    return upper_bound


@jit_inline
def is_nearer(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    """Return whether `(distance, index) < (other_distance, other_index)`, without branching."""
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@jit_callee
def sort_neighbors(
    distances: np.ndarray, indices: np.ndarray, count: int, float32_distances: np.ndarray, tie_counts: np.ndarray
) -> int:
    """Merge sort the first `count` entries of buffer 0 of `distances` and `indices` by (distance, index).

    Both are double buffers of shape (2, capacity). Return the buffer, 0 or 1, that holds the result.
    `float32_distances` and `tie_counts` are scratch space.
    """
    for start in range(0, count, SORT_RUN_LENGTH):
        _sort_run(
            distances,
            indices,
            start,
            count - start if count - start < SORT_RUN_LENGTH else SORT_RUN_LENGTH,
            float32_distances,
            tie_counts,
        )
    side, run_length = 1, SORT_RUN_LENGTH
    while run_length < count:
        for start in range(0, count, 2 * run_length):
            middle = start + run_length if start + run_length < count else count
            stop = middle + run_length if middle + run_length < count else count
            for j in range(start, middle):
                distances[1 - side, to_unsigned(j)] = distances[side, to_unsigned(j)]
                indices[1 - side, to_unsigned(j)] = indices[side, to_unsigned(j)]
            target = distances[1 - side, start:stop], indices[1 - side, start:stop]
            merge_sorted_neighbors(
                target[0], target[1], middle - start, distances[side, middle:stop], indices[side, middle:stop]
            )
        side, run_length = 1 - side, 2 * run_length
    return side


@jit_inline
def _sort_run(
    distances: np.ndarray,
    indices: np.ndarray,
    start: int,
    count: int,
    float32_distances: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    """Sort `count` entries, from `start`, out of buffer 0 into buffer 1: a float32 rank sort, then insertion sort."""
    store(float32_distances, (count - 1) & -LANE_COUNT, splat(np.float32(np.nan), LANE_COUNT))
    for i in range(count):
        float32_distances[i], tie_counts[i] = distances[0, to_unsigned(start + i)], 0
    tied_pairs = 0
    for i in range(count - 1, -1, -1):  # Backwards, for a stable sort.
        last_rank = to_unsigned(_count_less_equal(float32_distances, count, float32_distances[i]) - 1)
        _copy_entry(distances, indices, start + i, start + to_signed(last_rank) - tie_counts[last_rank])
        tied_pairs += tie_counts[last_rank]
        tie_counts[last_rank] += 1
        if tied_pairs > count:  # Too many ties for the insertion sort.
            _rank_by_distance_and_index(distances, indices, start, count, float32_distances, tie_counts)
            break
    for j in range(start + 1, start + count):  # Distances that are equal in float32 may be out of order.
        distance, index = distances[1, to_unsigned(j)], indices[1, to_unsigned(j)]
        while j > start and is_nearer(
            distance, index, distances[1, to_unsigned(j - 1)], indices[1, to_unsigned(j - 1)]
        ):
            distances[1, j], indices[1, j] = distances[1, j - 1], indices[1, j - 1]
            j -= 1
            distances[1, j], indices[1, j] = distance, index


@jit_inline
def _rank_by_distance_and_index(
    distances: np.ndarray,
    indices: np.ndarray,
    start: int,
    count: int,
    float32_distances: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """Rank sort a run out of buffer 0 into buffer 1 by (float32 distance, index).

    The indices must be distinct. `row_indices` is scratch space.
    """
    for i in range(count):
        row_indices[i] = indices[0, to_unsigned(start + i)]
    for i in range(count):
        lower_count = j = 0
        while j < count:
            others = load(float32_distances, j, LANE_COUNT)
            not_before = mask_less_equal(float32_distances[i], others) & mask_less_equal(
                row_indices[i], load(row_indices, j, LANE_COUNT)
            )
            lower_count += count_set_bits(mask_less_equal(others, float32_distances[i]) & ~not_before)
            j += LANE_COUNT
        _copy_entry(distances, indices, start + i, start + lower_count)


@jit_inline
def _copy_entry(distances: np.ndarray, indices: np.ndarray, source: int, target: int) -> None:
    """Copy entry `source` of buffer 0 to entry `target` of buffer 1."""
    distances[1, to_unsigned(target)] = distances[0, to_unsigned(source)]
    indices[1, to_unsigned(target)] = indices[0, to_unsigned(source)]


@jit_callee
def merge_sorted_neighbors(
    distances: np.ndarray, indices: np.ndarray, count: int, new_distances: np.ndarray, new_indices: np.ndarray
) -> int:
    """Merge the sorted new entries into the first `count` sorted entries of `distances` and `indices`, in place.

    Entries that do not fit in `distances` are dropped, farthest first. Return the new count.
    """
    capacity, new_count = len(distances), len(new_distances)
    merged_count = count + new_count if count + new_count < capacity else capacity
    while new_count and count:
        old_last, new_last = to_unsigned(count - 1), to_unsigned(new_count - 1)
        old_distance = distances[old_last]
        old_index = indices[old_last]
        distance = new_distances[new_last]
        index = new_indices[new_last]
        old_is_last = to_signed(is_nearer(distance, index, old_distance, old_index))
        target = to_unsigned(count + new_count - 1)
        if count + new_count <= capacity:
            distances[target] = old_distance if old_distance > distance else distance
            indices[target] = index + (old_index - index) * old_is_last
        count -= old_is_last
        new_count -= 1 - old_is_last
    for i in range(new_count if new_count < capacity else capacity):
        distances[i], indices[i] = new_distances[i], new_indices[i]
    return merged_count
