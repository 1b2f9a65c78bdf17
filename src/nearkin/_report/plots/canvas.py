"""Shared plot style, drawing primitives, figure layout and SVG export."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from rich.cells import cell_len, set_cell_size

from nearkin._errors import NearkinError
from nearkin._serialization import FloatArray, State
from nearkin._text.formatting import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DrawFunctions = Sequence[Callable[["Axes"], None]]

# The Okabe-Ito palette, then three of Paul Tol's colors and gray. Markers and line styles encode the series too.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#332288", "#999933", "#882255", "#777777")
MARKERS = "os^DvP<X>h"
LINE_STYLES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 2)), (0, (1, 1)))
FOREGROUND_COLOR, MUTED_COLOR = "#1f2933", "#9aa5b1"
PANEL_WIDTH, PANEL_HEIGHT = 4.5, 3.3  # inches; small enough that text stays legible on a phone

_FALLBACK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI")
# (maximum point count, marker size, alpha)
_MARKER_STYLES_BY_COUNT = ((30, 6.5, 0.95), (250, 4.5, 0.75), (math.inf, 3.4, 0.55))


@cache
def _build_rc_params() -> dict[Any, Any]:
    """Return the matplotlib rcParams of all report figures, with the fallback fonts that are installed."""
    from matplotlib import font_manager

    installed_fonts = font_manager.get_font_names()
    return {
        "font.family": ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed_fonts)],
        "font.size": 9,
        "text.usetex": False,
        "text.parse_math": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": MUTED_COLOR,
        "axes.axisbelow": True,
        "grid.color": "#e9edf1",
        "legend.frameon": False,
        "legend.fontsize": 8.5,
        "svg.fonttype": "none",  # The browser renders the text, with the reader's own fonts.
        "svg.image_inline": True,
        "svg.hashsalt": "nearkin",
        **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), FOREGROUND_COLOR),
        **dict.fromkeys(("xtick.color", "ytick.color"), MUTED_COLOR),
    }


def _compute_grid_shape(panel_count: int) -> tuple[int, int]:
    """Return the numbers of rows and columns of panels: three per row, or 2 by 2 for four."""
    column_count = 2 if panel_count == 4 else min(3, panel_count)
    return math.ceil(panel_count / column_count), column_count


def build_figure(draw_functions: DrawFunctions, height: float, *, show_in_notebook: bool = False) -> "Figure":
    """Return a figure with one panel per draw function, each `height` inches high."""
    from matplotlib import rc_context

    from nearkin._report.plots.figure import create_figure

    row_count, column_count = _compute_grid_shape(len(draw_functions))
    # Outside `rc_context`, which would undo the settings that a notebook's backend makes when it loads.
    figure = create_figure((PANEL_WIDTH * column_count, height * row_count), show_in_notebook=show_in_notebook)
    with rc_context(_build_rc_params()):
        for panel_index, draw in enumerate(draw_functions, 1):
            draw(figure.add_subplot(row_count, column_count, panel_index))
    return figure


def draw_on_axes(draw_functions: DrawFunctions, ax: Any) -> None:
    """Draw each panel on one of the caller's Axes. If `ax` is a single subplot, several panels divide its area."""
    from matplotlib import rc_context
    from matplotlib.axes import Axes

    panels, panel_count = list(np.ravel(ax)), len(draw_functions)
    if not all(isinstance(panel, Axes) for panel in panels):
        raise NearkinError(
            f"ax must be a matplotlib Axes or a sequence of them; got {type(ax).__name__}.", parameter="ax"
        )
    with rc_context(_build_rc_params()):
        if len(panels) == 1 < panel_count and (subplot_spec := panels[0].get_subplotspec()):
            spacing: State = {} if panels[0].figure.get_layout_engine() else {"wspace": 0.6, "hspace": 0.4}
            grid = subplot_spec.subgridspec(*_compute_grid_shape(panel_count), **spacing)
            panels[0].set_axis_off()
            panels = [panels[0].figure.add_subplot(grid[panel_index]) for panel_index in range(panel_count)]
        if len(panels) < panel_count:
            raise NearkinError(
                f"ax must have an Axes for each of the plot's {panel_count} panels; got {len(panels)}.", parameter="ax"
            )
        for draw, panel in zip(draw_functions, panels, strict=False):
            draw(panel)
            if legend := panel.get_legend():  # Above the axes, it would cover the caller's title.
                legend.set(bbox_to_anchor=None, loc="best", frame_on=True)
                legend.borderaxespad = 0.5
                legend.get_frame().set_linewidth(0)


