"""Extra weight for stored rows whose features equal the query's.

A predictor is trained on queries that equal no stored row, so its prediction is the prior mean for those features. The
matching rows update it: m such rows get m / (m + prior_count) of the weight.
"""

import numpy as np

from nearkin._core.predictor import Vote, average_targets
from nearkin._serialization import BoolArray, FloatArray
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import ROW_COUNT, TOTAL_WEIGHT

MAX_MATCH_WEIGHT = 0.999  # below 1, so that matches never reduce a class's probability to 0


def find_exact_matches(batch: NeighborBatch) -> BoolArray | None:
    """Return a mask (n_queries, n_neighbors) of the first metric space's neighbors with the query's features.

    NaN equals NaN. Return None if no query has a neighbor at distance 0.
    """
    neighbors = batch.neighbors[0]
    if neighbors.distances[:, 0].all():
        return None
    is_match = neighbors.distances == 0  # A column that the distance ignores may still differ.
    query_indices, ranks = np.nonzero(is_match)
    query_features = batch.queries.features[query_indices]
    row_features = batch.unique_rows.features[neighbors.indices[query_indices, ranks]]
    is_match[query_indices, ranks] = (
        (query_features == row_features) | (np.isnan(query_features) & np.isnan(row_features))
    ).all(axis=1)
    return is_match


def count_matches(batch: NeighborBatch, is_match: BoolArray | FloatArray) -> FloatArray:
    """Return the number of stored rows that match each query, given a mask of the matches, or their degrees."""
    return (batch.neighbors[0].stats[:, :, ROW_COUNT] * is_match).sum(axis=1)


def get_match_weights(match_counts: FloatArray, prior_count: float) -> FloatArray:
    """Return the fraction of each query's vote that moves to its exact matches, as (n_queries, 1)."""
    return np.minimum(match_counts / (match_counts + prior_count), MAX_MATCH_WEIGHT)[:, None]


def apply_match_weights(vote: Vote, batch: NeighborBatch, is_match: BoolArray | None, prior_count: float) -> None:
    """Move a fraction of each query's vote to its matches, updating `vote` in place.

    The matches are `vote.near_matches`, or else the exact ones in the mask `is_match`, which need no adjustment. So
    `vote.values` remains the weighted sum of the adjusted targets.
    """
    if (degrees := vote.near_matches.degrees if vote.near_matches else is_match) is None:
        return
    max_degrees = degrees.max(axis=1, keepdims=True)
    match_weights = max_degrees * get_match_weights(
        count_matches(batch, degrees / np.maximum(max_degrees, 1e-300)), prior_count
    )
    total_weights = batch.neighbors[0].stats[:, :, TOTAL_WEIGHT] * degrees
    weights = total_weights / np.maximum(total_weights.sum(axis=1, keepdims=True), 1e-300)
    match_values = (
        np.einsum("qn,qno->qo", weights, vote.near_matches.adjusted_targets)
        if vote.near_matches
        else average_targets(batch.neighbors[0], weights, len(batch.class_sizes))
    )
    vote.values = (1 - match_weights) * vote.values + match_weights * match_values
    vote.weights = (1 - match_weights) * vote.weights
    vote.weights[:, : weights.shape[1]] += match_weights * weights
    vote.shared_adjustments = {
        name: (1 - match_weights) * adjustment for name, adjustment in vote.shared_adjustments.items()
    }
