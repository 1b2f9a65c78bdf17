"""Boosted trees for each split and for all rows. Early stopping on the validation splits sets the round count."""

from collections.abc import Iterable

import numpy as np

from nearkin._methods.learned.boosting.fitting import LEARNING_RATE, ObliviousTreeBooster
from nearkin._methods.learned.boosting.trees import ObliviousTreeEnsemble
from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.parallel_fitting import run_jobs

MIN_ROWS, MAX_CLASSES = 200, 10
MAX_ROUNDS = 40
# The final ensemble's round count and total learning rate, relative to those of a split's ensemble.
FINAL_ROUND_MULTIPLIER, FINAL_TOTAL_RATE_MULTIPLIER = 4, 1.15
EARLY_STOPPING_ROUNDS = 4  # Boosting stops this many rounds after 1.5 times the best round.


class SplitBoostedTrees:
    """The boosted trees of each split. Results are tuples of one ensemble, or empty where trees are not used."""

    def __init__(self, context: FitContext) -> None:
        """Boost on each validation split, and keep the round count with the lowest total validation loss."""
        self._context, self._round_count, self._validation_trees = context, 0, dict[int | None, ObliviousTreeEnsemble]()
        metric_data = context.metric_data
        # Trees are constant beyond the last row, so they would damp an extrapolated time trend.
        if (
            not metric_data.adjusts_targets
            or metric_data.extrapolated_term is not None
            or len(metric_data.rows) < MIN_ROWS
            or metric_data.class_count > MAX_CLASSES
        ):
            return
        results = run_jobs(
            self._fit_with_early_stopping,
            [(split_index,) for split_index in context.validation_splits],
            "Trying trees",
            context.training.n_jobs,
        )
        if results and all(booster.can_grow for booster, _ in results):
            max_length = max(len(losses) for _, losses in results)
            total_losses = np.sum(
                [np.pad(losses, (0, max_length - len(losses)), "edge") for _, losses in results], axis=0
            )
            self._round_count = int(total_losses.argmin())
        if self._round_count:
            self._validation_trees = {
                split_index: booster.build_ensemble(self._round_count)
                for split_index, (booster, _) in zip(context.validation_splits, results, strict=True)
            }

    def get_validation_trees(self, split_index: int) -> tuple[ObliviousTreeEnsemble, ...]:
        """Return the ensemble of a validation split as a 1-tuple, or `()` if trees are not used."""
        return (self._validation_trees[split_index],) if self._round_count else ()

    def fit_splits(self, split_indices: Iterable[int | None]) -> list[tuple[ObliviousTreeEnsemble, ...]]:
        """Return an ensemble, as a 1-tuple, for each of `split_indices`, fitted in parallel. None means all rows."""
        return run_jobs(
            self._fit_split,
            [(split_index,) for split_index in split_indices],
            "Growing trees",
            self._context.training.n_jobs,
        )

    def _fit_split(self, split_index: int | None) -> tuple[ObliviousTreeEnsemble, ...]:
        """Return a split's ensemble as a 1-tuple, fitting it unless it is cached. None means all rows."""
        if split_index in self._validation_trees:
            return (self._validation_trees[split_index],)
        booster = self._create_booster(split_index)
        round_count, learning_rate = self._round_count, LEARNING_RATE
        # Smaller steps average out the trees' randomness, and more rows support a larger total learning rate.
        if split_index is None:
            round_count = min(MAX_ROUNDS, FINAL_ROUND_MULTIPLIER * self._round_count)
            learning_rate *= FINAL_TOTAL_RATE_MULTIPLIER * self._round_count / round_count
        for _ in range(round_count if booster.can_grow else 0):
            booster.fit_round(learning_rate)
        return (booster.build_ensemble(round_count),)

    def _fit_with_early_stopping(self, split_index: int) -> tuple[ObliviousTreeBooster, list[float]]:
        """Boost on a split with early stopping; return the booster and its validation loss after 0, 1, ... rounds."""
        booster = self._create_booster(split_index)
        validation_mask = self._context.metric_data.splits[split_index].validation_mask
        losses = [booster.compute_validation_loss(validation_mask)]
        while booster.can_grow and len(losses) <= min(MAX_ROUNDS, 1.5 * np.argmin(losses) + EARLY_STOPPING_ROUNDS):
            booster.fit_round()
            losses.append(booster.compute_validation_loss(validation_mask))
        return booster, losses

    def _create_booster(self, split_index: int | None) -> ObliviousTreeBooster:
        """Return an untrained booster for a split's training rows, or for all rows if `split_index` is None."""
        context, metric_data = self._context, self._context.metric_data
        learning_set = context.learning_set
        train_mask = (
            np.ones(len(metric_data.rows), np.bool_)
            if split_index is None
            else learning_set.splits[split_index].train_mask[learning_set.sample_indices]
        )
        seed = [context.seed, 0 if split_index is None else split_index + 1]
        return ObliviousTreeBooster(
            basis=context.gams.basis,
            rows=metric_data.rows,
            class_count=metric_data.class_count,
            train_mask=train_mask,
            term_mask=context.get_term_mask(split_index),
            gam=context.get_gam(split_index),
            seed=seed,
        )
