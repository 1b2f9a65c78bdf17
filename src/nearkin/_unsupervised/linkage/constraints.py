"""The user's filter, applied to the stored rows and the scored pairs of record linkage."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._search.cpu.range_search import RELATIVE_TOLERANCE
from nearkin._search.metrics.distance import Distance
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.conditions import Conditions, RowIdCondition, SameValueCondition, ValueCondition, WindowCondition
from nearkin._store.filtering.filter import Filter, resolve_conditions
from nearkin._table.table import Table
from nearkin._unsupervised.linkage.model import ScoredPairs
from nearkin._unsupervised.linkage.records import UniqueRecords
from nearkin._unsupervised.stored_table import StoredTable


@dataclass(frozen=True)
class LinkageConstraints:
    """The conditions of a filter, with the encoded rows that they are evaluated on."""

    conditions: Conditions
    features: FloatArray  # (n_stored + n_queries, n_columns), stored rows first
    distance: Distance | None  # Over `features`; None if unconstrained.

    @classmethod
    def make_unconstrained(cls, row_count: int) -> Self:
        """Return constraints that allow all of `row_count` rows and all their pairs."""
        return cls(conditions=(), features=np.empty((row_count, 0)), distance=None)

    @classmethod
    def from_filter(cls, among: Filter | None, stored: StoredTable, queries: Table | None = None) -> Self:
        """Resolve `among` against `stored`, and encode any `queries` with the stored schema."""
        features = stored.store.rows.features
        if queries is not None:
            features = np.vstack([features, stored.schema.encode(queries, read_metadata=False).features])
        return cls(resolve_conditions(among, stored.store), features, stored.metric.distance)

    def select_rows(self, stored_count: int) -> IntArray:
        """Return the indices of the stored rows that pass the row conditions, followed by those of all queries."""
        is_allowed = np.ones(len(self.features), np.bool_)
        for condition in self.conditions:
            if isinstance(condition, RowIdCondition):
                is_allowed[:stored_count] &= condition.compute_allowed_mask(np.arange(stored_count))
            elif isinstance(condition, ValueCondition):
                is_allowed[:stored_count] &= condition.compute_allowed_mask(self.features[:stored_count])
        return np.flatnonzero(is_allowed)

    def get_paired_features(self) -> FloatArray:
        """Return the columns of `features` that the pairwise (same-value and window) conditions read."""
        column_indices = [
            condition.column_index
            for condition in self.conditions
            if isinstance(condition, SameValueCondition | WindowCondition)
        ]
        return self.features[:, column_indices]

    def filter_pairs(self, pairs: ScoredPairs, records: UniqueRecords) -> ScoredPairs:
        """Return the `pairs` of `records` that satisfy every same-value and window condition."""
        first, second = records.first_rows[pairs.first], records.first_rows[pairs.second]
        is_allowed = np.ones(len(first), np.bool_)
        for condition in self.conditions:
            if isinstance(condition, SameValueCondition):
                is_allowed &= (
                    self.features[first, condition.column_index] == self.features[second, condition.column_index]
                )
            elif isinstance(condition, WindowCondition):
                assert self.distance is not None
                unscaled = replace(self.distance, factors=np.ones_like(self.distance.factors))
                left, right = self.features[first], self.features[second]
                differences = unscaled.compute_differences(left, right)[:, condition.column_index]
                magnitudes = np.maximum(np.abs(left), np.abs(right))[:, condition.column_index]  # NaN fails the test.
                is_allowed &= differences <= condition.limit + RELATIVE_TOLERANCE * magnitudes
        return ScoredPairs._make(array[is_allowed] for array in pairs)
