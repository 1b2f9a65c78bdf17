"""Scoring of predictions: per-row losses, scores derived from the mean loss, and ranking scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nearkin._serialization import BoolArray, FloatArray, IntArray

MIN_PERIOD_ROWS, MAX_PERIODS = 100, 24


class Scorer(NamedTuple):
    """A per-row loss, and the conversion of its weighted mean to a score, such as the square root for RMSE."""

    compute_losses: Callable[[FloatArray, FloatArray], FloatArray]  # (values, targets) -> a loss for each row
    convert_mean_loss: Callable[[Any], Any] = lambda mean: mean
    higher_is_better: bool = False
    needs_tie_break: bool = False  # whether the score depends on which class wins a tied vote


def _get_true_class_probabilities(values: FloatArray, targets: FloatArray) -> FloatArray:
    return values[np.arange(len(values)), targets.astype(np.int64)]


def _compute_brier_losses(values: FloatArray, targets: FloatArray) -> FloatArray:
    """Return each row's multiclass Brier loss: the squared distance from its probabilities to the one-hot target."""
    return np.einsum("ij,ij->i", values, values) - 2 * _get_true_class_probabilities(values, targets) + 1


def _compute_zero_one_losses(values: FloatArray, targets: FloatArray) -> FloatArray:
    return 1.0 * (values.argmax(axis=1) != targets)


REGRESSION_SCORERS = {
    "rmse": Scorer(lambda values, targets: (values[:, 0] - targets) ** 2, np.sqrt),
    "mae": Scorer(lambda values, targets: np.abs(values[:, 0] - targets)),
}
CLASSIFICATION_SCORERS = {
    "brier": Scorer(_compute_brier_losses),
    "accuracy": Scorer(_compute_zero_one_losses, lambda mean: 1 - mean, higher_is_better=True, needs_tie_break=True),
    "log_loss": Scorer(
        lambda values, targets: -np.log(np.maximum(_get_true_class_probabilities(values, targets), 1e-15))
    ),
}


def get_scorers(class_count: int) -> dict[str, Scorer]:
    """Return the classification scorers by name, or the regression ones if `class_count` is 0. The default is first."""
    return CLASSIFICATION_SCORERS if class_count else REGRESSION_SCORERS


def compute_baseline_prediction(targets: FloatArray, weights: FloatArray, class_count: int) -> FloatArray:
    """Return the best constant prediction, of shape (n_outputs,): the weighted mean, or the class frequencies."""
    if class_count:
        return np.bincount(targets.astype(np.int64), weights, class_count) / weights.sum()
    return np.array([np.average(targets, weights=weights)])


