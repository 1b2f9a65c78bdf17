"""Labeled rows with a model's out-of-sample predictions: the input of an evaluation."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import Prediction
from nearkin._core.target_outliers import compute_target_bounds
from nearkin._core.training_data import select_usable_rows
from nearkin._errors import Message, NearkinError, build_variant_message, format_option
from nearkin._evaluation.breakdown import Breakdown
from nearkin._evaluation.plot_points import concatenate_rows
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.filtering.filter import find_feature_index
from nearkin._store.overlap import find_stored_rows
from nearkin._store.records import StoredRows, is_within_bounds
from nearkin._store.row_store import RowStore
from nearkin._table.frames import to_table
from nearkin._table.table import Table
from nearkin._training.refit import ensure_cross_fit

# A larger fraction of extreme targets among new rows indicates distribution shift, so those rows are scored.
MAX_TARGET_OUTLIER_FRACTION = 0.05
_PASS_TABLE_HINT = build_variant_message(python_text="Pass X and y.", cli_text="Give a table to evaluate it on.")


@dataclass(frozen=True)
class PredictedRows:
    """Rows with known targets, and a model's predictions for them."""

    model: Model
    target: Target  # the model's target, extended with any classes unknown to the model
    rows: StoredRows  # with sample weights but no class weights; duplicate records share a group
    prediction: Prediction
    stored_row_ids: IntArray  # (n_rows,): each row's ID in the model, or -1 for a new row
    in_sample: bool  # whether a stored row could be its own neighbor
    breakdown: Breakdown | None
    skipped_counts: dict[str, int]  # the number of rows excluded, by reason
    is_training_data: bool = False  # whether the rows are the model's own rather than a table's
    is_weight_column_missing: bool = False  # whether the table lacks the sample weight column used at fit
    empty_columns: tuple[str, ...] = ()  # features that were set to missing in every row

    @classmethod
    def from_stored_rows(cls, model: Model, by: object = None, in_sample: bool = False, empty: Any = None) -> Self:
        """Predict the model's own rows in row ID order, out of sample unless `in_sample`.

        `by` is the grouping of `Breakdown`, and `empty` names features to set to missing. Rows without an eligible
        neighbor are dropped. Raise `NearkinError` for a sharded or condensed model.
        """
        if model.store.row_count > len(model.rows):
            raise NearkinError(Message("A sharded model has too many rows to predict at once. ", _PASS_TABLE_HINT))
        if model.metadata.is_condensed:
            problem = (
                "A condensed model keeps only the rows that are hard to predict, so they say nothing of its error. "
            )
            raise NearkinError(Message(problem, _PASS_TABLE_HINT))
        rows = _remove_class_weights(
            model, model.store.with_duplicates_grouped().rows.take(model.store.row_id_lookup.order)
        )
        breakdown = None if by is None else Breakdown.from_stored_rows(by, model, rows)
        features, empty_columns = _mask_columns(model.schema, rows.features, empty)
        prediction = _predict_rows(model, features, rows.row_labels, rows.row_ids, in_sample)
        predicted_rows = cls(
            model,
            model.target,
            rows,
            prediction,
            stored_row_ids=rows.row_ids,
            in_sample=in_sample,
            breakdown=breakdown,
            skipped_counts={},
        )
        return replace(predicted_rows, is_training_data=True, empty_columns=empty_columns)._drop_unpredicted_rows()

    @classmethod
    def from_table(
        cls,
        model: Model,
        X: Any,
        y: Any = None,
        by: object = None,
        sample_weight: Any = None,
        in_sample: bool = False,
        empty: Any = None,
    ) -> Self:
        """Encode and predict `X`. Rows that the model stores are predicted out of sample unless `in_sample`.

        `y` and `sample_weight` default to the columns of `X` with the names used at fit. `by` and `empty` are as in
        `from_stored_rows`. Rows that cannot be scored are dropped and counted in `skipped_counts`.
        """
        table, weight_column = to_table(X), model.metadata.weight_column
        encoded = model.schema.encode(table, n_jobs=model.store.n_jobs)
        target, targets = model.target.encode(_get_target_column(model, table) if y is None else y)
        if sample_weight is None and weight_column and table.find_column_index(weight_column) is not None:
            sample_weight = table.get_column(weight_column)
        rows, skipped_counts = select_usable_rows(encoded, targets, sample_weight, class_weights=None)
        _require_rows(len(rows), skipped_counts)
        breakdown = None if by is None else Breakdown.from_table(by, table, encoded, target, targets).take(rows.row_ids)
        stored_row_ids = find_stored_rows(model.store, rows)
        rows = RowStore(encoded.schema, rows, model.class_count).with_duplicates_grouped().rows
        features, empty_columns = _mask_columns(model.schema, rows.features, empty)
        prediction = _predict_rows(model, features, rows.row_labels, stored_row_ids, in_sample)
        predicted_rows = cls(model, target, rows, prediction, stored_row_ids, in_sample, breakdown, skipped_counts)
        return replace(
            predicted_rows,
            is_weight_column_missing=bool(weight_column) and sample_weight is None,
            empty_columns=empty_columns,
        )._drop_unpredicted_rows()

    def take(self, selection: np.ndarray) -> Self:
        """Return the rows in `selection`, a boolean mask or an index array, with their predictions."""
        return replace(
            self,
            rows=self.rows.take(selection),
            prediction=self.prediction.take(selection),
            stored_row_ids=self.stored_row_ids[selection],
            breakdown=self.breakdown and self.breakdown.take(selection),
        )

    def select_inlier_rows(self) -> StoredRows:
        """Return the model's training rows without class weights and, unless `keep_extremes`, without outliers."""
        model, rows = self.model, _remove_class_weights(self.model, self.model.rows)
        if model.metadata.parameters.get("keep_extremes"):
            return rows
        return rows.take(~np.isin(rows.row_ids, model.target_outliers.row_ids))

    def find_target_outliers(self) -> BoolArray:
        """Return a mask of the rows whose targets are probably data entry errors.

        These are the model's own target outliers, plus new rows outside the target bounds unless there are more than
        one and more than `MAX_TARGET_OUTLIER_FRACTION` of the new rows. The mask is all False for classification, with
        `keep_extremes`, or if it would select every row.
        """
        model, targets = self.model, self.rows.targets
        if model.class_count or model.metadata.parameters.get("keep_extremes"):
            return np.zeros(len(targets), np.bool_)
        is_outlier = np.isin(self.stored_row_ids, model.target_outliers.row_ids)
        if (is_new := self.stored_row_ids < 0).any():
            inlier_rows = self.select_inlier_rows()
            is_extreme = is_new & ~is_within_bounds(
                compute_target_bounds(concatenate_rows([inlier_rows, self.rows.take(is_new)])), targets
            )
            if is_extreme.sum() <= max(1, MAX_TARGET_OUTLIER_FRACTION * is_new.sum()):
                is_outlier |= is_extreme
        return is_outlier & ~is_outlier.all()

    def _drop_unpredicted_rows(self) -> Self:
        """Return the rows with a non-NaN prediction, counting the others in `skipped_counts`; raise if none remain."""
        has_prediction = ~np.isnan(self.prediction.values[:, 0])
        if has_prediction.all():
            return self
        reason = "with no other row to predict from" if self.model.schema.time_index is None else "with no earlier row"
        reason = "with no row that meets the filter" if self.model.conditions else reason
        skipped_counts = self.skipped_counts | {reason: int(np.count_nonzero(~has_prediction))}
        _require_rows(int(has_prediction.sum()), skipped_counts)
        return replace(self.take(has_prediction), skipped_counts=skipped_counts)


