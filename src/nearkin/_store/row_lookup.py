"""Lookup of stored rows by row id or by content."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._search.duplicates import compute_row_hashes
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.records import StoredRows, hash_values


class MatchQuery(NamedTuple):
    """Rows to match against the stored rows. A NaN target or an empty label means unknown."""

    features: FloatArray
    targets: FloatArray
    row_labels: Sequence[str] | None


class RowMatches(NamedTuple):
    """The stored rows that equal each row of a `MatchQuery`. Every array has shape (n_queries,).

    A record is a row's features together with its target. If both rows have a label, the labels must be equal too. A
    row id is -1 where no stored row matches.
    """

    feature_match_ids: IntArray  # the lowest id of a stored row with equal features
    record_match_ids: IntArray  # the lowest id of a stored row with an equal record
    sequence_match_ids: IntArray  # the matching row's id, if the query records equal consecutive stored rows
    feature_counts: IntArray  # the number of stored rows with equal features
    record_counts: IntArray  # the number of stored rows with an equal record
    has_target: BoolArray
    has_label: BoolArray

    @classmethod
    def merge_shards(cls, shards: Sequence[Self]) -> Self:
        """Combine the shards' matches of one `MatchQuery`, taking the lowest row ids and summing the counts."""
        match_ids = np.array([shard[:3] for shard in shards]).view(np.uint64)  # As uint64, -1 exceeds every id.
        counts = np.sum([shard[3:5] for shard in shards], axis=0)
        return cls._make([*match_ids.min(axis=0).view(np.int64), *counts, *shards[0][5:]])


class RowIdLookup:
    """A mapping from row id to row index, by binary search. `order` is the argsort of the ids."""

    def __init__(self, row_ids: IntArray) -> None:
        self.order = np.argsort(row_ids)
        self._sorted_ids = row_ids[self.order]

    def find_row_indices(self, row_ids: IntArray) -> IntArray:
        """Return the row index of each of `row_ids`, or -1 for an unknown id."""
        if not len(self.order):
            return np.full(len(row_ids), -1)
        sorted_indices = np.minimum(np.searchsorted(self._sorted_ids, row_ids), len(self.order) - 1)
        return np.where(self._sorted_ids[sorted_indices] == row_ids, self.order[sorted_indices], -1)


class _HashLookup:
    """A mapping from 64-bit hash to row ids, by binary search."""

    def __init__(self, keys: np.ndarray, row_ids: IntArray) -> None:
        order = np.lexsort((row_ids, keys))
        self._keys, self._row_ids = keys[order], row_ids[order]

    def find_rows(self, keys: np.ndarray) -> IntArray:
        """Return shape (2, n_keys): the lowest id of a row with each key (or -1), and the count of such rows."""
        starts, stops = np.searchsorted(self._keys, keys), np.searchsorted(self._keys, keys, side="right")
        return np.array([np.where(stops > starts, self._row_ids.take(starts, mode="clip"), -1), stops - starts])


class RowMatcher:
    """Hash-based lookup of stored rows by their features, targets and labels."""

    def __init__(self, rows: StoredRows) -> None:
        self._rows, self._feature_hashes = rows, compute_row_hashes(rows.features)
        self._sorted_hashes = np.sort(self._feature_hashes)

    def has_any_match(self, features: FloatArray) -> bool:
        """Return whether any row of `features` equals a stored row's features. Much cheaper than `match_rows`."""
        hashes = np.sort(compute_row_hashes(features))
        return bool(
            (self._sorted_hashes.take(np.searchsorted(self._sorted_hashes, hashes), mode="clip") == hashes).any()
        )

    def match_rows(self, match_query: MatchQuery) -> RowMatches:
        """Return the stored rows that equal each row of `match_query` in features, and in features and target."""
        feature_keys, has_target = compute_row_hashes(match_query.features), ~np.isnan(match_query.targets)
        record_keys, has_label = feature_keys ^ hash_values(match_query.targets), np.zeros(len(feature_keys), np.bool_)
        matches = _find_feature_and_record_matches(self._lookups, feature_keys, record_keys)
        if match_query.row_labels is not None and self._rows.row_labels is not None:
            has_label = np.array(list(map(bool, match_query.row_labels)), np.bool_)
            label_keys = _hash_texts(match_query.row_labels)
            matches = np.where(
                has_label,
                _find_feature_and_record_matches(
                    self._label_lookups, feature_keys ^ label_keys, record_keys ^ label_keys
                ),
                matches,
            )
        feature_match_ids, feature_counts, record_match_ids, record_counts = matches
        sequence_match_ids = np.full(len(feature_keys), -1)
        if has_target.sum() > 1 and record_counts[has_target].all():
            sequence_match_ids[has_target] = self._find_sequence(record_keys[has_target])
        return RowMatches(
            feature_match_ids,
            record_match_ids,
            sequence_match_ids,
            feature_counts,
            record_counts,
            has_target,
            has_label,
        )

    def _find_sequence(self, record_keys: np.ndarray) -> IntArray | int:
        """Return the ids of the first run of consecutive stored rows that has these `record_keys`, or -1."""
        order = np.argsort(self._rows.row_ids, kind="stable")
        start, misalignment = divmod(self._record_keys[order].tobytes().find(record_keys.tobytes()), 8)
        return -1 if misalignment else self._rows.row_ids[order[start : start + len(record_keys)]]

    @cached_property
    def _record_keys(self) -> np.ndarray:
        return self._feature_hashes ^ hash_values(self._rows.targets)

    @cached_property
    def _lookups(self) -> list[_HashLookup]:
        """The lookups by feature hash and by record hash."""
        return [_HashLookup(keys, self._rows.row_ids) for keys in (self._feature_hashes, self._record_keys)]

    @cached_property
    def _label_lookups(self) -> list[_HashLookup]:
        """The same as `_lookups`, with each row's label included in its hashes."""
        assert self._rows.row_labels is not None
        label_keys = _hash_texts(self._rows.row_labels.tolist())
        return [
            _HashLookup(keys ^ label_keys, self._rows.row_ids) for keys in (self._feature_hashes, self._record_keys)
        ]


def _find_feature_and_record_matches(
    lookups: list[_HashLookup], feature_keys: np.ndarray, record_keys: np.ndarray
) -> IntArray:
    """Return shape (4, n_queries): feature match ids, their counts, record match ids and their counts."""
    return np.vstack([lookups[0].find_rows(feature_keys), lookups[1].find_rows(record_keys)])


def _hash_texts(texts: Sequence[str]) -> np.ndarray:
    """Return a uint64 hash of each text. The hashes vary by process, so a `RowMatcher` is never serialized."""
    return np.fromiter(map(hash, texts), np.int64, len(texts)).view(np.uint64)