def assign_periods(times: FloatArray) -> IntArray:
    """Return each row's period index, from 0, by cutting `times` into intervals with about equal row counts.

    Equal times share a period.
    """
    period_count = np.clip(len(times) // MIN_PERIOD_ROWS, 1, MAX_PERIODS)
    return np.unique(np.searchsorted(np.sort(times), times) * period_count // len(times), return_inverse=True)[1]


def split_periods(
    is_positive: BoolArray, weights: FloatArray, periods: IntArray | None
) -> list[tuple[BoolArray | slice, float]]:
    """Return (row selection, fraction of the score) for each period in which a ranking score is computed.

    Only rows of one period are compared, so that a drifting base rate does not count. A period's fraction is
    proportional to its weight of (positive, negative) pairs divided by its weight of rows. If `periods` is None or no
    period has such a pair, the one selection is all the rows.
    """
    masks = [] if periods is None else [periods == period for period in np.unique(periods)]
    pair_weights = np.array(
        [weights[mask & is_positive].sum() / weights[mask].sum() * weights[mask & ~is_positive].sum() for mask in masks]
    )
    if not pair_weights.any():
        return [(slice(None), 1.0)]
    return [
        (mask, float(weight / pair_weights.sum())) for mask, weight in zip(masks, pair_weights, strict=True) if weight
    ]


def compute_scores(
    values: FloatArray, targets: FloatArray, weights: FloatArray, class_count: int, periods: IntArray | None = None
) -> dict[str, float]:
    """Return every applicable score of the predictions `values`, by name.

    `values` has shape (n_rows, n_outputs), or (n_outputs,) for a constant prediction. With two or more classes present,
    ROC AUC and average precision are included: for the rarer of two classes, or else macro-averaged one-vs-rest. They
    compare only rows with the same index in `periods`.
    """
    values = np.broadcast_to(values, (len(targets), values.shape[-1]))
    scores = {
        name: float(scorer.convert_mean_loss(np.average(scorer.compute_losses(values, targets), weights=weights)))
        for name, scorer in get_scorers(class_count).items()
    }
    if class_count and len(present_classes := np.unique(targets).astype(np.int64)) > 1:
        if len(present_classes) == 2:  # In a binary problem, the rarer class is the positive one.
            present_classes = present_classes[
                [np.argmin([weights[targets == label].sum() for label in present_classes])]
            ]
        for name, scorer in {"auc": compute_roc_auc, "average_precision": compute_average_precision}.items():
            total = sum(
                fraction * scorer(values[selection, label], targets[selection] == label, weights[selection])
                for label in present_classes
                for selection, fraction in split_periods(targets == label, weights, periods)
            )
            scores[name] = float(total / len(present_classes))
    return scores


def compute_midrank_fractions(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return, for each of `values`, the fraction of the total weight on smaller values, with ties counted half."""
    ranks = np.unique(values, return_inverse=True)[1]
    rank_weights = np.bincount(ranks, weights) / weights.sum()
    return (np.cumsum(rank_weights) - rank_weights / 2)[ranks]


def round_probabilities(probabilities: FloatArray) -> FloatArray:
    """Round to 10 decimals, so that probabilities that differ only by a tie-break's perturbation are equal."""
    return probabilities.round(10)


def compute_roc_auc(probabilities: FloatArray, is_positive: BoolArray, weights: FloatArray) -> float:
    """Return the weighted area under the ROC curve, with ties counted half."""
    return np.average(
        compute_midrank_fractions(round_probabilities(probabilities), weights * ~is_positive),
        weights=weights * is_positive,
    )


def compute_average_precision(probabilities: FloatArray, is_positive: BoolArray, weights: FloatArray) -> float:
    """Return the weighted average precision, with tied probabilities as one threshold."""
    ranks = np.unique(-round_probabilities(probabilities), return_inverse=True)[1]
    positive_weights = np.bincount(ranks, weights * is_positive)
    return np.average(np.cumsum(positive_weights) / np.cumsum(np.bincount(ranks, weights)), weights=positive_weights)


def compute_ranking_z_score(
    values: FloatArray, targets: FloatArray, class_count: int, periods: IntArray | None = None
) -> float:
    """Return the z-score of the Spearman correlation between the predictions `values` and `targets`.

    For a class, this is the z-score of its one-vs-rest ROC AUC. The z-scores are pooled over the classes, and over
    `periods` by Stouffer's method. Return 0 if the predictions or targets are constant.
    """
    if periods is not None:
        period_z_scores = [
            compute_ranking_z_score(values[periods == period], targets[periods == period], class_count)
            for period in np.unique(periods)
        ]
        return float(np.sum(period_z_scores) / np.sqrt(len(period_z_scores)))
    ones = np.ones(len(targets))
    true_columns = [1.0 * (targets == label) for label in range(class_count)] or [
        compute_midrank_fractions(targets, ones)
    ]
    z_scores = []
    for predictions, y_true in zip(values.T, true_columns, strict=True):
        ranks = compute_midrank_fractions(round_probabilities(predictions) if class_count else predictions, ones)
        if np.ptp(ranks) and np.ptp(y_true):
            z_scores.append(np.corrcoef(ranks, y_true)[0, 1] * np.sqrt(len(targets) - 1))
    return float(np.mean(z_scores) * np.sqrt(max(1, len(z_scores) - 1))) if z_scores else 0.0
