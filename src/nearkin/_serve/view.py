"""The data that the page displays for one prediction. Its grid uses the same layout as the reports and the command."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Self

import numpy as np

from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.reasons import compute_reasons, find_rarest_class
from nearkin._inspection.rendering.layout import (
    ExplanationLayout,
    build_explanation_layout,
)
from nearkin._inspection.subject import format_row_labels
from nearkin._inspection.what_if import can_keep_comparables
from nearkin._serialization import FloatArray
from nearkin._serve.charts import MapChart, build_map_chart
from nearkin._serve.curve import ICECurve, build_ice_curve
from nearkin._serve.row_references import RowReference, format_exclusions, format_row_references
from nearkin._serve.scenario import Scenario, ScenarioQuery
from nearkin._serve.served_model import ServedModel
from nearkin._store.records import StoredRows
from nearkin._text.formatting import format_count, format_value

MAX_LISTED_CLASSES = 5
MAX_LISTED_REASONS = 5


@dataclass(frozen=True)
class PredictionToken:
    """A predicted value, or one class with its probability.

    The page returns its string form with the next request, so that the server can report the change without keeping
    state.
    """

    output_index: int  # the class index, or 0 for regression
    value: float

    @classmethod
    def from_text(cls, text: str, output_count: int) -> Self | None:
        """Parse "INDEX:VALUE". Return None if `text` is malformed or the index is not in `range(output_count)`."""
        index_text, _, value = text.partition(":")
        try:
            return cls(int(index_text), float(value)) if 0 <= int(index_text) < output_count else None
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"{self.output_index}:{self.value!r}"


@dataclass(frozen=True)
class RowControl:
    """A comparable or a struck-out row, with what its button and its link need."""

    label: str
    element_id: str  # of its button; Strike out and Restore share it, so that the focus follows the row
    exclusion: str  # its item in `Scenario.exclude`
    reference: str = ""  # its value for `Scenario.row`


@dataclass(frozen=True)
class ReasonBar:
    """One contribution to the difference between the prediction and the average one."""

    label: str
    value: str
    text: str
    fraction: float  # the signed contribution, relative to the largest


@dataclass(frozen=True)
class PredictionView:
    """The formatted content that view.html displays for one prediction."""

    query_label: str
    layout: ExplanationLayout
    anchor_action: str | None  # the label of the button that chooses the comparables for the current values
    comparables: list[RowControl]
    excluded: list[RowControl]
    # The remaining fields keep their defaults if there is no eligible neighbour.
    prediction: str | None = None
    interval: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    explained_class: str | None = None  # the class whose probability the changes, reasons and bars refer to
    prediction_token: str = ""  # the string form of a `PredictionToken`
    changes: list[str] = field(default_factory=list)
    average: str = ""
    reasons: list[ReasonBar] | None = field(default_factory=list)  # None if the view was built without them
    map: MapChart | None = None
    curve: ICECurve | None = None


def build_view(
    served_model: ServedModel, scenario: Scenario, previous_prediction: str = "", *, with_reasons: bool = True
) -> PredictionView:
    """Predict and explain `scenario`, and return the content to display.

    `previous_prediction` is the `prediction_token` of the view that this one replaces, or "" if there is none.
    """
    query = ScenarioQuery.from_scenario(served_model, scenario)
    (explanation,) = query.explain().queries
    return _ViewBuilder(served_model, scenario, query, explanation).build_view(previous_prediction, with_reasons)


class _ViewBuilder:
    """A builder of the parts of one `PredictionView`, which share a number format and an explained output."""

    def __init__(
        self, served_model: ServedModel, scenario: Scenario, query: ScenarioQuery, explanation: QueryExplanation
    ) -> None:
        self.served_model, self.scenario, self.query, self.explanation = served_model, scenario, query, explanation
        self.layout, self.classes = build_explanation_layout(explanation), explanation.target.classes
        self.number_format = self.layout.number_format
        is_binary = query.model.class_count == 2
        self.output_index = served_model.model.get_cached(find_rarest_class) if is_binary else explanation.output_index

    def build_view(self, previous_prediction: str, with_reasons: bool) -> PredictionView:
        served_model, query, explanation = self.served_model, self.query, self.explanation
        comparables = explanation.rows.take(np.arange(explanation.displayed_neighbor_count))
        excluded_ids = np.concatenate([np.empty(0, np.int64), *(rows.row_ids for rows in query.excluded_rows.values())])
        excluded_rows = served_model.model.store.get_rows_by_id(excluded_ids)
        view = PredictionView(
            query_label="a new row" if query.stored_row is None else format_row_labels(query.stored_row)[0],
            layout=self.layout,
            anchor_action=self._get_anchor_action(),
            comparables=self._build_comparable_controls(comparables),
            excluded=[_build_excluded_control(text, rows) for text, rows in query.excluded_rows.items()],
        )
        if not len(comparables):
            return view
        average, reasons = self._build_reasons() if with_reasons else ("", None)
        return replace(
            self._add_prediction(view),
            prediction_token=str(PredictionToken(self.output_index, float(explanation.values[self.output_index]))),
            changes=self._format_changes(previous_prediction),
            average=average,
            reasons=reasons,
            map=build_map_chart(served_model, explanation.features, comparables, excluded_rows),
            curve=build_ice_curve(
                served_model,
                query,
                explanation,
                self.scenario.curve_column,
                output_index=self.output_index,
                format_output=self.number_format.format_value,
            ),
        )

    def _add_prediction(self, view: PredictionView) -> PredictionView:
        """Return `view` with the predicted value and its interval, or the predicted class and the top probabilities."""
        explanation, values, format_number = self.explanation, self.explanation.values, self.number_format.format_value
        if (classes := self.classes) is not None:
            top_classes = np.argsort(-values, kind="stable")[:MAX_LISTED_CLASSES]
            return replace(
                view,
                prediction=str(classes[explanation.output_index]),
                probabilities={str(classes[class_index]): float(values[class_index]) for class_index in top_classes},
                explained_class=str(classes[self.output_index]),
            )
        interval = "Too few rows for an interval"
        if explanation.interval is not None:
            lower, upper = map(format_number, explanation.interval)
            interval = f"{explanation.coverage * 100:g}% interval: {lower} to {upper}"
        return replace(view, prediction=format_number(values[0]), interval=interval)

    def _get_anchor_action(self) -> str | None:
        """Return the label of the button that sets the scenario's anchor, or None if that would do nothing."""
        query = self.query
        if query.differs_from_anchor:
            return "Choose comparables again"
        is_unanchored = query.stored_row is None and not self.scenario.anchor and can_keep_comparables(query.model)
        return "Keep these comparables" if is_unanchored and self.layout.grid else None

    def _build_comparable_controls(self, rows: StoredRows) -> list[RowControl]:
        model, element_ids = self.served_model.model, [f"row-{row_id}" for row_id in rows.row_ids]
        references = format_row_references(model, rows)
        return list(map(RowControl, format_row_labels(rows), element_ids, format_exclusions(model, rows), references))

    def _format_changes(self, previous_prediction: str) -> list[str]:
        """Describe the difference from the previous prediction, and from the one without filters or changes."""
        values, phrases = self.explanation.values, {}
        previous = PredictionToken.from_text(previous_prediction, len(values))
        if previous is not None and not np.isclose(previous.value, values[previous.output_index], rtol=1e-9, atol=0):
            phrases[previous] = "with the last change"
        if self.scenario.is_filtered and not np.isnan(unfiltered_values := self._predict_unfiltered()).any():
            description = "the answer with no filter" + " or change" * bool(self.scenario.row and self.scenario.changes)
            phrases[PredictionToken(self.output_index, unfiltered_values[self.output_index])] = f"from {description}"
        return [
            ("" if self.classes is None else f"P({self.classes[token.output_index]}) ")
            + f"{self.number_format.format_change(values[token.output_index], token.value)} {phrase}"
            for token, phrase in phrases.items()
        ]

    def _predict_unfiltered(self) -> FloatArray:
        """Return the prediction with no filter, shape (n_outputs,): of the unchanged stored row, or of the new row."""
        query = self.query
        if query.stored_row is not None:
            return self.served_model.predict_stored_row(query.stored_row)
        return replace(query, model=query.model.unfiltered_model).explain().queries[0].values

    def _build_reasons(self) -> tuple[str, list[ReasonBar]]:
        """Return the average prediction, and the contributions that lead from it to the displayed one.

        The columns' contributions are those of the row with its assumed values, under the unfiltered model. Imputing
        each Shapley coalition instead would take seconds. One more contribution holds the assumed values' effect,
        and what the scenario adds.
        """
        query, explanation, number_format = self.query, self.explanation, self.number_format
        reasons = compute_reasons(
            self.served_model.model_with_folds,
            replace(query.encoded, features=explanation.features[None]),
            query.stored_matches.left_out_row_ids,
            class_index=None if self.classes is None else self.output_index,
        )
        assumed_names = {group.name for group in explanation.build_feature_groups() if group.imputed_value is not None}
        parts = [
            (item["column"], format_value(item["value"]), item["contribution"])
            for item in reasons.to_lists()[0]
            if item["column"] not in assumed_names
        ]
        if len(other_parts := parts[MAX_LISTED_REASONS:]) > 1:
            parts[MAX_LISTED_REASONS:] = [("other columns", "", sum(amount for *_, amount in other_parts))]
        causes = {
            "filters": self.scenario.is_filtered,
            "kept comparables": query.differs_from_anchor,
            "assumed values": bool(assumed_names),
        }
        remainder = explanation.values[self.output_index] - reasons.averages[0] - sum(amount for *_, amount in parts)
        parts.append((", ".join(compress(causes, causes.values())) or "missing values", "", remainder))
        scale = max(abs(amount) for *_, amount in parts)
        return number_format.format_value(reasons.averages[0]), [
            ReasonBar(label, value, number_format.format_difference(amount), amount / scale)
            for label, value, amount in parts
            if not number_format.is_zero(amount)
        ]


def _build_excluded_control(exclusion: str, rows: StoredRows) -> RowControl:
    """Return the control that restores `rows`, which `exclusion` strikes out."""
    if not len(rows):
        return RowControl(f"{RowReference.from_text(exclusion).name} (no longer in the model)", "", exclusion)
    count_text = f" ({format_count(len(rows), 'row')})" * (len(rows) > 1)
    return RowControl(format_row_labels(rows)[0] + count_text, f"row-{rows.row_ids[0]}", exclusion)
