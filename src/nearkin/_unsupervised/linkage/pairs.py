"""Conversion of scored pairs of unique records into results: duplicate sets, pairs of rows and links."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, logit

from nearkin._errors import NearkinError
from nearkin._serialization import IntArray
from nearkin._unsupervised.agreement import AGREEMENT_LABELS, join_masked_names
from nearkin._unsupervised.linkage.assignment import find_maximum_matching
from nearkin._unsupervised.linkage.comparisons import EQUAL, MAX_SIMILAR, MISSING, RecordComparator
from nearkin._unsupervised.linkage.model import ScoredPairs
from nearkin._unsupervised.linkage.records import UniqueRecords

MAX_PAIRS = 50_000_000
_MAX_LOG_ODDS = 100.0


@dataclass(frozen=True)
class LinkageResult:
    """Scored pairs of unique records, with the records and their comparator."""

    records: UniqueRecords
    comparator: RecordComparator
    pairs: ScoredPairs

    def list_numeric_columns(self) -> list[str]:
        """Return the columns in which every cell is a number, a date or missing."""
        fields = self.records.fields
        return [
            field.name
            for field in fields
            if field.numeric_values is not None and not np.isnan(field.numeric_values).any()
        ]

    def describe_agreement(self, first: IntArray, second: IntArray) -> dict[str, pl.Series]:
        """Return, for each of AGREEMENT_LABELS, the comma-separated names of the fields that have it in each pair.

        `first` and `second` are record indices.
        """
        levels = self.comparator.compare_pairs(first, second).levels
        agreement_codes = np.select([levels == EQUAL, levels == MISSING, levels >= MAX_SIMILAR // 2], [0, 3, 1], 2)
        names = [field.name for field in self.records.fields]
        return {
            label: join_masked_names(dict(zip(names, agreement_codes == code, strict=False)))
            for code, label in enumerate(AGREEMENT_LABELS)
        }


@dataclass(frozen=True)
class DuplicateResult(LinkageResult):
    """The unordered record pairs that reach the threshold. A record of several equal rows may pair with itself."""

    def list_pairs(self) -> pl.DataFrame:
        """Return one row per pair of duplicate rows, with its probability and agreement, sorted by row index.

        Raises NearkinError if there would be more than MAX_PAIRS.
        """
        (first, second, log_odds), records = self.pairs, self.records
        sizes = records.counts[first] * records.counts[second]
        if sizes.sum() > MAX_PAIRS:
            raise NearkinError(
                f"The duplicates form more than {MAX_PAIRS:,} pairs, which is the limit, because some record is "
                f"repeated {records.counts.max():,} times. Use duplicates(), which lists sets."
            )
        pair_indices, offsets = _expand_ranges(sizes)
        left, right = np.divmod(offsets, records.counts[second[pair_indices]])
        is_distinct_pair = (first[pair_indices] != second[pair_indices]) | (left < right)
        left, right = (
            records.row_indices[records.offsets[record_indices[pair_indices]] + row_offsets]
            for record_indices, row_offsets in ((first, left), (second, right))
        )
        details = pl.DataFrame({"probability": expit(log_odds), **self.describe_agreement(first, second)})
        row_columns = pl.DataFrame({"row": np.minimum(left, right), "other_row": np.maximum(left, right)})
        return row_columns.hstack(details[pair_indices]).filter(is_distinct_pair).sort("row", "other_row")

    def list_members(self) -> pl.DataFrame:
        """Return one row per member of each duplicate set, which is a connected component of the pairs.

        Each has its set number (from 1), its highest pair probability, and the fields in which it equals or differs
        from the set's first row.
        """
        (first, second, log_odds), records = self.pairs, self.records
        graph = coo_array((np.ones(len(first)), (first, second)), (len(records.counts), len(records.counts)))
        cluster_labels = connected_components(graph, directed=False)[1]
        members, log_odds = np.append(first, second), np.tile(log_odds, 2)
        best_indices = _select_best(members, log_odds)
        members, log_odds = members[best_indices], log_odds[best_indices]
        first_members = members[_select_best(cluster_labels[members], -records.first_rows[members])]
        first_members = first_members[np.searchsorted(cluster_labels[first_members], cluster_labels[members])]
        same, differs = {}, {}
        for field in records.fields:
            differs[field.name] = field.codes[members] != field.codes[first_members]
            same[field.name] = ~differs[field.name] & (field.codes[members] >= 0)
        details = {
            "probability": expit(log_odds),
            "same": join_masked_names(same),
            "differs": join_masked_names(differs),
        }
        indices, offsets = _expand_ranges(records.counts[members])
        row_columns = {
            "set": np.unique(records.first_rows[first_members], return_inverse=True)[1][indices] + 1,
            "row": records.row_indices[records.offsets[members[indices]] + offsets],
        }
        return pl.DataFrame(row_columns).hstack(pl.DataFrame(details)[indices]).sort("set", "row")

    def list_sets(self) -> list[list[int]]:
        """Return the sorted row indices of each duplicate set, ordered by first row."""
        return self.list_members().group_by("set", maintain_order=True).agg("row")["row"].to_list()

    def count_unlisted_repeats(self) -> int:
        """Return the number of rows that equal another row but are in no duplicate set."""
        is_unlisted = self.records.counts > 1
        is_unlisted[self.pairs.first] = is_unlisted[self.pairs.second] = False
        return int(self.records.counts[is_unlisted].sum())


@dataclass(frozen=True)
class LinkResult(LinkageResult):
    """All scored candidate pairs, as (query, stored record). In row indices, the queries follow the stored rows."""

    stored_count: int
    query_count: int

    def list_links(self, threshold: float, one_to_one: bool) -> pl.DataFrame:
        """Return one row per query, with its linked stored row (null if none reaches `threshold`) and the agreement.

        With `one_to_one`, each stored row is used at most once, by maximum-weight matching on the log odds. An unlinked
        query has the probability of its best available candidate.
        """
        (first, second, log_odds), records = self.pairs, self.records
        linked_counts = np.zeros_like(records.counts)  # Number of linked rows of each record.
        edge_by_row, stored_rows = np.full((2, self.stored_count + self.query_count), -1)
        edges = np.flatnonzero(expit(log_odds) >= threshold)
        while len(edges):  # Records with several rows may need several rounds.
            if one_to_one:
                weights = np.clip(log_odds[edges] - max(logit(threshold), -_MAX_LOG_ODDS), 0, 2 * _MAX_LOG_ODDS)
                matched_edges = edges[find_maximum_matching(first[edges], second[edges], weights)]
            else:
                matched_edges = edges[_select_best(first[edges], log_odds[edges])]
            left, right, free_counts = first[matched_edges], second[matched_edges], records.counts - linked_counts
            sizes = np.minimum(free_counts[left], free_counts[right]) if one_to_one else free_counts[left]
            pair_indices, offsets = _expand_ranges(sizes)
            next_rows = records.offsets[:-1] + linked_counts
            query_rows = records.row_indices[next_rows[left[pair_indices]] + offsets]
            edge_by_row[query_rows] = matched_edges[pair_indices]
            stored_rows[query_rows] = records.row_indices[next_rows[right[pair_indices]] + offsets * one_to_one]
            linked_counts[left] += sizes
            linked_counts[right] += sizes * one_to_one
            edges = edges[
                (linked_counts < records.counts)[first[edges]] & (linked_counts < records.counts)[second[edges]]
            ]

        best_probabilities, is_available = np.zeros(len(linked_counts)), (linked_counts < records.counts)[second]
        np.maximum.at(best_probabilities, first[is_available], expit(log_odds[is_available]))
        probabilities = np.zeros(len(edge_by_row))
        probabilities[records.row_indices] = np.repeat(best_probabilities, records.counts)
        linked_rows = np.flatnonzero(edge_by_row >= 0)
        edges = edge_by_row[linked_rows]
        probabilities[linked_rows] = expit(log_odds[edges])
        row_columns = {"query": linked_rows - self.stored_count, "row": stored_rows[linked_rows]}
        matches = pl.DataFrame(row_columns | self.describe_agreement(first[edges], second[edges]))
        links = pl.DataFrame({"query": np.arange(self.query_count), "probability": probabilities[self.stored_count :]})
        return links.join(matches, "query", "left", maintain_order="left").select(
            "query", "row", "probability", *AGREEMENT_LABELS
        )


def merge_directions(pairs: ScoredPairs, record_count: int, threshold: float) -> ScoredPairs:
    """Average the probabilities of (a, b) and (b, a), and return each unordered pair whose mean reaches `threshold`."""
    probabilities = expit(pairs.log_odds)
    keys = np.minimum(pairs.first, pairs.second) * record_count + np.maximum(pairs.first, pairs.second)
    merged = (
        pl.DataFrame({"key": keys, "probability": probabilities})
        .filter(pl.col("key").is_in(pl.Series(keys[probabilities >= threshold]).implode()))
        .group_by("key")
        .mean()
        .filter(pl.col("probability") >= threshold)
        .sort("key")
    )
    return ScoredPairs(*np.divmod(merged["key"].to_numpy(), record_count), logit(merged["probability"].to_numpy()))


def _select_best(groups: IntArray, values: np.ndarray) -> IntArray:
    """Return the index of the largest of `values` in each group, in ascending order of the labels in `groups`."""
    order = np.lexsort((-values, groups))
    return order[np.diff(groups[order], prepend=-1) > 0]


def _expand_ranges(sizes: IntArray) -> tuple[IntArray, IntArray]:
    """Return two arrays that enumerate every (i, j) with 0 <= j < sizes[i]."""
    indices = np.repeat(np.arange(len(sizes)), sizes)
    return indices, np.arange(len(indices)) - (np.cumsum(sizes) - sizes)[indices]
