"""Resolution of users' references to stored rows: row ids, or labels from the `id` column."""

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._errors import Message, NearkinError, format_option
from nearkin._serialization import IntArray

if TYPE_CHECKING:
    from nearkin._store.row_store import RowStore

RowReference = int | str


def parse_row_references(references: Any) -> list[RowReference]:
    """Return one row reference or an iterable of them as a list of ints and stripped strings.

    Raise NearkinError for any other type, including bool.
    """
    if hasattr(references, "__array__"):
        references = np.ravel(references).tolist()
    parsed_references = (
        list(references) if isinstance(references, Iterable) and not isinstance(references, str) else [references]
    )
    for reference_type in set(map(type, parsed_references)):
        if reference_type is bool or not issubclass(reference_type, Integral | str):
            invalid_reference = next(reference for reference in parsed_references if type(reference) is reference_type)
            raise NearkinError(
                f"Rows are named by their numbers, which are whole numbers, or by id, not {invalid_reference!r}."
            )
    return [reference.strip() if isinstance(reference, str) else int(reference) for reference in parsed_references]


def resolve_row_ids(store: "RowStore", references: Any) -> IntArray:
    """Return the sorted, distinct ids of the stored rows in `references`. Raise NearkinError for an unknown one.

    A string is a label, and selects every row that has it. Integers are row ids, unless one of them is not a stored id:
    then each integer that matches a label is treated as that label.
    """
    parsed_references = parse_row_references(references)
    labels = [reference for reference in parsed_references if isinstance(reference, str)]
    row_ids = [reference for reference in parsed_references if type(reference) is int]
    is_stored = store.has_row_ids(np.array([row_id if 0 <= row_id < 2**62 else -1 for row_id in row_ids], np.int64))
    if store.schema.id_column is not None and not is_stored.all():
        known_labels = set(store.find_ids_by_label(list(map(str, row_ids))).keys())
        labels += [str(row_id) for row_id in row_ids if str(row_id) in known_labels]
        is_row_id = np.array([str(row_id) not in known_labels for row_id in row_ids])
        row_ids, is_stored = [row_id for row_id in row_ids if str(row_id) not in known_labels], is_stored[is_row_id]
    if not is_stored.all():
        lookup_text = "" if store.schema.id_column is None else f", by number or by {store.schema.id_column!r}"
        raise NearkinError(
            f"The model holds no row {row_ids[is_stored.argmin()]}{lookup_text}. Rows are numbered from 0; "
            "those without a target, and those removed before, are not held."
        )
    return np.unique(np.array(row_ids + _resolve_row_labels(store, labels), np.int64))


def _resolve_row_labels(store: "RowStore", row_labels: list[str]) -> list[int]:
    """Return the ids of all the rows that have one of `row_labels`. Raise NearkinError for an unknown label."""
    if not row_labels:
        return []
    if store.schema.id_column is None:
        problem = (
            f"Rows are named by their numbers, which are whole numbers, not {row_labels[0]!r}. For labels, fit with "
        )
        raise NearkinError(Message(problem, format_option("id"), "."))
    ids_by_label = store.find_ids_by_label(row_labels)
    if unknown_labels := [label for label in row_labels if label not in ids_by_label]:
        raise NearkinError(f"The model holds no row whose {store.schema.id_column!r} is {unknown_labels[0]!r}.")
    return [row_id for row_ids in ids_by_label.values() for row_id in row_ids]
