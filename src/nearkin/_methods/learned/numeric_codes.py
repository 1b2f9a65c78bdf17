"""Detection of numeric columns that also act as categorical codes, such as a shop number."""

import numpy as np

from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.gam.link_functions import encode_targets
from nearkin._methods.learned.selection.calendar_parts import sum_by_group
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.records import StoredRows
from nearkin._store.row_lookup import RowIdLookup

CODE_Z_THRESHOLD = 3.5  # standard errors
MIN_REPEAT_FRACTION = 0.2  # fraction of rows whose value must repeat an earlier row's
MAX_CODE_COLUMNS = 3


def find_code_columns(context: FitContext, validation_rows: StoredRows, y_pred: FloatArray) -> list[int]:
    """Return the sorted indices of up to `MAX_CODE_COLUMNS` numeric columns that need an effect per distinct value.

    A column qualifies if the errors of `y_pred`, the out-of-fold predictions for `validation_rows`, correlate with the
    GAM residuals of the other rows that have the same value.
    """
    schema, class_count, basis = context.training.schema, context.training.class_count, context.gams.basis
    rows, gam = context.learning_set.rows.take(context.learning_set.sample_indices), context.gams.final
    y_true = encode_targets(rows.targets, class_count)
    validation_indices = RowIdLookup(rows.row_ids).find_row_indices(validation_rows.row_ids)
    residuals = (y_true - gam.predict_mean(basis.knot_positions)) / gam.target_scale
    errors = (y_true[validation_indices] - y_pred) / gam.target_scale
    z_scores = {
        column: _compute_level_effect_z_score(rows.features[:, column], residuals, validation_indices, errors)
        for column, term in zip(basis.knots.term_encoder.columns.tolist(), basis.terms, strict=True)
        # A discrete term already has an effect per value.
        if schema.columns[column].is_plain_number and column != schema.time_index and not term.is_discrete
    }
    top_columns = sorted(z_scores, key=z_scores.__getitem__)[-MAX_CODE_COLUMNS:]
    return sorted(column for column in top_columns if z_scores[column] > CODE_Z_THRESHOLD)


def _compute_level_effect_z_score(
    feature_values: FloatArray, residuals: FloatArray, validation_indices: IntArray, validation_errors: FloatArray
) -> float:
    """Return a z-score for the covariance of `validation_errors` with the `residuals` of other rows of equal value.

    `feature_values` `(n_rows,)` is one column, and `validation_indices` index it and `residuals`. Returns 0 if under
    `MIN_REPEAT_FRACTION` of the values are repeats.
    """
    _, levels, counts = np.unique(feature_values, return_inverse=True, return_counts=True, equal_nan=False)
    if len(counts) > (1 - MIN_REPEAT_FRACTION) * len(feature_values):
        return 0.0
    other_row_residuals = (
        sum_by_group(levels, residuals)[levels[validation_indices]] - residuals[validation_indices]
    ) / counts[levels[validation_indices], None]
    # Rows with the same value are dependent, so the standard error is clustered by value.
    level_sums = np.bincount(levels[validation_indices], (other_row_residuals * validation_errors).sum(axis=1))
    return float(level_sums.sum() / (np.linalg.norm(level_sums) or 1))
