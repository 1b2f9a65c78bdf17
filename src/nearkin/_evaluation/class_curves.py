"""One-vs-rest threshold metrics of a class: ROC and precision-recall curves, decile lift and F1."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._core.scores import round_probabilities
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import BoolArray, FloatArray, State

DEFAULT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
RARE_CLASS_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.02)  # Each is listed only if it exceeds prevalence / 4.
# Candidates have two significant digits, so that the displayed threshold is exactly the one that was scored.
CANDIDATE_THRESHOLDS = np.concatenate([np.arange(10, 100) / scale for scale in (10_000, 1000, 100)])
MAX_CURVE_POINTS = 300


@dataclass(frozen=True)
class ThresholdCurve:
    """The weighted recall and false positive rate of one class at every distinct probability threshold."""

    probabilities: FloatArray  # (n_thresholds,): the distinct predicted probabilities, in descending order
    recall: FloatArray  # (n_thresholds + 1,): 0, then the recall with each of `probabilities` as the threshold
    false_positive_rate: FloatArray  # aligned with `recall`
    prevalence: float  # the class's fraction of the total weight

    @classmethod
    def from_probabilities(cls, probabilities: FloatArray, is_positive: BoolArray, weights: FloatArray) -> Self:
        """Compute the curve from three `(n_rows,)` arrays. `is_positive` must contain both True and False."""
        # Imported here, so that evaluating a regressor from the command line does not import scikit-learn.
        from sklearn.metrics import roc_curve

        false_positive_rate, recall, thresholds = roc_curve(
            is_positive, round_probabilities(probabilities), sample_weight=weights, drop_intermediate=False
        )
        return cls(thresholds[1:], recall, false_positive_rate, float(np.average(is_positive, weights=weights)))

    @cached_property
    def predicted_fraction(self) -> FloatArray:
        """The fraction of the total weight that is predicted positive, aligned with `recall`."""
        return self.prevalence * self.recall + (1 - self.prevalence) * self.false_positive_rate

    @property
    def precision(self) -> FloatArray:
        """The precision with each of `probabilities` as the threshold."""
        return self.prevalence * self.recall[1:] / self.predicted_fraction[1:]

    def compute_roc_auc(self) -> float:
        from sklearn.metrics import auc

        return float(auc(self.false_positive_rate, self.recall))

    def compute_average_precision(self) -> float:
        """Return scikit-learn's `average_precision_score`, without validating and sorting the rows again."""
        return float(np.average(self.precision, weights=np.diff(self.recall)))

    def sample_curve_points(self) -> State:
        """Return up to `MAX_CURVE_POINTS` points of the ROC and precision-recall curves, as parallel lists.

        A longer curve is sampled at even steps of recall + false positive rate. The origin is omitted.
        """
        recall, false_positive_rate = self.recall, self.false_positive_rate
        point_indices = np.arange(1, len(recall))
        if len(point_indices) > MAX_CURVE_POINTS:
            steps = np.linspace(0, 2, MAX_CURVE_POINTS)
            point_indices = np.unique(np.searchsorted(recall + false_positive_rate, steps).clip(1, len(point_indices)))
        return {
            "threshold": self.probabilities[point_indices - 1].tolist(),
            "recall": recall[point_indices].tolist(),
            "false_positive_rate": false_positive_rate[point_indices].tolist(),
            "precision": self.precision[point_indices - 1].tolist(),
        }

    def compute_decile_lift(self) -> list[State]:
        """Return the positive rate, lift and cumulative recall of each decile of weight, most probable first.

        Tied rows that straddle a decile boundary are split proportionally, so row order does not matter.
        """
        recall = np.interp(np.linspace(0, 1, 11), self.predicted_fraction, self.recall)
        lifts = (10 * np.diff(recall)).tolist()
        return [
            {
                "decile": decile,
                "share": lift * self.prevalence,
                "lift": lift,
                "cumulative_recall": float(recall[decile]),
            }
            for decile, lift in enumerate(lifts, 1)
        ]

    def build_threshold_table(self) -> list[State]:
        """Return the metrics at the default thresholds and at the candidate threshold with the best F1, ascending.

        Ties in F1 go to the threshold nearest 0.5. A rare class also gets some of `RARE_CLASS_THRESHOLDS`.
        """
        candidate_metrics = [self._score_threshold(float(threshold)) for threshold in CANDIDATE_THRESHOLDS]
        best_threshold = max(
            candidate_metrics, key=lambda metrics: (round(metrics["f1"], 12), -abs(metrics["threshold"] - 0.5))
        )["threshold"]
        thresholds = {
            best_threshold,
            *DEFAULT_THRESHOLDS,
            *(threshold for threshold in RARE_CLASS_THRESHOLDS if threshold > self.prevalence / 4),
        }
        return [
            self._score_threshold(threshold) | {"best_f1": threshold == best_threshold}
            for threshold in sorted(thresholds)
        ]

    def _score_threshold(self, threshold: float) -> State:
        """Return the classification metrics of predicting positive where probability >= `threshold`.

        Precision is None if no row is predicted positive.
        """
        point_index = len(self.probabilities) - np.searchsorted(self.probabilities[::-1], threshold)
        recall, predicted_fraction = float(self.recall[point_index]), float(self.predicted_fraction[point_index])
        true_positive_fraction = self.prevalence * recall
        return {
            "threshold": threshold,
            "predicted_share": predicted_fraction,
            "precision": true_positive_fraction / predicted_fraction if predicted_fraction else None,
            "recall": recall,
            "false_positive_rate": float(self.false_positive_rate[point_index]),
            "f1": 2 * true_positive_fraction / (predicted_fraction + self.prevalence),
        }
