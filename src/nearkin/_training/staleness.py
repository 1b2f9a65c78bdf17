"""Tests of whether added rows call for a refit. Their cost is normally proportional to the number of new rows."""

from dataclasses import dataclass

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import Prediction
from nearkin._core.scores import get_scorers
from nearkin._core.target_outliers import compute_target_bounds
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._search.metrics.exact_distance import TermType
from nearkin._serialization import FloatArray, State
from nearkin._store.records import StoredRows, is_within_bounds

# Refitting after this much growth keeps the total cost within a few times that of the last refit.
MAX_GROWTH_FRACTION = 0.25
REFIT_LOSS_RATIO = 1.2  # the new rows' mean loss over the estimated loss, above which to refit
MIN_COMPARISON_ROWS = 5  # new rows
CUSUM_THRESHOLD = 9.0  # log likelihood ratio; rows without drift reach it about once in 100,000
SIGNIFICANCE_LEVEL = 0.02  # a p-value
HIGH_CARDINALITY_THRESHOLD, MIN_LEVEL_ROWS = 256, 3
MAX_VARIANCE_INCREASE = 0.5  # the fraction by which added rows may raise a scaled column's variance


@dataclass(frozen=True)
class Staleness:
    """The decision on whether to refit after adding rows, and the state for the next decision."""

    reason: str | None  # why the model must be refitted, or None
    drift: float  # the accumulated drift statistic, from which the next addition continues
    # After this refit, the number of rows to add before high errors can trigger another.
    min_rows_before_refit: int = 0


def check_scale_drift(model: Model, new_rows: StoredRows) -> Staleness:
    """Decide whether a classic model needs a refit, because of growth in its row count or a column's variance.

    `new_rows` are not yet in `model`, and have no new class.
    """
    assert isinstance(model.predictor, KNNPredictor)
    drift = model.metadata.drift + _sum_squared_z_scores(model.predictor, new_rows) / _get_fitted_row_count(model)
    has_scale_drift = drift > MAX_VARIANCE_INCREASE
    return Staleness(
        _check_growth(model, new_rows) or ("the new rows change the columns' scales" if has_scale_drift else None),
        drift,
    )


def check_error_drift(model: Model, new_rows: StoredRows) -> Staleness:
    """Decide whether a learned model needs a refit, mainly from its errors on `new_rows`, which it lacks so far.

    The reasons are growth in the row count, a target outlier, a badly predicted new level, and errors clearly above the
    estimate, in this batch or by a CUSUM test over successive batches.
    """
    drift, added_count = model.metadata.drift, model.metadata.added_row_count + len(new_rows)
    if reason := _check_growth(model, new_rows):
        return Staleness(reason, drift)
    if _has_target_outlier(model, new_rows):
        return Staleness("a new target lies far outside the others", drift)
    prediction = model.predict_cached(new_rows.features, new_rows.row_labels)
    has_prediction = ~np.isnan(prediction.values[:, 0])
    new_rows, prediction = new_rows.take(has_prediction), prediction.take(has_prediction)
    p_values = model.calibration.compute_p_values(prediction, new_rows.targets)
    if _has_significant_new_level(model, new_rows, p_values):
        return Staleness("a new category matters", drift)
    cusum, comparison = _compute_cusum(p_values, drift), score_new_rows(model, new_rows, prediction)
    is_worse = cusum.max() > CUSUM_THRESHOLD or (comparison and comparison["refit_advised"])
    if is_worse and added_count >= model.metadata.min_rows_before_refit:
        # Exponential backoff: a refit does not help if the new rows are just noisier than the old.
        return Staleness(
            "the new rows were predicted clearly worse than the old", drift, min_rows_before_refit=2 * added_count
        )
    return Staleness(None, float(cusum[-1]))


def _get_fitted_row_count(model: Model) -> int:
    """Return the number of rows at the last fit or, for a condensed model, before condensing."""
    condensation = model.metadata.condensation
    return len(model.rows) - model.metadata.added_row_count if condensation is None else condensation.row_count


def _check_growth(model: Model, new_rows: StoredRows) -> str | None:
    """Return a reason to refit if the added rows and `new_rows` exceed `MAX_GROWTH_FRACTION`; otherwise None."""
    has_grown = model.metadata.added_row_count + len(new_rows) > MAX_GROWTH_FRACTION * _get_fitted_row_count(model)
    return "the rows have grown by over a quarter" if has_grown else None


