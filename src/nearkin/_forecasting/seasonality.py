"""Seasonal decomposition of histories: arrays (n_windows, n_periods) that end at the origin and are padded with NaN.

Each season in turn is estimated from the deviations around a local linear trend, and removed.
"""

from typing import NamedTuple

import numpy as np

from nearkin._runtime.jit import kernel
from nearkin._serialization import FloatArray

CYCLE_DECAYS = (0.4, 0.78, 0.95)  # a cycle's weight over the next one's; averaged by how well each has predicted
MIN_SEASONAL_FACTOR = 0.02
FULL_WEIGHT_FACTOR = 0.9  # A period with a lower seasonal factor, such as a closed day, says less about the level.
HUBER_THRESHOLD = 1.3  # in mean absolute residuals
SHRINKAGE_STRENGTH = 0.75  # 1 is the James-Stein estimator
DECAY_TEMPERATURE = 0.5  # the exponent of each decay's likelihood
ITERATION_COUNT = 3
_TINY = 1e-12  # Histories are scaled to a mean absolute value of 1.


class Profile(NamedTuple):
    """Estimates of a season's effect, each (n_windows, season_length). Column 0 is the period after the origin."""

    effects: FloatArray  # shrunk towards the prior
    unshrunk: FloatArray
    recent: FloatArray  # with the fastest of CYCLE_DECAYS
    long_run: FloatArray  # with the slowest


class Decomposition(NamedTuple):
    """Histories without their seasons. A multiplicative effect e stands for a factor of 1 + e."""

    adjusted: FloatArray  # (n_windows, n_periods); meaningless where `weights` is 0
    weights: FloatArray  # (n_windows, n_periods), from 0 for a missing period to 1
    profiles: list[Profile]  # one for each season
    errors: FloatArray  # (n_windows,): the mean absolute residual around the trend and the seasons


def decompose_histories(
    histories: FloatArray, season_lengths: tuple[int, ...], priors: list[FloatArray], *, is_multiplicative: bool
) -> Decomposition:
    """Estimate and remove each season. `priors` has the effects (n_windows, season_length) to shrink each towards."""
    is_known = ~np.isnan(histories)
    adjusted, weights = np.where(is_known, histories, 0.0), is_known.astype(np.float64)
    profiles, errors = [Profile(prior, prior, prior, prior) for prior in priors], np.ones(len(histories))
    # A week of hours includes its days. So it goes first, and the daily season is what has changed in recent days.
    is_nested = all(length % season_lengths[0] == 0 for length in season_lengths)
    for index in range(len(season_lengths))[:: -1 if is_nested else 1]:
        profiles[index], residuals = _estimate_profile(adjusted, weights, priors[index], is_multiplicative)
        errors = errors if index else residuals
        adjusted, weights = _remove_effects(adjusted, weights, profiles[index].effects, is_multiplicative)
    return Decomposition(adjusted, weights, profiles, errors)


