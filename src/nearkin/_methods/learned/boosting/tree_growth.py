"""Histogram-based growth of one round of oblivious trees on a quadratic loss.

Here a "gradient" is that of the log-likelihood, which is the negative gradient of the loss.
"""

from typing import NamedTuple

import numpy as np

from nearkin._methods.learned.boosting.trees import TREE_DEPTH
from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._runtime.simd import load, maximum, reduce_sum, splat, store, sum_pairs
from nearkin._search.matrix import to_unsigned
from nearkin._serialization import FloatArray, IntArray

MAX_NEWTON_STEP = 3.0  # cap on a leaf's step, since Newton's method overshoots far from the optimum
MAX_BINS = 64
LEAVES_PER_VECTOR = 8  # A SIMD vector holds a (gradient, hessian) pair for each of this many leaves.
LANE_COUNT = 2 * LEAVES_PER_VECTOR
GRADIENT_LANE_MASK = np.array([1, 0] * LEAVES_PER_VECTOR, np.float32)


class TreeRandomInputs(NamedTuple):
    """The random draws for each tree of a round."""

    subsample_mask: np.ndarray  # (n_trees, n_train_rows): the rows on which splits are chosen
    # (n_trees, n_outputs): the combination of outputs for which splits are chosen. Leaves are fitted for all outputs.
    output_projections: FloatArray
    candidate_terms: IntArray  # (n_trees, TREE_DEPTH, n_candidates): the terms to try, as rows of `bins`
    # Same shape: noise added to the gains, in units of the gain expected by chance, so that near ties vary.
    split_noise: FloatArray


class BoostingRound(NamedTuple):
    """The trees of one boosting round, and their effect on the raw predictions."""

    splits: IntArray  # (n_trees, TREE_DEPTH, 2): the term (a row of `bins`), and the last bin that goes left
    leaf_values: np.ndarray  # (n_trees, 2**TREE_DEPTH, n_outputs) float32
    raw_updates: FloatArray  # (n_outputs, n_rows): the sum of the leaf values that each row reaches


class _TreeWorkspace(NamedTuple):
    """Scratch arrays for growing one tree."""

    subsample_indices: np.ndarray  # row indices of the subsample
    gradient_pairs: np.ndarray  # (gradient, hessian) of each subsampled row
    leaf_offsets: np.ndarray  # 2 * leaf index of each subsampled row: its offset within a histogram bin
    histogram: np.ndarray  # flattened (bin, leaf, 2): sums of the pairs
    leaf_indices: np.ndarray  # the leaf of every row
    leaf_sums: FloatArray  # (2, n_leaves): gradient sums or steps, and hessian sums


def build_trees(
    bins: np.ndarray,
    bin_counts: IntArray,
    gradients: FloatArray,
    hessians: FloatArray,
    l2_penalty: float,
    learning_rate: float,
    random_inputs: TreeRandomInputs,
) -> BoostingRound:
    """Grow one oblivious tree per entry of `random_inputs`, each on the gradients left by the previous ones.

    `bins` is `(n_terms, n_rows)` uint8, with the training rows first. `gradients` `(n_outputs, n_train_rows)` is
    overwritten. `hessians` has shape `(n_train_rows,)`.
    """
    (tree_count, output_count), row_count = random_inputs.output_projections.shape, bins.shape[1]
    result = BoostingRound(
        np.zeros((tree_count, TREE_DEPTH, 2), np.int64),
        np.zeros((tree_count, 1 << TREE_DEPTH, output_count), np.float32),
        np.zeros((output_count, row_count)),
    )
    workspace = _TreeWorkspace(
        subsample_indices=np.empty(row_count, np.uint32),
        gradient_pairs=np.empty((row_count, 2), np.float32),
        leaf_offsets=np.empty(row_count, np.uint8),
        histogram=np.empty(MAX_BINS << TREE_DEPTH, np.float32),
        leaf_indices=np.empty(row_count, np.uint8),
        leaf_sums=np.empty((2, 1 << TREE_DEPTH)),
    )
    _build_trees(bins, bin_counts, gradients, hessians, l2_penalty, learning_rate, random_inputs, workspace, result)
    return result


