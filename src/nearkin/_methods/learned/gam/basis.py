"""Choice of the GAM's terms and knots. It depends on the features only, never on the targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin._core.backtest import HORIZON_FRACTIONS
from nearkin._methods.learned.gam.lookup_tables import (
    FIRST_KNOT_OFFSET,
    KnotPositions,
    Knots,
    TermEncoder,
    get_vector_sizes,
)
from nearkin._schema.calendar import CALENDAR_PARTS
from nearkin._schema.schema import Schema
from nearkin._schema.text_axes import MAX_AXES
from nearkin._search.metrics.sphere import to_unit_vectors
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._table.parsing.labels import is_nearly_unique

Z_SCORE_LIMIT = 3.0  # asymptote of the soft clipping of z-scores
MAX_KNOTS = 32
TOTAL_KNOT_BUDGET = 4096  # shared among the terms of a very wide table
MAX_DISCRETE_VALUES = 256  # A numeric column with at most this many values, frequent enough, gets a knot at each.
MIN_ROWS_PER_DISCRETE_VALUE = 16
MAX_LEVELS = 200_000  # Levels beyond the most frequent this many are pooled as unknown.
PCA_SAMPLE_ROWS = 3000  # rows used to find the principal axes of a vector column
# Components from one of these to the next share a prior, as leading ones may matter more.
PRIOR_GROUP_STARTS = (1, 9, 33)


class TermStatistics(NamedTuple):
    """Training statistics of one term. `ranks`, `z_scores` and `unit_positions` are None for a categorical term."""

    table_rows: slice
    frequencies: FloatArray  # for each of `table_rows`, the fraction of training rows there
    is_discrete: bool  # whether every value has a knot and is eligible for a random effect
    ranks: FloatArray | None = None  # (n_knots,): standardised midranks
    z_scores: FloatArray | None = None  # (n_knots,): standardised, softly clipped values
    # (n_knots,): positions in [0, 1]; see `_compute_unit_positions`
    unit_positions: FloatArray | None = None
    is_component: bool = False  # of a text or vector column: linear, and on one scale with the other components
    shares_prior: bool = False  # with the previous component


@dataclass(frozen=True)
class SplineBasis:
    """A piecewise-linear spline basis: the knots, per-term statistics, and the training rows' knot positions."""

    knots: Knots
    terms: list[TermStatistics]
    knot_positions: KnotPositions
    frequencies: FloatArray  # (n_table_rows,): the fraction of training rows at each lookup table row

    @classmethod
    def from_features(
        cls,
        schema: Schema,
        features: FloatArray,
        all_features: FloatArray,
        column_mask: BoolArray | None = None,
        code_columns: Sequence[int] = (),
    ) -> Self:
        """Choose the terms and knots for the training sample `features`, using only the columns in `column_mask`.

        A categorical level gets a knot if it occurs in `all_features`, the rows from which the sample was drawn. Each
        of `code_columns` gets a second, categorical term; these terms come last.
        """
        encoder = _build_term_encoder(schema, features, column_mask, code_columns)
        is_component = encoder.source_columns != encoder.columns
        max_knots = int(np.clip(min(len(features) ** 0.5, TOTAL_KNOT_BUDGET / np.sum(~is_component)), 6, MAX_KNOTS))
        distinct_values = [
            np.unique(array[~np.isnan(array)], return_counts=True) for array in encoder.transform(features).T
        ]
        is_categorical = np.array([schema.columns[column].accepts_new_levels for column in encoder.columns])
        is_categorical[len(is_categorical) - len(code_columns) :] = True
        for term_index in np.flatnonzero(is_categorical).tolist() if len(all_features) > len(features) else ():
            levels = all_features[:, encoder.columns[term_index]]
            distinct_values[term_index] = np.unique(levels[~np.isnan(levels)], return_counts=True)
        is_categorical |= (encoder.calendar_parts >= 0) & (encoder.periods == 0)
        for term_index, (values, counts) in enumerate(distinct_values):
            column = schema.columns[encoder.columns[term_index]]
            # All texts get knots or none do: if only repeated ones did, a validation row would leak its own knot.
            if column.is_vector or (column.is_text and is_nearly_unique(len(values), counts.sum())):
                distinct_values[term_index] = values[:0], counts[:0]
            elif column.is_derived:  # Two knots make the term linear.
                endpoints = values[[0, -1]] if len(values) > 1 else np.array([-1.0, 1.0])
                distinct_values[term_index] = endpoints, np.ones(2, np.int64)
        is_categorical |= np.array([len(values) < 2 for values, _ in distinct_values])
        max_discrete_values = min(
            MAX_DISCRETE_VALUES,
            len(features) // MIN_ROWS_PER_DISCRETE_VALUE,
            4 * TOTAL_KNOT_BUDGET // np.sum(~is_component),
        )
        knot_indices = [
            _select_frequent_levels(counts)
            if levels
            else _select_knot_indices(counts, max_discrete_values if len(counts) <= max_discrete_values else max_knots)
            for (_, counts), levels in zip(distinct_values, is_categorical, strict=True)
        ]
        knot_values = [
            np.r_[np.zeros(FIRST_KNOT_OFFSET), values[indices]]
            for (values, _), indices in zip(distinct_values, knot_indices, strict=True)
        ]
        is_time = (encoder.columns == schema.time_index) & (encoder.calendar_parts < 0) & ~is_categorical
        # Future knots let a time trend be extrapolated. The last one ends the extrapolation.
        for term_index in np.flatnonzero(is_time).tolist():
            first_time, last_time = all_features[:, schema.time_index].min(), all_features[:, schema.time_index].max()
            knot_values[term_index] = np.r_[
                knot_values[term_index], last_time + (last_time - first_time) * np.r_[HORIZON_FRACTIONS, 2]
            ]
        knots = Knots(
            encoder, np.cumsum([0, *map(len, knot_values)]), np.concatenate([*knot_values, [0.0]]), is_categorical
        )
        knot_positions = knots.locate_rows(features)
        upper_weights = np.bincount(
            knot_positions.table_rows.ravel(), knot_positions.fractions.ravel(), len(knots.values)
        )
        frequencies = (
            np.bincount(knot_positions.table_rows.ravel(), minlength=len(upper_weights))
            - upper_weights
            + np.roll(upper_weights, 1)
        ) / len(features)
        terms, component_scales = [], _compute_component_scales(schema, features)
        for term_index, ((values, counts), indices) in enumerate(zip(distinct_values, knot_indices, strict=True)):
            table_rows = slice(*knots.term_offsets[term_index : term_index + 2])
            if is_categorical[term_index]:
                terms.append(
                    TermStatistics(table_rows=table_rows, frequencies=frequencies[table_rows], is_discrete=True)
                )
            elif is_component[term_index]:
                column = encoder.columns[term_index]
                z_scores = (
                    values - np.average(values, weights=frequencies[table_rows][FIRST_KNOT_OFFSET:] + 1e-300)
                ) / component_scales[column]
                shares_prior = column - encoder.source_columns[term_index] not in PRIOR_GROUP_STARTS
                endpoints = np.array([0.0, 1.0])
                terms.append(
                    TermStatistics(
                        table_rows=table_rows,
                        frequencies=frequencies[table_rows],
                        is_discrete=False,
                        ranks=z_scores,
                        z_scores=z_scores,
                        unit_positions=endpoints,
                        is_component=True,
                        shares_prior=shares_prior,
                    )
                )
            else:
                # Time is not clipped, so that a trend stays linear. Future knots copy the last real knot's statistics.
                z_scores = (
                    values / np.abs(values).max() if is_time[term_index] else _compute_robust_z_scores(values, counts)
                )
                indices = np.pad(indices, (0, len(knot_values[term_index]) - FIRST_KNOT_OFFSET - len(indices)), "edge")
                ranks, z_scores = (
                    _standardize_values(array[indices], frequencies[table_rows][FIRST_KNOT_OFFSET:])
                    for array in (_compute_midranks(counts), z_scores)
                )
                is_discrete = 3 < len(counts) <= max_discrete_values
                terms.append(
                    TermStatistics(
                        table_rows=table_rows,
                        frequencies=frequencies[table_rows],
                        is_discrete=is_discrete,
                        ranks=ranks,
                        z_scores=z_scores,
                        unit_positions=_compute_unit_positions(counts)[indices],
                    )
                )
        return cls(knots, terms, knot_positions, frequencies)

    def compute_term_relevance(self, effects: FloatArray, term_groups: IntArray | None = None) -> FloatArray:
        """Return each term's RMS effect divided by the mean over terms, plus 0.2, of shape `(n_terms,)`.

        The constant allows for interactions that a GAM cannot detect. With `term_groups`, the effects of term `i` are
        credited to term `term_groups[i]`.
        """
        mean_squares = np.add.reduceat(self.frequencies * (effects**2).sum(axis=1), self.knots.term_offsets[:-1])
        term_groups = np.arange(len(mean_squares)) if term_groups is None else term_groups
        rms_effects = np.sqrt(np.bincount(term_groups, mean_squares, len(mean_squares)))
        return rms_effects / (rms_effects[np.unique(term_groups)].mean() or 1) + 0.2


