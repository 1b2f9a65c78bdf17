"""The learners of a model comparison. Each has a list of hyperparameter candidates, such as one per k."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from nearkin._core.folds import FOLD_COUNT
from nearkin._core.model import Model
from nearkin._core.predictions import compute_prediction
from nearkin._core.scores import Scorer, compute_baseline_prediction
from nearkin._core.settings import KNNSettings, LearnedSettings
from nearkin._core.training_data import TrainingData
from nearkin._evaluation.columns import ColumnSet
from nearkin._evaluation.comparison.polynomial import DesignMatrixBuilder, PolynomialFit
from nearkin._evaluation.splits import EvaluationSet
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._methods.knn.tuning import (
    DEFAULT_PARAM_GRID,
    build_candidates,
    compute_fold_losses,
    expand_param_grid,
    get_candidate_values,
)
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import BoolArray, FloatArray, IntArray, State
from nearkin._store.constraints import Queries
from nearkin._store.row_store import RowStore
from nearkin._training.fit import fit_rows

# A polynomial is refitted once per row, group or time up to this many, and otherwise once per fold or block of time.
MAX_LEAVE_ONE_OUT_REFITS = 60
REFIT_FOLD_COUNT = 10


class Learner(ABC):
    """A model family on one column set, with its hyperparameter candidates.

    The features and evaluation sets passed to its methods must already be projected onto `columns`. Predictions have
    `n_outputs` columns: one per class, or 1 for regression.
    """

    model_type: ClassVar[str]
    name: str
    candidates: list[State]  # each candidate's hyperparameters

    def __init__(self, columns: ColumnSet, data: TrainingData) -> None:
        self.columns, self.data = columns, columns.project_training_data(data)
        self.candidates = [{}]

    @abstractmethod
    def predict(self, candidate_index: int, query_features: FloatArray) -> FloatArray:
        """Return one candidate's `(n_queries, n_outputs)` predictions for new rows, using all the training rows."""

    def predict_out_of_sample(self, candidate_indices: Sequence[int], evaluation_set: EvaluationSet) -> FloatArray:
        """Return out-of-sample predictions of shape `(len(candidate_indices), n_rows, n_outputs)`.

        A row that cannot be predicted is NaN. This default calls `predict`, so it is out of sample only for rows
        outside the training data.
        """
        return np.array(
            [self.predict(candidate_index, evaluation_set.rows.features) for candidate_index in candidate_indices]
        )

    def compute_fold_losses(
        self, evaluation_set: EvaluationSet, score: Scorer, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the weighted loss sums `(n_candidates, FOLD_COUNT)` and weight sums `(FOLD_COUNT,)` by outer fold.

        `weights` has one weight per row of `evaluation_set`. Rows that any candidate cannot predict are excluded.
        """
        values = self.predict_out_of_sample(range(len(self.candidates)), evaluation_set)
        is_predicted = ~np.isnan(values).any(axis=(0, 2))
        fold_weights = (np.eye(FOLD_COUNT)[evaluation_set.outer_folds] * weights[:, None])[is_predicted]
        losses = np.array(
            [
                score.compute_losses(candidate_values[is_predicted], evaluation_set.rows.targets[is_predicted])
                for candidate_values in values
            ]
        )
        return losses @ fold_weights, fold_weights.sum(axis=0)


class BaselineLearner(Learner):
    """The constant baseline, which predicts the weighted target mean or class frequencies of all training rows."""

    model_type = "baseline"

    def __init__(self, columns: ColumnSet, data: TrainingData) -> None:
        super().__init__(columns, data)
        self.name = "the commonest class" if data.class_count else "the mean"

    def predict(self, candidate_index: int, query_features: FloatArray) -> FloatArray:
        return np.tile(
            compute_baseline_prediction(self.data.rows.targets, self.data.rows.weights, self.data.class_count),
            (len(query_features), 1),
        )


class NeighborLearner(Learner):
    """A learner whose candidates are nearkin `Model` objects, and so have flags and explanations."""

    @abstractmethod
    def get_model(self, candidate_index: int) -> Model:
        """Return the candidate's model, fitted on all the training rows."""

    def predict(self, candidate_index: int, query_features: FloatArray) -> FloatArray:
        return self.get_model(candidate_index).predict_queries(Queries(query_features)).values


class KNNLearner(NeighborLearner):
    """Classic kNN, with one candidate for each point of the parameter grid that `settings` defines."""

    model_type = "classic"

    def __init__(self, columns: ColumnSet, data: TrainingData, settings: KNNSettings, name_suffix: str = "") -> None:
        super().__init__(columns, data)
        self.name, self._settings = f"kNN on {columns.label}{name_suffix}", settings
        self._parameter_grid = {
            name: get_candidate_values(name, getattr(settings, name), len(data.rows)) for name in DEFAULT_PARAM_GRID
        }
        varied_names = ["n_neighbors", *(name for name in DEFAULT_PARAM_GRID if len(self._parameter_grid[name]) > 1)]
        self.candidates = [
            {name: parameters[name] for name in varied_names} for parameters in expand_param_grid(self._parameter_grid)
        ]
        self._models: dict[int, Model] = {}

    def _build_predictor_groups(self, training: TrainingData) -> list[list[KNNPredictor]]:
        """Return every candidate's predictor, grouped by metric, with the scaling fitted on `training` alone."""
        return build_candidates(training.store.statistics, self._settings, self._parameter_grid)

    @cached_property
    def predictors(self) -> list[KNNPredictor]:
        """Each candidate's predictor, with the scaling fitted on all the training rows."""
        return [
            predictor for predictor_group in self._build_predictor_groups(self.data) for predictor in predictor_group
        ]

    @cached_property
    def _store(self) -> RowStore:
        return self._build_store(self.data)

    def _build_store(self, training: TrainingData) -> RowStore:
        """Return a variant of the row store of `training` that uses the configured search algorithm."""
        return training.store.create_variant(algorithm=self._settings.algorithm)

    def get_model(self, candidate_index: int) -> Model:
        if candidate_index not in self._models:
            self._models[candidate_index] = self.data.build_model(self.predictors[candidate_index], self._store)
        return self._models[candidate_index]

    def predict(self, candidate_index: int, query_features: FloatArray) -> FloatArray:
        return self.predict_with_tie_break(candidate_index, query_features)

    def predict_with_tie_break(
        self, candidate_index: int, query_features: FloatArray, tie_break: str | None = None
    ) -> FloatArray:
        """Predict as `predict` does. `tie_break`, if given, overrides the candidate's rule for tied votes."""
        predictor = self.predictors[candidate_index]
        if tie_break is not None:
            predictor = replace(predictor, tie_break=tie_break)
        return compute_prediction(
            self.get_model(candidate_index).index, predictor, self.data.class_count, Queries(query_features)
        ).values

    def predict_out_of_sample(self, candidate_indices: Sequence[int], evaluation_set: EvaluationSet) -> FloatArray:
        values = np.empty((len(candidate_indices), len(evaluation_set.rows), max(1, self.data.class_count)))
        for row_indices, training, queries in evaluation_set.iter_splits():
            predictors = [
                predictor for predictor_group in self._build_predictor_groups(training) for predictor in predictor_group
            ]
            store = self._build_store(training)
            for output_index, predictor in enumerate(
                predictors[candidate_index] for candidate_index in candidate_indices
            ):
                values[output_index, row_indices] = (
                    training.build_model(predictor, store).predict_queries(queries).values
                )
        return values

    def compute_fold_losses(
        self, evaluation_set: EvaluationSet, score: Scorer, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        fold_weights = np.eye(FOLD_COUNT)[evaluation_set.outer_folds] * weights[:, None]
        loss_sums, weight_sums = np.zeros((len(self.candidates), FOLD_COUNT)), np.zeros(FOLD_COUNT)
        for row_indices, training, queries in evaluation_set.iter_splits():
            store, targets = self._build_store(training), evaluation_set.rows.targets[row_indices]
            predictor_groups = self._build_predictor_groups(training)
            group_results = [
                compute_fold_losses(
                    store, predictor_group, queries, y_true=targets, score=score, fold_weights=fold_weights[row_indices]
                )
                for predictor_group in predictor_groups
            ]
            loss_sums += np.concatenate([losses for losses, _ in group_results])
            weight_sums += group_results[0][1]
        return loss_sums, weight_sums


class EnsembleLearner(NeighborLearner):
    """The learned model, as a single candidate that is fitted on construction.

    Its out-of-sample predictions for training rows are the fit's holdout predictions, and NaN for other training rows.
    """

    model_type = "learned"
    name = "the learned model"

    def __init__(self, columns: ColumnSet, data: TrainingData, settings: LearnedSettings) -> None:
        super().__init__(columns, data)
        self._model = fit_rows(self.data, settings)
        assert self._model.holdout is not None
        self._holdout = self._model.holdout

    @property
    def holdout_indices(self) -> IntArray:
        """The indices of the training rows that have out-of-fold predictions."""
        return np.searchsorted(self.data.rows.row_ids, self._holdout.rows.row_ids)

    def get_model(self, candidate_index: int) -> Model:
        return self._model

    def predict_out_of_sample(self, candidate_indices: Sequence[int], evaluation_set: EvaluationSet) -> FloatArray:
        if evaluation_set.training_indices is None:
            return super().predict_out_of_sample(candidate_indices, evaluation_set)
        values = np.full((len(self.data.rows), self._holdout.values.shape[1]), np.nan)
        values[self.holdout_indices] = self._holdout.values
        return values[None, evaluation_set.training_indices]


class PolynomialLearner(Learner):
    """Polynomial fits in one column, one per degree; or one linear or logistic fit if `degrees` is None."""

    model_type = "polynomial"

    def __init__(self, columns: ColumnSet, data: TrainingData, degrees: Sequence[int] | None) -> None:
        super().__init__(columns, data)
        if degrees is None:
            self.name = f"the {'logistic' if data.class_count else 'linear'} fit on {columns.label}"
        else:
            self.name = f"the {'logistic ' * bool(data.class_count)}polynomial in {columns.label}"
            self.candidates = [{"degree": degree} for degree in degrees]
        self.designs = [
            DesignMatrixBuilder(self.data.schema, self.data.rows.features, degree) for degree in degrees or [1]
        ]

    @cached_property
    def fits(self) -> list[PolynomialFit]:
        """Each candidate's fit on all the training rows."""
        return [PolynomialFit.from_rows(design, self.data.rows, self.data.class_count) for design in self.designs]

    def predict(self, candidate_index: int, query_features: FloatArray) -> FloatArray:
        return self.fits[candidate_index].predict(query_features)

    def predict_out_of_sample(self, candidate_indices: Sequence[int], evaluation_set: EvaluationSet) -> FloatArray:
        return np.array(
            [
                self._predict_candidate_out_of_sample(candidate_index, evaluation_set)
                for candidate_index in candidate_indices
            ]
        )

    def _predict_candidate_out_of_sample(self, candidate_index: int, evaluation_set: EvaluationSet) -> FloatArray:
        """Return one candidate's `(n_rows, n_outputs)` out-of-sample predictions; NaN with too few training rows.

        Use the closed-form leave-one-out formula where it applies, and otherwise refit for each fold or block of time.
        """
        rows, design, has_time = self.data.rows, self.designs[candidate_index], self.data.schema.time_index is not None
        is_leave_one_out = (
            evaluation_set.training_indices is not None
            and evaluation_set.folds is None
            and rows.groups is None
            and not has_time
        )
        if (
            is_leave_one_out
            and (exact_values := self.fits[candidate_index].predict_leave_one_out(evaluation_set.rows)) is not None
        ):
            return exact_values
        values = np.full((len(evaluation_set.rows), max(1, self.data.class_count)), np.nan)
        for row_indices, training_mask in (
            self._iter_time_splits(evaluation_set) if has_time else self._iter_fold_splits(evaluation_set)
        ):
            if training_mask.all():
                values[row_indices] = self.predict(candidate_index, evaluation_set.rows.features[row_indices])
            elif training_mask.sum() >= (len(design) if has_time else 1):
                fit = PolynomialFit.from_rows(design, rows.take(training_mask), self.data.class_count)
                values[row_indices] = fit.predict(evaluation_set.rows.features[row_indices])
        return values

    def _iter_fold_splits(self, evaluation_set: EvaluationSet) -> Iterator[tuple[IntArray, BoolArray]]:
        """Yield `(row_indices, training_mask)`: rows of `evaluation_set`, and the training rows to fit on for them.

        Leave-one-out with more than `MAX_LEAVE_ONE_OUT_REFITS` rows or groups becomes `REFIT_FOLD_COUNT`-fold.
        """
        rows = self.data.rows
        if evaluation_set.training_indices is None:
            yield np.arange(len(evaluation_set.rows)), np.ones(len(rows), np.bool_)
            return
        folds = evaluation_set.folds
        if folds is None:
            keys = np.argsort(rows.compute_canonical_order(self.data.schema)) if rows.groups is None else rows.groups
            folds = np.unique(keys, return_inverse=True)[1]
            folds = folds if folds.max() < MAX_LEAVE_ONE_OUT_REFITS else folds % REFIT_FOLD_COUNT
        for fold in np.unique(folds[evaluation_set.training_indices]):
            yield np.flatnonzero(folds[evaluation_set.training_indices] == fold), folds != fold

    def _iter_time_splits(self, evaluation_set: EvaluationSet) -> Iterator[tuple[IntArray, BoolArray]]:
        """Yield splits as `_iter_fold_splits` does, for blocks of time that train on strictly earlier rows only.

        When grouped training rows are evaluated, each block is divided by outer fold, and each part's groups are
        excluded from its training rows.
        """
        rows, time_index = self.data.rows, self.data.schema.time_index
        assert time_index is not None
        query_times, training_times = evaluation_set.rows.features[:, time_index], rows.features[:, time_index]
        block_starts = np.unique(query_times)
        if len(block_starts) > MAX_LEAVE_ONE_OUT_REFITS:
            # Early blocks are short, because the first has no training rows.
            block_starts = np.unique(
                np.quantile(query_times, np.linspace(0, 1, 2 * REFIT_FOLD_COUNT, endpoint=False) ** 2, method="lower")
            )
        blocks = np.searchsorted(block_starts, query_times, side="right") - 1
        for block, start in enumerate(block_starts):
            row_indices, training_mask = np.flatnonzero(blocks == block), training_times < start
            if (
                evaluation_set.training_indices is not None
                and rows.groups is not None
                and evaluation_set.rows.groups is not None
            ):
                for outer_fold in np.unique(evaluation_set.outer_folds[row_indices]):
                    fold_indices = row_indices[evaluation_set.outer_folds[row_indices] == outer_fold]
                    yield fold_indices, training_mask & ~np.isin(rows.groups, evaluation_set.rows.groups[fold_indices])
            else:
                yield row_indices, training_mask
