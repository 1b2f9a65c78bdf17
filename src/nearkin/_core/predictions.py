"""Computation of predictions, with per-query diagnostics of their reliability."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._core.exact_matches import apply_match_weights, count_matches, find_exact_matches
from nearkin._core.predictor import NeighborPredictor, Vote
from nearkin._runtime.jit import noalloc_kernel
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.duplicate_records import merge_duplicates_within_groups
from nearkin._store.imputation.imputer import Completions
from nearkin._store.neighbor_index import NeighborBatch, RowIndex
from nearkin._store.records import StoredRows
from nearkin._store.unique_rows import ROW_COUNT, TARGET_MEAN, TARGET_VARIANCE

# Column indices of `Prediction.diagnostics`.
NEIGHBOR_STD = 0  # weighted RMS deviation of the neighbors' adjusted targets from the prediction
MEAN_DISTANCE = 1  # weighted mean distance of the neighbors
MIN_DISTANCE = 2  # distance of the nearest neighbor
UNKNOWN_IMPORTANCE = 3  # total importance of the query's missing or unlearned values that validation did not cover
FORECAST_HORIZON = 4  # the query's time minus its forecast origin, which defaults to the last stored time
FILTERED_NEIGHBOR_COUNT = 5  # under a filter, the number of rows that the search found
UNMET_CONDITION_INDEX = 6  # if it found none, the index of the condition that excluded the last candidates
MATCH_COUNT = 7  # number of stored rows with the query's features
IMPUTATION_STD = 8  # standard deviation of the predictions over the query's imputed completions
GROSS_ADJUSTMENT = 9  # for comparables: see `average_gross_fractions`
DIAGNOSTIC_COUNT = 10

# The shared adjustment from the representative completion's prediction to the mean over all completions.
IMPUTATION_ADJUSTMENT_NAME = "unknown values"


class VoteReducer(NamedTuple):
    """A reduction of each batch's vote to one element per query, so that the votes need not stay in memory."""

    reduce: Callable[[NeighborBatch, Vote], np.ndarray]  # has no side effects, and runs on several threads at once
    dtype: np.dtype[Any]  # of one query's element


class Prediction(NamedTuple):
    """Predictions and diagnostics, with one array row per query. `values` is NaN for a query without a neighbor."""

    values: FloatArray  # (n_queries, 1) predictions or (n_queries, n_classes) probabilities
    diagnostics: FloatArray  # (n_queries, DIAGNOSTIC_COUNT)
    nearest_row_ids: IntArray  # (n_queries,): the ID of the nearest stored row
    features: FloatArray  # (n_queries, n_columns): the queries' features, with unknown values imputed
    reduced_votes: np.ndarray | None = None  # with a `VoteReducer`: its result for the vote that gave `values`

    def take(self, selection: np.ndarray | slice) -> Self:
        """Return the predictions at `selection`, which is an index array, a mask or a slice."""
        reduced_votes = None if self.reduced_votes is None else self.reduced_votes[selection]
        return type(self)(
            self.values[selection],
            self.diagnostics[selection],
            self.nearest_row_ids[selection],
            self.features[selection],
            reduced_votes,
        )

    @classmethod
    def from_parts(cls, query_count: int, parts: Iterable[tuple[np.ndarray | slice, "Prediction"]]) -> Self:
        """Combine (query selection, prediction) pairs into new arrays.

        There must be at least one part, and the parts must cover all queries. A later part overrides an earlier one.
        """
        outputs: list[Any] = []
        for selection, part in parts:
            outputs = outputs or [
                None if array is None else np.empty((query_count, *array.shape[1:]), array.dtype) for array in part
            ]
            for output, array in zip(outputs, part, strict=True):
                if array is not None:
                    output[selection] = array
        return cls(*outputs)


class AlternativeSums(NamedTuple):
    """The contribution of each query's alternative imputed completions to its pooled prediction."""

    representative_weights: FloatArray  # (n_queries, 1): 1 minus the alternatives' total weight
    weighted_sums: FloatArray  # (n_queries, n_outputs): the weighted sum of the alternatives' predictions

    def pool_values(self, values: FloatArray, selection: IntArray | slice = slice(None)) -> FloatArray:
        """Return the pooled predictions of the queries in `selection`, given their representatives' `values`."""
        return self.representative_weights[selection] * values + self.weighted_sums[selection]

    def pool_vote(self, vote: Vote, query_indices: IntArray) -> Vote:
        """Return a copy of the representatives' `vote` with pooled values, the change being a shared adjustment."""
        values = self.pool_values(vote.values, query_indices)
        return replace(
            vote,
            values=values,
            shared_adjustments=vote.shared_adjustments | {IMPUTATION_ADJUSTMENT_NAME: values - vote.values},
        )


