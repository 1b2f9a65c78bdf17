"""Calibration of the grid's adjustments on pairs of similar rows, as in an appraiser's paired sales analysis.

A GAM of a few columns credits them with the effects of the correlated columns that it lacks. Those differ little
between neighbours under the full model's metric, so their targets' differences show how much of an effect holds.
"""

from dataclasses import replace

import numpy as np

from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.metric.fitting import choose_search_algorithm
from nearkin._methods.learned.predictor import LearnedPredictor
from nearkin._methods.learned.split_gams import SplitGAMs
from nearkin._search.searcher import create_searcher
from nearkin._store.records import sample_evenly

MIN_STRENGTH = 0.6  # An adjustment must also hold for rows that are far apart.
ROWS_PER_SPLIT, PAIRS_PER_ROW = 1000, 10


def calibrate_effects(context: FitContext, fold_models: list[LearnedPredictor]) -> SplitGAMs:
    """Return a regressor's `context.gams` with all effects, except that of time, multiplied by one fitted strength.

    `fold_models` has the full model's predictor for each split.
    """
    gams, time_column = context.gams, context.training.schema.time_index
    if context.training.class_count:
        return gams
    knots = gams.basis.knots
    is_time = knots.term_encoder.columns[knots.get_table_row_terms()] == time_column
    factors = np.where(is_time, 1, _estimate_strength(context, fold_models))[:, None]

    def scale_effects(gam: AdditiveModel) -> AdditiveModel:
        return replace(gam, effects=gam.effects * factors)

    return replace(gams, final=scale_effects(gams.final), by_split=list(map(scale_effects, gams.by_split)))


def _estimate_strength(context: FitContext, fold_models: list[LearnedPredictor]) -> float:
    """Return the robust slope of neighbours' target differences on those that out-of-fold GAMs predict, up to 1."""
    learning_set, gams = context.learning_set, context.gams
    rows = learning_set.rows.take(learning_set.sample_indices)
    differences = [np.empty((0, 2))]
    for split_index in context.validation_splits:
        gam, fold_model = gams.by_split[split_index], fold_models[split_index]
        points = fold_model.knots.locate_rows(rows.features).sum_terms(fold_model.metrics[-1].coordinate_table)
        searcher = create_searcher(
            points, fold_model.distances[-1], algorithm=choose_search_algorithm(len(points)), n_jobs=1
        )
        validation_mask = learning_set.splits[split_index].validation_mask[learning_set.sample_indices]
        indices = sample_evenly(np.flatnonzero(validation_mask), ROWS_PER_SPLIT)
        _, neighbors = searcher.find_nearest(points[indices].astype(np.float64), min(PAIRS_PER_ROW + 1, len(points)))
        values = np.column_stack([rows.targets, gam.predict_mean(gams.basis.knot_positions)]) / gam.target_scale
        differences.append((values[indices, None] - values[neighbors]).reshape(-1, 2))
    observed, predicted = np.concatenate(differences).T
    if not (errors := np.abs(observed - predicted)).any():
        return 1.0
    weighted = predicted / np.maximum(errors, errors.mean())  # Huber weights
    return float(np.clip(weighted @ observed / (weighted @ predicted), MIN_STRENGTH, 1)) if predicted.any() else 1.0
