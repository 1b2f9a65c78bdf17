"""The results of `evaluate`: a model's scores and coverage on labeled rows, overall and by group."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._core.scores import assign_periods, compute_baseline_prediction
from nearkin._evaluation import diagnostics
from nearkin._evaluation.class_curves import ThresholdCurve
from nearkin._evaluation.plot_points import MAX_PLOT_POINTS
from nearkin._evaluation.ratio_study import (
    compare_with_iaao_ranges,
    compute_ratio_study,
    compute_weighted_median,
    is_mostly_positive,
)
from nearkin._evaluation.scorecard import Scorecard
from nearkin._evaluation.scored_rows import PredictedRows
from nearkin._serialization import BoolArray, FloatArray, State
from nearkin._store.records import StoredRows, sample_evenly

MAX_CURVE_CLASSES = 10
MAX_LISTED_ERRORS = 10


@dataclass(frozen=True)
class _RowOutcomes:
    """Each row's prediction, and whether its prediction interval or set covers the target."""

    rows: StoredRows
    values: FloatArray  # (n_rows, n_classes) probabilities, or (n_rows, 1) for regression
    class_count: int  # including classes unknown to the model; 0 for regression
    is_covered: BoolArray | None  # by the prediction interval or set; None with too few calibration rows
    region_sizes: FloatArray | None  # each row's interval width or prediction set size
    time_column_index: int | None  # If set, the ROC AUC is computed within periods of this column.

    @classmethod
    def from_predicted_rows(cls, predicted_rows: PredictedRows, coverage: float) -> Self:
        """Compute the prediction intervals or sets at the nominal `coverage`, and whether each covers its target."""
        calibration, prediction, rows = predicted_rows.model.calibration, predicted_rows.prediction, predicted_rows.rows
        class_count = 0 if predicted_rows.target.classes is None else len(predicted_rows.target.classes)
        # Classes unknown to the model get probability 0 and are in no prediction set.
        padding = [(0, 0), (0, class_count - predicted_rows.model.class_count)]
        values, time_index = np.pad(prediction.values, padding), predicted_rows.model.schema.time_index
        if calibration.describe_insufficient_rows(coverage):
            return cls(rows, values, class_count, is_covered=None, region_sizes=None, time_column_index=time_index)
        if class_count:
            prediction_sets = np.pad(calibration.compute_prediction_sets(prediction, coverage), padding)
            is_covered = prediction_sets[np.arange(len(rows)), rows.targets.astype(np.int64)]
            return cls(
                rows,
                values,
                class_count,
                is_covered,
                region_sizes=prediction_sets.sum(axis=1, dtype=np.float64),
                time_column_index=time_index,
            )
        lower, upper = calibration.compute_intervals(prediction, coverage).T
        is_covered = (lower <= rows.targets) & (rows.targets <= upper)
        return cls(rows, values, class_count, is_covered, region_sizes=upper - lower, time_column_index=time_index)

    def take(self, selection: np.ndarray) -> Self:
        """Return the outcomes of the rows in `selection`, a boolean mask or an index array."""
        return replace(
            self,
            rows=self.rows.take(selection),
            values=self.values[selection],
            is_covered=None if self.is_covered is None else self.is_covered[selection],
            region_sizes=None if self.region_sizes is None else self.region_sizes[selection],
        )

    def compute_weighted_mean(self, values: np.ndarray) -> float:
        """Return the mean of the per-row `values` under the sample weights."""
        return float(np.average(values, weights=self.rows.weights))

    def build_scorecard(self) -> Scorecard:
        """Return the rows' scorecard, whose ROC AUC is computed within periods if there is a time column."""
        periods = (
            None if self.time_column_index is None else assign_periods(self.rows.features[:, self.time_column_index])
        )
        return Scorecard(self.values, self.rows, self.class_count, periods)

    def summarize_coverage(self) -> State | None:
        """Return the empirical coverage with the mean set size or median interval width; None if unavailable."""
        if self.is_covered is None or self.region_sizes is None or not len(self.rows):
            return None
        summary = diagnostics.estimate_proportion(self.is_covered, self.rows.weights)
        if self.class_count:
            return summary | {"mean_size": self.compute_weighted_mean(self.region_sizes)}
        return summary | {"median_width": compute_weighted_median(self.region_sizes, self.rows.weights)}

    def summarize_scores(self, include_ratio_study: bool) -> State:
        """Return the row count, scores and coverage; for regression, also the bias and the ratio study.

        The ratio study is None unless `include_ratio_study` is true and it can be computed.
        """
        rows, predictions = self.rows, self.values[:, 0]
        summary = {
            "rows": len(rows),
            "scores": self.build_scorecard().summarize_scores(),
            "coverage": self.summarize_coverage(),
        }
        if self.class_count:
            return summary
        ratio_study = compute_ratio_study(predictions, rows.targets, rows.weights) if include_ratio_study else None
        return summary | {
            "bias": self.compute_weighted_mean(predictions - rows.targets),
            "ratio_study": ratio_study and ratio_study | {"iaao": compare_with_iaao_ranges(ratio_study)},
        }


