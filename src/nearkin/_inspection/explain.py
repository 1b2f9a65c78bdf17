"""Construction of explanations from the same votes that make the predictions."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import Prediction, VoteReducer
from nearkin._core.predictor import NeighborPredictor, Vote
from nearkin._core.stored_queries import StoredQueries, build_row_probe
from nearkin._errors import NearkinError
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.flags import find_flags
from nearkin._inspection.query_explanation import MAX_LISTED_ROWS, NearestUnlikeNeighbor, QueryExplanation
from nearkin._inspection.subject import find_subjects, format_row_labels
from nearkin._schema.feature_groups import find_imputed_spans
from nearkin._schema.schema import EncodedTable
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.conditions import RowIdCondition
from nearkin._store.constraints import Queries
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import TARGET_MEAN, TOTAL_WEIGHT
from nearkin._text.formatting import format_count, format_value


def explain_predictions(
    model: Model,
    encoded: EncodedTable,
    coverage: float = 0.9,
    stored_queries: StoredQueries | None = None,
    *,
    max_neighbors: int | None = None,
) -> Explanation:
    """Explain each row of `encoded`: its neighbors, weights, adjustments, flags and interval at `coverage`.

    A query in `stored_queries.left_out_row_ids` is explained without its own row, by the predictor of its fold.
    `max_neighbors` limits the neighbors that each explanation keeps; the others still count in its prediction.
    """
    stored_queries = stored_queries or StoredQueries.create_unmatched(len(encoded.features))
    explanations, prediction = explain_votes(model, encoded, stored_queries, max_neighbors)
    intervals = compute_intervals(model, prediction, coverage)
    return build_explanation(model, encoded, explanations, prediction, intervals, coverage, stored_queries)


def explain_votes(
    model: Model, encoded: EncodedTable, stored_queries: StoredQueries, max_neighbors: int | None = None
) -> tuple[list[QueryExplanation], Prediction]:
    """Return the neighbors, weights and adjustments of each row of `encoded`, and the rows' prediction."""
    if not len(features := encoded.features):
        raise NearkinError("There are no rows to explain.")
    new_indices = np.flatnonzero(stored_queries.left_out_row_ids < 0)
    stored_indices = np.flatnonzero(stored_queries.left_out_row_ids >= 0)
    explanations, prediction = _explain_queries(
        model, Queries.from_new_rows(features, encoded.row_labels).take(new_indices), max_neighbors
    )
    explanations_by_query = dict(zip(new_indices.tolist(), explanations, strict=True))
    if len(stored_indices):
        prediction = model.predict_out_of_sample(
            features, stored_queries.left_out_row_ids, row_labels=encoded.row_labels
        )
        queries = model.build_left_out_queries(
            stored_queries.left_out_row_ids[stored_indices], features[stored_indices]
        )
        for query_indices, fold_model in model.iter_fold_models(queries.constraints):
            explanations, _ = _explain_queries(fold_model, queries.take(query_indices), max_neighbors)
            explanations_by_query |= zip(stored_indices[query_indices].tolist(), explanations, strict=True)
    return [explanations_by_query[index] for index in range(len(features))], prediction


def compute_intervals(model: Model, prediction: Prediction, coverage: float) -> FloatArray | None:
    """Return the intervals (n_queries, 2), or None for a classifier or with too few rows for `coverage`."""
    if model.calibration.describe_insufficient_rows(coverage) or model.class_count:
        return None
    return model.calibration.compute_intervals(prediction, coverage)


def build_explanation(
    model: Model,
    encoded: EncodedTable,
    explanations: list[QueryExplanation],
    prediction: Prediction,
    intervals: FloatArray | None,
    coverage: float,
    stored_queries: StoredQueries,
) -> Explanation:
    """Add each query's subject, flags and interval to `explanations`, which are as from `explain_votes`."""
    flags = find_flags(model, encoded, prediction, stored_queries.in_sample_row_ids)
    is_imputed = find_imputed_spans(model.schema, encoded.features, prediction.features)
    subjects = find_subjects(model, encoded, prediction.features, stored_queries)
    filter_row_labels = _find_filter_row_labels(model)
    results = [
        replace(
            explanation,
            schema=encoded.schema,
            subject=subjects[index],
            flags=flags[index],
            filter_row_labels=filter_row_labels,
            coverage=coverage,
            interval=None if intervals is None else tuple(intervals[index].tolist()),
            original_features=encoded.features[index] if is_imputed[index].any() else None,
        )
        for index, explanation in enumerate(explanations)
    ]
    return Explanation(encoded.schema, model.target, results, _describe_model(model))


