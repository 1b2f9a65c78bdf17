"""Comparison vectors: the agreement level of two records in each field, and in their whole-row text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from nearkin._search.duplicates import find_duplicates
from nearkin._search.sparse import TermSets
from nearkin._serialization import FloatArray, IntArray
from nearkin._unsupervised.linkage.fields import LinkageField
from nearkin._unsupervised.linkage.text import PackedTexts

# Agreement levels. Those from 0 to MAX_SIMILAR are a scaled cosine, or a scaled -log of a quantile difference.
MAX_SIMILAR, ONE_EDIT, EQUAL, MISSING = 128, 129, 130, 131
LEVELS_PER_NAT = MAX_SIMILAR / 7  # Levels per unit of -log(quantile difference).
_MAX_HASH_BITS = 25


class ComparisonVectors(NamedTuple):
    """Arrays of shape (n_fields + 1, n_pairs). The last feature, after the fields, is the whole-row text."""

    levels: np.ndarray
    # Log frequency, among the other rows, of the pair's more frequent value. The last feature has the larger of the two
    # records' sums over all fields.
    log_frequencies: np.ndarray


class RecordComparator:
    """Computes the comparison vectors of pairs of unique records."""

    def __init__(
        self, fields: Sequence[LinkageField], repeat_counts: IntArray, table_count: int, idf_power: int
    ) -> None:
        """Precompute the value frequencies, quantiles and TF-IDF terms of `fields`.

        `repeat_counts` is the number of rows merged into each record. `table_count` is 1 for duplicates and 2 for
        links. `idf_power` is the exponent of the IDF term weights.
        """
        self.fields, self.repeat_counts = fields, repeat_counts
        self._texts = [PackedTexts.from_series(field.texts) for field in fields]
        self._log_frequencies = _estimate_log_frequencies(fields, repeat_counts, table_count=1)
        # Two tables may share a column's values by chance, as with row numbers. The whole-row frequency, which bounds
        # the evidence, assumes that they do not.
        within_table_log_frequencies = _estimate_log_frequencies(fields, repeat_counts, table_count)
        by_field = (
            value_log_frequencies[field.codes]
            for field, value_log_frequencies in zip(fields, within_table_log_frequencies, strict=True)
        )
        self._row_log_frequencies = sum(by_field, np.zeros(len(repeat_counts), np.float32))
        self.quantiles = [None if field.numeric_values is None else _compute_quantiles(field) for field in fields]
        self.row_terms, self._cell_terms = _build_term_sets(fields, self._texts, idf_power)

    def compare_pairs(self, first: IntArray, second: IntArray) -> ComparisonVectors:
        """Return the comparison vectors of the record pairs `(first[i], second[i])`."""
        shape = len(self.fields) + 1, len(first)
        levels, log_frequencies = np.full(shape, MISSING, np.uint8), np.zeros(shape, np.float32)
        for index, (field, value_log_frequencies) in enumerate(zip(self.fields, self._log_frequencies, strict=True)):
            left, right = field.codes[first], field.codes[second]
            log_frequencies[index] = np.maximum(value_log_frequencies[left], value_log_frequencies[right])
            is_known = (left >= 0) & (right >= 0)
            levels[index, is_known] = EQUAL
            unequal_pairs = np.flatnonzero(is_known & (left != right))
            levels[index, unequal_pairs] = self._compare_values(index, left[unequal_pairs], right[unequal_pairs])
        if any(field.numeric_values is None for field in self.fields):
            levels[-1] = np.rint(self.row_terms.compute_cosines(first, second) * MAX_SIMILAR)
        log_frequencies[-1] = np.maximum(self._row_log_frequencies[first], self._row_log_frequencies[second])
        return ComparisonVectors(levels, log_frequencies)

    def _compare_values(self, index: int, left: IntArray, right: IntArray) -> FloatArray:
        """Return the agreement levels of the unequal value codes `left` and `right` of `fields[index]`.

        The level is ONE_EDIT if that applies, and otherwise a similarity from 0 to MAX_SIMILAR.
        """
        if (quantiles := self.quantiles[index]) is None:
            levels = self._cell_terms[index].compute_cosines(left, right) * MAX_SIMILAR
        else:
            levels = np.nan_to_num(-LEVELS_PER_NAT * np.log(2 * np.abs(quantiles[left] - quantiles[right])))
        levels = np.rint(levels.clip(0, MAX_SIMILAR))
        return np.where(self._texts[index].is_within_one_edit(left, right), ONE_EDIT, levels)


def _estimate_log_frequencies(
    fields: Sequence[LinkageField], repeat_counts: IntArray, table_count: int
) -> list[np.ndarray]:
    """Return, for each field, the log frequency of each distinct value, as `_compute_log_frequencies` does.

    Records that differ only in fields without repeats count once, so that duplicates do not inflate the frequencies of
    their own values.
    """
    key_columns = [field.codes for field in fields if field.has_repeats]
    if len(key_columns) in (0, len(fields)):
        return [_compute_log_frequencies(field, repeat_counts, table_count) for field in fields]
    group_indices, first_rows = find_duplicates(np.column_stack(key_columns).astype(np.float64))
    group_sizes = np.bincount(group_indices, repeat_counts).astype(np.int64)
    return [
        _compute_log_frequencies(field.take(first_rows), group_sizes, table_count)
        if field.has_repeats
        else _compute_log_frequencies(field, repeat_counts, table_count)
        for field in fields
    ]


def _compute_log_frequencies(field: LinkageField, repeat_counts: IntArray, table_count: int) -> np.ndarray:
    """Return each distinct value's smoothed log frequency among the records outside a pair that has it.

    An extra last entry of 0 serves code -1. A value counts as repeated if it is in over `table_count` records.
    """
    counts, is_known = field.count_values(), field.codes >= 0
    # A value that no other record has recurs by chance about as often as the field's values repeat within a table. Text
    # has far more possible values than a numeric range, so fewer of its repeats are due to chance.
    is_repeated = (counts[field.codes[is_known]] > table_count) | (repeat_counts[is_known] > 1)
    pseudocount = ((is_repeated.sum() + 0.5) / (len(is_repeated) + 1)) ** (2 if field.numeric_values is None else 1)
    frequencies = (np.maximum(counts - 2, 0) + pseudocount) / max(len(is_repeated) - 1, 1)
    return np.log(np.append(np.minimum(frequencies, 1), 1), dtype=np.float32)


def _compute_quantiles(field: LinkageField) -> FloatArray:
    """Return each distinct value's mid-rank quantile; NaN if it is malformed. An extra last NaN serves code -1."""
    assert field.numeric_values is not None
    counts = np.maximum(field.count_values(), 1) * ~np.isnan(field.numeric_values)
    return np.append(np.where(counts > 0, (np.cumsum(counts) - counts / 2) / max(counts.sum(), 1), np.nan), np.nan)