def _sum_squared_z_scores(predictor: KNNPredictor, new_rows: StoredRows) -> float:
    """Return the largest sum of squared z-scores of `new_rows` in any numeric column; 0 if there is no scaling."""
    if predictor.metric.scale == "none":
        return 0.0
    distance = predictor.metric.distance
    is_numeric = distance.terms == TermType.NUMBER
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        z_scores = (new_rows.features - distance.centers)[:, is_numeric] / distance.spreads[is_numeric]
        return float(np.nansum(z_scores**2, axis=0).max(initial=0))


def _has_target_outlier(model: Model, new_rows: StoredRows) -> bool:
    """Return whether a regression target in `new_rows` looks mistyped, unless `keep_extremes` is set."""
    if model.class_count or model.metadata.parameters.get("keep_extremes"):
        return False
    if is_within_bounds((model.rows.targets.min(), model.rows.targets.max()), new_rows.targets).all():
        return False
    return not is_within_bounds(
        compute_target_bounds(model.rows.copy_with_capacity().with_appended_rows(new_rows)), new_rows.targets
    ).all()


def _has_significant_new_level(model: Model, new_rows: StoredRows, p_values: FloatArray) -> bool:
    """Return whether a row of `new_rows` with an unlearned category level has a small conformal p-value.

    New levels are routine in a high-cardinality column, so there the level must also have `MIN_LEVEL_ROWS` rows.
    """
    is_unlearned = (
        model.predictor.find_unlearned_levels(new_rows.features)
        & (p_values <= max(SIGNIFICANCE_LEVEL, 1.5 / len(model.rows)))[:, None]
    )
    for column_index in np.flatnonzero(is_unlearned.any(axis=0)).tolist():
        if len(model.schema.columns[column_index].levels) <= HIGH_CARDINALITY_THRESHOLD:
            return True
        codes = np.r_[model.rows.features[:, column_index], new_rows.features[:, column_index]]
        significant_codes = codes[np.isin(codes, new_rows.features[is_unlearned[:, column_index], column_index])]
        if np.unique(significant_codes, return_counts=True)[1].max() >= MIN_LEVEL_ROWS:
            return True
    return False


def _compute_cusum(p_values: FloatArray, initial_value: float) -> FloatArray:
    """Return Page's CUSUM statistic, starting with `initial_value` and then after each of `p_values`.

    It sums the log likelihood ratios of Beta(0.5, 1) p-values against uniform ones, and never falls below 0.
    """
    totals = np.r_[initial_value, initial_value + np.cumsum(np.log(0.5 / np.sqrt(p_values)))]
    return totals - np.minimum(np.minimum.accumulate(totals), 0)


def score_new_rows(model: Model, rows: StoredRows, prediction: Prediction) -> State | None:
    """Compare the scores of `prediction` on the unseen `rows` with the model's own error estimate.

    Return a dict of "rows", "error", "estimate" and "refit_advised", or None if no row has a prediction.
    """
    has_prediction = ~np.isnan(prediction.values[:, 0])
    if not has_prediction.any():
        return None
    rows, values = rows.take(has_prediction), prediction.values[has_prediction]
    if model.class_count:  # A new class had a probability of 0.
        values = np.pad(values, ((0, 0), (0, max(0, int(rows.targets.max()) + 1 - model.class_count))))
    scorers = get_scorers(model.class_count)
    losses = {name: scorer.compute_losses(values, rows.targets) for name, scorer in scorers.items()}
    name, estimate = next(iter(scorers)), model.calibration.errors
    # Advise a refit only if the mean loss, less two standard errors, exceeds the estimate by REFIT_LOSS_RATIO.
    normalized_weights = rows.weights / rows.weights.sum()
    mean_loss = normalized_weights @ losses[name]
    margin = (
        2 * np.linalg.norm(normalized_weights * (losses[name] - mean_loss))
        if len(normalized_weights) >= MIN_COMPARISON_ROWS
        else np.inf
    )
    lower_bound = scorers[name].convert_mean_loss(max(0, mean_loss - margin) / REFIT_LOSS_RATIO)
    return {
        "rows": len(rows),
        "error": {
            name: float(scorers[name].convert_mean_loss(normalized_weights @ row_losses))
            for name, row_losses in losses.items()
        },
        "estimate": estimate,
        "refit_advised": bool(estimate and lower_bound > estimate[name]),
    }
