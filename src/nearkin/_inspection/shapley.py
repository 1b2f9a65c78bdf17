"""Estimation of each feature group's interventional Shapley value, from a few predictions for each query.

A group's Shapley value is the mean of its marginal contributions over all orders of the groups. It is estimated as the
mean of two: that when the group comes first, which is its tabulated main effect, and that when it comes last, which is
measured by replacing its value in the query. This is exact for a model whose interactions are between pairs of groups.
The residual, which makes the values sum to the prediction minus the average, is divided by `_divide_residuals`.
"""

from typing import NamedTuple, Self

import numpy as np

from nearkin._core.model import Model
from nearkin._inspection.partial_dependence import VALUE_NODE_COUNT, MainEffects, fit_main_effects
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries

MAX_MEASURED_GROUPS = 8  # for each query; the others keep their main effects
MAX_BATCH_VALUES = 1 << 22  # features and outputs of the modified queries
# An estimate's error, as fractions of the variation in the group's effect and of its main effect.
VARIATION_ERROR_FRACTION, MAIN_EFFECT_ERROR_FRACTION = 0.3, 0.015


class ExplainedQueries(NamedTuple):
    """Queries, each with the one output of its prediction that is explained."""

    queries: Queries  # as new rows
    own_row_ids: IntArray  # the stored row that each query is, which is left out of its predictions; or -1
    output_indices: IntArray

    def take(self, selection: np.ndarray | slice) -> Self:
        return type(self)(self.queries.take(selection), self.own_row_ids[selection], self.output_indices[selection])

    def predict_outputs(self, model: Model) -> FloatArray:
        """Return each query's output as `model.predict_out_of_sample` does, without its search for diagnostics."""
        is_stored = self.own_row_ids >= 0
        values = np.empty((len(is_stored), max(1, model.class_count)))
        values[~is_stored] = model.predict_queries(self.queries.take(~is_stored)).values
        if len(stored_indices := np.flatnonzero(is_stored)):
            queries = model.build_left_out_queries(self.own_row_ids[is_stored], self.queries.features[is_stored])
            for indices, fold_model in model.iter_fold_models(queries.constraints):
                values[stored_indices[indices]] = fold_model.predict_queries(queries.take(indices)).values
        return values[np.arange(len(values)), self.output_indices]


def get_average_prediction(model: Model) -> FloatArray:
    """Return the mean prediction for the stored rows, (n_outputs,), from which the Shapley values are measured."""
    return model.unfiltered_model.get_cached(fit_main_effects).average


def estimate_shapley_values(model: Model, explained: ExplainedQueries, predictions: FloatArray) -> FloatArray:
    """Return the Shapley value of each of the unfiltered `model`'s spans for each query, as (n_queries, n_spans).

    Each query's values sum to its element of `predictions` minus the average prediction.
    """
    main_effects = model.get_cached(fit_main_effects)
    query_size = MAX_MEASURED_GROUPS * VALUE_NODE_COUNT * (len(model.schema.columns) + model.class_count)
    batch_size = max(1, MAX_BATCH_VALUES // query_size)
    shapley_values = np.empty((len(predictions), len(main_effects.dependences)))
    for start in range(0, len(predictions), batch_size):
        batch = slice(start, start + batch_size)
        shapley_values[batch] = _estimate_batch(model, main_effects, explained.take(batch), predictions[batch])
    return shapley_values


def _estimate_batch(
    model: Model, main_effects: MainEffects, explained: ExplainedQueries, predictions: FloatArray
) -> FloatArray:
    """Return the result of `estimate_shapley_values` for one batch of queries."""
    features, output_indices = explained.queries.features, explained.output_indices
    effects, effect_stds, associations = np.stack(
        [dependence.compute_effects(features, output_indices) for dependence in main_effects.dependences], axis=2
    )
    magnitudes = np.hypot(effects, effect_stds)
    ranks = np.argsort(np.argsort(-magnitudes, axis=1, kind="stable"), axis=1)
    is_measured = (ranks < MAX_MEASURED_GROUPS) & (magnitudes > 0)
    interactions = _measure_interactions(model, main_effects, explained, effects, is_measured)
    estimates = effects + interactions / 2
    variations = effect_stds + np.abs(interactions) / 2
    errors = VARIATION_ERROR_FRACTION * variations + MAIN_EFFECT_ERROR_FRACTION * np.abs(effects)
    residuals = (predictions - main_effects.average[output_indices] - estimates.sum(axis=1))[:, None]
    return estimates + residuals * _divide_residuals(residuals, errors, associations)


def _divide_residuals(residuals: FloatArray, errors: FloatArray, associations: FloatArray) -> FloatArray:
    """Return each group's fraction, (n_queries, n_spans), of `residuals`, (n_queries, 1).

    It is proportional to the `errors` of the groups' estimates. A residual exceeds their sum where single columns
    barely change the prediction, as in a unanimous vote. The excess goes to the groups whose values are associated
    with a prediction in its direction.
    """
    support = np.maximum(np.sign(residuals) * associations, 0)
    excess = np.maximum(np.abs(residuals) - errors.sum(axis=1, keepdims=True), 0)
    weights = errors + excess * (support / np.maximum(support.sum(axis=1, keepdims=True), 1e-300))
    weights[~weights.any(axis=1)] = 1
    return weights / weights.sum(axis=1, keepdims=True)


def _measure_interactions(
    model: Model, main_effects: MainEffects, explained: ExplainedQueries, effects: FloatArray, is_measured: BoolArray
) -> FloatArray:
    """Return by how much each group's effect in each query exceeds its main effect; 0 where not `is_measured`.

    The result, `effects` and `is_measured` have shape (n_queries, n_spans).
    """
    features = explained.queries.features
    replacements = [
        (span_index, grid_index, weight, np.flatnonzero(is_measured[:, span_index] & is_changed))
        for span_index, dependence in enumerate(main_effects.dependences)
        for grid_index, weight in zip(*dependence.value_nodes, strict=True)
        for is_changed in [(features[:, dependence.span] != dependence.grid.values[grid_index]).any(axis=1)]
    ]
    # The original queries come first. One search serves them all, because each fold's predictor needs its own index.
    index_arrays = [np.arange(len(features)), *(query_indices for *_, query_indices in replacements)]
    modified, offsets = explained.take(np.concatenate(index_arrays)), np.cumsum(list(map(len, index_arrays)))[:-1]
    for (span_index, grid_index, *_), modified_features in zip(
        replacements, np.split(modified.queries.features, offsets)[1:], strict=True
    ):
        dependence = main_effects.dependences[span_index]
        modified_features[:, dependence.span] = dependence.grid.values[grid_index]
    original_outputs, *modified_outputs = np.split(modified.predict_outputs(model), offsets)
    interactions = np.zeros(effects.shape)
    for (span_index, grid_index, weight, indices), outputs in zip(replacements, modified_outputs, strict=True):
        node_effects = main_effects.dependences[span_index].effects[grid_index, explained.output_indices[indices]]
        excess = original_outputs[indices] - outputs - (effects[indices, span_index] - node_effects)
        # A modified query has no prediction if its new time precedes every stored row.
        interactions[indices, span_index] += weight * np.nan_to_num(excess)
    return interactions
