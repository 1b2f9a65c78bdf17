"""The findings of a model comparison, as sentences for the report."""

from collections.abc import Iterator, Sequence

import numpy as np

from nearkin._evaluation.comparison.learners import BaselineLearner, KNNLearner, PolynomialLearner
from nearkin._evaluation.comparison.model_selection import LearnerResult, ModelSelection
from nearkin._evaluation.formatting import (
    SCALE_LABELS,
    find_k_sweep_indices,
    format_assignments,
    format_estimate,
    format_hyperparameters,
    format_list,
    format_score,
    format_trimmed,
)
from nearkin._evaluation.scorecard import HIGHER_IS_BETTER
from nearkin._serialization import FloatArray, State
from nearkin._text.formatting import SCORE_NAMES, format_count


class ComparisonFindings:
    """An iterable of the sentences that summarize a comparison.

    The best models are selected without the test rows. Scores and paired tests use the final scorecards, unless a
    sentence names the selection method.
    """

    def __init__(
        self,
        model_selection: ModelSelection,
        knn_results: Sequence[LearnerResult],
        rescaled_result: LearnerResult | None,
    ) -> None:
        """Take one of `knn_results` per column set. `rescaled_result` is the largest kNN with scaling toggled."""
        self.model_selection, self.knn_results, self.rescaled_result = model_selection, knn_results, rescaled_result
        self.score_name = model_selection.score_name
        self.best = model_selection.select_best_or_default(model_selection.results)
        self.has_test_rows = model_selection.data_split.test is not None
        self.score_label = f"{'test' if self.has_test_rows else 'held-out'} {SCORE_NAMES[self.score_name]}"

    def __iter__(self) -> Iterator[str]:
        for describe in (
            self._describe_best_model,
            self._describe_other_models,
            self._describe_column_sets,
            self._describe_best_k,
            self._describe_other_k_limits,
            self._describe_best_degree,
            self._describe_scaling,
        ):
            yield from describe()

    def describe_prediction(self, query_result: State) -> str:
        """Return a sentence with the best available model's prediction, from a `summarize_query_predictions` result."""
        predictions = {entry["model"]: entry["prediction"] for entry in query_result["predictions"] if entry["chosen"]}
        result = self.model_selection.select_best_or_default(
            [entry for entry in self.model_selection.results if entry.learner.name in predictions]
        )
        prediction = predictions[result.learner.name]
        prediction = (
            "nothing"
            if prediction is None
            else prediction
            if result.final_scorecard.class_count
            else format_trimmed(prediction)
        )
        return f"For {format_assignments(query_result['values'])}, {_format_model_name(result)} predicts {prediction}."

    def _format_final_score(self, result: LearnerResult) -> str:
        """Format the selection metric's value on the final scorecard of `result`."""
        return format_score(self.score_name, result.final_scorecard.estimates[self.score_name].value)

    def _compare_results(self, result: LearnerResult, other: LearnerResult) -> str:
        """Return "better", "worse" or "alike" for `result` against `other`, by a paired t test of the final scores."""
        return result.final_scorecard.run_paired_t_test(other.final_scorecard, self.score_name)["verdict"]

    def _describe_best_model(self) -> Iterator[str]:
        """Yield a sentence on the best model against the baseline, or that too few rows exist to rank the models."""
        best, row_count = self.best, len(self.best.selection_scorecard.rows)
        if not self.model_selection.has_enough_rows:
            yield f"Only {format_count(row_count, 'row')} can rank the models, too few to say which is best."
            return
        baseline = next(
            result for result in self.model_selection.results if isinstance(result.learner, BaselineLearner)
        )
        if best is baseline:
            yield f"Nothing was learned: no model beats always guessing {baseline.learner.name}."
            return
        secondary_score = (
            "r2" if not best.final_scorecard.class_count else "accuracy" if self.score_name != "accuracy" else "auc"
        )
        scores = best.final_scorecard.summarize_scores()
        yield (
            f"The best model is {_format_model_name(best)}: {self.score_label} "
            f"{format_estimate(self.score_name, scores[self.score_name])}, against "
            f"{self._format_final_score(baseline)} for always guessing {baseline.learner.name}. "
            f"Its {SCORE_NAMES[secondary_score]} is {format_score(secondary_score, scores[secondary_score]['value'])}."
        )

    def _describe_other_models(self) -> Iterator[str]:
        """Yield sentences on the models whose final score is significantly better than the best's, or not different."""
        other_results = [result for result in self.model_selection.results if result is not self.best]
        row_count = len(self.best.final_scorecard.rows)
        if not self.model_selection.has_enough_rows:
            return
        rows_text = f"these {format_count(row_count, 'test row' if self.has_test_rows else 'row')}"
        better_names, alike_names = (
            [result.learner.name for result in other_results if self._compare_results(result, self.best) == verdict]
            for verdict in ("better", "alike")
        )
        if better_names:
            yield (
                f"On {rows_text}, {format_list(better_names)} did clearly better than the model chosen. "
                "Test rows take no part in the choice, so confirm that on new rows."
            )
        if alike_names:
            yield f"On {rows_text}, {format_list(alike_names)} cannot be told apart from {self.best.learner.name}."
        if not better_names and not alike_names:
            yield f"On {rows_text}, {self.best.learner.name} beats every other model by more than chance would."

    def _describe_column_sets(self) -> Iterator[str]:
        """Yield sentences that compare the kNN column sets.

        They name the best single column and test it against the largest set. Without single-column sets, they test the
        best set against the second best.
        """
        single_results = [result for result in self.knn_results if result.learner.columns.feature_count == 1]
        largest_result = max(self.knn_results, key=_get_feature_count)
        if len(single_results) > 1:
            first = self.model_selection.select_best(single_results)
            second = self.model_selection.select_best([result for result in single_results if result is not first])
            scorecards = [
                result.selection_scorecard if self.has_test_rows else result.final_scorecard
                for result in (first, second)
            ]
            first_score, second_score = (
                format_score(self.score_name, scorecard.estimates[self.score_name].value) for scorecard in scorecards
            )
            split_label = self.model_selection.data_split.selection_method if self.has_test_rows else "held-out"
            caveat = ", though the gap could be chance" * (
                scorecards[0].run_paired_t_test(scorecards[1], self.score_name)["verdict"] == "alike"
            )
            yield (
                f"Used alone, {_get_columns_label(first)} predicts best "
                f"({format_hyperparameters(first.learner.candidates[first.tuning.best_index])}): "
                f"{split_label} {SCORE_NAMES[self.score_name]} {first_score}, "
                f"against {second_score} for {_get_columns_label(second)}{caveat}."
                + f" Its {self.score_label} is {self._format_final_score(first)}."
                * self.has_test_rows
            )
        if single_results and _get_feature_count(largest_result) > 1:
            best_single = self.model_selection.select_best(single_results)
            yield self._describe_paired_test(
                f"kNN on {_get_columns_label(largest_result)}",
                largest_result,
                f"kNN on {_get_columns_label(best_single)} alone",
                best_single,
            )
        elif len(self.knn_results) > 1 and not single_results:
            first = self.model_selection.select_best(self.knn_results)
            second = self.model_selection.select_best([result for result in self.knn_results if result is not first])
            yield self._describe_paired_test(first.learner.name, first, second.learner.name, second)

    def _describe_paired_test(self, name: str, result: LearnerResult, other_name: str, other: LearnerResult) -> str:
        """Return a sentence with the final scores of `result` and `other` and the verdict of their paired t test."""
        phrases = {"better": "beats", "alike": "cannot be told apart from", "worse": "does worse than"}
        scores_text = f"{self.score_label} {self._format_final_score(result)} against {self._format_final_score(other)}"
        return f"{name} {phrases[self._compare_results(result, other)]} {other_name}: {scores_text}."

    def _describe_best_k(self) -> Iterator[str]:
        """Yield a sentence on the best k of the kNN with the most features, against the extreme values tried."""
        result = max(self.knn_results, key=_get_feature_count)
        candidates, scores, best_index = result.learner.candidates, result.tuning.scores, result.tuning.best_index
        sweep_indices = find_k_sweep_indices(candidates, candidates[best_index])
        if len(sweep_indices) < 2:
            return
        k_values = [candidates[index]["n_neighbors"] for index in sweep_indices]
        endpoint_scores = [
            f"{format_score(self.score_name, scores[sweep_indices[endpoint]])} at k = {k_values[endpoint]}"
            for endpoint in (0, -1)
            if sweep_indices[endpoint] != best_index
        ]
        yield (
            f"For {result.learner.name}, the best k is {candidates[best_index]['n_neighbors']}: "
            f"{self._format_selection_score(result)}, against {format_list(endpoint_scores)}."
            f"{' That is the largest k tried, so a larger one may do better.' * self._can_increase_k(result)}"
        )

    def _describe_other_k_limits(self) -> Iterator[str]:
        """Yield a sentence that names the kNN models, besides that of `_describe_best_k`, whose best k is the last."""
        described = max(self.knn_results, key=_get_feature_count)
        others = [result for result in (*self.knn_results, self.rescaled_result) if result and result is not described]
        if names := [result.learner.name for result in others if self._can_increase_k(result)]:
            yield f"For {format_list(names)}, the best k is the largest k tried, so a larger one may do better."

    def _can_increase_k(self, result: LearnerResult) -> bool:
        """Return whether the best k of `result` is the largest of several tried, and the rows allow a larger one."""
        candidates, best_index = result.learner.candidates, result.tuning.best_index
        sweep_indices = find_k_sweep_indices(candidates, candidates[best_index])
        max_k = len(self.model_selection.data_split.data.rows) - 1
        return (
            len(sweep_indices) > 1 and best_index == sweep_indices[-1] and candidates[best_index]["n_neighbors"] < max_k
        )

    def _describe_best_degree(self) -> Iterator[str]:
        """Yield a sentence on the selected degree of the best polynomial learner that tried several degrees, if any."""
        polynomial_results = [
            result for result in self.model_selection.results if isinstance(result.learner, PolynomialLearner)
        ]
        if polynomial_results := [result for result in polynomial_results if len(result.learner.candidates) > 1]:
            result = self.model_selection.select_best(polynomial_results)
            degree = result.learner.candidates[result.tuning.best_index]["degree"]
            yield f"For {result.learner.name}, the best degree is {degree}: {self._format_selection_score(result)}."

    def _format_selection_score(self, result: LearnerResult) -> str:
        """Format the best candidate's tuning score with its label, such as "leave-one-out RMSE 3.110"."""
        score = format_score(self.score_name, result.tuning.scores[result.tuning.best_index])
        return f"{self.model_selection.data_split.selection_method} {SCORE_NAMES[self.score_name]} {score}"

    def _describe_scaling(self) -> Iterator[str]:
        """Yield a sentence on the effect of feature scaling on the kNN with the most features, if that was tested."""
        original = max(self.knn_results, key=_get_feature_count)
        if (rescaled := self.rescaled_result) is None:
            yield from self._describe_tuned_scaling(original)
            return
        verdict = self._compare_results(rescaled, original)
        first, second = (rescaled, original) if verdict == "better" else (original, rescaled)
        yield (
            f"Scaling {'makes no clear difference' if verdict == 'alike' else 'matters'}: "
            f"kNN on {_get_columns_label(original)} has {self.score_label} "
            f"{self._format_final_score(first)} when the columns are {_get_scale_label(first)}, and "
            f"{self._format_final_score(second)} when {_get_scale_label(second)}."
        )

    def _describe_tuned_scaling(self, result: LearnerResult) -> Iterator[str]:
        """Yield a sentence with the best tuning score under each scaling, if `result` tuned it on several columns."""
        candidates, scores = result.learner.candidates, result.tuning.scores
        if "scale" in candidates[0] and len(result.learner.columns.column_indices) > 1:
            scales = np.array([candidate["scale"] for candidate in candidates])
            select_best = max if self.score_name in HIGHER_IS_BETTER else min
            scale_scores = [
                f"{format_score(self.score_name, select_best(scores[scales == scale]))} {SCALE_LABELS[scale]}"
                for scale in dict.fromkeys(scales)
            ]
            yield (
                f"For {result.learner.name}, {_get_scale_label(result)} columns do best: "
                f"{self.model_selection.data_split.selection_method} {SCORE_NAMES[self.score_name]} "
                f"{format_list(scale_scores)}."
            )


