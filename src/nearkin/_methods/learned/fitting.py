"""Fitting of the learned model: GAMs, metrics, boosted trees and their stacking weights."""

from dataclasses import replace
from functools import partial

import numpy as np

from nearkin._core.cross_fitting import CrossFit
from nearkin._core.model import Model
from nearkin._core.predictions import Holdout
from nearkin._core.scores import compute_baseline_prediction
from nearkin._core.settings import LearnedSettings
from nearkin._core.training_data import TrainingData
from nearkin._core.validation import PrecomputedValidation
from nearkin._methods.learned.blending import BASELINE_INDEX, GAM_INDEX, MemberPredictions
from nearkin._methods.learned.boosting.trees import ObliviousTreeEnsemble
from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.metric.fitting import (
    HYPERPARAMETERS_BY_WEIGHTS,
    KERNEL_HYPERPARAMETERS,
    choose_search_algorithm,
)
from nearkin._methods.learned.metric.learned_metric import LearnedMetric
from nearkin._methods.learned.numeric_codes import find_code_columns
from nearkin._methods.learned.parallel_fitting import run_concurrently
from nearkin._methods.learned.predictor import LearnedPredictor, StackingWeights
from nearkin._methods.learned.query_handling import fit_query_handling
from nearkin._methods.learned.split_metrics import SplitMetrics, compute_squared_error
from nearkin._methods.learned.split_trees import SplitBoostedTrees
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._runtime.parallel import map_in_pool
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._store.row_store import RowStore

# Candidate values of a metric's `n_neighbors`, ascending. Validation searches once, for the largest.
N_NEIGHBORS_GRID = (32, 48, KERNEL_HYPERPARAMETERS.n_neighbors)
# Fewer neighbours are much faster, so the fewest within this ratio of the best squared error are used.
N_NEIGHBORS_LOSS_TOLERANCE = 1.002


def fit_learned(training: TrainingData, settings: LearnedSettings) -> Model:
    """Fit the learned model."""
    with limit_blas_threads():
        return fit_learned_from_context(
            FitContext.from_training(training, settings), settings.weights, adds_code_columns=True
        )


def fit_learned_from_context(context: FitContext, weights: str, *, adds_code_columns: bool) -> Model:
    """Fit the learned model, choosing by validation loss whether to drop noise columns and add code columns."""
    # The full set of columns is always tried, because columns that matter only in interactions test as noise.
    candidates = run_concurrently(
        lambda: (screened := context.drop_noise_columns()) and CandidateEnsemble(screened, weights),
        lambda: CandidateEnsemble(context, weights),
    )
    best = min(filter(None, candidates), key=CandidateEnsemble.compute_validation_loss)
    # Search the unscreened context, since a code column may have been dropped as noise.
    if adds_code_columns and (
        code_columns := find_code_columns(context, best.validation_rows, best.out_of_fold_predictions)
    ):
        best = min(
            best,
            CandidateEnsemble(best.context.add_categorical_terms(code_columns), weights),
            key=CandidateEnsemble.compute_validation_loss,
        )
    return best.fit_final_model()


