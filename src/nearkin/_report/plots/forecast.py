"""The plots of a forecast: a series with its band, its analogues, and the backtest's error by horizon."""

from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._report.plots.canvas import (
    COLORS,
    FOREGROUND_COLOR,
    LINE_STYLES,
    MUTED_COLOR,
    draw_legend,
    format_axis,
    to_float_array,
)
from nearkin._serialization import FloatArray, State

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MARKED_POINTS = 30
BAND_COLOR = "#d4e7f2"


def draw_forecast(axes: "Axes", overlay: State, band_label: str) -> None:
    """Draw the history and the forecast in a result of `compute_overlay`."""
    history, forecast, band = _draw_series(axes, overlay, len(overlay["history"]))
    _format_axes(axes, overlay)
    draw_legend(axes, [(history, "history"), (forecast, "forecast"), (band, band_label)])


def draw_analogues(axes: "Axes", overlay: State, labels: list[str]) -> None:
    """Draw the series' last window and its forecast, under the analogues, which `labels` names."""
    _draw_series(axes, overlay, overlay["window_length"])
    lines = [
        _draw_line(axes, overlay["times"][-len(values) :], values, color=color, linestyle=style, linewidth=1.1)
        for values, color, style in zip(overlay["analogues"], COLORS[1:], LINE_STYLES[1:], strict=False)
    ]
    _format_axes(axes, overlay)
    draw_legend(axes, list(zip(lines, labels, strict=True)))


def draw_backtest(axes: "Axes", steps: list[State], naive_name: str) -> None:
    """Draw the mean absolute errors in a summary's "errors_by_horizon"."""
    from matplotlib.ticker import MaxNLocator

    horizons, errors, naive_errors = (
        to_float_array([step[key] for step in steps]) for key in ("horizon", "mae", "naive_mae")
    )
    line = _draw_line(axes, horizons, errors, color=COLORS[0], has_markers=True)
    naive_line = _draw_line(axes, horizons, naive_errors, color=COLORS[4], linestyle="--", has_markers=True)
    axes.set_ylim(0, 1.1 * np.nanmax([errors, naive_errors]) or 1)
    format_axis(axes.xaxis, {"name": "periods ahead"})
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    format_axis(axes.yaxis, {"name": "mean absolute error"})
    draw_legend(axes, [(line, "this forecast"), (naive_line, naive_name)])


def _draw_series(axes: "Axes", overlay: State, history_length: int) -> tuple[Any, Any, Any]:
    """Draw the last `history_length` values, the forecast and its band, and return their legend handles."""
    history = overlay["history"][-history_length:]
    times = overlay["times"][-history_length - len(overlay["prediction"]) :]
    has_markers, future_times = len(times) <= MAX_MARKED_POINTS, times[history_length - 1 :]
    prediction, lower, upper = (np.append(history[-1], overlay[key]) for key in ("prediction", "lower", "upper"))
    style: State = {"has_markers": has_markers, "linewidth": 1.6 if len(times) < 150 else 0.9}
    axes.axvline(future_times[0], color=MUTED_COLOR, linewidth=0.8)
    band = axes.fill_between(future_times, lower, upper, color=BAND_COLOR, linewidth=0)
    forecast_line = _draw_line(axes, future_times, prediction, color=COLORS[0], **style)
    return _draw_line(axes, times[:history_length], history, color=FOREGROUND_COLOR, **style), forecast_line, band


def _draw_line(axes: "Axes", x: FloatArray, y: FloatArray, has_markers: bool = False, **style: Any) -> Any:
    """Draw a line with gaps at NaN. A value between two gaps always gets a marker, or it would be invisible."""
    is_missing = np.pad(np.isnan(y), 1, constant_values=True)
    is_marked = (is_missing[:-2] & is_missing[2:]) | (has_markers and len(y) <= MAX_MARKED_POINTS)
    marker_style: State = {"marker": "o", "markersize": 2.8, "markevery": is_marked.tolist()} if is_marked.any() else {}
    return axes.plot(x, y, **style, **marker_style)[0]


def _format_axes(axes: "Axes", overlay: State) -> None:
    format_axis(axes.xaxis, overlay["x"])
    format_axis(axes.yaxis, overlay["y"])