@noalloc_kernel
def _build_trees(
    bins: np.ndarray,
    bin_counts: IntArray,
    gradients: FloatArray,
    hessians: FloatArray,
    l2_penalty: float,
    learning_rate: float,
    random_inputs: TreeRandomInputs,
    workspace: _TreeWorkspace,
    result: BoostingRound,
) -> None:
    """Fill `result`, choosing each depth's split greedily and then the leaf values; see `build_trees`."""
    for tree in range(len(result.splits)):
        subsample_size, squared_gradient_sum, hessian_sum = 0, 0.0, l2_penalty
        for row in range(len(hessians)):
            gradient = 0.0
            for output in range(len(gradients)):
                gradient += gradients[output, row] * random_inputs.output_projections[tree, output]
            write_index = to_unsigned(subsample_size)
            (
                workspace.subsample_indices[write_index],
                workspace.gradient_pairs[write_index, 0],
                workspace.gradient_pairs[write_index, 1],
                workspace.leaf_offsets[write_index],
            ) = row, gradient, hessians[row], 0
            subsample_size = subsample_size + random_inputs.subsample_mask[tree, row]
            squared_gradient_sum = squared_gradient_sum + gradient * gradient
            hessian_sum = hessian_sum + hessians[row]
        for row in range(len(workspace.leaf_indices)):
            workspace.leaf_indices[row] = 0
        for depth in range(TREE_DEPTH):
            best_gain, best_term, best_bin = -np.inf, 0, 0
            for candidate_index in range(random_inputs.candidate_terms.shape[2]):
                term = random_inputs.candidate_terms[tree, depth, candidate_index]
                gain, split_bin = _find_best_split(
                    bins[term], bin_counts[term], depth, subsample_size, l2_penalty, workspace
                )
                gain += random_inputs.split_noise[tree, depth, candidate_index] * squared_gradient_sum / hessian_sum
                if gain > best_gain:
                    best_gain, best_term, best_bin = gain, term, split_bin
            result.splits[tree, depth, 0], result.splits[tree, depth, 1] = best_term, best_bin
            term_bins = bins[best_term]
            for row in range(len(term_bins)):
                workspace.leaf_indices[row] |= (term_bins[row] > best_bin) << depth
            for row in range(subsample_size):
                workspace.leaf_offsets[row] = 2 * workspace.leaf_indices[workspace.subsample_indices[row]]
        for output in range(len(gradients)):
            _apply_newton_step(
                gradients[output], hessians, l2_penalty, learning_rate, workspace, result.raw_updates[output]
            )
            for leaf in range(1 << TREE_DEPTH):
                result.leaf_values[tree, leaf, output] = workspace.leaf_sums[0, leaf]


@jit_inline
def _find_best_split(
    bins: np.ndarray, bin_count: int, depth: int, row_count: int, l2_penalty: float, workspace: _TreeWorkspace
) -> tuple[float, int]:
    """Return the best gain from splitting every leaf at `depth` on one term, and the last bin that goes left.

    `bins` `(n_rows,)` holds that term's bins, and `row_count` is the size of the subsample in `workspace`.
    """
    histogram, stride = workspace.histogram, max(LANE_COUNT, 2 << depth)
    last_bin_offset = (bin_count - 1) * stride
    for offset in range(0, last_bin_offset + stride, LANE_COUNT):
        store(histogram, offset, splat(np.float32(0), LANE_COUNT))
    for row in range(row_count):
        offset = bins[workspace.subsample_indices[row]] * stride + workspace.leaf_offsets[row]
        store(histogram, offset, load(histogram, offset, 2) + load(workspace.gradient_pairs, 2 * row, 2))
    for offset in range(stride, last_bin_offset + stride, LANE_COUNT):  # cumulative sums over bins
        store(histogram, offset, load(histogram, offset, LANE_COUNT) + load(histogram, offset - stride, LANE_COUNT))
    best_gain, best_bin = 0.0, 0
    for split_bin in range(bin_count - 1):
        gains = splat(np.float32(0), LEAVES_PER_VECTOR)
        for offset in range(0, stride, LANE_COUNT):
            left_sums = load(histogram, split_bin * stride + offset, LANE_COUNT)
            gains += _compute_split_gains(left_sums, l2_penalty) + _compute_split_gains(
                load(histogram, last_bin_offset + offset, LANE_COUNT) - left_sums, l2_penalty
            )
        gain = reduce_sum(gains)
        if gain > best_gain:
            best_gain, best_bin = gain, split_bin
    return best_gain, best_bin


@jit_inline
def _compute_split_gains(sums, l2_penalty: float):  # type: ignore[no-untyped-def]
    """Return `gradient**2 / (hessian + l2_penalty)` per leaf, from a vector of interleaved (gradient, hessian) `sums`.

    That is twice the decrease in loss from a Newton step in the leaf.
    """
    is_gradient = load(GRADIENT_LANE_MASK, 0, LANE_COUNT)
    gradients, hessians = sum_pairs(sums * is_gradient), sum_pairs(sums * (1 - is_gradient))
    return gradients * gradients / (maximum(hessians, 0) + l2_penalty)


@jit_inline
def _apply_newton_step(
    gradients: FloatArray,
    hessians: FloatArray,
    l2_penalty: float,
    learning_rate: float,
    workspace: _TreeWorkspace,
    raw_updates: FloatArray,
) -> None:
    """Take a clipped Newton step, times `learning_rate`, in each leaf for one output.

    Updates `gradients` and `raw_updates` in place, and leaves the steps in `workspace.leaf_sums[0]`.
    """
    steps, hessian_sums, leaf_indices = workspace.leaf_sums[0], workspace.leaf_sums[1], workspace.leaf_indices
    for leaf in range(len(steps)):
        steps[leaf], hessian_sums[leaf] = 0.0, l2_penalty
    for row in range(len(gradients)):
        steps[leaf_indices[row]] += gradients[row]
        hessian_sums[leaf_indices[row]] += hessians[row]
    for leaf in range(len(steps)):
        steps[leaf] = learning_rate * min(max(steps[leaf] / hessian_sums[leaf], -MAX_NEWTON_STEP), MAX_NEWTON_STEP)
    for row in range(len(gradients)):
        gradients[row] -= hessians[row] * steps[leaf_indices[row]]
    for row in range(len(raw_updates)):
        raw_updates[row] += steps[leaf_indices[row]]
