"""The report of `nearkin evaluate` and of an estimator's `evaluate`."""

import os
import textwrap
from collections.abc import Iterator

from nearkin._evaluation.evaluation import compute_evaluation
from nearkin._evaluation.scored_rows import PredictedRows
from nearkin._report import blocks, evaluation_blocks, evaluation_findings
from nearkin._report.document import Report, ReportPlot, ReportSection, ReportTable
from nearkin._report.plot_method import define_plot_method
from nearkin._report.plots.curves import draw_ratios
from nearkin._text.aligned_table import format_text_table
from nearkin._text.formatting import escape_control_characters, format_count

MAX_TABULATED_CLASSES = 4  # The page has lift and threshold tables for at most this many classes.
_CLASS_PLOT_REQUIREMENT = "a classifier, and rows of two classes or more"


class Evaluation(Report):
    """A model's scores and coverage on labeled rows, as returned by an estimator's `evaluate`.

    It prints as the tables and findings of `nearkin evaluate`, and displays as an HTML page in a notebook.

    Parameters
    ----------
    predicted_rows : PredictedRows
        The labeled rows, with the model's predictions for them.
    coverage : float, default=0.9
        The nominal coverage of the prediction intervals or sets.
    source : str, optional
        The file that the rows came from, for the page's heading.

    Attributes
    ----------
    facts : dict
        The results. `to_dict` returns a copy.

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor
    >>> model = KNeighborsRegressor(n_neighbors=1).fit([[0], [1], [3], [7]], [10, 20, 30, 40])
    >>> model.evaluate().to_dict()["scores"]["mae"]["value"]
    10.0
    """

    def __init__(self, predicted_rows: PredictedRows, coverage: float = 0.9, source: str | None = None) -> None:
        results, self._plot_data = compute_evaluation(predicted_rows, coverage)
        self.facts = results | {
            "findings": list(evaluation_findings.iter_findings(results)),
            "warnings": list(evaluation_findings.iter_warnings(results, predicted_rows)),
            "method": list(evaluation_findings.describe_methodology(results, predicted_rows)),
        }
        self.title = f"Evaluation of a model of {results['target']}"
        rows_text = format_count(results["rows"], "row") + (f" of {os.path.basename(source)}" if source else "")
        if results["own_rows"]:
            rows_text += " of its own" + ", each answered as unseen" * (not results["in_sample"])
        self.subtitle = f"{results['model'].capitalize()} nearest neighbours, on {rows_text}"

    plot_predicted = define_plot_method(
        "predicted",
        "Plot predicted against actual values, or the confusion matrix for a classifier.",
        requirement="a regressor, or at most 200 classes",
    )
    plot_calibration = define_plot_method(
        "calibration",
        "Plot the coverage of the prediction intervals, or the calibration curve for a classifier.",
        requirement="ten rows or more, and a model with rows enough to size its intervals",
    )
    plot_ratios = define_plot_method(
        "ratios",
        "Plot the ratio of predicted to actual value against the actual value.",
        requirement="five rows or more whose targets are above 0",
    )
    plot_roc = define_plot_method(
        "roc",
        "Plot the ROC curve of the rarer of two classes, or one-vs-rest curves of up to ten classes.",
        requirement=_CLASS_PLOT_REQUIREMENT,
    )
    plot_precision_recall = define_plot_method(
        "precision_recall",
        "Plot precision against recall, for the same classes as `plot_roc`.",
        requirement=_CLASS_PLOT_REQUIREMENT,
    )
    plot_lift = define_plot_method(
        "lift", "Plot the lift in each decile, for the same classes as `plot_roc`.", requirement=_CLASS_PLOT_REQUIREMENT
    )
    plot_by = define_plot_method(
        "by", "Plot the score and the coverage in each group of `by`.", requirement="a column given as by="
    )

    def iter_sections(self) -> Iterator[ReportSection]:
        results = self.facts
        yield ReportSection("Findings", results["findings"], results["warnings"])
        yield from self._iter_result_sections(results.get("curves", []))
        if "largest_errors" in results:
            yield ReportSection("Rows to look at", tables=[evaluation_blocks.build_largest_errors_table(results)])
        yield ReportSection("Method", remarks=results["method"])

    def to_text(self, width: int = 100) -> str:
        """Return the main tables and the findings as plain text, wrapped to `width` characters.

        The findings come last so that they stay visible in a terminal.
        """
        results = self.facts

        def wrap_text(text: str, prefix: str = "") -> str:
            indents = {"initial_indent": prefix, "subsequent_indent": " " * len(prefix)}
            return textwrap.fill(escape_control_characters(text), width, break_on_hyphens=False, **indents)  # type: ignore[arg-type]

        def format_table(table: ReportTable) -> str:
            numeric_columns = set(range(len(table.header))) - set(table.text_columns)
            lines = [wrap_text(table.caption), format_text_table(table.header, table.rows, width, numeric_columns)]
            return "\n".join([*lines, wrap_text(" ".join(table.footnotes))] if table.footnotes else lines)

        curves = results["curves"] if len(results.get("classes", ())) == 2 else []
        tables = [format_table(table) for section in self._iter_result_sections(curves) for table in section.tables]
        sentences = [
            *(wrap_text(sentence, "- ") for sentence in results["findings"]),
            *(wrap_text(sentence, "! ") for sentence in results["warnings"]),
        ]
        heading = f"{wrap_text(self.title)}\n{wrap_text(self.subtitle)}"
        return "\n\n".join([heading, *tables, "\n".join(["Findings", *sentences])])

    def __repr__(self) -> str:
        return self.to_text()

    def _iter_result_sections(self, curves: list[dict]) -> Iterator[ReportSection]:
        """Yield the sections shared by the page and the text: scores, ratio study, class `curves` and groups."""
        results = self.facts
        diagnostic_plots = list(
            blocks.build_diagnostic_plots(
                self._plot_data, results.get("confusion"), results.get("classes"), "this model"
            )
        )
        tables = [evaluation_blocks.build_baseline_scores_table(results)]
        if "classes" in results:
            tables += blocks.build_confusion_tables(results["confusion"], results["classes"], "this model")
            tables.append(evaluation_blocks.build_classes_table(results))
        yield ReportSection("How good it is", plots=diagnostic_plots, tables=tables)
        if ratio_study := results.get("ratio_study"):
            caption = "Each row's ratio. Noise alone tilts this cloud, so judge bias by PRB."
            alt_text = f"A scatter plot of predicted over actual {results['target']}, against the actual value."
            plot = ReportPlot(
                "ratios",
                draw_ratios,
                arguments=(self._plot_data["ratios"], results["target"]),
                caption=caption,
                alt_text=alt_text,
            )
            yield ReportSection("Ratios", plots=[plot], tables=[evaluation_blocks.build_ratio_table(ratio_study)])
        if curves:
            table_builders = evaluation_blocks.build_lift_table, evaluation_blocks.build_thresholds_table
            has_enough_rows = results["rows"] >= evaluation_blocks.MIN_THRESHOLD_TABLE_ROWS
            tables = [
                build_table(curve)
                for curve in curves[:MAX_TABULATED_CLASSES]
                for build_table in table_builders
                if has_enough_rows
            ]
            plots, remarks = list(evaluation_blocks.build_curve_plots(curves)), []
            if len(curves) > MAX_TABULATED_CLASSES:
                remarks.append(
                    f"The plots set each of the {len(curves)} commonest classes against the rest. The tables are for "
                    f"the rarest {MAX_TABULATED_CLASSES} of those; the JSON has them all."
                )
            yield ReportSection("Finding a class", plots=plots, tables=tables, remarks=remarks)
        if results["by"]:
            tables = [evaluation_blocks.build_groups_table(results)]
            if any(group.get("ratio_study") for group in results["by"]["groups"]):
                tables.append(evaluation_blocks.build_group_ratios_table(results))
            yield ReportSection(
                f"By {results['by']['column']}", plots=list(evaluation_blocks.build_group_plots(results)), tables=tables
            )
