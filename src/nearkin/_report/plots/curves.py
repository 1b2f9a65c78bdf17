"""The plots of an evaluation: ROC, precision-recall and lift curves, price ratios, and scores by group."""

from typing import TYPE_CHECKING

import numpy as np

from nearkin._report.plots.canvas import (
    COLORS,
    FOREGROUND_COLOR,
    LINE_STYLES,
    MARKERS,
    MUTED_COLOR,
    draw_legend,
    draw_points,
    format_axis,
    format_label,
    set_percent_formatter,
    to_float_array,
)
from nearkin._serialization import State
from nearkin._text.formatting import format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_roc_curves(axes: "Axes", curves: list[State]) -> None:
    """Draw the ROC curve of each class in `curves`, with the chance diagonal."""
    axes.plot([0, 1], [0, 1], color=MUTED_COLOR, linewidth=1)
    lines = [([0, *curve["points"]["false_positive_rate"]], [0, *curve["points"]["recall"]]) for curve in curves]
    _draw_class_curves(axes, curves, lines, "auc")
    _format_percent_axes(axes, "false positive rate", "recall")


def draw_precision_recall_curves(axes: "Axes", curves: list[State]) -> None:
    """Draw the precision-recall curve of each class in `curves`, with the prevalence if there is only one.

    The curves are step functions, as in average precision, because linear interpolation is not attainable.
    """
    if len(curves) == 1:
        axes.axhline(curves[0]["share"], color=MUTED_COLOR, linewidth=1)
    points = [curve["points"] for curve in curves]
    lines = [([0, *curve["recall"]], [curve["precision"][0], *curve["precision"]]) for curve in points]
    _draw_class_curves(axes, curves, lines, "average_precision", drawstyle="steps-pre")
    _format_percent_axes(axes, "recall", "precision")


def draw_lift_chart(axes: "Axes", curves: list[State]) -> None:
    """Draw the lift by decile of each class in `curves`, with a reference line at 1."""
    axes.axhline(1, color=MUTED_COLOR, linewidth=1)
    deciles, entries = range(1, 11), []
    for series_index, curve in enumerate(curves):
        style: State = {"color": COLORS[series_index], "marker": MARKERS[series_index], "markersize": 4}
        entries.append(
            (axes.plot(deciles, [decile["lift"] for decile in curve["lift"]], **style)[0], format_value(curve["class"]))
        )
    axes.set_ylim(0, 1.1 * max(decile["lift"] for curve in curves for decile in curve["lift"]))
    format_axis(axes.yaxis, {"name": "lift"})
    axes.set(xticks=deciles, xlabel="decile, from the likeliest rows down")
    draw_legend(axes, entries)


def draw_ratios(axes: "Axes", plot_data: State, target_name: str) -> None:
    """Draw the prediction/target ratios against the target, with a line at the median ratio."""
    draw_points(axes, to_float_array(plot_data["prices"]), to_float_array(plot_data["ratios"]))
    median_line = axes.axhline(plot_data["median"], color=FOREGROUND_COLOR, linewidth=0.9, linestyle="--")
    format_axis(axes.xaxis, {"name": f"actual {target_name}"})
    format_axis(axes.yaxis, {"name": "predicted / actual"})
    draw_legend(axes, [(median_line, f"median: {plot_data['median']:.3f}")])


def draw_group_scores(
    axes: "Axes", groups: list[State], reference_line: tuple[str, float], score_label: str, is_percentage: bool
) -> None:
    """Draw each group's "value" with an error bar from "low" to "high", and a `(label, value)` reference line."""
    value, low, high = (to_float_array([group[key] for group in groups]) for key in ("value", "low", "high"))
    y_positions = np.arange(len(groups))
    axes.errorbar(
        value, y_positions, xerr=[value - low, high - value], color=COLORS[0], fmt="o", capsize=3, markersize=5
    )
    line = axes.axvline(reference_line[1], color=FOREGROUND_COLOR, linewidth=0.9, linestyle="--")
    format_axis(axes.xaxis, {"name": score_label}, max_ticks=4)
    if is_percentage:
        axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:z.4g}%")
    axes.set_yticks(y_positions, [format_label(group["group"], max_width=24) for group in groups])
    axes.set_ylim(len(groups) - 0.5, -0.5)
    draw_legend(axes, [(line, reference_line[0])])


def _draw_class_curves(
    axes: "Axes", curves: list[State], lines: list[tuple[list, list]], score_name: str, drawstyle: str = "default"
) -> None:
    """Draw the `(x, y)` line in `lines` for each of `curves`, with its class and `score_name` value in the legend."""
    entries = []
    for series_index, (curve, (x, y)) in enumerate(zip(curves, lines, strict=True)):
        (line,) = axes.plot(
            x,
            y,
            color=COLORS[series_index],
            linestyle=LINE_STYLES[series_index % len(LINE_STYLES)],
            drawstyle=drawstyle,
        )
        entries.append((line, f"{format_value(curve['class'])}: {curve[score_name]:.3f}"))
    draw_legend(axes, entries)


def _format_percent_axes(axes: "Axes", x_label: str, y_label: str) -> None:
    """Label both axes and show them from 0% to 100%."""
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for axis, name in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
        format_axis(axis, {"name": name})
        set_percent_formatter(axis)
