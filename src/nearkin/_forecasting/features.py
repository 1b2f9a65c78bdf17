"""The features of a window, for the pooled correction and the search. All are float32, and free of the series' unit."""

import numpy as np

from nearkin._forecasting.extrapolator import Extrapolator
from nearkin._forecasting.smoothing import TrendKind
from nearkin._serialization import FloatArray

SHAPE_SIZE = 12  # coordinates of a window's shape; a longer window is averaged in blocks


def compute_path_features(extrapolator: Extrapolator) -> FloatArray:
    """Return differences between estimates of the path, (n, horizon, n_features). All but the first are seasonal."""
    seasons, last_means = extrapolator.seasons, extrapolator.last_cycles.mean(axis=1, keepdims=True)
    paths = [
        extrapolator.smoothing.theta_differences * extrapolator.seasonal_factors,
        seasons.effects,
        seasons.recent - seasons.unshrunk,
        seasons.long_run - seasons.unshrunk,
        seasons.unshrunk - seasons.effects,
        extrapolator.mode_differences,
        (extrapolator.naive_forecasts - last_means - seasons.unshrunk)
        * np.minimum(10 * extrapolator.seasonal_factors, 1),
    ]
    return (np.stack(paths, axis=2) / extrapolator.scales[:, None, None]).astype(np.float32)


def compute_level_features(extrapolator: Extrapolator, history_length: int) -> FloatArray:
    """Return other estimates of the level, as differences from the ensemble's, and slopes per cycle.

    The first four are the most informative. The last grows with the level, so that it can stand for a growth rate.
    """
    smoothing, scales = extrapolator.smoothing, extrapolator.scales[:, None]
    recent, levels = smoothing.filled[:, ::-1], smoothing.levels[:, None]
    spans = np.minimum(2 ** np.arange(history_length.bit_length()), history_length)
    sums = np.cumsum(recent, axis=1)[:, np.minimum(spans, recent.shape[1]) - 1]
    means = (sums + np.maximum(spans - recent.shape[1], 0) * recent[:, -1:]) / spans  # padded with the first level
    slow_levels = smoothing.flat_levels[:, [5, 1, 3, 7]]
    differences = np.column_stack([means[:, :1], slow_levels, means[:, 1:], recent.max(axis=1)]) - levels
    kinds = [TrendKind.DRIFT, TrendKind.DAMPED, TrendKind.SLOW, TrendKind.LOCAL]
    slopes = smoothing.slopes[:, kinds] * extrapolator.cycle_length
    features = np.hstack([differences[:, :2], slopes, differences[:, 2:]]) / scales
    sizes = 3 * extrapolator.is_non_negative[:, None] * np.tanh(np.abs(levels) / scales / 20)
    return np.hstack([features, sizes]).astype(np.float32)


def compute_descriptors(extrapolator: Extrapolator) -> FloatArray:
    """Return what kind of series each is: how quickly its level moves, its trend, season, length and noise."""
    smoothing, scales, sizes = extrapolator.smoothing, extrapolator.scales, extrapolator.season_sizes
    descriptors = [
        smoothing.level_gains,
        smoothing.trend_weights[:, TrendKind.NONE],
        smoothing.trend_weights[:, TrendKind.DRIFT],
        np.tanh(smoothing.slopes[:, TrendKind.DRIFT] * extrapolator.cycle_length / scales),
        sizes / (sizes + extrapolator.errors),
        np.log(extrapolator.known_counts),
        np.log(smoothing.errors / extrapolator.long_run_changes + 0.05),
        np.log(scales / (np.abs(smoothing.levels) + scales) + 1e-3),
        np.log(scales / extrapolator.long_run_changes + 0.05),
    ]
    return np.column_stack(descriptors).astype(np.float32)


def compute_shapes(extrapolator: Extrapolator, length: int) -> FloatArray:
    """Return the last `length` seasonally adjusted values around the level, as SHAPE_SIZE block means.

    They are compressed, so that one outlier does not decide the distance.
    """
    smoothing = extrapolator.smoothing
    recent = smoothing.filled[:, np.maximum(np.arange(-length, 0), -smoothing.filled.shape[1])]
    starts = np.arange(SHAPE_SIZE) * length // SHAPE_SIZE
    means = np.add.reduceat(recent, starts, axis=1) / np.maximum(np.diff(starts, append=length), 1)
    return np.arcsinh((means - smoothing.levels[:, None]) / extrapolator.scales[:, None]).astype(np.float32)
