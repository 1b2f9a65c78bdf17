"""`Extrapolator`: the forecast of each history from its own level, trend and seasons."""

import numpy as np

from nearkin._forecasting.seasonality import Profile, decompose_histories
from nearkin._forecasting.smoothing import smooth_histories
from nearkin._serialization import FloatArray

MULTIPLICATIVE_LOG_PRIOR = 1.0  # the prior log odds of multiplicative seasons over additive ones
MODE_TEMPERATURE = 0.25  # the exponent of their likelihoods
SCALE_MEMORY, ERROR_MEMORY = 3, 12  # in cycles of the shortest season
# A scale is the recent change over a cycle, kept within these multiples of the one-step error. Otherwise it would be
# zero for an exact cycle, and large for an exact line.
MIN_SCALE_RATIO, MAX_SCALE_RATIO = 0.5, 6
OPEN_PRIOR_ODDS = 300
SPREAD_EXPONENT, MIN_SPREAD_FACTOR = 0.7, 0.05  # Errors grow with the seasonal factor: as its root for counts.
_TINY = 1e-12


class Extrapolator:
    """Histories with their decompositions and extrapolations, all in `units`: each history's mean absolute value."""

    def __init__(
        self, histories: FloatArray, season_lengths: tuple[int, ...], priors: list[FloatArray], horizon: int
    ) -> None:
        """`histories` (n, n_periods) end with a known value. `priors` has each season's multiplicative effects."""
        is_known = ~np.isnan(histories)
        self.known_counts, self.is_non_negative = is_known.sum(axis=1), np.nanmin(histories, axis=1) >= 0
        self.units = np.abs(histories).sum(axis=1, where=is_known) / self.known_counts
        self.histories = histories / np.where(self.units > 0, self.units, 1)[:, None]
        self.cycle_length = min(season_lengths, default=1)

        # Seasons are estimated both as factors and as offsets, and the two are mixed by how well they fit.
        priors = [prior * self.is_non_negative[:, None] for prior in priors]
        multiplicative = decompose_histories(self.histories, season_lengths, priors, is_multiplicative=True)
        mean_levels = np.average(multiplicative.adjusted, axis=1, weights=multiplicative.weights)
        priors = [prior * mean_levels[:, None] for prior in priors]
        additive = decompose_histories(self.histories, season_lengths, priors, is_multiplicative=False)
        log_ratios = np.log((additive.errors + _TINY) / (multiplicative.errors + _TINY))
        log_odds = MULTIPLICATIVE_LOG_PRIOR + MODE_TEMPERATURE * self.known_counts * log_ratios
        shares = (self.is_non_negative * (1 + np.tanh(log_odds / 2)) / 2)[:, None]
        self.smoothing = smooth_histories(
            shares * multiplicative.adjusted + (1 - shares) * additive.adjusted,
            shares * multiplicative.weights + (1 - shares) * additive.weights,
            self.is_non_negative,
            horizon,
            ERROR_MEMORY * max(self.cycle_length, 3),
        )
        self.trends = np.maximum(self.smoothing.forecasts, np.where(self.is_non_negative, 0, -np.inf)[:, None])

        factors = np.ones((len(Profile._fields), len(histories), horizon))
        offsets, self.season_sizes = np.zeros(factors.shape), np.zeros(len(histories))
        for relative, absolute in zip(multiplicative.profiles, additive.profiles, strict=True):
            phases = np.arange(horizon) % relative.effects.shape[1]
            factors *= np.maximum(1 + np.array(relative)[:, :, phases], 0)
            offsets += np.array(absolute)[:, :, phases]
            self.season_sizes += np.abs(absolute.effects).mean(axis=1)
        # The naive forecast repeats the longest season that the shortest divides: for days, a week and not a year.
        naive_lag = max((length for length in season_lengths if length % self.cycle_length == 0), default=1)
        cycles, phases = _split_cycles(self.histories, naive_lag), np.arange(horizon) % naive_lag
        last_values = np.take_along_axis(cycles, np.isnan(cycles).argmin(axis=1, keepdims=True), axis=1)[:, 0]
        self.last_cycles = np.where(np.isnan(last_values), self.histories[:, -1:], last_values)
        self.naive_forecasts = self.last_cycles[:, phases]

        self.zero_shares = (self.histories == 0).sum(axis=1) / self.known_counts
        open_shares = _estimate_open_shares(cycles, self.zero_shares)[:, phases]
        seasons = shares * (factors - 1) * self.trends + (1 - shares) * offsets
        self.seasons = Profile(*(open_shares * (self.trends + seasons) - self.trends))  # each (n, horizon)
        self.seasonal_factors = open_shares * (1 + shares * (factors[0] - 1))
        self.mode_differences = (
            (offsets[0] - (factors[0] - 1) * self.trends) * self.is_non_negative[:, None] * open_shares
        )

        # In-sample errors are too small by the parameters that were fitted, and one or two values show none.
        self.errors = self.smoothing.errors * (1 + (2 + self.cycle_length) / self.known_counts)
        self.errors += 0.4 / self.known_counts**2.5
        changes = _compute_absolute_changes(self.histories, self.cycle_length)
        self.long_run_changes = _average_changes(changes, 1)
        recent_changes = _average_changes(changes, 1 - 1 / (SCALE_MEMORY * max(self.cycle_length, 2)))
        self.scales = recent_changes.clip(MIN_SCALE_RATIO * self.errors, MAX_SCALE_RATIO * self.errors)

    def estimate_spreads(self) -> FloatArray:
        """Return the expected absolute errors (n, horizon), from the noise, the level's drift and the slope's error."""
        steps, gains = np.arange(self.trends.shape[1]), self.smoothing.level_gains[:, None]
        variances = 1 + steps * gains**2 + (steps + 1) ** 2 * gains / self.known_counts[:, None]
        return (
            self.errors[:, None]
            * np.sqrt(variances)
            * np.maximum(self.seasonal_factors, MIN_SPREAD_FACTOR) ** SPREAD_EXPONENT
        )


