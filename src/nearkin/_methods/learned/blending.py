"""Stacking and probability calibration, fitted on the ensemble members' out-of-fold predictions."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar, nnls
from scipy.special import expit

from nearkin._methods.learned.gam.link_functions import encode_targets
from nearkin._methods.learned.predictor import LearnedPredictor, StackingWeights
from nearkin._serialization import FloatArray

STACKING_PRIOR_STRENGTH = 10.0  # shrinkage towards the prior weights, in rows' worth of squared error
INVERSE_TEMPERATURE_PENALTY = 3.0  # coefficient of (inverse_temperature - 1)**2, added to the total log loss
CLASS_PSEUDOCOUNT = 20.0  # rows added to each class when fitting the class multipliers
INVERSE_TEMPERATURE_BOUNDS = 0.5, 4.0
GAM_INDEX, BASELINE_INDEX = -2, -1  # member indices; the metrics and any trees come first
OUTLIER_LOSS_RATIO = 30.0  # A row whose squared error is this multiple of the mean gets half its weight.
LIKELIHOOD_RATIO_THRESHOLD = 3.0  # likelihood-ratio statistic at which the null probability is 1/2
MIN_STACKING_WEIGHT = 0.1  # A metric or tree ensemble with less weight is not worth its cost, and is dropped.


class MemberPredictions(NamedTuple):
    """The ensemble members' predictions for validation rows. Members are the metrics, any trees, GAM and baseline."""

    y_pred: FloatArray  # (n_rows, n_members, n_outputs)
    y_true: FloatArray  # (n_rows,): targets or class indices
    sample_weights: FloatArray

    def take(self, selection: np.ndarray) -> Self:
        return type(self)(*(array[selection] for array in self))

    def compute_error_moments(self, class_count: int) -> FloatArray:
        """Return the weighted mean products of the members' errors, `(n_members, n_members)`, in an arbitrary unit."""
        errors = self.y_pred - encode_targets(self.y_true, class_count)[:, None]
        errors /= np.abs(errors).max() or 1
        squared_errors = (errors[:, :BASELINE_INDEX] ** 2).mean(axis=(1, 2))
        # Down-weight outliers, so that no single row decides.
        weights = self.sample_weights / (1 + squared_errors / (OUTLIER_LOSS_RATIO * squared_errors.mean() + 1e-300))
        errors *= np.sqrt(weights / weights.sum())[:, None, None]
        return np.tensordot(errors, errors, ([0, 2], [0, 2]))

    def compute_stacking_loss(self, predictor: LearnedPredictor) -> float:
        """Fit stacking weights on these rows, and return the stack's weighted sum of scaled squared errors on them."""
        errors = self._fit_stacking_weights(predictor).to_array() @ self.y_pred - encode_targets(
            self.y_true, _get_class_count(predictor)
        )
        return float(self.sample_weights @ ((errors / predictor.gam.target_scale) ** 2).sum(axis=1))

    def prune_members(self, predictor: LearnedPredictor) -> tuple[Self, list[int], bool]:
        """Drop the metrics and trees whose stacking weight is below `MIN_STACKING_WEIGHT`, keeping at least one metric.

        Returns the remaining members' predictions, the remaining metrics' indices by descending weight, and whether the
        trees remain.
        """
        stacking_weights = self._fit_stacking_weights(predictor)
        order = np.argsort(-stacking_weights.metrics, kind="stable")
        metric_indices = order[: max(1, np.count_nonzero(stacking_weights.metrics >= MIN_STACKING_WEIGHT))].tolist()
        tree_indices = len(stacking_weights.metrics) + np.flatnonzero(stacking_weights.trees >= MIN_STACKING_WEIGHT)
        return (
            self._replace(y_pred=self.y_pred[:, [*metric_indices, *tree_indices, GAM_INDEX, BASELINE_INDEX]]),
            metric_indices,
            len(tree_indices) > 0,
        )

    def fit_ensemble(self, predictor: LearnedPredictor) -> LearnedPredictor:
        """Return `predictor` with stacking weights and, for classification, calibration fitted on these rows."""
        stacked = replace(predictor, stacking_weights=self._fit_stacking_weights(predictor))
        return self._fit_temperature_scaling(stacked) if _get_class_count(predictor) and len(self.y_true) else stacked

    def predict(self, predictor: LearnedPredictor) -> FloatArray:
        """Combine `y_pred` with the stacking weights of `predictor`, then calibrate or clip; `(n_rows, n_outputs)`."""
        predictions = predictor.stacking_weights.to_array() @ self.y_pred
        if _get_class_count(predictor):
            return predictor.calibrate_probabilities(predictions)
        return np.clip(predictions, *predictor.gam.prediction_bounds) if predictor.adjusts_targets else predictions

    def _fit_stacking_weights(self, predictor: LearnedPredictor) -> StackingWeights:
        """Return the weights w, non-negative and summing to 1, that minimise a regularised squared error.

            n_rows * w'Lw / min(diag(L)) + STACKING_PRIOR_STRENGTH * |w - w0|^2

        L holds the mean products of the members' errors, so w'Lw is the stack's mean squared error. Dividing by the
        best member's error expresses it in rows of evidence, so with few rows the near-uniform prior w0 dominates.
        Since w sums to 1, the prior is also a quadratic form in w, and one NNLS problem covers both. The result is
        shrunk towards the baseline by `_compute_null_probability`. Without target adjustment only metrics get weight.
        """
        class_count, adjusts_targets = _get_class_count(predictor), predictor.adjusts_targets
        member_count = self.y_pred.shape[1] if adjusts_targets else len(predictor.metrics)
        weights = np.r_[np.ones(self.y_pred.shape[1] - 2), 0.5, 0][:member_count]
        weights /= weights.sum()
        if len(self.y_true):
            error_moments = self.compute_error_moments(class_count)[:member_count, :member_count]
            identity = np.eye(member_count)
            error_moments *= len(self.y_true) / (error_moments.diagonal().min() + 1e-9 * error_moments.trace() + 1e-300)
            prior = STACKING_PRIOR_STRENGTH * (identity - weights) @ (identity - weights).T
            cholesky = np.linalg.cholesky(error_moments + prior + 1e-9 * (1 + error_moments.trace()) * identity)
            # A quadratic form's minimiser on the simplex is the rescaled minimiser on the non-negative cone.
            weights, _ = nnls(
                np.r_[cholesky.T / cholesky.diagonal().min(), np.ones((1, member_count))],
                np.r_[np.zeros(member_count), 1],
            )
            weights /= weights.sum()
            if adjusts_targets:
                weights += _compute_null_probability(
                    len(self.y_true), weights @ error_moments @ weights, error_moments[BASELINE_INDEX, BASELINE_INDEX]
                ) * (identity[BASELINE_INDEX] - weights)
            weights[0] += 1e-6  # Some metric must have weight, since it supplies the neighbours.
        return StackingWeights.from_array(
            np.r_[weights / weights.sum(), [] if adjusts_targets else [0, 0]], len(predictor.metrics)
        )

    def _fit_temperature_scaling(self, predictor: LearnedPredictor) -> LearnedPredictor:
        """Return `predictor` with its `inverse_temperature` and `class_multipliers` fitted on these rows.

        The multipliers match each class's mean probability to its frequency. The inverse temperature minimises the
        penalised log loss.
        """
        one_hot_targets = encode_targets(self.y_true, len(predictor.baseline_prediction))
        weights = self.sample_weights / self.sample_weights.mean()

        def fit_class_multipliers(candidate: LearnedPredictor) -> LearnedPredictor:
            ratios = (weights @ one_hot_targets + CLASS_PSEUDOCOUNT) / (
                weights @ self.predict(candidate) + CLASS_PSEUDOCOUNT
            )
            return replace(candidate, class_multipliers=candidate.class_multipliers * ratios)

        def compute_penalized_log_loss(inverse_temperature: float) -> float:
            likelihoods = (
                self.predict(fit_class_multipliers(replace(predictor, inverse_temperature=inverse_temperature)))
                * one_hot_targets
            ).sum(axis=1)
            return INVERSE_TEMPERATURE_PENALTY * (inverse_temperature - 1) ** 2 - weights @ np.log(likelihoods)

        inverse_temperature = minimize_scalar(
            compute_penalized_log_loss, bounds=INVERSE_TEMPERATURE_BOUNDS, options={"xatol": 1e-3}
        ).x
        return fit_class_multipliers(
            fit_class_multipliers(replace(predictor, inverse_temperature=float(inverse_temperature)))
        )


def _get_class_count(predictor: LearnedPredictor) -> int:
    """Return the number of classes of `predictor`, or 0 for regression."""
    return len(predictor.baseline_prediction) if predictor.gam.link == "softmax" else 0


def _compute_null_probability(row_count: int, loss: float, baseline_loss: float) -> float:
    """Return the probability that the stack's `loss` is below `baseline_loss` only by chance.

    It is a logistic function of the likelihood-ratio statistic `row_count * log(baseline_loss / loss)`.
    """
    likelihood_ratio_statistic = row_count * np.log((baseline_loss + 1e-300) / (max(loss, 0) + 1e-300))
    return float(expit((LIKELIHOOD_RATIO_THRESHOLD - likelihood_ratio_statistic) / 2))
