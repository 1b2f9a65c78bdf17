"""Refitting of a model on its stored rows, with its original settings."""

from dataclasses import fields, replace

import numpy as np

from nearkin._core.model import Model
from nearkin._core.training_data import TrainingData, compute_class_weights, sum_weights_by_class
from nearkin._runtime.progress import report_progress
from nearkin._schema.text_axes import fit_text_axes
from nearkin._training.families import get_model_family
from nearkin._training.fit import Settings, fit_rows


def get_fit_settings(model: Model) -> Settings:
    """Return the settings in the model's metadata, without any `n_neighbors` candidate above the row count."""
    settings_class = get_model_family(model).settings_class
    parameters = {
        name: value
        for name, value in model.metadata.parameters.items()
        if name in {field.name for field in fields(settings_class)}
    }
    if np.ndim(parameters.get("n_neighbors", 0)):  # Rows may have been removed since the grid was given.
        parameters["n_neighbors"] = [k for k in parameters["n_neighbors"] if k <= len(model.rows)]
    return settings_class(**parameters)


def refit_model(model: Model) -> Model:
    """Return a new model fitted on the stored rows of `model` with its original settings. Row IDs are preserved.

    "balanced" class weights are recomputed. The fitted state of `model` is not used, so its predictor and validation
    may be inconsistent with its rows.
    """
    rows, class_weights = model.rows, model.class_weights
    if class_weights is not None and model.metadata.parameters["class_weight"] == "balanced":
        labels = rows.targets.astype(np.int64)
        rows = replace(rows, weights=rows.weights / class_weights[labels])
        class_weights = compute_class_weights(
            "balanced", list(range(model.class_count)), sum_weights_by_class(rows, model.class_count)
        )
        rows = replace(rows, weights=rows.weights * class_weights[labels])
    training = TrainingData(
        schema=model.schema,
        target=model.target,
        rows=rows.copy_with_capacity(),
        input_row_count=model.next_row_id,
        skipped_row_counts={},
        class_weights=class_weights,
        n_jobs=model.store.n_jobs,
    )
    with report_progress("Fitting again"):
        refitted_model = fit_rows(training, get_fit_settings(model))
    metadata = replace(
        refitted_model.metadata,
        parameters=model.metadata.parameters,
        skipped_row_counts=model.metadata.skipped_row_counts,
        weight_column=model.metadata.weight_column,
    )
    if model.metadata.condensation is not None:
        metadata = metadata.with_condensation(model.metadata.condensation)
    if model.store.dropped_range is None:
        return replace(refitted_model, metadata=metadata)
    return replace(
        refitted_model,
        metadata=metadata,
        store=refitted_model.store.with_rows(refitted_model.rows, dropped_range=model.store.dropped_range),
    )


def refit_vocabularies(model: Model) -> Model:
    """Return `model` with its text columns' vocabularies and axes fitted on its current rows alone.

    The predictor is not updated, so the result must be passed to `refit_model`.
    """
    old_schema = model.schema
    schema, features = fit_text_axes(
        old_schema, model.rows.features, use_svd=get_model_family(model).is_trained_on_targets
    )
    if schema is old_schema:
        return model
    metadata, feature_range = model.metadata, None
    if (old_range := model.store.dropped_range) is not None:
        feature_range = np.full((2, len(schema.columns)), np.nan)
        feature_range[:, schema.source_indices] = np.where(
            [column.is_text for column in old_schema.source_columns], np.nan, old_range[:, old_schema.source_indices]
        )
        metadata = metadata.with_feature_range(feature_range)
    store = model.store.with_rows(replace(model.rows, features=features), schema=schema, dropped_range=feature_range)
    return replace(model, store=store, metadata=metadata)


def ensure_cross_fit(model: Model) -> Model:
    """Return `model` with out-of-fold predictors, if it needs them and all its rows are in this process.

    Only a learned model from a format 1 file lacks them. Adding them costs a full refit.
    """
    if (
        model.cross_fit is None
        and get_model_family(model).is_trained_on_targets
        and model.store.row_count == len(model.rows)
    ):
        return replace(model, cross_fit=refit_model(model).cross_fit)
    return model
