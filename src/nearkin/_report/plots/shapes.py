"""Plots of predictions over one or two columns, and of a query with its neighbors."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from nearkin._report.plots import canvas
from nearkin._report.plots.canvas import (
    COLORS,
    FOREGROUND_COLOR,
    LINE_STYLES,
    MUTED_COLOR,
    draw_legend,
    draw_points,
    draw_points_by_level,
    format_axis,
    format_label,
    to_float_array,
)
from nearkin._serialization import FloatArray, State
from nearkin._text.formatting import format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LABELED_BOUNDARIES = 12


def draw_fitted_curves(axes: "Axes", plot_data: State) -> None:
    """Draw a result of `surfaces.build_curves_plot`: the rows, each model's curve and its query predictions."""
    targets = to_float_array(plot_data["y"])
    draw_points(axes, to_float_array(plot_data["x"]), targets, color="#7b8794")
    entries = []
    for curve, color, line_style in zip(plot_data["lines"], COLORS, LINE_STYLES, strict=False):
        (handle,) = axes.plot(
            plot_data["steps"], to_float_array(curve), color=color, linestyle=line_style, linewidth=1.6
        )
        axes.plot(
            plot_data["asked"],
            to_float_array(curve["answers"]),
            "o",
            color=color,
            markersize=6,
            markeredgecolor="white",
        )
        entries.append((handle, curve["name"]))
    _draw_query_lines(axes, plot_data["asked"])
    # Clip the y range so that a diverging polynomial does not flatten the other curves.
    padding, (bottom, top) = 2 * (np.ptp(targets) or 1), axes.get_ylim()
    axes.set_ylim(max(bottom, targets.min() - padding), min(top, targets.max() + padding))
    format_axis(axes.xaxis, plot_data["x"])
    format_axis(axes.yaxis, plot_data["y"])
    draw_legend(axes, entries)


def draw_decision_boundaries(axes: "Axes", plot_data: State) -> None:
    """Draw a result of `build_boundaries_plot`: the rows on top, then a band of predicted classes per candidate."""
    x = to_float_array(plot_data["x"])
    entries = draw_points_by_level(axes, x, canvas.add_jitter(np.zeros(len(x))), plot_data["colour"])
    for y_position, band in enumerate(plot_data["bands"], 1):
        edges, classes = band["edges"], to_float_array(band).astype(int)
        spans = np.array([(start, end - start) for start, end in pairwise(edges)])
        for level in np.unique(classes):
            level_spans = spans[classes == level].tolist()
            axes.broken_barh(level_spans, (y_position - 0.1, 0.45), color=COLORS[level], alpha=0.6, linewidth=0)
        if len(edges) - 2 <= MAX_LABELED_BOUNDARIES and not plot_data["x"]["dates"]:
            _draw_boundary_labels(axes, edges, y_position)
    _draw_query_lines(axes, plot_data["asked"])
    axes.set_xlim(plot_data["bands"][0]["edges"][0], plot_data["bands"][0]["edges"][-1])
    format_axis(axes.xaxis, plot_data["x"])
    format_axis(axes.yaxis, {"name": "", "levels": ["rows", *(band["name"] for band in plot_data["bands"])]})
    draw_legend(axes, entries)


