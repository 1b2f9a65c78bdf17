"""Selection of text columns. A column inferred to be text is kept as text only if its words predict the target."""

from dataclasses import replace

import numpy as np

from nearkin._core.training_data import TrainingData
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.fitting import fit_default_gam
from nearkin._methods.learned.gam.link_functions import encode_targets
from nearkin._methods.learned.parallel_fitting import run_concurrently
from nearkin._methods.learned.selection.calendar_parts import sum_by_group
from nearkin._methods.learned.training_sample import MAX_UNSCREENED_COLUMNS
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._runtime.parallel import map_in_pool, share_threads
from nearkin._schema.column import FittedColumn
from nearkin._schema.schema import Schema
from nearkin._schema.text_axes import choose_axis_count, refit_text_column, replace_columns
from nearkin._schema.types import Category, Text
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._table.parsing.labels import is_nearly_unique

TEXT_Z_THRESHOLD = 3.0  # standard errors
MAX_SAMPLE_ROWS = 10_000  # rows on which a column is tested
UNINFORMATIVE_TEXT_REASON = "text whose words do not help to predict"


def select_text_columns(training: TrainingData) -> TrainingData:
    """Return `training` with SVD components for each text column that is declared or tests as informative.

    Any other text column becomes categorical or, if its values are nearly unique, is excluded.
    """
    schema, features = training.schema, training.rows.features
    texts = {column_index: column for column_index, column in enumerate(schema.columns) if isinstance(column, Text)}
    if not texts:
        return training
    axis_count = choose_axis_count(len(features), len(texts))
    inferred_columns = [column_index for column_index, column in texts.items() if not column.is_declared]

    def refit_column(column_index: int) -> tuple[Text, FloatArray]:
        return refit_text_column(texts[column_index], features[:, column_index], axis_count, use_svd=True)

    with limit_blas_threads(), share_threads(training.n_jobs):
        fitted, sample = run_concurrently(
            lambda: dict(zip(texts, map_in_pool(refit_column, list(texts)), strict=True)),
            lambda: _sample_residuals(training, inferred_columns) if inferred_columns else None,
        )
        uninformative_columns = [
            column_index
            for column_index in inferred_columns
            if _compute_text_z_score(fitted[column_index][1][sample[0]], sample[1]) < TEXT_Z_THRESHOLD
        ]
    changes: dict[int, FittedColumn | None] = dict(fitted)
    for column_index in uninformative_columns:
        column, present_count = texts[column_index], int(np.count_nonzero(~np.isnan(features[:, column_index])))
        is_unique = is_nearly_unique(len(fitted[column_index][0].levels), present_count)
        changes[column_index] = (
            None if is_unique else (Category(column.name, column.levels), features[:, [column_index]])
        )
    if len(changes) == len(schema.source_indices) and not any(changes.values()):  # Keep them if no column would remain.
        changes = dict(fitted)
    excluded_columns = {
        texts[column_index].name: UNINFORMATIVE_TEXT_REASON
        for column_index, change in changes.items()
        if change is None
    }
    schema, features = replace_columns(
        replace(schema, excluded_columns=schema.excluded_columns | excluded_columns), features, changes
    )
    return replace(training, schema=schema, rows=replace(training.rows, features=features).copy_with_capacity())


def _sample_residuals(training: TrainingData, excluded_columns: list[int]) -> tuple[IntArray, FloatArray]:
    """Return the indices of a sample of the rows, and their residuals given all but the `excluded_columns`."""
    sample_indices = sample_evenly(training.rows.compute_canonical_order(training.schema), MAX_SAMPLE_ROWS)
    rows = training.rows.take(sample_indices)
    schema, features = replace_columns(training.schema, rows.features, dict.fromkeys(excluded_columns))
    return sample_indices, _compute_gam_residuals(schema, features, rows, training.class_count)


def _compute_gam_residuals(schema: Schema, features: FloatArray, rows: StoredRows, class_count: int) -> FloatArray:
    """Return the residuals `(n_rows, n_outputs)` of a GAM of the targets of `rows` on `features`.

    Regression targets are replaced by their ranks, to resist outliers. If `schema` has no columns, or too many for one
    GAM, the encoded targets themselves are returned.
    """
    ranks = np.searchsorted(np.sort(rows.targets), rows.targets) / len(rows)
    rows = replace(rows, features=features, targets=rows.targets if class_count else ranks)
    if not 0 < len(schema.source_columns) <= MAX_UNSCREENED_COLUMNS:
        return encode_targets(rows.targets, class_count)
    basis = SplineBasis.from_features(schema, features, features)
    gam = fit_default_gam(basis, rows, class_count)
    return encode_targets(rows.targets, class_count) - gam.predict_mean(basis.knot_positions)


def _compute_text_z_score(text_features: FloatArray, residuals: FloatArray) -> float:
    """Return a z-score for whether distinct texts with similar coordinates have similar mean `residuals`.

    `text_features` `(n_rows, 1 + n_axes)` holds each row's text code and then its coordinates.
    """
    present_indices = np.flatnonzero(~np.isnan(text_features[:, 0]))
    _, first_indices, levels, counts = np.unique(
        text_features[present_indices, 0], return_index=True, return_inverse=True, return_counts=True
    )
    if len(counts) < 2:
        return 0.0
    means = sum_by_group(levels, residuals[present_indices]) / counts[:, None]
    points = text_features[present_indices[first_indices], 1:]
    means, points = means - means.mean(axis=0), points - points.mean(axis=0)
    weighted_points = points * np.linalg.norm(means, axis=1, keepdims=True)
    diagonal_terms = (weighted_points**2).sum(axis=1)
    # The sum, over pairs of distinct texts, of their similarity times the product of their residuals.
    statistic = ((points.T @ means) ** 2).sum() - diagonal_terms.sum()
    covariance = means.T @ means / max((means**2).sum(), 1e-300)
    variance = (
        2
        * (((weighted_points.T @ weighted_points) ** 2).sum() - diagonal_terms @ diagonal_terms)
        * (covariance**2).sum()
    )
    return float(statistic / np.sqrt(variance)) if variance > 1e-40 else 0.0