def describe_extrapolation(knn: KNNLearner, query_features: FloatArray) -> str | None:
    """Return a sentence on kNN's inability to extrapolate, for the first query value outside the training range.

    `query_features` has shape `(n_queries, n_columns)` in the columns of `knn`. Only continuous columns count. Return
    None if no value is out of range.
    """
    rows = knn.data.rows
    is_outside = (query_features < np.fmin.reduce(rows.features)) | (query_features > np.fmax.reduce(rows.features))
    for query_index, column_index in np.argwhere(is_outside):
        if (column := knn.data.schema.columns[column_index]).is_continuous:
            training_values = rows.features[:, column_index]
            value, low, high = column.decode(
                np.array(
                    [query_features[query_index, column_index], np.nanmin(training_values), np.nanmax(training_values)]
                )
            )
            prefix = f"{column.name} = {value} lies outside the data ({low} to {high}), where kNN cannot follow a trend"
            if knn.data.class_count:
                return f"{prefix}: the rows at the edge decide, however far out the query is."
            target_range = f"{format_trimmed(rows.targets.min())} to {format_trimmed(rows.targets.max())}"
            return (
                f"{prefix}: it averages the rows at the edge, however far out the query is, so it never leaves the "
                f"known range of {knn.data.target.name} ({target_range})."
            )
    return None


def _format_model_name(result: LearnerResult) -> str:
    """Return the learner's name, followed by its selected hyperparameters in parentheses if it has any."""
    hyperparameters = format_hyperparameters(result.learner.candidates[result.tuning.best_index])
    return result.learner.name + (f" ({hyperparameters})" if hyperparameters else "")


def _get_feature_count(result: LearnerResult) -> int:
    return result.learner.columns.feature_count


def _get_columns_label(result: LearnerResult) -> str:
    return result.learner.columns.label


def _get_scale_label(result: LearnerResult) -> str:
    """Return the display label of the scaling in the best candidate of a kNN `result`, such as "standardised"."""
    assert isinstance(result.learner, KNNLearner)
    return SCALE_LABELS[result.learner.predictors[result.tuning.best_index].metric.scale]