class CandidateEnsemble:
    """An ensemble trained on the validation splits of one `FitContext`, with its out-of-fold predictions."""

    def __init__(self, context: FitContext, weights: str) -> None:
        """Train metrics and trees on the validation splits, select `n_neighbors`, and prune the members.

        `weights` is the estimator's setting, a key of `HYPERPARAMETERS_BY_WEIGHTS`.
        """
        self.context = context
        context.metric_data  # noqa: B018  # Cached here, or both threads would compute it.
        self._trees: SplitBoostedTrees
        self._metrics: SplitMetrics
        self._trees, self._metrics = run_concurrently(
            lambda: SplitBoostedTrees(context),
            lambda: SplitMetrics(context, HYPERPARAMETERS_BY_WEIGHTS[weights]),
        )
        self._store = context.store.with_training_groups().create_variant(
            algorithm=choose_search_algorithm(context.training.input_row_count)
        )
        split_predictors = [
            (
                self._build_predictor(
                    split_index,
                    self._metrics.get_validation_metrics(split_index),
                    self._trees.get_validation_trees(split_index),
                ),
                validation_rows,
            )
            for split_index, validation_rows in context.get_validation_indices().items()
        ]
        # Without validation rows, a single metric is used.
        template = (
            split_predictors[0][0]
            if split_predictors
            else self._build_predictor(split_index=None, metrics=self._metrics.fit_final_metrics([0]), trees=())
        )
        predictions_by_size, validation_rows, folds = _predict_validation_rows(self._store, split_predictors, template)
        losses = np.array([predictions.compute_stacking_loss(template) for predictions in predictions_by_size])
        size_index = int(np.argmax(losses <= N_NEIGHBORS_LOSS_TOLERANCE * losses.min()))
        self._n_neighbors = N_NEIGHBORS_GRID[size_index]
        member_predictions, self._metric_indices, self._uses_trees = predictions_by_size[size_index].prune_members(
            template
        )
        metrics = [template.metrics[index] for index in self._metric_indices]
        template = self._build_predictor(
            split_index=None, metrics=metrics, trees=template.trees if self._uses_trees else ()
        )
        out_of_fold = np.empty_like(member_predictions.y_pred[:, 0])
        for fold in np.unique(folds):  # Each fold uses stacking weights fitted on the other folds.
            out_of_fold[folds == fold] = member_predictions.take(folds == fold).predict(
                member_predictions.take(folds != fold).fit_ensemble(template)
            )
        self._member_predictions = member_predictions
        self.validation_rows = validation_rows
        self.out_of_fold_predictions = out_of_fold

    def compute_validation_loss(self) -> float:
        """Return the weighted sum of the squared errors of the out-of-fold predictions."""
        return compute_squared_error(
            self.validation_rows, self.out_of_fold_predictions, self.context.training.class_count
        )

    def fit_final_model(self) -> Model:
        """Train the retained members on all rows, and return the model with its holdout and per-fold predictors."""
        context, training = self.context, self.context.training
        split_indices = [None, *range(len(context.learning_set.splits))]
        split_trees, metrics, _ = run_concurrently(
            lambda: self._trees.fit_splits(split_indices) if self._uses_trees else [()] * len(split_indices),
            lambda: self._apply_n_neighbors(self._metrics.fit_final_metrics(self._metric_indices)),
            context.store.with_duplicates_grouped,  # Cached for `fit_query_handling`, which would wait for it.
        )
        trees = dict(zip(split_indices, split_trees, strict=True))
        predictor = self._member_predictions.fit_ensemble(
            self._build_predictor(split_index=None, metrics=metrics, trees=trees[None])
        )
        predictor = replace(
            predictor, importances=_compute_feature_importances(predictor, training, self._member_predictions)
        )
        # Each metric has its own distance scale, so the diagnostics must come from the final predictor.
        in_sample = training.build_model(predictor, self._store).predict_queries(
            self._store.get_validation_queries(self.validation_rows)
        )
        holdout = Holdout(self.validation_rows, self.out_of_fold_predictions, in_sample.diagnostics)
        model = training.build_model(predictor, context.store, PrecomputedValidation(holdout))

        def build_fold_predictor(split_index: int, metrics: list[LearnedMetric]) -> LearnedPredictor:
            split_predictor = self._build_predictor(split_index, self._apply_n_neighbors(metrics), trees[split_index])
            return replace(
                predictor,
                gam=split_predictor.gam,
                baseline_prediction=split_predictor.baseline_prediction,
                metrics=split_predictor.metrics,
                trees=split_predictor.trees,
            )

        fold_predictors = self._metrics.build_fold_predictors(
            self._metric_indices, build_fold_predictor, holdout, in_sample.values
        )
        return fit_query_handling(replace(model, cross_fit=CrossFit(fold_predictors, *context.get_row_folds())))

    def _apply_n_neighbors(self, metrics: list[LearnedMetric]) -> list[LearnedMetric]:
        """Return copies of `metrics` that use the selected number of neighbours."""
        return [replace(metric, n_neighbors=self._n_neighbors) for metric in metrics]

    def _build_predictor(
        self, split_index: int | None, metrics: list[LearnedMetric], trees: tuple[ObliviousTreeEnsemble, ...]
    ) -> LearnedPredictor:
        """Return an uncalibrated predictor that weights `metrics` equally, with the split's GAM and baseline."""
        context, learning_set, metric_data = self.context, self.context.learning_set, self.context.metric_data
        train_rows = slice(None) if split_index is None else learning_set.splits[split_index].train_mask
        baseline_prediction = compute_baseline_prediction(
            learning_set.rows.targets[train_rows], learning_set.rows.weights[train_rows], metric_data.class_count
        )
        stacking_weights = StackingWeights(
            np.ones(len(metrics)) / len(metrics), np.zeros(len(trees)), gam=0, baseline=0
        )
        return LearnedPredictor(
            knots=context.gams.basis.knots,
            gam=context.get_gam(split_index),
            metrics=tuple(metrics),
            trees=trees,
            adjusts_targets=metric_data.adjusts_targets,
            weight_unit=metric_data.weight_unit * learning_set.weight_unit,
            baseline_prediction=baseline_prediction,
            stacking_weights=stacking_weights,
            inverse_temperature=1.0,
            class_multipliers=np.ones(len(baseline_prediction)),
            importances=np.empty(0),
        )


