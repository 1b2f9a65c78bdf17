"""Gradient boosting of oblivious trees on the rows of one split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nearkin._methods.learned.boosting.tree_growth import MAX_BINS, TreeRandomInputs, build_trees
from nearkin._methods.learned.boosting.trees import (
    TREE_DEPTH,
    ObliviousTreeEnsemble,
    count_leaf_outputs,
    expand_binary_scores,
)
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.fitting import find_high_cardinality_terms
from nearkin._methods.learned.gam.link_functions import (
    apply_inverse_link,
    compute_irls_weights,
    compute_null_intercept,
    encode_targets,
)
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.records import StoredRows

TREES_PER_ROUND = 10
LEARNING_RATE = 0.1
L2_LEAF_PENALTY = 5.0  # shrinks a leaf towards 0 like this many rows with zero gradient
MAX_SPLIT_SEARCH_ROWS = 4096  # A tree's splits are chosen on about half of the rows, up to about this many.
CANDIDATE_TERM_FRACTION, MAX_CANDIDATE_TERMS = 0.4, 12  # of the terms, tried for each split


class ObliviousTreeBooster:
    """The state of gradient boosting. It tracks the raw predictions of all rows, with the training rows first."""

    def __init__(
        self,
        basis: SplineBasis,
        rows: StoredRows,
        class_count: int,
        train_mask: BoolArray,
        term_mask: BoolArray,
        gam: AdditiveModel,
        seed: Sequence[int],
    ) -> None:
        """Bin the terms in `term_mask`, except high-cardinality ones, and start from an intercept-only model.

        `gam` must have been fitted on `train_mask` rows only. It supplies the link, the order of categorical levels and
        the terms' sampling weights.
        """
        self._rng, self._class_count = np.random.default_rng(seed), class_count
        self._row_order, self._train_row_count = np.argsort(~train_mask, kind="stable"), int(train_mask.sum())
        term_indices = np.setdiff1d(np.flatnonzero(term_mask), find_high_cardinality_terms(basis, term_mask))
        self._rank_table = _build_rank_table(basis, term_indices, gam.effects)
        table_rows, fractions = basis.knot_positions.take(self._row_order)
        # One contiguous row per term. Consecutive knots differ by 1 in rank, and a level's fraction is 0.
        ranks = np.ascontiguousarray((self._rank_table.ravel().take(table_rows) + fractions).T)
        edges = {term: _compute_bin_edges(ranks[term, : self._train_row_count]) for term in term_indices.tolist()}
        self._bin_edges = {term: term_edges for term, term_edges in edges.items() if len(term_edges)}
        self._bins = np.array(
            [term_edges.searchsorted(ranks[term]) for term, term_edges in self._bin_edges.items()], np.uint8
        )
        self._bin_counts = np.array([len(term_edges) + 1 for term_edges in self._bin_edges.values()], np.int64)
        self._term_sampling_weights = basis.compute_term_relevance(gam.effects)[list(self._bin_edges)]

        self._y_true = np.asfortranarray(encode_targets(rows.targets[self._row_order], class_count) / gam.target_scale)
        self._sample_weights = rows.weights[self._row_order] / rows.weights[train_mask].mean()
        mean = np.average(
            self._y_true[: self._train_row_count], axis=0, weights=self._sample_weights[: self._train_row_count]
        )
        self._base_model = replace(
            gam, intercept=compute_null_intercept(mean, gam.link, self._train_row_count), effects=gam.effects[:0]
        )
        self._raw_predictions = np.full_like(self._y_true, self._base_model.intercept)
        empty_round = (
            np.empty((0, TREE_DEPTH, 2), np.int64),
            np.empty((0, 1 << TREE_DEPTH, count_leaf_outputs(class_count)), np.float32),
        )
        self._rounds: list[tuple[IntArray, np.ndarray]] = [empty_round]  # (splits, leaf values) of each round

    @property
    def can_grow(self) -> bool:
        """Whether at least two terms can be split on; a single term has no interactions to learn."""
        return len(self._bin_edges) > 1

    def fit_round(self, learning_rate: float = LEARNING_RATE) -> None:
        """Add `TREES_PER_ROUND` trees, and update the raw predictions of all rows.

        The trees of a round share one quadratic approximation of the loss, so the link is evaluated once per round.
        """
        train_rows = slice(self._train_row_count)
        link = self._base_model.link
        output_count = count_leaf_outputs(self._class_count)
        y_pred, weights = apply_inverse_link(self._raw_predictions, link)[train_rows], self._sample_weights[train_rows]
        gradients = np.ascontiguousarray((self._y_true[train_rows] - y_pred).T[:output_count] * weights)
        # The curvature p (1 - p) of a probability is at most 1/4.
        l2_penalty = L2_LEAF_PENALTY / 4 if self._class_count else L2_LEAF_PENALTY
        hessians, random_inputs = weights * compute_irls_weights(y_pred, link), self._draw_random_inputs(output_count)
        boosting_round = build_trees(
            self._bins,
            bin_counts=self._bin_counts,
            gradients=gradients,
            hessians=hessians,
            l2_penalty=l2_penalty,
            learning_rate=learning_rate,
            random_inputs=random_inputs,
        )
        self._rounds.append((boosting_round.splits, boosting_round.leaf_values))
        self._raw_predictions += expand_binary_scores(boosting_round.raw_updates.T, self._class_count)

    def _draw_random_inputs(self, output_count: int) -> TreeRandomInputs:
        """Draw the row subsamples, output projections, candidate terms and split noise for one round."""
        rng, term_count = self._rng, len(self._bin_edges)
        random_bytes = rng.integers(256, size=(TREES_PER_ROUND, self._train_row_count), dtype=np.uint8)
        subsample_mask = random_bytes < min(128, 256 * MAX_SPLIT_SEARCH_ROWS // self._train_row_count)
        # The smallest exponential keys form a weighted sample without replacement (Efraimidis-Spirakis).
        sampling_keys = rng.exponential(size=(TREES_PER_ROUND, TREE_DEPTH, term_count)) / self._term_sampling_weights
        candidate_count = min(MAX_CANDIDATE_TERMS, int(np.ceil(CANDIDATE_TERM_FRACTION * term_count)))
        candidates = np.ascontiguousarray(sampling_keys.argsort(axis=2)[:, :, :candidate_count])
        output_projections = rng.normal(size=(TREES_PER_ROUND, output_count))
        return TreeRandomInputs(subsample_mask, output_projections, candidates, rng.normal(size=candidates.shape))

    def compute_validation_loss(self, validation_mask: BoolArray) -> float:
        """Return the weighted sum of the scaled squared errors of the current predictions on `validation_mask`."""
        row_indices = np.flatnonzero(validation_mask[self._row_order])
        errors = (
            apply_inverse_link(self._raw_predictions[row_indices], self._base_model.link) - self._y_true[row_indices]
        )
        return float(self._sample_weights[row_indices] @ (errors**2).sum(axis=1))

    def build_ensemble(self, round_count: int) -> ObliviousTreeEnsemble:
        """Return the trees of the first `round_count` rounds, with bin indices converted to rank thresholds."""
        splits, leaf_values = (np.concatenate(arrays) for arrays in zip(*self._rounds[: 1 + round_count], strict=True))
        binned_terms, edges = splits[:, :, 0], np.concatenate([np.empty(0, np.float32), *self._bin_edges.values()])
        edge_offsets = np.r_[0, np.cumsum(self._bin_counts - 1)]
        split_terms = np.array(list(self._bin_edges), np.int64)[binned_terms]
        thresholds = edges[edge_offsets[binned_terms] + splits[:, :, 1]]
        return ObliviousTreeEnsemble(
            base_model=self._base_model,
            rank_table=self._rank_table,
            split_terms=split_terms,
            thresholds=thresholds,
            leaf_values=leaf_values,
        )


def _build_rank_table(basis: SplineBasis, term_indices: IntArray, effects: FloatArray) -> np.ndarray:
    """Return a lookup table `(n_table_rows, 1)` that gives each of `term_indices` an ordinal scale to split on.

    Numeric knots keep their order, after the missing value. Categorical levels are ordered by their GAM `effects`,
    projected on the first principal axis.
    """
    ranks = np.zeros((len(effects), 1), np.float32)
    for term_index in term_indices:
        table_rows, frequencies = basis.terms[term_index].table_rows, basis.terms[term_index].frequencies
        ranks[table_rows, 0] = np.arange(len(frequencies))
        if basis.knots.is_categorical[term_index]:
            principal_axis = np.linalg.svd(effects[table_rows] * np.sqrt(frequencies)[:, None], full_matrices=False)[2][
                0
            ]
            ranks[table_rows, 0] = (effects[table_rows] @ principal_axis).argsort(kind="stable").argsort()
    return ranks


def _compute_bin_edges(ranks: np.ndarray) -> np.ndarray:
    """Return thresholds midway between distinct `ranks`, for at most `MAX_BINS` bins.

    If there are too many distinct ranks, the thresholds compromise between equal row counts and equal rank counts.
    """
    distinct_ranks, counts = np.unique(ranks, return_counts=True)
    edges = (distinct_ranks[1:] + distinct_ranks[:-1]) / 2
    if len(distinct_ranks) <= MAX_BINS:
        return edges
    unit_positions = 0.7 * np.cumsum(counts[:-1]) / len(ranks) + 0.3 * np.linspace(0, 1, len(edges))
    return edges[np.unique(np.searchsorted(unit_positions, np.arange(1, MAX_BINS) / MAX_BINS).clip(max=len(edges) - 1))]
