"""Predictions over one or two columns, for plots: fitted curves, decision boundaries and surfaces."""

import numpy as np

from nearkin._core.model import Model
from nearkin._evaluation.columns import sample_rows
from nearkin._evaluation.comparison.learners import KNNLearner, PolynomialLearner
from nearkin._evaluation.formatting import format_hyperparameters
from nearkin._evaluation.plot_points import MAX_PLOT_POINTS, PlotAxis, to_json_list
from nearkin._serialization import FloatArray, IntArray, State
from nearkin._store.constraints import Queries

CURVE_STEP_COUNT = 500
GRID_SIZE = 120
MAX_POLYNOMIAL_CURVES = 6
# With more rows, boundaries are searched on a uniform grid only, which may miss narrow intervals.
MAX_EXACT_BOUNDARY_ROWS = 5000


def build_curves_plot(
    knn: KNNLearner, best_index: int, polynomial: PolynomialLearner | None, query_values: FloatArray
) -> State:
    """Return plot data for the regression curves of the univariate `knn` and of `polynomial`.

    It has kNN candidate `best_index` and up to `MAX_POLYNOMIAL_CURVES` polynomials, each evaluated at `query_values`
    and over a range that covers them and the training rows.
    """
    (column,), rows = knn.data.schema.columns, knn.data.rows
    grid_values = np.linspace(
        *_compute_padded_range(np.r_[rows.features[:, 0], query_values], margin=0.0), CURVE_STEP_COUNT
    )
    curves = [(f"kNN, {format_hyperparameters(knn.candidates[best_index])}", knn, best_index)] + (
        []
        if polynomial is None
        else [
            (format_hyperparameters(hyperparameters) or "linear", polynomial, index)
            for index, hyperparameters in enumerate(polynomial.candidates[:MAX_POLYNOMIAL_CURVES])
        ]
    )
    sampled_rows, x_values = sample_rows(rows, MAX_PLOT_POINTS), np.r_[grid_values, query_values][:, None]
    return {
        "x": PlotAxis(column, grid_values).build_series(sampled_rows.features[:, 0]),
        "y": PlotAxis.from_target(knn.data.target, rows.targets).build_series(sampled_rows.targets),
        "steps": grid_values.tolist(),
        "asked": query_values.tolist(),
        "lines": [
            {
                "name": name,
                "values": to_json_list(values[:CURVE_STEP_COUNT]),
                "answers": to_json_list(values[CURVE_STEP_COUNT:]),
            }
            for name, learner, candidate_index in curves
            for values in [learner.predict(candidate_index, x_values)[:, 0]]
        ],
    }


def find_decision_boundaries(knn: KNNLearner, candidate_index: int) -> tuple[FloatArray, IntArray]:
    """Return the values at which a univariate kNN's predicted class changes, and the class codes between them.

    The shapes are `(n_boundaries,)`, ascending, and `(n_boundaries + 1,)`. Changes are detected at probe points and
    refined by bisection.
    """
    feature_values = np.sort(knn.data.rows.features[:, 0])
    feature_values, k = feature_values[~np.isnan(feature_values)], knn.predictors[candidate_index].k
    low, high = _compute_padded_range(feature_values, margin=0.01)
    breakpoints = [np.linspace(low, high, CURVE_STEP_COUNT)]
    if len(feature_values) <= MAX_EXACT_BOUNDARY_ROWS:
        # A uniform vote can change only at the midpoint of two rows that are at most k + 1 apart in sorted order.
        breakpoints += [(feature_values[offset:] + feature_values[:-offset]) / 2 for offset in sorted({1, 2, k, k + 1})]
    edges = np.unique(np.concatenate(breakpoints))
    probes = ((edges[1:] + edges[:-1]) / 2)[np.diff(edges) > 1e-7 * (high - low)]

    def predict_classes(x_values: FloatArray) -> IntArray:
        return knn.predict(candidate_index, x_values[:, None].copy()).argmax(axis=1)

    classes = predict_classes(probes)
    change_indices = np.flatnonzero(np.diff(classes))
    lower, upper = probes[change_indices], probes[change_indices + 1]
    for _ in range(30 if len(change_indices) else 0):
        midpoints = (lower + upper) / 2
        is_lower_class = predict_classes(midpoints) == classes[change_indices]
        lower, upper = np.where(is_lower_class, midpoints, lower), np.where(is_lower_class, upper, midpoints)
    decimals = 6 - int(np.floor(np.log10(high - low)))  # Distances are tied below this precision.
    return np.round((lower + upper) / 2, decimals), classes[np.r_[0, change_indices + 1]]


