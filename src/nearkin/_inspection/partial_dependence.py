"""Partial dependence of a model's predictions on each feature group, tabulated once for each model.

Each of a grid of values is substituted into each of a few background rows, which gives the individual conditional
expectation (ICE) curves. They also show which few values, or rows, can replace the mean over all of them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin._core.model import Model
from nearkin._core.scores import compute_baseline_prediction
from nearkin._inspection.value_grid import ValueGrid, build_value_grid, sample_systematically
from nearkin._search.duplicates import compute_row_hashes
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.records import StoredRows

MAX_SAMPLE_ROWS = 2000  # for the average prediction and each column's distribution
MIN_BACKGROUND_ROWS, MAX_BACKGROUND_ROWS = 8, 64
MIN_KNOTS, MAX_KNOTS = 4, 24  # grid values of a column that is interpolated
# To stay within these totals, a wide table gets fewer knots and background rows, down to their minimums.
GRID_VALUE_BUDGET, GRID_PREDICTION_BUDGET = 1000, 32_000
ASSOCIATION_PRIOR_COUNT = 5  # rows
VALUE_NODE_COUNT, BACKGROUND_NODE_COUNT = 3, 4


class Quadrature(NamedTuple):
    """A few elements of a population, whose weighted sum approximates the population's mean."""

    indices: IntArray
    weights: FloatArray  # positive, summing to 1

    @classmethod
    def fit(cls, vectors: FloatArray, weights: FloatArray, node_count: int) -> Self:
        """Greedily choose at most `node_count` of `vectors`, (n, ...), to approximate their mean under `weights`."""
        vectors = vectors.reshape(len(vectors), -1)
        deviations = vectors - weights @ vectors
        node_weights = np.zeros(len(vectors))
        node_weights[np.argmin((deviations**2).sum(axis=1))] = 1
        for _ in range(node_count - 1):
            error = node_weights @ deviations
            directions = error - deviations
            projections = np.maximum(directions @ error, 0)
            steps = np.minimum(projections / np.maximum((directions**2).sum(axis=1), 1e-300), 1)
            best_index = np.argmax(steps * projections)
            node_weights *= 1 - steps[best_index]
            node_weights[best_index] += steps[best_index]
        return cls(np.flatnonzero(node_weights), node_weights[node_weights > 0])


@dataclass(frozen=True)
class Background:
    """Stored rows into which values are substituted. Each is left out of its own prediction."""

    model: Model
    queries: Queries
    baseline_prediction: FloatArray  # (n_outputs,); replaces the prediction of a row that has no neighbor

    def take(self, indices: IntArray) -> Self:
        return type(self)(self.model, self.queries.take(indices), self.baseline_prediction)

    def predict_substituted(self, span: range, values: FloatArray) -> FloatArray:
        """Predict each row with each of `values`, (n_values, len(span)), as (n_values, n_rows, n_outputs)."""
        row_count = len(self.queries.features)
        queries = self.queries.take(np.tile(np.arange(row_count), len(values)))
        queries.features[:, span] = np.repeat(values, row_count, axis=0)
        predictions = self.model.predict_queries(queries).values
        return np.where(np.isnan(predictions), self.baseline_prediction, predictions).reshape(
            len(values), row_count, -1
        )


