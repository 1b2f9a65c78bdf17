"""Fitting the vocabularies of text columns, and inserting their axis columns into the schema and the feature matrix."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._schema.text_features.vocabulary import Vocabulary
from nearkin._schema.types.text import Text
from nearkin._serialization import FloatArray

MIN_AXES, MAX_AXES, MAX_TOTAL_AXES = 16, 128, 256
MAX_AXIS_VALUES = 16_000_000  # Limit on rows * axes over all text columns; MIN_AXES takes precedence.


def fit_text_axes(schema: Schema, features: FloatArray, *, use_svd: bool) -> tuple[Schema, FloatArray]:
    """Refit each text column's vocabulary on `features` alone, and return the schema and features with new axes.

    With `use_svd` the axes are truncated SVD components; otherwise terms are hashed onto them.
    """
    text_columns = {
        column_index: column for column_index, column in enumerate(schema.columns) if isinstance(column, Text)
    }
    if not text_columns:
        return schema, features
    axis_count = choose_axis_count(len(features), len(text_columns))
    return replace_columns(
        schema,
        features,
        {
            column_index: refit_text_column(text_columns[column_index], features[:, column_index], axis_count, use_svd)
            for column_index in text_columns
        },
    )


def choose_axis_count(row_count: int, text_column_count: int) -> int:
    """Return the number of axes per text column, which decreases with more rows or more text columns."""
    return max(MIN_AXES, min(MAX_AXES, min(MAX_TOTAL_AXES, MAX_AXIS_VALUES // row_count) // text_column_count))


def refit_text_column(
    column: Text, feature_values: FloatArray, max_axes: int, use_svd: bool
) -> tuple[Text, FloatArray]:
    """Return `column` reduced to the texts in `feature_values` with a vocabulary fitted on them, and its features.

    The features, of shape (n_rows, 1 + n_axes), are the new codes and then the coordinates.
    """
    codes = np.unique(feature_values[~np.isnan(feature_values)])
    levels = tuple(column.decode(codes))
    axis_count = min(max_axes, max(len(levels), 1)) if use_svd else max_axes
    fitted = replace(column, levels=levels, vocabulary=Vocabulary.fit(levels, axis_count, use_svd=use_svd))
    new_codes = np.where(np.isnan(feature_values), np.nan, np.searchsorted(codes, feature_values))
    return fitted, np.column_stack([new_codes, fitted.compute_coordinates(new_codes)])


def replace_columns(
    schema: Schema, features: FloatArray, replacements: Mapping[int, tuple[Column, FloatArray] | None]
) -> tuple[Schema, FloatArray]:
    """Return the schema and features with the source columns in `replacements` replaced or removed.

    `replacements` maps a column index to `(column, features of it and its axes)`, or to None for removal. The old
    column's axes are dropped, and a new text column is followed by its own.
    """
    columns: list[Column] = []
    blocks, time_index = [features[:, :0]], None
    for column_index, column in enumerate(schema.columns):
        time_index = len(columns) if column_index == schema.time_index else time_index
        if (replacement := replacements.get(column_index)) is not None:
            new_column, values = replacement
            columns += new_column.expand_axes()
            blocks.append(values)
        elif schema.parent_indices[column_index] not in replacements:
            columns.append(column)
            blocks.append(features[:, [column_index]])
    return replace(schema, columns=tuple(columns), time_index=time_index), np.ascontiguousarray(np.hstack(blocks))
