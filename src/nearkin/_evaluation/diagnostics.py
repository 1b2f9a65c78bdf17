"""Model diagnostics: predicted against actual values, calibration, interval coverage and feature importances."""

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import Prediction
from nearkin._evaluation.columns import compute_explained_variance_ratios, sample_rows
from nearkin._evaluation.plot_points import MAX_PLOT_POINTS
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._schema.schema import Schema
from nearkin._serialization import BoolArray, FloatArray, State
from nearkin._store.records import StoredRows, sample_evenly

DEFAULT_COVERAGE = 0.9
MIN_BIN_ROWS = 10
DISTANCE_SAMPLE_ROWS = 40


def sample_predicted_vs_actual(values: FloatArray, rows: StoredRows, target_name: str) -> State:
    """Return the targets and predictions of up to `MAX_PLOT_POINTS` rows. `values` has shape `(n_rows, 1)`."""
    sample_indices = sample_evenly(np.arange(len(rows)), MAX_PLOT_POINTS)
    return {
        "target": target_name,
        "actual": rows.targets[sample_indices].tolist(),
        "predicted": values[sample_indices, 0].tolist(),
    }


def compute_calibration_curve(probabilities: FloatArray, rows: StoredRows) -> list[State]:
    """Return the top-label reliability curve of `probabilities`, which has shape `(n_rows, n_classes)`.

    Rows are binned by their highest probability into 10 equal-width bins, or 5 with under 500 rows. Each non-empty bin
    has its weighted mean probability ("stated") and its accuracy, in the format of `estimate_proportion`.
    """
    confidences, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == rows.targets
    bin_indices = np.minimum(confidences * (10 if len(rows) >= 500 else 5) - 1e-6, 9).astype(np.int64)
    return [
        {"stated": float(np.average(confidences[bin_mask], weights=rows.weights[bin_mask]))}
        | estimate_proportion(is_correct[bin_mask], rows.weights[bin_mask])
        for bin_mask in np.unique(bin_indices)[:, None] == bin_indices
    ]


def compute_interval_coverage(
    model: Model, prediction: Prediction, rows: StoredRows, nominal_coverage: float = DEFAULT_COVERAGE
) -> State | None:
    """Return the weighted empirical coverage of the prediction intervals, overall and by predicted value.

    The result also has the median interval width. The bins are up to 5 quantile bins of the predicted value, and rows
    with a NaN prediction are ignored. Return None if fewer than `MIN_BIN_ROWS` rows remain, or if the model has too few
    calibration rows for `nominal_coverage`.
    """
    predicted_indices = np.flatnonzero(~np.isnan(prediction.values[:, 0]))
    if model.calibration.describe_insufficient_rows(nominal_coverage) or len(predicted_indices) < MIN_BIN_ROWS:
        return None
    lower, upper = model.calibration.compute_intervals(prediction, nominal_coverage).T
    is_covered, values = (lower <= rows.targets) & (rows.targets <= upper), prediction.values[:, 0]
    bins = np.array_split(
        predicted_indices[np.argsort(values[predicted_indices], kind="stable")],
        min(5, len(predicted_indices) // MIN_BIN_ROWS),
    )
    return {
        "target": model.target.name,
        "sized_on_these": False,
        "promised": nominal_coverage,
        "held": float(np.average(is_covered[predicted_indices], weights=rows.weights[predicted_indices])),
        "width": float(np.median((upper - lower)[predicted_indices])),
        "bins": [
            {"middle": float(np.median(values[row_indices]))}
            | estimate_proportion(is_covered[row_indices], rows.weights[row_indices])
            for row_indices in bins
        ],
    }


def compute_holdout_coverage(model: Model) -> State | None:
    """Return `compute_interval_coverage` on the holdout rows, which also calibrated the intervals.

    Return None if the model has no holdout predictions, or too few.
    """
    if (holdout := model.holdout) is None:
        return None
    coverage = compute_interval_coverage(model, holdout.to_prediction(), holdout.rows)
    return coverage and coverage | {"sized_on_these": True}


def compute_feature_importances(model: Model) -> State:
    """Return the importances by feature name under "shares", summed per span, in descending order.

    A kNN model has learned none, so it gets each feature's mean fraction of the distance between sampled rows.
    """
    is_learned = not isinstance(model.predictor, KNNPredictor)
    importances = model.predictor.importances if is_learned else _compute_distance_fractions(model)
    importances_by_name = {
        format_span_name(model.schema, span): float(importances[span].sum()) for span in model.schema.spans
    }
    return {"learned": is_learned, "shares": dict(sorted(importances_by_name.items(), key=lambda item: -item[1]))}


def format_span_name(schema: Schema, span: range) -> str:
    """Return the names of the source columns in `span`, such as "latitude + longitude"."""
    return " + ".join(schema.columns[index].name for index in span if not schema.columns[index].is_derived)


def compute_span_relevances(model: Model) -> FloatArray:
    """Return each of `schema.spans`' learned importance, or for kNN the fraction of the variance that it explains."""
    starts = [span.start for span in model.schema.spans]
    if isinstance(model.predictor, KNNPredictor):
        return compute_explained_variance_ratios(model.schema, model.rows, model.class_count)[starts]
    return np.add.reduceat(model.predictor.importances, starts)


def rank_columns(model: Model) -> list[int]:
    """Return the column indices, most informative first: by learned importance, or for kNN by explained variance."""
    if isinstance(model.predictor, KNNPredictor):
        relevance = compute_explained_variance_ratios(model.schema, model.rows, model.class_count)
    else:
        relevance = model.predictor.importances
    return np.argsort(-relevance, kind="stable").tolist()


def _compute_distance_fractions(model: Model) -> FloatArray:
    """Return each column's mean fraction of the distance, over all pairs of `DISTANCE_SAMPLE_ROWS` stored rows."""
    features = sample_rows(model.rows, DISTANCE_SAMPLE_ROWS).features
    contributions = np.concatenate([model.predictor.compute_distance_contributions(row, features) for row in features])
    totals = contributions.sum(axis=1, keepdims=True)
    fractions = np.divide(contributions, totals, out=np.zeros(contributions.shape), where=totals > 0).sum(axis=0)
    return fractions / (fractions.sum() or 1)


def estimate_proportion(is_success: BoolArray, weights: FloatArray) -> State:
    """Return the weighted fraction of `is_success` ("share") with its 95% Wilson score interval ("low", "high").

    The interval uses Kish's effective sample size of `weights`.
    """
    effective_size = float(weights.sum() ** 2 / (weights @ weights))
    proportion = float(np.average(is_success, weights=weights))
    z = 1.96
    center = (proportion + z * z / (2 * effective_size)) / (1 + z * z / effective_size)
    half_width = (
        z
        * (proportion * (1 - proportion) / effective_size + z * z / (4 * effective_size * effective_size)) ** 0.5
        / (1 + z * z / effective_size)
    )
    bounds = {"low": min(proportion, center - half_width), "high": max(proportion, center + half_width)}
    return {"rows": len(is_success), "effective_rows": effective_size, "share": proportion} | bounds