@dataclass(frozen=True)
class PartialDependence:
    """The main effect of one feature group: the mean change in a prediction when the group is given a value."""

    span: range
    grid: ValueGrid
    effects: FloatArray  # (n_values, n_outputs)
    effect_stds: FloatArray  # (n_values, n_outputs): the standard deviation over the background rows
    associations: FloatArray  # (n_values, n_outputs); `_compute_associations` times the group's importance
    value_nodes: Quadrature  # over `grid`
    background: Background  # the few rows that give the effect of a value that is not in the grid
    background_weights: FloatArray
    background_means: FloatArray  # (n_rows, n_outputs): each of those rows' mean prediction over the grid

    @classmethod
    def fit(cls, background: Background, span: range, grid: ValueGrid, associations: FloatArray) -> Self:
        """Tabulate the effect of each value of `grid` in the columns `span`, over the rows of `background`."""
        predictions = background.predict_substituted(span, grid.values)
        # Subtract one value's predictions first, so that a column that the model ignores has effects of exactly 0.
        differences = predictions - predictions[0]
        mean_differences = np.tensordot(grid.weights, differences, 1)
        curves, row_count = differences - mean_differences, predictions.shape[1]
        row_nodes = Quadrature.fit(curves.swapaxes(0, 1), np.full(row_count, 1 / row_count), BACKGROUND_NODE_COUNT)
        return cls(
            span=span,
            grid=grid,
            effects=curves.mean(axis=1),
            effect_stds=curves.std(axis=1),
            associations=associations,
            value_nodes=Quadrature.fit(curves, grid.weights, VALUE_NODE_COUNT),
            background=background.take(row_nodes.indices),
            background_weights=row_nodes.weights,
            background_means=(predictions[0] + mean_differences)[row_nodes.indices],
        )

    def compute_effects(
        self, features: FloatArray, output_indices: IntArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each row's entries of `effects`, `effect_stds` and `associations`, for its value and its output."""
        values = features[:, self.span]
        lower_indices, upper_indices, fractions = self.grid.locate_values(values)
        effects, stds, associations = (
            (1 - fractions) * table[lower_indices, output_indices] + fractions * table[upper_indices, output_indices]
            for table in (self.effects, self.effect_stds, self.associations)
        )
        if len(row_indices := np.flatnonzero(lower_indices < 0)):
            _, first_indices, inverse = np.unique(
                compute_row_hashes(values[row_indices]), return_index=True, return_inverse=True
            )
            predictions = self.background.predict_substituted(self.span, values[row_indices[first_indices]])
            curves = (predictions - self.background_means)[inverse, :, output_indices[row_indices]]
            effects[row_indices] = (curves * self.background_weights).sum(axis=1)
            stds[row_indices] = self.effect_stds.mean(axis=0)[output_indices[row_indices]]
            associations[row_indices] = 0
        return effects, stds, associations


class MainEffects(NamedTuple):
    """A model's average prediction, and its partial dependence on each of `schema.spans`."""

    average: FloatArray  # (n_outputs,): the mean prediction for the stored rows, each left out of its own
    dependences: list[PartialDependence]


def fit_main_effects(model: Model) -> MainEffects:
    """Tabulate the main effects of the unfiltered `model`. Call it through `model.get_cached`."""
    model, schema = model.group_duplicate_records(), model.schema
    rows, weights = _sample_rows(model)
    baseline_prediction = compute_baseline_prediction(rows.targets, weights, model.class_count)
    sample = Background(model, Queries.from_stored_rows(rows), baseline_prediction)
    predictions = sample.predict_substituted(range(0), np.empty((1, 0)))[0]
    # Rows are stratified by prediction, which for classes is the most probable class and its probability.
    order = np.lexsort((predictions.max(axis=1), predictions.argmax(axis=1)))
    knot_count = int(np.clip(GRID_VALUE_BUDGET // len(schema.spans), MIN_KNOTS, MAX_KNOTS))
    grids = [
        build_value_grid(schema.columns[span.start], rows.features[:, span][order], weights[order], knot_count)
        for span in schema.spans
    ]
    row_count = GRID_PREDICTION_BUDGET // sum(len(grid.values) for grid in grids)
    background = sample.take(
        order[sample_systematically(weights[order], int(np.clip(row_count, MIN_BACKGROUND_ROWS, MAX_BACKGROUND_ROWS)))]
    )
    average, importances, dependences = weights @ predictions, model.predictor.importances, []
    for span, grid in zip(schema.spans, grids, strict=True):
        associations = _compute_associations(grid, rows.features[:, span], predictions - average)
        dependences.append(PartialDependence.fit(background, span, grid, importances[span].sum() * associations))
    return MainEffects(average, dependences)


def _compute_associations(grid: ValueGrid, values: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return the mean of `deviations`, (n_rows, n_outputs), over the rows whose `values` are nearest each grid value.

    Unlike an effect, this includes what correlated columns do. The mean of a few rows is shrunk towards 0.
    """
    lower_indices, upper_indices, fractions = grid.locate_values(values)
    is_member = np.where(fractions < 0.5, lower_indices, upper_indices) == np.arange(len(grid.values))[:, None]
    return is_member @ deviations / (is_member.sum(axis=1, keepdims=True) + ASSOCIATION_PRIOR_COUNT)


def _sample_rows(model: Model) -> tuple[StoredRows, FloatArray]:
    """Return at most `MAX_SAMPLE_ROWS` stored rows, stratified by target, and their weights, which sum to 1.

    The weights exclude the class weights, so that the average row is the table's.
    """
    rows = model.store.inlier_rows
    order = rows.compute_canonical_order(model.schema)
    order = order[np.argsort(rows.targets[order], kind="stable")]
    weights = rows.weights[order]
    if model.class_weights is not None:
        weights = weights / model.class_weights[rows.targets[order].astype(np.int64)]
    if len(order) > MAX_SAMPLE_ROWS:
        order, weights = order[sample_systematically(weights, MAX_SAMPLE_ROWS)], np.ones(MAX_SAMPLE_ROWS)
    return rows.take(order), weights / weights.sum()