def build_boundaries_plot(
    knn: KNNLearner, boundaries_by_candidate: dict[int, tuple[FloatArray, IntArray]], query_values: FloatArray
) -> State:
    """Return plot data for a sample of the training rows, and a band of predicted classes for each candidate.

    `boundaries_by_candidate` maps candidate indices to results of `find_decision_boundaries`.
    """
    (column,), rows = knn.data.schema.columns, knn.data.rows
    target_axis, sampled_rows = PlotAxis.from_target(knn.data.target, rows.targets), sample_rows(rows, MAX_PLOT_POINTS)
    low, high = _compute_padded_range(np.r_[rows.features[:, 0], query_values], margin=0.06)
    return {
        "x": PlotAxis(column, query_values).build_series(sampled_rows.features[:, 0]),
        "colour": target_axis.build_series(sampled_rows.targets),
        "asked": query_values.tolist(),
        "bands": [
            {
                "name": format_hyperparameters(knn.candidates[index]),
                "edges": [low, *edges.tolist(), high],
                "values": to_json_list(target_axis.to_coordinates(classes)),
            }
            for index, (edges, classes) in boundaries_by_candidate.items()
        ],
    }


def build_surface_plot(model: Model, name: str, query_features: FloatArray) -> State:
    """Return plot data for a two-column `model`: predictions on a `GRID_SIZE` square grid, rows and queries.

    `query_features` has shape `(n_queries, 2)`. For a location, x is the longitude and y the latitude.
    """
    rows, is_map = model.rows, model.schema.columns[0].is_latitude
    x_index, y_index = (1, 0) if is_map else (0, 1)
    sampled_rows = sample_rows(rows, MAX_PLOT_POINTS)
    points, query_features = sampled_rows.features.copy(), query_features.copy()
    if is_map:
        points[:, 1], query_features[:, 1] = (
            model.store.statistics.unwrap_longitudes(1, features[:, 1]) for features in (points, query_features)
        )
    ranges = [
        _compute_padded_range(np.r_[points[:, column_index], query_features[:, column_index]], margin=0.04)
        for column_index in range(2)
    ]
    if is_map:
        ranges[0] = (max(ranges[0][0], -90), min(ranges[0][1], 90))
    grid_values = [low + (np.arange(GRID_SIZE) + 0.5) * (high - low) / GRID_SIZE for low, high in ranges]
    grid = np.stack(np.meshgrid(*grid_values, indexing="ij" if is_map else "xy"), axis=-1).reshape(-1, 2)
    values, target_axis = model.predict_queries(Queries(grid)).values, PlotAxis.from_target(model.target, rows.targets)
    surface = values[:, 0]
    if model.class_count:
        surface = target_axis.to_coordinates(values.argmax(axis=1))
    return {
        "name": name,
        "map": is_map,
        "x": PlotAxis(model.schema.columns[x_index], points[:, x_index]).build_series(points[:, x_index]),
        "y": PlotAxis(model.schema.columns[y_index], points[:, y_index]).build_series(points[:, y_index]),
        "colour": target_axis.build_series(sampled_rows.targets),
        "extent": [*ranges[x_index], *ranges[y_index]],
        "grid": to_json_list(surface.reshape(GRID_SIZE, GRID_SIZE)),
        "asked": to_json_list(query_features[:, [x_index, y_index]]),
    }


def _compute_padded_range(values: FloatArray, margin: float) -> tuple[float, float]:
    """Return the range of `values`, ignoring NaN, extended at each end by the fraction `margin` of its width.

    A range of zero width is extended by at least 1.
    """
    values = values[~np.isnan(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    padding = margin * (high - low) if high > low else max(1.0, abs(low) / 100)
    return low - padding, high + padding
