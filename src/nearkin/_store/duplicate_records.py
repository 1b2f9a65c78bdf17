"""Detection of duplicate records (one record entered repeatedly), as opposed to rows that are equal by chance.

The result decides only which error estimate is reported first, and never the prediction for a new row. In validation, a
row must not be predicted from its own duplicate. But in a table of a few categorical columns, equal rows are
independent observations, and holding them out together would bias the estimate just as much.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._search.duplicates import compute_row_hashes, find_duplicates
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.feature_sets import FeatureSets
from nearkin._store.records import NO_GROUP, StoredRows

# With fewer distinct records than this times sqrt(rows), records recur by chance, as in a table of a few categories.
MIN_RECORDS_PER_SQRT_ROW = 2

# Equal targets identify duplicate records if all three of these limits are met.
MIN_RECORDS_PER_SET = 1.5  # Targets vary among rows with equal features.
MIN_DISTINCT_TARGETS_PER_RECORD = 0.9  # Different records seldom share a target.
MAX_ROWS_PER_RECORD = 5

# Otherwise, equal features identify them up to the probability at which either estimate of chance exceeds its limit.
MAX_CHANCE_REPEAT_FRACTION = 1 / 2  # the repeated rows expected from independent columns, over those observed
MAX_DISAGREEMENT_RATIO = 1 / 3  # the sets observed to have several targets, over those expected by chance
MAX_DISAGREEMENT_PSEUDOCOUNT = 3  # added to the observed sets, because the first few may agree by chance


@dataclass(frozen=True)
class ValueFrequencies:
    """The estimated probability of each distinct value of one column."""

    values: FloatArray  # sorted, with NaN last
    probabilities: FloatArray

    @classmethod
    def from_values(cls, feature_values: FloatArray, is_first: BoolArray) -> Self:
        """Estimate the probabilities from one column's `feature_values`, shape (n_rows,).

        `is_first` marks one row of each set of rows with equal features.
        """
        values, codes, counts = np.unique(feature_values, return_inverse=True, return_counts=True)
        spacings = np.diff(values[~np.isnan(values)] / 2)  # Differences of halves cannot overflow.
        # A value seen in only one set is discounted by the fraction of the column's value grid that is occupied.
        occupied_fraction = spacings.min() / spacings.mean() if spacings.any() else 1.0
        is_singleton = np.bincount(codes[is_first], minlength=len(values)) == 1
        return cls(values, counts / len(feature_values) * np.where(is_singleton, occupied_fraction, 1))

    def get_probabilities(self, feature_values: FloatArray) -> FloatArray:
        """Return the probability of each of `feature_values`. An unseen value gets the smallest probability."""
        value_indices = np.minimum(np.searchsorted(self.values, feature_values), len(self.values) - 1)
        is_known = (self.values[value_indices] == feature_values) | (
            np.isnan(feature_values) & np.isnan(self.values[value_indices])
        )
        return np.where(is_known, self.probabilities[value_indices], self.probabilities.min())


@dataclass(frozen=True)
class DuplicateRecordRule:
    """A rule under which rows with equal features are duplicate records if those features are improbable.

    The features' probability must be at most `max_probability`. With `compares_targets`, the targets must be equal too.
    """

    column_frequencies: list[ValueFrequencies]
    max_probability: float
    # True only if targets rarely agree by chance. Otherwise a row's target would select the rows that predict it.
    compares_targets: bool = False

    @classmethod
    def from_feature_sets(cls, feature_sets: FeatureSets) -> Self | None:
        """Fit a rule to the rows of `feature_sets`.

        Return None if they have no duplicate records, or have groups, which already define what is held out together.
        """
        rows = feature_sets.rows
        if rows.groups is not None or not _may_have_duplicate_records(feature_sets):
            return None
        if _can_targets_identify_records(feature_sets):
            return cls([], 1.0, compares_targets=True)
        first_row_indices = feature_sets.first_row_indices
        is_first = first_row_indices[feature_sets.set_indices] == np.arange(len(rows))
        rule = cls([ValueFrequencies.from_values(feature_values, is_first) for feature_values in rows.features.T], 1.0)
        threshold = _find_probability_threshold(
            feature_sets, rule.compute_probabilities(rows.features[first_row_indices])
        )
        return None if threshold is None else replace(rule, max_probability=threshold)

    def compute_probabilities(self, features: FloatArray) -> FloatArray:
        """Return the probability of each row of `features`, assuming independent columns."""
        probabilities = np.ones(len(features))
        for column_index, frequencies in enumerate(self.column_frequencies):
            probabilities *= frequencies.get_probabilities(features[:, column_index])
        return probabilities

    def assign_groups(self, rows: StoredRows) -> StoredRows:
        """Return `rows` with one group for each set of duplicate records, and NO_GROUP for other rows.

        A group is a hash of the row's contents, so every partition of a table assigns the same groups.
        """
        record_hashes = compute_row_hashes(
            np.column_stack([rows.features, rows.targets]) if self.compares_targets else rows.features
        )
        is_distinctive = self.compute_probabilities(rows.features) <= self.max_probability
        return replace(rows, groups=np.where(is_distinctive, record_hashes.view(np.int64), NO_GROUP))


def group_duplicate_records(rows: StoredRows) -> StoredRows:
    """Return `rows` with one group for each set of duplicate records; unchanged if it has none, or has groups."""
    rule = DuplicateRecordRule.from_feature_sets(FeatureSets(rows))
    return rows if rule is None else rule.assign_groups(rows)


def merge_duplicate_records(rows: StoredRows) -> tuple[StoredRows, IntArray]:
    """Collapse each set of duplicate records into one row that has their total weight.

    Return the merged rows and, for each of `rows`, the index of its merged row.
    """
    merged_rows, inverse_indices = merge_duplicates_within_groups(group_duplicate_records(rows))
    return merged_rows if rows.groups is not None else replace(merged_rows, groups=None), inverse_indices


def merge_duplicates_within_groups(rows: StoredRows) -> tuple[StoredRows, IntArray]:
    """Collapse rows with equal group, features and target into one row that has their total weight.

    Return the merged rows and, for each of `rows`, the index of its merged row. Ungrouped rows are never merged.
    """
    if rows.groups is None or not len(rows):
        return rows, np.arange(len(rows))
    inverse_indices, first_row_indices = find_duplicates(
        np.column_stack([rows.compute_group_indices(), rows.targets, rows.features])
    )
    return replace(
        rows.take(first_row_indices), weights=np.bincount(inverse_indices, rows.weights).astype(float)
    ), inverse_indices


def _may_have_duplicate_records(feature_sets: FeatureSets) -> bool:
    """Return whether some record recurs, among enough distinct records that chance need not be the cause."""
    row_count = len(feature_sets.rows)
    if len(feature_sets.first_row_indices) == row_count:
        return False
    record_count = len(feature_sets.record_row_indices)
    return record_count < row_count and record_count**2 >= MIN_RECORDS_PER_SQRT_ROW**2 * row_count


def _can_targets_identify_records(feature_sets: FeatureSets) -> bool:
    """Return whether targets vary among rows with equal features, and so finely that they seldom recur by chance."""
    record_targets = feature_sets.rows.targets[feature_sets.record_row_indices]
    record_count = len(record_targets)
    return (
        record_count >= MIN_RECORDS_PER_SET * len(feature_sets.first_row_indices)
        and len(np.unique(record_targets)) >= MIN_DISTINCT_TARGETS_PER_RECORD * record_count
        and len(feature_sets.rows) <= MAX_ROWS_PER_RECORD * record_count
    )


def _find_probability_threshold(feature_sets: FeatureSets, probabilities: FloatArray) -> float | None:
    """Return the probability up to which sets are mostly duplicate records, as in false discovery rate control.

    `probabilities`, shape (n_sets,), is that of each set's features if the columns are independent. Each is a candidate
    threshold, tested on the sets up to it. Return None if no candidate passes both tests.
    """
    order = np.argsort(probabilities, kind="stable")
    probabilities = probabilities[order]
    sizes, record_counts = feature_sets.sizes[order], feature_sets.record_counts[order]
    has_excess_repeats = _test_repeat_counts(sizes, probabilities, row_count=len(feature_sets.rows))
    is_disagreeing = record_counts > 1
    pseudocount = min(MAX_DISAGREEMENT_PSEUDOCOUNT, int(np.count_nonzero(has_excess_repeats & is_disagreeing)))
    has_excess_agreement = _test_target_agreement(sizes, is_disagreeing, feature_sets.target_impurity, pseudocount)
    is_accepted = has_excess_repeats & has_excess_agreement & (sizes > record_counts)
    return float(probabilities[is_accepted].max()) if is_accepted.any() else None


def _test_repeat_counts(sizes: IntArray, probabilities: FloatArray, row_count: int) -> BoolArray:
    """Return, for each prefix of the sets, whether it has more repeated rows than independent columns explain."""
    observed_counts = np.cumsum(sizes * (sizes > 1))
    expected_counts = np.cumsum(sizes * -np.expm1(-row_count * probabilities))
    return expected_counts <= MAX_CHANCE_REPEAT_FRACTION * observed_counts


def _test_target_agreement(
    sizes: IntArray, is_disagreeing: BoolArray, target_impurity: float, pseudocount: int
) -> BoolArray:
    """Return, for each prefix of the sets, whether fewer sets have several targets than chance would give.

    This holds for dependent columns too: rows that are equal by chance often differ in their targets, and duplicate
    records never do.
    """
    observed_counts = np.cumsum(is_disagreeing) + pseudocount
    expected_counts = np.cumsum(sizes > 1) * target_impurity
    return observed_counts <= MAX_DISAGREEMENT_RATIO * expected_counts
