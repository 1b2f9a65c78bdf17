"""Assignment of rows to cross-validation folds.

A unit is a set of rows that is held out together: a group, or a single row. Every assignment here orders the units,
ranks each row by its unit's index in that order, and assigns the ranks to folds round-robin. Only the order differs.
"""

import numpy as np

from nearkin._serialization import FloatArray, IntArray
from nearkin._store.records import NO_GROUP, StoredRows

FOLD_COUNT = 5


def assign_folds(ranks: IntArray, fold_count: int = FOLD_COUNT) -> IntArray:
    """Return each row's fold index, round-robin over the `ranks` from a `rank_units_*` function."""
    return ranks % fold_count


def rank_units_in_order(rows: StoredRows, row_order: IntArray) -> IntArray:
    """Return each row's deterministic rank: its index in `row_order`, or its group's index if it has a group."""
    ranks = np.argsort(row_order)
    return ranks if rows.groups is None else np.where(rows.groups == NO_GROUP, ranks, rows.compute_group_indices())


def rank_units_at_random(units: IntArray, rng: np.random.Generator) -> IntArray:
    """Return each row's rank in a random permutation of the units. `units` has each row's unit index, from 0."""
    return np.argsort(rng.permutation(units.max() + 1))[units]


def rank_units_stratified(units: IntArray, rng: np.random.Generator, labels: FloatArray | None) -> IntArray:
    """Return each row's unit rank, with the units shuffled and then sorted by class, for stratified folds.

    `units` has each row's unit index, and `labels` its class, or is None for no stratification. A unit's class is that
    of its first row. The shuffle depends on the order of the first rows, not on the group keys.
    """
    units, first_rows = _renumber_by_first_row(units)
    order = rng.permutation(len(first_rows))
    if labels is not None:
        order = order[np.argsort(labels[first_rows[order]], kind="stable")]
    return np.argsort(order)[units]


def rank_units_by_first_row(units: IntArray, rng: np.random.Generator) -> IntArray:
    """Return each row's random unit rank, which depends on the order of the units' first rows, not on their keys."""
    units, first_rows = _renumber_by_first_row(units)
    return rng.permutation(len(first_rows))[units]


def _renumber_by_first_row(units: IntArray) -> tuple[IntArray, IntArray]:
    """Return each row's unit, numbered in order of first appearance, and the index of each unit's first row."""
    _, first_rows, inverse = np.unique(units, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    return np.argsort(order)[inverse], first_rows[order]
