"""The axes that are added to the full model's metric, so that the nearest rows need little adjustment."""

import numpy as np

from nearkin._methods.comparables.column_selection import get_table_row_columns
from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.lookup_tables import FIRST_KNOT_OFFSET
from nearkin._methods.learned.predictor import LearnedPredictor
from nearkin._serialization import FloatArray
from nearkin._store.records import sample_evenly

# The standard deviation of the effect axes together, and of the location axes, relative to that of the metric's axes.
EFFECT_SCALE, LOCATION_SCALE = 4.0, 2.25
# A location with less importance has its scale reduced in proportion, to at least this share.
FULL_LOCATION_IMPORTANCE, MIN_LOCATION_SHARE = 0.05, 0.2
SAMPLE_SIZE = 1000  # rows


def build_effect_axes(
    context: FitContext, gam: AdditiveModel, rates: FloatArray, full_model: LearnedPredictor
) -> np.ndarray:
    """Return a float32 lookup table `(n_table_rows, n_axes)` with an axis for the effect of each adjusted column.

    The distance along an axis is then proportional to that line's adjustment. `rates` `(n_columns,)` are the fixed
    rates. A location also gets its own coordinates as axes, since distant places can have equal effects. A classifier
    has no axes, as each column would need one for each class.
    """
    schema, basis = context.training.schema, context.gams.basis
    if context.training.class_count:
        return np.zeros((len(basis.frequencies), 0), np.float32)
    knots, effects = basis.knots, gam.effects[:, 0].copy()
    for column in np.flatnonzero(rates).tolist():
        table_rows = knots.get_table_rows(term_index := knots.get_term_index(column))
        if not knots.is_categorical[term_index]:
            effects[table_rows][FIRST_KNOT_OFFSET:] = (
                rates[column] * _center_knots(basis, term_index) / gam.target_scale
            )
    if schema.time_index is not None:  # An extrapolated trend would move a forecast away from every stored row.
        table_rows = knots.get_table_rows(knots.get_term_index(schema.time_index))
        is_future = knots.values[table_rows] > context.store.statistics.maxima[schema.time_index]
        is_future[:FIRST_KNOT_OFFSET] = False
        effects[table_rows][is_future] = effects[table_rows][~is_future][-1]
    table_row_columns = get_table_row_columns(schema, basis)
    effect_table = effects[:, None] * (table_row_columns[:, None] == np.unique(table_row_columns[effects != 0]))
    features = context.training.rows.features[sample_evenly(np.arange(len(context.training.rows)), SAMPLE_SIZE)]
    knot_positions = knots.locate_rows(features)
    metric_points = full_model.knots.locate_rows(features).sum_terms(full_model.metrics[-1].coordinate_table)
    metric_variance = metric_points.var(axis=0, dtype=np.float64).sum()
    scaled_tables = [np.zeros((len(effects), 0))]
    location_importance = sum(
        full_model.importances[span].sum() for span in schema.spans if schema.columns[span.start].is_latitude
    )
    location_scale = LOCATION_SCALE * np.clip(location_importance / FULL_LOCATION_IMPORTANCE, MIN_LOCATION_SHARE, 1)
    for table, scale in (effect_table, EFFECT_SCALE), (_build_location_table(basis), location_scale):
        if table.size and (variance := knot_positions.sum_terms(table).var(axis=0).sum()):
            scaled_tables.append(table * scale * np.sqrt(metric_variance / variance))
    return np.hstack(scaled_tables).astype(np.float32)


def _build_location_table(basis: SplineBasis) -> FloatArray:
    """Return a lookup table with the centred coordinates of any location, in Earth radii; 0 for a missing one."""
    knots = basis.knots
    term_indices = np.flatnonzero((knots.term_encoder.latitude_columns >= 0) & ~knots.is_categorical)
    table = np.zeros((len(knots.values), len(term_indices)))
    for axis, term_index in enumerate(term_indices.tolist()):
        table[knots.get_table_rows(term_index), axis][FIRST_KNOT_OFFSET:] = _center_knots(basis, term_index)
    return table


def _center_knots(basis: SplineBasis, term_index: int) -> FloatArray:
    """Return the knots of a numeric term, minus the mean of its values."""
    term = basis.terms[term_index]
    values = basis.knots.values[term.table_rows][FIRST_KNOT_OFFSET:]
    return values - np.average(values, weights=term.frequencies[FIRST_KNOT_OFFSET:])
