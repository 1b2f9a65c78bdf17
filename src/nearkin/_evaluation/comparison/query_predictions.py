"""Parsing of the `at` argument of `compare`, and every learner's prediction for those queries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._errors import Message, NearkinError, build_variant_message, format_option
from nearkin._evaluation.columns import ColumnSet
from nearkin._evaluation.comparison.learners import (
    BaselineLearner,
    KNNLearner,
    Learner,
    NeighborLearner,
    PolynomialLearner,
)
from nearkin._evaluation.comparison.model_selection import LearnerResult
from nearkin._evaluation.formatting import format_list
from nearkin._evaluation.neighbors import summarize_prediction
from nearkin._inspection.explain import explain_predictions
from nearkin._inspection.flags import find_flags
from nearkin._methods.knn.voting import TIE_BREAKS, TIE_TOLERANCE
from nearkin._schema.schema import EncodedTable, Schema
from nearkin._serialization import FloatArray, State
from nearkin._table.frames import to_table
from nearkin._table.table import Table
from nearkin._text.formatting import format_value

MAX_COMPARISON_QUERIES = 100
MAX_LISTED_CANDIDATES = 12  # With more candidates, only the best one's prediction is listed.


@dataclass(frozen=True)
class PartialQuery:
    """One query with values for a subset of the columns. Only learners within that subset can predict it."""

    schema: Schema
    features: FloatArray  # (1, n_columns), NaN in the columns not given
    given_column_indices: frozenset[int]

    def has_columns(self, columns: ColumnSet) -> bool:
        """Return whether the query gives every column of `columns`. An explicit missing value counts as given."""
        return self.given_column_indices >= set(columns.column_indices)

    def project_columns(self, columns: ColumnSet) -> EncodedTable:
        """Return the query as a one-row encoded table with only `columns`."""
        return EncodedTable(columns.project_schema(self.schema), columns.project_features(self.features))


def parse_queries(at: Any, schema: Schema, column_sets: Sequence[ColumnSet]) -> list[PartialQuery]:
    """Parse `at` into one query per row, up to `MAX_COMPARISON_QUERIES`.

    `at` is a dict of scalars or equal-length lists, a table, or a list of dicts or tables. Each query must give every
    column of at least one of `column_sets`.
    """
    if isinstance(at, Mapping):
        lengths = {len(value) for value in at.values() if np.ndim(value)} or {1}
        if len(lengths) > 1:
            raise NearkinError(
                f"The lists of values in `at` must all have the same length; got lengths {sorted(lengths)}."
            )
        at = [
            {name: list(value)[row_index] if np.ndim(value) else value for name, value in at.items()}
            for row_index in range(*lengths)
        ]
    is_table_list = isinstance(at, list) and all(isinstance(item, Mapping | Table) for item in at)
    tables = [to_table([item] if isinstance(item, Mapping) else item) for item in (at if is_table_list else [at])]
    if (query_count := sum(table.row_count for table in tables)) > MAX_COMPARISON_QUERIES:
        raise NearkinError(
            Message(
                format_option("at"),
                f" takes at most {MAX_COMPARISON_QUERIES} new rows; got {query_count:,}. ",
                "For more, fit a model and predict.",
            )
        )
    return [query for table in tables for query in _iter_table_queries(table, schema, column_sets)]


def _iter_table_queries(table: Table, schema: Schema, column_sets: Sequence[ColumnSet]) -> Iterator[PartialQuery]:
    """Yield an encoded query for each row of `table`; raise if `table` lacks a column of each of `column_sets`."""
    given_indices = [
        column_index
        for column_index, column in enumerate(schema.columns)
        if not table.has_column_names or table.find_column_index(column.name) is not None
    ]
    missing_by_set = [
        [
            schema.columns[column_index].name
            for column_index in column_set.column_indices
            if column_index not in given_indices
        ]
        for column_set in column_sets
    ]
    if all(missing_by_set):
        missing_names = min(missing_by_set, key=len)
        problem = f"): they lack {format_list([repr(name) for name in missing_names], 8)}. To leave one unknown, give "
        example = build_variant_message(
            python_text=f"{missing_names[0]!r} the value None", cli_text=f"--at '{missing_names[0]}='"
        )
        raise NearkinError(
            Message("No model can predict from the new values (", format_option("at"), problem, example, ".")
        )
    encoded = replace(schema, columns=tuple(schema.columns[column_index] for column_index in given_indices)).encode(
        table
    )
    columns, features = list(schema.columns), np.full((table.row_count, len(schema.columns)), np.nan)
    features[:, given_indices] = encoded.features
    for column_index, column in zip(given_indices, encoded.schema.columns, strict=True):
        columns[column_index] = column
    for row in features:
        yield PartialQuery(replace(schema, columns=tuple(columns)), row[None], frozenset(given_indices))


def summarize_query_predictions(
    partial_query: PartialQuery, results: Sequence[LearnerResult], include_neighbors: bool
) -> State:
    """Return the query's values, the prediction of each learner that has its columns, and the other learners' names.

    Polynomial learners and the usable kNN with the most columns list every candidate, if they have at most
    `MAX_LISTED_CANDIDATES`; the rest list only their best. With `include_neighbors`, that kNN's prediction is
    explained.
    """
    usable_results = [
        result
        for result in results
        if isinstance(result.learner, BaselineLearner) or partial_query.has_columns(result.learner.columns)
    ]
    knn_results = [result for result in usable_results if isinstance(result.learner, KNNLearner)]
    largest_knn = max(knn_results, key=lambda result: len(result.learner.columns.column_indices))
    predictions = []
    for result in usable_results:
        candidate_count, best_index = len(result.learner.candidates), result.tuning.best_index
        lists_all_candidates = candidate_count <= MAX_LISTED_CANDIDATES and (
            result is largest_knn or isinstance(result.learner, PolynomialLearner)
        )
        flags = _find_query_flags(result.learner, best_index, partial_query)
        for candidate_index in range(candidate_count) if lists_all_candidates else [best_index]:
            entry: State = {"model": result.learner.name, "setting": result.learner.candidates[candidate_index]}
            entry |= {"chosen": candidate_index == best_index, "flags": flags}
            predictions.append(entry | _predict_query(result.learner, candidate_index, partial_query))
    columns = partial_query.schema.columns
    values = {
        columns[column_index].name: columns[column_index].decode(partial_query.features[:, column_index])[0]
        for column_index in sorted(partial_query.given_column_indices)
    }
    explanation = None
    if include_neighbors and isinstance(largest_knn.learner, KNNLearner):
        model = largest_knn.learner.get_model(largest_knn.tuning.best_index)
        explanation = summarize_prediction(
            model, explain_predictions(model, partial_query.project_columns(largest_knn.learner.columns)), query_index=0
        )
        explanation |= {
            "model": largest_knn.learner.name,
            "setting": largest_knn.learner.candidates[largest_knn.tuning.best_index],
        }
    unusable_names = [result.learner.name for result in results if not any(result is other for other in usable_results)]
    return {"values": values, "predictions": predictions, "unanswered": unusable_names, "explanation": explanation}


def _predict_query(learner: Learner, candidate_index: int, partial_query: PartialQuery) -> State:
    """Return a dict with one candidate's "prediction", which is None if it is not finite.

    Classification adds its "probability". For a tied kNN vote, "drawn" has the class that each tie-break rule gives.
    """
    features, classes = learner.columns.project_features(partial_query.features), learner.data.target.classes
    (values,) = learner.predict(candidate_index, features)
    if not np.isfinite(values).all():
        return {"prediction": None}
    if classes is None:
        return {"prediction": float(values[0])}
    labels = classes.tolist()
    entry = {"prediction": labels[values.argmax()], "probability": float(values.max())}
    if isinstance(learner, KNNLearner) and np.count_nonzero(values >= values.max() * (1 - TIE_TOLERANCE)) > 1:
        entry["drawn"] = {
            rule: labels[learner.predict_with_tie_break(candidate_index, features, tie_break=rule).argmax()]
            for rule in TIE_BREAKS
        }
    return entry


def _find_query_flags(learner: Learner, candidate_index: int, partial_query: PartialQuery) -> list[str]:
    """Return the warnings about one prediction: a neighbor model's flags, or a polynomial's extrapolation."""
    encoded = partial_query.project_columns(learner.columns)
    if isinstance(learner, NeighborLearner):
        model = learner.get_model(candidate_index)
        return find_flags(model, encoded, model.predict(encoded.features))[0]
    if not isinstance(learner, PolynomialLearner):
        return []
    training_features = learner.data.rows.features
    is_outside = (encoded.features[0] < np.fmin.reduce(training_features)) | (
        encoded.features[0] > np.fmax.reduce(training_features)
    )
    extrapolated_values = [
        f"{column.name} = {format_value(column.decode(encoded.features[:, column_index])[0])}"
        for column_index, column in enumerate(encoded.schema.columns)
        if is_outside[column_index] and column.is_continuous
    ]
    return (
        [f"the formula is carried outside the data, to {format_list(extrapolated_values)}"]
        if extrapolated_values
        else []
    )
