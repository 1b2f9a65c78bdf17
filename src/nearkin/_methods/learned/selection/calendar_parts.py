"""Selection of calendar parts (seasonal terms). A part is used only if its effect recurs from period to period."""

from dataclasses import replace

import numpy as np

from nearkin._core.training_data import TrainingData
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.fitting import fit_default_gam
from nearkin._methods.learned.gam.link_functions import encode_targets
from nearkin._methods.learned.training_sample import LearningSet
from nearkin._schema.calendar import CALENDAR_PARTS, DAYS_PER_YEAR, CalendarPart
from nearkin._schema.schema import Schema
from nearkin._serialization import BoolArray, FloatArray, IntArray

SEASONALITY_Z_THRESHOLD = 4.0  # standard errors; about one part in 300 reaches it by chance
MIN_HALF_WINDOW_ROWS = 15  # rows on each side of a moving average's centre


def select_calendar_parts(
    training: TrainingData, learning_set: LearningSet, column_mask: BoolArray | None
) -> TrainingData:
    """Return `training` with each date column's calendar parts set to those with significant seasonality.

    The test uses the residuals of a GAM on the columns in `column_mask` (None for all).
    """
    date_columns = [column_index for column_index, column in enumerate(training.schema.columns) if column.is_date]
    if not date_columns:
        return training
    schema = training.schema
    rows = learning_set.rows.take(learning_set.sample_indices)
    class_count = training.class_count
    base_schema = _replace_calendar_parts(schema, dict.fromkeys(date_columns, ()))
    basis = SplineBasis.from_features(base_schema, rows.features, rows.features, column_mask)
    gam = fit_default_gam(basis, rows, class_count)
    y_true, parts_by_column = encode_targets(rows.targets, class_count), {}
    for column_index in date_columns:
        # Exclude the date's own effect from the residuals, since its curve could have absorbed a season.
        effects, is_present = gam.effects.copy(), ~np.isnan(rows.features[:, column_index])
        effects[basis.knots.get_table_rows(basis.knots.get_term_index(column_index))] = 0
        residuals = (y_true - gam.predict_from_effect_sums(basis.knot_positions.sum_terms(effects))) / gam.target_scale
        parts_by_column[column_index] = _find_significant_parts(
            rows.features[is_present, column_index], residuals[is_present]
        )
    return replace(training, schema=_replace_calendar_parts(schema, parts_by_column))


def _replace_calendar_parts(schema: Schema, parts_by_column: dict[int, tuple[str, ...]]) -> Schema:
    """Return `schema` with the date columns at the keys of `parts_by_column` given those calendar part names."""
    return schema.with_columns(
        {
            column_index: schema.columns[column_index].with_calendar(names)
            for column_index, names in parts_by_column.items()
        }
    )


def _find_significant_parts(days: FloatArray, residuals: FloatArray) -> tuple[str, ...]:
    """Return the names of the calendar parts whose seasonality in `residuals` exceeds `SEASONALITY_Z_THRESHOLD`.

    `days` holds each row's time in days. Each accepted part's effect is removed before the next part is tested.
    """
    if len(days) < 2 * MIN_HALF_WINDOW_ROWS:
        return ()
    order, names = np.argsort(days, kind="stable"), []
    days, residuals = days[order], residuals[order]
    for part in CALENDAR_PARTS:
        values = part.extract_values(days)
        bins = np.unique(np.floor(values * part.bin_count) if part.bin_count else values, return_inverse=True)[1]
        # Detrend a day of the year over the surrounding month, and any other part over its whole period.
        window_days = DAYS_PER_YEAR / 12 if part.period == DAYS_PER_YEAR and not part.bin_count else part.period
        detrended_residuals = residuals - _compute_moving_average(days, residuals, window_days)
        if bins.any() and _compute_seasonality_z_score(part, days, bins, detrended_residuals) > SEASONALITY_Z_THRESHOLD:
            names.append(part.name)
            residuals = residuals - (sum_by_group(bins, detrended_residuals) / np.bincount(bins)[:, None])[bins]
    return tuple(names)


def _compute_moving_average(days: FloatArray, values: FloatArray, window_days: float) -> FloatArray:
    """Return the centred moving average of `values` `(n_rows, n_outputs)` over `window_days`; `days` is sorted.

    A window is widened to `MIN_HALF_WINDOW_ROWS` rows on each side. Rows with equal times share one window.
    """
    first_tied, last_tied = np.searchsorted(days, days), np.searchsorted(days, days, "right") - 1
    earliest = np.minimum(days - window_days / 2, days[np.maximum(first_tied - MIN_HALF_WINDOW_ROWS, 0)])
    latest = np.maximum(days + window_days / 2, days[np.minimum(last_tied + MIN_HALF_WINDOW_ROWS, len(days) - 1)])
    starts, stops = np.searchsorted(days, earliest), np.searchsorted(days, latest, "right")
    cumulative_sums = np.r_[np.zeros((1, values.shape[1])), np.cumsum(values, axis=0)]
    return (cumulative_sums[stops] - cumulative_sums[starts]) / (stops - starts)[:, None]


def _compute_seasonality_z_score(
    part: CalendarPart, days: FloatArray, bins: IntArray, detrended_residuals: FloatArray
) -> float:
    """Return a z-score for how consistently each bin of `part` has the same residual in different periods.

    The rows of one bin in one period, such as one Saturday's, form one observation. The statistic is the sum of
    products over pairs of observations of the same bin, which has mean 0 without seasonality.
    """
    periods = np.unique(np.floor(np.floor(days) / part.period), return_inverse=True)[1]
    keys, observation_indices = np.unique(periods * (bins.max() + 1) + bins, return_inverse=True)
    observations = (
        sum_by_group(observation_indices, detrended_residuals) / np.sqrt(np.bincount(observation_indices))[:, None]
    )
    observations -= observations.mean(axis=0)
    observation_bins = keys % (bins.max() + 1)
    statistic = (sum_by_group(observation_bins, observations) ** 2).sum() - (observations**2).sum()
    counts, covariance = np.bincount(observation_bins), observations.T @ observations / len(observations)
    variance = 2 * (counts @ (counts - 1.0)) * (covariance**2).sum()
    return float(statistic / np.sqrt(variance)) if variance > 1e-40 else 0.0


def sum_by_group(groups: IntArray, values: FloatArray) -> FloatArray:
    """Sum the rows of `values` `(n_rows, n_outputs)` by their index in `groups`, giving `(n_groups, n_outputs)`."""
    return np.column_stack([np.bincount(groups, column) for column in values.T])