def _compute_absolute_changes(histories: FloatArray, lag: int) -> FloatArray:
    """Return the absolute changes over `lag` periods, or over one in a history that has no two of those."""
    changes, seasonal_changes = np.abs(np.diff(histories, axis=1, prepend=np.nan)), np.full(histories.shape, np.nan)
    seasonal_changes[:, lag:] = np.abs(histories[:, lag:] - histories[:, :-lag])
    return np.where((~np.isnan(seasonal_changes)).sum(axis=1, keepdims=True) > 1, seasonal_changes, changes)


def _average_changes(changes: FloatArray, decay: float) -> FloatArray:
    """Return the exponentially weighted mean of the known `changes`, or a tenth of the unit if none is known."""
    weights = decay ** np.arange(changes.shape[1])[::-1]
    totals = ~np.isnan(changes) @ weights
    return np.where(totals > 0, np.nan_to_num(changes) @ weights / np.maximum(totals, 1e-300), 0.1) + _TINY


def _split_cycles(histories: FloatArray, length: int) -> FloatArray:
    """Return `histories` as (n, n_cycles, length), with the latest cycle first."""
    cycles = np.pad(histories, ((0, 0), (-histories.shape[1] % length, 0)), constant_values=np.nan)
    return cycles.reshape(len(histories), -1, length)[:, ::-1]


def _estimate_open_shares(cycles: FloatArray, zero_shares: FloatArray) -> FloatArray:
    """Return the probability (n, cycle_length) that each phase's latest run of zeros is chance and not a closure."""
    is_zero = cycles == 0
    run_lengths = (np.logical_and.accumulate(is_zero | np.isnan(cycles), axis=1) & is_zero).sum(axis=1)
    odds = OPEN_PRIOR_ODDS * zero_shares[:, None] ** run_lengths
    return np.where(run_lengths > 0, odds / (1 + odds), 1)
