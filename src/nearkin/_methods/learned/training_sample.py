"""Selection of the rows that the learned method is trained on, and of their splits."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._core.training_data import TrainingData
from nearkin._methods.learned.splits import Split, get_fold_indices, make_splits
from nearkin._serialization import IntArray
from nearkin._store.duplicate_records import merge_duplicates_within_groups
from nearkin._store.feature_sets import FeatureSets
from nearkin._store.records import UNBOUNDED, StoredRows, TargetBounds, is_within_bounds, sample_evenly
from nearkin._store.repeats import RepeatSets, has_consistent_repeats

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 50_000, 8_000_000  # limits on the sample; every row can be a neighbour
MAX_UNSCREENED_COLUMNS = 2000  # Wider tables are screened first; see `ColumnScreening`.


@dataclass(frozen=True)
class LearningSet:
    """The training rows without target outliers and with duplicates merged, with their sample and splits."""

    rows: StoredRows
    training_indices: IntArray  # (len(rows),): each row's index among the training rows
    inverse_indices: IntArray  # for each training row, its index in `rows`, or -1 for an outlier
    weight_unit: float  # the divisor that was applied to the sample weights
    sample_indices: IntArray  # indices into `rows` of the sample that trains the GAMs, metrics and trees
    splits: list[Split]
    # The first this many splits are used for model selection. A later one only provides out-of-fold predictions.
    selection_split_count: int

    @classmethod
    def from_training(cls, training: TrainingData, target_bounds: TargetBounds, seed: int) -> Self:
        """Drop rows outside `target_bounds`, merge duplicates, normalise weights, and draw the sample and splits."""
        store = training.store.with_training_groups()
        has_repeats = training.rows.groups is None and store.is_repeated.any()
        inlier_indices = np.flatnonzero(is_within_bounds(target_bounds, training.rows.targets))
        rows = store.rows.take(inlier_indices) if target_bounds != UNBOUNDED else store.rows
        inlier_inverse = np.arange(len(rows))
        feature_sets = training.store.feature_sets if rows is store.rows else FeatureSets(rows)
        if training.rows.groups is not None or (has_repeats and has_consistent_repeats(feature_sets)):
            # Unmerged duplicates would count as independent evidence.
            rows, inlier_inverse = merge_duplicates_within_groups(rows)
        if len(rows) < len(training.rows):  # Re-sort, so that the folds do not depend on the removed rows.
            order = rows.compute_canonical_order(training.schema)
            rows, inlier_inverse = rows.take(order), np.argsort(order)[inlier_inverse]
        training_indices = inlier_indices[np.unique(inlier_inverse, return_index=True)[1]]
        inverse_indices = np.full(len(training.rows), -1)
        inverse_indices[inlier_indices] = inlier_inverse
        # Round to float32, so that rescaling all the weights gives bit-identical results.
        weight_unit = float(rows.weights.max())
        weights = np.maximum(rows.weights / weight_unit, 1e-30).astype(np.float32).astype(np.float64)
        rows = replace(rows, weights=weights)
        max_sample_size = min(
            MAX_SAMPLE_ROWS,
            MAX_SAMPLE_VALUES // max(min(len(training.schema.columns), MAX_UNSCREENED_COLUMNS), training.class_count),
        )
        sample_indices = sample_evenly(np.arange(len(rows)), max_sample_size)
        # Repeats share a fold, so no GAM or tree trains on a validation row's repeats. They can still be neighbours.
        fold_rows = RepeatSets.find_small_sets(rows).assign_groups(rows) if has_repeats else rows
        rng, stratify = np.random.default_rng(seed), training.rows.groups is None
        splits = make_splits(fold_rows, training.class_count, training.schema.time_index, rng, stratify=stratify)
        splits = [
            split
            for split in splits
            if split.train_mask[sample_indices].any() and split.validation_mask[sample_indices].any()
        ]
        is_never_validated = get_fold_indices(splits, len(rows)) < 0  # with a time column, the earliest rows
        extra_splits = [Split(~is_never_validated, is_never_validated)] if splits and is_never_validated.any() else []
        return cls(
            rows=rows,
            training_indices=training_indices,
            inverse_indices=inverse_indices,
            weight_unit=weight_unit,
            sample_indices=sample_indices,
            splits=splits + extra_splits,
            selection_split_count=len(splits),
        )

    def get_row_folds(self, row_ids: IntArray, uses_all_rows: bool) -> tuple[IntArray, IntArray]:
        """Return the training `row_ids` in ascending order, and the fold of each.

        The fold is -1 for rows that were not learned from: outliers and, unless `uses_all_rows`, rows outside the
        sample.
        """
        folds = np.full(len(self.rows) + 1, -1)  # The extra entry serves the inverse index -1.
        used_indices = np.arange(len(self.rows)) if uses_all_rows else self.sample_indices
        folds[used_indices] = get_fold_indices(self.splits, len(self.rows))[used_indices]
        order = np.argsort(row_ids)
        return row_ids[order], folds[self.inverse_indices[order]]