def compute_prediction(
    index: RowIndex,
    predictor: NeighborPredictor,
    class_count: int,
    queries: Queries,
    *,
    match_prior_count: float = math.inf,
    reducer: VoteReducer | None = None,
    alternatives: AlternativeSums | None = None,
) -> Prediction:
    """Search `index` for each query's neighbors, and return the result of their vote under `predictor`.

    A finite `match_prior_count` gives exact matches extra weight. With `alternatives`, `reducer` receives the pooled
    votes, but the returned `values` are never pooled.
    """
    query_count = len(queries.features)
    values, diagnostics = np.empty((query_count, max(1, class_count))), np.empty((query_count, DIAGNOSTIC_COUNT))
    nearest_row_ids = np.empty(query_count, np.int64)
    reduced_votes = None if reducer is None else np.empty(query_count, reducer.dtype)
    selects_neighbors = predictor.traits.selects_neighbors

    def predict_batch(query_indices: IntArray, batch: NeighborBatch) -> BoolArray:
        """Write the batch's results at `query_indices`, and return which queries had enough neighbors."""
        vote = predictor.compute_vote(batch)
        if selects_neighbors:
            batch = batch._replace(neighbors=[vote.neighbors])
        unique_rows, is_match = batch.unique_rows, find_exact_matches(batch)
        match_counts = 0.0 if is_match is None else count_matches(batch, is_match)
        if match_prior_count < math.inf:
            apply_match_weights(vote, batch, is_match, match_prior_count)
        values[query_indices] = vote.values
        diagnostics[query_indices] = _compute_diagnostics(vote)
        nearest_row_ids[query_indices] = unique_rows.rows.row_ids[
            unique_rows.first_row_indices[vote.neighbors.indices[:, 0]]
        ]
        diagnostics[query_indices, MATCH_COUNT] = match_counts
        if batch.queries.constraints.conditions:
            diagnostics[query_indices, FILTERED_NEIGHBOR_COUNT] = batch.neighbors[0].stats[:, :, ROW_COUNT].sum(axis=1)
        if reducer is not None and reduced_votes is not None:
            pooled_vote = vote if alternatives is None else alternatives.pool_vote(vote, query_indices)
            reduced_votes[query_indices] = reducer.reduce(batch, pooled_vote)
        return vote.has_enough_neighbors

    index.search_until_enough(queries, predict_batch, predictor.neighbor_counts)
    return Prediction(values, diagnostics, nearest_row_ids, queries.features, reduced_votes)


def pool_completions(
    completions: Completions,
    predict: Callable[[Queries, VoteReducer | None, AlternativeSums | None], Prediction],
    reducer: VoteReducer | None,
    *,
    adjusts_targets: bool,
) -> Prediction:
    """Predict each query's imputed `completions` with `predict`, and return their weighted mean.

    `reducer` receives the representative completion's vote, with a shared adjustment that leads to that mean. If
    `adjusts_targets` is False, the representative's vote is the prediction, and the alternatives affect only the
    diagnostics, such as `IMPUTATION_STD`.
    """
    representative, alternative_queries, query_indices, weights, variance_factors = completions
    alternative_prediction = predict(alternative_queries, None, None)

    def sum_weighted(values: FloatArray) -> FloatArray:
        """Sum the alternatives' `values` by query, weighted by the alternatives' weights."""
        sums = np.zeros((len(representative.features), values.shape[1]))
        np.add.at(sums, query_indices, weights[:, None] * values)
        return sums

    base_weights = 1 - sum_weighted(np.ones((len(weights), 1)))
    alternatives = (
        AlternativeSums(base_weights, sum_weighted(alternative_prediction.values)) if adjusts_targets else None
    )
    base_prediction = predict(representative, reducer, alternatives)
    values = base_prediction.values if alternatives is None else alternatives.pool_values(base_prediction.values)
    diagnostics = base_prediction.diagnostics
    variances = base_weights * (base_prediction.values - values) ** 2 + sum_weighted(
        (alternative_prediction.values - values[query_indices]) ** 2
    )
    diagnostics[:, IMPUTATION_STD] = np.sqrt(variances.sum(axis=1) * variance_factors)
    averaged_columns = [NEIGHBOR_STD, MEAN_DISTANCE]
    diagnostics[:, averaged_columns] = base_weights * diagnostics[:, averaged_columns] + sum_weighted(
        alternative_prediction.diagnostics[:, averaged_columns]
    )
    for column in MIN_DISTANCE, MATCH_COUNT:
        np.fmin.at(diagnostics[:, column], query_indices, alternative_prediction.diagnostics[:, column])
    return base_prediction._replace(values=values)