def identify_subjects(
    explanation: Explanation, model: Model, X: object, encoded: EncodedTable, default_label: str | None = None
) -> Explanation:
    """Return `explanation` with the labels and targets of the table `X`, for subjects that are not stored rows.

    `encoded` is the encoding of `X`. `default_label` is for a subject that has no label.
    """
    probe, classes, queries = build_row_probe(model, X, encoded), model.target.classes, []
    labels = [None] * len(explanation) if probe.row_labels is None else probe.row_labels
    for query, label, code in zip(explanation.queries, labels, probe.targets.tolist(), strict=True):
        target = query.subject.target
        if target is None and classes is None and not math.isnan(code):
            target = code
        elif target is None and classes is not None and code < len(classes):
            target = classes.tolist()[int(code)]
        subject = replace(query.subject, label=query.subject.label or label or default_label, target=target)
        queries.append(replace(query, subject=subject))
    return replace(explanation, queries=queries)


def _describe_model(model: Model) -> str:
    """Return a phrase with the method of `model`, its target, and the number and time range of its rows."""
    method = {"comparables": f"{model.n_neighbors}-comparable model", "learned": "learned model"}.get(
        model.predictor.traits.kind, f"{model.n_neighbors}-nearest-neighbour model" if model.n_neighbors else "model"
    )
    description = f"{method} of {model.target.name}, with {format_count(model.store.row_count, 'row')}"
    if (time_index := model.schema.time_index) is None:
        return description
    column, statistics = model.schema.columns[time_index], model.store.statistics
    first, last = column.decode(np.array([statistics.minima[time_index], statistics.maxima[time_index]]))
    return f"{description} ({column.name} {format_value(first)} to {format_value(last)})"


def _find_filter_row_labels(model: Model) -> dict[int, str]:
    """Return the labels, by row ID, of the first `MAX_LISTED_ROWS` rows in each of the filter's lists."""
    condition = model.conditions[0] if model.conditions else None
    if model.schema.id_column is None or not isinstance(condition, RowIdCondition):
        return {}
    row_ids = [*condition.exclude[:MAX_LISTED_ROWS], *(condition.only or ())[:MAX_LISTED_ROWS]]
    return dict(zip(row_ids, format_row_labels(model.store.get_rows_by_id(np.array(row_ids, np.int64))), strict=True))


def _explain_queries(
    model: Model, queries: Queries, max_neighbors: int | None
) -> tuple[list[QueryExplanation], Prediction]:
    """Return an explanation of each query, without its flags or interval yet, and the queries' prediction."""
    mean_pairwise_distance = model.mean_pairwise_distance if len(queries.features) else np.nan
    prediction = model.predict_queries(
        queries, VoteReducer(partial(_explain_batch, model, mean_pairwise_distance, max_neighbors), np.dtype(object))
    )
    assert prediction.reduced_votes is not None
    unlike_neighbors = (
        _find_nearest_unlike_neighbors(
            model, queries._replace(features=prediction.features), prediction.values.argmax(axis=1)
        )
        if model.class_count
        else {}
    )
    explanations = enumerate(prediction.reduced_votes)
    return [
        replace(explanation, nearest_unlike_neighbor=unlike_neighbors.get(query_index))
        for query_index, explanation in explanations
    ], prediction


def _explain_batch(
    model: Model, mean_pairwise_distance: float, max_neighbors: int | None, batch: NeighborBatch, vote: Vote
) -> np.ndarray:
    """Return an object array with a `QueryExplanation` for each query, or None where it needs more neighbors."""
    explanations = np.full(len(vote.has_enough_neighbors), None, object)
    for query_index in np.flatnonzero(vote.has_enough_neighbors).tolist():
        explanations[query_index] = _explain_vote(
            model, batch, vote, query_index, mean_pairwise_distance, max_neighbors
        )
    return explanations


