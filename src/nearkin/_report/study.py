"""The report of `compare`."""

import os
from collections.abc import Iterator

from nearkin._evaluation.comparison.plan import StudySettings
from nearkin._evaluation.comparison.study import ModelComparison
from nearkin._evaluation.formatting import format_assignments, format_hyperparameters, format_list, format_score
from nearkin._report import blocks, study_tables
from nearkin._report.document import Report, ReportPlot, ReportSection
from nearkin._report.plot_method import define_plot_method
from nearkin._report.plots.data import draw_column_against_target
from nearkin._report.plots.performance import draw_model_scores
from nearkin._report.plots.shapes import draw_decision_boundaries, draw_fitted_curves, draw_prediction_surface
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import State
from nearkin._text.formatting import escape_control_characters, format_count


class Study(Report):
    """The results of `compare`. It prints as its findings, and displays as an HTML page in a notebook.

    Attributes
    ----------
    facts : dict
        The results. `to_dict` returns a copy.
    title, subtitle : str
        The page's heading.

    Examples
    --------
    >>> from nearkin import compare
    >>> study = compare("examples/census.csv", "population", k=range(1, 6), learned=False)
    >>> [model["name"] for model in study.facts["models"]]
    ['kNN on year', 'the linear fit on year', 'the mean']
    >>> figure = study.plot_error_by_k()
    """

    def __init__(self, config: StudySettings) -> None:
        self._comparison = ModelComparison(config)
        self.facts = results = self._comparison.summarize_results()
        self.title = f"Predicting {results['target']}: a comparison of models"
        parts = [
            format_count(row_count, f"{name} row" if len(results["rows"]) > 1 else "row")
            for name, row_count in results["rows"].items()
        ]
        self.subtitle = (f"{os.path.basename(results['source'])}: " if results["source"] else "") + format_list(parts)

    def __repr__(self) -> str:
        return "\n".join(
            map(escape_control_characters, [self.title, *(f"- {finding}" for finding in self.facts["findings"])])
        )

    plot_columns = define_plot_method(
        "columns",
        "Plot the target against each of the (at most twelve) columns that explain it best.",
        requirement="a column",
    )
    plot_split = define_plot_method(
        "split", "Plot the rows, colored by part: data, validation or test.", requirement="validation or test rows"
    )
    plot_error_by_k = define_plot_method(
        "error_by_k", "Plot the score for each k, with the best marked.", requirement="more than one k"
    )
    plot_scores = define_plot_method(
        "scores", "Plot each model's score with its standard error.", requirement="a model"
    )
    plot_predicted = define_plot_method(
        "predicted",
        "Plot the best model's predicted against actual values, or its confusion matrix.",
        requirement="a number to predict, or at most 200 classes",
    )
    plot_curves = define_plot_method(
        "curves",
        "Plot the fitted curves of kNN and each polynomial, extended to the values of `at`.",
        requirement="a number to predict, and a set of just one column of numbers",
    )
    plot_boundaries = define_plot_method(
        "boundaries",
        "Plot the decision boundaries along single columns, labeled with their values.",
        requirement="classes to predict, and a set of just one column of numbers",
    )
    plot_surface = define_plot_method(
        "surface", "Plot the predicted class or value over two columns.", requirement="a set of two columns of numbers"
    )
    plot_neighbours = define_plot_method(
        "neighbours",
        "Plot the first three queries of `at`, each connected to its labeled neighbors.",
        requirement="`at`, and a column of numbers other than a place",
    )
    plot_map = define_plot_method(
        "map",
        "Plot the first three queries of `at` and their neighbors by longitude and latitude.",
        requirement="`at`, and columns of latitude and longitude",
    )
    plot_importance = define_plot_method(
        "importance", "Plot the feature importances.", requirement="two columns or more"
    )
    plot_calibration = define_plot_method(
        "calibration",
        "Plot the coverage of the prediction intervals, or the calibration curve for classification.",
        requirement="at least ten rows to score",
    )

    @cached_property
    def _plot_data(self) -> State:
        return self._comparison.build_plot_data()

    def iter_sections(self) -> Iterator[ReportSection]:
        results, plot_data = self.facts, self._plot_data
        best_model = next(model for model in results["models"] if model["name"] == results["best"])
        yield ReportSection("Findings", results["findings"])
        error_by_k_plots = blocks.build_error_by_k_plots(
            study_tables.get_knn_models(results), study_tables.format_score_label(results, "selection")
        )
        score_tables = [
            study_tables.build_leaderboard_table(results),
            *study_tables.build_secondary_score_tables(results, max_scores=4),
        ]
        models_section = ReportSection(
            "The models", plots=[self._build_scores_plot(), *error_by_k_plots], tables=score_tables
        )
        boundaries = list(study_tables.describe_boundaries(results))
        predictions_section = ReportSection(
            "What the models predict", plots=list(self._build_prediction_plots()), remarks=boundaries
        )
        query_sections = [self._build_query_section(query_result) for query_result in results["at"]]
        # With one or two columns, the prediction plots show the whole model, so they come first.
        yield from (
            (predictions_section, *query_sections, models_section)
            if len(results["columns"]) < 3
            else (models_section, *query_sections, predictions_section)
        )
        yield ReportSection(
            "On unseen rows",
            plots=list(
                blocks.build_diagnostic_plots(
                    plot_data, best_model["confusion"], results["classes"], best_model["name"]
                )
            ),
        )
        yield ReportSection(
            "The data",
            plots=[*blocks.build_column_plots(plot_data["columns"]), *self._build_split_plots()],
            tables=[blocks.build_columns_table(results["columns"], results["target"])],
        )
        yield ReportSection(
            "Method",
            remarks=[*results["method"], *results["notes"], *blocks.describe_excluded_columns(results["left_out"])],
        )
        yield ReportSection(
            "In full",
            tables=[
                *study_tables.build_error_by_k_tables(results, max_rows=100, max_models=7),
                *study_tables.build_coefficient_tables(results, digits=12),
            ],
        )

    def _build_scores_plot(self) -> ReportPlot:
        results, label = self.facts, study_tables.format_score_label(self.facts, "scored_on")
        scores = {model["name"]: model["scores"][results["score"]] for model in results["models"]}
        caption = f"Each model's {label}, with one standard error either side."
        best_name = results["best"] if results["decisive"] else None
        caption += " The diamond is the model chosen." if best_name else ""
        scores_text = "; ".join(
            f"{name} {format_score(results['score'], estimate['value'])}" for name, estimate in scores.items()
        )
        height = max(3.3, 0.8 + 0.22 * len(scores))
        return ReportPlot(
            "scores",
            draw_model_scores,
            arguments=(scores, best_name, label),
            caption=caption,
            alt_text=f"{label}: {scores_text}.",
            height=height,
        )

    def _build_query_section(self, query_result: State) -> ReportSection:
        """Return the section for one `at` query: each model's prediction and, if explained, the kNN's neighbors."""
        title = f"For {format_assignments(query_result['values'])}"
        table = study_tables.build_predictions_table(self.facts, query_result)
        if (explanation := query_result["explanation"]) is None:
            return ReportSection(title, tables=[table])
        remark = (
            f"The neighbours are those of {explanation['model']}, {format_hyperparameters(explanation['setting'])}."
        )
        plots = list(blocks.build_neighbor_plots(explanation))
        return ReportSection(
            title, plots=plots, tables=[table, *blocks.build_neighbor_tables(explanation)[:1]], remarks=[remark]
        )

    def _build_split_plots(self) -> Iterator[ReportPlot]:
        """Yield the scatter plot of the data split, or nothing if there are no validation or test rows."""
        if plot_data := self._plot_data.get("split"):
            alt_text = (
                f"{plot_data['y']['name']} against {plot_data['x']['name']}, "
                f"by part: {format_list(plot_data['colour']['levels'])}."
            )
            yield ReportPlot(
                "split",
                draw_column_against_target,
                arguments=(plot_data,),
                caption="How the rows were split.",
                alt_text=alt_text,
                height=2.9,
            )

    def _build_prediction_plots(self) -> Iterator[ReportPlot]:
        """Yield the plots of fitted curves, decision boundaries and prediction surfaces."""
        target = self.facts["target"]
        for plot_data in self._plot_data.get("curves", ()):
            caption = f"{target} as predicted from {plot_data['x']['name']} alone."
            curve_names = "; ".join(curve["name"] for curve in plot_data["lines"])
            yield ReportPlot(
                "curves",
                draw_fitted_curves,
                arguments=(plot_data,),
                caption=caption,
                alt_text=f"{caption} Curves through the data rows: {curve_names}.",
            )
        for plot_data in self._plot_data.get("bands", ()):
            caption = f"The class that kNN predicts from {plot_data['x']['name']} alone."
            alt_text, height = f"{caption} The boundaries are listed below.", 1.7 + 0.45 * len(plot_data["bands"])
            yield ReportPlot(
                "boundaries",
                draw_decision_boundaries,
                arguments=(plot_data,),
                caption=caption,
                alt_text=alt_text,
                height=height,
            )
        for plot_data in self._plot_data["surfaces"]:
            caption = f"{target} as predicted by {plot_data['name']}, with the data rows on top."
            yield ReportPlot(
                "surface",
                draw_prediction_surface,
                arguments=(plot_data,),
                caption=caption,
                alt_text=f"A coloured map of {caption}",
                height=3.6,
            )
