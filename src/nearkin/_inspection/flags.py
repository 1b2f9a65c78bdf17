"""Flags: plain-language warnings that a prediction may be unreliable.

Each `_flag_*` function yields (query index, message) pairs for one kind of flag.
"""

from collections import defaultdict
from collections.abc import Iterator
from textwrap import shorten

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import (
    FILTERED_NEIGHBOR_COUNT,
    GROSS_ADJUSTMENT,
    MIN_DISTANCE,
    UNMET_CONDITION_INDEX,
    Prediction,
    VoteReducer,
)
from nearkin._core.predictor import Vote
from nearkin._schema.column import Column
from nearkin._schema.feature_groups import find_imputed_spans, get_feature_group_name
from nearkin._schema.schema import EncodedTable
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.imputation.donors import RARE_MISSING_RATE, find_missing_spans
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import sample_evenly
from nearkin._text.formatting import format_count, format_value

MAX_LISTED_COLUMNS = 5
MAX_VALUE_LENGTH = 40
MIN_FILTERED_NEIGHBORS = 10  # for a model that has no k
# Every forecast is later than the training rows, so a time is flagged only beyond this multiple of their time span.
TIME_RANGE_MARGIN = 1.0
TIME_SAMPLE_SIZE = 2000
MAX_GROSS_FRACTION = 0.35  # of the comparables' targets, on weighted average

FlagIterator = Iterator[tuple[int, str]]


def find_flags(
    model: Model, encoded: EncodedTable, prediction: Prediction, in_sample_row_ids: IntArray | None = None
) -> list[list[str]]:
    """Return the list of flag messages for each query in `encoded`, given their `prediction`.

    `in_sample_row_ids` (n_queries,) has the ID of the query's own stored row where that row could vote, or else -1.
    """
    flags: list[list[str]] = [[] for _ in encoded.features]
    for query_flags in (
        _flag_no_neighbors(model, encoded, prediction),
        _flag_few_filtered_neighbors(model, prediction),
        _flag_out_of_range(model, encoded),
        _flag_unseen_categories(model, encoded),
        _flag_unlearned_categories(model, encoded),
        _flag_distant_queries(model, encoded, prediction),
        _flag_large_adjustments(model, prediction),
        _flag_imputed_time(encoded, prediction),
        _flag_imputed_values(model, encoded, prediction),
        _flag_mostly_missing(encoded),
        _flag_outlier_neighbors(model, encoded),
        _flag_in_sample_queries(model, in_sample_row_ids),
    ):
        for query_index, text in query_flags:
            flags[query_index].append(text)
    return flags


def _format_values(column: Column, feature_values: FloatArray) -> list[str]:
    """Decode `feature_values` of `column`, and format each for display."""
    return [format_value(value) for value in column.decode(feature_values)]


def _flag_no_neighbors(model: Model, encoded: EncodedTable, prediction: Prediction) -> FlagIterator:
    """Flag the queries that have no prediction, because the filter or the time constraint excludes every row."""
    schema = encoded.schema
    features = encoded.features
    query_indices = np.flatnonzero(np.isnan(prediction.values[:, 0]))
    if model.conditions:
        for query_index in query_indices.tolist():
            yield query_index, describe_unmet_condition(model, encoded, prediction, query_index)
    elif (time_index := schema.time_index) is not None:
        column = schema.columns[time_index]
        for query_index, text in zip(
            query_indices.tolist(), _format_values(column, features[query_indices, time_index]), strict=True
        ):
            yield query_index, f"no earlier rows to predict from ({column.name} is {text})"


def describe_unmet_condition(model: Model, encoded: EncodedTable, prediction: Prediction, query_index: int) -> str:
    """Return a message naming the filter condition that left the query at `query_index` without a neighbor."""
    schema, condition_index = encoded.schema, int(prediction.diagnostics[query_index, UNMET_CONDITION_INDEX])
    condition_text = model.conditions[condition_index].describe_condition(schema, encoded.features[query_index])
    row_noun = "row" if schema.time_index is None else "earlier row"
    suffix = ", of those that meet the rest of the filter" if condition_index else ""
    return f"nothing to predict from: no {row_noun} {condition_text}{suffix}"


