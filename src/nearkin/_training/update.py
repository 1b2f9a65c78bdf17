"""Addition of rows to a fitted model, and removal of rows from it."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._core.model import Model, ValidationStrategy
from nearkin._core.training_data import select_usable_rows
from nearkin._core.validation import FixedCalibration, LeaveOneOutValidation
from nearkin._errors import NearkinError
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._schema.levels import drop_unused_levels, erase_unused_labels
from nearkin._schema.ordered_levels import OrderExtension
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._serialization import BoolArray, FloatArray
from nearkin._store.overlap import get_repeat_rates, is_stored_table
from nearkin._store.records import StoredRows, is_within_bounds
from nearkin._store.row_lookup import MatchQuery
from nearkin._table.frames import to_table
from nearkin._table.table import Table
from nearkin._training.families import get_model_family
from nearkin._training.refit import refit_model, refit_vocabularies
from nearkin._training.staleness import Staleness

MIN_RECALIBRATION_ROWS = 100  # rows added to a condensed model


@dataclass(frozen=True)
class NewRows:
    """Encoded and validated rows to add to a model, with the schema, target and class weights extended for them."""

    rows: StoredRows
    skipped_row_counts: dict[str, int]
    input_row_count: int  # including the skipped rows
    schema: Schema
    target: Target
    class_weights: FloatArray | None
    first_row_id: int
    order_extensions: dict[int, OrderExtension]  # by column index; in `rows`, their new levels are still NaN

    @classmethod
    def from_table(cls, model: Model, X: object, y: object, sample_weight: object = None) -> Self:
        """Encode and validate the rows `X` and targets `y` for `model`, which is not changed.

        Raise `NearkinError` if the group column is missing, or a labeled row is already stored.
        """
        table = to_table(X)
        encoded = model.schema.encode(table, n_jobs=model.store.n_jobs)
        if model.rows.groups is not None and encoded.groups is None:
            raise NearkinError(f"The new rows need the group column {model.schema.group_column!r}.")
        if model.rows.row_labels is not None and encoded.row_labels is None:
            encoded = replace(encoded, row_labels=[""] * len(encoded.features))
        target, targets = model.target.encode(y)
        class_weights = model.class_weights
        if class_weights is not None and target.classes is not None:
            class_weight = model.metadata.parameters.get("class_weight")
            new_class_weights = [
                class_weight.get(label, 1) if isinstance(class_weight, dict) else 1
                for label in target.classes[model.class_count :]
            ]
            class_weights = np.r_[class_weights, new_class_weights]
        rows, skipped_counts = select_usable_rows(
            encoded, targets, sample_weight, class_weights, first_row_id=model.next_row_id
        )
        _check_duplicate_labels(model, rows, table)
        schema, extensions = encoded.schema, {}
        if skipped_counts:
            schema, features = drop_unused_levels(schema, rows.features, fixed_schema=model.schema)
            rows = replace(rows, features=features)
        if encoded.unseen_labels:
            used_rows = set((rows.row_ids - model.next_row_id).tolist())
            first_rows = {
                unseen_label.column: unseen_label.row_index
                for unseen_label in reversed(encoded.unseen_labels)
                if unseen_label.row_index in used_rows
            }
            extensions = {
                index: OrderExtension.from_raw_column(column, table.get_column(column.name), first_rows[column.name])
                for index, column in enumerate(schema.columns)
                if column.name in first_rows
            }
        return cls(
            rows=rows,
            skipped_row_counts=skipped_counts,
            input_row_count=len(targets),
            schema=schema,
            target=target,
            class_weights=class_weights,
            first_row_id=model.next_row_id,
            order_extensions=extensions,
        )


def _check_duplicate_labels(model: Model, rows: StoredRows, table: Table) -> None:
    """Raise `NearkinError` if a new row has a stored row's label, features and target, unless chance explains it."""
    if (
        rows.row_labels is None
        or model.rows.row_labels is None
        or not model.store.find_ids_by_label(rows.row_labels.tolist())
    ):
        return
    matches = model.store.match_rows(MatchQuery(rows.features, rows.targets, rows.row_labels.tolist()))
    is_repeated = matches.has_label & (matches.record_counts > 0)
    stored_labels = list(filter(None, model.rows.row_labels))
    # A label that identifies a customer rather than a row can recur by chance, so test the table as a whole.
    if len(set(stored_labels)) < len(stored_labels) and not is_stored_table(matches, get_repeat_rates(model.store)):
        return
    if is_repeated.any():
        index = int(is_repeated.argmax())
        table_row_index = int(rows.row_ids[index]) - model.next_row_id
        raise NearkinError(
            f"{table.format_location(table_row_index)}: the model already holds {model.schema.id_column} "
            f"{rows.row_labels[index]!r} with the same values, as row {matches.record_match_ids[index]}. "
            f"It holds {is_repeated.sum():,} of the {len(rows):,} new rows. "
            "Nothing was added: leave out the rows that it holds.",
            row=table_row_index,
            column=model.schema.id_column,
        )


