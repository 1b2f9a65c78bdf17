"""The expected size of a regressor's error for each query, up to a factor that conformal calibration sets.

It is a product of powers of four diagnostics, times the noise effects of some columns. The diagnostics are the
neighbors' standard deviation, their mean distance, the absolute prediction and the forecast horizon.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from nearkin._core.folds import FOLD_COUNT, assign_folds
from nearkin._core.predictions import FORECAST_HORIZON, MEAN_DISTANCE, NEIGHBOR_STD, Holdout, Prediction
from nearkin._core.uncertainty.noise_effects import BinnedColumns, NoiseEffect
from nearkin._serialization import FloatArray, IntArray, State, read_state_array, require_valid_entry

# One entry per diagnostic, in the order of `_select_diagnostics`.
PRIOR_EXPONENTS = np.array([0.5, 0.2, 0.0, 0.1])
MIN_EXPONENTS = np.array([0.1, 0.1, -1.0, 0.05])
MAX_EXPONENTS = np.array([1.5, 1.5, 1.5, 1.0])
PRIOR_STRENGTH = 10.0  # the prior's precision: about the Fisher information of 40 rows
MAX_ATTENUATION = 2.0


@dataclass(frozen=True)
class ErrorScale:
    """A heteroscedastic model of the absolute error, which normalizes a regressor's nonconformity scores."""

    medians: FloatArray = field(default_factory=lambda: np.ones(4))  # of the diagnostics in the holdout
    # Their 5th percentiles, used as floors: too few rows lie below to show that errors keep falling.
    minima: FloatArray = field(default_factory=lambda: np.zeros(4))
    exponents: FloatArray = field(default_factory=PRIOR_EXPONENTS.copy)
    max_mean_distance: float = math.inf  # the largest mean neighbor distance in the holdout
    max_horizon: float = 0.0  # the longest time between a held-out row and its forecast origin
    noise_effects: tuple[NoiseEffect, ...] = ()
    # The regression slope of targets on predictions. Smoothing shrinks `IMPUTATION_STD` by the same factor.
    attenuation: float = 1.0

    @classmethod
    def from_holdout(cls, holdout: Holdout) -> Self:
        """Return an unfitted scale: the holdout's diagnostic ranges and attenuation, with the prior exponents."""
        diagnostics = _select_diagnostics(holdout.values, holdout.diagnostics)
        minima = np.quantile(diagnostics, 0.05, axis=0)
        medians = [
            np.median(column[column > 0]) if column.any() else 1.0 for column in np.maximum(diagnostics, minima).T
        ]
        max_mean_distance, max_horizon = holdout.diagnostics[:, [MEAN_DISTANCE, FORECAST_HORIZON]].max(axis=0).tolist()
        target_scale, predictions = np.abs(holdout.rows.targets).max() or 1, holdout.values[:, 0]
        centered = (predictions - predictions.mean()) / target_scale
        attenuation = float(
            np.clip(centered @ (holdout.rows.targets / target_scale) / (centered @ centered or 1), 1, MAX_ATTENUATION)
        )
        return cls(
            medians=np.array(medians),
            minima=minima,
            exponents=PRIOR_EXPONENTS,
            max_mean_distance=max_mean_distance or math.inf,
            max_horizon=max_horizon,
            attenuation=attenuation,
        )

    @property
    def median_horizon(self) -> float:
        """The median forecast horizon in the holdout; 0 without a time column."""
        return min(float(self.medians[-1]), self.max_horizon)

    def fit(
        self, holdout: Holdout, units: IntArray, column_indices: list[int], periods: IntArray | None
    ) -> tuple[Self, FloatArray]:
        """Fit the exponents and noise effects, and return the new scale and the holdout's nonconformity scores.

        A row's score is its absolute error divided by an out-of-fold scale. Rows with the same index in `units`, or in
        `periods`, are dependent, so the folds follow the periods if there are several, and otherwise the units.
        `column_indices` are the candidates for noise effects.
        """
        errors, features = np.abs(holdout.values[:, 0] - holdout.rows.targets), holdout.rows.features
        log_diagnostics = self._compute_log_diagnostics(holdout.values, holdout.diagnostics)
        binned_columns = BinnedColumns(features, column_indices)
        rows_per_unit = len(units) / (units.max() + 1)

        def fit_rows(indices: IntArray) -> tuple[Self, FloatArray]:
            """Fit a scale on the rows at `indices`, and return it with every row's scaled absolute error."""
            exponents = _fit_exponents(errors[indices], log_diagnostics[indices], PRIOR_STRENGTH * rows_per_unit)
            ratios = errors / np.exp(log_diagnostics @ exponents)
            effects = binned_columns.fit_effects(ratios[indices], indices, rows_per_unit)
            scale = replace(self, exponents=exponents, noise_effects=effects)
            return scale, ratios / np.exp(scale._sum_noise_effects(features))

        scores, folds = np.empty(len(errors)), assign_folds(units)
        if periods is not None and periods.any():
            folds = periods * FOLD_COUNT // (periods.max() + 1)
        for fold in range(FOLD_COUNT):
            is_in_fold = folds == fold
            scores[is_in_fold] = fit_rows(np.flatnonzero(~is_in_fold))[1][is_in_fold]
        return fit_rows(np.arange(len(errors)))[0], scores

    def predict(self, prediction: Prediction) -> FloatArray:
        """Return each query's relative error scale, of shape (n_queries,)."""
        log_scales = (self._compute_log_diagnostics(prediction.values, prediction.diagnostics) * self.exponents).sum(
            axis=1
        )
        scales = np.exp(log_scales + self._sum_noise_effects(prediction.features))
        # Beyond the validated distances, assume that the error grows in proportion to the distance.
        return scales * np.maximum(1, prediction.diagnostics[:, MEAN_DISTANCE] / self.max_mean_distance)

    def _compute_log_diagnostics(self, values: FloatArray, diagnostics: FloatArray) -> FloatArray:
        """Return the logs of the diagnostics relative to their medians, as (n_queries, 4).

        They are bounded below, because neighbors that agree exactly do not imply zero error.
        """
        selected = _select_diagnostics(values, diagnostics)
        selected[:, -1] = np.minimum(selected[:, -1], self.max_horizon)  # `ForecastErrors` covers longer horizons.
        log_diagnostics = np.log(0.2 + 0.8 * np.maximum(selected, self.minima) / self.medians)
        log_diagnostics[:, -1] *= self.max_horizon > 0
        return log_diagnostics

    def _sum_noise_effects(self, features: FloatArray) -> FloatArray | float:
        """Return each row's total log scale over the noise effects, or the scalar 0 if there are none."""
        return sum((effect.get_log_scales(features) for effect in self.noise_effects), 0.0)

    def to_state(self) -> State:
        return {
            "medians": self.medians,
            "minima": self.minima,
            "powers": self.exponents,
            "max_reach": self.max_mean_distance,
            "max_horizon": self.max_horizon,
            "noise_effects": [effect.to_state() for effect in self.noise_effects],
            "attenuation": self.attenuation,
        }

    @classmethod
    def from_state(cls, state: State, column_count: int) -> Self:
        medians, minima, exponents = (read_state_array(state, name, (4,)) for name in ("medians", "minima", "powers"))
        require_valid_entry((medians > 0).all() and state["max_reach"] > 0 and state["max_horizon"] >= 0, "scale")
        effects = tuple(NoiseEffect.from_state(effect_state, column_count) for effect_state in state["noise_effects"])
        max_mean_distance, max_horizon, attenuation = (
            float(state[name]) for name in ("max_reach", "max_horizon", "attenuation")
        )
        return cls(
            medians=medians,
            minima=minima,
            exponents=exponents,
            max_mean_distance=max_mean_distance,
            max_horizon=max_horizon,
            noise_effects=effects,
            attenuation=attenuation,
        )


