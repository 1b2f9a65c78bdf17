"""Effects of columns on the size of the error, such as a category that is noisier than the others.

Each is a random effect on the scale of the absolute errors, which are modeled as gamma distributed. Columns are added
by forward selection, while the best Bayes factor exceeds a threshold proportional to the number of candidates.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._serialization import BoolArray, FloatArray, IntArray, State, read_state_array, require_valid_entry

MAX_COLUMNS = 256  # candidate columns
MAX_EFFECTS = 4
MAX_LEVELS = 200  # A column with more distinct values is cut into quantile bins.
BIN_COUNT = 6
PRIOR_ROW_COUNTS = (3.0, 12.0, 50.0)  # candidate strengths of the prior that each bin's scale is 1
MIN_LOG_BAYES_FACTOR = 3.0
MAX_ERROR_RATIO = 8.0  # clips error / mean error, so that one outlier cannot select a column


@dataclass(frozen=True)
class NoiseEffect:
    """The log of a multiplier of the error scale, as a function of one column's value."""

    column_index: int
    knots: FloatArray  # (n_knots,), ascending: the levels, or the medians of the bins
    log_scales: FloatArray  # (n_knots + 1,); the last is for a missing value
    has_levels: bool  # If True, a value that is not a knot has no effect. If False, the knots are interpolated.

    def get_log_scales(self, features: FloatArray) -> FloatArray:
        """Return the log scale for each row of `features`, which has shape (n_rows, n_columns)."""
        values = features[:, self.column_index]
        log_scales = np.interp(values / 2, self.knots / 2, self.log_scales[:-1])  # Halving prevents overflow.
        if self.has_levels:
            log_scales *= np.isin(values, self.knots)
        return np.where(np.isnan(values), self.log_scales[-1], log_scales)

    def to_state(self) -> State:
        return {
            "column": self.column_index,
            "knots": self.knots,
            "log_scales": self.log_scales,
            "has_levels": self.has_levels,
        }

    @classmethod
    def from_state(cls, state: State, column_count: int) -> Self:
        knots = read_state_array(state, "knots", (None,))
        require_valid_entry(
            type(state["column"]) is int and 0 <= state["column"] < column_count and len(knots), "noise_effects"
        )
        return cls(
            state["column"], knots, read_state_array(state, "log_scales", (len(knots) + 1,)), bool(state["has_levels"])
        )


class BinnedColumns:
    """The holdout's columns, binned once by level or quantile and reused by every cross-validation fold."""

    def __init__(self, features: FloatArray, column_indices: list[int]) -> None:
        self._features = features
        self._zero_effects: list[NoiseEffect] = []
        self._bins: list[IntArray] = []
        for column_index in column_indices[:MAX_COLUMNS]:
            is_present = ~np.isnan(features[:, column_index])
            values = features[is_present, column_index]
            knots, present_bins, counts = np.unique(values, return_inverse=True, return_counts=True)
            if not len(knots):
                continue
            if has_levels := len(knots) <= min(MAX_LEVELS, len(values) / 5):
                self._add_column(column_index, knots, is_present, present_bins, has_levels=True)
            if len(knots) > BIN_COUNT or not has_levels:
                quantile_bins = (np.cumsum(counts) - counts) * BIN_COUNT // len(values)
                present_bins = np.unique(quantile_bins, return_inverse=True)[1][present_bins]
                sizes = np.bincount(present_bins)
                medians = np.sort(values)[np.cumsum(sizes) - 1 - sizes // 2]
                self._add_column(column_index, medians, is_present, present_bins, has_levels=False)

    def _add_column(
        self, column_index: int, knots: FloatArray, is_present: BoolArray, bins: IntArray, *, has_levels: bool
    ) -> None:
        """Register one candidate binning. `bins` covers the `is_present` rows; the others get the missing-value bin."""
        self._zero_effects.append(NoiseEffect(column_index, knots, np.zeros(len(knots) + 1), has_levels))
        self._bins.append(np.full(len(is_present), len(knots)))
        self._bins[-1][is_present] = bins

    def fit_effects(self, errors: FloatArray, row_indices: IntArray, rows_per_unit: float) -> tuple[NoiseEffect, ...]:
        """Select and fit up to `MAX_EFFECTS` noise effects, by forward selection on the Bayes factor.

        `errors` has the absolute errors of the rows at `row_indices`. `rows_per_unit` rows count as one independent
        observation.
        """
        effects: list[NoiseEffect] = []
        if not self._bins or not errors.any():
            return ()
        sizes = np.array([len(effect.log_scales) for effect in self._zero_effects])
        starts = np.cumsum(sizes) - sizes
        bins = np.concatenate(
            [column_bins[row_indices] + start for column_bins, start in zip(self._bins, starts, strict=True)]
        )
        counts, priors = np.bincount(bins, minlength=sizes.sum()), np.array(PRIOR_ROW_COUNTS)[:, None]
        for _ in range(MAX_EFFECTS):
            ratios = np.minimum(errors / errors.mean(), MAX_ERROR_RATIO)
            ratios /= ratios.mean()
            shape = 1 / (max(ratios.var(), 0.5) * rows_per_unit)
            shapes = priors + shape * counts
            rates = priors + shape * np.bincount(bins, np.tile(ratios, len(sizes)), sizes.sum())
            # The marginal likelihood under a Gamma(prior, prior) inverse scale, over that of a scale of 1.
            log_bayes_factors = (
                _compute_log_gamma(shapes)
                - _compute_log_gamma(priors)
                + priors * np.log(priors)
                - shapes * np.log(rates)
            )
            log_bayes_factors = np.add.reduceat(log_bayes_factors + rates - priors, starts, axis=1)
            if log_bayes_factors.max() < MIN_LOG_BAYES_FACTOR + math.log(len(sizes)):
                break
            prior_index, best_index = np.unravel_index(log_bayes_factors.argmax(), log_bayes_factors.shape)
            log_scales = np.log(rates / shapes)[
                prior_index, starts[best_index] : starts[best_index] + sizes[best_index]
            ]
            zero_effect = self._zero_effects[best_index]
            effects.append(NoiseEffect(zero_effect.column_index, zero_effect.knots, log_scales, zero_effect.has_levels))
            errors = errors / np.exp(effects[-1].get_log_scales(self._features)[row_indices])
        return tuple(effects)


def _compute_log_gamma(values: FloatArray) -> FloatArray:
    """Return log(gamma(values)) - log(2 * pi) / 2 by Stirling's series, accurate to 1e-5 for `values` >= 3.

    The constant cancels in a Bayes factor. This spares a classic fit the time to import SciPy.
    """
    return (values - 0.5) * np.log(values) - values + 1 / (12 * values) - 1 / (360 * values**3)
