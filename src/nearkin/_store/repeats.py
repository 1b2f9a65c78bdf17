"""Repeats (sets of rows with equal features), and which of them validation holds out together.

A query either repeats the features of stored rows or is new, and a model must be trained and calibrated for both. A row
with unique features represents a new query, and any other row a repeated one. If rows with unique features are scarce,
some sets are held out as groups, and so represent new queries too. If repeats agree in their targets, all small sets
are: the weight of an exact match then determines a repeated query's prediction, and only new queries remain to be
learned.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._search.duplicates import compute_row_hashes
from nearkin._serialization import BoolArray, IntArray
from nearkin._store.feature_sets import FeatureSets
from nearkin._store.records import NO_GROUP, StoredRows

MIN_NEW_FRACTION = 1 / 3  # the fraction of rows that must represent new queries in validation
MAX_DISAGREEMENT = 0.05  # the rate at which repeats differ in their targets, relative to that of unrelated rows
# A set with more rows than both of these is a common combination of values, which a new query cannot resemble.
SMALL_SET_SIZE, SMALL_SET_FRACTION = 5, 0.01


@dataclass(frozen=True)
class RepeatSets:
    """Sets of rows with equal features, identified by hash so that any partition of a table can find members."""

    hashes: IntArray

    @classmethod
    def find_small_sets(cls, rows: StoredRows) -> Self:
        """Return the sets of two or more `rows` with equal features, except those too large for `_is_small_set`."""
        hashes, sizes = np.unique(_hash_features(rows), return_counts=True)
        return cls(hashes[(sizes > 1) & _is_small_set(sizes)])

    @classmethod
    def choose_held_out_sets(cls, feature_sets: FeatureSets, order: IntArray) -> Self:
        """Return the sets to hold out as groups, so that MIN_NEW_FRACTION of the rows represent new queries.

        Small sets are taken by first appearance in `order`, a permutation of the row indices. If repeats have
        consistent targets, all the small sets are returned.
        """
        rows = feature_sets.rows
        if has_consistent_repeats(feature_sets):
            return cls.find_small_sets(rows)
        hashes, first_indices, sizes = np.unique(_hash_features(rows)[order], return_index=True, return_counts=True)
        candidates = np.flatnonzero((sizes > 1) & _is_small_set(sizes))
        candidates = candidates[np.argsort(first_indices[candidates])]
        shortfall = MIN_NEW_FRACTION * len(rows) - np.count_nonzero(sizes == 1)
        return cls(hashes[candidates[np.cumsum(sizes[candidates]) - sizes[candidates] < shortfall]])

    def assign_groups(self, rows: StoredRows) -> StoredRows:
        """Return `rows` with one group for each of these sets, and NO_GROUP for other rows."""
        hashes = _hash_features(rows)
        return replace(rows, groups=np.where(np.isin(hashes, self.hashes), hashes, NO_GROUP))


@dataclass(frozen=True)
class RepeatedLabels:
    """The `id` labels that several rows share, as a rule by which any partition of a table can group its rows."""

    group_by_label: dict[str, int]
    other_sets: RepeatSets  # group the rows that have none of those labels

    def assign_groups(self, rows: StoredRows) -> StoredRows:
        """Return `rows` with one group for each of these labels, and the groups of `other_sets` for other rows."""
        other_groups = self.other_sets.assign_groups(rows).groups
        assert rows.row_labels is not None
        assert other_groups is not None
        groups = map(self.group_by_label.get, rows.row_labels, other_groups.tolist())
        return replace(rows, groups=np.fromiter(groups, np.int64, len(rows)))


def has_consistent_repeats(feature_sets: FeatureSets) -> bool:
    """Return whether rows with equal features almost always have equal targets (see MAX_DISAGREEMENT)."""
    repeated_set_count = np.count_nonzero(feature_sets.sizes > 1)
    disagreeing_set_count = np.count_nonzero(feature_sets.record_counts > 1)
    return bool(disagreeing_set_count <= MAX_DISAGREEMENT * repeated_set_count * feature_sets.target_impurity)


def _hash_features(rows: StoredRows) -> IntArray:
    return compute_row_hashes(rows.features).view(np.int64)


def _is_small_set(sizes: IntArray) -> BoolArray:
    """Return a mask of the sets with at most SMALL_SET_SIZE rows or SMALL_SET_FRACTION of all the rows."""
    return sizes <= max(SMALL_SET_SIZE, SMALL_SET_FRACTION * sizes.sum())