def _compute_component_scales(schema: Schema, features: FloatArray) -> FloatArray:
    """Return, for each component of a text or vector column, the root of that column's total variance; else 1."""
    variances = np.zeros(features.shape[1])
    for column_index in np.flatnonzero(schema.parent_indices != np.arange(len(variances))):
        values = features[~np.isnan(features[:, column_index]), column_index]
        variances[column_index] = values.var() if len(values) else 0
    scales = np.sqrt(np.bincount(schema.parent_indices, variances))[schema.parent_indices]
    return np.where(scales > 0, scales, 1)


class _TermSpec(NamedTuple):
    """One term's entries in the arrays of `TermEncoder`."""

    column: int
    period: float = 0.0
    latitude_column: int = -1
    direction: FloatArray = np.zeros(3)
    calendar_part: int = -1


def _build_term_encoder(
    schema: Schema, features: FloatArray, column_mask: BoolArray | None, code_columns: Sequence[int]
) -> TermEncoder:
    """Return the `TermEncoder` for the columns in `column_mask`, with an extra term for each of `code_columns`.

    `features` determines the tangent frames of locations and the principal axes of vectors.
    """
    specs: list[_TermSpec] = []
    for column_index, column in enumerate(schema.columns):
        if column_mask is not None and not column_mask[column_index]:
            continue
        if column.period:
            specs += _expand_cyclic_term(_TermSpec(column_index, column.period))
        elif column.is_latitude:
            north, east, *up = _compute_tangent_frame(
                to_unit_vectors(features[:, column_index], features[:, column_index + 1])
            )
            specs.append(_TermSpec(column_index + 1, latitude_column=column_index, direction=east))
            specs += [_TermSpec(column_index, latitude_column=column_index, direction=axis) for axis in (north, *up)]
        elif not column.is_longitude and column_index - schema.parent_indices[column_index] <= MAX_AXES:
            specs.append(_TermSpec(column_index))
        for part in column.calendar_parts:
            calendar_spec = _TermSpec(column_index, calendar_part=CALENDAR_PARTS.index(part))
            specs += _expand_cyclic_term(calendar_spec._replace(period=1.0)) if part.bin_count else [calendar_spec]
    specs += map(_TermSpec, code_columns)
    columns, periods, latitude_columns, directions, calendar_parts = map(np.array, zip(*specs, strict=True))
    source_columns, vector_sizes = schema.parent_indices[columns], get_vector_sizes(schema)[columns]
    loadings = np.zeros((len(columns), vector_sizes.max()), np.float32)
    for source_column in np.unique(source_columns[vector_sizes > 0]):
        term_indices = np.flatnonzero((source_columns == source_column) & (vector_sizes > 0))
        component_columns = schema.get_span(source_column)[1:]
        loadings[term_indices, : len(component_columns)] = _compute_principal_axes(
            features[:PCA_SAMPLE_ROWS, component_columns]
        )[: len(term_indices)]
    return TermEncoder(
        columns=columns,
        periods=periods.astype(np.float64),
        latitude_columns=latitude_columns,
        directions=directions,
        calendar_parts=calendar_parts,
        source_columns=source_columns,
        vector_sizes=vector_sizes,
        loadings=loadings,
    )