def add_rows(model: Model, new_rows: NewRows, *, allow_refit: bool = True) -> tuple[Model, str | None]:
    """Return a new model with `new_rows` appended, and the reason why it was refitted, or None if it was not.

    `model` stays usable; without a refit, the new model shares the unchanged parts of its index. Even if `allow_refit`
    is False, a new class, a new ordered level or a target outside `target_bounds` forces a refit.
    """
    next_row_id, added_rows = model.next_row_id + new_rows.input_row_count, new_rows.rows
    if not len(added_rows):
        return replace(model, next_row_id=next_row_id), None
    staleness = _check_staleness(model, new_rows, allow_refit)
    if staleness.reason:
        class_count = 0 if new_rows.target.classes is None else len(new_rows.target.classes)
        store = model.store.with_rows(
            model.rows.with_appended_rows(added_rows), schema=new_rows.schema, class_count=class_count
        )
        extended_model = replace(
            model, store=store, target=new_rows.target, class_weights=new_rows.class_weights, next_row_id=next_row_id
        )
        refitted_model = _refit_after_update(model, _extend_ordered_columns(extended_model, new_rows))
        metadata = refitted_model.metadata.with_min_rows_before_refit(staleness.min_rows_before_refit)
        return replace(refitted_model, metadata=metadata), staleness.reason
    validation = _choose_validation(model, [model.rows, added_rows])
    store = model.store.with_added_rows(
        new_rows.schema, added_rows, model.predictor.embedding, model.predictor.traits.merges_duplicates
    )
    metadata = model.metadata.with_added_row_count(model.metadata.added_row_count + len(added_rows))
    metadata = metadata.with_drift(staleness.drift)
    return replace(model, store=store, validation=validation, next_row_id=next_row_id, metadata=metadata), None


def remove_rows(model: Model, row_ids: Any) -> Model:
    """Return a new model without the rows `row_ids`, refitted because every fitted parameter depends on each row.

    A condensed model is not refitted: its rows were selected for its predictor, and are too few and too biased to fit
    another.
    """
    is_removed = get_stored_row_mask(model, row_ids)
    min_row_count = model.predictor.k if isinstance(model.predictor, KNNPredictor) else 1
    if (remaining_count := np.count_nonzero(~is_removed)) < min_row_count:
        raise NearkinError(
            f"That would leave {remaining_count} rows, and the model needs at least {min_row_count}. Add rows first."
        )
    if not is_removed.any():
        return model
    kept_rows, removed_rows = model.rows.take(~is_removed), model.rows.take(is_removed)
    metadata, feature_range = model.metadata, model.store.dropped_range
    if feature_range is not None:
        feature_range = np.where((feature_range[:, None] == removed_rows.features).any(axis=1), np.nan, feature_range)
        metadata = metadata.with_feature_range(feature_range)
    store = model.store.with_rows(
        kept_rows, schema=_erase_removed_levels(model.schema, kept_rows, removed_rows), dropped_range=feature_range
    )
    # Drop the notes, which may quote the removed rows.
    updated_model = replace(model, store=store, metadata=replace(metadata, notes=()))
    if not metadata.is_condensed or not get_model_family(model).is_trained_on_targets:
        return _refit_after_update(model, updated_model)
    if model.target.classes is not None and len(lost_classes := np.setdiff1d(removed_rows.targets, kept_rows.targets)):
        raise NearkinError(
            f"That would remove the last row of class {model.target.classes.tolist()[int(lost_classes[0])]!r} from a "
            "condensed model. Remove the rows from the original model, and condense it again."
        )
    added_count = int(np.count_nonzero(~is_removed[len(is_removed) - metadata.added_row_count :]))
    return _keep_predictor(updated_model, FixedCalibration(model.calibration), added_count)


