"""The entry point for fitting, shared by the estimators and the command line."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearkin._core.model import Model
from nearkin._core.settings import KNNSettings, LearnedSettings
from nearkin._core.training_data import ClassWeight, TrainingData
from nearkin._errors import (
    Message,
    NearkinError,
    build_variant_message,
    combine_errors,
    format_option,
    prepare_stored_note,
)
from nearkin._methods.knn.tuning import fit_knn
from nearkin._runtime.background_compile import compile_in_background
from nearkin._runtime.parallel import resolve_thread_count, share_threads
from nearkin._schema.column import Column
from nearkin._schema.describe import describe_sentinels
from nearkin._schema.inference import apply_reading_options, infer_schema, infer_schema_without_axes
from nearkin._schema.schema import EncodedTable, TableOptions
from nearkin._schema.target import infer_target
from nearkin._schema.text_axes import fit_text_axes
from nearkin._table.frames import to_table
from nearkin._table.table import RawColumn, Table

Settings = KNNSettings | LearnedSettings


def fit_model(
    X: object,
    y: object,
    settings: Settings,
    options: TableOptions,
    *,
    task: str | None = None,
    sample_weight: object = None,
    class_weight: ClassWeight = None,
    n_jobs: int | None = None,
    report_notes: Callable[[list[str]], object] = lambda notes: None,
) -> Model:
    """Infer the schema of `X` and the target `y`, and fit the kind of model that `settings` describes.

    A `task` of None is inferred from `y`. `report_notes` receives the notes on the table, including their advice; the
    model's metadata stores them without it.
    """
    resolve_thread_count(n_jobs)
    is_learned = isinstance(settings, LearnedSettings)
    table, errors = apply_reading_options(to_table(X), options), []
    try:
        if is_learned:
            encoded = infer_schema_without_axes(table, options, detect_text=True, n_jobs=n_jobs)
        else:
            encoded = encode_training_table(table, settings, options, n_jobs)
    except NearkinError as error:
        if error.row is None:
            raise
        errors.append(error)  # Defer, to report invalid target cells together with invalid feature cells.
    try:
        target, targets = infer_target(y, task, feature_table=table)
    except NearkinError as error:
        errors.append(error)
    if errors:
        raise combine_errors(errors)
    training = TrainingData.from_encoded(encoded, target, targets, sample_weight, class_weight, n_jobs)
    if is_learned:
        from nearkin._methods.learned.selection.text_columns import select_text_columns

        training = select_text_columns(training)
    elif training.skipped_row_counts:  # The vocabularies must not contain the terms of skipped rows.
        schema, features = fit_text_axes(training.schema, training.rows.features, use_svd=False)
        if schema is not training.schema:
            training = replace(
                training, schema=schema, rows=replace(training.rows, features=features).copy_with_capacity()
            )
    model = fit_rows(training, settings)
    notes = list(dict.fromkeys(table.notes + describe_sentinel_values(model, table)))
    reading_parameters = {
        "invalid": encoded.schema.invalid,
        "date_format": options.date_format or dict(table.parse_options.date_formats) or None,
    }
    metadata = replace(
        model.metadata,
        parameters=vars(settings) | vars(options) | reading_parameters | {"class_weight": class_weight},
        notes=(*map(prepare_stored_note, notes), *model.metadata.notes),
        weight_column=sample_weight.name if isinstance(sample_weight, RawColumn) else None,
    )
    report_notes(notes)
    return replace(model, metadata=metadata)


def describe_sentinel_values(model: Model, table: Table) -> list[str]:
    """Return a note for each value that may encode a missing one. A plain array without column names gets none."""
    if not (table.has_column_names or table.file_name):
        return []
    columns = list(zip(model.schema.columns, model.rows.features.T, strict=True))
    return describe_sentinels(
        columns + ([] if model.class_count else [(Column(model.target.name), model.rows.targets)])
    )


def fit_rows(training: TrainingData, settings: Settings) -> Model:
    """Fit the method that `settings` selects, one of the packages of `_methods`, on rows already encoded as floats."""
    if isinstance(settings, KNNSettings):
        return fit_knn(training, settings)
    # Imported lazily: they import SciPy, which would slow a classic fit.
    from nearkin._methods.comparables.fitting import fit_comparables
    from nearkin._methods.learned.fitting import fit_learned
    from nearkin._methods.learned.warmup import compile_kernels, compile_largest_kernels

    with compile_in_background(compile_kernels, len(training.rows), training.n_jobs), share_threads(training.n_jobs):
        compile_largest_kernels()
        return (fit_comparables if settings.uses_comparables else fit_learned)(training, settings)


def encode_training_table(
    X: object, settings: Settings, options: TableOptions, n_jobs: int | None = None
) -> EncodedTable:
    """Infer the schema of `X` and encode it. With the haversine metric, two numeric columns become a location."""
    encoded = infer_schema(X, options, n_jobs=n_jobs)
    is_haversine = isinstance(settings, KNNSettings) and str(settings.metric) == "haversine"
    if is_haversine and [column.is_plain_number for column in encoded.schema.columns] == [True, True]:
        _require_degrees(encoded)
        return infer_schema(X, replace(options, location=[column.name for column in encoded.schema.columns]))
    return encoded


def _require_degrees(encoded: EncodedTable) -> None:
    """Raise `NearkinError` if every (latitude, longitude) pair is small enough to be in radians.

    scikit-learn's haversine metric takes radians, and reading those as degrees would silently give wrong distances.
    """
    if not (np.abs(encoded.features) > [np.pi / 2 + 1e-6, 2 * np.pi + 1e-6]).any():
        names = tuple(column.name for column in encoded.schema.columns)
        raise NearkinError(
            Message(
                format_option("metric", "haversine"),
                " takes degrees here, but every latitude and longitude is small enough to be in radians, "
                "which scikit-learn takes. If they are degrees, say so with ",
                build_variant_message(python_text=f"location={names}", cli_text="--location"),
                ". If they are radians, convert them with numpy.degrees.",
            )
        )
