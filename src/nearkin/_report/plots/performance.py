"""Plots of model performance: scores, predictions, calibration, coverage and feature importances."""

from typing import TYPE_CHECKING

import numpy as np

from nearkin._evaluation.formatting import find_k_sweep_indices
from nearkin._report.plots.canvas import (
    COLORS,
    FOREGROUND_COLOR,
    LINE_STYLES,
    MUTED_COLOR,
    draw_legend,
    draw_points,
    format_axis,
    format_label,
    set_percent_formatter,
    to_float_array,
)
from nearkin._serialization import State

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_BARS = 12


def draw_error_by_k(axes: "Axes", models: dict[str, State], score_label: str) -> None:
    """Draw each model's tuning score against k, at its best other hyperparameters, and circle its best k."""
    from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

    entries, max_k = [], 1
    for (name, model), color, line_style in zip(models.items(), COLORS, LINE_STYLES, strict=False):
        sweep_indices = find_k_sweep_indices(model["tried"], model["setting"])
        k_values, scores = ([model["tried"][index][key] for index in sweep_indices] for key in ("n_neighbors", "error"))
        best_k, max_k = model["setting"]["n_neighbors"], max(max_k, *k_values)
        (handle,) = axes.plot(
            k_values, scores, color=color, linestyle=line_style, marker="o", markersize=3 * (len(k_values) < 21)
        )
        axes.plot(
            best_k,
            scores[k_values.index(best_k)],
            "o",
            color=color,
            markersize=10,
            fillstyle="none",
            markeredgewidth=1.6,
        )
        entries.append((handle, f"{name}: k = {best_k}"))
    if max_k > 40:
        axes.set_xscale("log")
    format_axis(axes.xaxis, {"name": "k, the number of neighbours"})
    format_axis(axes.yaxis, {"name": score_label})
    log_locator = FixedLocator(
        [step * 10**power for power in range(7) for step in ((1, 2, 5) if max_k < 2000 else (1,))]
    )
    axes.xaxis.set_major_locator(log_locator if max_k > 40 else MaxNLocator(11, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_minor_locator(NullLocator())
    draw_legend(axes, entries)


def draw_model_scores(axes: "Axes", scores: dict[str, State], best_name: str | None, score_label: str) -> None:
    """Draw each model's score with an error bar of ± one standard error, and highlight `best_name`."""
    for y_position, (name, estimate) in enumerate(scores.items()):
        color, marker = (COLORS[4], "D") if name == best_name else (COLORS[0], "o")
        axes.errorbar(
            estimate["value"], y_position, xerr=estimate["standard_error"], marker=marker, color=color, capsize=3
        )
    format_axis(axes.xaxis, {"name": score_label}, max_ticks=5)
    _set_y_tick_labels(axes, list(scores), max_width=32)


def draw_predicted_vs_actual(axes: "Axes", plot_data: State) -> None:
    """Draw a result of `sample_predicted_vs_actual` as a scatter plot, with the identity line."""
    actual, predicted = to_float_array(plot_data["actual"]), to_float_array(plot_data["predicted"])
    draw_points(axes, actual, predicted)
    limits = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    axes.plot(limits, limits, color=FOREGROUND_COLOR, linewidth=0.9)
    format_axis(axes.xaxis, {"name": f"actual {plot_data['target']}"})
    format_axis(axes.yaxis, {"name": f"predicted {plot_data['target']}"})


def draw_confusion_matrix(axes: "Axes", counts: list[list[int]], classes: list[object]) -> None:
    """Draw `counts` as a heat map normalized by true class. Columns are numbered if the class names would not fit."""
    matrix, class_count = to_float_array(counts), len(classes)
    fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for true_index, predicted_index in (
        np.ndindex(class_count, class_count) if class_count <= 5 or (class_count <= 10 and matrix.max() < 1000) else ()
    ):
        color = "white" if fractions[true_index, predicted_index] > 0.55 else FOREGROUND_COLOR
        axes.text(
            predicted_index,
            true_index,
            str(counts[true_index][predicted_index]),
            ha="center",
            va="center",
            color=color,
            fontsize=8.5,
        )
    tick_indices = range(0, class_count, -(-class_count // 13))
    names_fit = max(len(str(classes[index]).encode()) for index in tick_indices) * len(tick_indices) <= 30
    axes.set_xticks(
        tick_indices, [format_label(classes[index]) if names_fit else str(index + 1) for index in tick_indices]
    )
    axes.set_yticks(
        tick_indices,
        [
            format_label(classes[index], max_width=16) + ("" if names_fit else f" ({index + 1})")
            for index in tick_indices
        ],
    )
    axes.set(xlabel="predicted class", ylabel="true class")


def draw_calibration_curve(axes: "Axes", bins: list[State]) -> None:
    """Draw accuracy against predicted probability for the `bins` from `compute_calibration_curve`."""
    axes.plot([0, 1], [0, 1], color=MUTED_COLOR, linewidth=1)
    _draw_proportions(axes, [entry["stated"] for entry in bins], bins)
    format_axis(axes.xaxis, {"name": "probability given to the predicted class"})
    format_axis(axes.yaxis, {"name": "how often it was right"})
    for axis in (axes.xaxis, axes.yaxis):
        set_percent_formatter(axis)


def draw_interval_coverage(axes: "Axes", plot_data: State) -> None:
    """Draw the coverage in each bin of a `compute_interval_coverage` result, with a line at the nominal coverage."""
    nominal_line = axes.axhline(plot_data["promised"], color=FOREGROUND_COLOR, linewidth=0.9, linestyle="--")
    _draw_proportions(axes, [entry["middle"] for entry in plot_data["bins"]], plot_data["bins"])
    format_axis(axes.xaxis, {"name": f"predicted {plot_data['target']}"})
    format_axis(axes.yaxis, {"name": "inside the interval"})
    set_percent_formatter(axes.yaxis)
    axes.set_ylim(min(0.5, *(entry["low"] - 0.02 for entry in plot_data["bins"])), 1.02)
    draw_legend(axes, [(nominal_line, f"promised: {plot_data['promised']:.0%}")])


def draw_feature_importances(axes: "Axes", plot_data: State) -> None:
    """Draw a result of `compute_feature_importances` as at most `MAX_BARS` bars, pooling the rest into the last."""
    names, importances = list(plot_data["shares"]), list(plot_data["shares"].values())
    if len(names) > MAX_BARS:
        unpooled_count = MAX_BARS - 1
        names = [*names[:unpooled_count], f"({len(names) - unpooled_count:,} others)"]
        importances = [*importances[:unpooled_count], sum(importances[unpooled_count:])]
    bars = axes.barh(range(len(names)), importances, height=0.65, color=COLORS[0])
    axes.bar_label(bars, [f"{importance:.0%}" for importance in importances], padding=3)
    axes.set(xlim=(0, 1.2 * (max(importances) or 1)), xticks=[])
    axes.set_xlabel("importance" if plot_data["learned"] else "share of the distance")
    axes.spines["bottom"].set_visible(False)
    _set_y_tick_labels(axes, names, max_width=22)


def _set_y_tick_labels(axes: "Axes", names: list[str], max_width: int) -> None:
    """Label y = 0, 1, ... from the top with `names`, each elided to `max_width`."""
    axes.set_yticks(range(len(names)), [format_label(name, max_width) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def _draw_proportions(axes: "Axes", x_values: list[float], bins: list[State]) -> None:
    """Draw each `estimate_proportion` result in `bins` at its x value, with its confidence interval."""
    proportions, low, high = (to_float_array([entry[key] for entry in bins]) for key in ("share", "low", "high"))
    axes.errorbar(
        x_values,
        proportions,
        [proportions - low, high - proportions],
        color=COLORS[0],
        fmt="o",
        capsize=3,
        linewidth=1.2,
    )
