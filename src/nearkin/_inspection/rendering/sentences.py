"""The sentences around a grid: the prediction, a what-if's changes, the filter, and footnotes."""

from collections.abc import Iterator, Sequence

import numpy as np

from nearkin._core.predictions import IMPUTATION_ADJUSTMENT_NAME
from nearkin._inspection.query_explanation import MAX_LISTED_ROWS, QueryExplanation
from nearkin._inspection.rendering.grid import GridLine, format_group_value, format_target
from nearkin._inspection.rendering.number_format import NumberFormat
from nearkin._inspection.subject import format_row_labels
from nearkin._store.conditions import RowIdCondition
from nearkin._text.formatting import format_value

MAX_LISTED_SUBJECT_ROWS = 5
SHARED_ADJUSTMENT_DESCRIPTIONS = {
    "shrinkage": "moves the neighbours' answer towards what the whole table predicts for such a row",
    "smoothing": "moves the answer towards what the whole table predicts, where these few rows cannot settle it",
    "calibration": "corrects the probability by how often such answers were right on held-out rows",
    "limit": "keeps the prediction within the possible range",
    IMPUTATION_ADJUSTMENT_NAME: "allows for the other values that this row's unknown cells could have",
}


def format_headline(explanation: QueryExplanation, number_format: NumberFormat) -> str:
    """Return the sentence with the prediction and its interval, or the three highest class probabilities."""
    name, values, classes = explanation.target.name, explanation.values, explanation.target.classes
    if not len(explanation.rows):
        return f"There is no prediction of {name}."
    if classes is not None:
        top_classes = [class_index for class_index in np.argsort(-values, kind="stable")[:3] if values[class_index] > 0]
        probabilities = ", ".join(f"{classes[class_index]} {values[class_index]:.1%}" for class_index in top_classes)
        return f"Predicted {name}: {classes[explanation.output_index]} ({probabilities})"
    prediction = f"Predicted {name}: {number_format.format_value(values[0])}"
    if explanation.interval is None:
        return f"{prediction} (too few rows for an interval)"
    lower, upper = map(number_format.format_value, explanation.interval)
    return f"{prediction} ({explanation.coverage * 100:g}% interval {lower} to {upper})"


def iter_change_sentences(explanation: QueryExplanation, number_format: NumberFormat) -> Iterator[str]:
    """Yield sentences on a what-if: its changes, their effect, and whether the neighbors were selected again."""
    if (what_if := explanation.what_if) is None:
        return
    index, classes = explanation.output_index, explanation.target.classes
    if what_if.changes:
        changes = (
            f"{change.name} from {format_group_value(change.old_value)} to {format_group_value(change.new_value)}"
            for change in what_if.changes
        )
        yield f"Changed: {'; '.join(changes)}."
    if not len(explanation.rows):
        return
    if what_if.changes and not np.isnan(old_value := what_if.original_values[index]):
        name = "prediction" if classes is None else f"probability of {classes[index]}"
        if number_format.is_zero(explanation.values[index] - old_value):
            yield f"The {name} stays at {number_format.format_value(old_value)}."
        else:
            change = number_format.format_change(explanation.values[index], old_value)
            yield f"The {name} moves by {change} from {number_format.format_value(old_value)}."
    if not what_if.keeps_comparables:
        yield "The neighbours were chosen for the changed row."
        return
    time_index, reselected_value = explanation.schema.time_index, what_if.reselected_values[index]
    if (
        time_index is not None
        and what_if.reference_features[time_index] == explanation.features[time_index]
        and (explanation.time_group_name in explanation.changed_group_names)
    ):
        yield f"The comparables were chosen as of the new {explanation.time_group_name}, before the other changes."
    else:
        yield "The comparables and their weights are kept."
    if not np.isnan(reselected_value):
        yield f"Choosing them again would give {number_format.format_value(reselected_value)}."