class Holdout(NamedTuple):
    """Out-of-sample predictions for stored rows: no row was its own neighbor, or trained or tuned its predictor."""

    rows: StoredRows
    values: FloatArray  # (n_rows, n_outputs)
    diagnostics: FloatArray  # (n_rows, DIAGNOSTIC_COUNT)

    @classmethod
    def from_predictions(cls, rows: StoredRows, parts: list[tuple[IntArray, Prediction]]) -> Self:
        """Build a holdout from `parts`, which are (indices into `rows`, prediction) pairs.

        Rows without a prediction, such as those with no earlier row, are dropped. Equal rows within a group are one
        observation, so they are merged into one row with their total weight.
        """
        row_indices = np.concatenate([row_indices for row_indices, _ in parts])
        values = np.concatenate([prediction.values for _, prediction in parts])
        diagnostics = np.concatenate([prediction.diagnostics for _, prediction in parts])
        predicted_indices = np.flatnonzero(~np.isnan(values[:, 0]))
        rows, inverse_indices = merge_duplicates_within_groups(rows.take(row_indices[predicted_indices]))
        kept_indices = predicted_indices[np.unique(inverse_indices, return_index=True)[1]]
        return cls(rows, values[kept_indices], diagnostics[kept_indices])

    def take(self, selection: np.ndarray) -> Self:
        return type(self)(self.rows.take(selection), self.values[selection], self.diagnostics[selection])

    def to_prediction(self) -> Prediction:
        """Return the holdout as a `Prediction`. Its `nearest_row_ids` are all -1, because they are not kept."""
        return Prediction(self.values, self.diagnostics, np.full(len(self.rows), -1), self.rows.features)


def _compute_diagnostics(vote: Vote) -> FloatArray:
    """Return the diagnostics of `vote`, with only those of its distances and adjusted targets filled in."""
    diagnostics = np.zeros((len(vote.weights), DIAGNOSTIC_COUNT))
    adjustments = np.empty((0, 0)) if vote.target_adjustments is None else vote.target_adjustments
    _fill_diagnostics(
        vote.neighbors.distances, vote.neighbors.stats, vote.weights, adjustments, vote.values, diagnostics
    )
    if vote.candidate_deviations is not None:  # A few comparables may agree by chance.
        diagnostics[:, NEIGHBOR_STD] = (diagnostics[:, NEIGHBOR_STD] + 3 * vote.candidate_deviations) / 4
    if vote.gross_adjustments is not None:
        targets = vote.neighbors.stats[:, :, TARGET_MEAN]
        diagnostics[:, GROSS_ADJUSTMENT] = average_gross_fractions(vote.gross_adjustments, targets, vote.weights)
    return diagnostics


def average_gross_fractions(gross_adjustments: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted mean of `gross_adjustments / targets` along the last axis, which runs over the neighbors.

    The result is NaN where a neighbor with weight has a target that is not positive.
    """
    return np.sum(weights * gross_adjustments / np.where(targets > 0, targets, np.nan), axis=-1, where=weights > 0)


@noalloc_kernel
def _fill_diagnostics(
    distances: FloatArray,
    stats: FloatArray,
    weights: FloatArray,
    target_adjustments: FloatArray,
    values: FloatArray,
    diagnostics: FloatArray,
) -> None:
    """Write the `NEIGHBOR_STD`, `MEAN_DISTANCE` and `MIN_DISTANCE` columns of `diagnostics` in place.

    Neighbors count by their absolute weight, and a query without any gets NaN. `stats` is `Neighbors.stats`.
    `target_adjustments` has shape (n_queries, n_neighbors), or is empty if there are none.
    """
    for query in range(len(weights)):
        total_weight = distance_sum = squared_sum = 0.0
        for rank in range(weights.shape[1]):
            weight = abs(weights[query, rank])
            if weight > 0:
                adjusted_target = stats[query, rank, TARGET_MEAN] + (
                    target_adjustments[query, rank] if len(target_adjustments) else 0.0
                )
                total_weight += weight
                distance_sum += weight * distances[query, rank]
                squared_sum += weight * (
                    (adjusted_target - values[query, 0]) ** 2 + stats[query, rank, TARGET_VARIANCE]
                )
        diagnostics[query, NEIGHBOR_STD] = np.sqrt(squared_sum / total_weight)
        diagnostics[query, MEAN_DISTANCE] = distance_sum / total_weight
        diagnostics[query, MIN_DISTANCE] = distances[query, 0] if total_weight > 0 else np.nan
