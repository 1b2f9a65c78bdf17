"""Splitting of rows into training, validation and test parts, and into cross-validation folds.

The user-facing name of the training part is "data".
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Self

import numpy as np

from nearkin._core.folds import assign_folds, rank_units_at_random, rank_units_in_order
from nearkin._core.training_data import TrainingData
from nearkin._errors import Message, NearkinError, format_option
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.records import StoredRows
from nearkin._text.formatting import format_count

# Equal rows of different groups cannot be merged, so above this row count grouped k-fold replaces leave-one-group-out.
MAX_LEAVE_ONE_GROUP_OUT_ROWS = 2000
GROUP_FOLD_COUNT = 10


@dataclass(frozen=True)
class EvaluationSet:
    """The `rows` to predict, with the training `data` and the cross-validation scheme for predicting them."""

    data: TrainingData
    rows: StoredRows
    outer_folds: IntArray  # (n_rows,): each row's outer fold for nested model selection, in range(FOLD_COUNT)
    training_indices: IntArray | None = None  # (n_rows,): indices into `data.rows`; None for holdout rows
    folds: IntArray | None = None  # (n_training_rows,): cross-validation folds; None for leave-one-out

    @classmethod
    def from_rows(
        cls,
        data: TrainingData,
        rows: StoredRows,
        training_indices: IntArray | None = None,
        folds: IntArray | None = None,
    ) -> Self:
        """Build the set, with deterministic outer folds that keep groups together and do not depend on row order."""
        outer_folds = assign_folds(rank_units_in_order(rows, rows.compute_canonical_order(data.schema)))
        return cls(data, rows, outer_folds, training_indices, folds)

    def take(self, indices: IntArray) -> Self:
        """Return the set with only the rows at `indices` to predict. The training data is unchanged."""
        training_indices = None if self.training_indices is None else self.training_indices[indices]
        return replace(
            self, rows=self.rows.take(indices), outer_folds=self.outer_folds[indices], training_indices=training_indices
        )

    def iter_splits(self) -> Iterator[tuple[IntArray, TrainingData, Queries]]:
        """Yield `(row_indices, training_data, queries)` for each split, where `row_indices` index `rows`.

        K-fold has one split per fold. Holdout rows have one split, and so has leave-one-out, whose queries exclude
        their own rows and groups.
        """
        row_indices, features = np.arange(len(self.rows)), self.rows.features
        if self.training_indices is not None and self.folds is None:
            yield row_indices, self.data, Queries.from_stored_rows(self.rows)
            return
        # Each group is entirely training rows or entirely queries.
        ungrouped_rows = replace(self.data.rows, groups=None)
        if self.training_indices is None or self.folds is None:
            yield row_indices, replace(self.data, rows=ungrouped_rows), Queries(features)
            return
        for fold in np.unique(self.folds[self.training_indices]):
            fold_indices = row_indices[self.folds[self.training_indices] == fold]
            yield (
                fold_indices,
                replace(self.data, rows=ungrouped_rows.take(self.folds != fold)),
                Queries(features[fold_indices]),
            )


@dataclass(frozen=True)
class DataSplit:
    """The training data in file order, with optional validation and test rows."""

    data: TrainingData
    validation: StoredRows | None
    test: StoredRows | None
    folds: IntArray | None  # each training row's fold; None with validation rows or for leave-one-out
    notes: list[str]  # sentences for the report on how the rows were split

    @property
    def rows_by_name(self) -> dict[str, StoredRows]:
        """The parts that exist, keyed by "data", "validation" and "test"."""
        parts = {"data": self.data.rows, "validation": self.validation, "test": self.test}
        return {name: rows for name, rows in parts.items() if rows is not None}

    @property
    def selection_method(self) -> str:
        """The display name of the model selection scheme: "validation", "leave-one-out" or "N-fold"."""
        if self.validation is not None:
            return "validation"
        return "leave-one-out" if self.folds is None else f"{self.folds.max() + 1}-fold"

    def build_selection_set(self) -> EvaluationSet:
        """Return the rows for model selection: the validation rows, or else the cross-validated training rows."""
        if self.validation is not None:
            return EvaluationSet.from_rows(self.data, self.validation)
        return EvaluationSet.from_rows(self.data, self.data.rows, np.arange(len(self.data.rows)), self.folds)


def split_data(
    full_data: TrainingData,
    given_parts: dict[str, StoredRows],
    split: Sequence[float] | None,
    fold_count: int | None,
    seed: int,
) -> DataSplit:
    """Split `full_data` into training, validation and test rows, and assign cross-validation folds.

    `given_parts` has the rows of separate "validation" and "test" tables. `split` has the row counts or fractions of
    the other parts; if it is None, all rows are training rows. `fold_count` cannot be combined with validation rows.
    With neither, selection is by leave-one-out, or by grouped k-fold for over `MAX_LEAVE_ONE_GROUP_OUT_ROWS` grouped
    rows.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise NearkinError(f"The seed must be a whole number from 0, not {seed!r}.")
    notes: list[str] = []
    parts = (
        {"data": full_data.rows} if split is None else _partition_rows(full_data, split, list(given_parts), seed, notes)
    )
    parts = _drop_overlapping_groups(parts | given_parts, notes)
    for name, rows in parts.items():
        if not len(rows):
            raise NearkinError(f"The {name} part has no rows with a target. Give it more rows.")
    data = replace(full_data, rows=parts["data"])
    if "validation" in parts and fold_count is not None:
        raise NearkinError("Validation rows and folds are two ways to choose k. Give only one of them.")
    if "validation" not in parts and fold_count is None and len(data.rows) > MAX_LEAVE_ONE_GROUP_OUT_ROWS:
        fold_count = (
            None if data.rows.groups is None else min(GROUP_FOLD_COUNT, max(2, len(np.unique(data.rows.groups))))
        )
    return DataSplit(
        data,
        validation=parts.get("validation"),
        test=parts.get("test"),
        folds=_assign_shuffled_folds(data.rows, fold_count, seed),
        notes=notes,
    )


