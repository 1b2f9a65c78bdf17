"""Cross-validation splits that respect groups and time order."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nearkin._core.folds import FOLD_COUNT, assign_folds, rank_units_by_first_row, rank_units_stratified
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.forecast_origins import find_forecast_origins
from nearkin._store.records import StoredRows


class Split(NamedTuple):
    """One cross-validation split, as disjoint row masks. A row may be in neither."""

    train_mask: BoolArray
    validation_mask: BoolArray

    def take(self, row_indices: IntArray) -> "Split":
        return Split(self.train_mask[row_indices], self.validation_mask[row_indices])


def make_splits(
    rows: StoredRows, class_count: int, time_column: int | None, rng: np.random.Generator, *, stratify: bool
) -> list[Split]:
    """Return K-fold splits of `rows`, or forward-chaining splits if there is a `time_column`.

    No row is validated twice. Validation rows share no group with their training rows and, with a time column, are
    later than all of them. With `stratify`, K-fold groups are stratified by the class of their first row. Splits with
    an empty side are dropped.
    """
    if time_column is not None:
        groups = None if rows.groups is None else rank_units_by_first_row(rows.compute_group_indices(), rng)
        splits = _make_time_series_splits(rows.features[:, time_column], groups)
    else:
        if stratify:
            ranks = rank_units_stratified(rows.compute_group_indices(), rng, rows.targets if class_count else None)
        else:
            ranks = rank_units_by_first_row(rows.compute_group_indices(), rng)
        folds = assign_folds(ranks)
        splits = [Split(folds != fold, folds == fold) for fold in range(FOLD_COUNT)]
    return [split for split in splits if split.train_mask.any() and split.validation_mask.any()]


def get_fold_indices(splits: list[Split], row_count: int) -> IntArray:
    """Return each row's fold: the split that validates it, else the last that does not train on it, else -1."""
    folds = np.full(row_count, -1)
    for fold, split in enumerate(splits):
        folds[~split.train_mask] = fold
    for fold, split in enumerate(splits):
        folds[split.validation_mask] = fold
    return folds


def _make_time_series_splits(times: FloatArray, groups: IntArray | None) -> list[Split]:
    """Return expanding-window splits: train up to each forecast origin, and validate up to the next.

    The `groups` of a split's validation rows are removed from its training rows.
    """
    splits = []
    for split_index, (origin, end) in enumerate(pairwise([*find_forecast_origins(times), np.inf])):
        train_mask, validation_mask = times <= origin, (origin < times) & (times <= end)
        if groups is not None:
            # Panel data: most groups span the origin, so validate on half of them and leave the rest for training.
            if np.isin(groups[train_mask], groups[validation_mask]).sum() > train_mask.sum() / 2:
                validation_mask &= groups % 2 == split_index % 2
            train_mask &= ~np.isin(groups, groups[validation_mask])
        splits.append(Split(train_mask, validation_mask))
    return splits
