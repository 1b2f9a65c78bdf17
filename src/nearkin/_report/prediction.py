"""The report of `nearkin explain` and of an estimator's `report(X)`."""

import os
from collections.abc import Iterator

from nearkin._core.model import Model
from nearkin._errors import NearkinError
from nearkin._evaluation.formatting import format_assignments, format_score
from nearkin._evaluation.neighbors import summarize_prediction
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.rendering.provenance import format_title
from nearkin._report import blocks
from nearkin._report.document import Report, ReportSection, ReportTable
from nearkin._report.plot_method import define_plot_method
from nearkin._serialization import State
from nearkin._text.formatting import format_count, format_value

MAX_REPORT_QUERIES = 10


class PredictionReport(Report):
    """The predictions for up to ten queries, with their intervals, warnings and neighbors."""

    def __init__(self, model: Model, explanation: Explanation) -> None:
        if not 0 < len(explanation) <= MAX_REPORT_QUERIES:
            raise NearkinError(f"A report explains from 1 to {MAX_REPORT_QUERIES} rows, not {len(explanation):,}.")
        queries = [summarize_prediction(model, explanation, query_index) for query_index in range(len(explanation))]
        errors, calibration_count = model.calibration.errors, len(model.calibration.scores)
        self.facts = {"target": model.target.name, "error": errors, "error_rows": calibration_count, "queries": queries}
        if len(queries) == 1:
            self.title = format_title(explanation.queries[0])
            self.subtitle = f"For {format_assignments(queries[0]['values'], max_items=10)}"
        else:
            self.title = f"Predictions of {model.target.name}, and the rows behind them"
            self.subtitle = f"For {format_count(len(queries), 'row')}"
        self._row_count, self._explanation = len(model.rows), explanation

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the HTML page, or the comparison grid as a workbook. Both show some of the table's rows.

        Parameters
        ----------
        path : str or path
            The file to write or replace: a workbook if its name ends with .xlsx, and otherwise HTML.
        """
        if os.fspath(path).lower().endswith(".xlsx"):
            self._explanation.save_workbook(path)
        else:
            super().save_report(path)

    plot_neighbours = define_plot_method(
        "neighbours",
        "Plot each query, connected to its labeled neighbors.",
        requirement="a neighbour, and a column of numbers that the query has a value for",
    )
    plot_map = define_plot_method(
        "map",
        "Plot each query and its neighbors by longitude and latitude.",
        requirement="a neighbour, and columns of latitude and longitude",
    )

    def iter_sections(self) -> Iterator[ReportSection]:
        queries = self.facts["queries"]
        for query in queries:
            tables = blocks.build_neighbor_tables(query)
            yield ReportSection(
                "The prediction" if len(queries) == 1 else f"For {format_assignments(query['values'])}",
                conclusions=[
                    *query["sentences"],
                    *_describe_neighbors(query),
                ],
                definitions=query["provenance"],
                warnings=[f"Warning: {flag}." for flag in query["flags"]],
                plots=list(blocks.build_neighbor_plots(query)),
                tables=[*tables[1:], *tables[:1]],  # The grid comes before the sum.
            )
        yield ReportSection("Method", remarks=list(self._describe_methodology()))
        yield ReportSection(
            "In full", tables=[table for query in queries for table in self._build_detail_tables(query)]
        )

    def _describe_methodology(self) -> Iterator[str]:
        """Yield the sentences of the Method section: neighbor selection, adjustments, similarity and holdout score."""
        queries = self.facts["queries"]
        candidates_text = (
            "those that meet the filter among " * queries[0]["is_filtered"] + f"the model's {self._row_count:,} rows"
        )
        yield f"The neighbours are the most similar of {candidates_text}. Their weights add up to 100%."
        if any(query["adjusts"] for query in queries):
            yield "An adjustment is what the model takes a neighbour's difference from the query to be worth."
            yield (
                "The total, or net, adjustment is their sum. The gross adjustment is the sum of their sizes, whatever "
                "the sign."
            )
        yield "Similarity is 100% for an identical row, and 0% for one no more alike than two rows picked at random."
        if any(neighbor["weight"] < 0 for query in queries for neighbor in query["neighbours"]):
            yield "A negative weight offsets rows that would otherwise be counted twice."
        if errors := self.facts["error"]:
            score_name, score_label = ("mae", "mean absolute error") if "mae" in errors else ("accuracy", "accuracy")
            rows_text = format_count(self.facts["error_rows"], "row")
            yield (
                f"On {rows_text} that it had not seen, "
                f"the model's {score_label} was {format_score(score_name, errors[score_name])}."
            )

    def _build_detail_tables(self, query: State) -> Iterator[ReportTable]:
        """Yield the appendix tables of one `summarize_prediction` result.

        They list the neighbors if the main tables omit some, and the query's values if there are 11 to 100.
        """
        if query["neighbour_count"] > query["chief_count"]:
            yield blocks.build_all_neighbors_table(query, self.facts["target"])
        if 10 < len(query["values"]) <= 100:
            rows = [[name, format_value(value)] for name, value in query["values"].items()]
            yield ReportTable("The query's values", ["column", "value"], rows)


def _describe_neighbors(query: State) -> Iterator[str]:
    """Yield a sentence on the number of neighbors and the weight of the displayed ones, if there are any."""
    if neighbor_count := query["neighbour_count"]:
        adjustment_text = ", each adjusted for how it differs" * query["adjusts"]
        top_weight_text = f" The {query['chief_count']} weightiest carry {query['chief_weight']:.0%} of the weight."
        yield (
            f"It rests on {format_count(neighbor_count, 'similar row')}{adjustment_text}."
            f"{top_weight_text * (neighbor_count > query['chief_count'])}"
        )
