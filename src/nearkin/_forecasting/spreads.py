"""A model of how large each window's errors will be. Conformal calibration then sets the intervals' width."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._forecasting.correction import CorrectionModel
from nearkin._forecasting.extrapolator import MIN_SPREAD_FACTOR
from nearkin._forecasting.pool import Pool
from nearkin._forecasting.windows import Windows
from nearkin._serialization import FloatArray

RIDGE_PENALTY = 200.0
MIN_RATIO, MAX_RATIO = 0.2, 20  # of an error to `Windows.spreads`, which bounds the effect of exact hits and outliers


@dataclass(frozen=True)
class SpreadModel:
    """A ridge regression of the logarithm of the pool's errors over the spreads that their own histories suggest."""

    correction: CorrectionModel  # standardizes the descriptors
    coefficients: FloatArray
    seasonal_exponent: float  # beyond the one in `Windows.spreads`

    @classmethod
    def fit(cls, pool: Pool, correction: CorrectionModel) -> Self:
        windows = pool.windows
        errors = np.abs(pool.continuations - windows.baselines)
        is_known = ~np.isnan(errors) & (windows.spreads > 0)
        ratios = np.divide(errors, windows.spreads, out=np.zeros(errors.shape), where=is_known)
        counts = np.maximum(is_known.sum(axis=1), 1)
        mean_ratios = (ratios.sum(axis=1) / counts).clip(MIN_RATIO, MAX_RATIO)
        features = _build_features(windows, correction)
        weighted = features * is_known.mean(axis=1, keepdims=True)
        gram = weighted.T @ features + RIDGE_PENALTY * np.eye(features.shape[1])
        coefficients = np.linalg.solve(gram, np.log(mean_ratios) @ weighted)

        # The exponent is estimated within windows, by one Newton step of a gamma regression.
        log_factors = _compute_log_factors(windows) * is_known
        log_factors = (log_factors - log_factors.sum(axis=1, keepdims=True) / counts[:, None]) * is_known
        relative_ratios = np.minimum(ratios / mean_ratios[:, None], MAX_RATIO)
        exponent = (log_factors * relative_ratios).sum() / ((log_factors**2).sum() + RIDGE_PENALTY)
        return cls(correction, coefficients, float(exponent))

    def predict_spreads(self, windows: Windows) -> FloatArray:
        """Return the expected size (n_windows, horizon) of the errors, up to a factor for each step."""
        logs = _build_features(windows, self.correction) @ self.coefficients
        return windows.spreads * np.exp(logs[:, None] + self.seasonal_exponent * _compute_log_factors(windows))


def _build_features(windows: Windows, correction: CorrectionModel) -> FloatArray:
    """Return a constant, the descriptors, and a term that keeps growing for the shortest histories."""
    descriptors = correction.standardize_descriptors(windows)
    return np.column_stack([np.ones(len(windows)), descriptors, 5 / np.sqrt(windows.known_counts)])


def _compute_log_factors(windows: Windows) -> FloatArray:
    return np.log(np.maximum(windows.seasonal_factors, MIN_SPREAD_FACTOR))
