"""Removal of unused levels from categorical and text columns, to match the stored rows."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray, IntArray


def drop_unused_levels(
    schema: Schema, features: FloatArray, fixed_schema: Schema | None = None
) -> tuple[Schema, FloatArray]:
    """Return the schema without the unordered levels that no row of `features` has, and the recoded features.

    The levels of `fixed_schema`, an earlier version of `schema`, are retained with their codes. `features` is not
    modified.
    """
    columns, recoded = {}, features
    for index, column in enumerate(schema.columns):
        fixed_count = 0 if fixed_schema is None else len(fixed_schema.columns[index].levels)
        if not column.accepts_new_levels or fixed_count == len(column.levels):
            continue
        is_present = ~np.isnan(features[:, index])
        codes = features[is_present, index].astype(np.int64)
        is_used = np.bincount(codes, minlength=len(column.levels)) > 0
        is_used[:fixed_count] = True
        if not is_used.all():
            recoded = features.copy() if recoded is features else recoded
            recoded[is_present, index] = (np.cumsum(is_used) - 1)[codes]
            columns[index] = replace(column, levels=tuple(compress(column.levels, is_used)))
    return schema.with_columns(columns) if columns else schema, recoded


def erase_unused_labels(schema: Schema, codes_by_column: FloatArray | Mapping[int, IntArray]) -> Schema:
    """Return the schema without the labels of the unordered levels that are not in `codes_by_column`.

    Every code keeps its meaning, so a predictor that was fitted on these codes remains valid.
    """
    return schema.with_columns(
        {
            index: column.erase_labels(np.setdiff1d(np.arange(len(column.levels)), codes_by_column[index]))
            for index, column in enumerate(schema.columns)
            if column.accepts_new_levels
        }
    )
