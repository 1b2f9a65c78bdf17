"""Deduplication of equal rows, so that any number of repeats costs a search or a vote as much as one row."""

from copy import copy
from typing import NamedTuple, Self

import numpy as np

from nearkin._runtime.jit import noalloc_kernel
from nearkin._search.appendable import append_rows, copy_with_capacity
from nearkin._search.duplicates import find_duplicates
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.patched_array import PatchedArray
from nearkin._store.records import StoredRows
from nearkin._store.row_lookup import RowIdLookup

# The columns of a stats array: a unique row's member count, total weight, and target mean and variance.
ROW_COUNT, TOTAL_WEIGHT, TARGET_MEAN, TARGET_VARIANCE = range(4)


class Neighbors(NamedTuple):
    """Each query's nearest unique rows by ascending distance, padded with index -1, distance inf and stats 0."""

    distances: FloatArray  # (n_queries, n_neighbors)
    indices: IntArray  # (n_queries, n_neighbors)
    stats: FloatArray  # (n_queries, n_neighbors, 4), with the columns of `UniqueRows.stats`

    def take_nearest(self, n_neighbors: int) -> "Neighbors":
        """Return a copy with only the first `n_neighbors` neighbors of each query."""
        return Neighbors(
            self.distances[:, :n_neighbors].copy(),
            self.indices[:, :n_neighbors].copy(),
            self.stats[:, :n_neighbors].copy(),
        )


