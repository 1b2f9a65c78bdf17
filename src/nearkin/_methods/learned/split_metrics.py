"""Training of the learned metrics for the final model and for each split's out-of-fold predictions.

To save time, only the validation splits train their own metrics at first. The other splits share the metrics trained on
all rows, combined with their own GAMs. That leaks targets if the metrics overfit individual rows, so it is tested.
"""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np

from nearkin._core.predictions import Holdout
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.scores import get_scorers
from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.metric.fitting import MetricHyperparameters, MetricTrainer, choose_search_algorithm
from nearkin._methods.learned.metric.learned_metric import LearnedMetric
from nearkin._methods.learned.parallel_fitting import run_concurrently, run_jobs
from nearkin._serialization import FloatArray
from nearkin._store.records import StoredRows

# Training steps, as a fraction of the final metrics': for validation splits, and for the remaining folds.
VALIDATION_STEP_FRACTION, FOLD_STEP_FRACTION = 0.75, 0.5
OVERFIT_LOSS_RATIO = 0.88  # Metrics overfit if their in-sample loss is below this fraction of the out-of-fold loss.


class SplitMetrics:
    """The trained metrics of each split. A metric index refers to `hyperparameters`; split None means all rows."""

    def __init__(self, context: FitContext, hyperparameters: list[MetricHyperparameters]) -> None:
        """Train one metric per entry of `hyperparameters` on each of `context.validation_splits`."""
        self._context, self._hyperparameters = context, hyperparameters
        self._trainers: dict[tuple[int | None, int], MetricTrainer] = {}
        self._train_metrics(
            context.validation_splits, range(len(hyperparameters)), "Trying distances", VALIDATION_STEP_FRACTION
        )

    def get_validation_metrics(self, split_index: int) -> list[LearnedMetric]:
        """Return the metrics already trained on a validation split."""
        return self._build_metrics(split_index, split_index, range(len(self._hyperparameters)))

    def fit_final_metrics(self, metric_indices: list[int]) -> list[LearnedMetric]:
        """Train the metrics at `metric_indices` on all rows, and return them.

        The many components of a text or vector column always let a metric overfit, so then each fold trains its own.
        """
        has_components = any(column.is_derived for column in self._context.training.schema.columns)
        run_concurrently(
            lambda: self._train_metrics([None], metric_indices, "Learning the distance"),
            lambda: self._train_fold_metrics(metric_indices) if has_components else None,
        )
        return self._build_metrics(trainer_split_index=None, split_index=None, metric_indices=metric_indices)

    def build_fold_predictors(
        self,
        metric_indices: list[int],
        build_predictor: Callable[[int, list[LearnedMetric]], NeighborPredictor],
        holdout: Holdout,
        in_sample_predictions: FloatArray,
    ) -> tuple[NeighborPredictor, ...]:
        """Return `build_predictor(split_index, metrics)` for every split, for out-of-fold predictions.

        Splits without their own metrics reuse the final ones, unless those overfit; then the selection splits train
        their own. `in_sample_predictions` are the final predictor's predictions for `holdout.rows`, on which it was
        trained.
        """
        context, class_count = self._context, self._context.training.class_count
        if self._find_untrained_splits(metric_indices):
            # Comparing these losses is free, but an overfitted GAM has the same effect, so `_is_overfitted` confirms
            # it.
            in_sample_loss, out_of_fold_loss = (
                compute_squared_error(holdout.rows, predictions, class_count)
                for predictions in (in_sample_predictions, holdout.values)
            )
            if in_sample_loss < OVERFIT_LOSS_RATIO * out_of_fold_loss and self._is_overfitted(
                metric_indices, build_predictor
            ):
                self._train_fold_metrics(metric_indices)

        def build_split_predictor(split_index: int) -> NeighborPredictor:
            return build_predictor(
                split_index,
                self._build_metrics(
                    split_index if (split_index, metric_indices[0]) in self._trainers else None,
                    split_index,
                    metric_indices,
                ),
            )

        jobs = list(product(range(len(context.gams.by_split))))
        return tuple(run_jobs(build_split_predictor, jobs, "Placing the rows", context.training.n_jobs))

    def _find_untrained_splits(self, metric_indices: list[int]) -> list[int]:
        """Return the indices of the selection splits that have no metrics of their own."""
        split_indices = range(len(self._context.metric_data.splits))
        return [split_index for split_index in split_indices if (split_index, metric_indices[0]) not in self._trainers]

    def _train_fold_metrics(self, metric_indices: list[int]) -> None:
        """Train the metrics at `metric_indices` on each selection split that has none."""
        if untrained_splits := self._find_untrained_splits(metric_indices):
            self._train_metrics(untrained_splits, metric_indices, "Learning each fold", FOLD_STEP_FRACTION)

    def _is_overfitted(
        self, metric_indices: list[int], build_predictor: Callable[[int, list[LearnedMetric]], NeighborPredictor]
    ) -> bool:
        """Return whether the final metrics predict one split's validation rows much better than the split's own do.

        Only the final metrics were trained on those rows, so a loss ratio below `OVERFIT_LOSS_RATIO` indicates leakage.
        """
        training, split_index = self._context.training, self._context.validation_splits[0]
        store = self._context.store.with_training_groups().create_variant(
            algorithm=choose_search_algorithm(training.input_row_count)
        )
        validation_rows = store.rows.take(self._context.get_validation_indices()[split_index])

        def compute_loss(trainer_split_index: int | None) -> float:
            predictor = build_predictor(
                split_index, self._build_metrics(trainer_split_index, split_index, metric_indices)
            )
            predictions = training.build_model(predictor, store).predict_queries(
                store.get_validation_queries(validation_rows)
            )
            return compute_squared_error(validation_rows, predictions.values, training.class_count)

        return compute_loss(trainer_split_index=None) < OVERFIT_LOSS_RATIO * compute_loss(split_index)

    def _train_metrics(
        self,
        split_indices: Iterable[int | None],
        metric_indices: Iterable[int],
        description: str,
        step_fraction: float = 1.0,
    ) -> None:
        """Train and store a `MetricTrainer` per split and metric index, for `step_fraction` of the usual steps."""
        context, jobs = self._context, list(product(split_indices, metric_indices))
        context.metric_data.split_gams  # noqa: B018  # Cached here, or each thread would compute it.

        def train_metric(split_index: int | None, metric_index: int) -> MetricTrainer:
            seed = [context.seed, split_index or 0, metric_index]
            trainer = MetricTrainer(
                context.metric_data,
                split_index,
                gam=context.get_gam(split_index),
                hyperparameters=self._hyperparameters[metric_index],
                seed=seed,
            )
            trainer.fit(step_fraction)
            return trainer

        self._trainers.update(
            zip(jobs, run_jobs(train_metric, jobs, description, context.training.n_jobs), strict=True)
        )

    def _build_metrics(
        self, trainer_split_index: int | None, split_index: int | None, metric_indices: Iterable[int]
    ) -> list[LearnedMetric]:
        """Return the metrics trained on split `trainer_split_index`, combined with the GAM of split `split_index`."""
        return [
            self._trainers[trainer_split_index, metric_index].build_metric(self._context.get_gam(split_index))
            for metric_index in metric_indices
        ]


def compute_squared_error(rows: StoredRows, y_pred: FloatArray, class_count: int) -> float:
    """Return the weighted sum of squared errors (Brier losses for classes) of `y_pred`, skipping NaN predictions."""
    score = next(iter(get_scorers(class_count).values()))
    return float(np.nansum(score.compute_losses(y_pred, rows.targets) * rows.weights))