def _explain_vote(
    model: Model,
    batch: NeighborBatch,
    vote: Vote,
    query_index: int,
    mean_pairwise_distance: float,
    max_neighbors: int | None,
) -> QueryExplanation:
    """Return the explanation of the query at `query_index` in `batch`.

    Each unique row's weight in `vote` is divided among its stored rows in proportion to their sample weights. The rows
    are sorted by descending absolute weight, then by distance and row ID, and cut to `max_neighbors`.
    """
    ranks, rows = np.flatnonzero(vote.weights[query_index]), batch.unique_rows.rows
    indices, first_occurrences, inverse = np.unique(
        vote.neighbors.indices[query_index, ranks], return_index=True, return_inverse=True
    )
    unique_weights = np.bincount(inverse, vote.weights[query_index, ranks])
    total_weights = vote.neighbors.stats[query_index, ranks[first_occurrences], TOTAL_WEIGHT]
    distances = _compute_neighbor_distances(
        model.predictor,
        batch,
        query_index,
        unique_indices=indices,
        search_distances=vote.neighbors.distances[query_index, ranks[first_occurrences]],
    )
    row_indices, member_owners = batch.unique_rows.get_members(indices)
    # The query's own row may belong to a unique row, but was excluded from the vote.
    if (own_row_ids := batch.queries.constraints.own_row_ids) is not None:
        is_other_row = rows.row_ids[row_indices] != own_row_ids[query_index]
        row_indices, member_owners = row_indices[is_other_row], member_owners[is_other_row]
    distances = distances[member_owners]
    weights = unique_weights[member_owners] * (rows.weights[row_indices] / total_weights[member_owners])
    order = np.lexsort((rows.row_ids[row_indices], distances, -np.abs(weights)))[:max_neighbors]
    return QueryExplanation(
        schema=model.schema,
        target=model.target,
        predictor=model.predictor,
        features=batch.queries.features[query_index],
        values=vote.values[query_index],
        rows=rows.take(row_indices[order]),
        distances=distances[order],
        weights=weights[order],
        shared_adjustments={name: adjustment[query_index] for name, adjustment in vote.shared_adjustments.items()},
        mean_pairwise_distance=mean_pairwise_distance,
        omitted_neighbor_count=len(weights) - len(order),
        conditions=model.conditions,
    )


def _compute_neighbor_distances(
    predictor: NeighborPredictor,
    batch: NeighborBatch,
    query_index: int,
    unique_indices: IntArray,
    search_distances: FloatArray,
) -> FloatArray:
    """Return the distances from one query to the unique rows `unique_indices`.

    With one metric space these are `search_distances`. With several, which are all Euclidean, they are the weighted
    means of the distances in each.
    """
    if len(space_weights := predictor.traits.space_weights) == 1:
        return search_distances
    spaces = zip(space_weights, batch.embedded_queries.coordinates, batch.embedded_rows.coordinates, strict=True)
    weighted_distances = [
        space_weight * np.linalg.norm(row_coordinates[unique_indices] - query_coordinates[query_index], axis=1)
        for space_weight, query_coordinates, row_coordinates in spaces
    ]
    return np.sum(weighted_distances, 0, np.float64)


def _find_nearest_unlike_neighbors(
    model: Model, queries: Queries, predicted_classes: IntArray
) -> dict[int, NearestUnlikeNeighbor]:
    """Return each query's nearest row of a class other than its predicted one, by query index.

    The search is widened until it finds one. A query with no such eligible row is omitted.
    """

    def find_in_batch(
        query_indices: IntArray, batch: NeighborBatch
    ) -> tuple[dict[int, NearestUnlikeNeighbor], BoolArray]:
        """Return the batch's nearest unlike neighbors by query index, and a mask of the queries that are finished."""
        unlike_neighbors = {}
        indices = np.concatenate([neighbors.indices for neighbors in batch.neighbors], axis=1)
        labels = np.concatenate([neighbors.stats[:, :, TARGET_MEAN] for neighbors in batch.neighbors], axis=1)
        is_unlike, rows = (indices >= 0) & (labels != predicted_classes[query_indices, None]), batch.unique_rows.rows
        for query_index in np.flatnonzero(is_unlike.any(axis=1)).tolist():
            unique_indices = indices[query_index, is_unlike[query_index]]
            search_distances = batch.neighbors[0].distances[
                query_index, is_unlike[query_index, : batch.neighbors[0].indices.shape[1]]
            ]
            distances = _compute_neighbor_distances(
                model.predictor, batch, query_index, unique_indices, search_distances
            )
            members, _ = batch.unique_rows.get_members(unique_indices[[distances.argmin()]])
            first_member = members[[rows.row_ids[members].argmin()]]
            unlike_neighbors[int(query_indices[query_index])] = NearestUnlikeNeighbor(
                rows.take(first_member), float(distances.min())
            )
        return unlike_neighbors, is_unlike.any(axis=1) | (batch.neighbors[0].indices[:, -1] < 0)

    batches = model.index.map_batches(queries, find_in_batch, model.predictor.neighbor_counts)
    return {query_index: neighbor for unlike_neighbors in batches for query_index, neighbor in unlike_neighbors.items()}