def _compute_principal_axes(vectors: FloatArray) -> FloatArray:
    """Return the principal axes of `vectors` as the rows of a square matrix, by descending variance.

    Missing vectors are ignored. Axes without variance are zero.
    """
    axes, vectors = np.zeros((vectors.shape[1],) * 2), vectors[~np.isnan(vectors[:, 0])]
    if len(vectors):
        vectors = vectors / (np.abs(vectors).max() or 1)
        _, singular_values, right_vectors = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
        axes[: len(right_vectors)] = right_vectors * (singular_values > 1e-6 * singular_values[0])[:, None]
    return axes


def _expand_cyclic_term(spec: _TermSpec) -> list[_TermSpec]:
    """Return three terms that project the cyclic value's point on the unit circle at 0, 60 and 120 degrees.

    An additive function of only two projections could not tell morning peaks from evening peaks.
    """
    return [spec._replace(direction=axis) for axis in to_unit_vectors(np.zeros(3), np.array([0, 60, 120]))]


def _compute_tangent_frame(points: FloatArray) -> list[FloatArray]:
    """Return the north and east unit vectors at the centroid of `points` `(n_rows, 3)` on the unit sphere.

    The up vector is added if some point is over about 45 degrees from the centroid.
    """
    points = points[~np.isnan(points).any(axis=1)]
    x, y, z = points.sum(axis=0)
    latitude, longitude = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
    north, east, up = to_unit_vectors(
        np.array([latitude + 90, 0, latitude]), np.array([longitude, longitude + 90, longitude])
    )
    return [north, east, up] if (points @ up < 0.7).any() else [north, east]


