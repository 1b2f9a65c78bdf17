"""Model selection: tune each learner and rank the learners without the test rows, then score them on the test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nearkin._core.folds import FOLD_COUNT
from nearkin._errors import NearkinError
from nearkin._evaluation.comparison.learners import EnsembleLearner, KNNLearner, Learner
from nearkin._evaluation.scorecard import Scorecard
from nearkin._evaluation.splits import DataSplit, EvaluationSet
from nearkin._methods.knn.tuning import find_first_minimum, get_tuning_score, resolve_score_name
from nearkin._runtime.progress import report_progress
from nearkin._serialization import FloatArray
from nearkin._store.records import sample_evenly

MIN_RANKING_ROWS = 10  # With fewer scored rows, no model is declared best.
MAX_SELECTION_ROWS = 20_000  # Cross-validation predicts a sample of this size; more rows hardly change the best k.


@dataclass(frozen=True)
class CandidateSelection:
    """The result of tuning one learner."""

    scores: FloatArray  # (n_candidates,): scores on the selection rows
    best_index: int
    nested_best_indices: list[int]  # for each outer fold, the best candidate on the other folds


@dataclass(frozen=True)
class LearnerResult:
    """A learner with its tuning result and its scorecards."""

    learner: Learner
    tuning: CandidateSelection
    selection_scorecard: Scorecard  # the best candidate, on the rows that rank the learners
    final_scorecard: Scorecard  # on the test rows, or else on the ranking rows with each outer fold's nested choice


class ModelSelection:
    """The tuning and scoring of all `learners`, which runs on construction and fills `results` in their order.

    Candidates are tuned on `selection_set`. Learners are ranked on the same rows, except that under cross-validation
    with a learned model they are ranked on its holdout rows.
    """

    def __init__(self, data_split: DataSplit, learners: Sequence[Learner], scoring: str | None) -> None:
        self.data_split, self._scoring = data_split, scoring
        full_set = self.selection_set = ranking_set = data_split.build_selection_set()
        self.score_name = resolve_score_name(data_split.data.class_count, scoring)
        if full_set.training_indices is not None:
            if len(full_set.rows) > MAX_SELECTION_ROWS:
                order = full_set.rows.compute_canonical_order(data_split.data.schema)
                self.selection_set = ranking_set = full_set.take(np.sort(sample_evenly(order, MAX_SELECTION_ROWS)))
            for ensemble in (
                learner for learner in learners if isinstance(learner, EnsembleLearner) and len(learner.holdout_indices)
            ):
                ranking_set = full_set.take(np.sort(ensemble.holdout_indices))
        test_set = None if data_split.test is None else EvaluationSet.from_rows(data_split.data, data_split.test)
        tunings, selection_predictions, final_predictions = [], [], []
        with report_progress("Comparing models", len(learners)) as advance:
            for learner in learners:
                tunings.append(tuning := self.select_candidate(learner))
                selection_values, final_values = _predict_selection_and_final(learner, tuning, ranking_set, test_set)
                selection_predictions.append(selection_values)
                final_predictions.append(final_values)
                advance(1)
        scorecards = (
            _build_scorecards(selection_predictions, ranking_set),
            _build_scorecards(final_predictions, test_set or ranking_set),
        )
        self.results = [LearnerResult(*learner) for learner in zip(learners, tunings, *scorecards, strict=True)]
        self.has_enough_rows = len(self.results[0].selection_scorecard.rows) >= MIN_RANKING_ROWS

    def select_candidate(self, learner: Learner) -> CandidateSelection:
        """Score every candidate of `learner` on `selection_set`, and select the best overall and per outer fold."""
        scorer, weights = get_tuning_score(replace(self.data_split.data, rows=self.selection_set.rows), self._scoring)
        losses, weight_sums = learner.compute_fold_losses(
            learner.columns.project_evaluation_set(self.selection_set), scorer, weights
        )
        if not weight_sums.any():
            raise _build_no_predictions_error()
        nested_best = [find_first_minimum(np.delete(losses, fold, axis=1).sum(axis=1)) for fold in range(FOLD_COUNT)]
        total_losses = losses.sum(axis=1)
        return CandidateSelection(
            scorer.convert_mean_loss(total_losses / weight_sums.sum()), find_first_minimum(total_losses), nested_best
        )

    def select_best_or_default(self, results: Sequence[LearnerResult]) -> LearnerResult:
        """Return the best of `results` or, with too few rows to rank them, the kNN with the most features."""
        if self.has_enough_rows:
            return self.select_best(results)
        knn_results = (result for result in results if isinstance(result.learner, KNNLearner))
        return max(knn_results, key=lambda result: result.learner.columns.feature_count)

    def select_best(self, results: Sequence[LearnerResult]) -> LearnerResult:
        """Return the one of `results` with the lowest loss, without using test rows. Ties go to the first.

        The loss is the selection score if there are test rows, and otherwise the nested cross-validation score.
        """
        scorecards = [
            result.final_scorecard if self.data_split.test is None else result.selection_scorecard for result in results
        ]
        return results[find_first_minimum(np.array([scorecard.get_loss(self.score_name) for scorecard in scorecards]))]


def _predict_selection_and_final(
    learner: Learner, tuning: CandidateSelection, ranking_set: EvaluationSet, test_set: EvaluationSet | None
) -> tuple[FloatArray, FloatArray]:
    """Return the predictions for the selection scorecard and the final scorecard, each `(n_rows, n_outputs)`.

    The first are the best candidate's on `ranking_set`. The second are its predictions on `test_set` or, if that is
    None, those of each outer fold's nested best candidate on `ranking_set`.
    """
    candidate_indices = sorted({tuning.best_index, *(tuning.nested_best_indices if test_set is None else [])})
    values = learner.predict_out_of_sample(candidate_indices, learner.columns.project_evaluation_set(ranking_set))
    if test_set is None:
        final_values = values[
            np.searchsorted(candidate_indices, tuning.nested_best_indices)[ranking_set.outer_folds],
            np.arange(len(ranking_set.rows)),
        ]
    else:
        final_values = learner.predict_out_of_sample(
            candidate_indices, learner.columns.project_evaluation_set(test_set)
        )[0]
    return values[candidate_indices.index(tuning.best_index)], final_values


def _build_scorecards(predictions: list[FloatArray], evaluation_set: EvaluationSet) -> list[Scorecard]:
    """Return a scorecard for each array in `predictions`, on the rows that all predict; raise if there are none."""
    is_predicted = ~np.any([np.isnan(values[:, 0]) for values in predictions], axis=0)
    if not is_predicted.any():
        raise _build_no_predictions_error()
    rows = evaluation_set.rows.take(is_predicted)
    return [Scorecard(values[is_predicted], rows, evaluation_set.data.class_count) for values in predictions]


def _build_no_predictions_error() -> NearkinError:
    return NearkinError(
        "Nothing can be compared: no row has enough other rows, earlier or in another group, to predict it from."
    )