def _remove_class_weights(model: Model, rows: StoredRows) -> StoredRows:
    """Return `rows` with the model's class weights divided out: they affect the fit, but must not weight scores."""
    if model.class_weights is None:
        return rows
    return replace(rows, weights=rows.weights / model.class_weights[rows.targets.astype(np.int64)])


def _mask_columns(schema: Schema, features: FloatArray, names: Any) -> tuple[FloatArray, tuple[str, ...]]:
    """Return a copy of `features` with the features in `names` set to NaN, and those features' names.

    `names` is one column or a sequence of columns, excluding the time column. If it is None, `features` is not copied.
    """
    if names is None:
        return features, ()
    column_indices = [
        find_feature_index(schema, name, format_option("empty")) for name in ([names] if np.isscalar(names) else names)
    ]
    if schema.time_index in column_indices:
        raise NearkinError(
            Message(format_option("empty"), " names the time column, but no row is predicted without a time.")
        )
    features = features.copy()
    for column_index in column_indices:
        features[:, schema.get_span(column_index)] = np.nan
    return features, tuple(schema.columns[column_index].name for column_index in column_indices)


def _predict_rows(
    model: Model, features: FloatArray, row_labels: np.ndarray | None, stored_row_ids: IntArray, in_sample: bool
) -> Prediction:
    """Predict `features`, out of sample for rows with `stored_row_ids >= 0` unless `in_sample`.

    With a time column, stored rows are predicted from a forecast origin, as for the error that `fit` reports.
    """
    if in_sample or (stored_row_ids < 0).all():
        return model.predict(features, row_labels)
    return ensure_cross_fit(model).predict_out_of_sample(
        features, stored_row_ids, row_labels=row_labels, use_forecast_origins=True
    )


def _get_target_column(model: Model, table: Table) -> Any:
    """Return the column of `table` named like the model's target; raise if it is absent or is a model input."""
    name = model.target.name
    if table.find_column_index(name) is None or name in model.schema.input_names:
        advice = build_variant_message(
            python_text="Pass them as y.", cli_text="To predict it instead, run: nearkin predict MODEL TABLE"
        )
        problem = f"Evaluating takes the true values, but {table.file_name or 'X'} has no column {name!r}. "
        raise NearkinError(Message(problem, advice))
    return table.get_column(name)


def _require_rows(row_count: int, skipped_counts: dict[str, int]) -> None:
    """Raise `NearkinError`, listing the reasons in `skipped_counts`, if `row_count` is 0."""
    if not row_count:
        reasons = " and ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items()) or "none"
        raise NearkinError(f"No rows are left to evaluate on: there are {reasons}.")
