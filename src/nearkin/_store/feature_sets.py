"""The partition of a table into sets of rows with equal features."""

from dataclasses import dataclass

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._search.duplicates import find_duplicates
from nearkin._serialization import IntArray
from nearkin._store.records import StoredRows


@dataclass(frozen=True, eq=False)
class FeatureSets:
    """The sets of `rows` with equal features, in order of their first rows. Each property is computed on first use.

    A record is a row's features together with its target, so a set has one record for each of its distinct targets.
    """

    rows: StoredRows
    n_jobs: int | None = None

    @cached_property
    def _partition(self) -> tuple[IntArray, IntArray]:
        return find_duplicates(self.rows.features, self.n_jobs)

    @property
    def set_indices(self) -> IntArray:
        """The set index of each row, shape (n_rows,)."""
        return self._partition[0]

    @property
    def first_row_indices(self) -> IntArray:
        """The index of the first row of each set, shape (n_sets,)."""
        return self._partition[1]

    @property
    def sizes(self) -> IntArray:
        """The number of rows in each set, shape (n_sets,)."""
        return np.bincount(self.set_indices)

    @cached_property
    def record_row_indices(self) -> IntArray:
        """The index of the first row of each distinct record, shape (n_records,)."""
        return find_duplicates(np.column_stack([self.set_indices, self.rows.targets]), self.n_jobs)[1]

    @property
    def record_counts(self) -> IntArray:
        """The number of distinct records in each set, shape (n_sets,)."""
        return np.bincount(self.set_indices[self.record_row_indices])

    @cached_property
    def target_impurity(self) -> float:
        """The Gini impurity of the targets: the probability that two random rows have different targets."""
        fractions = np.unique(self.rows.targets, return_counts=True)[1] / len(self.rows)
        return float(1 - fractions @ fractions)