class UniqueRows:
    """Stored rows, deduplicated by features, group and (with `by_class`) class.

    The rows that a unique row represents are its members. `inverse_indices`, shape (n_rows,), maps each row to its
    unique row. `first_row_indices`, shape (n_unique,), maps each unique row to its first member.
    """

    def __init__(
        self,
        rows: StoredRows,
        *,
        by_class: bool,
        merge_repeats: bool = True,
        inlier_mask: BoolArray | None = None,
        n_jobs: int | None = None,
    ) -> None:
        """Deduplicate `rows`, or make each its own unique row if `merge_repeats` is False.

        A row outside `inlier_mask` belongs to no unique row: its entry in `inverse_indices` is -1.
        """
        self.rows, self._by_class, self.merges_repeats = rows, by_class, merge_repeats
        inlier_rows = rows if inlier_mask is None else rows.take(inlier_mask)
        inverse_indices = first_row_indices = np.arange(len(inlier_rows))
        if merge_repeats:
            inverse_indices, first_row_indices = find_duplicates(inlier_rows.features, n_jobs)
        if len(first_row_indices) < len(inlier_rows) and (by_class or inlier_rows.groups is not None):
            keys = [inverse_indices, *([inlier_rows.targets] if by_class else [])]
            # Each 32-bit half of a group is exact as a float64.
            keys += [] if inlier_rows.groups is None else np.divmod(inlier_rows.groups, 1 << 32)
            inverse_indices, first_row_indices = find_duplicates(np.column_stack(keys).astype(np.float64), n_jobs)
        self._stats = PatchedArray(_compute_stats(inlier_rows, inverse_indices, first_row_indices))
        if inlier_mask is not None:
            inverse_indices = np.where(inlier_mask, inverse_indices[np.cumsum(inlier_mask) - 1], -1)
            first_row_indices = np.flatnonzero(inlier_mask)[first_row_indices]
        self.inverse_indices = copy_with_capacity(inverse_indices)
        self.first_row_indices = copy_with_capacity(first_row_indices)
        self.features = (
            rows.features if len(self) == len(rows) else copy_with_capacity(rows.features[first_row_indices])
        )
        self.groups = None if rows.groups is None else copy_with_capacity(rows.groups[first_row_indices])
        self._pooled_repeats: list[tuple[IntArray, FloatArray]] = []
        self._member_lookup: tuple[IntArray, IntArray] | None = None
        self._row_id_lookup: RowIdLookup | None = None

    def __len__(self) -> int:
        return len(self.first_row_indices)

    @property
    def stats(self) -> FloatArray:
        """Shape (n_unique, 4), with columns ROW_COUNT, TOTAL_WEIGHT, TARGET_MEAN and TARGET_VARIANCE."""
        return self._stats.merged

    def with_added_rows(self, rows: StoredRows, candidate_indices: IntArray) -> Self:
        """Return the unique rows of `rows`, which are `self.rows` followed by new ones. This object is unchanged.

        `candidate_indices` are the existing unique rows that a new row may equal.
        """
        old_count = len(self.rows)
        member_indices = np.arange(old_count, len(rows))
        if len(candidate_indices):
            # Keep one of each set of equal candidates. Merging them would leave the others without members.
            candidate_indices = candidate_indices[
                self._deduplicate_rows(rows.take(self.first_row_indices[candidate_indices])).first_row_indices
            ]
            member_indices = np.r_[np.flatnonzero(np.isin(self.inverse_indices, candidate_indices)), member_indices]
        patch = self._deduplicate_rows(rows.take(member_indices))
        first_row_indices = member_indices[patch.first_row_indices]
        is_new = first_row_indices >= old_count
        new_first_indices, updated_indices = first_row_indices[is_new], self.inverse_indices[first_row_indices[~is_new]]
        # `patch` is ordered by first row, so the updated unique rows precede the new ones.
        indices = np.r_[updated_indices, len(self) + np.arange(len(new_first_indices))]
        extended = copy(self)
        extended.rows, extended._member_lookup, extended._row_id_lookup = rows, None, None
        extended.inverse_indices = append_rows(
            self.inverse_indices, indices[patch.inverse_indices[member_indices >= old_count]]
        )
        extended.first_row_indices = append_rows(self.first_row_indices, new_first_indices)
        extended._stats = self._stats.with_changes(
            updated_indices, patch.stats[~is_new], appended_rows=patch.stats[is_new]
        )
        shares_features = self.features is self.rows.features and len(extended) == len(rows)
        extended.features = (
            rows.features if shares_features else append_rows(self.features, rows.features[new_first_indices])
        )
        if self.groups is not None and rows.groups is not None:
            extended.groups = append_rows(self.groups, rows.groups[new_first_indices])
        return extended

    def add_pooled_repeats(self, row_indices: IntArray, stats: FloatArray) -> None:
        """Update `self.stats` in place with further repeats, of which only aggregate statistics are known.

        `stats[i]`, shape (4,), describes repeats of the row at `row_indices[i]`.
        """
        unique_indices, pool_indices = np.unique(self.inverse_indices[row_indices], return_inverse=True)
        self.stats[unique_indices] = combine_stats(
            np.vstack([self.stats[unique_indices], stats]), np.r_[np.arange(len(unique_indices)), pool_indices]
        )
        self._pooled_repeats.append((row_indices, stats))

    def filter_members(self, allowed_mask: BoolArray) -> Self:
        """Return a copy whose members are only the rows in `allowed_mask`, shape (n_rows,).

        The unique rows keep their indices. One that is left with no members keeps its old stats, so the caller must
        exclude it.
        """
        filtered = copy(self)
        filtered.inverse_indices = np.where(allowed_mask, self.inverse_indices, -1)
        filtered._pooled_repeats = []
        filtered._member_lookup = None
        has_lost_member = np.zeros(len(self) + 1, np.bool_)  # The last entry absorbs index -1.
        has_lost_member[self.inverse_indices[~allowed_mask]], has_lost_member[-1] = True, False
        if len(remaining_indices := np.flatnonzero(has_lost_member[filtered.inverse_indices])):
            indices, first_indices, inverse_indices = np.unique(
                self.inverse_indices[remaining_indices], return_index=True, return_inverse=True
            )
            filtered.first_row_indices, filtered._stats = self.first_row_indices.copy(), PatchedArray(self.stats.copy())
            filtered.first_row_indices[indices] = remaining_indices[first_indices]
            filtered.stats[indices] = _compute_stats(self.rows.take(remaining_indices), inverse_indices, first_indices)
            for row_indices, stats in self._pooled_repeats:
                if (needs_repooling := has_lost_member[filtered.inverse_indices[row_indices]]).any():
                    filtered.add_pooled_repeats(row_indices[needs_repooling], stats[needs_repooling])
        return filtered

    def _deduplicate_rows(self, rows: StoredRows) -> "UniqueRows":
        return UniqueRows(rows, by_class=self._by_class, merge_repeats=self.merges_repeats)

    def get_members(self, unique_indices: IntArray) -> tuple[IntArray, IntArray]:
        """Return the row indices of the members of `unique_indices`, and each one's offset into `unique_indices`."""
        if self._member_lookup is None:
            member_counts = np.bincount(self.inverse_indices + 1, minlength=len(self) + 1)
            self._member_lookup = np.argsort(self.inverse_indices, kind="stable"), np.cumsum(member_counts)
        order, starts = self._member_lookup
        counts = starts[unique_indices + 1] - starts[unique_indices]
        offsets = np.repeat(np.arange(len(unique_indices)), counts)
        member_ranks = np.arange(len(offsets)) - np.repeat(np.cumsum(counts) - counts, counts)
        return order[starts[unique_indices][offsets] + member_ranks], offsets

    @property
    def row_id_lookup(self) -> RowIdLookup:
        if self._row_id_lookup is None:
            self._row_id_lookup = RowIdLookup(self.rows.row_ids)
        return self._row_id_lookup

    def gather_neighbors(
        self, distances: FloatArray, indices: IntArray, n_neighbors: int, own_row_indices: IntArray | None
    ) -> Neighbors:
        """Return the first `n_neighbors` of a search's results (`distances`, `indices`), with their stats.

        `own_row_indices`, shape (n_queries,), has the row to leave out for each query, or -1. That row is subtracted
        from its unique row's stats, and a unique row with no other member is skipped.
        """
        neighbors = Neighbors(
            np.full((len(indices), n_neighbors), np.inf),
            np.full((len(indices), n_neighbors), -1),
            np.zeros((len(indices), n_neighbors, 4)),
        )
        left_out_indices = np.empty(0, np.int64) if own_row_indices is None else own_row_indices
        rows = self.rows
        own_indices = (
            np.where(left_out_indices < 0, -1, self.inverse_indices[left_out_indices])
            if len(left_out_indices)
            else left_out_indices
        )
        # Subtracting an own row needs the merged stats. Otherwise, patching the results avoids copying all the stats.
        stats = self.stats if len(left_out_indices) else self._stats.base
        _gather_neighbors(
            distances,
            indices,
            stats,
            own_indices,
            rows.targets[left_out_indices],
            rows.weights[left_out_indices],
            *neighbors,
        )
        if not len(left_out_indices):
            self._stats.apply_patches(neighbors.indices, neighbors.stats)
        return neighbors


