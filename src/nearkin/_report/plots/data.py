"""Plots of the training data: one column against the target."""

from typing import TYPE_CHECKING

import numpy as np

from nearkin._report.plots.canvas import (
    COLORS,
    add_jitter,
    draw_legend,
    draw_points,
    draw_points_by_level,
    format_axis,
    set_percent_formatter,
    to_float_array,
)
from nearkin._serialization import State

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_column_against_target(axes: "Axes", plot_data: State) -> None:
    """Draw a panel from `build_column_panels` or `build_split_plot` as a scatter plot or stacked bars.

    A categorical variable always goes on the y axis, where its labels fit.
    """
    if "shares" in plot_data:
        _draw_stacked_bars(axes, plot_data)
        return
    x_series, y_series = (
        (plot_data["x"], plot_data["y"]) if plot_data["x"]["levels"] is None else (plot_data["y"], plot_data["x"])
    )
    x = to_float_array(x_series)
    y = to_float_array(y_series) if y_series["levels"] is None else add_jitter(to_float_array(y_series))
    if "colour" in plot_data:
        draw_legend(axes, draw_points_by_level(axes, x, y, plot_data["colour"]))
    elif plot_data["y"]["levels"] is not None:
        draw_points_by_level(axes, x, y, plot_data["y"])
    else:
        draw_points(axes, x, y)
    format_axis(axes.xaxis, x_series, max_ticks=6 if y_series["levels"] is None else 5)
    format_axis(axes.yaxis, y_series)


def _draw_stacked_bars(axes: "Axes", plot_data: State) -> None:
    """Draw one horizontal bar for each level of the column, divided by class fraction."""
    fractions = to_float_array(plot_data["shares"]).reshape(
        len(plot_data["x"]["levels"]), len(plot_data["y"]["levels"])
    )
    starts = np.cumsum(fractions, axis=1) - fractions
    bars = [
        axes.barh(range(len(fractions)), widths, height=0.7, left=lefts, color=color, edgecolor="white")
        for widths, lefts, color in zip(fractions.T, starts.T, COLORS, strict=False)
    ]
    format_axis(axes.xaxis, {"name": f"share of each {plot_data['y']['name']}"}, max_ticks=5)
    format_axis(axes.yaxis, plot_data["x"])
    set_percent_formatter(axes.xaxis, decimals=None)
    axes.set_xlim(0, 1)
    draw_legend(axes, list(zip(bars, plot_data["y"]["levels"], strict=True)))
