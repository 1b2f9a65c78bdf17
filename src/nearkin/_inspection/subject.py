"""The subject of an explanation: which row a query is, and how a what-if changed it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueries
from nearkin._schema.schema import EncodedTable, Schema
from nearkin._serialization import FloatArray
from nearkin._store.records import StoredRows


@dataclass(frozen=True)
class Subject:
    """The identity of a query. It has no effect on the prediction."""

    label: str | None = None  # None for a new row without an `id`
    target: Any = None  # the recorded target, decoded; None if there is none
    # For comparables: the stored rows with the subject's label, latest first. With a time, only the earlier ones.
    other_rows: StoredRows | None = None


@dataclass(frozen=True)
class Change:
    """One feature group's decoded values before and after a what-if. A location is [latitude, longitude]."""

    name: str
    old_value: Any
    new_value: Any


@dataclass(frozen=True)
class WhatIf:
    """The changes to a query, and the predictions to compare with. Each has shape (n_outputs,), and may be NaN."""

    changes: list[Change]
    keeps_comparables: bool  # whether the neighbors and weights were selected for other values than the query's
    original_values: FloatArray  # the prediction without the changes
    reselected_values: FloatArray  # the prediction from neighbors that are selected for the changed query
    reference_schema: Schema  # decodes `reference_features`
    reference_features: FloatArray  # (n_columns,): the values for which the filter and the search were applied


def format_row_labels(rows: StoredRows) -> list[str]:
    """Return each row's label, or "row <ID>" if it has none."""
    row_labels = [None] * len(rows) if rows.row_labels is None else rows.row_labels
    return [label or f"row {row_id}" for row_id, label in zip(rows.row_ids, row_labels, strict=True)]


def find_subjects(
    model: Model, encoded: EncodedTable, features: FloatArray, stored_queries: StoredQueries
) -> list[Subject]:
    """Return the subject of each query in `encoded`. `features` are the queries' features after imputation."""
    own_row_ids = np.maximum(stored_queries.left_out_row_ids, stored_queries.in_sample_row_ids)
    labels: list[str] = list(encoded.row_labels or [""] * len(features))
    targets: list[Any] = [None] * len(features)
    if len(stored_indices := np.flatnonzero(own_row_ids >= 0)):
        own_rows = model.store.get_rows_by_id(own_row_ids[stored_indices])
        for index, label, target in zip(
            stored_indices, format_row_labels(own_rows), own_rows.decode_targets(model.target.classes), strict=True
        ):
            labels[index], targets[index] = labels[index] or label, target
    ids_by_label = model.store.find_ids_by_label(labels) if model.uses_query_labels and any(labels) else {}

    def find_other_rows(index: int) -> StoredRows | None:
        row_ids = [row_id for row_id in ids_by_label.get(labels[index], ()) if row_id != own_row_ids[index]]
        if not row_ids:
            return None
        rows = model.store.get_rows_by_id(np.sort(row_ids)[::-1])
        if (time_index := model.schema.time_index) is not None:
            rows = rows.take(np.argsort(-rows.features[:, time_index], kind="stable"))
            rows = rows.take(rows.features[:, time_index] < features[index, time_index])
        return rows if len(rows) else None

    return [Subject(labels[index] or None, targets[index], find_other_rows(index)) for index in range(len(features))]