def combine_stats(stats: FloatArray, pool_indices: IntArray) -> FloatArray:
    """Pool the rows of `stats`, shape (n, 4), by `pool_indices` (from 0), and return shape (n_pools, 4).

    Counts and weights are summed. Means and variances are combined by the law of total variance.
    """
    count, total_weight, mean, variance = stats.T
    pool_weights = np.bincount(pool_indices, total_weight)
    means = np.bincount(pool_indices, total_weight * mean) / pool_weights
    variances = np.bincount(pool_indices, total_weight * (variance + (mean - means[pool_indices]) ** 2)) / pool_weights
    return np.column_stack([np.bincount(pool_indices, count), pool_weights, means, variances])


def _compute_stats(rows: StoredRows, inverse_indices: IntArray, first_row_indices: IntArray) -> FloatArray:
    """Return each unique row's row count, total weight, and weighted target mean and variance: (n_unique, 4)."""
    stats = copy_with_capacity(np.broadcast_to(0.0, (len(first_row_indices), 4)))
    stats[:, ROW_COUNT] = np.bincount(inverse_indices)
    stats[:, TOTAL_WEIGHT] = rows.weights[first_row_indices]
    stats[:, TARGET_MEAN] = rows.targets[first_row_indices]
    if len(first_row_indices) < len(rows):
        # Repeats are summed in sorted order, so that rounding does not depend on the table's row order.
        repeat_indices = np.flatnonzero(stats[inverse_indices, ROW_COUNT] > 1)
        repeat_indices = repeat_indices[
            np.lexsort((rows.weights[repeat_indices], rows.targets[repeat_indices], inverse_indices[repeat_indices]))
        ]
        targets, weights = rows.targets[repeat_indices], rows.weights[repeat_indices]
        unique_indices, starts, counts = np.unique(
            inverse_indices[repeat_indices], return_index=True, return_counts=True
        )
        total_weight = np.add.reduceat(weights, starts)
        deviation = targets - np.repeat(targets[starts], counts)
        mean_deviation = np.add.reduceat(weights * deviation, starts) / total_weight
        variance = (
            np.add.reduceat(weights * (deviation - np.repeat(mean_deviation, counts)) ** 2, starts) / total_weight
        )
        stats[unique_indices, TOTAL_WEIGHT:] = np.column_stack(
            [total_weight, targets[starts] + mean_deviation, variance]
        )
    return stats


@noalloc_kernel
def _gather_neighbors(
    found_distances: FloatArray,
    found_indices: IntArray,
    all_stats: FloatArray,
    own_indices: IntArray,
    own_targets: FloatArray,
    own_weights: FloatArray,
    distances: FloatArray,
    indices: IntArray,
    stats: FloatArray,
) -> None:
    """Copy the search results and their stats into the pre-padded outputs `distances`, `indices` and `stats`.

    Each query's own row (`own_targets`, `own_weights`) is subtracted from the stats of unique row `own_indices[query]`,
    which is skipped if that empties it. `own_indices` is empty if no rows are left out.
    """
    for query in range(len(found_indices)):
        own_index = own_indices[query] if len(own_indices) else -1
        rank = 0
        for found_rank in range(found_indices.shape[1]):
            index = found_indices[query, found_rank]
            if index < 0 or rank == indices.shape[1]:
                break
            count, total_weight = all_stats[index, ROW_COUNT], all_stats[index, TOTAL_WEIGHT]
            mean, variance = all_stats[index, TARGET_MEAN], all_stats[index, TARGET_VARIANCE]
            if index == own_index:
                count -= 1
                weight, deviation = own_weights[query], own_targets[query] - mean
                remaining_weight = max(total_weight - weight, 1e-16 * total_weight)
                variance = max(
                    0.0,
                    (variance - deviation * deviation * weight / remaining_weight) * total_weight / remaining_weight,
                )
                mean -= deviation * weight / remaining_weight
                total_weight = remaining_weight
            if count > 0:
                distances[query, rank], indices[query, rank] = found_distances[query, found_rank], index
                stats[query, rank, ROW_COUNT], stats[query, rank, TOTAL_WEIGHT] = count, total_weight
                stats[query, rank, TARGET_MEAN], stats[query, rank, TARGET_VARIANCE] = mean, variance
                rank += 1
