"""The lines of a series' plot: its history, its forecast, and its leading analogues made comparable with it."""

import numpy as np

from nearkin._forecasting.analogue_grid import AnalogueGrid
from nearkin._forecasting.model import Forecast, ForecastModel
from nearkin._forecasting.time_grid import DAY
from nearkin._serialization import FloatArray, IntArray, State

SEASON_CYCLES = 6  # before a window's end, from which its season is estimated
MAX_HISTORY_LENGTH = 400  # More periods cannot be told apart in a plot, unless the forecast is as long.


def compute_overlay(
    model: ForecastModel, series_index: int, forecast: Forecast, grid: AnalogueGrid, rows: IntArray
) -> State:
    """Return the plot data of one series, with the analogues in `rows` of `grid`. Dates are days since 1970."""
    table = model.series
    periods, values = table.get_history(series_index)
    window_length = min(model.locate_series(series_index)[0].window_length, len(periods))
    length = min(max(MAX_HISTORY_LENGTH, 3 * model.horizon, window_length), len(periods))
    times = table.build_time_column(
        np.full(length + model.horizon, series_index), periods[-length] + np.arange(length + model.horizon)
    )
    has_dates = times.dtype.is_temporal()
    if has_dates:  # as the local clock shows them
        times = (times.dt.replace_time_zone(None) if table.time_zone else times).dt.epoch("ms") / DAY
    series_indices, origins = (
        np.append(series_index, grid.series_indices[rows]),
        np.append(periods[-1], grid.origins[rows]),
    )
    windows = _align_windows(model, series_indices, origins, window_length)
    return {
        "x": {"name": table.time_name, "dates": has_dates},
        "y": {"name": table.target_name},
        "times": times.to_numpy().astype(np.float64),
        "history": values[-length:],
        "is_truncated": length < len(periods),
        "window_length": window_length,
        "analogues": np.hstack(
            [np.maximum(windows, table.panel.lower_bounds[series_index]), grid.adjusted_values[rows]]
        ),
        **{name: array[series_index] for name, array in forecast._asdict().items()},
    }


def _align_windows(model: ForecastModel, series_indices: IntArray, origins: IntArray, length: int) -> FloatArray:
    """Return the windows after the first, as (n - 1, length), with the first one's season, mean and spread."""
    from nearkin._forecasting.seasonality import decompose_histories

    history_length = max(length, SEASON_CYCLES * max(model.season_lengths, default=1))
    histories = model.series.panel.get_values(series_indices, origins + 1 - history_length, history_length)
    units = np.ma.masked_invalid(np.abs(histories)).mean(axis=1, keepdims=True).filled(1)
    units[units == 0] = 1
    priors = [np.zeros((len(origins), season_length)) for season_length in model.season_lengths]
    seasons = np.zeros((len(origins), length))
    for profile in decompose_histories(
        histories / units, model.season_lengths, priors, is_multiplicative=False
    ).profiles:
        seasons += units * profile.effects.take(np.arange(-length, 0), axis=1, mode="wrap")
    windows = np.ma.masked_invalid(histories[:, -length:] - seasons)
    means, spreads = windows.mean(axis=1, keepdims=True), windows.std(axis=1, keepdims=True)
    ratios = (spreads[0] / np.ma.masked_less(spreads, 1e-9 * units)).filled(0)
    return (seasons[0] + means[0] + (windows - means) * ratios).filled(np.nan)[1:]
