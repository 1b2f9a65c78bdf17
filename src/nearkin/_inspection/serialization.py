"""The JSON form of one query's explanation."""

import numpy as np

from nearkin._inspection.query_explanation import MAX_LISTED_ROWS, QueryExplanation
from nearkin._schema.feature_groups import FeatureGroup
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._serialization import FloatArray, State
from nearkin._store.records import StoredRows


def serialize_explanation(explanation: QueryExplanation) -> State:
    """Return the query's values, prediction, flags, neighbors and grid as JSON-serializable data."""
    original_values, completed_values = _decode_rows(
        explanation.schema, np.array([explanation.given_features, explanation.features])
    )
    names = [
        explanation.schema.columns[column_index].name
        for _, span, _ in explanation.iter_imputed_spans()
        for column_index in span
    ]
    imputed_values = {name: completed_values[name] for name in names if name in completed_values}
    result: State = {"values": original_values, "assumed": imputed_values, "prediction": None}
    labels = [] if explanation.target.classes is None else explanation.target.classes.tolist()

    def serialize_outputs(values: FloatArray) -> object:
        return dict(zip(map(str, labels), values.tolist(), strict=True)) if labels else float(values[0])

    if len(explanation.rows) and labels:
        result |= {
            "prediction": labels[explanation.output_index],
            "probabilities": serialize_outputs(explanation.values),
        }
    elif len(explanation.rows):
        lower, upper = (None, None) if explanation.interval is None else explanation.interval
        result |= {
            "prediction": serialize_outputs(explanation.values),
            "coverage": explanation.coverage,
            "lower": lower,
            "upper": upper,
        }
    names, amounts = explanation.get_named_adjustments()
    columns = [column.name for column in explanation.schema.source_columns]
    neighbors = _describe_neighbors(explanation, explanation.rows, explanation.distances)
    details = zip(
        explanation.weights,
        explanation.compute_adjusted_targets(amounts),
        amounts,
        explanation.schema.sum_by_source_column(explanation.compute_distance_fractions()),
        strict=True,
    )
    for neighbor, (weight, adjusted, amount, fractions) in zip(neighbors, details, strict=True):
        neighbor |= {"weight": float(weight), "adjusted": serialize_outputs(adjusted)}
        neighbor["adjustments"] = dict(zip(names, amount[:, explanation.output_index].tolist(), strict=True))
        neighbor["distance_shares"] = dict(zip(columns, fractions.tolist(), strict=True))
    for neighbor, row_features in zip(neighbors, explanation.rows.features, strict=True):
        if contrasts := explanation.schema.describe_differences(explanation.features, row_features):
            neighbor["contrasts"] = contrasts
    for name, values in explanation.compute_neighbor_measures().items():
        for neighbor, value in zip(neighbors, _to_json_list(values) or (), strict=True):
            neighbor[name] = value
    result |= {
        "flags": explanation.flags,
        "neighbours": neighbors,
        "grid": list(map(_describe_feature_group, explanation.select_grid_groups())),
    }
    if omitted_count := explanation.omitted_neighbor_count:
        result["omitted_neighbours"] = {"count": omitted_count, "weight": 1 - float(explanation.weights.sum())}
    subject = explanation.subject
    own_rows = subject.other_rows and subject.other_rows.take(np.arange(min(len(subject.other_rows), MAX_LISTED_ROWS)))
    result["subject"] = {
        "id": subject.label,
        "target": subject.target,
        "own_rows": describe_rows(explanation.schema, explanation.target, own_rows) if own_rows else [],
    }
    if what_if := explanation.what_if:
        original, reselected = (
            None if np.isnan(values[0]) else serialize_outputs(values)
            for values in (what_if.original_values, what_if.reselected_values)
        )
        result["what_if"] = {
            "changes": [
                {"name": change.name, "from": change.old_value, "to": change.new_value} for change in what_if.changes
            ],
            "keeps_comparables": what_if.keeps_comparables,
            "original_prediction": original,
            "reselected_prediction": reselected,
        }
    if explanation.nearest_unlike_neighbor:
        result["nearest_of_another_class"] = _describe_neighbors(
            explanation,
            explanation.nearest_unlike_neighbor.row,
            np.array([explanation.nearest_unlike_neighbor.distance]),
        )[0]
    return result


def _describe_neighbors(explanation: QueryExplanation, rows: StoredRows, distances: FloatArray) -> list[State]:
    """Return the result of `describe_rows` for `rows`, with each row's "distance" added."""
    descriptions = describe_rows(explanation.schema, explanation.target, rows)
    return [
        description | {"distance": distance}
        for description, distance in zip(descriptions, distances.tolist(), strict=True)
    ]


def _to_json_list(values: FloatArray | None) -> list[float | None] | None:
    """Return `values` as a list with None for NaN, or None if `values` is None."""
    return None if values is None else [None if np.isnan(value) else value for value in values.tolist()]


def _describe_feature_group(feature_group: FeatureGroup) -> State:
    """Return `feature_group` as a JSON-serializable dict."""
    result = {
        "name": feature_group.name,
        "columns": feature_group.columns,
        "value": feature_group.query_value,
        "values": feature_group.neighbor_values,
    }
    result |= {"details": feature_group.details, "assumed": feature_group.imputed_value}
    return result | {
        "distances_km": _to_json_list(feature_group.distances_km),
        "adjustments": _to_json_list(feature_group.adjustments),
    }


def describe_rows(schema: Schema, target: Target, rows: StoredRows) -> list[State]:
    """Return a JSON-serializable dict for each row: its ID ("row"), label ("id"), "target" and decoded "values"."""
    row_labels = [None] * len(rows) if rows.row_labels is None else rows.row_labels.tolist()
    columns = zip(
        rows.row_ids.tolist(),
        row_labels,
        rows.decode_targets(target.classes),
        _decode_rows(schema, rows.features),
        strict=True,
    )
    return [dict(zip(("row", "id", "target", "values"), row_values, strict=True)) for row_values in columns]


def _decode_rows(schema: Schema, features: FloatArray) -> list[State]:
    """Return each row of `features` as a dict of decoded values by source column name."""
    names = [column.name for column in schema.source_columns]
    decoded = [schema.columns[index].decode(features[:, index]) for index in schema.source_indices]
    return [dict(zip(names, row, strict=True)) for row in zip(*decoded, strict=True)]
