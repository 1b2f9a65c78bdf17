"""Diagnosis of queries that have no neighbor under a filter: which condition eliminated the last row."""

from typing import NamedTuple

import numpy as np

from nearkin._serialization import BoolArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.neighbor_index import NeighborBatch, RowIndex


class UnmetConditions(NamedTuple):
    """For each query, the condition that eliminated its last candidate row. Arrays have shape (n_queries,)."""

    condition_indices: IntArray  # the first condition that no row satisfies together with the preceding ones
    unique_indices: IntArray  # a unique row that satisfies the preceding conditions; -1 if no condition precedes


def find_unmet_conditions(index: RowIndex, queries: Queries, space_count: int) -> UnmetConditions:
    """Return the first unsatisfiable filter condition of each of `queries`, which all have no neighbor.

    The conditions are dropped one at a time, from the last, until the search finds a row. `space_count` is the number
    of metric spaces in `index`.
    """
    conditions, query_count = queries.constraints.conditions, len(queries.features)
    unmet = UnmetConditions(np.zeros(query_count, np.int64), np.full(query_count, -1))
    pending_indices = np.arange(query_count)

    def record_nearest(query_indices: IntArray, batch: NeighborBatch) -> BoolArray:
        unmet.unique_indices[pending_indices[query_indices]] = batch.neighbors[0].indices[:, 0]
        return np.ones(len(query_indices), np.bool_)

    for condition_count in range(len(conditions) - 1, 0, -1):
        index.search_until_enough(
            queries.take(pending_indices).with_conditions(conditions[:condition_count]),
            record_nearest,
            [1] * space_count,
        )
        is_found = unmet.unique_indices[pending_indices] >= 0
        unmet.condition_indices[pending_indices[is_found]], pending_indices = (
            condition_count,
            pending_indices[~is_found],
        )
    return unmet
