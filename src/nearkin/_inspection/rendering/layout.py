"""Layout of one query's explanation as sentences and a grid, shared by the terminal, reports and the web page."""

from dataclasses import dataclass

import numpy as np

from nearkin._inspection.query_explanation import NEIGHBORS_PER_GRID, QueryExplanation
from nearkin._inspection.rendering import sentences
from nearkin._inspection.rendering.grid import GridLine, build_grid, format_target
from nearkin._inspection.rendering.number_format import PROBABILITY_FORMAT, NumberFormat, format_weight
from nearkin._inspection.subject import format_row_labels
from nearkin._serialization import FloatArray

SUBJECT_HEADER = "this row"

TextTable = list[list[str]]  # a header and then the rows, each of which starts with its label


@dataclass(frozen=True)
class ExplanationLayout:
    """The formatted parts of one query's explanation, independent of the output format."""

    headline: str
    recorded_target: str | None  # the subject's
    change_sentences: list[str]
    flags: list[str]
    neighbor_labels: list[str]  # of the displayed neighbors
    grid: list[GridLine]  # empty without a neighbor
    sum_table: TextTable  # the neighbors' contributions to the prediction; empty without a neighbor
    other_rows_text: str | None  # on the neighbors that are not displayed
    notes: list[str]  # on the grid's lines
    earlier_sales_text: str | None
    filter_text: str | None
    number_format: NumberFormat

    @property
    def footnotes(self) -> list[str]:
        """The sentences for a grid that is displayed without `sum_table`."""
        return [*filter(None, [self.other_rows_text]), *self.notes]

    def split_grid(self, neighbors_per_table: int = NEIGHBORS_PER_GRID) -> list[TextTable]:
        """Return the grid as tables of at most `neighbors_per_table` neighbors, each with all the grid's lines."""
        starts = range(0, len(self.neighbor_labels), neighbors_per_table)
        return [
            [
                ["", SUBJECT_HEADER, *self.neighbor_labels[part]],
                *([line.indented_label, line.subject, *line.cells[part]] for line in self.grid),
            ]
            for part in (slice(start, start + neighbors_per_table) for start in starts)
        ]


def build_explanation_layout(explanation: QueryExplanation) -> ExplanationLayout:
    """Format `explanation` as a headline, a grid and notes."""
    count = explanation.displayed_neighbor_count
    net_adjustments, _ = explanation.compute_net_and_gross()
    targets, target = explanation.rows.targets, explanation.subject.target
    if explanation.target.classes is None:
        adjusted_targets = targets + net_adjustments
        number_format = NumberFormat.from_values(adjusted_targets if count else np.array([target or 0.0]))
    else:
        adjusted_targets = (targets == explanation.output_index) + net_adjustments
        number_format = PROBABILITY_FORMAT
    grid = build_grid(explanation, number_format, count) if count else []
    other_rows_text = None
    if other_count := len(explanation.rows) - count:
        phrase = "1 more row carries" if other_count == 1 else f"{other_count:,} more rows carry"
        other_rows_text = f"{phrase} the other {explanation.weights[count:].sum():z.1%} of the weight."
    return ExplanationLayout(
        headline=sentences.format_headline(explanation, number_format),
        recorded_target=None if target is None else format_target(target, number_format),
        change_sentences=list(sentences.iter_change_sentences(explanation, number_format)),
        flags=explanation.flags,
        neighbor_labels=format_row_labels(explanation.rows.take(np.arange(count))),
        grid=grid,
        sum_table=_build_sum_table(explanation, number_format, net_adjustments, adjusted_targets) if count else [],
        other_rows_text=other_rows_text,
        notes=list(sentences.iter_footnotes(explanation, grid)),
        earlier_sales_text=sentences.describe_subject_rows(explanation, number_format),
        filter_text=" ".join(sentences.iter_filter_sentences(explanation)) or None,
        number_format=number_format,
    )


def _build_sum_table(
    explanation: QueryExplanation,
    number_format: NumberFormat,
    net_adjustments: FloatArray,
    adjusted_targets: FloatArray,
) -> TextTable:
    """Return the table of each displayed neighbor's distance, weight and contribution, summing to the prediction.

    The other neighbors share one row. The adjustment columns are omitted if every net adjustment is 0.
    """
    count, weights, format_value = explanation.displayed_neighbor_count, explanation.weights, number_format.format_value
    rows, contributions = explanation.rows.take(np.arange(count)), weights * adjusted_targets
    distance_format = NumberFormat.from_values(explanation.distances[:count])
    table = [["neighbour", "distance", "weight", explanation.target.name, "adjustment", "adjusted", "adds"]]
    targets = rows.decode_targets(explanation.target.classes)
    table += [
        [
            label,
            distance_format.format_value(explanation.distances[index]),
            format_weight(weights[index]),
            format_target(targets[index], number_format),
            number_format.format_difference(net_adjustments[index]),
            format_value(adjusted_targets[index]),
            format_value(contributions[index]),
        ]
        for index, label in enumerate(format_row_labels(rows))
    ]
    if other_count := len(explanation.rows) - count:
        other_weight, other_contribution = f"{weights[count:].sum():z.1%}", format_value(contributions[count:].sum())
        table.append([f"{other_count:,} more", "", other_weight, "", "", "", other_contribution])
    prediction = format_value(explanation.values[explanation.output_index])
    table.append([explanation.output_label, "", "100.0%", "", "", "", prediction])
    return table if np.abs(net_adjustments).max() > 1e-9 else [row[:4] + row[6:] for row in table]
