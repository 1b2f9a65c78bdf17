"""References to stored rows in URLs, which name the same rows after the model is refitted or updated.

A refit renumbers the rows, and a label may be repeated or absent. So a reference is the row's label, or else "row ID",
followed by "~" and a fingerprint of the row's values: "12 Elm St~3fa9c2d107". A typed reference has no fingerprint.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin._core.model import Model
from nearkin._errors import NearkinError
from nearkin._inspection.subject import format_row_labels
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.records import StoredRows, hash_values
from nearkin._text.formatting import format_count

MAX_CANDIDATES = 20
_FINGERPRINT_DIGITS = 10  # hexadecimal
_REFERENCE_PATTERN = re.compile(rf"(.*)~([0-9a-f]{{{_FINGERPRINT_DIGITS}}})", re.DOTALL)
_ROW_ID_PATTERN = re.compile(r"(row\s*)?([0-9]{1,18})", re.IGNORECASE)


class RowLookupError(NearkinError):
    """A reference that does not name exactly one row. `candidates` are the rows that the user may have meant."""

    def __init__(self, message: str, candidates: StoredRows) -> None:
        super().__init__(message)
        self.candidates = candidates


class RowReference(NamedTuple):
    """A parsed reference."""

    name: str  # a label, "row ID", or whatever the user typed
    fingerprint: int | None

    @classmethod
    def from_text(cls, text: str) -> "RowReference":
        match = _REFERENCE_PATTERN.fullmatch(text)
        return cls(match[1], int(match[2], 16)) if match else cls(text, None)


def format_row_references(model: Model, rows: StoredRows) -> list[str]:
    """Return the reference of each of `rows`."""
    pairs = zip(format_row_labels(rows), compute_fingerprints(model, rows).tolist(), strict=True)
    return [f"{label}~{fingerprint:0{_FINGERPRINT_DIGITS}x}" for label, fingerprint in pairs]


def format_exclusions(model: Model, rows: StoredRows) -> list[str]:
    """Return the text that strikes out each of `rows`: its label, which covers every sale of it, or its reference."""
    labels = [None] * len(rows) if rows.row_labels is None else rows.row_labels
    return [label or reference for label, reference in zip(labels, format_row_references(model, rows), strict=True)]


def find_row(model: Model, text: str) -> StoredRows:
    """Return the one stored row that the reference `text` names, or raise `RowLookupError`.

    A row whose values have been corrected is still found if its label is unique.
    """
    name, fingerprint = RowReference.from_text(text)
    labelled_ids = _find_ids_by_label(model, name, ignore_case=fingerprint is None)
    if fingerprint is not None and len(labelled_ids) > 1:
        is_match = compute_fingerprints(model, model.store.get_rows_by_id(labelled_ids)) == fingerprint
        labelled_ids = labelled_ids[is_match][:1] if is_match.any() else labelled_ids
    if len(labelled_ids) > 1:
        message = f"{format_count(len(labelled_ids), 'row')} have the label {name!r}. Choose one."
        raise RowLookupError(message, model.store.get_rows_by_id(labelled_ids[:MAX_CANDIDATES]))
    if len(row_ids := labelled_ids if len(labelled_ids) else _find_ids_by_number(model, name, fingerprint)):
        return model.store.get_rows_by_id(row_ids[:1])
    if fingerprint is not None:
        message = f"The row that was {name!r} has been changed or removed: the model no longer holds it."
        raise RowLookupError(message, model.store.get_rows_by_id(row_ids))
    raise _build_search_error(model, name)


def find_excluded_rows(model: Model, exclusions: Sequence[str]) -> dict[str, StoredRows]:
    """Return the rows, possibly none, that each of `exclusions` strikes out. See `format_exclusions`."""
    ids_by_label, rows_by_exclusion = model.store.find_ids_by_label(list(exclusions)), {}
    excluded_ids = np.empty(0, np.int64)
    for text in dict.fromkeys(exclusions):
        if text in ids_by_label:
            row_ids = np.array(ids_by_label[text], np.int64)
        else:  # Equal rows share a fingerprint, and each reference takes a different one of them.
            row_ids = _find_ids_by_number(model, *RowReference.from_text(text), skipped_ids=excluded_ids)[:1]
        excluded_ids = np.r_[excluded_ids, row_ids]
        rows_by_exclusion[text] = model.store.get_rows_by_id(row_ids)
    return rows_by_exclusion


def search_labels(model: Model, substring: str) -> list[str]:
    """Return up to `MAX_CANDIDATES` distinct labels that contain `substring`, in any case."""
    return _match_labels(model, substring)["label"].unique(maintain_order=True).head(MAX_CANDIDATES).to_list()


def compute_fingerprints(model: Model, rows: StoredRows) -> IntArray:
    """Return a hash of each row's target and feature values, independent of row order, column order and level codes."""
    schema, classes = model.schema, model.target.classes
    hashes = _hash_column(model.target.name, rows.targets, None if classes is None else classes.tolist())
    for index, (column, parent_index) in enumerate(zip(schema.columns, schema.parent_indices, strict=True)):
        if not (column.is_derived and schema.columns[parent_index].is_text):  # A text's axes depend on the fit.
            hashes += _hash_column(column.name, rows.features[:, index], column.levels if column.has_levels else None)
    return (hashes >> np.uint64(64 - 4 * _FINGERPRINT_DIGITS)).astype(np.int64)