def _flag_few_filtered_neighbors(model: Model, prediction: Prediction) -> FlagIterator:
    """Flag the queries for which the filter leaves some neighbors, but fewer than the predictor uses."""
    if model.conditions:
        neighbor_counts, k = prediction.diagnostics[:, FILTERED_NEIGHBOR_COUNT].astype(np.int64), model.n_neighbors
        suffix = f", not the {k} wanted" if k else ""
        for query_index in np.flatnonzero(
            (neighbor_counts > 0)
            & (neighbor_counts < (k or min(MIN_FILTERED_NEIGHBORS, model.predictor.neighbor_counts[0])))
        ).tolist():
            verb = "meets" if neighbor_counts[query_index] == 1 else "meet"
            yield query_index, f"only {format_count(neighbor_counts[query_index], 'row')} {verb} the filter{suffix}"


def _flag_out_of_range(model: Model, encoded: EncodedTable) -> FlagIterator:
    """Flag values outside the training range, naming at most `MAX_LISTED_COLUMNS` columns per query.

    A column that increases with time may exceed its maximum by `TIME_RANGE_MARGIN` times its range. A regressor that is
    bounded by its targets gets a further flag that says so.
    """
    statistics, columns, features = model.store.statistics, encoded.schema.columns, encoded.features
    has_range = [column.has_range for column in columns]
    lows, highs = np.where(has_range, statistics.minima, -np.inf), np.where(has_range, statistics.maxima, np.inf)
    if (time_index := encoded.schema.time_index) is not None:
        for column_index in np.flatnonzero((features > highs).any(axis=0)).tolist():
            if _is_increasing_with_time(model.rows.features[:, column_index], model.rows.features[:, time_index]):
                highs[column_index] += TIME_RANGE_MARGIN * (highs[column_index] - lows[column_index])
    is_outside = (features < lows) | (features > highs)
    for column_index, column in enumerate(columns):
        if column.is_longitude:
            longitudes = statistics.unwrap_longitudes(column_index, features[:, column_index])
            is_outside[:, column_index] = (longitudes < lows[column_index]) | (longitudes > highs[column_index])
    counts = np.zeros(len(features), np.int64)
    for column_index in np.flatnonzero(is_outside.any(axis=0)).tolist():
        column = columns[column_index]
        counts += is_outside[:, column_index]
        query_indices = np.flatnonzero(is_outside[:, column_index] & (counts <= MAX_LISTED_COLUMNS))
        low, high = _format_values(column, np.array([statistics.minima[column_index], statistics.maxima[column_index]]))
        for query_index, text in zip(
            query_indices.tolist(), _format_values(column, features[query_indices, column_index]), strict=True
        ):
            yield query_index, f"{column.name} = {text} is outside the training range ({low} to {high})"
    for query_index in np.flatnonzero(counts > MAX_LISTED_COLUMNS).tolist():
        yield query_index, f"{counts[query_index] - MAX_LISTED_COLUMNS} more columns are outside the training range"
    if model.predictor.traits.is_bounded_by_targets and not model.class_count and counts.any():
        target_range = (
            f"{format_value(float(model.rows.targets.min()))} to {format_value(float(model.rows.targets.max()))}"
        )
        for query_index in np.flatnonzero(counts).tolist():
            yield query_index, f"an average of neighbours cannot leave the range of the targets ({target_range})"


def _is_increasing_with_time(values: FloatArray, times: FloatArray) -> bool:
    """Return whether a sample of `values` rises and never falls over `times`, as the time itself or its year does."""
    sample = sample_evenly(np.arange(len(times)), TIME_SAMPLE_SIZE)
    steps = np.diff(values[sample][np.lexsort((-values[sample], times[sample]))])
    return bool((steps > 0).any() and not (steps < 0).any())


def _flag_unseen_categories(model: Model, encoded: EncodedTable) -> FlagIterator:
    """Flag category levels that did not occur in training."""
    for column_index, is_seen in model.store.statistics.seen_level_masks.items():
        column, codes = encoded.schema.columns[column_index], encoded.features[:, column_index]
        if column.is_text:
            continue
        # A condensed model was fitted on every level of its schema, even if it kept no row with that level.
        if model.store.dropped_range is not None:
            is_seen = np.append(np.ones(len(model.schema.columns[column_index].levels) or 2, np.bool_), False)
        present_indices = np.flatnonzero(~np.isnan(codes))
        query_indices: IntArray = present_indices[
            ~is_seen[np.minimum(codes[present_indices], len(is_seen) - 1).astype(np.int64)]
        ]
        for query_index, value in zip(query_indices.tolist(), column.decode(codes[query_indices]), strict=True):
            yield query_index, f"{column.name} = {value!r} is a category not seen in training"
    for unseen_label in encoded.unseen_labels:
        yield (
            unseen_label.row_index,
            f"{unseen_label.column} = {unseen_label.label!r} is a category not seen in training",
        )