def describe_subject_rows(explanation: QueryExplanation, number_format: NumberFormat) -> str | None:
    """Return a sentence on the other stored rows with the subject's label, or None if there are none."""
    if (rows := explanation.subject.other_rows) is None:
        return None
    schema, listed_rows = explanation.schema, rows.take(np.arange(min(len(rows), MAX_LISTED_SUBJECT_ROWS)))
    entries = [format_target(value, number_format) for value in listed_rows.decode_targets(explanation.target.classes)]
    if (time_index := schema.time_index) is None:
        adjective, sources = "other", [f"row {row_id}" for row_id in listed_rows.row_ids]
    else:
        column = schema.columns[time_index]
        times = column.decode(listed_rows.features[:, time_index])
        adjective, sources = "earlier", [f"{column.name} {format_value(time)}" for time in times]
    listing = _format_listing(
        [f"{entry} ({source})" for entry, source in zip(entries, sources, strict=True)], len(rows)
    )
    return f"The subject's own {adjective} {explanation.target.name}, not used as a comparable: {listing}."


def iter_filter_sentences(explanation: QueryExplanation) -> Iterator[str]:
    """Yield sentences that state which rows the filter allowed as neighbors."""
    what_if = explanation.what_if
    schema, features = (
        (what_if.reference_schema, what_if.reference_features)
        if what_if
        else (explanation.schema, explanation.features)
    )
    conditions = [condition for condition in explanation.conditions if not isinstance(condition, RowIdCondition)]
    if rules := [condition.describe_condition(schema, features) for condition in conditions]:
        yield f"Each neighbour {' and '.join(rules)}."
        if rules != [
            condition.describe_condition(explanation.schema, explanation.features) for condition in conditions
        ]:
            yield "The filter was applied before the changes."
    for condition in explanation.conditions:
        if isinstance(condition, RowIdCondition):
            if condition.only:
                yield f"Only {_format_rows(explanation, condition.only)} could be used."
            if condition.exclude:
                yield f"Struck out: {_format_rows(explanation, condition.exclude)}."


def iter_footnotes(explanation: QueryExplanation, grid: list[GridLine]) -> Iterator[str]:
    """Yield a sentence for each line of `grid` that its label does not explain, and on the nearest other class."""
    for line in grid:
        if line.kind == "vote":
            yield "A vote is a share of probability, and its adjustments are in percentage points."
        elif line.kind == "adjusted" and explanation.target.classes is not None:
            if np.abs(np.asarray(line.numbers) - 0.5).max() > 0.5005:
                yield "An adjusted vote can lie outside 0% to 100%; only the weighted mean is a probability."
        elif line.kind == "shared":
            yield f'"{line.label}" {SHARED_ADJUSTMENT_DESCRIPTIONS[line.label]}.'
    if explanation.predictor.traits.selects_neighbors and len(explanation.weights) > 1:
        yield "The weights fall with distance, and are tilted towards the full model's estimate from many more rows."
    if (neighbor := explanation.nearest_unlike_neighbor) is not None:
        (label,), (target,) = format_row_labels(neighbor.row), neighbor.row.decode_targets(explanation.target.classes)
        yield f"The nearest row of another class is {label} ({target}), at distance {neighbor.distance:.4g}."


def _format_rows(explanation: QueryExplanation, row_ids: Sequence[int]) -> str:
    """Format the rows that the filter names: by their labels if they have any, and otherwise as "rows 3, 9"."""
    listed_ids = row_ids[:MAX_LISTED_ROWS]
    if labels := explanation.filter_row_labels:
        return _format_listing([labels.get(row_id, f"row {row_id}") for row_id in listed_ids], len(row_ids))
    return f"row{'s' * (len(row_ids) != 1)} {_format_listing(list(map(str, listed_ids)), len(row_ids))}"


def _format_listing(entries: list[str], total_count: int) -> str:
    """Join `entries`, which are the first of `total_count`, and count the others."""
    separator = "; " if any(", " in entry for entry in entries) else ", "
    return separator.join(entries) + f" and {total_count - len(entries):,} more" * (total_count > len(entries))