def _select_diagnostics(values: FloatArray, diagnostics: FloatArray) -> FloatArray:
    """Return (n_queries, 4): neighbor standard deviation, mean distance, absolute prediction and forecast horizon."""
    columns = (
        diagnostics[:, NEIGHBOR_STD],
        diagnostics[:, MEAN_DISTANCE],
        np.abs(values[:, 0]),
        diagnostics[:, FORECAST_HORIZON],
    )
    return np.column_stack(columns)


def _fit_exponents(errors: FloatArray, log_diagnostics: FloatArray, prior_strength: float) -> FloatArray:
    """Return the bounded MAP exponents, by Fisher scoring, for exponentially distributed absolute `errors`.

    The log of the distribution's scale is linear in `log_diagnostics` (n_rows, 4). The prior is normal, with mean
    `PRIOR_EXPONENTS` and precision `prior_strength`.
    """
    exponents = PRIOR_EXPONENTS
    if not errors.any():
        return exponents
    centered = log_diagnostics - log_diagnostics.mean(axis=0)
    information = centered.T @ centered + prior_strength * np.eye(len(exponents))
    for _ in range(20):
        ratios = errors / np.exp(centered @ exponents)
        ratios = np.minimum(ratios / ratios.mean(), 6)  # Clip, so that one outlier cannot dominate the fit.
        gradient = centered.T @ (ratios / ratios.mean() - 1) - prior_strength * (exponents - PRIOR_EXPONENTS)
        is_free = ~((exponents <= MIN_EXPONENTS) & (gradient < 0) | (exponents >= MAX_EXPONENTS) & (gradient > 0))
        step = np.zeros(len(exponents))
        step[is_free] = np.linalg.solve(information[np.ix_(is_free, is_free)], gradient[is_free])
        exponents = np.clip(exponents + 0.7 * step, MIN_EXPONENTS, MAX_EXPONENTS)
    return exponents
