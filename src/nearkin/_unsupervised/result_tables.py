"""Polars result tables for similar rows, outliers and the sources of imputed values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from nearkin._schema.column import Column
from nearkin._schema.schema import EncodedTable, Schema
from nearkin._serialization import FloatArray, IntArray
from nearkin._text.formatting import format_value
from nearkin._unsupervised.agreement import AGREEMENT_LABELS, join_masked_names
from nearkin._unsupervised.column_spans import get_source_span, get_span_name
from nearkin._unsupervised.stored_table import StoredTable

if TYPE_CHECKING:
    from nearkin._unsupervised.imputation import ImputedColumn
    from nearkin._unsupervised.outliers import OutlierScores

CLOSE_THRESHOLD = 0.25  # standard deviations
_CLOSE_TEXT_THRESHOLD = 1.0  # Approximate distance between texts that share half their words.
_MIN_CELL_SCORE, _MAX_REPORTED_CELLS = 2.0, 3  # A cell is reported if its tail probability is at most 10 ** -2.


def classify_agreement(
    table: StoredTable, query_features: FloatArray, neighbor_features: FloatArray
) -> dict[str, IntArray]:
    """Return, for each span with nonzero weight, how each pair of rows agrees, as an index into AGREEMENT_LABELS.

    Both feature arrays have shape (n_pairs, n_columns). The result is keyed by span name.
    """
    distance, spreads = table.metric.distance, table.metric.distance.spreads
    differences, agreement_by_name = distance.compute_differences(query_features, neighbor_features), {}
    for span in table.schema.spans:
        column, factors = table.schema.columns[span.start], distance.factors[span]
        if factors.any():
            distances = np.linalg.norm(differences[:, span] / factors.max(), axis=1)
            spread = spreads[span.start] if column.is_latitude else np.linalg.norm(spreads[span][factors > 0])
            close_threshold = (
                _CLOSE_TEXT_THRESHOLD if column.is_text else 0 if column.is_unordered else CLOSE_THRESHOLD * spread
            )
            is_missing = (np.isnan(query_features[:, span]) | np.isnan(neighbor_features[:, span])).any(axis=1)
            is_same = (distances == 0) & (
                (query_features[:, span.start] == neighbor_features[:, span.start]) | (not column.is_text)
            )
            agreement_by_name[get_span_name(table.schema, span)] = np.select(
                [is_missing, is_same, distances <= close_threshold], [3, 0, 1], 2
            )
    return agreement_by_name


def build_match_table(
    table: StoredTable, query_features: FloatArray, distances: FloatArray, row_ids: IntArray
) -> pl.DataFrame:
    """Return one row per (query, neighbor), with the names of the columns under each agreement label.

    `distances` and `row_ids` have shape (n_queries, n_neighbors); entries with row id -1 are skipped.
    """
    query_indices, ranks = np.nonzero(row_ids >= 0)
    matched_rows = row_ids[query_indices, ranks]
    columns: dict[str, object] = {
        "query": query_indices,
        "rank": ranks + 1,
        "row": matched_rows,
        "distance": distances[query_indices, ranks],
    }
    agreement_by_name = classify_agreement(
        table, query_features[query_indices], table.store.rows.features[matched_rows]
    )
    for code, label in enumerate(AGREEMENT_LABELS):
        columns[label] = join_masked_names(
            {name: agreement_codes == code for name, agreement_codes in agreement_by_name.items()}
        )
    return pl.DataFrame(columns)


def build_outlier_table(encoded: EncodedTable, scores: "OutlierScores", max_rows: int | None) -> pl.DataFrame:
    """Return the `max_rows` highest-scoring rows (all if None), highest first, with their outlying cells described."""
    order, schema = np.argsort(-scores.row_scores, kind="stable")[:max_rows], encoded.schema
    unseen_labels = {
        (unseen_label.row_index, unseen_label.column): unseen_label.label for unseen_label in encoded.unseen_labels
    }

    def describe_cell(row_index: int, column_index: int) -> str:
        span = get_source_span(schema, schema.get_span(column_index))
        observed = ", ".join(
            format_value(schema.columns[index].decode(encoded.features[row_index, [index]])[0]) for index in span
        )
        observed = unseen_labels.get((row_index, schema.columns[column_index].name), observed)
        expected = ", ".join(
            _format_estimate(
                schema.columns[index], scores.predictions[row_index, index], encoded.features[row_index, index]
            )
            for index in span
        )
        return f"{get_span_name(schema, span)} is {observed}, expected {expected}"

    descriptions: list[str | None] = [None] * len(order)
    for rank in np.flatnonzero(scores.cell_scores[order].max(axis=1) >= _MIN_CELL_SCORE).tolist():
        cell_scores = scores.cell_scores[order[rank]]
        min_score = max(_MIN_CELL_SCORE, cell_scores.max() / 2)  # One wrong cell also raises the other cells' scores.
        outlying_columns = [
            index
            for index in np.argsort(-cell_scores, kind="stable")[:_MAX_REPORTED_CELLS].tolist()
            if cell_scores[index] >= min_score
        ]
        descriptions[rank] = "; ".join(describe_cell(order[rank], index) for index in outlying_columns)
    return pl.DataFrame(
        {"row": order, "score": scores.row_scores[order], "odd_cells": pl.Series(descriptions, dtype=pl.String)}
    )


def _format_estimate(column: Column, estimate: float, observed: float) -> str:
    """Format `estimate` with at least 3 significant digits, and enough for 2 digits of its difference from `observed`.

    A non-numeric column's estimate is decoded instead, after rounding for categories and dates.
    """
    if not column.is_numeric:
        return format_value(
            column.decode(np.array([round(estimate) if column.is_categorical or column.is_date else estimate]))[0]
        )
    unit = min(abs(estimate - observed) / 10, abs(estimate) / 100)
    return format_value(round(float(estimate), -int(np.floor(np.log10(unit)))) if unit else float(estimate))


def build_source_table(
    schema: Schema, imputed_columns: Sequence["ImputedColumn"], imputed_cells: dict[str, dict[int, object]]
) -> pl.DataFrame:
    """Return one row per imputed cell and top donor, sorted by row.

    Only the cells in `imputed_cells`, which maps column name and row index to the imputed value, are listed.
    """
    dtypes = {"row": pl.Int64, "column": pl.String, "value": pl.String, "source_row": pl.Int64}
    dtypes |= {"source_value": pl.String, "weight": pl.Float64, "equal_rows": pl.Int64}
    parts = [pl.DataFrame(schema=dtypes)]
    for imputed_column in imputed_columns:
        for offset, column in enumerate(schema.columns[imputed_column.span]):
            values_by_row, sources = imputed_cells.get(column.name, {}), imputed_column.sources
            value_indices, ranks = np.nonzero(
                (sources.weights > 0) & np.isin(imputed_column.row_indices, list(values_by_row))[:, None]
            )
            row_indices = imputed_column.row_indices[value_indices].tolist()
            column_values = [
                row_indices,
                [column.name] * len(row_indices),
                [format_value(values_by_row[row_index]) for row_index in row_indices],
                sources.row_ids[value_indices, ranks],
                list(map(format_value, column.decode(sources.values[value_indices, ranks, offset]))),
                sources.weights[value_indices, ranks],
                sources.counts[value_indices, ranks],
            ]
            parts.append(pl.DataFrame(dict(zip(dtypes, column_values, strict=True)), schema=dtypes))
    return pl.concat(parts).sort("row", maintain_order=True)
