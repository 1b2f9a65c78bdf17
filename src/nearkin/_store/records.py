"""`StoredRows`, the arrays of the training rows, and helpers for sampling and hashing them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nearkin._schema.schema import EncodedTable, Schema
from nearkin._search.appendable import append_rows, copy_with_capacity
from nearkin._serialization import BoolArray, FloatArray, IntArray, State, read_state_array, require_valid_entry

NO_GROUP = np.iinfo(np.int64).max  # marks an ungrouped row, which is held out alone

TargetBounds = tuple[float, float]  # the inclusive range of targets that are not outliers
UNBOUNDED: TargetBounds = (-np.inf, np.inf)


@dataclass(frozen=True)
class StoredRows:
    """Encoded rows with positive weights, in any order. Every array has length n_rows."""

    features: FloatArray  # (n_rows, n_columns), encoded by the schema
    targets: FloatArray  # the numeric target or the class index; all 0 if there is no target
    weights: FloatArray  # the sample weight times the class weight
    row_ids: IntArray  # the row numbers that users see
    groups: IntArray | None = None
    row_labels: np.ndarray | None = None  # strings from the user's `id` column

    @classmethod
    def from_encoded_table(cls, encoded: EncodedTable) -> Self:
        """Return the rows of `encoded` with targets of 0, weights of 1 and consecutive ids from 0."""
        row_count = len(encoded.features)
        row_labels = None if encoded.row_labels is None else np.array(encoded.row_labels, dtype=object)
        return cls(
            encoded.features, np.zeros(row_count), np.ones(row_count), np.arange(row_count), encoded.groups, row_labels
        )

    def __len__(self) -> int:
        return len(self.targets)

    def map_arrays(self, function: Callable[..., np.ndarray], *others: Self) -> Self:
        """Return the rows with `function` applied to each array that is not None and the same array of `others`."""
        parts = (self, *others)
        return type(self)(
            features=function(*(part.features for part in parts)),
            targets=function(*(part.targets for part in parts)),
            weights=function(*(part.weights for part in parts)),
            row_ids=function(*(part.row_ids for part in parts)),
            groups=None if self.groups is None else function(*(part.groups for part in parts)),
            row_labels=None if self.row_labels is None else function(*(part.row_labels for part in parts)),
        )

    def take(self, selection: np.ndarray) -> Self:
        """Return the rows in `selection`, which is an index array or a boolean mask."""
        return self.map_arrays(lambda values: values[selection])

    def decode_targets(self, classes: np.ndarray | None) -> list[Any]:
        """Return the targets as a list of labels from `classes`, or of numbers if `classes` is None."""
        return (self.targets if classes is None else classes[self.targets.astype(np.int64)]).tolist()

    def find_ids_by_label(self, row_labels: list[str]) -> dict[str, list[int]]:
        """Return the ids of the rows that have each of `row_labels`. Empty and unmatched labels are omitted."""
        ids_by_label: dict[str, list[int]] = {}
        if self.row_labels is not None:
            is_requested = np.fromiter(map((set(row_labels) - {""}).__contains__, self.row_labels), np.bool_, len(self))
            for label, row_id in zip(self.row_labels[is_requested], self.row_ids[is_requested].tolist(), strict=True):
                ids_by_label.setdefault(label, []).append(row_id)
        return ids_by_label

    def compute_group_indices(self) -> IntArray:
        """Return each row's cross-validation group, numbered from 0. An ungrouped row gets a group of its own."""
        if self.groups is None:
            return np.arange(len(self))
        group_indices, is_ungrouped = np.unique(self.groups, return_inverse=True)[1], self.groups == NO_GROUP
        group_indices[is_ungrouped] += np.arange(np.count_nonzero(is_ungrouped))  # NO_GROUP sorts last.
        return group_indices

    def copy_with_capacity(self) -> Self:
        """Return a copy with spare capacity, which `with_appended_rows` can extend without copying again."""
        return self.map_arrays(copy_with_capacity)

    def with_appended_rows(self, new_rows: Self) -> Self:
        """Return these rows followed by `new_rows`. This object is unchanged, but may share memory."""
        return self.map_arrays(append_rows, new_rows)

    def compute_canonical_order(self, schema: Schema) -> IntArray:
        """Return a pseudo-random permutation of the row indices that depends only on the rows' contents.

        It is invariant to the order of rows and columns, the spelling of categories and the scale of the weights, and
        so is any sample or fold drawn from it. Equal rows are adjacent.
        """
        target_hashes = hash_values(self.targets)
        weight_ranks = 1 + np.searchsorted(np.unique(self.weights), self.weights).astype(np.float64)
        row_hashes = target_hashes + hash_values(weight_ranks) * np.uint64(3)
        for column, feature_values in zip(schema.columns, self.features.T, strict=True):
            if column.accepts_new_levels:  # Hash a level by its rows' targets, since its code depends on its spelling.
                levels = np.nan_to_num(feature_values, nan=-1).astype(np.int64) + 1
                level_hashes = np.zeros(levels.max() + 1, np.uint64)
                np.add.at(level_hashes, levels, target_hashes)
                value_hashes = level_hashes[levels]
            else:
                value_hashes = hash_values(feature_values)
            # The sum is a per-column salt.
            row_hashes += _mix_bits(value_hashes + (value_hashes * target_hashes).sum())
        return np.argsort(row_hashes, kind="stable") if self.groups is None else np.lexsort((self.groups, row_hashes))

    def to_state(self) -> State:
        return {
            "cells": self.features,
            "targets": self.targets,
            "weights": self.weights,
            "numbers": self.row_ids,
            "groups": self.groups,
            "ids": None if self.row_labels is None else self.row_labels.tolist(),
        }

    @classmethod
    def from_state(cls, state: State, schema: Schema, class_count: int) -> Self:
        """Restore the rows from the output of `to_state`, validating shapes, weights, ids and level codes.

        `class_count` is 0 for regression.
        """
        row_count = len(state["targets"])
        features = read_state_array(state, "cells", (row_count, len(schema.columns)), allow_nan=True)
        targets = read_state_array(state, "targets", (row_count,))
        weights = read_state_array(state, "weights", (row_count,))
        row_ids = read_state_array(state, "numbers", (row_count,), np.int64)
        groups = None if state["groups"] is None else read_state_array(state, "groups", (row_count,), np.int64)
        row_labels = None if state["ids"] is None else np.array([str(label) for label in state["ids"]], dtype=object)
        require_valid_entry(row_count > 0 and (weights > 0).all() and (row_ids >= 0).all(), "rows")
        require_valid_entry(row_labels is None or len(row_labels) == row_count, "ids")
        require_valid_entry(not class_count or _has_valid_codes(targets, class_count), "targets")
        for column, values in zip(schema.columns, features.T, strict=True):
            if column.has_levels:
                require_valid_entry(_has_valid_codes(values[~np.isnan(values)], len(column.levels)), column.name)
        return cls(features, targets, weights, row_ids, groups, row_labels)


def is_within_bounds(bounds: TargetBounds, targets: FloatArray) -> BoolArray:
    """Return a mask of the `targets` that lie within the inclusive `bounds`."""
    return (bounds[0] <= targets) & (targets <= bounds[1])


def count_rows_by_class(rows: StoredRows, class_count: int) -> FloatArray:
    """Return the unweighted row count of each class as floats, shape (class_count,)."""
    return (
        np.bincount(rows.targets.astype(np.int64), minlength=class_count).astype(float) if class_count else np.empty(0)
    )


def sample_evenly(indices: IntArray, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced elements of `indices` (systematic sampling).

    A run of equal rows is thus sampled in proportion to its length.
    """
    return indices if len(indices) <= max_count else indices[np.arange(max_count) * len(indices) // max_count]


def _has_valid_codes(values: FloatArray, level_count: int) -> bool:
    """Return whether all `values` are integers in [0, `level_count`)."""
    return bool(((values >= 0) & (values < level_count) & (values == np.floor(values))).all())


def hash_values(values: FloatArray) -> np.ndarray:
    """Return a uint64 hash of each value. All NaNs hash equally, as do 0.0 and -0.0."""
    return _mix_bits(np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15))


def _mix_bits(keys: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer to the uint64 `keys`."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