def render_svg(figure: "Figure") -> str:
    """Return `figure` as single-line SVG markup that is safe to inline in HTML: matplotlib escapes its text."""
    from matplotlib import rc_context

    buffer = io.StringIO()
    with rc_context(_build_rc_params()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    markup = buffer.getvalue()
    # IDs would repeat across figures.
    markup = re.sub(r'<g id="\w+(\.\w+)?_\d+"', "<g", markup[markup.index("<svg") :])
    return re.sub(r"\n\s*", " ", markup)


def format_label(value: object, max_width: int = 44) -> str:
    """Return `value` as a plot label, elided in the middle to `max_width` terminal cells, with mathtext escaped."""
    text = escape_control_characters(str(value))
    if cell_len(text) > max_width:  # Keep the end, where similar names usually differ.
        tail = set_cell_size(text[::-1], max_width // 3).rstrip()[::-1]
        text = set_cell_size(text, max_width - 1 - max_width // 3).rstrip() + "…" + tail
    return text.replace("$", r"\$")


def to_float_array(series: Any) -> FloatArray:
    """Convert a list, or the "values" of a series dict, to a float array with NaN for None."""
    return np.array(series["values"] if isinstance(series, dict) else series, np.float64)


def format_axis(axis: Any, metadata: State, max_ticks: int = 6) -> None:
    """Set the label, ticks and grid of a matplotlib `axis` from `PlotAxis.metadata`, of which only "name" is required.

    Call it after drawing, because numeric ticks depend on the view limits. An axis with "levels" must be the y axis.
    `max_ticks` below 6 also shortens the label.
    """
    from matplotlib import dates
    from matplotlib.ticker import MaxNLocator

    axis.set_label_text(format_label(metadata["name"], 44 if axis.axis_name == "x" and max_ticks >= 6 else 28))
    if (levels := metadata.get("levels")) is not None:
        axis.set_ticks(range(len(levels)), [format_label(level, max_width=18) for level in levels])
        axis.axes.set_ylim(max(len(levels), 1) - 0.5, -0.5)
    elif metadata.get("dates"):
        locator = dates.AutoDateLocator(minticks=2, maxticks=5)
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        low, high = sorted(axis.get_view_interval())
        digits = math.log10(max(abs(low), abs(high), 1) / ((high - low) or 1))  # Long labels need fewer ticks.
        axis.set_major_locator(MaxNLocator(max_ticks if digits < 2 else min(max_ticks, 3), steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda value, _: _format_tick(value, axis))
    axis.grid(levels is None)


def set_percent_formatter(axis: Any, decimals: int | None = 0) -> None:
    """Label the fractions on `axis` as percentages. With `decimals=None`, the axis's range sets the precision."""
    from matplotlib.ticker import PercentFormatter

    axis.set_major_formatter(PercentFormatter(xmax=1, decimals=decimals))


def _format_tick(value: float, axis: Any) -> str:
    """Format a tick `value` without an offset, with a k, M, G or T suffix if the limits of `axis` are large."""
    low, high = sorted(axis.get_view_interval())
    magnitude = max(abs(low), abs(high))
    if abs(value) < 1e-9 * (high - low):
        return "0"
    for unit, suffix in ((1e15, None), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if magnitude >= unit * (10 if suffix == "k" else 1):
            return f"{value / unit:.10g}{suffix}" if suffix else f"{value:.4g}"
    return f"{value:.10g}"


def draw_points(
    axes: "Axes", x: FloatArray, y: FloatArray, series_index: int = 0, point_count: int | None = None, **style: Any
) -> Any:
    """Draw a scatter plot in the color and marker of `series_index`, and return its `Line2D`.

    Markers get smaller and more transparent as `point_count` grows. It is the total over all series, and defaults to
    `len(x)`. `style` overrides the `Axes.plot` options.
    """
    size, alpha = next(
        (size, alpha) for max_count, size, alpha in _MARKER_STYLES_BY_COUNT if (point_count or len(x)) <= max_count
    )
    default_style: State = {"color": COLORS[series_index], "markersize": size, "alpha": alpha, "markeredgewidth": 0}
    return axes.plot(x, y, linestyle="none", marker=MARKERS[series_index], **default_style | style)[0]


def draw_points_by_level(
    axes: "Axes", x: FloatArray, y: FloatArray, color_series: State, **style: Any
) -> list[tuple[Any, str]]:
    """Draw one scatter series for each level of `color_series`, and return the `(handle, label)` legend entries."""
    values = to_float_array(color_series)
    return [
        (
            draw_points(
                axes,
                x[values == level_index],
                y[values == level_index],
                series_index=level_index,
                point_count=len(x),
                **style,
            ),
            level,
        )
        for level_index, level in enumerate(color_series["levels"])
    ]


def add_jitter(coordinates: FloatArray) -> FloatArray:
    """Return `coordinates` plus deterministic uniform noise of up to ±0.28, or no noise for 12 points or fewer."""
    return coordinates + np.random.default_rng(0).uniform(-0.28, 0.28, len(coordinates)) * (len(coordinates) > 12)


def draw_query_marker(axes: "Axes", x: Any, y: Any) -> Any:
    """Draw a star at each query point, and return the legend handle."""
    return axes.plot(
        x, y, "*", markersize=14, color=FOREGROUND_COLOR, markeredgecolor="white", markeredgewidth=0.8, zorder=5
    )[0]


def draw_legend(axes: "Axes", entries: Sequence[tuple[Any, str]]) -> None:
    """Draw a legend of `(handle, label)` entries above the axes, where it cannot hide data."""
    # Matplotlib may omit a label that starts with an underscore.
    labels = [re.sub("^_", " _", format_label(label, max_width=36)) for _, label in entries]
    column_count = max(1, min(4, 52 // (max(map(cell_len, labels)) + 6)))
    placement: State = {"loc": "lower left", "bbox_to_anchor": (0, 1.02), "borderaxespad": 0, "borderpad": 0}
    spacing: State = {"columnspacing": 1.0, "handletextpad": 0.5, "labelspacing": 0.3, "handlelength": 1.8}
    legend = axes.legend([handle for handle, _ in entries], labels, ncols=column_count, **placement, **spacing)
    for handle in filter(None, legend.legend_handles):
        handle.set_alpha(1)


def set_map_projection(axes: "Axes", latitude: float, adjustable: Literal["box", "datalim"]) -> None:
    """Set an equirectangular aspect ratio for `latitude` in degrees, and wrap longitude labels to (-180, 180]."""
    axes.set_aspect(1 / max(0.2, math.cos(math.radians(latitude))), adjustable)
    axes.xaxis.set_major_formatter(lambda value, _: f"{round(180 - (180 - value) % 360, 8):z.10g}")