def _select_frequent_levels(counts: IntArray) -> IntArray:
    """Return the ascending indices of the `MAX_LEVELS` largest `counts`."""
    return np.sort(np.argsort(-counts, kind="stable")[:MAX_LEVELS])


def _select_knot_indices(counts: IntArray, max_knots: int) -> IntArray:
    """Return the indices of at most `max_knots` distinct values to use as knots, spaced more densely in the tails.

    `counts` holds the frequency of each distinct value, in ascending order of value.
    """
    if len(counts) <= max_knots:
        return np.arange(len(counts))
    uniform_grid = np.linspace(0, 1, max_knots)
    target_positions = uniform_grid / 2 + (1 - np.cos(np.pi * uniform_grid)) / 4
    return np.unique(
        np.interp(target_positions, _compute_unit_positions(counts), np.arange(len(counts))).round().astype(np.int64)
    )


def _compute_midranks(counts: IntArray) -> FloatArray:
    """Return the midranks of sorted distinct values with frequencies `counts`, rescaled to [0, 1]."""
    midranks = np.cumsum(counts) - counts / 2
    return (midranks - midranks[0]) / (midranks[-1] - midranks[0])


def _compute_unit_positions(counts: IntArray) -> FloatArray:
    """Return positions in [0, 1] for sorted distinct values: a mix of their midranks and of even spacing."""
    return 0.7 * _compute_midranks(counts) + 0.3 * np.linspace(0, 1, len(counts))


def _compute_robust_z_scores(values: FloatArray, counts: IntArray) -> FloatArray:
    """Return z-scores of the sorted distinct `values`, weighted by `counts` and softly clipped to `Z_SCORE_LIMIT`.

    Values far outside the 1st to 99th percentile range are winsorised first, so that outliers do not set the scale.
    """
    cumulative_counts = np.cumsum(counts)
    tail_count = cumulative_counts[-1] // 100 + 1
    low, high = values[np.searchsorted(cumulative_counts, [tail_count + 1, cumulative_counts[-1] - tail_count])]
    if low < high:
        values = np.clip(values / 16, low / 16 - 5 * (high / 16 - low / 16), high / 16 + 5 * (high / 16 - low / 16))
    z_scores = _standardize_values(values / (np.abs(values).max() or 1), counts)
    return z_scores / np.sqrt(1 + (z_scores / Z_SCORE_LIMIT) ** 2)


def _standardize_values(values: FloatArray, weights: np.ndarray) -> FloatArray:
    """Return `values` with weighted mean 0 and, unless they are constant, weighted variance 1."""
    centered = values - np.average(values, weights=weights)
    return centered / (np.sqrt(np.average(centered**2, weights=weights)) or 1)
