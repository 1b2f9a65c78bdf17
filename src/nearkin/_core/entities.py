"""Estimation of the error for a new entity, such as a patient, when rows share entities and no `group` is given.

A held-out visit is predicted from the same patient's other visits, so the reported error is that for a known patient.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin._core.model import Model
from nearkin._core.scores import compute_scores
from nearkin._core.validation import sample_validation_indices
from nearkin._schema.inference import ID_NAME_PATTERN
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.records import NO_GROUP, sample_evenly

MIN_ENTITY_COUNT = 20
MIN_SHARING_RATE = 0.4  # fraction of rows whose nearest neighbor has the same entity, in excess of chance
SAMPLE_SIZE = 1000
MIN_ERROR_RATIO = 1.2  # of a new entity's RMS error to a known entity's, above which it is reported


class EntityError(NamedTuple):
    """The column that identifies entities, and the scores by name when whole entities are held out."""

    column: str
    errors: dict[str, float]


def get_new_entity_error(model: Model) -> EntityError | None:
    """Return the cached error estimate for a new entity, or None unless it clearly exceeds a known entity's."""
    return model.get_cached(_estimate_new_entity_error)


def _estimate_new_entity_error(model: Model) -> EntityError | None:
    """Score the model with whole entities held out, using the column that nearest neighbors most often share.

    Return None if no column qualifies, or the error ratio is at most `MIN_ERROR_RATIO`. A learned model's fold
    predictors were fitted on the entity's other rows, so its estimate is somewhat low.
    """
    if model.rows.groups is not None or model.store.row_count > len(model.rows) or model.metadata.is_condensed:
        return None
    if not (candidates := _find_entity_columns(model)):
        return None
    order = model.rows.compute_canonical_order(model.schema)
    order = order if model.store.inlier_mask is None else order[model.store.inlier_mask[order]]
    row_indices = sample_evenly(sample_validation_indices(model, order), SAMPLE_SIZE)
    queries = model.store.get_validation_queries(model.group_duplicate_records().rows.take(row_indices))
    nearest_indices = model.store.row_id_lookup.find_row_indices(
        model.group_duplicate_records().predict_queries(queries).nearest_row_ids
    )

    def compute_sharing_rate(entities: IntArray) -> float:
        """Return the fraction of sampled rows whose nearest neighbor has the same entity, minus the chance rate."""
        frequencies = np.unique(entities, return_counts=True)[1] / len(entities)
        is_shared = (entities[row_indices] == entities[nearest_indices]) & (entities[row_indices] != NO_GROUP)
        return float(is_shared.mean() - frequencies @ frequencies)

    name, column_index, entities = max(candidates, key=lambda candidate: compute_sharing_rate(candidate[2]))
    if compute_sharing_rate(entities) < MIN_SHARING_RATE:
        return None
    grouped_model = replace(model, store=model.store.with_rows(replace(model.rows, groups=entities)))
    rows = grouped_model.rows.take(row_indices)
    if column_index is not None and model.schema.columns[column_index].accepts_new_levels:
        rows.features[:, column_index] = len(model.schema.columns[column_index].levels)
    known_scores = _score_left_out(model, queries, rows.targets, rows.weights)
    new_scores = _score_left_out(grouped_model, model.store.get_validation_queries(rows), rows.targets, rows.weights)
    score_name, power = ("brier", 2) if model.class_count else ("rmse", 1)
    return (
        EntityError(name, new_scores)
        if known_scores and new_scores and new_scores[score_name] > MIN_ERROR_RATIO**power * known_scores[score_name]
        else None
    )


def _find_entity_columns(model: Model) -> list[tuple[str, int | None, IntArray]]:
    """Return (name, column index, each row's entity code) for each column that may identify entities.

    The column index is None for the `id` column, and the code is `NO_GROUP` for a missing value.
    """
    schema, rows = model.schema, model.rows
    candidates: list[tuple[str, int | None, IntArray]] = []
    if rows.row_labels is not None and schema.id_column is not None:
        labels = rows.row_labels.astype(str)
        candidates.append(
            (schema.id_column, None, np.where(labels == "", NO_GROUP, np.unique(labels, return_inverse=True)[1]))
        )
    for index, column in zip(schema.source_indices, schema.source_columns, strict=True):
        if column.accepts_new_levels or (column.is_plain_number and ID_NAME_PATTERN.fullmatch(column.name)):
            values = rows.features[:, index]
            candidates.append(
                (column.name, index, np.where(np.isnan(values), NO_GROUP, np.unique(values, return_inverse=True)[1]))
            )
    return [
        candidate
        for candidate in candidates
        if MIN_ENTITY_COUNT <= len(np.unique(candidate[2])) <= (1 - MIN_SHARING_RATE / 2) * len(rows)
    ]


def _score_left_out(model: Model, queries: Queries, targets: FloatArray, weights: FloatArray) -> dict[str, float]:
    """Return the scores of the out-of-fold predictions for `queries`, over those with a neighbor; {} if none has."""
    values = model.predict_left_out(queries).values
    has_prediction = ~np.isnan(values[:, 0])
    return (
        compute_scores(values[has_prediction], targets[has_prediction], weights[has_prediction], model.class_count)
        if has_prediction.any()
        else {}
    )