def _remove_effects(
    values: FloatArray, weights: FloatArray, effects: FloatArray, is_multiplicative: bool
) -> tuple[FloatArray, FloatArray]:
    """Return `values` without the seasonal `effects`, and their weights."""

    def repeat_cycle(cycle: FloatArray) -> FloatArray:
        return np.tile(cycle, -(-values.shape[1] // cycle.shape[1]))[:, -values.shape[1] :]

    if not is_multiplicative:
        return values - repeat_cycle(effects), weights
    factors = np.maximum(1 + effects, MIN_SEASONAL_FACTOR)
    return values / repeat_cycle(factors), weights * repeat_cycle(np.minimum(factors / FULL_WEIGHT_FACTOR, 1) ** 2)


def _estimate_profile(
    values: FloatArray, weights: FloatArray, prior: FloatArray, is_multiplicative: bool
) -> tuple[Profile, FloatArray]:
    """Estimate one season by backfitting with Huber weights. Return it and each history's mean absolute residual."""
    window_count, season_length = prior.shape
    if values.shape[1] <= season_length + 1:
        return Profile(prior, prior, prior, prior), np.ones(window_count)
    padding = ((0, 0), (-values.shape[1] % season_length, 0))
    values, weights = np.pad(values, padding), np.pad(weights, padding)
    by_cycle = (window_count, -1, season_length)
    known_counts = np.maximum(weights.sum(axis=1), _TINY)
    # Zeros are ordinary values of an intermittent series, so down-weighting its sales would erase its season.
    zero_shares = (weights * (values == 0)).sum(axis=1) / known_counts
    effects, robust_weights = np.zeros_like(prior), weights.reshape(by_cycle)
    ages = np.arange(robust_weights.shape[1])[::-1]
    cycle_weights = np.tile(CYCLE_DECAYS[1] ** ages, (window_count, 1))
    for iteration in range(ITERATION_COUNT):
        half_width = season_length // 2 if iteration else season_length
        trend = smooth_local_linear(*_remove_effects(values, weights, effects, is_multiplicative), half_width)
        amplitudes = np.maximum(trend, 0.01) if is_multiplicative else np.ones(trend.shape)
        deviations = ((values - trend) / amplitudes).reshape(by_cycle)
        if iteration == ITERATION_COUNT - 1:
            cycle_weights = _choose_cycle_weights(deviations, robust_weights)
        effects = _average_cycles(deviations, robust_weights, cycle_weights)
        residuals = deviations - effects[:, None]
        if iteration == ITERATION_COUNT - 2:
            mean_residuals = np.einsum("wcs,wcs->w", robust_weights, np.abs(residuals)) / known_counts
            thresholds = HUBER_THRESHOLD * (1 + 10 * zero_shares) * mean_residuals + _TINY
            robust_weights = robust_weights / np.maximum(np.abs(residuals) / thresholds[:, None, None], 1)

    observation_weights = (robust_weights > 0) * cycle_weights[:, :, None]
    effective_counts = observation_weights.sum(axis=1) ** 2 / ((observation_weights**2).sum(axis=1) + _TINY)
    degrees_of_freedom = known_counts * (1 - 1 / season_length) - season_length
    noise_scales = 1 / (np.maximum(degrees_of_freedom, _TINY) * np.maximum(effective_counts.mean(axis=1), 1))
    differences = np.where(effective_counts > 0, effects - prior, 0)
    weighted_residuals = (np.sqrt(robust_weights) * residuals).reshape(values.shape)
    has_cycles = (degrees_of_freedom > 1)[:, None]
    recent, long_run = (
        _average_cycles(deviations, robust_weights, np.tile(decay**ages, (window_count, 1)))
        for decay in (CYCLE_DECAYS[0], CYCLE_DECAYS[-1])
    )
    estimates = prior + _shrink_by_band(differences, weighted_residuals, noise_scales), effects, recent, long_run
    errors = (weights * amplitudes * np.abs(residuals).reshape(values.shape)).sum(axis=1) / known_counts
    profile = Profile(*(np.where(has_cycles, estimate, prior) for estimate in estimates))
    return profile, np.where(has_cycles[:, 0], errors, 1)


def _average_cycles(deviations: FloatArray, weights: FloatArray, cycle_weights: FloatArray) -> FloatArray:
    """Return the centered weighted mean of `deviations` (n_windows, n_cycles, season_length) over the cycles."""
    totals = np.einsum("wc,wcs->ws", cycle_weights, weights)
    means = np.einsum("wc,wcs,wcs->ws", cycle_weights, weights, deviations) / np.maximum(totals, 1e-300)
    return means - means.mean(axis=1, keepdims=True)


def _choose_cycle_weights(deviations: FloatArray, weights: FloatArray) -> FloatArray:
    """Return weights (n_windows, n_cycles): CYCLE_DECAYS averaged by their errors in predicting each next cycle."""
    decays, cycle_count = np.array(CYCLE_DECAYS)[:, None], deviations.shape[1]
    errors = sum_cycle_errors(deviations, weights, decays[:, 0]) + _TINY
    sharpness = DECAY_TEMPERATURE * weights.sum(axis=(1, 2))[:, None]
    posterior = (errors.min(axis=1, keepdims=True) / errors) ** sharpness
    return posterior @ ((1 - decays) * decays ** np.arange(cycle_count)[::-1])


def _shrink_by_band(effects: FloatArray, residuals: FloatArray, noise_scales: FloatArray) -> FloatArray:
    """Split `effects` into bands from fine to smooth, and shrink each by its noise, as the residuals' band shows it.

    A long season so keeps its smooth shape and loses the noise of single periods. `noise_scales` (n_windows,) converts
    a sum of squared residuals to the variance of an effect.
    """
    shrunk, season_length, width = np.zeros_like(effects), effects.shape[1], 3
    while True:
        is_last = 4 * width > season_length
        smooth_effects = 0 * effects if is_last else compute_moving_average(effects, width, True)
        smooth_residuals = 0 * residuals if is_last else compute_moving_average(residuals, width, False)
        band, residual_band = effects - smooth_effects, residuals - smooth_residuals
        noise = SHRINKAGE_STRENGTH * noise_scales * np.einsum("wt,wt->w", residual_band, residual_band)
        shrunk += band * np.maximum(1 - noise / ((band**2).mean(axis=1) + 1e-30), 0)[:, None]
        if is_last:
            return shrunk
        effects, residuals, width = smooth_effects, smooth_residuals, 3 * width


@kernel
def compute_moving_average(values: FloatArray, width: int, is_cyclic: bool) -> FloatArray:
    """Return the centered mean of `width` periods, which is odd and at most the number of periods.

    Beyond its ends, each row of `values` wraps around if `is_cyclic`, and is otherwise 0.
    """
    period_count, half_width = values.shape[1], width // 2
    averages, padded = np.empty(values.shape), np.zeros(period_count + width)
    for window in range(len(values)):
        for time in range(period_count):
            padded[half_width + time] = values[window, time]
        for time in range(half_width * is_cyclic):
            padded[time] = values[window, period_count - half_width + time]
            padded[half_width + period_count + time] = values[window, time]
        total = 0.0
        for time in range(width):
            total += padded[time]
        for time in range(period_count):
            averages[window, time] = total / width
            total += padded[time + width] - padded[time]
    return averages


@kernel
def smooth_local_linear(values: FloatArray, weights: FloatArray, half_width: int) -> FloatArray:
    """Return the weighted least-squares line through the 2 * half_width + 1 periods around each period, at that period.

    At either end of a history the span keeps its width, and extends further to one side.
    """
    window_count, period_count = values.shape
    trend, sums = np.zeros((window_count, period_count)), np.zeros((period_count + 1, 5))
    for window in range(window_count):
        first = 0
        while first < period_count - 1 and weights[window, first] == 0:
            first += 1
        length = period_count - first
        for time in range(length):
            weight, value = weights[window, first + time], values[window, first + time]
            terms = (weight, weight * time, weight * time * time, weight * value, weight * time * value)
            for index in range(5):
                sums[time + 1, index] = sums[time, index] + terms[index]
        for time in range(length):
            start = max(0, min(time - half_width, length - 2 * half_width - 1))
            stop = min(length, start + 2 * half_width + 1)
            scale = 1 / (sums[stop, 0] - sums[start, 0] + 1e-12)
            mean_time, mean_value = (sums[stop, 1] - sums[start, 1]) * scale, (sums[stop, 3] - sums[start, 3]) * scale
            variance = (sums[stop, 2] - sums[start, 2]) * scale - mean_time * mean_time
            covariance = (sums[stop, 4] - sums[start, 4]) * scale - mean_time * mean_value
            trend[window, first + time] = mean_value + covariance / (max(variance, 0) + 1e-3) * (time - mean_time)
    return trend


@kernel
def sum_cycle_errors(deviations: FloatArray, weights: FloatArray, decays: FloatArray) -> FloatArray:
    """Return the absolute errors (n_windows, n_decays) of predicting each cycle by the decayed mean of earlier ones."""
    window_count, cycle_count, season_length = deviations.shape
    errors, state = np.zeros((window_count, len(decays))), np.zeros((3, season_length))
    sums, totals, phase_errors = state[0], state[1], state[2]
    for window in range(window_count):
        for index in range(len(decays)):
            state.fill(0)
            for cycle in range(cycle_count):
                for phase in range(season_length):
                    deviation, weight = deviations[window, cycle, phase], weights[window, cycle, phase]
                    mean = sums[phase] / (totals[phase] + 1e-300)
                    phase_errors[phase] += weight * (totals[phase] > 0) * abs(deviation - mean)
                    sums[phase] = decays[index] * sums[phase] + weight * deviation
                    totals[phase] = decays[index] * totals[phase] + weight
            for phase in range(season_length):
                errors[window, index] += phase_errors[phase]
    return errors
