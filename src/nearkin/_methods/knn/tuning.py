"""Fitting of the classic kNN model, with grid search by exact leave-one-out cross-validation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from nearkin._core.fit_metadata import TuningResult
from nearkin._core.folds import FOLD_COUNT, assign_folds, rank_units_in_order
from nearkin._core.model import Model
from nearkin._core.scores import Scorer, get_scorers
from nearkin._core.settings import KNNSettings
from nearkin._core.target_outliers import compute_target_bounds
from nearkin._core.training_data import TrainingData
from nearkin._core.validation import LeaveOneOutValidation, NestedValidation
from nearkin._errors import NearkinError, check_choice
from nearkin._methods.knn.predictor import DISTANCE_TIE_RULES, KNNPredictor
from nearkin._methods.knn.voting import TIE_BREAKS, WEIGHTINGS
from nearkin._runtime.progress import report_progress
from nearkin._serialization import BoolArray, FloatArray, IntArray, State
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.constraints import Queries
from nearkin._store.imputation.donors import RARE_MISSING_RATE
from nearkin._store.imputation.imputer import ImputationPolicy
from nearkin._store.metric import SCALES, ColumnMetric
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import is_within_bounds
from nearkin._store.repeats import has_consistent_repeats
from nearkin._store.row_store import RowStore

DEFAULT_PARAM_GRID: dict[str, Sequence[Any]] = {
    "metric": ("euclidean", "manhattan"),
    "scale": SCALES,
    "weights": WEIGHTINGS,
    "n_neighbors": (*range(1, 31), 35, 40, 50, 60, 80, 100),
}
MAX_VOTE_OUTPUTS = 1024  # limit on (values of k evaluated at once) x classes, per query

# scikit-learn's scorer names. R2 and MSE rank candidates in the same order as RMSE.
_SKLEARN_SCORE_ALIASES = {
    "neg_root_mean_squared_error": "rmse",
    "neg_mean_squared_error": "rmse",
    "r2": "rmse",
    "neg_mean_absolute_error": "mae",
    "neg_brier_score": "brier",
    "neg_log_loss": "log_loss",
    "balanced_accuracy": "accuracy",
}


def fit_knn(training: TrainingData, settings: KNNSettings) -> Model:
    """Fit a classic kNN model. Settings given as an iterable or "auto" are tuned by leave-one-out."""
    check_choice("algorithm", settings.algorithm, ("auto", "kd_tree", "brute"))
    param_grid = {
        name: get_candidate_values(name, getattr(settings, name), len(training.rows)) for name in DEFAULT_PARAM_GRID
    }
    tuned_names = [name for name in DEFAULT_PARAM_GRID if _is_tunable(getattr(settings, name))]
    score, weights = get_tuning_score(training, settings.scoring)
    predictor_groups = build_candidates(training.store.statistics, settings, param_grid)
    model = training.build_model(predictor_groups[0][0], training.store.create_variant(algorithm=settings.algorithm))
    model = replace(model, imputation=ImputationPolicy(always=_find_complete_columns(model)))
    return (
        _tune_by_leave_one_out(model, predictor_groups, score, weights, param_grid, tuned_names)
        if tuned_names
        else model
    )


def _find_complete_columns(model: Model) -> tuple[int, ...]:
    """Return the columns to impute in a query: those that are rarely missing in the stored rows.

    Without imputation, the distance would favour rows near such a column's mean. A missing category favours no row, so
    unordered columns are excluded, as is the time column. A multi-column span is represented by its first column.
    """
    schema, missing_counts = model.schema, model.store.statistics.missing_counts
    return tuple(
        span.start
        for span in schema.spans
        if span.start != schema.time_index and (len(span) > 1 or not schema.columns[span.start].is_unordered)
        if missing_counts[span.start] < RARE_MISSING_RATE * model.store.row_count
    )


def replace_vote_params(model: Model, k: int, weighting: str) -> Model:
    """Return a copy of the classic `model` with a new `k` and `weighting`, validated by plain leave-one-out."""
    assert isinstance(model.predictor, KNNPredictor)
    k, weighting = check_k(k, len(model.rows)), check_choice("weights", weighting, WEIGHTINGS)
    metadata = model.metadata.with_parameters({"n_neighbors": k, "weights": weighting})
    predictor = replace(model.predictor, k=k, weighting=weighting)
    return replace(model, predictor=predictor, metadata=metadata, validation=LeaveOneOutValidation())


def check_k(k: Any, row_count: int) -> int:
    """Return `k` as an int. Raise `NearkinError` unless it is an integer from 1 to `row_count`."""
    if not isinstance(k, Integral) or isinstance(k, bool) or int(k) < 1:
        raise NearkinError(f"k (n_neighbors) must be a whole number from 1, a list of them or 'auto', not {k!r}.")
    if int(k) > row_count:
        raise NearkinError(
            f"k = {k} neighbours were asked for, but only {row_count} rows can serve (n_samples = {row_count}). "
            "Lower k (n_neighbors), or add rows."
        )
    return int(k)


def build_candidates(
    statistics: ColumnStatistics, settings: KNNSettings, param_grid: dict[str, list[Any]]
) -> list[list[KNNPredictor]]:
    """Return a predictor for each combination in `param_grid`, grouped by metric so that a group shares a search."""
    ties = check_choice("ties", settings.ties, DISTANCE_TIE_RULES)
    tie_break = check_choice("tie_break", settings.tie_break, TIE_BREAKS)
    weightings = [check_choice("weights", weighting, WEIGHTINGS) for weighting in param_grid["weights"]]
    metrics = [
        ColumnMetric.fit(statistics, metric, settings.p, scale, settings.feature_weights, settings.window)
        for metric, scale in product(param_grid["metric"], param_grid["scale"])
    ]
    vote_params = list(product(weightings, param_grid["n_neighbors"]))
    return [[KNNPredictor(metric, k, weighting, ties, tie_break) for weighting, k in vote_params] for metric in metrics]


def compute_fold_losses(
    store: RowStore,
    predictors: list[KNNPredictor],
    queries: Queries,
    y_true: FloatArray,
    score: Scorer,
    fold_weights: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Sum the weighted losses of `predictors`, which share a metric, per fold, from one neighbour search.

    `fold_weights` `(n_queries, n_folds)` is each query's weight in each fold. Returns the loss totals `(n_predictors,
    n_folds)` and each fold's total weight `(n_folds,)`. Queries without a neighbour count in neither.
    """
    indices_by_rule: dict[tuple[str, str], list[int]] = {}
    for predictor_index in sorted(range(len(predictors)), key=lambda predictor_index: predictors[predictor_index].k):
        indices_by_rule.setdefault(
            (predictors[predictor_index].weighting, predictors[predictor_index].ties), []
        ).append(predictor_index)
    chunk_size = max(1, MAX_VOTE_OUTPUTS // max(1, store.class_count))
    chunks = [
        predictor_indices[start : start + chunk_size]
        for predictor_indices in indices_by_rule.values()
        for start in range(0, len(predictor_indices), chunk_size)
    ]

    def sum_losses(query_indices: IntArray, batch: NeighborBatch) -> tuple[tuple[FloatArray, FloatArray], BoolArray]:
        losses = np.empty((len(predictors), len(query_indices)))
        has_enough_neighbors = np.ones(len(query_indices), np.bool_)
        for chunk in chunks:
            predictions, _, chunk_has_enough = predictors[chunk[0]].compute_votes_by_k(
                batch, [predictors[predictor_index].k for predictor_index in chunk]
            )
            has_enough_neighbors &= chunk_has_enough
            for predictor_index, probabilities in zip(chunk, predictions, strict=True) if score.needs_tie_break else ():
                probabilities[:] = predictors[predictor_index].resolve_class_ties(
                    batch, probabilities, has_enough_neighbors
                )
            tiled_y_true = np.tile(y_true[query_indices], len(chunk))
            losses[chunk] = score.compute_losses(predictions.reshape(len(tiled_y_true), -1), tiled_y_true).reshape(
                len(chunk), -1
            )
        is_scored = has_enough_neighbors & (batch.neighbors[0].indices[:, 0] >= 0)
        losses[:, ~is_scored] = 0
        weights = fold_weights[query_indices] * is_scored[:, None]
        totals = np.einsum("mq,fq->mf", losses, weights.T.copy())
        return (totals, weights.sum(axis=0)), has_enough_neighbors

    index = store.get_index(predictors[0].metric, predictors[0].traits.merges_duplicates)
    batch_results = index.map_batches(queries, sum_losses, max(predictor.neighbor_counts for predictor in predictors))
    totals, weights = zip(*batch_results, strict=True)
    return np.sum(totals, axis=0), np.sum(weights, axis=0)


def _tune_by_leave_one_out(
    model: Model,
    predictor_groups: list[list[KNNPredictor]],
    score: Scorer,
    weights: FloatArray,
    param_grid: dict[str, list[Any]],
    tuned_names: list[str],
) -> Model:
    """Return `model` with the candidate of `predictor_groups` that has the lowest leave-one-out loss.

    `weights` are the rows' weights in `score`. The result carries the grid's scores for the `tuned_names`, and a nested
    cross-validation that gives an error estimate free of selection bias.
    """
    validation_store = model.store
    # Repeats with consistent targets would always favour k = 1, so they are left out together.
    if validation_store.is_repeated.any() and has_consistent_repeats(validation_store.feature_sets):
        validation_store = validation_store.with_training_groups()
    # A target outlier would favour the largest k, which dilutes it most.
    if len(model.target_outliers):
        validation_store = validation_store.create_variant(target_bounds=compute_target_bounds(model.rows))
        weights = weights * is_within_bounds(validation_store.target_bounds, model.rows.targets)
    rows, order = validation_store.rows, model.rows.compute_canonical_order(model.schema)
    folds = assign_folds(rank_units_in_order(rows, order))
    fold_weights = np.eye(FOLD_COUNT)[folds] * weights[:, None]
    queries = validation_store.get_validation_queries(rows)
    group_losses: list[FloatArray] = []
    with report_progress("Tuning", len(predictor_groups)) as advance:
        for group in predictor_groups:
            losses, fold_weight_totals = compute_fold_losses(
                validation_store, group, queries, y_true=rows.targets, score=score, fold_weights=fold_weights
            )
            group_losses.append(losses)
            advance(1)
    if not fold_weight_totals.any():
        raise NearkinError(
            f"Nothing can be tuned on {len(rows)} sample(s): no row has another, earlier or in another group, to "
            "predict it from. Give one value for each setting."
        )
    predictors, losses = [predictor for group in predictor_groups for predictor in group], np.concatenate(group_losses)
    total_losses = losses.sum(axis=1)
    best_index = find_first_minimum(total_losses)
    # Nested validation: each fold is scored with the candidate that is best on the other folds.
    fold_predictors = tuple(
        predictors[find_first_minimum(np.delete(losses, fold, axis=1).sum(axis=1))] for fold in range(FOLD_COUNT)
    )
    scores = score.convert_mean_loss(total_losses / fold_weight_totals.sum())
    metadata = replace(
        model.metadata,
        tuning=_build_tuning_results(
            param_grid, tuned_names, scores, higher_is_better=score.higher_is_better, best_index=best_index
        ),
    )
    return replace(
        model,
        predictor=predictors[best_index],
        validation=NestedValidation(predictors=fold_predictors, folds=folds),
        metadata=metadata,
    )


def find_first_minimum(losses: FloatArray) -> int:
    """Return the index of the first loss within a relative 1e-12 of the minimum, so rounding decides nothing."""
    return int(np.argmax(losses <= losses.min() + 1e-12 * abs(losses.min())))


def _build_tuning_results(
    param_grid: dict[str, list[Any]],
    tuned_names: list[str],
    scores: FloatArray,
    higher_is_better: bool,
    best_index: int,
) -> TuningResult:
    """Return the `TuningResult` for the `tuned_names` of `param_grid`; `scores` is in `expand_param_grid` order."""
    grid = {name: param_grid[name] for name in tuned_names}
    return TuningResult(
        grid=grid,
        scores=scores.tolist(),
        higher_is_better=higher_is_better,
        best_parameters=expand_param_grid(grid)[best_index],
    )


def expand_param_grid(param_grid: dict[str, list[Any]]) -> list[State]:
    """Return every combination of `param_grid` as a dict, the last parameter varying fastest."""
    return [dict(zip(param_grid, values, strict=True)) for values in product(*param_grid.values())]


def _is_tunable(value: object) -> bool:
    """Return whether a setting's `value` requests a search: it is "auto" or a non-string iterable."""
    return value == "auto" if isinstance(value, str) else isinstance(value, Iterable)


def get_candidate_values(name: str, value: Any, row_count: int) -> list[Any]:
    """Return the values to try for the setting `name`, whose `value` is "auto", an iterable or a single value.

    "auto" gives the default grid, with `n_neighbors` limited by `row_count`.
    """
    if isinstance(value, str) and value == "auto":
        return [
            candidate
            for candidate in DEFAULT_PARAM_GRID[name]
            if name != "n_neighbors" or candidate < max(row_count, 2)
        ]
    raw_values = value if _is_tunable(value) else [value]
    candidates = (
        [check_k(candidate, row_count) for candidate in raw_values]
        if name == "n_neighbors"
        else [str(candidate) for candidate in raw_values]
    )
    if not candidates:
        raise NearkinError(f"The list of values for {name} is empty.")
    return candidates


def resolve_score_name(class_count: int, scoring: str | None) -> str:
    """Validate `scoring` and return nearkin's name for it. None selects the task's default score."""
    scorers = get_scorers(class_count)
    valid_names = [*scorers, *(alias for alias, name in _SKLEARN_SCORE_ALIASES.items() if name in scorers)]
    name = valid_names[0] if scoring is None else check_choice("scoring", scoring, valid_names)
    return name if name == "balanced_accuracy" else _SKLEARN_SCORE_ALIASES.get(name, name)


def get_tuning_score(training: TrainingData, scoring: str | None) -> tuple[Scorer, FloatArray]:
    """Return the scorer for `scoring` and each row's weight in it; balanced accuracy equalises class weights."""
    scorers = get_scorers(training.class_count)
    rows = training.rows
    name = resolve_score_name(training.class_count, scoring)
    weights = rows.weights
    if name == "balanced_accuracy":
        labels = rows.targets.astype(np.int64)
        weights = weights / np.bincount(labels, weights)[labels]
    return scorers[_SKLEARN_SCORE_ALIASES.get(name, name)], weights
