"""The lines of an adjustment grid, which the terminal, the HTML report, the workbook and the web page all display."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.rendering.number_format import NumberFormat, format_weight
from nearkin._schema.feature_groups import FeatureGroup
from nearkin._serialization import FloatArray
from nearkin._text.formatting import format_count, format_value

LineKind = Literal[
    "target",  # the recorded targets or classes
    "vote",  # for a classifier: each neighbor's unadjusted vote for the predicted class
    "feature",
    "detail",  # an imputed value, or a part of a date, of the feature above
    "adjustment",  # for the feature above
    "shared",  # an adjustment that belongs to no feature
    "total",
    "net",  # the total as a percentage of the target
    "gross",  # as a percentage of the target if there is a "net" line, and otherwise an amount
    "adjusted",
    "weight",
    "prediction",
    "similarity",
    "measure",
]


@dataclass(frozen=True)
class GridLine:
    """One line of a grid: a label, the subject's text, and each displayed neighbor's text."""

    kind: LineKind
    label: str
    subject: str
    cells: list[str]
    numbers: FloatArray | None = None  # the numbers that `cells` shows, if they are not feature values
    group: FeatureGroup | None = None  # for a "feature" line
    is_changed: bool = False  # whether a what-if changed the feature

    @property
    def is_strong(self) -> bool:
        """Whether the line is displayed in bold."""
        return self.kind in ("target", "adjusted", "prediction")

    @property
    def indented_label(self) -> str:
        """The label for plain text, indented if the line belongs to the feature above."""
        return "  " * (self.kind in ("detail", "adjustment")) + self.label


def build_grid(
    explanation: QueryExplanation, number_format: NumberFormat, neighbor_count: int, *, is_complete: bool = False
) -> list[GridLine]:
    """Return the grid of the first `neighbor_count` neighbors of `explanation`, which must be at least 1.

    With `is_complete`, no adjusted feature is merged with others, and lines of zero adjustments are not omitted.
    """
    builder = _GridBuilder(explanation, number_format, neighbor_count, is_complete)
    return [*builder.iter_target_lines(), *builder.iter_feature_lines(), *builder.iter_total_lines()]


def format_group_value(value: object) -> str:
    """Format a decoded value of a feature group; a location is "latitude, longitude"."""
    if isinstance(value, list):
        return format_value(None) if None in value else "{:.4f}, {:.4f}".format(*value)
    return format_value(value)


def format_target(target: object, number_format: NumberFormat) -> str:
    """Format a decoded target: a class as it is, and a number in `number_format`."""
    return format_value(target) if number_format.is_probability else number_format.format_value(float(str(target)))


class _GridBuilder:
    """A builder of the three parts of one grid. The attributes are the parameters of `build_grid`."""

    def __init__(
        self, explanation: QueryExplanation, number_format: NumberFormat, neighbor_count: int, is_complete: bool
    ) -> None:
        self.explanation, self.number_format, self.is_complete = explanation, number_format, is_complete
        self.neighbor_count, self.classes = neighbor_count, explanation.target.classes
        targets = explanation.rows.targets[:neighbor_count]
        self.unadjusted = targets if self.classes is None else 1.0 * (targets == explanation.output_index)
        self.net, self.gross = (amounts[:neighbor_count] for amounts in explanation.compute_net_and_gross())
        self.is_adjusted = is_complete or bool(self.gross.max() > 1e-9 * np.abs(self.unadjusted).max())

    def iter_target_lines(self) -> Iterator[GridLine]:
        """Yield the line of recorded targets and, if a classifier's votes are adjusted, the line of votes."""
        explanation, target = self.explanation, self.explanation.subject.target
        targets = explanation.rows.decode_targets(self.classes)[: self.neighbor_count]
        yield GridLine(
            "target",
            explanation.target.name,
            subject="" if target is None else format_target(target, self.number_format),
            cells=[format_target(value, self.number_format) for value in targets],
            numbers=self.unadjusted if self.classes is None else None,
        )
        if self.classes is not None and self.is_adjusted:
            yield self._build_value_line("vote", f"vote for {self.classes[explanation.output_index]}", self.unadjusted)

    def iter_feature_lines(self) -> Iterator[GridLine]:
        """Yield the displayed features with their adjustments, one line for all others, and the shared adjustments."""
        explanation, all_groups = self.explanation, self.explanation.build_feature_groups()
        has_hidden_adjustments = explanation.predictor.traits.grid_columns is None
        groups = all_groups if self.is_complete and has_hidden_adjustments else explanation.select_grid_groups()
        for group in groups:
            yield from self._iter_group_lines(group)
        displayed_names = {group.name for group in groups}
        if has_hidden_adjustments and (others := [group for group in all_groups if group.name not in displayed_names]):
            yield GridLine("feature", format_count(len(others), "more column"), "...", ["..."] * self.neighbor_count)
            if amounts := [group.adjustments for group in others if group.adjustments is not None]:
                yield from self._iter_adjustment_line("adjustment", "adjustment", np.sum(amounts, axis=0))
        for name, adjustment in explanation.shared_adjustments.items():
            shared_amounts = np.full(self.neighbor_count, adjustment[explanation.output_index])
            yield from self._iter_adjustment_line("shared", name, shared_amounts)

    def iter_total_lines(self) -> Iterator[GridLine]:
        """Yield the totals of the adjustments, the weights, the prediction and the measures of similarity."""
        explanation, count, number_format = self.explanation, self.neighbor_count, self.number_format
        if self.is_adjusted:
            yield GridLine(
                "total", "total adjustment", "", list(map(number_format.format_difference, self.net)), self.net
            )
            if self.classes is None and (self.unadjusted > 0).all():
                net, gross = self.net / self.unadjusted, self.gross / self.unadjusted
                net_cells = [f"{value:+.1%}" if abs(value) >= 0.0005 else "0.0%" for value in net]
                yield GridLine("net", "net adjustment", "", net_cells, net)
                yield GridLine("gross", "gross adjustment", "", [f"{value:.1%}" for value in gross], gross)
            else:
                cells = [number_format.format_difference(value, sign="") for value in self.gross]
                yield GridLine("gross", "gross adjustment", "", cells, self.gross)
            label = "adjusted" if self.classes is None else "adjusted vote"
            yield self._build_value_line("adjusted", label, self.unadjusted + self.net)
        weights = explanation.weights[:count]
        yield GridLine("weight", "weight", "", list(map(format_weight, weights)), weights)
        prediction = number_format.format_value(explanation.values[explanation.output_index])
        yield GridLine("prediction", explanation.output_label, prediction, [""] * count)
        # Rounded down, so that only a row at distance 0 shows 100%.
        similarities = np.floor(100 * explanation.similarities[:count] + 1e-6) / 100
        yield GridLine("similarity", "similarity", "", [f"{value:.0%}" for value in similarities], similarities)
        yield GridLine("measure", "differs most", "", explanation.find_most_different_groups()[:count])

    def _iter_group_lines(self, group: FeatureGroup) -> Iterator[GridLine]:
        """Yield the lines of one feature group. The time and a changed group show even adjustments of zero."""
        explanation, count = self.explanation, self.neighbor_count
        is_changed = group.name in explanation.changed_group_names
        subject, cells = _format_group_values(group)
        yield GridLine("feature", group.name, subject, cells[:count], group=group, is_changed=is_changed)
        if group.imputed_value is not None:
            yield GridLine("detail", "assumed", format_group_value(group.imputed_value), [""] * count)
        for label, (subject, *cells) in group.details.items():
            yield GridLine("detail", label, subject, cells[:count])
        shows_zeros = is_changed or group.name == explanation.time_group_name
        if group.adjustments is not None:
            yield from self._iter_adjustment_line("adjustment", "adjustment", group.adjustments, shows_zeros)
        elif shows_zeros and explanation.predictor.traits.grid_columns is not None:
            yield GridLine("adjustment", "adjustment", "", ["none"] * count)

    def _iter_adjustment_line(
        self, kind: LineKind, label: str, amounts: FloatArray, shows_zeros: bool = False
    ) -> Iterator[GridLine]:
        """Yield a line of `amounts`. Unless `shows_zeros`, a zero is blank, and a line of blanks is omitted."""
        amounts = amounts[: self.neighbor_count]
        cells = [
            self.number_format.format_difference(amount) * (shows_zeros or not self.number_format.is_zero(amount))
            for amount in amounts.tolist()
        ]
        if any(cells) or (self.is_complete and amounts.any()):
            yield GridLine(kind, label, "", cells, amounts)

    def _build_value_line(self, kind: LineKind, label: str, values: FloatArray) -> GridLine:
        return GridLine(kind, label, "", list(map(self.number_format.format_value, values)), values)


def _format_group_values(feature_group: FeatureGroup) -> tuple[str, list[str]]:
    """Return the formatted value of the query, and those of the neighbors.

    A label equal to the query's is "same", and a neighbor's location is its distance from the query in km.
    """
    if feature_group.distances_km is None:
        is_label = isinstance(feature_group.query_value, str)
        return format_value(feature_group.query_value), [
            "same" if is_label and value == feature_group.query_value else format_value(value)
            for value in feature_group.neighbor_values
        ]
    distances = [
        "unknown" if np.isnan(value) else f"{value:,.{2 if value < 10 else 0}f} km"
        for value in feature_group.distances_km
    ]
    return "missing" if None in feature_group.query_value else "here", distances
