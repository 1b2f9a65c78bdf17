"""Scores with standard errors, and paired comparisons of two models on the same rows.

Each score is a smooth function of weighted means, so by the delta method its error is approximately a sum of per-row
influence values. Their spread gives the score's standard error, and the spread of the differences between two models'
influence values gives the standard error of the difference in score.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from nearkin._core.scores import compute_midrank_fractions, get_scorers, round_probabilities, split_periods
from nearkin._serialization import FloatArray, IntArray, State
from nearkin._store.records import StoredRows

PROPORTION_SCORES = ("accuracy", "balanced_accuracy", "auc")
HIGHER_IS_BETTER = (*PROPORTION_SCORES, "r2", "average_precision")
CONFIDENCE_LEVEL = 0.95
MAX_CONFUSION_CLASSES = 200  # With more classes, no confusion matrix is computed.


class ScoreEstimate(NamedTuple):
    """A score with each row's first-order contribution to its sampling error (the empirical influence function)."""

    value: float  # NaN if the score is undefined on these rows
    influence_values: FloatArray  # (n_rows,), summing to 0

    @classmethod
    def from_weighted_mean(cls, values: FloatArray, weights: FloatArray) -> Self:
        """Return the weighted mean of the per-row `values`, with its influence values."""
        normalized_weights = weights / weights.sum()
        mean = float(normalized_weights @ values)
        return cls(mean, normalized_weights * (values - mean))

    @classmethod
    def from_macro_average(cls, estimates: list[Self]) -> Self:
        """Return the unweighted mean of `estimates`, which must be on the same rows."""
        return cls(
            float(np.mean([estimate.value for estimate in estimates])),
            np.mean([estimate.influence_values for estimate in estimates], 0),
        )