def compute_evaluation(all_rows: PredictedRows, coverage: float) -> tuple[State, State]:
    """Return `(results, plot_data)` for `all_rows`, with intervals or sets at the nominal `coverage`.

    Rows with outlying targets are excluded from the scores and listed under "set_aside". The keys of `results` are
    public JSON.
    """
    model, is_outlier = all_rows.model, all_rows.find_target_outliers()
    predicted_rows = all_rows.take(~is_outlier)
    outcomes, rows = _RowOutcomes.from_predicted_rows(predicted_rows, coverage), predicted_rows.rows
    include_ratio_study = not model.class_count and is_mostly_positive(rows.targets)
    # A baseline fitted on the scored rows would leak their targets.
    training_rows = predicted_rows.select_inlier_rows()
    baseline_prediction = compute_baseline_prediction(
        training_rows.targets, training_rows.weights, outcomes.class_count
    )
    results: State = {
        "model": model.predictor.traits.kind,
        "task": "classification" if model.class_count else "regression",
        "target": model.target.name,
        "own_rows": predicted_rows.is_training_data,
        "held_rows": int(np.count_nonzero(all_rows.stored_row_ids >= 0)),
        "in_sample": predicted_rows.in_sample,
        "empty_columns": list(predicted_rows.empty_columns),
        "weighted": bool(np.ptp(rows.weights) > 1e-9 * rows.weights.max()),
        "skipped_rows": predicted_rows.skipped_counts,
        "promised_coverage": coverage,
        **outcomes.summarize_scores(include_ratio_study),
        "baseline_scores": Scorecard(
            np.broadcast_to(baseline_prediction, outcomes.values.shape), rows, outcomes.class_count
        ).summarize_scores(),
        "set_aside": _summarize_target_outliers(all_rows, is_outlier) if is_outlier.any() else None,
        "by": None,
    }
    if breakdown := predicted_rows.breakdown:
        groups = [
            {"group": name} | outcomes.take(row_indices).summarize_scores(include_ratio_study)
            for name, row_indices in breakdown.iter_groups()
        ]
        results["by"] = {"column": breakdown.column.name, "groups": groups}
    if predicted_rows.target.classes is not None:
        labels = predicted_rows.target.classes.tolist()
        results |= {
            "baseline_guess": labels[int(baseline_prediction.argmax())],
            "unknown_classes": labels[model.class_count :],
        }
        return results | _summarize_classes(outcomes, labels, model.class_count), {
            "calibration": diagnostics.compute_calibration_curve(outcomes.values, rows)
        }
    interval_coverage = diagnostics.compute_interval_coverage(model, predicted_rows.prediction, rows, coverage)
    plot_data = {
        "predicted": diagnostics.sample_predicted_vs_actual(outcomes.values, rows, model.target.name),
        "coverage": interval_coverage
        and interval_coverage | {"sized_on_these": bool((predicted_rows.stored_row_ids >= 0).all())},
        "ratios": results["ratio_study"] and _sample_ratio_points(outcomes, results["ratio_study"]["median_ratio"]),
    }
    return results | {"largest_errors": _find_largest_errors(predicted_rows)}, plot_data


def _find_largest_errors(predicted_rows: PredictedRows) -> list[State]:
    """Return records of the `MAX_LISTED_ERRORS` rows with the largest absolute error, in descending order.

    Each record includes the row's fraction of the total weighted squared error.
    """
    errors = predicted_rows.prediction.values[:, 0] - predicted_rows.rows.targets
    losses = predicted_rows.rows.weights * errors**2
    row_indices = np.argsort(-np.abs(errors), kind="stable")[:MAX_LISTED_ERRORS]
    loss_fractions = (losses[row_indices] / (losses.sum() or 1)).tolist()
    records = _to_row_records(predicted_rows.take(row_indices))
    return [row | {"share_of_squared_error": fraction} for row, fraction in zip(records, loss_fractions, strict=True)]


