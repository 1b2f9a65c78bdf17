"""The page's individual conditional expectation (ICE) curve: one query's prediction as one column varies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nearkin._evaluation.formatting import format_trimmed
from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.what_if import predict_changes
from nearkin._schema.column import Column
from nearkin._serialization import FloatArray
from nearkin._serve.charts import SVG_WIDTH, ChartMarker, round_step
from nearkin._serve.scenario import ScenarioQuery
from nearkin._serve.served_model import ServedModel
from nearkin._text.formatting import format_value

PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 404, 14, 230  # edges of the plot area; the left one depends on the y labels
CHARACTER_WIDTH, LABEL_MARGIN = 8.5, 8  # SVG units; the width is that of a digit in a wide font, at the labels' size
GRID_POINT_COUNT = 21
TAIL_FRACTION = 0.01  # of the stored values at each end, which the x axis omits so that outliers do not compress it
MAX_CURVE_LEVELS = 8
MAX_CURVE_CLASSES = 4


@dataclass(frozen=True)
class LinePlot:
    """The geometry of the curve of a continuous column, in SVG units."""

    line_paths: dict[str, str]  # SVG path by name: of the target, or of each of the most probable classes
    interval_path: str
    query_marker: ChartMarker | None
    x_ticks: list[ChartMarker]
    y_ticks: list[ChartMarker]


@dataclass(frozen=True)
class LevelBar:
    """The prediction at one level of a categorical column."""

    label: str
    text: str
    fraction: float  # of the full width of a bar
    is_current: bool


@dataclass(frozen=True)
class ICECurve:
    """The curve of `column`: a `plot` if it is continuous, and otherwise a bar for each of its commonest levels."""

    column: str
    column_choices: list[str]
    is_adjusted: bool  # False if the comparables get no adjustment for `column`, so that the curve is flat
    plot: LinePlot | None
    bars: list[LevelBar]


def build_ice_curve(
    served_model: ServedModel,
    query: ScenarioQuery,
    explanation: QueryExplanation,
    column_name: str,
    *,
    output_index: int,
    format_output: Callable[[float], str],
) -> ICECurve | None:
    """Build the ICE curve of `query` along the column `column_name`. Like any what-if, it keeps the comparables.

    If `column_name` is not a plottable column, use the most important one, preferring adjusted and continuous columns.
    Bars show the output at `output_index`. Return None if there is no plottable column, or if it has no values.
    """
    columns, predictor = query.encoded.schema.columns, explanation.predictor
    plottable_indices = {candidate.name: index for index, candidate in enumerate(columns) if _is_plottable(candidate)}
    if not plottable_indices:
        return None

    def is_adjusted(index: int) -> bool:
        grid_columns = predictor.traits.grid_columns
        return grid_columns is None or query.encoded.schema.get_span(index).start in grid_columns

    if (column_index := plottable_indices.get(column_name)) is None:
        column_index = max(
            plottable_indices.values(),
            key=lambda index: (is_adjusted(index), columns[index].is_continuous, predictor.importances[index]),
        )
    column, query_value = columns[column_index], query.encoded.features[0, column_index]
    if not len(grid := _build_value_grid(served_model, column, column_index, query_value)):
        return None
    features = np.tile(query.encoded.features, (len(grid), 1))
    features[:, column_index] = grid
    values, bounds = predict_changes(query.model, query.anchor, features, query.coverage, query.stored_matches)
    plot, bars = None, []
    if column.is_categorical:
        outputs = values[:, output_index]
        full_width = 1 if query.model.class_count else np.fmax.reduce(np.abs(outputs)) or 1
        bars = [
            LevelBar(format_value(label), format_output(output), abs(output) / full_width, value == query_value)
            for label, value, output in zip(column.decode(grid), grid, outputs, strict=True)
            if not math.isnan(output)
        ]
    else:
        plot = _build_line_plot(explanation, column, grid, query_value, values, bounds)
    return ICECurve(column.name, list(plottable_indices), is_adjusted(column_index), plot, bars)


def _build_line_plot(
    explanation: QueryExplanation,
    column: Column,
    grid: FloatArray,
    query_value: float,
    values: FloatArray,
    bounds: FloatArray | None,
) -> LinePlot:
    """Plot `values` (n_points, n_outputs) and any interval `bounds` (n_points, 2) against the values in `grid`."""
    bounds = np.full((len(grid), 2), np.nan) if bounds is None else bounds
    if (classes := explanation.target.classes) is None:
        y_values = np.r_[values[:, 0], bounds.ravel(), explanation.values]
        y_values = y_values[np.isfinite(y_values)]
        output_indices = {explanation.target.name: 0}
        y_scale = _LinearScale(y_values.min(), y_values.max(), PLOT_BOTTOM, PLOT_TOP)
        y_labels = {tick: format_trimmed(tick) for tick in y_scale.compute_ticks().tolist()}
    else:
        top_classes = np.argsort(-np.fmax(np.fmax.reduce(values), explanation.values), kind="stable")
        output_indices = {str(classes[index]): index for index in np.sort(top_classes[:MAX_CURVE_CLASSES])}
        y_scale = _LinearScale(0, 1, PLOT_BOTTOM, PLOT_TOP)
        y_labels = {tick: f"{tick:.0%}" for tick in (0, 0.25, 0.5, 0.75, 1)}
    plot_left = LABEL_MARGIN + CHARACTER_WIDTH * max(map(len, y_labels.values()), default=0)
    x_scale = _LinearScale(grid[0], grid[-1], plot_left, PLOT_RIGHT)
    xs, has_interval = x_scale(grid), np.isfinite(bounds).all(axis=1)
    lower, upper = (np.column_stack([xs, y_scale(bound)])[has_interval] for bound in bounds.T)
    query_marker = ChartMarker(float(x_scale(query_value)), float(y_scale(explanation.values.max())))
    return LinePlot(
        line_paths={
            label: _build_line_path(np.column_stack([xs, y_scale(values[:, index])]))
            for label, index in output_indices.items()
        },
        interval_path=_build_line_path(np.vstack([lower, upper[::-1]])),
        query_marker=None if math.isnan(query_value) else query_marker,
        x_ticks=_build_x_ticks(column, grid, x_scale),
        y_ticks=[ChartMarker(plot_left, float(y_scale(tick)), label) for tick, label in y_labels.items()],
    )


def _build_x_ticks(column: Column, grid: FloatArray, x_scale: "_LinearScale") -> list[ChartMarker]:
    """Return evenly spaced ticks of the x axis: as many as fit in the SVG without overlapping."""
    if not column.is_numeric:
        ticks = np.unique(grid[[len(grid) // 7, len(grid) // 2, -1 - len(grid) // 7]])
        labels = list(map(format_value, column.decode(ticks)))
    else:
        ticks = grid if len(grid) <= 3 else x_scale.compute_ticks()
        separator = "," if np.abs(grid).max() >= 10_000 else ""  # A year has none.
        labels = [format_trimmed(tick).replace(",", separator) for tick in ticks]
    width = CHARACTER_WIDTH * max(map(len, labels), default=0)
    markers = [
        ChartMarker(x, PLOT_BOTTOM, label)
        for x, label in zip(x_scale(ticks).tolist(), labels, strict=True)
        if CHARACTER_WIDTH * len(label) / 2 <= min(x, SVG_WIDTH - x)
    ]
    stride = 1
    while (np.diff([marker.x for marker in markers[::stride]]) < width + LABEL_MARGIN).any():
        stride += 1
    return markers[::stride]


def _is_plottable(column: Column) -> bool:
    """Return whether `column` can be an ICE curve's x axis: it is not text, and has levels, a range or a period."""
    return not column.is_text and bool(column.is_categorical or column.has_range or column.period)


