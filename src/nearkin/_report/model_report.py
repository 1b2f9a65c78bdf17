"""The report of `nearkin fit` and of an estimator's `report()`."""

import os
from collections.abc import Iterator

from nearkin._core.model import Model
from nearkin._errors import Message, build_variant_message
from nearkin._evaluation.formatting import format_hyperparameters, format_trimmed
from nearkin._evaluation.model_evaluation import MAX_INFLUENCE_ROWS, MAX_LISTED_INFLUENCES, compute_model_report
from nearkin._report import blocks
from nearkin._report.document import Report, ReportSection, ReportTable
from nearkin._report.plot_method import define_plot_method
from nearkin._text.formatting import SCORE_NAMES, format_count

_HOLDOUT_PLOT_REQUIREMENT = "a model fitted in this run, with rows enough to hold some out"


class ModelReport(Report):
    """A fitted model's holdout scores, feature importances and most influential rows.

    An estimator's `report()` returns it.

    Attributes
    ----------
    facts : dict
        The results. `to_dict` returns a copy.
    title, subtitle : str
        The page's heading.

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor, read_table
    >>> table = read_table("examples/census.csv")
    >>> report = KNeighborsRegressor(3).fit(table.select("year"), table["population"]).report()
    >>> report.subtitle
    'Classic nearest neighbours, from 21 rows and 1 column'
    >>> figure = report.plot_predicted()
    """

    def __init__(self, model: Model, source: str | None = None) -> None:
        self.facts, self._plot_data = compute_model_report(model)
        results = self.facts
        self.title = f"A model of {results['target']}"
        size_text = f"{format_count(results['rows'], 'row')} and {format_count(len(results['columns']), 'column')}"
        self.subtitle = f"{results['model'].capitalize()} nearest neighbours, from {size_text}"
        self.subtitle += f" of {os.path.basename(source)}" if source else ""

    plot_columns = define_plot_method(
        "columns", "Plot the target against each of the most important columns.", requirement="a column"
    )
    plot_error_by_k = define_plot_method(
        "error_by_k", "Plot the leave-one-out score for each k.", requirement="a classic model whose k was tuned"
    )
    plot_predicted = define_plot_method(
        "predicted",
        "Plot predicted against actual values, or the confusion matrix for a classifier.",
        requirement=_HOLDOUT_PLOT_REQUIREMENT,
    )
    plot_calibration = define_plot_method(
        "calibration",
        "Plot the coverage of the prediction intervals, or the calibration curve for a classifier.",
        requirement=_HOLDOUT_PLOT_REQUIREMENT,
    )
    plot_importance = define_plot_method(
        "importance", "Plot the feature importances.", requirement="two columns or more"
    )

    def iter_sections(self) -> Iterator[ReportSection]:
        results, tuning = self.facts, self.facts["tuning"]
        yield ReportSection("Findings", results["findings"])
        plots = list(
            blocks.build_diagnostic_plots(self._plot_data, results["confusion"], results["classes"], "this model")
        )
        if tuning:
            plots += blocks.build_error_by_k_plots({"best": tuning}, f"leave-one-out {SCORE_NAMES[tuning['score']]}")
        baseline_name = f"always {results['baseline_guess'] if results['classes'] else 'the mean'}"
        models = {"this model": results["scores"], baseline_name: results["baseline_scores"]}
        caption = f"Scores on {format_count(results['error_rows'], 'held-out row')}, ± one standard error"
        tables = (
            [blocks.build_scores_table(caption, models, list(results["scores"]), highlighted_rows=[0])]
            if results["scores"]
            else []
        )
        yield ReportSection("How good it is", plots=plots, tables=tables)
        yield ReportSection(
            "The columns",
            plots=list(blocks.build_column_plots(self._plot_data["columns"])),
            tables=[blocks.build_columns_table(results["column_facts"], results["target"])],
        )
        if results["influence"]:
            yield ReportSection("Rows that hurt or help", tables=list(self._build_influence_tables()))
        elif results["rows"] > MAX_INFLUENCE_ROWS:
            instruction = build_variant_message(
                python_text="call the model's influence().", cli_text="run: nearkin inspect MODEL --influence"
            )
            advice = Message("Ranking so many rows takes a while. For that, ", instruction)
            yield ReportSection("Rows that hurt or help", remarks=[advice])
        yield ReportSection(
            "Method", remarks=[*self._describe_methodology(), *blocks.describe_excluded_columns(results["left_out"])]
        )

    def _build_influence_tables(self) -> Iterator[ReportTable]:
        """Yield a table of the most harmful rows and one of the most helpful, omitting a table that is empty."""
        ranking = self.facts["influence"]
        names = [name for name in ("row", "id", "target", "predicted") if name in ranking]
        header = [{"target": self.facts["target"], "predicted": "its neighbours say"}.get(name, name) for name in names]
        influences = ranking["share"]
        harmful_indices, helpful_indices = (
            [index for index, influence in enumerate(influences) if influence * sign > 0] for sign in (-1, 1)
        )
        loss_name = "Brier score" if self.facts["classes"] else "squared error"
        footnote = f"Influence is about how much the model's total {loss_name} would change without this row."
        for caption, indices in (
            ("Hurt most: check these for mistakes", harmful_indices),
            ("Help most", helpful_indices[::-1]),
        ):
            rows = [
                [*(_format_cell(ranking[name][index]) for name in names), f"{influences[index]:+.2%}"]
                for index in indices[:MAX_LISTED_INFLUENCES]
            ]
            if rows:
                text_columns = [0, 1] if "id" in ranking else [0]
                yield ReportTable(
                    caption,
                    [*header, "influence"],
                    rows,
                    text_columns=text_columns,
                    footnotes=[footnote] * (indices is harmful_indices),
                )

    def _describe_methodology(self) -> Iterator[str]:
        """Yield the sentences of the Method section: the predictor, the holdout scheme and the excluded rows."""
        results, settings = self.facts, self.facts["settings"]
        if results["model"] == "classic":
            settings_text = format_hyperparameters(
                {name: settings[name] for name in ("n_neighbors", "metric", "scale", "weights")}
            )
            yield f"Each prediction is the vote of the k nearest rows: {settings_text}."
        else:
            yield (
                "Each prediction is a weighted sum over real rows. The distance, the weights and any adjustments for "
                "how a row differs from the query were learned from the table."
            )
        yield "Each held-out row was predicted by a model that it had neither served, trained nor helped to choose."
        if results["time"]:
            yield f"Each row is predicted from rows strictly earlier by {results['time']}."
        if results["group"]:
            yield f"Rows with the same {results['group']} were held out together."
        yield from (
            f"Left out {format_count(count, 'row')} {reason}." for reason, count in results["skipped_rows"].items()
        )


def _format_cell(value: object) -> str:
    """Format a table cell: a float without trailing zeros, None as an empty string, and anything else by `str`."""
    return format_trimmed(value) if isinstance(value, float) else "" if value is None else str(value)