def _extend_ordered_columns(model: Model, new_rows: NewRows) -> Model:
    """Return `model`, whose last rows are `new_rows.rows`, with their new ordered levels inserted and ranks recoded."""
    if not (extensions := new_rows.order_extensions):
        return model
    features, metadata, feature_range = model.rows.features.copy(), model.metadata, model.store.dropped_range
    for index, extension in extensions.items():
        features[:, index] = extension.recode_ranks(features[:, index])
        features[-len(new_rows.rows) :, index] = extension.added_ranks[new_rows.rows.row_ids - new_rows.first_row_id]
        if feature_range is not None:
            feature_range = feature_range.copy()
            feature_range[:, index] = extension.recode_ranks(feature_range[:, index])
            metadata = metadata.with_feature_range(feature_range)
    schema = model.schema.with_columns({index: extension.column for index, extension in extensions.items()})
    store = model.store.with_rows(replace(model.rows, features=features), schema=schema, dropped_range=feature_range)
    return replace(model, store=store, metadata=metadata)


def _check_staleness(model: Model, new_rows: NewRows, allow_refit: bool) -> Staleness:
    """Decide whether to refit: always for a new ordered level, new class or out-of-bounds target, else by family."""
    if new_rows.order_extensions:
        return Staleness("an ordered category has a new level", 0.0)
    if new_rows.target.classes is not None and len(new_rows.target.classes) > model.class_count:
        return Staleness("there is a new class", 0.0)
    if not is_within_bounds(model.store.target_bounds, new_rows.rows.targets).all():
        return Staleness("a new target lies far outside the others", 0.0)
    if allow_refit and _is_refittable(model):
        return get_model_family(model).check_staleness(model, new_rows.rows)
    return Staleness(None, model.metadata.drift)


def _is_refittable(model: Model) -> bool:
    """Return False for a condensed classic model, whose rows suit only its current distance and k."""
    return not model.metadata.is_condensed or get_model_family(model).is_trained_on_targets


def _refit_after_update(original_model: Model, updated_model: Model) -> Model:
    """Refit `updated_model`, which is `original_model` with changed rows, after dropping unused classes and levels.

    A condensed classic model keeps its predictor instead.
    """
    updated_model = _normalize_classes(updated_model)
    if _is_refittable(updated_model):
        schema, features = drop_unused_levels(updated_model.schema, updated_model.rows.features)
        store = updated_model.store.with_rows(replace(updated_model.rows, features=features), schema=schema)
        return refit_model(refit_vocabularies(replace(updated_model, store=store)))
    validation = _choose_validation(original_model, [updated_model.rows])
    if isinstance(validation, FixedCalibration) and updated_model.class_count != original_model.class_count:
        validation = FixedCalibration(replace(validation.fixed_calibration, class_scores=()))
    return _keep_predictor(updated_model, validation, added_count=0)


