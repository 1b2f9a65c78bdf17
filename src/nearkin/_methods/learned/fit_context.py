"""The shared inputs of a learned or comparables fit: the learning set, its splits and their GAMs."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._core.settings import LearnedSettings, resolve_seed
from nearkin._core.target_outliers import compute_target_bounds
from nearkin._core.training_data import TrainingData
from nearkin._core.validation import MAX_HOLDOUT_ROWS
from nearkin._errors import NearkinError, check_choice
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.metric.fitting import HYPERPARAMETERS_BY_WEIGHTS, MetricTrainingData
from nearkin._methods.learned.metric.parameterization import AxisLayout
from nearkin._methods.learned.selection.calendar_parts import select_calendar_parts
from nearkin._methods.learned.selection.screening import ColumnScreening
from nearkin._methods.learned.split_gams import SplitGAMs, fit_split_gams
from nearkin._methods.learned.training_sample import MAX_UNSCREENED_COLUMNS, LearningSet
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import BoolArray, IntArray
from nearkin._store.forecast_origins import VALIDATED_ORIGIN_COUNT
from nearkin._store.records import UNBOUNDED, sample_evenly
from nearkin._store.row_store import RowStore

MAX_COLUMNS = 25_000
MIN_VALIDATION_ROWS = 1200  # Metrics are trained on more splits until these have this many validation rows.


@dataclass(frozen=True)
class FitContext:
    """The data, splits and GAMs that the later stages of a fit share. A `split_index` of None means all rows."""

    training: TrainingData  # in canonical order
    store: RowStore
    learning_set: LearningSet
    gams: SplitGAMs
    adjusts_targets: bool
    seed: int
    screening: ColumnScreening | None = None

    @classmethod
    def from_training(cls, training: TrainingData, settings: LearnedSettings) -> Self:
        """Validate `settings`, build the splits, screen a wide table, select calendar parts and fit the GAMs."""
        seed = _validate_settings_and_get_seed(settings, len(training.schema.source_columns))
        training = training.to_canonical_order()
        target_bounds = (
            UNBOUNDED if training.class_count or settings.keep_extremes else compute_target_bounds(training.rows)
        )
        learning_set = LearningSet.from_training(training, target_bounds, seed)
        screening = ColumnScreening.from_wide_table(training, learning_set)
        training = select_calendar_parts(training, learning_set, None if screening is None else screening.final_mask)
        store = training.store.create_variant(target_bounds=target_bounds)
        gams = fit_split_gams(training, learning_set, screening=screening)
        return cls(
            training=training,
            store=store,
            learning_set=learning_set,
            gams=gams,
            adjusts_targets=settings.adjusts_targets,
            seed=seed,
            screening=screening,
        )

    def drop_noise_columns(self) -> Self | None:
        """Return a context refitted without noise columns, or None if they are too few or it is already screened."""
        training, learning_set, gams = self.training, self.learning_set, self.gams
        if self.screening is not None:
            return None
        if (
            screening := ColumnScreening.from_noisy_table(
                training, learning_set, gams.basis, [gams.final, *gams.by_split]
            )
        ) is None:
            return None
        return replace(self, gams=fit_split_gams(training, learning_set, screening=screening), screening=screening)

    def add_categorical_terms(self, code_columns: list[int]) -> Self:
        """Return a context whose GAMs are refitted with an extra categorical term for each of `code_columns`."""
        screening = self.screening and self.screening.include_columns(code_columns)
        gams = fit_split_gams(self.training, self.learning_set, screening=screening, code_columns=code_columns)
        return replace(self, gams=gams, screening=screening)

    @cached_property
    def metric_data(self) -> MetricTrainingData:
        """The sampled rows, selection splits and GAMs on which metrics and trees are trained."""
        learning_set = self.learning_set
        rows = learning_set.rows.take(learning_set.sample_indices)
        selection_splits = slice(learning_set.selection_split_count)
        time_column = self.training.schema.time_index
        if self.screening is not None:  # Drop unused columns, because each `MetricTrainer` copies these rows.
            used_columns = np.flatnonzero(self.screening.union_mask)
            rows = replace(rows, features=rows.features.take(used_columns, axis=1))
            time_column = None if time_column is None else int(np.searchsorted(used_columns, time_column))
        return MetricTrainingData(
            rows=rows,
            class_count=self.training.class_count,
            time_column=time_column,
            layout=AxisLayout(self.gams.basis),
            splits=[split.take(learning_set.sample_indices) for split in learning_set.splits[selection_splits]],
            gams=self.gams.by_split[selection_splits],
            adjusts_targets=self.adjusts_targets,
            weight_unit=float(rows.weights.mean()),
            extrapolated_term=self.gams.extrapolated_term,
            term_masks={
                split: self.get_term_mask(split) for split in (None, *range(learning_set.selection_split_count))
            },
            n_jobs=self.training.n_jobs,
        )

    def get_gam(self, split_index: int | None) -> AdditiveModel:
        """Return the GAM fitted on the training rows of a split, or the final GAM if `split_index` is None."""
        return self.gams.final if split_index is None else self.gams.by_split[split_index]

    def get_term_mask(self, split_index: int | None) -> BoolArray:
        """Return the mask `(n_terms,)` of the terms whose columns pass the screening of a split."""
        columns = self.gams.basis.knots.term_encoder.columns
        return (
            np.ones(len(columns), np.bool_) if self.screening is None else self.screening.get_mask(split_index)[columns]
        )

    @cached_property
    def validation_splits(self) -> list[int]:
        """Indices of the splits on which candidate metrics and trees are validated, the last split first.

        With a time column, the earliest splits have too little training data.
        """
        metric_data = self.metric_data
        reversed_indices = np.arange(len(metric_data.splits))[::-1]
        # Rows after one forecast origin have correlated errors, so each origin counts as one observation.
        if metric_data.time_column is not None:
            return reversed_indices[:VALIDATED_ORIGIN_COUNT].tolist()
        cumulative_row_counts = np.cumsum(
            [metric_data.splits[split_index].validation_mask.sum() for split_index in reversed_indices]
        )
        return reversed_indices[: np.searchsorted(cumulative_row_counts, MIN_VALIDATION_ROWS) + 1].tolist()

    def get_validation_indices(self) -> dict[int, IntArray]:
        """Map each of `validation_splits` to the training row indices of a sample of its validation rows."""
        indices_by_split = {
            split_index: sample_evenly(
                np.flatnonzero(self.metric_data.splits[split_index].validation_mask), MAX_HOLDOUT_ROWS
            )
            for split_index in self.validation_splits
        }
        return {
            split_index: self.learning_set.training_indices[self.learning_set.sample_indices[indices]]
            for split_index, indices in indices_by_split.items()
        }

    def get_row_folds(self) -> tuple[IntArray, IntArray]:
        """Return the sorted training row ids and the fold of each; see `LearningSet.get_row_folds`."""
        return self.learning_set.get_row_folds(self.training.rows.row_ids, uses_all_rows=self.gams.uses_all_rows)


def _validate_settings_and_get_seed(settings: LearnedSettings, column_count: int) -> int:
    """Raise `NearkinError` for invalid `settings` or too many columns; return `random_state`, or a random seed."""
    check_choice("weights", settings.weights, HYPERPARAMETERS_BY_WEIGHTS)
    if not isinstance(settings.keep_extremes, bool | np.bool_):
        raise NearkinError(f"keep_extremes must be True or False, not {settings.keep_extremes!r}.")
    if not isinstance(settings.adjust, bool | np.bool_) and not settings.has_adjust_columns:
        raise NearkinError(f"adjust must be True or False, or a list of columns, not {settings.adjust!r}.")
    seed = resolve_seed(settings.random_state)
    if settings.uses_comparables and column_count > MAX_UNSCREENED_COLUMNS:
        raise NearkinError(
            f"Comparables take at most {MAX_UNSCREENED_COLUMNS:,} columns, and there are {column_count:,}. "
            "Choose fewer."
        )
    if column_count > MAX_COLUMNS:
        raise NearkinError(
            f"The learned model takes at most {MAX_COLUMNS:,} columns, and there are {column_count:,}. "
            "Choose fewer, or use the classic model, which takes any number."
        )
    return int(seed)
