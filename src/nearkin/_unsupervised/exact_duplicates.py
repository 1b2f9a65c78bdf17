"""Detection of rows that equal a stored row in values too rare for chance, so that outlier scoring can exclude it."""

import numpy as np

from nearkin._search.duplicates import find_duplicates
from nearkin._serialization import FloatArray, IntArray

# Bound on the expected number of rows that equal a given row by chance, assuming independent columns.
_MAX_EXPECTED_COLLISIONS = 0.01
# A group of equal rows that exceeds both limits is a common pattern, not a duplicate record.
_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION = 10, 0.1


class ExactDuplicateFinder:
    """Finds the stored row, among `features`, of which a query is a duplicate record."""

    def __init__(self, features: FloatArray) -> None:
        """Precompute the log frequency of every value in `features`, the stored rows of shape (n_rows, n_columns)."""
        self._features = features
        self._log_frequencies = np.empty(features.shape, np.float32)
        has_repeats = np.empty(features.shape[1], np.bool_)
        for column_index, values in enumerate(features.T):
            _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
            self._log_frequencies[:, column_index] = np.log(counts / len(values))[codes]
            has_repeats[column_index] = len(counts) < len(values)
        # Duplicate records may differ in a column whose values never repeat, such as an entry timestamp.
        self._key_masks = [np.ones_like(has_repeats)] + [has_repeats] * bool(
            has_repeats.any() and not has_repeats.all()
        )

    def find_originals(self, query_features: FloatArray) -> IntArray:
        """Return the index of the first stored row that each query duplicates, or -1. A stored row can match itself."""
        originals, stored_count = np.full(len(query_features), -1), len(self._features)
        for is_key in self._key_masks:
            group_indices, first_rows = find_duplicates(
                np.vstack([self._features[:, is_key], query_features[:, is_key]])
            )
            counts = np.bincount(group_indices[:stored_count])
            log_expected_collisions = self._log_frequencies[first_rows[: len(counts)]] @ is_key + np.log(stored_count)
            is_duplicate_record = log_expected_collisions < np.log(_MAX_EXPECTED_COLLISIONS)
            is_duplicate_record &= counts <= max(_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION * stored_count)
            original_by_group = np.where(
                np.pad(is_duplicate_record, (0, len(first_rows) - len(counts))), first_rows, -1
            )
            matched_rows = original_by_group[group_indices[stored_count:]]
            originals = np.where(matched_rows < 0, originals, matched_rows)
        return originals