def _to_row_records(predicted_rows: PredictedRows) -> list[State]:
    """Return one dict per row, with its row ID ("row"), row label ("id"), target and regression prediction."""
    rows = predicted_rows.rows
    row_labels = [None] * len(rows) if rows.row_labels is None else rows.row_labels.tolist()
    columns = rows.row_ids.tolist(), row_labels, rows.targets.tolist(), predicted_rows.prediction.values[:, 0].tolist()
    return [dict(zip(("row", "id", "target", "predicted"), row, strict=True)) for row in zip(*columns, strict=True)]


def _summarize_target_outliers(all_rows: PredictedRows, is_outlier: BoolArray) -> State:
    """Return records of the rows in `is_outlier`, and the regression scores of `all_rows`, outliers included."""
    scores = Scorecard(all_rows.prediction.values, all_rows.rows, class_count=0).summarize_scores()
    return {"rows": _to_row_records(all_rows.take(is_outlier)), "scores_with_them": scores}


def _sample_ratio_points(outcomes: _RowOutcomes, median_ratio: float) -> State:
    """Return the targets and prediction/target ratios of up to `MAX_PLOT_POINTS` rows with a positive target."""
    predictions, prices = outcomes.values[:, 0], outcomes.rows.targets
    sample_indices = sample_evenly(np.flatnonzero(prices > 0), MAX_PLOT_POINTS)
    return {
        "prices": prices[sample_indices].tolist(),
        "ratios": (predictions[sample_indices] / prices[sample_indices]).tolist(),
        "median": median_ratio,
    }


def _summarize_classes(outcomes: _RowOutcomes, labels: list[object], known_class_count: int) -> State:
    """Return the confusion matrix, per-class metrics and one-vs-rest threshold curves.

    Only the first `known_class_count` of `labels` are known to the model and can have curves. Curves are for the
    `MAX_CURVE_CLASSES` most frequent of them, rarest first. Of two classes only the rarer gets curves, since the
    other's mirror them.
    """
    rows, predicted_codes = outcomes.rows, outcomes.values.argmax(axis=1)
    class_weight_totals = np.bincount(rows.targets.astype(np.int64), rows.weights, len(labels))
    by_class, has_curve = [], (class_weight_totals > 0) & (np.count_nonzero(class_weight_totals) > 1)
    for code, label in enumerate(labels):
        is_positive, is_predicted = rows.targets == code, predicted_codes == code
        true_positive_weight = float(rows.weights[is_positive & is_predicted].sum())
        predicted_weight = float(rows.weights[is_predicted].sum())
        curve = (
            ThresholdCurve.from_probabilities(outcomes.values[:, code], is_positive, rows.weights)
            if has_curve[code]
            else None
        )
        by_class.append(
            {
                "class": label,
                "rows": int(is_positive.sum()),
                "share": float(class_weight_totals[code] / class_weight_totals.sum()),
                "precision": true_positive_weight / predicted_weight if predicted_weight else None,
                "recall": true_positive_weight / float(class_weight_totals[code])
                if class_weight_totals[code]
                else None,
                "auc": None if curve is None else curve.compute_roc_auc(),
                "average_precision": None if curve is None else curve.compute_average_precision(),
                "coverage": outcomes.take(is_positive).summarize_coverage(),
            }
        )
    curve_codes = np.flatnonzero(has_curve[:known_class_count])
    codes_by_frequency = sorted(curve_codes.tolist(), key=lambda code: (class_weight_totals[code], -code))
    curves = []
    for code in codes_by_frequency[:1] if len(labels) == 2 else codes_by_frequency[-MAX_CURVE_CLASSES:]:
        threshold_curve = ThresholdCurve.from_probabilities(
            outcomes.values[:, code], rows.targets == code, rows.weights
        )
        summary = {name: by_class[code][name] for name in ("class", "share", "auc", "average_precision")}
        curves.append(
            summary
            | {
                "thresholds": threshold_curve.build_threshold_table(),
                "lift": threshold_curve.compute_decile_lift(),
                "points": threshold_curve.sample_curve_points(),
            }
        )
    return {
        "classes": labels,
        "confusion": outcomes.build_scorecard().compute_confusion_matrix(),
        "by_class": by_class,
        "curves": curves,
    }