def _partition_rows(
    full_data: TrainingData, split: Sequence[float], given_part_names: list[str], seed: int, notes: list[str]
) -> dict[str, StoredRows]:
    """Return the rows of each part by name, and append a description of the split to `notes`.

    Sizes in `split` that sum to 1 are fractions of a seeded shuffle, or of time order if there is a time column. Other
    sizes are row counts in file order. The second of two sizes is the test part, or the validation part if
    `given_part_names` has "test".
    """
    sizes = _parse_split_sizes(split)
    names = ["data", "validation", "test"]
    if len(sizes) == 2:
        names.remove("test" if "test" in given_part_names else "validation")
    for name in set(given_part_names) & set(names):
        raise NearkinError(f"The split and the {name} table both give {name} rows. Drop one of them.")
    rows, cumulative_sizes = full_data.rows, np.cumsum(sizes)
    if abs(cumulative_sizes[-1] - 1) < 1e-6:
        part_indices = np.searchsorted(
            np.round(cumulative_sizes * len(rows)), _compute_split_ranks(full_data, seed), side="right"
        )
        description = f"a shuffle{' of whole groups' * (rows.groups is not None)} with seed {seed}"
        notes.append(
            f"The rows were split by "
            f"{description if full_data.schema.time_index is None else 'time, the earliest first'}."
        )
    elif (sizes % 1).any():
        raise NearkinError(
            f"The shares of a split must add up to 1, as 0.6,0.2,0.2 do, not to {cumulative_sizes[-1]:g}."
        )
    elif cumulative_sizes[-1] > full_data.input_row_count:
        raise NearkinError(
            f"The split asks for {cumulative_sizes[-1]:,.0f} rows, but the table has {full_data.input_row_count:,}."
        )
    else:
        part_indices = np.searchsorted(cumulative_sizes, rows.row_ids, side="right")
        unused_count = full_data.input_row_count - int(cumulative_sizes[-1])
        notes.append(
            f"The rows were split in file order{f', which left the last {unused_count:,} unused' * (unused_count > 0)}."
        )
    return {
        name: rows.take(part_indices == part_index)
        for part_index, name in enumerate(names)
        if sizes[part_index] or not part_index
    }


def _parse_split_sizes(split: Sequence[float]) -> FloatArray:
    """Return `split` as a float array; raise unless it has 2 or 3 finite, non-negative numbers."""
    sizes = list(split) if np.ndim(split) == 1 else []
    if len(sizes) not in (2, 3) or not all(isinstance(size, Real) and 0 <= float(size) < np.inf for size in sizes):
        raise NearkinError(
            "A split is three sizes (data, validation, test) or two (data, test): row counts such as 120,40,40, "
            f"or shares such as 0.6,0.2,0.2. It cannot be {split!r}."
        )
    return np.array(sizes, np.float64)


def _compute_split_ranks(full_data: TrainingData, seed: int) -> IntArray:
    """Return the number of rows before each row in time order or, without a time column, in a seeded shuffle.

    Rows with the same time, or in a shuffle the same group, get the same rank and so fall in the same part.
    """
    time_index = full_data.schema.time_index
    keys = (
        _compute_shuffled_indices(full_data.rows, seed)
        if time_index is None
        else full_data.rows.features[:, time_index]
    )
    return np.searchsorted(np.sort(keys), keys)


def _compute_shuffled_indices(rows: StoredRows, seed: int) -> IntArray:
    """Return the index of each row, or of its group, in a permutation seeded by `seed`."""
    units = np.arange(len(rows)) if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
    return rank_units_at_random(units, np.random.default_rng(seed))


def _assign_shuffled_folds(rows: StoredRows, fold_count: int | None, seed: int) -> IntArray | None:
    """Return each row's fold in a shuffled k-fold that keeps groups together, or None if `fold_count` is None."""
    if fold_count is None:
        return None
    ranks = _compute_shuffled_indices(rows, seed)
    if not isinstance(fold_count, Integral) or not 2 <= fold_count <= ranks.max() + 1:
        unit_count_text = format_count(int(ranks.max()) + 1, "data row" if rows.groups is None else "group")
        raise NearkinError(
            f"There cannot be {fold_count!r} folds: it takes at least 2, and there are only {unit_count_text}."
        )
    return assign_folds(ranks, fold_count)


def _drop_overlapping_groups(parts: dict[str, StoredRows], notes: list[str]) -> dict[str, StoredRows]:
    """Remove the validation and test rows whose group occurs in an earlier part, to prevent leakage.

    Mutates and returns `parts`, and appends the counts to `notes`. Raises if a part would lose all its rows.
    """
    seen_groups = parts["data"].groups
    for name in ("validation", "test"):
        if seen_groups is None or name not in parts or (groups := parts[name].groups) is None:
            continue
        is_seen = np.isin(groups, seen_groups)
        if len(is_seen) and is_seen.all():
            problem = f"Every {name} row belongs to a group that an earlier part of the split has, so none is unseen. "
            advice = Message("Split by whole groups, or leave out ", format_option("group"))
            raise NearkinError(Message(problem, advice, " if known groups are what you will predict."))
        if is_seen.any():
            notes.append(
                f"Left out {format_count(int(is_seen.sum()), f'{name} row')} whose group or copy an earlier part has."
            )
        parts[name], seen_groups = parts[name].take(~is_seen), np.concatenate([seen_groups, groups])
    return parts