def _draw_boundary_labels(axes: "Axes", edges: list[float], y_position: int) -> None:
    """Mark each interior value of `edges` on the band at `y_position`, and label it unless the text would overlap."""
    previous_label_end, label_box = 0.0, {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    for edge in edges[1:-1]:
        label, x_fraction = format_value(edge), (edge - edges[0]) / (edges[-1] - edges[0])
        axes.plot([edge, edge], [y_position - 0.1, y_position + 0.35], color=FOREGROUND_COLOR, linewidth=0.8)
        if previous_label_end <= x_fraction - (half_width := 0.016 * len(label)) and x_fraction + half_width <= 1:
            axes.text(edge, y_position - 0.12, label, ha="center", va="bottom", fontsize=8.5, bbox=label_box)
            previous_label_end = x_fraction + half_width


def draw_prediction_surface(axes: "Axes", plot_data: State) -> None:
    """Draw a result of `build_surface_plot`: the predictions as an image, under the rows and the queries."""
    from matplotlib.colors import ListedColormap, Normalize

    x, y = to_float_array(plot_data["x"]), to_float_array(plot_data["y"])
    grid, color_series = to_float_array(plot_data["grid"]), plot_data["colour"]
    placement: State = {"extent": plot_data["extent"], "origin": "lower", "aspect": "auto", "interpolation": "none"}
    entries = []
    if color_series["levels"] is None:
        norm = Normalize(min(color_series["values"]), max(color_series["values"]))
        image = axes.imshow(grid, cmap="viridis", norm=norm, alpha=0.75, **placement)
        style: State = {"cmap": "viridis", "norm": norm, "edgecolors": "white", "linewidths": 0.4}
        axes.scatter(x, y, s=30 if len(x) < 100 else 9, c=color_series["values"], **style)
        colorbar = axes.figure.colorbar(image, ax=axes, shrink=0.8)
        format_axis(colorbar.ax.yaxis, color_series)
        colorbar.ax.grid(False)
    else:
        axes.imshow(grid, cmap=ListedColormap(COLORS), vmin=-0.5, vmax=len(COLORS) - 0.5, alpha=0.22, **placement)
        entries = draw_points_by_level(axes, x, y, color_series, alpha=0.9)
    if plot_data["asked"]:
        entries.append((canvas.draw_query_marker(axes, *to_float_array(plot_data["asked"]).T), "query"))
    format_axis(axes.xaxis, plot_data["x"], max_ticks=5)
    format_axis(axes.yaxis, plot_data["y"])
    axes.grid(False)
    if plot_data["map"]:
        canvas.set_map_projection(axes, sum(plot_data["extent"][2:]) / 2, "box")
    if entries:
        draw_legend(axes, entries)


def draw_neighbors(axes: "Axes", plot_data: State) -> None:
    """Draw the query connected to its labeled neighbors, over a sample of the stored rows.

    `plot_data` is one of the "plots" of `summarize_prediction`. The labels go in the margin so that they cannot
    overlap.
    """
    x, y = to_float_array(plot_data["x"]), to_float_array(plot_data["y"])
    neighbor_points, query = to_float_array(plot_data["neighbours"]), plot_data["query"]
    y = y if plot_data["y"]["levels"] is None else canvas.add_jitter(y)
    labeled_points, unlabeled_points = np.split(neighbor_points, [len(plot_data["labels"])])
    for point in labeled_points:
        axes.plot(*np.column_stack([query, point]), color=FOREGROUND_COLOR, linewidth=0.9, zorder=3)
    outline_style: State = {
        "markeredgecolor": FOREGROUND_COLOR,
        "markeredgewidth": 0.8,
        "alpha": 1,
        "markersize": 7,
        "zorder": 4,
    }
    if plot_data["colour"] is None:
        draw_points(axes, x, y, color="#b8c2cc")
        draw_points(axes, unlabeled_points[:, 0], unlabeled_points[:, 1], markersize=4, alpha=0.6)
        entries = [(draw_points(axes, labeled_points[:, 0], labeled_points[:, 1], **outline_style), "neighbours")]
    else:
        draw_points_by_level(axes, x, y, plot_data["colour"], alpha=0.35)
        classes = plot_data["colour"] | {"values": plot_data["classes"][: len(labeled_points)]}
        entries = draw_points_by_level(axes, labeled_points[:, 0], labeled_points[:, 1], classes, **outline_style)
    entries.append((canvas.draw_query_marker(axes, *query), "query"))
    format_axis(axes.xaxis, plot_data["x"], max_ticks=5)
    format_axis(axes.yaxis, plot_data["y"])
    if plot_data["map"]:
        canvas.set_map_projection(axes, query[1], "datalim")
    _draw_margin_labels(axes, labeled_points, plot_data["labels"])
    draw_legend(axes, entries)


def _draw_margin_labels(axes: "Axes", points: FloatArray, labels: list[list[str]]) -> None:
    """Draw the lines of text in `labels` in the right margin, with leader lines to the `(n_points, 2)` `points`.

    Labels are evenly spaced in the vertical order of their points. Points with NaN coordinates are skipped.
    """
    top_down_order = np.argsort(points[:, 1] * (1 if axes.yaxis_inverted() else -1), kind="stable")
    visible_indices = [point_index for point_index in top_down_order if not np.isnan(points[point_index]).any()]
    for rank, point_index in enumerate(visible_indices):
        axes.annotate(
            "\n".join(format_label(text, max_width=14) for text in labels[point_index]),
            xy=tuple(points[point_index]),
            xytext=(1.03, 1 - (rank + 0.5) / len(visible_indices)),
            textcoords="axes fraction",
            va="center",
            fontsize=8.5,
            arrowprops={"arrowstyle": "-", "color": MUTED_COLOR, "linewidth": 0.6, "relpos": (0, 0.5), "shrinkB": 4},
        )


def _draw_query_lines(axes: "Axes", query_values: list[float]) -> None:
    """Draw a dotted vertical line at each of `query_values`."""
    for value in query_values:
        axes.axvline(value, color=FOREGROUND_COLOR, linewidth=0.8, linestyle=":", zorder=1.5)