def _build_term_sets(
    fields: Sequence[LinkageField], texts: Sequence[PackedTexts], idf_power: int
) -> tuple[TermSets, list[TermSets]]:
    """Return the IDF-weighted term sets of the records, and those of each field's distinct values.

    Term ids ascend with document frequency among the records.
    """
    # Text terms are shared between fields, so that swapped fields match. A number is one term, seeded by its field.
    hashed_fields = [
        packed.hash_terms(
            with_trigrams=field.numeric_values is None, seed=0 if field.numeric_values is None else (index + 1) << 32
        )
        for index, (field, packed) in enumerate(zip(fields, texts, strict=True))
    ]
    bit_count = min(_MAX_HASH_BITS, 6 + sum(len(hashes) for _, hashes in hashed_fields).bit_length())
    buckets = np.concatenate([hashes for _, hashes in hashed_fields]) >> np.uint32(32 - bit_count)
    is_used = np.zeros(1 << bit_count, np.bool_)
    is_used[buckets] = True
    term_ids = np.empty(1 << bit_count, np.int32)
    term_ids[is_used] = np.arange(term_count := int(is_used.sum()))
    lengths = np.concatenate([[0], *(np.diff(offsets) for offsets, _ in hashed_fields)])
    value_terms = _build_pattern(term_ids[buckets], np.cumsum(lengths), term_count)

    value_offsets = np.cumsum([0, *(len(field.texts) for field in fields)])
    codes = np.column_stack([field.codes for field in fields])
    row_offsets = np.append(0, np.cumsum((codes >= 0).sum(axis=1)))
    row_terms = _build_pattern((codes + value_offsets[:-1])[codes >= 0], row_offsets, value_offsets[-1]) @ value_terms

    document_counts = np.bincount(row_terms.indices, minlength=term_count)
    order = np.argsort(document_counts, kind="stable")
    weights = (1 + np.log((1 + len(codes)) / (1 + document_counts[order]))) ** idf_power
    ranks = np.empty(term_count, np.int32)
    ranks[order] = np.arange(term_count)

    def rank_terms(matrix: csr_array) -> TermSets:
        ranked = _build_pattern(ranks[matrix.indices], matrix.indptr, term_count)
        ranked.sum_duplicates()
        return TermSets.from_matrix(ranked, weights)

    value_term_sets = rank_terms(value_terms)
    return rank_terms(row_terms), [
        value_term_sets._replace(
            offsets=value_term_sets.offsets[start:], inverse_norms=value_term_sets.inverse_norms[start:]
        )
        for start in value_offsets[:-1]
    ]


def _build_pattern(indices: np.ndarray, offsets: np.ndarray, column_count: int) -> csr_array:
    """Return a boolean CSR matrix with the column `indices` and row `offsets`, and every stored entry true."""
    return csr_array((np.ones(len(indices), np.bool_), indices, offsets), (len(offsets) - 1, column_count))