def _keep_predictor(updated_model: Model, validation: ValidationStrategy, added_count: int) -> Model:
    """Return the condensed `updated_model` with `validation` and without unused labels, and do not refit it.

    `added_count` is the number of its last rows that count as added since the fit.
    """
    schema = erase_unused_labels(updated_model.schema, updated_model.rows.features.T)
    store = updated_model.store.with_rows(updated_model.rows.copy_with_capacity(), schema=schema)
    return replace(
        updated_model,
        store=store,
        validation=validation,
        metadata=updated_model.metadata.with_added_row_count(added_count),
    )


def _choose_validation(model: Model, row_blocks: list[StoredRows]) -> ValidationStrategy:
    """Return the validation strategy for `model` once its rows are the concatenation of `row_blocks`.

    A classic model is recalibrated lazily by leave-one-out, and a learned model keeps its calibration. Condensing keeps
    the hardest rows, so a condensed classic model is validated only on rows added since, once there are
    `MIN_RECALIBRATION_ROWS`.
    """
    first_row_id = 0 if model.metadata.condensation is None else model.metadata.condensation.next_row_id
    has_too_few_rows = (
        first_row_id
        and sum(np.count_nonzero(rows.row_ids >= first_row_id) for rows in row_blocks) < MIN_RECALIBRATION_ROWS
    )
    return (
        FixedCalibration(model.calibration)
        if has_too_few_rows or get_model_family(model).is_trained_on_targets
        else LeaveOneOutValidation(first_row_id)
    )


def get_stored_row_mask(model: Model, row_ids: Any) -> BoolArray:
    """Return a mask of the stored rows with `row_ids`. Raise `NearkinError` for a non-integer or unknown ID."""
    requested_ids = np.ravel(list(row_ids) if isinstance(row_ids, Set | Iterator) else row_ids)
    if len(requested_ids) and requested_ids.dtype.kind not in "iu":
        raise NearkinError(f"Rows are removed by their numbers, which are whole numbers, not {requested_ids[0]!r}.")
    mask = np.isin(model.rows.row_ids, requested_ids)
    if len(unknown_ids := requested_ids[~np.isin(requested_ids, model.rows.row_ids[mask])]):
        raise NearkinError(
            f"The model holds no row {unknown_ids[0]}. Rows are numbered from 0 to {model.next_row_id - 1}; "
            "those without a target, and those removed before, are not held."
        )
    return mask


def _erase_removed_levels(schema: Schema, kept_rows: StoredRows, removed_rows: StoredRows) -> Schema:
    """Return `schema` without the labels of the levels that occur in `removed_rows` but not in `kept_rows`."""
    columns = list(schema.columns)
    for column_index, column in enumerate(columns):
        if column.levels:
            columns[column_index] = column.erase_labels(
                np.setdiff1d(removed_rows.features[:, column_index], kept_rows.features[:, column_index])
            )
    return replace(schema, columns=tuple(columns))


def _normalize_classes(model: Model) -> Model:
    """Return `model` with its classes sorted and those without a row dropped, as in a new fit.

    Targets and class weights are recoded, but the predictor is not, so it may no longer match the classes.
    """
    if (classes := model.target.classes) is None:
        return model
    labels = model.rows.targets.astype(np.int64)
    present_codes = np.flatnonzero(np.bincount(labels))
    old_codes = present_codes[np.argsort(classes[present_codes], kind="stable")]
    new_codes = np.zeros(len(classes))
    new_codes[old_codes] = np.arange(len(old_codes))
    metadata = model.metadata
    if isinstance(class_weight := metadata.parameters.get("class_weight"), dict):
        dropped_labels = np.delete(classes, present_codes).tolist()
        metadata = metadata.with_parameters(
            {"class_weight": {label: class_weight[label] for label in class_weight if label not in dropped_labels}}
        )
    return replace(
        model,
        store=model.store.with_rows(replace(model.rows, targets=new_codes[labels]), class_count=len(old_codes)),
        target=replace(model.target, classes=classes[old_codes]),
        class_weights=None if model.class_weights is None else model.class_weights[old_codes],
        metadata=metadata,
    )
