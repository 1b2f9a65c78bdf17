"""Extrapolation of seasonally adjusted histories by an ensemble of exponential smoothers.

No parameter is optimised. A fixed grid of smoothers runs over each history, and is averaged by tempered likelihood.
"""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from nearkin._runtime.jit import kernel
from nearkin._serialization import BoolArray, FloatArray

LEVEL_GAINS = np.array([0.01, 0.03, 0.07, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.2])  # alpha
# A row for each kind of trend: the share of the history's slope that it starts with, beta / alpha, and the damping phi.
TREND_KINDS = np.array([[0, 0, 1], [1, 0, 1], [1, 0.1, 0.98], [1, 0.35, 0.9], [1, 0.6, 1]])
TREND_LOG_PRIORS = np.array([0, 0.5, 0, 0, -2.5])
TEMPERATURE = 0.8  # the exponent of the Laplace likelihood
LEAD_TEMPERATURE = 3.0  # the same for each error at the lead that overlaps no other
PRIOR_LEAD_COUNT = 250  # With this many errors at the lead, they count half.
THETA_WEIGHT = 0.6  # in the forecast of a history whose trend explains nothing
_TINY = 1e-12  # Histories are scaled to a mean absolute value of 1.


class TrendKind(IntEnum):
    """The rows of TREND_KINDS."""

    NONE = 0
    DRIFT = 1  # the slope of the whole history
    SLOW = 2
    DAMPED = 3
    LOCAL = 4


class Smoothing(NamedTuple):
    """The ensemble's forecasts and its state at each origin. Every array has n_windows rows."""

    forecasts: FloatArray  # (n_windows, horizon)
    theta_differences: FloatArray  # (n_windows, horizon): the likelihood's forecast minus the Theta method's
    levels: FloatArray
    flat_levels: FloatArray  # (n_windows, len(LEVEL_GAINS)): the level of each smoother without a trend
    slopes: FloatArray  # (n_windows, len(TREND_KINDS)), per period
    trend_weights: FloatArray  # (n_windows, len(TREND_KINDS))
    level_gains: FloatArray  # the posterior mean of alpha
    errors: FloatArray  # the recent mean absolute one-step error
    filled: FloatArray  # (n_windows, n_periods): the history, with predictions for its missing periods


