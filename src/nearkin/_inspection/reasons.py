"""Reasons: the columns that move each prediction most from the average prediction, as tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from nearkin._core.model import Model
from nearkin._errors import NearkinError, suggest_name
from nearkin._inspection.shapley import ExplainedQueries, estimate_shapley_values, get_average_prediction
from nearkin._schema.feature_groups import get_feature_group_name
from nearkin._schema.schema import EncodedTable
from nearkin._schema.target import Target
from nearkin._serialization import FloatArray, IntArray, State
from nearkin._store.constraints import Queries
from nearkin._text.formatting import format_value

FILTER_REASON_NAME = "(filter)"


@dataclass(frozen=True)
class Reasons:
    """The contributions of the feature groups to each prediction, which sum to the prediction minus the average."""

    encoded: EncodedTable
    names: list[str]  # of each of `schema.spans`, and then `FILTER_REASON_NAME` if the model is filtered
    contributions: FloatArray  # (n_queries, n_names); NaN for a query without a prediction
    averages: FloatArray  # (n_queries,): the average prediction, or the average probability of the explained class
    classes: pl.Series | None  # (n_queries,): the class whose probability is explained; None for a regressor

    def to_frame(self, reason_count: int | None = None) -> pl.DataFrame:
        """Return a row for each of the `reason_count` largest contributions of each query that has a prediction."""
        name_indices = self._rank_names(reason_count)
        query_indices, ranks = np.nonzero(~np.isnan(np.take_along_axis(self.contributions, name_indices, axis=1)))
        columns = {"query": pl.Series(query_indices), "rank": pl.Series(ranks + 1)}
        columns |= self._describe_reasons(query_indices, name_indices[query_indices, ranks])
        if self.classes is not None:
            columns["class"] = self.classes.gather(query_indices)
        return pl.DataFrame(columns | {"average": self.averages[query_indices]})

    def to_columns(self, reason_count: int) -> dict[str, pl.Series]:
        """Return output columns, with a row for each query. Its cells are null if it has no prediction."""
        columns = {} if self.classes is None else {"explained_class": self.classes}
        columns["average"] = pl.Series(self.averages)
        for rank, name_indices in enumerate(self._rank_names(reason_count).T, 1):
            name, value, contribution = self._describe_reasons(np.arange(len(name_indices)), name_indices).values()
            prefix = f"reason_{rank}"
            columns |= {prefix: name, f"{prefix}_value": value, f"{prefix}_contribution": contribution}
        has_prediction = pl.Series(~np.isnan(self.contributions[:, 0]))
        return pl.DataFrame(columns).select(pl.when(has_prediction).then(pl.all()).name.keep()).to_dict()

    def to_lists(self, reason_count: int | None = None) -> list[list[State]]:
        """Return, for each query, its rows of `to_frame` as dicts, without the keys "query" and "rank"."""
        lists: list[list[State]] = [[] for _ in self.averages]
        for reason in self.to_frame(reason_count).drop("rank").iter_rows(named=True):
            lists[reason.pop("query")].append(reason)
        return lists

    def _rank_names(self, reason_count: int | None) -> IntArray:
        """Return the indices of each query's `reason_count` largest absolute contributions, the largest first."""
        return np.argsort(-np.abs(self.contributions), axis=1, kind="stable")[:, :reason_count]

    def _describe_reasons(self, query_indices: IntArray, name_indices: IntArray) -> dict[str, pl.Series]:
        """Return the "column", "value" and "contribution" of each pair of a query index and a name index."""
        schema, values = self.encoded.schema, np.full(len(query_indices), None)
        for name_index, span in enumerate(schema.spans):
            indices = np.flatnonzero(name_indices == name_index)
            decoded_columns = [
                schema.columns[index].decode(self.encoded.features[query_indices[indices], index])
                for index in span
                if not schema.columns[index].is_derived
            ]
            values[indices] = [_format_group_value(parts) for parts in zip(*decoded_columns, strict=True)]
        return {
            "column": pl.Series(self.names).gather(name_indices),
            "value": pl.Series(values.tolist(), dtype=pl.String),
            "contribution": pl.Series(self.contributions[query_indices, name_indices]),
        }


def compute_reasons(
    model: Model,
    encoded: EncodedTable,
    own_row_ids: IntArray | None = None,
    *,
    values: FloatArray | None = None,
    class_index: int | None = None,
) -> Reasons:
    """Attribute each prediction of `encoded` to the feature groups. `own_row_ids` is as for `predict_out_of_sample`.

    `values` (n_queries, n_outputs) are the predictions, if the caller has them. A classifier's reasons explain the
    probability of the class at `class_index`: by default the rarer of two classes, or the most probable of more. What
    the model's filter changes is a contribution of its own, and the others are those of the unfiltered model.
    """
    features, row_labels = encoded.features, encoded.row_labels
    own_row_ids = np.full(len(features), -1) if own_row_ids is None else own_row_ids
    if values is None:
        values = model.predict_out_of_sample(features, own_row_ids, row_labels=row_labels).values
    if class_index is None and model.class_count == 2:
        class_index = model.unfiltered_model.get_cached(find_rarest_class)
    output_indices = values.argmax(axis=1) if class_index is None else np.full(len(features), class_index)
    queries = model.fill_missing_times(Queries.from_new_rows(features, row_labels))
    explained, predictions = (
        ExplainedQueries(queries, own_row_ids, output_indices),
        values[np.arange(len(values)), output_indices],
    )
    unfiltered_predictions = explained.predict_outputs(model.unfiltered_model) if model.conditions else predictions
    contributions = estimate_shapley_values(model.unfiltered_model, explained, unfiltered_predictions)
    names = [get_feature_group_name(model.schema, span.start) for span in model.schema.spans]
    if model.conditions:
        names.append(FILTER_REASON_NAME)
        contributions = np.column_stack([contributions, predictions - unfiltered_predictions])
    contributions[np.isnan(predictions)] = np.nan
    classes = None if model.target.classes is None else pl.Series(model.target.classes.tolist()).gather(output_indices)
    averages = get_average_prediction(model)[output_indices]
    return Reasons(EncodedTable(encoded.schema, queries.features), names, contributions, averages, classes)


def get_class_index(target: Target, label: object) -> int | None:
    """Return the index of the class `label`, or None if `label` is None. Raises `NearkinError` for an unknown class."""
    if label is None:
        return None
    if target.classes is None:
        raise NearkinError(f"A class is given, {label!r}, but {target.name!r} is predicted as a number.")
    if label not in (labels := target.classes.tolist()):
        raise NearkinError(f"{label!r} is not a class of {target.name!r}. {suggest_name(label, labels)}")
    return labels.index(label)


def find_rarest_class(model: Model) -> int:
    """Return the index of the stored class with the least total sample weight; the last one if several tie."""
    labels = model.rows.targets.astype(np.int64)
    weights = model.rows.weights / (1 if model.class_weights is None else model.class_weights[labels])
    totals = np.bincount(labels, weights, model.class_count).round(6)
    return model.class_count - 1 - int(np.argmin(np.where(totals > 0, totals, np.inf)[::-1]))


def _format_group_value(parts: tuple[Any, ...]) -> str | None:
    """Format the decoded value of a column, or the two of a location; None if any is missing."""
    return None if None in parts else ", ".join(map(format_value, parts))
