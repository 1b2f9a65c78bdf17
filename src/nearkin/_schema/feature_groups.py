"""Feature groups, the rows of an explanation: one per source column, and one per latitude/longitude pair."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._serialization import BoolArray, FloatArray

LOCATION_GROUP_NAME = "location"


@dataclass(frozen=True)
class FeatureGroup:
    """The values of one column or location for a query and its neighbors."""

    name: str
    columns: list[str]
    query_value: Any  # A location is [latitude, longitude].
    neighbor_values: list[Any]  # One per neighbor, as are `distances_km` and `adjustments`.
    details: dict[str, list[str]]  # By label, such as "weekday": the query's text, then each neighbor's.
    distances_km: FloatArray | None  # Distance from the query, for a location only; NaN if either is missing.
    adjustments: FloatArray | None  # None if the model makes no adjustment for this group.
    imputed_value: Any = None  # Donor value that replaces a missing `query_value`.


def get_feature_group_name(schema: Schema, column_index: int) -> str:
    """Return the name of the feature group that contains the column at `column_index`.

    A location is named "location", or after its two columns if a column already has that name.
    """
    first_column = schema.columns[schema.get_span(column_index).start]
    if not first_column.is_latitude:
        return first_column.name
    column_names = [column.name for column in schema.columns]
    return (
        f"{first_column.name}, {column_names[schema.get_span(column_index).start + 1]}"
        if LOCATION_GROUP_NAME in column_names
        else LOCATION_GROUP_NAME
    )


def build_feature_group(
    schema: Schema,
    span: range,
    query_features: FloatArray,
    neighbor_features: FloatArray,
    adjustments: FloatArray | None,
) -> FeatureGroup:
    """Decode the columns in `span` for one query and its neighbors.

    `query_features` has shape (n_columns,), `neighbor_features` (n_neighbors, n_columns) and `adjustments`
    (n_neighbors,).
    """
    span = span if schema.columns[span.start].is_latitude else span[:1]  # Axes are not shown.
    features, first_column = np.vstack([query_features[None], neighbor_features])[:, span], schema.columns[span.start]
    decoded = [
        schema.columns[column_index].decode(feature_values)
        for column_index, feature_values in zip(span, features.T, strict=True)
    ]
    query_value, *neighbor_values = map(list, zip(*decoded, strict=True)) if first_column.is_latitude else decoded[0]
    names = [schema.columns[column_index].name for column_index in span]
    distances = compute_distances_km(features[0], features[1:]) if first_column.is_latitude else None
    return FeatureGroup(
        name=get_feature_group_name(schema, span.start),
        columns=names,
        query_value=query_value,
        neighbor_values=neighbor_values,
        details=first_column.format_details(features[:, 0]),
        distances_km=distances,
        adjustments=adjustments,
    )


def find_imputed_spans(schema: Schema, features: FloatArray, imputed_features: FloatArray) -> BoolArray:
    """Return a mask, shape (n_queries, n_spans), of the spans in which `imputed_features` has a new non-NaN value."""
    if imputed_features is features:
        return np.zeros((len(features), len(schema.spans)), np.bool_)
    is_changed = (features != imputed_features) & ~np.isnan(imputed_features)
    return np.logical_or.reduceat(is_changed, [span.start for span in schema.spans], axis=1)


def compute_distances_km(location: FloatArray, other_locations: FloatArray) -> FloatArray:
    """Return the great-circle distance in km from `location` to each of `other_locations`; NaN if either is missing.

    Locations are (latitude, longitude) in degrees.
    """
    distances = Distance.from_metric("haversine", 2).compute_differences(location, other_locations)[:, 0]
    return np.where(np.isnan(other_locations + location).any(axis=1), np.nan, distances)
