"""Influence of the stored rows: how much the leave-one-out error would increase without each."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictor import Vote
from nearkin._core.scores import get_scorers
from nearkin._methods.comparables.predictor import ComparablesPredictor
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.neighbor_index import LocalIndex, NeighborBatch
from nearkin._store.unique_rows import ROW_COUNT, TARGET_MEAN, TOTAL_WEIGHT

MIN_NEIGHBORS = 5  # Removing the only neighbor would leave no prediction to compare with.
MAX_NEIGHBOR_WEIGHT = 0.75  # caps the removed weight, for the same reason


def _compute_removal_effects(model: Model) -> tuple[FloatArray, FloatArray]:
    """Return each row's removal effect (n_rows,) and its leave-one-out prediction (n_rows, n_outputs).

    The effect is the increase in the other rows' total squared error, or Brier score, if the row's weight went to their
    other neighbors.
    """
    model = model.group_duplicate_records()
    predictor, rows, index = model.predictor, model.rows, model.index
    if isinstance(predictor, KNNPredictor | ComparablesPredictor) and predictor.k < MIN_NEIGHBORS:
        predictor = replace(predictor, k=MIN_NEIGHBORS)
    assert isinstance(index, LocalIndex)
    unique_rows = index.unique_rows
    is_inlier = unique_rows.inverse_indices >= 0
    weights = is_inlier * rows.weights / rows.weights.mean()

    def sum_effects(query_indices: IntArray, batch: NeighborBatch) -> tuple[list[np.ndarray], BoolArray]:
        """Return the finished queries' indices, predictions and effects by unique row, and a mask of those queries."""
        vote = predictor.compute_vote(batch)
        has_weight = (vote.weights != 0) & vote.has_enough_neighbors[:, None]
        loss_increases, gradients = _compute_neighbor_effects(vote, rows.targets[query_indices], model.class_count > 0)
        unique_indices, inverse = np.unique(vote.neighbors.indices[has_weight], return_inverse=True)
        sums = [
            np.bincount(inverse, (effects * weights[query_indices, None])[has_weight])
            for effects in (loss_increases, gradients)
        ]
        is_complete = vote.has_enough_neighbors
        return [query_indices[is_complete], vote.values[is_complete], unique_indices, *sums], is_complete

    batches = index.map_batches(Queries.from_stored_rows(rows), sum_effects, predictor.neighbor_counts)
    row_indices, values, unique_indices, loss_increases, gradients = map(np.concatenate, zip(*batches, strict=True))
    values = values[np.argsort(row_indices)]
    row_increases, row_gradients = (
        np.bincount(unique_indices, effects, len(unique_rows))[unique_rows.inverse_indices]
        for effects in (loss_increases, gradients)
    )
    # The rows of one unique row divide its effect by weight, corrected for how each one's target shifts their mean.
    stats = unique_rows.stats[unique_rows.inverse_indices]
    return is_inlier * rows.weights / stats[:, TOTAL_WEIGHT] * (
        row_increases - row_gradients * (rows.targets - stats[:, TARGET_MEAN])
    ), values


def _compute_neighbor_effects(vote: Vote, y_true: FloatArray, is_classifier: bool) -> tuple[FloatArray, FloatArray]:
    """Return the increase in each query's loss without each neighbor, and the loss's gradient in that target.

    Both have shape (n_queries, n_neighbors). The removed weight is redistributed over the other neighbors in
    proportion. The loss is the squared error or, for a classifier, the Brier score, whose gradient is returned as 0.
    """
    targets, weights, values = vote.neighbors.stats[:, :, TARGET_MEAN], vote.weights, vote.values
    # Each row of a unique row is removed separately, with the others left in.
    counts = np.maximum(vote.neighbors.stats[:, :, ROW_COUNT], 1)
    leverages = weights / (1 - np.minimum(weights / counts, MAX_NEIGHBOR_WEIGHT))
    if not is_classifier:
        error = values - y_true[:, None]
        deviations = targets + (0 if vote.target_adjustments is None else vote.target_adjustments)
        deviations = deviations - np.sum(weights * deviations, axis=1, keepdims=True)
        return leverages * deviations * (leverages / counts * deviations - 2 * error), 2 * weights * error
    errors = values - (y_true[:, None] == np.arange(values.shape[1]))
    labels = targets.astype(np.int64)
    error_projections = np.take_along_axis(errors, labels, 1) - np.sum(errors * values, axis=1, keepdims=True)
    squared_deviations = 1 - 2 * np.take_along_axis(values, labels, 1) + np.sum(values**2, axis=1, keepdims=True)
    return leverages * (leverages / counts * squared_deviations - 2 * error_projections), np.zeros(weights.shape)


def _standardize_within_classes(effects: FloatArray, labels: IntArray) -> FloatArray:
    """Center `effects` within each class of `labels`, and cap each class's standard deviation at the overall one.

    Every row of a rare class is hard to predict, so a row is compared only with its own class.
    """
    sizes = np.bincount(labels)[labels]
    centered = effects - np.bincount(labels, effects)[labels] / sizes
    class_stds, overall_std = np.sqrt(np.bincount(labels, centered**2)[labels] / sizes), np.sqrt(np.mean(centered**2))
    return centered * np.divide(overall_std, class_stds, out=np.ones(len(effects)), where=class_stds > overall_std)


def rank_rows_by_influence(model: Model, max_rows_per_end: int | None = None) -> dict[str, list[Any]]:
    """Return table columns that list the stored rows by ascending influence, the most harmful first.

    A row's influence is the increase in the other rows' loss without it, minus the excess of its own loss over the
    mean. With `max_rows_per_end`, only that many rows from each end are listed. The keys are "row", "id" (if the rows
    have labels), "influence", "target" and "predicted".
    """
    rows = model.rows
    effects, values = _compute_removal_effects(model)
    has_no_prediction = np.isnan(values[:, 0])
    if not has_no_prediction.all():
        losses = next(iter(get_scorers(model.class_count).values())).compute_losses(values, rows.targets)
        excess = losses - np.average(losses[~has_no_prediction], weights=rows.weights[~has_no_prediction])
        effects -= np.nan_to_num(excess) * rows.weights / rows.weights.mean()
    if model.class_count:
        effects = _standardize_within_classes(effects, rows.targets.astype(np.int64))
    order = np.lexsort((rows.row_ids, effects))
    if max_rows_per_end is not None and len(order) > 2 * max_rows_per_end:
        order = np.r_[order[:max_rows_per_end], order[-max_rows_per_end:]]
    listed_rows = rows.take(order)
    classes = model.target.classes
    predicted = values[order, 0] if classes is None else classes[values[order].argmax(axis=1)]
    return {
        "row": listed_rows.row_ids.tolist(),
        **({} if listed_rows.row_labels is None else {"id": listed_rows.row_labels.tolist()}),
        "influence": effects[order].tolist(),
        "target": listed_rows.decode_targets(classes),
        "predicted": [
            None if is_missing else value
            for value, is_missing in zip(predicted.tolist(), has_no_prediction[order], strict=True)
        ],
    }