def _flag_unlearned_categories(model: Model, encoded: EncodedTable) -> FlagIterator:
    """Flag category levels that came with added rows, and that the predictor has no fitted parameters for."""
    for column_index, levels in model.unlearned_levels.items():
        column, codes = encoded.schema.columns[column_index], encoded.features[:, column_index]
        query_indices = np.flatnonzero(np.isin(codes, levels))
        for query_index, value in zip(query_indices.tolist(), column.decode(codes[query_indices]), strict=True):
            yield (
                query_index,
                f"{column.name} = {value!r} came with added rows, and its effect has not been learned yet",
            )


def _flag_outlier_neighbors(model: Model, encoded: EncodedTable) -> FlagIterator:
    """Flag predictions that give weight to a row whose target looks mistyped.

    This applies only where such rows can vote, as in a classic model. It repeats the search.
    """
    outliers = model.target_outliers
    if model.store.inlier_mask is not None or not len(outliers):
        return

    def find_voting_outliers(batch: NeighborBatch, vote: Vote) -> IntArray:
        """Return, for each query, the index in `outliers` of a neighbor with nonzero weight, or -1."""
        row_indices = batch.unique_rows.row_id_lookup.find_row_indices(outliers.row_ids)
        # The extra last element serves the neighbor index -1, which means no neighbor.
        outlier_by_unique_row = np.full(len(batch.unique_rows) + 1, -1)
        outlier_by_unique_row[batch.unique_rows.inverse_indices[row_indices[row_indices >= 0]]] = np.flatnonzero(
            row_indices >= 0
        )
        return np.where(vote.weights != 0, outlier_by_unique_row[vote.neighbors.indices], -1).max(axis=1)

    outlier_indices = model.predict_queries(
        Queries(encoded.features), VoteReducer(find_voting_outliers, np.dtype(np.int64))
    ).reduced_votes
    assert outlier_indices is not None
    for query_index in np.flatnonzero(outlier_indices >= 0).tolist():
        row_id = outliers.row_ids[outlier_indices[query_index]]
        target = format_value(float(outliers.targets[outlier_indices[query_index]]))
        yield query_index, f"rests on row {row_id}, whose {model.target.name} of {target} looks mistyped"


def _flag_in_sample_queries(model: Model, in_sample_row_ids: IntArray | None) -> FlagIterator:
    """Flag the queries that are stored rows and could vote in their own prediction."""
    if in_sample_row_ids is not None:
        for query_index in np.flatnonzero(in_sample_row_ids >= 0).tolist():
            row_id = in_sample_row_ids[query_index]
            yield (
                query_index,
                f"the model holds this row (row {row_id}), so its own {model.target.name} shaped the answer",
            )


def _flag_distant_queries(model: Model, encoded: EncodedTable, prediction: Prediction) -> FlagIterator:
    """Flag queries whose nearest neighbor is beyond the calibrated threshold, naming the column that differs most."""
    query_indices = np.flatnonzero(
        prediction.diagnostics[:, MIN_DISTANCE] > model.unfiltered_model.calibration.distance_threshold
    )
    nearest_rows = (
        model.store.get_rows_by_id(prediction.nearest_row_ids[query_indices]).features if len(query_indices) else ()
    )
    row_noun = "row that meets the filter" if model.conditions else "training row"
    for query_index, nearest_features in zip(query_indices.tolist(), nearest_rows, strict=True):
        features = prediction.features[query_index]
        column_index = int(np.argmax(model.predictor.compute_distance_contributions(features, nearest_features[None])))
        source_indices = [
            index for index in encoded.schema.get_span(column_index) if index in encoded.schema.source_indices
        ]
        names = ", ".join(encoded.schema.columns[index].name for index in source_indices)
        pairs = [
            _format_values(encoded.schema.columns[index], np.array([features[index], nearest_features[index]]))
            for index in source_indices
        ]
        query_text, neighbor_text = (", ".join(texts) for texts in zip(*pairs, strict=True))
        yield (
            query_index,
            f"unusually far from every {row_noun}, most of all in {names} = {query_text} "
            f"(the nearest has {neighbor_text})",
        )


