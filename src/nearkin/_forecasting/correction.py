"""A robust linear model of the baseline's errors, pooled over all series.

It learns what the smoothers cannot: that trends in this panel fade or persist, or that levels revert to their mean.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin._forecasting.pool import Pool, compute_huber_thresholds
from nearkin._forecasting.windows import Windows
from nearkin._runtime.parallel import map_in_threads
from nearkin._serialization import FloatArray, IntArray

RIDGE_PENALTY = 500.0
RIDGE_POWER = 0.7  # The penalty grows with the step, because the errors of neighbouring windows then overlap more.
SEASON_PENALTY = 100.0  # Neighbouring windows reach different phases, so seasonal errors overlap little.
INTERACTION_SCALE = 0.4  # shrinks the coefficients that vary with a descriptor more than the others
INTERACTING_PATH_FEATURES, INTERACTING_LEVEL_FEATURES = 3, 5  # the leading ones; the constant is a level feature
MAX_DESCRIPTOR = 2.5  # standard deviations
IRLS_ITERATIONS = 4
KNOT_RATIO = 1.5  # The model is fitted at horizons that are this far apart, and interpolated between them.


class Corrections(NamedTuple):
    """Corrections of the windows' baselines, each (n_windows, horizon) float32 in their scales."""

    trends: np.ndarray
    seasons: np.ndarray

    @property
    def totals(self) -> FloatArray:
        return self.trends + self.seasons


@dataclass(frozen=True)
class CorrectionModel:
    """A varying-coefficient model: each feature's coefficient is linear in the window's descriptors."""

    descriptor_means: FloatArray
    descriptor_stds: FloatArray
    coefficients: FloatArray  # (horizon, 1 + n_descriptors, n_features)

    @classmethod
    def fit(cls, pool: Pool, n_jobs: int | None) -> Self:
        windows, horizon, count = pool.windows, pool.continuations.shape[1], max(len(pool), 1)
        means = windows.descriptors.sum(axis=0) / count
        stds = np.sqrt(((windows.descriptors - means) ** 2).sum(axis=0) / count + 1e-3)
        gates, thresholds = _build_gates(windows, means, stds), compute_huber_thresholds(windows)
        path_count = windows.path_features.shape[2]
        interacting = np.r_[:INTERACTING_PATH_FEATURES, path_count : path_count + INTERACTING_LEVEL_FEATURES]

        def fit_step(step: int) -> FloatArray:
            rows = np.flatnonzero(~np.isnan(pool.residuals[:, step]))
            features = _build_features(windows, step)[rows]
            scales = 1 / (1.3 * np.abs(features).sum(axis=0) / max(len(rows), 1) + 0.02)
            features *= scales
            interactions = (INTERACTION_SCALE * gates[rows, 1:, None]) * features[:, None, interacting]
            design = np.hstack([features, interactions.reshape(len(rows), (gates.shape[1] - 1) * len(interacting))])
            penalties = np.full(design.shape[1], RIDGE_PENALTY * (step + 1) ** RIDGE_POWER)
            penalties[1:path_count] = SEASON_PENALTY
            solution = _fit_huber_ridge(design, pool.residuals[rows, step], thresholds[rows], penalties)
            coefficients = np.zeros((gates.shape[1], len(scales)), np.float32)
            coefficients[0] = solution[: len(scales)]
            coefficients[1:, interacting] = INTERACTION_SCALE * solution[len(scales) :].reshape(-1, len(interacting))
            return coefficients * scales

        knots = _list_knots(horizon)
        interpolation = np.array([np.interp(np.arange(horizon), knots, row) for row in np.eye(len(knots))], np.float32)
        coefficients = np.tensordot(interpolation.T, np.array(map_in_threads(fit_step, knots.tolist(), n_jobs)), 1)
        return cls(means, stds, coefficients)

    def standardize_descriptors(self, windows: Windows) -> FloatArray:
        return _build_gates(windows, self.descriptor_means, self.descriptor_stds)[:, 1:]

    def predict_corrections(self, windows: Windows) -> Corrections:
        gates = _build_gates(windows, self.descriptor_means, self.descriptor_stds)
        trends, seasons = np.empty((2, len(self.coefficients), len(windows)), np.float32)
        for step, coefficients in enumerate(self.coefficients):
            terms = _build_features(windows, step) * (gates @ coefficients)
            seasons[step] = terms[:, 1 : windows.path_features.shape[2]].sum(axis=1)
            trends[step] = terms.sum(axis=1) - seasons[step]
        return Corrections(trends.T.copy(), seasons.T.copy())


def _list_knots(horizon: int) -> IntArray:
    """Return the 0-based steps at which the model is fitted."""
    knot_count = int(np.log(horizon) / np.log(KNOT_RATIO)) + 2
    return np.unique(np.geomspace(1, horizon, knot_count).round().astype(np.int64)) - 1


def _build_gates(windows: Windows, means: FloatArray, stds: FloatArray) -> FloatArray:
    """Return a constant and the standardized descriptors, as (n_windows, 1 + n_descriptors)."""
    descriptors = ((windows.descriptors - means) / stds).clip(-MAX_DESCRIPTOR, MAX_DESCRIPTOR)
    return np.column_stack([np.ones(len(windows)), descriptors]).astype(np.float32)


def _build_features(windows: Windows, step: int) -> FloatArray:
    """Return the features at `step`: the paths, then a constant and the level features, with the season applied."""
    factors = windows.seasonal_factors[:, step, None].astype(np.float32)
    return np.hstack([windows.path_features[:, step], factors, windows.level_features * factors])


def _fit_huber_ridge(
    design: FloatArray, targets: FloatArray, thresholds: FloatArray, penalties: FloatArray
) -> np.ndarray:
    """Return the ridge solution under Huber's loss, by IRLS. Rows of high leverage are down-weighted, as by Mallows."""
    typical_error = np.abs(targets).mean() if len(targets) else 1
    row_weights = typical_error / np.maximum(np.sqrt(np.einsum("rf,rf->r", design, design) / design.shape[1]), 1)
    residuals, ridge = targets, np.diag(penalties)
    for _ in range(IRLS_ITERATIONS):
        roots = np.sqrt(row_weights / np.maximum(np.abs(residuals), thresholds))
        weighted = design * roots[:, None]
        solution = np.linalg.solve(weighted.T @ weighted + ridge, (roots * targets) @ weighted).astype(np.float32)
        residuals = targets - design @ solution
    return solution
