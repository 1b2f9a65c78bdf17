"""Query batches and the constraints on which stored rows may be their neighbors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nearkin._serialization import FloatArray, IntArray
from nearkin._store.conditions import Conditions
from nearkin._store.records import NO_GROUP, StoredRows

RowLabels = Sequence[str] | np.ndarray  # one string for each row


class SearchLimits(NamedTuple):
    """The constraints that a searcher enforces. Each is None, or has shape (n_queries,)."""

    before_times: FloatArray | None  # A neighbor's time is less than this.
    excluded_groups: IntArray | None  # A neighbor's group differs from this.

    def take(self, query_indices: IntArray) -> Self:
        return type(self)(
            before_times=None if self.before_times is None else self.before_times[query_indices],
            excluded_groups=None if self.excluded_groups is None else self.excluded_groups[query_indices],
        )


@dataclass(frozen=True)
class NeighborConstraints:
    """Constraints on the neighbors of a batch of queries. Each array is None, or has shape (n_queries,).

    They are plain data, so they can be sent with the queries to any shard.
    """

    excluded_groups: IntArray | None = None  # the group excluded from each query's neighbors
    own_row_ids: IntArray | None = None  # the row id excluded from each query's neighbors, or -1
    conditions: Conditions = ()  # the user's filter, shared by all the queries
    forecast_origins: FloatArray | None = None  # the latest time allowed for each query's neighbors, or NaN
    # Each query's label in the `id` column, or "". Only a comparables vote excludes the rows with that label.
    subject_labels: np.ndarray | None = None

    def take(self, selection: np.ndarray | slice) -> Self:
        """Return the constraints of the queries in `selection` (indices, a mask or a slice)."""
        return type(self)(
            excluded_groups=None if self.excluded_groups is None else self.excluded_groups[selection],
            own_row_ids=None if self.own_row_ids is None else self.own_row_ids[selection],
            conditions=self.conditions,
            forecast_origins=None if self.forecast_origins is None else self.forecast_origins[selection],
            subject_labels=None if self.subject_labels is None else self.subject_labels[selection],
        )

    @property
    def extra_neighbor_count(self) -> int:
        """The number of extra unique rows to search for (0 or 1), as removing a query's own row may drop one."""
        return int(self.own_row_ids is not None)

    def get_search_limits(self, features: FloatArray, time_column: int | None) -> SearchLimits:
        """Return the time and group limits that a searcher must enforce for the queries `features`.

        If `time_column` is not None, a neighbor must be strictly earlier than its query, and no later than the query's
        forecast origin.
        """
        # A missing query time becomes -inf, so that no row is earlier.
        before_times = None if time_column is None else np.fmax(features[:, time_column], -np.inf)
        if before_times is not None and self.forecast_origins is not None:
            before_times = np.fmin(before_times, np.nextafter(self.forecast_origins, np.inf))
        # NO_GROUP is mapped to an unused group, so that an ungrouped query excludes no rows.
        excluded_groups = (
            None if self.excluded_groups is None else self.excluded_groups - (self.excluded_groups == NO_GROUP)
        )
        return SearchLimits(before_times, excluded_groups)


class Queries(NamedTuple):
    """A batch of encoded query rows, shape (n_queries, n_columns), with the constraints on their neighbors."""

    features: FloatArray
    constraints: NeighborConstraints = NeighborConstraints()

    @classmethod
    def from_new_rows(cls, features: FloatArray, row_labels: RowLabels | None) -> Self:
        """Return queries for rows that are not stored. `row_labels` are their values in the `id` column, if given."""
        subject_labels = None if row_labels is None else np.array(row_labels, dtype=object)
        return cls(features, NeighborConstraints(subject_labels=subject_labels))

    @classmethod
    def from_stored_rows(cls, rows: StoredRows, features: FloatArray | None = None) -> Self:
        """Return leave-one-out queries for `rows`: each excludes its own row and its group from its neighbors.

        `features`, if given, replaces `rows.features`.
        """
        constraints = NeighborConstraints(rows.groups, rows.row_ids, subject_labels=rows.row_labels)
        return cls(rows.features if features is None else features, constraints)

    def with_conditions(self, conditions: Conditions) -> Self:
        """Return the same queries with their filter conditions replaced by `conditions`."""
        return type(self)(self.features, replace(self.constraints, conditions=conditions))

    def take(self, selection: np.ndarray | slice) -> Self:
        return type(self)(self.features[selection], self.constraints.take(selection))
