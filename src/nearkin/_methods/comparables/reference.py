"""The reference estimate: the full learned model's prediction, made continuous in the query's features.

The full model has steps where a neighbour is replaced and where a tree splits. Here the farthest neighbours are tapered
and the splits are ramps.
"""

from dataclasses import replace

import numpy as np

from nearkin._methods.comparables.selection import compute_margins
from nearkin._methods.learned.boosting.trees import TREE_DEPTH, ObliviousTreeEnsemble, expand_binary_scores
from nearkin._methods.learned.gam.lookup_tables import Knots
from nearkin._methods.learned.predictor import LearnedEmbeddedRows, LearnedPredictor
from nearkin._runtime.jit import noalloc_kernel
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import TOTAL_WEIGHT, Neighbors

NEIGHBOR_TAPER_MARGIN = 0.05  # the margin from which a neighbour has its full weight; see `compute_margins`
# The width of a split's ramp, in knot intervals. A text or vector component has one interval with many thresholds.
RAMP_WIDTH, COMPONENT_RAMP_WIDTH = 1.0, 1 / 32


def predict_reference(full_model: LearnedPredictor, batch: NeighborBatch) -> FloatArray:
    """Return the reference estimates `(n_queries, n_outputs)`; NaN for a query without a neighbour.

    `batch` has the embeddings of `full_model`, and one list of neighbours, which all of its metrics share.
    """
    embedded_queries, embedded_rows, (candidates,) = batch.embedded_queries, batch.embedded_rows, batch.neighbors
    assert isinstance(embedded_queries, LearnedEmbeddedRows)
    neighbor_count = max(full_model.neighbor_counts)
    _, indices, stats = candidates.take_nearest(neighbor_count)
    stats[:, :, TOTAL_WEIGHT] *= np.minimum(
        compute_margins(candidates.distances, neighbor_count, candidates.distances) / NEIGHBOR_TAPER_MARGIN, 1
    )
    neighbors = []
    for query_points, stored_points in zip(embedded_queries.coordinates, embedded_rows.coordinates, strict=True):
        offsets = stored_points.take(indices, axis=0)
        offsets -= query_points[:, None]
        distances = np.sqrt(np.einsum("qnd,qnd->qn", offsets, offsets), dtype=np.float64)
        neighbors.append(Neighbors(np.where(indices < 0, np.inf, distances), indices, stats))
    member_means = embedded_queries.member_means.copy()
    for member_index, trees in enumerate(full_model.trees, len(full_model.metrics)):
        member_means[member_index] = predict_soft_trees(trees, full_model.knots, batch.queries.features)
    embedded_queries = replace(embedded_queries, member_means=member_means)
    return full_model.compute_vote(batch._replace(neighbors=neighbors, embedded_queries=embedded_queries)).values


def predict_soft_trees(trees: ObliviousTreeEnsemble, knots: Knots, features: FloatArray) -> FloatArray:
    """Return the predictions `(n_rows, n_outputs)` of `trees` with each split replaced by a linear ramp.

    A threshold between two levels or discrete values is half an interval from each, so those are predicted as before.
    """
    ranks = knots.locate_rows(features).evaluate_terms(trees.rank_table)[:, :, 0]
    is_component = knots.term_encoder.source_columns != knots.term_encoder.columns
    sums = np.zeros((len(features), trees.leaf_values.shape[2]))
    _accumulate_soft_leaf_values(
        np.ascontiguousarray(ranks),
        1 / np.where(is_component, COMPONENT_RAMP_WIDTH, RAMP_WIDTH),
        trees.split_terms,
        trees.thresholds,
        trees.leaf_values,
        np.empty(TREE_DEPTH),
        sums,
    )
    return trees.base_model.predict_from_effect_sums(expand_binary_scores(sums, len(trees.base_model.intercept)))


@noalloc_kernel
def _accumulate_soft_leaf_values(
    ranks: np.ndarray,
    ramp_slopes: FloatArray,
    split_terms: IntArray,
    thresholds: np.ndarray,
    leaf_values: np.ndarray,
    fractions: FloatArray,
    sums: FloatArray,
) -> None:
    """Add to `sums` `(n_rows, n_leaf_outputs)` each tree's expected leaf value for the rows with `ranks`.

    On a ramp, a row takes both branches. `fractions` `(TREE_DEPTH,)` is scratch space for the upper branches' weights.
    """
    for row in range(len(ranks)):
        for tree in range(len(split_terms)):
            base_leaf = ramp_bits = 0
            for depth in range(TREE_DEPTH):
                term = split_terms[tree, depth]
                fraction = 0.5 + (ranks[row, term] - thresholds[tree, depth]) * ramp_slopes[term]
                fractions[depth] = fraction
                base_leaf |= (fraction >= 1) << depth
                ramp_bits |= ((fraction > 0) & (fraction < 1)) << depth
            subset = ramp_bits
            while True:  # Visit every subset of `ramp_bits`, the empty one last.
                weight = 1.0
                if ramp_bits:
                    for depth in range(TREE_DEPTH):
                        if ramp_bits >> depth & 1:
                            weight *= fractions[depth] if subset >> depth & 1 else 1 - fractions[depth]
                for output in range(sums.shape[1]):
                    sums[row, output] += weight * leaf_values[tree, base_leaf | subset, output]
                if not subset:
                    break
                subset = (subset - 1) & ramp_bits