def smooth_histories(
    values: FloatArray, weights: FloatArray, is_non_negative: BoolArray, horizon: int, memory: int
) -> Smoothing:
    """Run the ensemble over `values` (n_windows, n_periods). A one-step error counts for about `memory` periods."""
    totals, times = weights.sum(axis=1, keepdims=True), np.arange(values.shape[1])
    centered_times = times - weights @ times[:, None] / totals
    weighted_times = weights * centered_times
    # A few values must not set a trend. The ridge term and the prior against trends both vanish beyond about six.
    known_counts = (weights > 0).sum(axis=1)
    log_priors = TREND_LOG_PRIORS - np.outer(25 / known_counts**2, TREND_KINDS[:, 0])
    initial_slopes = np.einsum("wt,wt->w", weighted_times, values) / (
        np.einsum("wt,wt->w", weighted_times, centered_times) + 60 / known_counts**3
    )
    slope_shares, slope_ratios, dampings = np.repeat(TREND_KINDS, len(LEVEL_GAINS), axis=0).T.copy()
    gains, filled = np.tile(LEVEL_GAINS, len(TREND_KINDS)), values.copy()
    slopes = np.outer(initial_slopes, slope_shares)
    lead = min((horizon + 1) // 2, memory // 6)
    slope_multiples = np.cumsum(TREND_KINDS[:, 2:] ** np.arange(1, horizon + 1), axis=1)
    lead_multiples = np.repeat(slope_multiples[:, lead - 1], len(LEVEL_GAINS))
    parameters = np.array([gains, gains * slope_ratios, dampings, lead_multiples])
    levels, errors, counts = run_smoothers(filled, weights, is_non_negative, slopes, parameters, lead, 1 - 1 / memory)
    by_kind = (len(values), len(TREND_KINDS), len(LEVEL_GAINS))
    levels, slopes, errors = levels.reshape(by_kind), slopes.reshape(by_kind), errors.reshape(2, *by_kind) + _TINY
    errors /= counts[:, :, None, None] + _TINY
    near = _Posterior.from_errors(errors[0], TEMPERATURE * counts[0], log_priors)
    far = _Posterior.from_errors(errors[1], LEAD_TEMPERATURE * counts[1] / lead, log_priors)

    def mix_forecasts(posterior: _Posterior, kind_weights: FloatArray) -> FloatArray:
        mean_levels = (kind_weights * posterior.average_gains(levels)).sum(axis=1, keepdims=True)
        return mean_levels + (kind_weights * posterior.average_gains(slopes)) @ slope_multiples

    # The Theta method is the mean of no trend and a linear one. It hedges against a trend's end, unless the trend
    # explains nearly everything.
    theta_kinds = np.where(np.arange(len(TREND_KINDS)) <= TrendKind.DRIFT, 0.5, 0)
    kind_errors = near.average_gains(errors[0])
    theta_weights = THETA_WEIGHT * (kind_errors.min(axis=1) / kind_errors[:, TrendKind.NONE])[:, None]
    near_forecasts, far_forecasts = (
        mix_forecasts(posterior, (1 - theta_weights) * posterior.kind_weights + theta_weights * theta_kinds)
        for posterior in (near, far)
    )
    # One-step errors favour a smoother that follows short-lived swings. Later steps go by the errors at `lead` steps,
    # if the history is long enough to tell those apart.
    far_weights = np.outer(
        1 - 1 / (1 + (counts[1] / PRIOR_LEAD_COUNT) ** 3), np.sqrt(np.arange(horizon) / lead).clip(0, 1)
    )
    return Smoothing(
        forecasts=near_forecasts + far_weights * (far_forecasts - near_forecasts),
        theta_differences=mix_forecasts(near, near.kind_weights - theta_kinds),
        levels=near.average_all(levels),
        flat_levels=levels[:, TrendKind.NONE],
        slopes=near.average_gains(slopes),
        trend_weights=near.kind_weights,
        level_gains=near.average_all(LEVEL_GAINS),
        errors=near.average_all(errors[0]),
        filled=filled,
    )


class _Posterior(NamedTuple):
    """Weights of the smoothers, which are arrays (n_windows, n_kinds, n_gains)."""

    kind_weights: FloatArray  # (n_windows, n_kinds)
    gain_weights: FloatArray  # given the kind

    @classmethod
    def from_errors(cls, errors: FloatArray, exponents: FloatArray, log_priors: FloatArray) -> Self:
        """Weight each smoother by its mean absolute error to the power of minus `exponents` (n_windows,)."""
        log_likelihoods = -exponents[:, None, None] * np.log(errors)
        maxima = log_likelihoods.max(axis=2)
        gain_weights = np.exp(log_likelihoods - maxima[:, :, None])
        kind_weights = np.exp(maxima - maxima.max(axis=1, keepdims=True) + log_priors) * gain_weights.sum(axis=2)
        return cls(*(weights / weights.sum(axis=-1, keepdims=True) for weights in (kind_weights, gain_weights)))

    def average_gains(self, values: FloatArray) -> FloatArray:
        return (self.gain_weights * values).sum(axis=2)

    def average_all(self, values: FloatArray) -> FloatArray:
        return (self.kind_weights * self.average_gains(values)).sum(axis=1)


@kernel
def run_smoothers(
    values: FloatArray,
    weights: FloatArray,
    is_non_negative: BoolArray,
    slopes: FloatArray,
    parameters: FloatArray,
    lead: int,
    error_decay: float,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Run Holt's damped recursion, updating `slopes` (n_windows, n_smoothers) and filling `values` in place.

    `parameters` has rows of level gains, slope gains, dampings and the slope's multiple at `lead` steps. Return the
    final levels, the discounted sums (2, n_windows, n_smoothers) of absolute errors at 1 and `lead` steps, and their
    counts. In a non-negative history, errors grow with the level, so they are rescaled to the level at the origin.
    """
    (window_count, period_count), smoother_count = values.shape, parameters.shape[1]
    level_gains, slope_gains, dampings, lead_multiples = parameters[0], parameters[1], parameters[2], parameters[3]
    levels, errors = np.zeros((window_count, smoother_count)), np.zeros((2, window_count, smoother_count))
    counts, pending_forecasts = np.zeros((2, window_count)), np.zeros((lead, smoother_count))
    lead_decay = 1 - (1 - error_decay) / 3
    for window in range(window_count):
        history, history_weights = values[window], weights[window]
        level, slope, error, lead_error = levels[window], slopes[window], errors[0, window], errors[1, window]
        first = 0
        while first < period_count - 1 and history_weights[first] == 0:
            first += 1
        for smoother in range(smoother_count):  # Start from the mean of as many periods as the smoother remembers.
            total, value_sum = 1e-300, 0.0
            for time in range(first, min(period_count, first + max(1, int(1 / level_gains[smoother])))):
                total += history_weights[time]
                value_sum += history_weights[time] * (history[time] - slope[smoother] * (time - first + 1))
            level[smoother] = value_sum / total
        local_level, error_scale = level[smoother_count // 2], 1.0
        for time in range(first):
            history[time] = local_level
        for time in range(first, period_count):
            value, weight = history[time], history_weights[time]
            error_scale = 0.3 + abs(local_level) if is_non_negative[window] else 1.0
            error_weight = 1 / error_scale
            for smoother in range(smoother_count):
                step = slope[smoother] * dampings[smoother]
                innovation = weight * (value - level[smoother] - step)
                level[smoother] += step + level_gains[smoother] * innovation
                slope[smoother] = step + slope_gains[smoother] * innovation
                error[smoother] = error_decay * error[smoother] + error_weight * abs(innovation)
            lead_weight, pending = weight * (time - first >= lead), pending_forecasts[time % lead]
            for smoother in range(smoother_count):
                absolute_error = lead_weight * error_weight * abs(value - pending[smoother])
                lead_error[smoother] = lead_decay * lead_error[smoother] + absolute_error
                pending[smoother] = level[smoother] + slope[smoother] * lead_multiples[smoother]
            counts[0, window] = error_decay * counts[0, window] + weight
            counts[1, window] = lead_decay * counts[1, window] + lead_weight
            history[time] = local_level + weight * (value - local_level)
            local_level += 0.3 * (history[time] - local_level)
        for smoother in range(smoother_count):
            error[smoother] *= error_scale
            lead_error[smoother] *= error_scale
    return levels, errors, counts
