"""The output columns that predictions add to a table."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueries
from nearkin._inspection.flags import find_flags
from nearkin._inspection.reasons import compute_reasons
from nearkin._inspection.top_neighbors import build_neighbor_columns, create_top_neighbors_reducer
from nearkin._schema.schema import EncodedTable
from nearkin._serialization import FloatArray


@dataclass(frozen=True)
class PredictionTable:
    """A data frame of predictions, with counts of the queries that matched stored rows."""

    frame: pl.DataFrame
    left_out_count: int  # stored rows, predicted without themselves
    unconfirmed_count: int  # rows with a stored row's features, but no target or label to confirm the match
    values: FloatArray | None = None  # `Prediction.values`, to sort by; None in a result merged on a cluster


def build_prediction_table(
    model: Model,
    encoded: EncodedTable,
    stored_queries: StoredQueries,
    coverage: float,
    n_neighbors: int = 0,
    *,
    reason_count: int = 0,
    class_index: int | None = None,
) -> PredictionTable:
    """Predict `encoded`, and return the prediction, bounds or class probabilities, reasons, top neighbors and flags.

    The columns are in that order, with `reason_count` reasons and `n_neighbors` neighbors listed. A cell is null where
    there is no neighbor, too few calibration rows for `coverage`, or no flag. `class_index` is for `compute_reasons`.
    """
    reducer = (
        create_top_neighbors_reducer(n_neighbors, has_labels=model.rows.row_labels is not None) if n_neighbors else None
    )
    prediction = model.predict_out_of_sample(
        encoded.features, stored_queries.left_out_row_ids, reducer, row_labels=encoded.row_labels
    )
    value_columns = [pl.Series(values, nan_to_null=True) for values in prediction.values.T]
    if model.target.classes is None:
        insufficient_rows_message = model.calibration.describe_insufficient_rows(coverage)
        bounds = (
            np.full((len(encoded.features), 2), np.nan)
            if insufficient_rows_message
            else model.calibration.compute_intervals(prediction, coverage)
        )
        lower, upper = (pl.Series(bound, nan_to_null=True) for bound in bounds.T)
        columns = {"prediction": value_columns[0], "lower": lower, "upper": upper}
    else:
        classes = pl.Series(model.target.classes.tolist())
        class_indices = pl.Series(prediction.values.argmax(axis=1)).set(value_columns[0].is_null(), None)
        names = [f"probability_{label}" for label in classes.cast(pl.String)]
        columns = {"prediction": classes.gather(class_indices)} | dict(zip(names, value_columns, strict=True))
    flags = [
        "; ".join(sentences) or None
        for sentences in find_flags(model, encoded, prediction, stored_queries.in_sample_row_ids)
    ]
    if reason_count:
        own_row_ids = stored_queries.left_out_row_ids
        reasons = compute_reasons(model, encoded, own_row_ids, values=prediction.values, class_index=class_index)
        columns |= reasons.to_columns(reason_count)
    if prediction.reduced_votes is not None:
        columns |= build_neighbor_columns(prediction.reduced_votes)
    frame = pl.DataFrame(columns | {"flags": pl.Series(flags, dtype=pl.String)})
    return PredictionTable(
        frame,
        int(np.sum(stored_queries.left_out_row_ids >= 0)),
        int(np.sum(stored_queries.unconfirmed_row_ids >= 0)),
        prediction.values,
    )
