"""The results and plot data of one explained prediction: its tables, and plots of the query and its neighbors."""

import re

import numpy as np

from nearkin._core.model import Model
from nearkin._evaluation.columns import sample_rows
from nearkin._evaluation.diagnostics import rank_columns
from nearkin._evaluation.formatting import format_trimmed
from nearkin._evaluation.plot_points import MAX_PLOT_POINTS, PlotAxis, to_json_list
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.rendering.layout import build_explanation_layout
from nearkin._inspection.rendering.provenance import list_provenance
from nearkin._inspection.subject import format_row_labels
from nearkin._serialization import FloatArray, State
from nearkin._text.formatting import format_value

MAX_LABELED_NEIGHBORS = 5
MAX_LISTED_NEIGHBORS = 30
MAX_UNZOOMED_ROWS = 200  # With more stored rows, a plot shows only the region around the query.

_LATITUDE_PATTERN, _LONGITUDE_PATTERN = re.compile(r"(?i)lat(itude)?"), re.compile(r"(?i)lo?ng(itude)?|lon")


def summarize_prediction(model: Model, explanation: Explanation, query_index: int) -> State:
    """Return the sentences, tables, neighbor list and plot data of query `query_index` of `explanation`."""
    query_explanation = explanation.queries[query_index]
    columns, layout = explanation.schema.columns, build_explanation_layout(query_explanation)
    grids, displayed_count = layout.split_grid(), query_explanation.displayed_neighbor_count
    return {
        "query": query_index,
        "values": {
            column.name: column.decode(query_explanation.given_features[column_index : column_index + 1])[0]
            for column_index, column in enumerate(columns)
            if not column.is_derived
        },
        "sentences": [layout.headline],
        "provenance": [
            list(entry) for entry in list_provenance(query_explanation, layout, explanation.model_description)
        ],
        "footnotes": layout.footnotes,
        "is_filtered": bool(query_explanation.conditions),
        "flags": layout.flags,
        "sum": layout.sum_table or None,
        "sum_is_adjusted": any(line.kind == "adjusted" for line in layout.grid),
        "side_by_side": grids[0] if grids else None,
        "further_side_by_side": grids[1:],
        "adjustment_lines": [index for index, line in enumerate(layout.grid) if line.kind in ("adjustment", "detail")],
        "strong_lines": [index for index, line in enumerate(layout.grid) if line.is_strong],
        "neighbour_count": len(query_explanation.rows),
        "chief_count": displayed_count,
        "chief_weight": float(query_explanation.weights[:displayed_count].sum()),
        "neighbours": _list_neighbors(query_explanation),
        "adjusts": model.predictor.compute_adjustments(query_explanation.features, query_explanation.rows) is not None,
        "plots": _build_neighbor_plots(model, query_explanation) if len(query_explanation.rows) else {},
    }


def _list_neighbors(query_explanation: QueryExplanation) -> list[State]:
    """Return the label, target, distance, weight and adjusted target of the first `MAX_LISTED_NEIGHBORS` neighbors."""
    rows = query_explanation.rows.take(np.arange(min(len(query_explanation.rows), MAX_LISTED_NEIGHBORS)))
    adjustments = query_explanation.get_named_adjustments()[1]
    adjusted_targets = query_explanation.compute_adjusted_targets(adjustments)[:, query_explanation.output_index]
    columns = (
        format_row_labels(rows),
        rows.decode_targets(query_explanation.target.classes),
        query_explanation.distances.tolist(),
        query_explanation.weights.tolist(),
    )
    keys = ("label", "target", "distance", "weight", "adjusted")
    return [dict(zip(keys, values, strict=True)) for values in zip(*columns, adjusted_targets.tolist(), strict=False)]


def _build_neighbor_plots(model: Model, query_explanation: QueryExplanation) -> State:
    """Return plot data by plot name: "map" if the query has a location, and "neighbours" if it has a usable column.

    A usable column is one that is not categorical, derived, a location or missing in the query. "neighbours" shows the
    two most important ones for a classifier or a two-column model, and otherwise the most important one against the
    target.
    """
    schema, plots = model.schema, {}
    is_present = ~np.isnan(query_explanation.features)
    location_indices = find_location_columns(model)
    if location_indices is not None and is_present[list(location_indices)].all():
        plots["map"] = _build_neighbor_plot(
            model,
            query_explanation,
            x_column_index=location_indices[1],
            y_column_index=location_indices[0],
            is_map=True,
        )
    usable_indices = [
        column_index
        for column_index in rank_columns(model)
        if is_present[column_index]
        and not schema.columns[column_index].is_categorical
        and column_index not in (location_indices or ())
        if not schema.columns[column_index].is_derived
    ]
    if len(usable_indices) > 1 and (model.class_count or len(schema.columns) == 2):
        x_column_index, y_column_index = sorted(usable_indices[:2])
        plots["neighbours"] = _build_neighbor_plot(model, query_explanation, x_column_index, y_column_index)
    elif usable_indices:
        plots["neighbours"] = _build_neighbor_plot(model, query_explanation, usable_indices[0], y_column_index=None)
    return plots