def _hash_column(name: str, values: FloatArray, levels: Sequence[object] | None) -> np.ndarray:
    """Return a uint64 hash of the column `name` with each of `values`, which are indices into `levels` if given."""
    if levels is not None:
        codes, inverse = np.unique(values, return_inverse=True)
        values = np.array([code if np.isnan(code) else _hash_text(str(levels[int(code)])) for code in codes])[inverse]
    return hash_values(values.astype(np.float64)) * np.uint64(_hash_text(name) | 1)


def _hash_text(text: str) -> int:
    """Return a 48-bit hash of `text`, which a float64 holds exactly."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=6).digest())


def _find_ids_by_number(
    model: Model, name: str, fingerprint: int | None, skipped_ids: IntArray | Sequence[int] = ()
) -> IntArray:
    """Return the IDs of the rows that `name` means if it is "row ID": that row, or else those with `fingerprint`.

    A bare number is a row ID only if the model has no labels. `skipped_ids` are never returned.
    """
    match = _ROW_ID_PATTERN.fullmatch(name)
    if not match or (not match[1] and model.schema.id_column is not None):
        return np.empty(0, np.int64)
    row_ids = np.setdiff1d([int(match[2])], skipped_ids)
    row_ids = row_ids[model.store.has_row_ids(row_ids)]
    if fingerprint is None or fingerprint in compute_fingerprints(model, model.store.get_rows_by_id(row_ids)):
        return row_ids
    return np.setdiff1d(model.rows.row_ids[model.get_cached(_compute_all_fingerprints) == fingerprint], skipped_ids)


def _compute_all_fingerprints(model: Model) -> IntArray:
    return compute_fingerprints(model, model.rows)


def _build_label_table(model: Model) -> pl.DataFrame:
    """Return the "row_id", "label" and "lowercase" label of each labelled row, in row ID order."""
    labels = [None] * len(model.rows) if model.rows.row_labels is None else model.rows.row_labels.tolist()
    table = pl.DataFrame({"row_id": model.rows.row_ids, "label": pl.Series(labels, dtype=pl.String)})
    return table.filter(pl.col("label") != "").with_columns(lowercase=pl.col("label").str.to_lowercase()).sort("row_id")


def _find_ids_by_label(model: Model, label: str, ignore_case: bool) -> IntArray:
    """Return the IDs of the rows with `label`; with `ignore_case`, and no exact match, those with it in any case."""
    table = model.get_cached(_build_label_table)
    matches = table.filter(pl.col("label") == label)
    if ignore_case and matches.is_empty():
        matches = table.filter(pl.col("lowercase") == label.lower())
    return matches["row_id"].to_numpy()


def _match_labels(model: Model, substring: str) -> pl.DataFrame:
    """Return the rows of the label table that contain `substring`: first as whole words, then as a prefix."""
    lowercase, substring = pl.col("lowercase"), substring.strip().lower()
    matches = model.get_cached(_build_label_table).filter(lowercase.str.contains(substring, literal=True))
    is_whole_word = (" " + lowercase + " ").str.contains(f" {substring} ", literal=True)
    return matches.sort(is_whole_word, lowercase.str.starts_with(substring), descending=True, maintain_order=True)


def _build_search_error(model: Model, text: str) -> RowLookupError:
    """Return the error for a typed `text` that names no row, with the rows whose label contains it."""
    if (id_column := model.schema.id_column) is None:
        message = f"The model holds no row {text!r}. Type a number from 0 to {model.next_row_id - 1}."
        return RowLookupError(message, model.rows.take(np.arange(0)))
    row_ids = _match_labels(model, text)["row_id"].to_numpy()
    if len(row_ids):
        shown_text = f" The first {MAX_CANDIDATES} are listed." * (len(row_ids) > MAX_CANDIDATES)
        message = f"{text!r} is part of the {id_column} of {format_count(len(row_ids), 'row')}.{shown_text} Choose one."
    else:
        message = f"The model holds no row {text!r}. Type part of its {id_column}."
    if len(_find_ids_by_number(model, f"row {text}", None)):
        message += f" For the row with that number, type 'row {text}'."
    return RowLookupError(message, model.store.get_rows_by_id(row_ids[:MAX_CANDIDATES]))
