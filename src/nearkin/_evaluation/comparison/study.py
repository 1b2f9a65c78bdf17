"""A complete model comparison, from its settings to its results and plot data."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from nearkin._errors import Message, format_option
from nearkin._evaluation import diagnostics, plot_points
from nearkin._evaluation.columns import MAX_SINGLE_COLUMN_SETS, ColumnSet, summarize_columns
from nearkin._evaluation.comparison import surfaces
from nearkin._evaluation.comparison.findings import ComparisonFindings, describe_extrapolation
from nearkin._evaluation.comparison.learners import (
    EnsembleLearner,
    KNNLearner,
    Learner,
    NeighborLearner,
    PolynomialLearner,
)
from nearkin._evaluation.comparison.model_selection import LearnerResult, ModelSelection
from nearkin._evaluation.comparison.plan import ComparisonPlan, StudySettings, prepare_data_split
from nearkin._evaluation.comparison.polynomial import MAX_LOGISTIC_ROWS
from nearkin._evaluation.comparison.query_predictions import parse_queries, summarize_query_predictions
from nearkin._evaluation.formatting import format_assignments, format_hyperparameters
from nearkin._serialization import FloatArray, State
from nearkin._store.constraints import Queries
from nearkin._text.formatting import SCORE_NAMES, format_count

MAX_DETAILED_RESULTS = 3
MAX_BOUNDARY_CANDIDATES = 6
MAX_TIE_CHECK_ROWS = 5000


class ModelComparison:
    """A model comparison, which splits the rows and tunes and scores every learner on construction.

    `summarize_results` and `build_plot_data` predict for queries and plots, but do not change the selection.
    """

    def __init__(self, config: StudySettings) -> None:
        self.source, self.data_split = config.table.X.file_name, prepare_data_split(config)
        self.data, self.plan = self.data_split.data, ComparisonPlan(config, self.data_split)
        self.queries = (
            [] if config.queries is None else parse_queries(config.queries, self.data.schema, self.plan.column_sets)
        )
        self.model_selection = ModelSelection(self.data_split, self.plan.build_learners(), config.classic.scoring)
        self.results: dict[Learner | None, LearnerResult] = {
            result.learner: result for result in self.model_selection.results
        }
        self.best = self.model_selection.select_best_or_default(self.model_selection.results)
        self.all_rows = plot_points.concatenate_rows(list(self.data_split.rows_by_name.values()))
        self.univariate_knns = [knn for knn in self.plan.knn_learners if knn.columns.is_single_numeric][
            :MAX_SINGLE_COLUMN_SETS
        ]
        self.boundaries = {knn: self._find_boundaries(knn) for knn in self.univariate_knns if self.data.class_count}

    def summarize_results(self) -> State:
        """Return the JSON-serializable results that `Study.to_dict` exposes. The keys are public."""
        data, classes = self.data, self.data.target.classes
        # The baseline is listed last.
        results = [*self.model_selection.results[1:], self.model_selection.results[0]]
        knn_results = [self.results[learner] for learner in self.plan.knn_learners]
        extrapolation_warnings = (
            describe_extrapolation(knn, self._get_query_features(knn.columns))
            for knn in reversed(self.plan.knn_learners)
        )
        query_results = [
            summarize_query_predictions(query, results, include_neighbors=query_index < MAX_DETAILED_RESULTS)
            for query_index, query in enumerate(self.queries)
        ]
        findings = ComparisonFindings(self.model_selection, knn_results, self.results.get(self.plan.rescaled_knn))
        model_findings = [*findings, *self._describe_tie_rule_effects()]
        query_findings = [
            *map(findings.describe_prediction, query_results[:MAX_DETAILED_RESULTS]),
            *islice(filter(None, extrapolation_warnings), 1),
        ]
        return {
            "source": self.source,
            "target": data.target.name,
            "task": "regression" if classes is None else "classification",
            "classes": None if classes is None else classes.tolist(),
            "rows": {name: len(rows) for name, rows in self.data_split.rows_by_name.items()},
            "score": self.model_selection.score_name,
            "selection": self.data_split.selection_method,
            "choosing_rows": len(self.model_selection.selection_set.rows),
            "ranked_rows": len(self.best.selection_scorecard.rows),
            "scored_on": "held-out" if self.data_split.test is None else "test",
            "scored_rows": len(self.best.final_scorecard.rows),
            "decisive": self.model_selection.has_enough_rows,
            "best": self.best.learner.name,
            "findings": [*model_findings, *query_findings]
            if self.model_selection.has_enough_rows
            else [*query_findings, *model_findings],
            "method": list(self._describe_methodology()),
            "notes": self.plan.notes,
            "columns": summarize_columns(
                data.schema, self.all_rows, data.class_count, self.plan.explained_variance_ratios
            ),
            "left_out": data.schema.excluded_columns,
            "models": [self._summarize_model(result) for result in results],
            "boundaries": list(self._summarize_boundaries()),
            "at": query_results,
        }

    def build_plot_data(self) -> State:
        """Return the data that only plots need, by plot type. It is separate from the results because it is costly."""
        data, final_scorecard, ranking = self.data, self.best.final_scorecard, self.plan.column_ranking
        plot_data: State = {
            "columns": plot_points.build_column_panels(data.schema, data.target, self.all_rows, ranking)
        }
        if len(self.data_split.rows_by_name) > 1:
            plot_data["split"] = plot_points.build_split_plot(
                data.schema, data.target, self.data_split.rows_by_name, ranking
            )
        if data.class_count:
            plot_data["calibration"] = diagnostics.compute_calibration_curve(
                final_scorecard.values, final_scorecard.rows
            )
            plot_data["bands"] = [
                surfaces.build_boundaries_plot(knn, boundaries, self._get_query_values(knn))
                for knn, boundaries in self.boundaries.items()
            ]
        else:
            plot_data["predicted"] = diagnostics.sample_predicted_vs_actual(
                final_scorecard.values, final_scorecard.rows, data.target.name
            )
            plot_data["curves"] = [self._build_curves_plot(knn) for knn in self.univariate_knns]
            plot_data["coverage"] = self._compute_coverage()
        plot_data["surfaces"] = list(self._iter_surface_plots())
        importance_learner = next(
            (learner for learner in self.results if isinstance(learner, EnsembleLearner)), self.plan.largest_knn
        )
        if importance_learner.columns.feature_count > 1:
            plot_data["importance"] = diagnostics.compute_feature_importances(
                importance_learner.get_model(self.results[importance_learner].tuning.best_index)
            )
        return plot_data

    def _describe_tie_rule_effects(self) -> Iterator[str]:
        """Yield a sentence for each kNN whose best candidate would differ with `ties="first"`, the textbook rule.

        This retunes each kNN, so it runs only with `ties="share"` and at most `MAX_TIE_CHECK_ROWS` training rows.
        """
        if self.plan.config.classic.ties != "share" or len(self.data.rows) > MAX_TIE_CHECK_ROWS:
            return
        for knn in (learner for learner in self.plan.knn_learners if len(learner.candidates) > 1):
            shared_ties_index = self.results[knn].tuning.best_index
            first_ties_index = self.model_selection.select_candidate(
                self.plan.build_knn_learner(knn.columns, ties="first")
            ).best_index
            if first_ties_index != shared_ties_index:
                yield Message(
                    f"Ties changed the choice for {knn.name}. Here rows tied at rank k share the vote, which gives "
                    f"{format_hyperparameters(knn.candidates[shared_ties_index])}. "
                    "Most textbooks take the first of them, which gives "
                    f"{format_hyperparameters(knn.candidates[first_ties_index])}: for that, give ",
                    format_option("ties", "first"),
                    ".",
                )

    def _summarize_model(self, result: LearnerResult) -> State:
        """Return one entry of "models": a learner's candidates, scores and paired t test against the best learner."""
        learner, tuning, score_name = result.learner, result.tuning, self.model_selection.score_name
        candidate_entries = [
            candidate | {"error": error}
            for candidate, error in zip(learner.candidates, tuning.scores.tolist(), strict=True)
        ]
        if isinstance(learner, PolynomialLearner):
            for entry, fit in zip(candidate_entries, learner.fits, strict=True):
                entry["coefficients"] = fit.summarize_coefficients(plot_points.format_class_labels(self.data.target))
        return {
            "name": learner.name,
            "kind": learner.model_type,
            "columns": learner.columns.names if learner.model_type != "baseline" else [],
            "setting": learner.candidates[tuning.best_index],
            "tried": candidate_entries,
            "selection": result.selection_scorecard.summarize_score(score_name),
            "scores": result.final_scorecard.summarize_scores(),
            "against_best": None
            if result is self.best
            else result.final_scorecard.run_paired_t_test(self.best.final_scorecard, score_name),
            "confusion": result.final_scorecard.compute_confusion_matrix(),
        }

    def _describe_methodology(self) -> Iterator[str]:
        """Yield the sentences of the Method section: excluded rows, the split, model selection and fixed settings."""
        data_split, model_selection, schema = self.data_split, self.model_selection, self.data.schema
        yield from (
            f"Left out {format_count(count, 'row')} {reason}." for reason, count in self.data.skipped_row_counts.items()
        )
        yield from data_split.notes
        selection_count, ranked_count = len(model_selection.selection_set.rows), len(self.best.selection_scorecard.rows)
        sample_prefix = f"{selection_count:,} of " * (
            data_split.validation is None and selection_count < len(self.data.rows)
        )
        rows_text = (
            f"{format_count(selection_count, 'validation row')}"
            if data_split.validation
            else f"{sample_prefix}the {len(self.data.rows):,} data rows"
        )
        ranking_text = f", and models ranked on the {ranked_count:,} that each could predict unseen"
        yield (
            f"Settings were chosen by {data_split.selection_method} {SCORE_NAMES[model_selection.score_name]} "
            f"on {rows_text}{ranking_text * (ranked_count < selection_count)}."
        )
        if data_split.test is not None:
            yield (
                f"Models hold the {len(self.data.rows):,} data rows alone, and were then scored on "
                f"{format_count(len(self.best.final_scorecard.rows), 'test row')} that took no part in any choice."
            )
        else:
            yield (
                "There are no test rows. So that choosing does not flatter the held-out scores, each fifth of the rows "
                "is scored under the settings that the other four fifths would choose."
            )
        if schema.time_index is not None:
            yield f"Each row is predicted from rows strictly earlier by {schema.columns[schema.time_index].name}."
        if schema.group_column is not None:
            yield (
                f"No row is predicted from rows with the same {schema.group_column}, "
                "and such rows count as one observation."
            )
        knn = self.plan.knn_learners[-1]
        fixed_settings = {
            name: value
            for name, value in knn.predictors[0].describe_settings().items()
            if name not in knn.candidates[0]
        }
        ties_text = {"share": "share what is left of the vote", "first": "count in file order"}[
            fixed_settings.pop("ties")
        ]
        settings_text = format_hyperparameters(
            {name: fixed_settings[name] for name in ("metric", "scale", "weights") if name in fixed_settings}
        )
        feature_weights = self.plan.config.classic.feature_weights
        settings_text += (
            f", with column weights {format_assignments(dict(feature_weights), 12)}"
            if isinstance(feature_weights, Mapping)
            else ""
        )
        yield f"kNN's settings: {settings_text.lstrip(', ') or 'as listed'}. Rows tied at rank k {ties_text}."
        if data_split.validation is None and any(isinstance(learner, EnsembleLearner) for learner in self.results):
            yield "Within the data rows, the learned model is scored on folds of its own, since its distance is fitted."
        if self.data.class_count and any(isinstance(learner, PolynomialLearner) for learner in self.results):
            sample_text = f", on a sample of {MAX_LOGISTIC_ROWS:,} rows" * (len(self.data.rows) > MAX_LOGISTIC_ROWS)
            yield f"Logistic fits have a unit ridge penalty on standardised terms{sample_text}."
        yield "± is one standard error. Two models are told apart by a paired t test at the 5% level."

    def _get_query_features(self, columns: ColumnSet) -> FloatArray:
        """Return the `(n_queries, n_columns)` features in `columns`, for the queries that give all of those columns."""
        features = [columns.project_features(query.features) for query in self.queries if query.has_columns(columns)]
        return np.concatenate([np.empty((0, len(columns.column_indices))), *features])

    def _get_query_values(self, knn: KNNLearner) -> FloatArray:
        """Return the queries' non-missing values in the column of the univariate `knn`."""
        query_values = self._get_query_features(knn.columns)[:, 0]
        return query_values[~np.isnan(query_values)]

    def _build_curves_plot(self, knn: KNNLearner) -> State:
        """Return the fitted curves of the univariate `knn` and of any polynomial learner on the same column."""
        polynomials = (
            learner
            for learner in self.results
            if isinstance(learner, PolynomialLearner) and learner.columns == knn.columns
        )
        return surfaces.build_curves_plot(
            knn, self.results[knn].tuning.best_index, next(polynomials, None), self._get_query_values(knn)
        )

    def _find_boundaries(self, knn: KNNLearner) -> dict:
        """Return `find_decision_boundaries` of the univariate `knn`, by candidate index.

        With more than `MAX_BOUNDARY_CANDIDATES` candidates, only the best is included.
        """
        candidate_indices = (
            range(len(knn.candidates))
            if len(knn.candidates) <= MAX_BOUNDARY_CANDIDATES
            else [self.results[knn].tuning.best_index]
        )
        return {
            candidate_index: surfaces.find_decision_boundaries(knn, candidate_index)
            for candidate_index in candidate_indices
        }

    def _summarize_boundaries(self) -> Iterator[State]:
        """Yield the decoded decision boundaries and class labels of each candidate in `boundaries`."""
        for knn, boundaries in self.boundaries.items():
            (column,), labels = knn.columns.columns, knn.data.target.classes
            assert labels is not None
            for candidate_index, (edges, classes) in boundaries.items():
                summary = {"column": column.name, "setting": knn.candidates[candidate_index]}
                yield summary | {"values": column.decode(edges), "classes": labels[classes].tolist()}

    def _iter_surface_plots(self) -> Iterator[State]:
        """Yield prediction surfaces of up to `MAX_DETAILED_RESULTS` kNNs on exactly two non-categorical columns.

        If there is no such kNN and the task is classification, tune one on `ComparisonPlan.select_column_pair`.
        """
        best_indices = {
            knn: self.results[knn].tuning.best_index
            for knn in self.plan.knn_learners
            if [column.is_categorical for column in knn.columns.columns] == [False, False]
        }
        if not best_indices and self.data.class_count and (columns := self.plan.select_column_pair()):
            knn = self.plan.build_knn_learner(columns)
            best_indices[knn] = self.model_selection.select_candidate(knn).best_index
        for knn, best_index in list(best_indices.items())[:MAX_DETAILED_RESULTS]:
            yield surfaces.build_surface_plot(
                knn.get_model(best_index),
                f"{knn.name} ({format_hyperparameters(knn.candidates[best_index])})",
                self._get_query_features(knn.columns),
            )

    def _compute_coverage(self) -> State | None:
        """Return the interval coverage of the best neighbor model, on the test rows or else on its holdout rows.

        Return None if there are too few rows.
        """
        result = self.model_selection.select_best(
            [result for result in self.model_selection.results if isinstance(result.learner, NeighborLearner)]
        )
        assert isinstance(result.learner, NeighborLearner)
        model = result.learner.get_model(result.tuning.best_index)
        if self.data_split.test is None:
            coverage = diagnostics.compute_holdout_coverage(model)
        else:
            rows = result.learner.columns.project_rows(self.data_split.test)
            coverage = diagnostics.compute_interval_coverage(model, model.predict_queries(Queries(rows.features)), rows)
        return coverage and coverage | {"model": result.learner.name}