def _flag_large_adjustments(model: Model, prediction: Prediction) -> FlagIterator:
    """Flag predictions whose comparables have a mean gross adjustment above `MAX_GROSS_FRACTION` of their targets.

    A fraction says little of a target near zero. So there is no flag if the target can be negative, or if the amount is
    within the model's mean absolute error.
    """
    fractions, calibration = prediction.diagnostics[:, GROSS_ADJUSTMENT], model.unfiltered_model.calibration
    is_large = fractions > MAX_GROSS_FRACTION
    is_large &= fractions * prediction.values[:, 0] > calibration.errors.get("mae", 0)
    for query_index in np.flatnonzero(is_large & (calibration.lower_bound == 0)).tolist():
        yield (
            query_index,
            f"rests on large adjustments: the comparables' features are adjusted by {fractions[query_index]:.0%} of "
            f"their {model.target.name} (gross, on average)",
        )


def _flag_imputed_time(encoded: EncodedTable, prediction: Prediction) -> FlagIterator:
    """Flag the queries whose missing time was replaced by the latest stored time."""
    if (time_index := encoded.schema.time_index) is None:
        return
    column, times = encoded.schema.columns[time_index], prediction.features[:, time_index]
    query_indices = np.flatnonzero(np.isnan(encoded.features[:, time_index]) & ~np.isnan(times))
    for query_index, text in zip(query_indices.tolist(), _format_values(column, times[query_indices]), strict=True):
        yield query_index, f"{column.name} is missing, so the prediction is as of the latest row ({text})"


def _flag_imputed_values(model: Model, encoded: EncodedTable, prediction: Prediction) -> FlagIterator:
    """Flag imputed values, except in always-imputed columns that stored rows often lack.

    An unseen category level and a missing time are imputed too, but have their own flags.
    """
    if not (is_imputed := find_imputed_spans(model.schema, encoded.features, prediction.features)).any():
        return
    starts = [span.start for span in model.schema.spans]
    is_often_missing = model.store.statistics.missing_counts[starts] >= RARE_MISSING_RATE * model.store.row_count
    is_often_missing &= np.isin(starts, model.imputation.always) & ~np.isin(starts, model.imputation.optional)
    is_missing = find_missing_spans(encoded.features, model.schema.spans)
    is_imputed &= np.where(is_missing, ~is_often_missing, [model.schema.columns[start].is_text for start in starts])
    is_imputed &= [start != model.schema.time_index for start in starts]
    query_indices, descriptions = np.flatnonzero(is_imputed.any(axis=1)), defaultdict(list)
    for span, is_span_imputed in zip(model.schema.spans, is_imputed[query_indices].T, strict=True):
        imputed_indices = query_indices[is_span_imputed]
        column_indices = span if model.schema.columns[span.start].is_latitude else span[:1]
        texts = [
            _format_values(model.schema.columns[index], prediction.features[imputed_indices, index])
            for index in column_indices
        ]
        for query_index, *values in zip(imputed_indices.tolist(), *texts, strict=True):
            value = shorten(", ".join(values), MAX_VALUE_LENGTH, placeholder="…")
            descriptions[query_index].append(f"{get_feature_group_name(model.schema, span.start)} (typically {value})")
    for query_index, entries in descriptions.items():
        listing = ", ".join(entries[:MAX_LISTED_COLUMNS]) + (", ..." if entries[MAX_LISTED_COLUMNS:] else "")
        yield query_index, f"unknown, so assumed to be as in similar rows: {listing}"


def _flag_mostly_missing(encoded: EncodedTable) -> FlagIterator:
    """Flag the queries that lack a value in more than half of the source columns."""
    is_missing = np.isnan(encoded.features)[:, encoded.schema.source_indices]
    for query_index in np.flatnonzero(2 * is_missing.sum(axis=1) > is_missing.shape[1]).tolist():
        names = [
            encoded.schema.source_columns[column_index].name for column_index in np.flatnonzero(is_missing[query_index])
        ]
        listing = ", ".join(names[:MAX_LISTED_COLUMNS]) + (", ..." if len(names) > MAX_LISTED_COLUMNS else "")
        yield query_index, f"mostly missing: {len(names)} of {is_missing.shape[1]} columns have no value ({listing})"