class Scorecard:
    """All scores of one model's predictions, with cluster-robust standard errors. Each row group is a cluster."""

    def __init__(self, values: FloatArray, rows: StoredRows, class_count: int, periods: IntArray | None = None) -> None:
        """Score `values`: `(n_rows, n_classes)` probabilities, or `(n_rows, 1)` predictions if `class_count` is 0.

        `periods` has each row's time period. If it is given, the ROC AUC compares only rows of the same period.
        """
        self.values, self.rows, self.class_count = values, rows, class_count
        self._cluster_ids = rows.compute_group_indices()
        self.cluster_count = int(self._cluster_ids.max()) + 1
        losses = {
            name: scorer.compute_losses(values, rows.targets) for name, scorer in get_scorers(class_count).items()
        }
        self.estimates = (
            _estimate_classification_scores(losses, values, rows, periods)
            if class_count
            else _estimate_regression_scores(losses, rows)
        )

    def get_loss(self, score_name: str) -> float:
        """Return the score, negated if higher is better, so that lower is always better."""
        return self.estimates[score_name].value * (-1 if score_name in HIGHER_IS_BETTER else 1)

    def summarize_score(self, score_name: str) -> State:
        """Return the score's "value" and "standard_error", each None if it is undefined."""
        value, influence_values = self.estimates[score_name]
        if not np.isfinite(value):
            return {"value": None, "standard_error": None}
        standard_error = self._compute_standard_error(influence_values)
        if score_name in PROPORTION_SCORES and standard_error is not None and min(value, 1 - value) < 1e-12:
            # A proportion of exactly 0 or 1 would get a standard error of 0.
            standard_error = 1 / (self.cluster_count + 2)
        return {"value": value, "standard_error": standard_error}

    def summarize_scores(self) -> State:
        """Return `summarize_score` for every score, by name."""
        return {score_name: self.summarize_score(score_name) for score_name in self.estimates}

    def run_paired_t_test(self, other: Self, score_name: str) -> State:
        """Compare with `other`, on the same rows, by a two-sided paired t test at `CONFIDENCE_LEVEL`.

        Return this score minus the other's, the standard error of that difference, and a verdict on this model:
        "better", "worse", or "alike" if the difference is not significant.
        """
        difference = self.estimates[score_name].value - other.estimates[score_name].value
        standard_error = self._compute_standard_error(
            self.estimates[score_name].influence_values - other.estimates[score_name].influence_values
        )
        verdict = "alike"
        if standard_error is not None:
            tolerance = 1e-9 * max(abs(self.get_loss(score_name)), np.abs(self.values).max())
            if (
                abs(difference)
                > stdtrit(self.cluster_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * standard_error + tolerance
            ):
                verdict = "better" if self.get_loss(score_name) < other.get_loss(score_name) else "worse"
        return {"difference": difference, "standard_error": standard_error, "verdict": verdict}

    def compute_confusion_matrix(self) -> list[list[int]] | None:
        """Return unweighted row counts, indexed by true class and then by predicted class.

        Return None for regression, or with more than `MAX_CONFUSION_CLASSES` classes.
        """
        if not 0 < self.class_count <= MAX_CONFUSION_CLASSES:
            return None
        flat_indices = self.rows.targets.astype(np.int64) * self.class_count + self.values.argmax(axis=1)
        return np.bincount(flat_indices, minlength=self.class_count**2).reshape(self.class_count, -1).tolist()

    def _compute_standard_error(self, influence_values: FloatArray) -> float | None:
        """Return the cluster-robust standard error from per-row `influence_values`, or None with under 2 clusters."""
        if self.cluster_count < 2:
            return None
        return float(
            np.linalg.norm(np.bincount(self._cluster_ids, influence_values)) / np.sqrt(1 - 1 / self.cluster_count)
        )


def _estimate_regression_scores(losses: dict[str, FloatArray], rows: StoredRows) -> dict[str, ScoreEstimate]:
    """Return RMSE, MAE and R² from the per-row `losses` of each scorer. R² is NaN for a constant target."""
    mse = ScoreEstimate.from_weighted_mean(losses["rmse"], rows.weights)
    variance = ScoreEstimate.from_weighted_mean(
        (rows.targets - np.average(rows.targets, weights=rows.weights)) ** 2, rows.weights
    )
    rmse_value = float(np.sqrt(mse.value))
    r2 = ScoreEstimate(np.nan, variance.influence_values)
    if np.ptp(rows.targets):
        unexplained_fraction = mse.value / variance.value
        r2 = ScoreEstimate(
            1 - unexplained_fraction,
            (unexplained_fraction * variance.influence_values - mse.influence_values) / variance.value,
        )
    rmse = ScoreEstimate(rmse_value, mse.influence_values / (2 * rmse_value or 1))
    return {"rmse": rmse, "mae": ScoreEstimate.from_weighted_mean(losses["mae"], rows.weights), "r2": r2}


def _estimate_classification_scores(
    losses: dict[str, FloatArray], probabilities: FloatArray, rows: StoredRows, periods: IntArray | None
) -> dict[str, ScoreEstimate]:
    """Return the Brier score, accuracy, balanced accuracy, log loss and macro-averaged one-vs-rest ROC AUC.

    `losses` has the per-row losses of each scorer. The AUC is NaN if `rows` has only one class.
    """
    labels, weights, is_correct = rows.targets.astype(np.int64), rows.weights, 1 - losses["accuracy"]
    present_classes, class_weight_totals = np.unique(labels), np.bincount(labels, weights)
    recalls = np.bincount(labels, weights * is_correct)[labels] / class_weight_totals[labels]
    balanced_weights = weights / class_weight_totals[labels] / len(present_classes)
    auc = ScoreEstimate(np.nan, np.zeros(len(rows)))
    if len(present_classes) > 1:
        auc = ScoreEstimate.from_macro_average(
            [
                _estimate_pooled_auc(
                    probabilities[:, label], labels, positive_label=label, weights=weights, periods=periods
                )
                for label in present_classes
            ]
        )
    return {
        "brier": ScoreEstimate.from_weighted_mean(losses["brier"], weights),
        "accuracy": ScoreEstimate.from_weighted_mean(is_correct, weights),
        "balanced_accuracy": ScoreEstimate(
            float(balanced_weights @ is_correct), balanced_weights * (is_correct - recalls)
        ),
        "log_loss": ScoreEstimate.from_weighted_mean(losses["log_loss"], weights),
        "auc": auc,
    }


def _estimate_pooled_auc(
    probabilities: FloatArray, labels: IntArray, positive_label: int, weights: FloatArray, periods: IntArray | None
) -> ScoreEstimate:
    """Return the one-vs-rest ROC AUC of `positive_label`, as a weighted mean of the AUCs within `periods`.

    `probabilities` is that class's `(n_rows,)` column. If `periods` is None, all rows form one period.
    """
    value, influence_values = 0.0, np.zeros(len(labels))
    for selection, fraction in split_periods(labels == positive_label, weights, periods):
        estimate = _estimate_delong_auc(probabilities[selection], labels[selection], positive_label, weights[selection])
        value, influence_values[selection] = value + fraction * estimate.value, fraction * estimate.influence_values
    return ScoreEstimate(value, influence_values)


def _estimate_delong_auc(
    probabilities: FloatArray, labels: IntArray, positive_label: int, weights: FloatArray
) -> ScoreEstimate:
    """Return the weighted one-vs-rest ROC AUC of `positive_label`, with influence values by DeLong's method."""
    probabilities = round_probabilities(probabilities)
    positive_weights = weights * (labels == positive_label)
    negative_weights = weights * (labels != positive_label)
    positive_placement = ScoreEstimate.from_weighted_mean(
        compute_midrank_fractions(probabilities, negative_weights), positive_weights
    )
    negative_placement = ScoreEstimate.from_weighted_mean(
        1 - compute_midrank_fractions(probabilities, positive_weights), negative_weights
    )
    return ScoreEstimate(
        positive_placement.value, positive_placement.influence_values + negative_placement.influence_values
    )