def _build_value_grid(served_model: ServedModel, column: Column, column_index: int, query_value: float) -> FloatArray:
    """Return the encoded values of `column` at which to evaluate an ICE curve, including `query_value` unless NaN.

    These are the most frequent levels of a categorical column, and otherwise up to `GRID_POINT_COUNT` values that span
    the sampled stored rows, except for `TAIL_FRACTION` of their distinct values at each end.
    """
    feature_values = served_model.sample_rows.features[:, column_index]
    values, counts = np.unique(feature_values[~np.isnan(feature_values)], return_counts=True)
    if column.is_categorical:
        values = values[np.argsort(-counts, kind="stable")[:MAX_CURVE_LEVELS]]
    elif len(values) > GRID_POINT_COUNT:
        tail_count = 0 if column.is_date else int(TAIL_FRACTION * len(values))
        low, high = np.fmin(values[tail_count], query_value), np.fmax(values[-1 - tail_count], query_value)
        uniform_grid = np.linspace(low, high, GRID_POINT_COUNT)
        values = uniform_grid if (values % 1).any() else uniform_grid.round()
    return np.unique(values if math.isnan(query_value) else np.r_[values, query_value])


@dataclass(frozen=True)
class _LinearScale:
    """A linear map from data values to SVG coordinates. If the data range is empty, all values map to the midpoint."""

    data_min: float
    data_max: float
    svg_start: float
    svg_end: float

    def __call__(self, values: FloatArray | float) -> FloatArray:
        values = np.asarray(values)
        fractions = (
            (values - self.data_min) / (self.data_max - self.data_min)
            if self.data_max > self.data_min
            else 0 * values + 0.5
        )
        return np.round(self.svg_start + fractions * (self.svg_end - self.svg_start), 1)

    def compute_ticks(self) -> FloatArray:
        """Return up to 7 evenly spaced round values in the data range; only `data_min` if it is empty or infinite."""
        if not 0 < self.data_max / 6 - self.data_min / 6 < math.inf:
            return np.array([self.data_min])
        step = round_step(self.data_max / 6 - self.data_min / 6)
        return step * np.arange(math.ceil(self.data_min / step), math.floor(self.data_max / step) + 1, dtype=np.float64)


def _build_line_path(points: FloatArray) -> str:
    """Return an SVG path that joins `points`, of shape `(n_points, 2)`, with a gap wherever y is not finite."""
    parts, command = [], "M"
    for x, y in points.tolist():
        if math.isfinite(y):
            parts.append(f"{command}{x} {y}h0")
        command = "L" if math.isfinite(y) else "M"
    return "".join(parts)
