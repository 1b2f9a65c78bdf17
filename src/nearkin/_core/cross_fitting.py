"""Cross-fitting: a predictor trained on the targets has seen each stored row, so each fold needs one that has not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._core.predictor import NeighborPredictor
from nearkin._serialization import IntArray, State, read_state_array, require_valid_entry
from nearkin._store.records import StoredRows
from nearkin._store.row_lookup import RowIdLookup


@dataclass(frozen=True)
class CrossFit:
    """The out-of-fold predictors, and the fold of each training row."""

    predictors: tuple[NeighborPredictor, ...]  # `predictors[fold]` was fitted without that fold
    row_ids: IntArray  # sorted: the rows that the model's own predictor was fitted on
    folds: IntArray  # the fold index of each of `row_ids`

    def get_folds(self, row_ids: IntArray, rows: StoredRows | None = None) -> IntArray:
        """Return the fold index of each of `row_ids`, or -1 for a row that no predictor was fitted on.

        An added row is such a row. If `rows` has all the stored rows, an added row instead takes the fold of the fitted
        rows in its group, which may be its duplicate records.
        """
        indices = np.minimum(np.searchsorted(self.row_ids, row_ids), len(self.row_ids) - 1)
        folds = np.where(self.row_ids[indices] == row_ids, self.folds[indices], -1)
        if rows is None or rows.groups is None:
            return folds
        units = rows.compute_group_indices()
        unit_folds = np.full(units.max() + 1, -1)
        np.maximum.at(unit_folds, units, self.get_folds(rows.row_ids))
        return np.where(folds < 0, unit_folds[units[RowIdLookup(rows.row_ids).find_row_indices(row_ids)]], folds)

    def to_state(self) -> State:
        return {
            "methods": [predictor.to_state() for predictor in self.predictors],
            "numbers": self.row_ids,
            "folds": self.folds,
        }

    @classmethod
    def from_state(cls, state: State, read_predictor: Callable[[State], NeighborPredictor]) -> Self:
        row_ids = read_state_array(state, "numbers", (None,), np.int64)
        folds = read_state_array(state, "folds", row_ids.shape, np.int64)
        require_valid_entry(len(row_ids) and (folds < len(state["methods"])).all(), "folds")
        return cls(tuple(map(read_predictor, state["methods"])), row_ids, folds)
