"""Prediction with boosted trees, which capture what the GAM cannot: interactions, and effects that level off.

The trees are oblivious: all nodes at one depth use the same split, so bit d of a leaf index is the outcome of split d.
A split compares a row's rank in one term with a threshold.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.lookup_tables import KnotPositions, Knots
from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._runtime.simd import load, reinterpret, splat, store
from nearkin._serialization import FloatArray, IntArray, State, read_state_array, require_valid_entry

TREE_DEPTH = 6
LANE_COUNT = 16  # rows evaluated at once


@dataclass(frozen=True)
class ObliviousTreeEnsemble:
    """Boosted oblivious trees, with the `predict_mean` and `compute_term_contributions` of an `AdditiveModel`."""

    base_model: AdditiveModel  # has no effects; supplies the link, intercept, scale and bounds
    rank_table: np.ndarray  # (n_table_rows, 1) float32: lookup table of the rank of each knot or level in its term
    split_terms: IntArray  # (n_trees, TREE_DEPTH): the term index of each split
    thresholds: np.ndarray  # (n_trees, TREE_DEPTH) float32
    leaf_values: np.ndarray  # (n_trees, 2**TREE_DEPTH, n_leaf_outputs) float32

    def predict_mean(self, knot_positions: KnotPositions) -> FloatArray:
        """Return the predicted targets or class probabilities, of shape `(n_rows, n_outputs)`."""
        sums = np.zeros((len(knot_positions.table_rows), self.leaf_values.shape[2]))
        term_count = knot_positions.table_rows.shape[1]
        scratch_arrays = np.zeros((term_count, LANE_COUNT), np.float32), np.zeros(LANE_COUNT, np.int32)
        _accumulate_leaf_values(
            self.rank_table, *knot_positions, self.split_terms, self.thresholds, self.leaf_values, *scratch_arrays, sums
        )
        return self.base_model.predict_from_effect_sums(expand_binary_scores(sums, len(self.base_model.intercept)))

    def compute_term_contributions(self, query_positions: KnotPositions, row_positions: KnotPositions) -> FloatArray:
        """Split `predict_mean(query) - predict_mean(rows)` exactly among the terms; `(n_rows, n_terms, n_outputs)`.

        `query_positions` holds a single row.
        """
        query_ranks, row_ranks = (
            positions.evaluate_terms(self.rank_table)[:, :, 0] for positions in (query_positions, row_positions)
        )
        contributions = np.zeros((*row_ranks.shape, self.leaf_values.shape[2]))
        _accumulate_term_contributions(
            query_ranks[0],
            np.ascontiguousarray(row_ranks),
            self.split_terms,
            self.thresholds,
            self.leaf_values,
            contributions,
        )
        contributions = expand_binary_scores(contributions, len(self.base_model.intercept))
        return self.base_model.rescale_link_contributions(
            contributions, self.predict_mean(query_positions), self.predict_mean(row_positions)
        )

    def to_state(self) -> State:
        return {
            "start": self.base_model.to_state(),
            "ranks": self.rank_table,
            "channels": self.split_terms,
            "thresholds": self.thresholds,
            "leaves": self.leaf_values,
        }

    @classmethod
    def from_state(cls, state: State, knots: Knots, class_count: int) -> Self:
        split_terms = read_state_array(state, "channels", (None, TREE_DEPTH), np.int64)
        require_valid_entry(((split_terms >= 0) & (split_terms < len(knots.is_categorical))).all(), "trees")
        return cls(
            base_model=AdditiveModel.from_state(state["start"], 0, class_count),
            rank_table=read_state_array(state, "ranks", (len(knots.values), 1), np.float32),
            split_terms=split_terms,
            thresholds=read_state_array(state, "thresholds", split_terms.shape, np.float32),
            leaf_values=read_state_array(
                state, "leaves", (len(split_terms), 1 << TREE_DEPTH, count_leaf_outputs(class_count)), np.float32
            ),
        )


def count_leaf_outputs(class_count: int) -> int:
    """Return the number of values per leaf: 1 for regression, and for two classes, whose scores are opposite."""
    return class_count if class_count > 2 else 1


def expand_binary_scores(scores: np.ndarray, output_count: int) -> np.ndarray:
    """Return `scores` `(..., 1)` as `[score, -score]` if `output_count` is 2, and otherwise unchanged."""
    return scores * [1, -1] if output_count == 2 else scores


@noalloc_kernel
def _accumulate_leaf_values(
    rank_table: np.ndarray,
    table_rows: np.ndarray,
    fractions: np.ndarray,
    split_terms: IntArray,
    thresholds: np.ndarray,
    leaf_values: np.ndarray,
    ranks: np.ndarray,
    leaf_indices: np.ndarray,
    sums: FloatArray,
) -> None:
    """Add to `sums` `(n_rows, n_leaf_outputs)` the value of the leaf that each row reaches in each tree.

    `ranks` `(n_terms, LANE_COUNT)` and `leaf_indices` `(LANE_COUNT,)` are scratch space.
    """
    for first_row in range(0, len(table_rows), LANE_COUNT):
        used_lanes = min(LANE_COUNT, len(table_rows) - first_row)
        for lane in range(used_lanes):
            for term in range(table_rows.shape[1]):
                table_row = np.uint32(table_rows[first_row + lane, term])
                rank_increment = rank_table[table_row + 1, 0] - rank_table[table_row, 0]
                ranks[term, lane] = rank_table[table_row, 0] + fractions[first_row + lane, term] * rank_increment
        for tree in range(len(split_terms)):
            leaf_vector = splat(np.int32(0), LANE_COUNT)
            for depth in range(TREE_DEPTH):
                margins = thresholds[tree, depth] - load(ranks, split_terms[tree, depth] * LANE_COUNT, LANE_COUNT)
                # The sign bit of the margin sets bit `depth` where the rank exceeds the threshold.
                leaf_vector += (reinterpret(margins, np.int32) >> 31) & (1 << depth)
            store(leaf_indices, 0, leaf_vector)
            for output in range(sums.shape[1]):
                for lane in range(used_lanes):
                    sums[first_row + lane, output] += leaf_values[tree, np.uint32(leaf_indices[lane]), output]


@jit_inline
def _find_leaf_index(ranks: np.ndarray, split_terms: IntArray, thresholds: np.ndarray, tree_index: int) -> int:
    """Return the index of the leaf that a row with the term `ranks` `(n_terms,)` reaches in one tree."""
    leaf_index = 0
    for depth in range(TREE_DEPTH):
        leaf_index |= (ranks[split_terms[tree_index, depth]] > thresholds[tree_index, depth]) << depth
    return leaf_index


@noalloc_kernel
def _accumulate_term_contributions(
    query_ranks: np.ndarray,
    row_ranks: np.ndarray,
    split_terms: IntArray,
    thresholds: np.ndarray,
    leaf_values: np.ndarray,
    contributions: FloatArray,
) -> None:
    """Add each term's part of the query's raw prediction minus each row's to `contributions`.

    In each tree, the row takes the query's ranks one term at a time, and each term is credited with the resulting
    change of leaf value. The order matters, so one order and its reverse are averaged. Two terms then share their
    interaction equally, as in a Shapley value. `contributions` has shape `(n_rows, n_terms, n_leaf_outputs)`.
    """
    for tree in range(len(split_terms)):
        query_leaf = _find_leaf_index(query_ranks, split_terms, thresholds, tree)
        for row in range(len(row_ranks)):
            row_leaf = _find_leaf_index(row_ranks[row], split_terms, thresholds, tree)
            for is_reversed in range(2):
                leaf = row_leaf
                for step in range(TREE_DEPTH):
                    depth = TREE_DEPTH - 1 - step if is_reversed else step
                    if not (leaf ^ query_leaf) >> depth & 1:
                        continue
                    term, previous_leaf = split_terms[tree, depth], leaf
                    for other_depth in range(TREE_DEPTH):
                        leaf ^= (leaf ^ query_leaf) & (split_terms[tree, other_depth] == term) << other_depth
                    for output in range(leaf_values.shape[2]):
                        change = np.float64(leaf_values[tree, leaf, output]) - leaf_values[tree, previous_leaf, output]
                        contributions[row, term, output] += change / 2