def find_location_columns(model: Model) -> tuple[int, int] | None:
    """Return the `(latitude, longitude)` column indices, or None.

    Without a declared location, look for numeric columns with such names whose values are within ±90 and ±360.
    """
    columns = model.schema.columns
    for column_index, column in enumerate(columns):
        if column.is_latitude:
            return column_index, column_index + 1

    def find_column(pattern: re.Pattern[str], limit: float) -> int | None:
        matches = (
            column_index
            for column_index, column in enumerate(columns)
            if column.is_plain_number and pattern.fullmatch(column.name)
            if max(-model.store.statistics.minima[column_index], model.store.statistics.maxima[column_index]) <= limit
        )
        return next(matches, None)

    latitude, longitude = find_column(_LATITUDE_PATTERN, 90), find_column(_LONGITUDE_PATTERN, 360)
    return None if latitude is None or longitude is None else (latitude, longitude)


def _build_neighbor_plot(
    model: Model,
    query_explanation: QueryExplanation,
    x_column_index: int,
    y_column_index: int | None,
    is_map: bool = False,
) -> State:
    """Return scatter plot data for the query, its neighbors and a sample of the stored rows.

    If `y_column_index` is None, the y axis is the target and the query is plotted at its prediction. Neighbors outside
    the zoomed region get None coordinates.
    """
    target_axis = PlotAxis.from_target(model.target, model.rows.targets)
    predicted_target = np.array(
        [query_explanation.output_index if model.class_count else query_explanation.values[0]], np.float64
    )

    def compute_coordinates(features: FloatArray, targets: FloatArray) -> FloatArray:
        """Return `(n_rows, 2)` plot coordinates."""
        x = features[:, x_column_index]
        if is_map:  # Unwrap longitudes to within 180 degrees of the query, for maps that cross the date line.
            x = x - 360 * np.round((x - query_explanation.features[x_column_index]) / 360)
        return np.column_stack(
            [x, target_axis.to_coordinates(targets) if y_column_index is None else features[:, y_column_index]]
        )

    query_point = compute_coordinates(query_explanation.features[None], predicted_target)[0]
    neighbor_rows = query_explanation.rows.take(np.arange(min(len(query_explanation.rows), MAX_LISTED_NEIGHBORS)))
    neighbor_points, background_rows = compute_coordinates(neighbor_rows.features, neighbor_rows.targets), model.rows
    if len(background_rows) > MAX_UNZOOMED_ROWS and (y_column_index is not None or not model.class_count):
        # Zoom to twice the offset of the labeled neighbors, but at least 0.004 degrees or one standard deviation.
        all_points = compute_coordinates(background_rows.features, background_rows.targets)
        half_extent = 2 * np.fmax.reduce(
            np.abs(np.vstack([neighbor_points[:MAX_LABELED_NEIGHBORS] - query_point, [0, 0]]))
        )
        half_extent = (
            np.full(2, max(*half_extent, 0.004)) if is_map else np.fmax(half_extent, np.nanstd(all_points, axis=0))
        )
        background_rows = background_rows.take((np.abs(all_points - query_point) <= half_extent).all(axis=1))
        neighbor_points[~(np.abs(neighbor_points - query_point) <= half_extent).all(axis=1)] = np.nan
    background_rows = sample_rows(background_rows, MAX_PLOT_POINTS)
    x, y = compute_coordinates(background_rows.features, background_rows.targets).T
    columns = model.schema.columns
    targets = neighbor_rows.decode_targets(model.target.classes)
    return {
        "map": is_map,
        "x": PlotAxis(columns[x_column_index], x).build_series(x),
        "y": (target_axis.metadata if y_column_index is None else PlotAxis(columns[y_column_index], y).metadata)
        | {"values": to_json_list(y)},
        "colour": target_axis.build_series(background_rows.targets) if model.class_count else None,
        "query": query_point.tolist(),
        "neighbours": to_json_list(neighbor_points),
        "classes": to_json_list(target_axis.to_coordinates(neighbor_rows.targets)) if model.class_count else None,
        "labels": [
            [*label_pair]
            for label_pair in zip(
                format_row_labels(neighbor_rows)[:MAX_LABELED_NEIGHBORS],
                map(format_value if model.class_count else format_trimmed, targets),
                strict=False,
            )
        ],
    }
