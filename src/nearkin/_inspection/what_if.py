"""What-ifs: predictions for queries with some values changed.

A comparables model keeps the rows and weights of a reference query, and recomputes only their adjustments. The
prediction then follows the adjustment of the changed column, and has its direction. Other models use too many neighbors
to review, or make no adjustments, so they predict the changed query as they would any other.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import (
    GROSS_ADJUSTMENT,
    IMPUTATION_ADJUSTMENT_NAME,
    MIN_DISTANCE,
    Prediction,
    average_gross_fractions,
)
from nearkin._core.stored_queries import StoredQueries
from nearkin._errors import NearkinError, suggest_name
from nearkin._inspection.explain import build_explanation, compute_intervals, explain_votes
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.subject import Change, WhatIf
from nearkin._methods.comparables.predictor import ComparablesPredictor
from nearkin._methods.learned.predictor import MIN_PROBABILITY
from nearkin._schema.feature_groups import build_feature_group
from nearkin._schema.schema import EncodedTable, Schema
from nearkin._serialization import BoolArray, FloatArray
from nearkin._table.table import Table


def can_keep_comparables(model: Model) -> bool:
    """Return whether a what-if of `model` keeps its neighbors and their weights."""
    return isinstance(model.predictor, ComparablesPredictor)


def apply_changes(encoded: EncodedTable, changes: Table, option_name: str = "changes") -> EncodedTable:
    """Return `encoded` with the values of the one row of `changes` in every row. Each column must be a feature."""
    feature_names = [column.name for column in encoded.schema.source_columns]
    for name in changes.names:
        if name not in feature_names:
            suggestion = "" if name in encoded.schema.input_names else f" {suggest_name(name, feature_names)}"
            raise NearkinError(f"{option_name} names {name!r}, which the model does not use.{suggestion}")
    if not changes.names:
        return encoded
    changed = encoded.with_changes(changes)
    unseen_labels = [label for label in changed.unseen_labels if label.column not in changes.names] + [
        replace(label, row_index=row_index)
        for label in changed.unseen_labels
        if label.column in changes.names
        for row_index in range(len(changed.features))
    ]
    return replace(changed, unseen_labels=unseen_labels)


def explain_changes(
    model: Model,
    original: EncodedTable,
    changed: EncodedTable,
    coverage: float = 0.9,
    stored_queries: StoredQueries | None = None,
    reference: EncodedTable | None = None,
) -> Explanation:
    """Explain each row of `changed` as a what-if of the same row of `original`.

    The comparables are selected for `reference`, which defaults to `original`. Pass `changed` to select them again.
    """
    stored_queries = stored_queries or StoredQueries.create_unmatched(len(changed.features))
    reference = (reference or original) if can_keep_comparables(model) else changed
    reselected = _predict_rows(model, changed, stored_queries)
    original_values = _predict_rows(model, original, stored_queries).values
    explanations, prediction, references = _explain_with_references(
        model, reference.features, changed, stored_queries, reselected
    )
    is_kept = np.asarray(_find_differences(references, changed.features).any(axis=1))
    for index in np.flatnonzero(is_kept & ~np.isnan(prediction.values[:, 0])).tolist():
        prediction.diagnostics[index, MIN_DISTANCE] = reselected.diagnostics[index, MIN_DISTANCE]
        prediction.nearest_row_ids[index] = reselected.nearest_row_ids[index]
        if not model.class_count:
            prediction.diagnostics[index, GROSS_ADJUSTMENT] = _compute_gross_fraction(explanations[index])
    intervals = _compute_what_if_intervals(model, prediction, reselected, coverage)
    explanation = build_explanation(model, changed, explanations, prediction, intervals, coverage, stored_queries)

    def add_what_if(index: int, query: QueryExplanation) -> QueryExplanation:
        changes = _list_changes(original.schema, original.features[index], changed.schema, changed.features[index])
        if not changes and not is_kept[index]:
            return query
        what_if = WhatIf(
            changes,
            keeps_comparables=bool(is_kept[index]),
            original_values=original_values[index],
            reselected_values=reselected.values[index],
            reference_schema=reference.schema if is_kept[index] else changed.schema,
            reference_features=references[index],
        )
        return replace(query, what_if=what_if, flags=[*_flag_unadjusted_changes(query, what_if), *query.flags])

    return replace(explanation, queries=[add_what_if(*pair) for pair in enumerate(explanation.queries)])


def predict_changes(
    model: Model, reference: EncodedTable, features: FloatArray, coverage: float, stored_queries: StoredQueries
) -> tuple[FloatArray, FloatArray | None]:
    """Predict each row of `features` as a what-if of the one query in `reference` and `stored_queries`.

    Return the values (n_rows, n_outputs) and intervals (n_rows, 2) that `explain_changes` gives. The intervals are None
    for a classifier, or with too few rows for `coverage`.
    """
    repeats = np.zeros(len(features), np.int64)
    changed = EncodedTable(reference.schema, features, row_labels=(reference.row_labels or []) * len(features) or None)
    stored_queries = stored_queries.take(repeats)
    prediction = reselected = _predict_rows(model, changed, stored_queries)
    if can_keep_comparables(model):
        _, prediction, _ = _explain_with_references(
            model, reference.features[repeats], changed, stored_queries, reselected
        )
    return prediction.values, _compute_what_if_intervals(model, prediction, reselected, coverage)


def _predict_rows(model: Model, encoded: EncodedTable, stored_queries: StoredQueries) -> Prediction:
    """Predict `encoded` from its own neighbors, leaving out the stored rows that `stored_queries` says to."""
    return model.predict_out_of_sample(encoded.features, stored_queries.left_out_row_ids, row_labels=encoded.row_labels)


def _find_differences(features: FloatArray, other_features: FloatArray) -> BoolArray:
    """Return a mask of the elements that differ. NaN equals NaN."""
    return (features != other_features) & ~(np.isnan(features) & np.isnan(other_features))


def _explain_with_references(
    model: Model, references: FloatArray, changed: EncodedTable, stored_queries: StoredQueries, reselected: Prediction
) -> tuple[list[QueryExplanation], Prediction, FloatArray]:
    """Explain `changed` with the neighbors of `references`. `reselected` is its prediction from its own neighbors.

    Return the explanations, their prediction, and the references that were used. A reference without neighbors is
    replaced by the changed query. One with a neighbor that is not earlier than the changed time takes that time.
    """
    explanations, prediction = explain_votes(model, replace(changed, features=references), stored_queries)
    time_index, used_references = model.schema.time_index, references.copy()
    for index, explanation in enumerate(explanations):
        if not len(explanation.rows):
            used_references[index] = changed.features[index]
        elif time_index is not None:
            time = changed.features[index, time_index]
            if (explanation.rows.features[:, time_index] >= time).any():
                used_references[index, time_index] = time
    if _find_differences(used_references, references).any():
        explanations, prediction = explain_votes(model, replace(changed, features=used_references), stored_queries)

    # The prediction may be the model's cached one, so it is copied.
    prediction = prediction._replace(reduced_votes=None).take(np.arange(len(references)))
    is_changed = _find_differences(used_references, changed.features)
    indices_by_predictor = defaultdict(list)  # A left-out stored row has the predictor of its fold.
    for index in np.flatnonzero(is_changed.any(axis=1)).tolist():
        # A value that stays unknown keeps its imputation.
        features = np.where(is_changed[index], reselected.features[index], explanations[index].features)
        prediction.features[index] = features
        if len(explanations[index].rows):
            shared_adjustments = dict(explanations[index].shared_adjustments)
            if not _find_differences(features, changed.features[index]).any():
                shared_adjustments.pop(IMPUTATION_ADJUSTMENT_NAME, None)
            explanations[index] = replace(explanations[index], features=features, shared_adjustments=shared_adjustments)
            indices_by_predictor[explanations[index].predictor].append(index)
    for indices in indices_by_predictor.values():
        for index, explanation in zip(indices, _readjust([explanations[index] for index in indices]), strict=True):
            explanations[index] = _clip_values(model, explanation)
            prediction.values[index] = explanations[index].values
    return explanations, prediction, used_references


def _readjust(explanations: list[QueryExplanation]) -> Iterator[QueryExplanation]:
    """Yield `explanations`, which share a predictor, with values and distances that are recomputed for their features.

    The weights and the shared adjustments stay as they are.
    """
    predictor = explanations[0].predictor
    assert isinstance(predictor, ComparablesPredictor)
    # Each pair of a query and a comparable is one query with one neighbor.
    counts = [len(explanation.rows) for explanation in explanations]
    queries = predictor.embed_rows(np.repeat([explanation.features for explanation in explanations], counts, axis=0))
    rows = predictor.embed_rows(np.concatenate([explanation.rows.features for explanation in explanations]))
    targets = np.concatenate([explanation.rows.targets for explanation in explanations])[:, None, None]
    adjusted_targets = predictor.adjust_targets(queries, rows, np.arange(len(targets))[:, None], targets)[:, 0]
    distances = np.linalg.norm(rows.coordinates[0] - queries.coordinates[0], axis=1) + queries.extrapolation_distances
    for explanation, stop in zip(explanations, np.cumsum(counts), strict=True):
        pairs = slice(stop - len(explanation.rows), stop)
        values = explanation.weights @ adjusted_targets[pairs] + sum(explanation.shared_adjustments.values())
        yield replace(explanation, values=values, distances=distances[pairs], nearest_unlike_neighbor=None)


def _clip_values(model: Model, explanation: QueryExplanation) -> QueryExplanation:
    """Return `explanation`, with a further adjustment named "limit" if its shared ones give an impossible value."""
    values, shared_adjustments = explanation.values, explanation.shared_adjustments
    lower_bound = 0.0 if model.class_count else model.unfiltered_model.calibration.lower_bound
    if not shared_adjustments or values.min() >= lower_bound:
        return explanation
    if model.class_count:
        clipped_values = np.maximum(values, MIN_PROBABILITY) / np.maximum(values, MIN_PROBABILITY).sum()
    else:
        clipped_values = np.maximum(values, lower_bound)
    shared_adjustments = shared_adjustments | {"limit": clipped_values - values}
    return replace(explanation, values=clipped_values, shared_adjustments=shared_adjustments)


def _compute_gross_fraction(explanation: QueryExplanation) -> float:
    """Return the `GROSS_ADJUSTMENT` diagnostic of `explanation`, which leaves out the shared adjustments."""
    _, gross_adjustments = replace(explanation, shared_adjustments={}).compute_net_and_gross()
    return float(average_gross_fractions(gross_adjustments, explanation.rows.targets, explanation.weights))


def _compute_what_if_intervals(
    model: Model, prediction: Prediction, reselected: Prediction, coverage: float
) -> FloatArray | None:
    """Return intervals (n_queries, 2) around `prediction`, or None where `compute_intervals` does.

    Only the interval of `reselected` is calibrated for the changed query. The result contains both that interval and
    its translation to `prediction`, so it has at least the same coverage.
    """
    if (intervals := compute_intervals(model, reselected, coverage)) is None:
        return None
    translated = intervals + (prediction.values - reselected.values)
    lower_bounds = np.where(
        prediction.values[:, 0] >= model.calibration.lower_bound, model.calibration.lower_bound, -np.inf
    )
    intervals[:, 0] = np.minimum(intervals[:, 0], np.maximum(translated[:, 0], lower_bounds))
    intervals[:, 1] = np.maximum(intervals[:, 1], translated[:, 1])
    # The filter may leave no neighbor for the changed query. The reference's diagnostics then size the interval.
    if (is_unpredicted := np.isnan(reselected.values[:, 0])).any():
        intervals[is_unpredicted] = model.calibration.compute_intervals(prediction.take(is_unpredicted), coverage)
    return intervals


def _list_changes(
    old_schema: Schema, old_features: FloatArray, new_schema: Schema, new_features: FloatArray
) -> list[Change]:
    """Return a `Change` for each feature group in which the two encoded rows differ."""
    changes, is_changed = [], _find_differences(old_features, new_features)
    for span in new_schema.spans:
        if is_changed[span].any():
            old_group, new_group = (
                build_feature_group(schema, span, features, features[None][:0], adjustments=None)
                for schema, features in ((old_schema, old_features), (new_schema, new_features))
            )
            changes.append(Change(new_group.name, old_group.query_value, new_group.query_value))
    return changes


def _flag_unadjusted_changes(explanation: QueryExplanation, what_if: WhatIf) -> list[str]:
    """Return a flag for each changed feature group that has no effect, because the comparables are kept."""
    if not what_if.keeps_comparables:
        return []
    is_changed = _find_differences(what_if.reference_features, explanation.given_features)
    return [
        f"{group.name} has no adjustment, so changing it does not move the prediction"
        for span, group in zip(explanation.schema.spans, explanation.build_feature_groups(), strict=True)
        if group.adjustments is None and is_changed[span].any()
    ]
