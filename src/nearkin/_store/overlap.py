"""Detection of the rows of a query table that are stored rows.

A row label identifies a row. Without one, the decision is made for the whole table, because a new row may have a stored
row's features and target by chance. Deciding row by row would exclude only the neighbors that have the correct target.
"""

from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from nearkin._serialization import IntArray
from nearkin._store.records import StoredRows
from nearkin._store.row_lookup import MatchQuery, RowMatches
from nearkin._store.row_store import RowStore

MAX_UNPAIRED_FRACTION = 0.2  # of the query rows that match a stored row's features
MAX_CHANCE_FRACTION = 0.05  # of the feature matches that chance may explain
MIN_ODDS_RATIO = 4  # of a record match in the query table, relative to one among the stored rows
MAX_P_VALUE = 1e-4


@dataclass(frozen=True)
class RepeatRates:
    """How often a stored row repeats another, which estimates how often a new row will (Good-Turing)."""

    row_count: int
    sample_count: int  # the number of rows from which the rates are estimated
    feature_rate: float  # the fraction of rows that share their features with another
    record_rate: float  # the fraction that share both features and target
    distinct_record_count: float
    has_classes: bool

    @classmethod
    def from_matches(cls, matches: RowMatches, row_count: int, has_classes: bool) -> Self:
        """Estimate the rates from the `matches` of a random sample of the `row_count` stored rows against all."""
        counts = matches.record_counts
        # A table that was loaded twice repeats every record, but not by chance.
        duplication_factor = np.gcd.reduce(counts)
        feature_rate, record_rate = np.mean(matches.feature_counts > 1), np.mean(counts > duplication_factor)
        record_count = row_count * np.mean(1 / counts)
        return cls(row_count, len(counts), float(feature_rate), float(record_rate), record_count, has_classes)


_repeat_rate_cache: WeakKeyDictionary[RowStore, RepeatRates] = WeakKeyDictionary()


def get_repeat_rates(store: RowStore) -> RepeatRates:
    """Return the repeat rates of `store`, which are computed once and cached for its lifetime."""
    if store not in _repeat_rate_cache:
        matches = store.match_rows(MatchQuery(store.rows.features, store.rows.targets, None))
        _repeat_rate_cache[store] = RepeatRates.from_matches(matches, store.row_count, store.class_count > 0)
    return _repeat_rate_cache[store]


def find_stored_rows(store: RowStore, rows: StoredRows) -> IntArray:
    """Return, for each of `rows`, the id of the stored row that it is identified as, or -1 if it is new."""
    if not store.may_have_match(rows.features):
        return np.full(len(rows), -1)
    matches = store.match_rows(
        MatchQuery(rows.features, rows.targets, None if rows.row_labels is None else rows.row_labels.tolist())
    )
    return identify_stored_rows(matches, get_repeat_rates(store))


def identify_stored_rows(
    matches: RowMatches, repeat_rates: RepeatRates, continues_stored_rows: bool = False
) -> IntArray:
    """Return, for each row of `matches`, the id of the stored row that it is identified as, or -1.

    If `is_stored_table` rejects the table, only a row with a label and exactly one match is identified.
    """
    sole_matches = np.where(matches.feature_counts == 1, matches.feature_match_ids, -1)
    if not is_stored_table(matches, repeat_rates, continues_stored_rows):
        return np.where(matches.has_label, sole_matches, -1)
    # A row whose target was edited is still its sole match, so that its target does not affect its prediction.
    candidates = [sole_matches, matches.sequence_match_ids, matches.record_match_ids]
    row_ids = np.select([candidate >= 0 for candidate in candidates], candidates, -1)
    return np.where(matches.has_target | matches.has_label, row_ids, -1)


def is_stored_table(matches: RowMatches, repeat_rates: RepeatRates, continues_stored_rows: bool = False) -> bool:
    """Return whether the rows that match stored rows are those rows, and not new rows that are equal by chance.

    `continues_stored_rows` means that the preceding chunk of the table has already ruled out chance.
    """
    matches = RowMatches._make(field[matches.has_target] for field in matches)
    row_count, candidate_count = len(matches.record_match_ids), np.count_nonzero(matches.feature_counts)
    _, first_indices, table_counts = np.unique(matches.record_match_ids, return_index=True, return_counts=True)
    stored_counts, is_sole = matches.record_counts[first_indices], matches.feature_counts[first_indices] == 1
    # Rows pair off one to one, except that a stored row with unique features accounts for all of its repeats.
    paired_count = np.where(is_sole & (stored_counts > 0), table_counts, np.minimum(table_counts, stored_counts)).sum()
    # One unpaired row is tolerated, so a one-row table's class does not affect the result. A different numeric
    # target, unlike a different class, indicates a new observation such as a resale.
    if not (candidate_count if repeat_rates.has_classes else paired_count):
        return False
    if candidate_count - paired_count > max(1, MAX_UNPAIRED_FRACTION * candidate_count):
        return False
    if continues_stored_rows or repeat_rates.feature_rate * row_count <= MAX_CHANCE_FRACTION * candidate_count:
        return True
    return row_count > 1 and (
        _test_sequence(matches, repeat_rates) < MAX_P_VALUE
        or _test_match_rate(int(np.count_nonzero(matches.record_counts)), row_count, repeat_rates) < MAX_P_VALUE
        or _test_frequencies(table_counts, stored_counts, repeat_rates) < MAX_P_VALUE
    )


def _test_sequence(matches: RowMatches, repeat_rates: RepeatRates) -> float:
    """Return an upper bound on the probability that new rows equal consecutive stored rows; 1 if these do not."""
    if (matches.sequence_match_ids < 0).any():
        return 1.0
    return repeat_rates.row_count * float(np.exp(np.log(matches.record_counts / repeat_rates.row_count).sum()))


def _test_match_rate(match_count: int, row_count: int, repeat_rates: RepeatRates) -> float:
    """Return the p-value of Fisher's exact test that the rows match stored records more often than stored rows do."""
    from scipy.stats import fisher_exact

    repeat_count = round(repeat_rates.record_rate * repeat_rates.sample_count)
    contingency_table = [
        [match_count, row_count - match_count],
        [repeat_count, repeat_rates.sample_count - repeat_count],
    ]
    odds_ratio, p_value = fisher_exact(contingency_table, alternative="greater")
    return float(p_value) if odds_ratio >= MIN_ODDS_RATIO else 1.0


def _test_frequencies(table_counts: IntArray, stored_counts: IntArray, repeat_rates: RepeatRates) -> float:
    """Return the probability that an independent sample has record frequencies this close to the stored rows'.

    It is the lower tail of Pearson's chi-squared test, and decides where every record recurs many times.
    """
    from scipy.stats import chi2

    fraction = table_counts.sum() / (table_counts.sum() + repeat_rates.row_count)
    variance = fraction * (1 - fraction)
    if variance < 1 / 6:  # For such unequal sizes, rare records make the statistic vary more than chi-squared does.
        return 1.0
    totals = table_counts + stored_counts
    absent_count = repeat_rates.row_count - stored_counts.sum()
    statistic = (np.sum((table_counts - fraction * totals) ** 2 / totals) + absent_count * fraction**2) / variance
    return float(chi2.cdf(statistic, max(1, repeat_rates.distinct_record_count - 1)))