def _predict_validation_rows(
    store: RowStore, split_predictors: list[tuple[LearnedPredictor, IntArray]], template: LearnedPredictor
) -> tuple[list[MemberPredictions], StoredRows, IntArray]:
    """Predict each split's validation rows with every ensemble member, for each value of `N_NEIGHBORS_GRID`.

    `split_predictors` pairs each split's predictor with its validation row indices; `template` only supplies shapes.
    Returns the predictions per grid value, the rows that have a neighbour, and those rows' folds. Each split is a fold;
    a single split is divided into two.
    """
    row_indices = np.concatenate(
        [np.empty(0, np.int64), *(validation_indices for _, validation_indices in split_predictors)]
    )
    row_splits = np.repeat(
        np.arange(len(split_predictors)), [len(validation_indices) for _, validation_indices in split_predictors]
    )
    predictions = np.empty(
        (
            len(N_NEIGHBORS_GRID),
            len(row_indices),
            len(template.stacking_weights.to_array()),
            len(template.baseline_prediction),
        )
    )

    def collect_batch(
        predictor: LearnedPredictor, output_indices: IntArray, query_indices: IntArray, batch: NeighborBatch
    ) -> BoolArray:
        for size_predictions, n_neighbors in zip(predictions, N_NEIGHBORS_GRID, strict=True):
            nearest = [neighbors.take_nearest(n_neighbors) for neighbors in batch.neighbors]
            size_predictions[output_indices[query_indices]] = np.stack(
                predictor.predict_members(batch._replace(neighbors=nearest))[0], axis=1
            )
        return np.ones(len(query_indices), np.bool_)

    def predict_split(split_index: int) -> None:
        predictor, validation_indices = split_predictors[split_index]
        queries = store.get_validation_queries(store.rows.take(validation_indices))
        output_indices = np.flatnonzero(row_splits == split_index)
        store.get_index(predictor).search_until_enough(
            queries, partial(collect_batch, predictor, output_indices), predictor.neighbor_counts
        )

    map_in_pool(predict_split, range(len(split_predictors)))
    has_prediction = ~np.isnan(predictions[0, :, 0, 0])
    rows = store.rows.take(row_indices[has_prediction])
    folds = row_splits if len(split_predictors) > 1 else np.arange(len(row_indices)) % 2
    return (
        [
            MemberPredictions(size_predictions[has_prediction], rows.targets, rows.weights)
            for size_predictions in predictions
        ],
        rows,
        folds[has_prediction],
    )


def _compute_feature_importances(
    predictor: LearnedPredictor, training: TrainingData, member_predictions: MemberPredictions
) -> FloatArray:
    """Return importances `(n_columns,)` that sum to 1.

    The fraction of the baseline's error that the GAM explains is divided among columns by the variance of their
    effects. The further fraction that the stack explains is divided by the variance of their metric coordinates.
    """
    features = training.rows.features[sample_evenly(np.arange(len(training.rows)), 500)]
    knot_positions = predictor.knots.locate_rows(features)

    def compute_variance_fractions(table: np.ndarray) -> FloatArray:
        table = table / (np.abs(table).max() or 1)
        columns, column_values = predictor.knots.sum_by_used_column(knot_positions.evaluate_terms(table))
        variances = np.bincount(columns, column_values.var(axis=0).sum(axis=1), features.shape[1])
        return variances / (variances.sum() or 1)

    gam_fraction = metric_fraction = 0.0
    if len(member_predictions.y_true):
        error_moments = member_predictions.compute_error_moments(training.class_count)
        stacking_weights = predictor.stacking_weights.to_array()
        gam_fraction = max(0.0, error_moments[BASELINE_INDEX, BASELINE_INDEX] - error_moments[GAM_INDEX, GAM_INDEX]) / (
            error_moments[BASELINE_INDEX, BASELINE_INDEX] or 1
        )
        metric_fraction = max(
            0.0,
            1
            - gam_fraction
            - float(stacking_weights @ error_moments @ stacking_weights)
            / (error_moments[BASELINE_INDEX, BASELINE_INDEX] or 1),
        )
    metric_fractions = map_in_pool(
        compute_variance_fractions, [metric.coordinate_table for metric in predictor.metrics]
    )
    metric_importances = sum(
        weight * fractions for weight, fractions in zip(predictor.metric_weights, metric_fractions, strict=True)
    )
    importances = (
        gam_fraction * compute_variance_fractions(predictor.gam.effects)
        + (metric_fraction + 1e-6) * metric_importances
        + 1e-30
    )
    return importances / importances.sum()
